"""Allocate ranks under a parameter budget. Nothing here runs a model.

`target` is the minimum number of parameters to remove.
"""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from lightloom._errors import RunError
from lightloom.compress._model.structure import DOWN, MLP_ROLES, MatrixSpec
from lightloom.compress._settings import Settings

# Matrices that stay dense have no entry.
type Ranks = dict[MatrixSpec, int]

# The fractions of a matrix's parameters that ASVD's search tries.
RETENTIONS = tuple(tenths / 10 for tenths in range(1, 10))

_RETENTION_RESOLUTION = 10**6
_MAX_LOG_PRICE = 200.0
_BISECTION_STEPS = 50
# Matrix kernels are fastest at multiples of 8. Small matrices need every rank.
_RANK_MULTIPLE = 8
_MIN_RANK_FOR_MULTIPLES = 64


def count_removed_parameters(ranks: Mapping[MatrixSpec, int]) -> int:
    return sum(
        matrix.parameter_count - rank * matrix.parameters_per_rank for matrix, rank in ranks.items()
    )


def compute_rank(matrix: MatrixSpec, retention: float) -> int:
    """Compute the rank that keeps the fraction `retention` of the matrix's parameters."""
    rank = int(retention * matrix.parameter_count / matrix.parameters_per_rank)
    return min(matrix.max_rank, max(1, rank))


def select_matrices(
    matrices: Sequence[MatrixSpec], settings: Settings, remove: float, parameter_count: int
) -> list[MatrixSpec]:
    """Select the matrices that `settings` allows to be factored.

    Raises:
        RunError: If they cannot lose the fraction `remove` of the model's `parameter_count`.
    """
    layer_count = matrices[-1].layer + 1
    is_paper = settings.ranks == "paper"
    # The paper takes the middle half of the layers to remove 20%, and three quarters for 40%.
    margin = max(0, math.ceil(layer_count * (0.75 - 1.25 * remove) / 2 - 0.5)) if is_paper else 0
    first, last = settings.layers or (margin, layer_count - 1 - margin)
    if not first <= last < layer_count:
        raise RunError(
            f"the setting layers must be a first and a last layer from 0 to {layer_count - 1}, "
            f"got {first},{last}"
        )
    is_mlp_only = settings.matrices == "mlp" or is_paper
    selected = [
        matrix
        for matrix in matrices
        if first <= matrix.layer <= last
        and matrix.max_rank
        and (matrix.role in MLP_ROLES or not is_mlp_only)
    ]
    if is_paper:
        min_ranks = _expand_paper_rank(selected, 1)
    elif settings.ranks == "search":
        min_ranks = {matrix: compute_rank(matrix, RETENTIONS[0]) for matrix in selected}
    else:
        min_ranks = dict.fromkeys(selected, 1)
    max_removed = count_removed_parameters(min_ranks)
    if max_removed < remove * parameter_count:
        max_fraction = math.floor(1000 * max_removed / parameter_count) / 1000
        raise RunError(
            f"cannot remove {remove:.1%} of the parameters: the lowest ranks of the selected "
            f"matrices in layers {first} to {last} remove {max_fraction:.1%}"
        )
    return selected


def allocate_paper_ranks(matrices: Sequence[MatrixSpec], target: int) -> Ranks:
    """Give gate and up the rank r, and down 2r. A matrix that would not shrink stays dense."""

    def get_ranks(base_rank: int) -> Ranks:
        ranks = _expand_paper_rank(matrices, base_rank)
        return {matrix: rank for matrix, rank in ranks.items() if rank <= matrix.max_rank}

    def misses_target(base_rank: int) -> bool:
        return count_removed_parameters(get_ranks(base_rank)) < target

    base_ranks = range(1, max(matrix.max_rank for matrix in matrices) + 1)
    return get_ranks(bisect_left(base_ranks, True, key=misses_target))


def allocate_uniform_ranks(matrices: Sequence[MatrixSpec], target: int) -> Ranks:
    """Give every matrix the same retention: the highest that meets `target`."""

    def get_ranks(step: int) -> Ranks:
        return {matrix: compute_rank(matrix, step / _RETENTION_RESOLUTION) for matrix in matrices}

    def misses_target(step: int) -> bool:
        return count_removed_parameters(get_ranks(step)) < target

    return get_ranks(bisect_left(range(_RETENTION_RESOLUTION), True, key=misses_target) - 1)


def allocate_sensitivity_ranks(
    spectra: Mapping[MatrixSpec, NDArray[np.float64]], target: int
) -> Ranks:
    """Minimise the summed truncation error, by bisecting a Lagrange multiplier.

    The multiplier is the price of one parameter, in units of error.
    """
    options = {
        matrix: _RankOptions.from_spectrum(matrix, spectrum) for matrix, spectrum in spectra.items()
    }
    low = -_MAX_LOG_PRICE
    high = _MAX_LOG_PRICE
    for _ in range(_BISECTION_STEPS):
        middle = (low + high) / 2
        if count_removed_parameters(_allocate_at_price(options, math.exp(middle))) >= target:
            high = middle
        else:
            low = middle
    ranks = _allocate_at_price(options, math.exp(high))
    # The bisection overshoots the target. Spend the surplus where it lowers the error most.
    while increase := _find_best_increase(options, ranks, count_removed_parameters(ranks) - target):
        matrix, rank = increase
        ranks[matrix] = rank
    return ranks


