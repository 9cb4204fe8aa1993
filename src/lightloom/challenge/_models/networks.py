"""Classical layers that several methods and baselines share."""

from itertools import pairwise

import torch
from torch import Tensor, nn


def build_mlp(*widths: int) -> nn.Sequential:
    """Return linear layers through `widths`, with a ReLU after each but the last."""
    layers: list[nn.Module] = []
    for in_features, out_features in pairwise(widths):
        layers += [nn.Linear(in_features, out_features), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


class ToChannelsLast(nn.Module):
    """Convert greyscale images or feature maps to channels-last feature maps.

    A CPU convolves and pools several times faster in this memory format.
    """

    def forward(self, maps: Tensor) -> Tensor:
        if maps.ndim == 3:
            maps = maps[:, None]
        return maps.to(memory_format=torch.channels_last)


class SmallCNN(nn.Module):
    """Map each greyscale image to a feature vector.

    Each entry of `channels` adds a 3×3 convolution, a ReLU and 2×2 max pooling.
    """

    def __init__(
        self, image_shape: tuple[int, int], channels: tuple[int, ...], padding: int
    ) -> None:
        super().__init__()
        self.to_channels_last = ToChannelsLast()
        self.layers = nn.Sequential()
        height, width = image_shape
        for in_channels, out_channels in pairwise((1, *channels)):
            self.layers.append(nn.Conv2d(in_channels, out_channels, 3, padding=padding))
            # Pooling commutes with the ReLU, which then has a quarter of the inputs.
            # `ceil_mode` keeps the last row or column of an odd size.
            self.layers.append(nn.MaxPool2d(2, ceil_mode=True))
            self.layers.append(nn.ReLU())
            height = (height + 2 * padding - 1) // 2
            width = (width + 2 * padding - 1) // 2
        self.out_features = channels[-1] * height * width

    def forward(self, images: Tensor) -> Tensor:
        maps: Tensor = self.layers(self.to_channels_last(images))
        return maps.flatten(1)


class ConcatBranches(nn.Module):
    """Apply each branch to the same input, and concatenate the outputs along dimension 1."""

    def __init__(self, *branches: nn.Module) -> None:
        super().__init__()
        self.branches = nn.ModuleList(branches)

    def fit(self, values: Tensor) -> None:
        for branch in self.branches:
            if callable(fit := getattr(branch, "fit", None)):
                fit(values)

    def forward(self, values: Tensor) -> Tensor:
        return torch.cat([branch(values) for branch in self.branches], dim=1)
