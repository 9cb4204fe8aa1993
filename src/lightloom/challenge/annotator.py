"""A fixed circuit's output, appended to a CNN's features (section 5.2.1 of the paper)."""

import math
from typing import Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

import lightloom as ll
from lightloom.challenge._models.circuits import build_fock_state, check_fewer_photons_than_modes
from lightloom.challenge._models.networks import ConcatBranches, SmallCNN, build_mlp
from lightloom.challenge._models.preprocessing import BilinearResize, PrincipalComponents
from lightloom.challenge._training.method import Method, Task
from lightloom.challenge._training.pipeline import Pipeline
from lightloom.challenge._training.settings import Settings

THUMBNAIL_SHAPE = (9, 14)
INPUT_COUNT = math.prod(THUMBNAIL_SHAPE)
DEFAULT_CHANNELS = (16, 32)


class CNNSettings(Settings):
    """The settings of a CNN with a linear head."""

    channels: tuple[PositiveInt, ...] = Field(default=DEFAULT_CHANNELS, min_length=1)
    """The output channels of each convolution."""


class AnnotatorSettings(CNNSettings):
    """The settings of `annotator`."""

    modes: int = Field(default=12, ge=3)
    photons: int = Field(default=2, ge=1)
    mesh: Literal["rectangular", "triangular"] = "rectangular"
    encoding: Literal["components", "thumbnail"] = "components"
    """What sets the phases: 126 principal components, or the image resized to 9×14."""
    angle_scale: float = Field(default=1.0, gt=0)
    """A factor on the phases. At 1 they are 2π times unscaled components, and span many periods."""
    shots: int | None = Field(default=None, ge=1)
    beside: Literal["cnn", "pixels", "nothing"] = "cnn"
    """What the linear layer receives in addition to the embedding."""


PAPER = AnnotatorSettings(epochs=5, batch_size=30, learning_rate=1e-3)
_TUNED_BASE = Settings(epochs=25, batch_size=32, schedule="ramp", augment=1, label_smoothing=0.05)
TUNED_CNN = CNNSettings(**_TUNED_BASE.model_dump()).changed(
    channels=(16, 32, 32), learning_rate=0.01
)
TUNED = AnnotatorSettings(**TUNED_CNN.model_dump()).changed(angle_scale=0.02, learning_rate=0.003)


class PhotonicEmbedding(nn.Module):
    """Map images to the collision-free distribution of a mesh whose phases they set."""

    def __init__(self, task: Task, settings: AnnotatorSettings) -> None:
        super().__init__()
        mode_count = settings.modes
        photon_count = settings.photons
        check_fewer_photons_than_modes(photon_count, mode_count)
        phase_scale = math.tau * settings.angle_scale
        circuit = ll.Circuit(mode_count).mesh(settings.mesh, data=True, scale=phase_scale)
        occupied_modes = [index * mode_count // photon_count for index in range(photon_count)]
        state = build_fock_state(occupied_modes, mode_count)
        self.layer = ll.PhotonicLayer(circuit, state, ll.CollisionFree(), shots=settings.shots)
        uses_pca = settings.encoding == "components"
        self.components = PrincipalComponents(task.pixels, INPUT_COUNT) if uses_pca else None
        self.thumbnail = BilinearResize(THUMBNAIL_SHAPE)

    def fit(self, images: Tensor) -> None:
        if self.components is not None:
            self.components.fit(images.flatten(1))

    def forward(self, images: Tensor) -> Tensor:
        if self.components is None:
            inputs = self.thumbnail(images).flatten(1)
        else:
            inputs = self.components(images.flatten(1))
        # Unused phases are 0. For a smaller mesh the padding is negative and drops the last inputs.
        phases = nn.functional.pad(inputs, (0, self.layer.in_features - INPUT_COUNT))
        distributions: Tensor = self.layer(phases)
        return distributions


class EmbeddingClassifier(Pipeline):
    """Classify a frozen embedding, concatenated with a CNN's features, the pixels or nothing."""

    def __init__(
        self,
        task: Task,
        embedding: nn.Module,
        embedding_size: int,
        beside: Literal["cnn", "pixels", "nothing"],
        hidden_widths: tuple[int, ...] = (),
        channels: tuple[int, ...] = DEFAULT_CHANNELS,
    ) -> None:
        cnn = SmallCNN(task.image_shape, channels, padding=1) if beside == "cnn" else None
        frozen = embedding
        feature_count = embedding_size
        if beside != "nothing":
            frozen = ConcatBranches(nn.Flatten(), embedding)
            feature_count += task.pixels if cnn is None else cnn.out_features
        head = build_mlp(feature_count, *hidden_widths, task.classes)
        super().__init__(task, [frozen], list(head))
        self.cnn = cnn

    def classify(self, features: Tensor) -> Tensor:
        if self.cnn is not None:
            pixel_count = math.prod(self.image_shape)
            images = features[:, :pixel_count].unflatten(1, self.image_shape)
            features = torch.cat([self.cnn(images), features[:, pixel_count:]], dim=1)
        return super().classify(features)


class Annotator(EmbeddingClassifier):
    """A linear layer on a CNN's features and a fixed photonic embedding of the image.

    Args:
        task: The image shape and the number of classes.
        settings: The model's settings. Default: the `paper` preset.

    Shape:
        (count, height, width) to (count, classes).

    Example:
        >>> Annotator(Task((8, 8), 3))(torch.rand(2, 8, 8)).shape
        torch.Size([2, 3])
    """

    def __init__(self, task: Task, settings: AnnotatorSettings = PAPER) -> None:
        embedding = PhotonicEmbedding(task, settings)
        size = embedding.layer.out_features
        super().__init__(task, embedding, size, settings.beside, channels=settings.channels)


def build_cnn(task: Task, settings: CNNSettings) -> Pipeline:
    """Build the same CNN without the embedding."""
    cnn = SmallCNN(task.image_shape, settings.channels, padding=1)
    return Pipeline(task, [], [cnn, nn.Linear(cnn.out_features, task.classes)])


def _build_pca_mlp(task: Task, settings: Settings) -> Pipeline:
    """Build the paper's baseline, on the principal components that set the phases."""
    frozen = [nn.Flatten(), PrincipalComponents(task.pixels, INPUT_COUNT)]
    return Pipeline(task, frozen, [build_mlp(INPUT_COUNT, 64, task.classes)])


_PAPER_BASE = Settings(epochs=5, batch_size=30, learning_rate=1e-3)

METHOD = Method(
    "annotator",
    Annotator,
    {"tuned": TUNED, "paper": PAPER},
    controls=(
        Method(
            "cnn",
            build_cnn,
            {"tuned": TUNED_CNN, "paper": CNNSettings(**_PAPER_BASE.model_dump())},
            summary="The same CNN without the embedding",
        ),
        Method(
            "mlp",
            _build_pca_mlp,
            {"tuned": _TUNED_BASE.changed(learning_rate=0.01), "paper": _PAPER_BASE},
            summary="One hidden layer on the principal components",
            published=0.938,
        ),
    ),
    summary="A fixed circuit's output distribution is appended to a CNN's features",
    published=0.965,
    quick={"epochs": 3},
)
