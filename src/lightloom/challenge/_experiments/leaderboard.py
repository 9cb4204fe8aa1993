"""A challenge's runs, summarised over their seeds."""

from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Any

from pydantic import BaseModel

from lightloom._errors import RunError
from lightloom.challenge._experiments.challenge import Challenge, list_controls
from lightloom.challenge._experiments.comparison import estimate_accuracy_difference
from lightloom.challenge._training.method import Method
from lightloom.challenge._training.record import ImageCost, RunRecord


class Standing(BaseModel):
    """One row of the leaderboard. Accuracies are fractions, and figures are means over the seeds.

    Args:
        method: The method's name.
        control: The baseline's name, or None for the method itself.
        remark: What a reader must know about its settings, or "".
        seeds: The number of finished runs.
        accuracy: The test accuracy.
        deviation: The accuracy's sample standard deviation over the seeds, or None for one seed.
        published: The accuracy in the challenge's paper, if it gives one.
        lead: For a baseline: its method's accuracy minus its own.
        lead_low: The lower end of the 95% confidence interval of `lead`. With one seed, the
            interval covers only the sampling of the test images.
        lead_high: The upper end of that interval.
        parameters: The number of trained parameters.
        classical_flops: FLOPs outside the circuits, for classifying one more image.
        simulation_flops: FLOPs of simulating the circuits, for one more image.
        circuit_evaluations: Circuit evaluations for one more image.
        train_evaluations: Circuit evaluations in all of training.
        train_seconds: The training time.
        seeds_at_target: The number of runs that reach the target accuracy in some epoch.
        epochs_to_target: The first epoch in which those runs reach it.
        seconds_to_target: Their training time until the end of that epoch.

    Example:
        >>> from lightloom.data import Dataset, LabelledImages
        >>> rng = np.random.default_rng(0)
        >>> parts = [LabelledImages(rng.random((12, 4, 4), "f"), np.arange(12) % 2) for _ in "ab"]
        >>> dataset = Dataset("noise", *parts, ("even", "odd"))
        >>> result = run_challenge(dataset, "out", ["reference-cnn"], quick=True, processes=1)
        >>> standing, _ = leaderboard(result)[0]
        >>> standing.seeds, standing.deviation
        (1, None)
    """

    method: str
    control: str | None
    remark: str
    seeds: int
    accuracy: float
    deviation: float | None
    published: float | None
    lead: float | None = None
    lead_low: float | None = None
    lead_high: float | None = None
    parameters: int
    classical_flops: int | None = None
    simulation_flops: int | None = None
    circuit_evaluations: int | None = None
    train_evaluations: int | None
    train_seconds: float
    seeds_at_target: int
    epochs_to_target: float | None
    seconds_to_target: float | None


def leaderboard(
    challenge: Challenge, target: float = 0.8
) -> list[tuple[Standing, list[RunRecord]]]:
    """Summarise each model of a challenge over its seeds.

    Args:
        challenge: The result of `run_challenge`.
        target: The accuracy to which convergence is timed, as a fraction.

    Returns:
        Each model's standing with its runs. A method is followed by its baselines.

    Raises:
        RunError: If `target` is not in (0, 1].

    Example:
        >>> from lightloom.data import Dataset, LabelledImages
        >>> rng = np.random.default_rng(0)
        >>> parts = [LabelledImages(rng.random((12, 4, 4), "f"), np.arange(12) % 2) for _ in "ab"]
        >>> dataset = Dataset("noise", *parts, ("even", "odd"))
        >>> result = run_challenge(dataset, "out", ["reference-cnn"], quick=True, processes=1)
        >>> [(standing.method, len(runs)) for standing, runs in leaderboard(result)]
        [('reference-cnn', 1)]
    """
    if not 0 < target <= 1:
        raise RunError(f"target must be a fraction above 0 and at most 1, got {target}")
    runs_by_model: dict[tuple[str, str | None], list[RunRecord]] = {
        (method.name, control): []
        for method in challenge.methods.values()
        for control in list_controls(method)
    }
    for record in challenge.records:
        runs_by_model.setdefault((record.method, record.control), []).append(record)

    rows = []
    for (name, control), runs in runs_by_model.items():
        if not runs:
            continue
        standing = _summarise_runs(runs, challenge.methods.get(name), target)
        method_runs = runs_by_model.get((name, None))
        if control is not None and method_runs:
            lead, margin = estimate_accuracy_difference(
                method_runs, runs, challenge.dataset.test.labels
            )
            standing.lead = lead
            if margin is not None:
                standing.lead_low = lead - margin
                standing.lead_high = lead + margin
        rows.append((standing, runs))
    return rows


def _summarise_runs(
    runs: Sequence[RunRecord], method: Method[Any] | None, target: float
) -> Standing:
    first = runs[0]
    plan = None
    if method is not None:
        plan = method.plan(first.preset, first.control).changed(**first.settings)
    accuracies = [run.accuracy for run in runs]
    convergence_times = [time for run in runs if (time := _find_time_to_target(run, target))]
    image_costs = [run.image_cost for run in runs if run.image_cost]
    mean_image_cost = {
        name: round(fmean(getattr(cost, name) for cost in image_costs))
        for name in ImageCost.model_fields
        if image_costs
    }
    evaluation_counts = [run.train_evaluations for run in runs if run.train_evaluations is not None]
    return Standing(
        method=first.method,
        control=first.control,
        remark=plan.settings.remark() if plan else "",
        seeds=len(runs),
        accuracy=fmean(accuracies),
        deviation=stdev(accuracies) if len(runs) > 1 else None,
        published=plan.trained.published if plan else None,
        parameters=round(fmean(run.parameters for run in runs)),
        **mean_image_cost,
        train_evaluations=round(fmean(evaluation_counts)) if evaluation_counts else None,
        train_seconds=fmean(run.train_seconds for run in runs),
        seeds_at_target=len(convergence_times),
        epochs_to_target=_compute_mean([epoch for epoch, _ in convergence_times]),
        seconds_to_target=_compute_mean([seconds for _, seconds in convergence_times]),
    )


def _find_time_to_target(run: RunRecord, target: float) -> tuple[int, float] | None:
    """Return the first epoch that reaches `target`, and the seconds until its end."""
    if not run.history:
        return (run.kept_epoch, run.train_seconds) if run.accuracy >= target else None
    for epoch in run.history:
        if epoch.accuracy >= target:
            return epoch.epoch, epoch.train_seconds
    return None


def _compute_mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None
