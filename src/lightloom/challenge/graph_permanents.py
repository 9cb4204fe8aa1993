"""The permanents of a digit's subgraphs as features (section 5.3.3 of the paper)."""

import copy
import math
from typing import Literal, Self

import torch
from pydantic import Field
from torch import Tensor, nn

import lightloom as ll
from lightloom._checks import check_integer
from lightloom.backends.operation_counter import count_evaluations
from lightloom.challenge._models.graphs import SuperpixelGraph
from lightloom.challenge._models.networks import build_mlp
from lightloom.challenge._models.preprocessing import RunningStandardiser, build_standardiser
from lightloom.challenge._training.method import Method, Task
from lightloom.challenge._training.pipeline import Pipeline
from lightloom.challenge._training.settings import Settings
from lightloom.challenge.annotator import TUNED_CNN, CNNSettings, EmbeddingClassifier, build_cnn

NORM_MARGIN = 1.01
"""An adjacency matrix is divided by this multiple of its spectral norm before it is dilated."""
HIDDEN_WIDTH = 64
_MAX_SUBGRAPHS_PER_CHUNK = 1 << 18


class GraphSettings(Settings):
    """The settings that `graph-permanents` shares with its `spectrum` baseline."""

    superpixels: int = Field(default=75, ge=1)
    vertices: int = Field(default=10, ge=2, le=14)
    standardise: bool = False
    """Give each feature mean 0 and variance 1."""


class PermanentSettings(GraphSettings):
    """The settings of `graph-permanents`."""

    subsets: int | None = Field(default=None, ge=1)
    """Use the permanents of this many fixed random subsets, not the sum over each subset size."""
    beside: Literal["nothing", "cnn"] = "nothing"
    """What the classifier receives in addition to the permanents."""


_PAPER_BASE = GraphSettings(epochs=30, batch_size=64, learning_rate=1e-3)
_TUNED_BASE = _PAPER_BASE.changed(
    schedule="ramp", learning_rate=0.01, superpixels=6, standardise=True
)
PAPER = PermanentSettings(**_PAPER_BASE.model_dump())
TUNED = PermanentSettings(**_TUNED_BASE.model_dump())


