"""Output directories, atomic writes and parameter names in errors."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from lightloom._errors import RunError
from lightloom._io import (
    CHECKPOINT,
    RESULT,
    check_output_directory,
    compute_digest,
    find_owner,
    open_output_directory,
    replace_atomically,
)
from lightloom._parameters import format_parameter, use_flags

OWNER_FILES = [
    ("train", RESULT, {"method": "qnn", "kept_epoch": 1}),
    ("train", CHECKPOINT, {}),
    ("challenge", "challenge.json", {"data_sha256": ""}),
    ("sweep", "sweep.json", {"data_sha256": ""}),
    ("images", RESULT, {"kernels": {}, "pairs": []}),
    ("compress", RESULT, {"method": "svd", "parameters_before": 1, "tokens_per_second": {}}),
    ("compress", "lightloom-checkpoints", {}),
    ("evaluate", RESULT, {"tasks": {}, "tokens_per_second": {}}),
]


@pytest.fixture(autouse=True)
def _working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("owner", "name", "content"), OWNER_FILES)
def test_only_the_owner_writes_to_a_directory(owner, name, content):
    Path("out").mkdir()
    Path("out", name).write_text(json.dumps(content))
    Path("link").symlink_to("out")
    assert find_owner(Path("out")) == owner
    check_output_directory(owner, "out", [RESULT], overwrite=True)
    for command in {command for command, _, _ in OWNER_FILES} - {owner}:
        for out in ("out", "out/a/b", "link/a", "absent/../out"):
            with (
                pytest.raises(RunError, match=f"a run of `lightloom {owner}`"),
                open_output_directory(command, out, overwrite=True),
            ):
                pass
    assert os.listdir("out") == [name]


def test_a_run_in_the_working_directory_does_not_block_other_commands():
    Path(RESULT).write_text(json.dumps(OWNER_FILES[0][2]))
    with open_output_directory("challenge", "all") as directory:
        assert directory.is_dir()


def test_another_programs_sweep_file_does_not_block_subdirectories():
    Path("sweep.json").write_text('{"method": "bayes"}')
    with open_output_directory("train", "runs/mine") as directory:
        assert directory.is_dir()


def test_a_default_directory_is_always_allowed_and_can_be_reopened():
    Path("challenge.json").write_text('{"data_sha256": ""}')
    with open_output_directory("train", None) as directory:
        (directory / "notes.txt").touch()
    with open_output_directory("train", directory):
        assert directory.parent == Path("runs")


def test_the_lock_excludes_this_process_and_others():
    script = "from lightloom._io import *; check_output_directory('train', 'out')"
    with open_output_directory("train", "out"):
        for command in ("train", "evaluate"):
            with (
                pytest.raises(RunError, match="is running in"),
                open_output_directory(command, "out"),
            ):
                pass
        other = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
        assert "is running in out" in other.stderr
    assert not Path("out").exists()


def test_a_reentrant_call_shares_the_lock_of_its_own_command():
    with open_output_directory("compress", "out") as directory:
        (directory / "lightloom-checkpoints").mkdir()
        for out in ("out", "out/dense"):
            with open_output_directory("compress", out, reentrant=True):
                pass
        with pytest.raises(RunError, match="another compress is running"):
            check_output_directory("compress", "out")
        with pytest.raises(RunError), open_output_directory("train", "out", reentrant=True):
            pass


def test_a_killed_process_leaves_neither_a_lock_nor_temporary_files():
    Path("out").mkdir()
    for name in (".lock", f".{'a' * 32}.partial", ".notes.partial"):
        Path("out", name).touch()
    with open_output_directory("train", "out"):
        pass
    assert os.listdir("out") == [".notes.partial"]


@pytest.mark.parametrize("out", ["file", "file/out", "x" * 300, "dangling"])
def test_an_unusable_path_is_refused(out):
    Path("file").touch()
    Path("dangling").symlink_to("absent")
    with pytest.raises(RunError, match="cannot write to"):
        check_output_directory("train", out)


def test_a_failed_replacement_keeps_the_old_file():
    path = Path("file")
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text("old")
    with pytest.raises(FileNotFoundError), replace_atomically(path):
        pass
    assert (os.listdir(), path.read_text()) == (["file"], "old")


def test_the_digest_is_stable():
    assert compute_digest("data", None, {"b": 1, "a": [0.5]}) == "35b2e7bf7f1d5d13"


def test_parameters_are_named_as_the_caller_passes_them():
    arguments = [("pixel_max",), ("overwrite", True), ("preset", "a b"), ("shots", 0)]
    in_python = ["pixel_max", "overwrite=True", "preset='a b'", "shots=0"]
    with use_flags({"pixel_max": "--pixel-max", "overwrite": "--overwrite", "preset": "--preset"}):
        in_command = [format_parameter(*argument) for argument in arguments]
    assert in_command == ["--pixel-max", "--overwrite", "--preset 'a b'", "shots=0"]
    assert [format_parameter(*argument) for argument in arguments] == in_python
