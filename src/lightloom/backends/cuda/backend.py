"""The CUDA back end: the `Backend` protocol on Triton kernels."""

import torch
from torch import Tensor

from lightloom.backends.cuda import sampling
from lightloom.backends.cuda.fidelities import CudaFidelityRunner
from lightloom.backends.cuda.permanents import CudaPermanentRunner
from lightloom.backends.cuda.runner import CudaRunner
from lightloom.backends.glynn import Glynn


class CudaBackend:
    create_simulation_runner = CudaRunner
    create_fidelity_runner = CudaFidelityRunner
    create_sampler = sampling.CudaCliffordSampler
    unrank_states = staticmethod(sampling.unrank_states)

    def create_permanent_runner(self, glynn: Glynn, dtype: torch.dtype) -> CudaPermanentRunner:
        return CudaPermanentRunner(glynn)

    def draw_indices(
        self, cumulative: Tensor, shots: int, generator: torch.Generator | None
    ) -> Tensor:
        device_generator = sampling.create_generator(cumulative.device, generator)
        return sampling.draw_indices(cumulative, shots, device_generator)

    def allocate_counts(self, shots: int, mode_count: int, device: torch.device) -> Tensor:
        return torch.empty(shots, mode_count, dtype=torch.int64, device=device)
