"""Launching a kernel on several threads, and cancelling it when a signal handler raises.

**Threads.** A second thread pool would compete for the cores with PyTorch's spinning OpenMP
workers, so kernels run on that team. Without OpenMP, or after a fork has invalidated the team, they
run on Python threads; kernels do not hold the GIL. Every thread calls the kernel with the same job
and claims tasks through atomic counters, so any number of threads completes a job.

**Cancellation.** Python runs signal handlers on the main thread between bytecodes, so a blocking
launch delays Ctrl-C. Each launch therefore has a cost estimate. A short launch blocks. A long one
runs on a background thread, with an OpenMP team of its own, while the main thread waits in Python.
If a handler raises, the main thread sets the job's `cancelled` field, which kernels poll with
`is_cancelled`. No handler is replaced, and a handler that returns does not affect the result.
"""

import ctypes
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from llvmlite import ir
from numba import types

from lightloom.backends.buffers import Workspace, acquire_workspace
from lightloom.backends.cpu.background import BackgroundCall, is_main_thread
from lightloom.backends.cpu.simd.kernel import subroutine
from lightloom.backends.cpu.simd.language import (
    COMPLEX_VECTOR_BYTES,
    INT32,
    INT64,
    Pointer,
    Record,
    define_intrinsic,
)
from lightloom.backends.cpu.simd.records import get_record_layout

# Costs count the time of one vector multiply-add. This is the approximate peak rate of one core.
COST_PER_SECOND = 6e9
# The cost of reading or writing one vector of a tensor that is larger than the caches.
TRANSFER_COST = 32
# About 45 ms at the peak rate: starting a thread then costs under 1%, and a launch that is twenty
# times slower than its estimate still returns within a second.
MAX_BLOCKING_COST = 1 << 28

# The indices of the int64 counters at the start of a workspace.
WORKER_COUNTER = 0
TASK_COUNTER = 1
FINISHED_TASK_COUNTER = 2
_ZERO_COUNTERS = bytes(24)


class KernelJob(Record):
    """The base of every record that is passed to `launch_kernel`."""

    cancelled: int  # The only field that changes during a launch. Read it with `is_cancelled`.


@define_intrinsic(lambda job: types.boolean)
def is_cancelled(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """`is_cancelled(job)` tells whether the kernel should return without completing its results."""
    return builder.icmp_signed("!=", builder.load_atomic(values[0], "monotonic", 8), INT64(0))


@define_intrinsic(lambda counter: types.int64)
def atomic_fetch_increment(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """`atomic_fetch_increment(counter)` increments a shared int64 and returns its old value.

    A thread then sees whatever other threads wrote before their earlier increments.
    """
    return builder.atomic_rmw("add", values[0], INT64(1), "acq_rel")


@define_intrinsic(lambda address: types.int64)
def _call_integer_function(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """`_call_integer_function(address)` calls a C function of type `int (void)`."""
    function = builder.inttoptr(values[0], ir.FunctionType(INT32, []).as_pointer())
    return builder.sext(builder.call(function, []), INT64)


@subroutine
def get_worker_index(thread_index_function: int, counters: Pointer[int]) -> int:
    """Return a distinct index in each thread of a launch, one of which is 0.

    With the result of `get_thread_index_function`, a thread has the same index in every launch,
    and so finds its scratch memory in its core's cache.
    """
    if thread_index_function:
        index: int = _call_integer_function(thread_index_function)
    else:
        index = atomic_fetch_increment(counters + WORKER_COUNTER)
    return index


def get_thread_index_function() -> int:
    """Return the address of `omp_get_thread_num` if OpenMP runs the workers, or else 0."""
    return _thread_index_function if _openmp_parallel is not None else 0


def get_job_packer(job_class: type) -> Callable[..., bytes]:
    """Return a function that packs the fields that `job_class` adds to `KernelJob`, in order."""
    return partial(get_record_layout(job_class).pack, False)


def acquire_job_workspace(vector_count: int) -> Workspace:
    """Acquire one complex vector for the counters, which are reset, and `vector_count` more."""
    workspace = acquire_workspace((1 + vector_count) * COMPLEX_VECTOR_BYTES)
    reset_counters(workspace)
    return workspace


def reset_counters(workspace: Workspace) -> None:
    """Set the counters to zero."""
    workspace.buffer[: len(_ZERO_COUNTERS)] = _ZERO_COUNTERS


def read_counter(workspace: Workspace, index: int) -> int:
    """Return the current value of a counter. A kernel may be running."""
    return workspace.buffer[: len(_ZERO_COUNTERS)].cast("q")[index]


def _find_openmp_functions() -> tuple[Callable[..., None] | None, int]:
    """Return `GOMP_parallel` and the address of `omp_get_thread_num` from PyTorch's OpenMP runtime.

    Without such a runtime, they are None and 0.
    """
    directory = Path(torch.__file__).parent / "lib"
    # System packages install the library elsewhere; the bare name finds the loaded copy.
    for path in (
        directory / "libtorch_cpu.so",
        directory / "libtorch_cpu.dylib",
        "libtorch_cpu.so",
    ):
        try:
            library = ctypes.CDLL(os.fspath(path))
            function = library.GOMP_parallel
            address = ctypes.cast(library.omp_get_thread_num, ctypes.c_void_p).value
        except (OSError, AttributeError):
            continue
        function.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint]
        function.restype = None
        return function, address or 0
    return None, 0


def _disable_openmp() -> None:
    global _openmp_parallel
    _openmp_parallel = None


_openmp_parallel, _thread_index_function = _find_openmp_functions()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disable_openmp)

_get_c_function = cache(ctypes.CFUNCTYPE(None, ctypes.c_char_p))


def launch_kernel(address: int, job: Any, worker_count: int, cost: float) -> None:
    """Run a kernel and wait until it returns.

    Args:
        address: The address of a kernel whose only parameter is a `KernelJob`.
        job: The packed job. The caller's local variables must keep alive all that it points to.
        worker_count: The number of threads that have work. More may call the kernel.
        cost: The estimated duration of the launch, in vector multiply-adds.

    Raises:
        BaseException: Whatever a signal handler raises, such as `KeyboardInterrupt`. The results
            of the kernel are then incomplete.
    """
    if cost > MAX_BLOCKING_COST and is_main_thread():
        _launch_in_background(address, job, worker_count)
    elif worker_count == 1:
        _get_c_function(address)(job)
    elif _openmp_parallel is not None:
        # Always the whole team: for a smaller one, OpenMP ends threads that it must later restart.
        _openmp_parallel(address, job, torch.get_num_threads(), 0)
    else:
        with ThreadPoolExecutor(worker_count) as executor:
            list(executor.map(_get_c_function(address), [job] * worker_count))


def _launch_in_background(address: int, job: bytes, worker_count: int) -> None:
    """Run the kernel to its end, or cancel it and raise the exception of a signal handler."""
    mutable_job = ctypes.create_string_buffer(job, len(job))
    launch = partial(launch_kernel, address, mutable_job, worker_count, 0)
    call = BackgroundCall(launch, "lightloom-kernel")
    try:
        call.start_and_wait()
    finally:
        mutable_job[0] = b"\x01"  # `KernelJob.cancelled`
        call.join()
