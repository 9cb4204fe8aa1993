"""The evolution of a Fock state through given unitaries."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from lightloom.backends.devices import get_constant
from lightloom.backends.measurement import Intensities, Measurement, SLOSMeasurement
from lightloom.backends.operation import Operation, cached_operation
from lightloom.backends.program import Program
from lightloom.backends.simulation import simulation
from lightloom.fock.basis import check_state, find_occupied_modes
from lightloom.fock.matrices import check_square_matrices
from lightloom.fock.resources import check_allocation

_Quantity = Literal["amplitudes", "probabilities", "mean_counts"]


def amplitudes(U: Tensor, state: Sequence[int]) -> Tensor:
    """Compute the output state vector of a Fock state.

    Args:
        U: Unitaries, indexed [output mode, input mode].
        state: The photon count of each input mode.

    Returns:
        Complex amplitudes, ordered as `fock_states(m, sum(state))` and differentiable in `U`.

    Raises:
        ValueError: If `U` is not square, or `state` has the wrong length or over 1,000 photons.
        MemoryError: If the outcomes exceed the free memory.

    Shape:
        (..., m, m) to (..., outcome_count).

    Example:
        >>> ll.amplitudes(torch.tensor([[0, 1j], [1j, 0]]), [1, 0]).tolist()
        [0j, 1j]

    References:
        N. Heurtel, S. Mansfield, J. Senellart and B. Valiron, "Strong simulation of linear optical
        processes", Computer Physics Communications 291, 108848 (2023).
    """
    return torch.view_as_complex(_evolve_state(U, state, "amplitudes").unflatten(-1, (-1, 2)))


def probabilities(U: Tensor, state: Sequence[int]) -> Tensor:
    """Compute the output distribution of a Fock state.

    Args:
        U: Unitaries, indexed [output mode, input mode].
        state: The photon count of each input mode.

    Returns:
        Probabilities, ordered as `fock_states(m, sum(state))` and differentiable in `U`.

    Raises:
        ValueError: If `U` is not square, or `state` has the wrong length or over 1,000 photons.
        MemoryError: If the outcomes exceed the free memory.

    Shape:
        (..., m, m) to (..., outcome_count).

    Example:
        >>> ll.probabilities(ll.Circuit(2).bs(0).unitary(), [1, 1]).round(decimals=6).tolist()
        [0.5, 0.0, 0.5]

    References:
        N. Heurtel, S. Mansfield, J. Senellart and B. Valiron, "Strong simulation of linear optical
        processes", Computer Physics Communications 291, 108848 (2023).
    """
    return _evolve_state(U, state, "probabilities")


def mean_counts(U: Tensor, state: Sequence[int]) -> Tensor:
    """Compute the mean photon count of each output mode, without enumerating outcomes.

    Args:
        U: Unitaries, indexed [output mode, input mode].
        state: The photon count of each input mode.

    Returns:
        The means, differentiable in `U`.

    Raises:
        ValueError: If `U` is not square, or `state` has the wrong length.

    Shape:
        (..., m, m) to (..., m).

    Example:
        >>> ll.mean_counts(ll.Circuit(2).bs(0).unitary(), [3, 0]).round(decimals=6).tolist()
        [1.5, 1.5]
    """
    return _evolve_state(U, state, "mean_counts")


def _evolve_state(U: Any, state: Any, quantity: _Quantity) -> Tensor:
    matrices = check_square_matrices("U", U)
    counts = check_state(state, matrices.shape[-1])
    operation = _get_operation(counts, quantity)
    occupied_modes, _ = find_occupied_modes(counts)
    batch_shape = matrices.shape[:-2]
    batch_size = math.prod(batch_shape)
    row_size = 2 * len(counts) * len(occupied_modes)
    byte_count = batch_size * row_size * matrices.dtype.itemsize
    check_allocation(byte_count, matrices.device, "Copying U's columns", "Try a smaller batch.")
    columns = matrices[..., get_constant(occupied_modes, matrices.device)]
    rows = torch.view_as_real(columns.resolve_conj()).reshape(batch_size, row_size)
    return operation(rows, rows.new_empty(0)).view(*batch_shape, operation.width)


@cached_operation
def _get_operation(state: tuple[int, ...], quantity: _Quantity) -> Operation:
    mode_count = len(state)
    _, photon_counts = find_occupied_modes(state)
    measurement: Measurement
    if quantity == "mean_counts":
        measurement = Intensities(mode_count, photon_counts)
    else:
        measurement = SLOSMeasurement(mode_count, photon_counts, quantity == "amplitudes")
    return simulation(Program.from_input_columns(mode_count, len(photon_counts)), measurement)
