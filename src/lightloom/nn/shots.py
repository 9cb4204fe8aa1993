"""Estimation of a readout from a finite number of simulated shots."""

import math
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Self

import torch
from torch import Tensor

from lightloom._devices import create_numpy_generator
from lightloom._errors import RunError
from lightloom.backends.devices import CPU
from lightloom.backends.memory import check_memory
from lightloom.backends.progress import report_shots
from lightloom.fock.columns import LayerInputs
from lightloom.fock.distribution import OutcomeDistribution
from lightloom.fock.experiment import Experiment
from lightloom.fock.sampling import sample_categorical, sample_detections, should_enumerate
from lightloom.nn.chunking import add_chunking
from lightloom.nn.evaluators import (
    Evaluator,
    OutcomeFunction,
    ReadoutResult,
    compute_conditional_values,
)
from lightloom.nn.inputs import needs_gradient, split_rows
from lightloom.nn.reader import Readout, Tally

CHUNK_SIZE = 1 << 23  # Photon counts that are sampled at a time.
_SAMPLING_SIZE = 12  # Float32 equivalents of the float64 tensors that sampling one outcome needs.
_FAILURE_RATE = 0.01  # How often the recommended number of shots may still leave a row empty.
_IMPLAUSIBLE_MEAN = 14  # With this many expected, no shot is accepted less than once in a million.
_ACTIVE_STATISTICS: ContextVar["ShotStatistics | None"] = ContextVar("statistics", default=None)


class NoAcceptedShotsError(RunError):
    """A row has no accepted shot, so its conditional values are undefined."""


class ShotStatistics:
    """A context manager that counts the accepted shots of all layer calls inside it.

    Attributes:
        row_count: The number of rows that were estimated from shots.
        min_accepted: The minimum over all rows; 0 if there is no row.
        total_accepted: The accepted shots of all rows together.
    """

    def __init__(self) -> None:
        self.row_count = 0
        self.min_accepted = 0
        self.total_accepted = 0

    @property
    def mean_accepted(self) -> float:
        """The mean number of accepted shots in a row."""
        return self.total_accepted / max(self.row_count, 1)

    def __enter__(self) -> Self:
        self._token = _ACTIVE_STATISTICS.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _ACTIVE_STATISTICS.reset(self._token)


def record_accepted_shots(accepted_shots: Tensor) -> None:
    """Add one call's accepted shots to the active `ShotStatistics`, if there is one."""
    statistics = _ACTIVE_STATISTICS.get()
    if statistics is None or not len(accepted_shots):
        return
    counts = accepted_shots.tolist()
    previous = [statistics.min_accepted] if statistics.row_count else []
    statistics.min_accepted = min(counts + previous)
    statistics.total_accepted += sum(counts)
    statistics.row_count += len(counts)


def describe_empty_rows(accepted_shots: Tensor, shots: int, exact_success: float | None) -> str:
    """Return the message of a `NoAcceptedShotsError`.

    Args:
        accepted_shots: The accepted shots of each row.
        shots: The shots that each row took.
        exact_success: The lowest simulated success probability of an empty row, if it is known.
            A computer may accept far fewer shots than the layer's noise predicts.
    """
    row_count = len(accepted_shots)
    empty_count = int((accepted_shots == 0).sum())
    problem = f"{empty_count:,} of {row_count:,} rows have no accepted shot with shots={shots}"
    alternative = "layer.measure(x) returns such rows, with their accepted shots"
    if exact_success == 0:
        return (
            f"{problem}: the success probability is 0, so no number of shots is enough. "
            f"Relax the post-selection; {alternative}"
        )
    observed = float(accepted_shots.double().mean()) / shots
    if exact_success is not None and exact_success * shots < _IMPLAUSIBLE_MEAN:
        success = exact_success
        estimate = f"is {success:.3g}, so about"
    elif 0 < observed * shots < _IMPLAUSIBLE_MEAN:
        success = observed
        estimate = f"is about {success:.3g}, so about"
    else:
        # The rule of three: a 95% upper bound after no success in so many trials.
        success = min(3 / (shots * empty_count), 1)
        estimate = f"is below {success:.3g}, so at least"
    needed = max(math.log(row_count / _FAILURE_RATE) / success, 2 * shots)
    needed_text = f"{float(f'{needed:.2g}'):,.0f}" if needed < 1e15 else f"{needed:.2g}"
    return (
        f"{problem}: the success probability {estimate} {needed_text} shots are needed for every "
        f"row to have one. Raise shots or relax the post-selection; {alternative}"
    )


