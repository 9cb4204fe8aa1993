"""Resampling filters that `torch.nn.functional.interpolate` lacks, as matrices for one axis."""

from typing import Literal

import torch
from torch import Tensor

Filter = Literal["area", "lanczos"]


def build_filter_weights(
    input_size: int, output_size: int, kind: Filter, dtype: torch.dtype | None = None
) -> Tensor:
    """Return the weight of each input pixel in each output pixel, as (output_size, input_size).

    "area" weights pixels by their overlap, which PyTorch's mode of that name does only at integer
    ratios. "lanczos" is Pillow's three-lobe filter.
    """
    ratio = input_size / output_size
    input_centres = torch.arange(input_size, dtype=dtype) + 0.5
    output_centres = (torch.arange(output_size, dtype=dtype)[:, None] + 0.5) * ratio
    distances = (input_centres - output_centres).abs()
    if kind == "area":
        weights = ((ratio + 1) / 2 - distances).clamp(0, min(ratio, 1))
    else:
        # Downsampling widens the filter, to prevent aliasing.
        scaled = distances / max(ratio, 1)
        weights = scaled.sinc() * (scaled / 3).sinc() * (scaled < 3)
    return weights / weights.sum(dim=1, keepdim=True)
