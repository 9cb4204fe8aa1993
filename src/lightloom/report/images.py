"""The report of the image study: an HTML page, a CSV table and `result.json`."""

from dataclasses import asdict

import numpy as np
from matplotlib import colormaps
from matplotlib.ticker import PercentFormatter

from lightloom._experiment_io import REPORT, encode_json
from lightloom._io import RESULT
from lightloom.challenge import DataDescription, get_library_versions
from lightloom.data import Dataset
from lightloom.images.study import FOLD_COUNT, SHOTS, Accuracy, Findings, Study
from lightloom.report._page import (
    CLASSICAL_COLOUR,
    PHOTONIC_COLOUR,
    Block,
    EmbeddedImage,
    Section,
    Table,
    create_figure,
    embed_svg,
    format_label,
    format_percentage,
    render_page,
)
from lightloom.report._spreadsheet import render_csv

FORMAT_VERSION = 1
PAGE = REPORT
FILES = (PAGE, "accuracy.csv", RESULT)

_CSV_HEADINGS = (
    "kernel",
    "class",
    "against",
    "train_images",
    "test_images",
    "accuracy",
    "tuned_accuracy",
    "tuned_c",
)
_COST_NOTE = (
    "Qubits are not bits. Preparing a state takes the gates shown, and reading it back takes "
    "thousands of shots. Each kernel here costs a classical computer about one operation for each "
    "pixel, and QPIE's is exactly the squared cosine. No quantum advantage is claimed."
)
_RETRIEVAL_NOTE = (
    "One copy of a state does not return the image: each shot prepares it again and measures every "
    "qubit. QPIE and TNR also need the image's norm, which is stored classically, and TNR keeps "
    "the error of its truncation."
)


def build_study_files(study: Study, dataset: Dataset) -> dict[str, bytes]:
    """Return the contents of each of `FILES`, by name."""
    summary = {
        "format_version": FORMAT_VERSION,
        **asdict(study.findings),
        "data": DataDescription.from_dataset(dataset).model_dump(),
        "versions": get_library_versions(),
    }
    page = _render_study_page(study, dataset)
    contents = (page, _render_accuracy_csv(study.findings), encode_json(summary))
    return dict(zip(FILES, contents, strict=True))


def format_accuracy(accuracy: Accuracy) -> str:
    return format_percentage(accuracy.mean, accuracy.standard_error)


def _render_accuracy_csv(findings: Findings) -> bytes:
    rows = []
    for name, scores in findings.kernels.items():
        for index, pair in enumerate(findings.pairs):
            values = (scores.fixed.pairs[index], scores.tuned.pairs[index], scores.penalties[index])
            cells = [f"{value:.6g}" for value in values]
            rows.append([name, *pair.classes, pair.train_images, pair.test_images, *cells])
    return render_csv([_CSV_HEADINGS, *rows])


def _render_study_page(study: Study, dataset: Dataset) -> bytes:
    findings = study.findings
    accuracy_blocks: list[Block] = [
        _describe_protocol(findings, dataset),
        _build_accuracy_table(findings),
        _describe_kernels(findings),
        _COST_NOTE,
    ]
    sections = [
        Section("Accuracy", accuracy_blocks),
        Section("Pairs", ["Accuracy in percent, at C = 1.", _build_pair_table(findings)]),
        Section("Gram matrices", [_plot_gram_matrices(study)]),
        Section("Bond dimension", [_plot_accuracy_by_bond(findings)]),
        _build_entropy_section(study),
        Section("Retrieval", [_RETRIEVAL_NOTE, _plot_retrieved_images(study)]),
    ]
    return render_page("Quantum image representations", sections)


def _describe_protocol(findings: Findings, dataset: Dataset) -> str:
    pair_count = len(findings.pairs)
    first_class, second_class = findings.pairs[0].classes
    others = f"each of {pair_count:,} other classes" if pair_count > 1 else f"“{second_class}”"
    averaging = ": the mean over the pairs ± its standard error" if pair_count > 1 else ""
    sentences = [
        f"Images from {dataset.source}, resized to {findings.side} × {findings.side} bytes.",
        f"A support vector machine tells the class “{first_class}” from {others}, on balanced "
        f"samples drawn with seed {findings.seed}.",
        f"Accuracies are in percent{averaging}.",
    ]
    if pair_count + 1 < len(dataset.class_names):
        sentences.append(
            f"The data set has {len(dataset.class_names):,} classes; "
            "--pairs sets how many are scored."
        )
    if findings.training_copies:
        sentences.append(
            f"Test images that are copies of training images ({findings.training_copies:,}) "
            "are excluded."
        )
    if findings.blank_images:
        sentences.append(
            f"Blank images ({findings.blank_images:,} in these samples) take the uniform state in "
            "QPIE and TNR."
        )
    return " ".join(sentences)


def _describe_kernels(findings: Findings) -> str:
    sentences = [
        f"A tuned C is chosen from four powers of ten by {FOLD_COUNT}-fold cross-validation on the "
        "training images alone."
    ]
    if findings.kernels["TNR"].pooled_fixed is not None:
        sentences.append(
            "The pooled task is the first class against all others, scored by balanced accuracy."
        )
    sentences.append("Classical kernels take pixels from 0 to 1. The polynomial is cubic.")
    return " ".join(sentences)


