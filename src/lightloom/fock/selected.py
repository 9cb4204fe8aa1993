"""The amplitudes of a given table of outcomes, at a cost that follows the size of the table.

Four algorithms compete. Each estimates its cost, for one sample and for a batch, before it builds
anything:

- `_Direct` evolves the input in the modes that the outcomes occupy, and gathers the outcomes.
- `_Projection` applies the photons that all outcomes share to the input state first. That leaves a
  superposition of fewer photons, which is evolved in the modes in which the outcomes differ.
- `_MeetInTheMiddle` splits each outcome in two, and joins the minors of the distinct halves by one
  matrix product.
- `_Permanents` computes one permanent for each outcome, and needs no exponential memory.

The second and third are Laplace expansions of the permanent. Their minors come from SLOS on the
transposed matrix, so all four run on the existing kernels of every device.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightloom.backends.devices import CPU, DeviceConstant
from lightloom.backends.expansion import MAX_STEPS, PolynomialExpansion
from lightloom.backends.fock_index import FockIndex, IntArray
from lightloom.backends.measurement import SLOSMeasurement
from lightloom.backends.program import Program
from lightloom.backends.reference import compute_squared_norm, normalise_amplitudes
from lightloom.backends.simulation import simulation
from lightloom.fock.columns import LayerInputs, UnitaryColumns, flatten_complex, unflatten_complex
from lightloom.fock.generating import MAX_PERMANENT_PHOTONS, SelectedAmplitudes
from lightloom.fock.resources import check_allocation, check_workspace
from lightloom.fock.substates import (
    compute_log_binomials,
    count_distinct_prefixes,
    count_substates,
    list_substates,
)
from lightloom.fock.superposition import build_superposition_expansion
from lightloom.fock.tables import (
    ColumnGather,
    ColumnScatterAdd,
    compute_log_factorials,
    convert_to_mode_lists,
    expand_ranges,
    find_unique_rows,
    rank_states,
)

# Costs are real multiply-adds in one sample's forward pass, or the time that they would take.
_CALL_COST = 1_300_000  # One more kernel and the tensor operations around it, for a whole batch.
_ENTRY_COST = 30  # One real number that passes through PyTorch's indexing.
_STEP_COST = 128  # One step of a polynomial expansion.
_TILE_SIZE = 12  # Unlike SLOS, an expansion takes as long for one sample as for about so many.
_SMALL_BATCH_SIZE = 2
_LARGE_BATCH_SIZE = 32
_MAX_LEVEL_STATES = 1 << 26  # Minors that one sample may hold, unless there is no alternative.
# The terms of a Laplace expansion cancel if many photons enter one mode.
_MAX_LAPLACE_PHOTONS = 40
_MAX_FLOAT32_BUNCHED_PHOTONS = 8


class SelectedSource:
    """The amplitudes or probabilities of `outcomes`, which are sorted and have one photon count.

    `terms` has the photon counts of every term of the input in each of the columns. A Fock state
    has one term, and `is_superposed` is False.
    """

    def __init__(
        self,
        columns: UnitaryColumns,
        terms: IntArray,
        outcomes: IntArray,
        *,
        is_superposed: bool,
        amplitudes: bool,
    ) -> None:
        indices = np.flatnonzero(terms.sum(1) == outcomes[0].sum())
        self._gather_terms = ColumnGather(indices) if is_superposed else None
        self._outcomes = outcomes
        candidates = _list_algorithms(_Task(terms[indices], outcomes, is_superposed, amplitudes))
        self._algorithm = min(candidates, key=lambda item: item.estimate_cost(_LARGE_BATCH_SIZE))
        self._small_batch_algorithm = min(candidates, key=lambda item: item.estimate_cost(1))
        self._algorithm.build(columns)
        if self._small_batch_algorithm is not self._algorithm:
            self._small_batch_algorithm.build(columns)
        self.outcome_count = len(outcomes)
        self.workspace_size = self._algorithm.workspace_size + 16 * len(terms)

    def get_outcomes(self) -> IntArray:
        return self._outcomes

    def __call__(self, inputs: LayerInputs) -> Tensor:
        algorithm = self._algorithm
        # A traced graph must serve every batch size.
        if not torch.compiler.is_compiling() and inputs.features.shape[0] <= _SMALL_BATCH_SIZE:
            algorithm = self._small_batch_algorithm
        workspace_size = max(self.workspace_size, algorithm.workspace_size)
        check_workspace(inputs.features, workspace_size, "The distribution of outcomes")
        if self._gather_terms is not None:
            assert inputs.amplitudes is not None
            amplitudes = self._gather_terms(normalise_amplitudes(inputs.amplitudes)[0])
            inputs = LayerInputs(inputs.features, inputs.weights, amplitudes, inputs.blocks)
        return algorithm(inputs)


class _MatrixMeasurement:
    """A measurement of given complex matrices, shaped (batch, mode_count, column_count)."""

    def __init__(
        self, measurement: SLOSMeasurement | PolynomialExpansion, column_count: int
    ) -> None:
        program = Program.from_input_columns(measurement.mode_count, column_count)
        if isinstance(measurement, PolynomialExpansion):
            program = program.append_coefficients(len(measurement.gains))
            # A square block of a unitary is not unitary, so it has no Givens rotations.
            measurement = replace(measurement, term_indices=None)
        self._operation = simulation(program, measurement)
        self._measurement_width = measurement.width
        self._returns_amplitudes = measurement.amplitudes
        self.workspace_size = 4 * (program.features + measurement.width)

    def __call__(self, matrices: Tensor, coefficients: Tensor | None = None) -> Tensor:
        rows = flatten_complex(matrices)
        if coefficients is not None:
            rows = torch.cat([rows, flatten_complex(coefficients)], 1)
        values = self._operation(rows, rows.new_empty(0))
        if self._returns_amplitudes:
            return unflatten_complex(values, self._measurement_width // 2)
        return values


class _Task(NamedTuple):
    """The arguments of `SelectedSource`, with only the terms of the outcomes' photon count."""

    terms: IntArray
    outcomes: IntArray
    is_superposed: bool
    amplitudes: bool


