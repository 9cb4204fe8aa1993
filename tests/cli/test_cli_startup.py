"""Help and errors that must not wait for a slow import."""

import json
import subprocess
import sys
from importlib.metadata import version

import pytest

from lightloom.cli._catalog import load_catalog
from lightloom.cli._generate_catalog import build_catalog

BAD_COMMANDS = {
    "train qqn": "unknown method 'qqn'",
    "train qnn --preset best": "unknown preset 'best'",
    "train qnn --control cnn": "unknown control 'cnn'",
    "train qnn --control mlp --set photons=2": "unknown setting 'photons'",
    "train qnn --set rate": "name=value",
    "train qnn --set batch_size=0": "bad setting batch_size",
    "train qnn --set learning_rate=nan": "bad setting learning_rate",
    "train qnn --set betas=0.5,2": "bad setting betas",
    "train qnn --device gpu": "no device 'gpu'",
    "train qnn --data absent.csv": "absent.csv: no such file",
    "train qnn --data mnst": "not the name of a data set",
    "train qnn --pixel-max 0": "--pixel-max",
    "train qnn --out run": "--overwrite",
    "train qnn --out file/run": "not a directory",
    "predict absent file": "no finished run",
    "predict run absent.png": "absent.png: No such file",
    "predict run file": "not an image",
    "predict run empty": "no images",
    "predict run file --pixel-max -1": "--pixel-max",
    "score absent": "no finished run",
    "score run --data absent.csv": "absent.csv: no such file",
    "score run --noise loss=0.1": "unknown noise parameter 'loss'",
    "score run --noise g2=high": "numbers, true or false",
    "score run --noise transmittance=0.5,2": "between 0 and 1",
    "score run --shots 0": "--shots",
    "images --data absent": "no such file",
    "images --out run": "lightloom train",
    "methods qqn": "unknown method 'qqn'",
    "challenge --method qqn": "unknown method 'qqn'",
    "challenge --data absent": "no such file",
    "challenge --out run": "lightloom train",
    "challenge --preset best": "unknown preset 'best'",
    "challenge --device gpu": "no device 'gpu'",
    "challenge --target nan": "--target",
    "challenge --out file/all": "not a directory",
    "challenge --processes 2 --scheduler 127.0.0.1:1": "--processes or --scheduler, not both",
    "sweep qnn": "nothing to sweep: pass --grid or --search",
    "sweep qqn --list": "unknown method 'qqn'",
    "sweep qnn --ablation none": "unknown ablation 'none'",
    "sweep qnn --grid modes=4 --control cnn": "unknown control 'cnn'",
    "sweep qnn --grid modes=4,1": "bad setting modes",
    "sweep qnn --grid shots=10": "write noise.shots",
    "sweep qnn --grid noise.shots=10,0": "bad setting noise.shots",
    "sweep qnn --search learning_rate=0:1": "bad setting learning_rate",
    "sweep qnn --search modes=4:8 --trials 0": "--trials must be",
    "sweep qnn --grid modes=4,6 --out run": "lightloom train",
    "sweep qnn --grid rate=1,2": "rate",
    "sweep qnn --grid modes=4,6 --data absent": "no such file",
    "compress model --text absent.txt --out small": "absent.txt",
    "evaluate model --text file --out run": "lightloom train",
}
RUN_BAD_COMMANDS = """
import contextlib, io, json, sys
from lightloom.cli import main

results = {}
for command in sys.argv[1:]:
    with contextlib.redirect_stderr(io.StringIO()) as err:
        status = main(command.split())
    slow_imports = {"torch", "numba", "sklearn", "matplotlib", "transformers"} & sys.modules.keys()
    results[command] = [status, err.getvalue(), sorted(slow_imports)]
print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Each bad command's status, error output and slow imports, from one new process."""
    directory = tmp_path_factory.mktemp("startup")
    (directory / "file").touch()
    (directory / "empty").mkdir()
    (directory / "run").mkdir()
    record = {"method": "qnn", "kept_epoch": 1, "data": {"image_shape": [2, 2]}}
    (directory / "run/result.json").write_text(json.dumps(record))
    command = [sys.executable, "-c", RUN_BAD_COMMANDS, *BAD_COMMANDS]
    return json.loads(subprocess.check_output(command, cwd=directory))


@pytest.mark.parametrize("command", BAD_COMMANDS)
def test_bad_input_is_reported_before_slow_imports(command, results):
    status, err, slow_imports = results[command]
    (line,) = err.splitlines()
    assert status != 0
    assert BAD_COMMANDS[command] in line
    assert slow_imports == []


def test_the_catalog_is_current():
    expected = json.loads(json.dumps(build_catalog()))
    assert load_catalog() == expected, "run: python -m lightloom.cli._generate_catalog"


def test_version(run_command):
    assert run_command("--version").out == f"lightloom {version('lightloom')}\n"


@pytest.mark.parametrize("arguments", [[], ["--help"], ["train", "--help"], ["predict", "--help"]])
def test_help_imports_no_slow_library(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "lightloom", *arguments]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert process.stdout.startswith("Usage: lightloom")
    assert "typer" in imported
    assert imported.isdisjoint({"torch", "numpy", "numba", "pandas", "pydantic", "rich"})
