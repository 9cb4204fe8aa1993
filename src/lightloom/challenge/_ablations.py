"""Predefined sweeps: the ablations of the challenge's paper, and accuracy against photon number."""

from collections.abc import Mapping
from typing import Any

from lightloom._errors import get_by_name
from lightloom.challenge._experiments.sweep import Range, Sweep
from lightloom.challenge._registry import METHODS, find_method

_SWEEPS: dict[str, dict[str, Sweep]] = {}


def _register_ablation(
    method_name: str, name: str, summary: str, *controls: str, **fields: Any
) -> None:
    """Add a sweep. `fields` are those of `Sweep`, and default to the paper's protocol."""
    method = METHODS[method_name]
    defaults: dict[str, Any] = {
        "preset": "paper",
        "seeds": method.seeds,
        "on_test": "search" not in fields,
    }
    sweep = Sweep(method, controls=controls, summary=summary, **defaults | fields)
    _SWEEPS.setdefault(method_name, {})[name] = sweep


_register_ablation(
    "kernel-svm",
    "kernels",
    "Both kernels, under each transform",
    "linear",
    "polynomial",
    "sigmoid",
    grid={"transform": ["linear", "polynomial", "sigmoid"], "kernel": ["overlap", "fidelity"]},
    method_only=["transform"],
)
_register_ablation(
    "kernel-svm", "photons", "Photons in 20 modes", "sigmoid", grid={"photons": [1, 2, 3, 4, 5, 6]}
)
_register_ablation(
    "kernel-svm",
    "modes",
    "Modes and components",
    "sigmoid",
    grid={"components": [10, 12, 14, 16, 18, 20]},
)

_register_ablation(
    "qnn",
    "encoding",
    "2πx, x and λx, on pixels and on principal components",
    "bottleneck",
    grid={"encoding": ["turns", "radians", "learned"], "components": [None, 10]},
)
_register_ablation(
    "qnn",
    "repeats",
    "Repeats of the encoding and its mesh",
    "bottleneck",
    grid={"repeats": [1, 2, 3, 5]},
    settings={"learning_rate": 0.01},
)
_register_ablation(
    "qnn",
    "rate",
    "The learning rate",
    "mlp",
    grid={"learning_rate": [0.001, 0.005, 0.01, 0.05, 0.1]},
)
_register_ablation(
    "qnn",
    "size",
    "Modes and photons",
    "bottleneck",
    grid={"modes": [8, 10, 12, 14], "photons": [2, 3, 4]},
)
_register_ablation(
    "qnn",
    "training-size",
    "The number of training images",
    "mlp",
    "linear-svm",
    grid={"train_images": [50, 100, 250, 500, 1000, 2500, 5000]},
)
_register_ablation(
    "qnn",
    "photons",
    "Up to ten photons, identical and distinguishable",
    grid={"photons": [1, 2, 3, 4, 6, 8, 10], "distinguishable": [False, True]},
    preset="tuned",
    settings={"modes": 10, "epochs": 4, "augment": 0},
    seeds=3,
)

_register_ablation(
    "glase",
    "refresh",
    "Epochs between fits of the surrogate",
    "cnn",
    grid={"refresh": [1, 2, 5, 10]},
    settings={"loss": "paper"},
)
_register_ablation(
    "glase",
    "gradient",
    "The surrogate against exact gradients",
    "cnn",
    grid={"gradient": ["surrogate", "exact"]},
)

_register_ablation(
    "qcnn", "side", "Images of 4×4 and 12×12", "cnn", "linear", grid={"side": [4, 12]}
)

