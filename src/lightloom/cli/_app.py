"""The list of commands, and the entry point."""

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from lightloom._parameters import use_flags
from lightloom.cli._challenge import challenge
from lightloom.cli._compress import compress
from lightloom.cli._errors import print_error
from lightloom.cli._evaluate import evaluate
from lightloom.cli._images import images
from lightloom.cli._methods import methods
from lightloom.cli._predict import predict
from lightloom.cli._score import score
from lightloom.cli._sweep import sweep
from lightloom.cli._train import train

_CONTEXT = {"help_option_names": ["-h", "--help"]}

# Plain help: formatting it with Rich would double the start-up time.
app = typer.Typer(rich_markup_mode=None, add_completion=False, context_settings=_CONTEXT)
for _command in (train, predict, score, challenge, sweep, methods, images, compress, evaluate):
    app.command(context_settings=_CONTEXT)(_command)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        typer.echo(f"lightloom {version('lightloom')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Show the version and exit."
        ),
    ] = False,
) -> None:
    """Photonic quantum machine learning for PyTorch."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    try:
        return _run_command(list(sys.argv[1:] if arguments is None else arguments) or ["--help"])
    except typer.TyperException as error:
        print_error(error.format_message())
        return error.exit_code


def _run_command(arguments: list[str]) -> int:
    group = typer.main.get_group(app)
    command = group.commands.get(arguments[0])
    if command is None:
        return int(group.main(arguments, "lightloom", standalone_mode=False) or 0)
    flags = {
        parameter.name: parameter.opts[0]
        for parameter in command.params
        if parameter.name and parameter.opts[0].startswith("--")
    }
    # Bypass the group: parsing its options imports Pydantic, which doubles the time of `--help`.
    with use_flags(flags):
        program = f"lightloom {arguments[0]}"
        return int(command.main(arguments[1:], program, standalone_mode=False) or 0)
