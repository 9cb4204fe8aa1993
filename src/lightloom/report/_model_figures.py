"""The paper's analyses of trained models. These figures load and run a saved model."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from torch import Tensor, nn

import lightloom as ll
from lightloom.challenge import (
    Classifier,
    Method,
    RunError,
    SuperpixelGraph,
    build_scored_mask,
    connect_nearest_vertices,
    kl_separability,
    load_run,
)
from lightloom.challenge.annotator import Annotator
from lightloom.challenge.dilation import Dilation
from lightloom.challenge.graph_permanents import SubgraphPermanents
from lightloom.challenge.qnn import QNN, PixelSums
from lightloom.data import Dataset, LabelledImages
from lightloom.optics.drawing.layout import is_previewable
from lightloom.report._page import (
    CLASSICAL_COLOUR,
    PHOTONIC_COLOUR,
    Block,
    EmbeddedImage,
    create_figure,
    embed_png,
    embed_svg,
    format_label,
)

_MAX_TEST_IMAGES = 600
_MAX_TRAINING_IMAGES = 6000
_MAX_GRAPHS = 10
_MAX_LEGEND_CLASSES = 12


def build_analysis_figures(
    directory: Path, method: Method[Any], dataset: Dataset
) -> Iterator[Block]:
    """Yield the analyses that apply to the run in `directory`, and its circuit diagrams."""
    try:
        run = load_run(directory, method)
    except RunError as error:
        yield f"The model cannot be shown: {error}"
        return
    model = run.model.requires_grad_(False)
    is_scored = build_scored_mask([run.record], len(dataset.test))
    scored = LabelledImages(dataset.test.images[is_scored], dataset.test.labels[is_scored])
    images, labels = _sample_images(scored, _MAX_TEST_IMAGES)

    if isinstance(model, QNN | Annotator):
        distributions = _record_circuit_outputs(model, images)
        if len(distributions.unique(dim=0)) >= 3:
            yield _plot_tsne(distributions, labels, dataset.class_names)
        train_images, train_labels = _sample_images(dataset.train, _MAX_TRAINING_IMAGES)
        train_distributions = _record_circuit_outputs(model, train_images)
        yield _plot_separability(train_distributions, train_labels, distributions, labels)
    if isinstance(model, Dilation):
        probability = model.acceptance(images).mean()
        yield f"A shot passes the post-selection with a mean probability of {probability:.3f}."
    sums = _find_submodule(model, PixelSums)
    if sums is not None and len(sums.scales) == images[0].numel():
        yield _plot_pixel_scales(sums.scales.view(dataset.image_shape))
    if (graph := _find_submodule(model, SuperpixelGraph)) is not None:
        yield _plot_graphs(graph, images, labels, dataset.class_names)
        if (permanents := _find_submodule(model, SubgraphPermanents)) is not None:
            yield from _describe_required_shots(permanents, graph(images))
    yield from _draw_circuits(model)


def _find_submodule[ModuleType: nn.Module](
    model: nn.Module, module_class: type[ModuleType]
) -> ModuleType | None:
    return next((module for module in model.modules() if isinstance(module, module_class)), None)


def _sample_images(split: LabelledImages, max_count: int) -> tuple[Tensor, Tensor]:
    indices = np.random.default_rng(0).permutation(len(split))[:max_count]
    return torch.from_numpy(split.images[indices]), torch.from_numpy(split.labels[indices])


def _record_circuit_outputs(model: Classifier, images: Tensor) -> Tensor:
    layer = _find_submodule(model, ll.PhotonicLayer)
    assert layer is not None
    outputs: list[Tensor] = []
    with layer.register_forward_hook(lambda _module, _inputs, output: outputs.append(output)):
        model.predict(images)
    return torch.cat(outputs)


def _plot_tsne(distributions: Tensor, labels: Tensor, class_names: Sequence[str]) -> EmbeddedImage:
    from sklearn.manifold import TSNE

    tsne = TSNE(perplexity=min(30, (len(labels) - 1) / 3), max_iter=500, random_state=0)
    points = tsne.fit_transform(distributions.numpy())
    figure = create_figure(4.4, 3.4)
    axes = figure.subplots()
    class_count = len(class_names)
    colormap = (
        colormaps["tab10"] if class_count <= 10 else colormaps["turbo"].resampled(class_count)
    )
    for index, name in enumerate(class_names):
        class_points = points[labels.numpy() == index]
        axes.plot(*class_points.T, ".", ms=4, color=colormap(index), label=format_label(name))
    axes.set(xticks=[], yticks=[])
    if class_count <= _MAX_LEGEND_CLASSES:
        figure.legend(
            loc="outside right upper", frameon=False, fontsize=8, markerscale=2, handletextpad=0
        )
    caption = f"t-SNE of the circuit's output distributions for {len(labels)} test images."
    return embed_svg(figure, caption)


def _plot_separability(
    train_distributions: Tensor, train_labels: Tensor, distributions: Tensor, labels: Tensor
) -> EmbeddedImage:
    result = kl_separability(train_distributions, train_labels, distributions, labels)
    figure = create_figure(4.2, 3.4)
    axes = figure.subplots()
    axes.hist((result.nearest_other - result.own).numpy(), 30, color=PHOTONIC_COLOUR)
    axes.axvline(0, color=CLASSICAL_COLOUR)
    axes.set(xlabel="KL to nearest wrong class − KL to own", ylabel="Test images")
    caption = (
        "KL separability. The nearest mean distribution of a class's training images is the right "
        f"one for {result.accuracy:.1%}. The mean divergence is {result.own.mean():.2f} to the "
        f"image's own class and {result.nearest_other.mean():.2f} to the nearest wrong one."
    )
    return embed_svg(figure, caption)


def _plot_pixel_scales(scales: Tensor) -> EmbeddedImage:
    figure = create_figure(3.4, 3.4)
    axes = figure.subplots()
    limit = float(scales.abs().max())
    image = axes.imshow(
        scales.numpy(), cmap="RdBu_r", vmin=-limit, vmax=limit, interpolation="none"
    )
    figure.colorbar(image, shrink=0.7)
    axes.set(xticks=[], yticks=[])
    return embed_svg(figure, "The learned scale of each pixel.")


def _plot_graphs(
    graph: SuperpixelGraph, images: Tensor, labels: Tensor, class_names: Sequence[str]
) -> EmbeddedImage:
    """Draw the graph of the first image of each class."""
    _, first_indices = np.unique(labels.numpy(), return_index=True)
    indices = first_indices[:_MAX_GRAPHS]
    centroids = graph.compute_centroids(images[indices])
    adjacency = connect_nearest_vertices(centroids)
    figure = create_figure(1.2 * len(indices) + 0.2, 1.55)
    for column, index in enumerate(indices):
        axes = figure.add_subplot(1, len(indices), column + 1, xticks=[], yticks=[])
        axes.set_title(format_label(class_names[int(labels[index])]), fontsize=9)
        axes.imshow(images[index].numpy(), cmap="Greys", vmin=0, vmax=3, interpolation="none")
        for edge in adjacency[column].triu().nonzero():
            y, x = centroids[column, edge].T.numpy()
            axes.plot(x, y, color=PHOTONIC_COLOUR)
            axes.plot(x, y, "o", color=CLASSICAL_COLOUR, ms=2.5, zorder=3)
    return embed_svg(figure, "The graphs of test images, on their brightest superpixels.")


def _describe_required_shots(permanents: SubgraphPermanents, graphs: Tensor) -> Iterator[str]:
    probabilities = permanents.compute_probabilities(graphs)
    is_nonzero = probabilities > 0
    if is_nonzero.any():
        min_probabilities = torch.where(is_nonzero, probabilities, 1).amin(1)
        yield (
            f"{is_nonzero.double().mean():.1%} of the permanents are not 0. To detect each "
            f"once, an ideal device would need about {1 / min_probabilities.median():,.0f} shots "
            "for each subset of the median image."
        )


def _draw_circuits(model: Classifier) -> Iterator[EmbeddedImage]:
    """Draw each distinct circuit that is small enough."""
    seen_circuits = set()
    for module in model.modules():
        if not isinstance(module, ll.PhotonicLayer | ll.FidelityKernel):
            continue
        circuit = module.circuit
        if repr(circuit) not in seen_circuits and is_previewable(circuit.modes, circuit.gates):
            seen_circuits.add(repr(circuit))
            state = module.state if isinstance(module.state, tuple) else None
            caption = f"The circuit: {circuit.modes} modes and {len(circuit.weights)} weights."
            yield embed_png(circuit.draw(state, width=None), caption)
