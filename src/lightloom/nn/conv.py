"""A convolution whose kernel is a photonic layer."""

import math
from typing import Any

import torch
from torch import Tensor

from lightloom import _checks
from lightloom.nn.layer import PhotonicLayer

type Pair = int | tuple[int, int]


class PhotonicConv2d(torch.nn.Module):
    """Apply a photonic layer to every patch of an image. Each of its values becomes a channel.

    A patch, flattened by channel, row and column, is the layer's features, or its amplitudes if it
    has no features.

    Args:
        layer: A layer that takes either features or amplitudes, and no input blocks.
        kernel_size: The height and width of a patch, or one integer for both.
        stride: The step between patches, in pixels.
        padding: The zeros added on each side, in pixels.
        dilation: The step between the pixels of a patch.
        in_channels: If given, a trained linear map turns a patch of this many channels into the
            layer's input. By default, the layer's input size determines the channels.

    Raises:
        ValueError: If a patch does not match the layer's input, and `in_channels` is None.

    Shape:
        (..., in_channels, height, width) to (..., layer.out_features, out_height, out_width).

    Example:
        >>> layer = ll.PhotonicLayer(ll.Circuit(4).mesh().encode().mesh(), [1, 0, 1, 0])
        >>> ll.PhotonicConv2d(layer, 2, stride=2)(torch.rand(8, 1, 6, 6)).shape
        torch.Size([8, 10, 3, 3])
    """

    def __init__(
        self,
        layer: PhotonicLayer,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair = 0,
        dilation: Pair = 1,
        *,
        in_channels: int | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(layer, PhotonicLayer):
            raise TypeError(f"layer must be a PhotonicLayer, got {_checks.format_type(layer)}")
        self.layer = layer
        self.out_channels = layer.out_features
        self.kernel_size = _check_pair("kernel_size", kernel_size, 1)
        self.stride = _check_pair("stride", stride, 1)
        self.padding = _check_pair("padding", padding, 0)
        self.dilation = _check_pair("dilation", dilation, 1)
        if layer.circuit.input_blocks or bool(layer.in_features) == bool(layer.in_amplitudes):
            raise ValueError(
                "layer must take one vector for each sample, features or amplitudes, got "
                f"{layer.in_features} features, {layer.in_amplitudes} amplitudes and "
                f"{len(layer.circuit.input_blocks)} input blocks"
            )

        input_size = layer.in_features or layer.in_amplitudes
        self.projection = None
        if in_channels is None:
            patch_area = math.prod(self.kernel_size)
            if input_size % patch_area:
                raise ValueError(
                    f"kernel_size gives patches of {patch_area} numbers for each channel, but "
                    f"layer takes {input_size}: pass in_channels to learn a map between them"
                )
            self.in_channels = input_size // patch_area
        else:
            self.in_channels = _checks.check_integer("in_channels", in_channels, 1)
            geometry = (self.kernel_size, self.stride, self.padding, self.dilation)
            projection = torch.nn.Conv2d(self.in_channels, input_size, *geometry)
            self.projection = projection.to(layer.weights)

    def forward(self, images: Tensor) -> Tensor:
        """Evaluate the layer on every patch.

        Args:
            images: Shaped (..., in_channels, height, width).

        Returns:
            The values, shaped (..., out_channels, out_height, out_width).

        Raises:
            ValueError: If `images` has other channels, or is smaller than a patch.
        """
        is_tensor = isinstance(images, Tensor)
        if not is_tensor or images.ndim < 3 or images.shape[-3] != self.in_channels:
            actual = tuple(images.shape) if is_tensor else _checks.format_type(images)
            raise ValueError(
                f"images must be a tensor shaped (..., {self.in_channels}, height, width), "
                f"got {actual}"
            )
        span_height = (self.kernel_size[0] - 1) * self.dilation[0] + 1
        span_width = (self.kernel_size[1] - 1) * self.dilation[1] + 1
        height, width = images.shape[-2:]
        if height + 2 * self.padding[0] < span_height or width + 2 * self.padding[1] < span_width:
            raise ValueError(
                f"images of {(height, width)} pixels are smaller than a patch of "
                f"{(span_height, span_width)}"
            )
        batch_shape = images.shape[:-3]
        batch = images.reshape(math.prod(batch_shape), *images.shape[-3:])
        if self.projection is None:
            patches = self._extract_patches(batch, span_height, span_width)
        elif self.kernel_size == (1, 1) and self.stride != (1, 1):
            # oneDNN overruns a buffer in the weight gradient here (uxlfoundation/oneDNN#6035).
            pixels = self._extract_patches(batch, span_height, span_width)
            weight = self.projection.weight.flatten(1)
            patches = torch.nn.functional.linear(pixels, weight, self.projection.bias)
        else:
            patches = self.projection(batch).movedim(1, -1)
        values: Tensor = self.layer(patches).movedim(-1, 1).contiguous()
        return values.view(*batch_shape, *values.shape[1:])

    def extra_repr(self) -> str:
        names = ("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation")
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)

    def _extract_patches(self, images: Tensor, span_height: int, span_width: int) -> Tensor:
        """Return the patches, shaped (batch, out_height, out_width, patch size)."""
        if any(self.padding):
            vertical, horizontal = self.padding
            images = torch.nn.functional.pad(images, (horizontal, horizontal, vertical, vertical))
        row_count = images.shape[-2] - span_height + 1
        column_count = images.shape[-1] - span_width + 1
        row_step, column_step = self.stride
        # Shifted views of the image are several times faster than `unfold`, mainly in backward.
        views = [
            images[..., top : top + row_count : row_step, left : left + column_count : column_step]
            for top in range(0, span_height, self.dilation[0])
            for left in range(0, span_width, self.dilation[1])
        ]
        return torch.stack([view.movedim(1, -1) for view in views], -1).flatten(-2)


def _check_pair(name: str, value: Any, minimum: int) -> tuple[int, int]:
    values = value if isinstance(value, list | tuple) else (value, value)
    if len(values) != 2:
        raise ValueError(f"{name} must be one integer or two, got {value!r}")
    first, second = (_checks.check_integer(name, item, minimum) for item in values)
    return first, second
