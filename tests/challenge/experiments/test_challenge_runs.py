"""Running, resuming and summarising a challenge."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from challenge.toy_experiments import (
    FAILING_METHOD,
    LINEAR_METHOD,
    copy_training_images_to_test,
    run_local_challenge,
    select_images,
)
from filelock import FileLock
from scipy import stats

from lightloom.challenge import (
    DataDescription,
    RunError,
    Settings,
    find_method,
    leaderboard,
    load_run,
    train,
)
from lightloom.challenge._experiments.comparison import estimate_accuracy_difference
from lightloom.data import LabelledImages
from lightloom.report.challenge import format_summary, write_report


def snapshot_runs(directory):
    paths = directory.glob("*/seed-*/[!.]*")
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}


def test_leaderboard_summarises_a_users_method(stripes, tmp_path):
    (method, runs), (baseline, _) = leaderboard(run_local_challenge(stripes, tmp_path), 0.9)
    assert [run.seed for run in runs] == [0, 1]
    assert method.accuracy == np.mean([run.accuracy for run in runs]) > 0.9
    assert 0.4 < baseline.lead_low < baseline.lead == pytest.approx(method.accuracy - 1 / 3)
    assert (method.parameters, method.classical_flops) == (63, 120)
    assert (method.seeds_at_target, baseline.seeds_at_target) == (2, 0)


def test_stored_run_has_the_training_fingerprints(stripes, tmp_path):
    result = run_local_challenge(stripes, tmp_path, seeds=1)
    run = load_run(result.folder_of(result.records[0]), LINEAR_METHOD)
    assert run.fingerprints.find_copies(stripes.train.images).all()


def test_resuming_trains_only_the_missing_runs(stripes, tmp_path):
    complete = run_local_challenge(stripes, tmp_path)
    write_report(complete)
    # The state after a kill between writing the weights and writing the record.
    interrupted = tmp_path / "mine" / "seed-1"
    (interrupted / "result.json").unlink()
    intact = {
        path: state for path, state in snapshot_runs(tmp_path).items() if path.parent != interrupted
    }
    new_runs = []
    resumed = run_local_challenge(stripes, tmp_path, on_run=new_runs.append)
    assert [(record.name, record.seed) for record in new_runs] == [("mine", 1)]
    assert intact.items() <= snapshot_runs(tmp_path).items()
    expected = [record.predictions for record in complete.records]
    assert [record.predictions for record in resumed.records] == expected


def test_later_call_for_other_methods_keeps_the_earlier_runs(stripes, tmp_path):
    run_local_challenge(stripes, tmp_path)
    result = run_local_challenge(stripes, tmp_path, [find_method("reference-cnn")], seeds=1)
    assert {standing.method for standing, _ in leaderboard(result)} == {"mine", "reference-cnn"}
    assert "↳ constant" in write_report(result).read_text("utf-8")


def test_other_results_are_replaced_only_with_overwrite(stripes, tmp_path):
    write_report(run_local_challenge(stripes, tmp_path))
    before = snapshot_runs(tmp_path)
    other_data = replace(stripes, test=select_images(stripes.test, slice(9)))
    other_settings = replace(LINEAR_METHOD, presets={"default": Settings(epochs=1)})
    with pytest.raises(RunError, match=r"differs in: data;.* overwrite=True"):
        run_local_challenge(other_data, tmp_path)
    with pytest.raises(RunError, match="differs in: quick;"):
        run_local_challenge(stripes, tmp_path, quick=True)
    with pytest.raises(RunError, match="seed-0 holds a run with other data or settings"):
        run_local_challenge(stripes, tmp_path, [other_settings])
    with pytest.raises(RunError, match="already holds a run of `lightloom train`"):
        run_local_challenge(stripes, tmp_path / "mine" / "seed-0")
    assert snapshot_runs(tmp_path) == before
    result = run_local_challenge(other_data, tmp_path, seeds=1, overwrite=True)
    assert [record.data.test_images for record in result.records] == [9, 9]


def test_locked_directory_is_refused_by_the_challenge_and_its_report(stripes, tmp_path):
    result = run_local_challenge(stripes, tmp_path, seeds=1)
    before = snapshot_runs(tmp_path)
    with FileLock(tmp_path / ".lock"):
        with pytest.raises(RunError, match="another challenge is running"):
            run_local_challenge(stripes, tmp_path)
        with pytest.raises(RunError, match="another challenge is running"):
            write_report(result)
    assert snapshot_runs(tmp_path) == before


def test_runs_on_earlier_data_are_never_reported_for_the_new_split(stripes, tmp_path):
    run_local_challenge(stripes, tmp_path, [LINEAR_METHOD, replace(LINEAR_METHOD, name="other")])
    resplit = replace(
        stripes,
        train=select_images(stripes.train, slice(30, None)),
        test=select_images(stripes.train, slice(30)),
    )
    with pytest.raises(RunError, match="differs in: data;"):
        run_local_challenge(resplit, tmp_path)
    for overwrite in (True, False):
        records = run_local_challenge(resplit, tmp_path, seeds=1, overwrite=overwrite).records
        assert [(record.method, record.data.train_images) for record in records] == [
            ("mine", 120)
        ] * 2
    with pytest.raises(RunError, match="seed-1 holds a run with other data or settings"):
        run_local_challenge(resplit, tmp_path, seeds=2)


def test_same_pixels_in_another_shape_are_other_data(stripes, tmp_path):
    run_local_challenge(stripes, tmp_path, seeds=1)
    train_split, test_split = (
        LabelledImages(split.images.reshape(-1, 5, 4), split.labels)
        for split in (stripes.train, stripes.test)
    )
    with pytest.raises(RunError, match="other data or settings"):
        run_local_challenge(replace(stripes, train=train_split, test=test_split), tmp_path, seeds=1)


@pytest.mark.parametrize("is_old_record", [False, True])
def test_copies_of_training_images_count_in_no_figure(is_old_record, stripes, tmp_path):
    dataset = copy_training_images_to_test(stripes, 21)
    result = run_local_challenge(dataset, tmp_path)
    if is_old_record:  # 0.3.0 scored all test images.
        for path in tmp_path.glob("mine/*/result.json"):
            record = json.loads(path.read_text())
            del record["excluded_test_indices"]
            for entry in (record, *record["history"]):
                entry["accuracy"] = 0.7
            path.write_text(json.dumps(record))
        new_runs = []
        result = run_local_challenge(dataset, tmp_path, on_run=new_runs.append)
        assert new_runs == []
    (method, _), (baseline, _) = leaderboard(result, target=0.5)
    assert (method.accuracy, method.seeds_at_target) == (0, 0)
    assert baseline.lead == pytest.approx(-1 / 3)
    assert "9 test images, without 21 that are copies" in format_summary(result)[0]
    assert "9 test images, without 21 that are copies" in write_report(result).read_text("utf-8")


def test_paths_expand_the_home_directory(stripes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    run_local_challenge(stripes, "~/out", seeds=1)
    new_runs = []
    result = run_local_challenge(stripes, "~/out", seeds=1, on_run=new_runs.append)
    assert new_runs == []
    assert write_report(replace(result, folder="~/out")) == tmp_path / "home/out/report.html"
    assert [path.name for path in tmp_path.iterdir()] == ["home"]


PAPER_ONLY = replace(LINEAR_METHOD, presets={"paper": Settings(epochs=1)}, controls=())
TUNED_FIRST = replace(PAPER_ONLY, presets={"tuned": Settings(epochs=2), **PAPER_ONLY.presets})
TWO_METHODS = [TUNED_FIRST, replace(TUNED_FIRST, name="other")]


@pytest.mark.parametrize("preset", [None, "paper"])
def test_version_1_directory_resumes_as_paper(preset, stripes, tmp_path):
    run_local_challenge(stripes, tmp_path, [PAPER_ONLY], seeds=1)
    sha256 = DataDescription.from_dataset(stripes).sha256
    manifest = {"format_version": 1, "data_sha256": sha256, "preset": None, "quick": False}
    (tmp_path / "challenge.json").write_text(json.dumps(manifest))
    before = snapshot_runs(tmp_path)
    with pytest.raises(RunError, match="differs in: preset"):
        run_local_challenge(stripes, tmp_path, [TUNED_FIRST], preset="tuned")
    for options in ({"preset": preset}, {}, {"overwrite": True}):
        records = run_local_challenge(stripes, tmp_path, TWO_METHODS, **options).records
        assert [(record.preset, len(record.history)) for record in records] == [("paper", 1)] * 4
        assert before.items() <= snapshot_runs(tmp_path).items()


def test_new_directory_uses_the_first_preset_and_keeps_an_explicit_one(stripes, tmp_path):
    for methods in ([TUNED_FIRST], TWO_METHODS):
        records = run_local_challenge(stripes, tmp_path, methods).records
        assert {record.preset for record in records} == {"tuned"}
    run_local_challenge(stripes, tmp_path, [TUNED_FIRST], preset="paper", overwrite=True)
    with pytest.raises(RunError, match="resume it with preset='paper'"):
        run_local_challenge(stripes, tmp_path, [TUNED_FIRST])


def test_challenge_run_equals_direct_training(stripes, tmp_path):
    records = run_local_challenge(stripes, tmp_path).records
    expected = train(LINEAR_METHOD.plan(), stripes, seed=1).record
    assert [epoch.train_loss for epoch in records[1].history] == [
        epoch.train_loss for epoch in expected.history
    ]


@pytest.mark.parametrize("names", [["a", "A"], ["../a"], [".lock"]])
def test_names_that_collide_or_leave_the_directory_are_refused(names, stripes, tmp_path):
    methods = [replace(FAILING_METHOD, name=name) for name in names]
    with pytest.raises(RunError, match="a name of its own"):
        run_local_challenge(stripes, tmp_path, methods)


def build_fake_runs(is_correct_by_seed):
    """Return stand-ins for records, for test images whose label is always 1."""
    return [
        SimpleNamespace(
            accuracy=is_correct.mean(), predictions=is_correct.astype(int), excluded_test_indices=()
        )
        for is_correct in is_correct_by_seed
    ]


def test_interval_of_one_seed_is_the_paired_t_interval():
    first, second = np.random.default_rng(0).random((2, 200)) < [[0.9], [0.8]]
    runs = (build_fake_runs([first]), build_fake_runs([second]))
    difference, margin = estimate_accuracy_difference(*runs, np.ones(200, int))
    expected = stats.ttest_rel(1.0 * first, 1.0 * second).confidence_interval()
    assert (difference - margin, difference + margin) == pytest.approx(expected)


def test_interval_covers_the_true_difference_when_seeds_and_images_vary():
    generator = np.random.default_rng(0)

    def draw_runs(difficulties, mean_accuracy):
        return build_fake_runs(
            difficulties + 0.05 * generator.standard_normal(300)
            < generator.normal(mean_accuracy, 0.03)
            for _ in range(4)
        )

    covered_count = 0
    for _ in range(300):
        difficulties = generator.random(300)
        runs = (draw_runs(difficulties, 0.7), draw_runs(difficulties, 0.6))
        difference, margin = estimate_accuracy_difference(*runs, np.ones(300, int))
        covered_count += abs(difference - 0.1) <= margin
    assert 0.92 < covered_count / 300 < 0.995
