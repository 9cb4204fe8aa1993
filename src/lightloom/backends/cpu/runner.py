"""Planning a simulation for the CPU once, and launching it on each batch."""

import os
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lightloom.backends.buffers import (
    OffsetAllocator,
    acquire_workspace,
    allocate_matrix,
    release_workspace,
)
from lightloom.backends.cpu.components import read_components, write_component_gradients
from lightloom.backends.cpu.expansion import measure_expansion, plan_expansion
from lightloom.backends.cpu.folds import compute_shared_matrices, reduce_weight_gradients
from lightloom.backends.cpu.gates import (
    apply_gates,
    backpropagate_gates,
    estimate_gate_cost,
    pack_gates,
)
from lightloom.backends.cpu.job import FoldPlan, SimulationJob, SimulationPlan
from lightloom.backends.cpu.moments import measure_moments, plan_moments
from lightloom.backends.cpu.pipeline import run_tiles
from lightloom.backends.cpu.rotation_plan import (
    estimate_rotation_work,
    plan_rotations,
    should_rotate,
)
from lightloom.backends.cpu.rotations import measure_rotations
from lightloom.backends.cpu.simd.kernel import CpuKernel, get_lane_count
from lightloom.backends.cpu.simd.language import COMPLEX_VECTOR_BYTES
from lightloom.backends.cpu.simd.records import PackedRecords, pack_record
from lightloom.backends.cpu.simd.transpose import BLOCK_ROW_COUNT
from lightloom.backends.cpu.slos.evolution import measure_slos
from lightloom.backends.cpu.slos.planner import plan_slos
from lightloom.backends.cpu.sparse import measure_sparse_chain, plan_sparse_chain
from lightloom.backends.cpu.threads import (
    TRANSFER_COST,
    get_job_packer,
    get_thread_index_function,
    launch_kernel,
)
from lightloom.backends.devices import CPU
from lightloom.backends.expansion import PolynomialExpansion
from lightloom.backends.measurement import Measurement, SLOSMeasurement
from lightloom.backends.memory import MEMORY_CHECK_THRESHOLD, check_memory
from lightloom.backends.program import Program
from lightloom.backends.sparse import SparseChain

_MAX_CHUNK_COUNT = 64
# Below this many vector multiply-adds, waking other threads costs more than it saves.
_MIN_THREADED_WORK = 30_000
_BACKWARD_COST_FACTOR = 4
_CALL_COST = 128  # The fixed cost of one tile, or of one step of an expansion.
_PAGE_FAULT_COST = 128  # For one complex vector of a new workspace.
_L2_CACHE_BYTES = 1 << 20
_MAX_TILE_BYTES = 12 << 20  # Approximately one core's share of the last-level cache.
_MAX_SPLIT_TILE_BYTES = 32 << 20  # Split SLOS holds only part of its top level at a time.
_MAX_ALL_TILES_BYTES = 224 << 20  # Below the size of the largest workspace that is cached.
_MAX_SAVED_BYTES = 16 << 20  # Beyond the last-level cache, recomputing tiles is as fast.
MAX_CACHED_BATCH_SIZES = 64
_CORE_COUNT = os.cpu_count() or 1  # Not the thread count, on which rounding must not depend.
_pack_job = get_job_packer(SimulationJob)


