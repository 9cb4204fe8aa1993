"""The evaluation of a run of linear gates on many branches at once.

All amplitudes that a call has computed lie side by side in one (batch, slots) tensor. Slot 0 holds
a zero, for the states that a branch lacks.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightloom.backends.devices import DeviceConstant
from lightloom.backends.fock_index import IntArray
from lightloom.backends.program import Program
from lightloom.backends.reference import compute_squared_norm
from lightloom.backends.simulation import simulation
from lightloom.backends.torch_compat import is_exporting
from lightloom.fock.columns import LayerInputs, UnitaryColumns, flatten_complex, unflatten_complex
from lightloom.fock.superposition import build_superposition_expansion
from lightloom.fock.tables import (
    ColumnGather,
    IndexedProduct,
    cast_like,
    enumerate_states,
    find_unique_rows,
)
from lightloom.optics.analysis import propagate_occupancy
from lightloom.optics.circuit import Circuit
from lightloom.optics.gates import Gate


class SegmentEvolution:
    """Linear `gates` acting on superpositions of `states`, which hold one number of photons.

    Attributes:
        input_count: The number of unique input states.
        input_indices: The index of each of `states` among the unique ones.
        output_count: The number of output states, over the modes that a photon can reach.
        prefers_matrix: Whether one (input_count, output_count) matrix is cheaper than evolving
            each sample and branch.
    """

    def __init__(self, circuit: Circuit, gates: Sequence[Gate], states: IntArray) -> None:
        self._mode_count = circuit.modes
        self._photon_count = int(states[0].sum())
        occupied = np.flatnonzero(states.any(0))
        occupancy = propagate_occupancy(gates, np.eye(circuit.modes, dtype=bool)[:, occupied])
        self._reachable = np.flatnonzero(occupancy.any(1))
        self._occupancy = occupancy[self._reachable]
        inputs, self.input_indices = find_unique_rows(states[:, occupied])
        expansion = build_superposition_expansion(inputs, len(self._reachable), amplitudes=True)
        program = Program.from_input_columns(len(self._reachable), len(occupied))
        self._operation = simulation(program.append_coefficients(len(inputs)), expansion)
        self._rows = DeviceConstant(self._reachable)
        self.columns = UnitaryColumns(circuit, gates, circuit.modes, occupied.tolist())
        self.input_count = len(inputs)
        self.output_count = expansion.outcome_count
        # The real numbers that go into and out of the kernel for one branch of one sample.
        self.row_size = 2 * (self._occupancy.size + self.input_count + self.output_count)
        is_small = self.input_count * self.output_count < 2 * expansion.multiplications
        self.prefers_matrix = self.columns.is_shared and is_small

    def evolve(self, columns: Tensor, amplitudes: Tensor) -> Tensor:
        """Map amplitudes shaped (batch, branches, inputs) to (batch, branches, outputs)."""
        return self._run_kernel(columns[:, self._rows.on(columns.device)], amplitudes)

    def compute_matrix(self, columns: Tensor) -> Tensor:
        """Return the (inputs, outputs) matrix of the first sample's columns."""
        identity = torch.eye(self.input_count, dtype=columns.dtype, device=columns.device)
        return self.evolve(columns[:1], identity[None])[0]

    def find_reachable_outputs(self, has_input: np.ndarray) -> np.ndarray:
        """Map a (branches, inputs) mask to the (branches, outputs) mask of what each can reach."""
        # With positive entries nothing cancels, so one evaluation finds every reachable output.
        columns = torch.from_numpy(self._occupancy / self._occupancy.sum(0) ** 0.5 + 0j)
        outputs = self._run_kernel(columns[None], torch.from_numpy(has_input[None] + 0j))
        return np.asarray(outputs[0].numpy() != 0)

    def get_output_states(self, indices: IntArray) -> IntArray:
        """Return the outputs `indices` as Fock states of all the circuit's modes."""
        outputs = enumerate_states(len(self._reachable), self._photon_count)
        states = np.zeros((len(indices), self._mode_count), np.int64)
        states[:, self._reachable] = outputs[indices]
        return states

    def _run_kernel(self, columns: Tensor, amplitudes: Tensor) -> Tensor:
        matrices = flatten_complex(columns)[:, None].expand(-1, amplitudes.shape[1], -1)
        rows = torch.cat([matrices, torch.view_as_real(amplitudes).flatten(2)], 2).flatten(0, 1)
        outputs = unflatten_complex(self._operation(rows, rows.new_empty(0)), self.output_count)
        return outputs.view(*amplitudes.shape[:2], self.output_count)