class _Algorithm(ABC):
    """A way from the inputs to the values of `outcomes`. Only `build` does expensive work.

    Attributes:
        cost: The estimated cost of one sample, or infinity if the algorithm does not apply.
        expansion_cost: The further cost of a polynomial expansion, in a full tile.
        call_count: The number of kernel calls besides the one that applies the gates.
    """

    cost: float = math.inf
    expansion_cost: float = 0
    call_count: int
    workspace_size: int

    def __init__(self, task: _Task) -> None:
        self._terms, self._outcomes, self._is_superposed, self._returns_amplitudes = task
        self._photon_counts = tuple(task.terms[0].tolist())
        self._photon_count = sum(self._photon_counts)

    def estimate_cost(self, batch_size: int) -> float:
        """Estimate the whole cost of each sample in a batch."""
        expansion_cost = self.expansion_cost * max(_TILE_SIZE // batch_size, 1)
        return self.cost + expansion_cost + self.call_count * _CALL_COST // batch_size

    @abstractmethod
    def build(self, columns: UnitaryColumns) -> None: ...

    @abstractmethod
    def __call__(self, inputs: LayerInputs) -> Tensor: ...


class _Direct(_Algorithm):
    def __init__(self, task: _Task, *, skips_empty_modes: bool = False) -> None:
        super().__init__(task)
        terms, outcomes, is_superposed, amplitudes = task
        self._modes = np.arange(outcomes.shape[1])
        if skips_empty_modes and outcomes.any():
            self._modes = np.flatnonzero(outcomes.any(0))
        mode_count = len(self._modes)
        is_collision_free = not is_superposed and bool(outcomes.max() == 1)
        self._slos = SLOSMeasurement(mode_count, self._photon_counts, amplitudes, is_collision_free)
        self.cost = _ENTRY_COST * self._slos.width
        if is_superposed:
            node_counts = [len(terms)] * (self._photon_count + 1)
            self.expansion_cost = _estimate_expansion_cost(node_counts, terms.shape[1], mode_count)
        else:
            self.cost += self._slos.multiplications
        # With all modes, the gates and the measurement are one kernel.
        self.call_count = int(mode_count < outcomes.shape[1])

    def build(self, columns: UnitaryColumns) -> None:
        mode_count = len(self._modes)
        measurement: SLOSMeasurement | PolynomialExpansion = self._slos
        if self._is_superposed:
            measurement = build_superposition_expansion(
                self._terms, mode_count, amplitudes=self._returns_amplitudes
            )
        self._columns = columns
        self._outcome_count = measurement.outcome_count
        self._fused = None
        if mode_count == columns.mode_count:
            self._fused = columns.fuse_measurement(measurement)
            self.workspace_size = self._fused.workspace_size
        else:
            self._rows = DeviceConstant(self._modes)
            self._measure = _MatrixMeasurement(measurement, columns.column_count)
            self.workspace_size = columns.workspace_size + self._measure.workspace_size
        self._gather = _build_gather(self._outcomes[:, self._modes], measurement.fock_index)
        self.workspace_size += 4 * len(self._outcomes)

    def __call__(self, inputs: LayerInputs) -> Tensor:
        if self._fused is None:
            columns = self._columns(inputs)
            matrices = columns.index_select(1, self._rows.on(columns.device))
            return self._gather(self._measure(matrices, inputs.amplitudes))
        values = self._fused(inputs)
        if self._returns_amplitudes:
            values = unflatten_complex(values, self._outcome_count)
        return self._gather(values)


class _LaplaceExpansion(_Algorithm):
    """The base of the algorithms that sum products of complementary minors."""

    _columns: UnitaryColumns

    def __call__(self, inputs: LayerInputs) -> Tensor:
        columns = self._columns(inputs)
        if not self._needs_float64:
            return self._evaluate(columns, inputs.amplitudes)
        values = self._evaluate(columns.to(torch.complex128), inputs.amplitudes)
        return values.to(columns.dtype if self._returns_amplitudes else columns.real.dtype)

    def build(self, columns: UnitaryColumns) -> None:
        self._columns = columns
        is_large = self._photon_count > _MAX_FLOAT32_BUNCHED_PHOTONS
        self._needs_float64 = is_large and bool(self._terms.max() > 2)
        self.workspace_size = columns.workspace_size
        self.workspace_size += self._build_tables() * (1 + self._needs_float64)

    @abstractmethod
    def _build_tables(self) -> int:
        """Return the size of the workspace."""

    @abstractmethod
    def _evaluate(self, columns: Tensor, amplitudes: Tensor | None) -> Tensor: ...


class _Projection(_LaplaceExpansion):
    """Write each outcome as h + e, where h is the same for all, and each input term as t.

    Then ⟨h + e|U|t⟩ = Σₛ √(C(t, s) / C(h + e, e))·⟨h|U|t − s⟩·⟨e|U|s⟩, over the s ≤ t with as many
    photons as e, where C multiplies the binomial coefficients of all modes.
    """

    call_count = 2

    def __init__(self, task: _Task) -> None:
        super().__init__(task)
        terms, outcomes, _, amplitudes = task
        shared = outcomes.min(0)
        if len(outcomes) == 1 and shared.any():
            shared[shared.argmax()] -= 1  # The expansion needs a photon.
        shared_count = int(shared.sum())
        if not shared_count or self._photon_count > _MAX_LAPLACE_PHOTONS:
            return
        self._shared = shared
        self._free_modes = np.flatnonzero(outcomes.max(0) > shared)
        free_count = self._photon_count - shared_count

        # The minors ⟨h|U|t − s⟩ come from either the columns or the single photons as modes.
        shared_counts = tuple(shared[shared > 0].tolist())
        column_count = terms.shape[1]
        by_column = SLOSMeasurement(column_count, shared_counts, True)
        by_photon = SLOSMeasurement(int(terms.max(0).sum()), shared_counts, True, True)
        self._minors = min(by_column, by_photon, key=lambda slos: slos.multiplications)

        node_counts = [
            len(terms) * math.comb(shared_count + depth, depth) for depth in range(free_count + 1)
        ]
        pair_count = len(terms) * int(count_substates(terms, free_count).mean())
        free_mode_count = len(self._free_modes)
        node_counts = [min(count, pair_count) for count in node_counts]
        evolved_count = FockIndex(free_mode_count).count_states(free_count)
        entry_count = self._minors.width + 4 * pair_count + evolved_count * (1 + amplitudes)
        self.cost = _estimate_minor_cost(self._minors) + _ENTRY_COST * entry_count
        self.expansion_cost = _estimate_expansion_cost(node_counts, column_count, free_mode_count)

    def _build_tables(self) -> int:
        terms = self._terms
        shared = self._shared
        owners, substates = list_substates(terms, self._photon_count - int(shared.sum()))
        complements = terms[owners] - substates
        log_weights = compute_log_binomials(terms[owners], substates)
        minor_columns = np.arange(terms.shape[1])
        if self._minors.collision_free:
            # Each column is repeated for its photons, and a complement takes the first of them.
            log_weights -= compute_log_factorials(complements)
            minor_columns, ordinals = expand_ranges(np.zeros_like(minor_columns), terms.max(0))
            complements = (complements[:, minor_columns] > ordinals).astype(np.int64)
        shared_modes = np.flatnonzero(shared)
        self._gather_matrix = ColumnGather(
            (shared_modes * terms.shape[1] + minor_columns[:, None]).ravel()
        )
        self._minor_shape = (len(minor_columns), len(shared_modes))
        self._compute_minors = _MatrixMeasurement(self._minors, len(shared_modes))
        self._gather_minors = ColumnGather(rank_states(complements, self._minors.fock_index))
        self._weights = _Scale(np.exp(log_weights / 2))
        if self._is_superposed:
            substates, indices = find_unique_rows(substates)
            self._gather_owners = ColumnGather(owners)
            self._merge = ColumnScatterAdd(indices, len(substates))

        modes = self._free_modes
        expansion = build_superposition_expansion(
            substates, len(modes), amplitudes=self._returns_amplitudes
        )
        self._free_rows = DeviceConstant(modes)
        self._evolve = _MatrixMeasurement(expansion, terms.shape[1])
        free_counts = self._outcomes[:, modes] - shared[modes]
        self._gather = _build_gather(free_counts, expansion.fock_index)
        is_in_both = shared[modes] > 0
        totals = self._outcomes[:, modes[is_in_both]]
        log_norms = -compute_log_binomials(totals, free_counts[:, is_in_both])
        self._norms = _Scale(np.exp(log_norms / (1 + self._returns_amplitudes)))
        kernel_size = self._compute_minors.workspace_size + self._evolve.workspace_size
        return kernel_size + 12 * len(owners) + 6 * len(self._outcomes)

    def _evaluate(self, columns: Tensor, amplitudes: Tensor | None) -> Tensor:
        transposed = self._gather_matrix(columns.flatten(1)).unflatten(1, self._minor_shape)
        coefficients = self._weights(self._gather_minors(self._compute_minors(transposed)))
        if amplitudes is not None:
            coefficients = self._merge(coefficients * self._gather_owners(amplitudes))
        free_rows = columns.index_select(1, self._free_rows.on(columns.device))
        return self._norms(self._gather(self._evolve(free_rows, coefficients)))


class _MeetInTheMiddle(_LaplaceExpansion):
    """Each outcome is a list of rows, one for each photon, that is split into a head and a tail.

    Its permanent is the sum, over the subsets of columns, of the head's minor on the subset times
    the tail's minor on the complement. Many outcomes share each head and each tail.
    """

    call_count = 3

    def __init__(self, task: _Task) -> None:
        super().__init__(task)
        outcomes = task.outcomes
        photon_count = self._photon_count
        if task.is_superposed or not 2 <= photon_count <= _MAX_LAPLACE_PHOTONS:
            return
        check_allocation(32 * len(outcomes) * photon_count, CPU, "Splitting the outcomes")
        shared = outcomes.min(0, keepdims=True)
        shared_rows = convert_to_mode_lists(shared).repeat(len(outcomes), 0)
        self._rows = np.concatenate([shared_rows, convert_to_mode_lists(outcomes - shared)], 1)
        head_counts = count_distinct_prefixes(self._rows)
        tail_counts = count_distinct_prefixes(self._rows[:, ::-1])
        costs = {
            size: self._estimate_cost(size, head_counts[size - 1], tail_counts[-size - 1])
            for size in range(1, photon_count)
        }
        self.cost = min(costs.values())
        self._head_size = min(costs, key=costs.__getitem__)

    def _plan_minors(self, row_count: int) -> SLOSMeasurement:
        return SLOSMeasurement(self._photon_count, (1,) * row_count, True, True)

    def _estimate_cost(self, head_size: int, head_count: int, tail_count: int) -> float:
        head = self._plan_minors(head_size)
        tail = self._plan_minors(self._photon_count - head_size)
        entry_count = (head_count + tail_count) * head.width + 2 * head_count * tail_count
        entry_count += 2 * head.mode_count * (head_count * head.degree + tail_count * tail.degree)
        return (
            head_count * _estimate_minor_cost(head)
            + tail_count * _estimate_minor_cost(tail)
            + 4 * head_count * tail_count * head.outcome_count
            + _ENTRY_COST * entry_count
        )

    def _build_tables(self) -> int:
        heads, head_indices = find_unique_rows(self._rows[:, : self._head_size])
        tails, tail_indices = find_unique_rows(self._rows[:, self._head_size :])
        del self._rows
        self._heads = _RowMinors(heads, self._photon_counts, self._plan_minors(heads.shape[1]))
        self._tails = _RowMinors(tails, self._photon_counts, self._plan_minors(tails.shape[1]))
        self._gather = ColumnGather(head_indices * len(tails) + tail_indices)
        log_factorials = compute_log_factorials(self._outcomes) + compute_log_factorials(
            self._terms
        )
        self._norms = _Scale(np.exp(-log_factorials / 2))
        minor_size = self._heads.workspace_size + self._tails.workspace_size
        return minor_size + 4 * len(heads) * len(tails) + 12 * len(self._outcomes)

    def _evaluate(self, columns: Tensor, amplitudes: Tensor | None) -> Tensor:
        # The complements of the subsets in descending order are in ascending order.
        permanents = self._heads(columns).flip(2) @ self._tails(columns).mT
        values = self._norms(self._gather(permanents.flatten(1)))
        return values if self._returns_amplitudes else compute_squared_norm(values)


class _RowMinors:
    """The permanents [sample, list, subset] of each list of `rows` on each subset of photons."""

    def __init__(self, rows: IntArray, photon_counts: Sequence[int], slos: SLOSMeasurement) -> None:
        photon_columns = np.repeat(np.arange(len(photon_counts)), photon_counts)
        entries = rows[:, None] * len(photon_counts) + photon_columns[:, None]
        self._shape = entries.shape
        self._subset_count = slos.outcome_count
        self._gather = ColumnGather(entries.ravel())
        self._measure = _MatrixMeasurement(slos, rows.shape[1])
        self.workspace_size = 2 * len(rows) * self._measure.workspace_size

    def __call__(self, columns: Tensor) -> Tensor:
        matrices = self._gather(columns.flatten(1)).unflatten(1, self._shape)
        minors = self._measure(matrices.flatten(0, 1))
        return minors.reshape(columns.shape[0], self._shape[0], self._subset_count)


class _Permanents(_Algorithm):
    call_count = 2

    def __init__(self, task: _Task) -> None:
        super().__init__(task)
        terms, outcomes, is_superposed, _ = task
        photon_count = self._photon_count
        if not is_superposed and 0 < photon_count <= MAX_PERMANENT_PHOTONS:
            term_count = math.prod(count + 1 for count in sorted(self._photon_counts)[1:])
            entry_count = 4 * photon_count * terms.shape[1]
            outcome_cost = 8 * term_count * photon_count + _ENTRY_COST * entry_count
            self.cost = len(outcomes) * outcome_cost

    def build(self, columns: UnitaryColumns) -> None:
        self._columns = columns
        self._compute_amplitudes = SelectedAmplitudes(self._outcomes, self._photon_counts)
        self.workspace_size = columns.workspace_size + self._compute_amplitudes.workspace_size

    def __call__(self, inputs: LayerInputs) -> Tensor:
        values = self._compute_amplitudes(self._columns(inputs))
        return values if self._returns_amplitudes else compute_squared_norm(values)


def _list_algorithms(task: _Task) -> list[_Algorithm]:
    """Return the candidates, not yet built."""
    candidates = [
        _Direct(task),
        _Direct(task, skips_empty_modes=True),
        _Projection(task),
        _Permanents(task),
    ]
    # The estimate of the last one sorts the outcomes, so a lower bound on its cost comes first.
    min_cost = len(task.outcomes) * (2 * _ENTRY_COST + 4 * int(task.terms[0].sum()))
    min_cost += 3 * _CALL_COST // _LARGE_BATCH_SIZE
    if all(candidate.estimate_cost(_LARGE_BATCH_SIZE) > min_cost for candidate in candidates):
        candidates.append(_MeetInTheMiddle(task))
    return candidates


class _Scale:
    """Multiply each column by a constant factor, unless all factors are 1."""

    def __init__(self, factors: np.ndarray) -> None:
        self._factors = None if (factors == 1).all() else DeviceConstant(factors)

    def __call__(self, values: Tensor) -> Tensor:
        return values if self._factors is None else values * self._factors.like(values)


def _return_unchanged(values: Tensor) -> Tensor:
    return values


def _build_gather(states: IntArray, fock_index: FockIndex) -> Callable[[Tensor], Tensor]:
    """Return the function that selects the sorted `states` from their level of `fock_index`."""
    if len(states) == fock_index.count_states(int(states[0].sum())):
        return _return_unchanged
    return ColumnGather(rank_states(states, fock_index))


def _estimate_minor_cost(slos: SLOSMeasurement) -> float:
    # The penalty prefers permanents once the levels take gigabytes.
    return slos.multiplications * max(slos.state_count / _MAX_LEVEL_STATES, 1) ** 8


def _estimate_expansion_cost(
    max_node_counts: Sequence[int], column_count: int, mode_count: int
) -> float:
    """Estimate the cost of evolving a superposition, from bounds on its prefix tree's layers."""
    photon_count = len(max_node_counts) - 1
    step_count = 0
    multiplications = 0
    for depth in range(1, photon_count + 1):
        node_count = min(max_node_counts[depth], FockIndex(column_count).count_states(depth))
        state_count = FockIndex(mode_count).count_states(photon_count - depth)
        step_count += node_count * (1 + (depth == photon_count))
        multiplications += 4 * node_count * mode_count * state_count
    if step_count > MAX_STEPS:
        return math.inf
    return 3 * multiplications // 2 + _STEP_COST * step_count
