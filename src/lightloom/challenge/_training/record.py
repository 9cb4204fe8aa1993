"""A run and its record, which is the content of `result.json`."""

import hashlib
import platform
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import BaseModel, ConfigDict, JsonValue

from lightloom.challenge._training.classifier import Classifier
from lightloom.challenge._training.pixel_statistics import PixelStatistics
from lightloom.data import Dataset, Fingerprints

FORMAT_VERSION = 1
_LIBRARIES = ("lightloom", "torch", "numba", "numpy")


class _FrozenRecord(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Epoch(_FrozenRecord):
    """The loss, accuracies and elapsed time after one epoch.

    Args:
        epoch: The epoch's number, from 1.
        train_loss: The mean loss per training image.
        train_accuracy: The accuracy on the training images. None unless `keep` is "best".
        accuracy: The accuracy on the test images.
        train_seconds: The training time since the start of the run.

    Example:
        >>> Epoch(epoch=1, train_loss=0.7, train_accuracy=None, accuracy=0.8, train_seconds=2).epoch
        1
    """

    epoch: int
    train_loss: float
    train_accuracy: float | None
    accuracy: float
    train_seconds: float


class DataDescription(_FrozenRecord):
    """The identity of the data that a run was trained and scored on.

    Args:
        source: The path or name, for display.
        train_images: The number of training images.
        test_images: The number of test images, including copies of training images.
        image_shape: The images' (height, width).
        class_names: The name of each class index.
        split_seed: The seed of the split, or None if the source was already split.
        sha256: The hash of the pixels and labels of both splits, wherever they were stored.

    Example:
        >>> from lightloom.data import load_dataset
        >>> data = DataDescription.from_dataset(load_dataset())
        >>> data.train_images, data.test_images, data.image_shape
        (4000, 1000, (28, 28))
    """

    source: str
    train_images: int
    test_images: int
    image_shape: tuple[int, int]
    class_names: tuple[str, ...]
    split_seed: int | None
    sha256: str

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> Self:
        """Describe a data set.

        Args:
            dataset: The data, as split.

        Returns:
            Its description.
        """
        digest = hashlib.sha256()
        for split in (dataset.train, dataset.test):
            digest.update(np.ascontiguousarray(split.images).data)
            digest.update(split.labels.tobytes())
        return cls(
            # A path need not be valid Unicode, but JSON must.
            source=dataset.source.encode(errors="backslashreplace").decode(),
            train_images=len(dataset.train),
            test_images=len(dataset.test),
            image_shape=dataset.image_shape,
            class_names=dataset.class_names,
            split_seed=dataset.split_seed,
            sha256=digest.hexdigest(),
        )


class ImageCost(_FrozenRecord):
    """The marginal cost of classifying one image. A multiply-add is two FLOPs.

    `classical_flops` counts the matrix products and convolutions outside the circuits.
    """

    classical_flops: int
    simulation_flops: int
    circuit_evaluations: int


class RunRecord(_FrozenRecord):
    """The content of a run's `result.json`. Older runs lack the fields that default to None.

    Args:
        format_version: The version of the file format.
        method: The method's name.
        control: The baseline's name, or None for the method itself.
        preset: The preset's name.
        seed: The seed of the initial weights and the batch order.
        accuracy: The fraction of scored test images that the kept weights classify correctly.
        kept_epoch: The epoch whose weights were kept.
        parameters: The result of `Classifier.count_parameters`.
        train_seconds: The time to build, prepare and train the model, without reading or scoring.
        settings: All settings, after any changes to the preset.
        data: The identity of the data.
        versions: The versions of Python and the main libraries.
        history: One entry for each epoch.
        device: The device of training.
        image_cost: The FLOPs and circuit evaluations of classifying one image.
        train_evaluations: The number of circuit evaluations in training.
        predictions: The predicted class index of every test image, scored or not.
        excluded_test_indices: The test images that no accuracy includes, because they are copies
            of training images.
        load_arguments: The arguments of `load_dataset` that read the data, with an absolute path.
        pixel_statistics: The training images' range and polarity, for checking new images.

    Example:
        >>> from lightloom.data import load_dataset
        >>> plan = find_method("qnn").plan(control="mlp").changed(epochs=1, train_images=50)
        >>> record = train(plan, load_dataset()).record
        >>> record.name, record.kept_epoch, record.scored_image_count
        ('qnn-mlp', 1, 1000)
    """

    format_version: int = FORMAT_VERSION
    method: str
    control: str | None
    preset: str
    seed: int
    accuracy: float
    kept_epoch: int
    parameters: int
    train_seconds: float
    settings: dict[str, JsonValue]
    data: DataDescription
    versions: dict[str, str]
    history: tuple[Epoch, ...]
    device: str = "cpu"
    image_cost: ImageCost | None = None
    train_evaluations: int | None = None
    predictions: tuple[int, ...] | None = None
    excluded_test_indices: tuple[int, ...] | None = None
    load_arguments: dict[str, JsonValue] | None = None
    pixel_statistics: PixelStatistics | None = None

    @property
    def name(self) -> str:
        """The method's name, followed by the baseline's if there is one."""
        return self.method if self.control is None else f"{self.method}-{self.control}"

    @property
    def scored_image_count(self) -> int:
        """The number of test images in `accuracy`."""
        return self.data.test_images - len(self.excluded_test_indices or ())


@dataclass(frozen=True)
class Run:
    """A trained model and the record of its training. `train` and `load_run` return one.

    Args:
        model: The model, in evaluation mode.
        record: Its settings, data, accuracy, costs and history.
        fingerprints: Identifies the training images, so that `score` can leave out their copies.
        directory: The directory that the run was loaded from, if any.

    Example:
        >>> from lightloom.data import load_dataset
        >>> digits = load_dataset()
        >>> plan = find_method("qnn").plan(control="mlp").changed(epochs=1, train_images=50)
        >>> train(plan, digits).model.predict(digits.test.images[:3]).shape
        torch.Size([3])
    """

    model: Classifier
    record: RunRecord
    fingerprints: Fingerprints | None = field(default=None, repr=False, compare=False)
    directory: Path | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        if (statistics := self.record.pixel_statistics) is not None:
            self.model.max_training_pixel = statistics.brightest.maximum


def get_library_versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: version(name) for name in _LIBRARIES}