# The paper's ablations are of an earlier design, with stride 2.
_STRIDED_DESIGN = {"stride": 2, "learning_rate": 1e-3}
_register_ablation(
    "pqk-conv",
    "models",
    "Models A, B and C, as reservoirs and trained",
    "cnn",
    points=[
        {"model": model, "learning_rate": rate}
        for model, rate in (("a", 1e-3), ("b", 1e-3), ("c", 1e-5))
    ],
    grid={"train_circuit": [False, True]},
    method_only=["learning_rate"],
)
_register_ablation(
    "pqk-conv",
    "channels",
    "Channels, with and without the classical branch",
    "twin",
    grid={"channels": [5, 10, 20], "model": ["b", "c"]},
    settings=_STRIDED_DESIGN,
)
_register_ablation(
    "pqk-conv",
    "stride",
    "The first layer's stride",
    "twin",
    grid={"stride": [1, 2]},
    settings={"learning_rate": 1e-3},
)
_register_ablation(
    "pqk-conv",
    "depth",
    "Layers of beam splitters",
    "twin",
    grid={"depth": [1, 2, 3, 4, 5, 7, 8]},
    settings=_STRIDED_DESIGN,
)
_register_ablation(
    "pqk-conv",
    "encoding",
    "How a patch becomes phases",
    "twin",
    grid={"circuit": ["code", "paper", "repaired", "per-pixel"]},
    settings=_STRIDED_DESIGN,
)

_register_ablation(
    "qconv",
    "circuits",
    "Both circuits, with each readout",
    "conv",
    "linear",
    grid={"circuit": ["tristan", "dagonet"], "readout": ["means", "likeliest"]},
)

_register_ablation(
    "quantum-train", "bond", "The bond dimension", "constant", "cnn", grid={"bond": range(1, 11)}
)

_register_ablation(
    "annotator",
    "embedding",
    "The mesh, and what sets its phases",
    "cnn",
    grid={"mesh": ["rectangular", "triangular"], "encoding": ["components", "thumbnail"]},
)
_register_ablation(
    "annotator",
    "beside",
    "The embedding alone, beside the pixels and beside a CNN",
    "cnn",
    "mlp",
    grid={"beside": ["nothing", "pixels", "cnn"]},
)
_register_ablation(
    "annotator",
    "search",
    "A search over modes, photons and rate",
    "cnn",
    search={
        "modes": Range(8, 16),
        "photons": Range(1, 4),
        "learning_rate": Range(1e-4, 1e-2, log=True),
    },
    seeds=2,
)

_register_ablation(
    "hybrid-features",
    "branches",
    "The hybrid and the circuit alone",
    "mlp",
    "no-circuit",
    grid={"circuit_only": [False, True]},
)
_register_ablation(
    "hybrid-features",
    "uploads",
    "Repeats of the encoding",
    "no-circuit",
    grid={"uploads": [1, 2, 3]},
)

_register_ablation(
    "transfer",
    "size",
    "Modes and photons",
    "mlp",
    grid={"modes": [10, 16, 24], "photons": [2, 3, 4]},
)
_register_ablation(
    "transfer",
    "backbones",
    "ResNet-18 from ImageNet, and the shallow backbone from the training images",
    "mlp",
    points=[
        {"backbone": "resnet18", "pretraining": "imagenet"},
        {"backbone": "shallow", "pretraining": "train"},
    ],
)

_register_ablation(
    "ssl",
    "projectors",
    "Frozen and trained projectors, with each readout and encoder",
    "linear",
    "random",
    grid={
        "hidden": [0, 32],
        "train_projector": [False, True],
        "readout": ["all", "collision-free"],
    },
)

_register_ablation(
    "graph-permanents",
    "graphs",
    "Vertices and superpixels",
    "spectrum",
    grid={"vertices": [6, 8, 10, 12], "superpixels": [25, 50, 75]},
)
_register_ablation(
    "graph-permanents",
    "subsets",
    "The number of random subsets",
    "spectrum",
    grid={"subsets": [10, 30, 100, 300]},
)

ABLATIONS: Mapping[str, Mapping[str, Sweep]] = _SWEEPS
"""The predefined sweeps, by the method's name and then by their own."""


def find_ablation(method: str, name: str) -> Sweep:
    """Look up a predefined sweep.

    Args:
        method: The name of a built-in method.
        name: The sweep's name, as `lightloom sweep --list` shows it.

    Returns:
        The sweep, for `run_sweep`.

    Raises:
        RunError: If there is no such method or sweep. The message lists the known names.

    Example:
        >>> find_ablation("qnn", "size").names
        ['modes', 'photons']
    """
    return get_by_name("ablation", name, ABLATIONS.get(find_method(method).name, {}))
