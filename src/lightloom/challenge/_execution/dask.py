"""Running jobs on a Dask cluster.

This module, not the scheduler, assigns jobs to workers. A worker's Lightloom version is checked
before its first job, and it never runs two at once: they would share PyTorch's random generator.
"""

import asyncio
import pickle
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from typing import Any

from lightloom._errors import RunError
from lightloom.challenge._execution.protocol import (
    Job,
    JobFailure,
    JobFunction,
    JobResults,
    call_job_function,
    call_single_threaded,
)
from lightloom.data import Dataset

CONNECT_TIMEOUT_SECONDS = 10.0
_REPLY_TIMEOUT_SECONDS = 60.0
# No future completes when a worker joins, so the list of workers is read at least this often.
_REFRESH_SECONDS = 1.0
_MAX_ATTEMPTS = 3
# Held on the worker, which several clients may use.
_JOB_LOCK = threading.Lock()


def connect_client(address: str) -> Any:
    """Return a `distributed.Client` of the scheduler at `address`, or raise `RunError`."""
    try:
        from distributed import Client
    except ImportError:
        raise RunError(
            "a scheduler needs Lightloom's cluster extra: pip install '.[cluster]' in its clone"
        ) from None
    try:
        # A client would wait forever for a server that accepts the connection but never replies.
        # The probe needs a thread, because a notebook's own thread already runs an event loop.
        with ThreadPoolExecutor(1) as thread:
            server_type = thread.submit(asyncio.run, _fetch_server_type(address)).result()
        if server_type == "Scheduler":
            return Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except Exception as error:
        cause = f": {error}" if isinstance(error, ValueError | TypeError | ImportError) else ""
        raise RunError(f"no Dask scheduler answers at {address}{cause}") from None
    raise RunError(f"{address} is a Dask {server_type.lower()}, not a scheduler")


async def _fetch_server_type(address: str) -> str:
    from distributed import Security, rpc

    async with rpc(address, connection_args=Security().get_connection_args("client")) as server:
        identity = await asyncio.wait_for(server.identity(), CONNECT_TIMEOUT_SECONDS)
    return str(identity["type"])


def run_on_cluster[JobType: Job](
    dataset: Dataset, pending_jobs: deque[JobType], client: Any, on_note: Callable[[str], None]
) -> JobResults[JobType]:
    """Run the jobs on the client's workers. A job whose worker is lost restarts on another."""
    pool = _DaskWorkerPool[JobType](client, pickle.dumps(dataset), on_note)
    attempt_counts: Counter[int] = Counter()
    while pending_jobs or pool.running:
        pool.refresh_workers()
        while pending_jobs and (address := pool.find_idle_worker()):
            pool.submit_job(pending_jobs.popleft(), address)
        pool.wait_for_completion(needs_workers=bool(pending_jobs))
        for job, result in pool.collect_results():
            if isinstance(result, _WorkerLost):
                attempt_counts[id(job)] += 1
                if attempt_counts[id(job)] < _MAX_ATTEMPTS:
                    on_note(f"Lost the worker at {result.address}; its run starts again")
                    pending_jobs.appendleft(job)
                    continue
                result = JobFailure(
                    f"its worker was lost {_MAX_ATTEMPTS} times, perhaps for lack of memory"
                )
            del attempt_counts[id(job)]
            yield job, result


@dataclass(frozen=True)
class _WorkerLost:
    address: str


