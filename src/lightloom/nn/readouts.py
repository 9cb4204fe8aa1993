"""Readouts with one column for each outcome."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightloom.backends.devices import uses_triton
from lightloom.backends.fock_index import IntArray
from lightloom.backends.inspection import first_column_contains
from lightloom.backends.measurement import SLOSMeasurement
from lightloom.backends.primitives import can_read_under_transforms, read_under_transforms
from lightloom.backends.reference import compute_squared_norm, normalise_amplitudes
from lightloom.backends.simulation import check_state_space_memory
from lightloom.fock.bounds import CountBound
from lightloom.fock.columns import LayerInputs, UnitaryColumns
from lightloom.fock.distribution import OutcomeDistribution, build_slos_distribution
from lightloom.fock.experiment import Experiment
from lightloom.fock.generating import MAX_PERMANENT_PHOTONS
from lightloom.fock.selected import SelectedSource
from lightloom.fock.states import check_state_table, dual_rail_states
from lightloom.fock.tables import ColumnGather, build_histogram, find_unique_rows
from lightloom.nn.evaluators import (
    MIN_FLOAT32_SUCCESS,
    EnumeratedEvaluator,
    Evaluator,
    ExactEvaluator,
    PostselectedEvaluator,
    ReadoutResult,
    TensorFunction,
    can_read_on_host,
)
from lightloom.nn.reader import Readout, Tally, get_working_size

_BYTES_PER_OUTCOME = 24  # One row's probability, amplitude and gradient.


@dataclass(frozen=True)
class Probabilities(Readout):
    """Report the probability of every outcome that the detectors can give.

    Columns are in descending lexicographic order, as `layer.outcomes` lists them.

    Example:
        >>> layer = ll.PhotonicLayer(ll.Circuit(2).bs(0), [1, 1], ll.Probabilities())
        >>> layer.outcomes.tolist()
        [[2, 0], [1, 1], [0, 2]]
        >>> layer().round(decimals=3).tolist()
        [0.5, 0.0, 0.5]

    References:
        Heurtel, Mansfield, Senellart and Valiron, "Strong simulation of linear optical processes",
        arXiv:2206.10549.
    """


@dataclass(frozen=True)
class Amplitudes(Readout):
    """Report the complex amplitude of every outcome, renormalised after post-selection.

    The output state must be pure: no noisy sources, loss, imperfect detectors or measurements.

    Example:
        >>> layer = ll.PhotonicLayer(ll.Circuit(2).bs(0), [1, 0], ll.Amplitudes())
        >>> torch.allclose(layer(), torch.tensor([1, 1j]) / 2**0.5)
        True
    """

    sees_phases = True
    is_distribution = False

    def build_evaluator(self, experiment: Experiment) -> Evaluator:
        if experiment.is_adaptive or not experiment.is_noiseless:
            raise ValueError(
                "readout Amplitudes() needs a pure state, but noisy sources, loss, imperfect "
                "detectors and measurements inside the circuit give a mixed one: "
                "use Probabilities()"
            )
        distribution = experiment.build_distribution(amplitudes=True)
        working_size = get_working_size(experiment, distribution)
        if not experiment.selection.accepts_all:
            return _PostselectedAmplitudeEvaluator(distribution, working_size)
        return ExactEvaluator(
            distribution.outcome_count,
            distribution.get_outcomes,
            distribution.evaluate,
            working_size=working_size,
        )


class _PostselectedAmplitudeEvaluator(PostselectedEvaluator):
    def __init__(self, distribution: OutcomeDistribution, working_size: int) -> None:
        super().__init__(
            distribution.outcome_count,
            distribution.get_outcomes,
            False,
            working_size,
            distribution.typical_success,
        )
        self._distribution = distribution

    def compute_sums(self, inputs: LayerInputs) -> tuple[Tensor, Tensor]:
        amplitudes = self._distribution.evaluate(inputs)
        return amplitudes, compute_squared_norm(amplitudes).sum(1)

    def divide_sums(self, sums: Tensor, success: Tensor) -> Tensor:
        return sums * success.rsqrt()[:, None]

    def normalise_sums(self, sums: Tensor, success: Tensor) -> Tensor:
        return normalise_amplitudes(sums)[0]


@dataclass(frozen=True)
class CollisionFree(Readout):
    """Report the outcomes with at most one photon in each mode, renormalised to sum to 1.

    `layer.run` also returns the probability of such an outcome. Where it is 0, the values are
    uniform.

    Example:
        >>> layer = ll.PhotonicLayer(ll.Circuit(3).bs(1), [1, 1, 0], ll.CollisionFree())
        >>> layer.outcomes.tolist()
        [[1, 1, 0], [1, 0, 1], [0, 1, 1]]
        >>> layer().round(decimals=3).tolist()
        [0.5, 0.5, 0.0]
    """

    def restricted(self, experiment: Experiment) -> Experiment:
        detectors = map(experiment.get_detector, experiment.selection.shown)
        if all(detector.get_max_reading(2) < 2 for detector in detectors):
            raise ValueError(
                "readout CollisionFree() needs detectors that can see a collision. With threshold "
                "detectors, use Probabilities() and min_photons"
            )
        columns = range(len(experiment.selection.shown))
        bounds = [CountBound((column,), 0, 1) for column in columns]
        return experiment.with_postselection(_is_collision_free, bounds)

    def shortcut(self, experiment: Experiment) -> Evaluator | None:
        if not experiment.is_ideal:
            return None
        photon_counts = experiment.sources.photon_counts
        measurement = SLOSMeasurement(experiment.mode_count, photon_counts, collision_free=True)
        photon_count = sum(photon_counts)
        if photon_count > experiment.mode_count:
            raise ValueError(
                f"readout CollisionFree() has no outcomes: state has {photon_count} photons in "
                f"{experiment.mode_count} modes"
            )
        check_state_space_memory(measurement.fock_index, photon_count, _BYTES_PER_OUTCOME)
        return _CollisionFreeEvaluator(experiment.unitary_columns, measurement)


class _CollisionFreeEvaluator(EnumeratedEvaluator):
    """Normalises inside the SLOS kernel, unless the success probability is requested."""

    def __init__(self, unitary_columns: UnitaryColumns, measurement: SLOSMeasurement) -> None:
        distribution = build_slos_distribution(unitary_columns, measurement)
        outcome_count = distribution.outcome_count
        super().__init__(outcome_count, distribution.get_outcomes, distribution.evaluate)
        if unitary_columns.stages:
            self.working_size = distribution.workspace_size
        normalised = replace(measurement, normalised=True)
        thresholded = replace(normalised, min_success=MIN_FLOAT32_SUCCESS)
        self._compute_normalised = unitary_columns.fuse_measurement(normalised)
        self._compute_thresholded = unitary_columns.fuse_measurement(thresholded)
        self._uniform_probability = float(np.float32(1 / outcome_count))

    def evaluate(self, inputs: LayerInputs, need_success: bool) -> ReadoutResult:
        if need_success:
            return super().evaluate(inputs, need_success)
        features = inputs.features
        if features.dtype == torch.float32 and self.output_size > 1 and can_read_on_host(features):
            values = self._compute_thresholded(inputs)
            # The kernel makes a row exactly uniform if its success is at or below the threshold.
            if not first_column_contains(values, self._uniform_probability):
                return ReadoutResult(values)
            is_inexact = values.numpy(force=True)[:, 0] == self._uniform_probability
            return self._replace_rows(ReadoutResult(values), inputs, is_inexact)
        # The GPU kernels scale the amplitudes, which extends the range of float32.
        if features.dtype == torch.float64 or self.output_size == 1 or uses_triton(features):
            return ReadoutResult(self._compute_normalised(inputs))
        if can_read_under_transforms(features):
            values = self._compute_thresholded(inputs)
            if self._uniform_probability not in read_under_transforms(values):
                return ReadoutResult(values)
        return self._evaluate_in_float64(inputs)


class Outcomes(Readout):
    """Report the probabilities of selected outcomes.

    For ideal photons each costs at most one permanent, however many other outcomes exist.

    Args:
        outcomes: Distinct Fock states, as a list or a (outcome_count, modes) array. Herald modes
            are left out.

    Raises:
        ValueError: If a state is repeated, or, when the layer is built, cannot occur.

    Example:
        >>> layer = ll.PhotonicLayer(ll.Circuit(2).bs(0), [1, 1], ll.Outcomes([[1, 1], [2, 0]]))
        >>> layer().round(decimals=3).tolist()
        [0.0, 0.5]
    """

    is_complete = False
    has_fixed_columns = True

    def __init__(self, outcomes: Any) -> None:
        self._table = check_state_table("outcomes", outcomes)

    def __repr__(self) -> str:
        return f"Outcomes({len(self._table)} chosen)"

    def tally(self, experiment: Experiment) -> Tally:
        columns = experiment.selection.shown
        table = check_state_table("outcomes", self._table, len(columns))
        min_total, max_total = experiment.get_total_range()
        max_counts = [experiment.get_max_total([column]) for column in columns]
        totals = table.sum(1)
        is_impossible = (table > max_counts).any(1) | (totals < min_total) | (totals > max_total)
        if is_impossible.any():
            raise ValueError(
                f"outcomes holds {table[is_impossible][0].tolist()}, which these photons and "
                "detectors cannot give"
            )
        return build_histogram_tally(table)

    def shortcut(self, experiment: Experiment) -> Evaluator | None:
        photon_count = experiment.max_photon_count
        if not experiment.is_ideal or not 0 < photon_count <= MAX_PERMANENT_PHOTONS:
            return None
        table = self._table
        sorted_table, indices = find_unique_rows(table)
        terms = np.array([experiment.sources.photon_counts])
        source = SelectedSource(
            experiment.unitary_columns, terms, sorted_table, is_superposed=False, amplitudes=False
        )
        reorder = ColumnGather(indices)
        working_size = source.workspace_size + reorder.workspace_size
        return ExactEvaluator(len(table), lambda: table, source, reorder, working_size)


@dataclass(frozen=True)
class DualRail(Readout):
    """Report the probabilities of the qubit strings 00...0, 00...1 and so on.

    Each pair of modes is a qubit. The values are conditional on one photon in every pair.

    Example:
        >>> layer = ll.PhotonicLayer(ll.Circuit(4).bs(2), ll.dual_rail("10"), ll.DualRail())
        >>> layer().round(decimals=3).tolist()
        [0.0, 0.0, 0.5, 0.5]
    """

    has_fixed_columns = True

    def restricted(self, experiment: Experiment) -> Experiment:
        mode_count = len(experiment.selection.shown)
        if mode_count % 2 or not mode_count:
            raise ValueError(
                "readout DualRail() needs an even number of modes besides the heralds, "
                f"got {mode_count}"
            )
        bounds = [CountBound((column, column + 1), 1, 1) for column in range(0, mode_count, 2)]
        return experiment.with_postselection(_is_dual_rail, bounds)

    def tally(self, experiment: Experiment) -> Tally:
        qubit_count = len(experiment.selection.shown) // 2
        return build_histogram_tally(np.asarray(dual_rail_states(qubit_count)))


def build_histogram_tally(table: IntArray) -> Tally:
    """Return the tally with one column for each outcome in `table`."""
    return Tally(len(table), lambda: table, partial(_build_table_histogram, table))


def _build_table_histogram(table: IntArray, outcomes: IntArray) -> TensorFunction:
    return build_histogram(outcomes, table)


def _is_collision_free(outcomes: Tensor) -> Tensor:
    return (outcomes <= 1).all(1)


def _is_dual_rail(outcomes: Tensor) -> Tensor:
    return (outcomes[:, ::2] + outcomes[:, 1::2] == 1).all(1)
