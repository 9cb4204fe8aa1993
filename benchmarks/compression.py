"""Compare all compression methods at equal size, and ablate the gain.

Usage: `python -m benchmarks.compression TRAIN TEST`. At full scale it takes hours. Running it again
resumes. The tables of all finished runs are printed after each run.
"""

import argparse
import json
import shutil
import statistics
import time
from functools import partial
from pathlib import Path

import transformers

from lightloom._devices import find_device
from lightloom._io import RESULT, compute_digest, expand_path, write_files
from lightloom.cli._assignments import parse_assignments, parse_settings
from lightloom.compress import PRESETS, TASKS, Pool, compress, evaluate, select_matmul_dtype

# The reduced budget takes about ten minutes of training on two cores.
DATA_BUDGET = {
    "calibration_tokens": 32_768,
    "sensitivity_tokens": 8192,
    "validation_tokens": 2048,
    "batch_size": 2,
}
TRAINING_BUDGET = {"local_steps": 32, "local_batch": 1024, "steps": 160}
BASELINE_SETTINGS = {
    "svd": {},
    "fwsvd": {},
    "asvd": {"ranks": "uniform"},
    "svd-llm": {},
    "swift-svd": {},
    "swift-svd-dynamic": {},
}
GAIN_METHODS = ("quloc", "optimised-svd", "free-gain", "frozen-gain", "quloc-pool")
ROW_NAMES = ("dense", *GAIN_METHODS, *BASELINE_SETTINGS, "paper")


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", help="the text to fit on")
    parser.add_argument("test", nargs="+", help="texts to score on")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--remove", type=float, default=0.2)
    parser.add_argument(
        "--out", type=expand_path, default="runs/compression", help="scores and shared checkpoints"
    )
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies both stages' steps")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="change a setting of the tuned rows",
    )
    parser.add_argument("--scored", type=int, default=32_768, help="tokens to score of each text")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument(
        "--rates",
        type=float,
        nargs="+",
        default=[1, 0.5, 2],
        help="multiples of the learning rate to try, with g = 1",
    )
    parser.add_argument(
        "--only",
        nargs="+",
        choices=ROW_NAMES,
        default=ROW_NAMES,
        metavar="ROW",
        help=f"some of {', '.join(ROW_NAMES)}",
    )
    parser.add_argument(
        "--task-files", help="also score the six tasks in this directory, at seed 0"
    )
    parser.add_argument("--limit", type=int, default=100, help="questions of each task")
    return parser.parse_args()


def print_finished_stage(progress):
    if progress.done == progress.total:
        print(f"  {progress.stage}: {progress.total:,} steps done", flush=True)


