"""Parameter names in error messages: `overwrite=True` in Python, `--overwrite` in a command."""

import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

_flags: ContextVar[Mapping[str, str]] = ContextVar("flags")


def format_parameter(name: str, value: object = None) -> str:
    """Format a parameter, with `value` unless that is None, as the current caller would pass it.

    In Python this gives `pixel_max`, `overwrite=True` or `preset='paper'`. In a command that has an
    option for `name`, it gives `--pixel-max`, `--overwrite` or `--preset paper`.
    """
    flag = _flags.get({}).get(name)
    if flag is None:
        return name if value is None else f"{name}={value!r}"
    return flag if value is None or value is True else f"{flag} {shlex.quote(str(value))}"


@contextmanager
def use_flags(flags: Mapping[str, str]) -> Iterator[None]:
    """Make `format_parameter` print these command-line flags, keyed by parameter name."""
    token = _flags.set(flags)
    try:
        yield
    finally:
        _flags.reset(token)
