"""The image as a block of a unitary that is applied repeatedly (section 5.1.2 of the paper)."""

from typing import Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

import lightloom as ll
from lightloom.challenge._models.circuits import build_fock_state
from lightloom.challenge._models.networks import SmallCNN, build_mlp
from lightloom.challenge._models.preprocessing import build_standardiser
from lightloom.challenge._training.method import Method, Task
from lightloom.challenge._training.pipeline import Pipeline
from lightloom.challenge._training.settings import Settings

POOLED_SIZE = 14


class DilationSettings(Settings):
    """The settings of `dilation`."""

    side: int = Field(default=POOLED_SIZE, ge=2, le=24)
    """The size after max pooling. The circuit has twice as many modes and half as many photons."""
    uploads: int = Field(default=6, ge=1)
    """How many times the image's unitary is applied."""
    shrink: float = Field(default=1.7, ge=1)
    """The image is divided by this multiple of its spectral norm."""
    renormalise: bool = True
    """Average the counts over the accepted shots, not over all shots as the authors' code does."""
    gradient: Literal["exact", "spsa", "none"] = "exact"
    """How the angles' gradient is computed. With "none", they keep their initial values."""
    standardise: bool = False
    """Give each mean count mean 0 and variance 1."""


class TinyCNNSettings(Settings):
    """The settings of the baselines."""

    channels: tuple[PositiveInt, PositiveInt] = (2, 2)
    hidden: tuple[PositiveInt, ...] = (6, 24)
    dropout: float = Field(default=0.2, ge=0, lt=1)
    standardise: bool = False


# The paper's rate of 0.001 is for a head that takes 50 steps on each batch. Here it takes one.
PAPER = DilationSettings(epochs=5, batch_size=64, learning_rate=0.01, keep="best")
TUNED = DilationSettings(epochs=30, learning_rate=0.1, schedule="ramp", standardise=True)


class UnitaryDilation(nn.Module):
    """Embed square images in unitaries of twice their size. A blank image gives a zero block."""

    def __init__(self, norm_factor: float) -> None:
        super().__init__()
        self.norm_factor = norm_factor

    def forward(self, images: Tensor) -> Tensor:
        norms = torch.linalg.matrix_norm(images, 2, keepdim=True)
        return ll.dilate(images / (self.norm_factor * torch.where(norms > 0, norms, 1)))


class HeraldedMeanCounts(nn.Module):
    """The mean counts in the first half of the modes, heralded on vacuum in the second half."""

    def __init__(self, settings: DilationSettings) -> None:
        super().__init__()
        self.renormalise = settings.renormalise
        side = settings.side
        halves = [range(side), range(side, 2 * side)]
        circuit = ll.Circuit(2 * side).mesh(depth=2, cell=("bs",), modes=halves[0])
        for upload in range(1, settings.uploads + 1):
            circuit = circuit.input_block(index=0)
            circuit = circuit.mesh(depth=2, cell=("ps", "ps2", "h", "ps"), modes=halves[upload % 2])
        self.layer = ll.PhotonicLayer(
            circuit,
            build_fock_state(range(0, side, 2), 2 * side),
            ll.MeanCounts(),
            heralds=dict.fromkeys(halves[1], 0),
            gradient=ll.SPSA(width=0.05) if settings.gradient == "spsa" else None,
        )

    def forward(self, unitaries: Tensor) -> Tensor:
        counts, success_probability = self.layer.run(blocks=unitaries)
        return counts if self.renormalise else counts * success_probability[:, None]


class Dilation(Pipeline):
    """A small MLP on the post-selected mean counts, trained together with the circuit.

    Args:
        task: The image shape and the number of classes.
        settings: The model's settings. Default: the `paper` preset.

    Shape:
        (count, height, width) to (count, classes).

    Example:
        >>> Dilation(Task((8, 8), 3), PAPER.changed(side=4))(torch.rand(2, 8, 8)).shape
        torch.Size([2, 3])
    """

    def __init__(self, task: Task, settings: DilationSettings = PAPER) -> None:
        frozen = [nn.AdaptiveMaxPool2d(settings.side), UnitaryDilation(settings.shrink)]
        trained = [
            HeraldedMeanCounts(settings).requires_grad_(settings.gradient != "none"),
            *build_standardiser(settings.side, settings.standardise),
            build_mlp(settings.side, 10, task.classes),
        ]
        super().__init__(task, frozen, trained)

    def acceptance(self, images: Tensor) -> Tensor:
        """Compute the probability that a shot passes the post-selection.

        Args:
            images: Images, shaped (count, height, width).

        Returns:
            One probability for each image.
        """
        mean_counts = self.trained[0]
        assert isinstance(mean_counts, HeraldedMeanCounts)
        _, success_probability = mean_counts.layer.run(blocks=self.features(images))
        return success_probability


def _build_tiny_cnn(task: Task, settings: TinyCNNSettings) -> Pipeline:
    """Build the paper's baseline, on the same pooled images."""
    cnn = SmallCNN((POOLED_SIZE, POOLED_SIZE), settings.channels, padding=0)
    trained = [
        cnn,
        *build_standardiser(cnn.out_features, settings.standardise),
        nn.Dropout(settings.dropout),
        build_mlp(cnn.out_features, *settings.hidden, task.classes),
    ]
    return Pipeline(task, [nn.AdaptiveMaxPool2d(POOLED_SIZE)], trained)


_PRESETS = {"tuned": TUNED, "paper": PAPER}
_CNN_PRESETS = {
    "tuned": TinyCNNSettings(
        epochs=30,
        learning_rate=0.1,
        schedule="ramp",
        augment=0.3,
        channels=(3, 8),
        hidden=(),
        dropout=0,
        standardise=True,
    ),
    "paper": TinyCNNSettings(epochs=5, batch_size=64, learning_rate=1e-3, keep="best"),
}
_SAME_RATE_PRESETS = {
    name: settings.changed(learning_rate=_PRESETS[name].learning_rate)
    for name, settings in _CNN_PRESETS.items()
}

METHOD = Method(
    "dilation",
    Dilation,
    _PRESETS,
    controls=(
        Method(
            "cnn",
            _build_tiny_cnn,
            _CNN_PRESETS,
            summary="A convolutional network of the same size",
            published=0.5233,
        ),
        Method(
            "same-rate",
            _build_tiny_cnn,
            _SAME_RATE_PRESETS,
            summary="That network at the method's own learning rate",
        ),
    ),
    summary="The image is a block of a unitary, which seven photons cross six times",
    published=0.4673,
    quick={"epochs": 4},
)
