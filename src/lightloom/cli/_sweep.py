"""`lightloom sweep`."""

import math
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

import typer
from typer import Argument, Option

from lightloom._errors import RunError, escape_controls
from lightloom._progress import ProgressDisplay
from lightloom._sweep_checks import (
    check_noise_prefix,
    check_run_count,
    check_sweep_counts,
    check_sweep_structure,
)
from lightloom.cli import _options as options
from lightloom.cli._assignments import (
    format_value,
    parse_assignments,
    parse_range,
    parse_settings,
    split_values,
)
from lightloom.cli._challenge import (
    Out,
    Processes,
    Scheduler,
    check_experiment_options,
    format_resume_hint,
)
from lightloom.cli._errors import exit_on_error, print_error
from lightloom.cli._imports import configure_torch_import

if TYPE_CHECKING:
    from lightloom.challenge import Measurement, Range, Sweep, SweepResult

_MAX_PRINTED_FAILURES = 10

_Method = Annotated[str | None, Argument(help="The method to sweep, such as qnn.")]
_Grid = Annotated[
    list[str] | None,
    Option(
        metavar="NAME=A,B,...",
        help="Values of a setting; or of noise.shots, noise.g2 and so on, which a trained model is "
        "only scored under. Repeatable: every combination is run.",
    ),
]
_Search = Annotated[
    list[str] | None,
    Option(
        metavar="NAME=RANGE",
        help="Search LOW:HIGH, LOW:HIGH:log, LOW:HIGH:STEP or A,B,... Repeatable.",
    ),
]
_Trials = Annotated[
    int | None, Option(metavar="N", help="Points that a search tries. Default: 30.")
]
_Ablation = Annotated[str | None, Option(metavar="NAME", help="Start from a predefined sweep.")]
_List = Annotated[bool, Option("--list", help="List the predefined sweeps.")]
_Controls = Annotated[
    list[str] | None,
    Option("--control", metavar="NAME", help="Sweep this classical baseline too. Repeatable."),
]
_Seeds = Annotated[int | None, Option(metavar="N", help="Runs at each point. Default: 3.")]
_OnTest = Annotated[
    bool | None,
    Option(
        "--on-test/--held-out",
        help="Score a grid on the test images, and select nothing; or on a sixth of the training "
        "images, which is the default except for ablations.",
        show_default=False,
    ),
]
_Epochs = Annotated[int | None, Option(min=0, metavar="N", help="Short for --set epochs=N.")]
_SearchSeed = Annotated[int | None, Option(metavar="N", help="Seeds the search. Default: 0.")]
_AtOnce = Annotated[
    int | None, Option(metavar="N", help="Trials that may run together. Default: 4.")
]
_Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace the report of another sweep in --out.")
]


def sweep(
    method: _Method = None,
    grid: _Grid = None,
    search: _Search = None,
    trials: _Trials = None,
    ablation: _Ablation = None,
    list_ablations: _List = False,
    controls: _Controls = None,
    seeds: _Seeds = None,
    on_test: _OnTest = None,
    data: options.Data = None,
    image_size: options.ImageSize = None,
    pixel_max: options.PixelMax = None,
    classes: options.Classes = None,
    background: options.Background = None,
    ignore_columns: options.IgnoreColumns = None,
    preset: options.Preset = None,
    epochs: _Epochs = None,
    assignments: options.Assignments = None,
    search_seed: _SearchSeed = None,
    at_once: _AtOnce = None,
    processes: Processes = None,
    scheduler: Scheduler = None,
    device: options.Device = "cpu",
    out: Out = None,
    overwrite: _Overwrite = False,
) -> None:
    """Train a method over a grid or a search of hyperparameters, and plot the result."""
    load_arguments = options.parse_data_options(
        image_size=image_size,
        pixel_max=pixel_max,
        classes=classes,
        background=background,
        ignore_columns=ignore_columns,
    )
    if list_ablations:
        with exit_on_error(RunError):
            typer.echo("\n".join(_format_ablations(method)))
        return
    if method is None:
        raise typer.BadParameter("name a method, or pass --list", param_hint="METHOD")
    from lightloom.data import DataError, load_dataset

    with exit_on_error(DataError, RunError):
        epoch_assignments = [] if epochs is None else [f"epochs={epochs}"]
        sweep_options = SweepOptions.parse(
            method,
            ablation,
            controls or [],
            [*(assignments or []), *epoch_assignments],
            grid or [],
            search or [],
            preset=preset,
            seeds=seeds,
            on_test=on_test,
            trials=trials,
            search_seed=search_seed,
            at_once=at_once,
        )
        sweep_options.check()
        check_experiment_options("sweep", out, overwrite, processes, scheduler, device)
        dataset = load_dataset(data, **load_arguments)
        with configure_torch_import():
            from lightloom.challenge import run_sweep
            from lightloom.report.sweep import format_summary, write_report

        with ProgressDisplay() as display:
            definition = sweep_options.build_sweep()
            progress = _SweepProgress(display, "test" if definition.on_test else "validation")
            result = run_sweep(
                definition,
                dataset,
                out,
                processes=processes,
                scheduler=scheduler,
                device=device,
                overwrite=overwrite,
                on_start=progress.show_start,
                on_run=progress.show_measurement,
                on_note=display.print,
            )
        report_path = write_report(result)

    data_options = {
        "--data": data,
        "--image-size": image_size,
        "--pixel-max": pixel_max,
        "--classes": classes,
        "--background": load_arguments.get("background"),
        "--ignore-columns": ignore_columns,
    }
    commands = _format_train_commands(result, data_options)
    for line in (*format_summary(result), f"Report: {report_path}", *commands):
        typer.echo(escape_controls(line))
    _exit_on_failures(result)


