"""Image files, read in the same way for training and for prediction."""

import os
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from lightloom._io import PathLike, expand_path
from lightloom._parameters import format_parameter
from lightloom.data import _files
from lightloom.data._dataset import (
    TEST_SPLIT_NAMES,
    TRAIN_SPLIT_NAMES,
    DataError,
    Examples,
    normalise_text,
)
from lightloom.data._files import (
    check_image_count,
    check_pixel_count,
    list_subdirectories,
    list_visible_entries,
    read_unpacked,
)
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
    resize_image,
    select_background,
)

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
# Any other file must be an image, so that one in an unknown format is reported and not skipped.
_ANNOTATION_SUFFIXES = {".txt", ".md", ".csv", ".json", ".xml", ".xmp", ".yaml", ".yml", ".aae"}
_TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)
_PNG_BIT_DEPTH_OFFSET = 24
# Values of the TIFF tags PhotometricInterpretation, SampleFormat and PlanarConfiguration.
_TIFF_WHITE_IS_ZERO = 0
_TIFF_UNSIGNED = 1
_TIFF_SEPARATE_PLANES = 2


def read_images(
    files: Sequence[PathLike],
    shape: Shape | int,
    *,
    pixel_max: float | None = None,
    background: Background | None = None,
) -> NDArray[np.float32]:
    """Read image files as upright greyscale images of one size.

    Args:
        files: Paths of PNG, JPEG, BMP, GIF, TIFF, WebP or PPM files, gzipped or not.
        shape: The (height, width) to resize every image to, or the side of a square.
        pixel_max: The value of white, such as 4095 for 12-bit data in 16-bit greyscale files.
            By default, the largest value of each file's bit depth.
        background: "black" or "white", the fill of transparent pixels. By default, one fill is
            chosen for all of `files`: white, or black if a foreground is nearly white. To match
            a data set, pass its `load_arguments["background"]`.

    Returns:
        A float32 array shaped (len(files), height, width), with pixels from 0 to 1.

    Raises:
        DataError: If a file is missing, damaged or of an unsupported pixel type, if a pixel is
            above `pixel_max`, or if an image would be blank on the background.

    Example:
        >>> from PIL import Image
        >>> Image.new("RGB", (40, 30), "white").save("white.png")
        >>> read_images(["white.png"], (1, 2)).tolist()
        [[[1.0, 1.0]]]
    """
    if isinstance(files, str | os.PathLike):
        raise DataError(f"files must be a list of paths, got the one path {os.fspath(files)!r}")
    check_pixel_options(pixel_max, background)
    paths = [expand_path(file) for file in files]
    images, _ = _read_image_set(paths, check_shape("shape", shape), pixel_max, background)
    return images


def list_image_files(directory: PathLike) -> list[Path]:
    """List the files under `directory`, recursively and sorted, but for hidden and annotation ones.

    Raises:
        DataError: If the directory cannot be read, or has no such file.
    """
    directory = expand_path(directory)
    files = list(_walk_image_files(directory, set()))
    if not files:
        raise DataError(f"{directory}: no images in this directory")
    return files


def _walk_image_files(directory: Path, visited: set[Path]) -> Iterator[Path]:
    # A symbolic link may lead back to a directory that is already listed.
    if (resolved := directory.resolve()) in visited:
        return
    visited.add(resolved)
    for entry in _list_image_entries(directory):
        if entry.is_dir():
            yield from _walk_image_files(entry, visited)
        else:
            yield entry


def _list_image_entries(directory: Path) -> list[Path]:
    return [
        entry
        for entry in list_visible_entries(directory)
        if entry.suffix.lower() not in _ANNOTATION_SUFFIXES or entry.is_dir()
    ]


