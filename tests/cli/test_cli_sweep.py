"""`lightloom sweep`."""

import json
import shlex

import numpy as np
import pytest

from lightloom.challenge import Range, find_method
from lightloom.cli import main
from lightloom.cli._sweep import SweepOptions

DATA = "it's $(my) rows.npz"
SWEEP = [
    "sweep",
    "qnn",
    "--data",
    DATA,
    *["--processes", "1", "--seeds", "1", "--epochs", "1", "--out", "all"],
]


@pytest.fixture(autouse=True)
def _working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez(DATA, images=np.random.default_rng(0).random((60, 3, 2)), labels=np.arange(60) % 3)


def test_last_line_trains_the_selected_settings_and_a_failure_sets_the_status(tmp_path, capsys):
    options = shlex.split("--preset paper --grid photons=2,9 --set betas=0.5,0.9 --classes '0, 2'")
    assert main([*SWEEP, *options, "--control", "mlp"]) == 1
    out, err = capsys.readouterr()
    assert "error: qnn photons=9: 9 photons need" in err
    assert main([*shlex.split(out.splitlines()[-1])[1:], "--out", "best"]) == 0
    record = json.loads((tmp_path / "best" / "result.json").read_text())
    expected = find_method("qnn").plan("paper").changed(photons=2, betas=(0.5, 0.9), epochs=1)
    assert record["settings"] == expected.settings.model_dump(mode="json")
    assert record["data"]["class_names"] == ["0", "2"]


def test_one_seed_names_no_best_but_gives_a_train_command(run_command):
    out = run_command(*SWEEP, "--preset", "paper", "--grid", "photons=1,2").out
    assert "best" not in out.lower()
    assert "cannot be told apart" in out
    assert out.splitlines()[-1].startswith("lightloom train qnn")


def test_ablations_are_listed_and_name_no_winner(tmp_path, run_command):
    assert "qnn --ablation photons " in run_command("sweep", "--list").out
    assert "no predefined sweep" in run_command("sweep", "reference-cnn", "--list").out
    out = run_command(*SWEEP, "--ablation", "rate", "--grid", "learning-rate=0.1,0.2").out
    assert "lightloom train" not in out
    summary = json.loads((tmp_path / "all" / "result.json").read_text())
    assert (summary["scored_on"], summary["best"], len(summary["points"])) == ("test", [], 4)


def test_lists_and_ranges_are_parsed_as_their_settings_types():
    grid = ["betas=[0.8, 0.9],(0.5,0.9)", "components=none, 4", "noise.transmittance=1,[0.5,0.25]"]
    options = SweepOptions.parse("qnn", grid=grid)
    options.check()
    values = options.build_sweep().grid
    assert values["betas"] == [[0.8, 0.9], [0.5, 0.9]]
    assert values["components"][0] is None
    assert values["noise.transmittance"][1] == [0.5, 0.25]

    search = ["learning-rate=1e-4:.1:log", "modes=6:12:2", "augment=0:1", "encoding=turns,learned"]
    options = SweepOptions.parse("qnn", search=search)
    options.check()
    expected = [Range(1e-4, 0.1, log=True), Range(6, 12, step=2), Range(0, 1), ["turns", "learned"]]
    assert list(options.build_sweep().search.values()) == expected


def test_option_replaces_the_same_name_in_an_ablation():
    sweep = SweepOptions.parse("qnn", "size", settings=["modes=6"]).build_sweep()
    assert (list(sweep.grid), list(sweep.settings)) == (["photons"], ["modes"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--grid modes", "--grid takes name=value"),
        ("--grid modes=4:8", "a range goes with --search"),
        ("--grid modes=4 --grid modes=6", "given twice"),
        ("--grid modes=4 --trials 3", "--trials goes with --search"),
        ("--ablation rate --trials 3", "--trials goes with --search"),
        ("--search modes=4:8 --on-test", "may not score on the test images"),
        ("--grid epochs=1,2", "both set and swept"),
        ("--ablation none", "known ablations: encoding"),
        ("--grid modes=4 --scheduler 127.0.0.1:1", "not both"),
    ],
)
def test_bad_options_give_one_line(options, message, capsys):
    assert main([*SWEEP, *options.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