class CompressionStudy:
    """The runs behind the tables. Each result is cached in a JSON file under `--out`."""

    def __init__(self, options):
        self.options = options
        self.checkpoint_directory = options.out / "checkpoints"
        changes = parse_settings(PRESETS["tuned"], parse_assignments("--set", options.set))
        self.data_budget = {name: changes.get(name, value) for name, value in DATA_BUDGET.items()}
        scaled_steps = {
            name: max(1, round(TRAINING_BUDGET[name] * options.scale))
            for name in ("local_steps", "steps")
        }
        self.paper_settings = self.data_budget | TRAINING_BUDGET | scaled_steps
        self.tuned_settings = self.paper_settings | changes
        self.precision = str(select_matmul_dtype("auto", find_device(None))).removeprefix("torch.")

    def get_row(self, name, seed):
        """Return the scores of one row of the tables."""
        options = self.options
        if name in BASELINE_SETTINGS or name == "dense":
            recipe = {"settings": self.data_budget | BASELINE_SETTINGS.get(name, {})}
        elif name == "paper":
            recipe = {"preset": "paper", "settings": self.paper_settings}
        else:
            recipe = {"settings": self.tuned_settings | {"rate": self.select_rate()}}
        with_tasks = options.task_files is not None and seed == 0
        key = [seed, recipe, options.test, options.scored, with_tasks and options.limit]
        measure = partial(self.measure_row, name, seed, recipe, with_tasks)
        return self.get_or_compute(name, key, measure)

    def measure_row(self, name, seed, recipe, with_tasks):
        if name == "dense":
            return self.score_model(self.options.model, with_tasks)
        directory, record = self.compress_model("quloc" if name == "paper" else name, seed, recipe)
        scores = self.score_model(directory, with_tasks)
        shutil.rmtree(directory)
        return scores | {"seed": seed, "settings": record["settings"]}

    def select_rate(self):
        """Select one rate for all gains: the best on the validation set for g = 1 and seed 0."""
        base_rate = self.tuned_settings.get("rate", PRESETS["tuned"].rate)
        rates = [base_rate * factor for factor in self.options.rates]
        return rates[0] if len(rates) == 1 else min(rates, key=self.get_validation_perplexity)

    def get_validation_perplexity(self, rate):
        settings = self.tuned_settings | {"rate": rate}
        compress_model = partial(self.compress_model, "optimised-svd", 0, {"settings": settings})
        return self.get_or_compute("rate", settings, lambda: compress_model()[1])["perplexity"]

    def compress_model(self, method, seed, recipe):
        """Return the compressed model's directory and its record."""
        options = self.options
        directory = self.get_path(method, seed, recipe)
        if not (directory / RESULT).exists():
            compress(
                options.model,
                options.train,
                directory,
                remove=options.remove,
                method=method,
                seed=seed,
                pool=Pool.simulated() if method == "quloc-pool" else None,
                checkpoints=self.checkpoint_directory,
                on_progress=print_finished_stage,
                **recipe,
            )
            # Stage II's checkpoints are large, and no other run shares them.
            for path in self.checkpoint_directory.glob("stage2-*"):
                path.unlink()
        return directory, json.loads((directory / RESULT).read_text())

    def score_model(self, model, with_tasks):
        options = self.options
        evaluate_model = partial(evaluate, model, precision=self.precision)
        results = [evaluate_model(text, max_tokens=options.scored) for text in options.test]
        scores = {
            "parameters": results[0].parameters,
            "perplexities": [result.perplexity for result in results],
        }
        if with_tasks:
            result = evaluate_model(
                tasks=list(TASKS), task_files=options.task_files, limit=options.limit
            )
            scores["accuracy"] = result.accuracy
        return scores

    def get_or_compute(self, name, key, compute):
        path = self.get_path(name, key).with_suffix(".json")
        if not path.exists():
            print(f"Running {name}", flush=True)
            start_time = time.process_time()
            result = compute() | {"core_seconds": time.process_time() - start_time}
            write_files(path.parent, {path.name: json.dumps(result).encode()})
        return json.loads(path.read_text())

    def get_path(self, name, *key_parts):
        options = self.options
        digest = compute_digest(options.model, options.train, options.remove, *key_parts)
        return options.out / f"{name}-{digest}"


def print_table(headings, rows):
    for cells in (headings, ["---"] * len(headings), *rows):
        print(f"| {' | '.join(cells)} |")
    print(flush=True)


def format_mean_and_deviation(values):
    if not values:
        return "not run"
    deviation = f" ± {statistics.stdev(values):.2f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.2f}{deviation}"


def print_tables(runs_by_name, texts):
    text_names = [Path(text).name for text in texts]
    method_rows = []
    gain_rows = []
    for name, runs in runs_by_name.items():
        first = runs[0]
        accuracy = f"{first['accuracy']:.1%}" if "accuracy" in first else "not run"
        perplexities = [f"{perplexity:,.2f}" for perplexity in first["perplexities"]]
        method_rows.append([name, f"{first['parameters']:,}", *perplexities, accuracy])
        if name in GAIN_METHODS:
            # Runs with the same seed see the same batches, so paired differences are less noisy.
            differences = [
                run["perplexities"][0] - photonic_run["perplexities"][0]
                for run, photonic_run in zip(runs, runs_by_name.get("quloc", []), strict=False)
            ]
            columns = [*zip(*(run["perplexities"] for run in runs), strict=True), differences]
            gain_rows.append([name, str(len(runs)), *map(format_mean_and_deviation, columns)])
    print_table(["Method, seed 0", "Parameters", *text_names, "Accuracy"], method_rows)
    print_table(
        ["Gain", "Seeds", *text_names, f"{text_names[0]} minus quloc's, by seed"], gain_rows
    )


def main():
    options = parse_arguments()
    transformers.logging.set_verbosity_error()
    study = CompressionStudy(options)
    print(f"Budget: {study.tuned_settings}; {options.scored:,} tokens scored in {study.precision}")
    runs_by_name = {}
    for seed in range(options.seeds):
        for name in options.only:
            if seed == 0 or name in GAIN_METHODS:
                runs_by_name.setdefault(name, []).append(study.get_row(name, seed))
                print_tables(runs_by_name, options.test)


if __name__ == "__main__":
    main()
