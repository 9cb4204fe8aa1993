"""A matrix of fidelities, and its gradient. Overlap matrices never leave the cache.

The matrix is divided into a square grid of blocks with an odd side, which is traversed by wrapped
diagonals. The blocks of one diagonal share no row and no column. The backward pass launches one
diagonal at a time, so threads accumulate gradients without locks and in a fixed order. Half of the
diagonals cover a symmetric matrix.
"""

import math

import torch
from torch import Tensor

from lightloom.backends.buffers import OffsetAllocator, allocate_matrix, release_workspace
from lightloom.backends.cpu.glynn import accumulate_derivatives, accumulate_terms
from lightloom.backends.cpu.glynn_plan import (
    CHAIN_COUNT,
    DERIVATIVE_COST_FACTOR,
    FACTOR_COST,
    GlynnPlan,
    plan_glynn,
)
from lightloom.backends.cpu.overlaps import backpropagate_overlaps, compute_overlaps
from lightloom.backends.cpu.simd.kernel import CpuKernel, call_kernel, get_lane_count, subroutine
from lightloom.backends.cpu.simd.language import Complex, Pointer, Record
from lightloom.backends.cpu.simd.records import pack_record
from lightloom.backends.cpu.simd.rows import fill_zeros, read_rows, write_rows
from lightloom.backends.cpu.simd.vectors import (
    abs_squared,
    as_integers,
    as_reals,
    as_scalars,
    conj,
    count_lanes,
)
from lightloom.backends.cpu.threads import (
    TASK_COUNTER,
    WORKER_COUNTER,
    KernelJob,
    acquire_job_workspace,
    atomic_fetch_increment,
    get_job_packer,
    is_cancelled,
    launch_kernel,
    reset_counters,
)
from lightloom.backends.glynn import Glynn

_MAX_GRID_SIDE = 31
_MIN_BLOCK_WORK = 20_000  # In products of complex vectors.
_VECTOR_COST = 256  # The fixed cost of one vector of fidelities.


class FidelityPlan(Record):
    """The layout of a worker's area for one input state."""

    glynn: GlynnPlan
    mode_count: int
    is_symmetric: int
    scale: float  # Converts the sum of the terms to an amplitude.
    compute_overlaps: int  # The address of that kernel.
    area_size: int
    y_indices_offset: int
    pass_indices_offset: int
    x_offsets_offset: int
    y_offset: int
    y_gradient_offset: int
    overlaps_offset: int
    result_offset: int
    values_offset: int
    scratch_offset: int


class FidelityJob(KernelJob):
    """Consecutive diagonals of one fidelity matrix, or of its gradient."""

    plan: FidelityPlan
    accumulate: int  # The address of `accumulate_terms` or `accumulate_derivatives`.
    backpropagate_overlaps: int  # The address of that kernel, or zero in the forward pass.
    workspace: Pointer[Complex]  # The counters, then the workers' areas.
    worker_count: int
    grid_side: int  # In blocks.
    first_diagonal: int
    diagonal_count: int
    x_count: int
    y_count: int
    x: Pointer[float]
    y: Pointer[float]
    matrix: Pointer[float]  # (x_count, y_count) fidelities, or their gradient.
    x_gradient: Pointer[float]
    y_gradient: Pointer[float]


_pack_job = get_job_packer(FidelityJob)


@subroutine
def _process_overlap(
    job: FidelityJob,
    area: Pointer[Complex],
    overlap: Pointer[Complex],
    x_index: int,
    first_y: int,
    first_lane: int,
    end_lane: int,
) -> None:
    """Write the fidelities of one x with the y in the lanes [first_lane, end_lane).

    The backward pass replaces `overlap` with its cotangent instead, which is zero in other lanes.
    """
    plan = job.plan
    entry_count = plan.glynn.row_count * plan.glynn.column_count
    is_backward = job.backpropagate_overlaps != 0
    result = area + plan.result_offset
    pass_indices = as_integers(area + plan.pass_indices_offset)
    scratch = area + plan.scratch_offset
    fill_zeros(as_reals(result), 2 + 2 * entry_count if is_backward else 2)
    for pass_index in range(plan.glynn.pass_count):
        if is_cancelled(job):
            return
        for lane in range(count_lanes(area)):
            pass_indices[lane] = pass_index
        call_kernel(job.accumulate, plan.glynn, overlap, pass_indices, scratch, result)
    amplitude = result[0] * plan.scale

    values = as_reals(area + plan.values_offset)
    lane_values = as_scalars(values)
    row = job.matrix + (x_index * job.y_count + first_y)
    mirrored_column = job.matrix + (first_y * job.y_count + x_index)
    if not is_backward:
        values[0] = abs_squared(amplitude)
        for lane in range(first_lane, end_lane):
            row[lane] = lane_values[lane]
            if plan.is_symmetric:
                mirrored_column[lane * job.y_count] = lane_values[lane]
        return
    fill_zeros(values, 1)
    for lane in range(first_lane, end_lane):
        if plan.is_symmetric:
            lane_values[lane] = row[lane] + mirrored_column[lane * job.y_count]
        else:
            lane_values[lane] = row[lane]
    factor = conj(amplitude) * (values[0] * (2 * plan.scale))
    for entry in range(entry_count):
        overlap[entry] = result[1 + entry] * factor


