"""The training protocol of every method and baseline."""

import copy
import math
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightloom._devices import DeviceLike, find_device
from lightloom._errors import RunError
from lightloom._io import RUN_FILES, PathLike, open_output_directory
from lightloom.challenge._training.augmentation import augment_images
from lightloom.challenge._training.checkpoint import Checkpointer, identify_run
from lightloom.challenge._training.classifier import (
    Classifier,
    compute_accuracy,
    compute_features,
    convert_images,
    predict_from_features,
    update_batch_norm_statistics,
    use_exact_convolutions,
)
from lightloom.challenge._training.costs import measure_image_cost
from lightloom.challenge._training.learner import Learner
from lightloom.challenge._training.method import Plan, Task
from lightloom.challenge._training.pixel_statistics import PixelStatistics
from lightloom.challenge._training.pretraining import Pretrainer, ScoredImageFilter
from lightloom.challenge._training.provenance import encode_load_arguments
from lightloom.challenge._training.record import (
    DataDescription,
    Epoch,
    Run,
    RunRecord,
    get_library_versions,
)
from lightloom.challenge._training.seeding import get_rng_states, set_rng_states, use_seed
from lightloom.challenge._training.subsets import select_training_subset
from lightloom.challenge._training.training_cost import TrainingCost, compute_shared_features
from lightloom.data import Dataset, Fingerprints

# On the CPU, PyTorch has no exception type for these.
_ALLOCATION_FAILURE = re.compile(
    "can't allocate memory|calculation overflowed|Overflow when unpack"
)


def train(
    plan: Plan,
    dataset: Dataset,
    *,
    seed: int = 0,
    device: DeviceLike = "cpu",
    on_epoch: Callable[[Epoch], None] | None = None,
    checkpoint_directory: PathLike | None = None,
    overwrite: bool = False,
    on_start: Callable[[int | None], None] | None = None,
) -> Run:
    """Train on `dataset.train`, and score on `dataset.test`, which never influences the model.

    Test images that are copies of training images are left out of every accuracy. The same seed
    gives the same run, and the caller's random generators are left unchanged.

    Args:
        plan: The model and its settings, from `find_method(name).plan()`.
        dataset: The data, from `load_dataset`.
        seed: Seeds the initial weights, the batch order and the augmentation; 0 to 2³² − 1.
        device: Where to train. The model is built on the CPU, so it starts alike on every device.
        on_epoch: Called after each epoch that this call runs.
        checkpoint_directory: Keep a checkpoint here, from which the same call resumes to the same
            weights. `save_run` to this directory deletes it. Default: no checkpoint.
        overwrite: Allow a finished run in `checkpoint_directory`, and replace another run's
            checkpoint there.
        on_start: Called once the model is built, with the number of epochs that the checkpoint has
            completed, or with None if there is none to resume from.

    Returns:
        The model, on `device` and in evaluation mode, and its record.

    Raises:
        RunError: If the settings give no valid model, memory runs out, the loss diverges, every
            test image is a training image, or `checkpoint_directory` cannot be used.

    Example:
        >>> from lightloom.data import load_dataset
        >>> plan = find_method("qnn").plan(control="mlp").changed(epochs=2, train_images=500)
        >>> run = train(plan, load_dataset(), seed=1)
        >>> [epoch.epoch for epoch in run.record.history]
        [1, 2]
    """
    if not isinstance(plan, Plan) or not isinstance(dataset, Dataset):
        raise TypeError(
            "train takes find_method(name).plan() and load_dataset(source), "
            f"got {type(plan).__name__} and {type(dataset).__name__}"
        )
    plan = plan.changed()  # Pydantic's `model_copy` and `model_construct` skip validation.
    device = find_device(device)
    with ExitStack() as stack:
        stack.enter_context(use_seed(seed, device))
        directory = None
        if checkpoint_directory is not None:
            directory = stack.enter_context(
                open_output_directory(
                    "train", checkpoint_directory, RUN_FILES, overwrite=overwrite, reentrant=True
                )
            )
        with wrap_memory_errors(plan.name), use_exact_convolutions(device), torch.enable_grad():
            trainer = _Trainer(plan, dataset, int(seed), device, directory, overwrite)
            return trainer.run(on_start or _do_nothing, on_epoch or _do_nothing)


@contextmanager
def wrap_memory_errors(model_name: str) -> Iterator[None]:
    """Convert a refused or failed allocation to a `RunError`."""
    try:
        yield
    except (MemoryError, RuntimeError, TypeError, ValueError) as error:
        is_too_large = _ALLOCATION_FAILURE.search(str(error)) and not isinstance(error, RunError)
        if not (is_too_large or isinstance(error, MemoryError | torch.OutOfMemoryError)):
            raise
        cause = str(error).partition("\n")[0].rpartition("DefaultCPUAllocator: ")[2]
        raise RunError(f"{model_name} is too large with these settings: {cause}") from error


