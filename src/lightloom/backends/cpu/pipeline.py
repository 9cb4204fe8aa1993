"""The multithreaded part of a simulation: from features to results, one tile at a time.

A tile stays in one core's cache through the gates and the measurement. Weight gradients are summed
within each chunk of tiles and then in the order of the chunks, so they do not depend on the number
of threads or on their scheduling.

The backward pass recomputes each tile, unless the forward pass has *saved* it in an area of its
own. A saved tile is used only if its features and the weights are unchanged, and it has the same
bits as a recomputed one.

Every measurement kernel has these parameters:

- `job`, to poll for cancellation, and `plan`, its own record;
- `state` and `cotangent`: the (modes, width) columns of the unitary, and their cotangent to set;
- `features` and `feature_gradient`: one vector for each feature;
- `scratch`: the memory that its planner requested;
- `results`: the result tensor, or its gradient if `is_backward`;
- `sample_indices` and `lane_mask`: each lane's row of `results`, and 1 in the first lane of each
  sample but 0 in the others;
- `is_backward`: 0, 1 or `BACKWARD_FROM_SAVED`.

The gate and measurement kernels are also compiled for hyper-dual vectors, in unsplit tiles. They
must then reach single lanes only through the functions of `simd`.
"""

from lightloom.backends.cpu.job import BACKWARD_FROM_SAVED, SAME_WEIGHTS_FLAG, SimulationJob
from lightloom.backends.cpu.simd.kernel import CpuKernel, call_kernel, subroutine
from lightloom.backends.cpu.simd.language import VECTOR_BYTES, Complex, Pointer
from lightloom.backends.cpu.simd.rows import fill_zeros, read_rows, write_rows
from lightloom.backends.cpu.simd.vectors import as_integers, as_reals, as_scalars, count_lanes
from lightloom.backends.cpu.threads import (
    atomic_fetch_increment,
    get_worker_index,
    is_cancelled,
)


@subroutine
def _read_features(job: SimulationJob, area: Pointer[Complex]) -> bool:
    """Read a tile's features, and return whether `area` holds the forward pass of equal inputs."""
    plan = job.plan
    count = plan.feature_count
    sample_indices = as_integers(area + plan.sample_indices_offset)
    features = as_reals(area + plan.features_offset)
    if plan.order:
        call_kernel(
            plan.read_components, features, count, job.components, sample_indices, plan.order
        )
        return False
    is_saved = job.is_backward != 0 and job.saves_tiles != 0
    saved_features = as_reals(area + plan.feature_gradient_offset)
    if is_saved:
        for index in range(count):
            saved_features[index] = features[index]
    read_rows(features, count, job.features, sample_indices, count)
    if is_saved:
        for index in range(count * VECTOR_BYTES // 8):
            if as_integers(features)[index] != as_integers(saved_features)[index]:
                return False
    return is_saved and as_integers(job.workspace)[SAME_WEIGHTS_FLAG] != 0


@subroutine
def _run_tile(
    job: SimulationJob, tile: int, area: Pointer[Complex], partial_gradient: Pointer[Complex]
) -> None:
    """Run the job's pass on one tile. A backward pass adds to `partial_gradient`."""
    plan = job.plan
    shared = as_scalars(job.workspace + plan.shared_offset)
    sample_indices = as_integers(area + plan.sample_indices_offset)
    lane_mask = as_scalars(area + plan.lane_mask_offset)
    features = as_reals(area + plan.features_offset)
    feature_gradient = as_reals(area + plan.feature_gradient_offset)
    state = area + plan.state_offset
    cotangent = area + plan.cotangent_offset
    feature_count = plan.feature_count
    order = plan.order
    first_sample = tile * plan.tile_size
    last_sample = min(first_sample + plan.tile_size, job.batch_size) - 1
    for lane in range(count_lanes(area)):
        sample = first_sample + (lane & (plan.tile_size - 1))
        sample_indices[lane] = min(sample, last_sample) >> order
        is_primal = lane & ((1 << order) - 1) == 0
        lane_mask[lane] = is_primal and first_sample + lane <= last_sample
    is_saved = _read_features(job, area)
    if not is_saved:
        call_kernel(plan.apply_gates, job, plan.gate_table, state, shared, features)
    if job.is_backward:
        fill_zeros(feature_gradient, feature_count)
    call_kernel(
        plan.measure,
        job,
        plan.measurement_plan,
        state,
        cotangent,
        features,
        feature_gradient,
        area + plan.scratch_offset,
        job.results,
        sample_indices,
        lane_mask,
        BACKWARD_FROM_SAVED if is_saved else job.is_backward,
    )
    if not job.is_backward:
        return
    call_kernel(
        plan.backpropagate_gates,
        job,
        plan.gate_table,
        state,
        shared,
        features,
        cotangent,
        partial_gradient,
        feature_gradient,
    )
    if order:
        call_kernel(
            plan.write_component_gradients,
            feature_gradient,
            feature_count,
            job.component_gradients,
            sample_indices,
            order,
        )
    else:
        write_rows(
            feature_gradient, feature_count, job.feature_gradient, sample_indices, feature_count
        )


@CpuKernel
def run_tiles(job: SimulationJob) -> None:
    """Claim chunks of tiles, and run the forward or backward pass on each."""
    plan = job.plan
    workspace = job.workspace
    worker = get_worker_index(job.thread_index_function, as_integers(workspace))
    if worker >= job.worker_count:
        return
    tile_count = (job.batch_size + plan.tile_size - 1) // plan.tile_size
    claims = as_integers(workspace + plan.claims_offset)
    # A worker starts on the rows that PyTorch's operators give to its thread, so that they stay in
    # one core's cache between the layer and the loss. Then it takes any chunk that is left.
    first_chunk = worker * job.chunk_count // job.worker_count
    for chunk_index in range(first_chunk, first_chunk + job.chunk_count):
        chunk = chunk_index % job.chunk_count
        if atomic_fetch_increment(claims + chunk):
            continue
        partial_gradient = workspace + (plan.partial_gradients_offset + chunk * plan.shared_size)
        if job.is_backward:
            fill_zeros(as_reals(partial_gradient), 2 * plan.shared_size)
        first_tile = chunk * tile_count // job.chunk_count
        for tile in range(first_tile, (chunk + 1) * tile_count // job.chunk_count):
            if is_cancelled(job):
                return
            area_index = tile if job.saves_tiles else worker
            area = workspace + (job.areas_offset + area_index * plan.area_size)
            _run_tile(job, tile, area, partial_gradient)
