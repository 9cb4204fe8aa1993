"""An SVM whose kernel compares the outputs of a fixed circuit (section 5.1.1 of the paper)."""

import math
from collections.abc import Iterator
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn

import lightloom as ll
from lightloom._errors import RunError
from lightloom.challenge._models.circuits import build_fock_state, select_evenly_spaced_modes
from lightloom.challenge._models.preprocessing import build_scaled_pca
from lightloom.challenge._models.svm import (
    DotProductKernel,
    GaussianKernel,
    KernelTransform,
    SVCSettings,
    SVMClassifier,
    SVMKernel,
)
from lightloom.challenge._training.method import Method, Task

_MAX_PROBABILITIES_PER_CHUNK = 1 << 25


class ComponentSettings(SVCSettings):
    """The settings of an SVM on principal components."""

    components: int = Field(default=20, ge=2)
    """Principal components. The circuit has a mode for each."""


class SVMSettings(ComponentSettings):
    """The settings of an SVM whose kernel is a function of a similarity."""

    transform: KernelTransform = "sigmoid"


class KernelSettings(SVMSettings):
    """The settings of `kernel-svm`."""

    kernel: Literal["overlap", "fidelity"] = "overlap"
    """Σ√(pq) of two output distributions, as in the authors' code, or the paper's fidelity."""
    photons: int = Field(default=5, ge=1)
    spread: bool = False
    """Space the photons evenly, not in modes 0, 2, 4 and so on."""
    depth: int = Field(default=2, ge=1)
    """Beam splitter layers on each side of the phases. With `spread`, four reach all 20 modes."""
    angle_scale: float = Field(default=1.0, gt=0)
    """A factor on the phases, which range over π. It sets the kernel's bandwidth."""


PAPER = KernelSettings()
TUNED = KernelSettings(
    train_images=6000, transform="linear", kernel="fidelity", spread=True, depth=4
)


class PhotonicKernel(SVMKernel):
    """κ, (γκ − 1)² or tanh κ, where κ is the similarity of the circuit's outputs for two points."""

    def __init__(self, settings: KernelSettings) -> None:
        super().__init__()
        self.transform = settings.transform
        photon_count = settings.photons
        if settings.components < 2 * photon_count - 1:
            raise RunError(
                f"{photon_count} photons need at least {2 * photon_count - 1} components, "
                f"got components={settings.components}"
            )
        if settings.spread:
            occupied_modes = select_evenly_spaced_modes(photon_count, settings.components)
        else:
            occupied_modes = list(range(0, 2 * photon_count, 2))
        # A photon moves by at most one mode in each layer. Unreachable modes would only add
        # outcomes of probability 0.
        self.mode_count = min(settings.components, occupied_modes[-1] + 2 * settings.depth + 1)
        splitters = ll.Circuit(self.mode_count).mesh(depth=settings.depth, cell=("50:50",))
        circuit = splitters.encode(scale=math.pi * settings.angle_scale) >> splitters
        state = build_fock_state(occupied_modes, self.mode_count)
        kernel_class = ll.FidelityKernel if settings.kernel == "fidelity" else BhattacharyyaKernel
        self.similarity = kernel_class(circuit, state)

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        kappa: Tensor = self.similarity(first[:, : self.mode_count], second[:, : self.mode_count])
        if self.transform == "polynomial":
            return (self.gamma * kappa - 1) ** 2
        return kappa.tanh() if self.transform == "sigmoid" else kappa


class BhattacharyyaKernel(nn.Module):
    """The Bhattacharyya coefficients Σ√(pq) of the output distributions for two sets of phases."""

    def __init__(self, circuit: ll.Circuit, state: list[int]) -> None:
        super().__init__()
        self.layer = ll.PhotonicLayer(circuit, state)

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        row_blocks = []
        for first_roots in self._iterate_root_probabilities(first):
            blocks = [first_roots @ roots.T for roots in self._iterate_root_probabilities(second)]
            row_blocks.append(torch.cat(blocks, dim=1))
        return torch.cat(row_blocks)

    def _iterate_root_probabilities(self, phases: Tensor) -> Iterator[Tensor]:
        for chunk in phases.split(max(_MAX_PROBABILITIES_PER_CHUNK // self.layer.out_features, 1)):
            yield self.layer(chunk).sqrt()


class ComponentSVM(SVMClassifier):
    """An SVM on scaled principal components."""

    def __init__(self, task: Task, settings: ComponentSettings, kernel: SVMKernel) -> None:
        super().__init__(task, build_scaled_pca(task.pixels, settings.components), kernel, settings)


class KernelSVM(ComponentSVM):
    """An SVM on a photonic kernel: principal components set the phases of a fixed circuit.

    Args:
        task: The image shape and the number of classes.
        settings: The model's settings. Default: the `paper` preset.

    Shape:
        (count, height, width) to vote counts, (count, classes).

    Example:
        >>> model = KernelSVM(Task((8, 8), 3), PAPER.changed(components=4, photons=2))
        >>> model.prepare(torch.rand(9, 8, 8), torch.arange(9) % 3)
        >>> model(torch.rand(2, 8, 8)).sum(1).tolist()
        [3.0, 3.0]
    """

    def __init__(self, task: Task, settings: KernelSettings = PAPER) -> None:
        super().__init__(task, settings, PhotonicKernel(settings))


def _build_dot_product_svm(task: Task, settings: SVMSettings) -> ComponentSVM:
    return ComponentSVM(task, settings, DotProductKernel(settings.transform))


def _build_gaussian_svm(task: Task, settings: ComponentSettings) -> ComponentSVM:
    return ComponentSVM(task, settings, GaussianKernel())


def _define_baseline(
    transform: KernelTransform, *, tuned_penalty: float, paper_penalty: float, published: float
) -> Method[SVMSettings]:
    paper = SVMSettings(transform=transform, penalty=paper_penalty)
    tuned = paper.changed(train_images=TUNED.train_images, penalty=tuned_penalty)
    return Method(
        transform,
        _build_dot_product_svm,
        {"tuned": tuned, "paper": paper},
        summary=f"An SVM with a {transform} kernel on the same components",
        published=published,
    )


METHOD = Method(
    "kernel-svm",
    KernelSVM,
    {"tuned": TUNED, "paper": PAPER},
    controls=(
        _define_baseline("linear", tuned_penalty=1, paper_penalty=1, published=0.9),
        _define_baseline("polynomial", tuned_penalty=10, paper_penalty=1, published=0.883),
        _define_baseline("sigmoid", tuned_penalty=100, paper_penalty=100, published=0.883),
        Method(
            "rbf",
            _build_gaussian_svm,
            {
                "tuned": ComponentSettings(train_images=TUNED.train_images, penalty=100),
                "paper": ComponentSettings(),
            },
            summary="An SVM with a Gaussian kernel on the same components",
        ),
    ),
    summary="An SVM compares a fixed circuit's outputs for two images' principal components",
    published=0.85,
    seeds=1,
    quick={"train_images": 1500},
)
