"""Clifford and Clifford's sampler for few photons, with one shot in each lane.

The permanents of the sampled rows with every subset of the columns are the levels of collision-free
SLOS with rows and columns exchanged. A whole shot then takes n·2ⁿ⁻¹ multiplications, less than a
third of the count with Glynn's formula.
"""

import math
from functools import lru_cache

import numpy as np
import torch

from lightloom.backends.buffers import OffsetAllocator
from lightloom.backends.cpu.sampling.job import (
    ShotJob,
    SubsetStep,
    TileSamplerPlan,
    draw_quantile,
    initialize_shot,
)
from lightloom.backends.cpu.simd.kernel import CpuKernel, call_kernel, get_lane_count, subroutine
from lightloom.backends.cpu.simd.language import Complex, Pointer
from lightloom.backends.cpu.simd.records import PackedRecords, pack_record
from lightloom.backends.cpu.simd.rows import read_rows
from lightloom.backends.cpu.simd.vectors import (
    abs_squared,
    as_integers,
    as_reals,
    as_scalars,
    broadcast,
    compare_less_equal,
    count_lanes,
    fma,
    multiply_by_i,
)
from lightloom.backends.cpu.slos.transitions import add_photon, pack_transition, pad_state_count
from lightloom.backends.cpu.threads import (
    TASK_COUNTER,
    WORKER_COUNTER,
    atomic_fetch_increment,
    is_cancelled,
)
from lightloom.backends.fock_index import FockIndex, PhotonLevel

TILES_PER_TASK = 8


def _rank_minor(levels: list[PhotonLevel], size: int, omitted_column: int) -> int:
    """Return the index in level `size` of the columns 0 to `size` without `omitted_column`."""
    columns = [column for column in range(size + 1) if column != omitted_column]
    index = 0
    for level, column in enumerate(columns, 1):
        index = int(levels[level].child_indices[index, column])
    return index


