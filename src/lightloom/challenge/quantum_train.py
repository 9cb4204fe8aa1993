"""Two circuits without data inputs generate a CNN's weights (section 5.1.8 of the paper)."""

import math
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor, nn

import lightloom as ll
from lightloom.challenge._models.circuits import build_fock_state
from lightloom.challenge._models.mps import BinaryMPS, DigitMPS
from lightloom.challenge._models.target_cnn import (
    DirectCNN,
    PrunedCNN,
    PruningLearner,
    PruningSettings,
    RoundLearner,
    RoundSettings,
    TargetCNN,
    WeightSharingCNN,
)
from lightloom.challenge._training.adam import Adam
from lightloom.challenge._training.learner import Learner
from lightloom.challenge._training.method import Method, Task

COBYLA_BATCH_SIZE = 1000


class MPSSettings(RoundSettings):
    """The settings of a CNN whose weights come from a matrix product state."""

    bond: int = Field(default=10, ge=1, le=256)
    """The bond dimension."""
    sites: int | None = Field(default=None, ge=2, le=13)
    """Write a weight's index in this many digits, not in bits, and scale it to its layer."""


class QuantumTrainSettings(MPSSettings):
    """The settings of `quantum-train`."""

    angles: Literal["cobyla", "exact", "frozen"] = "cobyla"
    """How the angles are optimised: by COBYLA after each round, by their gradient, or never."""
    evaluations: int = Field(default=250, ge=194)
    """Loss evaluations in each round. COBYLA needs two more than there are angles."""


# The published run has 200 rounds of up to 1,000 evaluations.
_PAPER_BASE = RoundSettings(epochs=40, batch_size=128, learning_rate=1e-3)
_TUNED_BASE = RoundSettings(
    epochs=40, learning_rate=0.03, schedule="ramp", augment=0.7, passes=1, rectify=True
)
_TUNED_MPS = MPSSettings(**_TUNED_BASE.model_dump(), bond=11, sites=3)
PAPER = QuantumTrainSettings(**_PAPER_BASE.model_dump())
TUNED = QuantumTrainSettings(**_TUNED_MPS.model_dump(), angles="exact")


class PhotonicSource(nn.Module):
    """The Kronecker product of two collision-free distributions, each divided by its mean.

    The product is truncated or repeated to `output_count` values.
    """

    def __init__(self, output_count: int) -> None:
        super().__init__()
        self.output_count = output_count
        self.layers = nn.ModuleList()
        for mode_count, occupied_modes in [(9, (0, 2, 5, 8)), (8, (0, 2, 4, 7))]:
            circuit = ll.Circuit(mode_count).mesh(cell=("bs", "ps", "ps2"))
            state = build_fock_state(occupied_modes, mode_count)
            self.layers.append(ll.PhotonicLayer(circuit, state, ll.CollisionFree()))

    def forward(self) -> Tensor:
        first, second = (layer() for layer in self.layers)
        product = torch.outer(first * len(first), second * len(second)).flatten()
        return product.repeat(math.ceil(self.output_count / len(product)))[: self.output_count]


class ConstantSource(nn.Module):
    """Fixed values in place of a `PhotonicSource`."""

    values: Tensor

    def __init__(self, values: Tensor) -> None:
        super().__init__()
        self.register_buffer("values", values)

    def forward(self) -> Tensor:
        return self.values


class GeneratedCNN(TargetCNN):
    """A matrix product state maps each weight's index and its value in `source` to the weight."""

    source: nn.Module
    mps: BinaryMPS | DigitMPS
    scales: Tensor

    def __init__(self, task: Task, settings: MPSSettings) -> None:
        super().__init__(task, settings)
        if settings.sites is None:
            self.mps = BinaryMPS(self.weight_count, settings.bond)
            scales = torch.ones(())
        else:
            self.mps = DigitMPS(self.weight_count, settings.bond, settings.sites)
            scales = self.compute_init_bounds() / 2
        self.register_buffer("scales", scales, persistent=False)

    def compute_weights(self) -> Tensor:
        outputs: Tensor = self.mps(self.source())
        return (outputs - outputs.mean()) * self.scales


