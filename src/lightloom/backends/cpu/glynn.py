"""One pass over terms of Glynn's formula, and its derivatives.

Each lane has its own matrix, stored by rows, and its own pass index. A term is a weight times
∏ⱼ (shift[j] + table[entry, j]); `glynn_plan` defines the table, the shift and the passes.
"""

from lightloom.backends.cpu.glynn_plan import CHAIN_COUNT, GlynnPlan
from lightloom.backends.cpu.simd.kernel import CpuKernel, subroutine
from lightloom.backends.cpu.simd.language import Complex, Pointer
from lightloom.backends.cpu.simd.rows import broadcast_entry, fill_zeros
from lightloom.backends.cpu.simd.vectors import as_reals, as_scalars, broadcast, count_lanes, fma


@subroutine
def _add_scaled_row(
    target: Pointer[Complex],
    source: Pointer[Complex],
    factor: Complex,
    row: Pointer[Complex],
    column_count: int,
) -> None:
    """Set `target` to source + factor·row."""
    for column in range(column_count):
        target[column] = fma(factor, row[column], source[column])


@subroutine
def _start_pass(
    plan: GlynnPlan, matrix: Pointer[Complex], pass_indices: Pointer[int], scratch: Pointer[Complex]
) -> Complex:
    """Fill the table, clear the shift, and return the product of the digit rows' points.

    That weight is zero in lanes whose pass index is out of range.
    """
    column_count = plan.column_count
    lane_count = count_lanes(scratch)
    points = scratch + plan.points_offset
    weight: Complex = broadcast(scratch, 1.0, 0.0)
    for row in range(plan.row_count):
        points[row] = broadcast_entry(scratch, plan.circle_points, plan.first_points[row])
    if plan.first_digit_row < plan.row_count:
        for lane in range(lane_count):
            digits = pass_indices[lane]
            for row in range(plan.first_digit_row, plan.row_count):
                point_index = plan.first_points[row] + digits % plan.radices[row]
                point = plan.circle_points + 2 * point_index
                digits //= plan.radices[row]
                is_in_range = pass_indices[lane] < plan.pass_count
                as_scalars(points + row)[lane] = point[0] * is_in_range
                as_scalars(points + row)[lane_count + lane] = point[1] * is_in_range
        for row in range(plan.first_digit_row, plan.row_count):
            weight *= points[row]

    table = scratch + plan.table_offset
    shift = scratch + plan.shift_offset
    zero = broadcast(scratch, 0.0, 0.0)
    for column in range(column_count):
        column_sum = zero
        for row in range(plan.row_count):
            column_sum = fma(points[row], matrix[row * column_count + column], column_sum)
        table[column] = column_sum
        shift[column] = zero
    code = plan.table_code
    for step in range(1, code.length):
        entry = table + step * column_count
        increment = broadcast_entry(scratch, code.increments, step)
        matrix_row = matrix + code.rows[step] * column_count
        _add_scaled_row(entry, entry + -column_count, increment, matrix_row, column_count)
    return weight


