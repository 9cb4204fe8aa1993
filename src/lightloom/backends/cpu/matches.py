"""The fraction of positions at which two rows of small integers are equal, for all pairs of rows.

The integers are sliced into bit planes, so one word compares 32 or 64 positions. Each lane holds a
different row of y. Words are stored in floats of the result's precision, on which the kernel does
only bitwise operations.
"""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numpy.typing import NDArray
from torch import Tensor

from lightloom.backends.buffers import allocate_matrix
from lightloom.backends.cpu.simd.codegen import emit_llvm_intrinsic
from lightloom.backends.cpu.simd.kernel import CpuKernel, get_lane_count, subroutine
from lightloom.backends.cpu.simd.language import INT32, Pointer, Real, VectorType, define_intrinsic
from lightloom.backends.cpu.simd.vectors import as_reals, broadcast, count_lanes
from lightloom.backends.cpu.threads import (
    TRANSFER_COST,
    KernelJob,
    atomic_fetch_increment,
    get_job_packer,
    is_cancelled,
    launch_kernel,
)

_ROWS_PER_TASK = 16  # Rows of x that share each tile of y while it is in the cache.
_UNROLLED_ROWS = 4
_MIN_THREADED_COMPARISONS = 1 << 22


class MatchJob(KernelJob):
    """The comparison of every row of x with every row of y."""

    task_counter: Pointer[int]
    x: Pointer[float]  # (row_count, word_count, bit_count)
    y: Pointer[Real]  # (tile count, word_count, bit_count)
    results: Pointer[float]  # (row_count, column_count)
    row_count: int  # A multiple of `_UNROLLED_ROWS`.
    column_count: int  # At least the lane count.
    word_count: int
    bit_count: int
    position_count: float
    is_squared: int


_pack_job = get_job_packer(MatchJob)


def _emit_words(builder: Any, vector_type: VectorType, vector: Any) -> Any:
    word_type = ir.IntType(vector_type.scalar.bitwidth)
    return builder.bitcast(vector, ir.VectorType(word_type, vector_type.lane_count))


