"""The permanent of a matrix, or of each matrix in a batch."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightloom import _checks
from lightloom.backends.devices import get_constant
from lightloom.backends.glynn import MAX_ROWS
from lightloom.backends.memory import MEMORY_CHECK_THRESHOLD
from lightloom.backends.permanents import compute_permanents
from lightloom.fock.matrices import check_matrices, convert_to_complex
from lightloom.fock.resources import check_allocation

_COPY_COUNT = 3  # A complex copy of the matrices, its contiguous form and its gradient.
_MAX_UNCHECKED_ENTRIES = MEMORY_CHECK_THRESHOLD // (_COPY_COUNT * torch.complex128.itemsize)


def permanent(
    A: Any, rows: Sequence[int] | None = None, columns: Sequence[int] | None = None
) -> Tensor:
    """Compute the permanents of real or complex matrices by Glynn's formula.

    An n x n matrix takes O(n·2ⁿ) time. With repeats, the number of terms is the product of
    (count + 1) over the cheaper side, without its smallest factor.

    Args:
        A: Square matrices, or rectangular ones with `rows` or `columns`. Python numbers and
            integers become double precision.
        rows: How often each row is repeated, where 0 omits it. By default, once.
        columns: How often each column is repeated, where 0 omits it. By default, once.

    Returns:
        The permanents, in the type of `A` and differentiable in it.

    Raises:
        ValueError: If the matrix with its repeats is not square, or has over 2³⁹ terms.
        MemoryError: If the copies of `A` that the kernel needs exceed the free memory.

    Shape:
        (..., n, n) to (...).

    Example:
        >>> ll.permanent([[1, 2], [3, 4]]).item()
        10.0
        >>> ll.permanent([[1, 2]], rows=[2]).item()
        4.0

    References:
        D. G. Glynn, "The permanent of a square matrix", European Journal of Combinatorics 31, 1887
        (2010).
    """
    matrices = check_matrices("A", A)
    *_, row_count, column_count = matrices.shape
    if rows is None and columns is None:
        if row_count != column_count:
            raise ValueError(f"A must be shaped (..., n, n), got {tuple(matrices.shape)}")
        repeats = (1,) * row_count
        if not torch.compiler.is_compiling() and matrices.numel() > _MAX_UNCHECKED_ENTRIES:
            _check_memory(matrices, row_count * column_count)
    else:
        row_repeats = _check_repeats("rows", rows, row_count)
        column_repeats = _check_repeats("columns", columns, column_count)
        matrices, repeats = _expand_repeats(matrices, row_repeats, column_repeats)
    if not repeats:
        return matrices.sum((-2, -1)) + 1  # Still a function of A, whose gradient is zero.
    result = compute_permanents(convert_to_complex(matrices), repeats)
    return result if matrices.is_complex() else result.real.to(matrices.dtype, copy=True)


def _check_memory(matrices: Tensor, entries_per_matrix: int) -> None:
    itemsize = torch.promote_types(matrices.dtype, torch.complex64).itemsize
    byte_count = _COPY_COUNT * math.prod(matrices.shape[:-2]) * entries_per_matrix * itemsize
    check_allocation(byte_count, matrices.device, "Copying the matrices A", "Try a smaller batch.")


def _check_repeats(name: str, repeats: Any, length: int) -> tuple[int, ...]:
    if repeats is None:
        return (1,) * length
    counts = _checks.check_integers(name, repeats, MAX_ROWS)
    if len(counts) != length:
        raise ValueError(
            f"{name} must hold a count for each of the {length} {name} of A, "
            f"got {len(counts)} counts"
        )
    return counts


def _expand_repeats(
    matrices: Tensor, row_repeats: tuple[int, ...], column_repeats: tuple[int, ...]
) -> tuple[Tensor, tuple[int, ...]]:
    """Return matrices with the cheaper side as unique rows and the other side as repeated columns.

    The second result is the repeat count of each of those rows.
    """
    if sum(row_repeats) != sum(column_repeats):
        raise ValueError(
            "rows and columns must have equal sums, "
            f"got {sum(row_repeats)} and {sum(column_repeats)}"
        )
    if _count_terms(column_repeats) < _count_terms(row_repeats):
        return _expand_repeats(matrices.mT, column_repeats, row_repeats)
    # Sorting lets all orders of the same counts share one plan.
    used_rows = sorted([(count, row) for row, count in enumerate(row_repeats) if count])
    columns = [column for column, count in enumerate(column_repeats) for _ in range(count)]
    _check_memory(matrices, len(used_rows) * max(len(columns), len(column_repeats)))
    row_indices = get_constant([row for _, row in used_rows], matrices.device)
    column_indices = get_constant(columns, matrices.device)
    expanded = matrices[..., row_indices, :][..., column_indices]
    return expanded, tuple(count for count, _ in used_rows)


def _count_terms(repeats: tuple[int, ...]) -> int:
    return math.prod([count + 1 for count in sorted(repeats) if count][1:])