class _DaskWorkerPool[JobType: Job]:
    """The state of a cluster's workers. Every dictionary is keyed by the worker's address.

    A worker moves from `version_checks` to either `rejections` or `dataset_futures`.
    """

    def __init__(self, client: Any, pickled_dataset: bytes, on_note: Callable[[str], None]) -> None:
        self.client = client
        self.scheduler_address = client.scheduler.address
        self.pickled_dataset = pickled_dataset
        self.on_note = on_note
        self.addresses: set[str] = set()
        self.version_checks: dict[str, Any] = {}
        self.rejections: dict[str, str] = {}
        self.dataset_futures: dict[str, Any] = {}
        self.running: dict[str, tuple[JobType, Any]] = {}
        self.was_empty = False

    def refresh_workers(self) -> None:
        """Forget the workers that have left, and start a version check on each new one."""
        self.addresses = self._fetch_addresses()
        states = (self.version_checks, self.rejections, self.dataset_futures)
        for state in states:
            for address in state.keys() - self.addresses:
                del state[address]
        if self.addresses and self.addresses == self.rejections.keys():
            raise RunError(next(iter(self.rejections.values())))
        if not self.addresses and not self.was_empty:
            self.on_note(f"Waiting for workers: the cluster at {self.scheduler_address} has none")
        self.was_empty = not self.addresses
        for address in self.addresses.difference(*states):
            self.version_checks[address] = self.client.submit(
                version, "lightloom", workers=[address], pure=False
            )

    def find_idle_worker(self) -> str | None:
        """Prefer a worker that has the data set, so that it is sent only where it is needed."""
        if idle_addresses := self.dataset_futures.keys() - self.running.keys():
            return min(idle_addresses)
        for address in sorted(self.version_checks.keys() - self.running.keys()):
            if self.version_checks[address].done() and self._admit_worker(address):
                return address
        return None

    def submit_job(self, job: JobType, address: str) -> None:
        import cloudpickle

        # A local function is pickled by value, and its arguments are bytes, so the scheduler
        # needs no Lightloom.
        def call_pickled(pickled_function: bytes, pickled_dataset: bytes) -> object:
            try:
                return pickle.loads(pickled_function)(pickle.loads(pickled_dataset))
            except Exception as error:
                return error

        pickled_function = cloudpickle.dumps(partial(_call_exclusively, job.build_function()))
        future = self.client.submit(
            call_pickled,
            pickled_function,
            self.dataset_futures[address],
            workers=[address],
            pure=False,
        )
        self.running[address] = (job, future)

    def wait_for_completion(self, needs_workers: bool) -> None:
        """Block until a job ends, or a version check if `needs_workers`, or a refresh is due."""
        from distributed import as_completed

        futures = [future for _, future in self.running.values()]
        if needs_workers:
            futures += self.version_checks.values()
        if not futures:
            time.sleep(_REFRESH_SECONDS)
            return
        with suppress(TimeoutError):
            next(as_completed(futures, loop=self.client.loop, timeout=_REFRESH_SECONDS))

    def collect_results(self) -> Iterator[tuple[JobType, object]]:
        """Yield each job that has ended, with its result or `_WorkerLost`."""
        for address, (job, future) in list(self.running.items()):
            if future.done() or address not in self.addresses:
                del self.running[address]
                yield job, self._fetch_result(address, future)

    def _fetch_result(self, address: str, future: Any) -> object:
        if future.status == "finished":
            with suppress(OSError, CancelledError):
                result = future.result(_REPLY_TIMEOUT_SECONDS)
                # An exception means that the worker could not unpickle the job.
                is_error = isinstance(result, Exception)
                return JobFailure.from_exception(result) if is_error else result
        self.dataset_futures.pop(address, None)
        self.refresh_workers()  # This raises if it is the scheduler that was lost.
        return _WorkerLost(address)

    def _fetch_addresses(self) -> set[str]:
        with suppress(OSError):
            if self.client.status == "running":
                return set(self.client.nthreads(callback_timeout=_REPLY_TIMEOUT_SECONDS))
        raise RunError(
            f"lost the Dask scheduler at {self.scheduler_address}; the finished runs are saved"
        )

    def _admit_worker(self, address: str) -> bool:
        """Read a finished version check, and send the data set if the versions match."""
        check = self.version_checks.pop(address)
        expected = f"Lightloom {version('lightloom')}"
        try:
            actual = "no Lightloom"
            if check.status != "error":
                actual = f"Lightloom {check.result(CONNECT_TIMEOUT_SECONDS)}"
            if actual == expected:
                self.dataset_futures[address] = self.client.scatter(
                    self.pickled_dataset, [address], hash=False, timeout=CONNECT_TIMEOUT_SECONDS
                )
                return True
        except (OSError, CancelledError):
            return False  # If the worker is still there, the next refresh checks it again.
        self.rejections[address] = f"the worker at {address} has {actual}, but this is {expected}"
        self.on_note(f"Refused: {self.rejections[address]}")
        return False


def _call_exclusively(function: JobFunction[object], dataset: Dataset) -> object:
    with _JOB_LOCK:
        return call_job_function(partial(call_single_threaded, function), dataset)
