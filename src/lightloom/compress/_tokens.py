"""Tokenize text and cut it into windows."""

import itertools
import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightloom._errors import RunError
from lightloom._io import PathLike
from lightloom.compress._settings import Settings
from lightloom.data import read_text

type TextSource = PathLike | Iterable[str]

# Tokenizers take over 100 bytes for each character. WikiText-2's test text, or 2,000 documents of
# C4, fit in one call.
_MAX_CALL_CHARACTERS = 5_000_000
_CHARACTERS_PER_TOKEN = 8
_MIN_TOKENS_READ = 1_000_000
_BOS_PROBE_TOKENS = 32
# Second moments from fewer tokens than this many times their width are mostly noise.
_MIN_TOKENS_PER_INPUT = 4


@dataclass(frozen=True)
class WindowSplit:
    """The windows of each stage, as (windows, length) tensors of tokens.

    Attributes:
        validation: The end of the text. The other windows are drawn from the rest of it.
        step_count: Stage II's steps: the setting `steps`, limited by `max_epochs`.
        first_target: The index of the first token in a window that is scored.
    """

    sensitivity: Tensor
    calibration: Tensor
    training: Tensor
    validation: Tensor
    step_count: int
    first_target: int


def tokenize_text(text: TextSource, tokenizer: Any, max_tokens: int | None = None) -> Tensor:
    """Tokenize `text` as one sequence. It is read only as far as `max_tokens` needs."""
    pieces = read_text(text) if isinstance(text, str | os.PathLike) else text
    chunk_size = _MAX_CALL_CHARACTERS
    if max_tokens is not None:
        chunk_size = min(chunk_size, _CHARACTERS_PER_TOKEN * max_tokens)
    chunks = [torch.empty(0, dtype=torch.long)]
    token_count = 0
    for chunk in _join_pieces(pieces, chunk_size):
        encoding = tokenizer(
            chunk, add_special_tokens=token_count == 0, return_attention_mask=False, verbose=False
        )
        chunks.append(torch.tensor(encoding.input_ids, dtype=torch.long))
        token_count += len(encoding.input_ids)
        if max_tokens is not None and token_count >= max_tokens:
            break
    return torch.cat(chunks)[:max_tokens]


def find_bos_tokens(tokenizer: Any, tokens: Tensor) -> list[int]:
    """Find the special tokens that `tokenizer` puts before a text, such as that of `tokens`.

    There is usually one or none. `tokenizer.bos_token` does not tell: many tokenizers define a BOS
    token and never add it.
    """
    text = tokenizer.decode(tokens[:_BOS_PROBE_TOKENS].tolist(), skip_special_tokens=True) or "a"
    encoding = tokenizer(text, return_special_tokens_mask=True, verbose=False)
    bos_count = len(list(itertools.takewhile(bool, encoding.special_tokens_mask)))
    return list(encoding.input_ids[:bos_count])


def check_token_range(model: PathLike, tokens: Tensor, config: Any) -> None:
    """Refuse tokens that the model has no embedding for."""
    vocabulary_size = config.get_text_config().vocab_size
    if len(tokens) and (max_token := int(tokens.max())) >= vocabulary_size:
        raise RunError(
            f"the tokenizer of {model} gives the token {max_token}, but the model's vocab_size is "
            f"{vocabulary_size:,}"
        )


def limit_to_context(config: Any, length: int) -> int:
    """Return `length`, or the model's context length if that is shorter."""
    context_length = getattr(config.get_text_config(), "max_position_embeddings", None)
    return min(length, context_length or length)


def cut_windows(text_tokens: Tensor, length: int, bos_tokens: list[int]) -> Tensor:
    """Cut disjoint windows of `length` that each start with `bos_tokens`. Drop the remainder."""
    text_length = _get_text_length(length, bos_tokens)
    window_count = len(text_tokens) // text_length
    texts = text_tokens[: window_count * text_length].view(window_count, text_length)
    return torch.cat([text_tokens.new_tensor(bos_tokens).expand(window_count, -1), texts], 1)


