"""Tables of outcomes, with one row of counts each, and indexed operations on their weights."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from lightloom.backends.devices import CPU, DeviceConstant, get_real_dtype, uses_triton
from lightloom.backends.fock_index import FockIndex, IntArray
from lightloom.backends.program import Program
from lightloom.backends.simulation import simulation
from lightloom.backends.sparse import SparseChain
from lightloom.fock.basis import LARGE_TABLE_SIZE, fock_states
from lightloom.fock.resources import check_allocation, run_interruptibly


def enumerate_states(mode_count: int, photon_count: int, *, or_fewer: bool = False) -> IntArray:
    """Return the Fock states in descending order. `or_fewer` adds those with fewer photons."""
    if not mode_count:
        return np.zeros((int(or_fewer or not photon_count), 0), np.int64)
    # An extra mode takes the missing photons.
    return fock_states(mode_count + or_fewer, photon_count).numpy()[:, :mode_count]


def convert_to_mode_lists(table: IntArray) -> IntArray:
    """Return the sorted modes of each state's photons. All states have one photon count."""
    modes = np.tile(np.arange(table.shape[1]), len(table))
    return np.repeat(modes, table.ravel()).reshape(len(table), table[0].sum())


def expand_ranges(starts: IntArray, lengths: IntArray) -> tuple[IntArray, IntArray]:
    """Concatenate ranges of integers. Return the index of each value's range, and the values."""
    indices = np.repeat(np.arange(len(lengths)), lengths)
    offsets = np.cumsum(lengths) - lengths
    return indices, np.arange(len(indices)) + (starts - offsets)[indices]


def compute_log_factorials(table: IntArray) -> np.ndarray:
    """Return the logarithm of the product of the factorials in each row."""
    logs = np.array([math.lgamma(count + 1) for count in range(table.max(initial=0) + 1)])
    return np.asarray(logs[table].sum(1))


def rank_states(states: IntArray, fock_index: FockIndex) -> IntArray:
    """Return the index of each state in its level. All states have one photon count."""
    photon_count = int(states[0].sum())
    ranks = np.zeros(len(states), np.int64)
    remaining = np.full(len(states), photon_count)
    for mode in range(fock_index.mode_count - 1):
        remaining -= states[:, mode]
        # The earlier states with the same prefix have at least one more photon in this mode.
        first_mode = mode + fock_index.collision_free
        sizes = [fock_index.count_states(count, first_mode) for count in range(photon_count)]
        earlier_counts = np.array([0, *sizes])[remaining]
        ranks += earlier_counts * (states[:, mode] == 0 if fock_index.collision_free else 1)
    return ranks


def find_unique_rows(table: IntArray) -> tuple[IntArray, IntArray]:
    """Return the unique rows in descending order, and the index of each given row among them."""
    if table.size <= LARGE_TABLE_SIZE:
        return _find_unique_rows(table)
    _check_sort_memory(len(table), table.shape[1])
    return run_interruptibly(_find_unique_rows, table)


def find_row_indices(rows: IntArray, table: IntArray) -> IntArray:
    """Return the index of each of `rows` in a table of unique rows, or `len(table)` if absent."""
    if rows.size + table.size <= LARGE_TABLE_SIZE:
        return _find_row_indices(rows, table)
    _check_sort_memory(len(rows) + len(table), table.shape[1])
    return run_interruptibly(_find_row_indices, rows, table)


def _check_sort_memory(row_count: int, column_count: int) -> None:
    byte_count = 8 * row_count * (2 * column_count + 6)
    check_allocation(byte_count, CPU, f"Sorting {row_count:,} outcomes")


def _find_unique_rows(table: IntArray) -> tuple[IntArray, IntArray]:
    keys = _compute_sort_keys(table, table.max(0, initial=0))
    _, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return table[first_indices], inverse


