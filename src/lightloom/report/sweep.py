"""A sweep's report: an HTML page, and its points as CSV and JSON."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from lightloom._experiment_io import write_report_files
from lightloom.challenge import CONFIDENCE, NOISE_PREFIX, DataDescription, Point, SweepResult
from lightloom.report._page import (
    EMPTY_CELL,
    Section,
    Table,
    format_number,
    format_percentage,
    render_page,
)
from lightloom.report._result_figures import format_setting_value, plot_sweep
from lightloom.report._spreadsheet import render_csv

FORMAT_VERSION = 1
"""The version of `result.json`."""

_CSV_FIELDS = ("accuracy", "deviation", "parameters", "train_seconds", "folder", "failure")
_MAX_PRINTED_POINTS = 40


class _BestPoint(NamedTuple):
    """A model's point with the highest mean, and the points that cannot be told apart from it."""

    point: Point
    ties: list[Point]


def write_report(result: SweepResult) -> Path:
    """Write `report.html`, `results.csv` and `result.json` into the sweep's directory.

    An earlier report there is replaced.

    Args:
        result: The result of `run_sweep`.

    Returns:
        The path of `report.html`.

    Raises:
        RunError: If the directory is in use or not writable.

    Example:
        >>> from lightloom.challenge import Sweep, find_method, run_sweep
        >>> from lightloom.data import Dataset, LabelledImages
        >>> rng = np.random.default_rng(0)
        >>> parts = [LabelledImages(rng.random((12, 4, 4), "f"), np.arange(12) % 2) for _ in "ab"]
        >>> dataset = Dataset("noise", *parts, ("even", "odd"))
        >>> sweep = Sweep(find_method("reference-cnn"), grid={"epochs": [1, 2]}, seeds=1)
        >>> write_report(run_sweep(sweep, dataset, "out", processes=1)).as_posix()
        'out/report.html'
    """
    sweep = result.sweep
    selections = _select_points(result)
    summary = {
        "format_version": FORMAT_VERSION,
        "method": sweep.method.name,
        "preset": result.preset,
        "kind": "search" if sweep.search else "grid",
        "names": sweep.names,
        "scored_on": "test" if sweep.on_test else "held-out",
        "data": DataDescription.from_dataset(result.dataset).model_dump(),
        "best": [
            point.model_dump() | {"tied_with": [tie.number for tie in ties]}
            for point, ties in selections
        ],
        "points": [point.model_dump() for point in result.points],
    }
    page = render_page(f"A sweep of {sweep.method.name}", list(_build_sections(result, selections)))
    return write_report_files("sweep", result.folder, page, _render_points_csv(result), summary)


def format_summary(result: SweepResult) -> list[str]:
    """Return terminal lines with the points of a small grid, and the verdict for each model."""
    lines = []
    if not result.sweep.search and len(result.points) <= _MAX_PRINTED_POINTS:
        for point in result.points:
            lines.append(f"{_format_accuracy(point):>12}  {describe_point(result, point)}")
    lines += _describe_protocol(result)
    return lines + _describe_selections(result, _select_points(result))


def format_assignments(prefix: str, values: Mapping[str, Any]) -> str:
    """Return `prefix name=value name=value ...`."""
    assignments = [f"{name}={format_setting_value(value)}" for name, value in values.items()]
    return " ".join([prefix, *assignments])


def describe_point(result: SweepResult, point: Point) -> str:
    return format_assignments(_get_model_name(result, point), point.values)


def _get_model_name(result: SweepResult, point: Point) -> str:
    return point.control or result.sweep.method.name


def _select_points(result: SweepResult) -> list[_BestPoint]:
    return [
        _BestPoint(point, result.find_ties(control))
        for control in (None, *dict.fromkeys(result.sweep.controls))
        if (point := result.best(control))
    ]


def _describe_selections(result: SweepResult, selections: Sequence[_BestPoint]) -> list[str]:
    """Return one line for each model that has a choice of settings."""
    lines = []
    for point, ties in selections:
        if not _get_trained_values(point):
            continue
        leader = _describe_model(result, point)
        if not ties:
            lines.append(f"Best: {leader}")
            continue
        rivals = _describe_model(result, ties[0])
        if len(ties) > 1:
            rivals += f" and {len(ties) - 1:,} more"
        condition = (
            "with one seed" if result.sweep.seeds == 1 else f"at {CONFIDENCE:.0%} confidence"
        )
        lines.append(
            f"No winner: {leader} has the highest mean, but cannot be told apart from {rivals} "
            f"{condition}."
        )
    return lines


def _get_trained_values(point: Point) -> dict[str, Any]:
    return {
        name: value for name, value in point.values.items() if not name.startswith(NOISE_PREFIX)
    }