@subroutine
def _process_strip(
    job: FidelityJob,
    area: Pointer[Complex],
    first_x: int,
    end_x: int,
    first_y: int,
    is_triangular: bool,
) -> None:
    """Process one tile of y against a range of x; if `is_triangular`, only the pairs with x < y."""
    plan = job.plan
    lane_count = count_lanes(area)
    entry_count = plan.glynn.row_count * plan.glynn.column_count
    y_size = plan.mode_count * plan.glynn.row_count
    y_indices = as_integers(area + plan.y_indices_offset)
    x_offsets = as_integers(area + plan.x_offsets_offset)
    y = area + plan.y_offset
    y_gradient = area + plan.y_gradient_offset
    overlaps = area + plan.overlaps_offset
    remaining_count = job.y_count - first_y
    for lane in range(lane_count):
        y_indices[lane] = first_y + min(lane, remaining_count - 1)
    read_rows(as_reals(y), 2 * y_size, job.y, y_indices, 2 * y_size)
    for index in range(y_size):
        y[index] = conj(y[index])
    if job.backpropagate_overlaps:
        read_rows(as_reals(y_gradient), 2 * y_size, job.y_gradient, y_indices, 2 * y_size)
    for group in range((end_x - first_x + CHAIN_COUNT - 1) // CHAIN_COUNT):
        if is_cancelled(job):
            return
        group_start = first_x + group * CHAIN_COUNT
        for chain in range(CHAIN_COUNT):
            x_index = min(group_start + chain, end_x - 1)
            x_offsets[chain] = x_index * 2 * plan.mode_count * plan.glynn.column_count
        call_kernel(
            plan.compute_overlaps, plan.glynn, plan.mode_count, y, job.x, x_offsets, overlaps
        )
        for chain in range(CHAIN_COUNT):
            x_index = group_start + chain
            first_lane = max(x_index + 1 - first_y, 0) if is_triangular else 0
            end_lane = min(lane_count, remaining_count) if x_index < end_x else 0
            overlap = overlaps + chain * entry_count
            _process_overlap(job, area, overlap, x_index, first_y, first_lane, end_lane)
        if job.backpropagate_overlaps:
            call_kernel(
                job.backpropagate_overlaps,
                plan.glynn,
                plan.mode_count,
                y,
                job.x,
                x_offsets,
                overlaps,
                y_gradient,
                job.x_gradient,
            )
    if job.backpropagate_overlaps:
        write_rows(as_reals(y_gradient), 2 * y_size, job.y_gradient, y_indices, 2 * y_size)


@CpuKernel
def run_fidelities(job: FidelityJob) -> None:
    """Take blocks from the task counter, and process each as strips of one tile of y."""
    counters = as_integers(job.workspace)
    worker = atomic_fetch_increment(counters + WORKER_COUNTER)
    if worker >= job.worker_count:
        return
    area = job.workspace + (1 + worker * job.plan.area_size)
    lane_count = count_lanes(area)
    side = job.grid_side
    x_tile_count = (job.x_count + lane_count - 1) // lane_count
    y_tile_count = (job.y_count + lane_count - 1) // lane_count
    for _ in range(job.diagonal_count * side):
        block = atomic_fetch_increment(counters + TASK_COUNTER)
        if block >= job.diagonal_count * side:
            return
        row = block % side
        column = (row + job.first_diagonal + block // side) % side
        first_x = row * x_tile_count // side * lane_count
        end_x = min((row + 1) * x_tile_count // side * lane_count, job.x_count)
        is_triangular = job.plan.is_symmetric != 0 and row == column
        for tile in range(column * y_tile_count // side, (column + 1) * y_tile_count // side):
            if is_cancelled(job):
                return
            strip_end = min(end_x, (tile + 1) * lane_count) if is_triangular else end_x
            _process_strip(job, area, first_x, strip_end, tile * lane_count, is_triangular)


class CpuFidelityRunner:
    """Computes |perm(A(y)†·A(x))·scale|² for all pairs of points, in one precision.

    A row of `x` is a flattened (mode_count, photon count) matrix of (real, imaginary) pairs. `y` is
    a flat sequence of such matrices, with one column for each occupied mode.

    Args:
        glynn: The photon counts of the occupied modes.
        mode_count: The number of rows of each matrix A.
        is_symmetric: Whether `x` and `y` are the same points.
        scale: The factor that converts the sum of Glynn's terms to an amplitude.
        dtype: `torch.float32` or `torch.float64`. All tensors must be contiguous and have it.
    """

    def __init__(
        self, glynn: Glynn, mode_count: int, is_symmetric: bool, scale: float, dtype: torch.dtype
    ) -> None:
        layout = plan_glynn(glynn, dtype)
        y_size = mode_count * len(glynn.counts)
        entry_count = len(glynn.counts) * glynn.size
        area = OffsetAllocator()
        self._plan = pack_record(
            FidelityPlan,
            glynn=layout.plan,
            mode_count=mode_count,
            is_symmetric=is_symmetric,
            scale=scale,
            compute_overlaps=compute_overlaps.get_address(dtype),
            y_indices_offset=area.reserve(1),
            pass_indices_offset=area.reserve(1),
            x_offsets_offset=area.reserve(1),
            y_offset=area.reserve(y_size),
            y_gradient_offset=area.reserve(y_size),
            overlaps_offset=area.reserve(CHAIN_COUNT * entry_count),
            result_offset=area.reserve(1 + entry_count),
            values_offset=area.reserve(1),
            scratch_offset=area.reserve(layout.scratch_size),
            area_size=area.size,
        )
        self._area_size = area.size
        self._is_symmetric = is_symmetric
        self._dtype = dtype
        self._lane_count = get_lane_count(dtype)
        self._y_length = 2 * y_size
        self._pair_work = (y_size + glynn.term_count) * glynn.size

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        """Return the (x count, y count) matrix of fidelities."""
        matrix = allocate_matrix(x.shape[0], y.shape[0] // self._y_length, self._dtype)
        self._run_pass(x, y, matrix, False, 0, 0)
        return matrix.fill_diagonal_(1) if self._is_symmetric else matrix

    def backward(self, gradient: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gradients of `x` and `y`, given the `gradient` of the matrix."""
        x_gradient = torch.zeros_like(x)
        y_gradient = torch.zeros_like(y)
        self._run_pass(x, y, gradient, True, x_gradient.data_ptr(), y_gradient.data_ptr())
        return x_gradient, y_gradient

    def _estimate_cost(
        self, x_count: int, y_count: int, side: int, block_count: int, worker_count: int
    ) -> int:
        """Estimate the forward cost of a launch of `block_count` blocks, for its busiest worker."""
        x_tile_count = -(-x_count // self._lane_count)
        y_tile_count = -(-y_count // self._lane_count)
        # With few points, most blocks are empty, and the others are padded to whole tiles.
        nonempty_count = min(block_count, min(side, x_tile_count) * min(side, y_tile_count))
        vectors_per_block = self._lane_count * -(-x_tile_count // side) * -(-y_tile_count // side)
        vector_cost = FACTOR_COST * self._pair_work + _VECTOR_COST
        return -(-nonempty_count // worker_count) * vectors_per_block * vector_cost

    def _run_pass(
        self,
        x: Tensor,
        y: Tensor,
        matrix: Tensor,
        is_backward: bool,
        x_gradient_address: int,
        y_gradient_address: int,
    ) -> None:
        dtype = self._dtype
        x_count, y_count = matrix.shape
        work = x_count * y_count * self._pair_work // self._lane_count
        side = min(math.isqrt(work // _MIN_BLOCK_WORK) | 1, _MAX_GRID_SIDE)
        diagonal_count = side // 2 + 1 if self._is_symmetric else side
        diagonals_per_launch = 1 if is_backward else diagonal_count
        block_count = diagonals_per_launch * side
        worker_count = min(torch.get_num_threads(), block_count)
        cost = self._estimate_cost(x_count, y_count, side, block_count, worker_count)
        if is_backward:
            cost *= DERIVATIVE_COST_FACTOR
        accumulate = (accumulate_derivatives if is_backward else accumulate_terms).get_address(
            dtype
        )
        backpropagate = backpropagate_overlaps.get_address(dtype) if is_backward else 0
        workspace = acquire_job_workspace(worker_count * self._area_size)
        for first_diagonal in range(0, diagonal_count, diagonals_per_launch):
            if first_diagonal:
                reset_counters(workspace)
            job = _pack_job(
                self._plan.address,
                accumulate,
                backpropagate,
                workspace.address,
                worker_count,
                side,
                first_diagonal,
                diagonals_per_launch,
                x_count,
                y_count,
                x.data_ptr(),
                y.data_ptr(),
                matrix.data_ptr(),
                x_gradient_address,
                y_gradient_address,
            )
            launch_kernel(run_fidelities.get_address(dtype), job, worker_count, cost)
        release_workspace(workspace)
