"""Evolving a state vector in place by Givens rotations, with one sample in each lane.

A unitary is a product of m(m − 1)/2 rotations of adjacent modes and one phase for each mode. A
rotation mixes only the k + 1 states that share the k photons in its two modes and all other counts,
so it is a list of small dense *blocks*. States are the coefficients of a polynomial, as in SLOS.

The factorisation is not differentiated, since it is singular wherever an entry is zero. A change
dU = X·U changes the output polynomial P by Σ X[i, j]·xᵢ·∂P/∂xⱼ, which gives the cotangent of U. The
cotangent of the input is the output's, evolved by the transpose of U.
"""

from lightloom.backends.cpu.simd.kernel import (
    CpuKernel,
    call_kernel,
    inlined_subroutine,
    subroutine,
)
from lightloom.backends.cpu.simd.language import Complex, Index, Pointer, Real, Record, make_opaque
from lightloom.backends.cpu.simd.rows import fill_zeros
from lightloom.backends.cpu.simd.vectors import (
    abs_squared,
    allocate_local_vectors,
    as_complex,
    as_reals,
    broadcast,
    compare_less_equal,
    conj,
    fma,
    sqrt,
    to_complex,
)
from lightloom.backends.cpu.slos.outcomes import OutcomePlan
from lightloom.backends.cpu.threads import KernelJob, is_cancelled

PANEL_ROW_COUNT = 16  # The states whose children are packed for one matrix product.
_MAX_UNROLLED_SIZE = 5


class RotationPlan(Record):
    """The layout of one superposition. Offsets are into the scratch memory."""

    mode_count: int
    photon_count: int
    state_count: int
    norms: Pointer[float]  # `PhotonLevel.norms`.
    inverse_norms: Pointer[float]
    negligible_weight: float  # A matrix entry whose squared magnitude is at most this is zero.

    term_count: int
    term_indices: Pointer[Index]  # The state of each complex number that ends a row of features.
    first_coefficient_feature: int

    # For each pair of adjacent modes, the states of all blocks of size 2, then 3, and so on. Within
    # a block, they are ordered by the photon count of the second mode.
    block_states: Pointer[Index]
    pair_stride: int
    block_counts: Pointer[int]  # For each size.

    # The states with one photon fewer. Both tables are shaped (parent_count, mode_count).
    parent_count: int
    child_indices: Pointer[Index]
    child_counts: Pointer[Index]  # The photons in that mode of the child.

    outcomes: OutcomePlan  # Its only panel is the state vector, at offset 0.
    output_copy_offset: int
    matrix_offset: int
    powers_offset: int
    block_matrices_offset: int  # Real matrices of size 1, then 2, and so on.
    block_inputs_offset: int
    left_panel_offset: int
    right_panel_offset: int
    window_offset: int
    transfer_outcomes: int  # The address of that kernel.


@inlined_subroutine
def _rotate_blocks(
    plan: RotationPlan,
    scratch: Pointer[Complex],
    states: Pointer[Index],
    cosine: Real,
    sine: Real,
    inputs: Pointer[Complex],
    size: int,
) -> Pointer[Index]:
    """Rotate the blocks of one size, and return the states of the next size.

    Row b of their matrix is the image of x^(size − 1 − b)·y^b under x → c·x + s·y, y → c·y − s·x.
    It is a row of the previous size times the image of the variable with the higher power, which
    amplifies rounding errors least. `inputs` has room for `size` vectors.
    """
    powers = scratch + plan.powers_offset
    smaller_entry_count = (size - 1) * size * (2 * size - 1) // 6
    matrix = as_reals(scratch + plan.block_matrices_offset) + smaller_entry_count
    previous = matrix + -(size - 1) * (size - 1)
    zero = broadcast(scratch, 0.0)
    for row in range(size):
        is_mostly_y = 2 * row >= size
        parent = previous + (row - is_mostly_y) * (size - 1)
        x_factor = zero - sine if is_mostly_y else cosine
        y_factor = cosine if is_mostly_y else sine
        matrix[row * size] = parent[0] * x_factor
        for column in range(1, size - 1):
            y_term = parent[column - 1] * y_factor
            matrix[row * size + column] = fma(parent[column], x_factor, y_term)
        matrix[row * size + size - 1] = parent[size - 2] * y_factor
    remaining_count = plan.block_counts[size]
    while remaining_count:
        inputs[0] = scratch[states[0]]
        for row in range(1, size):
            inputs[row] = scratch[states[row]] * powers[row]
        for column in range(size):
            value = inputs[0] * matrix[column]
            for row in range(1, size):
                value = fma(inputs[row], matrix[row * size + column], value)
            scratch[states[column]] = value
        states += size
        remaining_count = make_opaque(remaining_count - 1)
    return states


