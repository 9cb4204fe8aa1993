"""Perplexity, zero-shot accuracy and speed of any causal language model."""

import os
import statistics
import timeit
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from lightloom._devices import DeviceLike, find_device
from lightloom._errors import RunError
from lightloom._io import PathLike
from lightloom._parameters import format_parameter
from lightloom.compress._arguments import TASKS, check_evaluation_options, find_task_file
from lightloom.compress._model.loading import load_config, load_model, load_tokenizer
from lightloom.compress._model.structure import count_parameters
from lightloom.compress._process_group import select_matmul_dtype
from lightloom.compress._records import (
    Evaluation,
    Progress,
    ProgressCallback,
    TaskScore,
    Throughput,
    ignore_progress,
)
from lightloom.compress._settings import BOSPlacement, Precision
from lightloom.compress._tokens import (
    TextSource,
    check_token_range,
    cut_windows,
    find_bos_tokens,
    get_first_target,
    limit_to_context,
    tokenize_text,
)
from lightloom.data import DataError, read_records

_PROMPT_TOKENS = 256
_GENERATED_TOKENS = 16
_TIMING_REPEATS = 3
_LOSS_CHUNK_TOKENS = 128
_BATCH_TOKENS = 1024  # Shorter windows share a forward pass.
_TASK_BATCH_SIZE = 16
_IGNORED_TARGET = -100


def evaluate(
    model: PathLike,
    text: TextSource | None = None,
    *,
    window: int = 2048,
    max_tokens: int | None = None,
    bos: BOSPlacement = "window",
    tasks: Sequence[str] = (),
    task_files: PathLike | None = None,
    limit: int | None = None,
    precision: Precision = "auto",
    device: DeviceLike | None = None,
    trust_remote_code: bool = False,
    on_progress: ProgressCallback = ignore_progress,
) -> Evaluation:
    """Measure a causal language model's perplexity, zero-shot accuracy and speed.

    Perplexity is the exponential of the mean token loss over disjoint windows of the text. A last
    partial window is dropped.

    Args:
        model: A model directory, compressed or not, or a name on the Hugging Face Hub.
        text: A source for `lightloom.data.read_text`, or strings to concatenate.
        window: Tokens in a window, limited by the model's context length and by the text's length.
        max_tokens: Read only the first tokens of the text.
        bos: If the tokenizer adds a BOS token, start every "window" with it, as in the model's
            training; or only the "text", as published perplexities do.
        tasks: Keys of `TASKS`, which lm-evaluation-harness scores.
        task_files: A directory with a JSON Lines file named after each task. Default: the data
            sets on the Hugging Face Hub.
        limit: Score only the first questions of each task.
        precision: "float32" or "bfloat16". "auto" is bfloat16 only on a GPU that has it.
        device: Default: a GPU if there is one.
        trust_remote_code: Allow Python code that comes with the model or tokenizer to run.
        on_progress: Called with a `Progress` after each batch of windows.

    Returns:
        The measurements.

    Raises:
        RunError: If an option is invalid, the model cannot be loaded, or the text is too short.
        DataError: If the text or a task's questions cannot be read.

    Example:
        >>> from tokenizers import Tokenizer, models
        >>> from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
        >>> letters = Tokenizer(models.BPE({"a": 0, "b": 1, "c": 2}, []))
        >>> files = PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained("tiny")
        >>> sizes = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2}
        >>> config = LlamaConfig(vocab_size=3, num_hidden_layers=1, **sizes)
        >>> LlamaForCausalLM(config).save_pretrained("tiny")
        >>> result = evaluate("tiny", ["abc" * 6], window=4)
        >>> result.tokens, round(result.perplexity)  # An untrained model guesses among 3 tokens.
        (16, 3)
    """
    device = find_device(device)
    check_evaluation_options(
        has_text=text is not None,
        window=window,
        max_tokens=max_tokens,
        bos=bos,
        tasks=tasks,
        task_files=task_files,
        limit=limit,
        precision=precision,
    )
    config = load_config(model, trust_remote_code)
    tokenizer = load_tokenizer(model, trust_remote_code)
    windows = None
    bos_tokens: list[int] = []
    if text is not None:
        tokens = tokenize_text(text, tokenizer, max_tokens)
        check_token_range(model, tokens, config)
        if bos == "window":
            bos_tokens = find_bos_tokens(tokenizer, tokens)
        if len(tokens) <= get_first_target(bos_tokens):
            raise RunError(
                f"too little text: a perplexity needs at least {get_first_target(bos_tokens) + 1} "
                f"tokens, got {len(tokens)}"
            )
        window = min(limit_to_context(config, window), len(tokens))
        windows = cut_windows(tokens[len(bos_tokens) :], window, bos_tokens)
    loaded_tasks = {name: _load_task(name, task_files) for name in tasks}

    is_cpu_default = precision == "auto" and device.type == "cpu"
    dtype = torch.float32 if is_cpu_default else select_matmul_dtype(precision, device)
    network = load_model(model, dtype, trust_remote_code).to(device)
    scores = {
        name: _score_task(name, task, network, tokenizer, limit)
        for name, task in loaded_tasks.items()
    }
    perplexity = None
    if windows is not None:
        perplexity = compute_perplexity(network, windows, get_first_target(bos_tokens), on_progress)
    return Evaluation(
        model=os.fspath(model),
        parameters=count_parameters(network),
        perplexity=perplexity,
        tokens=0 if windows is None else windows.numel(),
        window=window,
        bos=bos,
        accuracy=statistics.fmean(score.accuracy for score in scores.values()) if scores else None,
        tasks=scores,
        tokens_per_second=measure_throughput(network),
        device=str(device),
        precision=str(dtype).removeprefix("torch."),
    )


