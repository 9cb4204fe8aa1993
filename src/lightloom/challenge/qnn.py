"""The photonic neural network and its classical baselines (section 5.1.3 of the paper)."""

import math
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn

import lightloom as ll
from lightloom._errors import RunError
from lightloom.challenge._models.circuits import (
    build_alternating_state,
    build_fock_state,
    initialize_normal_angles,
    select_evenly_spaced_modes,
)
from lightloom.challenge._models.preprocessing import (
    Divide,
    MinMaxScaler,
    PrincipalComponents,
    build_standardiser,
)
from lightloom.challenge._models.svm import (
    DotProductKernel,
    GaussianKernel,
    SVCSettings,
    SVMClassifier,
    SVMKernel,
)
from lightloom.challenge._training.classifier import Classifier
from lightloom.challenge._training.method import Method, Task
from lightloom.challenge._training.settings import Settings

_PAPER_OUTCOME_COUNT = 2002


class PixelSumSettings(Settings):
    """The settings that `qnn` shares with its `bottleneck` baseline."""

    modes: int = Field(default=10, ge=2)
    """There is one weighted sum of pixels for each mode."""
    initial_scale: float = Field(default=1.0, gt=0)
    """Each λ is initialised uniformly between 0 and this value."""
    standardise: bool = False
    """Give each input of the last layer mean 0 and variance 1."""


class BottleneckSettings(PixelSumSettings):
    """The settings of the `bottleneck` baseline."""

    width: int = Field(default=966, ge=1)
    """The width of the hidden layer. The default matches the published model's size."""


class QNNSettings(PixelSumSettings):
    """The settings of `qnn`."""

    photons: int = Field(default=5, ge=1)
    spread: bool = False
    """Space the photons evenly, not in modes 0, 2, 4 and so on."""
    encoding: Literal["learned", "radians", "turns"] = "learned"
    """What an input x adds to its phase: λx with a trained λ, x, or 2πx."""
    components: int | None = Field(default=None, ge=1)
    """Encode the sigmoids of this many principal components in place of the pixels."""
    repeats: int = Field(default=1, ge=1)
    """Repetitions of the encoding and the mesh that follows it."""
    distinguishable: bool = False
    """Use fully distinguishable photons, which do not interfere with each other."""


# The authors report the epoch that is best on the test images. Here the training images select it.
PAPER = QNNSettings(epochs=10, batch_size=64, learning_rate=0.05, betas=(0.8, 0.999), keep="best")
_PAPER_BASELINE = Settings(epochs=10, batch_size=64, learning_rate=0.01, keep="best")
_PAPER_BOTTLENECK = BottleneckSettings(**_PAPER_BASELINE.model_dump())
_TUNED_BASE = Settings(
    epochs=80, learning_rate=0.01, weight_decay=0.003, schedule="ramp", augment=0.5
)
_TUNED_SUMS = PixelSumSettings(
    **_TUNED_BASE.model_dump(), modes=19, initial_scale=0.005, standardise=True
)
TUNED = QNNSettings(**_TUNED_SUMS.model_dump(), photons=3, spread=True)


