"""The SLOS kernel and its adjoint.

If the batch fills the lanes and memory allows, each lane is one sample and each level one array.

Otherwise the kernel runs *split SLOS*. The modes are divided into a *head* and a *tail*. The states
with a given photon count in each half form a matrix, indexed by head state and tail state. It is
stored as *panels*: a panel has one vector for each tail state, whose lanes are consecutive head
states. Adding a photon to the tail is `add_photon` on each panel. Adding one to the head is
`add_photon` on each panel of the transposed matrix. The index tables cover only the two halves, so
they stay small for any size of the whole space.

In split SLOS, a partial tile of samples can occupy adjacent lanes. A vector then holds fewer head
states, and the matrices need less padding.

Probabilities do not depend on the phases of the output modes. For them, each row of the columns is
multiplied by the phase that makes the last photon's entry real. That halves the multiply-adds of
the top level, which is the largest. The adjoint treats those phases as constants.
"""

from lightloom.backends.cpu.job import BACKWARD_FROM_SAVED
from lightloom.backends.cpu.simd.kernel import (
    CpuKernel,
    call_kernel,
    inlined_subroutine,
    subroutine,
)
from lightloom.backends.cpu.simd.language import (
    Complex,
    Pointer,
    Real,
    Record,
)
from lightloom.backends.cpu.simd.rows import fill_zeros
from lightloom.backends.cpu.simd.transpose import (
    CONSECUTIVE_ROWS,
    transpose,
    transpose_add,
    transpose_add_blocks,
    transpose_blocks,
)
from lightloom.backends.cpu.simd.vectors import (
    abs_squared,
    abs_sum,
    all_reduce_strided,
    as_reals,
    broadcast,
    compare_less_equal,
    conj,
    count_lanes,
    sqrt,
    to_complex,
)
from lightloom.backends.cpu.slos.outcomes import OutcomePlan
from lightloom.backends.cpu.slos.transitions import TransitionRecord
from lightloom.backends.cpu.threads import KernelJob, is_cancelled


class SLOSStep(Record):
    """Adding one photon to the head or the tail of one matrix. Offsets are into the scratch."""

    transition: TransitionRecord
    adds_to_head: int
    is_deferred: int  # For a tail step: `transfer_outcomes` runs its forward pass.
    sets_target: int  # For a head step: the tail step is deferred, so there is nothing to add to.
    column_index: int  # The index in the photons' columns of the first mode of that half.
    other_state_count: int  # The padded state count of the half that does not change.
    source_offset: int
    target_offset: int
    source_cotangent_offset: int
    target_cotangent_offset: int


class SLOSStage(Record):
    """A sequence of steps, and the outcomes that are complete after it."""

    steps: SLOSStep
    step_count: int
    outcomes: OutcomePlan
    # Addresses of kernels.
    add_photon: int
    backpropagate_photon: int


class SLOSPlan(Record):
    """The layout of one `SLOSMeasurement`. Offsets are into the scratch memory."""

    mode_count: int
    column_count: int
    photon_count: int
    states_per_vector: int
    photon_columns: Pointer[int]  # For each photon, its column of the state.
    gains: Pointer[float]  # For each photon, the factor on that column.
    stages: SLOSStage  # One for all lower levels, then one for each part of the top level.
    stage_count: int
    columns_offset: int  # (photon_count, mode_count), then the cotangent of that.
    vacuum_offset: int
    vacuum_size: int
    window_offset: int
    transposed_source_offset: int
    transposed_target_offset: int
    phases_offset: int

    # Addresses of kernels.
    remove_output_phases: int  # Zero if the phases must stay.
    transfer_outcomes: int


@inlined_subroutine
def _transpose_square(source: Pointer[Real], target: Pointer[Real], states_per_vector: int) -> None:
    """Transpose the real or the imaginary parts of `states_per_vector` complex vectors."""
    if states_per_vector == count_lanes(source):
        transpose(source, CONSECUTIVE_ROWS, 2, target, CONSECUTIVE_ROWS, 2)
    else:
        transpose_blocks(source, CONSECUTIVE_ROWS, 2, target, CONSECUTIVE_ROWS, 2)


