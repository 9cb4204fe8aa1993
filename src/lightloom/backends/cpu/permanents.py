"""A batch of permanents, and their gradient.

Each lane computes one *shard* of one matrix: the passes of Glynn's formula whose indices are
congruent modulo the shard count. A large batch has one shard for each matrix. A small batch has
many, to fill the lanes and the threads. Shards are summed in order, and their number does not
depend on the thread count.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightloom.backends.buffers import OffsetAllocator, allocate_matrix, release_workspace
from lightloom.backends.cpu.glynn import accumulate_derivatives, accumulate_terms
from lightloom.backends.cpu.glynn_plan import (
    DERIVATIVE_COST_FACTOR,
    FACTOR_COST,
    GlynnPlan,
    plan_glynn,
)
from lightloom.backends.cpu.simd.kernel import CpuKernel, call_kernel, get_lane_count, subroutine
from lightloom.backends.cpu.simd.language import (
    COMPLEX_VECTOR_BYTES,
    Complex,
    Pointer,
    Real,
    Record,
)
from lightloom.backends.cpu.simd.records import pack_record
from lightloom.backends.cpu.simd.rows import fill_zeros, read_rows, write_rows
from lightloom.backends.cpu.simd.vectors import (
    abs_sum,
    as_integers,
    as_reals,
    broadcast,
    conj,
    count_lanes,
    floor_log2,
    ldexp,
    maximum,
)
from lightloom.backends.cpu.threads import (
    FINISHED_TASK_COUNTER,
    TASK_COUNTER,
    WORKER_COUNTER,
    KernelJob,
    acquire_job_workspace,
    atomic_fetch_increment,
    get_job_packer,
    is_cancelled,
    launch_kernel,
)
from lightloom.backends.glynn import Glynn

_MIN_BATCH_SHARDS = 1024  # Over the whole batch, if it has that many passes.
_MAX_CHUNK_COUNT = 256
_MIN_CHUNK_WORK = 4_000  # In products of complex vectors.
_TILE_COST = 512  # The fixed cost of loading, balancing and storing one tile.


class PermanentPlan(Record):
    """The layout of a worker's area for one pattern of repeated rows."""

    glynn: GlynnPlan
    row_repeats: Pointer[float]
    # The permanent is mantissa·2**exponent times the sum of the terms.
    mantissa: float
    exponent: float
    area_size: int
    sample_indices_offset: int
    shard_indices_offset: int
    pass_indices_offset: int
    matrix_offset: int
    exponents_offset: int  # One real vector for each row, then one for each column.
    gradient_offset: int
    result_offset: int
    scratch_offset: int


class PermanentJob(KernelJob):
    """The permanents of one batch, or their gradient."""

    plan: PermanentPlan
    accumulate: int  # The address of `accumulate_terms` or `accumulate_derivatives`.
    workspace: Pointer[Complex]  # The counters, then the workers' areas.
    worker_count: int
    chunk_count: int
    batch_size: int
    shard_count: int  # For each matrix.
    matrices: Pointer[float]
    results: Pointer[float]  # A row for each matrix: its permanent, or its gradient.
    shard_results: Pointer[float]  # A row for each shard. With one shard, this is `results`.
    is_backward: int
    gradient: Pointer[float]


_pack_job = get_job_packer(PermanentJob)


@subroutine
def _balance_matrix(
    plan: PermanentPlan, matrix: Pointer[Complex], exponents: Pointer[Real]
) -> Real:
    """Scale the rows and then the columns by powers of two, which are stored in `exponents`.

    Otherwise a small row would vanish in the column sums, and products could overflow where the
    permanent does not. Returns the exponent that converts the sum of the terms to the permanent.
    """
    row_count = plan.glynn.row_count
    column_count = plan.glynn.column_count
    zero = broadcast(matrix, 0.0)
    one = broadcast(matrix, 1.0)
    result_exponent: Real = broadcast(matrix, plan.exponent)
    max_norm = zero
    for row in range(row_count):
        norm = zero
        for column in range(column_count):
            norm += abs_sum(matrix[row * column_count + column])
        exponents[row] = norm
        max_norm = maximum(norm, max_norm)
    # Rows only grow, so no entry underflows. Those within a factor of two of the largest stay.
    max_exponent = floor_log2(max_norm)
    max_mantissa = ldexp(max_norm, zero - max_exponent)
    for row in range(row_count):
        exponent = max_exponent + floor_log2(max_mantissa / exponents[row])
        exponents[row] = exponent
        result_exponent -= exponent * plan.row_repeats[row]
        for column in range(column_count):
            index = row * column_count + column
            matrix[index] = ldexp(matrix[index], exponent)
    for column in range(column_count):
        norm = zero
        for row in range(row_count):
            norm += abs_sum(matrix[row * column_count + column])
        exponent = zero - floor_log2(norm)
        exponents[row_count + column] = exponent
        result_exponent -= exponent
        scale = ldexp(one, exponent)
        for row in range(row_count):
            matrix[row * column_count + column] *= scale
    return result_exponent


