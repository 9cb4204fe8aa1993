"""Matrix product states (MPS) that map a weight's index and one input value to the weight."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

_BINARY_INIT_STD = 1e-9
_DIGIT_INIT_STD = 0.2


class BinaryMPS(nn.Module):
    """Output k is entry (0, 0) of a product of one matrix for each bit of k and one for input k.

    A site with the value u contributes B + uA + (1 − u)A′, where `cores` holds A and A′. Each half
    of the chain has one B in `biases`, and the matrix `centre` lies between the halves.
    """

    def __init__(self, output_count: int, bond_dimension: int) -> None:
        super().__init__()
        self.output_count = output_count
        site_count = (output_count - 1).bit_length() + 1
        identity = torch.eye(bond_dimension)
        self.cores = nn.Parameter(_BINARY_INIT_STD * torch.randn(site_count, 2, *identity.shape))
        self.biases = nn.Parameter(identity + _BINARY_INIT_STD * torch.randn(2, *identity.shape))
        self.centre = nn.Parameter(identity + _BINARY_INIT_STD * torch.randn(identity.shape))

    def compute_coefficients(self) -> tuple[Tensor, Tensor]:
        """Return `offsets` and `gains`, such that the outputs are `offsets + gains * inputs`."""
        site_count, _, bond_dimension, _ = self.cores.shape
        middle = site_count // 2
        is_right_half = torch.arange(site_count, device=self.cores.device) >= middle
        constant = self.cores[:, 1] + self.biases[is_right_half.long()]
        linear = self.cores[:, 0] - self.cores[:, 1]
        # The bits 0 and 1 have the values −1 and 1.
        site_matrices = torch.stack([constant - linear, constant + linear], dim=2).unbind()
        # Indices with a common prefix share a row of `left`, and with a common suffix a column of
        # `right`.
        left = torch.eye(1, bond_dimension).to(linear)
        for matrices in site_matrices[:middle]:
            left = (left @ matrices.flatten(1)).view(-1, bond_dimension)
        right = torch.stack([constant[-1, :, 0], linear[-1, :, 0]], dim=1)
        for matrices in reversed(site_matrices[middle:-1]):
            right = (matrices.flatten(0, 1) @ right).view(bond_dimension, -1)
        offsets, gains = (left @ self.centre @ right).view(-1, 2)[: self.output_count].unbind(1)
        return offsets, gains

    def forward(self, inputs: Tensor) -> Tensor:
        offsets, gains = self.compute_coefficients()
        return offsets + gains * inputs


class DigitMPS(nn.Module):
    """An MPS with one site for each digit of the index k, in a large base.

    The last site also reads input k. Far fewer parameters are redundant than in `BinaryMPS`. For
    inputs with mean 1, the initial outputs have a variance near 1.
    """

    def __init__(self, output_count: int, bond_dimension: int, site_count: int) -> None:
        super().__init__()
        self.output_count = output_count
        base = math.ceil(output_count ** (1 / site_count))
        bonds = pairwise([1, *[bond_dimension] * (site_count - 1), 1])
        # The last site has an offset and a gain for each digit.
        site_sizes = [*[base] * (site_count - 1), 2 * base]
        self.cores = nn.ParameterList(
            _DIGIT_INIT_STD * torch.randn(left, size, right)
            for (left, right), size in zip(bonds, site_sizes, strict=True)
        )

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.new_ones(1, 1)
        for core in self.cores:
            initial_gain = _DIGIT_INIT_STD * len(core) ** 0.5
            rows = (rows @ core.flatten(1) / initial_gain).view(-1, core.shape[2])
        offsets, gains = rows.view(-1, 2)[: self.output_count].unbind(1)
        return offsets + gains * (inputs - 1) / 2
