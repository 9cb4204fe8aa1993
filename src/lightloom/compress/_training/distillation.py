"""Stage II: train all factors together, by top-K distillation and cross-entropy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from lightloom.compress._checkpoints import CheckpointStore, TensorDict
from lightloom.compress._context import CompressionContext, create_generator
from lightloom.compress._factorization.gains import GatedProjection, cache_gains
from lightloom.compress._model.head import OutputHead, get_chunk_size
from lightloom.compress._records import Progress, track_progress
from lightloom.compress._training.optimizer import FactorOptimizer

_STAGE = "Stage II"
_CHECKPOINT_NAME = "stage2"
_TOKENS_PER_FILE = 8192
_MAX_HIDDEN_BYTES = 4 * 2**30
# The teacher's logit for a candidate that repeats the true token.
_MASKED_LOGIT = -1e4


@dataclass(frozen=True)
class ExternalTeacher:
    """A teacher other than the dense model. It is loaded only if its logits are not cached."""

    fingerprint: str
    load_model: Callable[[], Any]


def select_candidates(logits: Tensor, targets: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    """Return the true token followed by the `top_k` most likely ones, and their logits.

    The true token counts once: its logit among the top K is masked.
    """
    top_logits, top_tokens = logits.topk(min(top_k, logits.shape[1]), sorted=False)
    targets = targets[:, None]
    top_logits = top_logits.float().masked_fill(top_tokens == targets, _MASKED_LOGIT)
    target_logits = logits.gather(1, targets).float()
    return torch.cat([targets, top_tokens], 1), torch.cat([target_logits, top_logits], 1)


def compute_distillation_loss(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """Compute τ² KL(q_T ‖ q_S) for each token, from the logits of its candidates."""
    student = student.masked_fill(teacher <= _MASKED_LOGIT, _MASKED_LOGIT)
    log_teacher = (teacher / temperature).log_softmax(1)
    log_student = (student / temperature).log_softmax(1)
    return temperature**2 * (log_teacher.exp() * (log_teacher - log_student)).sum(1)


class TeacherCache:
    """The teacher's candidates for each training window. The constructor stores missing ones.

    If the dense model is the teacher, the hidden states below `first_factored_layer` never
    change. They are stored too, unless they are too large.

    Attributes:
        start_layer: The layer whose input is stored as "hidden", or 0 if none is.
    """

    def __init__(
        self,
        context: CompressionContext,
        first_factored_layer: int,
        vocabulary_size: int,
        teacher: ExternalTeacher | None,
    ) -> None:
        windows = context.windows.training
        decoder = context.decoder
        self._context = context
        self._vocabulary_size = vocabulary_size
        hidden_bytes = torch.float32.itemsize * windows.numel() * decoder.hidden_size
        # With shared keys and values, the hidden state is not all that later layers read.
        stores_hidden = (
            teacher is None and hidden_bytes <= _MAX_HIDDEN_BYTES and not decoder.shares_kv
        )
        self.start_layer = first_factored_layer if stores_hidden else 0
        self._windows_per_file = max(1, _TOKENS_PER_FILE // windows.shape[1])
        self._file_windows = windows.split(self._windows_per_file)
        self._store = context.store.with_key(
            windows.shape[1],
            context.settings.top_k,
            self.start_layer,
            None if teacher is None else teacher.fingerprint,
        )
        self._write_missing_files(teacher)

    def read_windows(self, key: str, rows: Tensor) -> Tensor:
        """Read the "candidates", "logits" or "hidden" states of the training windows `rows`."""
        tensors = []
        for row in rows.tolist():
            file_index, offset = divmod(row, self._windows_per_file)
            with safe_open(self._store.get_path(self._get_name(file_index)), "pt") as file:
                tensors.append(file.get_slice(key)[offset])
        return torch.stack(tensors)

    def _get_name(self, file_index: int) -> str:
        return f"teacher{file_index}x{len(self._file_windows[file_index])}"

    def _write_missing_files(self, teacher: ExternalTeacher | None) -> None:
        context = self._context
        processes = context.processes
        missing_indices = [
            index
            for index in range(len(self._file_windows))
            if not self._store.contains(self._get_name(index))
        ]
        # All processes must list the same missing files before any of them writes one.
        processes.barrier()
        if local_indices := missing_indices[processes.index :: processes.size]:
            model = None if teacher is None else teacher.load_model()
            for index in track_progress("Teacher", local_indices, context.on_progress):
                windows = self._file_windows[index]
                batches = windows.split(context.get_micro_batch_size(windows))
                results = [self._run_teacher(batch, model) for batch in batches]
                tensors = {key: torch.cat([item[key] for item in results]) for key in results[0]}
                self._store.write(self._get_name(index), tensors)
        processes.barrier()

    @torch.no_grad()
    def _run_teacher(self, batch: Tensor, external_model: Any) -> TensorDict:
        decoder = self._context.decoder
        batch = batch.to(decoder.device)
        result = {}
        if external_model is None:
            state = decoder.run_layers(decoder.embed_tokens(batch), 0, self.start_layer)
            if self.start_layer:
                result["hidden"] = state.hidden.cpu()
            outputs = decoder.compute_features(state, self.start_layer)
        else:
            with decoder.autocast():
                outputs = external_model(input_ids=batch, use_cache=False).logits
        chunk_size = get_chunk_size(self._vocabulary_size, decoder.device)
        output_chunks = outputs[:, :-1].flatten(0, 1).split(chunk_size)
        target_chunks = batch[:, 1:].flatten().split(chunk_size)
        candidate_chunks = []
        logit_chunks = []
        for chunk, targets in zip(output_chunks, target_chunks, strict=True):
            logits = decoder.head.compute_logits(chunk) if external_model is None else chunk
            # Columns beyond the tokenizer's vocabulary are padding.
            candidates, logits = select_candidates(
                logits[:, : self._vocabulary_size], targets, self._context.settings.top_k
            )
            candidate_chunks.append(candidates)
            logit_chunks.append(logits)
        token_shape = (len(batch), -1)
        result["candidates"] = torch.cat(candidate_chunks).unflatten(0, token_shape).cpu().int()
        result["logits"] = torch.cat(logit_chunks).unflatten(0, token_shape).cpu()
        return result


def distill_model(
    context: CompressionContext,
    projections: Sequence[GatedProjection],
    teacher_cache: TeacherCache,
    store: CheckpointStore,
) -> list[list[float]]:
    """Train `projections`, resuming from the checkpoint in `store` if there is one.

    The data of a step depends only on its index and the seed.

    Returns:
        The cross-entropy and the distillation loss of each step.
    """
    settings = context.settings
    step_count = context.windows.step_count
    optimizer = FactorOptimizer(context, projections, settings.rate, step_count)
    history: list[list[float]] = []
    if store.contains(_CHECKPOINT_NAME):
        checkpoint = store.read(_CHECKPOINT_NAME)
        history = checkpoint.pop("history").tolist()
        optimizer.load_state_dict(checkpoint)
        del checkpoint
    context.on_progress(Progress(_STAGE, len(history), step_count))
    for step in range(len(history), step_count):
        rows = _select_batch(context, step)
        head = context.decoder.head
        if settings.sampled_vocabulary is not None:
            candidates = teacher_cache.read_windows("candidates", rows).long()
            generator = create_generator(context.seed, "words", step)
            head = head.sample_vocabulary(candidates, settings.sampled_vocabulary, generator)
        with cache_gains(projections):
            local_losses = _accumulate_gradients(context, teacher_cache, head, rows)
        cross_entropy, distillation = context.processes.compute_sum(local_losses).tolist()
        optimizer.step(step)
        history.append([cross_entropy, distillation])
        if len(history) % settings.checkpoint_steps == 0 or len(history) == step_count:
            checkpoint = optimizer.state_dict()
            checkpoint["history"] = torch.tensor(history, dtype=torch.float64)
            store.write_replicated(_CHECKPOINT_NAME, checkpoint)
        loss = _combine_losses(cross_entropy, distillation, settings.hard_weight)
        context.on_progress(Progress(_STAGE, len(history), step_count, loss))
    return history


def _combine_losses[T: (float, Tensor)](cross_entropy: T, distillation: T, hard_weight: float) -> T:
    return hard_weight * cross_entropy + (1 - hard_weight) * distillation


def _select_batch(context: CompressionContext, step: int) -> Tensor:
    """Return the indices of the training windows of `step`."""
    batch_size = context.settings.batch_size
    window_count = len(context.windows.training)
    epoch, batch_index = divmod(step, window_count // batch_size)
    start = batch_index * batch_size
    return _shuffle_indices(window_count, context.seed, epoch)[start : start + batch_size]


@lru_cache(1)
def _shuffle_indices(count: int, seed: int, epoch: int) -> Tensor:
    return torch.randperm(count, generator=create_generator(seed, "order", epoch))


def _accumulate_gradients(
    context: CompressionContext, teacher_cache: TeacherCache, head: OutputHead, rows: Tensor
) -> Tensor:
    """Backpropagate this process's shard of a batch. Return its terms of the two mean losses."""
    decoder = context.decoder
    settings = context.settings
    windows = context.windows.training
    target_count = len(rows) * (windows.shape[1] - 1)
    total = torch.zeros(2, device=decoder.device)
    for batch_rows in context.processes.split_shard(rows, context.get_micro_batch_size(windows)):
        state = decoder.embed_tokens(windows[batch_rows])
        if teacher_cache.start_layer:
            state = replace(state, hidden=teacher_cache.read_windows("hidden", batch_rows))
        features = decoder.compute_features(state, teacher_cache.start_layer)[:, :-1].flatten(0, 1)
        candidates = teacher_cache.read_windows("candidates", batch_rows).flatten(0, 1).long()
        cross_entropy, logits = head.score_candidates(features, candidates)
        teacher_logits = teacher_cache.read_windows("logits", batch_rows).flatten(0, 1).to(logits)
        distillation = compute_distillation_loss(logits, teacher_logits, settings.temperature)
        losses = torch.stack([cross_entropy.sum(), distillation.sum()]) / target_count
        _combine_losses(losses[0], losses[1], settings.hard_weight).backward()
        total += losses.detach()
    return total
