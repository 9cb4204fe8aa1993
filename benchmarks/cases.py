"""The record of one case of the `breadth` suite, and helpers that build cases."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

SEED = 41

# Maps an input size to the call that is timed. Building the input is not timed.
type Preparer = Callable[[int], Callable[[], object]]


class Reference(NamedTuple):
    """What a case is compared with: a peer library, a simpler call, or a lower bound."""

    name: str
    prepare: Preparer


class Case(NamedTuple):
    """A call that is timed at `size` units of input, and at ten times that.

    A public name counts as covered if it is a word of some case's `name`.
    """

    name: str
    size: int
    unit: str
    prepare: Preparer
    reference: Reference | None = None


def bind_input(build_input, function):
    """Return the preparer that times `function(build_input(size))`."""
    return lambda size: partial(function, build_input(size))


def call_each(function, items):
    return [function(item) for item in items]


def build_copy_reference(floats_per_unit):
    """Return the memory bound: copying a float32 array of the result's size."""

    def prepare_copy(size):
        source = torch.rand(size * floats_per_unit)
        return partial(torch.empty_like(source).copy_, source)

    return Reference("a copy of the result", prepare_copy)
