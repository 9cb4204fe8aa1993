"""Which tensors the Triton kernels serve, and constants that are cached on each device."""

import os
from collections.abc import Sequence
from functools import lru_cache
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor

from lightloom._devices import CPU as CPU
from lightloom.backends.torch_compat import are_transforms_active, is_jit_tracing

_REAL_DTYPES = {torch.complex64: torch.float32, torch.complex128: torch.float64}

# TRITON_INTERPRET is ignored, so CPU tensors always use the CPU kernels.
_TRITON_DEVICE = (
    "cuda" if find_spec("triton") and os.environ.get("LIGHTLOOM_TRITON") != "0" else None
)
_CAPTURED: set[object] = set()


def uses_triton(tensor: Tensor) -> bool:
    """Return whether the Triton kernels serve `tensor`."""
    return ("cpu" if tensor.is_cpu else tensor.device.type) == _TRITON_DEVICE


def select_float64_device(tensor: Tensor) -> torch.device:
    """Return the device for small float64 tables: the tensor's GPU, or else the CPU.

    Other devices may lack float64.
    """
    return tensor.device if uses_triton(tensor) else CPU


def is_capturing(device: torch.device) -> bool:
    """Return whether a CUDA graph is being captured, which forbids host synchronisation."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def retain_for_cuda_graph[T](tables: T, device: torch.device) -> T:
    """Return `tables`, and keep them alive if a CUDA graph is recording their addresses."""
    if not torch.compiler.is_compiling() and is_capturing(device):
        _CAPTURED.add(tables)
    return tables


class DeviceConstant:
    """A read-only table that is copied once to each device, since each copy synchronises."""

    def __init__(self, table: np.ndarray | Tensor) -> None:
        self._table = table if isinstance(table, Tensor) else torch.from_numpy(table)
        self._copies: dict[tuple[torch.device, torch.dtype | None], Tensor] = {}

    def on(self, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
        """Return the table on `device`. The caller must not modify it."""
        if (device, dtype) not in self._copies:
            if _are_new_tensors_wrapped():
                return self._table.to(device, dtype)
            with torch.inference_mode(False):
                self._copies[device, dtype] = self._table.to(device, dtype)
        return retain_for_cuda_graph(self, device)._copies[device, dtype]

    def like(self, values: Tensor) -> Tensor:
        """Return a real table on the device and in the precision of real or complex `values`."""
        return self.on(values.device, get_real_dtype(values))


def get_real_dtype(values: Tensor) -> torch.dtype:
    """Return `values.real.dtype` without creating views, which are slow under `torch.func`."""
    return _REAL_DTYPES.get(values.dtype, values.dtype)


def get_constant(
    numbers: float | Sequence[float], device: torch.device, dtype: torch.dtype = torch.int64
) -> Tensor:
    """Return a few numbers as a cached, read-only tensor on `device`.

    Indexing by a list would copy the list to the device on every call.
    """
    if device == CPU or _are_new_tensors_wrapped():
        return torch.tensor(numbers, dtype=dtype, device=device)
    key = numbers if isinstance(numbers, int | float) else tuple(numbers)
    return _get_device_constant(key, dtype).on(device)


@lru_cache(maxsize=1024)
def _get_device_constant(numbers: float | tuple[float, ...], dtype: torch.dtype) -> DeviceConstant:
    return DeviceConstant(torch.tensor(numbers, dtype=dtype, device=CPU))


def _are_new_tensors_wrapped() -> bool:
    """Return whether a new tensor would belong to a graph or a transform, and be uncacheable."""
    return torch.compiler.is_compiling() or are_transforms_active() or is_jit_tracing()
