"""`lightloom challenge`."""

import math
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from lightloom._errors import RunError, escape_controls
from lightloom._experiment_io import (
    ExperimentKind,
    check_execution_options,
    check_experiment_directory,
)
from lightloom._progress import ProgressDisplay
from lightloom.cli import _options as options
from lightloom.cli._errors import exit_on_error, print_error
from lightloom.cli._imports import configure_torch_import

if TYPE_CHECKING:
    from lightloom.challenge import Failure, RunRecord

Processes = Annotated[
    int | None, Option(min=1, metavar="N", help="Runs at a time. Default: one for each core.")
]
Scheduler = Annotated[
    str | None,
    Option(metavar="ADDRESS", help="Run on the Dask cluster at tcp://HOST:PORT, not locally."),
]
Out = Annotated[
    Path | None,
    Option(
        help="Directory for the runs and the report. Pass it again to resume. Default: a new one."
    ),
]
_Quick = Annotated[
    bool, Option("--quick", help="Fewer epochs, smaller networks, one seed, no download.")
]
_Methods = Annotated[
    list[str] | None,
    Option("--method", metavar="NAME", help="Run this method. Repeatable. Default: all."),
]
_Seeds = Annotated[
    int | None,
    Option(min=1, max=1000, metavar="N", help="Runs of each model. Default: 5; fewer if slow."),
]
_Target = Annotated[
    float,
    Option(min=0.01, max=1, metavar="FRACTION", help="The accuracy to which convergence is timed."),
]
_Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace runs in --out that have other data or settings.")
]


def challenge(
    data: options.Data = None,
    image_size: options.ImageSize = None,
    pixel_max: options.PixelMax = None,
    classes: options.Classes = None,
    background: options.Background = None,
    ignore_columns: options.IgnoreColumns = None,
    preset: options.Preset = None,
    quick: _Quick = False,
    methods: _Methods = None,
    seeds: _Seeds = None,
    target: _Target = 0.8,
    processes: Processes = None,
    scheduler: Scheduler = None,
    device: options.Device = "cpu",
    out: Out = None,
    overwrite: _Overwrite = False,
) -> None:
    """Train all methods and their baselines, and write a report."""
    load_arguments = options.parse_data_options(
        image_size=image_size,
        pixel_max=pixel_max,
        classes=classes,
        background=background,
        ignore_columns=ignore_columns,
    )
    if math.isnan(target):  # It passes the option's range check.
        raise typer.BadParameter("expected a fraction, got nan", param_hint="'--target'")
    from lightloom.cli._catalog import load_catalog
    from lightloom.cli._validation import check_method
    from lightloom.data import DataError, load_dataset

    with exit_on_error(DataError, RunError):
        method_names = list(dict.fromkeys(methods or load_catalog()["methods"]))
        for name in method_names:
            check_method(name, preset)
        check_experiment_options("challenge", out, overwrite, processes, scheduler, device)
        dataset = load_dataset(data, **load_arguments)
        with configure_torch_import():
            from lightloom.challenge import run_challenge

        with ProgressDisplay() as display:
            progress = _ChallengeProgress(display)
            result = run_challenge(
                dataset,
                out,
                method_names,
                preset=preset,
                quick=quick,
                seeds=seeds,
                processes=processes,
                scheduler=scheduler,
                device=device,
                overwrite=overwrite,
                on_start=progress.show_start,
                on_run=progress.show_run,
                on_note=display.print,
            )
        from lightloom.report.challenge import format_summary, write_report

        report_path = write_report(result, target)

    for line in (*format_summary(result), f"Report: {report_path}"):
        typer.echo(escape_controls(line))
    for failure in result.failures:
        print_error(f"{failure.name}, seed {failure.seed}: {failure.reason}")
    if result.failures:
        raise typer.Exit(1)


def check_experiment_options(
    kind: ExperimentKind,
    out: Path | None,
    overwrite: bool,
    processes: int | None,
    scheduler: str | None,
    device: str,
) -> None:
    """Check the options that `challenge` and `sweep` share, without importing PyTorch."""
    from lightloom.cli._validation import check_device

    if scheduler is None:  # A cluster's workers may have devices that this machine lacks.
        check_device(device)
    check_execution_options(processes, scheduler)
    check_experiment_directory(kind, out, overwrite)


def format_resume_hint(directory: Path) -> str:
    return f"If stopped, resume with --out {shlex.quote(str(directory))}"


@dataclass(frozen=True)
class _ChallengeProgress:
    display: ProgressDisplay

    def show_start(self, directory: Path, finished_count: int, pending_count: int) -> None:
        counts = f"{pending_count} runs to train, {finished_count} finished"
        self.display.print(f"{counts}. {format_resume_hint(directory)}")
        self.display.start("run", pending_count)

    def show_run(self, run: "RunRecord | Failure") -> None:
        from lightloom.challenge import Failure

        status = "FAILED" if isinstance(run, Failure) else f"test accuracy {run.accuracy:.2%}"
        self.display.advance(f"{run.name}, seed {run.seed}  {status}")
