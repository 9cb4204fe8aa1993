"""The flexible representation of quantum images (FRQI)."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightloom.images._gates import QubitGate
from lightloom.images._pixels import pad_to_powers_of_two, unflatten_counts
from lightloom.images._representation import Representation
from lightloom.images._synthesis import synthesise_colours


@dataclass(frozen=True)
class FRQI(Representation):
    """Encode N pixels as Σ (cos θᵢ|0⟩ + sin θᵢ|1⟩)|i⟩ / √N, with θ from 0 (black) to π/2 (white).

    The overlap of two images is the mean of cos(θᵢ − θ′ᵢ). `Representation` has the methods.

    Args:
        white: The value of a white pixel. By default 255 for integers, and otherwise 1.
        size: A side or a (height, width) to resize images to first.
        fit: "keep", "resize" or "pad", for a side that is not a power of two.
        shots: The number of shots that estimate each kernel entry. By default, entries are exact.
        depolarising: The probability that the state is replaced by the maximally mixed one.
        seed: Seeds the shots of every call. By default they come from PyTorch's generator.

    Example:
        >>> FRQI().state(np.array([[0, 255]])).round(3).tolist()
        [0.707, 0.0, 0.0, 0.707]

    References:
        Le, Dong and Hirota, "A flexible representation of quantum images for polynomial
        preparation, image compression, and processing operations" (2011).
    """

    @property
    def _colour_qubit_count(self) -> int:
        return 1

    def _compute_states(self, pixels: Tensor) -> Tensor:
        return pad_to_powers_of_two(_compute_amplitudes(pixels)).flatten(1)

    def _compute_features(self, pixels: Tensor) -> Tensor:
        return _compute_amplitudes(pixels).flatten(1)

    def _build_gates(self, pixels: Tensor) -> list[QubitGate]:
        angles = math.pi * pad_to_powers_of_two(pixels).flatten(1).double().numpy()
        return synthesise_colours(angles, pixels.shape[1:])

    def _estimate_images(
        self, counts: Tensor, shape: tuple[int, ...], norm: Any
    ) -> tuple[Tensor, Tensor]:
        cosines, sines = unflatten_counts(counts, shape).sqrt().unbind(1)
        images = torch.atan2(sines, cosines) / (math.pi / 2) * (self.white or 1)
        return images, cosines + sines == 0


def _compute_amplitudes(pixels: Tensor) -> Tensor:
    """Return the amplitudes, shaped (count, 2, channels, height, width)."""
    angles = pixels * (math.pi / 2)
    return torch.stack([angles.cos(), angles.sin()], 1).div_(math.sqrt(pixels.shape[1:].numel()))
