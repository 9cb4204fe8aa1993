"""Checks of the arguments of `compress` and `evaluate`. Nothing here imports PyTorch."""

import os
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import get_args

from lightloom._errors import RunError, get_by_name
from lightloom._io import PathLike, expand_path
from lightloom._parameters import format_parameter
from lightloom.compress._settings import METHODS, PRESETS, BOSPlacement, Precision, Settings

TASKS = {
    "arc_easy": "acc_norm",
    "piqa": "acc_norm",
    "openbookqa": "acc_norm",
    "hellaswag": "acc_norm",
    "mathqa": "acc_norm",
    "winogrande": "acc",
}
"""The zero-shot tasks of `evaluate`, each with its metric in lm-evaluation-harness."""

_CONFIG_FILE = "config.json"


def resolve_settings(
    method: str,
    preset: str,
    changes: Mapping[str, object],
    *,
    remove: float,
    has_pool: bool,
    has_teacher: bool,
) -> tuple[str, Settings]:
    """Check the options of `compress`. Return the method that runs, and its settings."""
    if method == "quloc" and has_pool:
        method = "quloc-pool"
    settings = get_by_name("preset", preset, PRESETS)
    settings = settings.changed(**get_by_name("method", method, METHODS)).changed(**changes)
    if not 0 < remove < 1:
        raise RunError(
            f"{format_parameter('remove')} must be a fraction between 0 and 1, such as 0.2, "
            f"got {remove}"
        )
    if settings.gain == "pool" and not has_pool:
        raise RunError(f"{format_parameter('pool')} is missing, and the method quloc-pool needs it")
    if settings.gain != "pool" and has_pool:
        raise RunError(
            f"{format_parameter('pool')} needs the method quloc or quloc-pool and its gain, "
            f"got {method} with gain={settings.gain}"
        )
    if has_teacher and not settings.steps:
        raise RunError(
            f"{format_parameter('teacher')} is for Stage II, but the method {method} has steps=0"
        )
    return method, settings


def check_evaluation_options(
    *,
    has_text: bool,
    window: int,
    max_tokens: int | None,
    bos: str,
    tasks: Sequence[str],
    task_files: PathLike | None,
    limit: int | None,
    precision: str,
) -> None:
    """Check the options of `evaluate`, and that each task's file exists."""
    get_by_name("precision", precision, dict.fromkeys(get_args(Precision)))
    if bos not in get_args(BOSPlacement):
        raise RunError(f"{format_parameter('bos')} must be 'window' or 'text', got {bos!r}")
    if not has_text and not tasks:
        raise RunError(
            f"nothing to evaluate: give {format_parameter('text')}, "
            f"{format_parameter('tasks')} or both"
        )
    counts = [("window", window, 2), ("max_tokens", max_tokens, 2), ("limit", limit, 1)]
    for name, count, minimum in counts:
        if count is not None and count < minimum:
            raise RunError(f"{format_parameter(name)} must be at least {minimum}, got {count}")
    for task in tasks:
        get_by_name("task", task, TASKS)
        if task_files is not None:
            find_task_file(task, task_files)
    if tasks and not find_spec("lm_eval"):
        raise RunError(
            "zero-shot tasks need Lightloom's llm extra: pip install '.[llm]' in its clone"
        )


def find_task_file(task: str, task_files: PathLike) -> Path:
    """Find the one JSON Lines file in the directory `task_files` whose name starts with `task`."""
    # Imported here because it loads NumPy and Pillow, which the other checks do not need.
    from lightloom.data import DataError, get_unpacked_name, list_visible_entries

    directory = expand_path(task_files)
    names = {path: get_unpacked_name(path) for path in list_visible_entries(directory)}
    paths = [
        path
        for path, name in names.items()
        if name.replace("-", "_").startswith(task) and name.endswith(".jsonl")
    ]
    if len(paths) != 1:
        actual = " and ".join(path.name for path in paths) or "none"
        raise DataError(
            f"{directory}: expected one file {task}*.jsonl or {task}*.jsonl.gz, found {actual}"
        )
    return paths[0]


def resolve_model_name(name: PathLike) -> str:
    """Expand `~` in a model's directory or Hub name. Refuse a local path that holds no model."""
    location = os.path.expanduser(name)
    is_local = os.path.lexists(location) or os.path.isabs(location) or location.startswith(".")
    if is_local and not os.path.isfile(os.path.join(location, _CONFIG_FILE)):
        raise RunError(f"{location} is not a model directory: it holds no {_CONFIG_FILE}")
    return location


def check_model_exists(name: PathLike) -> None:
    """Refuse a name that is neither a model directory nor a model on the Hugging Face Hub."""
    location = resolve_model_name(name)
    if os.path.isdir(location):
        return
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        if not isinstance(try_to_load_from_cache(location, _CONFIG_FILE), str):
            hf_hub_download(location, _CONFIG_FILE)
    except (OSError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise RunError(
            f"cannot open the model {location}: there is no such directory, and as a name on the "
            f"Hugging Face Hub it gives: {cause:.300}"
        ) from None
