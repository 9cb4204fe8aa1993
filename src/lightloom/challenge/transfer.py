"""A circuit as the classification head of a frozen backbone (section 5.3.1 of the paper)."""

import math
from typing import Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

import lightloom as ll
from lightloom._errors import RunError
from lightloom.challenge._models.circuits import build_alternating_state, initialize_normal_angles
from lightloom.challenge._models.networks import build_mlp
from lightloom.challenge._models.preprocessing import BilinearResize, build_standardiser
from lightloom.challenge._models.resnet import IMAGENET_MODEL, ResNet, download_imagenet_weights
from lightloom.challenge._training.learner import Learner
from lightloom.challenge._training.method import Method, Task
from lightloom.challenge._training.pipeline import Pipeline
from lightloom.challenge._training.settings import Settings
from lightloom.data import load_dataset

FEATURE_COUNT = 512
HIDDEN_WIDTH = 128
_MAX_NORMALISATION_IMAGES = 256
_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)
_MAX_PIXELS_PER_CHUNK = 1 << 18  # The first feature maps of a chunk fit in the CPU cache.


class BackboneSettings(Settings):
    """The settings that `transfer` shares with its baseline."""

    backbone: Literal["resnet18", "shallow"] = "resnet18"
    pretraining: str = "imagenet"
    """Either "imagenet", "train" for the training images, or the name or path of a data set."""
    pretraining_epochs: int = Field(default=10, ge=0)
    side: int = Field(default=224, ge=33, le=512)
    """The input size of ResNet-18. That of the shallow backbone is 32."""
    standardise: bool = False
    """Give the backbone's features and the circuit's outcomes mean 0 and variance 1."""

    @model_validator(mode="after")
    def _check_pretraining(self) -> Self:
        if self.backbone == "shallow" and self.pretraining == "imagenet":
            raise ValueError(
                "the shallow backbone has no ImageNet weights: "
                "set pretraining to train or to a data set"
            )
        return self

    def remark(self) -> str:
        sources = {"imagenet": "ImageNet", "train": "the training images"}
        source = sources.get(self.pretraining, self.pretraining)
        return f"{self.backbone} backbone, pretrained on {source}"


class TransferSettings(BackboneSettings):
    """The settings of `transfer`."""

    modes: int = Field(default=8, ge=3, le=HIDDEN_WIDTH)
    photons: int = Field(default=4, ge=1)
    train_circuit: bool = True


_PAPER_BASE = BackboneSettings(epochs=5, batch_size=10, learning_rate=0.01)
_TUNED_BASE = BackboneSettings(
    epochs=20, learning_rate=0.003, schedule="ramp", side=112, standardise=True
)
PAPER = TransferSettings(**_PAPER_BASE.model_dump())
TUNED = TransferSettings(**_TUNED_BASE.model_dump()).changed(weight_decay=0.01)


class ShallowCNN(nn.Sequential):
    """Two pooled 5×5 convolutions and a linear layer, on 32×32 RGB images."""

    def __init__(self) -> None:
        super().__init__(
            nn.Conv2d(3, 6, 5),
            nn.MaxPool2d(2),
            nn.ReLU(),
            nn.Conv2d(6, 16, 5),
            nn.MaxPool2d(2),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(400, FEATURE_COUNT),
            nn.ReLU(),
        )

    @torch.no_grad()
    def scale_output(self, factor: float) -> None:
        """Multiply the output by a positive `factor`, by rescaling the linear layer."""
        for parameter in self[-2].parameters():
            parameter.mul_(factor)


