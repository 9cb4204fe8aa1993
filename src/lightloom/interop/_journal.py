"""The crash-safe SQLite record of a remote computer's jobs and results. It stores no token."""

import sqlite3
import uuid
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import NamedTuple

import filelock
import numpy as np

from lightloom import _io
from lightloom._errors import RunError
from lightloom.interop._budget import Usage
from lightloom.nn.hardware import DetectionCounts

_APPLICATION_ID = 0x4C4C4F4D
_VERSION = 1
# In `rows`, `place` is the row's index in its job, and `shots` is NULL until the result arrives.
_SCHEMA = f"""
BEGIN;
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {_VERSION};
CREATE TABLE jobs (name TEXT PRIMARY KEY, id TEXT, size INTEGER NOT NULL, modes INTEGER NOT NULL);
CREATE TABLE spent (shots INTEGER NOT NULL);
INSERT INTO spent VALUES (0);
CREATE TABLE rows (
    key BLOB PRIMARY KEY, job TEXT NOT NULL, place INTEGER NOT NULL,
    outcomes BLOB, shots BLOB, detected REAL
);
CREATE INDEX rows_by_job ON rows (job, place);
COMMIT;
"""


class RemoteJob(NamedTuple):
    """A row of the `jobs` table. `id` is the platform's, and None until the platform answers."""

    name: str
    id: str | None
    row_count: int
    mode_count: int


class Journal:
    """A journal file, created if it does not exist."""

    def __init__(self, path: _io.PathLike, timeout: float) -> None:
        self.path = _io.expand_path(path).resolve()
        self._timeout = timeout
        with _io.wrap_write_errors(self.path.parent):
            self.path.parent.mkdir(parents=True, exist_ok=True)
        with self._connect("rwc") as database:
            if _is_empty(database):
                with self._lock():  # Another process may be creating the same journal.
                    if _is_empty(database):
                        database.executescript(_SCHEMA)
            query = "SELECT * FROM pragma_application_id, pragma_user_version"
            header = database.execute(query).fetchone()
        if header != (_APPLICATION_ID, _VERSION):
            raise RunError(f"{self.path} is not a journal of version {_VERSION}")

    def read_usage(self) -> Usage:
        with self._connect() as database:
            return JournalSession(database).read_usage()

    @contextmanager
    def open_session(self) -> Iterator["JournalSession"]:
        """Lock the journal, so that two callers cannot both spend the rest of a budget."""
        with self._lock(), self._connect() as database:
            yield JournalSession(database)

    @contextmanager
    def _lock(self) -> Iterator[None]:
        lock = filelock.FileLock(f"{self.path}.lock")
        try:
            lock.acquire(self._timeout)
        except filelock.Timeout:
            raise TimeoutError(
                f"another run has held the journal {self.path} for {self._timeout:g} s"
            ) from None
        try:
            yield
        finally:
            lock.release()

    @contextmanager
    def _connect(self, mode: str = "rw") -> Iterator[sqlite3.Connection]:
        uri = f"{self.path.as_uri()}?mode={mode}"
        try:
            with closing(sqlite3.connect(uri, uri=True)) as database:
                yield database
        except sqlite3.Error as error:
            raise RunError(f"cannot use {self.path} as a journal: {error}") from None


def _is_empty(database: sqlite3.Connection) -> bool:
    return not database.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]


class JournalSession:
    """An open journal. Each method that changes it commits before it returns."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def read_usage(self) -> Usage:
        query = "SELECT (SELECT shots FROM spent), coalesce(sum(size), 0), count(*) FROM jobs"
        return Usage(*self._database.execute(query).fetchone())

    def find_row(self, key: bytes) -> DetectionCounts | RemoteJob | None:
        """Return a row's result, or its pending job, or None if it has not been submitted."""
        query = """
            SELECT outcomes, shots, detected, jobs.* FROM rows JOIN jobs ON name = job WHERE key = ?
        """
        record = self._database.execute(query, [key]).fetchone()
        if record is None:
            return None
        outcome_bytes, shot_bytes, detection_probability, *job_fields = record
        job = RemoteJob(*job_fields)
        if shot_bytes is None:
            return job
        outcomes = np.frombuffer(outcome_bytes, np.uint8).reshape(-1, job.mode_count)
        return DetectionCounts(outcomes, np.frombuffer(shot_bytes, "<i8"), detection_probability)

    def get_job(self, name: str) -> RemoteJob:
        record = self._database.execute("SELECT * FROM jobs WHERE name = ?", [name]).fetchone()
        if record is None:
            raise RunError(f"the journal has no job named {name!r}")
        return RemoteJob(*record)

    def add_job(self, keys: Sequence[bytes], mode_count: int, shots: int) -> RemoteJob:
        """Record and charge a job before it is submitted, so that a crash cannot hide it."""
        job = RemoteJob(f"lightloom-{uuid.uuid4().hex[:16]}", None, len(keys), mode_count)
        rows = [(key, job.name, index) for index, key in enumerate(keys)]
        with self._database as database:
            database.execute("UPDATE spent SET shots = shots + ?", [shots * job.row_count])
            database.execute("INSERT INTO jobs VALUES (?, ?, ?, ?)", job)
            database.executemany("INSERT INTO rows (key, job, place) VALUES (?, ?, ?)", rows)
        return job

    def remove_job(self, job: RemoteJob, shots: int) -> None:
        """Undo `add_job` for a job that the platform certainly did not create."""
        with self._database as database:
            database.execute("UPDATE spent SET shots = shots - ?", [shots * job.row_count])
            database.execute("DELETE FROM jobs WHERE name = ?", [job.name])
            database.execute("DELETE FROM rows WHERE job = ?", [job.name])

    def set_job_id(self, job: RemoteJob, job_id: str) -> RemoteJob:
        with self._database as database:
            database.execute("UPDATE jobs SET id = ? WHERE name = ?", [job_id, job.name])
        return job._replace(id=job_id)

    def finish_job(self, job: RemoteJob, results: Sequence[DetectionCounts | None]) -> None:
        """Store the results of a job's first rows. Rows without one can be submitted again."""
        updates = [
            (
                counts.outcomes.tobytes(),
                counts.shots.astype("<i8").tobytes(),
                counts.detection_probability,
                job.name,
                index,
            )
            for index, counts in enumerate(results)
            if counts is not None
        ]
        query = "UPDATE rows SET outcomes = ?, shots = ?, detected = ? WHERE job = ? AND place = ?"
        with self._database as database:
            database.executemany(query, updates)
            database.execute("DELETE FROM rows WHERE job = ? AND shots IS NULL", [job.name])
