"""Dividing SLOS or a polynomial expansion among launches and programs. It needs no device.

SLOS is the expansion with one register for each level. Registers of equal depth are independent,
and form a wave. A large wave is one launch. Consecutive small waves are fused into one launch, in
which each program owns its samples.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from lightloom.backends.cuda.language import ceil_div
from lightloom.backends.cuda.slos.transitions import CHILDREN, PARENTS, TableLayout
from lightloom.backends.expansion import ONE, PolynomialExpansion
from lightloom.backends.fock_index import IntArray
from lightloom.backends.measurement import SLOSMeasurement


class TileShape(NamedTuple):
    block_size: int
    warp_count: int


# By lane count. The backward pass sums over its states for every mode, which a single warp does
# without shared memory.
FORWARD_TILES = {1: TileShape(512, 4), 8: TileShape(64, 4), 32: TileShape(32, 4)}
BACKWARD_TILES = {1: TileShape(512, 4), 8: TileShape(16, 1), 32: TileShape(16, 1)}
MAX_FUSED_BLOCKS = 4
TARGET_PROGRAM_COUNT = 4096  # Enough to fill a large GPU twice.
# Normalisation cancels this factor of the amplitudes. It moves the probabilities to the top of
# float32's range, so that sums down to 1e-66 are exact with no check on the host.
NORMALISED_GAIN = 2.0**60
_SMALL_JOB_OUTCOMES = 1 << 19  # In a whole batch. Below it, launches cost more than the work.


class Launch(NamedTuple):
    first_register: int
    parallel_register_count: int  # Registers that go to different programs.
    sequential_count: int  # Registers that each program takes in order.
    part_count: int  # Programs that share the states of one register.
    level: int


class PassPlan(NamedTuple):
    """The launches and tables of a forward or backward pass.

    A register is (offset, state count, table start, table rows, first step, last step). A step is
    (offset of the other register, input index, is a form, first partial gradient, their stride).
    """

    launches: list[Launch]
    registers: IntArray
    steps: IntArray


class CudaExpansionPlan:
    """`input_count` is the number of complex inputs of one sample."""

    def __init__(
        self, measurement: SLOSMeasurement | PolynomialExpansion, input_count: int
    ) -> None:
        self.layout = TableLayout(measurement.fock_index, measurement.degree)
        self.input_count = input_count
        degrees, steps, gains = _lower_to_steps(measurement)
        depths = [0] * len(degrees)
        for target, source, _ in steps.tolist():
            depths[target] = max(depths[target], depths[source] + 1)
        # A level whose table comes in windows needs its own launches.
        window_keys = np.where(degrees < self.layout.cached_level_count, 0, 1 + degrees)
        keys = np.array(depths) * (measurement.degree + 2) + window_keys
        order = np.argsort(keys, kind="stable")
        wave_starts = (np.flatnonzero(np.diff(keys[order])) + 1).tolist()
        self._waves = list(pairwise([0, *wave_starts, len(order)]))
        self._degrees = degrees[order]
        self.gains = gains[order]
        self._targets, self._sources = np.argsort(order)[steps[:, :2].T]
        self._inputs = steps[:, 2]
        self._is_form = self._degrees[self._targets] > self._degrees[self._sources]
        self._state_counts = np.array(self.layout.state_counts)[self._degrees]
        self._offsets = np.cumsum(self._state_counts) - self._state_counts
        self.last_register = len(order) - 1
        self.outcome_count = int(self._state_counts[-1])
        self.intermediate_count = int(self._offsets[-1])

    def select_lane_count(self, batch_size: int) -> int:
        """Return the most lanes that the batch fills, or in a small job that one launch allows."""
        filled = [count for count in FORWARD_TILES if count <= max(batch_size, 1)]
        fused = [
            count
            for count in filled
            if self.outcome_count <= MAX_FUSED_BLOCKS * FORWARD_TILES[count].block_size
        ]
        is_small = batch_size * self.outcome_count < _SMALL_JOB_OUTCOMES
        return max(fused if is_small and fused else filled)

    def plan_forward(self, lane_count: int, tile_count: int) -> PassPlan:
        block_size = FORWARD_TILES[lane_count].block_size
        launches = self._plan_launches(
            self._waves, block_size, tile_count, 4 * TARGET_PROGRAM_COUNT
        )
        unused = np.zeros((2, len(self._is_form)), np.int64)
        return self._build_pass(launches, PARENTS, self._targets, self._sources, *unused)

    def plan_backward(self, lane_count: int, tile_count: int) -> tuple[PassPlan, IntArray]:
        """Also return the bounds of each input's partial gradients.

        A step has one partial gradient for each mode and each part that receives any states.
        """
        block_size = BACKWARD_TILES[lane_count].block_size
        launches = self._plan_launches(
            self._waves[:-1], block_size, tile_count, TARGET_PROGRAM_COUNT
        )
        register_counts = [
            launch.parallel_register_count * launch.sequential_count for launch in launches
        ]
        launch_part_counts = np.array([launch.part_count for launch in launches], np.int64)
        part_counts = launch_part_counts.repeat(register_counts)
        block_counts = -(-self._state_counts[self._sources] // block_size)
        step_counts = np.minimum(part_counts[self._sources], block_counts)
        input_totals = np.bincount(self._inputs, step_counts, self.input_count).astype(np.int64)
        order = np.argsort(self._inputs, kind="stable")
        step_offsets = np.empty_like(step_counts)
        step_offsets[order] = np.cumsum(step_counts[order]) - step_counts[order]
        step_offsets -= (np.cumsum(input_totals) - input_totals)[self._inputs]
        # Forms overlap neither each other nor the scalar inputs.
        form_starts = np.unique(self._inputs[self._is_form])[:, None]
        modes = np.arange(self.layout.fock_index.mode_count)
        input_totals[form_starts + modes] = input_totals[form_starts]
        bounds = np.concatenate([[0], np.cumsum(input_totals)])
        partials = bounds[self._inputs] + step_offsets, input_totals[self._inputs]
        plan = self._build_pass(launches[::-1], CHILDREN, self._sources, self._targets, *partials)
        return plan, bounds

    def _build_pass(
        self,
        launches: list[Launch],
        direction: int,
        written: IntArray,
        read: IntArray,
        *partials: IntArray,
    ) -> PassPlan:
        """`written` and `read` are the two registers of each step."""
        order = np.argsort(written, kind="stable")
        step_bounds = np.searchsorted(written[order], np.arange(self.last_register + 2))
        registers = [
            self._offsets,
            self._state_counts,
            self.layout.starts[self._degrees, direction],
            np.array(self.layout.row_counts)[self._degrees, direction],
            step_bounds[:-1],
            step_bounds[1:],
        ]
        steps = [self._offsets[read], self._inputs, self._is_form, *partials]
        return PassPlan(launches, np.stack(registers, 1), np.stack(steps, 1)[order])

    def _plan_launches(
        self, waves: list[tuple[int, int]], block_size: int, tile_count: int, program_count: int
    ) -> list[Launch]:
        launches: list[Launch] = []
        was_fused = False
        for first, last in waves:
            block_counts = -(-self._state_counts[first:last] // block_size)
            level = int(self._degrees[first])
            is_cached = level < self.layout.cached_level_count
            is_fused = is_cached and (
                block_counts.sum() <= MAX_FUSED_BLOCKS or tile_count >= program_count
            )
            if is_fused:
                start = launches.pop().first_register if was_fused else first
                launches.append(Launch(start, 1, last - start, 1, level))
            else:
                block_count = int(block_counts.max())
                if not is_cached:
                    block_count = min(block_count, ceil_div(self.layout.window_size, block_size))
                max_parts = ceil_div(program_count, tile_count * (last - first))
                part_count = ceil_div(block_count, ceil_div(block_count, max_parts))
                launches.append(Launch(first, last - first, 1, part_count, level))
            was_fused = is_fused
        return launches


def _lower_to_steps(
    measurement: SLOSMeasurement | PolynomialExpansion,
) -> tuple[IntArray, IntArray, np.ndarray]:
    """Return each register's degree, the steps, and each register's gain."""
    if isinstance(measurement, SLOSMeasurement):
        photons = measurement.schedule_photons()
        levels = np.arange(len(photons) + 1)
        form_starts = np.array([column * measurement.mode_count for column, _ in photons], np.int64)
        gains = np.array([1.0, *(gain for _, gain in photons)])
        if measurement.normalised:
            gains[-1] *= NORMALISED_GAIN
        return levels, np.stack([levels[1:], levels[:-1], form_starts], 1), gains
    # Each step from the constant gets its own copy, so that their adjoints run in parallel.
    steps = measurement.steps.copy()
    copies = np.flatnonzero(steps[:, 1] == ONE)[1:]
    steps[copies, 1] = len(measurement.degrees) + np.arange(len(copies))
    degrees = np.pad(measurement.degrees, (0, len(copies)))
    return degrees, steps, np.ones(len(degrees))
