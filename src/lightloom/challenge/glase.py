"""A CNN sets a circuit's phases, and learns through a surrogate (section 5.1.4 of the paper)."""

import math
from itertools import pairwise
from typing import Literal

from pydantic import Field
from torch import Tensor, nn

import lightloom as ll
from lightloom.challenge._models.circuits import build_fock_state, check_fewer_photons_than_modes
from lightloom.challenge._models.networks import ToChannelsLast, build_mlp
from lightloom.challenge._models.preprocessing import BilinearResize, RunningStandardiser
from lightloom.challenge._models.resnet import ResNet
from lightloom.challenge._training.adam import Adam
from lightloom.challenge._training.learner import Learner
from lightloom.challenge._training.method import Method, Task
from lightloom.challenge._training.pipeline import Pipeline
from lightloom.challenge._training.settings import Settings

EMBEDDING_SIZE = 256
INPUT_SHAPE = (28, 28)


class WidthSettings(Settings):
    """The settings that `glase` shares with its baselines."""

    width: int = Field(default=32, ge=1)
    """The channels of the first convolution. The later ones have two and four times as many."""
    pool_early: bool = False
    """Pool after the first two convolutions, not the middle two, for a larger receptive field."""


class GLASESettings(WidthSettings):
    """The settings of `glase`."""

    modes: int = Field(default=20, ge=3)
    photons: int = Field(default=3, ge=1)
    readout: Literal["means", "collision-free"] = "means"
    swing: float = Field(default=0.2, gt=0, le=math.tau)
    """The range of each phase, in radians. Over a wide range, the surrogate cannot fit them all."""
    standardise: bool = True
    """Give each measured value mean 0 and variance 1."""
    shots: int | None = Field(default=None, ge=1)
    gradient: Literal["surrogate", "exact"] = "surrogate"
    loss: Literal["code", "paper"] = "code"
    """The loss of the authors' code, or that of the paper."""
    refresh: int = Field(default=1, ge=1)
    """The period, in epochs, at which the circuit is run and the surrogate is fitted to it."""


_PAPER_BASE = WidthSettings(
    epochs=50,
    batch_size=256,
    learning_rate=2e-3,
    weight_decay=1e-3,
    schedule="cosine",
    label_smoothing=0.1,
    settle=False,
)
_TUNED_BASE = WidthSettings(
    epochs=30, schedule="ramp", label_smoothing=0.1, augment=1, width=24, pool_early=True
)
PAPER = GLASESettings(**_PAPER_BASE.model_dump())
TUNED = GLASESettings(**_TUNED_BASE.model_dump()).changed(gradient="exact", learning_rate=0.003)


def _build_encoder(settings: WidthSettings) -> nn.Sequential:
    """Build the CNN from 28×28 images to embeddings."""
    width = settings.width
    channels = (1, width, 2 * width, 4 * width, 4 * width)
    pooled_layers = (0, 1) if settings.pool_early else (1, 2)
    encoder = nn.Sequential(ToChannelsLast())
    for index, (in_channels, out_channels) in enumerate(pairwise(channels)):
        encoder.append(nn.Conv2d(in_channels, out_channels, 3, padding=1))
        encoder.append(nn.BatchNorm2d(out_channels))
        if index in pooled_layers:
            encoder.append(nn.MaxPool2d(2))
        encoder.append(nn.ReLU(inplace=True))
    projection = nn.Linear(channels[-1], EMBEDDING_SIZE)
    return encoder.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), projection, nn.ReLU()])


