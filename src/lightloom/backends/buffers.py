"""Host memory for the results and workspaces of the CPU kernels.

The page faults of a new buffer can cost more than the simulation that fills it, so large buffers
are reused.
"""

import ctypes
import threading
import weakref
from collections import deque
from typing import Any

import numpy as np
import torch

_MAX_CACHED_BYTES = 256 << 20
_MIN_RECYCLED_BYTES = 256 << 10
_CACHE_LINE_BYTES = 64


class Workspace:
    """Scratch memory that starts on a cache line. It is valid while this object is alive.

    Attributes:
        buffer: The bytes.
        content_key: What its previous user passed to `release_workspace`.
    """

    def __init__(self, byte_count: int) -> None:
        array = _allocate_aligned(byte_count)
        self.buffer = array.data
        self.byte_count = byte_count
        self.address: int = array.ctypes.data
        self.content_key: Any = None


class _ThreadCache(threading.local):
    workspace: Workspace | None = None


_thread_cache = _ThreadCache()
_free_buffers: deque[np.ndarray] = deque(maxlen=2)


def _allocate_aligned(byte_count: int) -> np.ndarray:
    # NumPy, unlike PyTorch, requests huge pages.
    buffer = np.empty(byte_count + _CACHE_LINE_BYTES, np.uint8)
    return buffer[-buffer.ctypes.data % _CACHE_LINE_BYTES :][:byte_count]


def get_array_address(array: np.ndarray) -> int:
    """Return `array.ctypes.data`, in a quarter of its time for most arrays."""
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))
    except (TypeError, ValueError):  # The array is read-only, strided or empty.
        return int(array.ctypes.data)


def allocate_matrix(row_count: int, column_count: int, dtype: torch.dtype) -> torch.Tensor:
    """Return an uninitialised CPU matrix, in the buffer of a freed one if that has its size."""
    byte_count = row_count * column_count * dtype.itemsize
    if byte_count < _MIN_RECYCLED_BYTES:
        return torch.empty(row_count, column_count, dtype=dtype, device="cpu")
    try:
        while len(buffer := _free_buffers.pop()) != byte_count:
            pass
    except IndexError:
        buffer = _allocate_aligned(byte_count)
    kind = "f" if dtype.is_floating_point else "i"
    matrix = np.ndarray((row_count, column_count), f"{kind}{dtype.itemsize}", buffer)
    if byte_count <= _MAX_CACHED_BYTES:
        # The tensor's storage references `matrix` until the storage is freed.
        weakref.finalize(matrix, _free_buffers.append, buffer)
    return torch.from_numpy(matrix)


def acquire_workspace(byte_count: int) -> Workspace:
    """Take this thread's cached workspace if it has `byte_count` bytes, or allocate another.

    The caller has exclusive use of it, even against a signal handler that runs kernels.
    """
    workspace = _thread_cache.workspace
    _thread_cache.workspace = None
    if workspace is None or workspace.byte_count < byte_count:
        return Workspace(byte_count)
    return workspace


def release_workspace(workspace: Workspace, content_key: object = None) -> None:
    """Cache a workspace for this thread's next call.

    Do not call this after an interrupted launch, whose workers may still be using the memory.
    A `content_key` lets the next user recognise the contents, and reuse them.
    """
    workspace.content_key = content_key
    if workspace.byte_count <= _MAX_CACHED_BYTES:
        _thread_cache.workspace = workspace


def clear_buffer_caches() -> None:
    """Free the recycled result buffers and this thread's cached workspace."""
    _free_buffers.clear()
    _thread_cache.workspace = None


class OffsetAllocator:
    """Assigns consecutive offsets within a buffer that is allocated later."""

    def __init__(self) -> None:
        self.size = 0

    def reserve(self, count: int) -> int:
        """Reserve `count` elements and return the offset of the first."""
        self.size += count
        return self.size - count