@define_intrinsic(lambda mask, *_: mask)
def _mark_differences(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """`_mark_differences(mask, a, b)` is the bitwise `mask | (a ^ b)`."""
    vector_type = signature.return_type
    mask, left, right = (_emit_words(builder, vector_type, value) for value in values)
    return builder.bitcast(builder.or_(mask, builder.xor(left, right)), vector_type.llvm_type)


@define_intrinsic(lambda mask: mask)
def _count_bits(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """`_count_bits(mask)` is the number of set bits in each lane, as a float."""
    vector_type = signature.return_type
    counts = emit_llvm_intrinsic(builder, "ctpop", _emit_words(builder, vector_type, values[0]))
    int32_counts = builder.trunc(counts, ir.VectorType(INT32, vector_type.lane_count))
    return builder.sitofp(int32_counts, vector_type.llvm_type)


@subroutine
def _store_fractions(job: MatchJob, row: int, column: int, difference_counts: Real) -> None:
    fractions = (broadcast(job.y, job.position_count) - difference_counts) / job.position_count
    target = as_reals(job.results + (row * job.column_count + column))
    target[0] = fractions * fractions if job.is_squared else fractions


@CpuKernel
def _compare_rows(job: MatchJob) -> None:
    """Take groups of rows of x from the task counter, and compare each with every tile of y."""
    lane_count = count_lanes(job.y)
    row_size = job.word_count * job.bit_count
    zero = broadcast(job.y, 0.0)
    while True:
        first_row = atomic_fetch_increment(job.task_counter) * _ROWS_PER_TASK
        if first_row >= job.row_count:
            return
        end_row = min(first_row + _ROWS_PER_TASK, job.row_count)
        for tile in range((job.column_count + lane_count - 1) // lane_count):
            if is_cancelled(job):
                return
            y = job.y + tile * row_size
            # The last tile overlaps the previous one, so that every store is a whole vector.
            column = min(tile * lane_count, job.column_count - lane_count)
            for row in range(first_row, end_row, _UNROLLED_ROWS):
                x = job.x + row * row_size
                count_0 = zero
                count_1 = zero
                count_2 = zero
                count_3 = zero
                for word in range(job.word_count):
                    mask_0 = zero
                    mask_1 = zero
                    mask_2 = zero
                    mask_3 = zero
                    for index in range(word * job.bit_count, (word + 1) * job.bit_count):
                        y_word = y[index]
                        x_words = x + index
                        mask_0 = _mark_differences(mask_0, y_word, broadcast(y, x_words[0]))
                        mask_1 = _mark_differences(mask_1, y_word, broadcast(y, x_words[row_size]))
                        x_words += 2 * row_size
                        mask_2 = _mark_differences(mask_2, y_word, broadcast(y, x_words[0]))
                        mask_3 = _mark_differences(mask_3, y_word, broadcast(y, x_words[row_size]))
                    count_0 += _count_bits(mask_0)
                    count_1 += _count_bits(mask_1)
                    count_2 += _count_bits(mask_2)
                    count_3 += _count_bits(mask_3)
                _store_fractions(job, row, column, count_0)
                _store_fractions(job, row + 1, column, count_1)
                _store_fractions(job, row + 2, column, count_2)
                _store_fractions(job, row + 3, column, count_3)


def _pack_bit_planes(values: NDArray[Any], bit_count: int, word_bytes: int) -> NDArray[Any]:
    """Convert (rows, positions) integers to (rows, words, bit_count) words."""
    row_count, position_count = values.shape
    padded_bytes = -(-position_count // (8 * word_bytes)) * word_bytes
    planes = np.zeros((bit_count, row_count, padded_bytes), np.uint8)
    for bit, plane in enumerate(planes):
        plane[:, : -(-position_count // 8)] = np.packbits(values & (1 << bit) != 0, axis=1)
    return planes.view(f"u{word_bytes}").transpose(1, 2, 0)


def compute_match_fractions(
    x: NDArray[Any], y: NDArray[Any], bit_count: int, dtype: torch.dtype, squared: bool
) -> Tensor:
    """Return the (len(x), len(y)) fractions of equal entries, or their squares.

    `x` and `y` are non-empty matrices of unsigned integers below 2**bit_count.
    """
    lane_count = get_lane_count(dtype)
    x_planes = _pack_bit_planes(x, bit_count, dtype.itemsize)
    y_planes = x_planes if y is x else _pack_bit_planes(y, bit_count, dtype.itemsize)
    row_count = len(x) + -len(x) % _UNROLLED_ROWS
    column_count = max(len(y), lane_count)
    tile_starts = np.arange(0, column_count, lane_count).clip(max=column_count - lane_count)
    y_tiles = y_planes.take(tile_starts[:, None] + np.arange(lane_count), axis=0, mode="clip")
    x_words = np.ascontiguousarray(x_planes.take(np.arange(row_count), axis=0, mode="clip"))
    y_words = np.ascontiguousarray(y_tiles.transpose(0, 2, 3, 1))
    word_count = x_words.shape[1]
    results = allocate_matrix(row_count, column_count, dtype)
    task_counter = np.zeros(1, np.int64)
    job = _pack_job(
        task_counter.ctypes.data,
        x_words.ctypes.data,
        y_words.ctypes.data,
        results.data_ptr(),
        row_count,
        column_count,
        word_count,
        bit_count,
        x.shape[1],
        squared,
    )
    worker_count = 1
    if x.size * len(y) > _MIN_THREADED_COMPARISONS:
        worker_count = min(torch.get_num_threads(), -(-row_count // _ROWS_PER_TASK))
    vector_cost = word_count * (2 * bit_count + 8) + TRANSFER_COST
    cost = row_count * len(tile_starts) * vector_cost // worker_count
    launch_kernel(_compare_rows.get_address(dtype), job, worker_count, cost)
    return results[: len(x), : len(y)].contiguous()