def _build_accuracy_table(findings: Findings) -> Table:
    headings = ["Kernel", "Storage", "Rotations", "CNOTs", "C = 1", "Tuned C"]
    if findings.kernels["TNR"].pooled_fixed is not None:
        headings += ["Pooled, C = 1", "Pooled, tuned C"]
    rows = []
    for name, scores in findings.kernels.items():
        row = [f"TNR, χ = {findings.bond}" if name == "TNR" else name]
        if profile := findings.representations.get(name):
            row += [
                f"{profile.qubits} qubits",
                *(f"{profile.gates[gate]:,}" for gate in ("ry", "cx")),
            ]
        else:
            row += [f"{8 * findings.side**2:,} bits", "", ""]
        row += [format_accuracy(scores.fixed), format_accuracy(scores.tuned)]
        pooled_accuracies = (scores.pooled_fixed, scores.pooled_tuned)
        row += [format_percentage(value) for value in pooled_accuracies if value is not None]
        rows.append(row)
    return Table(headings, rows)


def _build_pair_table(findings: Findings) -> Table:
    headings = ["Class", "Against", "Training images", "Test images", *findings.kernels]
    rows = []
    for index, pair in enumerate(findings.pairs):
        accuracies = [scores.fixed.pairs[index] for scores in findings.kernels.values()]
        counts = [f"{pair.train_images:,}", f"{pair.test_images:,}"]
        rows.append([*pair.classes, *counts, *map(format_percentage, accuracies)])
    return Table(headings, rows, text_column_count=2)


def _build_entropy_section(study: Study) -> Section:
    headings = ["Representation", "Typical entries", "Von Neumann S₁", "Rényi S₂", "Kernel entropy"]
    rows = []
    for name, profile in study.findings.representations.items():
        low, high = profile.typical_entries
        entropies = (profile.entropy, profile.entropy_2, profile.kernel_entropy)
        rows.append([name, f"{low:.2f} to {high:.2f}", *(f"{bits:.2f}" for bits in entropies)])
    note = (
        f"In bits, for the uniform mixture of the {len(study.grams['TNR']):,} states of the Gram "
        "matrices. States that overlap more have less entropy. The kernel entropy is that of two "
        "copies of each state. Typical entries run from the 10th to the 90th percentile off the "
        "diagonal."
    )
    return Section("Entropy", [note, Table(headings, rows)])


def _plot_gram_matrices(study: Study) -> EmbeddedImage:
    labels = [format_label(name) for name in study.findings.pairs[0].classes]
    figure = create_figure(12, 3.2)
    panels = figure.subplots(1, len(study.grams), sharey=True)
    for axes, (name, gram) in zip(panels, study.grams.items(), strict=True):
        image = axes.imshow(gram, vmin=0, vmax=1, extent=(0, 2, 2, 0), interpolation="none")
        axes.set_title(name)
        axes.set_xticks([0.5, 1.5], labels, fontsize=9)
        axes.set_yticks([0.5, 1.5], labels, fontsize=9, rotation=90, va="center")
        axes.tick_params(length=0)
    figure.colorbar(image, ax=panels, shrink=0.8, pad=0.015, label="Squared overlap")
    caption = (
        f"The kernels between {len(gram):,} training images of the first pair, sorted by class."
    )
    return embed_svg(figure, caption)


def _plot_accuracy_by_bond(findings: Findings) -> EmbeddedImage:
    bonds = list(findings.bonds)
    means = [accuracy.mean for accuracy in findings.bonds.values()]
    errors = [accuracy.standard_error or 0 for accuracy in findings.bonds.values()]
    figure = create_figure(7, 3.6)
    axes = figure.subplots()
    axes.errorbar(bonds, means, errors, color=PHOTONIC_COLOUR, marker="o", capsize=3, label="TNR")
    for name, colour, linestyle in [
        ("QPIE", PHOTONIC_COLOUR, ":"),
        ("Linear", CLASSICAL_COLOUR, "--"),
        ("RBF", CLASSICAL_COLOUR, "-."),
    ]:
        mean = findings.kernels[name].fixed.mean
        axes.axhline(mean, color=colour, linestyle=linestyle, linewidth=1.2, label=name)
    axes.set(xscale="log", xlabel="Bond dimension χ", ylabel="Accuracy at C = 1")
    axes.set_xticks(bonds, list(map(str, bonds)))
    axes.minorticks_off()
    low, high = axes.get_ylim()
    axes.set_ylim(top=min(high, 1 + (1 - low) / 20))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right upper", frameon=False)
    caption = "The mean over the pairs, and its standard error. Without truncation, TNR is QPIE."
    return embed_svg(figure, caption)


def _plot_retrieved_images(study: Study) -> EmbeddedImage:
    colormap = colormaps["gray"].with_extremes(bad=CLASSICAL_COLOUR)
    figure = create_figure(8.2, 7.4)
    no_ticks: dict[str, list[float]] = {"xticks": [], "yticks": []}
    grid = figure.subplots(len(study.retrieved), 1 + len(SHOTS), subplot_kw=no_ticks)
    for row, (name, retrieved) in zip(grid, study.retrieved.items(), strict=True):
        images = [study.example, *(np.ma.array(image, mask=unseen) for image, unseen in retrieved)]
        for axes, image in zip(row, images, strict=True):
            axes.imshow(image, colormap, vmin=0, vmax=255, interpolation="none")
        row[0].set_ylabel(name, fontsize=11)
        errors = study.findings.representations[name].retrieval_errors.values()
        for axes, error in zip(row[1:], errors, strict=True):
            axes.set_xlabel(f"error {error:.3f}", fontsize=9)
    titles = ["Original", *(f"{shots:,} shots" for shots in SHOTS)]
    for axes, title in zip(grid[0], titles, strict=True):
        axes.set_title(title, fontsize=11)
    caption = (
        "No shot measured the orange pixels. Errors are root mean squares, with white as 1 and "
        "unmeasured pixels as black."
    )
    return embed_svg(figure, caption)
