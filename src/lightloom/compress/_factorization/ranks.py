"""Choose ranks by the rule that the setting `ranks` names, measuring what that rule needs."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch

from lightloom.compress._checkpoints import TensorDict
from lightloom.compress._context import CompressionContext
from lightloom.compress._factorization import budget
from lightloom.compress._factorization.budget import RETENTIONS, Ranks
from lightloom.compress._factorization.statistics import GradientStatistics, SpectrumCache
from lightloom.compress._model.decoder import LayerState
from lightloom.compress._model.structure import MatrixSpec, build_factor_pair
from lightloom.compress._records import track_progress

_SWIFT_EXPONENTS = tuple(tenths / 10 for tenths in range(11))


def choose_ranks(
    context: CompressionContext,
    gradients: GradientStatistics,
    matrices: Sequence[MatrixSpec],
    target: int,
) -> Ranks:
    """Choose ranks that remove at least `target` parameters, in the order of `matrices`."""
    match context.settings.ranks:
        case "paper":
            ranks = budget.allocate_paper_ranks(matrices, target)
        case "uniform":
            ranks = budget.allocate_uniform_ranks(matrices, target)
        case "sensitivity":
            cache = SpectrumCache(context, gradients, matrices)
            spectra = {matrix: cache.read_spectrum(matrix).numpy() for matrix in matrices}
            ranks = budget.allocate_sensitivity_ranks(spectra, target)
        case "swift":
            cache = SpectrumCache(context, gradients, matrices)
            uniform_ranks = budget.allocate_uniform_ranks(matrices, target)
            ranks = _search_swift_ranks(context, cache, uniform_ranks)
        case "search":
            cache = SpectrumCache(context, gradients, matrices)
            losses = _measure_retention_losses(context, cache, matrices)
            ranks = budget.allocate_threshold_ranks(losses, target)
    return {matrix: ranks[matrix] for matrix in matrices if matrix in ranks}


def _search_swift_ranks(
    context: CompressionContext, cache: SpectrumCache, uniform_ranks: Ranks
) -> Ranks:
    """Return the dynamic ranks of the exponent with the lowest validation loss."""
    token_count = context.windows.calibration.numel()
    errors = {
        matrix: math.sqrt(token_count * cache.read_spectrum(matrix)[rank:].sum())
        for matrix, rank in uniform_ranks.items()
    }
    importances = {matrix.layer: cache.read_importance(matrix.layer) for matrix in uniform_ranks}
    trials = [
        budget.allocate_swift_ranks(uniform_ranks, errors, importances, exponent)
        for exponent in _SWIFT_EXPONENTS
    ]
    losses = []
    for ranks in track_progress("Rank search", trials, context.on_progress):
        store = cache.store.with_key(list(ranks.values()))
        checkpoint = store.get_or_compute("trial", partial(_score_ranks, context, cache, ranks))
        losses.append(float(checkpoint["loss"]))
    return trials[losses.index(min(losses))]


def _score_ranks(context: CompressionContext, cache: SpectrumCache, ranks: Ranks) -> TensorDict:
    with _truncate_matrices(context, cache, ranks):
        return {"loss": torch.tensor(context.compute_validation_loss())}


def _measure_retention_losses(
    context: CompressionContext, cache: SpectrumCache, matrices: Sequence[MatrixSpec]
) -> dict[MatrixSpec, list[float]]:
    """Measure the validation loss with each matrix alone truncated to each of `RETENTIONS`."""
    states = context.embed_windows(context.windows.validation)
    current_layer = 0
    losses = {}
    for index, matrix in enumerate(track_progress("Rank search", matrices, context.on_progress)):
        for layer in range(current_layer, matrix.layer):
            context.advance_states(states, layer)
        current_layer = matrix.layer
        score = partial(_score_retentions, context, cache, matrix, states)
        losses[matrix] = cache.store.get_or_compute(f"search{index}", score)["losses"].tolist()
    return losses


def _score_retentions(
    context: CompressionContext, cache: SpectrumCache, matrix: MatrixSpec, states: list[LayerState]
) -> TensorDict:
    losses = []
    for retention in RETENTIONS:
        with _truncate_matrices(context, cache, {matrix: budget.compute_rank(matrix, retention)}):
            losses.append(context.compute_validation_loss(states, matrix.layer))
    return {"losses": torch.tensor(losses)}


@contextmanager
def _truncate_matrices(
    context: CompressionContext, cache: SpectrumCache, ranks: Ranks
) -> Iterator[None]:
    """Temporarily replace matrices by their cached factors."""
    decoder = context.decoder
    dense_modules = {matrix: decoder.get_module(matrix) for matrix in ranks}
    for matrix, rank in ranks.items():
        pair = build_factor_pair(*cache.read_factors(matrix, rank), dense_modules[matrix].bias)
        decoder.model.set_submodule(matrix.path, pair.to(decoder.device, decoder.dtype))
    try:
        yield
    finally:
        for matrix, module in dense_modules.items():
            decoder.model.set_submodule(matrix.path, module)
