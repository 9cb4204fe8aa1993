"""Clifford and Clifford's sampler for many photons, with one shot's permanents across the lanes.

`sample_shots` gives each thread whole shots. For a few long shots, the caller alternates it with
`sum_shared_chunks`, in which all threads sum the terms of one photon.
"""

import math
from functools import lru_cache

import numpy as np
import torch

from lightloom.backends.buffers import OffsetAllocator
from lightloom.backends.cpu.sampling.job import (
    ShotJob,
    TermSamplerPlan,
    draw_quantile,
    initialize_shot,
)
from lightloom.backends.cpu.sampling.minors import (
    CHUNK_COUNT,
    MAX_CHUNK_COUNT,
    MAX_INNER_VECTORS,
    ROW_COUNT,
    reduce_minors,
    sum_chunk,
    tabulate_terms,
)
from lightloom.backends.cpu.sampling.random import search_sorted
from lightloom.backends.cpu.simd.kernel import CpuKernel, get_lane_count, subroutine
from lightloom.backends.cpu.simd.language import Complex, Pointer
from lightloom.backends.cpu.simd.records import PackedRecords, pack_record
from lightloom.backends.cpu.simd.vectors import (
    as_integers,
    as_reals,
    as_scalars,
    broadcast,
    count_lanes,
    fma,
)
from lightloom.backends.cpu.threads import (
    TASK_COUNTER,
    WORKER_COUNTER,
    atomic_fetch_increment,
    is_cancelled,
)


@lru_cache(maxsize=64)
def plan_terms(photon_count: int, mode_count: int, dtype: torch.dtype) -> tuple[PackedRecords, int]:
    """Return a `TermSamplerPlan` and the size of a worker's area."""
    lane_count = get_lane_count(dtype)
    indices = np.arange(photon_count)
    roots = np.exp(2j * np.pi * indices / (indices[:, None] + 1))
    area = OffsetAllocator()
    # A complex vector has room for `lane_count` pairs of scalars.
    plan = pack_record(
        TermSamplerPlan,
        roots=roots.astype(f"c{2 * dtype.itemsize}"),
        permutation_offset=area.reserve(photon_count),
        row_modes_offset=area.reserve(photon_count),
        row_repeats_offset=area.reserve(photon_count),
        outer_rows_offset=area.reserve(photon_count),
        digits_offset=area.reserve(photon_count),
        fixed_row_offset=area.reserve(photon_count),
        minor_sums_offset=area.reserve(photon_count),
        sizes_offset=area.reserve(2),
        lane_roots_offset=area.reserve(MAX_INNER_VECTORS),
        inner_weights_offset=area.reserve(MAX_INNER_VECTORS),
        inner_sums_offset=area.reserve(MAX_INNER_VECTORS * photon_count),
        partial_sums_offset=area.reserve(photon_count * (photon_count + 1)),
        prefix_products_offset=area.reserve(2 * photon_count),
        rows_offset=area.reserve(math.ceil(photon_count**2 / lane_count)),
        chunk_sums_offset=area.reserve(math.ceil(MAX_CHUNK_COUNT * photon_count / lane_count)),
        minors_offset=area.reserve(math.ceil(photon_count / lane_count)),
        cumulative_offset=area.reserve(math.ceil(mode_count / lane_count)),
        amplitudes_offset=area.reserve(2 * math.ceil(mode_count / lane_count)),
    )
    return plan, area.size


@subroutine
def _select_mode(job: ShotJob, area: Pointer[Complex], column_count: int, quantile: float) -> int:
    """Return the mode at `quantile` of the weights |Σₗ A[mode, l]·minor[l]|²."""
    plan = job.term_plan
    vector_count = job.column_stride // count_lanes(area)
    permutation = as_integers(area + plan.permutation_offset)
    minors = as_scalars(area + plan.minors_offset)
    products = as_reals(area + plan.amplitudes_offset)
    cumulative = as_scalars(area + plan.cumulative_offset)
    # A column's lanes alternate between real and imaginary parts. They are multiplied by the real
    # and the imaginary part of the minor separately, and combined below.
    for vector in range(vector_count):
        sums = broadcast(area, 0.0, 0.0)
        for column in range(column_count):
            entries = as_reals(job.columns + permutation[column] * job.column_stride)[vector]
            sums = fma(broadcast(area, minors[2 * column], minors[2 * column + 1]), entries, sums)
        products[vector] = sums.real
        products[vector_count + vector] = sums.imag
    real_products = as_scalars(products)
    imag_products = as_scalars(products + vector_count)
    weight_sum = 0.0
    for mode in range(job.mode_count):
        real = real_products[2 * mode] - imag_products[2 * mode + 1]
        imag = real_products[2 * mode + 1] + imag_products[2 * mode]
        weight_sum += real * real + imag * imag
        cumulative[mode] = weight_sum
    return search_sorted(cumulative, job.mode_count, quantile * cumulative[job.mode_count - 1])


