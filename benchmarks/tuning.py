"""The grid searches behind the tuned presets: `python -m benchmarks.tuning [METHOD...]`.

A method and each of its baselines get equally many points, which are scored on a held-out sixth
of the training images.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

from lightloom.challenge import METHODS, Sweep, run_sweep
from lightloom.data import load_dataset

LOW_RATES = [0.001, 0.003, 0.01]
MEDIUM_RATES = [0.003, 0.01, 0.03]
HIGH_RATES = [0.01, 0.03, 0.1]


class Search(NamedTuple):
    """A grid, and the epochs of each trial if they are fewer than the preset's."""

    grid: dict[str, list[float]]
    epochs: int | None = None


SEARCHES = {
    "kernel-svm": Search({"penalty": [1, 10, 100]}),
    "dilation": Search({"learning_rate": HIGH_RATES, "augment": [0, 0.3]}, epochs=12),
    "qnn": Search(
        {
            "learning_rate": MEDIUM_RATES,
            "weight_decay": [0, 0.003],
            "penalty": [0.01, 0.03, 0.1, 1, 3, 10],
        },
        epochs=40,
    ),
    "glase": Search({"learning_rate": LOW_RATES}, epochs=4),
    "qcnn": Search({"learning_rate": HIGH_RATES, "augment": [0, 0.3]}, epochs=15),
    "pqk-conv": Search({"learning_rate": LOW_RATES}, epochs=6),
    "qconv": Search({"learning_rate": LOW_RATES, "augment": [0.3, 1]}, epochs=20),
    "quantum-train": Search({"learning_rate": MEDIUM_RATES}, epochs=15),
    "annotator": Search({"learning_rate": LOW_RATES}, epochs=10),
    "hybrid-features": Search({"learning_rate": MEDIUM_RATES, "augment": [0, 0.3]}),
    "transfer": Search({"learning_rate": [0.0003, 0.001, 0.003], "weight_decay": [0.001, 0.01]}),
    "ssl": Search({"learning_rate": MEDIUM_RATES, "view_strength": [0.7, 1.4]}, epochs=40),
    "graph-permanents": Search({"learning_rate": [0.003, 0.01], "superpixels": [6, 9, 12]}),
}
# These baselines take another model's settings.
UNTUNED_BASELINES = {("dilation", "same-rate"), ("graph-permanents", "cnn"), ("ssl", "random")}


def select_grid(model, grid):
    """Return the part of a method's `grid` that applies to `model`: the method, or a baseline."""
    fields = type(model.presets["tuned"]).model_fields
    if "penalty" in fields:
        return {"penalty": grid["penalty"]}
    selection = {name: values for name, values in grid.items() if name in fields}
    if model.name == "supervised":
        selection["augment"] = grid["view_strength"]
    return selection


def build_sweeps(name):
    """Yield a sweep for the method, and one for each of its tuned baselines."""
    method = METHODS[name]
    search = SEARCHES[name]
    settings = {"epochs": search.epochs} if search.epochs else {}
    for model in (method, *method.controls):
        if (name, model.name) not in UNTUNED_BASELINES:
            grid = select_grid(model, search.grid)
            yield Sweep(model, preset="tuned", grid=grid, settings=settings, seeds=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", default=SEARCHES)
    parser.add_argument("--data", default="perceval-challenge")
    parser.add_argument("--out", type=Path, default=Path("runs/tuning"))
    parser.add_argument("--processes", type=int)
    options = parser.parse_args()
    dataset = load_dataset(options.data)
    for name in options.methods:
        for sweep in build_sweeps(name):
            directory = options.out / name / sweep.method.name
            result = run_sweep(sweep, dataset, directory, processes=options.processes)
            scores = " ".join(
                point.failure or f"{100 * point.accuracy:.1f}" for point in result.points
            )
            best_values = result.best().values
            print(f"{name}, {sweep.method.name}: {best_values}; all points: {scores}", flush=True)


if __name__ == "__main__":
    main()
