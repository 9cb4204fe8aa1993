"""Arrays of images and labels, in NumPy's npz format or MNIST's IDX format."""

import math
import re
import struct
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightloom.data._dataset import (
    TEST_SPLIT_NAMES,
    TRAIN_SPLIT_NAMES,
    DataError,
    Examples,
    normalise_text,
    parse_integer,
    parse_label,
)
from lightloom.data._files import (
    check_file_size,
    check_pixel_count,
    get_unpacked_name,
    list_visible_entries,
    read_unpacked,
)
from lightloom.data._pixels import Shape, infer_row_shape

_CHANNEL_COUNTS = (1, 3, 4)

_IDX_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_IDX_SUFFIX = re.compile(r"([-._](idx[0-9]?|ubyte))+$")
_GZIP_MAGIC = b"\x1f\x8b"

# The keys of npz arrays, in lower case and without separators.
_IMAGE_KEYS = ("images", "image", "imgs", "x", "data", "arr0")
_LABEL_KEYS = ("labels", "label", "y", "targets", "target", "arr1")
_CLASS_NAME_KEYS = ("classnames", "classes", "labelnames", "targetnames")


def is_idx_file(path: Path) -> bool:
    return _IDX_SUFFIX.search(get_unpacked_name(path)) is not None


def is_idx_image_file(path: Path) -> bool:
    return is_idx_file(path) and "images" in get_unpacked_name(path)


def read_idx(path: Path, image_size: Shape | None) -> Examples:
    """Read an IDX file of images, and the file of labels in the same directory."""
    if not is_idx_image_file(path):
        raise DataError(
            f"{path}: pass the IDX file that has 'images' in its name, or its directory"
        )
    label_stem = "labels".join(_get_idx_stem(path).rsplit("images", 1))
    label_files = [
        entry
        for entry in list_visible_entries(path.parent)
        if is_idx_file(entry) and _get_idx_stem(entry) == label_stem
    ]
    if not label_files:
        raise DataError(
            f"{path}: no labels in its directory; expected a file such as "
            f"{label_stem}-idx1-ubyte, gzipped or not"
        )
    images = _read_idx_array(path)
    labels = _read_idx_array(label_files[0])
    return _build_examples(str(path), images, labels, image_size)


def _get_idx_stem(path: Path) -> str:
    return _IDX_SUFFIX.sub("", get_unpacked_name(path))


def _read_idx_array(path: Path) -> NDArray[Any]:
    content = read_unpacked(path).getvalue()
    if content.startswith(_GZIP_MAGIC):
        raise DataError(
            f"{path}: gzipped once more than its name says; unpack it, or add .gz to its name"
        )
    try:
        magic, type_code, axis_count = struct.unpack_from(">HBB", content)
        if magic != 0 or type_code not in _IDX_DTYPES or not 1 <= axis_count <= 4:
            raise DataError(f"{path}: not an IDX file; it begins with {content[:4]!r}")
        shape = struct.unpack_from(f">{axis_count}I", content, 4)
    except struct.error:
        raise DataError(f"{path}: too short to be an IDX file") from None
    header_size = 4 + 4 * axis_count
    dtype = np.dtype(_IDX_DTYPES[type_code])
    expected_size = header_size + math.prod(shape) * dtype.itemsize
    if len(content) != expected_size or 0 in shape:
        raise DataError(
            f"{path}: its header gives the shape {shape}, or {expected_size:,} bytes, "
            f"but it has {len(content):,}"
        )
    return np.frombuffer(content, dtype, offset=header_size).reshape(shape)


def read_npz(path: Path, image_size: Shape | None) -> list[Examples]:
    """Read an npz file as one split, or as a training and a test split. Nothing is unpickled."""
    try:
        with zipfile.ZipFile(read_unpacked(path)) as archive:
            byte_count = sum(member.file_size for member in archive.infolist())
            check_file_size(path, byte_count, " once unpacked")
            return _NpzReader(path, archive).read_splits(image_size)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise DataError(f"{path}: not a complete npz file ({error})") from None


class _NpzReader:
    """Finds the images, labels and class names among the arrays of an npz file."""

    def __init__(self, path: Path, archive: zipfile.ZipFile) -> None:
        self._path = path
        self._archive = archive

    def read_splits(self, image_size: Shape | None) -> list[Examples]:
        train_name = self._find_split_name(TRAIN_SPLIT_NAMES)
        test_name = self._find_split_name(TEST_SPLIT_NAMES)
        names = [name for name in (train_name, test_name) if name]
        # Beside `x_test` alone, `x` could be the training images or all images.
        if len(names) == 1 and self._find_member(_IMAGE_KEYS):
            raise self._build_layout_error()
        splits = [self._read_split(name, image_size) for name in names or [""]]
        member = self._find_member(_CLASS_NAME_KEYS)
        if member is None:
            return splits
        class_names = _convert_to_strings(str(self._path), self._read_member(member))
        return _apply_class_names(splits, [normalise_text(name) for name in class_names])

    def _find_split_name(self, split_names: tuple[str, ...]) -> str:
        return next((name for name in split_names if self._find_member(_IMAGE_KEYS, name)), "")

    def _read_split(self, split_name: str, image_size: Shape | None) -> Examples:
        image_member = self._find_member(_IMAGE_KEYS, split_name)
        label_member = self._find_member(_LABEL_KEYS, split_name)
        has_three_unnamed = image_member == "arr_0.npy" and self._find_member(("arr2",))
        if image_member is None or label_member is None or has_three_unnamed:
            raise self._build_layout_error()
        origin = f"{self._path}, {image_member.removesuffix('.npy')}"
        images = self._read_member(image_member)
        labels = self._read_member(label_member)
        return _build_examples(origin, images, labels, image_size)

    def _build_layout_error(self) -> DataError:
        keys = ", ".join(name.removesuffix(".npy") for name in self._archive.namelist())
        return DataError(
            f"{self._path}: expected the arrays images and labels, or x_train, y_train, x_test "
            f"and y_test, but it holds {keys or 'nothing'}"
        )

    def _find_member(self, keys: tuple[str, ...], split_name: str = "") -> str | None:
        """Find the member named as one of `keys`, with `split_name` as a prefix or a suffix."""
        spellings = {spelling for key in keys for spelling in (split_name + key, key + split_name)}
        members = [
            name
            for name in self._archive.namelist()
            if re.sub(r"[-_ ]|\.npy$", "", name.lower()) in spellings
        ]
        if len(members) > 1:
            raise DataError(
                f"{self._path}: {' and '.join(members)} could each hold the {keys[0]}; keep one"
            )
        return members[0] if members else None

    def _read_member(self, name: str) -> NDArray[Any]:
        try:
            with self._archive.open(name) as file:
                return np.lib.format.read_array(file, allow_pickle=False)
        except (ValueError, MemoryError) as error:
            cause = str(error)
            if "pickle" in cause:
                cause = "it holds Python objects; save it as numbers, or text with .astype(str)"
            raise DataError(f"{self._path}: cannot read {name}: {cause}") from None