def get_first_target(bos_tokens: list[int]) -> int:
    """Return the index of a window's first scored token: one of the text, with a predecessor."""
    return max(1, len(bos_tokens))


def count_tokens_to_read(settings: Settings) -> int:
    training_count = settings.steps * settings.batch_size * settings.length
    fitted_count = max(settings.calibration_tokens, settings.sensitivity_tokens, training_count)
    needed_count = fitted_count + settings.validation_tokens + 2 * settings.calibration_length
    return max(_MIN_TOKENS_READ, needed_count)


def split_windows(
    tokens: Tensor,
    bos_tokens: list[int],
    settings: Settings,
    config: Any,
    max_input_size: int,
    process_count: int,
) -> WindowSplit:
    """Assign windows to the stages. No seed is used, so runs with different seeds share statistics.

    Args:
        tokens: The tokenized text, which starts with `bos_tokens`.
        bos_tokens: The tokens to repeat at the start of every window.
        settings: The budgets and window lengths.
        config: The model's config.
        max_input_size: The largest `in_features` of a matrix to factor.
        process_count: Each process needs at least one calibration window.
    """
    text_tokens = tokens[len(bos_tokens) :]
    calibration_length = limit_to_context(config, settings.calibration_length)
    training_length = limit_to_context(config, settings.length)
    text_length = _get_text_length(calibration_length, bos_tokens)
    min_fitted_count = max(
        min(_MIN_TOKENS_PER_INPUT * max_input_size, settings.calibration_tokens),
        text_length * process_count,
        _get_text_length(training_length, bos_tokens) * settings.batch_size,
    )
    needed_count = len(bos_tokens) + (math.ceil(min_fitted_count / text_length) + 1) * text_length
    if len(tokens) < needed_count:
        raise RunError(
            f"too little text: it has {len(tokens):,} tokens, and this run needs at least "
            f"{needed_count:,}"
        )
    spare_count = min(len(text_tokens) // 10, len(text_tokens) - min_fitted_count)
    validation_windows = max(
        1, min(settings.validation_tokens // calibration_length, spare_count // text_length)
    )
    validation_start = len(text_tokens) - validation_windows * text_length
    fitted_tokens = text_tokens[:validation_start]

    calibration = _shuffle_windows(cut_windows(fitted_tokens, calibration_length, bos_tokens))
    training = _shuffle_windows(cut_windows(fitted_tokens, training_length, bos_tokens))
    training = training[: settings.steps * settings.batch_size]
    step_count = settings.steps
    if settings.max_epochs is not None:
        step_count = min(step_count, settings.max_epochs * len(training) // settings.batch_size)
    sensitivity_windows = max(process_count, settings.sensitivity_tokens // calibration_length)
    calibration_windows = max(process_count, settings.calibration_tokens // calibration_length)
    return WindowSplit(
        sensitivity=calibration[:sensitivity_windows],
        calibration=calibration[:calibration_windows],
        training=training,
        validation=cut_windows(text_tokens[validation_start:], calibration_length, bos_tokens),
        step_count=step_count,
        first_target=get_first_target(bos_tokens),
    )


def _get_text_length(window_length: int, bos_tokens: list[int]) -> int:
    if window_length <= len(bos_tokens):
        raise RunError(
            f"a window must be longer than the tokenizer's {len(bos_tokens)} BOS tokens, "
            f"got a length of {window_length}"
        )
    return window_length - len(bos_tokens)


def _shuffle_windows(windows: Tensor) -> Tensor:
    return windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]


def _join_pieces(pieces: Iterable[str], chunk_size: int) -> Iterator[str]:
    """Join consecutive pieces into chunks of at least `chunk_size` characters, but for the last."""
    buffer = []
    character_count = 0
    for piece in pieces:
        buffer.append(piece)
        character_count += len(piece)
        if character_count >= chunk_size:
            yield "".join(buffer)
            buffer.clear()
            character_count = 0
    if character_count:
        yield "".join(buffer)