def _find_row_indices(rows: IntArray, table: IntArray) -> IntArray:
    maxima = np.maximum(rows.max(0, initial=0), table.max(0, initial=0))
    row_keys = _compute_sort_keys(rows, maxima)
    table_keys = _compute_sort_keys(table, maxima)
    order = np.argsort(table_keys)
    candidates = order[np.searchsorted(table_keys[order], row_keys).clip(max=len(table) - 1)]
    return np.where(table_keys[candidates] == row_keys, candidates, len(table))


def _compute_sort_keys(table: IntArray, maxima: IntArray) -> np.ndarray:
    """Return one key for each row. The keys ascend as the rows descend."""
    if np.log2(maxima + 1.0).sum() < 62:
        strides = np.cumprod((maxima + 1)[::-1])[::-1] // (maxima + 1)
        return np.asarray((maxima - table) @ strides)
    return np.ascontiguousarray(maxima - table, ">u4").view(f"V{4 * len(maxima)}")[:, 0]


def cast_like(table: Tensor, values: Tensor) -> Tensor:
    """Move a real tensor to the device and precision of real or complex `values`."""
    return table.to(values.device, get_real_dtype(values))


class ColumnGather:
    """Select the columns `indices` of a matrix."""

    def __init__(self, indices: IntArray) -> None:
        self.workspace_size = 2 * len(indices)
        self._indices = DeviceConstant(indices)

    def __call__(self, values: Tensor) -> Tensor:
        return values.gather(1, self._indices.on(values.device).expand(values.shape[0], -1))


class ColumnScatterAdd:
    """Add column i of a matrix to column `indices[i]` of a result with `column_count` columns.

    The index `column_count` discards a column. Indices shaped (batch, columns) differ between rows.
    """

    def __init__(self, indices: IntArray, column_count: int) -> None:
        self.workspace_size = 2 * column_count
        self._indices = DeviceConstant(indices)
        self._column_count = column_count
        self._discards = bool((indices == column_count).any())

    def __call__(self, values: Tensor) -> Tensor:
        sums = values.new_zeros(values.shape[0], self._column_count + self._discards)
        sums = sums.scatter_add(1, self._indices.on(values.device).expand(values.shape), values)
        return sums[:, : self._column_count] if self._discards else sums


class SparseProduct:
    """Multiply each row of values by sparse matrices, whose entries are the row's own factors.

    `SparseChain` describes the arguments. In `matrices`, factor 0 is the constant 1, and the given
    factors are numbered from 1.
    """

    UNIT_FACTOR = 0

    def __init__(
        self, factor_count: int, sizes: Sequence[int], matrices: Sequence[IntArray]
    ) -> None:
        self._chain = SparseChain(factor_count + 1, sizes, matrices)
        input_size = sizes[0] + factor_count + 1
        program = replace(Program.from_input_columns(1, 0), features=input_size)
        self._operation = simulation(program, self._chain)
        # This is the size on a GPU. The CPU kernel holds only the input and the result.
        self.workspace_size = 2 * (input_size + self._chain.multiplications) + sum(sizes)

    def __call__(self, values: Tensor, factors: Tensor) -> Tensor:
        rows = torch.cat([values, values.new_ones(values.shape[0], 1), factors], 1)
        if uses_triton(rows):
            return self._chain.evaluate_reference(rows)
        return self._operation(rows, rows.new_empty(0))


class IndexedProduct:
    """Multiply the entries of a vector at each row of `indices`."""

    def __init__(self, indices: IntArray) -> None:
        self._indices = DeviceConstant(indices)

    def __call__(self, values: Tensor) -> Tensor:
        factors = values[self._indices.on(values.device)]
        if factors.requires_grad:
            # The derivative of `prod` synchronises with the device to look for zeros.
            return math.prod(factors.unbind(1), start=factors.new_ones(len(factors)))
        return factors.prod(1)


def build_histogram(rows: IntArray, table: IntArray) -> ColumnScatterAdd:
    """Return the operation that sums the weights of `rows` by the equal row of `table`.

    `rows` is shaped ([batch,] count, columns). Rows that `table` lacks are discarded.
    """
    indices = find_row_indices(rows.reshape(-1, table.shape[1]), table)
    return ColumnScatterAdd(indices.reshape(rows.shape[:-1]), len(table))
