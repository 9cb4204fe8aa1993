"""Converting users' images to tensors (count, channels, height, width) with pixels from 0 to 1.

The value of white comes from the `white` option or else from the dtype, never from the pixels, so
an image is scaled in the same way in every batch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightloom._filters import build_filter_weights

_CHANNEL_COUNTS = (1, 3)
_RANGE_TOLERANCE = 1e-6  # Arithmetic in float32 can leave a pixel just outside the range.


@dataclass(frozen=True)
class ImageBatch:
    """The validated images of one argument."""

    name: str
    """The name of the argument, for error messages."""
    pixels: Tensor
    is_single: bool
    """Whether the argument was one image without a batch axis."""
    integer_peak: float
    """The largest value before scaling if the dtype is an integer type, and otherwise 0."""

    def describe_image(self, index: int) -> str:
        return "the image" if self.is_single else f"image {index} of {self.name}"


def convert_to_float_tensor(name: str, values: Any) -> tuple[Tensor, bool]:
    """Return `values` in the precision of the results, and whether they were integers."""
    if isinstance(values, Sequence) and values and all(map(torch.is_tensor, values)):
        raise TypeError(
            f"{name} must be one array or tensor, got a list of tensors; join them with torch.stack"
        )
    if isinstance(values, Tensor):
        if values.is_complex():
            raise TypeError(f"{name} must hold real numbers, got {values.dtype}")
        if values.is_floating_point():
            return values.to(torch.promote_types(values.dtype, torch.float32)), False
        default_dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
        return values.to(default_dtype), values.dtype != torch.bool
    try:
        array = np.asarray(values)
    except ValueError:
        raise ValueError(f"{name} must all have one shape") from None
    if array.dtype.kind not in "buif":
        raise TypeError(f"{name} must hold real numbers, got {array.dtype}")
    dtype = np.float32 if array.dtype.kind == "f" and array.itemsize <= 4 else np.float64
    return torch.from_numpy(np.array(array, dtype, order="C")), array.dtype.kind in "ui"


def convert_like(result: Tensor, *inputs: Any) -> Any:
    """Return `result` on the device of the first tensor in `inputs`, or else as an array."""
    devices = [value.device for value in inputs if isinstance(value, Tensor)]
    return result.to(devices[0]) if devices else result.numpy()


def has_channels_last(shape: Sequence[int]) -> bool:
    """Return whether the three axes of one image are read as (height, width, channels)."""
    return shape[-1] in _CHANNEL_COUNTS


def move_channels_first(name: str, images: Tensor, is_single: bool) -> Tensor:
    """Return a view (count, channels, height, width) of greyscale or multichannel images."""
    if images.ndim == 3 and 0 not in images.shape[1:]:
        return images[:, None]
    if images.ndim == 4 and 0 not in images.shape[1:]:
        if has_channels_last(images.shape[1:]):
            return images.movedim(-1, 1)
        if images.shape[1] in _CHANNEL_COUNTS:
            return images
    expected = "(height, width)" if is_single else "(count, height, width)"
    actual = images.shape[1:] if is_single else images.shape
    raise ValueError(
        f"{name} must be shaped {expected}, or have 1 or 3 channels before the height or after "
        f"the width, got {tuple(actual)}"
    )


def build_batch(
    name: str, images: Any, white: float | None, single_ndims: tuple[int, ...]
) -> ImageBatch:
    """Validate and scale `images`, which is one image if its `ndim` is in `single_ndims`."""
    values, is_integer = convert_to_float_tensor(name, images)
    is_single = values.ndim in single_ndims
    values = move_channels_first(name, values[None] if is_single else values, is_single)
    pixel_max = white or (255 if is_integer else 1)
    minima = values.detach().amin((1, 2, 3))
    peaks = values.detach().amax((1, 2, 3))
    integer_peak = float(peaks.max()) if is_integer and len(peaks) else 0
    pixels = values if pixel_max == 1 else values / pixel_max
    batch = ImageBatch(name, pixels, is_single, integer_peak)

    tolerance = pixel_max * _RANGE_TOLERANCE
    is_valid = (minima >= -tolerance) & (peaks <= pixel_max + tolerance)
    if is_valid.all():
        return batch
    index = int((~is_valid).nonzero()[0])
    is_negative = minima[index] < -tolerance
    value = minima[index] if is_negative else peaks[index]
    actual = "that is NaN" if value.isnan() else f"of {float(value):g}"
    message = (
        f"{batch.describe_image(index)} has a pixel {actual}, "
        f"but pixels must be from 0 to {pixel_max:g}"
    )
    if white is None and not is_negative and value.isfinite():
        kind = "integers" if is_integer else "floats"
        example = 255 if value <= 255 else 65535
        message += f" as {kind}; for another range pass white, such as white={example}"
    raise ValueError(message)


def check_range_is_unambiguous(batches: Sequence[ImageBatch], max_ambiguous_peak: int) -> None:
    """Refuse integer images whose peak could mean either white or nearly black."""
    brightest = max(batches, key=lambda batch: batch.integer_peak)
    if 0 < brightest.integer_peak <= max_ambiguous_peak:
        raise ValueError(
            f"the brightest pixel of {brightest.name} is {brightest.integer_peak:g}, so its range "
            f"is ambiguous; pass white={max_ambiguous_peak} if that is white, "
            "or white=255 if it is nearly black"
        )


def resize_images(pixels: Tensor, size: Sequence[int]) -> Tensor:
    """Resize the last two axes by averaging over areas."""
    if pixels.shape[-2:] == tuple(size):
        return pixels
    row_weights, column_weights = (
        build_filter_weights(old, new, "area", torch.float64).to(pixels)
        for old, new in zip(pixels.shape[-2:], size, strict=True)
    )
    with torch.autocast(pixels.device.type, enabled=False):
        return row_weights @ pixels @ column_weights.T


def count_index_bits(sizes: Sequence[int]) -> list[int]:
    """Return the number of qubits that index an axis of each size."""
    return [(size - 1).bit_length() for size in sizes]


def round_up_to_powers_of_two(sizes: Sequence[int]) -> list[int]:
    return [1 << bit_count for bit_count in count_index_bits(sizes)]


def pad_to_powers_of_two(values: Tensor, axis_count: int = 3) -> Tensor:
    """Append zeros along each of the last `axis_count` axes."""
    sizes = values.shape[-axis_count:][::-1]
    padding = []
    for size, padded_size in zip(sizes, round_up_to_powers_of_two(sizes), strict=True):
        padding += [0, padded_size - size]
    return torch.nn.functional.pad(values, padding) if any(padding) else values


def unflatten_counts(counts: Tensor, shape: Sequence[int]) -> Tensor:
    """Reshape (count, outcomes) to (count, colours, channels, height, width), without padding."""
    channel_count, height, width = shape
    padded = torch.unflatten(counts, 1, (-1, *round_up_to_powers_of_two(shape)))
    return padded[..., :channel_count, :height, :width]
