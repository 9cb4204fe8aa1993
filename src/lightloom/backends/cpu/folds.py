"""The single-threaded steps before and after the tiles: shared matrices and weight gradients.

These kernels always run in float64. In float32, each 50:50 beam splitter loses 3e-8 of the norm,
and that error accumulates over a mesh.
"""

from lightloom.backends.cpu.job import SAME_WEIGHTS_FLAG, SimulationJob
from lightloom.backends.cpu.simd.kernel import CpuKernel, call_kernel
from lightloom.backends.cpu.simd.rows import fill_zeros
from lightloom.backends.cpu.simd.vectors import (
    as_float32,
    as_integers,
    as_reals,
    as_scalars,
    count_lanes,
)
from lightloom.backends.cpu.threads import WORKER_COUNTER


@CpuKernel
def compute_shared_matrices(job: SimulationJob) -> None:
    """Reset the counters, and fill the shared values with the weights, constants and folds.

    After a forward pass with equal weights, they are already there.
    """
    plan = job.plan
    workspace = job.workspace
    lane_count = count_lanes(workspace)
    shared = as_scalars(workspace + plan.float64_shared_offset)
    as_integers(workspace)[WORKER_COUNTER] = 0
    for chunk in range(job.chunk_count):
        as_integers(workspace + plan.claims_offset)[chunk] = 0
    is_current = job.follows_forward != 0
    for index in range(plan.weight_count):
        weight = as_float32(job.weights)[index] if plan.is_float32 else job.weights[index]
        is_current &= shared[index] == weight
        shared[index] = weight
    as_integers(workspace)[SAME_WEIGHTS_FLAG] = is_current
    if is_current:
        return
    for index in range(plan.constant_count):
        shared[plan.weight_count + index] = plan.constants[index]
    for fold_index in range(plan.fold_count):
        fold = plan.folds[fold_index]
        state = workspace + fold.state_offset
        width = fold.gate_table.width
        # Apply the gates to the selected columns of the identity.
        fill_zeros(as_reals(state), 2 * fold.gate_table.mode_count * width)
        for column in range(fold.column_count):
            vector = state + (fold.columns[column] * width + column // lane_count)
            as_scalars(vector)[column & (lane_count - 1)] = 1.0
        # A fold has no features, so `state` is a placeholder for them.
        call_kernel(plan.apply_float64_gates, job, fold.gate_table, state, shared, state)
        entry = shared + fold.matrix_index
        for mode in range(fold.gate_table.mode_count):
            for column in range(fold.column_count):
                vector = state + (mode * width + column // lane_count)
                amplitude = as_scalars(vector) + (column & (lane_count - 1))
                entry[0] = amplitude[0]
                entry[1] = amplitude[lane_count]
                entry += 2
    if plan.is_float32:
        for index in range(plan.shared_count):
            as_float32(workspace + plan.shared_offset)[index] = shared[index]


@CpuKernel
def reduce_weight_gradients(job: SimulationJob) -> None:
    """Sum the chunks' gradients in order, and backpropagate through the folds to the weights."""
    plan = job.plan
    workspace = job.workspace
    lane_count = count_lanes(workspace)
    cotangent = workspace + plan.fold_cotangent_offset
    gradient = as_scalars(workspace + plan.float64_gradient_offset)
    for index in range(plan.shared_count):
        gradient[index] = 0.0
    for chunk in range(job.chunk_count):
        partial = workspace + (plan.partial_gradients_offset + chunk * plan.shared_size)
        for index in range(plan.shared_count):
            gradient[index] += (
                as_float32(partial)[index] if plan.is_float32 else as_scalars(partial)[index]
            )
    for fold_index in range(plan.fold_count):
        fold = plan.folds[fold_index]
        state = workspace + fold.state_offset
        width = fold.gate_table.width
        entry = gradient + fold.matrix_index
        fill_zeros(as_reals(cotangent), 2 * fold.gate_table.mode_count * width)
        for mode in range(fold.gate_table.mode_count):
            for column in range(fold.column_count):
                vector = cotangent + (mode * width + column // lane_count)
                target = as_scalars(vector) + (column & (lane_count - 1))
                target[0] = entry[0]
                target[lane_count] = entry[1]
                entry += 2
        # `state` is again a placeholder for the features and for their gradient.
        call_kernel(
            plan.backpropagate_float64_gates,
            job,
            fold.gate_table,
            state,
            workspace + plan.float64_shared_offset,
            state,
            cotangent,
            gradient,
            state,
        )
    for index in range(plan.weight_count):
        if plan.is_float32:
            as_float32(job.weight_gradient)[index] = gradient[index]
        else:
            job.weight_gradient[index] = gradient[index]
