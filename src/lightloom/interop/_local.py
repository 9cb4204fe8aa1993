"""Execution on a Perceval computer in this process."""

import threading
from typing import Any

import numpy as np

from lightloom._devices import create_numpy_generator
from lightloom.interop._budget import Budget, Usage
from lightloom.interop._jobs import Batch, get_detection_probability, read_counts
from lightloom.interop._perceval import import_perceval, parse_states, use_exact_backend
from lightloom.nn.hardware import DetectionCounts


class LocalExecutor:
    """Runs batches one at a time, and counts their usage in memory."""

    def __init__(self, budget: Budget) -> None:
        self.usage = Usage()
        self._budget = budget
        self._lock = threading.Lock()  # A back end stores the circuit that it is running.

    def execute(self, batch: Batch) -> list[DetectionCounts]:
        computer = use_exact_backend(batch.target.computer)
        # For such back ends, Perceval's `sample_count` adds normal noise to the probabilities,
        # rounds, and puts all rounding errors on one outcome: a sixth of 1,000 shots at 10 modes
        # and 5 photons. So the shots are drawn here.
        draws_shots = _computes_probabilities(computer)
        command_name = "probs" if draws_shots else "sample_count"
        generator = create_numpy_generator()
        jobs = batch.split_into_jobs(range(len(batch)))
        counts_by_row = {}
        with self._lock:
            self._budget.check(self.usage, batch.compute_usage(jobs))
            for rows in jobs:
                computation = batch.build_computation(rows, command_name)
                self.usage = self.usage.add(batch.compute_usage([rows]))
                results = computer.execute(computation)["results_list"]
                mode_count = batch.get_mode_count(rows[0])
                for row, result in zip(rows, results, strict=True):
                    if draws_shots:
                        counts = _draw_counts(result, mode_count, batch.shots, generator)
                    else:
                        empty = DetectionCounts.create_empty(mode_count)
                        counts = read_counts(result, mode_count) or empty
                    counts_by_row[row] = counts
        return [counts_by_row[row] for row in range(len(batch))]


def _computes_probabilities(computer: Any) -> bool:
    """Return whether this is a strong simulator. Those are the ones that accept a state vector."""
    is_simulated = isinstance(computer, import_perceval().SimulatedComputer)
    return is_simulated and "SV" in computer.specs.constraints["accepted_state_kinds"]


def _draw_counts(
    result: Any, mode_count: int, shots: int, generator: np.random.Generator
) -> DetectionCounts:
    """Draw shots from a result that holds probabilities."""
    distribution = result["results"]
    if not len(distribution):
        # The input is vacuum. Sampling back ends return its empty runs as shots too.
        return DetectionCounts(np.zeros((1, mode_count), np.uint8), np.array([shots]), 1.0)
    probabilities = np.fromiter(distribution.values(), float).clip(min=0)
    shot_counts = generator.multinomial(shots, probabilities / probabilities.sum())
    observed = np.flatnonzero(shot_counts)
    outcomes = parse_states(distribution, mode_count, observed)
    return DetectionCounts(outcomes, shot_counts[observed], get_detection_probability(result))