@subroutine
def _run_tile(job: PermanentJob, area: Pointer[Complex], tile: int) -> None:
    """Compute one shard in each lane, and write the shards' rows of `job.shard_results`."""
    plan = job.plan
    lane_count = count_lanes(area)
    row_count = plan.glynn.row_count
    column_count = plan.glynn.column_count
    scalar_count = 2 * row_count * column_count
    sample_indices = as_integers(area + plan.sample_indices_offset)
    shard_indices = as_integers(area + plan.shard_indices_offset)
    pass_indices = as_integers(area + plan.pass_indices_offset)
    exponents = as_reals(area + plan.exponents_offset)
    matrix = area + plan.matrix_offset
    result = area + plan.result_offset
    last_shard = job.batch_size * job.shard_count - 1
    for lane in range(lane_count):
        shard = min(tile * lane_count + lane, last_shard)
        sample = shard if job.shard_count == 1 else shard // job.shard_count
        shard_indices[lane] = shard
        sample_indices[lane] = sample
        pass_indices[lane] = shard - sample * job.shard_count
    read_rows(as_reals(matrix), scalar_count, job.matrices, sample_indices, scalar_count)
    exponent = _balance_matrix(plan, matrix, exponents)
    fill_zeros(as_reals(result), 2 + job.is_backward * scalar_count)
    scratch = area + plan.scratch_offset
    for _ in range((plan.glynn.pass_count + job.shard_count - 1) // job.shard_count):
        if is_cancelled(job):
            return
        call_kernel(job.accumulate, plan.glynn, matrix, pass_indices, scratch, result)
        for lane in range(lane_count):
            pass_indices[lane] += job.shard_count
    if not job.is_backward:
        result[0] = ldexp(result[0] * plan.mantissa, exponent)
        write_rows(as_reals(result), 2, job.shard_results, shard_indices, 2)
        return
    read_rows(as_reals(area + plan.gradient_offset), 2, job.gradient, sample_indices, 2)
    gradient = area[plan.gradient_offset] * plan.mantissa
    for row in range(row_count):
        for column in range(column_count):
            index = row * column_count + column
            entry_exponent = exponent + exponents[row] + exponents[row_count + column]
            matrix[index] = ldexp(gradient * conj(result[1 + index]), entry_exponent)
    write_rows(as_reals(matrix), scalar_count, job.shard_results, shard_indices, scalar_count)


@subroutine
def _sum_shards(job: PermanentJob) -> None:
    """Sum each matrix's shards in float64, in index order."""
    glynn = job.plan.glynn
    row_length = 2 * glynn.row_count * glynn.column_count if job.is_backward else 2
    for sample in range(job.batch_size):
        shards = job.shard_results + sample * job.shard_count * row_length
        for index in range(row_length):
            total = 0.0
            for shard in range(job.shard_count):
                total += shards[shard * row_length + index]
            job.results[sample * row_length + index] = total


@CpuKernel
def run_permanents(job: PermanentJob) -> None:
    """Take chunks of tiles from the task counter, and compute their shards.

    The worker that finishes the last chunk sums the shards.
    """
    counters = as_integers(job.workspace)
    worker = atomic_fetch_increment(counters + WORKER_COUNTER)
    if worker >= job.worker_count:
        return
    area = job.workspace + (1 + worker * job.plan.area_size)
    lane_count = count_lanes(area)
    tile_count = (job.batch_size * job.shard_count + lane_count - 1) // lane_count
    for _ in range(job.chunk_count):
        chunk = atomic_fetch_increment(counters + TASK_COUNTER)
        if chunk >= job.chunk_count:
            return
        first_tile = chunk * tile_count // job.chunk_count
        for tile in range(first_tile, (chunk + 1) * tile_count // job.chunk_count):
            if is_cancelled(job):
                return
            _run_tile(job, area, tile)
        finished_count = atomic_fetch_increment(counters + FINISHED_TASK_COUNTER) + 1
        if finished_count == job.chunk_count and job.shard_count > 1:
            _sum_shards(job)


class _Schedule(NamedTuple):
    """How one batch is divided, and the kernels that compute it."""

    kernel_address: int
    accumulate_address: int
    shard_count: int  # For each matrix.
    shard_results_size: int  # In complex vectors.
    chunk_count: int
    cost: int


class CpuPermanentRunner:
    """Computes permanents with one pattern of repeated rows, in one precision.

    Args:
        glynn: The repeats of the rows.
        dtype: `torch.float32` or `torch.float64`. All tensors must be contiguous and have it.
    """

    def __init__(self, glynn: Glynn, dtype: torch.dtype) -> None:
        layout = plan_glynn(glynn, dtype)
        row_count = len(glynn.counts)
        mantissa, exponent = glynn.compute_scale()
        self._dtype = dtype
        self._scalar_count = 2 * row_count * glynn.size
        self._lane_count = get_lane_count(dtype)
        self._pass_count = layout.pass_count
        self._matrix_work = (glynn.term_count + 4 * row_count) * glynn.size
        area = OffsetAllocator()
        self._plan = pack_record(
            PermanentPlan,
            glynn=layout.plan,
            row_repeats=np.array(glynn.counts, f"f{dtype.itemsize}"),
            mantissa=mantissa,
            exponent=exponent,
            sample_indices_offset=area.reserve(1),
            shard_indices_offset=area.reserve(1),
            pass_indices_offset=area.reserve(1),
            matrix_offset=area.reserve(row_count * glynn.size),
            exponents_offset=area.reserve(glynn.size),
            gradient_offset=area.reserve(1),
            result_offset=area.reserve(1 + row_count * glynn.size),
            scratch_offset=area.reserve(layout.scratch_size),
            area_size=area.size,
        )
        self._area_size = area.size
        self._get_schedule = lru_cache(maxsize=16)(self._build_schedule)

    def __call__(self, matrices: Tensor, gradient: Tensor | None = None) -> Tensor:
        """Return the permanents or, given their `gradient`, the gradient of `matrices`.

        Each row of `matrices` is a flattened matrix. Complex numbers are (real, imaginary) pairs.
        """
        batch_size = matrices.shape[0]
        row_length = 2 if gradient is None else self._scalar_count
        results = allocate_matrix(batch_size, row_length, self._dtype)
        self.fill_results(results, matrices, batch_size, gradient)
        return results

    def fill_results(
        self, results: Tensor, matrices: Tensor, batch_size: int, gradient: Tensor | None = None
    ) -> None:
        """Write what a call returns to `results`. Tensors may be complex, and have any shape."""
        if not batch_size:
            return
        is_backward = gradient is not None
        schedule = self._get_schedule(batch_size, is_backward)
        chunk_count = schedule.chunk_count
        worker_count = min(torch.get_num_threads(), chunk_count) if chunk_count > 2 else 1
        areas_size = worker_count * self._area_size
        workspace = acquire_job_workspace(areas_size + schedule.shard_results_size)
        results_address = results.data_ptr()
        areas_end = workspace.address + (1 + areas_size) * COMPLEX_VECTOR_BYTES
        job = _pack_job(
            self._plan.address,
            schedule.accumulate_address,
            workspace.address,
            worker_count,
            chunk_count,
            batch_size,
            schedule.shard_count,
            matrices.data_ptr(),
            results_address,
            areas_end if schedule.shard_results_size else results_address,
            is_backward,
            0 if gradient is None else gradient.data_ptr(),
        )
        launch_kernel(schedule.kernel_address, job, worker_count, schedule.cost // worker_count)
        release_workspace(workspace)

    def _build_schedule(self, batch_size: int, is_backward: bool) -> _Schedule:
        passes_per_shard = -(-self._pass_count // -(-_MIN_BATCH_SHARDS // batch_size))
        shard_count = -(-self._pass_count // passes_per_shard)
        tile_count = -(-batch_size * shard_count // self._lane_count)
        vectors_per_tile = self._scalar_count // 2 if is_backward else 1
        cost_factor = DERIVATIVE_COST_FACTOR if is_backward else 1
        work = batch_size * self._matrix_work * cost_factor // self._lane_count
        accumulate = accumulate_derivatives if is_backward else accumulate_terms
        return _Schedule(
            kernel_address=run_permanents.get_address(self._dtype),
            accumulate_address=accumulate.get_address(self._dtype),
            shard_count=shard_count,
            shard_results_size=tile_count * vectors_per_tile if shard_count > 1 else 0,
            chunk_count=min(tile_count, _MAX_CHUNK_COUNT, 1 + work // _MIN_CHUNK_WORK),
            cost=FACTOR_COST * work + _TILE_COST * tile_count,
        )
