"""A five-mode circuit in place of a convolution's dot product (section 5.1.6 of the paper)."""

import math
from typing import Literal

from pydantic import Field
from torch import nn

import lightloom as ll
from lightloom.challenge._models.circuits import build_alternating_state, initialize_normal_angles
from lightloom.challenge._models.networks import ConcatBranches, ToChannelsLast
from lightloom.challenge._models.preprocessing import BilinearResize
from lightloom.challenge._training.method import Method, Task
from lightloom.challenge._training.pipeline import Pipeline
from lightloom.challenge._training.settings import Settings

IMAGE_SIZE = 28
FIRST_KERNEL_SIZE = 3
SECOND_KERNEL_SIZE = 5
_SPLITTER_CELL = ("50:50",)
# For each circuit: modes, photons, and beam splitter layers before the first phases.
_CIRCUIT_SIZES = {
    "code": (5, 2, 0),
    "paper": (5, 2, 0),
    "repaired": (5, 3, 2),
    "per-pixel": (9, 5, 2),
}


class ShapeSettings(Settings):
    """The settings that `pqk-conv` shares with its baselines."""

    channels: int = Field(default=16, ge=1)
    """The output channels of the first layer. The second has twice as many."""
    stride: int = Field(default=1, ge=1, le=3)
    """The stride of the first layer."""
    hidden: int = Field(default=512, ge=1)
    """The width of the head's first layer."""
    relu: bool = False
    """Apply a ReLU between the linear layers of the head. The published model has none."""


class PQKSettings(ShapeSettings):
    """The settings of `pqk-conv`."""

    model: Literal["a", "b", "c"] = "c"
    """One photonic layer; two; or two in parallel with two classical ones."""
    circuit: Literal["code", "paper", "repaired", "per-pixel"] = "code"
    depth: int = Field(default=4, ge=1)
    """Beam splitter layers after the trained phases."""
    train_circuit: bool = True


_PAPER_BASE = ShapeSettings(epochs=5, batch_size=32, learning_rate=1e-5)
_TUNED_BASE = ShapeSettings(
    epochs=25, batch_size=32, schedule="ramp", augment=1, stride=2, hidden=128, relu=True
)
PAPER = PQKSettings(**_PAPER_BASE.model_dump())
TUNED = PQKSettings(**_TUNED_BASE.model_dump()).changed(circuit="repaired", learning_rate=0.003)


def build_patch_layer(settings: PQKSettings) -> ll.PhotonicLayer:
    """Build the layer that encodes a patch as nine phases.

    In the published circuits, the first five phases act on a Fock state and so have no effect.
    """
    mode_count, photon_count, input_depth = _CIRCUIT_SIZES[settings.circuit]
    circuit = ll.Circuit(mode_count).mesh(depth=input_depth, cell=_SPLITTER_CELL)
    circuit = circuit.encode(scale=math.pi).mesh(depth=1, cell=_SPLITTER_CELL)
    if settings.circuit != "per-pixel":
        encoded_modes = (1, 3, 0, 2) if settings.circuit == "code" else range(4)
        circuit = circuit.encode(encoded_modes, scale=math.pi)
    circuit = circuit.mesh(depth=1, cell=_SPLITTER_CELL, modes=range(1, mode_count))
    for mode in range(mode_count):
        circuit = circuit.ps(mode, ll.Weight())
    circuit = circuit.mesh(depth=settings.depth, cell=_SPLITTER_CELL)
    state = build_alternating_state(photon_count, mode_count)
    layer = ll.PhotonicLayer(circuit, state, ll.CollisionFree())
    initialize_normal_angles(layer)
    return layer.requires_grad_(settings.train_circuit)


def _build_photonic_convolution(
    settings: PQKSettings, in_channels: int | None, out_channels: int, kernel_size: int, stride: int
) -> list[nn.Module]:
    """Build one photonic layer. With `in_channels`, a linear map reduces a patch to nine phases."""
    layer = build_patch_layer(settings)
    stages: list[nn.Module] = [
        ll.PhotonicConv2d(layer, kernel_size, stride, in_channels=in_channels)
    ]
    if settings.circuit in ("repaired", "per-pixel"):
        stages.append(nn.BatchNorm2d(layer.out_features, affine=False))
    projection = nn.Conv2d(layer.out_features, out_channels, 1)
    return [*stages, ToChannelsLast(), projection, nn.ReLU(inplace=True)]


def _build_photonic_branch(settings: PQKSettings) -> nn.Sequential:
    channels = settings.channels
    stages = _build_photonic_convolution(
        settings, None, channels, FIRST_KERNEL_SIZE, settings.stride
    )
    if settings.model != "a":
        stages += _build_photonic_convolution(
            settings, channels, 2 * channels, SECOND_KERNEL_SIZE, stride=1
        )
    return nn.Sequential(*stages)


