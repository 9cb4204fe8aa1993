"""Compressing and evaluating give the CPU's results."""

import gc
import json

import pytest
from compress.tiny_models import ASSIGNMENTS, TINY_SETTINGS, generate_text, save_model
from second_device import DEVICE

from lightloom.cli import main
from lightloom.compress import Pool, compress, evaluate

SHORT_SETTINGS = TINY_SETTINGS | {"local_steps": 1, "steps": 2, "calibration_tokens": 128}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    gc.freeze()  # Each run collects garbage, and would search all that is imported.
    return save_model(tmp_path_factory.mktemp("llama"), num_hidden_layers=2)


@pytest.fixture(autouse=True)
def _shorten_timing(monkeypatch):
    monkeypatch.setattr("lightloom.compress._evaluation._TIMING_REPEATS", 1)
    monkeypatch.setattr("lightloom.compress._evaluation._GENERATED_TOKENS", 1)


@pytest.mark.parametrize(("method", "preset"), [("quloc", "tuned"), ("quloc-pool", "paper")])
def test_compression(method, preset, model, tmp_path):
    options = {
        "method": method,
        "preset": preset,
        "pool": Pool.simulated() if method == "quloc-pool" else None,
    }
    on_cpu, on_device = (
        compress(
            model,
            [generate_text()],
            tmp_path / str(index),
            settings=SHORT_SETTINGS,
            device=device,
            **options,
        )
        for index, device in enumerate(["cpu", DEVICE])
    )
    assert (on_cpu.device, on_device.device) == ("cpu", str(DEVICE))
    assert on_device.perplexity == pytest.approx(on_cpu.perplexity, rel=1e-3)


def test_a_run_that_stopped_on_the_cpu_resumes_on_the_device(model, tmp_path, monkeypatch):
    def interrupt_stage2(progress):
        if (progress.stage, progress.done) == ("Stage II", 2):
            raise KeyboardInterrupt

    def read_result(directory):
        return json.loads((tmp_path / directory / "result.json").read_text())

    monkeypatch.chdir(tmp_path)
    (tmp_path / "text").write_text(generate_text())
    with pytest.raises(KeyboardInterrupt):
        compress(
            model,
            "text",
            "small",
            method="free-gain",
            settings=TINY_SETTINGS,
            device="cpu",
            on_progress=interrupt_stage2,
        )
    # Stage I must not run again.
    monkeypatch.setattr("lightloom.compress._training.layerwise._LayerFitter", None)
    options = ["--text", "text", "--device", DEVICE.type]
    compress_command = ["compress", str(model), "--method", "free-gain", "--out", "small"]
    assert main([*compress_command, *ASSIGNMENTS, *options]) == 0
    evaluate_command = ["evaluate", "small", "--out", "scores", "--max-tokens", "99"]
    assert main([*evaluate_command, "--precision", "float32", *options]) == 0
    assert read_result("small")["device"] == read_result("scores")["device"] == DEVICE.type
    expected = evaluate("small", "text", max_tokens=99, device="cpu").perplexity
    assert read_result("scores")["perplexity"] == pytest.approx(expected, rel=1e-4)
