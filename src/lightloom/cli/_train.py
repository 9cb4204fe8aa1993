"""`lightloom train`."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from lightloom._errors import RunError, escape_controls
from lightloom._io import CHECKPOINT, RUN_FILES, check_output_directory
from lightloom._limits import MAX_SEED
from lightloom._progress import ProgressDisplay
from lightloom.cli import _options as options
from lightloom.cli._assignments import parse_assignments, parse_settings
from lightloom.cli._errors import exit_on_error
from lightloom.cli._imports import configure_torch_import
from lightloom.cli._validation import check_device, check_method, check_settings

if TYPE_CHECKING:
    from lightloom.challenge import Epoch, Plan, RunRecord
    from lightloom.data import Dataset


def train(
    method: Annotated[
        str, Argument(help="The method to train, such as qnn. `lightloom methods` lists them.")
    ],
    data: options.Data = None,
    image_size: options.ImageSize = None,
    pixel_max: options.PixelMax = None,
    classes: options.Classes = None,
    background: options.Background = None,
    ignore_columns: options.IgnoreColumns = None,
    preset: options.Preset = None,
    seed: Annotated[
        int,
        Option(
            min=0,
            max=MAX_SEED,
            metavar="N",
            help="Seeds the initial weights and the batch order.",
        ),
    ] = 0,
    epochs: Annotated[
        int | None,
        Option(min=0, metavar="N", help="Passes over the training images. Default: the preset's."),
    ] = None,
    assignments: options.Assignments = None,
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="The run's directory. Default: a new one under ./runs."),
    ] = None,
    control: Annotated[
        str | None,
        Option(metavar="NAME", help="Train one of the method's classical baselines instead."),
    ] = None,
    device: options.Device = "cpu",
    overwrite: options.Overwrite = False,
) -> None:
    """Train one model, score it and save it. The same command resumes an interrupted run."""
    load_arguments = options.parse_data_options(
        image_size=image_size,
        pixel_max=pixel_max,
        classes=classes,
        background=background,
        ignore_columns=ignore_columns,
    )
    with exit_on_error(RunError):
        epochs_assignment = [] if epochs is None else [f"epochs={epochs}"]
        setting_texts = parse_assignments("--set", (assignments or []) + epochs_assignment)
        check_settings(check_method(method, preset, control), setting_texts)
        check_device(device)
        check_output_directory("train", out, RUN_FILES, overwrite=overwrite)

    from lightloom.data import DataError, load_dataset

    with exit_on_error(DataError, RunError):
        # Before the output directory exists, which could otherwise be taken for a class of images.
        dataset = load_dataset(data, **load_arguments)
        with configure_torch_import():
            from lightloom import challenge

        plan = challenge.find_method(method).plan(preset, control)
        plan = plan.changed(**parse_settings(plan.settings, setting_texts))
        out = out or challenge.find_interrupted_run(plan, dataset, seed=seed, device=device)
        with challenge.run_folder(plan.name, out, overwrite=overwrite) as directory:
            record = _train_and_save(plan, dataset, seed, device, directory, overwrite)

    for line in _format_summary(plan, record, directory):
        typer.echo(escape_controls(line))


def _train_and_save(
    plan: "Plan", dataset: "Dataset", seed: int, device: str, directory: Path, overwrite: bool
) -> "RunRecord":
    from lightloom import challenge

    try:
        with ProgressDisplay() as display:
            run = challenge.train(
                plan,
                dataset,
                seed=seed,
                device=device,
                checkpoint_directory=directory,
                overwrite=overwrite,
                on_start=partial(_show_start, display, plan, dataset, directory),
                on_epoch=partial(_show_epoch, display),
            )
        challenge.save_run(run, directory, overwrite=overwrite)
    except KeyboardInterrupt:
        if (directory / CHECKPOINT).exists():
            message = f"Interrupted. The same command resumes from the checkpoint in {directory}"
            typer.echo(escape_controls(message), err=True)
        raise
    return run.record


def _show_start(
    display: ProgressDisplay,
    plan: "Plan",
    dataset: "Dataset",
    directory: Path,
    completed_epochs: int | None,
) -> None:
    height, width = dataset.image_shape
    count = min(len(dataset.train), plan.settings.train_images or len(dataset.train))
    display.print(
        f"Training {plan.name} on {count:,} images of {height}x{width} from {dataset.source}"
    )
    if completed_epochs is not None:
        stage = f"after epoch {completed_epochs}" if completed_epochs else "before the first epoch"
        display.print(f"Resuming from the checkpoint in {directory}, {stage}")
    display.start("epoch", plan.settings.epochs, completed_epochs or 0)


def _show_epoch(display: ProgressDisplay, epoch: "Epoch") -> None:
    status = f"training loss {epoch.train_loss:.4f}  test accuracy {epoch.accuracy:.2%}"
    display.update(epoch.epoch, status)


def _format_summary(plan: "Plan", record: "RunRecord", directory: Path) -> list[str]:
    lines = [
        f"{plan.name} ({plan.preset}, seed {record.seed}): {record.accuracy:.2%} of "
        f"{record.scored_image_count:,} test images, {record.parameters:,} parameters, "
        f"trained in {record.train_seconds:.1f} s"
    ]
    if record.excluded_test_indices:
        count = len(record.excluded_test_indices)
        lines.append(f"Not scored: {count:,} more test images, which are copies of training images")
    if record.history and plan.settings.keep == "best":
        kept = record.history[record.kept_epoch - 1]
        lines.append(f"Kept the weights with the best training accuracy, {kept.train_accuracy:.2%}")
    if remark := plan.settings.remark():
        lines.append(f"Note: {remark}")
    return [*lines, f"Saved in {directory}"]
