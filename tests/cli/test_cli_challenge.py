"""`lightloom challenge`."""

import json

import numpy as np
import pytest

from lightloom.cli import main


@pytest.fixture(autouse=True)
def _working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    labels = np.arange(60) % 3
    images = np.random.default_rng(0).integers(0, 90, (60, 3, 2), dtype=np.uint8)
    images[np.arange(60), labels] += 160
    np.savez("rows.npz", images=images, labels=labels)


def test_failure_sets_the_status_and_the_other_runs_are_reported(tmp_path, capsys):
    arguments = ["challenge", "--quick", "--data", "rows.npz", "--processes", "1", "--out", "all"]
    assert main([*arguments, "--method", "qconv", "--method", "transfer"]) == 1
    out, err = capsys.readouterr()
    assert "error: qconv, seed 0: qconv needs images of at least 3×3" in err
    assert "shallow backbone, pretrained on the training images" in out
    assert "shallow backbone" in (tmp_path / "all" / "report.html").read_text("utf-8")
    assert len(json.loads((tmp_path / "all" / "result.json").read_text())["failures"]) == 2
    assert main([*arguments, "--method", "transfer"]) == 0
    assert "0 runs to train, 2 finished" in capsys.readouterr().err


def test_paths_expand_the_home_directory_and_the_hint_is_quoted(tmp_path, monkeypatch, run_command):
    monkeypatch.setenv("HOME", str(tmp_path))
    arguments = ["challenge", "--quick", "--method", "reference-cnn", "--processes", "1"]
    err = run_command(*arguments, "--data", "~/rows.npz", "--out", "~/my runs").err
    assert f"resume with --out '{tmp_path / 'my runs'}'" in err
    assert (tmp_path / "my runs" / "report.html").exists()
