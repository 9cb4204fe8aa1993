"""Scoring a trained model again: under noise, with finite shots or on other data."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

import lightloom as ll
from lightloom._errors import RunError
from lightloom._parameters import format_parameter
from lightloom.backends.operation_counter import OperationCounter
from lightloom.challenge._training.classifier import convert_images
from lightloom.challenge._training.imperfections import copy_with_imperfections
from lightloom.challenge._training.provenance import find_training_split, recover_dataset
from lightloom.challenge._training.record import Run
from lightloom.challenge._training.seeding import use_seed
from lightloom.challenge._training.trainer import wrap_memory_errors
from lightloom.data import Dataset, Fingerprints, LabelledImages, find_class_name
from lightloom.nn.shots import ShotStatistics


@dataclass(frozen=True)
class Score:
    """An accuracy, and what it was measured on.

    Attributes:
        accuracy: The fraction of scored images that are classified correctly.
        scored_count: The number of scored images.
        excluded_count: The number of images that were left out as copies of training images.
        recorded_accuracy: The test accuracy at the end of training, or None if the record holds a
            validation accuracy or one that includes copies of training images.
        shot_statistics: The accepted shots of the circuit evaluations.
    """

    accuracy: float
    scored_count: int
    excluded_count: int
    recorded_accuracy: float | None
    shot_statistics: ShotStatistics


def score(
    run: Run,
    dataset: Dataset,
    *,
    noise: ll.Noise | None = None,
    shots: int | None = None,
    seed: int = 0,
) -> float:
    """Compute a run's accuracy on the images of `dataset.test` that it was not trained on.

    If `dataset` was split at random and the split moves training images into `dataset.test`, as
    after rows were reordered, all images of `dataset` that the run was not trained on are scored.

    Args:
        run: The result of `train` or `load_run`.
        dataset: Images of the run's size. Classes are matched by name.
        noise: The noise of every circuit; see `with_imperfections`.
        shots: The shots of each circuit evaluation. Default: as in training.
        seed: Seeds the shots and the phase errors.

    Returns:
        The fraction of scored images that are classified correctly.

    Raises:
        ValueError: If `shots` is less than 1.
        RunError: If the images or classes do not fit the model, the run's training images cannot
            be identified or are all that there is, the model cannot have this noise, or a circuit
            evaluation has no accepted shot.

    Example:
        >>> from lightloom.data import load_dataset
        >>> digits = load_dataset()
        >>> plan = find_method("qnn").plan(control="mlp").changed(epochs=1, train_images=50)
        >>> run = train(plan, digits)
        >>> score(run, digits) == run.record.accuracy
        True
    """
    return compute_score(run, dataset, noise=noise, shots=shots, seed=seed).accuracy


def compute_score(
    run: Run,
    dataset: Dataset,
    *,
    noise: ll.Noise | None = None,
    shots: int | None = None,
    seed: int = 0,
    noise_names: Collection[str] | None = None,
) -> Score:
    """Compute `score`, with the details that the command prints.

    With `noise_names`, only those parameters of `noise` replace the values of training.
    """
    record = run.record
    if dataset.image_shape != record.data.image_shape:
        raise RunError(
            f"the model takes images of {record.data.image_shape} pixels, got {dataset.image_shape}"
        )
    class_indices = _match_classes(record.data.class_names, dataset.class_names)
    with wrap_memory_errors(record.name):
        model = copy_with_imperfections(run.model, noise, shots, noise_names)
        fingerprints, recorded_accuracy = _identify_training_images(run, dataset)
        scored, excluded_count = _select_unseen_images(run, fingerprints, dataset)
        images = convert_images(model, scored.images)
        with (
            use_seed(seed, images.device),
            OperationCounter() as counter,
            ShotStatistics() as shot_statistics,
        ):
            predictions = model.predict(images).numpy(force=True)
    if not counter.evaluations and (noise is not None or shots is not None):
        raise RunError(
            f"{record.name} runs no circuit when it classifies, "
            "so noise and shots would change nothing"
        )
    return Score(
        accuracy=float(np.mean(predictions == class_indices[scored.labels])),
        scored_count=len(scored),
        excluded_count=excluded_count,
        recorded_accuracy=recorded_accuracy,
        shot_statistics=shot_statistics,
    )


def _match_classes(model_names: tuple[str, ...], names: tuple[str, ...]) -> NDArray[np.int64]:
    """Return the model's class index for each of `names`."""
    indices = {find_class_name(name, names): index for index, name in enumerate(model_names)}
    indices |= {name: index for index, name in enumerate(model_names)}  # Exact matches win.
    for name in names:
        if name not in indices:
            raise RunError(f"the model has no class {name!r}")
    return np.array([indices[name] for name in names])


