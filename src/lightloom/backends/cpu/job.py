"""The records that describe one forward or backward pass of a simulation."""

from lightloom.backends.cpu.components import ComponentTensor
from lightloom.backends.cpu.gates import GateTable
from lightloom.backends.cpu.simd.language import Complex, Pointer, Record
from lightloom.backends.cpu.threads import KernelJob

# The index of the int64 in a workspace that says whether the previous pass had the same weights.
SAME_WEIGHTS_FLAG = 3
# The value of a measurement kernel's `is_backward` if its scratch memory holds the forward pass.
BACKWARD_FROM_SAVED = 2


class FoldPlan(Record):
    """A `Fold`: gates without features, whose matrix is computed once for the whole batch.

    Its kernels run in float64 with one matrix column in each lane.
    """

    gate_table: GateTable
    columns: Pointer[int]  # The indices of the columns to compute.
    column_count: int
    matrix_index: int  # The first scalar of the matrix in the shared values.
    state_offset: int  # From the start of the workspace.


class SimulationPlan(Record):
    """A program and a measurement, laid out for one precision and one tile size.

    The *shared values* are the scalars that all samples use: the weights, then the constant blocks
    and the folds' matrices as (real, imaginary) pairs.
    """

    weight_count: int
    constants: Pointer[float]
    constant_count: int
    folds: FoldPlan
    fold_count: int
    is_float32: int  # The precision of the tiles and of the tensors.
    shared_count: int  # In scalars.
    shared_size: int
    gate_table: GateTable
    feature_count: int
    order: int  # Of the hyper-dual numbers in the tiles: see `simd.dual`.
    tile_size: int  # In samples, each of which counts once for each hyper-dual component.

    # Offsets from the start of the workspace.
    claims_offset: int  # One int64 for each chunk of tiles, which counts the attempts to take it.
    shared_offset: int
    float64_shared_offset: int
    float64_gradient_offset: int  # The gradient of the shared values, summed over the batch.
    fold_cotangent_offset: int
    partial_gradients_offset: int  # That gradient for each chunk of tiles.

    # Offsets from the start of a worker's area.
    area_size: int
    sample_indices_offset: int
    lane_mask_offset: int
    features_offset: int
    feature_gradient_offset: int
    state_offset: int
    cotangent_offset: int
    scratch_offset: int

    # Addresses of kernels, and of the plan that `measure` takes.
    apply_gates: int
    backpropagate_gates: int
    apply_float64_gates: int
    backpropagate_float64_gates: int
    read_components: int  # Zero at order 0, like the next.
    write_component_gradients: int
    measure: int
    measurement_plan: int


class SimulationJob(KernelJob):
    """One pass over a batch."""

    plan: SimulationPlan
    workspace: Pointer[Complex]  # The counters, the buffers of the whole batch, then the areas.
    areas_offset: int
    worker_count: int
    thread_index_function: int  # For `get_worker_index`.
    follows_forward: int  # Whether the workspace is as a forward pass of this plan left it.
    saves_tiles: int  # Whether there is an area for each tile, and not for each worker.
    chunk_count: int
    batch_size: int  # Counted like `tile_size`.
    features: Pointer[float]  # (batch_size, feature_count)
    weights: Pointer[float]
    results: Pointer[float]  # In a backward pass, their gradient.
    is_backward: int
    feature_gradient: Pointer[float]
    weight_gradient: Pointer[float]
    # Above order 0, these replace `features` and `feature_gradient`.
    components: ComponentTensor
    component_gradients: ComponentTensor
