"""`lightloom evaluate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from lightloom._errors import RunError, escape_controls
from lightloom._io import (
    RESULT,
    check_output_directory,
    expand_path,
    open_output_directory,
    write_files,
)
from lightloom.cli._language import (
    TEXT_OPTION,
    FieldOption,
    ModelArgument,
    SplitOption,
    StageProgressDisplay,
    SubsetOption,
    TrustRemoteCodeOption,
    configure_transformers_import,
    open_language_command,
)
from lightloom.cli._options import DeviceOrGPU, Overwrite

if TYPE_CHECKING:
    from lightloom.compress import Evaluation

_TASKS_HELP = (
    "Zero-shot tasks: all, or some of arc_easy,piqa,openbookqa,hellaswag,mathqa,winogrande."
)
_BOS_HELP = (
    "If the tokenizer adds a BOS token, start every window with it, or only the text, as "
    "published perplexities do."
)


def evaluate(
    model: ModelArgument,
    text: Annotated[str | None, TEXT_OPTION] = None,
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="Directory for result.json. Default: a new one under ./runs."),
    ] = None,
    window: Annotated[
        int, Option(min=2, metavar="N", help="Tokens in a window, up to the model's context.")
    ] = 2048,
    max_tokens: Annotated[
        int | None, Option(min=2, metavar="N", help="Score only the first N tokens.")
    ] = None,
    bos: Annotated[str, Option(metavar="window|text", help=_BOS_HELP)] = "window",
    documents: Annotated[
        int | None, Option(min=1, metavar="N", help="Draw N records, shuffled with seed 7.")
    ] = None,
    tasks: Annotated[str | None, Option(metavar="NAMES", help=_TASKS_HELP)] = None,
    task_files: Annotated[
        Path | None,
        Option(metavar="DIR", help="Read the tasks from JSON Lines files named after them."),
    ] = None,
    limit: Annotated[
        int | None, Option(min=1, metavar="N", help="Score only each task's first N questions.")
    ] = None,
    precision: Annotated[
        str, Option(metavar="NAME", help="float32, bfloat16, or auto: float32 on a CPU.")
    ] = "auto",
    device: DeviceOrGPU = None,
    field: FieldOption = None,
    subset: SubsetOption = None,
    split: SplitOption = None,
    trust_remote_code: TrustRemoteCodeOption = False,
    overwrite: Overwrite = False,
) -> None:
    """Measure a language model's perplexity, speed and zero-shot accuracy."""
    with open_language_command(device):
        from lightloom.compress import (
            TASKS,
            check_evaluation_options,
            check_model_exists,
            resolve_model_name,
        )
        from lightloom.data import read_text

        check_output_directory("evaluate", out, [RESULT], overwrite=overwrite)
        if out is not None and (expand_path(out) / "config.json").exists():
            raise RunError(f"{out} is a model's directory; choose another one for --out")
        tasks = tasks or ("all" if task_files else "")
        options: dict[str, Any] = {
            "window": window,
            "max_tokens": max_tokens,
            "bos": bos,
            "tasks": list(TASKS) if tasks == "all" else tasks.replace(",", " ").split(),
            "task_files": task_files,
            "limit": limit,
            "precision": precision,
        }
        check_evaluation_options(has_text=text is not None, **options)
        resolve_model_name(model)

        with configure_transformers_import():
            # These come last because they can use the network, and `datasets` can import PyTorch.
            pieces = None
            if text is not None:
                pieces = read_text(
                    text, field=field, subset=subset, split=split, documents=documents
                )
            check_model_exists(model)
            from lightloom.compress import evaluate as evaluate_model

        with (
            open_output_directory("evaluate", out, [RESULT], overwrite=overwrite) as directory,
            StageProgressDisplay() as display,
        ):
            result = evaluate_model(
                model,
                pieces,
                device=device,
                trust_remote_code=trust_remote_code,
                on_progress=display.show_progress,
                **options,
            )
            content = result.model_dump_json(indent=2).encode()
            write_files(directory, {RESULT: content}, overwrite=overwrite)
    _print_evaluation(result)
    typer.echo(f"Saved in {escape_controls(str(directory))}")


def _print_evaluation(result: "Evaluation") -> None:
    if result.perplexity is not None:
        typer.echo(
            f"perplexity {result.perplexity:.3f} on {result.tokens:,} tokens, "
            f"in windows of {result.window:,}"
        )
    for name, score in result.tasks.items():
        typer.echo(
            f"{name}: {score.accuracy:.2%} ({score.metric}) of {score.questions:,} questions"
        )
    if result.accuracy is not None:
        typer.echo(f"mean accuracy {result.accuracy:.2%}")
    speed = result.tokens_per_second
    typer.echo(f"tokens per second: {speed.prompt:,.0f} read, {speed.generation:,.1f} generated")