def read_class_directories(
    split_directories: Sequence[Path], image_size: Shape | None, background: Background | None
) -> tuple[list[Examples], Background | None]:
    """Read splits that have one directory of images for each class, and return their background.

    Without `image_size`, images are resized to the most common size in the first split.
    """
    files_by_split = [_list_class_files(directory) for directory in split_directories]
    all_files = [file for files in files_by_split for file in files]
    check_image_count(split_directories[0], len(all_files))
    shape = image_size or _find_most_common_shape(files_by_split[0])
    check_pixel_count(split_directories[0], len(all_files), shape)
    images, background = _read_image_set(all_files, shape, None, background)
    split_ends = np.cumsum([len(files) for files in files_by_split])
    splits = [
        Examples(
            split_images,
            labels=[normalise_text(file.parent.name) for file in files],
            origins=[str(file) for file in files],
            is_scaled=True,
        )
        for files, split_images in zip(
            files_by_split, np.split(images, split_ends[:-1]), strict=True
        )
    ]
    return splits, background


def _list_class_files(split_directory: Path) -> list[Path]:
    directories = list_subdirectories(split_directory)
    if not directories:
        raise DataError(
            f"{split_directory}: expected a directory of images for each class, "
            "but it has no subdirectories"
        )
    if all(entry.name.lower() in TRAIN_SPLIT_NAMES + TEST_SPLIT_NAMES for entry in directories):
        raise DataError(
            f"{directories[0]}: expected a directory of images for each class inside it"
        )
    files: list[Path] = []
    directory_by_label: dict[str, Path] = {}
    for directory in directories:
        earlier = directory_by_label.setdefault(normalise_text(directory.name), directory)
        if earlier != directory:
            raise DataError(
                f"{split_directory}: the directories {earlier.name!a} and {directory.name!a} "
                "differ only in whitespace or in how accents are encoded; merge them or rename one"
            )
        entries = _list_image_entries(directory)
        if not entries:
            raise DataError(f"{directory}: no images for this class; add some or remove it")
        if nested := next((entry for entry in entries if not entry.is_file()), None):
            raise DataError(
                f"{nested}: not a file, but the directory of the class {directory.name!r} may hold "
                "only images; pass the parent of the class directories"
            )
        files += entries
    return files


def _find_most_common_shape(files: list[Path]) -> Shape:
    counts = Counter(map(_read_upright_shape, files))
    return min(counts, key=lambda shape: (-counts[shape], shape[0] * shape[1], shape))


def _read_upright_shape(path: Path) -> Shape:
    with _open_image(path) as image:
        # Pillow already reports the size of a TIFF as it is after rotation.
        is_transposed = (
            image.format != "TIFF"
            and image.getexif().get(ExifTags.Base.Orientation) in _TRANSPOSING_ORIENTATIONS
        )
        return (image.width, image.height) if is_transposed else (image.height, image.width)


def _read_image_set(
    paths: Sequence[Path], shape: Shape, pixel_max: float | None, background: Background | None
) -> tuple[NDArray[np.float32], Background | None]:
    """Read images over one background, and return both."""
    images = np.empty((len(paths), *shape), dtype=np.float32)
    foregrounds: dict[int, Foreground] = {}
    for index, path in enumerate(paths):
        grey, opacity = _read_image(path, pixel_max)
        if opacity is not None and (foreground := describe_foreground(str(path), grey, opacity)):
            foregrounds[index] = foreground
        images[index] = resize_image(fill_background(grey, opacity, background), shape)
    selected = select_background(list(foregrounds.values()), background)
    if background is None and selected == "black":
        # These were filled with white. Reading them again avoids keeping them at full size.
        for index in foregrounds:
            grey, opacity = _read_image(paths[index], pixel_max)
            images[index] = resize_image(fill_background(grey, opacity, selected), shape)
    return images, selected


def _read_image(
    path: Path, pixel_max: float | None
) -> tuple[NDArray[np.float32], NDArray[np.float32] | None]:
    """Return the grey levels and the opacity of one upright image, both from 0 to 1."""
    with _open_image(path) as image:
        ImageOps.exif_transpose(image, in_place=True)
        pixels, max_value = _decode_pixels(image)
        if pixel_max is not None:
            _check_pixel_range(pixels, max_value, pixel_max)
    opacity = extract_opacity(pixels[None], max_value)
    grey = convert_to_grey(pixels[None], pixel_max or max_value)
    return grey[0], None if opacity is None else opacity[0]


