"""Subsets of the training images: a limited training set, and a validation set."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from lightloom._errors import RunError
from lightloom.data import Dataset, LabelledImages

_FOLD_COUNT = 6


def select_training_subset(labels: Tensor, count: int) -> Tensor:
    """Return the first `count` indices, or those of a round robin over the classes.

    The round robin is used if the first indices give a class less than half its share, as in a
    file that is sorted by class.
    """
    count = min(count, len(labels))
    class_sizes = labels.bincount()
    subset_sizes = labels[:count].bincount(minlength=len(class_sizes))
    if (2 * len(labels) * subset_sizes >= count * class_sizes).all():
        return torch.arange(count, device=labels.device)
    class_offsets = class_sizes.cumsum(dim=0) - class_sizes
    ranks_in_class = labels.argsort(stable=True).argsort() - class_offsets[labels]
    return ranks_in_class.argsort(stable=True)[:count]


def held_out(dataset: Dataset) -> Dataset:
    """Split a validation set from the training images, for choosing hyperparameters.

    Args:
        dataset: The data to split. Its test images are not used.

    Returns:
        A data set whose `test` is a sixth of each class of `dataset.train`, always the same sixth,
        and whose `train` is the rest.

    Raises:
        RunError: If no class has two training images.

    Example:
        >>> from lightloom.data import load_dataset
        >>> validation = held_out(load_dataset())
        >>> len(validation.train), len(validation.test)
        (3330, 670)
    """
    images = dataset.train.images
    labels = dataset.train.labels
    # RandomState's stream, unlike Generator's, stays the same in every release of NumPy.
    order = np.random.RandomState(0).permutation(len(labels))
    by_class = order[labels[order].argsort(kind="stable")]
    is_validation = np.zeros(len(labels), dtype=bool)
    for members in np.split(by_class, np.bincount(labels).cumsum()[:-1]):
        if len(members) > 1:
            is_validation[members[: max(1, round(len(members) / _FOLD_COUNT))]] = True
    if not is_validation.any():
        raise RunError(
            f"{dataset.source} has one training image of each class, so none can be held out"
        )
    return replace(
        dataset,
        train=LabelledImages(images[~is_validation], labels[~is_validation]),
        test=LabelledImages(images[is_validation], labels[is_validation]),
    )
