"""The readout that sums another readout's columns in groups."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightloom import _checks
from lightloom.backends.fock_index import IntArray
from lightloom.fock.columns import LayerInputs
from lightloom.fock.tables import ColumnScatterAdd, find_unique_rows
from lightloom.nn.evaluators import Evaluator, ReadoutResult
from lightloom.nn.reader import Readout

type GroupRule = int | Sequence[int] | Tensor | Callable[[Tensor], Any]


@dataclass(frozen=True, eq=False)
class Grouped(Readout):
    """Sum the columns of a readout in groups.

    The groups are defined on the columns of the noiseless layer, so an ideal outcome stays in its
    group under any noise. An outcome that noise adds joins the group of the nearer of its two
    neighbours among the ideal outcomes, in lexicographic order. A function of the counts assigns
    the added outcomes itself.

    Args:
        readout: The readout whose columns are summed. It must not be `Amplitudes()`.
        groups: The number of consecutive groups, of nearly equal size; or each column's group,
            counted from 0; or a function from the (columns, modes) outcomes to each column's group.

    Raises:
        TypeError: If `readout` is not a readout.
        ValueError: If, when the layer is built, `groups` does not match the columns.

    Example:
        >>> readout = ll.Grouped(ll.Probabilities(), lambda outcomes: outcomes.amax(1) > 1)
        >>> ll.PhotonicLayer(ll.Circuit(2).bs(0), [1, 1], readout)().round(decimals=3).tolist()
        [0.0, 1.0]
    """

    readout: Readout
    groups: GroupRule

    has_fixed_columns = True

    def __post_init__(self) -> None:
        check_readout(self.readout)
        if self.readout.sees_phases:
            raise ValueError(
                "readout must not be Amplitudes(): amplitudes of different outcomes do not add"
            )

    @property
    def is_distribution(self) -> bool:  # type: ignore[override]
        """Whether the summed columns are probabilities of mutually exclusive events."""
        return self.readout.is_distribution


class GroupedEvaluator(Evaluator):
    """Adds column i of `inner` to column `labels[i]` of the result."""

    def __init__(self, inner: Evaluator, labels: IntArray, group_count: int) -> None:
        table = np.arange(group_count)[:, None]
        super().__init__(group_count, lambda: table, inner.working_size + inner.output_size)
        self.inner = inner
        self._sum_groups = ColumnScatterAdd(labels, group_count)

    def evaluate(self, inputs: LayerInputs, need_success: bool) -> ReadoutResult:
        values, success, accepted_shots = self.inner.evaluate(inputs, need_success)
        return ReadoutResult(self._sum_groups(values), success, accepted_shots)


def check_readout(readout: Any) -> None:
    """Raise `TypeError` unless `readout` is an instance of `Readout`."""
    if not isinstance(readout, Readout):
        raise TypeError(f"readout must be a Readout such as Probabilities(), got {readout!r}")


def unwrap_groups(readout: Readout) -> tuple[Readout, list[GroupRule]]:
    """Return the readout inside any `Grouped` wrappers, and their rules, innermost first."""
    rules: list[GroupRule] = []
    while isinstance(readout, Grouped):
        rules.insert(0, readout.groups)
        readout = readout.readout
    return readout, rules


def group_columns(
    inner: Evaluator, rule: GroupRule, ideal_outcomes: IntArray | None = None
) -> GroupedEvaluator:
    """Group the columns of `inner` by `rule`.

    Args:
        inner: The evaluator whose columns are summed.
        rule: The `groups` argument of `Grouped`.
        ideal_outcomes: The columns of the noiseless layer, or None if they are those of `inner`.
            The table is empty if only runs with an extra count pass post-selection.
    """
    own_groups = _apply_rule(rule, inner.get_outcomes() if callable(rule) else None)
    if ideal_outcomes is None:
        return _group_by_own_columns(inner, own_groups)
    if not len(ideal_outcomes):
        if own_groups.ndim:
            return _group_by_own_columns(inner, own_groups)
        raise ValueError(
            f"groups={own_groups.item()} splits the outcomes of the noiseless layer, but none of "
            "them passes post-selection: give groups as a function of the outcomes"
        )

    outcomes = inner.get_outcomes()
    if np.array_equal(outcomes, ideal_outcomes):
        return _group_by_own_columns(inner, own_groups)
    ideal_groups = _apply_rule(rule, ideal_outcomes)
    has_own_labels = own_groups.shape == (inner.output_size,)
    if has_own_labels and ideal_groups.shape != (len(ideal_outcomes),):
        return _group_by_own_columns(inner, own_groups)  # A list for the noisy columns.

    ideal_labels = _convert_to_labels(ideal_groups, len(ideal_outcomes))
    neighbours, is_ideal = _find_ideal_neighbours(outcomes, ideal_outcomes)
    labels = ideal_labels[neighbours]
    if callable(rule) and has_own_labels:
        own_labels = _convert_to_labels(own_groups, inner.output_size)
        # A function of the row index, unlike one of the counts, moves the ideal outcomes.
        if np.array_equal(own_labels[is_ideal], labels[is_ideal]):
            labels = own_labels
    return GroupedEvaluator(inner, labels, int(max(labels.max(), ideal_labels.max())) + 1)


def freeze_groups(readout: Grouped, inner: Evaluator) -> Grouped:
    """Replace the innermost rule by the labels that it gives to the columns of `inner`."""
    if isinstance(readout.readout, Grouped):
        return Grouped(freeze_groups(readout.readout, inner), readout.groups)
    groups = _apply_rule(readout.groups, inner.get_outcomes())
    return Grouped(readout.readout, _convert_to_labels(groups, inner.output_size).tolist())


def _group_by_own_columns(inner: Evaluator, groups: Tensor) -> GroupedEvaluator:
    labels = _convert_to_labels(groups, inner.output_size)
    return GroupedEvaluator(inner, labels, int(labels.max()) + 1)


def _apply_rule(rule: GroupRule, outcomes: IntArray | None) -> Tensor:
    """Return a group count as a scalar, or one label for each column."""
    groups = rule(torch.tensor(outcomes, device="cpu")) if callable(rule) else rule
    try:
        return torch.as_tensor(groups, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(
            f"groups must be a count, a sequence of integers or a function, got {groups!r}"
        ) from None


def _convert_to_labels(groups: Tensor, column_count: int) -> IntArray:
    if groups.ndim == 0:
        group_count = _checks.check_integer("groups", groups.item(), 1, column_count)
        return np.arange(column_count) * group_count // column_count
    if groups.shape != (column_count,):
        raise ValueError(
            f"groups must name a group for each of {column_count} columns, "
            f"got shape {tuple(groups.shape)}"
        )
    if groups.is_floating_point() or groups.is_complex() or groups.min() < 0:
        raise ValueError(f"groups must be integers from 0 up, got {groups}")
    return groups.long().numpy().copy()


def _find_ideal_neighbours(
    outcomes: IntArray, ideal_outcomes: IntArray
) -> tuple[IntArray, np.ndarray]:
    """Return the index of each outcome's nearer ideal neighbour, and whether the two are equal.

    The result depends on no other added outcome, so it is the same under every kind of noise.
    """
    _, ranks = find_unique_rows(np.concatenate([ideal_outcomes, outcomes]))
    ideal_ranks, outcome_ranks = np.split(ranks, [len(ideal_outcomes)])
    order = np.argsort(ideal_ranks)
    positions = np.searchsorted(ideal_ranks[order], outcome_ranks, side="right")
    previous = order[(positions - 1).clip(min=0)]
    following = order[positions.clip(max=len(order) - 1)]
    previous_distance = abs(outcomes - ideal_outcomes[previous]).sum(1)
    following_distance = abs(outcomes - ideal_outcomes[following]).sum(1)
    neighbours = np.where(following_distance < previous_distance, following, previous)
    return neighbours, previous_distance == 0
