"""Evaluation of a readout from the detection counts of a computer, instead of a simulation."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightloom._devices import create_numpy_generator
from lightloom._limits import MAX_SHOTS
from lightloom.backends.devices import CPU
from lightloom.backends.fock_index import IntArray
from lightloom.backends.memory import check_memory
from lightloom.fock.branch_circuits import BranchCircuit, build_branch_circuits
from lightloom.fock.columns import LayerInputs
from lightloom.fock.detectors import Detector
from lightloom.fock.experiment import Experiment
from lightloom.fock.tables import find_row_indices, find_unique_rows
from lightloom.nn.evaluators import ReadoutResult
from lightloom.nn.reader import Readout
from lightloom.nn.readouts import build_histogram_tally
from lightloom.nn.shots import ShotEvaluator, allocate_readings

_ROW_CHUNK_SIZE = 64
_BYTES_PER_VALUE = 32  # The float64 sums and their normalised copies.
_UNBOUNDED_PHOTON_COUNT = 2**16


class DetectionCounts(NamedTuple):
    """One row's results before post-selection. A shot is a run in which a photon is detected.

    Attributes:
        outcomes: The observed outcomes, shaped (outcome_count, modes).
        shots: How often each outcome occurred.
        detection_probability: The probability that a run is a shot.
        weights: Factors on the outcomes' frequencies, which correct for the computer's detectors.
            If they are given, an outcome of weight 0 and a run with no detection are invalid.
    """

    outcomes: np.ndarray
    shots: np.ndarray
    detection_probability: float
    weights: np.ndarray | None = None

    @classmethod
    def create_empty(cls, mode_count: int) -> "DetectionCounts":
        """Return the counts of a row with no shots."""
        return cls(np.zeros((0, mode_count), np.uint8), np.zeros(0, np.int64), 0.0)


# From inputs and the shots of each row to the counts of all rows, one branch circuit after another.
type CountFunction = Callable[[LayerInputs, int], list[DetectionCounts]]


class Computer(ABC):
    """The base class of the values of a layer's `computer` argument.

    Attributes:
        is_simulator: Whether it has no dark counts of its own, so that the layer's are added.
        is_dry_run: Whether it returns no shots by design, so that empty rows are no error.
    """

    is_simulator = False
    is_dry_run = False

    @abstractmethod
    def build_count_function(
        self, experiment: Experiment, branch_circuits: Sequence[BranchCircuit]
    ) -> CountFunction:
        """Check that the computer can run an experiment, and prepare its circuits.

        Args:
            experiment: The layer's experiment.
            branch_circuits: One static circuit for each path through the feed-forward branches.

        Returns:
            The function that runs a batch.
        """


class WeightedOutcomes(NamedTuple):
    """One row's observed outcomes, which may repeat, in the columns of the experiment.

    Attributes:
        outcomes: Shaped (outcome_count, columns).
        shots: How often each occurred. Runs with no detection have a probability, but no shots.
        probabilities: The estimated probability of each.
        is_valid: Whether the experiment allows each one's total photon count.
    """

    outcomes: IntArray
    shots: IntArray
    probabilities: np.ndarray
    is_valid: np.ndarray


class BranchMerger:
    """Combines the counts of an experiment's branch circuits into the experiment's outcomes."""

    def __init__(
        self,
        experiment: Experiment,
        branch_circuits: Sequence[BranchCircuit],
        adds_dark_counts: bool,
    ) -> None:
        self._branches = [
            _BranchCountConverter(experiment, branch_circuit, adds_dark_counts)
            for branch_circuit in branch_circuits
        ]

    def merge(self, counts: Sequence[DetectionCounts]) -> WeightedOutcomes:
        """Merge one row's counts. The result is empty if any branch has no valid shot."""
        results = [
            branch.convert_counts(branch_counts)
            for branch, branch_counts in zip(self._branches, counts, strict=True)
        ]
        parts = [outcomes for outcomes, _ in results]
        if len(parts) == 1:
            return parts[0]
        valid_probabilities = [probability for _, probability in results]
        merged = WeightedOutcomes(*map(np.concatenate, zip(*parts, strict=True)))
        if not (all(valid_probabilities) and merged.probabilities[merged.is_valid].any()):
            return WeightedOutcomes(*(field[:0] for field in merged))
        # A branch with more photons loses more runs, so each is conditioned on a valid run.
        sizes = [len(part.shots) for part in parts]
        probabilities = merged.probabilities / np.repeat(valid_probabilities, sizes)
        scale = np.mean(valid_probabilities) / probabilities[merged.is_valid].sum()
        return merged._replace(probabilities=probabilities * scale)


