"""Self-supervised learning with a circuit as the projection head (section 5.3.2 of the paper)."""

import math
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn

import lightloom as ll
from lightloom.challenge._models.circuits import initialize_normal_angles
from lightloom.challenge._models.networks import ConcatBranches, build_mlp
from lightloom.challenge._models.preprocessing import BilinearResize, SeparableResize
from lightloom.challenge._training.augmentation import augment_images
from lightloom.challenge._training.classifier import Classifier
from lightloom.challenge._training.learner import Learner
from lightloom.challenge._training.method import Method, Task
from lightloom.challenge._training.pipeline import Pipeline
from lightloom.challenge._training.settings import Settings

IMAGE_SIZE = 28
VIEW_SIZE = 20
VIEW_PIXELS = VIEW_SIZE**2
EMBEDDING_SIZE = 8
MODE_COUNT = 10
PHOTON_COUNT = 5


class EncoderSettings(Settings):
    """The settings that `ssl` shares with its `supervised` baseline."""

    hidden: int = Field(default=0, ge=0)
    """The width of the encoder's hidden layer, or 0 for none."""


class SSLSettings(EncoderSettings):
    """The settings of `ssl`."""

    epochs: int = Field(default=100, ge=1)
    """Passes without labels. The probe is fitted after the last."""
    views: Literal["corners", "random"] = "corners"
    """Two fixed crops, or two random augmentations of the whole image."""
    view_strength: float = Field(default=1.0, gt=0, le=5)
    """The strength of the random views, on the scale of `augment`."""
    readout: Literal["all", "collision-free"] = "all"
    train_projector: bool = False
    similarity: Literal["cosine", "dot"] = "cosine"
    """The authors' code uses the plain dot product, which is tiny between distributions."""
    temperature: float = Field(default=0.07, gt=0)
    probe_epochs: int = Field(default=50, ge=1)
    probe_rate: float = Field(default=1e-3, gt=0)
    standardise: bool = False
    """Give the probe's inputs mean 0 and variance 1."""


PAPER = SSLSettings(batch_size=128, learning_rate=0.01, weight_decay=1e-6)
TUNED = PAPER.changed(
    schedule="ramp",
    hidden=32,
    views="random",
    view_strength=0.7,
    learning_rate=0.03,
    readout="collision-free",
    temperature=0.15,
    probe_epochs=10,
    probe_rate=0.05,
    standardise=True,
)


class CornerCrops(nn.Module):
    """Flatten and concatenate the top-left and bottom-right crops of each image."""

    def forward(self, images: Tensor) -> Tensor:
        top_left = images[:, :VIEW_SIZE, :VIEW_SIZE]
        bottom_right = images[:, -VIEW_SIZE:, -VIEW_SIZE:]
        return torch.cat([top_left.flatten(1), bottom_right.flatten(1)], dim=1)


class LinearProbe(Classifier):
    """A linear layer on the encoder's embeddings."""

    mean: Tensor
    scale: Tensor

    def __init__(self, class_count: int) -> None:
        super().__init__()
        self.linear = nn.Linear(EMBEDDING_SIZE, class_count)
        self.register_buffer("mean", torch.zeros(EMBEDDING_SIZE))
        self.register_buffer("scale", torch.ones(EMBEDDING_SIZE))

    def fit_standardisation(self, embeddings: Tensor) -> None:
        self.mean.copy_(embeddings.mean(dim=0))
        self.scale.copy_(embeddings.std(dim=0, correction=0).reciprocal().nan_to_num(posinf=0.0))

    def classify(self, features: Tensor) -> Tensor:
        return self.linear.forward((features - self.mean) * self.scale)


class ContrastiveModel(Pipeline):
    """An encoder, a `projector` that is used only in training, and a linear probe.

    The features of an image are three flattened views: the whole image, which the probe classifies,
    and the two views that the contrastive loss compares.
    """

    def __init__(
        self, task: Task, settings: SSLSettings, projector: nn.Module | None = None
    ) -> None:
        crops = nn.Sequential(BilinearResize((IMAGE_SIZE, IMAGE_SIZE)), CornerCrops())
        views = ConcatBranches(_build_whole_view(task), crops)
        super().__init__(task, [views], [_build_encoder(settings)])
        if projector is not None:
            projector.requires_grad_(settings.train_projector)
        self.projector = projector
        self.probe = LinearProbe(task.classes)

    def encode_images(self, features: Tensor) -> Tensor:
        """Return the embedding of each whole image."""
        return super().classify(features[:, :VIEW_PIXELS])

    def project_views(self, features: Tensor) -> Tensor:
        """Return the projections of all first views, followed by those of all second views."""
        views = torch.cat(features[:, VIEW_PIXELS:].chunk(2, dim=1))
        embeddings = super().classify(views)
        return embeddings if self.projector is None else self.projector(embeddings)

    def classify(self, features: Tensor) -> Tensor:
        return self.probe.classify(self.encode_images(features))

    def count_parameters(self) -> int:
        return super().count_parameters() - self.probe.count_parameters()


class SSL(ContrastiveModel):
    """An encoder whose projection head is a circuit: its embedding sets eight phases of ten modes.

    Args:
        task: The image shape and the number of classes.
        settings: The model's settings. Default: the `paper` preset.

    Shape:
        (count, height, width) to (count, classes).

    Example:
        >>> SSL(Task((8, 8), 3))(torch.rand(2, 8, 8)).shape
        torch.Size([2, 3])
    """

    def __init__(self, task: Task, settings: SSLSettings = PAPER) -> None:
        circuit = ll.Circuit(MODE_COUNT).mesh().encode(range(EMBEDDING_SIZE), scale=math.pi).mesh()
        readout = ll.Probabilities() if settings.readout == "all" else ll.CollisionFree()
        layer = ll.PhotonicLayer(circuit, [1, 0] * PHOTON_COUNT, readout)
        initialize_normal_angles(layer)
        super().__init__(task, settings, nn.Sequential(nn.Sigmoid(), layer))


