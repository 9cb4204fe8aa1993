"""`lightloom methods`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args, get_origin

import typer
from typer import Argument

from lightloom._errors import RunError
from lightloom.cli._assignments import format_value
from lightloom.cli._errors import exit_on_error
from lightloom.cli._imports import configure_torch_import
from lightloom.cli._validation import check_method

if TYPE_CHECKING:
    from lightloom.challenge import Method


def methods(
    name: Annotated[
        str | None, Argument(help="Show only this method, and its baselines' settings.")
    ] = None,
) -> None:
    """List the methods, with their presets, baselines and settings."""
    if name is not None:
        with exit_on_error(RunError):
            check_method(name)
    with configure_torch_import():
        from lightloom import challenge

    if name is None:
        sections = dict(challenge.METHODS)
    else:
        method = challenge.find_method(name)
        controls = {f"{name} --control {control.name}": control for control in method.controls}
        sections = {name: method, **controls}
    typer.echo("\n\n".join("\n".join(_describe_method(*item)) for item in sections.items()))


def _describe_method(title: str, method: "Method[Any]") -> Iterator[str]:
    yield f"{title}: {method.summary}" if method.summary else title
    yield f"  presets:  {', '.join(method.presets)}"
    if method.controls:
        yield f"  controls: {', '.join(control.name for control in method.controls)}"
    yield "  settings:"
    presets = {name: settings.model_dump(mode="json") for name, settings in method.presets.items()}
    for name, field in type(method.plan().settings).model_fields.items():
        texts = {preset: format_value(values[name]) for preset, values in presets.items()}
        default = next(iter(texts.values()))
        notes = [f"{preset}: {text}" for preset, text in texts.items() if text != default]
        if get_origin(field.annotation) is Literal:
            notes.append(f"one of {', '.join(map(format_value, get_args(field.annotation)))}")
        yield f"    {name}={default}" + (f"  ({'; '.join(notes)})" if notes else "")
