"""Converting stored pixel values to greyscale images from 0 to 1, of one size."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from lightloom._parameters import format_parameter
from lightloom.data._dataset import DataError, Examples

Shape = tuple[int, int]
Background = Literal["black", "white"]

# ITU-R BT.601, as integers so that a greyscale image saved as RGB gives exactly the same pixels.
_LUMA_WEIGHTS = np.array([299, 587, 114], dtype=np.float32)
# Data that is no brighter than this is as likely to range to 16, 63 or 100 as to be dark 8-bit.
_MAX_AMBIGUOUS_PEAK = 100
# Arithmetic in float32 can leave white just above its nominal value.
_ROUNDING_FACTOR = 1 + 1e-6
# Grey levels that are closer than this to a background do not stand out against it.
_MIN_CONTRAST = 0.1
_CHUNK_PIXELS = 1 << 16  # A chunk stays in the cache between the passes over it.


class Foreground(NamedTuple):
    """The visible part of one image that has transparent pixels."""

    origin: str
    is_light: bool
    """Whether it is nearly white on average."""
    invisible_on: Background | None
    """The background from which none of its pixels stands out."""


def check_shape(name: str, size: Shape | int) -> Shape:
    """Return `size` as (height, width). One number is the side of a square."""
    sides = np.array([size, size] if np.ndim(size) == 0 else size)
    if sides.shape != (2,) or sides.dtype.kind not in "iu" or sides.min() < 1:
        raise DataError(
            f"{format_parameter(name)} must be a height and a width of at least 1, got {size!r}"
        )
    return int(sides[0]), int(sides[1])


def check_pixel_options(pixel_max: float | None, background: Background | None) -> None:
    if pixel_max is not None and not 0 < pixel_max < math.inf:
        raise DataError(
            f"{format_parameter('pixel_max')} must be finite and positive, got {pixel_max}"
        )
    if background not in (None, *get_args(Background)):
        raise DataError(
            f"{format_parameter('background')} must be 'black' or 'white', got {background!r}"
        )


def infer_row_shape(origin: str, pixel_count: int, image_size: Shape | None) -> Shape:
    """Return the shape of an image that is stored as one flat row."""
    if image_size is not None and math.prod(image_size) == pixel_count:
        return image_size
    side = math.isqrt(pixel_count)
    if side * side != pixel_count:
        raise DataError(
            f"{origin}: the image has {pixel_count} pixels, but that is not a square image; for a "
            f"greyscale image of another shape, pass its height and width as "
            f"{format_parameter('image_size')}"
        )
    return side, side


def infer_pixel_max(splits: Sequence[Examples], pixel_max: float | None) -> float:
    """Check the range of all splits together, and return `pixel_max`, or else 1 or 255."""
    origins = [origin for split in splits for origin in split.origins]
    minima = np.concatenate([split.images.min(_get_pixel_axes(split)) for split in splits])
    peaks = np.concatenate([split.images.max(_get_pixel_axes(split)) for split in splits])
    peaks = peaks.astype(float)
    parameter = format_parameter("pixel_max")

    is_valid = (minima >= 0) & (peaks <= (pixel_max or 255) * _ROUNDING_FACTOR)
    if not is_valid.all():
        index = int(is_valid.argmin())
        value = peaks[index] if minima[index] >= 0 else minima[index]
        limit = f"1, from 0 to 255, or from 0 to {parameter}"
        raise DataError(
            f"{origins[index]}: a pixel is {value:g}, but pixels must be from 0 to "
            f"{limit if pixel_max is None else format(pixel_max, 'g')}"
        )
    if pixel_max is not None:
        return pixel_max

    is_above_one = peaks > _ROUNDING_FACTOR
    if not is_above_one.any():
        return 1
    advice = f"if the values are correct, pass the value of white as {parameter}"
    is_within_one = ~is_above_one & (peaks > 0)
    if is_within_one.any():
        index = int(is_above_one.argmax())
        raise DataError(
            f"{origins[index]}: a pixel is {peaks[index]:g}, but those of "
            f"{origins[int(is_within_one.argmax())]} are from 0 to 1, so two ranges seem to be "
            f"mixed; {advice}"
        )
    if peaks.max() <= _MAX_AMBIGUOUS_PEAK:
        raise DataError(
            f"{origins[int(peaks.argmax())]}: the brightest pixel of all is {peaks.max():g}, "
            f"which suits neither 0 to 1 nor 0 to 255; {advice}"
        )
    return 255


def _get_pixel_axes(examples: Examples) -> tuple[int, ...]:
    return tuple(range(1, examples.images.ndim))


def convert_to_grey(images: NDArray[Any], pixel_max: float) -> NDArray[np.float32]:
    """Convert (count, height, width), or L, LA, RGB or RGBA on a last axis, ignoring alpha."""
    channels = images[..., None] if images.ndim == 3 else images
    weights = _LUMA_WEIGHTS if channels.shape[-1] >= 3 else np.ones(1, dtype=np.float32)
    divisor = np.float32(pixel_max) * weights.sum()
    grey = np.zeros(channels.shape[:-1], dtype=np.float32)
    chunk_size = math.ceil(_CHUNK_PIXELS / math.prod(grey.shape[1:]))
    for start in range(0, len(grey), chunk_size):
        source = channels[start : start + chunk_size]
        chunk = grey[start : start + chunk_size]
        for channel, weight in enumerate(weights):
            chunk += np.multiply(source[..., channel], weight, dtype=np.float32)
        chunk /= divisor
        chunk.clip(0, 1, out=chunk)
    return grey


def extract_opacity(images: NDArray[Any], alpha_max: float) -> NDArray[np.float32] | None:
    """Return the alpha channel of LA or RGBA images from 0 to 1, or None if there is none."""
    if images.ndim == 3 or images.shape[-1] not in (2, 4):
        return None
    opacity: NDArray[np.float32] = np.divide(images[..., -1], alpha_max, dtype=np.float32)
    return opacity


def describe_foreground(
    origin: str, grey: NDArray[np.float32], opacity: NDArray[np.float32]
) -> Foreground | None:
    """Describe the visible part of one image. Return None if the image is opaque."""
    if opacity.min() >= 1:
        return None
    on_black = grey * opacity
    min_contrast = _MIN_CONTRAST * opacity.max()
    invisible_on: Background | None = None
    if on_black.max() < min_contrast:
        invisible_on = "black"
    elif (opacity - on_black).max() < min_contrast:
        invisible_on = "white"
    is_light = bool(on_black.sum() > (1 - _MIN_CONTRAST) * opacity.sum())
    return Foreground(origin, is_light, invisible_on)


def select_background(
    foregrounds: Sequence[Foreground], background: Background | None
) -> Background | None:
    """Return the one background of a set of images, on which every one of them is visible.

    Unless `background` is given, it is white, as in an image viewer, or black if a foreground is
    nearly white. It is None if no image has transparent pixels.
    """
    if not foregrounds:
        return background
    invisible = {item.invisible_on: item.origin for item in reversed(foregrounds)}
    if background is not None:
        if background in invisible:
            raise DataError(
                f"{invisible[background]}: the image is {background} on a transparent background, "
                f"so it is blank with {format_parameter('background', background)}; "
                "use the other background, or save the image without transparency"
            )
        return background
    if "black" in invisible and "white" in invisible:
        raise DataError(
            f"{invisible['black']}: the image is black on a transparent background, but "
            f"{invisible['white']} is white on one, so no background shows both; "
            "save them in one colour, or without transparency"
        )
    is_any_light = any(item.is_light for item in foregrounds) or "white" in invisible
    return "black" if is_any_light and "black" not in invisible else "white"


def fill_background(
    grey: NDArray[np.float32], opacity: NDArray[np.float32] | None, background: Background | None
) -> NDArray[np.float32]:
    """Composite `grey` over `background`, in place. None is white."""
    if opacity is None:
        return grey
    grey *= opacity
    if background != "black":
        grey += 1 - opacity
    return grey.clip(0, 1, out=grey)


def resize_image(image: NDArray[np.float32], shape: Shape) -> NDArray[np.float32]:
    """Resize a greyscale image. Pillow's bilinear filter antialiases, which keeps thin strokes."""
    if image.shape == shape:
        return image
    resized = Image.fromarray(image).resize(shape[::-1], Image.Resampling.BILINEAR)
    return np.asarray(resized).clip(0, 1)
