"""Measurement and feed-forward on a pure state.

Each result of a measurement starts a branch, and branches never interfere again. The Fock states
that each branch can hold are planned once, so detections, injections and permutations only relabel
them. A call evaluates just the segments of linear gates, each on all its branches at once.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightloom.backends.devices import CPU, select_float64_device
from lightloom.backends.fock_index import IntArray
from lightloom.backends.reference import compute_squared_norm, normalise_amplitudes
from lightloom.fock.columns import LayerInputs
from lightloom.fock.detectors import DetectorArray, DetectorResponses
from lightloom.fock.distribution import OutcomeDistribution, merge_equal_outcomes
from lightloom.fock.feedforward.segments import FinalSegment, Segment, SegmentEvolution
from lightloom.fock.resources import check_allocation
from lightloom.fock.tables import ColumnGather, IndexedProduct, cast_like, find_unique_rows
from lightloom.optics.analysis import count_injected_photons
from lightloom.optics.circuit import Circuit
from lightloom.optics.gates import Detection, Gate, Injection, Permutation

_MEMORY_ADVICE = "Measure fewer modes, or use fewer photons."
_UNIT_RESPONSE = -1  # The index of a 1 that is appended to the detectors' response probabilities.


class _Terms(NamedTuple):
    """One row for each Fock state of each branch.

    Attributes:
        branches: The identifier of the branch.
        states: The Fock state.
        slots: The slot of its amplitude; see `segments`.
        records: The readings of the recorded detections so far.
        response_indices: Indices into the detectors' response probabilities, whose product is the
            probability of the branch's readings.
    """

    branches: IntArray
    states: IntArray
    slots: IntArray
    records: IntArray
    response_indices: IntArray

    def select_rows(self, rows: np.ndarray) -> "_Terms":
        return _Terms(*(field[rows] for field in self))


def build_branching_distribution(
    circuit: Circuit, basis: IntArray, detector_array: DetectorArray
) -> OutcomeDistribution:
    """Return the distribution before the final detectors. Recorded counts follow the modes."""
    return merge_equal_outcomes(BranchingSource(circuit, basis, detector_array))


class BranchingSource:
    """The probability of each final Fock state of each branch. Outcomes may repeat."""

    def __init__(self, circuit: Circuit, basis: IntArray, detector_array: DetectorArray) -> None:
        photon_count = int(basis.sum(1).max()) + count_injected_photons(circuit.gates)
        self._responses = DetectorResponses(detector_array, photon_count, include_loss=True)
        planner = _BranchPlanner(circuit, basis, self._responses.support)
        terms = planner.plan_circuit()
        self.segments = planner.segments
        self.final_segments = planner.final_segments
        self._tables = [np.hstack([terms.states, terms.records]), *planner.final_states]
        self._gather_terms = ColumnGather(terms.slots)
        has_responses = terms.response_indices.shape[1] > 0
        self._compute_weights = IndexedProduct(terms.response_indices) if has_responses else None
        self.outcome_count = sum(map(len, self._tables))
        # Every segment extends a copy of all amplitudes, which autograd keeps.
        self.workspace_size = 2 * planner.slot_count * (len(self.segments) + 4)
        self.workspace_size += 8 * self.outcome_count
        self.workspace_size += sum(segment.workspace_size for segment in self.segments)
        self.workspace_size += sum(segment.workspace_size for segment in self.final_segments)

    def get_outcomes(self) -> IntArray:
        return np.concatenate(self._tables)

    def __call__(self, inputs: LayerInputs) -> Tensor:
        amplitudes = inputs.amplitudes
        if amplitudes is None:
            amplitudes = inputs.features.new_ones(inputs.features.shape[0], 1) * 1j
        amplitudes = torch.nn.functional.pad(normalise_amplitudes(amplitudes)[0], (1, 0))
        for segment in self.segments:
            amplitudes = torch.cat([amplitudes, segment(inputs, amplitudes)], 1)
        probabilities = compute_squared_norm(self._gather_terms(amplitudes))
        responses = self._responses.get_probabilities(select_float64_device(probabilities))
        responses = torch.nn.functional.pad(responses.flatten(), (0, 1), value=1.0)
        if self._compute_weights is not None:
            weights = cast_like(self._compute_weights(responses), probabilities)
            probabilities = probabilities * weights
        if not self.final_segments:
            return probabilities
        parts = [segment(inputs, amplitudes, responses) for segment in self.final_segments]
        return torch.cat([probabilities, *parts], 1)


class _BranchPlanner:
    """Follow the Fock states of `basis` through the circuit, and collect the segments to evaluate.

    `response_support[mode, n, k]` is whether n photons in a measured mode can read as k.
    """

    def __init__(self, circuit: Circuit, basis: IntArray, response_support: np.ndarray) -> None:
        self.segments: list[Segment] = []
        self.final_segments: list[FinalSegment] = []
        self.final_states: list[IntArray] = []
        self.slot_count = 1 + len(basis)
        self._circuit = circuit
        self._basis = basis
        self._response_support = response_support
        self._branch_count = 1

    def plan_circuit(self) -> _Terms:
        """Return the final terms, except those that `final_segments` compute."""
        term_count = len(self._basis)
        empty = np.zeros((term_count, 0), np.int64)
        branches = np.zeros(term_count, np.int64)
        terms = _Terms(branches, self._basis, 1 + np.arange(term_count), empty, empty)
        return self._plan_gates(self._circuit.gates, terms, is_whole_circuit=True)

    def _plan_gates(self, gates: Sequence[Gate], terms: _Terms, is_whole_circuit: bool) -> _Terms:
        runs = [list(run) for _, run in groupby(gates, _is_linear)]
        for run in runs:
            if _is_linear(run[0]) and not all(isinstance(gate, Permutation) for gate in run):
                is_final = is_whole_circuit and run is runs[-1]
                totals = terms.states.sum(1)
                sectors = (terms.select_rows(totals == total) for total in np.unique(totals))
                terms = _concatenate_terms(
                    [self._plan_segment(run, sector, is_final) for sector in sectors]
                )
                continue
            for gate in run:
                if isinstance(gate, Detection):
                    terms = self._plan_detection(gate, terms)
                else:
                    terms = _relabel_states(gate, terms)
        return terms

    def _plan_segment(self, gates: Sequence[Gate], terms: _Terms, is_final: bool) -> _Terms:
        """Plan linear gates on terms that hold one number of photons."""
        if not terms.states[0].any():
            return terms
        evolution = SegmentEvolution(self._circuit, gates, terms.states)
        _, first_rows, branches = np.unique(terms.branches, return_index=True, return_inverse=True)
        branch_count = len(first_rows)
        task = f"Following {branch_count:,} branches with {evolution.output_count:,} outcomes each"
        byte_count = 32 * branch_count * evolution.output_count * self._circuit.modes
        check_allocation(byte_count, CPU, task, _MEMORY_ADVICE)
        slots = np.zeros((branch_count, evolution.input_count), np.int64)
        slots[branches, evolution.input_indices] = terms.slots
        is_reachable = evolution.find_reachable_outputs(slots > 0)

        can_sum_branches = is_final and not terms.records.shape[1]
        if can_sum_branches and evolution.prefers_matrix and branch_count >= evolution.input_count:
            outputs = np.flatnonzero(is_reachable.any(0))
            response_indices = terms.response_indices[first_rows]
            self.final_segments.append(FinalSegment(evolution, slots, response_indices, outputs))
            self.final_states.append(evolution.get_output_states(outputs))
            return terms.select_rows(first_rows[:0])

        self.segments.append(Segment(evolution, slots, is_reachable))
        branches, outputs = np.nonzero(is_reachable)
        new_slots = self.slot_count + np.arange(len(outputs))
        self.slot_count += len(outputs)
        terms = terms.select_rows(first_rows[branches])
        return terms._replace(states=evolution.get_output_states(outputs), slots=new_slots)

    def _plan_detection(self, gate: Detection, terms: _Terms) -> _Terms:
        readings = np.zeros((len(terms.slots), 0), np.int64)
        for mode in gate.modes:
            rows, mode_readings = np.nonzero(self._response_support[mode][terms.states[:, mode]])
            task = f"Following {len(rows):,} terms through a measurement"
            check_allocation(32 * len(rows) * self._circuit.modes, CPU, task, _MEMORY_ADVICE)
            readings = np.column_stack([readings[rows], mode_readings])
            terms = self._split_branches(terms.select_rows(rows), mode, mode_readings)
        if gate.record:
            terms = terms._replace(records=np.column_stack([terms.records, readings]))
        choices = gate.select_branches(readings)
        parts = [
            self._plan_gates(gate.branch_gates[choice], terms.select_rows(choices == choice), False)
            for choice in np.unique(choices)
        ]
        return _concatenate_terms(parts)

    def _split_branches(self, terms: _Terms, mode: int, readings: IntArray) -> _Terms:
        """Empty `mode` in place, and start a branch for each of its photon counts and readings."""
        support = self._response_support
        photon_counts = terms.states[:, mode].copy()
        terms.states[:, mode] = 0
        _, indices = find_unique_rows(np.column_stack([terms.branches, photon_counts, readings]))
        terms = terms._replace(branches=self._branch_count + indices)
        self._branch_count = int(terms.branches.max()) + 1
        if (support[mode].sum(1) <= 1).all():
            return terms
        entries = np.ravel_multi_index((mode, photon_counts, readings), support.shape)
        return terms._replace(response_indices=np.column_stack([terms.response_indices, entries]))


def _is_linear(gate: Gate) -> bool:
    return not isinstance(gate, Detection | Injection)


def _relabel_states(gate: Gate, terms: _Terms) -> _Terms:
    """Apply an injection or a permutation."""
    states = terms.states.copy()
    if isinstance(gate, Injection):
        states[:, gate.mode] = gate.photons
    elif isinstance(gate, Permutation):
        states[:, gate.mode + np.array(gate.order)] = terms.states[:, list(gate.modes)]
    return terms._replace(states=states)


def _concatenate_terms(parts: Sequence[_Terms]) -> _Terms:
    width = max(part.response_indices.shape[1] for part in parts)
    padded_parts = []
    for part in parts:
        padding = ((0, 0), (0, width - part.response_indices.shape[1]))
        indices = np.pad(part.response_indices, padding, constant_values=_UNIT_RESPONSE)
        padded_parts.append(part._replace(response_indices=indices))
    return _Terms(*(np.concatenate(fields) for fields in zip(*padded_parts, strict=True)))
