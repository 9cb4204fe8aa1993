"""Execution on a remote computer, within a budget and a timeout, paying for no row twice."""

import sys
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any, cast

from lightloom._errors import RunError, escape_controls
from lightloom.interop._budget import Budget, Usage
from lightloom.interop._jobs import Batch, read_counts
from lightloom.interop._journal import Journal, JournalSession, RemoteJob
from lightloom.interop._perceval import (
    fetch_free_job_slots,
    get_communication_layer,
    import_perceval,
    is_session_missing,
)
from lightloom.interop._retries import Backoff, RequestFailure
from lightloom.nn.hardware import DetectionCounts


class RemoteExecutor:
    """Serves rows from a journal, and submits those that it lacks."""

    def __init__(self, budget: Budget, journal: Journal, timeout: float) -> None:
        self.journal = journal
        self._budget = budget
        self._timeout = timeout
        self._request_counts: Counter[bytes] = Counter()

    @property
    def usage(self) -> Usage:
        return self.journal.read_usage()

    def execute(self, batch: Batch) -> list[DetectionCounts]:
        """The k-th request for a row gets its k-th stored result, so repeats are independent."""
        computer = batch.target.computer
        with self.journal.open_session() as session:
            # If this call fails, the next restarts from the first results, as a new process does.
            request_counts = self._request_counts
            self._request_counts = Counter()
            keys = []
            for digest in batch.compute_digests(_describe_platform(computer)):
                keys.append(digest + request_counts[digest].to_bytes(8))
                request_counts[digest] += 1

            stored = [session.find_row(key) for key in keys]
            pending_jobs = list(dict.fromkeys(job for job in stored if isinstance(job, RemoteJob)))
            for job in pending_jobs:
                if job.id is None:
                    raise _create_unknown_job_error(job, computer.name, "was interrupted")
            new_jobs = batch.split_into_jobs(row for row, item in enumerate(stored) if item is None)
            if new_jobs:
                self._budget.check(session.read_usage(), batch.compute_usage(new_jobs))
            _JobScheduler(batch, session, keys, self._timeout).run(new_jobs, pending_jobs)
            self._request_counts = request_counts
            return [cast(DetectionCounts, session.find_row(key)) for key in keys]


class _JobScheduler:
    """Submits and polls the jobs of one batch, recording every step in the journal."""

    def __init__(
        self, batch: Batch, session: JournalSession, keys: Sequence[bytes], timeout: float
    ) -> None:
        self._batch = batch
        self._session = session
        self._keys = keys
        self._computer = batch.target.computer
        self._client = get_communication_layer(self._computer)
        self._backoff = Backoff(self._computer.name, timeout)

    def run(self, new_jobs: Sequence[Sequence[int]], pending_jobs: list[RemoteJob]) -> None:
        """Return once every row has a result in the journal."""
        if new_jobs and is_session_missing(self._client):
            raise RunError(
                f"{self._computer.name} accepts jobs only in a session, and nothing was sent: "
                "call the layer inside `with remote.acquire():`, where remote is the RemoteComputer"
            )
        backoff = self._backoff
        unsent_jobs = deque(new_jobs)
        while True:
            while unsent_jobs and backoff.retry(fetch_free_job_slots, self._client) > 0:
                pending_jobs.append(backoff.retry(self._submit_job, unsent_jobs.popleft()))
                backoff.reset_delay()
            pending_jobs = self._poll_jobs(pending_jobs)
            if pending_jobs:
                backoff.wait(f"{_describe_job(pending_jobs[0])} is not done")
            elif unsent_jobs:
                backoff.wait("its queue is full")
            else:
                return

    def _submit_job(self, rows: Sequence[int]) -> RemoteJob:
        batch = self._batch
        computation = batch.build_computation(rows, "sample_count")
        keys = [self._keys[row] for row in rows]
        job = self._session.add_job(keys, batch.get_mode_count(rows[0]), batch.shots)
        computation.job_name = job.name
        outer_error = sys.exception()
        try:
            job_id = self._client.send(self._computer.prepare_payload(computation))
        except Exception as error:
            failure = RequestFailure(error, outer_error)
            if not failure.is_definite:
                event = f"failed ({failure.describe()})"
                raise _create_unknown_job_error(job, self._computer.name, event) from error
            self._session.remove_job(job, batch.shots)
            raise
        return self._session.set_job_id(job, job_id)

    def _poll_jobs(self, jobs: Sequence[RemoteJob]) -> list[RemoteJob]:
        """Store the results of the jobs that have ended, and return the other jobs."""
        pending_jobs = []
        problems = []
        for job in jobs:
            # None if Perceval ignored an error that it takes to be transient.
            status = self._backoff.retry(self._client.get_job_status, job.id)
            if status is None or not status.completed:
                pending_jobs.append(job)
                continue
            results = self._fetch_results(job, status)
            self._session.finish_job(job, results)
            if sum(counts is not None for counts in results) < job.row_count:
                problems.append(self._describe_problem(job, status))
        if problems:
            raise RunError(f"{problems[0]}. Run again to send only the rows that are missing")
        return pending_jobs

    def _fetch_results(self, job: RemoteJob, status: Any) -> list[DetectionCounts | None]:
        """Return the results of the job's first rows, with None for a row that is incomplete."""
        try:
            response = self._backoff.retry(self._client.get_results, job.id)
        except (KeyError, TypeError):  # How Perceval reports a job that has no results.
            return []
        except (RunError, TimeoutError):
            raise
        except Exception:
            if status.success:  # The results are paid for, and a rerun may get them.
                raise
            return []
        entries = response.get("results_list") or []
        # A job that was stopped has run its first rows. If any other job returns too few, nothing
        # identifies the missing rows.
        if len(entries) > job.row_count or (len(entries) < job.row_count and not status.failed):
            return []
        results = [read_counts(entry, job.mode_count) for entry in entries]
        if not status.failed:
            return results
        return [
            counts if counts and counts.shots.sum() >= self._batch.shots else None
            for counts in results
        ]

    def _describe_problem(self, job: RemoteJob, status: Any) -> str:
        if status.canceled:
            event = "was cancelled"
        elif status.failed:
            event = "failed"
        else:
            event = "gave no result for some rows"
        reason = f" ({escape_controls(status.stop_message)})" if status.stop_message else ""
        return f"{_describe_job(job)} on {self._computer.name} {event}{reason}"


def _describe_platform(computer: Any) -> str:
    """Serialize the name and the user's settings for a row's key. The calibration is left out."""
    pcvl = import_perceval()
    payload = computer.prepare_payload(None)
    mitigations, noise, parameters = pcvl.PayloadGenerator.read_configuration_from_payload(payload)
    if mitigations != computer.mitigations:
        raise ValueError(
            f"{computer.name} must apply its mitigations itself: "
            "local ones would send jobs that bypass the budget and the journal"
        )
    archive = pcvl.serialization.OutputArchive()
    settings = [computer.name, mitigations, noise, parameters]
    pcvl.serialization.Serialization.serialize(settings, archive)
    return str(archive.to_text())


def _describe_job(job: RemoteJob) -> str:
    return f"the job {job.name} (id {job.id})"


def _create_unknown_job_error(job: RemoteJob, platform_name: str, event: str) -> RunError:
    return RunError(
        f"the submission of the job {job.name} {event}, so it may exist and be billed. Look for "
        f"that name on {platform_name}, then call settle({job.name!r}, its id or None) on the "
        "computer"
    )
