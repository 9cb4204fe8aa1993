"""Planning SLOS: which matrices exist, their offsets in the scratch memory, and their order.

`evolution` describes the layout. Unsplit SLOS is the case of a head without modes.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from lightloom.backends.buffers import OffsetAllocator
from lightloom.backends.cpu.simd.kernel import get_lane_count
from lightloom.backends.cpu.simd.records import PackedRecords, pack_record
from lightloom.backends.cpu.slos.evolution import (
    SLOSPlan,
    SLOSStage,
    SLOSStep,
    remove_output_phases,
)
from lightloom.backends.cpu.slos.outcomes import WINDOW_SIZE, pack_outcomes, transfer_outcomes
from lightloom.backends.cpu.slos.transitions import (
    add_photon,
    add_real_photon,
    backpropagate_photon,
    backpropagate_real_photon,
    pack_transition,
    pad_state_count,
)
from lightloom.backends.fock_index import FockIndex, IntArray, PhotonLevel
from lightloom.backends.measurement import SLOSMeasurement

# With fewer states below the top level, removing the output phases costs more than it saves.
_MIN_REAL_SOURCE_COUNT = 32


class _HalfTables(NamedTuple):
    """The tables of the head's or the tail's modes, indexed by photon count."""

    levels: list[PhotonLevel]
    transitions: list[PackedRecords]
    padded_sizes: list[int]


class _MatrixOffsets(NamedTuple):
    amplitudes: int
    cotangent: int


@lru_cache(maxsize=8)
def _build_half_tables(
    fock_index: FockIndex, photon_count: int, lane_count: int, multiple: int
) -> _HalfTables:
    levels = fock_index.build_levels(photon_count)
    collision_free = fock_index.collision_free
    return _HalfTables(
        levels,
        [pack_transition(level, lane_count, multiple, collision_free) for level in levels],
        [pad_state_count(len(level.first), multiple, collision_free) for level in levels],
    )


class _SLOSPlanner:
    """Builds one `SLOSPlan`. A matrix is identified by its level and its head's photon count."""

    def __init__(self, measurement: SLOSMeasurement, dtype: torch.dtype, tile_size: int) -> None:
        self._measurement = measurement
        self._dtype = dtype
        self._real_dtype = f"f{dtype.itemsize}"
        self._tile_size = tile_size
        self._lane_count = get_lane_count(dtype)
        self._photon_count = sum(measurement.photon_counts)
        self._states_per_vector = self._lane_count // tile_size
        is_split = self._states_per_vector > 1
        self._head_mode_count = measurement.mode_count // 2 if is_split else 0
        self._tail = self._get_half_tables(measurement.mode_count - self._head_mode_count)
        self._head = self._get_half_tables(self._head_mode_count) if is_split else None
        self._head_sizes = self._head.padded_sizes if self._head else [1]
        # Unless normalisation needs their sum first, the matrices of the top level are computed
        # one after another in one buffer, which stays in the cache.
        self._streams_top_level = not measurement.normalised
        self._scratch = OffsetAllocator()
        self._columns_offset = self._scratch.reserve(
            2 * self._photon_count * measurement.mode_count
        )
        self._offsets: dict[tuple[int, int], _MatrixOffsets] = {}

    def build_plan(self, order: int) -> tuple[PackedRecords, int]:
        """Return the `SLOSPlan` with the kernels of `order`, and its scratch size."""
        stage_count = self._get_top_stage(len(self._head_sizes) - 1) + 1
        steps: list[list[dict[str, Any]]] = [[] for _ in range(stage_count)]
        panels: list[list[dict[str, Any]]] = [[] for _ in range(stage_count)]
        self._reserve_matrices()
        for level, head_count in self._offsets:
            is_top_level = level == self._photon_count
            stage = self._get_top_stage(head_count) if is_top_level else 0
            steps[stage] += self._plan_steps(level, head_count)
        for head_count, first_outcomes in enumerate(self._compute_first_outcomes()):
            panels[self._get_top_stage(head_count)] += self._plan_panels(head_count, first_outcomes)
        source_count = self._measurement.fock_index.count_states(max(self._photon_count - 1, 0))
        keeps_phases = order > 0 or self._measurement.amplitudes
        removes_phases = not keeps_phases and source_count >= _MIN_REAL_SOURCE_COUNT
        stages = [
            self._plan_stage(steps[index], panels[index], order, removes_phases and index > 0)
            for index in range(stage_count)
        ]

        schedule = self._measurement.schedule_photons()
        scratch = self._scratch
        plan = pack_record(
            SLOSPlan,
            mode_count=self._measurement.mode_count,
            column_count=len(self._measurement.photon_counts),
            photon_count=self._photon_count,
            states_per_vector=self._states_per_vector,
            photon_columns=np.array([column for column, _ in schedule], np.int64),
            gains=np.array([gain for _, gain in schedule], self._real_dtype),
            stages=PackedRecords(SLOSStage, stages),
            stage_count=stage_count,
            columns_offset=self._columns_offset,
            vacuum_offset=self._offsets[0, 0].amplitudes,
            vacuum_size=self._get_matrix_size(0, 0),
            window_offset=scratch.reserve(WINDOW_SIZE),
            transposed_source_offset=scratch.reserve(max(self._head_sizes)),
            transposed_target_offset=scratch.reserve(max(self._head_sizes)),
            phases_offset=scratch.reserve(self._measurement.mode_count),
            remove_output_phases=removes_phases and remove_output_phases.get_address(self._dtype),
            transfer_outcomes=transfer_outcomes.get_address(self._dtype, order),
        )
        return plan, scratch.size

    def _plan_stage(
        self, steps: list[dict[str, Any]], panels: list[dict[str, Any]], order: int, is_real: bool
    ) -> dict[str, Any]:
        """Return the `SLOSStage` fields of steps whose columns are real if `is_real`."""
        forward = add_real_photon if is_real else add_photon
        adjoint = backpropagate_real_photon if is_real else backpropagate_photon
        forward_address = forward.get_address(self._dtype, order)
        return {
            "steps": PackedRecords(SLOSStep, steps),
            "step_count": len(steps),
            "outcomes": pack_outcomes(
                self._measurement, panels, self._dtype, self._tile_size, forward_address
            ),
            "add_photon": forward_address,
            "backpropagate_photon": adjoint.get_address(self._dtype, order),
        }

    def _get_half_tables(self, mode_count: int) -> _HalfTables:
        fock_index = FockIndex(mode_count, self._measurement.collision_free)
        # `backpropagate_photon` reads the sources in pairs.
        multiple = max(self._states_per_vector, 2)
        return _build_half_tables(fock_index, self._photon_count, self._lane_count, multiple)

    def _get_matrix_size(self, level: int, head_count: int) -> int:
        panel_count = self._head_sizes[head_count] // self._states_per_vector
        return panel_count * self._tail.padded_sizes[level - head_count]

    def _get_top_stage(self, head_count: int) -> int:
        """Return the index of the stage that computes a matrix of the top level."""
        return 1 + head_count if self._streams_top_level else 1

    def _defers_tail_step(self, level: int, head_count: int) -> bool:
        """Return whether `transfer_outcomes` adds the tail's photon to a matrix."""
        tail_count = level - head_count
        if level < self._photon_count or not tail_count:
            return False
        has_head_states = self._head is None or len(self._head.levels[head_count].first) > 0
        return has_head_states and len(self._tail.levels[tail_count].first) > 0

    def _reserve_matrices(self) -> None:
        """Fill `_offsets`, in the order in which the matrices are computed."""
        head_counts = range(len(self._head_sizes))
        top_size = max(self._get_matrix_size(self._photon_count, count) for count in head_counts)
        top_offset = self._scratch.reserve(top_size if self._streams_top_level else 0)
        for level in range(self._photon_count + 1):
            is_top_level = level == self._photon_count
            # In descending order, a tail step sets each matrix before a head step adds to it, in
            # the backward pass as well.
            for head_count in reversed(head_counts[: level + 1]):
                size = self._get_matrix_size(level, head_count)
                is_streamed = is_top_level and self._streams_top_level
                offset = top_offset if is_streamed else self._scratch.reserve(size)
                # A cotangent overwrites its amplitudes, unless two steps read them.
                has_two_readers = self._head is not None and not is_top_level
                cotangent_offset = self._scratch.reserve(size) if has_two_readers else offset
                self._offsets[level, head_count] = _MatrixOffsets(offset, cotangent_offset)

    def _plan_steps(self, level: int, head_count: int) -> list[dict[str, Any]]:
        """Return the `SLOSStep` fields of the steps whose target is one matrix."""
        tail_count = level - head_count
        steps = []
        if level:
            # Without photons in the tail, this step has no source and only clears its target.
            steps.append(self._plan_step(level, head_count, self._tail, tail_count))
        if self._head and head_count:
            steps.append(self._plan_step(level, head_count, self._head, head_count, True))
        return steps

    def _plan_step(
        self,
        level: int,
        head_count: int,
        half: _HalfTables,
        half_count: int,
        adds_to_head: bool = False,
    ) -> dict[str, Any]:
        source = self._offsets.get((level - 1, head_count - adds_to_head), _MatrixOffsets(0, 0))
        target = self._offsets[level, head_count]
        first_mode = 0 if adds_to_head else self._head_mode_count
        other_sizes = self._tail.padded_sizes if adds_to_head else self._head_sizes
        is_deferred = self._defers_tail_step(level, head_count)
        return {
            "transition": half.transitions[half_count],
            "adds_to_head": adds_to_head,
            "is_deferred": is_deferred and not adds_to_head,
            "sets_target": is_deferred and adds_to_head,
            "column_index": (level - 1) * self._measurement.mode_count + first_mode,
            "other_state_count": other_sizes[level - half_count],
            "source_offset": source.amplitudes,
            "target_offset": target.amplitudes,
            "source_cotangent_offset": source.cotangent,
            "target_cotangent_offset": target.cotangent,
        }

    def _compute_first_outcomes(self) -> list[IntArray]:
        """Return, for each photon count of the head, the first outcome of each head state.

        In lexicographic order, the outcomes that share a head state are contiguous.
        """
        if self._head is None:
            return [np.zeros(1, np.int64)]
        fock_index = self._measurement.fock_index
        photon_count = self._photon_count
        levels = self._head.levels
        shifts = {count: fock_index.compute_shifts(count) for count in range(1, photon_count + 1)}
        first_outcomes = []
        for head_count, level in enumerate(levels):
            states = np.arange(len(level.first))
            tail_start = fock_index.compute_starts(photon_count - head_count)[self._head_mode_count]
            outcomes = np.full(len(states), tail_start)
            for removed_count in range(head_count):
                remaining = levels[head_count - removed_count]
                outcomes += shifts[photon_count - removed_count][remaining.first[states]]
                states = remaining.rest[states]
            first_outcomes.append(outcomes)
        return first_outcomes

    def _plan_panels(self, head_count: int, first_outcomes: IntArray) -> list[dict[str, Any]]:
        """Return the `OutcomePanel` fields of one matrix of the top level."""
        tail_count = self._photon_count - head_count
        norms = self._tail.levels[tail_count].norms.astype(self._real_dtype)
        if not (len(norms) and len(first_outcomes)):
            return []
        head_norms = np.ones(1)
        if self._head:
            binomial = math.comb(self._photon_count, head_count)
            head_norms = self._head.levels[head_count].norms / math.sqrt(binomial)
        padding = (0, -len(first_outcomes) % self._states_per_vector)
        lane_norms = np.pad(head_norms, padding).astype(self._real_dtype).repeat(self._tile_size)
        lane_outcomes = np.pad(first_outcomes, padding, "edge").repeat(self._tile_size)
        matrix_offset = self._offsets[self._photon_count, head_count].amplitudes
        panel_size = self._tail.padded_sizes[tail_count]
        step = self._plan_step(self._photon_count, head_count, self._tail, tail_count)
        source_size = self._tail.padded_sizes[tail_count - 1]
        return [
            {
                "offset": matrix_offset + panel * panel_size,
                "state_count": len(norms),
                "norms": norms,
                "lane_norms": lane_norms[first_lane:],
                "first_outcomes": lane_outcomes[first_lane:],
                "is_deferred": step["is_deferred"],
                "transition": step["transition"],
                "column_offset": self._columns_offset + step["column_index"],
                "source_offset": step["source_offset"] + panel * source_size,
                "has_partial_sums": head_count > 0,
            }
            for panel, first_lane in enumerate(range(0, len(lane_outcomes), self._lane_count))
        ]


def plan_slos(
    measurement: SLOSMeasurement, dtype: torch.dtype, tile_size: int, order: int
) -> tuple[PackedRecords, int]:
    """Return an `SLOSPlan` and the size of its scratch memory."""
    return _SLOSPlanner(measurement, dtype, tile_size).build_plan(order)
