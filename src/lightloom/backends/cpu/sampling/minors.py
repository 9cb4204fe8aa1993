"""The minors for one shot's next photon, with one term in each lane.

A permanent whose row i is repeated tᵢ times is, up to a factor common to all minors, the
coefficient of ∏xᵢ^tᵢ in ∏ₗ(Σᵢ xᵢ·A[i, l]). A sum over xᵢ = √tᵢ·ω for the (tᵢ + 1)-th roots of unity
ω, weighted by ∏ω, extracts it. This is Glynn's formula with ∏(tᵢ + 1) terms instead of 2ᵏ.

The least repeated row is *fixed* at ω = 1. The terms of a few *inner* rows are tabulated across the
lanes. The *outer* rows are the digits of a mixed-radix counter, and each digit has the partial
column sums of its row and the more significant ones. Unlike a Gray code, that accumulates no
rounding error. The counter's range is divided into chunks, which threads can sum independently.
"""

import math

from lightloom.backends.cpu.sampling.job import ShotJob
from lightloom.backends.cpu.simd.kernel import subroutine
from lightloom.backends.cpu.simd.language import Complex, Pointer
from lightloom.backends.cpu.simd.vectors import (
    as_integers,
    as_scalars,
    broadcast,
    count_lanes,
    fma,
    reduce_sum,
)

MAX_INNER_VECTORS = 16  # Their table fits in the L1 cache.
MAX_CHUNK_COUNT = 1024
_MIN_CHUNK_TERMS = 8  # In outer terms.

# Indices into the int64 array at `TermSamplerPlan.sizes_offset`.
ROW_COUNT = 0
OUTER_ROW_COUNT = 1
OUTER_TERM_COUNT = 2
INNER_VECTOR_COUNT = 3
CHUNK_COUNT = 4


@subroutine
def _add_scaled_row(
    target: Pointer[Complex],
    source: Pointer[Complex],
    row: Pointer[float],
    factor: Complex,
    column_count: int,
) -> None:
    """Set `target` to source + factor·row, for a row of (real, imaginary) pairs."""
    for column in range(column_count):
        entry = broadcast(target, row[2 * column], row[2 * column + 1])
        target[column] = fma(entry, factor, source[column])