@inlined_subroutine
def _tabulate_powers(plan: RotationPlan, scratch: Pointer[Complex], base: Complex) -> None:
    power = base
    exponent = 1
    while exponent <= plan.photon_count:
        scratch[plan.powers_offset + exponent] = power
        power *= base
        exponent = make_opaque(exponent + 1)


@inlined_subroutine
def _rotate_pair(
    plan: RotationPlan, scratch: Pointer[Complex], mode: int, cosine: Real, sine: Real
) -> None:
    """Multiply mode + 1 by the phase whose powers are tabulated, then rotate it with `mode`."""
    states = plan.block_states + mode * plan.pair_stride
    # With a constant size, LLVM unrolls the loops and keeps the inputs in registers.
    registers = allocate_local_vectors(scratch, _MAX_UNROLLED_SIZE)
    states = _rotate_blocks(plan, scratch, states, cosine, sine, registers, 2)
    if plan.photon_count >= 2:
        states = _rotate_blocks(plan, scratch, states, cosine, sine, registers, 3)
    if plan.photon_count >= 3:
        states = _rotate_blocks(plan, scratch, states, cosine, sine, registers, 4)
    if plan.photon_count >= 4:
        states = _rotate_blocks(plan, scratch, states, cosine, sine, registers, 5)
    inputs = scratch + plan.block_inputs_offset
    for size in range(_MAX_UNROLLED_SIZE + 1, plan.photon_count + 2):
        states = _rotate_blocks(plan, scratch, states, cosine, sine, inputs, size)


@inlined_subroutine
def _find_rotation(plan: RotationPlan, entries: Pointer[Complex]) -> tuple[Complex, Real, Real]:
    """Return the phase, cosine and sine of the rotation that clears the first of two entries."""
    one = broadcast(entries, 1.0)
    threshold = broadcast(entries, plan.negligible_weight)
    # A negligible entry gets the phase 1 and the magnitude 0. Two of them give the identity.
    is_left_zero = compare_less_equal(abs_squared(entries[0]), threshold)
    is_right_zero = compare_less_equal(abs_squared(entries[1]), threshold)
    left = entries[0] + to_complex(is_left_zero, 0.0)
    right = entries[1] + to_complex(is_right_zero, 0.0)
    left_norm = sqrt(abs_squared(left))
    right_norm = sqrt(abs_squared(right))
    phase = right * conj(left) * (one / (left_norm * right_norm))
    left_norm *= one - is_left_zero
    right_norm *= one - is_right_zero * (one - is_left_zero)
    hypotenuse = sqrt(fma(left_norm, left_norm, right_norm * right_norm))
    return phase, right_norm / hypotenuse, left_norm / hypotenuse


@subroutine
def _apply_rotations(job: KernelJob, plan: RotationPlan, scratch: Pointer[Complex]) -> None:
    """Apply the unitary at `plan.matrix_offset` to the state vector, except for output phases.

    Each rotation is applied to the state, and its inverse to two columns of the unitary, where it
    clears one entry below the diagonal. The diagonal that remains holds the output phases.
    """
    mode_count = plan.mode_count
    matrix = scratch + plan.matrix_offset
    zero = broadcast(scratch, 0.0)
    as_reals(scratch + plan.block_matrices_offset)[0] = broadcast(scratch, 1.0)
    rotation = _find_rotation(plan, matrix + (mode_count - 1) * mode_count)
    for pivot_row in range(mode_count - 1, 0, -1):
        for mode in range(pivot_row):
            if is_cancelled(job):
                return
            phase, cosine, sine = rotation
            row = 0
            while row <= pivot_row:
                entries = matrix + (row * mode_count + mode)
                left = entries[0]
                right = entries[1] * conj(phase)
                entries[0] = fma(right, zero - sine, left * cosine)
                entries[1] = fma(right, cosine, left * sine)
                row = make_opaque(row + 1)
            _tabulate_powers(plan, scratch, phase)
            # The next rotation's square roots and divisions overlap with this one's blocks.
            next_entry = mode + 1 if mode + 1 < pivot_row else -mode_count
            rotation = _find_rotation(plan, matrix + (pivot_row * mode_count + next_entry))
            _rotate_pair(plan, scratch, mode, cosine, sine)


@subroutine
def _apply_output_phases(plan: RotationPlan, scratch: Pointer[Complex]) -> None:
    """Apply the diagonal that `_apply_rotations` leaves."""
    mode_count = plan.mode_count
    for mode in range(mode_count):
        _tabulate_powers(plan, scratch, scratch[plan.matrix_offset + mode * mode_count + mode])
        index = mode
        while index < plan.parent_count * mode_count:
            power = scratch[plan.powers_offset + plan.child_counts[index]]
            scratch[plan.child_indices[index]] *= power
            index = make_opaque(index + mode_count)