class ShotEvaluator(Evaluator):
    """The base of evaluators whose values are estimates and whose gradients are exact.

    Args:
        readout: The readout, not `Grouped`.
        experiment: The layer's experiment, before `readout.restricted`.
        shots: The number of runs of each row, including rejected ones.
    """

    def __init__(
        self,
        readout: Readout,
        experiment: Experiment,
        shots: int,
        output_size: int,
        get_outcomes: OutcomeFunction,
        working_size: int = 0,
    ) -> None:
        super().__init__(output_size, get_outcomes, working_size)
        self.readout = readout
        self.experiment = experiment
        self.shots = shots

    @cached_property
    def _exact_evaluator(self) -> Evaluator:
        """Built on demand, since sampling works at sizes at which the exact values do not."""
        exact = self.readout.build_evaluator(self.experiment)
        return add_chunking(exact, self.experiment.noise, is_deterministic=True)

    def evaluate_for_gradient(self, inputs: LayerInputs) -> ReadoutResult | None:
        """Return the exact result if a gradient is needed, and otherwise None."""
        if not needs_gradient(inputs, self.experiment.noise):
            return None
        try:
            return self._exact_evaluator.evaluate(inputs, True)
        except MemoryError as error:
            raise MemoryError(
                "The exact gradient does not fit in memory. To sample only, use torch.no_grad(); "
                f"to train, pass gradient=SPSA() or another estimator. {error}"
            ) from None

    def build_result(
        self,
        inputs: LayerInputs,
        sums: Tensor,
        success: Tensor,
        accepted_shots: Tensor,
        exact: ReadoutResult | None,
    ) -> ReadoutResult:
        """Normalise the estimates, which are float64 on the CPU, and attach the exact gradients."""
        values = compute_conditional_values(sums, success, self.readout.is_distribution)
        values = values.to(inputs.features)
        success = success.to(inputs.features)
        if exact is not None:
            values = _attach_exact_gradient(values, exact.values)
            success = _attach_exact_gradient(success, exact.get_success())
        return ReadoutResult(values, success, accepted_shots.long())


class _EventSampledEvaluator(ShotEvaluator):
    """Draws from the exact values of a readout that is a distribution."""

    def __init__(self, readout: Readout, experiment: Experiment, shots: int) -> None:
        exact = readout.build_evaluator(experiment)
        working_size = exact.working_size + _SAMPLING_SIZE * exact.output_size
        super().__init__(
            readout, experiment, shots, exact.output_size, exact.get_outcomes, working_size
        )
        self._exact = exact

    def evaluate(self, inputs: LayerInputs, need_success: bool) -> ReadoutResult:
        exact = self._exact.evaluate(inputs, True)
        # The extra column is for accepted runs that are none of the readout's events.
        conditional = _append_remainder(_convert_to_host(exact.values, self.readout.is_complete))
        probabilities = conditional * exact.get_success().detach().cpu()[:, None]
        counts = _sample_counts(probabilities, self.shots)
        accepted_shots = counts.sum(1)
        sums = counts[:, :-1] / self.shots
        return self.build_result(inputs, sums, accepted_shots / self.shots, accepted_shots, exact)