class Backbone(nn.Module):
    """Map greyscale images to 512 features."""

    def __init__(self, settings: BackboneSettings) -> None:
        super().__init__()
        side = settings.side if settings.backbone == "resnet18" else 32
        self.resize = BilinearResize((side, side))
        self.chunk_size = max(_MAX_PIXELS_PER_CHUNK // side**2, 1)
        self.network = ResNet() if settings.backbone == "resnet18" else ShallowCNN()

    def forward(self, images: Tensor) -> Tensor:
        mean = images.new_tensor(_IMAGENET_MEAN)[:, None, None]
        std = images.new_tensor(_IMAGENET_STD)[:, None, None]
        features = []
        # In training, batch normalisation needs the whole batch.
        for chunk in [images] if self.training else images.split(self.chunk_size):
            rgb = (self.resize(chunk)[:, None] - mean) / std
            features.append(self.network(rgb.contiguous(memory_format=torch.channels_last)))
        return torch.cat(features)

    @torch.no_grad()
    def normalise_features(self, images: Tensor) -> None:
        """Rescale the weights so that the features of `images` have a mean norm of 1.

        Pretraining leaves the scale arbitrary. The features are non-negative, so one Adam step
        shifts a pre-activation of the head by about the learning rate times their sum. At a norm
        of 50, the first steps saturate every sigmoid, and rounding errors decide the accuracy.
        """
        mean_norm = float(self(images).norm(dim=1).mean())
        if mean_norm > 0:
            self.network.scale_output(1 / mean_norm)


class BackboneClassifier(Pipeline):
    """A trained `head` on a frozen backbone.

    `prepare` downloads or pretrains the backbone, which is then saved with the model.
    """

    def __init__(self, task: Task, settings: BackboneSettings, head: list[nn.Module]) -> None:
        standardiser = build_standardiser(FEATURE_COUNT, settings.standardise)
        super().__init__(task, [Backbone(settings)], [*standardiser, *head])
        self.task = task
        self.settings = settings
        if settings.pretraining == "imagenet":
            self.features_key = (IMAGENET_MODEL, settings.side)

    @property
    def backbone(self) -> Backbone:
        backbone = self.frozen[0]
        assert isinstance(backbone, Backbone)
        return backbone

    def prepare(self, images: Tensor, labels: Tensor) -> None:
        if self.settings.pretraining == "imagenet":
            self.backbone.network.load_state_dict(download_imagenet_weights())
        elif self.settings.pretraining == "train":
            self._pretrain_backbone(images, labels, self.task.classes)
        else:
            dataset = load_dataset(self.settings.pretraining, image_size=self.image_shape)
            is_usable = ~self.task.is_scored(dataset.train.images)
            if not is_usable.any():
                raise RunError(
                    f"every image of pretraining={self.settings.pretraining!r} is a scored image, "
                    "so none is left to pretrain on"
                )
            self._pretrain_backbone(
                torch.from_numpy(dataset.train.images[is_usable]).to(images),
                torch.from_numpy(dataset.train.labels[is_usable]).to(labels),
                len(dataset.class_names),
            )

    def _pretrain_backbone(self, images: Tensor, labels: Tensor, class_count: int) -> None:
        stages = [self.backbone.requires_grad_(), nn.Linear(FEATURE_COUNT, class_count)]
        classifier = Pipeline(self.task, [], stages).to(images).train()
        learner = Learner(classifier, Settings())
        self.task.pretrain(learner, self.settings.pretraining_epochs, images, labels)
        classifier.zero_grad()
        self.backbone.requires_grad_(False).eval()
        stride = math.ceil(len(images) / _MAX_NORMALISATION_IMAGES)
        self.backbone.normalise_features(images[::stride])


class ModularSums(nn.Module):
    """Output j is the sum of the columns k ≡ j mod `output_count`."""

    def __init__(self, output_count: int) -> None:
        super().__init__()
        self.output_count = output_count

    def forward(self, values: Tensor) -> Tensor:
        padded = nn.functional.pad(values, (0, -values.shape[1] % self.output_count))
        return torch.unflatten(padded, 1, (-1, self.output_count)).sum(1)


class Transfer(BackboneClassifier):
    """A backbone's features set the phases before a trained mesh, with a linear readout.

    Args:
        task: The image shape and the number of classes.
        settings: The model's settings. Default: the `paper` preset.

    Shape:
        (count, height, width) to (count, classes).

    Example:
        >>> settings = PAPER.changed(backbone="shallow", pretraining="train")
        >>> model = Transfer(Task((8, 8), 3), settings)
        >>> model.prepare(torch.rand(6, 8, 8), torch.arange(6) % 3)
        >>> model(torch.rand(2, 8, 8)).shape
        torch.Size([2, 3])
    """

    def __init__(self, task: Task, settings: TransferSettings = PAPER) -> None:
        mode_count = settings.modes
        circuit = ll.Circuit(mode_count).mesh(depth=2, cell=("50:50",)).encode().mesh()
        state = build_alternating_state(settings.photons, mode_count)
        layer = ll.PhotonicLayer(circuit, state, ll.CollisionFree())
        initialize_normal_angles(layer)
        head = [
            nn.Linear(FEATURE_COUNT, HIDDEN_WIDTH),
            nn.Sigmoid(),
            ModularSums(mode_count),
            layer.requires_grad_(settings.train_circuit),
            *build_standardiser(layer.out_features, settings.standardise),
            nn.Linear(layer.out_features, task.classes),
        ]
        super().__init__(task, settings, head)


def _build_with_mlp_head(task: Task, settings: BackboneSettings) -> BackboneClassifier:
    head = build_mlp(FEATURE_COUNT, HIDDEN_WIDTH, task.classes)
    return BackboneClassifier(task, settings, [head])


METHOD = Method(
    "transfer",
    Transfer,
    {"tuned": TUNED, "paper": PAPER},
    controls=(
        Method(
            "mlp",
            _build_with_mlp_head,
            {"tuned": _TUNED_BASE.changed(weight_decay=0.001), "paper": _PAPER_BASE},
            summary="One hidden layer as the head",
            published=0.925,
        ),
    ),
    summary="A circuit is the classification head of a frozen, pretrained network",
    published=0.67,
    quick={"backbone": "shallow", "pretraining": "train", "pretraining_epochs": 2, "epochs": 2},
)
