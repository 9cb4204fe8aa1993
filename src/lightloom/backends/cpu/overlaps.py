"""The overlap matrices A(y)†·A(x) of a fidelity kernel, and their adjoint.

Each lane holds a different y, as a conjugated (mode_count, row_count) matrix. `CHAIN_COUNT` points
x share the loads of y. Each is a (mode_count, column_count) matrix of (real, imaginary) pairs,
which is read directly from its tensor at the scalar offset `x_offsets[chain]`.
"""

from lightloom.backends.cpu.glynn_plan import GlynnPlan
from lightloom.backends.cpu.simd.kernel import CpuKernel, subroutine
from lightloom.backends.cpu.simd.language import Complex, Pointer
from lightloom.backends.cpu.simd.rows import broadcast_entry
from lightloom.backends.cpu.simd.vectors import broadcast, fma, reduce_sum


@CpuKernel
def compute_overlaps(
    plan: GlynnPlan,
    mode_count: int,
    y: Pointer[Complex],
    x: Pointer[float],
    x_offsets: Pointer[int],
    overlaps: Pointer[Complex],
) -> None:
    """Set `overlaps`, which is (CHAIN_COUNT, row_count, column_count)."""
    row_count = plan.row_count
    column_count = plan.column_count
    entry_count = row_count * column_count
    zero = broadcast(y, 0.0, 0.0)
    x_0 = x + x_offsets[0]
    x_1 = x + x_offsets[1]
    x_2 = x + x_offsets[2]
    x_3 = x + x_offsets[3]
    for row in range(row_count):
        for column in range(column_count):
            sum_0 = zero
            sum_1 = zero
            sum_2 = zero
            sum_3 = zero
            for mode in range(mode_count):
                y_entry = y[mode * row_count + row]
                index = mode * column_count + column
                sum_0 = fma(y_entry, broadcast_entry(y, x_0, index), sum_0)
                sum_1 = fma(y_entry, broadcast_entry(y, x_1, index), sum_1)
                sum_2 = fma(y_entry, broadcast_entry(y, x_2, index), sum_2)
                sum_3 = fma(y_entry, broadcast_entry(y, x_3, index), sum_3)
            target = overlaps + (row * column_count + column)
            target[0] = sum_0
            target[entry_count] = sum_1
            target[2 * entry_count] = sum_2
            target[3 * entry_count] = sum_3


@subroutine
def _accumulate_conjugate(pair: Pointer[float], vector: Complex) -> None:
    """Add the conjugate of the sum of the lanes to a (real, imaginary) pair."""
    pair[0] += reduce_sum(vector.real)
    pair[1] -= reduce_sum(vector.imag)


@CpuKernel
def backpropagate_overlaps(
    plan: GlynnPlan,
    mode_count: int,
    y: Pointer[Complex],
    x: Pointer[float],
    x_offsets: Pointer[int],
    cotangents: Pointer[Complex],
    y_gradient: Pointer[Complex],
    x_gradient: Pointer[float],
) -> None:
    """Add to the gradients of both points, given the `cotangents` of the overlaps."""
    row_count = plan.row_count
    column_count = plan.column_count
    entry_count = row_count * column_count
    zero = broadcast(y, 0.0, 0.0)
    x_0 = x + x_offsets[0]
    x_1 = x + x_offsets[1]
    x_2 = x + x_offsets[2]
    x_3 = x + x_offsets[3]
    for mode in range(mode_count):
        for row in range(row_count):
            sum_0 = zero
            sum_1 = zero
            sum_2 = zero
            sum_3 = zero
            for column in range(column_count):
                cotangent = cotangents + (row * column_count + column)
                index = mode * column_count + column
                sum_0 = fma(cotangent[0], broadcast_entry(y, x_0, index), sum_0)
                sum_1 = fma(cotangent[entry_count], broadcast_entry(y, x_1, index), sum_1)
                sum_2 = fma(cotangent[2 * entry_count], broadcast_entry(y, x_2, index), sum_2)
                sum_3 = fma(cotangent[3 * entry_count], broadcast_entry(y, x_3, index), sum_3)
            y_gradient[mode * row_count + row] += (sum_0 + sum_1) + (sum_2 + sum_3)
        for column in range(column_count):
            sum_0 = zero
            sum_1 = zero
            sum_2 = zero
            sum_3 = zero
            for row in range(row_count):
                cotangent = cotangents + (row * column_count + column)
                y_entry = y[mode * row_count + row]
                sum_0 = fma(cotangent[0], y_entry, sum_0)
                sum_1 = fma(cotangent[entry_count], y_entry, sum_1)
                sum_2 = fma(cotangent[2 * entry_count], y_entry, sum_2)
                sum_3 = fma(cotangent[3 * entry_count], y_entry, sum_3)
            target = x_gradient + 2 * (mode * column_count + column)
            _accumulate_conjugate(target + x_offsets[0], sum_0)
            _accumulate_conjugate(target + x_offsets[1], sum_1)
            _accumulate_conjugate(target + x_offsets[2], sum_2)
            _accumulate_conjugate(target + x_offsets[3], sum_3)