class SubgraphPermanents(nn.Module):
    """Map adjacency matrices A to features of their subgraphs' permanents.

    A device measures a permanent by dilating A/c and sending one photon into the mode of each
    vertex of a subset. The output state equals the input state with probability
    (permanent / c**photon_count)².
    """

    members: Tensor
    """[subset, vertex]: whether the subset contains the vertex."""

    def __init__(self, vertex_count: int, subset_count: int | None) -> None:
        super().__init__()
        members = (torch.arange(2**vertex_count)[:, None] >> torch.arange(vertex_count) & 1).bool()
        members = members[members.sum(1) >= 2]
        if subset_count is not None:
            members = members[torch.randperm(len(members))[:subset_count]]
        self.register_buffer("members", members)
        self.sums_by_size = subset_count is None
        self.out_features = 2 * (vertex_count - 1) if self.sums_by_size else len(members)
        self.shots: int | None = None
        self.survival_probability = 1.0

    def variant(self, noise: ll.Noise | None = None, shots: int | None = None) -> Self:
        """Return a copy with this uniform loss and number of shots. None keeps either as it is."""
        variant = copy.copy(self)
        if noise is not None:
            variant.survival_probability = _compute_survival_probability(noise)
        if shots is not None:
            variant.shots = check_integer("shots", shots, 1)
        return variant

    def compute_permanents(self, graphs: Tensor) -> Tensor:
        """Return the exact permanents, shaped (graph_count, subset_count), in float64."""
        sizes = self.members.sum(1)
        # Most subgraphs have an isolated vertex, and so a permanent of 0.
        degrees = self.members.to(graphs) @ graphs
        has_isolated_vertex = ((degrees == 0) & self.members).any(2)
        permanents = graphs.new_zeros(has_isolated_vertex.shape, dtype=torch.float64)
        for size in sizes.unique().tolist():
            graph, subset = (~has_isolated_vertex & (sizes == size)).nonzero().unbind(1)
            vertices = self.members[subset].nonzero()[:, 1].view(-1, size)
            submatrices = graphs[graph[:, None, None], vertices[:, :, None], vertices[:, None]]
            permanents[graph, subset] = ll.permanent(submatrices.double()).round()
        return permanents

    def compute_probability_scales(self, graphs: Tensor) -> Tensor:
        """Return the probability of each subset's outcome, per unit of squared permanent."""
        norms = NORM_MARGIN * torch.linalg.matrix_norm(graphs.double(), 2).clamp(min=1)
        scales: Tensor = (self.survival_probability / norms[:, None] ** 2) ** self.members.sum(1)
        return scales

    def compute_probabilities(self, graphs: Tensor) -> Tensor:
        """Return for each subset the probability that the output state equals the input state."""
        return self.compute_permanents(graphs) ** 2 * self.compute_probability_scales(graphs)

    def forward(self, graphs: Tensor) -> Tensor:
        subset_count = len(self.members)
        permanents = torch.cat(
            [
                count_evaluations(len(chunk) * subset_count, self.compute_permanents, chunk)
                for chunk in graphs.split(max(_MAX_SUBGRAPHS_PER_CHUNK // subset_count, 1))
            ]
        )
        if self.shots:
            scales = self.compute_probability_scales(graphs)
            counts = torch.binomial(torch.full_like(scales, self.shots), permanents**2 * scales)
            permanents = torch.where(counts > 0, counts / self.shots / scales, 0).sqrt()
        permanents = permanents.to(graphs)
        if not self.sums_by_size:
            return permanents.log1p()
        size_indicators = nn.functional.one_hot(self.members.sum(1) - 2).to(permanents)
        log_sums = (permanents @ size_indicators).log1p()
        nonzero_counts = (permanents > 0).to(permanents) @ size_indicators
        return torch.cat([log_sums, nonzero_counts / size_indicators.sum(0)], dim=1)


def _compute_survival_probability(noise: ll.Noise) -> float:
    """Return the probability that a photon is detected. Refuse any noise but uniform loss."""
    has_imperfect_photons = noise.affects("g2") or noise.affects("indistinguishability")
    if noise.affects_phases or noise.overlaps is not None or has_imperfect_photons:
        raise ValueError(
            f"subgraph permanents take no noise but brightness and transmittance, got {noise}"
        )
    efficiencies = [
        torch.as_tensor(value, dtype=torch.float64)
        for value in (noise.brightness, noise.transmittance)
    ]
    if any(efficiency.ndim for efficiency in efficiencies):
        raise ValueError(
            "subgraph permanents take one brightness and one transmittance for all modes, "
            f"got {noise}"
        )
    return math.prod(efficiency.item() for efficiency in efficiencies)


class GraphPermanents(EmbeddingClassifier):
    """A small MLP on subgraph permanents, or a linear layer on them and a CNN's features.

    Args:
        task: The image shape and the number of classes.
        settings: The model's settings. Default: the `paper` preset.

    Shape:
        (count, height, width) to (count, classes).

    Example:
        >>> GraphPermanents(Task((8, 8), 3), PAPER.changed(vertices=4))(torch.rand(2, 8, 8)).shape
        torch.Size([2, 3])
    """

    def __init__(self, task: Task, settings: PermanentSettings = PAPER) -> None:
        graph = SuperpixelGraph(settings.superpixels, settings.vertices)
        permanents = SubgraphPermanents(settings.vertices, settings.subsets)
        is_standalone = settings.beside == "nothing"
        super().__init__(
            task,
            nn.Sequential(graph, permanents),
            permanents.out_features,
            settings.beside,
            hidden_widths=(HIDDEN_WIDTH,) if is_standalone else (),
        )
        if is_standalone and settings.standardise:
            self.trained.insert(0, RunningStandardiser(permanents.out_features))
        if is_standalone and settings.subsets is None:
            self.features_key = ("subgraph permanents", settings.superpixels, settings.vertices)


class GraphSpectrum(nn.Module):
    """Map adjacency matrices to their eigenvalues and degree histograms."""

    def forward(self, graphs: Tensor) -> Tensor:
        histograms = nn.functional.one_hot(graphs.sum(2).long(), graphs.shape[1]).sum(1)
        return torch.cat([torch.linalg.eigvalsh(graphs), histograms.to(graphs)], dim=1)


def _build_spectrum_mlp(task: Task, settings: GraphSettings) -> Pipeline:
    feature_count = 2 * settings.vertices
    frozen = [SuperpixelGraph(settings.superpixels, settings.vertices), GraphSpectrum()]
    trained = [
        *build_standardiser(feature_count, settings.standardise),
        build_mlp(feature_count, HIDDEN_WIDTH, task.classes),
    ]
    model = Pipeline(task, frozen, trained)
    model.features_key = ("graph spectrum", settings.superpixels, settings.vertices)
    return model


_PAPER_CNN = CNNSettings(epochs=30, batch_size=64, learning_rate=1e-3)

METHOD = Method(
    "graph-permanents",
    GraphPermanents,
    {"tuned": TUNED, "paper": PAPER},
    controls=(
        Method(
            "spectrum",
            _build_spectrum_mlp,
            {"tuned": _TUNED_BASE, "paper": _PAPER_BASE},
            summary="The same graphs' spectra and degrees",
        ),
        Method(
            "cnn",
            build_cnn,
            {"tuned": TUNED_CNN, "paper": _PAPER_CNN},
            summary="The CNN to which the permanents can be appended",
            quick={"epochs": 3},
        ),
    ),
    summary="Each image becomes a graph, and the permanents of its subgraphs are the features",
)