class QuantumTrain(GeneratedCNN):
    """A CNN whose weights are generated from the output distributions of two circuits.

    The circuits do not depend on the images, so inference needs only one evaluation of each.

    Args:
        task: The image shape and the number of classes.
        settings: The model's settings. Default: the `paper` preset.

    Shape:
        (count, height, width) to (count, classes).

    Example:
        >>> QuantumTrain(Task((8, 8), 3))(torch.rand(2, 8, 8)).shape
        torch.Size([2, 3])
    """

    def __init__(self, task: Task, settings: QuantumTrainSettings = PAPER) -> None:
        super().__init__(task, settings)
        self.source = PhotonicSource(self.weight_count).requires_grad_(settings.angles != "frozen")


class AlternatingLearner(RoundLearner):
    """In each round, train the MPS with Adam at fixed angles, and then the angles with COBYLA."""

    model: QuantumTrain
    settings: QuantumTrainSettings

    def __init__(self, model: QuantumTrain, settings: QuantumTrainSettings) -> None:
        super().__init__(model, settings)
        self.optimizer = Adam(model.mps.parameters(), settings)

    def epoch(self, number: int, features: Tensor, labels: Tensor) -> float:
        photonic_source = self.model.source
        self.model.source = ConstantSource(photonic_source().detach())
        try:
            loss = super().epoch(number, features, labels)
        finally:
            self.model.source = photonic_source
        if self.settings.angles == "cobyla":
            batch = torch.randperm(len(labels))[:COBYLA_BATCH_SIZE]
            self.optimize_angles(features[batch], labels[batch])
        return loss

    @torch.no_grad()
    def optimize_angles(self, features: Tensor, labels: Tensor) -> None:
        """Minimise the loss on one batch over the circuits' angles, with COBYLA."""
        from scipy.optimize import minimize

        parameters = list(self.model.source.parameters())
        initial_angles = nn.utils.parameters_to_vector(parameters)

        def compute_loss(angles: NDArray[np.float64]) -> float:
            nn.utils.vector_to_parameters(initial_angles.new_tensor(angles), parameters)
            return float(self.loss(features, labels))

        result = minimize(
            compute_loss,
            initial_angles.double().numpy(force=True),
            method="COBYLA",
            options={"maxiter": self.settings.evaluations},
        )
        nn.utils.vector_to_parameters(initial_angles.new_tensor(result.x), parameters)


def _build_learner(model: QuantumTrain, settings: QuantumTrainSettings) -> Learner:
    if settings.angles == "exact":
        return RoundLearner(model, settings)
    return AlternatingLearner(model, settings)


def _build_with_constant_source(task: Task, settings: MPSSettings) -> GeneratedCNN:
    model = GeneratedCNN(task, settings)
    model.source = ConstantSource(torch.ones(model.weight_count))
    return model


def _build_with_random_source(task: Task, settings: MPSSettings) -> GeneratedCNN:
    model = GeneratedCNN(task, settings)
    model.source = ConstantSource(torch.empty(model.weight_count).exponential_())
    return model


_MPS_PRESETS = {"tuned": _TUNED_MPS, "paper": MPSSettings(**_PAPER_BASE.model_dump())}
_CNN_PRESETS = {"tuned": _TUNED_BASE, "paper": _PAPER_BASE}

METHOD = Method(
    "quantum-train",
    QuantumTrain,
    {"tuned": TUNED, "paper": PAPER},
    controls=(
        Method(
            "constant",
            _build_with_constant_source,
            _MPS_PRESETS,
            learner=RoundLearner,
            summary="The same state, with 1 in place of every probability",
        ),
        Method(
            "random",
            _build_with_random_source,
            _MPS_PRESETS,
            learner=RoundLearner,
            summary="The same state, with fixed random numbers in place of the probabilities",
        ),
        Method(
            "cnn",
            DirectCNN,
            {"tuned": _TUNED_BASE.changed(learning_rate=0.01), "paper": _PAPER_BASE},
            learner=RoundLearner,
            summary="The CNN itself, trained directly",
            published=0.9689,
        ),
        Method(
            "shared",
            WeightSharingCNN,
            _CNN_PRESETS,
            learner=RoundLearner,
            summary="The CNN with half its dense rows shared",
            published=0.8867,
        ),
        Method(
            "pruned",
            PrunedCNN,
            {name: PruningSettings(**base.model_dump()) for name, base in _CNN_PRESETS.items()},
            learner=PruningLearner,
            summary="The CNN with half its filters and dense columns pruned",
            published=0.9444,
        ),
    ),
    learner=_build_learner,
    summary="Two circuits generate the weights of a CNN, through a matrix product state",
    published=0.955,
    seeds=3,
    quick={"epochs": 3, "passes": 4, "angles": "exact", "learning_rate": 3e-3},
)