@lru_cache(maxsize=64)
def plan_tiles(photon_count: int, mode_count: int, dtype: torch.dtype) -> tuple[PackedRecords, int]:
    """Return a `TileSamplerPlan` and the size of a worker's area."""
    lane_count = get_lane_count(dtype)
    levels = FockIndex(photon_count, collision_free=True).build_levels(photon_count)
    steps = [
        {
            "minor_indices": np.array(
                [_rank_minor(levels, photon, column) for column in range(photon + 1)], np.int64
            ),
            "transition": pack_transition(levels[photon + 1], lane_count, lane_count, True),
        }
        for photon in range(photon_count)
    ]
    max_level_size = pad_state_count(math.comb(photon_count, photon_count // 2), lane_count, True)
    area = OffsetAllocator()
    plan = pack_record(
        TileSamplerPlan,
        steps=PackedRecords(SubsetStep, steps),
        add_photon=add_photon.get_address(dtype),
        permutations_offset=area.reserve(photon_count),
        scales_offset=area.reserve(1),
        columns_offset=area.reserve(photon_count * mode_count),
        minors_offset=area.reserve(photon_count),
        cumulative_offset=area.reserve(mode_count),
        choices_offset=area.reserve(1),
        row_offset=area.reserve(photon_count),
        level_offset=area.reserve(max_level_size),
        next_level_offset=area.reserve(max_level_size),
    )
    return plan, area.size


@subroutine
def _select_modes(job: ShotJob, area: Pointer[Complex], photon: int) -> None:
    """Convert the quantiles in the first vector of the choices to modes in the second."""
    plan = job.tile_plan
    mode_count = job.mode_count
    zero = broadcast(area, 0.0, 0.0)
    minors = area + plan.minors_offset
    cumulative = as_reals(area + plan.cumulative_offset)
    weight_sum = zero.real
    cumulative[0] = weight_sum
    for mode in range(mode_count):
        entries = area + (plan.columns_offset + mode)
        real_sum = zero
        imag_sum = zero
        for column in range(photon + 1):
            entry = entries[column * mode_count]
            minor = minors[column]
            real_sum = fma(entry, minor.real, real_sum)
            imag_sum = fma(entry, minor.imag, imag_sum)
        weight_sum += abs_squared(real_sum + multiply_by_i(imag_sum))
        cumulative[mode + 1] = weight_sum
    choices = as_reals(area + plan.choices_offset)
    threshold = choices[0] * weight_sum
    modes = zero.real
    for mode in range(1, mode_count):
        modes += compare_less_equal(cumulative[mode], threshold)
    choices[1] = modes


@subroutine
def _sample_tile(job: ShotJob, area: Pointer[Complex], first_shot: int) -> None:
    """Sample the shots from `job.shot_indices[first_shot]` on, one in each lane."""
    plan = job.tile_plan
    mode_count = job.mode_count
    photon_count = job.photon_count
    lane_count = count_lanes(area)
    shot_count = min(lane_count, job.shot_count - first_shot)
    shots = job.shot_indices + first_shot
    permutations = as_integers(area + plan.permutations_offset)
    for lane in range(lane_count):
        initialize_shot(job, shots[min(lane, shot_count - 1)], permutations + lane, lane_count)
    scales = as_reals(area + plan.scales_offset)
    quantiles = as_scalars(area + plan.choices_offset)
    modes = quantiles + lane_count
    cumulative = as_scalars(area + plan.cumulative_offset)
    row = area + plan.row_offset
    level = area + plan.level_offset
    next_level = area + plan.next_level_offset
    level[0] = broadcast(area, 1.0, 0.0)
    for photon in range(photon_count):
        step = plan.steps[photon]
        photon_column = as_reals(area + (plan.columns_offset + photon * mode_count))
        column_indices = permutations + photon * lane_count
        read_rows(photon_column, 2 * mode_count, job.columns, column_indices, job.column_stride)
        for column in range(photon + 1):
            area[plan.minors_offset + column] = level[step.minor_indices[column]]
        for lane in range(lane_count):
            quantiles[lane] = draw_quantile(job, shots[min(lane, shot_count - 1)], photon)
        _select_modes(job, area, photon)
        for lane in range(shot_count):
            job.output_counts[shots[lane] * mode_count + int(modes[lane])] += 1
        if photon == photon_count - 1:
            return
        for lane in range(lane_count):
            mode = int(modes[lane])
            # Dividing the row by the amplitude that selected it keeps the permanents near 1.
            index = mode * lane_count + lane
            weight = cumulative[index + lane_count] - cumulative[index]
            as_scalars(scales)[lane] = 1 / math.sqrt(weight)
            for column in range(photon_count):
                column_index = permutations[column * lane_count + lane]
                entry = job.columns + (column_index * job.column_stride + 2 * mode)
                as_scalars(row + column)[lane] = entry[0]
                as_scalars(row + column)[lane_count + lane] = entry[1]
        for column in range(photon_count):
            row[column] *= scales[0]
        call_kernel(plan.add_photon, step.transition, row, level, next_level)
        level, next_level = next_level, level


@CpuKernel
def sample_tiles(job: ShotJob) -> None:
    """Take groups of tiles from the task counter, and sample all photons of their shots."""
    counters = as_integers(job.workspace)
    worker = atomic_fetch_increment(counters + WORKER_COUNTER)
    if worker >= job.worker_count:
        return
    area = job.workspace + (1 + worker * job.area_size)
    lane_count = count_lanes(area)
    shots_per_task = TILES_PER_TASK * lane_count
    for _ in range(job.shot_count):
        start = atomic_fetch_increment(counters + TASK_COUNTER) * shots_per_task
        if start >= job.shot_count or is_cancelled(job):
            return
        for first_shot in range(start, min(start + shots_per_task, job.shot_count), lane_count):
            _sample_tile(job, area, first_shot)