@subroutine
def _accumulate_product(
    target: Pointer[Complex],
    left: Pointer[Complex],
    right: Pointer[Complex],
    row_count: int,
    size: int,
) -> None:
    """Add leftᵀ·right to the square `target`. Both factors are shaped (row_count, size)."""
    # For an odd size, the last 2 x 2 blocks compute some entries twice.
    for top in range(0, size, 2):
        bottom = min(top + 1, size - 1)
        for first in range(0, size, 2):
            second = min(first + 1, size - 1)
            top_first = target[top * size + first]
            top_second = target[top * size + second]
            bottom_first = target[bottom * size + first]
            bottom_second = target[bottom * size + second]
            for row in range(row_count):
                left_row = left + row * size
                right_row = right + row * size
                top_first = fma(left_row[top], right_row[first], top_first)
                top_second = fma(left_row[top], right_row[second], top_second)
                bottom_first = fma(left_row[bottom], right_row[first], bottom_first)
                bottom_second = fma(left_row[bottom], right_row[second], bottom_second)
            target[top * size + first] = top_first
            target[top * size + second] = top_second
            target[bottom * size + first] = bottom_first
            target[bottom * size + second] = bottom_second


@subroutine
def _compute_unitary_cotangent(
    job: KernelJob,
    plan: RotationPlan,
    scratch: Pointer[Complex],
    unitary: Pointer[Complex],
    cotangent: Pointer[Complex],
) -> None:
    """Set `cotangent` from the copy of the output and from the state vector, its cotangent."""
    mode_count = plan.mode_count
    entry_count = mode_count * mode_count
    output = scratch + plan.output_copy_offset
    left = scratch + plan.left_panel_offset
    right = scratch + plan.right_panel_offset
    generator_cotangent = scratch + plan.matrix_offset  # That of Xᵀ.
    fill_zeros(as_reals(generator_cotangent), 2 * entry_count)
    for start in range(0, plan.parent_count, PANEL_ROW_COUNT):
        if is_cancelled(job):
            return
        row_count = min(PANEL_ROW_COUNT, plan.parent_count - start)
        children = plan.child_indices + start * mode_count
        counts = plan.child_counts + start * mode_count
        for index in range(row_count * mode_count):
            child = children[index]
            left[index] = output[child] * counts[index]
            right[index] = scratch[child]
        _accumulate_product(generator_cotangent, left, right, row_count, mode_count)
    for index in range(entry_count):
        right[index] = conj(unitary[index])
    fill_zeros(as_reals(cotangent), 2 * entry_count)
    _accumulate_product(cotangent, generator_cotangent, right, mode_count, mode_count)


@CpuKernel
def measure_rotations(
    job: KernelJob,
    plan: RotationPlan,
    state: Pointer[Complex],
    cotangent: Pointer[Complex],
    features: Pointer[Real],
    feature_gradient: Pointer[Real],
    scratch: Pointer[Complex],
    results: Pointer[float],
    sample_indices: Pointer[int],
    lane_mask: Pointer[Real],
    is_backward: int,
) -> None:
    """Evolve one tile's superpositions by the unitary `state`, and run the adjoint if asked.

    `pipeline` describes the parameters.
    """
    mode_count = plan.mode_count
    matrix = scratch + plan.matrix_offset
    if plan.term_count < plan.state_count:
        fill_zeros(as_reals(scratch), 2 * plan.state_count)
    coefficients = as_complex(features + plan.first_coefficient_feature)
    for term in range(plan.term_count):
        target = plan.term_indices[term]
        scratch[target] = coefficients[term] * (lane_mask[0] * plan.inverse_norms[target])
    for index in range(mode_count * mode_count):
        matrix[index] = state[index]
    _apply_rotations(job, plan, scratch)
    if is_backward or plan.outcomes.values_per_outcome == 2:  # Probabilities ignore the phases.
        _apply_output_phases(plan, scratch)
    if is_backward:
        for index in range(plan.state_count):
            scratch[plan.output_copy_offset + index] = scratch[index]
    call_kernel(
        plan.transfer_outcomes,
        job,
        plan.outcomes,
        scratch,
        scratch + plan.window_offset,
        results,
        sample_indices,
        is_backward,
    )
    if not is_backward:
        return

    _compute_unitary_cotangent(job, plan, scratch, state, cotangent)
    # The transposed evolution is that by the transpose, between two scalings by factorials.
    for index in range(plan.state_count):
        scratch[index] *= plan.inverse_norms[index] * plan.inverse_norms[index]
    for row in range(mode_count):
        for column in range(mode_count):
            matrix[row * mode_count + column] = state[column * mode_count + row]
    _apply_rotations(job, plan, scratch)
    _apply_output_phases(plan, scratch)
    coefficient_gradient = as_complex(feature_gradient + plan.first_coefficient_feature)
    for term in range(plan.term_count):
        target = plan.term_indices[term]
        coefficient_gradient[term] = conj(scratch[target]) * plan.norms[target]
