"""A nine-mode circuit as a convolution, with a channel per mode (section 5.1.7 of the paper)."""

import math
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn

import lightloom as ll
from lightloom._errors import RunError
from lightloom.challenge._models.circuits import build_fock_state
from lightloom.challenge._models.preprocessing import Divide, RunningStandardiser
from lightloom.challenge._training.method import Method, Task
from lightloom.challenge._training.pipeline import Pipeline
from lightloom.challenge._training.settings import Settings

KERNEL_SIZE = 3
STRIDE = 2
MODE_COUNT = 9
# Probabilities that differ by less are equal up to rounding.
_TIE_TOLERANCE = 1e-6


class FeatureMapSettings(Settings):
    """The settings that `qconv` shares with its `conv` baseline."""

    standardise: bool = False
    """Give each channel mean 0 and variance 1."""


class QConvSettings(FeatureMapSettings):
    """The settings of `qconv`."""

    circuit: Literal["tristan", "dagonet"] = "tristan"
    """The paper's name for the circuit."""
    readout: Literal["means", "likeliest"] = "means"
    """Mean counts per photon, or the counts of the most probable outcome (without a gradient)."""
    angle_scale: float = Field(default=1.0, gt=0)
    """A factor on every data angle: 1 in the paper, 2π in its authors' code."""


class ConvSettings(FeatureMapSettings):
    """The settings of the `conv` baseline."""

    relu: bool = False
    """Add a bias and a ReLU. The published baseline is linear in the pixels; the circuit is not."""


_PAPER_BASE = Settings(epochs=5, batch_size=128, learning_rate=1e-3)
_TUNED_BASE = Settings(epochs=30, schedule="ramp", augment=1)
PAPER = QConvSettings(**_PAPER_BASE.model_dump())
TUNED = QConvSettings(**_TUNED_BASE.model_dump()).changed(
    standardise=True, angle_scale=2, learning_rate=0.003
)


def build_tristan_circuit(angle_scale: float) -> ll.Circuit:
    """Build fixed beam splitters, a phase for each centred pixel, and six layers of a mesh."""
    circuit = ll.Circuit(MODE_COUNT)
    for mode in (0, 1, 2, 7, 6, 5, 4, 3, 2, 1, 0, 4, 5, 6, 7):
        circuit = circuit.bs(mode)
    return circuit.encode(scale=angle_scale * math.pi / 2).mesh(depth=6)


def build_dagonet_circuit(angle_scale: float) -> ll.Circuit:
    """Build 27 data angles from nine pixels and their nine sines, and eight trained layers."""
    # The index of the first feature, and the factor, of each group of nine angles.
    angle_groups = ((0, -math.tau), (0, math.tau), (MODE_COUNT, 1.0))
    angles = (
        ll.Feature(first_feature + pixel, angle_scale * factor)
        for first_feature, factor in angle_groups
        for pixel in range(MODE_COUNT)
    )
    circuit = ll.Circuit(MODE_COUNT)
    for mode in (0, 1, 2, 7, 6, 5, 4):
        circuit = circuit.bs(mode, next(angles))
    for mode in range(MODE_COUNT):
        circuit = circuit.ps(mode, next(angles))
    for mode in (0, 1, 2, 7, 6, 5, 4, 7, 3, 5, 0):
        circuit = circuit.bs(mode, next(angles), "ry")
    for _ in range(4):
        circuit = circuit.mesh(depth=1, cell=("bs", "ps", "ps2"))
        circuit = circuit.mesh(depth=1, cell=("ry", "ps", "ps2"), modes=range(1, MODE_COUNT))
    return circuit


class CentrePixels(nn.Module):
    """Map images to one channel with values in [−0.5, 0.5]."""

    def forward(self, images: Tensor) -> Tensor:
        return images[:, None] - 0.5


class AppendSines(nn.Module):
    """Map images x to the two channels x and sin(2πx)."""

    def forward(self, images: Tensor) -> Tensor:
        return torch.stack([images, (math.tau * images).sin()], dim=1)