class Segment:
    """Compute the amplitudes of every reachable output of every branch.

    `slots[branch, input]` is the slot of an input amplitude, and `is_reachable[branch, output]`
    marks the results.
    """

    def __init__(
        self, evolution: SegmentEvolution, slots: IntArray, is_reachable: np.ndarray
    ) -> None:
        self.workspace_size = evolution.columns.workspace_size + 4 * len(slots) * evolution.row_size
        self._evolution = evolution
        self._shape = slots.shape
        self._gather_inputs = ColumnGather(slots.ravel())
        self._gather_outputs = ColumnGather(np.flatnonzero(is_reachable))

    def __call__(self, inputs: LayerInputs, amplitudes: Tensor) -> Tensor:
        evolution = self._evolution
        columns = evolution.columns(inputs)
        branches = self._gather_inputs(amplitudes).unflatten(1, self._shape)
        # An export must not specialise on the batch size.
        if evolution.prefers_matrix and (
            is_exporting() or branches.shape[:2].numel() > evolution.input_count
        ):
            outputs = branches @ evolution.compute_matrix(columns)
        else:
            outputs = evolution.evolve(columns, branches)
        return self._gather_outputs(outputs.flatten(1))


class _BranchGroup(NamedTuple):
    """The branches that hold one number of input states."""

    shape: tuple[int, ...]  # (branches, states in each).
    gather_amplitudes: ColumnGather
    input_indices: DeviceConstant
    compute_weights: IndexedProduct


class FinalSegment:
    """Compute the probabilities of `output_indices`, summed over branches, behind shared gates.

    `slots[branch, input]` is the slot of an input amplitude. A branch's weight is the product of
    the detectors' response probabilities at its row of `response_indices`.
    """

    def __init__(
        self,
        evolution: SegmentEvolution,
        slots: IntArray,
        response_indices: IntArray,
        output_indices: IntArray,
    ) -> None:
        self._evolution = evolution
        self._gather_outputs = ColumnGather(output_indices)
        # Grouping branches by their number of states avoids multiplying zeros.
        self._groups = []
        sizes = np.count_nonzero(slots, 1)
        for size in np.unique(sizes):
            group_slots = slots[sizes == size]
            input_indices = np.nonzero(group_slots)[1].reshape(-1, size)
            group = _BranchGroup(
                input_indices.shape,
                ColumnGather(np.take_along_axis(group_slots, input_indices, 1).ravel()),
                DeviceConstant(input_indices),
                IndexedProduct(response_indices[sizes == size]),
            )
            self._groups.append(group)
        vector_count = int((sizes > 1).sum()) + len(self._groups)
        self.workspace_size = 8 * (vector_count * len(output_indices) + int(sizes.sum()))

    def __call__(self, inputs: LayerInputs, amplitudes: Tensor, responses: Tensor) -> Tensor:
        one_sample = inputs.features.new_zeros(1, inputs.features.shape[1])
        columns = self._evolution.columns(inputs._replace(features=one_sample))
        matrix = self._gather_outputs(self._evolution.compute_matrix(columns))
        parts = [_sum_branches(group, amplitudes, matrix, responses) for group in self._groups]
        return torch.stack(parts).sum(0)


def _sum_branches(
    group: _BranchGroup, amplitudes: Tensor, matrix: Tensor, responses: Tensor
) -> Tensor:
    """Return the weighted sum of the branches' probabilities, shaped (batch, outputs)."""
    inputs = group.gather_amplitudes(amplitudes)
    rows = matrix[group.input_indices.on(matrix.device)]
    weights = cast_like(group.compute_weights(responses), matrix)
    if group.shape[1] == 1:  # A single state cannot interfere.
        return (compute_squared_norm(inputs) * weights) @ compute_squared_norm(rows[:, 0])
    outputs = inputs.unflatten(1, group.shape).transpose(0, 1) @ rows
    squares = torch.view_as_real(outputs).square()
    real, imaginary = (weights @ squares.flatten(1)).view(squares.shape[1:]).unbind(2)
    return real + imaginary
