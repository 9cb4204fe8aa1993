"""What a simulation computes from each sample's columns. Every result is a row of reals."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch

from lightloom.backends.expansion import PolynomialExpansion
from lightloom.backends.fock_index import FockIndex
from lightloom.backends.sparse import SparseChain


@dataclass(frozen=True)
class Columns:
    """The columns themselves, as pairs of real numbers."""

    modes: int
    columns: int

    @property
    def width(self) -> int:
        return 2 * self.modes * self.columns


@dataclass(frozen=True)
class Intensities:
    """The mean photon count of each mode, with `photon_counts[c]` photons entering column c."""

    mode_count: int
    photon_counts: tuple[int, ...]

    @property
    def width(self) -> int:
        return self.mode_count


@dataclass(frozen=True)
class SLOSMeasurement:
    """Every outcome's probability, or its amplitude as a pair of reals.

    `photon_counts[c]` photons enter column c. The output state is a product of one linear form
    for each photon, which SLOS (strong linear optical simulation) expands one photon at a time.
    """

    mode_count: int
    photon_counts: tuple[int, ...]
    amplitudes: bool = False
    collision_free: bool = False
    normalised: bool = False
    min_success: float = 0.0
    """If `normalised`, a row whose probabilities sum to no more than this is exactly uniform."""

    @property
    def fock_index(self) -> FockIndex:
        return FockIndex(self.mode_count, self.collision_free)

    @property
    def degree(self) -> int:
        return sum(self.photon_counts)

    @cached_property
    def outcome_count(self) -> int:
        return self.fock_index.count_states(self.degree)

    @cached_property
    def state_count(self) -> int:
        """The number of amplitudes in all levels together."""
        return self.fock_index.count_states_up_to(self.degree)

    @property
    def width(self) -> int:
        return self.outcome_count * (2 if self.amplitudes else 1)

    @property
    def multiplications(self) -> int:
        """Real multiply-adds in one sample's forward pass: four for each transition."""
        free_modes = [self.mode_count - level * self.collision_free for level in range(self.degree)]
        return 4 * sum(
            self.fock_index.count_states(level) * modes for level, modes in enumerate(free_modes)
        )

    def schedule_photons(self) -> list[tuple[int, float]]:
        """Return each photon's column and gain, in the order of adding them.

        Columns are interleaved in proportion to their photons, because adding them one column after
        another amplifies rounding errors exponentially. The gains apply the factorials level by
        level, so that nothing overflows.
        """
        photons = sorted(
            ((ordinal - 0.5) / count, column, ordinal)
            for column, count in enumerate(self.photon_counts)
            for ordinal in range(1, count + 1)
        )
        return [
            (column, math.sqrt(level / ordinal))
            for level, (_, column, ordinal) in enumerate(photons, 1)
        ]


def get_success_floor(dtype: torch.dtype, min_success: float = 0.0) -> float:
    """Return the largest sum of probabilities that normalisation treats as zero.

    A row at or below it is uniform, with a zero gradient. Any other row is divided by its exact
    sum, whose reciprocal leaves room for the incoming gradient in `dtype`.
    """
    return max(min_success, 1e-30 if dtype == torch.float32 else 1e-300)


Measurement = Columns | Intensities | SLOSMeasurement | PolynomialExpansion | SparseChain
