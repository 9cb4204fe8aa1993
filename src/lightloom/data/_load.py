"""`load_dataset`: resolving a source, selecting its reader, and standardising the images."""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from lightloom._io import PathLike, expand_path
from lightloom._parameters import format_parameter
from lightloom.data._arrays import is_idx_file, is_idx_image_file, read_idx, read_npz
from lightloom.data._csv import read_csv
from lightloom.data._dataset import (
    TEST_SPLIT_NAMES,
    TRAIN_SPLIT_NAMES,
    DataError,
    Dataset,
    Examples,
    combine_splits,
    normalise_integer_labels,
    select_classes,
    split_examples,
)
from lightloom.data._files import (
    check_pixel_count,
    get_unpacked_name,
    list_subdirectories,
    list_visible_entries,
    wrap_io_errors,
)
from lightloom.data._images import read_class_directories
from lightloom.data._named import DIGITS, DOWNLOADS, download_dataset, find_local_copy, read_digits
from lightloom.data._pixels import (
    Background,
    Foreground,
    Shape,
    check_pixel_options,
    check_shape,
    convert_to_grey,
    describe_foreground,
    extract_opacity,
    fill_background,
    infer_pixel_max,
    resize_image,
    select_background,
)

_CSV_SUFFIXES = (".csv", ".tsv", ".txt")


def load_dataset(
    source: PathLike | None = None,
    *,
    split_seed: int = 0,
    image_size: Shape | int | None = None,
    pixel_max: float | None = None,
    classes: Collection[str] | None = None,
    background: Background | None = None,
    ignore_columns: Collection[str] | None = None,
) -> Dataset:
    """Load labelled images from a file, a directory or a named data set.

    Args:
        source: A CSV, npz or IDX file; a directory of training and test files; a directory with
            one subdirectory of images for each class; or "mnist", "fashion-mnist" or
            "perceval-challenge". By default, 5,000 bundled MNIST digits.
        split_seed: Seeds the test set, a fifth of each class, of a source that is not split.
        image_size: The (height, width) to resize every image to, or the side of a square. It is
            also the shape of flat rows that have exactly that many pixels.
        pixel_max: The value of white in a table or an array. By default 1 or 255, where the
            values leave no doubt.
        classes: The names of the classes to keep, applied after the split. By default, all.
        background: "black" or "white", the fill of transparent pixels. By default, one fill is
            chosen for the whole data set: white, or black if a foreground is nearly white.
        ignore_columns: The names of CSV columns to drop, in any letter case. A numeric column
            that holds neither pixels, labels nor a row index is refused unless it is listed.

    Returns:
        Greyscale images of one size with pixels from 0 to 1, as a training and a test set.

    Raises:
        DataError: If the source is missing, malformed, ambiguous or too large, or if an argument
            is invalid.

    Example:
        >>> images = np.random.default_rng(0).integers(0, 256, (20, 8, 8))
        >>> np.savez("pets.npz", images=images, labels=["cat", "dog"] * 10)
        >>> dataset = load_dataset("pets.npz")
        >>> dataset.class_names, dataset.train.images.shape, len(dataset.test)
        (('cat', 'dog'), (16, 8, 8), 4)
    """
    shape = None if image_size is None else check_shape("image_size", image_size)
    class_names = _check_names("classes", classes)
    column_names = _check_names("ignore_columns", ignore_columns)
    check_pixel_options(pixel_max, background)
    if not isinstance(split_seed, int | np.integer) or split_seed < 0:
        raise DataError(f"split_seed must be a non-negative integer, got {split_seed!r}")

    if source is None:
        path = None
        splits = [read_digits()]
    else:
        path = _find_source(source) or download_dataset(os.fspath(source).lower())
        splits, background = _read_source(path, shape, background, column_names or [])
    name = DIGITS if path is None else str(path)
    image_count = sum(len(split.labels) for split in splits)
    check_pixel_count(name, image_count, shape or splits[0].images.shape[1:3])

    if not splits[0].is_scaled:
        splits, background = _scale_splits(splits, pixel_max, background)
    elif pixel_max is not None:
        raise DataError(
            f"{name}: these images state their own range; omit {format_parameter('pixel_max')}"
        )
    splits = [_resize_split(split, shape) for split in normalise_integer_labels(splits)]
    if len(splits) == 1:
        dataset = split_examples(name, splits[0], int(split_seed))
    else:
        dataset = combine_splits(name, *splits)
    if class_names is not None:
        dataset = select_classes(dataset, class_names)

    load_arguments = {
        # The last component stays: a link's target may lack the suffix that gives the format.
        "source": None if path is None else str(path.parent.resolve() / path.name),
        "split_seed": int(split_seed),
        "image_size": None if shape is None else list(shape),
        "pixel_max": None if pixel_max is None else float(pixel_max),
        "classes": class_names,
        "background": background,
        "ignore_columns": column_names,
    }
    return replace(dataset, load_arguments=load_arguments)


def check_source(source: PathLike | None) -> None:
    """Raise `DataError` unless `source` has a known layout. Nothing is read or downloaded."""
    if source is not None and (path := _find_source(source)):
        _find_split_paths(path)


def _check_names(parameter: str, names: Collection[str] | None) -> list[str] | None:
    if isinstance(names, str):  # "10" would be read as the names "1" and "0".
        raise DataError(f"{parameter} must be a list of names, got the one string {names!r}")
    return None if names is None else [str(name) for name in names]


