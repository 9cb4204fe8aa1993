"""How well a circuit's output distributions separate the classes, without any training."""

from typing import NamedTuple

import torch
from torch import Tensor

_SMOOTHING = 1e-12


class Separability(NamedTuple):
    """KL divergences in nats, one for each image."""

    own: Tensor
    """From the mean distribution of the image's class."""
    nearest_other: Tensor
    """From the nearest mean distribution of another class."""

    @property
    def accuracy(self) -> float:
        """The fraction of images that are nearest to the mean of their own class."""
        return float((self.own < self.nearest_other).double().mean())


def kl_separability(
    known: Tensor, known_labels: Tensor, distributions: Tensor, labels: Tensor
) -> Separability:
    """Compute the KL divergence of each distribution from the mean distribution of each class.

    Args:
        known: Distributions from which the class means are computed, such as those of the
            training images.
        known_labels: Class index of each row of `known`.
        distributions: Distributions to compare with the class means.
        labels: Class index of each row of `distributions`.

    Returns:
        A named tuple of float64 divergences in nats: `own`, from the mean of the row's class, and
        `nearest_other`, from the nearest other mean. Its `accuracy` is the fraction of rows for
        which `own` is smaller.

    Shape:
        `known` is (known_count, outcome_count) and `distributions` is (row_count, outcome_count).
        Both results are (row_count,).

    Example:
        >>> known = torch.tensor([[0.9, 0.1], [0.2, 0.8]])
        >>> distributions = torch.tensor([[0.7, 0.3], [0.4, 0.6]])
        >>> kl_separability(known, torch.arange(2), distributions, torch.arange(2)).accuracy
        1.0

    References:
        *Establishing Baselines for Photonic Quantum Machine Learning: Insights from an Open,
        Collaborative Initiative*.
    """
    class_count = int(max(known_labels.max(), labels.max())) + 1
    class_sums = known.new_zeros(class_count, known.shape[1], dtype=torch.float64)
    class_sums.index_add_(0, known_labels, known.double())
    class_sizes = known_labels.bincount(minlength=class_count).clamp(min=1)
    class_means = class_sums / class_sizes[:, None] + _SMOOTHING
    smoothed = distributions.double() + _SMOOTHING
    negative_entropies = (smoothed * smoothed.log()).sum(1, keepdim=True)
    divergences = negative_entropies - smoothed @ class_means.log().T
    own = divergences.gather(1, labels[:, None])[:, 0]
    nearest_other = divergences.scatter(1, labels[:, None], torch.inf).amin(1)
    return Separability(own, nearest_other)
