"""Random shifts, rotations and zooms of training images."""

import math

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample

# At strength 1. The shift is a fraction of the side: two pixels of 28.
_MAX_SHIFT = 1 / 14
_MAX_ROTATION = math.radians(12)
_MAX_LOG_ZOOM = 0.12
_CHUNK_SIZE = 256  # The sampling grids of one chunk fit in the cache.


def augment_images(images: Tensor, strength: float) -> Tensor:
    """Apply a random affine map to each of `images`, (count, height, width), padding by border."""
    count, height, width = images.shape
    shift_x, shift_y, rotation, zoom = (strength * (2 * torch.rand(4, count) - 1)).to(images)
    scale = (_MAX_LOG_ZOOM * zoom).exp()
    cosine = scale * (_MAX_ROTATION * rotation).cos()
    sine = scale * (_MAX_ROTATION * rotation).sin()
    # Both coordinates run from −1 to 1, so a rotation must correct for the aspect ratio.
    x_row = (cosine, -sine * height / width, 2 * _MAX_SHIFT * shift_x)
    y_row = (sine * width / height, cosine, 2 * _MAX_SHIFT * shift_y)
    matrices = torch.stack(x_row + y_row, dim=1).view(count, 2, 3)
    chunks = map(_warp_images, images.split(_CHUNK_SIZE), matrices.split(_CHUNK_SIZE))
    return torch.cat(list(chunks))


def _warp_images(images: Tensor, matrices: Tensor) -> Tensor:
    channels = images[:, None]
    grid = affine_grid(matrices, list(channels.shape), align_corners=False)
    return grid_sample(channels, grid, padding_mode="border", align_corners=False)[:, 0]
