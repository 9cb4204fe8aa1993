"""Evaluating a `SparseChain` and its adjoint, with one sample in each lane.

The forward pass gathers the entries of each target, and the adjoint those of each source. Both read
a stream of scalar offsets. For each row it has the entry count and the row's offset in its window,
then the other index and the factor of each entry. Within a window the rows are sorted by their
entry count, so the length of the inner loop is predictable.
"""

import numpy as np
import torch
from numpy.typing import NDArray

from lightloom.backends.cpu.simd.kernel import CpuKernel, get_lane_count, subroutine
from lightloom.backends.cpu.simd.language import Complex, Index, Pointer, Real, Record
from lightloom.backends.cpu.simd.records import PackedRecords, pack_record
from lightloom.backends.cpu.simd.rows import read_rows, write_rows
from lightloom.backends.cpu.simd.vectors import as_reals, as_scalars, broadcast, fma
from lightloom.backends.cpu.threads import KernelJob, is_cancelled
from lightloom.backends.fock_index import IntArray
from lightloom.backends.sparse import SparseChain

_WINDOW_SIZE = 512


class SparseMatrix(Record):
    """One matrix of the chain. Offsets count real vectors of the scratch memory."""

    source_count: int
    target_count: int
    source_offset: int  # Unused in the first matrix, whose sources are the features.
    target_offset: int
    by_target: Pointer[Index]
    by_source: Pointer[Index]


class SparsePlan(Record):
    """The layout of one `SparseChain`."""

    matrices: SparseMatrix
    matrix_count: int


@subroutine
def _multiply_window(
    stream: Pointer[Index],
    row_count: int,
    sources: Pointer[Real],
    factors: Pointer[Real],
    targets: Pointer[Real],
) -> Pointer[Index]:
    """Set the targets of one window, and return the rest of `stream`."""
    zero = broadcast(targets, 0.0)
    for _ in range(row_count):
        entry_count = stream[0]
        target = as_scalars(targets) + stream[1]
        stream += 2
        even_sum = zero
        odd_sum = zero
        for _ in range(entry_count >> 1):
            value = _load(sources, stream[0])
            even_sum = fma(value, _load(factors, stream[1]), even_sum)
            value = _load(sources, stream[2])
            odd_sum = fma(value, _load(factors, stream[3]), odd_sum)
            stream += 4
        if entry_count & 1:
            even_sum = fma(_load(sources, stream[0]), _load(factors, stream[1]), even_sum)
            stream += 2
        as_reals(target)[0] = even_sum + odd_sum
    return stream


@subroutine
def _backpropagate_window(
    stream: Pointer[Index],
    row_count: int,
    sources: Pointer[Real],
    factors: Pointer[Real],
    target_gradients: Pointer[Real],
    source_gradients: Pointer[Real],
    factor_gradients: Pointer[Real],
) -> Pointer[Index]:
    """Set the gradients of one window's sources, which they may overwrite."""
    zero = broadcast(sources, 0.0)
    for _ in range(row_count):
        entry_count = stream[0]
        offset = stream[1]
        value = _load(sources, offset)
        stream += 2
        even_sum = zero
        odd_sum = zero
        for _ in range(entry_count >> 1):
            gradient = _load(target_gradients, stream[0])
            even_sum = fma(gradient, _load(factors, stream[1]), even_sum)
            _accumulate_product(factor_gradients, stream[1], gradient, value)
            gradient = _load(target_gradients, stream[2])
            odd_sum = fma(gradient, _load(factors, stream[3]), odd_sum)
            _accumulate_product(factor_gradients, stream[3], gradient, value)
            stream += 4
        if entry_count & 1:
            gradient = _load(target_gradients, stream[0])
            even_sum = fma(gradient, _load(factors, stream[1]), even_sum)
            _accumulate_product(factor_gradients, stream[1], gradient, value)
            stream += 2
        as_reals(as_scalars(source_gradients) + offset)[0] = even_sum + odd_sum
    return stream


@subroutine
def _load(vectors: Pointer[Real], offset: Index) -> Real:
    value: Real = as_reals(as_scalars(vectors) + offset)[0]
    return value


@subroutine
def _accumulate_product(vectors: Pointer[Real], offset: Index, left: Real, right: Real) -> None:
    total = as_reals(as_scalars(vectors) + offset)
    total[0] = fma(left, right, total[0])