def _check_pixel_range(pixels: NDArray[Any], max_value: int, pixel_max: float) -> None:
    parameter = format_parameter("pixel_max", pixel_max)
    if pixel_max > max_value:
        raise ValueError(f"its pixels are read from 0 to {max_value}, which excludes {parameter}")
    has_alpha = pixels.ndim == 3 and pixels.shape[-1] != 3
    peak = (pixels[..., :-1] if has_alpha else pixels).max()
    if peak > pixel_max:
        raise ValueError(f"a pixel is {peak}, which is above {parameter}")


def _decode_pixels(image: Image.Image) -> tuple[NDArray[Any], int]:
    """Return the pixels as L, LA, RGB or RGBA with black at 0, and the value of white."""
    if image.mode not in ("I", "F") and not image.mode.startswith("I;16"):
        if image.mode == "La":  # Pillow converts premultiplied greyscale only to LA.
            image = image.convert("LA")
        mode = "RGBA" if image.has_transparency_data else "L" if image.mode == "L" else "RGB"
        return np.asarray(image.convert(mode)), 255
    # Pillow's conversions would clip these values to 255 instead of scaling them.
    pixels = np.asarray(image)
    tags = getattr(image, "tag_v2", {})
    max_value = 2 ** tags.get(ExifTags.Base.BitsPerSample, (16,))[0] - 1
    # Pillow inverts WhiteIsZero images of up to 8 bits, but not deeper ones.
    if tags.get(ExifTags.Base.PhotometricInterpretation) == _TIFF_WHITE_IS_ZERO:
        pixels = max_value - pixels
    if image.has_transparency_data:
        alpha = max_value * (pixels != image.info["transparency"])
        pixels = np.stack([pixels, alpha], axis=-1)
    return pixels, max_value


@contextmanager
def _open_image(path: Path) -> Iterator[Image.Image]:
    """Open an image without decoding it. Errors in the `with` block become `DataError` too."""
    content = read_unpacked(path)
    try:
        # Pillow warns of damaged metadata, which is not needed, and of sizes that are refused here.
        with (
            warnings.catch_warnings(action="ignore"),
            Image.open(content, formats=_FORMATS) as image,
        ):
            if image.width * image.height > _files.MAX_PIXELS_PER_IMAGE:
                raise Image.DecompressionBombError
            _check_pixel_type(image, content.getvalue())
            yield image
    except Image.DecompressionBombError:
        raise DataError(
            f"{path}: over the limit of {_files.MAX_PIXELS_PER_IMAGE:,} pixels in one image"
        ) from None
    except UnidentifiedImageError:
        raise DataError(
            f"{path}: not an image in a known format ({', '.join(_FORMATS)}), "
            "or one with an unsupported pixel type"
        ) from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise DataError(f"{path}: cannot read the image: {error}") from None


def _check_pixel_type(image: Image.Image, content: bytes) -> None:
    """Refuse the images whose brightness is undefined, or that Pillow decodes incorrectly."""
    # A camera's JPEG may carry previews or depth maps as further frames.
    if image.format != "MPO" and getattr(image, "is_animated", False):
        raise ValueError("it has several frames; save each as a file")
    tags = getattr(image, "tag_v2", {})
    is_unsigned = set(tags.get(ExifTags.Base.SampleFormat, ())) <= {_TIFF_UNSIGNED}
    if image.mode == "F" or not is_unsigned or (image.mode == "I" and image.format == "TIFF"):
        raise ValueError(
            "its signed, floating-point or 32-bit pixels have no fixed range; "
            "save it with unsigned 8-bit or 16-bit pixels"
        )
    if image.format == "TIFF" and ExifTags.Base.PhotometricInterpretation not in tags:
        raise ValueError("it has no PhotometricInterpretation tag to say whether 0 is black")
    if image.mode == "LAB" and tags.get(ExifTags.Base.PlanarConfiguration) == _TIFF_SEPARATE_PLANES:
        raise ValueError("CIELAB in separate planes is not supported; save it as RGB")
    # Pillow reduces 16-bit colours to 8 bits, after which the transparent one cannot be matched.
    is_keyed_rgb = image.format == "PNG" and image.mode == "RGB" and image.has_transparency_data
    if is_keyed_rgb and content[_PNG_BIT_DEPTH_OFFSET] == 16:
        raise ValueError(
            "a transparent colour is not supported in 16-bit RGB; "
            "save it with an alpha channel or with 8 bits"
        )
