"""A classifier composed of frozen stages and trained stages."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lightloom.challenge._training.classifier import Classifier
from lightloom.challenge._training.method import Task


class Pipeline(Classifier):
    """A classifier that applies the `frozen` modules and then the `trained` ones.

    `prepare` calls `fit(values)` on each frozen module that has it, with that module's inputs for
    the training images.

    Args:
        task: Supplies the image shape, which every input must have.
        frozen: The modules of `features`. Their parameters are frozen.
        trained: The modules of `classify`. The last returns logits.

    Shape:
        (count, height, width) to (count, classes).

    Example:
        >>> frozen = [torch.nn.Flatten(), MinMaxScaler(4)]
        >>> model = Pipeline(Task((2, 2), classes=3), frozen, [torch.nn.Linear(4, 3)])
        >>> model.prepare(torch.rand(6, 2, 2), torch.arange(6) % 3)
        >>> model(torch.rand(5, 2, 2)).shape
        torch.Size([5, 3])
    """

    def __init__(
        self, task: Task, frozen: Sequence[nn.Module], trained: Sequence[nn.Module]
    ) -> None:
        super().__init__()
        self.image_shape = task.image_shape
        self.frozen = nn.Sequential(*frozen).requires_grad_(False)
        self.trained = nn.Sequential(*trained)

    @torch.no_grad()
    def prepare(self, images: Tensor, labels: Tensor) -> None:
        values = self.check_images(images)
        applied_count = 0
        for index, stage in enumerate(self.frozen):
            if callable(fit := getattr(stage, "fit", None)):
                values = self.frozen[applied_count:index](values)
                applied_count = index
                fit(values)

    def features(self, images: Tensor) -> Tensor:
        features: Tensor = self.frozen(self.check_images(images))
        return features

    def classify(self, features: Tensor) -> Tensor:
        logits: Tensor = self.trained(features)
        return logits

    def check_images(self, images: Tensor) -> Tensor:
        if images.shape[1:] != self.image_shape:
            height, width = self.image_shape
            raise ValueError(
                f"images must be shaped (count, {height}, {width}), got {tuple(images.shape)}"
            )
        return images
