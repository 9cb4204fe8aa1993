"""`lightloom images`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from lightloom._errors import RunError, escape_controls
from lightloom._io import RESULT, check_output_directory, open_output_directory, write_files
from lightloom._limits import MAX_SEED
from lightloom._progress import ProgressDisplay
from lightloom.cli import _options as options
from lightloom.cli._errors import exit_on_error
from lightloom.cli._imports import configure_torch_import
from lightloom.cli._validation import check_device


def images(
    data: options.Data = None,
    image_size: options.ImageSize = None,
    pixel_max: options.PixelMax = None,
    background: options.Background = None,
    ignore_columns: options.IgnoreColumns = None,
    side: Annotated[
        int,
        Option(
            min=1,
            max=64,
            metavar="N",
            help="Encode the images at N x N pixels, averaging over areas.",
        ),
    ] = 16,
    bond: Annotated[
        int, Option(min=1, max=64, metavar="N", help="TNR's bond dimension in the tables.")
    ] = 6,
    pairs: Annotated[
        int, Option(min=1, metavar="N", help="Set the first class against each of the next N.")
    ] = 9,
    seed: Annotated[
        int,
        Option(min=0, max=MAX_SEED, metavar="N", help="Seeds the samples and the shots."),
    ] = 0,
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="The report's directory. Default: a new one under ./runs."),
    ] = None,
    device: options.Device = "cpu",
    overwrite: options.Overwrite = False,
) -> None:
    """Compare quantum image kernels with classical ones."""
    load_arguments = options.parse_data_options(
        image_size=image_size,
        pixel_max=pixel_max,
        background=background,
        ignore_columns=ignore_columns,
    )
    with exit_on_error(RunError):
        check_device(device)
        check_output_directory("images", out, [RESULT], overwrite=overwrite)

    from lightloom.data import DataError, load_dataset

    with exit_on_error(DataError, RunError):
        # Before the output directory exists, which could otherwise be taken for a class of images.
        dataset = load_dataset(data, **load_arguments)
        with configure_torch_import():
            from lightloom.images.study import run_study
            from lightloom.report.images import FILES, PAGE, build_study_files, format_accuracy

        with (
            open_output_directory("images", out, FILES, overwrite=overwrite) as directory,
            ProgressDisplay() as display,
        ):
            study = run_study(
                dataset,
                side=side,
                bond=bond,
                pairs=pairs,
                seed=seed,
                device=device,
                on_step=display.print,
            )
            write_files(directory, build_study_files(study, dataset), overwrite=overwrite)

    typer.echo(f"{'Accuracy, %':<12}{'C = 1':>13}{'Tuned C':>13}")
    for name, scores in study.findings.kernels.items():
        typer.echo(
            f"{name:<12}{format_accuracy(scores.fixed):>13}{format_accuracy(scores.tuned):>13}"
        )
    typer.echo(f"Report: {escape_controls(str(directory / PAGE))}")