def select_tile_size(measurement: Measurement, dtype: torch.dtype, batch_size: int) -> int:
    """Return the number of samples that share a vector.

    Below the lane count, each sample occupies several lanes: see split SLOS in `slos.evolution`.
    """
    lane_count = get_lane_count(dtype)
    if not isinstance(measurement, SLOSMeasurement):
        return lane_count
    if measurement.state_count < 1000 or measurement.mode_count < 4:
        return lane_count
    full_tile_bytes = measurement.state_count * COMPLEX_VECTOR_BYTES
    fits_l2_cache = full_tile_bytes < _L2_CACHE_BYTES
    min_batch_size = lane_count // 2 if fits_l2_cache else lane_count
    if full_tile_bytes <= _MAX_TILE_BYTES and batch_size >= min_batch_size:
        return lane_count
    # Even outside the cache, full tiles beat split SLOS, if they keep the cores busy and are few
    # enough for their workspace to be reused.
    idle_lane_count = -batch_size % (lane_count * _CORE_COUNT)
    fills_lanes = batch_size >= max(4 * idle_lane_count, 1)
    if fills_lanes and full_tile_bytes * _CORE_COUNT <= _MAX_ALL_TILES_BYTES:
        return lane_count
    # A partial tile needs less padding than a single sample, but every core must get a tile.
    partial_size = max(lane_count // BLOCK_ROW_COUNT, 1)
    fills_cores = batch_size >= partial_size * (1 if fits_l2_cache else _CORE_COUNT)
    partial_tile_bytes = full_tile_bytes * partial_size // lane_count
    return partial_size if fills_cores and partial_tile_bytes <= _MAX_SPLIT_TILE_BYTES else 1


def _plan_measurement(
    measurement: Measurement, program: Program, dtype: torch.dtype, tile_size: int, order: int
) -> tuple[CpuKernel, PackedRecords, int]:
    """Return the measurement's kernel, its plan and its scratch size."""
    if isinstance(measurement, SLOSMeasurement):
        return measure_slos, *plan_slos(measurement, dtype, tile_size, order)
    if isinstance(measurement, PolynomialExpansion):
        if not order and should_rotate(measurement, program, dtype):
            return measure_rotations, *plan_rotations(measurement, program, dtype)
        return measure_expansion, *plan_expansion(measurement, program, dtype, order)
    if isinstance(measurement, SparseChain):
        return measure_sparse_chain, *plan_sparse_chain(measurement, dtype)
    return measure_moments, *plan_moments(measurement, program.width, dtype)


def _plan_folds(
    program: Program, matrix_indices: list[int], batch_buffers: OffsetAllocator
) -> tuple[PackedRecords, int]:
    """Return the `FoldPlan` array and its cost, and reserve the folds' states."""
    lane_count = get_lane_count(torch.float64)
    plans = []
    cost = 0
    fold_indices = matrix_indices[len(program.blocks) :]
    for fold, matrix_index in zip(program.folds, fold_indices, strict=True):
        width = -(-len(fold.columns) // lane_count)
        gate_table, state_size = pack_gates(fold.instructions, program.modes, width, matrix_indices)
        cost += estimate_gate_cost(fold.instructions, width) + TRANSFER_COST * state_size
        plans.append(
            {
                "gate_table": gate_table,
                "columns": np.array(fold.columns, np.int64),
                "column_count": len(fold.columns),
                "matrix_index": matrix_index,
                "state_offset": batch_buffers.reserve(state_size),
            }
        )
    return PackedRecords(FoldPlan, plans), cost


def _estimate_tile_work(
    program: Program, measurement: Measurement, dtype: torch.dtype, tile_size: int, order: int
) -> tuple[int, int]:
    """Return the vector multiply-adds of one tile's forward pass, and its cost with overheads."""
    lane_count = get_lane_count(dtype)
    gate_work = sum(gate.multiplications for gate in program.instructions) * program.width
    measurement_work = 0
    if isinstance(measurement, SLOSMeasurement | PolynomialExpansion):
        measurement_work = measurement.multiplications * tile_size // lane_count
    elif isinstance(measurement, SparseChain):
        measurement_work = 4 * measurement.multiplications  # Each one waits for four loads.
    call_count = 1
    if isinstance(measurement, PolynomialExpansion):
        if not order and should_rotate(measurement, program, dtype):
            measurement_work = estimate_rotation_work(measurement.mode_count, measurement.degree)
        else:
            call_count += len(measurement.steps)
    cost = (
        measurement_work
        + estimate_gate_cost(program.instructions, program.width)
        + 4 * program.modes * program.width
        + TRANSFER_COST * (program.features + measurement.width * tile_size // lane_count)
        + _CALL_COST * call_count
    )
    return gate_work + measurement_work, cost


@dataclass(frozen=True, slots=True)
class _Schedule:
    """How one pass over a batch divides its work and its workspace. See `SimulationJob`."""

    plan: PackedRecords
    batch_size: int
    chunk_count: int
    worker_count: int
    saves_tiles: bool
    areas_offset: int
    byte_count: int
    cost: int


class CpuSimulationRunner:
    """Evaluates a program and a measurement, and their adjoint, in one precision.

    Args:
        program: The circuit's instructions.
        measurement: What to compute from each sample's columns.
        dtype: `torch.float32` or `torch.float64`. All tensors must be contiguous and have it.
        tile_size: The result of `select_tile_size`.
        order: The order of the hyper-dual kernels. Only `CpuDerivativeRunner` sets it.
    """

    def __init__(
        self,
        program: Program,
        measurement: Measurement,
        dtype: torch.dtype,
        tile_size: int,
        order: int = 0,
    ) -> None:
        self._order = order
        self._dtype = dtype
        self._result_count = measurement.width
        self._tile_size = tile_size
        self._tile_work, self._tile_cost = _estimate_tile_work(
            program, measurement, dtype, tile_size, order
        )

        shared_values = OffsetAllocator()
        shared_values.reserve(program.weights)
        matrix_sizes = [block.size for block in program.blocks]
        matrix_sizes += [program.modes * len(fold.columns) for fold in program.folds]
        matrix_indices = [shared_values.reserve(2 * size) for size in matrix_sizes]
        flat_blocks = [block.ravel() for block in program.blocks]
        constants = np.concatenate([np.empty(0, complex), *flat_blocks]).view(float)
        float64_lane_count = get_lane_count(torch.float64)
        float64_shared_size = shared_values.size // (2 * float64_lane_count) + 1
        self._shared_size = shared_values.size // (2 * get_lane_count(dtype)) + 1

        batch_buffers = OffsetAllocator()
        batch_buffers.reserve(1)  # The counters.
        float64_shared_offset = batch_buffers.reserve(float64_shared_size)
        folds, self._fold_cost = _plan_folds(program, matrix_indices, batch_buffers)
        is_float32 = dtype == torch.float32
        shared_offset = float64_shared_offset
        if is_float32:
            shared_offset = batch_buffers.reserve(self._shared_size)
        max_fold_size = program.modes * -(-program.modes // float64_lane_count)

        area = OffsetAllocator()
        gate_table, state_size = pack_gates(
            program.instructions, program.modes, program.width, matrix_indices
        )
        measure, measurement_plan, scratch_size = _plan_measurement(
            measurement, program, dtype, tile_size, order
        )
        self._tile_cost += 8 * scratch_size  # Padding can exceed the states that it pads.
        self._tile_cost <<= order  # A hyper-dual product has 2**order terms.
        self._tile_work <<= order
        self._plan = pack_record(
            SimulationPlan,
            weight_count=program.weights,
            constants=constants,
            constant_count=len(constants),
            folds=folds,
            fold_count=len(program.folds),
            is_float32=is_float32,
            shared_count=shared_values.size,
            shared_size=self._shared_size,
            gate_table=gate_table,
            feature_count=program.features,
            order=order,
            tile_size=tile_size,
            claims_offset=batch_buffers.reserve(8 * _MAX_CHUNK_COUNT // COMPLEX_VECTOR_BYTES),
            shared_offset=shared_offset,
            float64_shared_offset=float64_shared_offset,
            float64_gradient_offset=batch_buffers.reserve(float64_shared_size),
            fold_cotangent_offset=batch_buffers.reserve(max_fold_size if program.folds else 0),
            partial_gradients_offset=batch_buffers.size,
            sample_indices_offset=area.reserve(1),
            lane_mask_offset=area.reserve(1),
            features_offset=area.reserve(program.features // 2 + 1),
            feature_gradient_offset=area.reserve(program.features // 2 + 1),
            state_offset=area.reserve(state_size),
            cotangent_offset=area.reserve(program.modes * program.width),
            scratch_offset=area.reserve(scratch_size),
            area_size=area.size,
            apply_gates=apply_gates.get_address(dtype, order),
            backpropagate_gates=backpropagate_gates.get_address(dtype, order),
            apply_float64_gates=apply_gates.get_address(torch.float64),
            backpropagate_float64_gates=backpropagate_gates.get_address(torch.float64),
            read_components=order and read_components.get_address(dtype),
            write_component_gradients=order and write_component_gradients.get_address(dtype),
            measure=measure.get_address(dtype, order),
            measurement_plan=measurement_plan,
        )
        self._batch_buffers_size = batch_buffers.size
        self._area_size = area.size
        # Split SLOS never holds its whole top level, and the other kernels always recompute.
        self._can_save_tiles = (
            measure is measure_slos and tile_size == get_lane_count(dtype) and not order
        )
        self._max_saved_tile_count = _MAX_SAVED_BYTES // (area.size * COMPLEX_VECTOR_BYTES)
        self._expects_backward = False
        self._schedules: dict[tuple[int, bool, bool, int], _Schedule] = {}
        self._compute_shared_matrices = compute_shared_matrices.get_address(torch.float64)
        self._run_tiles = run_tiles.get_address(dtype)
        self._reduce_weight_gradients = reduce_weight_gradients.get_address(torch.float64)

    def forward(self, features: Tensor, weights: Tensor) -> Tensor:
        """Return the (batch, measurement width) results for (batch, feature count) `features`."""
        results = allocate_matrix(features.shape[0], self._result_count, self._dtype)
        self._run_pass(features, weights, results, False, 0, 0)
        return results

    def backward(
        self, gradient: Tensor, features: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the gradients of `features` and `weights`, given the `gradient` of the results."""
        feature_gradient = torch.empty_like(features)
        weight_gradient = torch.empty_like(weights)
        self._run_pass(
            features,
            weights,
            gradient,
            True,
            feature_gradient.data_ptr(),
            weight_gradient.data_ptr(),
        )
        return feature_gradient, weight_gradient

    def _run_pass(
        self,
        features: Tensor,
        weights: Tensor,
        results: Tensor,
        is_backward: bool,
        feature_gradient_address: int,
        weight_gradient_address: int,
        components_address: int = 0,
        component_gradients_address: int = 0,
    ) -> None:
        batch_size = features.shape[0]
        key = batch_size, is_backward, self._expects_backward, torch.get_num_threads()
        schedule = self._schedules.get(key) or self._plan_schedule(*key)
        if schedule.byte_count > MEMORY_CHECK_THRESHOLD:
            # The estimate before planning omits padding and the chunks' weight gradients.
            subject = f"The workspace for a batch of {batch_size:,}"
            check_memory(schedule.byte_count, CPU, subject, "Use a smaller batch or fewer threads.")
        workspace = acquire_workspace(schedule.byte_count)
        previous = workspace.content_key
        follows_forward = type(previous) is _Schedule and previous.plan is self._plan
        saves_tiles = schedule.saves_tiles
        if is_backward:
            # Saving costs a little, so it starts once a backward pass could have used it.
            self._expects_backward = follows_forward
            if follows_forward and previous.batch_size == batch_size:
                saves_tiles = previous.saves_tiles
        elif follows_forward:
            self._expects_backward = False
        worker_count = schedule.worker_count
        job = _pack_job(
            self._plan.address,
            workspace.address,
            schedule.areas_offset,
            worker_count,
            worker_count > 1 and get_thread_index_function(),
            follows_forward,
            saves_tiles,
            schedule.chunk_count,
            batch_size << self._order,
            features.data_ptr(),
            weights.data_ptr(),
            results.data_ptr(),
            is_backward,
            feature_gradient_address,
            weight_gradient_address,
            components_address,
            component_gradients_address,
        )
        launch_kernel(self._compute_shared_matrices, job, 1, self._fold_cost)
        launch_kernel(self._run_tiles, job, worker_count, schedule.cost)
        if weight_gradient_address:
            cost = _BACKWARD_COST_FACTOR * self._fold_cost
            launch_kernel(self._reduce_weight_gradients, job, 1, cost)
        # The adjoints overwrite the folds and the tiles, so only a forward pass can be reused.
        release_workspace(workspace, None if is_backward else schedule)

    def _plan_schedule(
        self, batch_size: int, is_backward: bool, expects_backward: bool, thread_count: int
    ) -> _Schedule:
        """Return the schedule of a pass, and cache it."""
        tile_count = -(-(batch_size << self._order) // self._tile_size)
        # An empty batch still needs one chunk, for its zero weight gradient.
        chunk_count = min(tile_count, _MAX_CHUNK_COUNT) or 1
        cost_factor = _BACKWARD_COST_FACTOR if is_backward else 1
        worker_count = 1
        if tile_count * cost_factor * self._tile_work > _MIN_THREADED_WORK:
            worker_count = min(thread_count, chunk_count)
        max_saved_count = max(self._max_saved_tile_count, worker_count) * self._can_save_tiles
        saves_tiles = expects_backward and not is_backward and 0 < tile_count <= max_saved_count
        # Saved tiles are where the backward pass has its areas: after the partial gradients.
        areas_offset = self._batch_buffers_size
        if is_backward or self._can_save_tiles:
            areas_offset += chunk_count * self._shared_size
        area_count = tile_count if saves_tiles else worker_count
        cost = tile_count * cost_factor * self._tile_cost // worker_count
        schedule = _Schedule(
            plan=self._plan,
            batch_size=batch_size,
            chunk_count=chunk_count,
            worker_count=worker_count,
            saves_tiles=saves_tiles,
            areas_offset=areas_offset,
            byte_count=(areas_offset + area_count * self._area_size) * COMPLEX_VECTOR_BYTES,
            cost=cost + _PAGE_FAULT_COST * self._area_size,
        )
        if len(self._schedules) >= MAX_CACHED_BATCH_SIZES:
            self._schedules.clear()
        self._schedules[batch_size, is_backward, expects_backward, thread_count] = schedule
        return schedule