def _find_source(source: PathLike) -> Path | None:
    """Return the path of `source`, or None if it names a data set that has no local copy."""
    text = os.fspath(source)
    path = expand_path(text)
    with wrap_io_errors(path):
        if text and (path.is_dir() or path.is_file()):
            return path
        if text.lower() in DOWNLOADS:
            return find_local_copy(text.lower())
    raise DataError(
        f"{text}: no such file or directory, "
        f"and not the name of a data set ({', '.join(DOWNLOADS)})"
    )


def _find_split_paths(path: Path) -> list[Path]:
    """Return the one path that holds all examples, or the training and the test path.

    They are either all data files, or all directories with one subdirectory for each class.
    """
    with wrap_io_errors(path):
        if path.is_dir():
            return _find_splits_in_directory(path)
    if not (get_unpacked_name(path).endswith((*_CSV_SUFFIXES, ".npz")) or is_idx_file(path)):
        raise DataError(
            f"{path}: unknown kind of file; known kinds, gzipped or not: "
            f"{', '.join(_CSV_SUFFIXES)}, .npz, -idx3-ubyte, or a directory with one "
            "subdirectory of images for each class"
        )
    return [path]


def _find_splits_in_directory(directory: Path) -> list[Path]:
    entries = list_visible_entries(directory)
    subdirectories = list_subdirectories(directory)
    # A class may be named "train" too, but its directory has no subdirectories.
    named_train = [entry for entry in subdirectories if _has_any_word(entry, TRAIN_SPLIT_NAMES)]
    nested = [entry for entry in named_train if any(map(Path.is_dir, list_visible_entries(entry)))]
    train = _find_split(nested, TRAIN_SPLIT_NAMES)
    if train and (test := _find_split(subdirectories, TEST_SPLIT_NAMES)):
        return [train, test]
    if train and len(subdirectories) == 1:
        return [train]

    files = [entry for entry in entries if _is_data_file(entry)]
    train = _find_split(files, TRAIN_SPLIT_NAMES)
    test = _find_split(files, TEST_SPLIT_NAMES)
    if train and test:
        return [train, test]
    if subdirectories:
        return [directory]
    if len(files) == 1 and not (train and get_unpacked_name(train).endswith(_CSV_SUFFIXES)):
        return files
    if train:
        raise DataError(
            f"{directory}: no val.csv or other test file beside {train.name}; "
            "to split that file, pass its path"
        )
    raise DataError(
        f"{directory}: expected a directory of images for each class, train and test files, or "
        f"one data file; found {', '.join(file.name for file in files[:5]) or 'none of these'}"
    )


def _is_data_file(path: Path) -> bool:
    if is_idx_image_file(path):
        # torchvision keeps each download beside its unpacked copy.
        has_unpacked_copy = path.suffix.lower() == ".gz" and path.with_suffix("").exists()
        return path.is_file() and not has_unpacked_copy
    return get_unpacked_name(path).endswith((*_CSV_SUFFIXES, ".npz")) and path.is_file()


def _has_any_word(path: Path, words: Collection[str]) -> bool:
    return any(word in words for word in re.split(r"[^a-z0-9]", path.name.lower()))


def _find_split(paths: list[Path], split_names: tuple[str, ...]) -> Path | None:
    """Return the path whose name contains one of `split_names`, preferring earlier ones."""
    for split_name in split_names:
        matches = [path for path in paths if _has_any_word(path, [split_name])]
        exact = [path for path in matches if path.name.lower().partition(".")[0] == split_name]
        matches = exact or matches
        if len(matches) > 1:
            names = " and ".join(path.name for path in matches)
            raise DataError(
                f"{matches[0].parent}: {names} could each be the {split_name} data; keep one"
            )
        if matches:
            return matches[0]
    return None


def _read_source(
    path: Path, image_size: Shape | None, background: Background | None, ignore_columns: list[str]
) -> tuple[list[Examples], Background | None]:
    """Read one or two splits. For image files, also return the background that was selected."""
    paths = _find_split_paths(path)
    with wrap_io_errors(path):
        if paths[0].is_dir():
            return read_class_directories(paths, image_size, background)
        splits = [split for file in paths for split in _read_file(file, image_size, ignore_columns)]
    if len(splits) > 2:
        names = " or ".join(file.name for file in paths)
        raise DataError(f"{path}: {names} is itself split in two; pass the path of that file")
    return splits, background


def _read_file(path: Path, image_size: Shape | None, ignore_columns: list[str]) -> list[Examples]:
    if get_unpacked_name(path).endswith(_CSV_SUFFIXES):
        return [read_csv(path, image_size, ignore_columns)]
    if get_unpacked_name(path).endswith(".npz"):
        return read_npz(path, image_size)
    return [read_idx(path, image_size)]


def _scale_splits(
    splits: Sequence[Examples], pixel_max: float | None, background: Background | None
) -> tuple[list[Examples], Background | None]:
    """Convert stored values to greyscale from 0 to 1, with one range and one background for all."""
    pixel_max = infer_pixel_max(splits, pixel_max)
    greys = [convert_to_grey(split.images, pixel_max) for split in splits]
    opacities = [extract_opacity(split.images, pixel_max) for split in splits]
    foregrounds: list[Foreground | None] = []
    for split, grey, opacity in zip(splits, greys, opacities, strict=True):
        if opacity is not None:
            foregrounds += map(describe_foreground, split.origins, grey, opacity)
    background = select_background([item for item in foregrounds if item], background)
    scaled_splits = [
        replace(split, images=fill_background(grey, opacity, background), is_scaled=True)
        for split, grey, opacity in zip(splits, greys, opacities, strict=True)
    ]
    return scaled_splits, background


def _resize_split(split: Examples, shape: Shape | None) -> Examples:
    if shape is None or split.images.shape[1:] == shape:
        return split
    return replace(split, images=np.stack([resize_image(image, shape) for image in split.images]))
