"""Measurements that need no Fock space: the unitary's columns, and mean photon counts."""

import numpy as np
import torch

from lightloom.backends.cpu.simd.kernel import CpuKernel
from lightloom.backends.cpu.simd.language import Complex, Pointer, Real, Record
from lightloom.backends.cpu.simd.records import PackedRecords, pack_record
from lightloom.backends.cpu.simd.rows import read_rows, write_rows
from lightloom.backends.cpu.simd.vectors import (
    abs_squared,
    as_complex,
    as_reals,
    broadcast,
    conj,
    fma,
)
from lightloom.backends.cpu.threads import KernelJob
from lightloom.backends.measurement import Columns, Intensities


class MomentPlan(Record):
    """A `Columns` or an `Intensities` measurement."""

    mode_count: int
    column_count: int
    returns_means: int  # Otherwise the result is the columns themselves.
    photon_counts: Pointer[float]  # For each column.


def plan_moments(
    measurement: Columns | Intensities, column_count: int, dtype: torch.dtype
) -> tuple[PackedRecords, int]:
    """Return a `MomentPlan` and the size of its scratch memory."""
    photon_counts = measurement.photon_counts if isinstance(measurement, Intensities) else ()
    plan = pack_record(
        MomentPlan,
        mode_count=(
            measurement.mode_count if isinstance(measurement, Intensities) else measurement.modes
        ),
        column_count=column_count,
        returns_means=isinstance(measurement, Intensities),
        photon_counts=np.array(photon_counts, f"f{dtype.itemsize}"),
    )
    return plan, measurement.width // 2 + 1


@CpuKernel
def measure_moments(
    job: KernelJob,
    plan: MomentPlan,
    state: Pointer[Complex],
    cotangent: Pointer[Complex],
    features: Pointer[Real],
    feature_gradient: Pointer[Real],
    scratch: Pointer[Real],
    results: Pointer[float],
    sample_indices: Pointer[int],
    lane_mask: Pointer[Real],
    is_backward: int,
) -> None:
    """Write the columns A, or the means Σ_c photon_counts[c]·|A[mode, c]|², or their adjoint.

    `pipeline` describes the parameters.
    """
    column_count = plan.column_count
    result_count = plan.mode_count if plan.returns_means else 2 * plan.mode_count * column_count
    if is_backward:
        read_rows(scratch, result_count, results, sample_indices, result_count)
        for mode in range(plan.mode_count):
            for index in range(mode * column_count, (mode + 1) * column_count):
                if plan.returns_means:
                    photon_count = plan.photon_counts[index - mode * column_count]
                    gradient = state[index] * (scratch[mode] * (2 * photon_count))
                else:
                    gradient = as_complex(scratch)[index]
                cotangent[index] = conj(gradient) * lane_mask[0]
        return
    if plan.returns_means:
        for mode in range(plan.mode_count):
            mean = broadcast(scratch, 0.0)
            for column in range(column_count):
                probability = abs_squared(state[mode * column_count + column])
                mean = fma(probability, plan.photon_counts[column], mean)
            scratch[mode] = mean
    values = scratch if plan.returns_means else as_reals(state)
    write_rows(values, result_count, results, sample_indices, result_count)
