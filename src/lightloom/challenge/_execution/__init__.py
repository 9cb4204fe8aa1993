"""Execution of training and scoring jobs, in local processes or on a Dask cluster."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager

from lightloom._devices import CPU, find_device
from lightloom._experiment_io import check_execution_options
from lightloom.challenge._execution import dask, local
from lightloom.challenge._execution.protocol import Job, JobResults
from lightloom.data import Dataset


@contextmanager
def open_executor[JobType: Job](
    dataset: Dataset,
    pending_jobs: deque[JobType],
    process_count: int | None,
    scheduler: str | None,
    device: str,
    on_note: Callable[[str], None],
) -> Iterator[JobResults[JobType]]:
    """Yield an iterator that runs `pending_jobs`, and gives each job with its result as it ends.

    The caller may add to `pending_jobs` before the first result and between two results.
    """
    check_execution_options(process_count, scheduler)
    with ExitStack() as stack:
        if scheduler is None:
            # Each process reserves GPU memory of its own, so a GPU defaults to one process.
            is_cpu = find_device(device) == CPU
            default_count = local.select_process_count(dataset) if is_cpu else 1
            results = local.run_locally(dataset, pending_jobs, process_count or default_count)
        else:
            client = stack.enter_context(closing(dask.connect_client(scheduler)))
            results = dask.run_on_cluster(dataset, pending_jobs, client, on_note)
        yield stack.enter_context(closing(results))
