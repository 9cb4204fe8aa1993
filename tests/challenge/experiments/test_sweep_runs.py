"""Grids and searches: what they score on, resuming, failures and ties."""

import json
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from challenge.toy_experiments import (
    GRID,
    MLP_METHOD,
    MLPSettings,
    build_mlp_model,
    copy_training_images_to_test,
    run_local_sweep,
    select_images,
)
from scipy import stats

import lightloom as ll
from lightloom.challenge import (
    ABLATIONS,
    Point,
    Range,
    RunError,
    Settings,
    Sweep,
    SweepResult,
    find_method,
    held_out,
    load_run,
    score,
    train,
)
from lightloom.challenge._execution import jobs, local
from lightloom.challenge._experiments.search_space import build_search_spaces
from lightloom.data import LabelledImages
from lightloom.report.sweep import format_summary, write_report

SEARCH = Sweep(
    MLP_METHOD,
    search={
        "learning_rate": Range(1e-6, 0.1, log=True),
        "width": Range(4, 9, step=2),
        "activation": ["relu", "tanh"],
    },
    trials=16,
    seeds=1,
    controls=["linear"],
    at_once=3,
)
SHOTS_GRID = Sweep(
    find_method("qnn"),
    grid={"noise.shots": [None, 1]},
    settings={"modes": 4, "photons": 2, "epochs": 1},
    preset="paper",
    seeds=1,
)


def list_scores(result):
    return [(point.control, point.values, point.accuracies) for point in result.points]


@pytest.fixture
def trained_plans(monkeypatch):
    plans = []

    def record_and_train(plan, *args, **kwargs):
        plans.append(plan)
        return train(plan, *args, **kwargs)

    monkeypatch.setattr(jobs, "train", record_and_train)
    return plans


def test_validation_set_is_a_sixth_of_each_class(stripes):
    labels = np.repeat([2, 0, 1], [60, 3, 1])
    images = np.arange(64, dtype=np.float32).reshape(-1, 1, 1)
    split = held_out(replace(stripes, train=LabelledImages(images, labels), test=None))
    assert np.bincount(split.test.labels).tolist() == [1, 0, 10]
    assert sorted([*split.train.images.flat, *split.test.images.flat]) == list(range(64))
    assert (labels[split.test.images.astype(int).ravel()] == split.test.labels).all()


def test_grid_equals_direct_training_and_needs_no_test_images(stripes, tmp_path):
    result = run_local_sweep(GRID, replace(stripes, test=None), tmp_path)
    assert [(point.control, *point.values.values()) for point in result.points] == [
        *((None, rate, width) for rate in (0.001, 0.1) for width in (2, 8)),
        *(("linear", rate) for rate in (0.001, 0.1)),
    ]
    validation = held_out(stripes)
    for point in result.points:
        plan = MLP_METHOD.plan("paper", point.control).changed(**point.values)
        records = [train(plan, validation, seed=seed).record for seed in (0, 1)]
        expected = [record.accuracy for record in records]
        assert point.accuracies == tuple(expected)
        assert point.accuracy == pytest.approx(np.mean(expected))
        assert point.deviation == pytest.approx(np.std(expected, ddof=1))
        is_correct = np.array([record.predictions for record in records]) == validation.test.labels
        assert result.image_accuracies[point.folder].tolist() == is_correct.mean(0).tolist()
    assert result.best().accuracy == max(point.accuracy for point in result.points[:4])
    assert result.best("linear").values == {"learning_rate": 0.1}


def test_pretraining_in_a_sweep_excludes_validation_and_test_images(stripes, tmp_path):
    masks = []

    def build_model(task, settings):
        masks.append(task.is_scored(np.concatenate([stripes.train.images, stripes.test.images])))
        return build_mlp_model(task, settings)

    sweep = Sweep(replace(MLP_METHOD, build=build_model), grid={"width": [2]}, seeds=1)
    run_local_sweep(sweep, stripes, tmp_path)
    assert masks[0][:150].sum() == len(held_out(stripes).test)
    assert masks[0][150:].all()