def _do_nothing(_: object) -> None:
    pass


@dataclass
class _EpochHistory:
    """What the completed epochs have produced, apart from the model's and the learner's state."""

    history: list[dict[str, Any]] = field(default_factory=list)
    kept_epoch: int = 0
    kept_predictions: Tensor | None = None
    best_train_accuracy: float = 0.0
    best_weights: dict[str, Tensor] | None = None


class _Trainer:
    """One run. A resumed run repeats the set-up, and then restores the state of its last epoch."""

    _model: Classifier
    _learner: Learner
    _images: Tensor
    _labels: Tensor
    _features: Tensor
    _test_features: Tensor
    _prepared_rng_states: list[Tensor]

    def __init__(
        self,
        plan: Plan,
        dataset: Dataset,
        seed: int,
        device: torch.device,
        checkpoint_directory: Path | None,
        overwrite: bool,
    ) -> None:
        self._plan = plan
        self._settings = plan.settings
        self._dataset = dataset
        self._seed = seed
        self._device = device
        self._data = DataDescription.from_dataset(dataset)
        identity = identify_run(plan, self._data, seed, device)
        self._checkpointer = Checkpointer(checkpoint_directory, identity, device, overwrite)
        self._cost = TrainingCost(device)
        self._progress = _EpochHistory()
        self._fingerprints = Fingerprints.from_images(dataset.train.images)
        self._is_excluded = self._fingerprints.find_copies(dataset.test.images)
        if self._is_excluded.all():
            raise RunError(
                f"all {len(dataset.test):,} test images of {dataset.source} are copies of training "
                "images, so no test accuracy can be measured"
            )

    def run(self, on_start: Callable[[int | None], None], on_epoch: Callable[[Epoch], None]) -> Run:
        with self._cost.measure():
            self._prepare_model(on_start)
        is_resumed = self._checkpointer.stored_stage == "training"
        if is_resumed:
            # Pretraining was skipped, and the features depend on its weights and random draws.
            self._checkpointer.restore("model", self._model)
            set_rng_states(self._device, self._checkpointer.restore("prepared_rng"))
        self._prepared_rng_states = get_rng_states(self._device)
        self._prepare_epochs()
        if is_resumed:
            self._restore_checkpoint()

        epoch_count = self._settings.epochs
        for number in range(len(self._progress.history) + 1, epoch_count + 1):
            epoch = self._run_epoch(number)
            if number == epoch_count or self._checkpointer.is_due():
                self._save_checkpoint()
            on_epoch(epoch)
        if epoch_count == 0:
            self._save_checkpoint()  # It marks the files of an interrupted save as replaceable.
        return self._finish_run()

    def _prepare_model(self, on_start: Callable[[int | None], None]) -> None:
        dataset = self._dataset
        image_filter = ScoredImageFilter(dataset.test.images)
        pretrainer = Pretrainer(self._checkpointer)
        task = Task(dataset.image_shape, len(dataset.class_names), image_filter, pretrainer)
        try:
            self._model = self._plan.trained.build(task, self._settings).to(self._device)
        except RunError:
            raise
        except (ValueError, OverflowError) as error:
            message = f"cannot build {self._plan.name} with these settings: {error}"
            raise RunError(message) from error
        stage = self._checkpointer.stored_stage
        completed_count = self._checkpointer.stored_epoch if stage == "training" else 0
        on_start(None if stage is None else completed_count)

        self._images = convert_images(self._model, dataset.train.images)
        self._labels = torch.as_tensor(dataset.train.labels, device=self._device)
        if self._settings.train_images is not None:
            subset = select_training_subset(self._labels, self._settings.train_images)
            self._images = self._images[subset]
            self._labels = self._labels[subset]
        self._model.prepare(self._images, self._labels)
        pretrainer.close()
        self._cost.seconds += pretrainer.restored_seconds
        extra_fingerprints = image_filter.accepted_images
        self._fingerprints = reduce(Fingerprints.merge, extra_fingerprints, self._fingerprints)

    def _prepare_epochs(self) -> None:
        model = self._model
        train_key = (self._data.sha256, "train", self._settings.train_images)
        self._features = compute_shared_features(model, self._images, train_key, self._cost)
        with self._cost.measure():
            self._learner = self._plan.trained.learner(model, self._settings)
        # The first call may compile kernels, which is not training time.
        predict_from_features(model, self._features[:1])
        self._test_features = compute_shared_features(
            model,
            convert_images(model, self._dataset.test.images),
            (self._data.sha256, "test"),
            TrainingCost(self._device),
        )

    def _run_epoch(self, number: int) -> Epoch:
        with self._cost.measure():
            loss = self._update_weights(number)
            train_accuracy = self._track_best_weights() if self._settings.keep == "best" else None
        self._check_divergence(number, loss)
        progress = self._progress
        predictions = predict_from_features(self._model, self._test_features).cpu()
        if train_accuracy in (None, progress.best_train_accuracy):
            progress.kept_epoch = number
            progress.kept_predictions = predictions
        epoch = Epoch(
            epoch=number,
            train_loss=loss,
            train_accuracy=train_accuracy,
            accuracy=self._compute_test_accuracy(predictions),
            train_seconds=self._cost.seconds,
        )
        progress.history.append(epoch.model_dump())
        return epoch

    def _check_divergence(self, number: int, loss: float) -> None:
        # A loss is computed before its update, so the last update needs a check of its own.
        weights = self._model.parameters() if number == self._settings.epochs else ()
        if math.isfinite(loss) and all(weight.isfinite().all() for weight in weights):
            return
        self._checkpointer.delete()  # Resuming would diverge again.
        cause = "a weight is not finite" if math.isfinite(loss) else f"the loss is {loss}"
        raise RunError(f"training diverged: {cause} in epoch {number}; try a lower learning_rate")

    def _update_weights(self, number: int) -> float:
        settings = self._settings
        features = self._features
        if settings.augment:
            features = compute_features(self._model, augment_images(self._images, settings.augment))
        self._model.train()
        loss = self._learner.epoch(number, features, self._labels)
        if settings.settle and (number == settings.epochs or settings.keep == "best"):
            update_batch_norm_statistics(self._model, features)
        return loss

    def _track_best_weights(self) -> float:
        """Return the training accuracy, and keep the weights unless an earlier epoch was better."""
        predictions = predict_from_features(self._model, self._features)
        accuracy = compute_accuracy(predictions, self._labels)
        if accuracy >= self._progress.best_train_accuracy:
            self._progress.best_train_accuracy = accuracy
            self._progress.best_weights = copy.deepcopy(self._model.state_dict())
        return accuracy

    def _compute_test_accuracy(self, predictions: Tensor) -> float:
        is_correct = predictions.numpy() == self._dataset.test.labels
        return float(is_correct[~self._is_excluded].mean())

    def _save_checkpoint(self) -> None:
        attributes = vars(self._learner).items()
        parts = {
            "model": self._model,
            "learner": {name: value for name, value in attributes if value is not self._model},
            "progress": vars(self._progress),
            "cost": vars(self._cost),
            "prepared_rng": self._prepared_rng_states,
            "rng": get_rng_states(self._device),
        }
        self._checkpointer.save("training", len(self._progress.history), parts)

    def _restore_checkpoint(self) -> None:
        restore = self._checkpointer.restore
        restore("model", self._model)  # Again: constructing the learner may have changed it.
        restore("learner", vars(self._learner))
        restore("progress", vars(self._progress))
        restore("cost", vars(self._cost))
        set_rng_states(self._device, restore("rng"))

    def _finish_run(self) -> Run:
        model = self._model
        progress = self._progress
        if progress.best_weights is not None:
            model.load_state_dict(progress.best_weights)
        predictions = progress.kept_predictions
        if predictions is None:
            predictions = predict_from_features(model, self._test_features).cpu()
        # On the CPU, so that costs compare across devices.
        image_cost = measure_image_cost(model.cpu().eval(), self._images[0].cpu())
        record = RunRecord(
            method=self._plan.method,
            control=self._plan.control,
            preset=self._plan.preset,
            seed=self._seed,
            device=str(self._device),
            accuracy=self._compute_test_accuracy(predictions),
            kept_epoch=progress.kept_epoch,
            parameters=model.count_parameters(),
            train_seconds=self._cost.seconds,
            settings=self._settings.model_dump(mode="json"),
            data=self._data,
            versions=get_library_versions(),
            history=tuple(Epoch(**entry) for entry in progress.history),
            image_cost=image_cost,
            train_evaluations=self._cost.evaluations,
            predictions=tuple(predictions.tolist()),
            excluded_test_indices=tuple(np.flatnonzero(self._is_excluded).tolist()),
            load_arguments=encode_load_arguments(self._dataset),
            pixel_statistics=PixelStatistics.from_images(self._dataset.train.images),
        )
        return Run(model.to(self._device), record, self._fingerprints)