@subroutine
def _sample_photon(job: ShotJob, area: Pointer[Complex], shot: int, photon: int) -> None:
    """Select the photon's mode from the summed chunks, and add that mode to the sampled rows."""
    plan = job.term_plan
    reduce_minors(job, area, photon + 1)
    mode = _select_mode(job, area, photon + 1, draw_quantile(job, shot, photon))
    sizes = as_integers(area + plan.sizes_offset)
    row_modes = as_integers(area + plan.row_modes_offset)
    permutation = as_integers(area + plan.permutation_offset)
    output_counts = job.output_counts + shot * job.mode_count
    row = 0
    while row < sizes[ROW_COUNT] and row_modes[row] != mode:
        row += 1
    output_counts[mode] += 1
    sizes[ROW_COUNT] += row == sizes[ROW_COUNT]
    row_modes[row] = mode
    as_integers(area + plan.row_repeats_offset)[row] = output_counts[mode]

    # Rows of norm √repeats keep the products within the range of float32 for any mode count.
    row_length = 2 * job.photon_count
    entries = as_scalars(area + plan.rows_offset) + row_length * row
    squared_norm = 0.0
    for index in range(row_length):
        column = job.columns + permutation[index >> 1] * job.column_stride
        entries[index] = column[2 * mode + (index & 1)]
        squared_norm += entries[index] * entries[index]
    scale = math.sqrt(output_counts[mode] / squared_norm)
    for index in range(row_length):
        entries[index] *= scale


@subroutine
def _advance_shot(job: ShotJob, area: Pointer[Complex], shot: int) -> None:
    """Sample the photons [first_photon, end_photon), and tabulate the terms of the next photon.

    If `first_photon` is not zero, its chunks must have been summed already.
    """
    first_photon = job.first_photon
    sizes = as_integers(area + job.term_plan.sizes_offset)
    if first_photon == 0:
        initialize_shot(job, shot, as_integers(area + job.term_plan.permutation_offset), 1)
        sizes[ROW_COUNT] = 0
    for photon in range(first_photon, min(job.end_photon + 1, job.photon_count)):
        if first_photon == 0 or photon > first_photon:
            tabulate_terms(job, area, photon + 1)
            if photon == job.end_photon:
                return
            for chunk in range(sizes[CHUNK_COUNT]):
                if is_cancelled(job):
                    return
                sum_chunk(job, area, area, photon + 1, chunk)
        _sample_photon(job, area, shot, photon)


@CpuKernel
def sample_shots(job: ShotJob) -> None:
    """Take shots from the task counter, and sample the job's range of photons in each."""
    counters = as_integers(job.workspace)
    worker = atomic_fetch_increment(counters + WORKER_COUNTER)
    if worker >= job.worker_count:
        return
    area = job.workspace + (1 + worker * job.area_size)
    for _ in range(job.shot_count):
        task = atomic_fetch_increment(counters + TASK_COUNTER)
        if task >= job.shot_count or is_cancelled(job):
            return
        _advance_shot(job, area, job.shot_indices[task])


@CpuKernel
def sum_shared_chunks(job: ShotJob) -> None:
    """Sum the chunks of photon `job.end_photon`, whose terms are tabulated in the first area."""
    counters = as_integers(job.workspace)
    worker = atomic_fetch_increment(counters + WORKER_COUNTER)
    if worker >= job.worker_count:
        return
    area = job.workspace + 1
    chunk_count = as_integers(area + job.term_plan.sizes_offset)[CHUNK_COUNT]
    for _ in range(chunk_count):
        chunk = atomic_fetch_increment(counters + TASK_COUNTER)
        if chunk >= chunk_count or is_cancelled(job):
            return
        sum_chunk(job, area, area + worker * job.area_size, job.end_photon + 1, chunk)