def test_sweep_on_test_images_selects_nothing_and_reports_real_sizes(stripes, tmp_path):
    grid = {"train_images": np.array([30, 200, 900])}
    result = run_local_sweep(Sweep(MLP_METHOD, grid=grid, seeds=1, on_test=True), stripes, tmp_path)
    assert [point.values["train_images"] for point in result.points] == [30, 150]
    assert result.points[1].accuracy == train(MLP_METHOD.plan(), stripes).record.accuracy
    assert result.best() is None
    assert result.find_ties() == []
    assert "No winner is named" in write_report(result).read_text("utf-8")


def test_points_that_differ_only_in_noise_share_a_model(stripes, tmp_path, trained_plans):
    exact, sampled = run_local_sweep(SHOTS_GRID, stripes, tmp_path).points
    measurements = []
    extended = replace(SHOTS_GRID, grid={"noise.shots": [None, 1, 2]})
    result = run_local_sweep(extended, stripes, tmp_path, on_run=measurements.append)
    assert result.points[:2] == (exact, sampled)
    assert [measurement.is_new for measurement in measurements] == [False, False, True]
    assert result.image_accuracies == {}

    distinguishable = replace(SHOTS_GRID, grid={"noise.indistinguishability": [0]})
    result = run_local_sweep(distinguishable, stripes, tmp_path, overwrite=True)
    assert len(trained_plans) == 1
    run = load_run(tmp_path / exact.folder / "seed-0")
    validation = held_out(stripes)
    assert exact.accuracy == score(run, validation)
    assert sampled.accuracy == score(run, validation, shots=1)
    noise = ll.Noise(indistinguishability=0)
    assert result.points[0].accuracy == score(run, validation, noise=noise)
    assert "only scored under" in write_report(result).read_text("utf-8")


def test_interrupted_sweep_resumes_and_can_be_extended(stripes, tmp_path, trained_plans):
    def interrupt(measurement):
        if len(trained_plans) == 5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_local_sweep(GRID, stripes, tmp_path, on_run=interrupt)
    run_local_sweep(GRID, stripes, tmp_path)
    assert len(trained_plans) == 12
    extended = replace(GRID, grid={"width": [2, 4, 8], "learning_rate": [0.001, 0.1]})
    assert len(run_local_sweep(extended, stripes, tmp_path).points) == 8
    assert len(trained_plans) == 16


def test_changed_sweep_is_refused(stripes, tmp_path):
    result = run_local_sweep(GRID, stripes, tmp_path)
    write_report(result)
    summary = (tmp_path / "result.json").read_bytes()
    for changes, key in [
        ({"seeds": 1}, "seeds"),
        ({"on_test": True}, "data"),
        ({"settings": {"epochs": 2}}, "settings"),
        ({"grid": {"learning_rate": [0.1], "width": [2, 8]}}, "points"),
        ({"method": replace(MLP_METHOD, presets={"paper": MLPSettings(epochs=2)})}, "preset"),
    ]:
        with pytest.raises(RunError, match=f"differs in: {key};"):
            run_local_sweep(replace(GRID, **changes), stripes, tmp_path)
    with pytest.raises(RunError, match="already holds a run"):
        run_local_sweep(GRID, stripes, tmp_path / result.points[0].folder / "seed-0")
    assert (tmp_path / "result.json").read_bytes() == summary


def test_damaged_run_is_retrained_only_with_overwrite(stripes, tmp_path, trained_plans):
    result = run_local_sweep(GRID, stripes, tmp_path)
    (tmp_path / result.points[0].folder / "seed-0" / "result.json").write_text("{")
    with pytest.raises(RunError, match=r"not valid JSON.*overwrite=True"):
        run_local_sweep(GRID, stripes, tmp_path)
    repaired = run_local_sweep(GRID, stripes, tmp_path, overwrite=True)
    assert list_scores(repaired) == list_scores(result)
    assert len(trained_plans) == 13


