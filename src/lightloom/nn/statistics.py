"""Readouts of the first and second moments of the photon counts."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lightloom.backends.devices import DeviceConstant
from lightloom.backends.fock_index import IntArray
from lightloom.backends.measurement import Intensities
from lightloom.fock.columns import LayerInputs
from lightloom.fock.experiment import Experiment
from lightloom.fock.generating import MAX_PERMANENT_PHOTONS, VacuumHeraldedMeans
from lightloom.fock.moments import (
    compute_correlations,
    compute_mean_counts,
    estimate_correlation_workspace,
    estimate_mean_workspace,
)
from lightloom.fock.tables import ColumnGather, enumerate_states
from lightloom.nn.evaluators import Evaluator, ExactEvaluator, PostselectedEvaluator, TensorFunction
from lightloom.nn.reader import Readout, Tally


@dataclass(frozen=True)
class MeanCounts(Readout):
    """Report the mean photon count of each mode.

    It has a closed form, also under noise, so it works for hundreds of modes and photons.

    Example:
        >>> layer = ll.PhotonicLayer(ll.Circuit(2).bs(0), [3, 0], ll.MeanCounts())
        >>> layer().round(decimals=3).tolist()
        [1.5, 1.5]
    """

    is_distribution = False
    has_fixed_columns = True

    def tally(self, experiment: Experiment) -> Tally:
        mode_count = len(experiment.selection.shown)
        return Tally(mode_count, lambda: np.eye(mode_count, dtype=np.int64), _CountSums)

    def shortcut(self, experiment: Experiment) -> Evaluator | None:
        if not _has_closed_form(experiment):
            return None
        tally = self.tally(experiment)
        sources = experiment.sources
        unitary_columns = experiment.unitary_columns
        if experiment.is_ideal:
            measurement = Intensities(tally.width, sources.photon_counts)
            compute = unitary_columns.fuse_measurement(measurement)
            working_size = compute.workspace_size if unitary_columns.stages else 0
            return ExactEvaluator(tally.width, tally.columns, compute, None, working_size)

        selection = experiment.selection
        if selection.accepts_all:
            reduce = _Moments(compute_mean_counts, experiment)
            working_size = unitary_columns.workspace_size
            working_size += estimate_mean_workspace(experiment.mode_count, sources)
            return ExactEvaluator(tally.width, tally.columns, unitary_columns, reduce, working_size)

        has_only_vacuum_heralds = not (selection.rules or any(selection.heralds.values()))
        can_use_permanents = (
            experiment.detector_array.is_exact
            and sources.has_single_permanent
            and 0 < sources.max_photon_count <= MAX_PERMANENT_PHOTONS
        )
        if has_only_vacuum_heralds and can_use_permanents:
            return _VacuumHeraldedEvaluator(experiment, tally)
        return None


@dataclass(frozen=True)
class Correlations(Readout):
    """Report ⟨nᵢnⱼ⟩ for each pair of modes i ≤ j, in row-major order.

    Like `MeanCounts`, it has a closed form and enumerates no outcomes.

    Example:
        >>> layer = ll.PhotonicLayer(ll.Circuit(2).bs(0), [2, 0], ll.Correlations())
        >>> layer().round(decimals=3).tolist()
        [1.5, 0.5, 1.5]
    """

    is_distribution = False
    has_fixed_columns = True

    def tally(self, experiment: Experiment) -> Tally:
        mode_count = len(experiment.selection.shown)
        pair_count = mode_count * (mode_count + 1) // 2
        shape = (mode_count, mode_count)
        upper_triangle = ColumnGather(np.ravel_multi_index(np.triu_indices(mode_count), shape))
        get_outcomes = partial(enumerate_states, mode_count, 2)
        return Tally(pair_count, get_outcomes, partial(_CountProductSums, upper_triangle))

    def shortcut(self, experiment: Experiment) -> Evaluator | None:
        if not (_has_closed_form(experiment) and experiment.selection.accepts_all):
            return None
        tally = self.tally(experiment)
        unitary_columns = experiment.unitary_columns
        reduce = _Moments(compute_correlations, experiment)
        working_size = unitary_columns.workspace_size
        working_size += estimate_correlation_workspace(experiment.mode_count, experiment.sources)
        return ExactEvaluator(tally.width, tally.columns, unitary_columns, reduce, working_size)

    def estimate_tally_size(self, experiment: Experiment, outcome_count: int) -> int:
        mode_count = len(experiment.selection.shown)
        return 2 * mode_count * (outcome_count + mode_count)


class _CountSums:
    """Computes Σₖ weights[k] · outcomes[k]."""

    def __init__(self, outcomes: IntArray) -> None:
        self._outcomes = DeviceConstant(torch.from_numpy(outcomes).float())

    def __call__(self, weights: Tensor) -> Tensor:
        return (weights[:, None] @ self._outcomes.like(weights))[:, 0]


class _CountProductSums:
    """Computes Σₖ weights[k] · outcomes[k, i] · outcomes[k, j] for i ≤ j."""

    def __init__(self, upper_triangle: TensorFunction, outcomes: IntArray) -> None:
        self._upper_triangle = upper_triangle
        self._outcomes = DeviceConstant(torch.from_numpy(outcomes).float())

    def __call__(self, weights: Tensor) -> Tensor:
        outcomes = self._outcomes.like(weights)
        matrices = (outcomes.mT * weights[:, None]) @ outcomes
        return self._upper_triangle(matrices.flatten(1))


class _Moments:
    """Applies a closed form from `fock.moments` to an experiment's unitary columns."""

    def __init__(self, compute: Callable[..., Tensor], experiment: Experiment) -> None:
        self._compute = compute
        self._sources = experiment.sources
        self._detector_array = experiment.detector_array

    def __call__(self, columns: Tensor) -> Tensor:
        return self._compute(columns, self._sources, self._detector_array)


class _VacuumHeraldedEvaluator(PostselectedEvaluator):
    """Computes the mean counts, given that all heralds read 0, from permanents."""

    def __init__(self, experiment: Experiment, tally: Tally) -> None:
        selection = experiment.selection
        is_herald = np.isin(range(experiment.mode_count), list(selection.heralds))
        self._unitary_columns = experiment.unitary_columns
        self._means = VacuumHeraldedMeans(experiment.sources, experiment.detector_array, is_herald)
        self._drop_heralds = ColumnGather(np.array(selection.shown))
        working_size = self._unitary_columns.workspace_size + self._means.workspace_size
        super().__init__(tally.width, tally.columns, False, working_size)

    def compute_sums(self, inputs: LayerInputs) -> tuple[Tensor, Tensor]:
        sums, success = self._means(self._unitary_columns(inputs))
        return self._drop_heralds(sums), success


def _has_closed_form(experiment: Experiment) -> bool:
    is_linear = all(detector.is_number_resolving for detector in experiment.detectors)
    return experiment.is_boson_sampling and is_linear and not experiment.sources.needs_normalising