def allocate_swift_ranks(
    uniform_ranks: Ranks,
    errors: Mapping[MatrixSpec, float],
    importances: Mapping[int, float],
    exponent: float,
) -> Ranks:
    """Allocate Swift-SVD's dynamic ranks.

    Matrices of one role and shape keep their total rank. Half of it is distributed by the score
    importance^exponent · ln(e + error)^(1 − exponent), with importances scaled to [1, 2].
    """
    min_importance = min(importances.values())
    importance_range = np.ptp(list(importances.values())) or 1.0
    scores: dict[tuple[str, int, int], dict[MatrixSpec, float]] = {}
    for matrix in uniform_ranks:
        importance = 1 + (importances[matrix.layer] - min_importance) / importance_range
        score = importance**exponent * math.log(math.e + errors[matrix]) ** (1 - exponent)
        group = (matrix.role, matrix.out_features, matrix.in_features)
        scores.setdefault(group, {})[matrix] = score
    ranks: Ranks = {}
    for group_scores in scores.values():
        first = next(iter(group_scores))
        group_ranks = _distribute_ranks(
            np.array(list(group_scores.values())), uniform_ranks[first], first.max_rank
        )
        ranks.update(zip(group_scores, group_ranks, strict=True))
    return ranks


def allocate_threshold_ranks(losses: Mapping[MatrixSpec, Sequence[float]], target: int) -> Ranks:
    """Allocate ASVD's ranks, from the loss with each matrix alone at each of `RETENTIONS`.

    Each matrix takes its lowest retention whose loss is within a threshold, or stays dense. The
    threshold is the lowest that meets `target`.
    """

    def get_ranks(threshold: float) -> Ranks:
        ranks = {}
        for matrix, matrix_losses in losses.items():
            for retention, loss in zip(RETENTIONS, matrix_losses, strict=True):
                if loss <= threshold:
                    ranks[matrix] = compute_rank(matrix, retention)
                    break
        return ranks

    def meets_target(threshold: float) -> bool:
        return count_removed_parameters(get_ranks(threshold)) >= target

    thresholds = sorted(loss for matrix_losses in losses.values() for loss in matrix_losses)
    return get_ranks(thresholds[bisect_left(thresholds, True, key=meets_target)])


@dataclass(frozen=True)
class _RankOptions:
    """A matrix's candidate ranks in ascending order, with the error and the saving of each."""

    ranks: NDArray[np.int64]
    errors: NDArray[np.float64]
    removed_counts: NDArray[np.int64]

    @classmethod
    def from_spectrum(cls, matrix: MatrixSpec, spectrum: NDArray[np.float64]) -> Self:
        ranks = np.arange(1, matrix.max_rank + 1, dtype=np.int64)
        if matrix.max_rank >= _MIN_RANK_FOR_MULTIPLES:
            ranks = ranks[(ranks < _RANK_MULTIPLE) | (ranks % _RANK_MULTIPLE == 0)]
        errors = np.cumsum(spectrum[::-1])[::-1][ranks]
        return cls(ranks, errors, matrix.parameter_count - ranks * matrix.parameters_per_rank)


def _expand_paper_rank(matrices: Sequence[MatrixSpec], base_rank: int) -> Ranks:
    return {matrix: base_rank * (2 if matrix.role == DOWN else 1) for matrix in matrices}


def _allocate_at_price(options: Mapping[MatrixSpec, _RankOptions], price: float) -> Ranks:
    ranks = {}
    for matrix, candidates in options.items():
        benefits = price * candidates.removed_counts - candidates.errors
        if benefits.max() > 0:
            ranks[matrix] = int(candidates.ranks[benefits.argmax()])
    return ranks


def _find_best_increase(
    options: Mapping[MatrixSpec, _RankOptions], ranks: Ranks, max_cost: int
) -> tuple[MatrixSpec, int] | None:
    """Find the next higher rank that removes the most error for each parameter that it costs."""
    efficiencies = {}
    for matrix, rank in ranks.items():
        candidates = options[matrix]
        index = int(candidates.ranks.searchsorted(rank))
        if index + 1 == len(candidates.ranks):
            continue
        cost = candidates.removed_counts[index] - candidates.removed_counts[index + 1]
        if cost <= max_cost:
            error_reduction = candidates.errors[index] - candidates.errors[index + 1]
            efficiencies[matrix, int(candidates.ranks[index + 1])] = error_reduction / cost
    return max(efficiencies, key=efficiencies.__getitem__, default=None)


def _distribute_ranks(scores: NDArray[np.float64], mean_rank: int, max_rank: int) -> list[int]:
    total_rank = mean_rank * len(scores)
    unrounded_ranks = mean_rank / 2 + total_rank / 2 * scores / scores.sum()
    ranks = np.floor(unrounded_ranks).astype(int).clip(1, max_rank)
    # After rounding and clipping, take from the lowest scores or add to the highest.
    while excess := int(ranks.sum()) - total_rank:
        order = np.argsort(scores if excess > 0 else -scores, kind="stable")
        adjustable = order[ranks[order] != (1 if excess > 0 else max_rank)]
        ranks[adjustable[: abs(excess)]] -= np.sign(excess)
    return [int(rank) for rank in ranks]
