"""Converting the top level to rows of results, and rows of gradients to its cotangent.

The level holds polynomial coefficients, which become amplitudes when multiplied by their norms.
Lanes and rows are exchanged through a window that fits in the L1 cache. Normalised probabilities
take two passes: the first sums each row, and the second divides by the sum.

The last `add_photon` of a panel can be *deferred*. It then runs here, one window at a time, so that
the coefficients are converted before they leave the L1 cache.
"""

import torch

from lightloom.backends.cpu.job import BACKWARD_FROM_SAVED, SimulationJob
from lightloom.backends.cpu.simd.kernel import CpuKernel, call_kernel, subroutine
from lightloom.backends.cpu.simd.language import (
    VECTORS_PER_CACHE_LINE,
    Complex,
    Pointer,
    Real,
    Record,
    make_opaque,
)
from lightloom.backends.cpu.simd.records import PackedRecords, pack_record
from lightloom.backends.cpu.simd.rows import fill_zeros, read_rows, write_rows
from lightloom.backends.cpu.simd.vectors import (
    abs_squared,
    all_reduce_strided,
    as_complex,
    as_integers,
    as_reals,
    broadcast,
    compare_less_equal,
    conj,
    count_lanes,
    fma,
    prefetch,
)
from lightloom.backends.cpu.slos.runs import WINDOW_STATE_COUNT
from lightloom.backends.cpu.slos.transitions import TransitionRecord
from lightloom.backends.cpu.threads import is_cancelled
from lightloom.backends.expansion import PolynomialExpansion
from lightloom.backends.measurement import SLOSMeasurement, get_success_floor

# The results or their gradient, the coefficients, and each lane's offset into the results.
WINDOW_SIZE = 2 * WINDOW_STATE_COUNT + 1


class OutcomePanel(Record):
    """Consecutive vectors of the top level. Each lane is a contiguous run of a row of results."""

    offset: int  # In the scratch memory.
    state_count: int
    norms: Pointer[float]  # One factor for each state.
    lane_norms: Pointer[Real]  # One factor for each lane.
    first_outcomes: Pointer[int]  # For each lane, the index in its row of the first outcome.
    is_deferred: int
    # The remaining fields describe the deferred step.
    transition: TransitionRecord
    column_offset: int
    source_offset: int
    has_partial_sums: int  # Whether the step adds to the panel. Otherwise the panel is unset.


_NO_DEFERRED_STEP = dict.fromkeys(
    ("is_deferred", "transition", "column_offset", "source_offset", "has_partial_sums"), 0
)


class OutcomePlan(Record):
    """The panels that one call of `transfer_outcomes` converts."""

    panels: OutcomePanel
    panel_count: int
    tile_size: int
    row_length: int
    values_per_outcome: int  # 1 for probabilities, 2 for amplitudes.
    success_floor: float  # Zero unless the result is normalised.
    add_photon: int  # The address of the deferred steps' kernel.


def pack_outcomes(
    measurement: SLOSMeasurement | PolynomialExpansion,
    panels: list[dict[str, object]],
    dtype: torch.dtype,
    tile_size: int,
    add_photon_address: int = 0,
) -> PackedRecords:
    """Pack an `OutcomePlan` from the fields of its panels."""
    min_success = measurement.min_success if isinstance(measurement, SLOSMeasurement) else 0.0
    return pack_record(
        OutcomePlan,
        panels=PackedRecords(OutcomePanel, [_NO_DEFERRED_STEP | panel for panel in panels]),
        panel_count=len(panels),
        tile_size=tile_size,
        row_length=measurement.width,
        values_per_outcome=2 if measurement.amplitudes else 1,
        success_floor=get_success_floor(dtype, min_success) if measurement.normalised else 0.0,
        add_photon=add_photon_address,
    )


