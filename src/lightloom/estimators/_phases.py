"""The map from a table of any width and scale to the features of a circuit."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from sklearn.decomposition import PCA
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from lightloom.estimators._base import FloatArray, check_positive

# How far a value may lie outside its column's training range, in standard deviations.
_CLIP_MARGIN = 1.0


@dataclass(frozen=True)
class Phases:
    """The map clip((X − centre) / scale, *bounds) @ projection."""

    centre: FloatArray
    scale: FloatArray
    projection: FloatArray
    bounds: tuple[FloatArray, FloatArray] | None = None
    """The lower and upper limit of each standardised column, or None for no clipping.

    Phases are periodic, so an unclipped outlier could be mapped onto any training row.
    """

    @classmethod
    def from_table(
        cls, X: FloatArray, feature_count: int, bandwidth: Any, seed: int, keep_columns: bool
    ) -> "Phases":
        """Fit phases whose root mean square is `bandwidth`, or with None the identity map.

        With `keep_columns`, a table of `feature_count` columns gives one column to each feature.
        """
        column_count = X.shape[1]
        if bandwidth is None:
            if column_count != feature_count:
                raise ValueError(
                    f"with bandwidth=None, X must have the circuit's {feature_count} features, "
                    f"got {column_count}"
                )
            return cls(np.zeros(column_count), np.ones(column_count), np.eye(column_count))
        bandwidth = check_positive("bandwidth", bandwidth)
        X = X.astype(np.float64, copy=False)
        scaler = StandardScaler().fit(X)
        if not (is_finite := np.isfinite(scaler.var_)).all():
            raise ValueError(
                f"column {is_finite.argmin()} of X is too large: its variance overflows"
            )
        # A constant column has no scale for later values, so an infinite one ignores them.
        scale = np.where(scaler.scale_ == np.sqrt(scaler.var_), scaler.scale_, np.inf)
        standardised = (X - scaler.mean_) / scale
        if keep_columns and column_count == feature_count:
            projection: FloatArray = np.eye(column_count)
        else:
            projection = _build_random_projection(standardised, feature_count, seed)
        root_mean_square = math.sqrt(np.square(standardised @ projection).mean())
        gain = bandwidth / root_mean_square if root_mean_square else 0
        bounds = (standardised.min(0) - _CLIP_MARGIN, standardised.max(0) + _CLIP_MARGIN)
        return cls(scaler.mean_, scale, projection * gain, bounds)

    def standardise(self, X: FloatArray) -> Tensor:
        standardised = (X - self.centre) / self.scale
        if self.bounds is not None:
            np.clip(standardised, *self.bounds, out=standardised)
        return torch.from_numpy(standardised)

    def __call__(self, X: FloatArray) -> Tensor:
        return self.standardise(X) @ torch.tensor(self.projection)


def _build_random_projection(standardised: FloatArray, feature_count: int, seed: int) -> FloatArray:
    """Map the columns, or the principal axes of a wide table, to orthogonal random directions."""
    row_count, column_count = standardised.shape
    direction_count = min(feature_count, column_count + 1)
    vectors = np.random.default_rng(seed).normal(size=(feature_count, direction_count))
    # A phase common to all modes has no effect, so that direction is moved to the end, where it
    # takes the weakest principal axis or none.
    vectors[:, 0] = 1
    directions: FloatArray = np.roll(np.linalg.qr(vectors).Q.T, -1, axis=0)
    if column_count < feature_count:
        return directions[:-1]
    pca = PCA(min(feature_count, row_count), iterated_power=3, random_state=seed)
    with np.errstate(invalid="ignore"):  # The variance ratios of a constant table are 0 / 0.
        axes: FloatArray = pca.fit(standardised).components_
    return axes.T @ directions[: len(axes)]
