"""Index tables of Fock space, with one level for each photon number.

Write a state as the sorted list of its photons' modes; a level orders those lists
lexicographically. A state is then its first mode followed by a state of the level below, and the
states that share a first mode map to a contiguous range of that level. Every table follows from
this in a few array operations.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

IntArray = NDArray[np.int64]
ABSENT = -1


class PhotonLevel(NamedTuple):
    """The tables of the states with one photon number.

    Attributes:
        first: The lowest occupied mode of each state.
        rest: The index, one level down, of the state without that photon.
        norms: √(∏tⱼ! / photons!), which turns a polynomial's coefficient into an amplitude.
        child_indices: Shaped (states one level down, modes): the state after adding a photon to
            that mode, or `ABSENT`.
    """

    first: IntArray
    rest: IntArray
    norms: NDArray[np.float64]
    child_indices: IntArray


@dataclass(frozen=True)
class FockIndex:
    mode_count: int
    collision_free: bool = False

    def count_states(self, photon_count: int, from_mode: int = 0) -> int:
        """Count the states that have all their photons in `from_mode` or later."""
        mode_count = self.mode_count - from_mode
        if self.collision_free:
            return math.comb(mode_count, photon_count)
        return math.comb(max(mode_count + photon_count - 1, 0), photon_count)

    def count_states_up_to(self, photon_count: int) -> int:
        if self.collision_free:
            return sum(map(self.count_states, range(photon_count + 1)))
        return math.comb(self.mode_count + photon_count, photon_count)

    def compute_starts(self, photon_count: int) -> IntArray:
        """Return, for each mode and one past the last, the first state with no earlier photon."""
        total = self.count_states(photon_count)
        modes = range(self.mode_count + 1)
        return np.array([total - self.count_states(photon_count, mode) for mode in modes])

    def compute_shifts(self, photon_count: int) -> IntArray:
        """Return, for each first mode, a state's index minus that of its `rest`."""
        offset = int(self.collision_free)
        rest_starts = self.compute_starts(photon_count - 1)[offset : offset + self.mode_count]
        return self.compute_starts(photon_count)[:-1] - rest_starts

    def build_levels(self, photon_count: int) -> list[PhotonLevel]:
        """Return the levels from the vacuum to `photon_count` photons."""
        modes = np.arange(self.mode_count)
        no_children = np.empty((0, self.mode_count), np.int64)
        level = PhotonLevel(np.array([self.mode_count]), np.array([0]), np.ones(1), no_children)
        levels = [level]
        first_mode_counts = np.zeros(1)
        for degree in range(1, photon_count + 1):
            shifts = self.compute_shifts(degree)
            children = np.arange(len(level.first))[:, None] + shifts
            if degree > 1:
                rest_children = level.child_indices[level.rest]
                shifted = rest_children + shifts[level.first, None]
                later_children = np.where(rest_children == ABSENT, ABSENT, shifted)
                becomes_first = modes < level.first[:, None] + (not self.collision_free)
                children = np.where(becomes_first, children, later_children)
            if self.collision_free:
                children[modes == level.first[:, None]] = ABSENT
            first = np.repeat(modes, np.diff(self.compute_starts(degree)))
            rest = np.arange(len(first)) - shifts[first]
            first_mode_counts = np.where(level.first[rest] == first, first_mode_counts[rest] + 1, 1)
            norms = level.norms[rest] * np.sqrt(first_mode_counts / degree)
            level = PhotonLevel(first, rest, norms, children)
            levels.append(level)
        return levels
