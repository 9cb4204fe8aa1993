"""Evaluating a `PolynomialExpansion` and its adjoint, with one sample in each lane.

The scratch memory holds every register as a padded level of Fock space, then their cotangents, then
the inputs and their cotangents. Each step is one `add_photon`. A single product of linear forms has
a planner of its own, with more layouts: `slos` explains why.
"""

import numpy as np
import torch

from lightloom.backends.buffers import OffsetAllocator
from lightloom.backends.cpu.simd.kernel import CpuKernel, call_kernel, get_lane_count, subroutine
from lightloom.backends.cpu.simd.language import Complex, Pointer, Real, Record
from lightloom.backends.cpu.simd.records import PackedRecords, build_record_array
from lightloom.backends.cpu.simd.rows import fill_zeros
from lightloom.backends.cpu.simd.vectors import as_complex, as_reals, conj, to_complex
from lightloom.backends.cpu.slos.outcomes import (
    WINDOW_SIZE,
    OutcomePlan,
    pack_outcomes,
    transfer_outcomes,
)
from lightloom.backends.cpu.slos.transitions import (
    TransitionRecord,
    add_photon,
    backpropagate_photon,
    pack_transition,
)
from lightloom.backends.cpu.threads import KernelJob, is_cancelled
from lightloom.backends.expansion import PolynomialExpansion
from lightloom.backends.fock_index import IntArray, PhotonLevel
from lightloom.backends.program import Program


class ExpansionStep(Record):
    """Adding one register, times a number or a linear form, to another."""

    transition: TransitionRecord
    input_index: int  # Of the number, or of the form's first coefficient.
    source_offset: int
    target_offset: int
    target_cotangent_offset: int
    sets_target: int  # The first step to a register sets it; later ones accumulate.
    sets_source_cotangent: int  # Likewise for the last step from a register, in the backward pass.


class ExpansionPlan(Record):
    """The layout of one `PolynomialExpansion`. Offsets are into the scratch memory."""

    steps: ExpansionStep
    step_count: int
    mode_count: int
    column_count: int
    coefficient_count: int  # The complex numbers that end each row of features.
    first_coefficient_feature: int
    gains: Pointer[float]  # One factor for each coefficient.
    outcomes: OutcomePlan
    inputs_offset: int  # The columns, one after another, then the coefficients.
    cotangents_offset: int  # From any register to its cotangent.
    temporary_offset: int
    window_offset: int

    # Addresses of kernels.
    add_photon: int
    backpropagate_photon: int
    transfer_outcomes: int


@subroutine
def _accumulate_vectors(target: Pointer[Complex], source: Pointer[Complex], count: int) -> None:
    for index in range(count):
        target[index] += source[index]


