"""Figures of the results of challenges and sweeps. They need only records, not models."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, NullLocator
from numpy.typing import NDArray

from lightloom.challenge import Point, RunRecord, Standing, SweepResult, build_scored_mask
from lightloom.data import Dataset
from lightloom.report._page import (
    CLASSICAL_COLOUR,
    PHOTONIC_COLOUR,
    EmbeddedImage,
    create_figure,
    embed_svg,
    format_label,
)

# The dark shades of tab20, and then the light ones.
_METHOD_COLOURS = [colormaps["tab20"](index) for index in (*range(0, 20, 2), *range(1, 20, 2))]
_SERIES_COLOURS = [PHOTONIC_COLOUR, CLASSICAL_COLOUR, *_METHOD_COLOURS[2:]]
_BASELINE_COLOURS = [CLASSICAL_COLOUR, "#8a8f98", "#b5443c", "#5b9a4d", "#8e6bb5"]
_MAX_LABELLED_CLASSES = 16
_MATRICES_PER_ROW = 4
_MAX_SERIES = 16
_MAX_TICKS = 12
_PANELS_PER_ROW = 3
_ERROR_BAR_CAPTION = (
    "Bars and bands are ± one standard deviation over seeds. "
    "A model that lacks a setting is a horizontal line."
)


def plot_accuracy_by_size(standings: Sequence[Standing]) -> EmbeddedImage:
    figure = create_figure(10, 5.5)
    axes = figure.subplots()
    handles = []
    for index, (name, group) in enumerate(groupby(standings, lambda standing: standing.method)):
        colour = _METHOD_COLOURS[index % len(_METHOD_COLOURS)]
        models = list(group)
        positions = [(max(model.parameters, 1), 100 * model.accuracy) for model in models]
        for model, position in zip(models, positions, strict=True):
            axes.plot(*zip(positions[0], position, strict=True), color=colour, lw=0.6, zorder=1)
            is_method = model.control is None
            axes.errorbar(
                *position,
                100 * (model.deviation or 0),
                fmt="o",
                color=colour,
                mfc=colour if is_method else "white",
                ms=9 if is_method else 6,
            )
        handles.append(Line2D([], [], color=colour, marker="o", ls="", label=format_label(name)))
    axes.set(xscale="log", xlabel="Trained parameters", ylabel="Accuracy, %")
    axes.grid(alpha=0.25)
    figure.legend(handles=handles, loc="outside right upper", frameon=False)
    caption = "Filled points are methods. Each is joined to its baselines, which are hollow."
    return embed_svg(figure, caption)


def plot_learning_curves(models: Sequence[Sequence[RunRecord]]) -> Iterator[EmbeddedImage]:
    """Yield one figure for the runs of a method and its baselines, if any has a history."""
    if not any(run.history for runs in models for run in runs):
        return
    figure = create_figure(10, 3)
    accuracy_axes, loss_axes = figure.subplots(1, 2)
    for index, runs in enumerate(models):
        baseline_colour = _BASELINE_COLOURS[(index - 1) % len(_BASELINE_COLOURS)]
        colour = PHOTONIC_COLOUR if runs[0].control is None else baseline_colour
        label = format_label(runs[0].control or runs[0].method)
        if histories := [run.history for run in runs if run.history]:
            accuracies = [[100 * epoch.accuracy for epoch in history] for history in histories]
            losses = [[epoch.train_loss for epoch in history] for history in histories]
            _plot_band(accuracy_axes, np.array(accuracies), colour, label)
            _plot_band(loss_axes, np.array(losses), colour, label)
        else:
            accuracy = 100 * float(np.mean([run.accuracy for run in runs]))
            accuracy_axes.axhline(accuracy, color=colour, linestyle=":", label=label)
    _label_integer_axes(accuracy_axes, "Epoch", "Test accuracy, %")
    _label_integer_axes(loss_axes, "Epoch", "Training loss")
    caption = "Learning curves: the mean over seeds, and the band from the lowest to the highest."
    yield _embed_with_legend(figure, caption)


def _plot_band(axes: Axes, curves: NDArray[np.float64], colour: str, label: str) -> None:
    """Plot the mean and the range of `curves`, shaped (seed_count, epoch_count)."""
    epochs = np.arange(1, curves.shape[1] + 1)
    marker = "." if len(epochs) <= 15 else None
    axes.plot(epochs, curves.mean(0), color=colour, marker=marker, label=label)
    axes.fill_between(epochs, curves.min(0), curves.max(0), color=colour, alpha=0.15, linewidth=0)


def plot_confusion_matrices(
    models: Sequence[Sequence[RunRecord]], dataset: Dataset
) -> Iterator[EmbeddedImage]:
    """Yield one figure with a matrix for each model that has stored predictions."""
    models = [runs for runs in models if all(run.predictions for run in runs)]
    if not models:
        return
    row_count = math.ceil(len(models) / _MATRICES_PER_ROW)
    column_count = min(len(models), _MATRICES_PER_ROW)
    figure = create_figure(2.7 * column_count, 3.1 * row_count)
    for number, runs in enumerate(models, 1):
        fractions = compute_confusion_matrix(runs, dataset)
        axes = figure.add_subplot(row_count, column_count, number)
        colormap = "Oranges" if runs[0].control else "Blues"
        axes.imshow(fractions, cmap=colormap, vmin=0, vmax=1, interpolation="none")
        axes.set_title(format_label(runs[0].control or runs[0].method), fontsize=10)
        if len(fractions) <= _MAX_LABELLED_CLASSES:
            _annotate_confusion_matrix(axes, fractions, dataset.class_names)
    caption = "Confusion: the percentage of each true class (row) given each label (column)."
    yield embed_svg(figure, f"{caption} Values below 2% are not printed.")


def compute_confusion_matrix(runs: Sequence[RunRecord], dataset: Dataset) -> NDArray[np.float64]:
    """Return [true class, predicted class] as fractions of each row, over all `runs`."""
    class_count = len(dataset.class_names)
    is_scored = build_scored_mask(runs, len(dataset.test))
    counts = np.zeros((class_count, class_count))
    for run in runs:
        np.add.at(counts, (dataset.test.labels[is_scored], np.array(run.predictions)[is_scored]), 1)
    fractions: NDArray[np.float64] = counts / counts.sum(1, keepdims=True).clip(min=1)
    return fractions


def _annotate_confusion_matrix(
    axes: Axes, fractions: NDArray[np.float64], class_names: Sequence[str]
) -> None:
    labels = [format_label(name) for name in class_names]
    rotation = 90 if max(map(len, labels)) > 2 else 0
    axes.set_xticks(range(len(labels)), labels, fontsize=8, rotation=rotation)
    axes.set_yticks(range(len(labels)), labels, fontsize=8)
    for row, column in np.argwhere(fractions >= 0.02):
        fraction = fractions[row, column]
        axes.text(
            column,
            row,
            f"{100 * fraction:.0f}",
            ha="center",
            va="center",
            size=6.5,
            color="white" if fraction > 0.55 else "black",
            in_layout=False,
        )


class _Series(NamedTuple):
    """The points of a sweep that share a legend entry."""

    label: str
    points: list[Point]


def plot_sweep(result: SweepResult) -> Iterator[EmbeddedImage]:
    """Yield the accuracy against the swept names, and for a search also against the trial."""
    sweep = result.sweep
    points = [point for point in result.points if point.accuracy is not None]
    if not points:
        return
    y_label = "Test accuracy, %" if sweep.on_test else "Validation accuracy, %"
    model_series = _group_points(points, sweep.method.name, [])
    names = [name for name in sweep.names if any(name in point.values for point in points)]
    # The first name that varies within a model goes on the horizontal axis.
    names.sort(key=lambda name: _count_groups(points, [name]) == len(model_series))
    line_series = _group_points(points, sweep.method.name, _select_legend_names(points, names))
    if names and not sweep.search and len(line_series) <= _MAX_SERIES:
        figure = create_figure(10, 4.5)
        _plot_against_setting(figure.subplots(), names[0], line_series, y_label, connect=True)
        yield _embed_with_legend(figure, _ERROR_BAR_CAPTION)
    elif names:
        row_count = math.ceil(len(names) / _PANELS_PER_ROW)
        column_count = min(len(names), _PANELS_PER_ROW)
        figure = create_figure(min(11, 2 + 4.5 * column_count), 3.4 * row_count)
        for number, name in enumerate(names, 1):
            axes = figure.add_subplot(row_count, column_count, number)
            _plot_against_setting(axes, name, model_series, y_label, connect=False)
        caption = "Every point against each setting, while the others vary too."
        yield _embed_with_legend(figure, f"{caption} {_ERROR_BAR_CAPTION}")
    if sweep.search:
        yield _plot_trials(model_series, y_label)


def format_setting_value(value: Any) -> str:
    if isinstance(value, str):
        return value
    return "none" if value is None else json.dumps(value, separators=(",", ":"))


def _count_groups(points: Sequence[Point], names: Sequence[str]) -> int:
    return len(_group_points(points, "", names))


def _select_legend_names(points: Sequence[Point], names: Sequence[str]) -> list[str]:
    """Return the names after the first whose values the earlier names do not determine."""
    selected = list(names[:1])
    for name in names[1:]:
        if _count_groups(points, [*selected, name]) > _count_groups(points, selected):
            selected.append(name)
    return selected[1:]


def _group_points(points: Sequence[Point], method_name: str, names: Sequence[str]) -> list[_Series]:
    """Group the points by their model and their values of `names`."""
    groups: dict[tuple[object, ...], _Series] = {}
    for point in points:
        texts = {
            name: format_setting_value(point.values[name]) for name in names if name in point.values
        }
        assignments = [f"{name}={format_label(text)}" for name, text in texts.items()]
        label = " ".join([format_label(point.control or method_name), *assignments])
        groups.setdefault((point.control, *texts.items()), _Series(label, [])).points.append(point)
    return list(groups.values())


def _plot_against_setting(
    axes: Axes, name: str, all_series: Sequence[_Series], y_label: str, *, connect: bool
) -> None:
    all_points = [point for series in all_series for point in series.points]
    values = [point.values[name] for point in all_points if name in point.values]
    is_numeric = all(type(value) in (int, float) for value in values)
    get_position = (_set_numeric_axis if is_numeric else _set_categorical_axis)(axes, values)
    for index, series in enumerate(all_series):
        style = _build_style(index, series)
        if name not in series.points[0].values:
            highest = max(series.points, key=lambda point: point.accuracy or 0)
            (mean,), (deviation,) = _convert_to_percentages([highest])
            colour = style["color"]
            axes.axhline(mean, color=colour, linestyle=":", label=series.label)
            axes.axhspan(mean - deviation, mean + deviation, color=colour, alpha=0.12, linewidth=0)
            continue
        points = sorted(series.points, key=lambda point: get_position(point.values[name]))
        # Within a category, the series are drawn side by side.
        offset = 0 if is_numeric else 0.4 * ((index + 0.5) / len(all_series) - 0.5)
        positions = [get_position(point.values[name]) + offset for point in points]
        linestyle = "none"
        if connect and is_numeric:
            linestyle = "--" if points[0].control else "-"
        axes.errorbar(positions, *_convert_to_percentages(points), linestyle=linestyle, **style)
    axes.set(xlabel=name, ylabel=y_label)
    axes.grid(alpha=0.25)


def _set_numeric_axis(axes: Axes, values: Sequence[Any]) -> Callable[[Any], float]:
    """Choose the horizontal scale and ticks, and return the map from a value to its position."""
    numbers = sorted(set(values))
    median = numbers[len(numbers) // 2]
    if 0 < 20 * numbers[0] <= numbers[-1] and median < numbers[-1] / 3:
        axes.set_xscale("log")
    elif isinstance(numbers[0], int):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    labels = [f"{number:g}" for number in numbers]
    if len(labels) <= _MAX_TICKS and max(map(len, labels)) <= 5:
        axes.set_xticks(numbers, labels)
        axes.xaxis.set_minor_locator(NullLocator())
    return float


def _set_categorical_axis(axes: Axes, values: Sequence[Any]) -> Callable[[Any], float]:
    """Give each distinct value a tick, and return the map from a value to its position."""
    categories = list(dict.fromkeys(map(format_setting_value, values)))
    rotation = 90 if len(categories) > _MAX_TICKS else 0
    axes.set_xticks(range(len(categories)), map(format_label, categories), rotation=rotation)
    axes.set_xlim(-0.5, len(categories) - 0.5)
    positions = {category: index for index, category in enumerate(categories)}
    return lambda value: positions[format_setting_value(value)]


def _plot_trials(model_series: Sequence[_Series], y_label: str) -> EmbeddedImage:
    figure = create_figure(10, 3.4)
    axes = figure.subplots()
    for index, series in enumerate(model_series):
        style = _build_style(index, series)
        trials = [point.number for point in series.points]
        means, deviations = _convert_to_percentages(series.points)
        axes.errorbar(trials, means, deviations, linestyle="none", **style)
        axes.step(trials, list(accumulate(means, max)), where="post", color=style["color"], lw=1)
    _label_integer_axes(axes, "Trial", y_label)
    return _embed_with_legend(figure, "The trials in order, and their running maximum.")


def _convert_to_percentages(points: Sequence[Point]) -> tuple[list[float], list[float]]:
    means = [100 * (point.accuracy or 0) for point in points]
    deviations = [100 * (point.deviation or 0) for point in points]
    return means, deviations


def _build_style(index: int, series: _Series) -> dict[str, Any]:
    colour = _SERIES_COLOURS[index % len(_SERIES_COLOURS)]
    return {
        "color": colour,
        "mfc": "white" if series.points[0].control else colour,
        "marker": "o",
        "ms": 5,
        "capsize": 2,
        "label": series.label,
    }


def _label_integer_axes(axes: Axes, x_label: str, y_label: str) -> None:
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.grid(alpha=0.25)


def _embed_with_legend(figure: Figure, caption: str) -> EmbeddedImage:
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside right upper", frameon=False, fontsize=9)
    return embed_svg(figure, caption)
