"""Parsing and formatting the `name=value` arguments of `--set`, `--noise`, `--grid` and others."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from lightloom._errors import RunError

if TYPE_CHECKING:
    from pydantic import BaseModel

_OUTER_COMMA = re.compile(r",(?![^\[(]*[\])])")
_NUMBER = r"\s*([-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?)\s*"
_RANGE = re.compile(rf"{_NUMBER}:{_NUMBER}(?::(?:\s*(log)|{_NUMBER}))?", re.IGNORECASE)


def parse_assignments(option: str, assignments: Iterable[str] | None) -> dict[str, str]:
    """Split each `name=value` that was given to `option`. Hyphens in names become underscores."""
    texts: dict[str, str] = {}
    for assignment in assignments or ():
        name, separator, text = (part.strip() for part in assignment.partition("="))
        if not (name and separator):
            raise RunError(f"{option} takes name=value, got {assignment!r}")
        name = name.replace("-", "_")
        if name in texts:
            raise RunError(f"{option}: {name} is given twice")
        texts[name] = text
    return texts


def parse_settings(settings: "BaseModel", texts: Mapping[str, str]) -> dict[str, object]:
    """Convert each text to its field's type. The text of an unknown name is left as it is."""
    from pydantic import TypeAdapter

    fields = type(settings).model_fields
    values: dict[str, object] = dict(texts)
    for name in texts.keys() & fields.keys():
        annotation: Any = fields[name].annotation
        values[name] = parse_value(texts[name], TypeAdapter(annotation).validate_python)
    return values


def parse_value(text: str, validate: Callable[[object], object]) -> object:
    """Read `text` as a string, a literal or a list: the first for which `validate` does not raise.

    If it raises `ValueError` for all three, return the one that gives the clearest error.
    """
    items = [_parse_literal(item.strip()) for item in text.strip("[]()").split(",") if item.strip()]
    for candidate in (text, _parse_literal(text), items):
        with suppress(ValueError):
            validate(candidate)
            return candidate
    return items if len(items) > 1 else text


def format_value(value: object) -> str:
    """Return the text that `parse_value` reads back as `value`."""
    if isinstance(value, str):
        return value
    text = json.dumps(value, separators=(",", ":"))
    is_flat_list = isinstance(value, list) and value and text.count("[") == 1
    return text[1:-1] if is_flat_list else text


def split_values(text: str) -> list[str]:
    """Split a list of values at the commas that are outside brackets."""
    return [item.strip() for item in _OUTER_COMMA.split(text) if item.strip()]


def parse_range(text: str) -> tuple[float, float, bool, float | None] | None:
    """Read `LOW:HIGH`, `LOW:HIGH:log` or `LOW:HIGH:STEP` as (low, high, log, step), else None."""
    match = _RANGE.fullmatch(text)
    if match is None:
        return None
    low, high, log, step = match.groups()
    return float(low), float(high), log is not None, None if step is None else float(step)


def _parse_literal(text: str) -> object:
    if text.lower() == "none":
        return None
    try:
        value = json.loads(text)
    except ValueError:
        return text
    # Pydantic accepts the string "true" for a bool but not for a number, unlike True itself.
    return text if isinstance(value, bool) else value
