"""`lightloom compress` and `lightloom evaluate` as a user runs them, and paths with `~`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from tiny_models import ASSIGNMENTS, TINY_SETTINGS, generate_text, save_model

from lightloom.cli import main
from lightloom.compress import Pool, compress, evaluate, export_dense, load_model, load_tokenizer

# Run each command of the JSON list in argv[1], and print its exit status and standard error.
EARLY_ERROR_SCRIPT = """
import contextlib, io, json, sys
from lightloom.cli import main
for command in json.loads(sys.argv[1]):
    with contextlib.redirect_stderr(io.StringIO()) as stderr:
        status = main(command.split())
    assert not {"torch", "transformers"} & sys.modules.keys(), command
    print(json.dumps([status, stderr.getvalue()]))
"""
EARLY_ERRORS = {
    "compress ./absent --text text --out new": "holds no config.json",
    "compress ./absent --text hf:absent --out new": "holds no config.json",
    "compress absent --text text --out new": "no such directory",
    "compress a/b/c --text text --out new": "no such directory",
    "compress model --text absent --out new": "absent",
    "compress model --text text --out text": "not a directory",
    "compress model --text text --out model": "not empty",
    "compress model --text text --out finished": "--overwrite",
    "compress model --text text --out new --teacher ./absent": "holds no config.json",
    "compress model --text text --out new --teacher model --method svd": "--teacher",
    "compress model --text text --out new --pool absent.npz": "absent.npz",
    "compress model --text text --out new --pool simulated --method svd": "--pool",
    "compress model --text text --out new --method quloc-pool": "--pool",
    "compress model --text text --out new --method fast": "unknown method",
    "compress model --text text --out new --preset fast": "unknown preset",
    "compress model --text text --out new --remove 20": "--remove",
    "compress model --text text --out new --set speed=1": "unknown setting",
    "compress model --text text --out new --set steps=-1": "steps",
    "compress model --text text --out new --set steps": "name=value",
    "compress model --text text --out new --split test": "--split",
    "compress model --text text --out new --device gpu": "no device",
    "evaluate model": "--text",
    "evaluate ./absent --text text": "holds no config.json",
    "evaluate model --text absent": "absent",
    "evaluate model --tasks chess": "unknown task",
    "evaluate model --task-files absent": "absent",
    "evaluate model --tasks piqa --task-files model": "piqa*.jsonl",
    "evaluate model --text text --precision half": "unknown precision",
    "evaluate model --text text --bos never": "--bos",
    "evaluate model --text text --out model": "model's directory",
    "evaluate model --text text --out finished --overwrite": "lightloom compress",
}


@pytest.fixture(autouse=True)
def _working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_result(directory):
    return json.loads(Path(directory, "result.json").read_text())


def test_compress_then_evaluate_without_running_the_directorys_code(llama, text_path, capsys):
    options = ["--text", str(text_path), "--out", "small", "--pool", "simulated", *ASSIGNMENTS]
    assert main(["compress", str(llama), *options]) == 0
    output = capsys.readouterr()
    assert "quloc-pool (tuned)" in output.out
    assert "Stage II 4/4" in output.err
    assert "(simulated)" in Path("small/report.html").read_text()
    record = read_result("small")
    assert len(Path("small/ranks.csv").read_text().splitlines()) == 1 + len(record["factors"])

    Path("small/modeling_low_rank.py").write_text("raise SystemExit('ran')")
    Path("end.txt").write_text(" ".join(generate_text().split()[-64:]))
    evaluate_options = ["--text", "end.txt", "--window", "32", "--out", "scores"]
    assert main(["evaluate", "small", *evaluate_options]) == 0
    assert read_result("scores")["perplexity"] == pytest.approx(record["perplexity"])
    for options in (
        "--text missing.txt",
        "--tasks chess",
        "--text end.txt --out small --overwrite",
    ):
        capsys.readouterr()
        assert main(["evaluate", "small", *options.split()]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert line.startswith("error: ")


def test_bos_option_selects_the_published_protocol(text_path):
    save_model("model", template="</s> $A")
    for bos in ("window", "text"):
        evaluate_options = ["--text", str(text_path), "--bos", bos, "--out", bos]
        assert main(["evaluate", "model", *evaluate_options]) == 0
        expected = evaluate("model", text_path, bos=bos).perplexity
        assert read_result(bos)["perplexity"] == pytest.approx(expected)
    assert read_result("window")["perplexity"] != pytest.approx(read_result("text")["perplexity"])


def test_error_names_the_flag_that_allows_remote_code(text_path, capsys):
    Path("model").mkdir()
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "code.CustomConfig"}}
    Path("model/config.json").write_text(json.dumps(config))
    assert main(["evaluate", "model", "--text", str(text_path)]) == 1
    assert "--trust-remote-code" in capsys.readouterr().err


def test_bad_paths_and_options_are_reported_before_torch_is_imported(tmp_path):
    files = {
        "text": "a b c",
        "model/config.json": "{}",
        "finished/result.json": '{"method": "svd", "parameters_before": 1}',
        "finished/modeling_low_rank.py": "",
    }
    for name, content in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(content)
    command = [sys.executable, "-c", EARLY_ERROR_SCRIPT, json.dumps(list(EARLY_ERRORS))]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "model")}
    process = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert process.returncode == 0, process.stderr
    for cause, line in zip(EARLY_ERRORS.values(), process.stdout.splitlines(), strict=True):
        status, stderr = json.loads(line)
        assert status == 1
        (message,) = stderr.splitlines()
        assert message.startswith("error: ")
        assert cause in message
    assert sorted(os.listdir()) == ["finished", "model", "text"]


def test_every_path_argument_expands_the_home_directory(tmp_path, monkeypatch):
    home = tmp_path / "home"
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("USERPROFILE", str(home))
    save_model(home / "model", num_hidden_layers=2)
    (home / "text").write_text(generate_text())
    (home / "piqa.jsonl").write_text('{"goal": "d", "sol1": "b", "sol2": "c", "label": 0}')
    Pool.simulated().save("~/pool.npz")
    record = compress(
        "~/model",
        "~/text",
        "~/small",
        settings=TINY_SETTINGS,
        teacher="~/model",
        pool=Pool.load("~/pool.npz"),
        checkpoints="~/checkpoints",
    )
    export_dense("~/small", "~/dense")
    assert load_model("~/small").num_parameters() == record.parameters
    assert load_tokenizer("~/dense")("a").input_ids == [2]
    options = "--text ~/text --tasks piqa --task-files ~ --out ~/scores"
    assert main(["evaluate", "~/small", *options.split()]) == 0
    assert read_result(home / "scores")["tasks"]["piqa"]["questions"] == 1
    assert any((home / "checkpoints").iterdir())
    assert os.listdir() == ["home"]
