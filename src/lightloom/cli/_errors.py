"""Reporting bad input in one line, without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager

import typer

from lightloom._errors import escape_controls


def print_error(message: str) -> None:
    typer.echo(f"error: {escape_controls(message)}", err=True)


@contextmanager
def exit_on_error(*error_types: type[Exception]) -> Iterator[None]:
    """Print an error of one of these types, or a `MemoryError`, and exit with status 1."""
    handled_types: tuple[type[Exception], ...] = (*error_types, MemoryError)
    try:
        yield
    except handled_types as error:
        print_error(str(error) or "out of memory")
        raise typer.Exit(1) from None