@CpuKernel
def measure_expansion(
    job: KernelJob,
    plan: ExpansionPlan,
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
    """Run the steps on one tile, and their adjoints if `is_backward`.

    `pipeline` describes the parameters.
    """
    mode_count = plan.mode_count
    column_count = plan.column_count
    entry_count = mode_count * column_count
    temporary = scratch + plan.temporary_offset
    inputs = scratch + plan.inputs_offset
    for mode in range(mode_count):
        for column in range(column_count):
            inputs[column * mode_count + mode] = state[mode * column_count + column]
    coefficients = as_complex(features + plan.first_coefficient_feature)
    for index in range(plan.coefficient_count):
        inputs[entry_count + index] = coefficients[index] * plan.gains[index]
    # Register 0 is the constant 1 and one padding state.
    scratch[0] = to_complex(lane_mask[0], 0.0)
    scratch[1] = to_complex(lane_mask[0] * 0.0, 0.0)
    for step_index in range(plan.step_count):
        if is_cancelled(job):
            return
        step = plan.steps[step_index]
        target = scratch + step.target_offset
        call_kernel(
            plan.add_photon,
            step.transition,
            inputs + step.input_index,
            scratch + step.source_offset,
            target if step.sets_target else temporary,
        )
        if not step.sets_target:
            _accumulate_vectors(target, temporary, step.transition.target_count)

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

    input_cotangents = inputs + (entry_count + plan.coefficient_count)
    fill_zeros(as_reals(input_cotangents), 2 * (entry_count + plan.coefficient_count))
    for step_index in range(plan.step_count - 1, -1, -1):
        if is_cancelled(job):
            return
        step = plan.steps[step_index]
        source = scratch + step.source_offset
        source_cotangent = source + plan.cotangents_offset
        call_kernel(
            plan.backpropagate_photon,
            step.transition,
            inputs + step.input_index,
            source,
            scratch + step.target_cotangent_offset,
            input_cotangents + step.input_index,
            source_cotangent if step.sets_source_cotangent else temporary,
        )
        if not step.sets_source_cotangent:
            _accumulate_vectors(source_cotangent, temporary, step.transition.source_count)
    for mode in range(mode_count):
        for column in range(column_count):
            cotangent[mode * column_count + column] = input_cotangents[column * mode_count + mode]
    coefficient_gradient = as_complex(feature_gradient + plan.first_coefficient_feature)
    for index in range(plan.coefficient_count):
        gradient = conj(input_cotangents[entry_count + index])
        coefficient_gradient[index] = gradient * plan.gains[index]


def _mark_first_occurrences(values: IntArray) -> np.ndarray:
    is_first = np.zeros(len(values), bool)
    is_first[np.unique(values, return_index=True)[1]] = True
    return is_first


def _pack_step_transition(level: PhotonLevel, is_form: bool, lane_count: int) -> PackedRecords:
    """Pack the transition of a step whose target has the states of `level`."""
    if not is_form:
        # Multiplying by a number is a transition with one mode, in which each state is its child.
        level = level._replace(child_indices=np.arange(len(level.first))[:, None])
    return pack_transition(level, lane_count, 2, collision_free=False)


def pack_single_panel(
    expansion: PolynomialExpansion, offset: int, norms: np.ndarray, dtype: torch.dtype
) -> PackedRecords:
    """Pack the `OutcomePlan` of a result whose coefficients start at `offset`."""
    lane_count = get_lane_count(dtype)
    real_dtype = f"f{dtype.itemsize}"
    panel = {
        "offset": offset,
        "state_count": len(norms),
        "norms": norms.astype(real_dtype),
        "lane_norms": np.ones(lane_count, real_dtype),
        "first_outcomes": np.zeros(lane_count, np.int64),
    }
    return pack_outcomes(expansion, [panel], dtype, lane_count)


def plan_expansion(
    expansion: PolynomialExpansion, program: Program, dtype: torch.dtype, order: int
) -> tuple[PackedRecords, int]:
    """Return an `ExpansionPlan` and the size of its scratch memory."""
    lane_count = get_lane_count(dtype)
    real_dtype = f"f{dtype.itemsize}"
    levels = expansion.fock_index.build_levels(expansion.degree)
    degrees = expansion.degrees
    level_sizes = np.array([-(-len(level.first) // 2) * 2 for level in levels])
    register_sizes = level_sizes[degrees]
    register_offsets = np.cumsum(register_sizes) - register_sizes
    cotangents_offset = int(register_sizes.sum())
    targets, sources, input_indices = expansion.steps.T
    result_register = targets[-1]

    # Steps share a transition if they have the same target degree and the same kind of factor.
    step_keys = 2 * degrees[targets] + (degrees[targets] > degrees[sources])
    unique_keys, transition_indices = np.unique(step_keys, return_inverse=True)
    transitions = [
        _pack_step_transition(levels[key // 2], bool(key % 2), lane_count) for key in unique_keys
    ]
    steps = build_record_array(
        ExpansionStep,
        transition=np.array([transition.address for transition in transitions])[transition_indices],
        input_index=input_indices,
        source_offset=register_offsets[sources],
        target_offset=register_offsets[targets],
        # `transfer_outcomes` replaces the result register with its cotangent.
        target_cotangent_offset=(
            register_offsets[targets] + cotangents_offset * (targets != result_register)
        ),
        sets_target=_mark_first_occurrences(targets),
        sets_source_cotangent=_mark_first_occurrences(sources[::-1])[::-1],
    )

    norms = levels[-1].norms if expansion.as_state else np.ones(expansion.outcome_count)
    outcomes = pack_single_panel(expansion, int(register_offsets[result_register]), norms, dtype)
    coefficient_count = len(expansion.gains)
    scratch = OffsetAllocator()
    scratch.reserve(2 * cotangents_offset)
    fields = {
        "steps": steps,
        "step_count": len(steps),
        "mode_count": program.modes,
        "column_count": program.width,
        "coefficient_count": coefficient_count,
        "first_coefficient_feature": program.features - 2 * coefficient_count,
        "gains": expansion.gains.astype(real_dtype),
        "outcomes": outcomes,
        "inputs_offset": scratch.reserve(2 * (program.modes * program.width + coefficient_count)),
        "cotangents_offset": cotangents_offset,
        "temporary_offset": scratch.reserve(int(level_sizes.max())),
        "window_offset": scratch.reserve(WINDOW_SIZE),
        "add_photon": add_photon.get_address(dtype, order),
        "backpropagate_photon": backpropagate_photon.get_address(dtype, order),
        "transfer_outcomes": transfer_outcomes.get_address(dtype, order),
    }
    return PackedRecords(ExpansionPlan, [fields], dependencies=transitions), scratch.size
