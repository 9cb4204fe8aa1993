"""Glynn's formula for a permanent whose row i is repeated `counts[i]` times.

The permanent is ∏ counts! times the coefficient of ∏ zᵢ**counts[i] in ∏ⱼ Σᵢ zᵢ·A[i, j]. A sum in
which each zᵢ takes counts[i] + 1 points of a circle extracts that coefficient; for single rows the
points are Glynn's ±1. With radii proportional to √counts, the terms cancel far less than in the
better known sum with binomial weights.
"""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightloom.backends.torch_compat import is_exporting

MAX_TERMS = 2**39
MAX_ROWS = 300  # Including repeats. A product of that many balanced factors fits in float64.
MAX_FLOAT32_ROWS = 24
_REFERENCE_CHUNK_SIZE = 1 << 22  # Factors held together.


@dataclass(frozen=True)
class Glynn:
    counts: tuple[int, ...]

    @cached_property
    def size(self) -> int:
        return sum(self.counts)

    @cached_property
    def radices(self) -> list[int]:
        """The number of points of each row. By homogeneity, the least repeated row needs one."""
        fixed_row = self.counts.index(min(self.counts))
        return [1 if row == fixed_row else count + 1 for row, count in enumerate(self.counts)]

    @cached_property
    def term_count(self) -> int:
        return math.prod(self.radices)

    @property
    def multiplications(self) -> int:
        """Real multiply-adds: each term updates every column sum and multiplies them."""
        return 6 * self.term_count * self.size

    @cached_property
    def points(self) -> list[NDArray[np.complex128]]:
        circles: list[NDArray[Any]] = []
        for count, radix in zip(self.counts, self.radices, strict=True):
            roots = np.exp(2j * np.pi * np.arange(radix) / radix)
            exact = np.where(4 * np.arange(radix) % radix == 0, roots.round(), roots)
            circles.append(math.sqrt(count / max(self.counts)) * exact)
        return circles

    def compute_scale(self, divisor: int = 1) -> tuple[float, int]:
        """Return m and e such that permanent / `divisor` = m·2**e·Σ ∏ᵢ zᵢ·∏ⱼ Σᵢ zᵢ·A[i, j]."""
        scale = Fraction(1, self.term_count * divisor)
        for count, circle in zip(self.counts, self.points, strict=True):
            scale *= math.factorial(count) / Fraction(circle[0].real) ** (count + 1)
        exponent = scale.numerator.bit_length() - scale.denominator.bit_length()
        return float(scale / Fraction(2) ** exponent), exponent

    def check_limits(self, name: str) -> None:
        """Raise `ValueError`, naming the parameter `name`, if the permanent is too large."""
        if self.size > MAX_ROWS:
            raise ValueError(
                f"{name} needs a permanent of size {self.size:,}, but the limit is {MAX_ROWS}"
            )
        if self.term_count > MAX_TERMS:
            raise ValueError(
                f"{name} needs a permanent of {self.term_count:.3g} terms, but the limit is "
                f"{MAX_TERMS:.3g}: that of {MAX_TERMS.bit_length()} distinct rows"
            )

    def compute_reference_sum(self, matrices: Tensor) -> Tensor:
        """Sum the terms in PyTorch, for complex matrices (..., len(counts), size)."""
        # An exported graph must not depend on the batch size.
        batch_size = 64 if is_exporting() else matrices.shape[:-2].numel()
        chunk_size = max(1, _REFERENCE_CHUNK_SIZE // max(1, batch_size * self.size))
        total = matrices.new_zeros(matrices.shape[:-2])
        for start in range(0, self.term_count, chunk_size):
            terms = np.arange(start, min(start + chunk_size, self.term_count))
            digits = np.unravel_index(terms, self.radices)
            points = np.stack(
                [circle[digit] for circle, digit in zip(self.points, digits, strict=True)], 1
            )
            weights = torch.from_numpy(points.prod(1)).to(matrices)
            factors = torch.from_numpy(points).to(matrices) @ matrices
            # Not `torch.prod`, whose derivatives divide by the factors.
            total = total + math.prod(factors.unbind(-1), start=weights).sum(-1)
        return total