def _build_classical_branch(settings: ShapeSettings) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(1, settings.channels, FIRST_KERNEL_SIZE, settings.stride),
        nn.ReLU(inplace=True),
        nn.Conv2d(settings.channels, 2 * settings.channels, SECOND_KERNEL_SIZE),
        nn.ReLU(inplace=True),
    )


def _merge_with_classical_branch(branch: nn.Module, settings: ShapeSettings) -> list[nn.Module]:
    """Return `branch` in parallel with a classical one, and a convolution that mixes the two."""
    mixer = nn.Conv2d(4 * settings.channels, 2 * settings.channels, 3, padding=1)
    return [ConcatBranches(branch, _build_classical_branch(settings)), mixer, nn.ReLU(inplace=True)]


def _compute_map_sizes(settings: ShapeSettings) -> tuple[int, int]:
    """Return the side of the feature maps after the first and after the second layer."""
    first_size = (IMAGE_SIZE - FIRST_KERNEL_SIZE) // settings.stride + 1
    return first_size, first_size - SECOND_KERNEL_SIZE + 1


class ConvolutionalClassifier(Pipeline):
    """Three linear layers on the `feature_count` values that `layers` compute from an image."""

    def __init__(
        self, task: Task, settings: ShapeSettings, layers: list[nn.Module], feature_count: int
    ) -> None:
        activation = nn.ReLU if settings.relu else nn.Identity
        head = [
            nn.Flatten(),
            nn.Linear(feature_count, settings.hidden),
            activation(),
            nn.Dropout(0.2),
            nn.Linear(settings.hidden, 64),
            activation(),
            nn.Dropout(0.4),
            nn.Linear(64, task.classes),
        ]
        frozen = [BilinearResize((IMAGE_SIZE, IMAGE_SIZE))]
        super().__init__(task, frozen, [ToChannelsLast(), *layers, *head])


class PQKConv(ConvolutionalClassifier):
    """Photonic convolutions, alone or in parallel with classical ones.

    Args:
        task: The image shape and the number of classes.
        settings: The model's settings. Default: the `paper` preset.

    Shape:
        (count, height, width) to (count, classes).

    Example:
        >>> PQKConv(Task((8, 8), 3), PAPER.changed(channels=2, hidden=8))(torch.rand(2, 8, 8)).shape
        torch.Size([2, 3])
    """

    def __init__(self, task: Task, settings: PQKSettings = PAPER) -> None:
        branch = _build_photonic_branch(settings)
        layers: list[nn.Module] = [branch]
        if settings.model == "c":
            layers = _merge_with_classical_branch(branch, settings)
        first_size, second_size = _compute_map_sizes(settings)
        if settings.model == "a":
            feature_count = settings.channels * first_size**2
        else:
            feature_count = 2 * settings.channels * second_size**2
        super().__init__(task, settings, layers, feature_count)


def _build_pooled_cnn(task: Task, settings: ShapeSettings) -> ConvolutionalClassifier:
    layers = [_build_classical_branch(settings), nn.MaxPool2d(2)]
    _, map_size = _compute_map_sizes(settings)
    feature_count = 2 * settings.channels * (map_size // 2) ** 2
    return ConvolutionalClassifier(task, settings.changed(relu=True), layers, feature_count)


def _build_two_branch_cnn(task: Task, settings: ShapeSettings) -> ConvolutionalClassifier:
    layers = _merge_with_classical_branch(_build_classical_branch(settings), settings)
    _, map_size = _compute_map_sizes(settings)
    return ConvolutionalClassifier(task, settings, layers, 2 * settings.channels * map_size**2)


_TUNED_BASELINE = _TUNED_BASE.changed(learning_rate=0.01)

METHOD = Method(
    "pqk-conv",
    PQKConv,
    {"tuned": TUNED, "paper": PAPER},
    controls=(
        Method(
            "twin",
            _build_two_branch_cnn,
            {"tuned": _TUNED_BASELINE, "paper": _PAPER_BASE},
            summary="Model C with ordinary convolutions in both branches",
        ),
        Method(
            "cnn",
            _build_pooled_cnn,
            {"tuned": _TUNED_BASELINE, "paper": _PAPER_BASE.changed(learning_rate=1e-3)},
            summary="The classical branch, pooled",
            published=0.9767,
        ),
    ),
    summary="A five-mode circuit replaces the dot product of a convolution",
    published=0.9567,
    seeds=3,
    quick={"epochs": 3, "channels": 8, "stride": 2, "hidden": 64, "learning_rate": 1e-3},
)
