"""The exception of runs, and helpers for one-line error messages."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


class RunError(ValueError):
    """A run cannot be set up, finished, saved or loaded, for a reason that its user can fix.

    The command line prints its message as one line, without a traceback.

    Example:
        >>> from lightloom.challenge import RunError, find_method
        >>> try:
        ...     find_method("qqn")
        ... except RunError as error:
        ...     print(error)
        unknown method 'qqn'; known methods: ...
    """


def get_by_name[T](kind: str, name: str, known: Mapping[str, T]) -> T:
    """Return `known[name]`, or raise a `RunError` that lists the known names of this `kind`."""
    if name not in known:
        raise RunError(f"unknown {kind} {name!r}; known {kind}s: {', '.join(known) or 'none'}")
    return known[name]


def format_validation_error(error: "ValidationError") -> str:
    """Return the location and message of Pydantic's first error, on one line."""
    first = error.errors()[0]
    location = ".".join(map(str, first["loc"]))
    message = first["msg"].removeprefix("Value error, ")
    return f"{location}: {message}" if location else f"({message})"


def escape_controls(text: str) -> str:
    """Escape line breaks and terminal control codes, which paths and labels can contain."""
    return "".join(
        character if character.isprintable() else ascii(character)[1:-1] for character in text
    )