def test_sweep_on_reordered_data_reuses_no_run(stripes, tmp_path, trained_plans):
    sweep = Sweep(MLP_METHOD, grid={"width": [2]}, seeds=1)
    run_local_sweep(sweep, stripes, tmp_path)
    reordered = replace(stripes, train=select_images(stripes.train, np.arange(150)[::-1]))
    with pytest.raises(RunError, match="differs in: data;"):
        run_local_sweep(sweep, reordered, tmp_path)
    run_local_sweep(sweep, reordered, tmp_path, overwrite=True)
    assert len(trained_plans) == 2


def test_old_scores_that_include_training_images_are_corrected(stripes, tmp_path, trained_plans):
    dataset = copy_training_images_to_test(stripes, 21)
    sweep = replace(SHOTS_GRID, on_test=True)
    expected = list_scores(run_local_sweep(sweep, dataset, tmp_path))
    for path in tmp_path.glob("runs/*/seed-0/*.json"):  # 0.3.0 scored all test images.
        content = json.loads(path.read_text()) | {"accuracy": 1.0}
        del content["excluded_test_indices" if path.name == "result.json" else "excluded_images"]
        path.write_text(json.dumps(content))
    result = run_local_sweep(sweep, dataset, tmp_path)
    assert list_scores(result) == expected
    assert len(trained_plans) == 1
    assert any("on the 9 test images" in line for line in format_summary(result))


