"""`lightloom score`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from lightloom._errors import RunError, escape_controls
from lightloom._io import check_run_directory, expand_path
from lightloom._limits import MAX_SEED, MAX_SHOTS
from lightloom.cli import _options as options
from lightloom.cli._assignments import parse_assignments
from lightloom.cli._catalog import load_catalog
from lightloom.cli._errors import exit_on_error
from lightloom.cli._imports import configure_torch_import
from lightloom.cli._validation import check_device, check_name, check_pixel_max

if TYPE_CHECKING:
    from lightloom.challenge import Run, Score
    from lightloom.data import Dataset

_BOOLEANS = {"true": True, "false": False}


def score(
    run: options.RunDirectory,
    noise: Annotated[
        list[str] | None,
        Option(metavar="NAME=VALUE", help="An argument of ll.Noise, such as g2=0.02. Repeatable."),
    ] = None,
    shots: Annotated[
        int | None,
        Option(min=1, max=MAX_SHOTS, metavar="N", help="Shots of each circuit. Default: exact."),
    ] = None,
    data: Annotated[
        str | None,
        Option(
            metavar="NAME|PATH",
            help="Score on this data's test images, without any that the run was trained on. "
            "Default: the run's own data.",
        ),
    ] = None,
    pixel_max: Annotated[
        float | None,
        Option(metavar="N", help="The value of white in a table or array. Default: the run's."),
    ] = None,
    background: options.Background = None,
    ignore_columns: options.IgnoreColumns = None,
    no_pixel_check: options.NoPixelCheck = False,
    seed: Annotated[
        int,
        Option(min=0, max=MAX_SEED, metavar="N", help="Seeds the shots and phase errors."),
    ] = 0,
    device: options.Device = "cpu",
) -> None:
    """Score a trained model again: under noise, with finite shots or on other data."""
    overrides = options.parse_data_options(
        pixel_max=pixel_max, background=background, ignore_columns=ignore_columns
    )
    with exit_on_error(RunError):
        noise_arguments = _parse_noise(noise)
        check_device(device)
        check_run_directory(expand_path(run))
        check_pixel_max(pixel_max)

    from lightloom.data import DataError, check_source

    with exit_on_error(DataError):
        check_source(data)
    with configure_torch_import():
        import lightloom as ll
        from lightloom import challenge

    with exit_on_error(TypeError, ValueError):
        noise_model = ll.Noise(**noise_arguments) if noise_arguments else None
    with exit_on_error(DataError, RunError):
        loaded = challenge.load_run(run, device=device)
        if data is None:
            dataset = challenge.reload_dataset(loaded, overrides)
        else:
            dataset = challenge.load_other_dataset(loaded, data, overrides)
            if not no_pixel_check:
                _check_pixel_range(loaded, dataset)
        result = challenge.compute_score(
            loaded,
            dataset,
            noise=noise_model,
            shots=shots,
            seed=seed,
            noise_names=noise_arguments.keys(),
        )

    for line in _format_score(loaded.record.name, result):
        typer.echo(escape_controls(line))


def _parse_noise(assignments: list[str] | None) -> dict[str, Any]:
    """Parse each value as a number, true or false, or a list with one for each mode."""
    arguments = {}
    for name, text in parse_assignments("--noise", assignments).items():
        check_name("noise parameter", name, load_catalog()["noise"])
        items = text.lower().split(",")
        try:
            values = [_BOOLEANS[item] if item in _BOOLEANS else float(item) for item in items]
        except ValueError:
            raise RunError(
                f"--noise takes name=value, with numbers, true or false, got '{name}={text}'"
            ) from None
        if name in load_catalog()["noise_fractions"] and not all(0 <= x <= 1 for x in values):
            raise RunError(f"--noise: {name} must be between 0 and 1, got {text}")
        arguments[name] = values if len(values) > 1 else values[0]
    return arguments


def _check_pixel_range(run: "Run", dataset: "Dataset") -> None:
    """Refuse images that would match the training images under another value of white."""
    from lightloom import challenge

    statistics = challenge.find_pixel_statistics(run)
    images = dataset.test.images
    if statistics is None or statistics.find_mismatches(images).mean() < 0.5:
        return
    correction = statistics.find_correction(images)
    if correction is not None and not correction.invert:
        raise RunError(
            f"{dataset.source}: {statistics.describe_difference(images)}; pass the value of white "
            "of a table or an array with --pixel-max, or use --no-pixel-check to score the images "
            "as they are"
        )


def _format_score(name: str, result: "Score") -> list[str]:
    summary = f"{name}: {result.accuracy:.2%} of {result.scored_count:,} test images"
    if result.recorded_accuracy is not None:
        summary += f" ({result.recorded_accuracy:.2%} when it was trained)"
    lines = [summary]
    if result.excluded_count:
        lines.append(
            f"Not scored: {result.excluded_count:,} images that are copies of training images"
        )
    if (shots := result.shot_statistics).row_count:
        lines.append(
            f"Accepted shots for each circuit evaluation: {shots.mean_accepted:,.1f} on average, "
            f"at least {shots.min_accepted:,.0f}"
        )
    return lines