def _apply_class_names(splits: Sequence[Examples], class_names: list[str]) -> list[Examples]:
    """Replace class indices by `class_names`, unless the labels are already those names."""
    labels = {label for split in splits for label in split.labels}
    name_by_index: dict[int | None, str] = dict(enumerate(class_names))
    name_by_label = {label: name_by_index.get(parse_integer(label)) for label in labels}
    # Where the names are numerals too, both readings can fit. Numbers from 0 are then indices.
    are_indices = (
        "0" in labels and None not in name_by_label.values() and not splits[0].has_text_labels
    )
    if labels <= set(class_names) and not are_indices:
        return [replace(split, has_text_labels=False) for split in splits]
    if len(set(class_names)) < len(class_names):
        raise DataError(f"{splits[0].origins[0]}: two classes have the same name")
    named_splits = []
    for split in splits:
        names = []
        for label, origin in zip(split.labels, split.origins, strict=True):
            if (name := name_by_label[label]) is None:
                raise DataError(
                    f"{origin}: the label is {label!r}, "
                    f"but the class names are for 0 to {len(class_names) - 1}"
                )
            names.append(name)
        named_splits.append(replace(split, labels=names, has_text_labels=False))
    return named_splits


def _build_examples(
    origin: str, images: NDArray[Any], labels: NDArray[Any], image_size: Shape | None
) -> Examples:
    images = _move_channels_last(origin, images, image_size)
    check_pixel_count(origin, len(images), images.shape[1:3])
    if labels.shape[:1] != images.shape[:1]:
        raise DataError(
            f"{origin}: {len(images):,} images, but the labels have shape {labels.shape}"
        )
    origins = [f"{origin}, index {index}" for index in range(len(images))]
    if labels.size != len(labels):
        labels = _decode_one_hot(origins, labels)
    texts = _parse_labels(origin, origins, labels)
    return Examples(images, texts, origins, has_text_labels=labels.dtype.kind not in "buif")


def _parse_labels(origin: str, origins: list[str], labels: NDArray[Any]) -> list[str]:
    """Parse each distinct label once, in file order, so that an error names the first bad one."""
    values, first_indices, inverse = np.unique(
        labels.ravel(), return_index=True, return_inverse=True
    )
    texts = _convert_to_strings(origin, values)
    for index in first_indices.argsort():
        texts[index] = parse_label(origins[first_indices[index]], texts[index])
    return [texts[index] for index in inverse.tolist()]


def _convert_to_strings(origin: str, values: NDArray[Any]) -> list[str]:
    try:
        return [_format_value(value) for value in values.ravel().tolist()]
    except UnicodeDecodeError:
        raise DataError(f"{origin}: the labels are not UTF-8 text") from None


def _format_value(value: object) -> str:
    if isinstance(value, bytes):
        return value.decode()
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _move_channels_last(
    origin: str, images: NDArray[Any], image_size: Shape | None
) -> NDArray[Any]:
    """Return (count, height, width) or (count, height, width, channels), from any layout."""
    if images.dtype.kind not in "buif" or not 2 <= images.ndim <= 4 or images.size == 0:
        raise DataError(
            f"{origin}: the images must be numbers of shape (count, height, width), with or "
            f"without channels, but they are {images.dtype} of shape {images.shape}"
        )
    if images.ndim == 2:
        return images.reshape(-1, *infer_row_shape(origin, images.shape[1], image_size))
    if images.ndim == 3:
        return images
    views = [images, np.moveaxis(images, 1, -1)]
    views = [view for view in views if view.shape[-1] in _CHANNEL_COUNTS]
    if len(views) > 1:
        views = [view for view in views if view.shape[1] == view.shape[2]]
    if len(views) != 1:
        raise DataError(
            f"{origin}: cannot tell which axis of {images.shape} holds 1, 3 or 4 channels; "
            "save greyscale images as (count, height, width)"
        )
    return views[0]


def _decode_one_hot(origins: list[str], labels: NDArray[Any]) -> NDArray[Any]:
    rows = labels.reshape(len(labels), -1)
    width = rows.shape[1]
    is_one_hot = ((rows == 1).sum(axis=1) == 1) & ((rows == 0).sum(axis=1) == width - 1)
    if not is_one_hot.all():
        raise DataError(
            f"{origins[int(is_one_hot.argmin())]}: the label has {width} values and is not one-hot"
        )
    return np.asarray(rows.argmax(axis=1))
