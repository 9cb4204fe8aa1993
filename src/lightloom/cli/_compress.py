"""`lightloom compress`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from lightloom._errors import escape_controls
from lightloom._limits import MAX_SEED
from lightloom.cli._assignments import parse_assignments, parse_settings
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
from lightloom.cli._options import Assignments, DeviceOrGPU, Overwrite
from lightloom.cli._validation import check_exists

if TYPE_CHECKING:
    from lightloom.compress import Pool

_SIMULATED_POOL = "simulated"
_METHOD_HELP = (
    "quloc; its classical ablations optimised-svd, free-gain and frozen-gain; or the untrained "
    "baselines svd, fwsvd, asvd, svd-llm, swift-svd and swift-svd-dynamic."
)


def compress(
    model: ModelArgument,
    text: Annotated[str, TEXT_OPTION],
    out: Annotated[
        Path, Option(metavar="DIR", help="The new model's directory. An interrupted run resumes.")
    ],
    remove: Annotated[
        float, Option(metavar="FRACTION", help="The fraction of all parameters to remove.")
    ] = 0.2,
    method: Annotated[str, Option(metavar="NAME", help=_METHOD_HELP)] = "quloc",
    preset: Annotated[
        str, Option(metavar="NAME", help="tuned, or paper for the published recipe.")
    ] = "tuned",
    assignments: Assignments = None,
    teacher: Annotated[
        str | None,
        Option(
            metavar="MODEL", help="A larger model with the same tokenizer. Default: MODEL itself."
        ),
    ] = None,
    pool: Annotated[
        str | None,
        Option(
            metavar="FILE", help="Take QuLoC's gains from a measured pool, or from 'simulated'."
        ),
    ] = None,
    seed: Annotated[
        int, Option(min=0, max=MAX_SEED, metavar="N", help="Seeds the gains and the batch order.")
    ] = 0,
    dense: Annotated[
        bool, Option("--dense", help="Also write DIR/dense, which loads without custom code.")
    ] = False,
    device: DeviceOrGPU = None,
    field: FieldOption = None,
    subset: SubsetOption = None,
    split: SplitOption = None,
    trust_remote_code: TrustRemoteCodeOption = False,
    overwrite: Overwrite = False,
) -> None:
    """Make a language model smaller with low-rank factors."""
    with open_language_command(device):
        from lightloom.compress import (
            PRESETS,
            check_model_directory,
            check_model_exists,
            resolve_model_name,
            resolve_settings,
        )
        from lightloom.data import read_text

        settings = parse_settings(PRESETS["tuned"], parse_assignments("--set", assignments))
        resolve_settings(
            method,
            preset,
            settings,
            remove=remove,
            has_pool=pool is not None,
            has_teacher=teacher is not None,
        )
        models = [model] if teacher is None else [model, teacher]
        for name in models:
            resolve_model_name(name)
        if pool is not None and pool != _SIMULATED_POOL:
            check_exists(pool)
        # Under `accelerate launch`, only the main process tests and takes the directory's lock.
        if os.environ.get("RANK", "0") == "0":
            check_model_directory(out, overwrite=overwrite)

        with configure_transformers_import():
            # These come last because they can use the network, and `datasets` can import PyTorch.
            pieces = read_text(text, field=field, subset=subset, split=split)
            for name in models:
                check_model_exists(name)
            from lightloom.compress import compress as compress_model
            from lightloom.report.compression import build_report_files

        with StageProgressDisplay() as display:
            record = compress_model(
                model,
                pieces,
                out,
                remove=remove,
                method=method,
                preset=preset,
                settings=settings,
                teacher=teacher,
                pool=None if pool is None else _load_pool(pool),
                seed=seed,
                device=device,
                dense=dense,
                trust_remote_code=trust_remote_code,
                overwrite=overwrite,
                on_progress=display.show_progress,
                report=build_report_files,
            )
    if record is not None:
        typer.echo(
            f"{record.method} ({record.preset}): {record.parameters_before:,} parameters to "
            f"{record.parameters:,} ({record.removed:.1%} removed); validation perplexity "
            f"{record.perplexity_before:.2f} to {record.perplexity:.2f}"
        )
        typer.echo(f"Saved in {escape_controls(str(out))}")


def _load_pool(name: str) -> "Pool":
    from lightloom.compress import Pool

    return Pool.simulated() if name == _SIMULATED_POOL else Pool.load(name)
