"""Launching a simulation on hyper-dual features, which gives its directional derivatives."""

from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from lightloom.backends.buffers import allocate_matrix
from lightloom.backends.cpu.runner import CpuSimulationRunner
from lightloom.backends.cpu.simd.kernel import get_lane_count
from lightloom.backends.cpu.simd.language import COMPLEX_VECTOR_BYTES
from lightloom.backends.expansion import PolynomialExpansion
from lightloom.backends.measurement import Measurement, SLOSMeasurement
from lightloom.backends.program import Program

_TABLE_BYTES = 16  # For each state and mode, while the plan is built.


def get_max_order(dtype: torch.dtype) -> int:
    """Return the highest order whose hyper-dual numbers fit in one vector."""
    return get_lane_count(dtype).bit_length() - 1


def estimate_bytes(
    polynomial: SLOSMeasurement | PolynomialExpansion,
    dtype: torch.dtype,
    order: int,
    batch_size: int,
) -> int:
    """Return the memory of the results, the index tables and each thread's unsplit levels."""
    tile_count = -(-(batch_size << order) // get_lane_count(dtype))
    thread_count = min(tile_count, torch.get_num_threads())
    state_bytes = thread_count * 2 * COMPLEX_VECTOR_BYTES + _TABLE_BYTES * polynomial.mode_count
    return batch_size * polynomial.width * dtype.itemsize + polynomial.state_count * state_bytes


def _pack_tensors(tensors: Sequence[Tensor | None]) -> "array[int]":
    """Return an array of `ComponentTensor` records."""
    fields: list[int] = []
    for tensor in tensors:
        fields += (0, 0) if tensor is None else (1, tensor.data_ptr())
    return array("q", fields)


class CpuDerivativeRunner(CpuSimulationRunner):
    """The kernels of one `order`, from 1 to `get_max_order`, for `DifferentiableKernel`."""

    def __init__(
        self, program: Program, measurement: Measurement, dtype: torch.dtype, order: int
    ) -> None:
        super().__init__(program, measurement, dtype, get_lane_count(dtype), order)

    def differentiate(
        self, weights: Tensor, features: Tensor, directions: Sequence[Tensor | None]
    ) -> Tensor:
        results = allocate_matrix(features.shape[0], self._result_count, self._dtype)
        components = _pack_tensors((features, *directions))
        self._run_pass(features, weights, results, False, 0, 0, components.buffer_info()[0])
        return results

    def backpropagate(
        self,
        gradient: Tensor,
        weights: Tensor,
        features: Tensor,
        directions: Sequence[Tensor | None],
        needs_gradient: Sequence[bool],
    ) -> tuple[Tensor | None, ...]:
        weight_gradient = torch.empty_like(weights) if needs_gradient[0] else None
        gradients = [torch.empty_like(features) if needs else None for needs in needs_gradient[1:]]
        components = _pack_tensors((features, *directions))
        component_gradients = _pack_tensors(gradients)
        self._run_pass(
            features,
            weights,
            gradient,
            True,
            0,
            0 if weight_gradient is None else weight_gradient.data_ptr(),
            components.buffer_info()[0],
            component_gradients.buffer_info()[0],
        )
        return weight_gradient, *gradients