@CpuKernel
def accumulate_terms(
    plan: GlynnPlan,
    matrix: Pointer[Complex],
    pass_indices: Pointer[int],
    scratch: Pointer[Complex],
    result: Pointer[Complex],
) -> None:
    """Add the terms of each lane's pass to `result[0]`."""
    pass_weight = _start_pass(plan, matrix, pass_indices, scratch)
    pass_sum = broadcast(scratch, 0.0, 0.0)
    column_count = plan.column_count
    shift = scratch + plan.shift_offset
    code = plan.shift_code
    weights = plan.table_code.weights
    for step in range(code.length):
        if step:
            increment = broadcast_entry(scratch, code.increments, step)
            matrix_row = matrix + code.rows[step] * column_count
            _add_scaled_row(shift, shift, increment, matrix_row, column_count)
        step_sum = broadcast(scratch, 0.0, 0.0)
        for group in range(plan.table_code.length // CHAIN_COUNT):
            entry = group * CHAIN_COUNT
            sums_0 = scratch + (plan.table_offset + entry * column_count)
            sums_1 = sums_0 + column_count
            sums_2 = sums_0 + 2 * column_count
            sums_3 = sums_0 + 3 * column_count
            column_shift = shift[0]
            product_0 = column_shift + sums_0[0]
            product_1 = column_shift + sums_1[0]
            product_2 = column_shift + sums_2[0]
            product_3 = column_shift + sums_3[0]
            for column in range(1, column_count):
                column_shift = shift[column]
                product_0 *= column_shift + sums_0[column]
                product_1 *= column_shift + sums_1[column]
                product_2 *= column_shift + sums_2[column]
                product_3 *= column_shift + sums_3[column]
            first_pair = product_1 * broadcast_entry(scratch, weights, entry + 1)
            first_pair = fma(product_0, broadcast_entry(scratch, weights, entry), first_pair)
            second_pair = product_3 * broadcast_entry(scratch, weights, entry + 3)
            second_pair = fma(product_2, broadcast_entry(scratch, weights, entry + 2), second_pair)
            step_sum += first_pair + second_pair
        pass_sum = fma(step_sum, broadcast_entry(scratch, code.weights, step), pass_sum)
    result[0] = fma(pass_sum, pass_weight, result[0])


@subroutine
def _differentiate_products(
    plan: GlynnPlan, scratch: Pointer[Complex], entry: int, weight: Complex
) -> Complex:
    """Return the sum of the `CHAIN_COUNT` terms from table entry `entry`, and add their cotangents.

    The cotangent of a factor is its prefix product times its suffix product, so nothing is divided.
    """
    column_count = plan.column_count
    shift = scratch + plan.shift_offset
    shift_cotangent = scratch + plan.shift_cotangent_offset
    table = scratch + (plan.table_offset + entry * column_count)
    prefix_products = scratch + plan.prefix_products_offset
    weights = plan.table_code.weights
    product_0 = weight * broadcast_entry(scratch, weights, entry)
    product_1 = weight * broadcast_entry(scratch, weights, entry + 1)
    product_2 = weight * broadcast_entry(scratch, weights, entry + 2)
    product_3 = weight * broadcast_entry(scratch, weights, entry + 3)
    for column in range(column_count):
        column_shift = shift[column]
        prefixes = prefix_products + CHAIN_COUNT * column
        sums = table + column
        prefixes[0] = product_0
        prefixes[1] = product_1
        prefixes[2] = product_2
        prefixes[3] = product_3
        product_0 *= column_shift + sums[0]
        product_1 *= column_shift + sums[column_count]
        product_2 *= column_shift + sums[2 * column_count]
        product_3 *= column_shift + sums[3 * column_count]
    term_sum = product_0 + product_1 + product_2 + product_3
    for pair in range(CHAIN_COUNT // 2):
        even_suffix = broadcast(scratch, 1.0, 0.0)
        odd_suffix = even_suffix
        for reverse_index in range(column_count):
            column = column_count - 1 - reverse_index
            column_shift = shift[column]
            prefixes = prefix_products + (CHAIN_COUNT * column + 2 * pair)
            sums = table + (2 * pair * column_count + column)
            cotangents = sums + (plan.table_cotangent_offset - plan.table_offset)
            even_cofactor = even_suffix * prefixes[0]
            odd_cofactor = odd_suffix * prefixes[1]
            even_cotangent = cotangents[0] + even_cofactor
            odd_cotangent = cotangents[column_count] + odd_cofactor
            cotangents[0] = even_cotangent
            cotangents[column_count] = odd_cotangent
            shift_cotangent[column] += even_cofactor + odd_cofactor
            even_suffix *= column_shift + sums[0]
            odd_suffix *= column_shift + sums[column_count]
    return term_sum


@CpuKernel
def accumulate_derivatives(
    plan: GlynnPlan,
    matrix: Pointer[Complex],
    pass_indices: Pointer[int],
    scratch: Pointer[Complex],
    result: Pointer[Complex],
) -> None:
    """Add each lane's pass to `result[0]`, and its derivatives by the matrix to `result[1:]`."""
    pass_weight = _start_pass(plan, matrix, pass_indices, scratch)
    pass_sum = broadcast(scratch, 0.0, 0.0)
    column_count = plan.column_count
    table_length = plan.table_code.length
    derivatives = result + 1
    points = scratch + plan.points_offset
    shift = scratch + plan.shift_offset
    shift_cotangent = scratch + plan.shift_cotangent_offset
    table_cotangent = scratch + plan.table_cotangent_offset
    minus_one = broadcast(scratch, -1.0)
    fill_zeros(as_reals(shift_cotangent), 2 * column_count)
    fill_zeros(as_reals(table_cotangent), 2 * table_length * column_count)

    code = plan.shift_code
    for step in range(code.length):
        if step:
            row = code.rows[step]
            increment = broadcast_entry(scratch, code.increments, step)
            _add_scaled_row(shift, shift, increment, matrix + row * column_count, column_count)
            # Summation by parts: the final loop multiplies the cotangents of all steps by the
            # row's last point, so subtract this increment's share for the steps before it.
            target = derivatives + row * column_count
            _add_scaled_row(target, target, increment * minus_one, shift_cotangent, column_count)
            points[row] += increment
        for group in range(table_length // CHAIN_COUNT):
            weight = pass_weight * broadcast_entry(scratch, code.weights, step)
            pass_sum += _differentiate_products(plan, scratch, group * CHAIN_COUNT, weight)

    # The adjoint of filling the table leaves the sum of all cotangents in its first entry.
    code = plan.table_code
    for reverse_index in range(1, table_length):
        step = table_length - reverse_index
        entry = table_cotangent + step * column_count
        target = derivatives + code.rows[step] * column_count
        increment = broadcast_entry(scratch, code.increments, step)
        _add_scaled_row(target, target, increment, entry, column_count)
        for column in range(column_count):
            entry[column - column_count] += entry[column]
    for row in range(plan.row_count):
        target = derivatives + row * column_count
        _add_scaled_row(target, target, points[row], table_cotangent, column_count)
    result[0] += pass_sum
