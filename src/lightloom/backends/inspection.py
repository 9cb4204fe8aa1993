"""Reading a kernel's result on the host, within the time budget of a small training step."""

import ctypes

from torch import Tensor

_MAX_DIRECT_ROW_COUNT = 512
_MAX_DIRECT_SIZE = 1 << 28
_Float32Array = ctypes.c_float * _MAX_DIRECT_SIZE


def first_column_contains(matrix: Tensor, value: float) -> bool:
    """Return whether the first column of a float32 `matrix` has an entry equal to `value`.

    A small CPU matrix is read in place: a NumPy view would add a tenth to the shortest steps.
    """
    row_count, column_count = matrix.shape
    size = row_count * column_count
    is_small = 0 < row_count <= _MAX_DIRECT_ROW_COUNT and size <= _MAX_DIRECT_SIZE
    if is_small and matrix.is_cpu and matrix.itemsize == 4 and matrix.is_contiguous():
        return value in _Float32Array.from_address(matrix.data_ptr())[0:size:column_count]
    return bool((matrix.numpy(force=True)[:, 0] == value).any())
