"""Runs, sweeps and challenges that earlier releases stored. See `write_experiments.py`."""

import json
import zipfile

import pytest
import torch
from compatibility.write_experiments import FIXTURES, build_dataset, build_sweep

from lightloom.challenge import METHODS, Task, leaderboard, load_run, run_challenge, run_sweep
from lightloom.report import challenge as challenge_report
from lightloom.report import sweep as sweep_report


def extract_fixture(name, directory):
    with zipfile.ZipFile(FIXTURES / f"{name}.zip") as archive:
        archive.extractall(directory)
    return directory


def read_expected(name):
    with zipfile.ZipFile(FIXTURES / f"{name}.zip") as archive:
        return json.loads(archive.read("expected.json"))


def read_run_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("seed-*/*")}


EXPECTED_LOGITS = read_expected("runs")
EXPECTED_MODELS = read_expected("shapes")
PLANS = {
    f"{plan.name}/{preset}": plan
    for method in METHODS.values()
    for control in (None, *(baseline.name for baseline in method.controls))
    for preset in method.presets
    for plan in [method.plan(preset, control)]
}


@pytest.fixture(scope="module")
def runs_directory(tmp_path_factory):
    return extract_fixture("runs", tmp_path_factory.mktemp("runs"))


@pytest.mark.parametrize("name", EXPECTED_LOGITS)
def test_stored_run_gives_the_same_predictions(name, runs_directory):
    model = load_run(runs_directory / name).model
    images = torch.from_numpy(build_dataset().test.images)
    expected = torch.tensor(EXPECTED_LOGITS[name])
    torch.testing.assert_close(model(images), expected, atol=1e-4, rtol=1e-4)
    assert model.predict(images).tolist() == expected.argmax(1).tolist()


@pytest.mark.parametrize("name", EXPECTED_MODELS)
def test_model_keeps_its_state_dict_keys_and_settings(name):
    plan = PLANS[name]
    expected = EXPECTED_MODELS[name]
    state = plan.trained.build(Task((28, 28), 10), plan.settings).state_dict()
    assert {key: list(state[key].shape) for key in expected["shapes"]} == expected["shapes"]
    assert plan.settings.model_dump(mode="json").items() >= expected["settings"].items()
    assert plan.settings.model_dump(mode="json", exclude_defaults=True) == expected["changed"]


def test_stored_sweep_resumes_without_repeating_a_run(tmp_path):
    extract_fixture("sweep", tmp_path)
    expected_points = json.loads((tmp_path / "result.json").read_text())["points"]
    run_files = read_run_files(tmp_path)
    measurements = []
    result = run_sweep(
        build_sweep(), build_dataset(), tmp_path, processes=1, on_run=measurements.append
    )
    assert [measurement.is_new for measurement in measurements] == [False] * 10
    assert read_run_files(tmp_path) == run_files
    sweep_report.write_report(result)
    assert json.loads((tmp_path / "result.json").read_text())["points"] == expected_points


@pytest.mark.parametrize(("name", "preset"), [("challenge_v1", "paper"), ("challenge_v2", "tuned")])
def test_stored_challenge_resumes_without_repeating_a_run(name, preset, tmp_path):
    extract_fixture(name, tmp_path)
    expected_rows = json.loads((tmp_path / "result.json").read_text())["leaderboard"]
    run_files = read_run_files(tmp_path)
    new_runs = []
    options = {"quick": True, "processes": 1, "on_run": new_runs.append}
    result = run_challenge(build_dataset(), tmp_path, ["hybrid-features"], seeds=2, **options)
    assert new_runs == []
    assert read_run_files(tmp_path) == run_files
    for (standing, _), expected in zip(leaderboard(result), expected_rows, strict=True):
        assert standing.model_dump(include=set(expected)) == pytest.approx(expected)
    assert "The circuit: " in challenge_report.write_report(result).read_text("utf-8")

    run_challenge(build_dataset(), tmp_path, ["hybrid-features"], seeds=3, **options)
    assert [(record.seed, record.preset) for record in new_runs] == [(2, preset)] * 3
