"""The hooks that a `Task` gives to a model that learns inside `Classifier.prepare`."""

import hashlib
import time

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lightloom.challenge._training.checkpoint import Checkpointer
from lightloom.challenge._training.learner import Learner
from lightloom.challenge._training.method import run_epochs
from lightloom.challenge._training.seeding import get_rng_states, set_rng_states
from lightloom.data import Fingerprints


class ScoredImageFilter:
    """`Task.is_scored`. It records the images that it accepts, which become training data."""

    def __init__(self, test_images: NDArray[np.float32]) -> None:
        self._test_images = test_images
        self.accepted_images: list[Fingerprints] = []

    def __call__(self, images: NDArray[np.float32]) -> NDArray[np.bool_]:
        if images.shape[1:] != self._test_images.shape[1:]:
            return np.zeros(len(images), dtype=bool)
        is_scored = Fingerprints.from_images(self._test_images).find_copies(images)
        self.accepted_images.append(Fingerprints.from_images(images[~is_scored]))
        return is_scored


class Pretrainer:
    """`Task.pretrain`. Only its first call is checkpointed.

    Attributes:
        restored_seconds: The time that an interrupted run had spent on pretraining.
    """

    def __init__(self, checkpointer: Checkpointer) -> None:
        self._checkpointer: Checkpointer | None = checkpointer
        self.restored_seconds = 0.0

    def close(self) -> None:
        """Drop the reference to the run, which a model that keeps its `Task` would outlive."""
        self._checkpointer = None

    def __call__(
        self, learner: Learner, epoch_count: int, features: Tensor, labels: Tensor
    ) -> None:
        checkpointer = self._checkpointer
        if checkpointer is None:
            run_epochs(learner, epoch_count, features, labels)
            return
        self.close()
        checkpointer.check_pretraining_data(_hash_tensors(features, labels))
        if checkpointer.stored_stage == "training":
            return  # That checkpoint holds the pretrained weights.

        device = features.device
        completed_count = 0
        if checkpointer.stored_stage == "pretraining":
            checkpointer.restore("learner", vars(learner))
            set_rng_states(device, checkpointer.restore("rng"))
            completed_count = checkpointer.stored_epoch
            self.restored_seconds = checkpointer.restore("seconds")
        start_time = time.perf_counter() - self.restored_seconds
        for number in range(completed_count + 1, epoch_count + 1):
            learner.epoch(number, features, labels)
            if number == epoch_count or checkpointer.is_due():
                parts = {
                    "learner": vars(learner),
                    "rng": get_rng_states(device),
                    "seconds": time.perf_counter() - start_time,
                }
                checkpointer.save("pretraining", number, parts)


def _hash_tensors(*tensors: Tensor) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.numpy(force=True).tobytes())
    return digest.hexdigest()