class GLASE(Pipeline):
    """A CNN sets the phases of a mesh without weights, and a linear layer classifies its readout.

    Args:
        task: The image shape and the number of classes.
        settings: The model's settings. Default: the `paper` preset.

    Shape:
        (count, height, width) to (count, classes).

    Example:
        >>> GLASE(Task((8, 8), 3), PAPER.changed(modes=4, width=2))(torch.rand(2, 8, 8)).shape
        torch.Size([2, 3])
    """

    def __init__(self, task: Task, settings: GLASESettings = PAPER) -> None:
        mode_count = settings.modes
        photon_count = settings.photons
        check_fewer_photons_than_modes(photon_count, mode_count)
        # Before the linear layer, so that an oversized mesh is refused before that is allocated.
        circuit = ll.Circuit(mode_count).mesh(data=True)
        # The last few phases of the mesh stay at 0.
        phase_count = mode_count * (mode_count - 1) - mode_count // 2
        trained = [_build_encoder(settings), nn.Linear(EMBEDDING_SIZE, phase_count), nn.Sigmoid()]
        super().__init__(task, [BilinearResize(INPUT_SHAPE)], trained)
        self.phase_count = phase_count
        self.phase_range = settings.swing

        gap_count = max(photon_count - 1, 1)
        occupied_modes = [index * (mode_count - 1) // gap_count for index in range(photon_count)]
        self.layer = ll.PhotonicLayer(
            circuit,
            build_fock_state(occupied_modes, mode_count),
            ll.MeanCounts() if settings.readout == "means" else ll.CollisionFree(),
            shots=settings.shots,
        )
        output_size = self.layer.out_features
        self.standardise = (
            RunningStandardiser(output_size) if settings.standardise else nn.Identity()
        )
        self.head = nn.Linear(output_size, task.classes)

    def compute_normalised_phases(self, features: Tensor) -> Tensor:
        """Return each phase's position within its range, from −1 to 1."""
        return 2 * super().classify(features) - 1

    def run_circuit(self, normalised_phases: Tensor) -> Tensor:
        # The range is centred on π/2, where a cell splits evenly and is most sensitive.
        phases = (max(math.pi, self.phase_range) + self.phase_range * normalised_phases) / 2
        padded = nn.functional.pad(phases, (0, self.layer.in_features - self.phase_count))
        values: Tensor = self.standardise(self.layer(padded))
        return values

    def classify(self, features: Tensor) -> Tensor:
        return self.head.forward(self.run_circuit(self.compute_normalised_phases(features)))


class SurrogateLearner(Learner):
    """Backpropagate through an MLP that is fitted to the circuit, never through the circuit.

    Args:
        model: The model to train.
        settings: Its settings, of which `loss` and `refresh` apply to the surrogate.
    """

    model: GLASE
    settings: GLASESettings

    def __init__(self, model: GLASE, settings: GLASESettings) -> None:
        super().__init__(model, settings)
        surrogate = build_mlp(model.phase_count, 256, 256, model.layer.out_features)
        self.surrogate = surrogate.to(model.head.weight)
        self.optimizer = Adam([*model.parameters(), *self.surrogate.parameters()], settings)
        self.completed_epochs = 0

    def loss(self, features: Tensor, labels: Tensor) -> Tensor:
        phases = self.model.compute_normalised_phases(features)
        surrogate_loss = self.cross_entropy(self.model.head(self.surrogate(phases)), labels)
        if self.completed_epochs % self.settings.refresh == 0:
            # Detached: the CNN would minimise the fitting error by giving all images equal phases.
            measured = self.model.run_circuit(phases.detach())
            fitting_error = nn.functional.mse_loss(self.surrogate(phases.detach()), measured)
            circuit_loss = self.cross_entropy(self.model.head(measured), labels)
        else:
            fitting_error = surrogate_loss.new_zeros(())
            circuit_loss = surrogate_loss.new_zeros(())
        if self.settings.loss == "paper":
            return surrogate_loss + 0.5 * fitting_error
        fitting_weight = 5 * 0.95**self.completed_epochs
        return 0.5 * surrogate_loss + 0.25 * circuit_loss + fitting_weight * fitting_error

    def epoch(self, number: int, features: Tensor, labels: Tensor) -> float:
        self.completed_epochs = number - 1
        return super().epoch(number, features, labels)


def _build_learner(model: GLASE, settings: GLASESettings) -> Learner:
    if settings.gradient == "surrogate":
        return SurrogateLearner(model, settings)
    return Learner(model, settings)


def _build_cnn(task: Task, settings: WidthSettings) -> Pipeline:
    trained = [_build_encoder(settings), nn.Linear(EMBEDDING_SIZE, task.classes)]
    return Pipeline(task, [BilinearResize(INPUT_SHAPE)], trained)


def _build_pixel_mlp(task: Task, settings: WidthSettings) -> Pipeline:
    hidden_width = 16 * settings.width
    mlp = build_mlp(math.prod(INPUT_SHAPE), hidden_width, hidden_width, task.classes)
    return Pipeline(task, [BilinearResize(INPUT_SHAPE), nn.Flatten()], [mlp])


def _build_small_resnet(task: Task, settings: WidthSettings) -> Pipeline:
    widths = (settings.width, 2 * settings.width, 4 * settings.width)
    resnet = ResNet(1, widths, small_images=True)
    trained = [ToChannelsLast(), resnet, nn.Linear(widths[-1], task.classes)]
    return Pipeline(task, [BilinearResize(INPUT_SHAPE)], trained)


def _build_baseline_presets(**tuned_changes: object) -> dict[str, WidthSettings]:
    return {"tuned": _TUNED_BASE.changed(**tuned_changes), "paper": _PAPER_BASE}


METHOD = Method(
    "glase",
    GLASE,
    {"tuned": TUNED, "paper": PAPER},
    controls=(
        Method(
            "cnn",
            _build_cnn,
            _build_baseline_presets(learning_rate=0.003),
            summary="The same CNN with a linear head",
        ),
        Method(
            "mlp",
            _build_pixel_mlp,
            _build_baseline_presets(learning_rate=0.01),
            summary="Two hidden layers on the pixels",
            published=0.97,
        ),
        Method(
            "resnet",
            _build_small_resnet,
            _build_baseline_presets(learning_rate=0.003, width=12),
            summary="A small residual network",
            published=0.9817,
        ),
    ),
    learner=_build_learner,
    summary="A CNN sets a circuit's phases, and learns through a neural surrogate of the circuit",
    published=0.99,
    seeds=1,
    quick={"epochs": 6, "width": 8, "batch_size": 32},
)