class PixelSums(nn.Module):
    """Output j is Σ λₖxₖ over the pixels k ≡ j mod `sums`, with a trained scale λₖ for each pixel.

    Args:
        pixels: The number of inputs.
        sums: The number of outputs.
        initial_scale: Each λ is initialised uniformly between 0 and this value.

    Shape:
        (..., pixels) to (..., sums).

    Example:
        >>> PixelSums(49, 4)(torch.rand(2, 49)).shape
        torch.Size([2, 4])
    """

    membership: Tensor

    def __init__(self, pixels: int, sums: int, initial_scale: float = 1.0) -> None:
        super().__init__()
        self.scales = nn.Parameter(initial_scale * torch.rand(pixels))
        membership = torch.eye(sums)[torch.arange(pixels) % sums]
        self.register_buffer("membership", membership, persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        return pixels @ (self.scales[:, None] * self.membership)


class PixelNetwork(Classifier):
    """A classifier that applies `layers` to the flattened, min-max scaled pixels.

    Args:
        pixels: The number of pixels of an image.
        *layers: The modules from (..., pixels) to logits.

    Example:
        >>> PixelNetwork(49, torch.nn.Linear(49, 3))(torch.rand(2, 7, 7)).shape
        torch.Size([2, 3])
    """

    def __init__(self, pixels: int, *layers: nn.Module) -> None:
        super().__init__()
        self.scaler = MinMaxScaler(pixels)
        self.layers = nn.Sequential(*layers)

    def prepare(self, images: Tensor, labels: Tensor) -> None:
        self.scaler.fit(images.flatten(-2))

    def features(self, images: Tensor) -> Tensor:
        pixel_count = len(self.scaler.scale)
        if images.ndim < 2 or math.prod(images.shape[-2:]) != pixel_count:
            raise ValueError(
                f"images must be (..., height, width) with {pixel_count} pixels, "
                f"got {tuple(images.shape)}"
            )
        return self.scaler.forward(images.flatten(-2))

    def classify(self, features: Tensor) -> Tensor:
        logits: Tensor = self.layers(features)
        return logits


class QNN(PixelNetwork):
    """Pixel sums set the phases between two trained meshes, and a linear layer reads the outcomes.

    Args:
        pixels: The number of pixels of an image.
        classes: The number of classes.
        settings: The model's settings. Default: the `paper` preset.

    Shape:
        (..., height, width) to (..., classes).

    Example:
        >>> QNN(pixels=64, classes=3)(torch.rand(2, 8, 8)).shape
        torch.Size([2, 3])
    """

    def __init__(self, pixels: int = 784, classes: int = 10, settings: QNNSettings = PAPER) -> None:
        layer = _build_photonic_layer(settings)
        outcome_count = layer.out_features
        sums = PixelSums(settings.components or pixels, settings.modes, settings.initial_scale)
        if settings.encoding != "learned":
            sums.scales.requires_grad_(False).fill_(math.tau if settings.encoding == "turns" else 1)
        scaling = build_standardiser(outcome_count, settings.standardise)
        if settings.standardise and outcome_count > _PAPER_OUTCOME_COUNT:
            # An Adam step changes a logit by a sum over all outcomes. Dividing by their relative
            # number lets larger circuits use the same learning rate.
            scaling.append(Divide(outcome_count / _PAPER_OUTCOME_COUNT))
        super().__init__(pixels, sums, layer, *scaling, nn.Linear(outcome_count, classes))
        self.components = (
            PrincipalComponents(pixels, settings.components) if settings.components else None
        )

    def prepare(self, images: Tensor, labels: Tensor) -> None:
        super().prepare(images, labels)
        if self.components is not None:
            self.components.fit(super().features(images))

    def features(self, images: Tensor) -> Tensor:
        pixels = super().features(images)
        return pixels if self.components is None else self.components.forward(pixels).sigmoid()


def _build_photonic_layer(settings: QNNSettings) -> ll.PhotonicLayer:
    mode_count = settings.modes
    photon_count = settings.photons
    if photon_count > mode_count:
        raise RunError(f"{photon_count} photons need as many modes, got modes={mode_count}")
    if settings.spread:
        state = build_fock_state(select_evenly_spaced_modes(photon_count, mode_count), mode_count)
    else:
        state = build_alternating_state(photon_count, mode_count)
    circuit = ll.Circuit(mode_count).mesh(cell=("bs", "ps", "bs", "ps"))
    for _ in range(settings.repeats):
        circuit = circuit.then(ll.Circuit(mode_count).encode().mesh(), share_inputs=True)
    noise = ll.Noise(indistinguishability=0.0) if settings.distinguishable else None
    layer = ll.PhotonicLayer(circuit, state, noise=noise)
    initialize_normal_angles(layer)
    return layer


class MLP(PixelNetwork):
    """The paper's baseline: one hidden layer on all pixels."""

    def __init__(self, pixels: int = 784, classes: int = 10, width: int = 27) -> None:
        super().__init__(pixels, nn.Linear(pixels, width), nn.ReLU(), nn.Linear(width, classes))


class Bottleneck(PixelNetwork):
    """The QNN's pixel sums, with a hidden layer in place of the circuit."""

    def __init__(
        self, pixels: int = 784, classes: int = 10, settings: BottleneckSettings = _PAPER_BOTTLENECK
    ) -> None:
        super().__init__(
            pixels,
            PixelSums(pixels, settings.modes, settings.initial_scale),
            nn.Linear(settings.modes, settings.width),
            nn.ReLU(),
            *build_standardiser(settings.width, settings.standardise),
            nn.Linear(settings.width, classes),
        )


def _build_pixel_svm(task: Task, settings: SVCSettings, kernel: SVMKernel) -> SVMClassifier:
    return SVMClassifier(task, [nn.Flatten(), MinMaxScaler(task.pixels)], kernel, settings)


_PAPER_SVM = SVCSettings(train_images=6000, penalty=1)

METHOD = Method(
    "qnn",
    lambda task, settings: QNN(task.pixels, task.classes, settings),
    {"tuned": TUNED, "paper": PAPER},
    controls=(
        Method(
            "mlp",
            lambda task, _: MLP(task.pixels, task.classes),
            {"tuned": _TUNED_BASE, "paper": _PAPER_BASELINE},
            summary="One hidden layer on the pixels",
            published=0.9414,
        ),
        Method(
            "bottleneck",
            lambda task, settings: Bottleneck(task.pixels, task.classes, settings),
            {
                "tuned": BottleneckSettings(**_TUNED_SUMS.model_dump(), width=478),
                "paper": _PAPER_BOTTLENECK,
            },
            summary="The same sums, with a hidden layer in place of the circuit",
        ),
        Method(
            "linear-svm",
            lambda task, settings: _build_pixel_svm(task, settings, DotProductKernel("linear")),
            {"tuned": _PAPER_SVM.changed(penalty=0.03), "paper": _PAPER_SVM},
            summary="An SVM with the linear kernel on the pixels",
        ),
        Method(
            "rbf-svm",
            lambda task, settings: _build_pixel_svm(task, settings, GaussianKernel()),
            {"tuned": _PAPER_SVM.changed(penalty=10), "paper": _PAPER_SVM},
            summary="An SVM with the rbf kernel on the pixels",
            published=0.9538,
        ),
    ),
    summary="Sums of pixels set the phases between two trained meshes",
    published=0.8131,
    quick={"epochs": 10},
)