def _describe_model(result: SweepResult, point: Point) -> str:
    """Describe the trained settings of `point`, with the accuracy by which they are ranked."""
    values = _get_trained_values(point)
    accuracy = _format_accuracy(point)
    if values != point.values:
        accuracies = [
            other.accuracy or 0 for other in result.points if other.folder == point.folder
        ]
        accuracy = f"{format_percentage(fmean(accuracies))}, averaged over the noise"
    return f"{format_assignments(_get_model_name(result, point), values)} ({accuracy})"


def _describe_protocol(result: SweepResult) -> list[str]:
    sweep = result.sweep
    image_count = result.scored_image_count
    if sweep.on_test:
        lines = [
            f"Accuracy, %, on the {image_count:,} test images. "
            "No winner is named: that would be selecting on them."
        ]
    else:
        lines = [
            f"Accuracy, %, on a validation set of {image_count:,} held-out training images. "
            "The test images were not used."
        ]
    if copy_count := len(result.dataset.test) - image_count:
        lines.append(f"{copy_count:,} more are left out, as copies of images that were trained on.")
    if any(name.startswith(NOISE_PREFIX) for name in (*sweep.names, *sweep.settings)):
        lines.append(f"Models are only scored under {NOISE_PREFIX}*, not trained under it.")
    return lines


def _build_sections(result: SweepResult, selections: Sequence[_BestPoint]) -> Iterator[Section]:
    sweep = result.sweep
    paragraphs = [f"{sweep.summary}."] if sweep.summary else []
    paragraphs.append(
        f"A {'TPE search' if sweep.search else 'grid'} from the preset "
        f"{format_assignments(result.preset, sweep.settings)}, with {len(result.dataset.train):,} "
        f"training images from {result.dataset.source}. Seeds at each point: {sweep.seeds}."
    )
    paragraphs.append(" ".join(_describe_protocol(result)))
    failed_points = [point for point in result.points if point.failure]
    if failed_points:
        paragraphs.append(
            f"{len(failed_points):,} of {len(result.points):,} points FAILED, "
            "in some seeds or all: see below."
        )
    yield Section("Accuracy", [*paragraphs, *plot_sweep(result)])
    if selections:
        yield _build_selection_section(result, selections)
    if failed_points:
        yield _build_failure_section(result, failed_points)
    first_rows = {index for index, point in enumerate(result.points) if point.number == 0}
    table = _build_point_table(result, result.points, first_rows)
    yield Section("Points", [table, "± is the standard deviation over seeds."])


def _build_selection_section(result: SweepResult, selections: Sequence[_BestPoint]) -> Section:
    points: list[Point] = []
    first_rows = set()
    for point, ties in selections:
        first_rows.add(len(points))
        points += [point, *ties]
    note = (
        "Each model's highest mean is followed by the points that are tied with it. The highest of "
        "many scores is biased upwards: train these settings again, and report their test accuracy."
    )
    table = _build_point_table(result, points, first_rows)
    return Section("Highest means", [*_describe_selections(result, selections), table, note])


def _build_failure_section(result: SweepResult, points: Sequence[Point]) -> Section:
    rows = []
    for point in points:
        seeds = [str(seed) for seed, accuracy in enumerate(point.accuracies) if accuracy is None]
        rows.append((describe_point(result, point), ", ".join(seeds), point.failure or ""))
    return Section("Failures", [Table(("Point", "Seeds", "Reason"), rows, text_column_count=3)])


def _build_point_table(
    result: SweepResult, points: Sequence[Point], highlighted_rows: Collection[int]
) -> Table:
    names = result.sweep.names
    headings = ("Model", "Number", *names, "Accuracy, %", "Parameters", "Seconds of training")
    rows = [
        (
            _get_model_name(result, point),
            str(point.number),
            *_format_values(point, names, EMPTY_CELL),
            _format_accuracy(point),
            format_number(point.parameters),
            format_number(point.train_seconds, 1),
        )
        for point in points
    ]
    return Table(headings, rows, highlighted_rows=highlighted_rows)


def _render_points_csv(result: SweepResult) -> bytes:
    names = result.sweep.names
    rows = [
        (
            result.sweep.method.name,
            point.control,
            point.number,
            *_format_values(point, names, ""),
            sum(accuracy is not None for accuracy in point.accuracies),
            *(getattr(point, field) for field in _CSV_FIELDS),
        )
        for point in result.points
    ]
    return render_csv([("method", "control", "number", *names, "seeds", *_CSV_FIELDS), *rows])


def _format_values(point: Point, names: Sequence[str], missing: str) -> list[str]:
    return [format_setting_value(point.values.get(name, missing)) for name in names]


def _format_accuracy(point: Point) -> str:
    if point.accuracy is None:
        return "FAILED"
    return format_percentage(point.accuracy, point.deviation)
