"""The novel enhanced quantum representation (NEQR)."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightloom._checks import check_integer
from lightloom.backends.cpu.matches import compute_match_fractions
from lightloom.images._gates import QubitGate
from lightloom.images._pixels import ImageBatch, pad_to_powers_of_two, unflatten_counts
from lightloom.images._representation import Representation
from lightloom.images._synthesis import synthesise_colours

# Resizing puts many pixels halfway between two levels. They round up, whatever their float error.
_ROUNDING_OFFSET = 0.5 + 1e-4


@dataclass(frozen=True)
class NEQR(Representation):
    """Encode N pixels as Σ |vᵢ⟩|i⟩ / √N, each rounded to one of 2**bits levels.

    The overlap of two images is the fraction of equal pixels. `Representation` has the methods.

    Args:
        bits: The number of colour qubits, from 1 to 16.
        white: The value of a white pixel. By default 255 for integers, and otherwise 1.
        size: A side or a (height, width) to resize images to first.
        fit: "keep", "resize" or "pad", for a side that is not a power of two.
        shots: The number of shots that estimate each kernel entry. By default, entries are exact.
        depolarising: The probability that the state is replaced by the maximally mixed one.
        seed: Seeds the shots of every call. By default they come from PyTorch's generator.

    Example:
        >>> images = np.array([[[0, 127]], [[0, 126]]])
        >>> float(NEQR().overlaps(images)[0, 1]), float(NEQR(bits=4).overlaps(images)[0, 1])
        (0.5, 1.0)

    References:
        Zhang, Lu, Gao and Wang, "NEQR: a novel enhanced quantum representation of digital
        images" (2013).
    """

    bits: int = 8

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "bits", check_integer("bits", self.bits, 1, 16))

    @property
    def _colour_qubit_count(self) -> int:
        return self.bits

    @property
    def _max_level(self) -> int:
        return (1 << self.bits) - 1

    @property
    def _max_ambiguous_peak(self) -> int:
        return self._max_level if self.bits < 8 else 1

    def _encode_pixels(self, batch: ImageBatch) -> Tensor:
        scaled = super()._encode_pixels(batch).detach() * self._max_level
        return scaled.add_(_ROUNDING_OFFSET).floor_()

    def _compute_states(self, pixels: Tensor) -> Tensor:
        levels = pad_to_powers_of_two(pixels).flatten(1).long()
        amplitudes = torch.full_like(pixels, pixels.shape[1:].numel() ** -0.5)
        amplitudes = pad_to_powers_of_two(amplitudes).flatten(1)
        states = pixels.new_zeros(len(pixels), self._max_level + 1, levels.shape[1])
        return states.scatter_(1, levels[:, None], amplitudes[:, None]).flatten(1)

    def _compute_overlaps(self, x: Tensor, y: Tensor | None, squared: bool) -> Tensor:
        x_levels = self._convert_to_integers(x)
        y_levels = x_levels if y is None else self._convert_to_integers(y)
        return compute_match_fractions(x_levels, y_levels, self.bits, x.dtype, squared).to(x)

    def _build_gates(self, pixels: Tensor) -> list[QubitGate]:
        levels = self._convert_to_integers(pad_to_powers_of_two(pixels))
        bit_planes = (levels >> np.arange(self.bits)[::-1, None]) & 1
        return synthesise_colours(math.pi * bit_planes, pixels.shape[1:])

    def _estimate_images(
        self, counts: Tensor, shape: tuple[int, ...], norm: Any
    ) -> tuple[Tensor, Tensor]:
        # Under noise a position shows several levels, and the most frequent one is taken.
        max_counts, levels = unflatten_counts(counts, shape).max(1)
        return levels.to(counts) * (self.white or 1) / self._max_level, max_counts == 0

    def _convert_to_integers(self, pixels: Tensor) -> NDArray[Any]:
        return pixels.flatten(1).numpy(force=True).astype(np.min_scalar_type(self._max_level))