@subroutine
def _compute_window(
    plan: OutcomePlan,
    panel: OutcomePanel,
    scratch: Pointer[Complex],
    start: int,
    temporary: Pointer[Complex],
    is_stored: bool,
) -> Pointer[Complex]:
    """Run the deferred step on the window at `start`, and return the window's coefficients.

    They are in the panel if `is_stored`. Otherwise they may be in `temporary`.
    """
    stored = scratch + (panel.offset + start)
    targets = panel.transition.windows[start // WINDOW_STATE_COUNT]
    target = stored if is_stored and not panel.has_partial_sums else temporary
    column = scratch + panel.column_offset
    call_kernel(plan.add_photon, targets, column, scratch + panel.source_offset, target)
    if not panel.has_partial_sums:
        return target
    for index in range(targets.target_count):
        stored[index] += temporary[index]
    return stored


@subroutine
def _prefetch_rows(
    plan: OutcomePlan,
    panel: OutcomePanel,
    start: int,
    results: Pointer[float],
    sample_indices: Pointer[int],
) -> None:
    """Request the part of `results` that belongs to the window of `panel` at `start`."""
    stride = plan.values_per_outcome
    count = min(WINDOW_STATE_COUNT, panel.state_count - start) * stride
    lane_count = count_lanes(panel.lane_norms)
    for lane in range(lane_count):
        outcome = panel.first_outcomes[lane] + start
        run = results + (sample_indices[lane] * plan.row_length + outcome * stride)
        index = 0
        while index < count + lane_count:
            prefetch(run + index)
            index = make_opaque(index + lane_count * VECTORS_PER_CACHE_LINE)


@CpuKernel
def transfer_outcomes(
    job: SimulationJob,
    plan: OutcomePlan,
    scratch: Pointer[Complex],
    window: Pointer[Real],
    results: Pointer[float],
    sample_indices: Pointer[int],
    is_backward: int,
) -> None:
    """Write `results`, or read their gradient and set the panels to their cotangents."""
    lane_count = count_lanes(scratch)
    zero = broadcast(scratch, 0.0)
    stride = plan.values_per_outcome
    temporary = as_complex(window) + WINDOW_STATE_COUNT
    row_offsets = as_integers(temporary + WINDOW_STATE_COUNT)
    is_normalised = plan.success_floor > 0
    is_stored = is_normalised or is_backward != 0 or job.saves_tiles != 0
    # A normalised result is probability·scale + uniform_value.
    scale = zero + 1.0
    uniform_value = zero
    row_sum = zero
    mean_gradient = zero
    for pass_index in range(1 + is_normalised):
        sums_rows = is_normalised and pass_index == 0
        uses_results = is_backward or not sums_rows
        for panel_index in range(plan.panel_count):
            panel = plan.panels[panel_index]
            for lane in range(lane_count):
                row_start = sample_indices[lane] * plan.row_length
                row_offsets[lane] = row_start + panel.first_outcomes[lane] * stride
            lane_norms = panel.lane_norms[0]
            for start in range(0, panel.state_count, WINDOW_STATE_COUNT):
                if is_cancelled(job):
                    return
                count = min(WINDOW_STATE_COUNT, panel.state_count - start)
                # The rows are too many, or their runs too short, for the hardware prefetcher.
                if uses_results and start + count < panel.state_count:
                    _prefetch_rows(plan, panel, start + count, results, sample_indices)
                elif uses_results and panel_index + 1 < plan.panel_count:
                    _prefetch_rows(plan, panel[1], 0, results, sample_indices)
                values = scratch + (panel.offset + start)
                if panel.is_deferred and pass_index == 0 and is_backward != BACKWARD_FROM_SAVED:
                    values = _compute_window(plan, panel, scratch, start, temporary, is_stored)
                norms = panel.norms + start
                if is_backward:
                    read_rows(window, count * stride, results + start * stride, row_offsets, 1)
                if sums_rows:
                    # A separate sum for each window limits the rounding error of long rows.
                    window_sum = zero
                    window_gradient = zero
                    for index in range(count):
                        probability = abs_squared(values[index] * (lane_norms * norms[index]))
                        window_sum += probability
                        if is_backward:
                            window_gradient = fma(probability, window[index], window_gradient)
                    row_sum += window_sum
                    mean_gradient += window_gradient
                elif stride == 2:
                    for index in range(count):
                        norm = lane_norms * norms[index]
                        if is_backward:
                            values[index] = conj(as_complex(window)[index]) * norm
                        else:
                            as_complex(window)[index] = values[index] * norm
                elif is_backward:
                    for index in range(count):
                        norm = lane_norms * norms[index]
                        gradient = (window[index] - mean_gradient) * (norm + norm)
                        values[index] = conj(values[index]) * (norm * scale) * gradient
                elif is_normalised:
                    for index in range(count):
                        probability = abs_squared(values[index] * (lane_norms * norms[index]))
                        window[index] = fma(probability, scale, uniform_value)
                else:
                    for index in range(count):
                        window[index] = abs_squared(values[index] * (lane_norms * norms[index]))
                if not (is_backward or sums_rows):
                    write_rows(window, count * stride, results + start * stride, row_offsets, 1)
            if is_backward and panel.is_deferred:
                padding = as_reals(scratch + (panel.offset + panel.state_count))
                fill_zeros(padding, 2 * (panel.transition.padded_target_count - panel.state_count))
        if sums_rows:
            row_sum = all_reduce_strided(row_sum, plan.tile_size)
            # A row whose sum is at or below the floor is exactly uniform, with a zero gradient.
            is_empty = compare_less_equal(row_sum, zero + plan.success_floor)
            uniform_value = is_empty * (1.0 / plan.row_length)
            scale = (scale - is_empty) / (row_sum + is_empty)
            mean_gradient = all_reduce_strided(mean_gradient, plan.tile_size) * scale
