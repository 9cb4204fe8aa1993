"""Argument validation. Each error names the parameter, the expected value and the actual value."""

import math
import numbers
import operator
from typing import Any

import numpy as np
import torch


def check_integer(name: str, value: Any, minimum: int = 0, maximum: int | None = None) -> int:
    """Return `value` as an int in the closed range from `minimum` to `maximum`."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None
    if number < minimum or (maximum is not None and number > maximum):
        expected = f"at least {minimum}" if maximum is None else f"between {minimum} and {maximum}"
        raise ValueError(f"{name} must be {expected}, got {number}")
    return number


def check_integers(name: str, values: Any, maximum: int | None = None) -> tuple[int, ...]:
    """Return an ordered container of non-negative integers as a tuple."""
    # The usual case needs no name for each item. Under `torch.compile` an int may be symbolic,
    # and only `check_integer` makes it a constant.
    if type(values) in (list, tuple) and maximum is None and not torch.compiler.is_compiling():
        for value in values:
            if type(value) is not int or value < 0:
                break
        else:
            return tuple(values)
    items = values.tolist() if isinstance(values, torch.Tensor | np.ndarray) else values
    if isinstance(items, str | dict | set) or not hasattr(items, "__iter__"):
        raise TypeError(f"{name} must be a sequence of integers, got {values!r}")
    try:
        return tuple(
            check_integer(f"{name}[{index}]", item, 0, maximum) for index, item in enumerate(items)
        )
    except TypeError:
        if not is_perceval_object(values):
            raise
    raise TypeError(f"{name} must be a sequence of integers, got {format_type(values)}")


def check_finite(name: str, value: Any, expected: str = "a number") -> float:
    """Return `value` as a finite float. `expected` describes the accepted types in the error."""
    is_scalar_array = isinstance(value, torch.Tensor | np.ndarray) and value.ndim == 0
    if is_scalar_array and not getattr(value, "requires_grad", False):
        value = value.item()
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be {expected}, got {value!r}")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, got {value}")
    return float(value)


def check_choice(name: str, value: Any, choices: Any) -> None:
    """Raise `ValueError` unless `value` is in `choices`."""
    if value not in tuple(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_range(name: str, value: Any, minimum: float, maximum: float) -> float:
    """Return `value` as a float in the closed range from `minimum` to `maximum`."""
    number = check_finite(name, value)
    if not minimum <= number <= maximum:
        raise ValueError(f"{name} must be between {minimum:g} and {maximum:g}, got {number}")
    return number


def get_type_name(value: Any) -> str:
    """Return the name of the type of `value`, with its module unless it is built in."""
    kind = type(value)
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")


def is_perceval_object(value: Any) -> bool:
    """Return whether the type of `value` belongs to Perceval or to its native library."""
    return get_type_name(value).startswith(("perceval.", "exqalibur."))


def format_type(value: Any) -> str:
    """Return the full name of the type of `value`, for the end of a `TypeError` message.

    A Perceval or MerLin object also gets the name of the function that converts it.
    """
    name = get_type_name(value)
    if is_perceval_object(value):
        return f"{name}. Convert Perceval's objects with lightloom.from_perceval()"
    if name.startswith("merlin."):
        return f"{name}. Convert MerLin's modules with lightloom.from_merlin()"
    return name
