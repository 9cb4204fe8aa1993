"""Jobs on a real Dask scheduler and its workers, which the tests start on loopback."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import closing, suppress
from dataclasses import replace

import pytest
from distributed import Client
from torch import nn
from waiting import wait_until

from lightloom._io import read_json_object
from lightloom.challenge import (
    Method,
    Pipeline,
    Range,
    RunError,
    Settings,
    Sweep,
    run_challenge,
    run_sweep,
)
from lightloom.challenge._execution import dask

# Given a host, Dask neither listens on other interfaces nor looks for a route to the outside.
LOOPBACK_OPTIONS = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
# Dropout makes the weights depend on PyTorch's generator, which concurrent jobs would share.
# A lambda is pickled by value, so the workers need not import this module.
DROPOUT_METHOD = Method(
    "dropout",
    lambda task, _: Pipeline(task, [nn.Flatten()], [nn.Dropout(0.5), nn.Linear(task.pixels, 3)]),
    {"paper": Settings(epochs=2, batch_size=16)},
    seeds=6,
)
SEARCH = Sweep(
    DROPOUT_METHOD, search={"learning_rate": Range(1e-4, 1, log=True)}, trials=13, seeds=2
)


class LoopbackCluster:
    def __init__(self, directory):
        self.directory = directory
        self.workers = []
        path = directory / "scheduler.json"
        self.scheduler = self._start_process("scheduler", "--port", "0", "--scheduler-file", path)
        try:
            self.address = wait_until(lambda: read_json_object(path))["address"]
        except BaseException:
            self.close()
            raise

    def start_worker(self, python_path=None):
        arguments = ["worker", self.address, "--no-nanny", "--nthreads", "2"]
        self.workers.append(self._start_process(*arguments, python_path=python_path))

    def close(self):
        for process in [*self.workers, self.scheduler]:
            process.kill()
            process.wait()

    def _start_process(self, *arguments, python_path=None):
        paths = os.pathsep.join(filter(None, [python_path, os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"PYTHONPATH": paths, "TMPDIR": str(self.directory)}
        command = [sys.executable, "-m", "dask", *arguments, *LOOPBACK_OPTIONS]
        return subprocess.Popen(
            command, cwd=self.directory, env=environment, stderr=subprocess.DEVNULL
        )


@pytest.fixture
def empty_cluster(tmp_path_factory):
    with closing(LoopbackCluster(tmp_path_factory.mktemp("dask"))) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    """Two workers. One test kills one of them, and the others pass with either number."""
    with closing(LoopbackCluster(tmp_path_factory.mktemp("dask"))) as cluster:
        cluster.start_worker()
        cluster.start_worker()
        with Client(cluster.address, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=120)
        yield cluster


def read_weights(directory):
    paths = directory.rglob("weights.safetensors")
    return {path.relative_to(directory): path.read_bytes() for path in paths}


def list_scores(result):
    return [(point.values, point.accuracies) for point in result.points]


def test_search_gives_the_local_results(shared_cluster, stripes, tmp_path):
    remote = run_sweep(SEARCH, stripes, tmp_path / "remote", scheduler=shared_cluster.address)
    local = run_sweep(SEARCH, stripes, tmp_path / "local", processes=1)
    assert list_scores(remote) == list_scores(local)
    assert read_weights(tmp_path / "remote") == read_weights(tmp_path / "local") != {}


def test_challenge_gives_the_local_results_and_failures(shared_cluster, stripes, tmp_path):
    methods = [DROPOUT_METHOD, Method("failing", lambda *_: 1 / 0, DROPOUT_METHOD.presets, seeds=1)]
    remote = run_challenge(stripes, tmp_path / "remote", methods, scheduler=shared_cluster.address)
    local = run_challenge(stripes, tmp_path / "local", methods, processes=1)
    assert remote.failures == local.failures != ()
    assert read_weights(tmp_path / "remote") == read_weights(tmp_path / "local") != {}


def test_job_of_a_killed_worker_restarts_on_another(shared_cluster, stripes, tmp_path):
    marker = tmp_path / "killed"

    def kill_once_and_build(task, settings, build=DROPOUT_METHOD.build):
        with suppress(FileExistsError):
            marker.touch(exist_ok=False)
            os.kill(os.getpid(), signal.SIGKILL)
        return build(task, settings)

    notes = []
    method = replace(DROPOUT_METHOD, build=kill_once_and_build)
    options = {"scheduler": shared_cluster.address, "on_note": notes.append}
    run_challenge(stripes, tmp_path / "remote", [method], **options)
    run_challenge(stripes, tmp_path / "local", [DROPOUT_METHOD], processes=1)
    assert read_weights(tmp_path / "remote") == read_weights(tmp_path / "local")
    assert [note.split()[0] for note in notes] == ["Lost"]
    assert {worker.poll() for worker in shared_cluster.workers} == {None, -signal.SIGKILL}


def test_late_worker_of_another_version_is_refused(empty_cluster, stripes, tmp_path):
    metadata = tmp_path / "old" / "lightloom-0.0.1.dist-info" / "METADATA"
    metadata.parent.mkdir(parents=True)
    metadata.write_text("Metadata-Version: 2.1\nName: lightloom\nVersion: 0.0.1\n")
    notes = []

    def start_worker_when_waiting(note):
        notes.append(note)
        if note.startswith("Waiting"):
            empty_cluster.start_worker(python_path=str(tmp_path / "old"))

    options = {"scheduler": empty_cluster.address, "on_note": start_worker_when_waiting}
    with pytest.raises(RunError, match=r"has Lightloom 0\.0\.1, but this is"):
        run_sweep(SEARCH, stripes, tmp_path / "out", **options)
    assert [note.split()[0] for note in notes] == ["Waiting", "Refused:"]


def test_lost_scheduler_raises_and_keeps_the_finished_runs(empty_cluster, stripes, tmp_path):
    empty_cluster.start_worker()
    options = {
        "scheduler": empty_cluster.address,
        "on_run": lambda _: empty_cluster.scheduler.kill(),
    }
    with pytest.raises(RunError, match="lost the Dask scheduler"):
        run_challenge(stripes, tmp_path, [DROPOUT_METHOD], **options)
    assert len(read_weights(tmp_path)) == 1


@pytest.mark.parametrize("is_listening", [False, True], ids=["closed", "silent"])
def test_address_without_a_scheduler_times_out(is_listening, stripes, tmp_path, monkeypatch):
    monkeypatch.setattr(dask, "CONNECT_TIMEOUT_SECONDS", 0.2)
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if is_listening:
            server.listen()
        address = f"127.0.0.1:{server.getsockname()[1]}"
        with pytest.raises(RunError, match=r"no Dask scheduler answers at 127\.0\.0\.1"):
            run_sweep(SEARCH, stripes, tmp_path / "out", scheduler=address)
    assert not (tmp_path / "out").exists()
