"""The CNN whose weights `quantum-train` generates, and classical ways to compress it."""

import math
from abc import abstractmethod

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import conv2d, linear, max_pool2d

from lightloom.challenge._models.networks import ToChannelsLast
from lightloom.challenge._models.preprocessing import BilinearResize
from lightloom.challenge._training.learner import Learner
from lightloom.challenge._training.method import Task
from lightloom.challenge._training.pipeline import Pipeline
from lightloom.challenge._training.settings import Settings

_CHUNK_SIZE = 128  # In images. The first feature maps of a chunk fit in the CPU cache.


class RoundSettings(Settings):
    """The settings of training in rounds of several passes."""

    passes: int = Field(default=5, ge=1)
    """Passes over the training images in each round. `epochs` counts rounds."""
    rectify: bool = False
    """Standardise each pooled map, and then apply a ReLU. The published CNN has no activation."""


class PruningSettings(RoundSettings):
    """The settings of the pruned baseline."""

    prune_after: float = Field(default=0.5, ge=0, lt=1)
    """The fraction of the rounds that come before pruning. The authors' code has 0."""


class TargetCNN(Pipeline):
    """Two pooled 5×5 convolutions and two linear layers, with all weights in one vector."""

    def __init__(self, task: Task, settings: RoundSettings) -> None:
        super().__init__(task, [BilinearResize((28, 28))], [ToChannelsLast()])
        weight_shapes = [(8, 1, 5, 5), (12, 8, 5, 5), (20, 192), (task.classes, 20)]
        # The shapes of each layer's weight and bias.
        self.shapes = [shape for weight in weight_shapes for shape in (weight, weight[:1])]
        self.sizes = [math.prod(shape) for shape in self.shapes]
        self.weight_count = sum(self.sizes)
        self.activations = nn.ModuleList(
            _build_activation(shape[0], settings.rectify) for shape in weight_shapes[:2]
        )

    def compute_init_bounds(self) -> Tensor:
        """Return for each weight the bound 1/√fan_in of PyTorch's uniform initialisation."""
        layer_bounds = torch.tensor([math.prod(shape[1:]) ** -0.5 for shape in self.shapes[::2]])
        return layer_bounds.repeat_interleave(2).repeat_interleave(torch.tensor(self.sizes))

    @abstractmethod
    def compute_weights(self) -> Tensor:
        """Return all `weight_count` values, layer by layer, with weights before biases."""

    def unflatten_weights(self, weights: Tensor) -> list[Tensor]:
        """Return views of `weights`: the weight and the bias of each layer in turn."""
        parts = weights.split(self.sizes)
        return [part.view(shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def classify(self, features: Tensor) -> Tensor:
        tensors = self.unflatten_weights(self.compute_weights())
        *convolutions, hidden_layer, output_layer = zip(tensors[::2], tensors[1::2], strict=True)
        rows = []
        for maps in super().classify(features).split(_CHUNK_SIZE):
            for (weight, bias), activation in zip(convolutions, self.activations, strict=True):
                maps = activation(max_pool2d(conv2d(maps, weight, bias), 2))
            rows.append(maps.flatten(1))
        return linear(linear(torch.cat(rows), *hidden_layer), *output_layer)


def _build_activation(channel_count: int, rectify: bool) -> nn.Module:
    if not rectify:
        return nn.Identity()
    return nn.Sequential(nn.BatchNorm2d(channel_count, affine=False), nn.ReLU())


class RoundLearner(Learner):
    """Make `settings.passes` passes over the training images in each epoch."""

    settings: RoundSettings

    def epoch(self, number: int, features: Tensor, labels: Tensor) -> float:
        for _ in range(self.settings.passes):
            loss = super().epoch(number, features, labels)
        return loss


class DirectCNN(TargetCNN):
    """The weights are ordinary parameters, initialised as in PyTorch's layers."""

    def __init__(self, task: Task, settings: RoundSettings) -> None:
        super().__init__(task, settings)
        uniform = 2 * torch.rand(self.weight_count) - 1
        self.stored = nn.Parameter(uniform * self.compute_init_bounds())

    def compute_weights(self) -> Tensor:
        return self.stored


class WeightSharingCNN(DirectCNN):
    """The last ten rows of the first linear layer are tied to its first ten."""

    parameter_indices: Tensor

    def __init__(self, task: Task, settings: RoundSettings) -> None:
        super().__init__(task, settings)
        sources = torch.arange(self.weight_count)
        hidden_rows = self.unflatten_weights(sources)[4]
        hidden_rows[10:] = hidden_rows[:10]
        unique_sources, parameter_indices = sources.unique(return_inverse=True)
        self.stored = nn.Parameter(self.stored.detach()[unique_sources])
        self.register_buffer("parameter_indices", parameter_indices, persistent=False)

    def compute_weights(self) -> Tensor:
        return self.stored[self.parameter_indices]


class PrunedCNN(DirectCNN):
    """The weights are multiplied by the mask `kept`, which `prune` sets."""

    kept: Tensor

    def __init__(self, task: Task, settings: RoundSettings) -> None:
        super().__init__(task, settings)
        self.register_buffer("kept", torch.ones(self.weight_count))

    def compute_weights(self) -> Tensor:
        return self.stored * self.kept

    @torch.no_grad()
    def prune(self) -> None:
        """Mask the half of each layer's filters, or input columns, with the smallest norms."""
        weights = self.unflatten_weights(self.stored)[::2]
        masks = self.unflatten_weights(self.kept)[::2]
        for weight, mask in zip(weights, masks, strict=True):
            norms = _view_pruning_units(weight).norm(dim=1)
            _view_pruning_units(mask)[norms.argsort()[: len(norms) // 2]] = 0

    def count_parameters(self) -> int:
        return int(self.kept.sum())


def _view_pruning_units(weight: Tensor) -> Tensor:
    """Return a view with a row for each filter of a convolution, or each input of a linear map."""
    return weight.flatten(1) if weight.ndim == 4 else weight.T


class PruningLearner(RoundLearner):
    """Prune once, after the fraction `settings.prune_after` of the rounds."""

    model: PrunedCNN
    settings: PruningSettings

    def epoch(self, number: int, features: Tensor, labels: Tensor) -> float:
        if number - 1 == int(self.settings.prune_after * self.settings.epochs):
            self.model.prune()
        return super().epoch(number, features, labels)
