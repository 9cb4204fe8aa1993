"""The update rule of a model's weights."""

import math

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from lightloom.challenge._training.adam import Adam
from lightloom.challenge._training.classifier import Classifier
from lightloom.challenge._training.settings import Settings

_WARMUP_FRACTION = 0.1


class Learner:
    """Minimise cross-entropy with Adam on shuffled batches.

    To learn in another way, override the smallest of `loss`, `step` and `epoch` that suffices.
    Checkpoints store a learner's attributes: numbers, tensors, arrays, random generators, objects
    with a `state_dict`, and lists, tuples and dictionaries of those.

    Args:
        model: The model to train.
        settings: The hyperparameters.

    Attributes:
        optimizer: An `Adam` over all the model's parameters.

    Example:
        >>> model = Pipeline(Task((1, 2), 2), [], [torch.nn.Flatten(), torch.nn.Linear(2, 2)])
        >>> learner = Learner(model, Settings(learning_rate=0.1))
        >>> losses = [learner.epoch(n, torch.eye(2)[:, None], torch.arange(2)) for n in (1, 2)]
        >>> losses[1] < losses[0]
        True
    """

    def __init__(self, model: Classifier, settings: Settings) -> None:
        self.model = model
        self.settings = settings
        self.optimizer = Adam(model.parameters(), settings)

    def loss(self, features: Tensor, labels: Tensor) -> Tensor:
        """Compute the loss of a batch. Override this for another objective.

        Args:
            features: The batch's result of `Classifier.features`.
            labels: Its class indices, (count,).

        Returns:
            The mean loss, a scalar.
        """
        return self.cross_entropy(self.model.classify(features), labels)

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        return cross_entropy(logits, labels, label_smoothing=self.settings.label_smoothing)

    def step(self, features: Tensor, labels: Tensor) -> Tensor:
        """Train on a batch. Override this for clipping, more optimisers or a gradient-free step.

        Args:
            features: The batch's result of `Classifier.features`.
            labels: Its class indices, (count,).

        Returns:
            The detached loss before the update.
        """
        self.optimizer.zero_grad()
        loss = self.loss(features, labels)
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def epoch(self, number: int, features: Tensor, labels: Tensor) -> float:
        """Train for one epoch. Override this for schedules or work between epochs.

        Args:
            number: The epoch's number, from 1.
            features: The result of `Classifier.features` for all training images.
            labels: Their class indices, (count,).

        Returns:
            The mean loss per image.
        """
        batches = torch.randperm(len(labels)).to(labels.device).split(self.settings.batch_size)
        batch_losses = []
        for index, batch in enumerate(batches):
            if self.settings.schedule != "constant":
                epoch_fraction = (index + 0.5) / len(batches)
                rate = _compute_learning_rate(self.settings, number - 1, epoch_fraction)
                self.optimizer.learning_rate = rate
            batch_losses.append(self.step(features.index_select(0, batch), labels[batch]))
        losses = torch.stack(batch_losses)
        return float(losses @ losses.new_tensor([len(batch) for batch in batches])) / len(labels)


def _compute_learning_rate(
    settings: Settings, completed_epochs: int, epoch_fraction: float
) -> float:
    if settings.schedule == "cosine":
        cosine = math.cos(math.pi * completed_epochs / settings.epochs)
        return settings.learning_rate * (0.001 + 0.999 * (1 + cosine) / 2)
    progress = (completed_epochs + epoch_fraction) / settings.epochs
    warmup = progress / _WARMUP_FRACTION
    decay = (1 - progress) / (1 - _WARMUP_FRACTION)
    return settings.learning_rate * min(warmup, decay)
