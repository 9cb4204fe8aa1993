"""A fixed photonic circuit as a scikit-learn transformer."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from scipy.stats import unitary_group
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from torch import Tensor

from lightloom._checks import check_choice
from lightloom._devices import CPU, DeviceLike
from lightloom.backends.memory import check_memory
from lightloom.estimators._base import FloatArray, SeededEstimator
from lightloom.estimators._layers import (
    build_layer,
    compute_mean_and_gain,
    evaluate_layer_in_chunks,
)
from lightloom.estimators._phases import Phases
from lightloom.fock.noise import Noise
from lightloom.fock.states import Superposition
from lightloom.nn.reader import Readout
from lightloom.optics.circuit import Circuit

_DEFAULT_MODE_COUNT = 32
# The root mean square norm of the output rows, which suits the default penalties of linear models.
_OUTPUT_NORM = 6.0
# The float64 chunks and their concatenation.
_PEAK_BYTES_PER_VALUE = 16


class PhotonicFeatures(ClassNamePrefixFeaturesOutMixin, TransformerMixin, SeededEstimator):  # type: ignore[misc]
    """Encode each row as phases, and output the readout of a random circuit that is not trained.

    Args:
        circuit: A circuit that takes features. By default a Fourier interferometer, one phase on
            each mode and a Haar-random unitary, on 32 modes or on as many as `state` has.
        state: The photon count of each input mode, or a `Superposition`. By default, one photon in
            each of modes 0 and 2.
        readout: What the layer outputs, by default `Probabilities()`.
        noise: The imperfections of the source and the circuit. By default, none.
        shots: The number of shots for each row, in fitting and afterwards. By default, values are
            exact.
        bandwidth: The root mean square of the phases, in radians. With None, the columns of `X`
            are the phases.
        normalise: Whether to centre the output and scale it for a linear model.
        random_state: Seeds the weights, the projection and the shots, as in scikit-learn.
        device: The PyTorch device of the circuit.

    Attributes:
        layer_: The `PhotonicLayer`.
        phases_: The function from an array of rows to the layer's input.

    Example:
        >>> X = np.random.default_rng(0).normal(size=(20, 3))
        >>> PhotonicFeatures(state=[1, 0, 1, 0], random_state=0).fit_transform(X).shape
        (20, 10)
    """

    def __init__(
        self,
        circuit: Circuit | None = None,
        state: Sequence[int] | Superposition | None = None,
        readout: Readout | None = None,
        noise: Noise | None = None,
        *,
        shots: int | None = None,
        bandwidth: float | None = 0.5,
        normalise: bool = True,
        random_state: Any = None,
        device: DeviceLike = "cpu",
    ) -> None:
        self.circuit = circuit
        self.state = state
        self.readout = readout
        self.noise = noise
        self.shots = shots
        self.bandwidth = bandwidth
        self.normalise = normalise
        self.random_state = random_state
        self.device = device

    def fit(self, X: Any, y: Any = None) -> Self:
        """Draw the circuit, and fit the map to phases and the scaling of the output.

        Args:
            X: Finite numbers, shaped (rows, columns), with at least two rows.
            y: Ignored.

        Returns:
            The fitted transformer.

        Raises:
            ValueError: If `X` or a parameter is invalid.
            MemoryError: If the output for `X` exceeds available memory.
        """
        self._fit(X)
        return self

    def fit_transform(self, X: Any, y: Any = None) -> FloatArray:
        """Fit to `X` and transform it, evaluating the circuit once.

        Args:
            X: Finite numbers, shaped (rows, columns), with at least two rows.
            y: Ignored.

        Returns:
            The same as `fit(X).transform(X)`.
        """
        return self._scale_output(*self._fit(X))

    def transform(self, X: Any) -> FloatArray:
        """Compute the features of each row.

        Args:
            X: Finite numbers, with the columns of the training data.

        Returns:
            An array shaped (rows, `layer_.out_features`), or twice as wide for amplitudes. It is
            float32 if `X` is, and otherwise float64.
        """
        X = self._validate_rows(X)
        return self._scale_output(self._compute_readout(X), X.dtype)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _fit(self, X: Any) -> tuple[Tensor, np.dtype[Any]]:
        """Fit, and return the unscaled readout of `X` and the dtype of the output."""
        X = self._start_fit(X)
        check_choice("normalise", self.normalise, (True, False))
        with self._fork_rng():
            layer = build_layer(self, _DEFAULT_MODE_COUNT, self._append_random_unitary)
            self.layer_ = layer.to(self._fitted_on)
        self.phases_ = Phases.from_table(
            X, layer.in_features, self.bandwidth, self._seed, keep_columns=self.circuit is not None
        )
        values = self._compute_readout(X)
        mean, gain = compute_mean_and_gain(values)
        self._centre = mean if self.normalise else torch.zeros_like(mean)
        self._gain = _OUTPUT_NORM * gain if self.normalise else 1.0
        self._n_features_out = len(mean)
        self._is_fitted = True
        return values, X.dtype

    def _append_random_unitary(self, circuit: Circuit) -> Circuit:
        return circuit.block(unitary_group.rvs(circuit.modes, random_state=self._seed))

    def _compute_readout(self, X: FloatArray) -> Tensor:
        width = self.layer_.out_features
        description = f"{width:,} features of {len(X):,} rows"
        advice = "Use fewer photons, or readout=Correlations()."
        check_memory(_PEAK_BYTES_PER_VALUE * len(X) * width, CPU, description, advice)
        with self._fork_rng(X):
            chunks = evaluate_layer_in_chunks(self.layer_, self.phases_(X))
            return torch.cat([chunk.cpu() for chunk in chunks])

    def _scale_output(self, values: Tensor, dtype: np.dtype[Any]) -> FloatArray:
        return values.sub_(self._centre).mul_(self._gain).numpy().astype(dtype, copy=False)
