"""A challenge's report: an HTML page, and its leaderboard as CSV and JSON."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from lightloom._errors import escape_controls
from lightloom._experiment_io import write_report_files
from lightloom.challenge import (
    CONFIDENCE,
    Challenge,
    DataDescription,
    RunRecord,
    Standing,
    build_scored_mask,
    leaderboard,
)
from lightloom.report._model_figures import build_analysis_figures
from lightloom.report._page import (
    EMPTY_CELL,
    Block,
    Section,
    Table,
    format_number,
    format_percentage,
    render_page,
)
from lightloom.report._result_figures import (
    plot_accuracy_by_size,
    plot_confusion_matrices,
    plot_learning_curves,
)
from lightloom.report._spreadsheet import render_csv

FORMAT_VERSION = 1
"""The version of `result.json`."""

type _Leaderboard = Sequence[tuple[Standing, list[RunRecord]]]

_ONE_SEED_NOTE = "With one seed, a difference may be due to the seed alone."


def write_report(challenge: Challenge, target: float = 0.8) -> Path:
    """Write `report.html`, `results.csv` and `result.json` into the challenge's directory.

    An earlier report there is replaced.

    Args:
        challenge: The result of `run_challenge`.
        target: The accuracy to which convergence is timed, as a fraction.

    Returns:
        The path of `report.html`.

    Raises:
        RunError: If `target` is not in (0, 1], or the directory is in use or not writable.

    Example:
        >>> from lightloom.challenge import run_challenge
        >>> from lightloom.data import Dataset, LabelledImages
        >>> rng = np.random.default_rng(0)
        >>> parts = [LabelledImages(rng.random((12, 4, 4), "f"), np.arange(12) % 2) for _ in "ab"]
        >>> dataset = Dataset("noise", *parts, ("even", "odd"))
        >>> result = run_challenge(dataset, "out", ["reference-cnn"], quick=True, processes=1)
        >>> write_report(result).as_posix()
        'out/report.html'
    """
    entries = leaderboard(challenge, target)
    standings = [standing for standing, _ in entries]
    sections = [_build_leaderboard_section(challenge, entries)]
    if entries:
        sections.append(_build_cost_section(standings, target))
        sections.append(Section("Accuracy and size", [plot_accuracy_by_size(standings)]))
    for name, group in groupby(entries, lambda entry: entry[0].method):
        blocks = _build_method_blocks(challenge, name, [runs for _, runs in group])
        sections.append(Section(name, list(blocks)))
    rows = [standing.model_dump() for standing in standings]
    summary = {
        "format_version": FORMAT_VERSION,
        "data": DataDescription.from_dataset(challenge.dataset).model_dump(),
        "quick": challenge.quick,
        "target": target,
        "leaderboard": rows,
        "failures": [failure._asdict() for failure in challenge.failures],
    }
    page = render_page("The Perceval Challenge", sections)
    table = render_csv([Standing.model_fields, *(row.values() for row in rows)])
    return write_report_files("challenge", challenge.folder, page, table, summary)


def format_summary(challenge: Challenge) -> list[str]:
    """Return terminal lines with each method's accuracy beside those of its baselines."""
    standings = [standing for standing, _ in leaderboard(challenge)]
    if not standings:
        return []
    lines = [f"Accuracy on {_describe_test_images(challenge)}:"]
    for name, group in groupby(standings, lambda standing: standing.method):
        models = list(group)
        accuracy = f"{models[0].accuracy:.1%}" if models[0].control is None else EMPTY_CELL
        baselines = [
            f"{model.control} {model.accuracy:.1%}{'*' if _is_tied(model) else ''}"
            for model in models
            if model.control is not None
        ]
        notes = [f"baselines: {', '.join(baselines)}"] if baselines else []
        notes += [f"({models[0].remark})"] if models[0].remark else []
        lines.append(escape_controls(f"{name:<17}{accuracy:>7}   {' '.join(notes)}".rstrip()))
    if any(map(_is_tied, standings)):
        lines.append(f"* This baseline and its method cannot be told apart at {CONFIDENCE:.0%}.")
    if any(standing.seeds == 1 for standing in standings):
        lines.append(_ONE_SEED_NOTE)
    return lines


def _is_tied(standing: Standing) -> bool:
    """Return whether the interval of a baseline's difference from its method contains 0."""
    if standing.lead_low is None or standing.lead_high is None:
        return False
    return standing.lead_low <= 0 <= standing.lead_high


def _describe_test_images(challenge: Challenge) -> str:
    is_scored = build_scored_mask(challenge.records, len(challenge.dataset.test))
    text = f"{is_scored.sum():,} test images"
    if copy_count := (~is_scored).sum():
        text += f", without {copy_count:,} that are copies of training images"
    return text


