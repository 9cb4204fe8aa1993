"""A circuit and a dense layer in parallel, on principal components (section 5.2.2 of the paper)."""

import math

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
from lightloom.challenge._models.networks import ConcatBranches, build_mlp
from lightloom.challenge._models.preprocessing import (
    RunningStandardiser,
    build_scaled_pca,
    build_standardiser,
)
from lightloom.challenge._training.method import Method, Task
from lightloom.challenge._training.pipeline import Pipeline
from lightloom.challenge._training.settings import Settings


class DenseBranchSettings(Settings):
    """The settings that `hybrid-features` shares with its baselines."""

    components: int = Field(default=8, ge=2, le=20)
    """Principal components. The circuit has a mode for each, and a photon for every two."""
    width: int = Field(default=100, ge=1)
    """The width of the dense layer."""
    standardise: bool = False
    """Give mean 0 and variance 1 to the dense layer's inputs and to the circuit's groups."""


class HybridSettings(DenseBranchSettings):
    """The settings of `hybrid-features`."""

    photons: int | None = Field(default=None, ge=1)
    """The number of evenly spaced photons. By default there is one in every other mode."""
    depth: int | None = Field(default=None, ge=1)
    """Replace each triangular mesh with this many layers of a rectangular mesh."""
    groups: int = Field(default=10, ge=1)
    uploads: int = Field(default=1, ge=1)
    """How many times the components are encoded, each time followed by a new mesh."""
    circuit_only: bool = False
    """Use no classical layer: each class has a group, whose logarithm is the logit."""


_PAPER_BASE = DenseBranchSettings(epochs=15, batch_size=64, learning_rate=0.01)
_TUNED_BASE = DenseBranchSettings(
    epochs=60,
    learning_rate=0.01,
    schedule="ramp",
    augment=0.3,
    components=20,
    width=60,
    standardise=True,
)
PAPER = HybridSettings(**_PAPER_BASE.model_dump())
TUNED = HybridSettings(**_TUNED_BASE.model_dump(), photons=3, depth=4)


def _build_grouped_layer(settings: HybridSettings, group_count: int) -> ll.PhotonicLayer:
    """Build phase encodings between meshes, with collision-free outcomes summed in groups."""
    mode_count = settings.components
    photon_count = settings.photons or mode_count // 2
    outcome_count = math.comb(mode_count, photon_count)
    if group_count > outcome_count:
        raise RunError(
            f"components={mode_count} and photons={photon_count} give {outcome_count} outcomes, "
            f"too few for {group_count} groups or classes"
        )
    if settings.photons is None:
        state = build_alternating_state(photon_count, mode_count)
    else:
        state = build_fock_state(select_evenly_spaced_modes(photon_count, mode_count), mode_count)
    circuit = _append_mesh(ll.Circuit(mode_count), settings.depth)
    for _ in range(settings.uploads):
        encoding = ll.Circuit(mode_count).encode(scale=math.pi)
        circuit = circuit.then(_append_mesh(encoding, settings.depth), share_inputs=True)
    layer = ll.PhotonicLayer(circuit, state, ll.Grouped(ll.CollisionFree(), group_count))
    initialize_normal_angles(layer)
    return layer


def _append_mesh(circuit: ll.Circuit, depth: int | None) -> ll.Circuit:
    return circuit.mesh("triangular") if depth is None else circuit.mesh(depth=depth)


class ClampedLog(nn.Module):
    """Map probabilities to finite logits."""

    def forward(self, probabilities: Tensor) -> Tensor:
        return probabilities.clamp(min=torch.finfo(probabilities.dtype).tiny).log()


class HybridFeatures(Pipeline):
    """A linear layer on the concatenated outputs of a circuit and a dense layer.

    Args:
        task: The image shape and the number of classes.
        settings: The model's settings. Default: the `paper` preset.

    Shape:
        (count, height, width) to (count, classes).

    Example:
        >>> HybridFeatures(Task((8, 8), 3))(torch.rand(2, 8, 8)).shape
        torch.Size([2, 3])
    """

    def __init__(self, task: Task, settings: HybridSettings = PAPER) -> None:
        if settings.circuit_only:
            trained = [_build_grouped_layer(settings, task.classes), ClampedLog()]
        else:
            head_size = settings.groups + settings.width
            trained = [_build_branches(settings), nn.Linear(head_size, task.classes)]
        super().__init__(task, build_scaled_pca(task.pixels, settings.components), trained)


def _build_branches(settings: HybridSettings) -> ConcatBranches:
    photonic: nn.Module = _build_grouped_layer(settings, settings.groups)
    if settings.standardise:
        photonic = nn.Sequential(photonic, RunningStandardiser(settings.groups))
    classical = nn.Sequential(
        *build_standardiser(settings.components, settings.standardise),
        nn.Linear(settings.components, settings.width),
        nn.ReLU(),
    )
    return ConcatBranches(photonic, classical)


def _build_pca_mlp(task: Task, settings: DenseBranchSettings) -> Pipeline:
    """Build one hidden layer on the same components."""
    trained = [
        *build_standardiser(settings.components, settings.standardise),
        build_mlp(settings.components, settings.width, task.classes),
    ]
    return Pipeline(task, build_scaled_pca(task.pixels, settings.components), trained)


METHOD = Method(
    "hybrid-features",
    HybridFeatures,
    {"tuned": TUNED, "paper": PAPER},
    controls=(
        Method(
            "mlp",
            _build_pca_mlp,
            {"tuned": _TUNED_BASE.changed(width=68), "paper": _PAPER_BASE.changed(width=120)},
            summary="A wider dense layer alone",
        ),
        Method(
            "no-circuit",
            _build_pca_mlp,
            {"tuned": _TUNED_BASE, "paper": _PAPER_BASE},
            summary="The same model without its circuit",
        ),
    ),
    summary="A trained circuit and a dense layer read the same principal components",
    quick={"epochs": 15},
)