class _OutcomeSampledEvaluator(ShotEvaluator):
    """Draws from the enumerated outcomes, and applies a tally to their frequencies."""

    def __init__(self, readout: Readout, experiment: Experiment, shots: int, tally: Tally) -> None:
        restricted = readout.restricted(experiment)
        distribution = restricted.build_distribution()
        working_size = (
            distribution.workspace_size
            + _SAMPLING_SIZE * distribution.outcome_count
            + 3 * readout.estimate_tally_size(restricted, distribution.outcome_count)
        )
        super().__init__(readout, experiment, shots, tally.width, tally.columns, working_size)
        self._distribution = distribution
        self._accepts_all = restricted.selection.accepts_all
        self._reduce = tally.over(distribution.get_outcomes())

    def evaluate(self, inputs: LayerInputs, need_success: bool) -> ReadoutResult:
        probabilities = self._distribution.evaluate(inputs)
        counts = _sample_counts(_convert_to_host(probabilities, self._accepts_all), self.shots)
        accepted_shots = counts.sum(1)
        exact = None
        if probabilities.requires_grad:
            success = probabilities.sum(1)
            sums = self._reduce(probabilities)
            values = compute_conditional_values(sums, success, self.readout.is_distribution)
            exact = ReadoutResult(values, success)
        sums = self._reduce(counts) / self.shots
        return self.build_result(inputs, sums, accepted_shots / self.shots, accepted_shots, exact)


