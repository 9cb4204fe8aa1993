"""Resuming, sharing checkpoints, several processes, and the output directory."""

import errno
import json
import os
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from tiny_models import ASSIGNMENTS, UNTRAINED, compute_logits, load_weights, save_model
from torch.testing import assert_close

from lightloom.compress import RunError, load_model


def interrupt_at(step, progress):
    if (progress.stage, progress.done) == step:
        raise KeyboardInterrupt


@pytest.mark.parametrize(("model_type", "template"), [("llama", None), ("gemma4_text", "</s> $A")])
def test_interrupted_run_resumes_to_the_same_weights(
    run_compression, tmp_path, model_type, template
):
    model = save_model(tmp_path / "model", model_type, template=template)
    _, uninterrupted = run_compression(model)
    out = tmp_path / "resumed"
    for step in [("Spectra", 2), ("Stage I", 2), ("Stage II", 3)]:
        with pytest.raises(KeyboardInterrupt):
            run_compression(model, out, on_progress=partial(interrupt_at, step))
    events = []
    run_compression(model, out, on_progress=events.append)
    assert {event.stage for event in events} == {"Stage I", "Stage II", "Perplexity"}
    assert [event.done for event in events if event.stage == "Stage II"] == [2, 3, 4]
    assert_close(load_weights(out), load_weights(uninterrupted), atol=0, rtol=0)
    assert sorted(os.listdir(out)) == sorted(os.listdir(uninterrupted))


@pytest.mark.parametrize(
    ("common", "seed", "changes"),
    [
        ({"local_steps": 0}, 1, {"gain": "free"}),
        ({}, 0, {"rate": 0.1, "top_k": 3}),
        ({}, 0, {"calibration_length": 16}),
        ({"bos": "text"}, 0, {"bos": "window"}),
    ],
)
def test_shared_checkpoints_change_no_result(run_compression, tmp_path, common, seed, changes):
    model = save_model(tmp_path / "model", template="</s> $A" if "bos" in common else None)
    common = common | {"layers": (2, 3), "steps": 2}
    first, _ = run_compression(model, settings=common, checkpoints=tmp_path / "shared")
    run_changed = partial(run_compression, model, settings=common | changes, seed=seed)
    shared, _ = run_changed(checkpoints=tmp_path / "shared")
    alone, _ = run_changed()
    assert (shared.stage2, shared.perplexity) == (alone.stage2, alone.perplexity)
    assert shared.perplexity != first.perplexity


def test_two_processes_match_one(run_compression, llama, text_path, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    # Only --multi_gpu starts several processes without MPI. With no GPU, they use the CPU.
    launcher = (
        "-m accelerate.commands.launch --multi_gpu --num_processes 2 "
        f"--main_process_ip 127.0.0.1 --main_process_port {port} -m lightloom"
    )
    arguments = ["compress", llama, "--text", text_path, "--out", tmp_path / "two", *ASSIGNMENTS]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    environment = os.environ | {
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": loopback,
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, *launcher.split(), *arguments]
    subprocess.run(command, check=True, env=environment, timeout=300)
    expected, out = run_compression()
    actual = json.loads((tmp_path / "two" / "result.json").read_text())
    assert actual["processes"] == 2
    assert actual["perplexity"] == pytest.approx(expected.perplexity, rel=1e-4)
    actual_logits = compute_logits(load_model(tmp_path / "two"))
    assert_close(actual_logits, compute_logits(load_model(out)), atol=2e-3, rtol=0)


def test_only_a_compressed_model_is_replaced_and_only_on_request(run_compression, llama):
    _, out = run_compression(dense=True)
    (out / "notes.txt").write_text("mine")
    with pytest.raises(RunError, match="overwrite=True"):
        run_compression(out=out)
    with pytest.raises(RunError, match="not empty"):
        run_compression(out=llama, overwrite=True)
    with pytest.raises(RunError, match="already compressed"):
        run_compression(out)
    record, _ = run_compression(out=out, remove=0.4, overwrite=True)
    assert record.parameters == load_model(out).num_parameters()
    assert (out / "notes.txt").read_text() == "mine"
    assert not list(out.glob("dense/*"))


def test_second_run_in_the_same_directory_is_refused(run_compression, tmp_path):
    run_svd = partial(run_compression, out=tmp_path / "out", method="svd", settings=UNTRAINED)
    stages = []

    def start_second_run(progress):
        with pytest.raises(RunError, match="another compress is running"):
            run_svd(overwrite=True)
        stages.append(progress.stage)

    record, out = run_svd(on_progress=start_second_run)
    assert set(stages) == {"Factoring", "Perplexity"}
    assert load_model(out).num_parameters() == record.parameters


def test_directory_of_another_command_is_refused(run_compression, tmp_path):
    (tmp_path / "challenge.json").write_text('{"data_sha256": "0"}')
    for out in (tmp_path, tmp_path / "inside"):
        with pytest.raises(RunError, match="lightloom challenge"):
            run_compression(out=out, overwrite=True)
    assert os.listdir(tmp_path) == ["challenge.json"]


def test_run_that_is_interrupted_while_publishing_resumes(run_compression, tmp_path, monkeypatch):
    out = tmp_path / "out"
    replace = Path.replace

    def interrupt_last_move(source, target):
        if target == out / "result.json":
            raise KeyboardInterrupt
        return replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", interrupt_last_move)
        with pytest.raises(KeyboardInterrupt):
            run_compression(out=out, method="svd", settings=UNTRAINED)
    assert (out / "model.safetensors").exists()
    record, _ = run_compression(out=out, method="svd", settings=UNTRAINED)
    assert load_model(out).num_parameters() == record.parameters


def test_checkpoints_and_results_are_flushed_to_disk(run_compression, tmp_path, monkeypatch):
    flushed_files = set()

    def record_fsync(descriptor):
        status = os.fstat(descriptor)
        flushed_files.add((status.st_ino, status.st_size))

    monkeypatch.setattr(os, "fsync", record_fsync)
    _, out = run_compression(settings={"layers": (2, 3)}, checkpoints=tmp_path / "shared")
    paths = [*out.iterdir(), *(tmp_path / "shared").iterdir()]
    assert len(paths) > 10
    for path in paths:
        assert (path.stat().st_ino, path.stat().st_size) in flushed_files, path


def test_full_disk_is_reported_and_the_run_resumes(run_compression, tmp_path, monkeypatch):
    out = tmp_path / "out"
    settings = {"layers": (2, 3)}

    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:

        def fill_disk(progress):
            if (progress.stage, progress.done) == ("Stage II", 3):
                patch.setattr(os, "fsync", raise_disk_full)

        with pytest.raises(RunError, match=r"cannot write to .*No space left"):
            run_compression(out=out, settings=settings, on_progress=fill_disk)
    orphan = out / "lightloom-checkpoints" / ".0123.partial"
    orphan.touch()
    steps = []

    def record_step(progress):
        assert not orphan.exists()
        if progress.stage == "Stage II":
            steps.append(progress.done)

    run_compression(out=out, settings=settings, on_progress=record_step)
    assert steps == [2, 3, 4]