@subroutine
def tabulate_terms(job: ShotJob, area: Pointer[Complex], column_count: int) -> None:
    """Divide the sampled rows into fixed, inner and outer ones, and tabulate the inner terms."""
    plan = job.term_plan
    lane_count = count_lanes(area)
    row_stride = 2 * job.photon_count
    sizes = as_integers(area + plan.sizes_offset)
    repeats = as_integers(area + plan.row_repeats_offset)
    outer_rows = as_integers(area + plan.outer_rows_offset)
    rows = as_scalars(area + plan.rows_offset)
    fixed_row = 0
    for row in range(sizes[ROW_COUNT]):
        if repeats[row] < repeats[fixed_row]:
            fixed_row = row
    inner_term_count = 1
    inner_row_mask = 0
    outer_term_count = 1
    outer_row_count = 0
    for row in range(sizes[ROW_COUNT]):
        if row == fixed_row:
            continue
        if inner_term_count * (repeats[row] + 1) <= MAX_INNER_VECTORS * lane_count:
            inner_term_count *= repeats[row] + 1
            inner_row_mask |= 1 << row
        else:
            outer_rows[outer_row_count] = row
            outer_term_count *= repeats[row] + 1
            outer_row_count += 1
    vector_count = (inner_term_count + 2 * lane_count - 1) // (2 * lane_count) * 2
    chunk_count = (outer_term_count + _MIN_CHUNK_TERMS - 1) // _MIN_CHUNK_TERMS
    sizes[OUTER_ROW_COUNT] = outer_row_count
    sizes[OUTER_TERM_COUNT] = outer_term_count
    sizes[INNER_VECTOR_COUNT] = vector_count
    sizes[CHUNK_COUNT] = min(chunk_count, MAX_CHUNK_COUNT)

    inner_sums = area + plan.inner_sums_offset
    weights = area + plan.inner_weights_offset
    fixed_sums = area + plan.fixed_row_offset
    lane_roots = area + plan.lane_roots_offset
    zero = broadcast(area, 0.0, 0.0)
    for index in range(vector_count * column_count):
        inner_sums[index] = zero
    for vector in range(vector_count):
        weights[vector] = zero
        for lane in range(min(lane_count, inner_term_count - vector * lane_count)):
            as_scalars(weights + vector)[lane] = 1.0
    for column in range(column_count):
        fixed_sums[column] = zero
    if sizes[ROW_COUNT]:
        one = broadcast(area, 1.0, 0.0)
        _add_scaled_row(fixed_sums, fixed_sums, rows + row_stride * fixed_row, one, column_count)
    period = 1  # The number of consecutive terms in which the row's digit is constant.
    for row in range(sizes[ROW_COUNT]):
        if not inner_row_mask >> row & 1:
            continue
        roots = plan.roots + row_stride * repeats[row]
        digit = 0
        run_length = 0
        for term in range(vector_count * lane_count):
            lane_root = as_scalars(lane_roots + term // lane_count) + (term & (lane_count - 1))
            lane_root[0] = roots[2 * digit]
            lane_root[lane_count] = roots[2 * digit + 1]
            run_length += 1
            if run_length == period:
                run_length = 0
                digit = digit + 1 if digit < repeats[row] else 0
        period *= repeats[row] + 1
        for vector in range(vector_count):
            weights[vector] *= lane_roots[vector]
            sums = inner_sums + vector * column_count
            _add_scaled_row(sums, sums, rows + row_stride * row, lane_roots[vector], column_count)


@subroutine
def _accumulate_inner_terms(
    job: ShotJob, area: Pointer[Complex], scratch: Pointer[Complex], column_count: int
) -> None:
    """For one outer term, add each inner term's products of all columns but one to the minors.

    Each such product is a prefix product times a suffix product.
    """
    plan = job.term_plan
    outer_sums = scratch + plan.partial_sums_offset
    prefixes = scratch + plan.prefix_products_offset
    minor_sums = scratch + plan.minor_sums_offset
    # Two independent vectors hide the latency of the running products.
    for vector in range(0, as_integers(area + plan.sizes_offset)[INNER_VECTOR_COUNT], 2):
        even_sums = area + (plan.inner_sums_offset + vector * column_count)
        odd_sums = area + (plan.inner_sums_offset + (vector + 1) * column_count)
        even_product = area[plan.inner_weights_offset + vector]
        odd_product = area[plan.inner_weights_offset + vector + 1]
        for column in range(column_count):
            prefixes[2 * column] = even_product
            prefixes[2 * column + 1] = odd_product
            even_product *= even_sums[column] + outer_sums[column]
            odd_product *= odd_sums[column] + outer_sums[column]
        even_product = outer_sums[column_count]  # The weight of the outer term.
        odd_product = even_product
        for column in range(column_count - 1, -1, -1):
            minor_sum = fma(odd_product, prefixes[2 * column + 1], minor_sums[column])
            minor_sums[column] = fma(even_product, prefixes[2 * column], minor_sum)
            even_product *= even_sums[column] + outer_sums[column]
            odd_product *= odd_sums[column] + outer_sums[column]


@subroutine
def sum_chunk(
    job: ShotJob, area: Pointer[Complex], scratch: Pointer[Complex], column_count: int, chunk: int
) -> None:
    """Sum one chunk of the terms tabulated in `area`. `scratch` is the calling thread's area."""
    plan = job.term_plan
    photon_count = job.photon_count
    sizes = as_integers(area + plan.sizes_offset)
    repeats = as_integers(area + plan.row_repeats_offset)
    outer_rows = as_integers(area + plan.outer_rows_offset)
    rows = as_scalars(area + plan.rows_offset)
    digits = as_integers(scratch + plan.digits_offset)
    minor_sums = scratch + plan.minor_sums_offset
    digit_count = sizes[OUTER_ROW_COUNT]
    first_term = chunk * sizes[OUTER_TERM_COUNT] // sizes[CHUNK_COUNT]
    end_term = (chunk + 1) * sizes[OUTER_TERM_COUNT] // sizes[CHUNK_COUNT]

    # Each digit has `column_count` partial sums and then the product of their roots. The entry
    # after the most significant digit is the fixed row.
    partial_sums = scratch + plan.partial_sums_offset
    stride = column_count + 1
    for column in range(column_count):
        partial_sums[digit_count * stride + column] = area[plan.fixed_row_offset + column]
        minor_sums[column] = broadcast(area, 0.0, 0.0)
    partial_sums[digit_count * stride + column_count] = broadcast(area, 1.0, 0.0)
    quotient = first_term
    for position in range(digit_count):
        radix = repeats[outer_rows[position]] + 1
        digits[position] = quotient % radix
        quotient //= radix

    highest_changed = digit_count - 1
    for _ in range(first_term, end_term):
        for position in range(highest_changed, -1, -1):
            row = outer_rows[position]
            target = partial_sums + position * stride
            source = partial_sums + (position + 1) * stride
            root_pair = plan.roots + 2 * (photon_count * repeats[row] + digits[position])
            root = broadcast(area, root_pair[0], root_pair[1])
            _add_scaled_row(target, source, rows + 2 * photon_count * row, root, column_count)
            target[column_count] = source[column_count] * root
        _accumulate_inner_terms(job, area, scratch, column_count)
        for position in range(digit_count):
            highest_changed = position
            digits[position] += 1
            if digits[position] <= repeats[outer_rows[position]]:
                break
            digits[position] = 0
    chunk_sums = as_scalars(area + plan.chunk_sums_offset) + 2 * column_count * chunk
    for column in range(column_count):
        chunk_sums[2 * column] = reduce_sum(minor_sums[column].real)
        chunk_sums[2 * column + 1] = reduce_sum(minor_sums[column].imag)


@subroutine
def reduce_minors(job: ShotJob, area: Pointer[Complex], column_count: int) -> None:
    """Sum the chunks in index order, whichever threads computed them, and normalise the minors."""
    plan = job.term_plan
    minors = as_scalars(area + plan.minors_offset)
    chunk_sums = as_scalars(area + plan.chunk_sums_offset)
    squared_norm = 0.0
    for index in range(2 * column_count):
        value = 0.0
        for chunk in range(as_integers(area + plan.sizes_offset)[CHUNK_COUNT]):
            value += chunk_sums[2 * column_count * chunk + index]
        minors[index] = value
        squared_norm += value * value
    scale = 1 / math.sqrt(squared_norm)
    for index in range(2 * column_count):
        minors[index] *= scale