@CpuKernel
def measure_sparse_chain(
    job: KernelJob,
    plan: SparsePlan,
    state: Pointer[Complex],
    cotangent: Pointer[Complex],
    features: Pointer[Real],
    feature_gradient: Pointer[Real],
    scratch: Pointer[Real],
    results: Pointer[float],
    sample_indices: Pointer[int],
    lane_mask: Pointer[Real],
    is_backward: int,
) -> None:
    """Apply the matrices to one tile, or their adjoints. `pipeline` describes the parameters."""
    input_count = plan.matrices.source_count
    factors = features + input_count
    last_index = plan.matrix_count - 1
    for index in range(plan.matrix_count):
        matrix = plan.matrices[index]
        sources = scratch + matrix.source_offset if index else features
        stream = matrix.by_target
        for start in range(0, matrix.target_count, _WINDOW_SIZE):
            if is_cancelled(job):
                return
            count = min(_WINDOW_SIZE, matrix.target_count - start)
            targets = scratch + (matrix.target_offset + start)
            if index < last_index:
                stream = _multiply_window(stream, count, sources, factors, targets)
            elif is_backward:
                read_rows(targets, count, results + start, sample_indices, matrix.target_count)
            else:
                # The results pass through one window, which stays in the L1 cache.
                window = scratch + matrix.target_offset
                stream = _multiply_window(stream, count, sources, factors, window)
                write_rows(window, count, results + start, sample_indices, matrix.target_count)
    if not is_backward:
        return
    for index in range(last_index, -1, -1):
        matrix = plan.matrices[index]
        sources = scratch + matrix.source_offset if index else features
        source_gradients = sources if index else feature_gradient
        stream = matrix.by_source
        for start in range(0, matrix.source_count, _WINDOW_SIZE):
            if is_cancelled(job):
                return
            stream = _backpropagate_window(
                stream,
                min(_WINDOW_SIZE, matrix.source_count - start),
                sources + start,
                factors,
                scratch + matrix.target_offset,
                source_gradients + start,
                feature_gradient + input_count,
            )


def _build_stream(
    rows: IntArray, others: IntArray, factors: IntArray, row_count: int, lane_count: int
) -> NDArray[np.uint32]:
    """Return the stream of a matrix whose entries are grouped by `rows`."""
    entry_counts = np.bincount(rows, minlength=row_count)
    windows, offsets = np.divmod(np.arange(row_count), _WINDOW_SIZE)
    row_order = np.lexsort((entry_counts, windows))
    # Positions count pairs of numbers.
    lengths = entry_counts[row_order] + 1
    headers = np.empty(row_count, np.int64)
    headers[row_order] = np.cumsum(lengths) - lengths
    stream = np.empty((row_count + len(rows), 2), np.uint32)
    stream[headers, 0] = entry_counts
    stream[headers, 1] = offsets * lane_count

    order = np.argsort(rows, kind="stable")
    first_entries = np.cumsum(entry_counts) - entry_counts
    positions = np.arange(len(rows)) + np.repeat(headers + 1 - first_entries, entry_counts)
    stream[positions, 0] = others[order] * lane_count
    stream[positions, 1] = factors[order] * lane_count
    return stream


def plan_sparse_chain(chain: SparseChain, dtype: torch.dtype) -> tuple[PackedRecords, int]:
    """Return a `SparsePlan` and the size of its scratch memory."""
    lane_count = get_lane_count(dtype)
    offsets = np.cumsum([0, 0, *chain.sizes[1:]]).tolist()
    matrices = []
    for index, (sources, factors, targets) in enumerate(chain.matrices):
        source_count, target_count = chain.sizes[index : index + 2]
        fields = {
            "source_count": source_count,
            "target_count": target_count,
            "source_offset": offsets[index],
            "target_offset": offsets[index + 1],
            "by_target": _build_stream(targets, sources, factors, target_count, lane_count),
            "by_source": _build_stream(sources, targets, factors, source_count, lane_count),
        }
        matrices.append(fields)
    plan = pack_record(
        SparsePlan, matrices=PackedRecords(SparseMatrix, matrices), matrix_count=len(matrices)
    )
    return plan, offsets[-1] // 2 + 1
