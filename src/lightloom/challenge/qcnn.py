"""Convolution and pooling of a two-photon amplitude encoding (section 5.1.5 of the paper)."""

import math

import torch
from pydantic import Field
from torch import Tensor, nn

import lightloom as ll
from lightloom._errors import RunError
from lightloom.challenge._models.circuits import build_fock_state
from lightloom.challenge._models.networks import SmallCNN, build_mlp
from lightloom.challenge._models.preprocessing import (
    RunningStandardiser,
    SeparableResize,
    build_standardiser,
)
from lightloom.challenge._training.method import Method, Task
from lightloom.challenge._training.pipeline import Pipeline
from lightloom.challenge._training.settings import Settings

_MZI_CELL = ("ps", "50:50", "ps", "50:50")


class ResizeSettings(Settings):
    """The settings that `qcnn` shares with its baselines."""

    side: int = Field(default=12, ge=2, le=32, multiple_of=2)
    """The image is resized to this many rows and columns."""
    standardise: bool = False
    """Give each input of the last layer mean 0 and variance 1."""


class QCNNSettings(ResizeSettings):
    """The settings of `qcnn`."""

    kernel_size: int = Field(default=2, ge=2)
    """Also the stride, so it must divide `side`."""
    train_circuit: bool = True


# The paper gives no learning rate. The head's inputs are small probabilities, and at 0.01 the
# training loss is still high after the last epoch.
PAPER = QCNNSettings(epochs=40, batch_size=100, learning_rate=0.1)
_TUNED_BASE = ResizeSettings(epochs=50, schedule="ramp", standardise=True)
TUNED = QCNNSettings(**_TUNED_BASE.model_dump()).changed(learning_rate=0.03, augment=0.3)


def two_photon_network(side: int, kernel_size: int) -> ll.PhotonicLayer:
    """Build the photonic part of the QCNN: convolution, pooling and a dense mesh.

    Pixel (row, column) is the amplitude of the state with one photon in mode `row` and one in mode
    `side + column`.

    Args:
        side: The number of rows and of columns of the image. It must be even.
        kernel_size: The size and the stride of the convolution.

    Returns:
        A layer from (..., side²) pixels to the (..., side · (side + 1) / 2) probabilities of two
        photons in `side` modes.

    Raises:
        RunError: If `kernel_size` does not divide `side`.

    Example:
        >>> two_photon_network(4, 2)(torch.rand(3, 16)).shape
        torch.Size([3, 10])
    """
    if side % kernel_size:
        raise RunError(
            f"kernel_size must divide side, got kernel_size={kernel_size} and side={side}"
        )
    mode_count = 2 * side
    circuit = ll.Circuit(mode_count)
    for register_start in (0, side):
        kernel = ll.Circuit(kernel_size).mesh(cell=_MZI_CELL)
        for first_mode in range(register_start, register_start + side, kernel_size):
            circuit = circuit.then(kernel, first_mode)
    # Pooling empties the odd modes. They move to the end, where heralds remove them from the
    # outcomes.
    circuit = circuit.pool().permute([mode // 2 + mode % 2 * side for mode in range(mode_count)])
    circuit = circuit.mesh(cell=_MZI_CELL, modes=range(side))
    basis = [
        build_fock_state((row, side + column), mode_count)
        for row in range(side)
        for column in range(side)
    ]
    heralds = dict.fromkeys(range(side, mode_count), 0)
    return ll.PhotonicLayer(circuit, ll.AmplitudeEncoding(basis), heralds=heralds)


class ToAmplitudes(nn.Module):
    """Flatten images and scale their maximum to 1.

    A blank image cannot be normalised to a state, so it becomes a uniform image.
    """

    def forward(self, images: Tensor) -> Tensor:
        pixels = images.flatten(1)
        maxima = pixels.amax(dim=1, keepdim=True)
        return torch.where(maxima > 0, pixels / maxima, 1)


class QCNN(Pipeline):
    """A linear layer on the output distribution of `two_photon_network`.

    Args:
        task: The image shape and the number of classes.
        settings: The model's settings. Default: the `paper` preset.

    Shape:
        (count, height, width) to (count, classes).

    Example:
        >>> QCNN(Task((8, 8), 3), PAPER.changed(side=4))(torch.rand(2, 8, 8)).shape
        torch.Size([2, 3])
    """

    def __init__(self, task: Task, settings: QCNNSettings = PAPER) -> None:
        layer = two_photon_network(settings.side, settings.kernel_size)
        layer.requires_grad_(settings.train_circuit)
        trained = [layer, *_build_head(task, settings, layer.out_features)]
        super().__init__(task, [_build_resize(task, settings), ToAmplitudes()], trained)


def _build_resize(task: Task, settings: ResizeSettings) -> SeparableResize:
    return SeparableResize(task.image_shape, (settings.side, settings.side), "area")


def _build_head(task: Task, settings: ResizeSettings, feature_count: int) -> list[nn.Module]:
    standardiser = build_standardiser(feature_count, settings.standardise)
    return [*standardiser, nn.Linear(feature_count, task.classes)]


def _build_one_channel_cnn(task: Task, settings: ResizeSettings) -> Pipeline:
    """Build the paper's baseline: one channel, and a hidden layer as wide as the readout."""
    frozen = [_build_resize(task, settings), nn.Unflatten(1, (1, -1)), nn.ZeroPad2d((0, 1, 0, 1))]
    hidden_width = math.comb(settings.side + 1, 2)
    head = build_mlp((settings.side // 2) ** 2, hidden_width, task.classes)
    if settings.standardise:
        head.insert(2, RunningStandardiser(hidden_width))
    convolution = nn.Conv2d(1, 1, 2)
    # With random signs, the only channel is often negative for every image, and the ReLU is dead.
    with torch.no_grad():
        for parameter in convolution.parameters():
            parameter.abs_()
    return Pipeline(task, frozen, [convolution, nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), head])


def _build_same_size_cnn(task: Task, settings: ResizeSettings) -> Pipeline:
    """Build two multi-channel convolutions with about as many parameters as the QCNN."""
    cnn = SmallCNN((settings.side, settings.side), channels=(5, 6), padding=1)
    trained = [cnn, *_build_head(task, settings, cnn.out_features)]
    return Pipeline(task, [_build_resize(task, settings)], trained)


def _build_logistic_regression(task: Task, settings: ResizeSettings) -> Pipeline:
    frozen = [_build_resize(task, settings), nn.Flatten()]
    return Pipeline(task, frozen, _build_head(task, settings, settings.side**2))


def _build_baseline_presets(**tuned_changes: object) -> dict[str, ResizeSettings]:
    return {
        "tuned": _TUNED_BASE.changed(**tuned_changes),
        "paper": ResizeSettings(epochs=40, batch_size=100, learning_rate=0.01),
    }


METHOD = Method(
    "qcnn",
    QCNN,
    {"tuned": TUNED, "paper": PAPER},
    controls=(
        Method(
            "cnn",
            _build_one_channel_cnn,
            _build_baseline_presets(learning_rate=0.01),
            summary="A one-channel network with the same layers",
            published=0.9,
        ),
        Method(
            "linear",
            _build_logistic_regression,
            _build_baseline_presets(learning_rate=0.1, augment=0.3, standardise=False),
            summary="A linear layer on the resized pixels",
        ),
        Method(
            "same-size",
            _build_same_size_cnn,
            _build_baseline_presets(learning_rate=0.03, augment=0.3),
            summary="A CNN of the same size",
        ),
    ),
    summary="Two photons encode the image, and are convolved, pooled by measurement and mixed",
    published=0.88,
    quick={"epochs": 8},
)
