"""The pages, tables and terminal summaries of challenges and sweeps."""

import base64
import csv
import json
import re
from dataclasses import replace

import numpy as np
from challenge.toy_experiments import (
    CONSTANT_BASELINE,
    GRID,
    LINEAR_METHOD,
    MLP_METHOD,
    copy_training_images_to_test,
    run_local_challenge,
    run_local_sweep,
)

from lightloom.challenge import Settings, Sweep, find_method, leaderboard
from lightloom.report import challenge as challenge_report
from lightloom.report import sweep as sweep_report
from lightloom.report._result_figures import compute_confusion_matrix


def read_csv_rows(directory):
    return list(csv.DictReader((directory / "results.csv").read_text().splitlines()))


def read_first_svg(page_path):
    match = re.search(r"svg\+xml;base64,([^\"]*)", page_path.read_text("utf-8"))
    return base64.b64decode(match[1]).decode()


def test_challenge_files_hold_the_leaderboard_and_need_no_network(stripes, tmp_path):
    result = run_local_challenge(stripes, tmp_path)
    page = challenge_report.write_report(result, target=0.9).read_text("utf-8")
    (method, _), (baseline, _) = leaderboard(result, 0.9)
    summary = json.loads((tmp_path / "result.json").read_text())
    assert summary["leaderboard"] == [method.model_dump(), baseline.model_dump()]
    rows = [(row["control"], float(row["accuracy"])) for row in read_csv_rows(tmp_path)]
    assert rows == [("", method.accuracy), ("constant", 1 / 3)]
    links = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert all(link.startswith(("data:", "#")) for link in links)


def test_challenge_marks_baselines_that_cannot_be_told_apart(stripes, tmp_path):
    twin = replace(LINEAR_METHOD, name="twin", controls=())
    method = replace(LINEAR_METHOD, controls=(twin, CONSTANT_BASELINE))
    for seed_count, verdict in [(1, "undecided: one seed"), (2, "method ahead")]:
        result = run_local_challenge(stripes, tmp_path, [method], seeds=seed_count)
        summary = "\n".join(challenge_report.format_summary(result))
        assert re.search(r"twin [\d.]+%\*, constant 33.3%\n\* .* cannot be told apart", summary)
        assert ("one seed" in summary) == (seed_count == 1)
        page = challenge_report.write_report(result).read_text("utf-8")
        verdicts = re.findall(r"<td>(cannot be told apart|undecided.*?|\w+ ahead)</td>", page)
        assert verdicts == ["cannot be told apart", verdict]


def test_challenge_page_names_a_limit_on_the_training_images(stripes, tmp_path):
    presets = {"default": Settings(epochs=1, train_images=60)}
    method = replace(LINEAR_METHOD, presets=presets, controls=(), seeds=1)
    page_path = challenge_report.write_report(run_local_challenge(stripes, tmp_path, [method]))
    assert "60 of the training images" in page_path.read_text("utf-8")


def test_confusion_matrix_excludes_copies_of_training_images(stripes, tmp_path):
    dataset = copy_training_images_to_test(stripes, 21)
    (_, runs), _ = leaderboard(run_local_challenge(dataset, tmp_path))
    assert compute_confusion_matrix(runs, dataset).tolist() == np.roll(np.eye(3), 1, 0).tolist()


def test_challenge_page_shows_the_papers_analyses_and_escapes_labels(stripes, tmp_path):
    dataset = replace(stripes, source="<b>scans</b>", class_names=("<script>", "$x^$", "野生"))
    methods = [replace(find_method(name), controls=()) for name in ("qnn", "graph-permanents")]
    result = run_local_challenge(dataset, tmp_path, methods, quick=True)
    page = challenge_report.write_report(result).read_text("utf-8")
    analyses = ["t-SNE", "KL separability", "learned scale", "superpixels", "Confusion", "shots"]
    assert [text for text in [*analyses, "1026 weights"] if text not in page] == []
    assert "&lt;b&gt;scans" in page
    assert "<script" not in page


def test_sweep_files_hold_every_point(stripes, tmp_path):
    svg = read_first_svg(sweep_report.write_report(run_local_sweep(GRID, stripes, tmp_path)))
    labels = ["mine width=2", "mine width=8", "linear", "Validation accuracy"]
    assert [label for label in labels if label not in svg] == []
    summary = json.loads((tmp_path / "result.json").read_text())
    assert (summary["format_version"], summary["scored_on"]) == (1, "held-out")
    assert len(summary["best"]) == 2
    rows = read_csv_rows(tmp_path)
    expected = [point["accuracy"] for point in summary["points"]]
    assert [float(row["accuracy"]) for row in rows] == expected
    assert [row["width"] for row in rows] == ["2", "8", "2", "8", "", ""]


def test_sweep_legend_omits_names_that_the_axis_determines(stripes, tmp_path):
    points = [
        {"width": width, "batch_size": 9 * width, "activation": activation}
        for activation in ("relu", "tanh")
        for width in (4, 5)
    ]
    result = run_local_sweep(Sweep(MLP_METHOD, points=points, seeds=1), stripes, tmp_path)
    labels = re.findall(r">(mine[^<]*)<", read_first_svg(sweep_report.write_report(result)))
    assert labels == ["mine activation=relu", "mine activation=tanh"]


def test_sweep_summary_averages_a_model_over_the_noise(stripes, tmp_path):
    grid = {"photons": [1, 2], "noise.shots": [None, 1]}
    settings = {"modes": 4, "epochs": 1}
    sweep = Sweep(find_method("qnn"), grid=grid, settings=settings, preset="paper", seeds=1)
    result = run_local_sweep(sweep, stripes, tmp_path)
    means = np.reshape([point.accuracy for point in result.points], (2, 2)).mean(1)
    leader = f"qnn photons={1 + means.argmax()} ({100 * means.max():.1f}, averaged over the noise)"
    assert sweep_report.format_summary(result)[-1].startswith(f"No winner: {leader}")