class MostProbableOutcome(nn.Module):
    """Map probabilities to the photon counts of the most probable outcome, at each position.

    A tie goes to the outcome with the lower index.
    """

    outcomes: Tensor

    def __init__(self, outcomes: Tensor) -> None:
        super().__init__()
        self.register_buffer("outcomes", outcomes, persistent=False)

    def forward(self, probabilities: Tensor) -> Tensor:
        is_maximum = probabilities >= probabilities.amax(dim=1, keepdim=True) - _TIE_TOLERANCE
        indices = is_maximum.byte().argmax(dim=1)
        return self.outcomes[indices].movedim(-1, 1).to(probabilities.dtype)


class QConv(Pipeline):
    """One 3×3 photonic convolution with stride 2, and a linear layer.

    Args:
        task: The image shape, of at least 3×3 pixels, and the number of classes.
        settings: The model's settings. Default: the `paper` preset.

    Shape:
        (count, height, width) to (count, classes).

    Example:
        >>> QConv(Task((8, 8), 3))(torch.rand(2, 8, 8)).shape
        torch.Size([2, 3])
    """

    def __init__(self, task: Task, settings: QConvSettings = PAPER) -> None:
        build_circuit, occupied_modes, to_channels = {
            "tristan": (build_tristan_circuit, (2, 6), CentrePixels()),
            "dagonet": (build_dagonet_circuit, (0, 2, 5, 8), AppendSines()),
        }[settings.circuit]
        layer = ll.PhotonicLayer(
            build_circuit(settings.angle_scale),
            build_fock_state(occupied_modes, MODE_COUNT),
            ll.MeanCounts() if settings.readout == "means" else ll.Probabilities(),
        )
        nn.init.uniform_(layer.weights, 0, math.pi)
        convolution = ll.PhotonicConv2d(layer, KERNEL_SIZE, STRIDE)
        head = _build_head(task, settings)
        if settings.readout == "means":
            super().__init__(task, [to_channels], [convolution, Divide(len(occupied_modes)), head])
        else:
            frozen = [to_channels, convolution, MostProbableOutcome(layer.outcomes)]
            super().__init__(task, frozen, [head])


def _build_head(task: Task, settings: FeatureMapSettings) -> nn.Module:
    height, width = task.image_shape
    if min(height, width) < KERNEL_SIZE:
        raise RunError(
            f"qconv needs images of at least {KERNEL_SIZE}×{KERNEL_SIZE} pixels, "
            f"got {height}×{width}"
        )
    patch_count = math.prod((size - KERNEL_SIZE) // STRIDE + 1 for size in task.image_shape)
    standardiser = [nn.Flatten(2), RunningStandardiser(MODE_COUNT)] if settings.standardise else []
    linear = nn.Linear(MODE_COUNT * patch_count, task.classes)
    return nn.Sequential(*standardiser, nn.Flatten(), linear)


def _build_classical_convolution(task: Task, settings: ConvSettings) -> Pipeline:
    """Build the same shapes with an ordinary convolution."""
    convolution = nn.Conv2d(1, MODE_COUNT, KERNEL_SIZE, STRIDE, bias=settings.relu)
    activation = [nn.ReLU()] if settings.relu else []
    trained = [convolution, *activation, _build_head(task, settings)]
    return Pipeline(task, [nn.Unflatten(1, (1, -1))], trained)


def _build_logistic_regression(task: Task, settings: Settings) -> Pipeline:
    return Pipeline(task, [nn.Flatten()], [nn.Linear(task.pixels, task.classes)])


METHOD = Method(
    "qconv",
    QConv,
    {"tuned": TUNED, "paper": PAPER},
    controls=(
        Method(
            "conv",
            _build_classical_convolution,
            {
                "tuned": ConvSettings(**_TUNED_BASE.model_dump(), standardise=True, relu=True),
                "paper": ConvSettings(**_PAPER_BASE.model_dump()),
            },
            summary="An ordinary convolution of the same shape",
            published=0.9,
        ),
        Method(
            "linear",
            _build_logistic_regression,
            {"tuned": _TUNED_BASE.changed(learning_rate=0.01, augment=0.3), "paper": _PAPER_BASE},
            summary="A linear layer on the pixels",
            published=0.88,
        ),
    ),
    summary="A nine-mode circuit is convolved with the image, with a channel for each mode",
    published=0.84,
    quick={"epochs": 5},
)
