"""The time and circuit evaluations of training, and the features that runs share."""

import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from lightloom.backends.operation_counter import OperationCounter
from lightloom.challenge._training.classifier import Classifier, compute_features

_MAX_CACHED_FEATURES = 8


@dataclass
class TrainingCost:
    """Seconds and circuit evaluations, summed over the `measure` blocks."""

    device: torch.device
    seconds: float = 0.0
    evaluations: int = 0

    @contextmanager
    def measure(self) -> Iterator[None]:
        start_time = self._read_clock()
        # The counter sees one thread, and a GPU's backward pass would run on another.
        with OperationCounter() as counter, torch.autograd.set_multithreading_enabled(False):
            yield
        self.seconds += self._read_clock() - start_time
        self.evaluations += counter.evaluations

    def _read_clock(self) -> float:
        torch.get_device_module(self.device).synchronize(self.device)
        return time.perf_counter()


_feature_cache: dict[Hashable, tuple[Tensor, TrainingCost]] = {}


def compute_shared_features(
    model: Classifier, images: Tensor, images_key: Hashable, cost: TrainingCost
) -> Tensor:
    """Return the model's features, cached if it has a `features_key`.

    A cache hit adds the original cost to `cost`, so that runs stay comparable.
    """
    key = (model.features_key, images_key, images.dtype, images.device)
    if key in _feature_cache:
        features, feature_cost = _feature_cache[key]
    else:
        feature_cost = TrainingCost(cost.device)
        with feature_cost.measure():
            features = compute_features(model, images)
        if model.features_key is not None:
            if len(_feature_cache) == _MAX_CACHED_FEATURES:
                del _feature_cache[next(iter(_feature_cache))]
            _feature_cache[key] = (features, feature_cost)
    cost.seconds += feature_cost.seconds
    cost.evaluations += feature_cost.evaluations
    return features
