"""Jobs in local worker processes."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
from challenge.toy_experiments import FAILING_METHOD, LINEAR_METHOD, PRESETS, run_local_challenge
from waiting import wait_until

from lightloom.challenge import Method
from lightloom.challenge._execution import local
from lightloom.report.challenge import write_report


class UnloadableBuilder:
    """Pickles, but raises when the worker unpickles it."""

    def __reduce__(self):
        return int, ("not a number",)


def has_exited(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def test_failed_killed_or_unloadable_run_stops_no_other(stripes, tmp_path):
    killed = Method("killed", lambda *_: os.kill(os.getpid(), signal.SIGKILL), PRESETS, seeds=1)
    unloadable = Method("unloadable", UnloadableBuilder(), PRESETS, seeds=1)
    methods = [FAILING_METHOD, killed, unloadable, LINEAR_METHOD]
    result = run_local_challenge(stripes, tmp_path, methods, processes=2)
    assert [failure.name for failure in result.failures] == ["failing", "killed", "unloadable"]
    assert "could not load the job: ValueError: invalid literal" in result.failures[2].reason
    assert len(result.records) == 4
    page = write_report(result).read_text("utf-8")
    assert "ZeroDivisionError: division by zero" in page
    assert "its process was killed" in page


PARENT_SCRIPT = """
import collections, os, pathlib, time, types
from lightloom.challenge._execution.local import run_locally

def announce_and_sleep(dataset):
    pathlib.Path(str(os.getpid())).touch()
    time.sleep(300)

job = types.SimpleNamespace(build_function=lambda: announce_and_sleep)
list(run_locally(None, collections.deque([job, job]), 2))
"""


def test_workers_exit_when_their_parent_is_killed(tmp_path):
    command = [sys.executable, "-c", PARENT_SCRIPT]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as parent:
        try:
            wait_until(lambda: len(list(tmp_path.iterdir())) == 2 or parent.poll() is not None)
            workers = [psutil.Process(int(path.name)) for path in tmp_path.iterdir()]
        finally:
            parent.kill()
        assert len(workers) == 2
        # The parent is still a zombie here: nothing has waited for it.
        wait_until(lambda: all(map(has_exited, workers)), timeout=60)


def test_dead_parent_is_detected_without_getppid(monkeypatch):
    parent = subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE)

    def end_parent(seconds):
        assert parent.poll() is None, "the worker kept waiting for a dead parent"
        parent.communicate(b"\n")

    monkeypatch.setattr(os, "getppid", lambda: parent.pid)  # As on Windows, it never changes.
    monkeypatch.setattr(os, "_exit", sys.exit)
    monkeypatch.setattr(local.time, "sleep", end_parent)
    with pytest.raises(SystemExit):
        local._exit_with_parent(parent.pid)
    assert parent.returncode == 0


def test_loky_still_has_its_private_leak_limit():
    from loky import process_executor

    assert process_executor._MAX_MEMORY_LEAK_SIZE > 0
