"""The innermost loops of SLOS: adding one photon to a level, and the adjoint of that.

For a column u of the unitary, the next level is target[t] = Σ u[mode]·source[s], summed over the
edges (s, mode) of t. The forward kernel gathers the edges of each target, as `runs` describes. The
adjoint gathers the children of each source. Neither scatters.

Each kernel has a variant for a column whose entries are real, which ignores their imaginary parts.
"""

import numpy as np

from lightloom.backends.cpu.simd.kernel import CpuKernel, inlined_subroutine
from lightloom.backends.cpu.simd.language import (
    Complex,
    Index,
    Pointer,
    Record,
    load_invariant,
    make_opaque,
)
from lightloom.backends.cpu.simd.records import PackedRecords, build_record_array, pack_record
from lightloom.backends.cpu.simd.vectors import (
    as_complex,
    as_reals,
    as_scalars,
    broadcast,
    count_components,
    count_lanes,
    fma,
    multiply_by_i,
)
from lightloom.backends.cpu.slos.runs import (
    FIXED_COUNT,
    HEADER_SIZE,
    LENGTH,
    PIVOT_MODE,
    PIVOT_SOURCE,
    SKIPS_FIRST_PIVOT,
    WINDOW_STATE_COUNT,
    build_run_table,
)
from lightloom.backends.fock_index import ABSENT, PhotonLevel


class TargetRange(Record):
    """Consecutive targets of a level: all that `add_photon` reads of a `TransitionRecord`."""

    runs: Pointer[Index]
    target_count: int  # Zero for the vacuum, which has no edges.
    padded_target_count: int


class TransitionRecord(TargetRange):
    """The index tables from one level to the next. Levels are padded with zero amplitudes.

    Sources, modes and children are offsets in scalars, because x86 addressing can scale those.
    """

    windows: TargetRange  # One for each `WINDOW_STATE_COUNT` targets, without padding.
    mode_count: int
    source_count: int
    padded_source_count: int
    child_indices: Pointer[Index]  # (padded_source_count, mode_count)


