"""A trained photonic circuit as a scikit-learn classifier."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin
from sklearn.utils.class_weight import compute_class_weight
from torch import Tensor
from torch.nn.functional import cross_entropy

from lightloom._adam import Adam
from lightloom._checks import check_choice, check_integer, check_range
from lightloom._devices import DeviceLike
from lightloom.estimators._base import FloatArray, SeededEstimator, check_positive
from lightloom.estimators._layers import (
    build_layer,
    compute_mean_and_gain,
    evaluate_layer,
    evaluate_layer_in_chunks,
)
from lightloom.estimators._phases import Phases
from lightloom.fock.noise import Noise
from lightloom.fock.states import Superposition
from lightloom.nn.reader import Readout
from lightloom.optics.circuit import Circuit

_DEFAULT_MODE_COUNT = 16
_MIN_DEFAULT_STEPS = 60
_DEFAULT_EPOCHS = 10
# The root mean square norm of the head's input before training, and the rows that estimate it.
_HEAD_INPUT_NORM = 2.0
_MIN_CALIBRATION_ROWS = 256


class PhotonicClassifier(ClassifierMixin, SeededEstimator):  # type: ignore[misc]
    """A linear projection to phases, a circuit and a linear head, trained together with Adam.

    Args:
        circuit: A circuit that takes features. By default a Fourier interferometer, one phase on
            each mode and a trained mesh, on 16 modes or on as many as `state` has.
        state: The photon count of each input mode, or a `Superposition`. By default, one photon in
            each of modes 0 and 2.
        readout: What the layer outputs, by default `Probabilities()`.
        noise: The imperfections of the source and the circuit. By default, none.
        shots: The number of shots for each row, in fitting and afterwards. By default, values are
            exact.
        bandwidth: The root mean square of the phases before training, in radians. With None, the
            columns of `X` are the phases, and there is no projection to train.
        train_projection: Whether the projection to phases is trained too.
        alpha: The L2 penalty on the head and on the change of the projection, relative to a loss
            that is summed over rows.
        max_iter: The number of Adam steps. By default 60, or ten epochs if that is more.
        batch_size: The maximum number of rows in each step.
        learning_rate: The learning rate of the first step. It decays linearly to 0.
        class_weight: The weight of each class in the loss, or "balanced", as in scikit-learn.
        random_state: Seeds the weights, the projection, the batches and the shots.
        device: The PyTorch device for training and for the circuit.

    Attributes:
        classes_: The sorted class labels.
        layer_: The trained `PhotonicLayer`.
        phases_: The function from an array of rows to the layer's input.
        loss_curve_: The cross-entropy of each step.
        n_iter_: The number of steps taken.

    Example:
        >>> X = [[0.0], [0.1], [0.9], [1.0]]
        >>> classifier = PhotonicClassifier(state=[1, 0, 1, 0], max_iter=20, random_state=0)
        >>> classifier.fit(X, ["low", "low", "high", "high"]).predict([[0.05], [0.95]]).tolist()
        ['low', 'high']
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
        train_projection: bool = True,
        alpha: float = 2.0,
        max_iter: int | None = None,
        batch_size: int = 128,
        learning_rate: float = 0.05,
        class_weight: dict[Any, float] | str | None = None,
        random_state: Any = None,
        device: DeviceLike = "cpu",
    ) -> None:
        self.circuit = circuit
        self.state = state
        self.readout = readout
        self.noise = noise
        self.shots = shots
        self.bandwidth = bandwidth
        self.train_projection = train_projection
        self.alpha = alpha
        self.max_iter = max_iter
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.class_weight = class_weight
        self.random_state = random_state
        self.device = device

    def fit(self, X: Any, y: Any) -> Self:
        """Train the projection, the circuit and the head.

        Args:
            X: Finite numbers, shaped (rows, columns), with at least two rows.
            y: The class of each row, with at least two classes.

        Returns:
            The fitted classifier.

        Raises:
            ValueError: If `X`, `y` or a parameter is invalid.
        """
        X, y = self._start_classifier_fit(X, y)
        check_choice("train_projection", self.train_projection, (True, False))
        device = self._fitted_on
        labels = np.searchsorted(self.classes_, y)
        class_weights = compute_class_weight(self.class_weight, classes=self.classes_, y=y)
        with self._fork_rng():
            self.layer_ = build_layer(self, _DEFAULT_MODE_COUNT, Circuit.mesh).to(device)
            self.phases_ = Phases.from_table(
                X,
                self.layer_.in_features,
                self.bandwidth,
                self._seed,
                keep_columns=self.circuit is not None,
            )
            self._train(
                self.phases_.standardise(X).to(device),
                torch.as_tensor(labels, device=device),
                torch.as_tensor(class_weights, device=device),
            )
        self._is_fitted = True
        return self

    def predict(self, X: Any) -> NDArray[Any]:
        """Predict the class of each row.

        Args:
            X: Finite numbers, with the columns of the training data.

        Returns:
            Labels from `classes_`, shaped (rows,).
        """
        indices = self._compute_logits(X).argmax(1).numpy()
        return np.take(self.classes_, indices)

    def predict_proba(self, X: Any) -> FloatArray:
        """Compute the probability of each class.

        Args:
            X: Finite numbers, with the columns of the training data.

        Returns:
            Probabilities shaped (rows, classes), in the order of `classes_`.
        """
        return self._compute_logits(X).softmax(1).numpy()

    def predict_log_proba(self, X: Any) -> FloatArray:
        """Compute the logarithm of `predict_proba`, without underflow.

        Args:
            X: Finite numbers, with the columns of the training data.

        Returns:
            Log-probabilities shaped (rows, classes), in the order of `classes_`.
        """
        return self._compute_logits(X).log_softmax(1).numpy()

    def decision_function(self, X: Any) -> FloatArray:
        """Compute the logit of each class.

        Args:
            X: Finite numbers, with the columns of the training data.

        Returns:
            Logits shaped (rows, classes). For two classes, the second logit minus the first,
            shaped (rows,).
        """
        logits = self._compute_logits(X)
        return (logits[:, 1] - logits[:, 0] if len(self.classes_) == 2 else logits).numpy()

    def _compute_logits(self, X: Any) -> Tensor:
        X = self._validate_rows(X)
        with self._fork_rng(X):
            chunks = evaluate_layer_in_chunks(self.layer_, self.phases_(X))
            return torch.cat([torch.addmm(self._bias, chunk, self._head) for chunk in chunks]).cpu()

    def _train(self, rows: Tensor, labels: Tensor, class_weights: Tensor) -> None:
        """Train on standardised `rows`, and store the projection and the head."""
        layer = self.layer_
        row_count, column_count = rows.shape
        batch_size = check_integer("batch_size", self.batch_size, 1)
        learning_rate = check_positive("learning_rate", self.learning_rate)
        weight_decay = check_range("alpha", self.alpha, 0, math.inf) / row_count
        batch_count = math.ceil(row_count / batch_size)
        if self.max_iter is None:
            step_count = max(_MIN_DEFAULT_STEPS, _DEFAULT_EPOCHS * batch_count)
        else:
            step_count = check_integer("max_iter", self.max_iter, 1)

        initial_projection = torch.from_numpy(self.phases_.projection).to(rows.device)
        sample = rows[torch.randperm(row_count)[: max(batch_size, _MIN_CALIBRATION_ROWS)]]
        mean, gain = compute_mean_and_gain(evaluate_layer(layer, sample @ initial_projection))
        gain *= _HEAD_INPUT_NORM
        # With this scale, an Adam step moves the phases of narrow and wide tables equally far.
        delta_scale = 1 / math.sqrt(column_count)
        is_projection_trained = bool(self.train_projection) and self.bandwidth is not None
        delta = torch.zeros_like(initial_projection).requires_grad_(is_projection_trained)
        head = rows.new_zeros(len(mean), len(class_weights)).requires_grad_()
        bias = rows.new_zeros(len(class_weights)).requires_grad_()
        optimisers = (
            Adam([head, delta], learning_rate, weight_decay=weight_decay),
            Adam([bias, *layer.parameters()], learning_rate),
        )

        losses = []
        for step, batch in enumerate(islice(_iterate_batches(row_count, batch_count), step_count)):
            with torch.enable_grad():
                phases = rows[batch] @ (initial_projection + delta_scale * delta)
                logits = torch.addmm(bias, evaluate_layer(layer, phases) - mean, head, alpha=gain)
                total_loss = cross_entropy(logits, labels[batch], class_weights, reduction="sum")
                loss = total_loss / len(batch)
                loss.backward()
            for optimiser in optimisers:
                optimiser.learning_rate = learning_rate * (1 - step / step_count)
                optimiser.step()
                optimiser.zero_grad()
            losses.append(loss.detach())

        projection = initial_projection + delta_scale * delta
        self.phases_ = replace(self.phases_, projection=projection.numpy(force=True))
        self._head = gain * head
        self._bias = bias - gain * mean @ head
        self.loss_curve_ = torch.stack(losses).tolist()
        self.n_iter_ = step_count


def _iterate_batches(row_count: int, batch_count: int) -> Iterator[Tensor]:
    """Yield the row indices of shuffled batches, epoch after epoch."""
    while True:
        yield from torch.randperm(row_count).tensor_split(batch_count)
