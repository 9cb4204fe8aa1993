"""The stages of compression in order, and the checkpoint key of each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from lightloom.compress._checkpoints import CheckpointStore, TensorDict
from lightloom.compress._context import CompressionContext
from lightloom.compress._factorization.budget import Ranks
from lightloom.compress._factorization.ranks import choose_ranks
from lightloom.compress._factorization.statistics import GradientStatistics
from lightloom.compress._model.structure import MatrixSpec
from lightloom.compress._training.distillation import ExternalTeacher, TeacherCache, distill_model
from lightloom.compress._training.layerwise import attach_gain, fit_layers

# `bos` enters the key of the run's store, and only where it changes the windows.
_UNHASHED_SETTINGS = {"bos", "checkpoint_steps"}
_STAGE2_SETTINGS = {
    "steps",
    "batch_size",
    "length",
    "max_epochs",
    "rate",
    "top_k",
    "temperature",
    "hard_weight",
    "sampled_vocabulary",
}


@dataclass(frozen=True)
class FitResult:
    """The ranks of a fitted model, and the histories that its two stages returned."""

    ranks: Ranks
    stage1: dict[int, list[list[float]]]
    stage2: list[list[float]]
    perplexity_before_stage2: float | None


def fit_model(
    context: CompressionContext,
    matrices: Sequence[MatrixSpec],
    target: int,
    vocabulary_size: int,
    teacher: ExternalTeacher | None,
) -> FitResult:
    """Replace some of `matrices` by trained `GatedProjection`s, to remove `target` parameters."""
    settings = context.settings
    gradients = GradientStatistics(context, matrices)
    ranks = choose_ranks(context, gradients, matrices, target)
    teacher_cache = None
    if context.windows.step_count:
        # This must run while the model is still dense.
        first_layer = min(matrix.layer for matrix in ranks)
        teacher_cache = TeacherCache(context, first_layer, vocabulary_size, teacher)

    stage1_context = context
    if not settings.local_steps:
        # Untrained factors do not depend on the gain or the seed, so such runs share checkpoints.
        stage1_context = replace(context, settings=settings.changed(gain="none"), seed=0, pool=None)
    ranks_by_path = {matrix.path: rank for matrix, rank in ranks.items()}
    stage1_store = _get_stage_store(stage1_context, _STAGE2_SETTINGS).with_key(ranks_by_path)
    stage1 = fit_layers(stage1_context, gradients, ranks, stage1_store)
    if teacher_cache is None:
        return FitResult(ranks, stage1, [], None)

    def validate_model() -> TensorDict:
        return {"loss": torch.tensor(context.compute_validation_loss())}

    loss_before_stage2 = stage1_store.get_or_compute("between", validate_model)["loss"]
    if not settings.local_steps:
        for matrix in ranks:
            attach_gain(context, matrix)
    teacher_fingerprint = None if teacher is None else teacher.fingerprint
    key_parts = (list(ranks.values()), target, teacher_fingerprint)
    stage2_store = _get_stage_store(context, set()).with_key(*key_parts)
    projections = [context.decoder.get_module(matrix) for matrix in ranks]
    stage2 = distill_model(context, projections, teacher_cache, stage2_store)
    return FitResult(ranks, stage1, stage2, float(loss_before_stage2.double().exp()))


def _get_stage_store(context: CompressionContext, unused_settings: set[str]) -> CheckpointStore:
    settings = context.settings.model_dump(exclude=_UNHASHED_SETTINGS | unused_settings)
    curves = None
    if context.pool is not None:
        curves = [buffer.tolist() for buffer in context.pool.build_curves().buffers()]
    return context.store.with_key(settings, context.seed, curves)
