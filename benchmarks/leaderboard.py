"""The manual's leaderboard and its plot: `python -m benchmarks.leaderboard`.

Trains every tuned method and baseline on the challenge's data, and scores each run on the
challenge's 600 validation images and on MNIST's 10,000 test images. Run it again to resume, or to
add seeds.
"""

import argparse
import math
from pathlib import Path
from statistics import fmean, stdev

import matplotlib
import torch

from benchmarks.timing import start_table
from lightloom._devices import CPU
from lightloom.challenge import METHODS, leaderboard, load_run, run_challenge
from lightloom.challenge._training.classifier import compute_accuracy, predict_from_features
from lightloom.challenge._training.training_cost import TrainingCost, compute_shared_features
from lightloom.data import load_dataset
from lightloom.report._page import CLASSICAL_COLOUR, PHOTONIC_COLOUR, create_figure

# These baselines use labels that their method does not, so they are upper bounds.
UPPER_BOUNDS = {("ssl", "supervised")}


def compute_test_accuracy(run_directory, test):
    """Score a stored run on `test`, and cache the accuracy in the run's directory."""
    path = run_directory / "mnist-accuracy.txt"
    if not path.exists():
        model = load_run(run_directory).model
        images = torch.from_numpy(test.images)
        features = compute_shared_features(model, images, "mnist", TrainingCost(CPU))
        predictions = predict_from_features(model, features)
        path.write_text(str(compute_accuracy(predictions, torch.from_numpy(test.labels))))
    return float(path.read_text())


def format_accuracies(fractions):
    mean = f"{100 * fmean(fractions):.1f}"
    return f"{mean} ± {100 * stdev(fractions):.1f}" if len(fractions) > 1 else mean


def format_difference(fraction):
    return f"{100 * fraction:+.1f}".replace("-", "−")


def format_lead(standing):
    if standing.lead is None:
        return ""
    lead = format_difference(standing.lead)
    if standing.lead_low is None:
        return lead
    low = format_difference(standing.lead_low)
    high = format_difference(standing.lead_high)
    return f"{lead} ({low} to {high})"


def print_leaderboard(challenge, test):
    print_row = start_table(
        "Leaderboard",
        "Method, and its baselines",
        "Parameters",
        "Seeds",
        "Validation set",
        "Lead",
        "MNIST test set",
        "Published",
    )
    for standing, runs in leaderboard(challenge):
        test_accuracies = [compute_test_accuracy(challenge.folder_of(run), test) for run in runs]
        print_row(
            f"`{standing.control}`" if standing.control else f"**`{standing.method}`**",
            f"{standing.parameters:,}",
            standing.seeds,
            format_accuracies([run.accuracy for run in runs]),
            format_lead(standing),
            format_accuracies(test_accuracies),
            f"{100 * standing.published:.1f}" if standing.published else "",
        )


def find_best_baseline_accuracy(standings, method):
    accuracies = [
        standing.accuracy
        for standing in standings
        if standing.method == method
        and standing.control
        and (method, standing.control) not in UPPER_BOUNDS
    ]
    return max(accuracies, default=None)


def plot_leaderboard(standings, path):
    rows = [row for row in standings if row.control is None and row.method != "reference-cnn"]
    rows.sort(key=lambda row: row.accuracy)
    positions = range(len(rows))
    figure = create_figure(7, 4)
    axes = figure.subplots()

    def plot_errors(accuracies, marker, **style):
        errors = [100 * (1 - accuracy) if accuracy else math.nan for accuracy in accuracies]
        axes.plot(errors, positions, marker, markeredgewidth=2, **style)

    plot_errors([row.published for row in rows], "x", color="0.55", label="Published")
    plot_errors(
        [row.accuracy for row in rows], "o", color=PHOTONIC_COLOUR, label="Lightloom, tuned"
    )
    plot_errors(
        [find_best_baseline_accuracy(standings, row.method) for row in rows],
        "|",
        color=CLASSICAL_COLOUR,
        label="Its best classical baseline",
        markersize=11,
    )
    ticks = [0.5, 1, 2, 5, 10, 20, 50]
    axes.set(xscale="log", xlabel="Error on the challenge's validation set, % (lower is better)")
    axes.set_xticks(ticks, map(str, ticks))
    axes.set_yticks(positions, [row.method for row in rows])
    axes.grid(color="0.92")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "lightloom"}):
        figure.savefig(path, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", default=METHODS)
    parser.add_argument("--out", type=Path, default=Path("runs/leaderboard"))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--processes", type=int)
    options = parser.parse_args()
    test = load_dataset("mnist").test
    challenge = run_challenge(
        load_dataset("perceval-challenge"),
        options.out,
        options.methods,
        preset="tuned",
        seeds=options.seeds,
        processes=options.processes,
    )
    for failure in challenge.failures:
        print(failure)
    print_leaderboard(challenge, test)
    standings = [standing for standing, _ in leaderboard(challenge)]
    plot_leaderboard(standings, options.out / "leaderboard.svg")


if __name__ == "__main__":
    main()