class _BranchCountConverter:
    """Interprets the counts of one branch circuit."""

    def __init__(
        self, experiment: Experiment, branch_circuit: BranchCircuit, adds_dark_counts: bool
    ) -> None:
        path = branch_circuit.path
        self._branch_circuit = branch_circuit
        self._detectors = [
            experiment.detectors[path.original_modes[mode]] for mode in path.measured_modes
        ]
        self._max_readings = np.array(
            [detector.get_max_reading(_UNBOUNDED_PHOTON_COUNT) for detector in self._detectors]
        )
        has_dark_counts = any(detector.dark_count for detector in experiment.detectors)
        self._adds_dark_counts = adds_dark_counts and has_dark_counts
        totals = branch_circuit.basis.sum(1)
        self._min_total = totals.min() if experiment.conserves_photon_count else 0
        self._max_total = totals.max() if experiment.conserves_photon_count else math.inf

    def convert_counts(self, counts: DetectionCounts) -> tuple[WeightedOutcomes, float]:
        """Return the outcomes that select this branch, and the probability of any valid run."""
        branch_circuit = self._branch_circuit
        # The last row is for runs with no detection, and the last column for modes with no light.
        table = np.zeros((len(counts.shots) + 1, branch_circuit.circuit.modes + 1), np.int64)
        table[:-1, :-1] = counts.outcomes
        # The computer's detectors may resolve more photons than the layer's.
        table = np.minimum(table[:, branch_circuit.measured_modes], self._max_readings)

        shots = np.append(counts.shots, 0)
        shot_count = int(counts.shots.sum())
        detection_probability = min(max(counts.detection_probability, 0), 1)
        vacuum_probability = 1 - detection_probability
        shot_weight = detection_probability / max(shot_count, 1)
        probabilities = shots * shot_weight
        probabilities[-1] = vacuum_probability * (shot_count > 0)
        # Each outcome's label is 0 for runs with no detection, or else selects its weight.
        labels = (shots > 0).astype(np.int64)
        weights = np.ones(2)
        if counts.weights is not None:
            weights, indices = np.unique(counts.weights, return_inverse=True)
            weights = np.append(0.0, weights)
            labels[:-1] = 1 + indices

        if self._adds_dark_counts and shot_count and detection_probability:
            vacuum_count = math.ceil(shot_count * vacuum_probability / detection_probability)
            vacuum_count = min(vacuum_count, MAX_SHOTS)
            # One more column carries the labels from before the dark counts.
            marked, run_counts = _add_dark_counts(
                np.column_stack([table, labels]),
                np.append(counts.shots, vacuum_count),
                self._detectors,
            )
            table = marked[:, :-1]
            labels = marked[:, -1]
            is_shot = labels > 0
            shots = run_counts * is_shot
            vacuum_weight = vacuum_probability / max(vacuum_count, 1)
            probabilities = run_counts * np.where(is_shot, shot_weight, vacuum_weight)

        totals = table.sum(1)
        is_valid = (self._min_total <= totals) & (totals <= self._max_total)
        if counts.weights is not None:
            is_valid &= weights[labels] > 0
            probabilities = probabilities * np.where(is_valid, weights[labels], 1)
            # Sampling error can lift the corrected total above 1.
            probabilities /= max(probabilities[is_valid].sum(), 1)
        is_selected = branch_circuit.path.is_selected_by(table)
        outcomes = WeightedOutcomes(
            table[is_selected][:, branch_circuit.path.outcome_columns],
            shots[is_selected],
            probabilities[is_selected],
            is_valid[is_selected],
        )
        return outcomes, float(probabilities[is_valid].sum())


