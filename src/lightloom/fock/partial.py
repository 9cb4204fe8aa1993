"""The measurement of some modes of a state vector."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightloom import _checks
from lightloom.backends.fock_index import IntArray
from lightloom.backends.reference import normalise_amplitudes
from lightloom.fock.resources import check_allocation
from lightloom.fock.states import check_state_table
from lightloom.fock.tables import find_unique_rows


class Branch(NamedTuple):
    """One result of a partial measurement.

    Attributes:
        counts: The photon count of each measured mode.
        probability: The probability of these counts, shaped (...).
        amplitudes: The normalised state of the other modes, shaped (..., len(states)).
        states: The Fock state of the other modes that each amplitude belongs to.
    """

    counts: tuple[int, ...]
    probability: Tensor
    amplitudes: Tensor
    states: Tensor


def partial_measurement(amplitudes: Tensor, states: Tensor, modes: Sequence[int]) -> list[Branch]:
    """Count the photons in some modes of state vectors.

    Args:
        amplitudes: The state vectors, real or complex.
        states: The Fock state that each amplitude belongs to, such as `layer.outcomes`.
        modes: The modes to measure.

    Returns:
        One named tuple `(counts, probability, amplitudes, states)` for each result, in descending
        order of `counts`. It holds the result's probability and the normalised state of the other
        modes, both differentiable.

    Raises:
        ValueError: If the shapes disagree, or a state or a mode repeats.
        MemoryError: If the branches exceed the free memory.

    Shape:
        `amplitudes` is (..., state_count) and `states` is (state_count, mode_count).

    Example:
        >>> vector = torch.tensor([0.6, 0.8])
        >>> for branch in ll.partial_measurement(vector, ll.fock_states(2, 1), modes=[0]):
        ...     print(branch.counts, f"{branch.probability:.2f}", branch.states.tolist())
        (1,) 0.36 [[0]]
        (0,) 0.64 [[1]]
    """
    table = check_state_table("states", states)
    measured_modes = list(_checks.check_integers("modes", modes, table.shape[1] - 1))
    if len(set(measured_modes)) < len(measured_modes):
        raise ValueError(f"modes must name each mode once, got {measured_modes}")
    if not isinstance(amplitudes, Tensor) or amplitudes.shape[-1:] != (len(table),):
        raise ValueError(
            f"amplitudes must be a tensor shaped (..., {len(table)}), got {np.shape(amplitudes)}"
        )
    dtype = torch.promote_types(amplitudes.dtype, torch.complex64)
    task = f"Measuring amplitudes shaped {tuple(amplitudes.shape)}"
    byte_count = 6 * amplitudes.numel() * dtype.itemsize
    check_allocation(byte_count, amplitudes.device, task, "Try a smaller batch.")

    vectors = amplitudes.to(dtype)
    results, result_indices = find_unique_rows(table[:, measured_modes])
    unmeasured = np.delete(table, measured_modes, 1)
    order = np.argsort(result_indices, kind="stable")
    sizes = np.bincount(result_indices)
    starts = sizes.cumsum() - sizes
    counts = results.tolist()
    branches = {}
    # Branches of one size are normalised together. There are few sizes, and many branches.
    for size in np.unique(sizes).tolist():
        group = np.flatnonzero(sizes == size)
        indices = order[starts[group, None] + np.arange(size)]
        unit_vectors, probabilities = normalise_amplitudes(_gather_branches(vectors, indices))
        group_states = torch.from_numpy(unmeasured[indices]).to(vectors.device)
        for index, *tensors in zip(
            group.tolist(), probabilities, unit_vectors, group_states, strict=True
        ):
            branches[index] = Branch(tuple(counts[index]), *tensors)
    return [branches[index] for index in range(len(branches))]


def _gather_branches(vectors: Tensor, indices: IntArray) -> Tensor:
    """Select entries (branches, size) of `vectors`, as a contiguous (branches, ..., size)."""
    columns = torch.from_numpy(indices.ravel()).to(vectors.device)
    selection = vectors.gather(-1, columns.expand(*vectors.shape[:-1], -1))
    return torch.unflatten(selection, -1, indices.shape).movedim(-2, 0).contiguous()
