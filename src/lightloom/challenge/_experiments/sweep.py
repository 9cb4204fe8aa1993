"""The definition of a hyperparameter sweep, and its result."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from lightloom.challenge._experiments.comparison import MeanVariance, compute_margin
from lightloom.challenge._training.method import Method
from lightloom.data import Dataset, find_training_copies

FORMAT_VERSION = 1
"""The version of a sweep's manifest and of its scores under noise."""


@dataclass(frozen=True)
class Range:
    """An interval that a search draws from. It gives integers if the setting is an integer.

    Args:
        low: The lowest value, included.
        high: The highest value, included.
        log: Draw uniformly in the logarithm. This needs `low > 0` and no `step`.
        step: Draw only `low` plus multiples of this.

    Example:
        >>> Range(1e-4, 0.1, log=True)
        Range(low=0.0001, high=0.1, log=True, step=None)
    """

    low: float
    high: float
    log: bool = False
    step: float | None = None


@dataclass(frozen=True)
class Sweep:
    """A hyperparameter grid or search.

    A name is that of a setting, or `noise.NAME` for noise or shots that a trained model is only
    scored under.

    Args:
        method: The method to sweep.
        grid: The values of each name. Every combination is a point.
        points: Explicit points. Each is combined with the whole `grid`.
        search: The range or the choices of each name, from which Optuna's TPE sampler draws.
        trials: The number of points of a search.
        settings: Changes to the preset that all points share.
        preset: The name of the preset. Default: the method's first.
        controls: The baselines to sweep too, each over the names that it has.
        method_only: Names that the baselines do not take, even if they have them.
        seeds: The number of runs at each point, with seeds from 0.
        on_test: Train on all training images and score on the test images, and select no point.
            By default, points are scored on the validation set of `held_out`.
        search_seed: The seed of the sampler.
        at_once: The number of trials that may run together. Trial n is drawn from the results of
            the trials up to n − `at_once`.
        summary: One line for lists and reports.

    Example:
        >>> Sweep(find_method("qnn"), grid={"photons": [2, 3], "noise.shots": [100, None]}).names
        ['photons', 'noise.shots']
    """

    method: Method[Any]
    _: KW_ONLY
    grid: Mapping[str, Collection[Any]] = field(default_factory=dict)
    points: Sequence[Mapping[str, Any]] = ()
    search: Mapping[str, Range | Collection[Any]] = field(default_factory=dict)
    trials: int = 30
    settings: Mapping[str, Any] = field(default_factory=dict)
    preset: str | None = None
    controls: Sequence[str] = ()
    method_only: Collection[str] = ()
    seeds: int = 3
    on_test: bool = False
    search_seed: int = 0
    at_once: int = 4
    summary: str = ""

    @property
    def names(self) -> list[str]:
        """The names that are swept, in the order of their first appearance."""
        point_names = [name for point in self.points for name in point]
        return list(dict.fromkeys([*point_names, *self.grid, *self.search]))


class Measurement(NamedTuple):
    """The result of one seed at one point, as `run_sweep` passes it to `on_run`.

    Args:
        name: The method's name, or `method-control` for a baseline.
        values: The values of the swept names.
        seed: The run's seed.
        accuracy: The accuracy as a fraction, or None if the run failed.
        failure: The reason why it failed, or None.
        is_new: False if the result was stored or shared with an earlier point.

    Example:
        >>> Measurement("qnn", {"photons": 2}, 0, 0.9, None, True).accuracy
        0.9
    """

    name: str
    values: dict[str, Any]
    seed: int
    accuracy: float | None
    failure: str | None
    is_new: bool


class Point(BaseModel):
    """The method or a baseline at one choice of values. Figures are means over finished seeds.

    Args:
        control: The baseline's name, or None for the method itself.
        number: The point's index in its model's grid or search.
        values: The values of the swept names that its model takes.
        settings: All changes to the preset, for `Plan.changed`.
        accuracy: The accuracy as a fraction, or None if every seed failed.
        deviation: The accuracy's sample standard deviation over the seeds.
        accuracies: The accuracy of each seed, or None where it failed.
        parameters: The number of trained parameters.
        train_seconds: The training time.
        folder: The directory of its runs, relative to the sweep's.
        failure: The reason why the first failed seed failed, or None.

    Example:
        >>> from lightloom.data import Dataset, LabelledImages
        >>> rng = np.random.default_rng(0)
        >>> parts = [LabelledImages(rng.random((12, 4, 4), "f"), np.arange(12) % 2) for _ in "ab"]
        >>> dataset = Dataset("noise", *parts, ("even", "odd"))
        >>> sweep = Sweep(find_method("reference-cnn"), grid={"epochs": [1]}, seeds=2)
        >>> (point,) = run_sweep(sweep, dataset, "out", processes=1).points
        >>> point.values, len(point.accuracies)
        ({'epochs': 1}, 2)
    """

    control: str | None
    number: int
    values: dict[str, Any]
    settings: dict[str, Any]
    accuracy: float | None
    deviation: float | None
    accuracies: tuple[float | None, ...]
    parameters: int | None
    train_seconds: float | None
    folder: str | None
    failure: str | None


