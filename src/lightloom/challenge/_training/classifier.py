"""The base class of every model that the trainer takes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

# Bounds the memory of a pass over a whole data set.
_CHUNK_SIZE = 256
# Added noise or resampling can lift a pixel above white, but not by this factor.
_MAX_OVERSHOOT = 4


class Classifier(nn.Module, ABC):
    """An image classifier in two stages: `features` is frozen, and `classify` is trained.

    A subclass must define `classify`.

    Args:
        *args: Passed to `nn.Module`, which takes none.
        **kwargs: Passed to `nn.Module`, which takes none.

    Attributes:
        features_key: Identifies features that do not depend on the seed, so that the runs of one
            process compute them once. None shares nothing.
        max_training_pixel: The brightest training pixel, which `train` and `load_run` set. With
            None, predictions do not check the range of their images.

    Shape:
        (count, height, width) to (count, classes).

    Example:
        >>> class BrightestRow(Classifier):
        ...     def classify(self, features):
        ...         return features.sum(dim=2)
        >>> BrightestRow().predict([[[0, 0], [1, 1]]]).tolist()
        [1]
    """

    features_key: Hashable | None = None
    max_training_pixel: float | None = None

    def prepare(self, images: Tensor, labels: Tensor) -> None:
        """Fit what needs no epochs, such as scalers, PCA or an SVM, and store it in buffers.

        Args:
            images: The training images, (count, height, width).
            labels: Their class indices, (count,).
        """

    def features(self, images: Tensor) -> Tensor:
        """Apply the stage that training does not change. The trainer caches its result.

        Args:
            images: Pixels from 0 to 1, (count, height, width).

        Returns:
            The input of `classify`, (count, ...). By default, `images`.
        """
        return images

    @abstractmethod
    def classify(self, features: Tensor) -> Tensor:
        """Apply the trained stage.

        Args:
            features: The result of `features`.

        Returns:
            Logits, (count, classes).
        """

    def classify_with_confidence(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Select a class for each row. Override this if `classify` does not return logits.

        Args:
            features: The result of `features`.

        Returns:
            The class indices and their confidences from 0 to 1, each (count,). By default, the
            confidence is the class's softmax probability.
        """
        logits = self.classify(features)
        return logits.argmax(dim=-1), logits.softmax(dim=-1).amax(dim=-1)

    def forward(self, images: Tensor) -> Tensor:
        return self.classify(self.features(images))

    def count_parameters(self) -> int:
        """Count the parameters that a run reports.

        Returns:
            By default, the number of trainable scalars.
        """
        return sum(parameter.numel() for parameter in self.parameters() if parameter.requires_grad)

    def predict(self, images: Tensor | ArrayLike) -> Tensor:
        """Classify images in chunks, without gradients, and leave the model in evaluation mode.

        Args:
            images: Pixels from 0 to 1, (count, height, width).

        Returns:
            Class indices, (count,), on the model's device.

        Raises:
            ValueError: If the pixels have a wider range than in training, such as 0 to 255.
        """
        pixels = convert_images(self, images)
        _check_pixel_range(pixels, self.max_training_pixel)
        with use_exact_convolutions(pixels.device):
            return predict_from_features(self, compute_features(self, pixels))

    @torch.no_grad()
    def predict_with_confidence(self, images: Tensor | ArrayLike) -> tuple[Tensor, Tensor]:
        """Classify images as `predict` does, and also return confidences.

        Args:
            images: Pixels from 0 to 1, (count, height, width).

        Returns:
            The class indices and confidences of `classify_with_confidence`. The confidences are
            not calibrated.

        Raises:
            ValueError: If the pixels have a wider range than in training, such as 0 to 255.
        """
        pixels = convert_images(self, images)
        _check_pixel_range(pixels, self.max_training_pixel)
        with use_exact_convolutions(pixels.device):
            chunks = compute_features(self, pixels).split(_CHUNK_SIZE)
            indices, confidences = zip(*map(self.classify_with_confidence, chunks), strict=True)
        return torch.cat(indices), torch.cat(confidences)


def convert_images(model: Classifier, images: Tensor | ArrayLike) -> Tensor:
    """Convert images to the model's dtype and device."""
    tensors = (*model.parameters(), *model.buffers())
    template = next((tensor for tensor in tensors if tensor.is_floating_point()), torch.empty(0))
    return torch.as_tensor(images, dtype=template.dtype, device=template.device)


def _check_pixel_range(pixels: Tensor, max_training_pixel: float | None) -> None:
    if max_training_pixel is None or not pixels.numel():
        return
    white = max(max_training_pixel, 1.0)
    if (peak := float(pixels.detach().max())) > _MAX_OVERSHOOT * white:
        raise ValueError(
            f"images must have pixels from 0 to {white:g}, as in training, got {peak:g}; "
            "divide them by their value of white, or read them with lightloom.data.read_images"
        )


@contextmanager
def use_exact_convolutions(device: torch.device) -> Iterator[None]:
    """Make cuDNN deterministic, and stop it from rounding its inputs to TF32."""
    if device.type != "cuda":
        yield
        return
    cudnn: Any = torch.backends.cudnn
    previous_precision = cudnn.conv.fp32_precision
    was_deterministic = cudnn.deterministic
    cudnn.conv.fp32_precision = "ieee"
    cudnn.deterministic = True
    try:
        yield
    finally:
        cudnn.conv.fp32_precision = previous_precision
        cudnn.deterministic = was_deterministic


@torch.no_grad()
def compute_features(model: Classifier, images: Tensor) -> Tensor:
    model.eval()
    return torch.cat([model.features(chunk) for chunk in images.split(_CHUNK_SIZE)])


@torch.no_grad()
def predict_from_features(model: Classifier, features: Tensor) -> Tensor:
    model.eval()
    chunks = features.split(_CHUNK_SIZE)
    return torch.cat([model.classify(chunk).argmax(dim=-1) for chunk in chunks])


def compute_accuracy(predictions: Tensor, labels: Tensor) -> float:
    return int((predictions == labels.to(predictions.device)).sum()) / len(labels)


@torch.no_grad()
def update_batch_norm_statistics(model: Classifier, features: Tensor) -> None:
    """Replace running statistics, which lag behind the weights, by averages over `features`."""
    batch_norm = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d
    model.eval()
    momenta = {layer: layer.momentum for layer in model.modules() if isinstance(layer, batch_norm)}
    chunk_count = math.ceil(len(features) / _CHUNK_SIZE) if momenta else 0
    for index in range(chunk_count):
        for layer in momenta:
            layer.train().momentum = 1 / (index + 1)
        # Interleaved chunks, because the images may be sorted by class.
        model.classify(features[index::chunk_count].contiguous())
    for layer, momentum in momenta.items():
        layer.eval().momentum = momentum