class HardwareEvaluator(ShotEvaluator):
    """Estimates a readout on a computer, with the gradient of the simulation.

    It accepts only outcomes that the simulation can give, so both have the same columns and scale.
    """

    def __init__(
        self, readout: Readout, experiment: Experiment, shots: int, computer: Computer
    ) -> None:
        self._restricted = readout.restricted(experiment)
        branch_circuits = build_branch_circuits(experiment)
        self._count_detections = computer.build_count_function(self._restricted, branch_circuits)
        self._merger = BranchMerger(experiment, branch_circuits, computer.is_simulator)
        self._possible_outcomes = None
        tally = readout.tally(self._restricted)
        if tally is None:
            self._possible_outcomes = readout.build_evaluator(experiment).get_outcomes()
            tally = build_histogram_tally(self._possible_outcomes)
        self._tally = tally
        super().__init__(readout, experiment, shots, tally.width, tally.columns)

    def evaluate(self, inputs: LayerInputs, need_success: bool) -> ReadoutResult:
        # Everything that can raise runs before any shot is billed.
        exact = self.evaluate_for_gradient(inputs)
        row_count = len(inputs.features)
        job = f"A batch of {row_count:,} with {self.output_size:,} results each"
        byte_count = _BYTES_PER_VALUE * row_count * self.output_size
        check_memory(byte_count, CPU, job, "Try a smaller batch.")

        rows = self._run_rows(inputs, self.shots)
        chunk_count = max(math.ceil(row_count / _ROW_CHUNK_SIZE), 1)
        chunks = [self._tally_rows(list(islice(rows, _ROW_CHUNK_SIZE))) for _ in range(chunk_count)]
        sums, success, accepted_shots = map(torch.cat, zip(*chunks, strict=True))
        return self.build_result(inputs, sums, success, accepted_shots, exact)

    def sample(self, inputs: LayerInputs, shots: int) -> tuple[Tensor, Tensor]:
        """Return the readings and whether each is accepted. Missing shots are rejected zeros."""
        readings, is_accepted = allocate_readings(inputs, shots, len(self._restricted.column_modes))
        readings.zero_()
        is_accepted.zero_()
        for index, row in enumerate(self._run_rows(inputs, shots)):
            shot_counts = row.shots
            weights = row.probabilities / shot_counts.clip(min=1) * (shot_counts > 0)
            if not np.allclose(weights[shot_counts > 0], weights.max(initial=0), atol=0):
                # Branches and detector corrections give shots unequal weights. Thinning evens them.
                generator = create_numpy_generator()
                shot_counts = generator.binomial(shot_counts, weights / weights.max())
            order = np.repeat(np.arange(len(row.outcomes)), shot_counts)
            order = order[torch.randperm(len(order), device="cpu").numpy()][:shots]
            accepts = row.is_valid & self._accepts(row.outcomes)
            readings[index, : len(order)] = torch.from_numpy(row.outcomes[order])
            is_accepted[index, : len(order)] = torch.from_numpy(accepts[order])
        return readings, is_accepted

    def _run_rows(self, inputs: LayerInputs, shots: int) -> Iterator[WeightedOutcomes]:
        counts = self._count_detections(inputs, shots)
        row_count = len(inputs.features)
        return (self._merger.merge(counts[row::row_count]) for row in range(row_count))

    def _tally_rows(self, rows: list[WeightedOutcomes]) -> tuple[Tensor, Tensor, Tensor]:
        """Return each row's sums over accepted runs, success probability and accepted shots."""
        column_count = len(self._restricted.column_modes)
        shape = (len(rows), max([1, *(len(row.shots) for row in rows)]))
        outcomes = np.zeros((*shape, column_count), np.int64)
        shots = np.zeros(shape)
        probabilities = np.zeros(shape)
        for index, row in enumerate(rows):
            size = len(row.shots)
            outcomes[index, :size] = row.outcomes
            shots[index, :size] = row.shots * row.is_valid
            probabilities[index, :size] = row.probabilities * row.is_valid
        is_accepted = self._accepts(outcomes.reshape(-1, column_count)).reshape(shape)
        weights = torch.from_numpy(probabilities * is_accepted)
        sums = self._tally.over(self._drop_heralds(outcomes))(weights)
        return sums, weights.sum(1), torch.from_numpy((shots * is_accepted).sum(1))

    def _accepts(self, outcomes: IntArray) -> np.ndarray:
        shown = self._drop_heralds(outcomes)
        totals = shown.sum(1)
        min_total, max_total = self._restricted.get_total_range()
        is_accepted: np.ndarray = self._restricted.selection.accepts(outcomes)
        is_accepted &= (min_total <= totals) & (totals <= max_total)
        table = self._possible_outcomes
        if table is not None and min_total < max_total:
            is_accepted &= find_row_indices(shown, table) < len(table)
        return is_accepted

    def _drop_heralds(self, outcomes: IntArray) -> IntArray:
        selection = self._restricted.selection
        return outcomes[..., selection.shown] if selection.heralds else outcomes


def _add_dark_counts(
    table: IntArray, run_counts: IntArray, detectors: Sequence[Detector]
) -> tuple[IntArray, IntArray]:
    """Sample dark counts for outcomes that occurred `run_counts` times.

    A dark count acts as one more photon, so its effect depends only on the reading. Columns past
    the last detector are unchanged.
    """
    generator = create_numpy_generator()
    for column, detector in enumerate(detectors):
        if not detector.dark_count:
            continue
        readings = table[:, column]
        free_wire_probability = 1 - readings / (detector.wires or math.inf)
        is_unsaturated = readings < (detector.max_count or math.inf)
        probability = detector.dark_count * free_wire_probability * is_unsaturated
        incremented_counts = generator.binomial(run_counts, probability)
        incremented = table + (np.arange(table.shape[1]) == column)
        run_counts = np.concatenate([run_counts - incremented_counts, incremented_counts])
        occurs = run_counts > 0
        table, indices = find_unique_rows(np.vstack([table, incremented])[occurs])
        run_counts = np.bincount(indices, run_counts[occurs]).astype(np.int64)
    return table, run_counts
