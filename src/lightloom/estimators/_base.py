"""The base class of the estimators: input validation, and seeding PyTorch from `random_state`."""

import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from lightloom._checks import check_finite
from lightloom._devices import CPU, DeviceLike, find_device, fork_seeded_rng

FloatArray = NDArray[np.floating[Any]]

# Layers draw from PyTorch's global generator, so estimators on several threads must not overlap.
_GENERATOR_LOCK = threading.RLock()


class SeededEstimator(BaseEstimator):  # type: ignore[misc]
    """An estimator whose PyTorch randomness follows `random_state`.

    A subclass's `fit` calls `_start_fit` first and sets `_is_fitted` last, so a fit that fails
    leaves the estimator unfitted and not partly updated.
    """

    _dtype: Any = (np.float64, np.float32)
    _is_fitted = False
    # Defaults for pickles that lack these attributes.
    device: DeviceLike = "cpu"
    _fitted_on = CPU

    def __sklearn_is_fitted__(self) -> bool:
        return self._is_fitted

    def _start_fit(self, X: Any, y: Any = "no_validation") -> Any:
        """Reset the estimator, draw its seed, and return the validated `X`, or `X` and `y`."""
        self._is_fitted = False
        self._seed = int(check_random_state(self.random_state).randint(2**31))
        self._fitted_on = find_device(self.device)
        return validate_data(self, X, y, dtype=self._dtype, ensure_min_samples=2)

    def _start_classifier_fit(self, X: Any, y: Any) -> tuple[FloatArray, NDArray[Any]]:
        X, y = self._start_fit(X, y)
        check_classification_targets(y)
        self.classes_ = np.unique(y)
        if len(self.classes_) < 2:
            raise ValueError(f"y must hold at least two classes, got one class: {self.classes_[0]}")
        return X, y

    def _validate_rows(self, X: Any) -> FloatArray:
        """Check that the estimator is fitted, and that `X` has the columns of the training data."""
        check_is_fitted(self)
        rows: FloatArray = validate_data(self, X, dtype=self._dtype, reset=False)
        return rows

    @contextmanager
    def _fork_rng(self, X: Any = ()) -> Iterator[None]:
        """Seed PyTorch from the estimator's seed and `X`, and disable gradients, for one block.

        A call with the same rows therefore repeats its shots, and other rows get independent ones.
        """
        seed = zlib.crc32(np.ascontiguousarray(X).data, self._seed)
        with (
            _GENERATOR_LOCK,
            fork_seeded_rng(seed, self._fitted_on),
            torch.inference_mode(False),
            torch.no_grad(),
        ):
            yield


def check_positive(name: str, value: Any) -> float:
    """Return `value` as a finite float above 0."""
    number = check_finite(name, value)
    if number <= 0:
        raise ValueError(f"{name} must be positive, got {number}")
    return number