@subroutine
def _transpose_panel(
    matrix: Pointer[Complex],
    panel_size: int,
    head_count: int,
    states_per_vector: int,
    transposed: Pointer[Complex],
) -> None:
    """Copy the first `states_per_vector` tail states of `matrix` to one vector per head state."""
    for head in range(0, head_count, states_per_vector):
        for part in range(2):
            target = as_reals(transposed + head) + part
            _transpose_square(as_reals(matrix) + part, target, states_per_vector)
        matrix += panel_size


@subroutine
def _accumulate_panel(
    matrix: Pointer[Complex],
    panel_size: int,
    head_count: int,
    states_per_vector: int,
    transposed: Pointer[Complex],
    overwrites: int,
) -> None:
    """Add `transposed` to the entries of `matrix` that `_transpose_panel` reads, or set them."""
    for head in range(0, head_count, states_per_vector):
        for part in range(2):
            source = as_reals(transposed + head) + part
            target = as_reals(matrix) + part
            if overwrites:
                _transpose_square(source, target, states_per_vector)
            elif states_per_vector == count_lanes(matrix):
                transpose_add(source, CONSECUTIVE_ROWS, 2, target, CONSECUTIVE_ROWS, 2)
            else:
                transpose_add_blocks(source, CONSECUTIVE_ROWS, 2, target, CONSECUTIVE_ROWS, 2)
        matrix += panel_size