@dataclass(frozen=True)
class SweepOptions:
    """The options that define a sweep. The mappings hold each name's unparsed text."""

    method: str
    ablation: str | None
    controls: Sequence[str]
    settings: Mapping[str, str]
    grid: Mapping[str, str]
    search: Mapping[str, str]
    fields: Mapping[str, Any]
    """The other fields of `Sweep` that were given."""

    @classmethod
    def parse(
        cls,
        method: str,
        ablation: str | None = None,
        controls: Sequence[str] = (),
        settings: Sequence[str] = (),
        grid: Sequence[str] = (),
        search: Sequence[str] = (),
        **fields: Any,
    ) -> Self:
        return cls(
            method,
            ablation,
            controls,
            parse_assignments("--set", settings),
            parse_assignments("--grid", grid),
            parse_assignments("--search", search),
            {name: value for name, value in fields.items() if value is not None},
        )

    def check(self) -> None:
        """Refuse what can be refused without importing PyTorch."""
        from lightloom.cli._catalog import load_catalog
        from lightloom.cli._validation import check_method, check_name

        schemas = check_method(self.method, self.fields.get("preset"))
        entry = load_catalog()["methods"][self.method]
        check_name("ablation", self.ablation, entry["ablations"])
        # An ablation brings baselines of its own.
        for control in [*self.controls, *(entry["controls"] if self.ablation else ())]:
            schemas = {**check_method(self.method, control=control), **schemas}
        check_sweep_counts(self.fields)
        self._check_values(schemas)
        if self.ablation is None:
            on_test = self.fields.get("on_test", False)
            check_sweep_structure(self.settings, self.grid, self.search, on_test)
            grid_size = math.prod(len(split_values(text)) for text in self.grid.values())
            check_run_count(grid_size * self.fields.get("seeds", 1))
            self._check_search_options(bool(self.search))

    def build_sweep(self) -> "Sweep":
        """Return the sweep. A name on the command line replaces that name in the ablation."""
        from lightloom.challenge import Sweep, find_ablation, find_method

        if self.ablation is None:
            base = Sweep(find_method(self.method))
        else:
            base = find_ablation(self.method, self.ablation)
        base = replace(base, controls=[*base.controls, *self.controls], **self.fields)
        settings = {name: _parse_value(base, name, text) for name, text in self.settings.items()}
        grid = {name: _parse_values(base, name, text) for name, text in self.grid.items()}
        search = {name: _parse_domain(base, name, text) for name, text in self.search.items()}
        definition = replace(
            base,
            settings=self._merge_values(base.settings, settings),
            grid=self._merge_values(base.grid, grid),
            search=self._merge_values(base.search, search),
            points=[values for point in base.points if (values := self._merge_values(point, {}))],
        )
        self._check_search_options(bool(definition.search))
        return definition

    def _merge_values(self, base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
        """Apply `changes` in place, and drop the names that another option takes over."""
        moved_names = {*self.settings, *self.grid, *self.search} - changes.keys()
        return {
            name: value for name, value in {**base, **changes}.items() if name not in moved_names
        }

    def _check_search_options(self, is_search: bool) -> None:
        for name in ("trials", "search_seed", "at_once"):
            if name in self.fields and not is_search:
                raise RunError(f"--{name.replace('_', '-')} goes with --search")

    def _check_values(self, schemas: Mapping[str, Any]) -> None:
        from lightloom.cli._catalog import load_catalog
        from lightloom.cli._validation import check_settings

        value_texts = list(self.settings.items())
        for name, text in self.grid.items():
            if parse_range(text):
                raise RunError(
                    f"--grid takes a list, got '{name}={text}'; a range goes with --search"
                )
        for name, text in [*self.grid.items(), *self.search.items()]:
            items = text.split(":")[:2] if parse_range(text) else split_values(text)
            value_texts += [(name, item.strip()) for item in items or [text]]
        noise_schemas = load_catalog()["sweep_noise"]
        all_schemas = {**schemas, **noise_schemas}
        for name, text in value_texts:
            check_noise_prefix(name, all_schemas, self.method)
            check_settings(all_schemas, {name: text})


def _parse_domain(definition: "Sweep", name: str, text: str) -> "Range | list[object]":
    from lightloom.challenge import Range

    bounds = parse_range(text)
    return _parse_values(definition, name, text) if bounds is None else Range(*bounds)


def _parse_values(definition: "Sweep", name: str, text: str) -> list[object]:
    return [_parse_value(definition, name, item) for item in split_values(text)]


def _parse_value(definition: "Sweep", name: str, text: str) -> object:
    """Convert `text` to the type that the first model with this setting gives it."""
    from lightloom.challenge import NOISE_PREFIX, NoiseSettings

    for control in (None, *definition.controls):
        settings = definition.method.plan(definition.preset, control).settings
        if name in type(settings).model_fields:
            return parse_settings(settings, {name: text})[name]
    name = name.removeprefix(NOISE_PREFIX)
    return parse_settings(NoiseSettings(), {name: text})[name]


@dataclass(frozen=True)
class _SweepProgress:
    display: ProgressDisplay
    split_name: str

    def show_start(self, directory: Path, measurement_count: int) -> None:
        self.display.print(f"Runs: {measurement_count:,}. {format_resume_hint(directory)}")
        self.display.start("run", measurement_count)

    def show_measurement(self, measurement: "Measurement") -> None:
        from lightloom.report.sweep import format_assignments

        point = format_assignments(measurement.name, measurement.values)
        status = "FAILED"
        if measurement.accuracy is not None:
            status = f"{self.split_name} accuracy {measurement.accuracy:.2%}"
        self.display.advance(f"{point}, seed {measurement.seed}  {status}")


def _format_ablations(method: str | None) -> list[str]:
    """Return a line for each predefined sweep of `method`, or of all methods."""
    from lightloom.cli._validation import check_method

    if method is not None:
        check_method(method)
    with configure_torch_import():
        from lightloom.challenge import ABLATIONS

    lines = [
        f"{f'{method_name} --ablation {name}':<39}{ablation.summary}"
        for method_name, ablations in ABLATIONS.items()
        if method in (None, method_name)
        for name, ablation in ablations.items()
    ]
    return lines or [f"{method} has no predefined sweep"]


def _format_train_commands(
    result: "SweepResult", data_options: Mapping[str, object]
) -> Iterator[str]:
    """Yield the `lightloom train` command of each model's highest mean, with the method's last."""
    controls = (*dict.fromkeys(result.sweep.controls), None)
    points = [point for control in controls if (point := result.best(control))]
    if points:
        yield "To train the settings with the highest mean on all training images, and test them:"
    for point in points:
        train_options = {**data_options, "--preset": result.preset, "--control": point.control}
        arguments = ["lightloom", "train", result.sweep.method.name]
        for option, value in train_options.items():
            if value is not None:
                arguments += [option, str(value)]
        for name, value in point.settings.items():
            arguments += ["--set", f"{name}={format_value(value)}"]
        yield shlex.join(arguments)


def _exit_on_failures(result: "SweepResult") -> None:
    from lightloom.report.sweep import describe_point

    failed_points = [point for point in result.points if point.failure]
    for point in failed_points[:_MAX_PRINTED_FAILURES]:
        print_error(f"{describe_point(result, point)}: {point.failure}")
    if (remaining_count := len(failed_points) - _MAX_PRINTED_FAILURES) > 0:
        print_error(f"{remaining_count:,} more points failed: see the report")
    if failed_points:
        raise typer.Exit(1)
