"""Heralds and post-selection."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from lightloom import _checks
from lightloom.backends.fock_index import IntArray
from lightloom.fock.basis import LARGE_TABLE_SIZE
from lightloom.fock.bounds import CountBound

Rule = Callable[[Tensor], Any]


@runtime_checkable
class BoundedRule(Protocol):
    """A rule that can state bounds which all its accepted outcomes satisfy."""

    def get_count_bounds(self, column_count: int) -> Sequence[CountBound]: ...


@dataclass(frozen=True)
class Selection:
    """The conditions under which a run is accepted.

    Rules receive all `column_count` columns of the outcomes. The heralds' columns are then dropped.

    `bounds` are conditions that every accepted run satisfies. They are implied by the heralds and
    the rules, and let a simulation skip other outcomes without enumerating them.
    """

    column_count: int
    heralds: Mapping[int, int]
    rules: tuple[Rule, ...]
    bounds: tuple[CountBound, ...]

    @classmethod
    def from_arguments(
        cls, column_count: int, heralds: Any, postselect: Any, min_photons: Any
    ) -> "Selection":
        """Validate the arguments of a `PhotonicLayer`."""
        if not isinstance(heralds, Mapping | None):
            raise TypeError(f"heralds must map modes to counts, such as {{3: 1}}, got {heralds!r}")
        if not (postselect is None or callable(postselect)):
            raise TypeError(f"postselect must be a function of the outcomes, got {postselect!r}")
        herald_counts = {}
        for key, count in (heralds or {}).items():
            mode = _checks.check_integer("a mode of heralds", key, 0, column_count - 1)
            herald_counts[mode] = _checks.check_integer(f"heralds[{mode}]", count)
        bounds = [CountBound((mode,), count, count) for mode, count in herald_counts.items()]
        if isinstance(postselect, BoundedRule):
            bounds += postselect.get_count_bounds(column_count)
        rules = () if postselect is None else (postselect,)
        selection = cls(column_count, herald_counts, rules, tuple(bounds))
        min_count = _checks.check_integer("min_photons", min_photons)
        if not min_count:
            return selection
        bound = CountBound(tuple(range(len(selection.shown))), min_count)
        return selection.with_rule(_MinPhotonsRule(min_count), [bound])

    @property
    def accepts_all(self) -> bool:
        return not (self.heralds or self.rules)

    @property
    def shown(self) -> list[int]:
        """The columns that are not heralds."""
        return [column for column in range(self.column_count) if column not in self.heralds]

    def with_rule(self, rule: Rule, bounds: Sequence[CountBound] = ()) -> "Selection":
        """Return a copy with one more rule, and `bounds` that it implies.

        Both number only the columns `shown`.
        """
        shown = self.shown
        renumbered = [
            bound._replace(columns=tuple(shown[column] for column in bound.columns))
            for bound in bounds
        ]
        rules: tuple[Rule, ...] = (*self.rules, _ColumnRule(rule, shown))
        return replace(self, rules=rules, bounds=(*self.bounds, *renumbered))

    def accepts(self, outcomes: IntArray) -> np.ndarray:
        """Return whether each row of `outcomes` is accepted."""
        # Each rule receives its own copy of the rows, so a large table is split.
        chunk_size = max(LARGE_TABLE_SIZE // self.column_count, 1)
        starts = range(0, max(len(outcomes), 1), chunk_size)
        masks = [self._compute_mask(outcomes[start : start + chunk_size]) for start in starts]
        return np.concatenate(masks)

    def _compute_mask(self, outcomes: IntArray) -> np.ndarray:
        mask: np.ndarray = (outcomes[:, list(self.heralds)] == list(self.heralds.values())).all(1)
        for rule in self.rules:
            result = np.asarray(rule(torch.tensor(outcomes, device="cpu")))
            if result.dtype != bool or result.shape != mask.shape:
                raise ValueError(
                    f"postselect must return one boolean for each row of its {outcomes.shape} "
                    f"argument, got {result.dtype} shaped {result.shape}"
                )
            mask &= result
        return mask


@dataclass(frozen=True)
class _MinPhotonsRule:
    min_count: int

    def __call__(self, outcomes: Tensor) -> Tensor:
        return outcomes.sum(1) >= self.min_count


@dataclass(frozen=True)
class _ColumnRule:
    """Apply `rule` to some columns of the outcomes."""

    rule: Rule
    columns: list[int]

    def __call__(self, outcomes: Tensor) -> Any:
        return self.rule(outcomes[:, self.columns])