def compute_info_nce_loss(projections: Tensor, temperature: float, use_cosine: bool) -> Tensor:
    """Return the InfoNCE loss, where rows k and k + row_count / 2 are a positive pair."""
    similarities = projections @ projections.T
    if use_cosine:
        # Normalise the products: they are far fewer values than the projections.
        inverse_norms = similarities.diagonal().clamp(min=1e-12).rsqrt()
        similarities = similarities * inverse_norms[:, None] * inverse_norms
    logits = (similarities / temperature).fill_diagonal_(-math.inf)
    positives = torch.arange(len(logits), device=logits.device).roll(len(logits) // 2)
    return nn.functional.cross_entropy(logits, positives)


class ContrastiveLearner(Learner):
    """Train the encoder without labels, if the model has a projector, and then the probe."""

    model: ContrastiveModel
    settings: SSLSettings

    def loss(self, features: Tensor, labels: Tensor) -> Tensor:
        projections = self.model.project_views(features)
        use_cosine = self.settings.similarity == "cosine"
        return compute_info_nce_loss(projections, self.settings.temperature, use_cosine)

    def step(self, features: Tensor, labels: Tensor) -> Tensor:
        self.optimizer.zero_grad()
        loss = self.loss(features, labels)
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        return loss.detach()

    def epoch(self, number: int, features: Tensor, labels: Tensor) -> float:
        is_last = number == self.settings.epochs
        if self.model.projector is None:
            return self._train_probe(features, labels, is_last)
        contrastive_loss = super().epoch(number, self._draw_views(features), labels)
        self._train_probe(features, labels, is_last)
        return contrastive_loss

    def _draw_views(self, features: Tensor) -> Tensor:
        if self.settings.views == "corners":
            return features
        images = features[:, :VIEW_PIXELS].unflatten(1, (VIEW_SIZE, VIEW_SIZE))
        views = [augment_images(images, self.settings.view_strength) for _ in range(2)]
        return torch.cat([images, *views], dim=1).flatten(1)

    def _train_probe(self, features: Tensor, labels: Tensor, is_last: bool) -> float:
        """Make one pass, for the learning curve; after the last epoch, train a new probe fully."""
        probe = self.model.probe
        with torch.no_grad():
            embeddings = self.model.encode_images(features)
        if self.settings.standardise:
            probe.fit_standardisation(embeddings)
        if is_last:
            probe.linear.reset_parameters()
        probe_settings = Settings(
            batch_size=self.settings.batch_size, learning_rate=self.settings.probe_rate
        )
        learner = Learner(probe, probe_settings)
        pass_count = self.settings.probe_epochs if is_last else 1
        for number in range(1, pass_count + 1):
            loss = learner.epoch(number, embeddings, labels)
        return loss


def _build_whole_view(task: Task) -> nn.Module:
    resize = SeparableResize(task.image_shape, (VIEW_SIZE, VIEW_SIZE), "lanczos")
    return nn.Sequential(resize, nn.Flatten())


def _build_encoder(settings: EncoderSettings) -> nn.Module:
    hidden_widths = [settings.hidden] if settings.hidden else []
    return build_mlp(VIEW_PIXELS, *hidden_widths, EMBEDDING_SIZE)


def _build_with_linear_projector(task: Task, settings: SSLSettings) -> ContrastiveModel:
    """Replace the circuit with a linear layer that has as many outputs."""
    if settings.readout == "all":
        outcome_count = math.comb(MODE_COUNT + PHOTON_COUNT - 1, PHOTON_COUNT)
    else:
        outcome_count = math.comb(MODE_COUNT, PHOTON_COUNT)
    return ContrastiveModel(task, settings, nn.Linear(EMBEDDING_SIZE, outcome_count))


def _build_supervised_encoder(task: Task, settings: EncoderSettings) -> Pipeline:
    trained = [_build_encoder(settings), nn.Linear(EMBEDDING_SIZE, task.classes)]
    return Pipeline(task, [_build_whole_view(task)], trained)


_SUPERVISED_PRESETS = {
    "tuned": EncoderSettings(
        epochs=100, batch_size=128, learning_rate=0.03, schedule="ramp", augment=0.7, hidden=32
    ),
    "paper": EncoderSettings(epochs=50, batch_size=128, learning_rate=1e-3),
}

METHOD = Method(
    "ssl",
    SSL,
    {"tuned": TUNED, "paper": PAPER},
    controls=(
        Method(
            "linear",
            _build_with_linear_projector,
            {"tuned": TUNED.changed(view_strength=1.4), "paper": PAPER},
            learner=ContrastiveLearner,
            summary="A linear projector",
            published=0.4077,
        ),
        Method(
            "random",
            ContrastiveModel,
            {"tuned": TUNED.changed(epochs=1), "paper": PAPER.changed(epochs=1)},
            learner=ContrastiveLearner,
            summary="An untrained encoder",
            published=0.4083,
            quick={"epochs": 1},
        ),
        Method(
            "supervised",
            _build_supervised_encoder,
            _SUPERVISED_PRESETS,
            summary="The encoder and the probe, trained with labels",
            published=0.9113,
        ),
    ),
    learner=ContrastiveLearner,
    summary="An encoder learns without labels, with a circuit as its projection head",
    published=0.4743,
    seeds=3,
    quick={"epochs": 8},
)