def _identify_training_images(run: Run, dataset: Dataset) -> tuple[Fingerprints, float | None]:
    """Return the fingerprints of the run's training images, and `Score.recorded_accuracy`."""
    record = run.record
    own_dataset = dataset if run.fingerprints is not None else recover_dataset(run, dataset)
    split = None if own_dataset is None else find_training_split(record, own_dataset)
    is_validation = split is not None and split is not own_dataset
    recorded_accuracy = None if is_validation else record.accuracy
    if run.fingerprints is not None:
        return _restore_thumbnails(run, run.fingerprints, dataset), recorded_accuracy

    if split is None:
        raise RunError(
            "this run does not record which images it was trained on, and its data "
            f"({record.data.source}) are missing or have changed, so test images cannot be told "
            "from training images; restore the data, pass the same "
            f"{format_parameter('pixel_max')} as in training, or train again"
        )
    pretraining = record.settings.get("pretraining", "train")
    if pretraining not in ("train", "imagenet") and split is not dataset:
        raise RunError(
            f"this run does not record which images of {pretraining} it was pretrained on, so it "
            "can be scored only on its own test images; train it again to use other data"
        )
    fingerprints = Fingerprints.from_images(split.train.images)
    if record.excluded_test_indices is None and fingerprints.find_copies(split.test.images).any():
        recorded_accuracy = None
    return fingerprints, recorded_accuracy


def _restore_thumbnails(run: Run, fingerprints: Fingerprints, dataset: Dataset) -> Fingerprints:
    """Recompute a loaded run's thumbnails from its own data, or else from `dataset`."""
    if fingerprints.has_all_thumbnails:
        return fingerprints
    source = recover_dataset(run, dataset) or dataset
    images = np.concatenate([source.train.images, source.test.images])
    restored = fingerprints.restore_thumbnails(images)
    if not len(restored.thumbnails) and dataset.split_seed is not None:
        raise RunError(
            f"the run's data ({run.record.data.source}) are missing or have changed, so "
            f"{dataset.source} cannot be told from a converted copy of its training images; "
            "restore the data, or use a data set that has its own test split"
        )
    return restored


def _select_unseen_images(
    run: Run, fingerprints: Fingerprints, dataset: Dataset
) -> tuple[LabelledImages, int]:
    """Return the images to score, and the number of images that were left out."""
    images = dataset.test.images
    labels = dataset.test.labels
    is_own_split = find_training_split(run.record, dataset) is dataset
    if is_own_split and run.record.excluded_test_indices is not None:
        is_copy = np.isin(np.arange(len(images)), run.record.excluded_test_indices)
    else:
        is_copy = fingerprints.find_copies(images)
    if is_copy.any() and dataset.split_seed is not None and not is_own_split:
        # The split was drawn anew, so most of the original test images are now in `train`.
        images = np.concatenate([images, dataset.train.images])
        labels = np.concatenate([labels, dataset.train.labels])
        is_copy = fingerprints.find_copies(images)
    if is_copy.all():
        raise RunError(
            f"the run was trained on all {len(images):,} images of {dataset.source} that could be "
            "scored, so no test accuracy can be measured"
        )
    return LabelledImages(images[~is_copy], labels[~is_copy]), int(is_copy.sum())