class _ModelScore(NamedTuple):
    """The points that share one set of trained runs, and so differ at most in noise."""

    points: list[Point]

    @property
    def accuracy(self) -> float:
        return fmean(point.accuracy or 0 for point in self.points)

    @property
    def seed_accuracies(self) -> NDArray[np.float64]:
        accuracies = np.array([point.accuracies for point in self.points], dtype=np.float64)
        means: NDArray[np.float64] = accuracies.mean(axis=0)
        return means


@dataclass(frozen=True)
class SweepResult:
    """The result of `run_sweep`.

    Args:
        folder: The output directory.
        sweep: The sweep that was run.
        preset: The name of the preset that it started from.
        dataset: The data as it was trained and scored on: `held_out(dataset)` unless `on_test`.
        points: The method's points, followed by each baseline's.
        image_accuracies: For each `Point.folder`, the fraction of its seeds that classify each
            scored image correctly. `find_ties` uses it to pair its comparisons. It omits models
            that were scored under noise.

    Example:
        >>> from lightloom.data import Dataset, LabelledImages
        >>> rng = np.random.default_rng(0)
        >>> parts = [LabelledImages(rng.random((12, 4, 4), "f"), np.arange(12) % 2) for _ in "ab"]
        >>> dataset = Dataset("noise", *parts, ("even", "odd"))
        >>> sweep = Sweep(find_method("reference-cnn"), grid={"epochs": [1, 2]}, seeds=1)
        >>> result = run_sweep(sweep, dataset, "out", processes=1)
        >>> sorted(point.values["epochs"] for point in [result.best(), *result.find_ties()])
        [1, 2]
    """

    folder: Path
    sweep: Sweep
    preset: str
    dataset: Dataset
    points: tuple[Point, ...]
    image_accuracies: Mapping[str, NDArray[np.float32]] = field(
        default_factory=dict, repr=False, compare=False
    )

    @cached_property
    def scored_image_count(self) -> int:
        """The number of images in each accuracy, which excludes copies of training images."""
        return int((~find_training_copies(self.dataset)).sum())

    def best(self, control: str | None = None) -> Point | None:
        """Find the point with the highest mean accuracy and no failed seed.

        Its lead may not be significant: see `find_ties`. Points that differ only in noise count as
        one, with their mean, and the first represents them.

        Args:
            control: A baseline's name, or None for the method itself.

        Returns:
            The point, or None if every point failed or the sweep scored on the test images.
        """
        ranking = self._rank_models(control)
        return ranking[0].points[0] if ranking else None

    def find_ties(self, control: str | None = None) -> list[Point]:
        """Find the points that cannot be told apart from `best(control)`.

        Those are the points for which the 95% confidence interval of the difference, over seeds
        and scored images, contains 0. With one seed the variance over seeds is unknown, so every
        point is tied.

        Args:
            control: A baseline's name, or None for the method itself.

        Returns:
            The tied points, from the highest mean down. If there are none, `best` is a real winner.
        """
        ranking = self._rank_models(control)
        return [model.points[0] for model in ranking[1:] if self._is_tied(ranking[0], model)]

    def _rank_models(self, control: str | None) -> list[_ModelScore]:
        if self.sweep.on_test:
            return []
        points_by_directory: dict[str | None, list[Point]] = {}
        for point in self.points:
            if point.control == control:
                points_by_directory.setdefault(point.folder, []).append(point)
        models = [
            _ModelScore(points)
            for points in points_by_directory.values()
            if all(point.failure is None for point in points)
        ]
        return sorted(models, key=lambda model: -model.accuracy)

    def _is_tied(self, first: _ModelScore, second: _ModelScore) -> bool:
        seed_accuracies = [first.seed_accuracies, second.seed_accuracies]
        if min(map(len, seed_accuracies)) < 2:
            return True
        components = [
            *map(MeanVariance.from_sample, seed_accuracies),
            *self._estimate_image_variances(first, second),
        ]
        return first.accuracy - second.accuracy <= compute_margin(components)

    def _estimate_image_variances(
        self, first: _ModelScore, second: _ModelScore
    ) -> list[MeanVariance]:
        """Return the variance that the choice of scored images adds to the difference."""
        first_images, second_images = (
            self.image_accuracies.get(model.points[0].folder or "") for model in (first, second)
        )
        if first_images is not None and second_images is not None:
            return [MeanVariance.from_sample(first_images - second_images)]
        # Scores under noise have no stored predictions. The unpaired variance is conservative.
        image_count = self.scored_image_count
        return [
            MeanVariance.from_proportion(model.accuracy, image_count) for model in (first, second)
        ]
