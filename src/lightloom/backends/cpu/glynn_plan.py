"""The order in which the kernels visit the terms of Glynn's formula.

A term assigns to each row a point on that row's circle, and multiplies the resulting column sums.
The rows form three groups:

- *Table rows*, the first few. The column sums for all their points are tabulated.
- *Shift rows* follow a Gray code. Each step updates one vector that is added to every table entry.
- *Digit rows* take their points from the mixed-radix digits of a *pass* index.

Each pass computes its column sums from the matrix, which bounds the accumulated rounding error and
lets passes run in different lanes and threads.
"""

import math
from typing import NamedTuple

import numpy as np
import torch

from lightloom.backends.buffers import OffsetAllocator
from lightloom.backends.cpu.simd.language import Pointer, Record
from lightloom.backends.cpu.simd.records import PackedRecords, pack_record
from lightloom.backends.glynn import Glynn

CHAIN_COUNT = 4  # Independent products in flight, which hide the latency of a multiplication.
FACTOR_COST = 8  # The cost of one factor of one term.
DERIVATIVE_COST_FACTOR = 3
_MIN_PASS_TERMS = 256
_MAX_PASS_TERMS = {torch.float32: 1024, torch.float64: 4096}


class GrayCode(Record):
    """A sequence whose step k ≥ 1 adds `increments[k]` to the point of row `rows[k]`."""

    length: int
    rows: Pointer[int]
    increments: Pointer[float]  # (real, imaginary) pairs.
    weights: Pointer[float]  # Pairs too: the product of the rows' points after each step.


class GlynnPlan(Record):
    """The terms of a (row_count, column_count) matrix. Offsets are into the scratch memory."""

    row_count: int
    column_count: int
    table_code: GrayCode  # Padded with zero weights to a multiple of `CHAIN_COUNT`.
    shift_code: GrayCode
    first_digit_row: int
    pass_count: int
    radices: Pointer[int]  # The number of points of each row.
    first_points: Pointer[int]  # For each row, the index of its first point in `circle_points`.
    circle_points: Pointer[float]  # (real, imaginary) pairs.
    points_offset: int
    shift_offset: int
    table_offset: int
    shift_cotangent_offset: int
    table_cotangent_offset: int
    prefix_products_offset: int


class GlynnLayout(NamedTuple):
    """A packed `GlynnPlan`, and the sizes that its caller needs."""

    plan: PackedRecords
    scratch_size: int
    pass_count: int


def _pack_gray_code(
    glynn: Glynn, rows: range, multiple: int, complex_dtype: str
) -> tuple[PackedRecords, int]:
    """Return the `GrayCode` over `rows`, padded to `multiple`, and its length."""
    # In this modular Gray code, each step advances one row to the next point on its circle.
    step_rows = np.zeros(1, np.int64)
    for row in rows:
        step_rows = np.tile(np.concatenate([[row], step_rows[1:]]), glynn.radices[row])
    step_rows[0] = -1
    increments = np.zeros(len(step_rows), complex)
    weights = np.ones(len(step_rows), complex)
    for row in rows:
        points = glynn.points[row][np.cumsum(step_rows == row) % glynn.radices[row]]
        increments[1:] += np.diff(points)
        weights *= points
    padding = -len(step_rows) % multiple
    length = len(step_rows) + padding
    code = pack_record(
        GrayCode,
        length=length,
        rows=np.pad(step_rows, (0, padding)),
        increments=np.pad(increments, (0, padding)).astype(complex_dtype),
        weights=np.pad(weights, (0, padding)).astype(complex_dtype),
    )
    return code, length


def _select_min_table_length(glynn: Glynn) -> int:
    if glynn.term_count <= 32:
        return CHAIN_COUNT
    if glynn.term_count <= 256 or glynn.size > 24:
        return 2 * CHAIN_COUNT
    return 4 * CHAIN_COUNT


def plan_glynn(glynn: Glynn, dtype: torch.dtype) -> GlynnLayout:
    """Assign the rows to the three groups, and lay out the scratch memory of one pass."""
    row_count = len(glynn.counts)
    column_count = glynn.size
    complex_dtype = f"c{2 * dtype.itemsize}"
    # `term_counts[k]` is the number of combinations of the points of the first k rows.
    term_counts = [math.prod(glynn.radices[:end]) for end in range(row_count + 1)]
    min_table_length = _select_min_table_length(glynn)
    max_pass_terms = min(max(glynn.term_count // 16, _MIN_PASS_TERMS), _MAX_PASS_TERMS[dtype])
    first_shift_row = next(
        (row for row, count in enumerate(term_counts) if count >= min_table_length), row_count
    )
    first_digit_row = max(
        first_shift_row, *(row for row, count in enumerate(term_counts) if count <= max_pass_terms)
    )
    table_rows = range(first_shift_row)
    shift_rows = range(first_shift_row, first_digit_row)
    table_code, table_length = _pack_gray_code(glynn, table_rows, CHAIN_COUNT, complex_dtype)
    shift_code, _ = _pack_gray_code(glynn, shift_rows, 1, complex_dtype)
    pass_count = glynn.term_count // term_counts[first_digit_row]

    scratch = OffsetAllocator()
    plan = pack_record(
        GlynnPlan,
        row_count=row_count,
        column_count=column_count,
        table_code=table_code,
        shift_code=shift_code,
        first_digit_row=first_digit_row,
        pass_count=pass_count,
        radices=np.array(glynn.radices, np.int64),
        first_points=np.cumsum([0, *glynn.radices], dtype=np.int64),
        circle_points=np.concatenate(glynn.points).astype(complex_dtype),
        points_offset=scratch.reserve(row_count),
        shift_offset=scratch.reserve(column_count),
        table_offset=scratch.reserve(table_length * column_count),
        shift_cotangent_offset=scratch.reserve(column_count),
        table_cotangent_offset=scratch.reserve(table_length * column_count),
        prefix_products_offset=scratch.reserve(CHAIN_COUNT * column_count),
    )
    return GlynnLayout(plan, scratch.size, pass_count)
