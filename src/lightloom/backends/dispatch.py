"""The interface of a back end, and the one function that selects it."""

from collections.abc import Hashable
from functools import cache
from typing import Protocol

import torch
from torch import Tensor

from lightloom.backends.cpu.backend import CpuBackend
from lightloom.backends.devices import uses_triton
from lightloom.backends.fock_index import IntArray
from lightloom.backends.glynn import Glynn
from lightloom.backends.measurement import Measurement
from lightloom.backends.program import Program


class Runner(Protocol):
    """A kernel and its adjoint, planned for one dtype. See `Operation` for the shapes."""

    def forward(self, rows: Tensor, shared: Tensor, /) -> Tensor: ...

    def backward(
        self, gradient: Tensor, rows: Tensor, shared: Tensor, /
    ) -> tuple[Tensor, Tensor]: ...


class SimulationRunner(Runner, Protocol):
    def estimate_bytes(self, batch_size: int, backward: bool) -> int:
        """Return the memory that a pass allocates. It may return 0 for a small job."""


class PermanentRunner(Protocol):
    def __call__(self, rows: Tensor, gradient: Tensor | None = None, /) -> Tensor:
        """Return the permanents as pairs or, given their `gradient`, that of the matrices."""


class CliffordSampler(Protocol):
    def fill(self, shot_indices: IntArray, photon_count: int, dtype: torch.dtype, /) -> None:
        """Sample the shots `shot_indices`, each of which has `photon_count` photons."""


class Backend(Hashable, Protocol):
    """The kernels of one device type."""

    def create_simulation_runner(
        self,
        program: Program,
        measurement: Measurement,
        device: torch.device,
        dtype: torch.dtype,
        /,
    ) -> SimulationRunner: ...

    def create_permanent_runner(self, glynn: Glynn, dtype: torch.dtype, /) -> PermanentRunner: ...

    def create_fidelity_runner(
        self, glynn: Glynn, mode_count: int, symmetric: bool, scale: float, dtype: torch.dtype, /
    ) -> Runner: ...

    def create_sampler(
        self,
        columns: Tensor,
        input_counts: IntArray,
        shots: int,
        counts: Tensor,
        generator: torch.Generator | None,
        /,
    ) -> CliffordSampler:
        """Create a sampler that fills `counts`, (batch × shots, m), from (batch, m, c) `columns`.

        `input_counts` is contiguous and broadcasts to (batch, shots, c).
        """

    def draw_indices(
        self, cumulative: Tensor, shots: int, generator: torch.Generator | None, /
    ) -> Tensor:
        """Draw (batch, shots) indices from contiguous float64 cumulative weights."""

    def unrank_states(self, indices: Tensor, mode_count: int, photon_count: int, /) -> Tensor:
        """Return the Fock states with these indices."""

    def allocate_counts(self, shots: int, mode_count: int, device: torch.device, /) -> Tensor:
        """Return an uninitialised int64 tensor shaped (shots, mode_count)."""


CPU_BACKEND: Backend = CpuBackend()


def has_kernels(tensor: Tensor) -> bool:
    """Return whether a back end serves `tensor`. If not, use the reference implementation."""
    return tensor.is_cpu or uses_triton(tensor)


def get_backend(tensor: Tensor) -> Backend:
    """Return the back end of a tensor for which `has_kernels` holds."""
    return _load_cuda_backend() if uses_triton(tensor) else CPU_BACKEND


@cache
def _load_cuda_backend() -> Backend:
    from lightloom.backends.cuda.backend import CudaBackend

    return CudaBackend()
