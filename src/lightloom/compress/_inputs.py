"""Select the matrices and windows of a run and check its teacher, before weights are loaded."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lightloom._errors import RunError
from lightloom._io import PathLike
from lightloom.compress._factorization.budget import select_matrices
from lightloom.compress._model.loading import load_config, load_meta_model, load_tokenizer
from lightloom.compress._model.structure import MatrixSpec, count_parameters, find_matrices
from lightloom.compress._settings import Settings
from lightloom.compress._tokens import (
    TextSource,
    WindowSplit,
    check_token_range,
    count_tokens_to_read,
    find_bos_tokens,
    split_windows,
    tokenize_text,
)


@dataclass(frozen=True)
class RunInputs:
    """The checked inputs of a run.

    Attributes:
        matrices: The matrices that may be factored.
        target: The minimum number of parameters to remove.
        vocabulary_size: The rows of the output head that are tokens. Later rows are padding.
        tokens: The text, as far as it was read.
        bos_tokens: The tokens that every window starts with.
    """

    matrices: list[MatrixSpec]
    target: int
    tokenizer: Any
    vocabulary_size: int
    tokens: Tensor
    bos_tokens: list[int]
    windows: WindowSplit


def prepare_inputs(
    model: PathLike,
    text: TextSource,
    settings: Settings,
    *,
    remove: float,
    teacher: PathLike | None,
    process_count: int,
    trust_remote_code: bool,
) -> RunInputs:
    """Read the model's config and tokenizer and the text. Raise `RunError` if they do not suit."""
    meta_model = load_meta_model(model, trust_remote_code)
    config = meta_model.config
    parameter_count = count_parameters(meta_model)
    matrices = select_matrices(find_matrices(meta_model), settings, remove, parameter_count)
    tokenizer = load_tokenizer(model, trust_remote_code)
    tokens = tokenize_text(text, tokenizer, count_tokens_to_read(settings))
    check_token_range(model, tokens, config)
    bos_tokens = find_bos_tokens(tokenizer, tokens) if settings.bos == "window" else []
    max_input_size = max(matrix.in_features for matrix in matrices)
    inputs = RunInputs(
        matrices=matrices,
        target=math.ceil(remove * parameter_count),
        tokenizer=tokenizer,
        vocabulary_size=min(max(tokenizer.get_vocab().values()) + 1, config.vocab_size),
        tokens=tokens,
        bos_tokens=bos_tokens,
        windows=split_windows(tokens, bos_tokens, settings, config, max_input_size, process_count),
    )
    if teacher is not None:
        _check_teacher(teacher, inputs, settings, trust_remote_code)
    return inputs


def _check_teacher(
    teacher: PathLike, inputs: RunInputs, settings: Settings, trust_remote_code: bool
) -> None:
    # Sizes are not enough: heads are padded, and different tokenizers can be equally large.
    tokenizer = load_tokenizer(teacher, trust_remote_code)
    actual = tokenizer.get_vocab()
    expected = inputs.tokenizer.get_vocab()
    if actual != expected:
        token = min(token for token, _ in actual.items() ^ expected.items())
        raise RunError(
            f"the teacher {teacher} has another tokenizer: {token!r} is token "
            f"{actual.get(token)} there, and {expected.get(token)} in the model"
        )
    logit_count = load_config(teacher, trust_remote_code).get_text_config().vocab_size
    if logit_count < inputs.vocabulary_size:
        raise RunError(
            f"the teacher {teacher} has logits for {logit_count:,} tokens, and the model for "
            f"{inputs.vocabulary_size:,}"
        )
    bos_tokens = find_bos_tokens(tokenizer, inputs.tokens)
    if settings.bos == "window" and bos_tokens and bos_tokens != inputs.bos_tokens:
        raise RunError(
            f"the teacher {teacher} expects the BOS tokens {bos_tokens}, but the model's tokenizer "
            f"adds {inputs.bos_tokens}; choose another teacher, or the setting bos=text"
        )