def test_failing_points_stop_no_other_and_never_win(stripes, tmp_path):
    points = [
        {"width": 3, "activation": "tanh"},
        {"learning_rate": 1e30},
        {"note": "=<script>$x^$"},
    ]
    result = run_local_sweep(Sweep(MLP_METHOD, points=points, seeds=2), stripes, tmp_path)
    invalid, diverged, valid = result.points
    assert "tanh needs another width" in invalid.failure
    assert "diverged" in diverged.failure
    assert result.best() == valid
    assert valid.values["width"] == 4
    page = write_report(result).read_text("utf-8")
    assert "2 of 3 points FAILED" in page
    assert "<script" not in page
    assert "\"'=<script>" in (tmp_path / "results.csv").read_text()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "nothing to sweep"),
        ({"grid": {"widht": [1]}}, "unknown setting 'widht'"),
        ({"grid": {"shots": [1]}}, "write noise.shots"),
        ({"grid": {"width": [2, 0]}}, "width=0"),
        ({"grid": {"learning_rate": [float("inf")]}}, "finite"),
        ({"grid": {"noise.g2": [0, 2]}}, "g2 must be"),
        ({"grid": {"activation": "relu"}}, "needs a list"),
        ({"grid": {"width": range(1, 10**12)}}, "needs a list"),
        (
            {"grid": dict.fromkeys(("width", "epochs", "batch_size"), range(1, 1000))},
            "limit is 20,000",
        ),
        ({"grid": {"width": [3]}, "settings": {"activation": "tanh"}}, "can run at no point"),
        ({"grid": {"width": [3]}, "settings": {"width": 2}}, "both set and swept"),
        ({"grid": {"width": [3]}, "points": [{"width": 2}]}, "both in a point and in the grid"),
        ({"grid": {"width": [3]}, "controls": ["cnn"]}, "unknown control"),
        ({"grid": {"width": [3]}, "seeds": 0}, "seeds must be"),
        ({"grid": {"width": [3]}, "search": {"activation": ["relu"]}}, "not both"),
        ({"search": {"width": [3]}, "on_test": True}, "may not score on the test images"),
        ({"search": {"width": Range(4, 2)}}, "must rise"),
        ({"search": {"width": Range(1, 2.5)}}, "integer"),
        ({"search": {"width": Range(1, 5, step=1.5)}}, "step"),
        ({"search": {"augment": Range(0, 1, log=True)}}, "from above 0"),
        ({"search": {"activation": Range("relu", "tanh")}}, "give choices"),
    ],
)
def test_invalid_sweep_is_refused_before_anything_is_written(fields, message, stripes, tmp_path):
    with pytest.raises(RunError, match=message):
        run_local_sweep(Sweep(MLP_METHOD, **fields), stripes, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", sorted(set(Settings.model_fields) - {"train_images"}))
def test_epoch_settings_are_not_swept_for_a_model_without_epochs(name):
    grid = {name: [getattr(Settings(), name)]}
    with pytest.raises(RunError, match=f"sweeping {name} has no effect on kernel-svm"):
        build_search_spaces(Sweep(find_method("kernel-svm"), grid=grid), 100)
    sweep = Sweep(find_method("qnn"), grid=grid, controls=["linear-svm"])
    _, svm_space = build_search_spaces(sweep, 100)
    assert [candidate.values for candidate in svm_space.candidates] == [{}]


def test_old_manifest_that_swept_augment_for_an_svm_resumes(stripes, tmp_path, trained_plans):
    sweep = replace(SHOTS_GRID, grid={"augment": [0, 1]}, controls=["linear-svm"])
    run_local_sweep(sweep, stripes, tmp_path)
    manifest = json.loads((tmp_path / "sweep.json").read_text())
    manifest["points"][-1:] = [["linear-svm", {"augment": value}] for value in (0.0, 1.0)]
    (tmp_path / "sweep.json").write_text(json.dumps(manifest))
    run_local_sweep(sweep, stripes, tmp_path)
    assert len(trained_plans) == 3


def test_search_improves_and_is_independent_of_completion_order(
    stripes, tmp_path, monkeypatch, trained_plans
):
    result = run_local_sweep(SEARCH, stripes, tmp_path / "ordered")
    method_points = result.points[:16]
    baseline_points = result.points[16:]
    assert [list(point.values) for point in baseline_points] == [["learning_rate"]] * 16
    assert {point.values["width"] for point in method_points} == {4, 6, 8}
    accuracies = [point.accuracy for point in baseline_points]
    assert np.mean(accuracies[10:]) > np.mean(accuracies[:10])
    assert write_report(result).read_text("utf-8").count("<figure") == 2

    generator = random.Random(0)

    def run_in_random_order(dataset, pending_jobs, process_count):
        while pending_jobs:
            pending_jobs.rotate(generator.randrange(len(pending_jobs)))
            job = pending_jobs.pop()
            yield job, job.build_function()(dataset)

    monkeypatch.setattr(local, "run_locally", run_in_random_order)
    trained_plans.clear()
    run_local_sweep(replace(SEARCH, trials=12), stripes, tmp_path / "shuffled")
    extended = run_local_sweep(SEARCH, stripes, tmp_path / "shuffled")
    assert list_scores(extended) == list_scores(result)
    assert len(trained_plans) == len({point.folder for point in result.points})
    reseeded = run_local_sweep(
        replace(SEARCH, trials=1, search_seed=1), stripes, tmp_path / "other"
    )
    assert reseeded.points[0].values != method_points[0].values


def test_runs_use_one_thread_and_restore_the_callers_count(stripes, tmp_path):
    thread_counts = []

    def build_model(task, settings):
        thread_counts.append(torch.get_num_threads())
        return build_mlp_model(task, settings)

    sweep = Sweep(replace(MLP_METHOD, build=build_model), grid={"width": [2]}, seeds=1)
    initial_count = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        run_local_sweep(sweep, stripes, tmp_path)
        assert (thread_counts, torch.get_num_threads()) == ([1], 2)
    finally:
        torch.set_num_threads(initial_count)


def test_output_path_expands_the_home_directory(stripes, tmp_path, monkeypatch, trained_plans):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    sweep = Sweep(MLP_METHOD, grid={"width": [2]}, seeds=1)
    run_local_sweep(sweep, stripes, "~/out")
    result = run_local_sweep(sweep, stripes, "~/out")
    assert len(trained_plans) == 1
    assert write_report(replace(result, folder=Path("~/out"))) == tmp_path / "home/out/report.html"
    assert [path.name for path in tmp_path.iterdir()] == ["home"]


def test_every_point_of_every_ablation_has_valid_settings():
    for ablations in ABLATIONS.values():
        for sweep in ablations.values():
            spaces = build_search_spaces(sweep, 6000)
            assert spaces[0].size > 1
            candidates = [candidate for space in spaces for candidate in space.candidates]
            assert [candidate.error for candidate in candidates if candidate.error] == []
            assert sweep.on_test != bool(sweep.search)


def build_result(stripes, directory, accuracies_by_point, image_accuracies=(), image_count=1000):
    """Return the result of a grid over `width`, with the given accuracy of each seed."""
    points = [
        Point(
            control=None,
            number=number,
            values={"width": number + 1},
            settings={"width": number + 1},
            accuracy=np.mean(accuracies),
            deviation=np.std(accuracies, ddof=1) if len(accuracies) > 1 else None,
            accuracies=accuracies,
            parameters=1,
            train_seconds=1,
            folder=str(number),
            failure=None,
        )
        for number, accuracies in enumerate(accuracies_by_point)
    ]
    grid = {"width": range(1, len(points) + 1)}
    sweep = Sweep(MLP_METHOD, grid=grid, seeds=len(accuracies_by_point[0]))
    dataset = replace(stripes, test=select_images(stripes.test, np.arange(image_count) % 30))
    by_directory = {str(number): values for number, values in enumerate(image_accuracies)}
    return SweepResult(directory, sweep, "paper", dataset, tuple(points), by_directory)


@pytest.mark.parametrize(
    ("accuracies", "image_count", "tied_numbers"),
    [
        pytest.param([(0.242, 0.362, 0.482), (0.31, 0.354, 0.398)], 1000, [1], id="seed noise"),
        pytest.param([(0.9,), (0.3,)], 1000, [1], id="one seed"),
        pytest.param([(1.0, 1.0), (1.0, 1.0)], 1000, [1], id="equal"),
        pytest.param([(0.9, 0.9), (0.8, 0.8)], 30, [1], id="few images"),
        pytest.param([(0.9, 0.9), (0.8, 0.8)], 1000, [], id="many images"),
        pytest.param([(0.9,) * 3, (0.8,) * 3, (0.4, 0.9, 0.95)], 1000, [2], id="noisy third"),
        pytest.param([(0.9, 0.91, 0.92), (0.5, 0.52, 0.54)], 1000, [], id="clear winner"),
    ],
)
def test_best_is_named_only_without_ties(accuracies, image_count, tied_numbers, stripes, tmp_path):
    result = build_result(stripes, tmp_path, accuracies, image_count=image_count)
    assert result.best().number == 0
    assert [point.number for point in result.find_ties()] == tied_numbers
    for text in ("\n".join(format_summary(result)), write_report(result).read_text("utf-8")):
        assert ("Best" in text) == (not tied_numbers)
        assert ("cannot be told apart" in text) == bool(tied_numbers)
    (best,) = json.loads((tmp_path / "result.json").read_text())["best"]
    assert best["tied_with"] == tied_numbers


@pytest.mark.parametrize("extra_error_count", [3, 4])
def test_tie_of_deterministic_models_follows_the_paired_t_test(
    extra_error_count, stripes, tmp_path
):
    first = (np.arange(200) >= 20).astype(float)
    second = (np.arange(200) >= 20 + extra_error_count).astype(float)
    accuracies = [(first.mean(),) * 2, (second.mean(),) * 2]
    result = build_result(stripes, tmp_path, accuracies, [first, second], 200)
    is_significant = stats.ttest_rel(first, second).pvalue < 0.05
    assert is_significant == (extra_error_count == 4)
    assert bool(result.find_ties()) != is_significant


def test_equal_models_rarely_have_a_winner(stripes, tmp_path):
    generator = np.random.default_rng(0)
    winner_count = 0
    for _ in range(300):
        is_correct = generator.random((2, 3, 200)) < generator.normal(0.7, 0.03, (2, 3, 1))
        accuracies = [tuple(row) for row in is_correct.mean(2)]
        result = build_result(stripes, tmp_path, accuracies, is_correct.mean(1), 200)
        winner_count += not result.find_ties()
    assert winner_count / 300 <= 0.05
