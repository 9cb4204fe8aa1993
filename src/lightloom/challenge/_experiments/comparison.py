"""The confidence interval of the difference between two models' accuracies."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lightloom.challenge._training.record import RunRecord

CONFIDENCE = 0.95


class MeanVariance(NamedTuple):
    """The estimated variance of a sample's mean."""

    variance: float
    degrees_of_freedom: int

    @classmethod
    def from_sample(cls, values: ArrayLike) -> "MeanVariance":
        sample = np.asarray(values, dtype=float)
        if len(sample) < 2:
            return cls(0.0, 0)
        return cls(float(sample.var(ddof=1)) / len(sample), len(sample) - 1)

    @classmethod
    def from_proportion(cls, proportion: float, count: int) -> "MeanVariance":
        """Return the variance of the mean of `count` zeros and ones."""
        degrees_of_freedom = max(count - 1, 1)
        return cls(proportion * (1 - proportion) / degrees_of_freedom, degrees_of_freedom)


def compute_margin(components: Sequence[MeanVariance]) -> float:
    """Return the half-width of the `CONFIDENCE` interval of a sum of independent means.

    The degrees of freedom are those of the Welch–Satterthwaite equation.
    """
    from scipy.special import stdtrit

    variance = sum(component.variance for component in components)
    if variance == 0:
        return 0.0
    degrees_of_freedom = variance**2 / sum(
        component.variance**2 / component.degrees_of_freedom
        for component in components
        if component.variance
    )
    return float(stdtrit(degrees_of_freedom, (1 + CONFIDENCE) / 2)) * math.sqrt(variance)


def estimate_accuracy_difference(
    first: Sequence[RunRecord], second: Sequence[RunRecord], labels: NDArray[np.int64]
) -> tuple[float, float | None]:
    """Return the difference of two models' mean accuracies, and its interval's half-width.

    Three variances add: that of the paired difference over the test images, and each model's over
    its seeds. The half-width is None if a run has no stored predictions.
    """
    difference = fmean(run.accuracy for run in first) - fmean(run.accuracy for run in second)
    if any(run.predictions is None for run in (*first, *second)):
        return difference, None
    is_scored = build_scored_mask([*first, *second], len(labels))
    # Each is (seed_count, image_count).
    first_correct, second_correct = (
        (np.array([run.predictions for run in runs]) == labels)[:, is_scored]
        for runs in (first, second)
    )
    components = [
        MeanVariance.from_sample(first_correct.mean(0) - second_correct.mean(0)),
        MeanVariance.from_sample(first_correct.mean(1)),
        MeanVariance.from_sample(second_correct.mean(1)),
    ]
    return difference, compute_margin(components)


def build_scored_mask(runs: Sequence[RunRecord], image_count: int) -> NDArray[np.bool_]:
    """Return the mask of the test images that count towards the accuracy of all `runs`."""
    is_scored = np.ones(image_count, dtype=bool)
    for run in runs:
        is_scored[list(run.excluded_test_indices or ())] = False
    return is_scored
