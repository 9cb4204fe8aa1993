"""Moving numbers between the rows of a tensor and the lanes of vectors.

Lane i corresponds to the tensor row that starts at `rows[i] * stride`, and vector j to its column
j. Padding lanes repeat the last row. Where rows repeat, the lowest lane is written last.
Hyper-dual vectors are read as constants, and only their last components are written.
"""

from lightloom.backends.cpu.simd.kernel import subroutine
from lightloom.backends.cpu.simd.language import Complex, Pointer, Real
from lightloom.backends.cpu.simd.transpose import CONSECUTIVE_ROWS, transpose
from lightloom.backends.cpu.simd.vectors import as_scalars, broadcast, count_components, count_lanes


@subroutine
def read_rows(
    vectors: Pointer[Real], count: int, tensor: Pointer[float], rows: Pointer[int], stride: int
) -> None:
    """Copy the first `count` columns of the selected rows of `tensor` to `vectors`."""
    lane_count = count_lanes(vectors)
    if count < lane_count:
        for index in range(count * lane_count):
            row = rows[index & (lane_count - 1)]
            value = tensor[row * stride + index // lane_count]
            as_scalars(vectors)[index] = 0 if index & (count_components(vectors) - 1) else value
        return
    for start in range(0, count, lane_count):
        # The last square overlaps the previous one, so that it does not reach into the next row.
        column = min(start, count - lane_count)
        transpose(tensor + column, rows, stride, vectors + column, CONSECUTIVE_ROWS, 1)


@subroutine
def write_rows(
    vectors: Pointer[Real], count: int, tensor: Pointer[float], rows: Pointer[int], stride: int
) -> None:
    """Copy `count` vectors to the first columns of the selected rows of `tensor`."""
    lane_count = count_lanes(vectors)
    if count < lane_count:
        for index in range(count * lane_count - 1, -1, -count_components(vectors)):
            row = rows[index & (lane_count - 1)]
            tensor[row * stride + index // lane_count] = as_scalars(vectors)[index]
        return
    for start in range(0, count, lane_count):
        column = min(start, count - lane_count)
        transpose(vectors + column, CONSECUTIVE_ROWS, 1, tensor + column, rows, stride)


@subroutine
def fill_zeros(vectors: Pointer[Real], count: int) -> None:
    """Set `count` real vectors to zero."""
    for index in range(count):
        vectors[index] = broadcast(vectors, 0.0)


@subroutine
def broadcast_entry(like: Pointer[Complex], pairs: Pointer[float], index: int) -> Complex:
    """Broadcast entry `index` of an array of (real, imaginary) pairs to every lane."""
    value: Complex = broadcast(like, pairs[2 * index], pairs[2 * index + 1])
    return value
