"""`lightloom predict`."""

import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from lightloom._errors import RunError
from lightloom._io import RESULT, check_run_directory, expand_path, read_json_object
from lightloom.cli import _options as options
from lightloom.cli._errors import exit_on_error
from lightloom.cli._imports import configure_torch_import
from lightloom.cli._validation import check_device, check_exists, check_pixel_max
from lightloom.report import write_row

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from lightloom.challenge import Correction, Run
    from lightloom.data import Background


def predict(
    run: options.RunDirectory,
    paths: Annotated[
        list[str],
        Argument(
            metavar="PATHS", help="Images of any size, such as PNG or JPEG, or directories of them."
        ),
    ],
    invert: Annotated[
        bool,
        Option(
            "--invert",
            help="Swap black and white: for dark ink, if the model learned from light ink.",
        ),
    ] = False,
    pixel_max: Annotated[
        float | None,
        Option(metavar="N", help="The value of white in the files. Default: 255, or 65535."),
    ] = None,
    auto_contrast: Annotated[
        bool,
        Option("--auto-contrast", help="Stretch each image to the training images' typical range."),
    ] = False,
    background: options.Background = None,
    no_pixel_check: options.NoPixelCheck = False,
    no_confidence: Annotated[
        bool, Option("--no-confidence", help="Print only the columns file and label.")
    ] = False,
    device: options.Device = "cpu",
) -> None:
    """Classify images with a trained model, and print CSV."""
    with exit_on_error(RunError):
        check_device(device)
        check_run_directory(expand_path(run))
        check_pixel_max(pixel_max)
        for path in paths:
            check_exists(path)

    from lightloom.data import DataError, read_images

    with exit_on_error(DataError, RunError):
        files = _list_files(paths)
        shape, training_background = _read_image_options(expand_path(run) / RESULT, invert)
        fill = background.value if background else training_background
        images = read_images(files, shape, pixel_max=pixel_max, background=fill)
        with configure_torch_import():
            from lightloom import challenge

        loaded = challenge.load_run(run, device=device)
        correction = challenge.Correction(invert, auto_contrast)
        inputs = _prepare_images(loaded, files, images, correction, check=not no_pixel_check)
        with challenge.wrap_memory_errors(loaded.record.name):
            indices, confidences = loaded.model.predict_with_confidence(inputs)

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # The locale's encoding may lack some labels.
    class_names = loaded.record.data.class_names
    column_count = 2 if no_confidence else 3
    write_row(sys.stdout, ["file", "label", "confidence"][:column_count])
    for file, index, confidence in zip(files, indices.tolist(), confidences.tolist(), strict=True):
        write_row(sys.stdout, [file, class_names[index], f"{confidence:.4f}"][:column_count])


def _list_files(paths: Sequence[str]) -> list[str]:
    from lightloom.data import list_image_files

    files: list[str] = []
    for path in paths:
        files += map(str, list_image_files(path)) if os.path.isdir(expand_path(path)) else [path]
    return files


def _read_image_options(path: Path, invert: bool) -> tuple[tuple[int, int], "Background | None"]:
    """Read a record's image shape, and the fill that gives transparent pixels their trained value.

    This needs no PyTorch, so a bad image file is reported without delay.
    """
    record = read_json_object(path) or {}
    try:
        height, width = record["data"]["image_shape"]
        background = (record.get("load_arguments") or {}).get("background")
    except (AttributeError, KeyError, TypeError, ValueError):
        raise RunError(f"{path} is damaged, or of a newer format: it has no image_shape") from None
    if background is None:
        return (height, width), None
    return (height, width), "white" if (background == "white") != invert else "black"


def _prepare_images(
    run: "Run",
    files: Sequence[str],
    images: "NDArray[np.float32]",
    correction: "Correction",
    *,
    check: bool,
) -> "NDArray[np.float32]":
    """Apply `correction`. With `check`, refuse images that remain unlike the training images."""
    from lightloom import challenge

    statistics = challenge.find_pixel_statistics(run)
    if statistics is None:
        if correction.auto_contrast:
            raise RunError(
                "--auto-contrast needs the training images' range, but this run does not record "
                f"it, and its data ({run.record.data.source}) are missing or have changed"
            )
        return 1 - images if correction.invert else images

    inputs = statistics.correct_images(images, *correction)
    is_mismatch = statistics.find_mismatches(inputs)
    if not (check and is_mismatch.any()):
        return inputs
    needed = statistics.find_correction(images[is_mismatch])
    if needed is None and run.record.pixel_statistics is None:
        return inputs  # An older run refuses only what an option corrects.

    count = int(is_mismatch.sum())
    subject = files[int(is_mismatch.argmax())]
    if count > 1:
        subject += f" and {count - 1:,} more of the {len(files):,} images"
    advice = _format_advice(correction, needed)
    if needed is not None and count < len(files) and needed.invert != correction.invert:
        advice += " (in a separate command, if the other images differ)"
    raise RunError(
        f"{subject}: {statistics.describe_difference(inputs[is_mismatch])}; {advice}, "
        "or use --no-pixel-check to classify them as they are"
    )


def _format_advice(applied: "Correction", needed: "Correction | None") -> str:
    steps = []
    if needed is not None and needed.invert != applied.invert:
        steps.append("add --invert" if needed.invert else "omit --invert")
    if needed is not None and needed.auto_contrast != applied.auto_contrast:
        steps.append(
            "add --auto-contrast or the value of white as --pixel-max"
            if needed.auto_contrast
            else "omit --auto-contrast"
        )
    return " and ".join(steps) or "try --invert, --pixel-max or --auto-contrast"