def _build_leaderboard_section(challenge: Challenge, entries: _Leaderboard) -> Section:
    dataset = challenge.dataset
    height, width = dataset.image_shape
    blocks: list[Block] = [
        f"Trained on {len(dataset.train):,} images of {height}×{width} pixels in "
        f"{len(dataset.class_names)} classes from {dataset.source}, and scored on "
        f"{_describe_test_images(challenge)}. Nothing was selected on the test images. "
        "Each method is followed by its classical baselines. No quantum advantage is claimed."
    ]
    if challenge.quick:
        blocks.append(
            "This is a quick challenge, with fewer epochs and smaller networks. Its accuracies are "
            "below those of full runs, and a lead may only mean that a model converges sooner."
        )
    if challenge.failures:
        rows = [(name, str(seed), reason) for name, seed, reason in challenge.failures]
        blocks.append("These runs FAILED, and are missing from all figures:")
        blocks.append(Table(("Run", "Seed", "Reason"), rows, text_column_count=3))

    standings = [standing for standing, _ in entries]
    seed_counts = {model.method: model.seeds for model in standings if model.control is None}
    columns = {
        "Remark": [_format_remark(standing, runs[0]) for standing, runs in entries],
        "Accuracy, %": [format_percentage(model.accuracy, model.deviation) for model in standings],
        "Seeds": [str(model.seeds) for model in standings],
        "Published, %": [
            EMPTY_CELL if model.published is None else format_percentage(model.published)
            for model in standings
        ],
        "Method − baseline": [_format_difference(model.lead) for model in standings],
        "Interval": [_format_interval(model) for model in standings],
        "Verdict": [_format_verdict(model, seed_counts.get(model.method)) for model in standings],
        "Parameters": [format_number(model.parameters) for model in standings],
    }
    note = (
        f"± is the standard deviation over seeds. The {CONFIDENCE:.0%} interval of the difference "
        "covers the sampling of the test images and, where there are several, of the seeds. "
        f"{_ONE_SEED_NOTE} Published figures are for the challenge's own 6,000 and 600 digits "
        "(600 and 60 for kernel-svm), and compare only with runs on those."
    )
    return Section("Leaderboard", [*blocks, _build_model_table(standings, columns, 2), note])


def _format_remark(standing: Standing, run: RunRecord) -> str:
    remarks = [standing.remark] if standing.remark else []
    image_limit = run.settings.get("train_images")
    if isinstance(image_limit, int) and image_limit < run.data.train_images:
        remarks.append(f"{image_limit:,} of the training images")
    return "; ".join(remarks)


def _format_difference(fraction: float | None) -> str:
    return EMPTY_CELL if fraction is None else f"{100 * fraction:+.1f}".replace("-", "−")


def _format_interval(standing: Standing) -> str:
    if standing.lead_low is None:
        return EMPTY_CELL
    return f"{_format_difference(standing.lead_low)} to {_format_difference(standing.lead_high)}"


def _format_verdict(standing: Standing, method_seed_count: int | None) -> str:
    if standing.lead_low is None:
        return EMPTY_CELL
    if _is_tied(standing):
        return "cannot be told apart"
    if 1 in (standing.seeds, method_seed_count):
        return "undecided: one seed"
    return "method ahead" if standing.lead_low > 0 else "baseline ahead"


def _build_cost_section(standings: Sequence[Standing], target: float) -> Section:
    def format_column(field: str, decimals: int = 0) -> list[str]:
        return [format_number(getattr(standing, field), decimals) for standing in standings]

    columns = {
        "Classical FLOPs per image": format_column("classical_flops"),
        "Simulation FLOPs per image": format_column("simulation_flops"),
        "Circuit evaluations per image": format_column("circuit_evaluations"),
        "Circuit evaluations in training": format_column("train_evaluations"),
        "Seconds of training": format_column("train_seconds", 1),
        f"Seeds that reach {100 * target:g}%": [
            f"{standing.seeds_at_target} of {standing.seeds}" for standing in standings
        ],
        "Epochs until then": format_column("epochs_to_target", 1),
        "Seconds until then": format_column("seconds_to_target", 1),
    }
    note = (
        "FLOPs are those of classifying one more image: two for each multiply-add in matrix "
        "products, convolutions and the simulator's kernels. Work that a whole batch shares is "
        "not counted."
    )
    return Section("Costs", [_build_model_table(standings, columns, 1), note])


def _build_method_blocks(
    challenge: Challenge, name: str, models: Sequence[Sequence[RunRecord]]
) -> Iterator[Block]:
    method = challenge.methods.get(name)
    if method is not None:
        if method.summary:
            yield f"{method.summary}."
        if baselines := [baseline for baseline in method.controls if baseline.summary]:
            yield " ".join(f"{baseline.name}: {baseline.summary}." for baseline in baselines)
    yield from plot_learning_curves(models)
    yield from plot_confusion_matrices(models, challenge.dataset)
    first_run = models[0][0]
    if method is not None and first_run.control is None:
        yield from build_analysis_figures(challenge.folder_of(first_run), method, challenge.dataset)


def _build_model_table(
    standings: Sequence[Standing], columns: dict[str, list[str]], text_column_count: int
) -> Table:
    """Return a table of the models' names and `columns`, in which each method starts a group."""
    method_rows = {
        standing.method: index
        for index, standing in enumerate(standings)
        if standing.control is None
    }
    names = []
    for standing in standings:
        prefix = "↳" if standing.method in method_rows else standing.method
        names.append(
            standing.method if standing.control is None else f"{prefix} {standing.control}"
        )
    rows = list(zip(names, *columns.values(), strict=True))
    return Table(["Model", *columns], rows, text_column_count, set(method_rows.values()))