@subroutine
def _run_stage(job: KernelJob, plan: SLOSPlan, stage: SLOSStage, scratch: Pointer[Complex]) -> None:
    """Run the steps of `stage` in order. A tail step sets its target; a head step adds to it."""
    width = plan.states_per_vector
    source_panel = scratch + plan.transposed_source_offset
    target_panel = scratch + plan.transposed_target_offset
    for step_index in range(stage.step_count):
        step = stage.steps[step_index]
        if step.is_deferred:
            continue
        transition = step.transition
        source_count = transition.padded_source_count
        target_count = transition.padded_target_count
        other_count = step.other_state_count
        column = scratch + (plan.columns_offset + step.column_index)
        source = scratch + step.source_offset
        target = scratch + step.target_offset
        for panel in range(other_count // width):
            if is_cancelled(job):
                return
            if step.adds_to_head:
                tail = panel * width
                _transpose_panel(source + tail, other_count, source_count, width, source_panel)
                call_kernel(stage.add_photon, transition, column, source_panel, target_panel)
                _accumulate_panel(
                    target + tail, other_count, target_count, width, target_panel, step.sets_target
                )
            else:
                call_kernel(
                    stage.add_photon,
                    transition,
                    column,
                    source + panel * source_count,
                    target + panel * target_count,
                )


@subroutine
def _backpropagate_stage(
    job: KernelJob, plan: SLOSPlan, stage: SLOSStage, scratch: Pointer[Complex]
) -> None:
    """Run the adjoints of the steps of `stage` in reverse order."""
    width = plan.states_per_vector
    source_panel = scratch + plan.transposed_source_offset
    target_panel = scratch + plan.transposed_target_offset
    for step_index in range(stage.step_count - 1, -1, -1):
        step = stage.steps[step_index]
        transition = step.transition
        source_count = transition.padded_source_count
        target_count = transition.padded_target_count
        other_count = step.other_state_count
        column = scratch + (plan.columns_offset + step.column_index)
        column_cotangent = column + plan.photon_count * plan.mode_count
        source = scratch + step.source_offset
        source_cotangent = scratch + step.source_cotangent_offset
        target_cotangent = scratch + step.target_cotangent_offset
        for panel in range(other_count // width):
            if is_cancelled(job):
                return
            if step.adds_to_head:
                tail = panel * width
                _transpose_panel(source + tail, other_count, source_count, width, source_panel)
                _transpose_panel(
                    target_cotangent + tail, other_count, target_count, width, target_panel
                )
                call_kernel(
                    stage.backpropagate_photon,
                    transition,
                    column,
                    source_panel,
                    target_panel,
                    column_cotangent,
                    source_panel,
                )
                _accumulate_panel(
                    source_cotangent + tail, other_count, source_count, width, source_panel, 0
                )
            else:
                call_kernel(
                    stage.backpropagate_photon,
                    transition,
                    column,
                    source + panel * source_count,
                    target_cotangent + panel * target_count,
                    column_cotangent,
                    source_cotangent + panel * source_count,
                )


@CpuKernel
def remove_output_phases(
    plan: SLOSPlan, columns: Pointer[Complex], phases: Pointer[Complex]
) -> None:
    """Set the `phases` that make the last photon's column real, and multiply all columns by them.

    The phases are not differentiable at zero, so this kernel has no hyper-dual variant.
    """
    mode_count = plan.mode_count
    zero = broadcast(columns, 0.0)
    for mode in range(mode_count):
        entry = columns[(plan.photon_count - 1) * mode_count + mode]
        # Dividing by the 1-norm first keeps the squares of a tiny entry from underflowing.
        size = abs_sum(entry)
        is_zero = compare_less_equal(size, zero)
        size += is_zero
        direction = to_complex((entry.real + is_zero) / size, entry.imag / size)
        phase = conj(direction) * ((zero + 1.0) / sqrt(abs_squared(direction)))
        phases[mode] = phase
        for photon in range(plan.photon_count):
            columns[photon * mode_count + mode] *= phase


@CpuKernel
def measure_slos(
    job: KernelJob,
    plan: SLOSPlan,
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
    """Run SLOS on one tile, and its adjoint if `is_backward`. `pipeline` describes the parameters.

    Each part of the top level is backpropagated as soon as it is complete, because the next part
    overwrites it.
    """
    mode_count = plan.mode_count
    entry_count = plan.photon_count * mode_count
    columns = scratch + plan.columns_offset
    phases = scratch + plan.phases_offset
    is_saved = is_backward == BACKWARD_FROM_SAVED
    if not is_saved:
        for photon in range(plan.photon_count):
            for mode in range(mode_count):
                entry = state[mode * plan.column_count + plan.photon_columns[photon]]
                columns[photon * mode_count + mode] = entry * plan.gains[photon]
        if plan.remove_output_phases:
            call_kernel(plan.remove_output_phases, plan, columns, phases)
        fill_zeros(as_reals(scratch + plan.vacuum_offset), 2 * plan.vacuum_size)
        scratch[plan.vacuum_offset] = to_complex(lane_mask[0], 0.0)
    if is_backward:
        fill_zeros(as_reals(columns + entry_count), 2 * entry_count)

    for stage_index in range(plan.stage_count):
        stage = plan.stages[stage_index]
        if not is_saved:
            _run_stage(job, plan, stage, scratch)
        if stage_index:
            call_kernel(
                plan.transfer_outcomes,
                job,
                stage.outcomes,
                scratch,
                scratch + plan.window_offset,
                results,
                sample_indices,
                is_backward,
            )
            if is_backward:
                _backpropagate_stage(job, plan, stage, scratch)
    if not is_backward:
        return

    _backpropagate_stage(job, plan, plan.stages, scratch)
    tile_size = plan.stages.outcomes.tile_size
    fill_zeros(as_reals(cotangent), 2 * mode_count * plan.column_count)
    for photon in range(plan.photon_count):
        for mode in range(mode_count):
            entry = columns[entry_count + photon * mode_count + mode] * plan.gains[photon]
            if plan.remove_output_phases:
                entry *= phases[mode]
            if plan.states_per_vector > 1:
                # Sum over the lanes of each sample. The mask keeps the sum in its first lane.
                real = all_reduce_strided(entry.real, tile_size)
                entry = to_complex(real, all_reduce_strided(entry.imag, tile_size))
            index = mode * plan.column_count + plan.photon_columns[photon]
            cotangent[index] += entry * lane_mask[0]
