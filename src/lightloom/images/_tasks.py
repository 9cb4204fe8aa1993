"""Binary classification tasks sampled from a data set, and their support vector machine scores."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import sklearn
import torch
from numpy.typing import NDArray
from sklearn.model_selection import StratifiedKFold
from sklearn.svm import SVC

from lightloom.data import DataError, Dataset, LabelledImages
from lightloom.images._gates import Float64Array
from lightloom.images._pixels import resize_images

FOLD_COUNT = 3
_MAX_TRAIN_COUNT = 1000
_MAX_TEST_COUNT = 100
# Candidates for log10(C), relative to the kernel's scale. Of those that tie, the first is chosen.
_PENALTY_EXPONENTS = (1, 0, 2, -1)


class TaskScores(NamedTuple):
    fixed_accuracy: float
    """At C = 1."""
    tuned_accuracy: float
    penalty: float
    """The C that cross-validation selected."""


@dataclass(frozen=True, eq=False)
class BinaryTask:
    """One class against others. The first `train_count` images are the training set."""

    images: NDArray[np.uint8]
    is_positive: NDArray[np.bool_]
    train_count: int

    @property
    def test_count(self) -> int:
        return len(self.images) - self.train_count

    def compute_accuracy(self, gram: Float64Array, penalty: float = 1) -> float:
        """Return the balanced test accuracy at C = `penalty`. `gram` covers all images."""
        train_indices, test_indices = np.split(np.arange(len(self.images)), [self.train_count])
        return self._fit_and_score(gram, train_indices, test_indices, [penalty])[0]

    def compute_scores(self, gram: Float64Array) -> TaskScores:
        fixed_accuracy = self.compute_accuracy(gram)
        penalty = self.select_penalty(gram)
        tuned_accuracy = fixed_accuracy if penalty == 1 else self.compute_accuracy(gram, penalty)
        return TaskScores(fixed_accuracy, tuned_accuracy, penalty)

    def select_penalty(self, gram: Float64Array) -> float:
        """Cross-validate C on the training images. It is 1 if a class has only one image."""
        labels = self.is_positive[: self.train_count]
        fold_count = min(FOLD_COUNT, int(np.bincount(labels).min()))
        if fold_count < 2:
            return 1
        # Scaling a kernel is equivalent to scaling C, so the candidates follow its variance. With
        # fixed ones, the linear kernel would miss its best values and take minutes on large ones.
        train_gram = gram[: self.train_count, : self.train_count]
        variance = max(train_gram.diagonal().mean() - train_gram.mean(), 1e-6)
        scale_exponent = math.ceil(math.log10(variance))
        penalties = [10.0 ** (exponent - scale_exponent) for exponent in _PENALTY_EXPONENTS]
        folds = StratifiedKFold(fold_count).split(labels, labels)
        scores = [self._fit_and_score(gram, train, test, penalties) for train, test in folds]
        return penalties[int(np.sum(scores, axis=0).round(9).argmax())]

    def _fit_and_score(
        self,
        gram: Float64Array,
        train_indices: NDArray[np.intp],
        test_indices: NDArray[np.intp],
        penalties: Sequence[float],
    ) -> list[float]:
        """Return the balanced accuracy at each penalty."""
        train_columns = gram.take(train_indices, axis=1)
        train_gram = train_columns[train_indices]
        test_gram = train_columns[test_indices]
        expected = self.is_positive[test_indices]
        scores = []
        with sklearn.config_context(assume_finite=True, skip_parameter_validation=True):
            for penalty in penalties:
                svc = SVC(C=penalty, kernel="precomputed", class_weight="balanced", random_state=0)
                svc.fit(train_gram, self.is_positive[train_indices])
                is_correct = svc.predict(test_gram) == expected
                scores.append(float(is_correct[expected].mean() + is_correct[~expected].mean()) / 2)
        return scores


def find_scorable_classes(dataset: Dataset) -> list[int]:
    """Return the classes that have both training and test images."""
    classes: list[int] = np.intersect1d(dataset.train.labels, dataset.test.labels).tolist()
    if len(classes) < 2:
        raise DataError(f"{dataset.source}: the test images are all of one class; two are needed")
    return classes


def sample_task(
    dataset: Dataset, positive: int, negatives: Sequence[int], side: int, seed: int
) -> BinaryTask:
    """Sample the class `positive` against the classes `negatives`, as bytes of `side` × `side`."""
    images = []
    labels = []
    splits = [(dataset.train, _MAX_TRAIN_COUNT), (dataset.test, _MAX_TEST_COUNT)]
    for stream, (split, max_count) in enumerate(splits):
        generator = np.random.default_rng([seed, stream, positive, *negatives])
        indices = _sample_indices(split, positive, negatives, max_count, generator)
        images.append(resize_images(torch.from_numpy(split.images[indices]), (side, side)).numpy())
        labels.append(split.labels[indices])
    pixels = (255 * np.concatenate(images)).round().astype(np.uint8)
    return BinaryTask(pixels, np.concatenate(labels) == positive, train_count=len(labels[0]))


def _sample_indices(
    split: LabelledImages,
    positive: int,
    negatives: Sequence[int],
    max_count: int,
    generator: np.random.Generator,
) -> NDArray[np.intp]:
    """Take up to half of `max_count` images from each side, and equally many of a class pair."""
    groups = [np.flatnonzero(np.isin(split.labels, side)) for side in ([positive], negatives)]
    count = min(max_count // 2, *map(len, groups)) if len(negatives) == 1 else max_count // 2
    samples = [generator.permutation(group)[:count] for group in groups]
    return generator.permutation(np.concatenate(samples))
