"""What `compress` and `evaluate` report: progress, and the contents of `result.json`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, ConfigDict, field_validator

from lightloom.compress._settings import BOSPlacement, Settings


@dataclass(frozen=True)
class Progress:
    """The argument of `on_progress`. Each stage reports its start, and then each step.

    Args:
        stage: The stage's name, such as "Stage II".
        done: Its completed steps, including those before a resumption.
        total: All of its steps.
        loss: The training loss of the last step, in Stage II.

    Example:
        >>> def print_progress(progress):
        ...     print(f"{progress.stage}: {progress.done / progress.total:.0%}")
        >>> print_progress(Progress("Stage II", 19, 190))
        Stage II: 10%
    """

    stage: str
    done: int
    total: int
    loss: float | None = None


type ProgressCallback = Callable[[Progress], None]


def ignore_progress(_: Progress) -> None:
    """The default `on_progress`."""


def track_progress[T](stage: str, items: Sequence[T], on_progress: ProgressCallback) -> Iterator[T]:
    """Yield `items`, and report progress at the start and after each of them."""
    on_progress(Progress(stage, 0, len(items)))
    for done, item in enumerate(items, 1):
        yield item
        on_progress(Progress(stage, done, len(items)))


class _FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings")


class Throughput(_FrozenModel):
    """Tokens per second for one sequence: reading a prompt, and generating."""

    prompt: float
    generation: float


class FactoredMatrix(_FrozenModel):
    """A matrix of `outputs` rows and `inputs` columns that was factored at `rank`."""

    path: str
    layer: int
    role: str
    outputs: int
    inputs: int
    rank: int


class Stage1Validation(_FrozenModel):
    """One validation of an MLP. Only the paper's loss measures `gate_distance`."""

    step: int
    loss: float
    gate_distance: float | None


class Stage2Losses(_FrozenModel):
    """The training losses of one step."""

    cross_entropy: float
    distillation: float


class Record(_FrozenModel):
    """The result of `compress`, as `result.json` stores it. Perplexities are on the validation set.

    Args:
        format_version: The version of this format.
        model: The dense model's directory or name, as it was given.
        method: A key of `METHODS`.
        preset: A key of `PRESETS`.
        seed: The seed of the gains and the batch order.
        teacher: Stage II's teacher, or None for the dense model.
        pool: The pool's device, and whether it was measured or simulated.
        parameters: The compressed model's parameter count. Tied weights count once.
        parameters_before: The dense model's.
        removed: The fraction of the parameters that was removed.
        bytes: The size of the compressed model's parameters.
        bytes_before: The dense model's.
        perplexity: The compressed model's perplexity.
        perplexity_before: The dense model's.
        perplexity_before_stage2: The perplexity at the start of Stage II, if it ran.
        tokens_per_second: The compressed model's `prompt` and `generation` speeds.
        tokens_per_second_before: The dense model's.
        text_tokens: The tokens read from the text.
        calibration_tokens: The tokens in all calibration windows.
        validation_tokens: The tokens in all validation windows.
        seconds: The time since the run was last started or resumed.
        device: The main process's device.
        precision: The dtype of matrix products.
        processes: The number of processes.
        settings: All settings of the run.
        factors: The `path`, `layer`, `role`, `outputs`, `inputs` and `rank` of each matrix
            that was factored.
        stage1: By layer, the `step`, `loss` and `gate_distance` of each validation.
        stage2: The `cross_entropy` and `distillation` loss of each step.

    Example:
        >>> from pathlib import Path
        >>> from tokenizers import Tokenizer, models
        >>> from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
        >>> letters = Tokenizer(models.BPE({"a": 0, "b": 1, "c": 2}, []))
        >>> files = PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained("tiny")
        >>> sizes = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2}
        >>> sizes["max_position_embeddings"] = 4
        >>> config = LlamaConfig(vocab_size=3, num_hidden_layers=1, **sizes)
        >>> LlamaForCausalLM(config).save_pretrained("tiny")
        >>> _ = compress("tiny", ["abc" * 30], "small", method="svd")
        >>> record = Record.model_validate_json(Path("small/result.json").read_text())
        >>> [(factor.role, factor.rank) for factor in record.factors]
        [('gate', 2), ('up', 2), ('down', 4)]
    """

    format_version: Literal[1] = 1
    model: str
    method: str
    preset: str
    seed: int
    teacher: str | None
    pool: str | None
    parameters: int
    parameters_before: int
    removed: float
    bytes: int
    bytes_before: int
    perplexity: float
    perplexity_before: float
    perplexity_before_stage2: float | None
    tokens_per_second: Throughput
    tokens_per_second_before: Throughput
    text_tokens: int
    calibration_tokens: int
    validation_tokens: int
    seconds: float
    device: str
    precision: str
    processes: int
    settings: Settings
    factors: list[FactoredMatrix]
    stage1: dict[int, list[Stage1Validation]]
    stage2: list[Stage2Losses]

    @field_validator("settings", mode="before")
    @classmethod
    def _fill_legacy_settings(cls, settings: object) -> object:
        # 0.3.0 had no setting `bos`, and put the BOS token only at the start of the text.
        return {"bos": "text"} | settings if isinstance(settings, dict) else settings


class TaskScore(_FrozenModel):
    """The value of a task's `metric`, as a fraction of its `questions`."""

    accuracy: float
    metric: str
    questions: int


class Evaluation(_FrozenModel):
    """The result of `evaluate`: perplexity, zero-shot accuracy and speed.

    Args:
        format_version: The version of this format.
        model: The model's directory or name, as it was given.
        parameters: Its parameter count. Tied weights count once.
        perplexity: The perplexity of the text, if one was given.
        tokens: The tokens in all windows, BOS tokens included.
        window: The tokens in one window.
        bos: Where the BOS token was put, if the tokenizer adds one. Files that lack this field
            were measured with "text".
        accuracy: The mean accuracy of `tasks` as a fraction, if there are any.
        tasks: The `accuracy`, `metric` and number of `questions` of each task.
        tokens_per_second: The `prompt` and `generation` speeds for one sequence.
        device: The device of the measurements.
        precision: The dtype of the weights during the measurements.

    Example:
        >>> stored = '''{
        ...     "model": "tiny", "parameters": 712, "perplexity": 3.0, "tokens": 8, "window": 4,
        ...     "accuracy": null, "tasks": {}, "device": "cpu", "precision": "float32",
        ...     "tokens_per_second": {"prompt": 900.0, "generation": 300.0}
        ... }'''
        >>> Evaluation.model_validate_json(stored).tokens_per_second.generation
        300.0
    """

    format_version: Literal[1] = 1
    model: str
    parameters: int
    perplexity: float | None
    tokens: int
    window: int
    bos: BOSPlacement = "text"
    accuracy: float | None
    tasks: dict[str, TaskScore]
    tokens_per_second: Throughput
    device: str
    precision: str
