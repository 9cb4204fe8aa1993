"""Counting circuit evaluations and multiply-adds."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Self

import torch

_ACTIVE: ContextVar["OperationCounter | None"] = ContextVar("operation_counter", default=None)


class OperationCounter:
    """A context manager that counts this thread's uncompiled calls. The innermost one counts.

    Attributes:
        evaluations: Circuit settings that were run, including those of gradient estimators.
        multiplications: Real multiply-adds of the kernels' forward passes, excluding the work
            that a batch shares.
        evaluating: Whether a circuit is being evaluated now.
    """

    def __init__(self) -> None:
        self.evaluations = 0
        self.multiplications = 0
        self.evaluating = False

    def __enter__(self) -> Self:
        self._token = _ACTIVE.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _ACTIVE.reset(self._token)


def get_active_counter() -> OperationCounter | None:
    """Return the innermost active counter, if any."""
    return None if torch.compiler.is_compiling() else _ACTIVE.get()


def count_evaluations[T](count: int, simulate: Callable[..., T], *arguments: object) -> T:
    """Call `simulate(*arguments)`, and record it as `count` circuit evaluations."""
    if (counter := get_active_counter()) is None:
        return simulate(*arguments)
    counter.evaluations += count
    counter.evaluating = True
    try:
        return simulate(*arguments)
    finally:
        counter.evaluating = False