def pad_state_count(state_count: int, multiple: int, collision_free: bool) -> int:
    """Round a level's size up to a multiple.

    A collision-free level has at least one padding state, which is the child of every collision.
    """
    return -(-(state_count + collision_free) // multiple) * multiple


def pack_transition(
    level: PhotonLevel, lane_count: int, multiple: int, collision_free: bool
) -> PackedRecords:
    """Pack the `TransitionRecord` that leads to `level`, with both levels padded to `multiple`."""
    source_count, mode_count = level.child_indices.shape
    target_count = len(level.first)
    is_vacuum = target_count and not source_count
    padded_source_count = (
        0 if is_vacuum else pad_state_count(source_count, multiple, collision_free)
    )
    stride = 2 * lane_count
    children = np.where(level.child_indices == ABSENT, target_count, level.child_indices)
    child_indices = np.zeros((padded_source_count, mode_count), np.uint32)
    child_indices[:source_count] = children * stride
    runs, window_starts = build_run_table(level.child_indices, stride)
    remaining_counts = target_count - WINDOW_STATE_COUNT * np.arange(len(window_starts))
    window_sizes = np.minimum(remaining_counts, WINDOW_STATE_COUNT)
    windows = build_record_array(
        TargetRange,
        runs=runs.ctypes.data + runs.itemsize * window_starts,
        target_count=window_sizes,
        padded_target_count=window_sizes,
    )
    return pack_record(
        TransitionRecord,
        runs=runs,
        target_count=0 if is_vacuum else target_count,
        padded_target_count=pad_state_count(target_count, multiple, collision_free),
        windows=windows,
        mode_count=mode_count,
        source_count=source_count,
        padded_source_count=padded_source_count,
        child_indices=child_indices,
    )


@inlined_subroutine
def _multiply_add(
    amplitude: Complex, factor: Pointer[float], addend: Complex, is_real: bool
) -> Complex:
    """Return `amplitude` times the column entry at `factor`, plus `addend`."""
    value: Complex = fma(amplitude, load_invariant(as_reals(factor), 0), addend)
    if not is_real:
        value = fma(multiply_by_i(amplitude), load_invariant(as_reals(factor), 1), value)
    return value


@inlined_subroutine
def _compute_run(
    run: Pointer[Index],
    fixed_count: int,
    column: Pointer[float],
    source: Pointer[float],
    target: Pointer[float],
    is_real: bool,
) -> Pointer[Index]:
    """Set the targets of one run, and return the next run."""
    # Unlike +0, adding −0 changes no number, so LLVM omits the addition.
    zero = broadcast(as_complex(target), -0.0, -0.0)
    pivot = as_complex(source + run[PIVOT_SOURCE])[0]
    factors = column + run[PIVOT_MODE]
    length = run[LENGTH]
    position = 0
    value = zero if run[SKIPS_FIRST_PIVOT] else _multiply_add(pivot, factors, zero, is_real)
    while True:
        for edge in range(fixed_count):
            sources = source + load_invariant(run, HEADER_SIZE + 2 * edge)
            factor = column + load_invariant(run, HEADER_SIZE + 2 * edge + 1)
            value = _multiply_add(as_complex(sources + position)[0], factor, value, is_real)
        as_complex(target + position)[0] = value
        position = make_opaque(position + 2 * count_lanes(as_reals(target)))
        if position == length:
            return run + (HEADER_SIZE + 2 * fixed_count)
        value = _multiply_add(pivot, factors + position, zero, is_real)


@inlined_subroutine
def _compute_targets(
    targets: TargetRange,
    column: Pointer[float],
    source: Pointer[float],
    target: Pointer[Complex],
    is_real: bool,
) -> None:
    # Numba would compile `_compute_run` again for each literal value. LLVM still specialises it.
    is_real = bool(is_real)
    run = targets.runs
    end = targets.target_count * 2 * count_lanes(target)
    offset = 0
    while offset < end:
        first_target = as_scalars(target) + offset
        offset += run[LENGTH]
        # A constant count unrolls the fixed edges, so that their factors stay in registers.
        # Hyper-dual products are limited by arithmetic, and would only compile more slowly.
        fixed_count = run[FIXED_COUNT]
        if count_components(target) > 1:
            run = _compute_run(run, fixed_count, column, source, first_target, is_real)
        elif fixed_count == 1:
            run = _compute_run(run, 1, column, source, first_target, is_real)
        elif fixed_count == 2:
            run = _compute_run(run, 2, column, source, first_target, is_real)
        elif fixed_count == 3:
            run = _compute_run(run, 3, column, source, first_target, is_real)
        elif fixed_count == 4:
            run = _compute_run(run, 4, column, source, first_target, is_real)
        elif fixed_count == 5:
            run = _compute_run(run, 5, column, source, first_target, is_real)
        elif fixed_count == 6:
            run = _compute_run(run, 6, column, source, first_target, is_real)
        else:
            run = _compute_run(run, fixed_count, column, source, first_target, is_real)
    for index in range(targets.target_count, targets.padded_target_count):
        target[index] = broadcast(target, 0.0, 0.0)


@CpuKernel
def add_photon(
    targets: TargetRange, column: Pointer[float], source: Pointer[float], target: Pointer[Complex]
) -> None:
    """Set `target` from the `source` level. All three buffers hold complex vectors."""
    _compute_targets(targets, column, source, target, False)


@CpuKernel
def add_real_photon(
    targets: TargetRange, column: Pointer[float], source: Pointer[float], target: Pointer[Complex]
) -> None:
    """Do what `add_photon` does for a real `column`, in half of the multiply-adds."""
    _compute_targets(targets, column, source, target, True)


@inlined_subroutine
def _backpropagate_sources(
    transition: TransitionRecord,
    column: Pointer[Complex],
    source: Pointer[Complex],
    target_cotangent: Pointer[float],
    column_cotangent: Pointer[Complex],
    source_cotangent: Pointer[Complex],
    is_real: bool,
) -> None:
    mode_count = transition.mode_count
    zero = broadcast(source, 0.0, 0.0)
    # Two sources share the column's loads and stores, so the loop is limited by arithmetic.
    for index in range(0, transition.source_count, 2):
        even = source[index]
        odd = source[index + 1]
        even_sum = zero
        odd_sum = zero
        child_indices = transition.child_indices + index * mode_count
        for mode in range(mode_count):
            even_child = as_complex(target_cotangent + child_indices[mode])[0]
            odd_child = as_complex(target_cotangent + child_indices[mode_count + mode])[0]
            factor = column[mode]
            if is_real:
                even_sum = fma(factor.real, even_child, even_sum)
                odd_sum = fma(factor.real, odd_child, odd_sum)
            else:
                even_sum = fma(factor, even_child, even_sum)
                odd_sum = fma(factor, odd_child, odd_sum)
            partial_sum = fma(even, even_child, column_cotangent[mode])
            column_cotangent[mode] = fma(odd, odd_child, partial_sum)
        source_cotangent[index] = even_sum
        source_cotangent[index + 1] = odd_sum
    for index in range(transition.source_count, transition.padded_source_count):
        source_cotangent[index] = zero


@CpuKernel
def backpropagate_photon(
    transition: TransitionRecord,
    column: Pointer[Complex],
    source: Pointer[Complex],
    target_cotangent: Pointer[float],
    column_cotangent: Pointer[Complex],
    source_cotangent: Pointer[Complex],
) -> None:
    """Add to `column_cotangent`, and set `source_cotangent`, which may alias `source`."""
    _backpropagate_sources(
        transition, column, source, target_cotangent, column_cotangent, source_cotangent, False
    )


@CpuKernel
def backpropagate_real_photon(
    transition: TransitionRecord,
    column: Pointer[Complex],
    source: Pointer[Complex],
    target_cotangent: Pointer[float],
    column_cotangent: Pointer[Complex],
    source_cotangent: Pointer[Complex],
) -> None:
    """Do what `backpropagate_photon` does for a real `column`, whose cotangent is still complex."""
    _backpropagate_sources(
        transition, column, source, target_cotangent, column_cotangent, source_cotangent, True
    )