class _RunSampledEvaluator(ShotEvaluator):
    """Simulates each run, with no enumeration of the outcomes."""

    def __init__(self, readout: Readout, experiment: Experiment, shots: int, tally: Tally) -> None:
        working_size = experiment.unitary_columns.workspace_size + _SAMPLING_SIZE * tally.width
        super().__init__(readout, experiment, shots, tally.width, tally.columns, working_size)
        self._restricted = readout.restricted(experiment)
        self._tally = tally

    def evaluate(self, inputs: LayerInputs, need_success: bool) -> ReadoutResult:
        exact = self.evaluate_for_gradient(inputs)
        experiment = self._restricted
        selection = experiment.selection
        with torch.no_grad():
            columns = experiment.unitary_columns(inputs)
        row_count = len(columns)
        sums = torch.zeros(row_count, self.output_size, dtype=torch.float64, device="cpu")
        accepted_shots = sums.new_zeros(row_count)
        chunk_size = max(CHUNK_SIZE // (max(row_count, 1) * experiment.mode_count), 1)
        for start in range(0, self.shots, chunk_size):
            readings = _sample_runs(experiment, columns, min(chunk_size, self.shots - start))
            weights = _apply_selection(experiment, readings).double()
            if selection.heralds:
                readings = readings[..., selection.shown]
            sums += self._tally.over(readings.numpy())(weights)
            accepted_shots += weights.sum(1)
        success = accepted_shots / self.shots
        return self.build_result(inputs, sums / self.shots, success, accepted_shots, exact)


def build_sampled_evaluator(readout: Readout, experiment: Experiment, shots: int) -> ShotEvaluator:
    """Select the cheapest way to estimate `readout` from `shots` simulated runs of each row."""
    restricted = readout.restricted(experiment)
    tally = readout.tally(restricted)
    if tally is not None and _should_sample_runs(
        experiment, shots, restricted.estimate_selection_cost()
    ):
        return _RunSampledEvaluator(readout, experiment, shots, tally)
    if tally is None or readout.is_distribution:
        return _EventSampledEvaluator(readout, experiment, shots)
    return _OutcomeSampledEvaluator(readout, experiment, shots, tally)


class SimulatedSampler:
    """Simulates the single runs that `layer.sample` returns."""

    def __init__(self, experiment: Experiment) -> None:
        self._experiment = experiment

    @cached_property
    def _distribution(self) -> OutcomeDistribution:
        return self._experiment.build_unselected_distribution()

    @cached_property
    def _outcomes(self) -> Tensor:
        return torch.from_numpy(self._distribution.get_outcomes())

    @torch.no_grad()
    def sample(self, inputs: LayerInputs, shots: int) -> tuple[Tensor, Tensor]:
        """Return the (batch, shots, columns) readings, and whether each run is accepted."""
        experiment = self._experiment
        samples_runs = _should_sample_runs(
            experiment, shots, experiment.estimate_enumeration_cost()
        )
        if samples_runs:
            working_size = experiment.unitary_columns.workspace_size
        else:
            working_size = self._distribution.workspace_size
        column_count = len(experiment.column_modes)
        row_chunk_size = max(CHUNK_SIZE // (shots * column_count + working_size), 1)
        shot_chunk_size = max(CHUNK_SIZE // column_count, 1)

        readings, is_accepted = allocate_readings(inputs, shots, column_count)
        for index, chunk in enumerate(split_rows(inputs, row_chunk_size)):
            rows = slice(index * row_chunk_size, (index + 1) * row_chunk_size)
            if samples_runs:
                draw = partial(_sample_runs, experiment, experiment.unitary_columns(chunk))
            else:
                draw = partial(self._sample_outcomes, self._distribution.evaluate(chunk).cpu())
            for start in range(0, shots, shot_chunk_size):
                stop = min(start + shot_chunk_size, shots)
                drawn = draw(stop - start)
                readings[rows, start:stop] = drawn
                is_accepted[rows, start:stop] = _apply_selection(experiment, drawn)
        return readings, is_accepted

    def _sample_outcomes(self, probabilities: Tensor, shots: int) -> Tensor:
        readings = self._outcomes[sample_categorical(probabilities, shots, None)]
        report_shots(len(probabilities) * shots)
        return readings


def allocate_readings(inputs: LayerInputs, shots: int, column_count: int) -> tuple[Tensor, Tensor]:
    """Allocate the uninitialised results of `layer.sample` on the CPU, or raise `MemoryError`."""
    row_count = len(inputs.features)
    byte_count = row_count * shots * (8 * column_count + 1)
    job = f"{row_count * shots:,} shots of {column_count} modes"
    check_memory(byte_count, CPU, job, "Ask for fewer shots or rows at a time.")
    readings = torch.empty(row_count, shots, column_count, dtype=torch.int64, device="cpu")
    return readings, readings.new_empty(row_count, shots, dtype=torch.bool)


def _should_sample_runs(experiment: Experiment, shots: int, enumeration_cost: int) -> bool:
    if not experiment.is_boson_sampling or experiment.noise.overlaps is not None:
        return False
    return not should_enumerate(enumeration_cost, experiment.max_photon_count, shots)


def _sample_runs(experiment: Experiment, columns: Tensor, shots: int) -> Tensor:
    return sample_detections(columns, experiment.sources, experiment.detector_array, shots)


def _apply_selection(experiment: Experiment, readings: Tensor) -> Tensor:
    """Return whether each of the (batch, shots, columns) readings passes post-selection."""
    is_accepted = experiment.selection.accepts(readings.flatten(0, 1).numpy())
    return torch.from_numpy(is_accepted).view(readings.shape[:2])


def _attach_exact_gradient(estimate: Tensor, exact: Tensor) -> Tensor:
    if not exact.requires_grad:
        return estimate
    return estimate + (exact - exact.detach()).to(estimate.dtype)


def _convert_to_host(probabilities: Tensor, is_complete: bool) -> Tensor:
    """Return float64 on the CPU. If `is_complete`, renormalise, so that rounding loses no shot."""
    probabilities = probabilities.detach().to("cpu", torch.float64)
    return probabilities / probabilities.sum(1, keepdim=True) if is_complete else probabilities


def _append_remainder(probabilities: Tensor) -> Tensor:
    """Append a column with the probability of all other events."""
    remainder = 1 - probabilities.sum(1, keepdim=True)
    if not remainder.isfinite().all():
        raise ValueError(
            "shots need finite probabilities, but the input or the weights hold NaN or infinity"
        )
    return torch.cat([probabilities, remainder.clamp(min=0)], 1)


def _sample_counts(probabilities: Tensor, shots: int) -> Tensor:
    """Sample how often each event occurs in `shots` runs. A row may sum to less than 1."""
    probabilities = _append_remainder(probabilities)
    # A multinomial draw costs one binomial variate for each event, whatever the number of shots.
    if shots < 4 * probabilities.shape[1]:
        indices = sample_categorical(probabilities, shots, None)
        ones = probabilities.new_ones(()).expand(indices.shape)
        return torch.zeros_like(probabilities).scatter_add_(1, indices, ones)[:, :-1]
    normalised = probabilities / probabilities.sum(1, keepdim=True)
    counts = create_numpy_generator().multinomial(shots, normalised.numpy())
    return torch.from_numpy(counts[:, :-1]).double()