@torch.no_grad()
def compute_perplexity(
    model: Any, windows: Tensor, first_target: int, on_progress: ProgressCallback
) -> float:
    """Compute the perplexity of each window's tokens from index `first_target` on."""
    loss = torch.zeros((), dtype=torch.float64)
    batches = windows.split(max(1, _BATCH_TOKENS // windows.shape[1]))
    done_count = 0
    on_progress(Progress("Perplexity", done_count, len(windows)))
    for batch in batches:
        loss += _sum_batch_loss(model, batch.to(model.device), first_target)
        done_count += len(batch)
        on_progress(Progress("Perplexity", done_count, len(windows)))
    return float((loss / windows[:, first_target:].numel()).exp())


@torch.no_grad()
def measure_throughput(model: Any) -> Throughput:
    """Time reading a prompt, and greedy generation after a prompt of one token."""
    vocabulary_size = model.config.get_text_config().vocab_size
    length = limit_to_context(model.config, _PROMPT_TOKENS)
    tokens = (torch.arange(length, device=model.device) % vocabulary_size)[None]
    generated_count = min(_GENERATED_TOKENS, length - 1)
    return Throughput(
        prompt=(length - 1) / _time_generation(model, tokens[:, 1:], 1),
        generation=generated_count / _time_generation(model, tokens[:, :1], generated_count),
    )


def _sum_batch_loss(model: Any, windows: Tensor, first_target: int) -> Tensor:
    logits = model(input_ids=windows, use_cache=False).logits
    # Masking the targets, unlike slicing the logits, lets the windows be joined without a copy.
    shifted = torch.full_like(windows, _IGNORED_TARGET)
    shifted[:, first_target - 1 : -1] = windows[:, first_target:]
    logit_chunks = logits.flatten(0, 1).split(_LOSS_CHUNK_TOKENS)
    target_chunks = shifted.flatten().split(_LOSS_CHUNK_TOKENS)
    losses = [
        cross_entropy(chunk.float(), targets, ignore_index=_IGNORED_TARGET, reduction="sum")
        for chunk, targets in zip(logit_chunks, target_chunks, strict=True)
    ]
    return torch.stack(losses).cpu().double().sum()


def _time_generation(model: Any, prompt: Tensor, token_count: int) -> float:
    """Return the seconds of the fastest of several runs."""

    def generate_tokens() -> None:
        tokens = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            min_new_tokens=token_count,
            max_new_tokens=token_count,
            do_sample=False,
            num_beams=1,
            pad_token_id=0,
        )
        tokens.cpu()  # Wait for the GPU.

    return min(timeit.repeat(generate_tokens, repeat=_TIMING_REPEATS, number=1))


def _load_task(name: str, task_files: PathLike | None) -> Any:
    """Load the harness's task with its questions, from `task_files` or from the Hub."""
    import datasets

    if task_files is None:
        try:
            return _build_task(name, {})
        except (OSError, datasets.exceptions.DatasetsError) as error:
            raise DataError(
                f"cannot fetch {name} ({error}); give its file in {format_parameter('task_files')}"
            ) from None
    path = find_task_file(name, task_files)
    records: list[Any] = [record for _, record in read_records(path)]
    try:
        questions = datasets.DatasetDict(test=datasets.Dataset.from_list(records))
        overrides: dict[str, object] = {
            "custom_dataset": lambda **_: questions,
            "training_split": None,
            "validation_split": None,
            "test_split": "test",
        }
        if name == "hellaswag" and "ctx_a" not in records[0]:
            # A preprocessed copy holds only the joined context.
            overrides |= {
                "process_docs": None,
                "doc_to_text": "{{activity_label}}: {{ctx}}",
                "doc_to_choice": "endings",
            }
        task = _build_task(name, overrides)
        # Render every question now, so that a bad record fails before the model is loaded.
        for question in task.eval_docs:
            task.doc_to_text(question)
            task.doc_to_choice(question)
            task.doc_to_target(question)
    except Exception as error:  # The harness's templates and functions can raise any type.
        raise DataError(
            f"{path}: not the records of {name} ({type(error).__name__}: {error})"
        ) from None
    return task


def _build_task(name: str, overrides: dict[str, object]) -> Any:
    import lm_eval.tasks

    # Only this task's directory is indexed: an index of all the harness's tasks is slow to build.
    directory = Path(lm_eval.tasks.__file__).parent / name.removesuffix("_easy")
    manager = lm_eval.tasks.TaskManager(include_path=directory, include_defaults=False)
    # The harness applies overrides to a registered task only when it is the member of a group.
    group = {"group": "lightloom", "task": [{"task": name, "num_fewshot": 0, **overrides}]}
    return manager.load(group)["tasks"][name]


def _score_task(name: str, task: Any, model: Any, tokenizer: Any, limit: int | None) -> TaskScore:
    from lm_eval import evaluator
    from lm_eval.models.huggingface import HFLM

    results = evaluator.evaluate(
        HFLM(model, tokenizer=tokenizer, backend="causal", batch_size=_TASK_BATCH_SIZE),
        {"tasks": {name: task}, "groups": {}},
        limit=limit,
        bootstrap_iters=0,
        log_samples=False,
    )
    metric = TASKS[name]
    return TaskScore(
        accuracy=results["results"][name][f"{metric},none"],
        metric=metric,
        questions=results["n-samples"][name]["effective"],
    )
