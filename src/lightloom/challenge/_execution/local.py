"""Running jobs in this process or in local worker processes.

loky starts the workers because, unlike `multiprocessing`, it needs no `__main__` guard in the
user's script and sends the script's own functions by value.
"""

import math
import os
import threading
import time
from collections import deque
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from typing import Any

import psutil

from lightloom._devices import CPU
from lightloom.backends.memory import get_free_bytes
from lightloom.challenge._execution.protocol import Job, JobFailure, JobResults, call_job_function
from lightloom.data import Dataset

_BASE_BYTES_PER_PROCESS = 2 << 30
_DATASET_COPIES_PER_PROCESS = 10
_PARENT_POLL_SECONDS = 0.2
# By default glibc returns every large tensor's memory to the system, and a CNN spends a third of
# its time on page faults.
_MALLOC_ENVIRONMENT = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def select_process_count(dataset: Dataset) -> int:
    """Return one process for each core, as far as free memory allows."""
    import loky

    dataset_bytes = dataset.train.images.nbytes + dataset.test.images.nbytes
    process_bytes = _BASE_BYTES_PER_PROCESS + _DATASET_COPIES_PER_PROCESS * dataset_bytes
    return max(1, min(int(loky.cpu_count()), get_free_bytes(CPU) // process_bytes))


def run_locally[JobType: Job](
    dataset: Dataset, pending_jobs: deque[JobType], process_count: int
) -> JobResults[JobType]:
    """Run the jobs in `process_count` worker processes, or in this process if that count is 1."""
    if process_count > 1:
        yield from _run_in_workers(dataset, pending_jobs, process_count)
    while pending_jobs:
        job = pending_jobs.popleft()
        yield job, call_job_function(job.build_function(), dataset)


def _run_in_workers[JobType: Job](
    dataset: Dataset, pending_jobs: deque[JobType], process_count: int
) -> JobResults[JobType]:
    import loky

    busy_count = max(1, min(process_count, len(pending_jobs)))
    thread_count = max(1, loky.cpu_count() // busy_count)
    # Each worker has an executor of its own, because a worker that dies breaks its whole executor.
    idle_workers: list[Any] = []
    running: dict[Future[Any], tuple[JobType, Any]] = {}
    try:
        while pending_jobs or running:
            while pending_jobs and len(running) < process_count:
                job = pending_jobs.popleft()
                function = job.build_function()
                worker = idle_workers.pop() if idle_workers else _start_worker(thread_count)
                running[worker.submit(call_job_function, function, dataset)] = (job, worker)
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                job, worker = running.pop(future)
                error = future.exception()
                if isinstance(error, loky.BrokenProcessPool):
                    yield job, _describe_broken_worker(error)
                    continue
                idle_workers.append(worker)
                yield job, future.result() if error is None else JobFailure.from_exception(error)
    finally:
        for worker in [*idle_workers, *(worker for _, worker in running.values())]:
            worker.shutdown(kill_workers=True)


def _describe_broken_worker(error: Exception) -> JobFailure:
    # A job that fails to unpickle breaks the executor too, with the traceback as the cause.
    if error.__cause__ is None:
        return JobFailure("its process was killed, perhaps for lack of memory")
    last_line = str(error.__cause__).strip('"\n').splitlines()[-1]
    return JobFailure(f"its process could not load the job: {last_line}")


def _start_worker(thread_count: int) -> Any:
    import loky

    environment = _MALLOC_ENVIRONMENT | dict.fromkeys(_THREAD_VARIABLES, str(thread_count))
    return loky.ProcessPoolExecutor(
        1, initializer=_initialize_worker, initargs=(os.getpid(),), env=environment
    )


def _initialize_worker(parent_pid: int) -> None:
    _disable_leak_restarts()
    threading.Thread(target=_exit_with_parent, args=(parent_pid,), daemon=True).start()


def _disable_leak_restarts() -> None:
    """Stop loky from restarting a worker that grew by 300 MB, which would drop cached features.

    This is the only use of a private name of loky. If that name changes, workers restart again.
    """
    with suppress(ImportError):
        from loky import process_executor

        process_executor._MAX_MEMORY_LEAK_SIZE = math.inf


def _exit_with_parent(parent_pid: int) -> None:
    """Exit this process when the parent dies. On Windows, `os.getppid` never changes."""
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(parent_pid)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_PARENT_POLL_SECONDS)
    os._exit(1)
