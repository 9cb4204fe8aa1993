"""Validation and enumeration of Fock states."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightloom import _checks
from lightloom.backends.devices import CPU
from lightloom.backends.fock_index import FockIndex, IntArray
from lightloom.backends.memory import check_memory
from lightloom.fock.resources import run_interruptibly

LARGE_TABLE_SIZE = 1 << 22  # Entries above which one NumPy call on a table can delay Ctrl-C.


def check_state(state: Any, mode_count: int) -> tuple[int, ...]:
    """Return `state` as a tuple with the photon count of each mode."""
    counts = _checks.check_integers("state", state)
    if len(counts) != mode_count:
        raise ValueError(
            f"state must hold a photon count for each of the {mode_count} modes, "
            f"got {len(counts)} counts"
        )
    return counts


def find_occupied_modes(state: tuple[int, ...]) -> tuple[list[int], tuple[int, ...]]:
    """Return the modes that hold photons, and their photon counts."""
    modes = [mode for mode, count in enumerate(state) if count]
    return modes, tuple(state[mode] for mode in modes)


def fock_states(modes: int, photons: int, *, collision_free: bool = False) -> Tensor:
    """Enumerate the Fock states of a number of photons, in descending lexicographic order.

    This is the order of Perceval, and of the columns of `probabilities` and `amplitudes`.

    Args:
        modes: The number of modes, at least 1.
        photons: The total number of photons.
        collision_free: Keep only the states with at most one photon in each mode.

    Returns:
        The photon counts, as an int64 tensor on the CPU.

    Raises:
        MemoryError: If the states exceed the free memory.

    Shape:
        (outcome_count, modes).

    Example:
        >>> ll.fock_states(2, 2).tolist()
        [[2, 0], [1, 1], [0, 2]]
    """
    fock_index = FockIndex(_checks.check_integer("modes", modes, 1), collision_free)
    photon_count = _checks.check_integer("photons", photons)
    outcome_count = fock_index.count_states(photon_count)
    task = f"Enumerating the {outcome_count:,} outcomes of {photons} photons in {modes} modes"
    check_memory(
        8 * outcome_count * (fock_index.mode_count + 5), CPU, task, "MeanCounts() enumerates none."
    )
    states = np.empty((outcome_count, fock_index.mode_count), np.int64)
    # The photons that are still to be assigned, for each prefix of a state.
    remaining = np.array([photon_count] if outcome_count else [], np.int64)
    for mode in range(fock_index.mode_count - 1):
        if states.size > LARGE_TABLE_SIZE:
            remaining = run_interruptibly(_fill_mode, states, mode, remaining, fock_index)
        else:
            remaining = _fill_mode(states, mode, remaining, fock_index)
    states[:, -1] = remaining
    return torch.from_numpy(states)


def _fill_mode(states: IntArray, mode: int, remaining: IntArray, fock_index: FockIndex) -> IntArray:
    """Extend each prefix by every count of `mode`, highest first. Return the photons remaining."""
    later_mode_count = fock_index.mode_count - mode - 1
    max_counts = np.minimum(remaining, 1) if fock_index.collision_free else remaining
    min_counts = np.maximum(remaining - later_mode_count, 0) if fock_index.collision_free else 0
    child_counts = (max_counts - min_counts + 1).astype(np.int64)
    offsets = np.cumsum(child_counts) - child_counts
    counts = np.repeat(max_counts + offsets, child_counts) - np.arange(child_counts.sum())
    child_remaining: IntArray = np.repeat(remaining, child_counts) - counts
    photon_counts = range(child_remaining.max(initial=0) + 1)
    suffix_counts = np.array([fock_index.count_states(count, mode + 1) for count in photon_counts])
    states[:, mode] = np.repeat(counts, suffix_counts[child_remaining])
    return child_remaining
