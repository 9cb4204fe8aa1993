"""The CPU back end: the `Backend` protocol on Numba kernels."""

import torch
from torch import Tensor

from lightloom.backends.cpu.fidelities import CpuFidelityRunner
from lightloom.backends.cpu.permanents import CpuPermanentRunner
from lightloom.backends.cpu.rotation_plan import should_rotate
from lightloom.backends.cpu.runner import (
    MAX_CACHED_BATCH_SIZES,
    CpuSimulationRunner,
    select_tile_size,
)
from lightloom.backends.cpu.sampling import random
from lightloom.backends.cpu.sampling.sampler import CpuCliffordSampler
from lightloom.backends.expansion import PolynomialExpansion
from lightloom.backends.fock_index import IntArray
from lightloom.backends.measurement import Measurement, SLOSMeasurement
from lightloom.backends.memory import MEMORY_CHECK_THRESHOLD
from lightloom.backends.program import Program
from lightloom.backends.sparse import SparseChain


class CpuTileDispatcher:
    """Runs a simulation with the tile size that suits each batch, planning each size once."""

    def __init__(
        self, program: Program, measurement: Measurement, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._program = program
        self._measurement = measurement
        self._dtype = dtype
        self._width = measurement.width
        self._state_count = 0
        if isinstance(measurement, SLOSMeasurement | PolynomialExpansion | SparseChain):
            self._state_count = measurement.state_count
        if isinstance(measurement, PolynomialExpansion) and should_rotate(
            measurement, program, dtype
        ):
            self._state_count = 3 * measurement.outcome_count  # With the inputs and the tables.
        self._runners: dict[int, CpuSimulationRunner] = {}  # By tile size.
        self._batch_runners: dict[int, CpuSimulationRunner] = {}  # The same, by batch size.

    def estimate_bytes(self, batch_size: int, backward: bool) -> int:
        """Return the memory that a pass allocates, or 0 if that is too little to check."""
        result_size = 0 if backward else batch_size * self._width
        if (result_size + self._state_count) * 64 <= MEMORY_CHECK_THRESHOLD:
            return 0
        # Each thread holds a tile's levels, and their cotangents with padding or their tables.
        tile_size = select_tile_size(self._measurement, self._dtype, batch_size)
        thread_count = min(-(-batch_size // tile_size), torch.get_num_threads())
        level_size = 2 * tile_size * self._state_count
        return (result_size + 2 * thread_count * level_size) * self._dtype.itemsize

    def forward(self, rows: Tensor, weights: Tensor) -> Tensor:
        """See `CpuSimulationRunner.forward`."""
        batch_size = rows.shape[0]
        runner = self._batch_runners.get(batch_size) or self._select_runner(batch_size)
        return runner.forward(rows, weights)

    def backward(self, gradient: Tensor, rows: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """See `CpuSimulationRunner.backward`."""
        batch_size = rows.shape[0]
        runner = self._batch_runners.get(batch_size) or self._select_runner(batch_size)
        return runner.backward(gradient, rows, weights)

    def _select_runner(self, batch_size: int) -> CpuSimulationRunner:
        tile_size = select_tile_size(self._measurement, self._dtype, batch_size)
        if tile_size not in self._runners:
            self._runners[tile_size] = CpuSimulationRunner(
                self._program, self._measurement, self._dtype, tile_size
            )
        if len(self._batch_runners) >= MAX_CACHED_BATCH_SIZES:
            self._batch_runners.clear()
        self._batch_runners[batch_size] = self._runners[tile_size]
        return self._runners[tile_size]


class CpuBackend:
    """The kernels for CPU tensors. `Backend` documents each member."""

    create_simulation_runner = CpuTileDispatcher
    create_permanent_runner = CpuPermanentRunner
    create_fidelity_runner = CpuFidelityRunner
    unrank_states = staticmethod(random.unrank_states)

    def create_sampler(
        self,
        columns: Tensor,
        input_counts: IntArray,
        shots: int,
        counts: Tensor,
        generator: torch.Generator | None,
    ) -> CpuCliffordSampler:
        key = random.draw_stream_key(generator)
        return CpuCliffordSampler(columns.numpy(), input_counts, counts, key)

    def draw_indices(
        self, cumulative: Tensor, shots: int, generator: torch.Generator | None
    ) -> Tensor:
        return random.draw_indices(cumulative, shots, random.draw_stream_key(generator))

    def allocate_counts(self, shots: int, mode_count: int, device: torch.device) -> Tensor:
        return random.allocate_integers(shots, mode_count)
