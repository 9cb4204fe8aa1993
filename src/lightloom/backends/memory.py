"""Refusing a computation that does not fit in memory, before anything is allocated."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from operator import attrgetter

import psutil
import torch

from lightloom.backends.buffers import clear_buffer_caches
from lightloom.backends.cgroups import MemoryLimit, read_cgroup_limits
from lightloom.backends.devices import is_capturing
from lightloom.backends.torch_compat import mark_constant_result

# An allocation below this fraction of a limit is not worth the time of a query.
_UNCHECKED_FRACTION = 1 / 32


def _read_process_limits() -> Iterator[MemoryLimit]:
    """Yield the limits of the cgroups, `ulimit -v` and `ulimit -d`. Only Linux enforces these."""
    if sys.platform != "linux":
        return
    import resource

    yield from read_cgroup_limits()
    for name, usage_field in (("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")):
        soft_limit, _ = resource.getrlimit(getattr(resource, name))
        if soft_limit != resource.RLIM_INFINITY:
            used = getattr(psutil.Process().memory_info(), usage_field)
            yield MemoryLimit(f"the process's {name}", soft_limit, max(soft_limit - used, 0))


def _select_check_threshold() -> int:
    thresholds = [int(limit.total_bytes * _UNCHECKED_FRACTION) for limit in _read_process_limits()]
    return min([256 << 20, *thresholds])


MEMORY_CHECK_THRESHOLD = _select_check_threshold()
"""The largest allocation that is never checked: 256 MiB, or less under a small limit."""


def get_free_bytes(device: torch.device) -> int:
    """Return how many more bytes this process can allocate on `device`."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    available = int(psutil.virtual_memory().available)
    return min([available, *(limit.free_bytes for limit in _read_process_limits())])


# `torch.compile` queries the memory once, while it traces, and keeps its graph whole.
mark_constant_result(get_free_bytes)


def check_memory(size: int, device: torch.device, job: str, advice: str) -> None:
    """Raise an error if an allocation does not fit.

    Args:
        size: The bytes to allocate.
        device: The device that they are allocated on.
        job: The subject of the error message, such as "A batch of 4,096".
        advice: The last sentence of the error message.

    Raises:
        MemoryError: If `size` exceeds the free memory of the device. For host memory, that is the
            least that the system, any enclosing cgroup and the process's resource limits allow.
    """
    if size <= MEMORY_CHECK_THRESHOLD or not _should_query(size, device):
        return
    if size <= get_free_bytes(device):
        return
    clear_buffer_caches()
    if size > (free_bytes := get_free_bytes(device)):
        raise MemoryError(
            f"{job} would need about {_format_bytes(size)}, but {_format_bytes(free_bytes)} is "
            f"free{_describe_binding_limit(device)}. {advice}"
        )


@contextmanager
def allow_if_fits_on_gpu(size: int) -> Iterator[None]:
    """Suppress `MemoryError` if `size` bytes fit in the total memory of any CUDA device.

    A layer is constructed before it is moved to its device, and each call checks again.
    """
    try:
        yield
    except MemoryError:
        if all(size > _get_gpu_capacity(index) for index in range(torch.cuda.device_count())):
            raise


def _get_gpu_capacity(device: torch.device | int) -> int:
    return int(torch.cuda.get_device_properties(device).total_memory)


def _should_query(size: int, device: torch.device) -> bool:
    if device.type == "cuda":  # A GPU processes far more memory in the time of one query.
        return size > _get_gpu_capacity(device) * _UNCHECKED_FRACTION and not is_capturing(device)
    return device.type != "meta"


def _describe_binding_limit(device: torch.device) -> str:
    """Return a phrase that names the limit that leaves less than the system has, if any does."""
    limit = min(_read_process_limits(), key=attrgetter("free_bytes"), default=None)
    if device.type == "cuda" or not limit or limit.free_bytes >= psutil.virtual_memory().available:
        return ""
    return f" under {limit.description} of {_format_bytes(limit.total_bytes)}"


def _format_bytes(size: int) -> str:
    if size < 1e9:
        return f"{size / 1e6:.0f} MB"
    return f"{size / 1e9:,.1f} GB" if size < 1e24 else f"{Decimal(size).scaleb(-9):.1e} GB"
