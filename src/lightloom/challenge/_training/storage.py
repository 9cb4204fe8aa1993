"""A run on disk. A directory holds a finished run exactly when it holds `result.json`."""

import json
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import safetensors.numpy
import safetensors.torch
import torch
from pydantic import ValidationError

from lightloom._errors import RunError, format_validation_error
from lightloom._io import (
    CHECKPOINT,
    FINGERPRINTS,
    RESULT,
    RUN_FILES,
    WEIGHTS,
    PathLike,
    open_output_directory,
    wrap_write_errors,
    write_files,
)
from lightloom.challenge._training.checkpoint import check_checkpoint, identify_run
from lightloom.challenge._training.classifier import Classifier
from lightloom.challenge._training.method import Method, Task
from lightloom.challenge._training.record import FORMAT_VERSION, Run, RunRecord
from lightloom.challenge._training.seeding import use_seed
from lightloom.challenge._training.serialization import copy_for_saving
from lightloom.data import Fingerprints

_FINGERPRINTS_VERSION = 1


def run_folder(
    name: str, out: PathLike | None = None, *, overwrite: bool = False
) -> AbstractContextManager[Path]:
    """Create and lock a run's directory before training, so that saving cannot be refused later.

    Args:
        name: The prefix of the default directory.
        out: The directory. Default: a new `runs/<name>-<timestamp>`.
        overwrite: Allow a finished run there. `save_run` needs this argument too.

    Returns:
        A context manager that yields the directory. A new one is removed if it stays empty.

    Raises:
        RunError: If the directory is not writable, is in use, belongs to another command, or holds
            a run and `overwrite` is not set.

    Example:
        >>> with run_folder("qnn", "runs/first") as directory:
        ...     directory.is_dir()
        True
    """
    return open_output_directory("train", out, RUN_FILES, overwrite=overwrite, name=name)


def save_run(run: Run, folder: PathLike, *, overwrite: bool = False) -> None:
    """Write a run's weights, fingerprints and record, and delete its checkpoint.

    A crash at any moment leaves the old run, the new one, or no `result.json`.

    Args:
        run: The result of `train` or `load_run`.
        folder: The directory, which is created if necessary.
        overwrite: Replace a run that is already there, finished or not.

    Raises:
        RunError: If `run_folder` would refuse the directory, or a write fails.

    Example:
        >>> from lightloom.data import load_dataset
        >>> plan = find_method("qnn").plan(control="mlp").changed(epochs=1, train_images=50)
        >>> save_run(train(plan, load_dataset()), "first-run")
        >>> load_run("first-run").record.name
        'qnn-mlp'
    """
    record = run.record
    with open_output_directory(
        "train", folder, RUN_FILES, overwrite=overwrite, reentrant=True
    ) as directory:
        identity = identify_run(record, record.data, record.seed, record.device)
        check_checkpoint(directory, identity, overwrite)
        write_files(directory, serialize_run(run), overwrite=overwrite)
        with wrap_write_errors(directory):
            if run.fingerprints is None:
                (directory / FINGERPRINTS).unlink(missing_ok=True)
            (directory / CHECKPOINT).unlink(missing_ok=True)


def serialize_run(run: Run) -> dict[str, bytes]:
    """Return the content of each file of a run, with `result.json` last."""
    weights = {key: copy_for_saving(value) for key, value in run.model.state_dict().items()}
    contents = {WEIGHTS: safetensors.torch.save(weights)}
    if run.fingerprints is not None:
        metadata = _get_fingerprints_metadata(run.record)
        contents[FINGERPRINTS] = safetensors.numpy.save(
            {"hashes": run.fingerprints.hashes}, metadata
        )
    contents[RESULT] = f"{run.record.model_dump_json(indent=2)}\n".encode()
    return contents


def restore_run(
    directory: Path, record: RunRecord, method: Method[Any], device: torch.device
) -> Run:
    """Build the model that `record` describes, and load its weights and fingerprints."""
    plan = method.plan(record.preset, record.control).changed(**record.settings)
    task = Task(record.data.image_shape, len(record.data.class_names))
    with use_seed(record.seed):
        model = plan.trained.build(task, plan.settings)
    _load_weights(model, directory / WEIGHTS)
    fingerprints = _read_fingerprints(directory / FINGERPRINTS, record)
    return Run(model.to(device).eval(), record, fingerprints, directory.absolute())


def read_record(path: Path) -> RunRecord:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise RunError(
            f"{path.parent} holds no finished run: cannot read {path.name} ({error.strerror})"
        ) from None
    except ValueError as error:
        raise RunError(f"{path} is not valid JSON: {error}") from None
    version = content.get("format_version") if isinstance(content, dict) else None
    if version != FORMAT_VERSION:
        raise RunError(
            f"{path} has format version {version!r}, "
            f"but this Lightloom reads only version {FORMAT_VERSION}"
        )
    try:
        return RunRecord.model_validate(content)
    except ValidationError as error:
        raise RunError(f"{path} is damaged: {format_validation_error(error)}") from None


def _load_weights(model: Classifier, path: Path) -> None:
    try:
        tensors = safetensors.torch.load(path.read_bytes())
    except (OSError, safetensors.SafetensorError) as error:
        raise RunError(f"cannot read {path}: {error}") from None
    for key, buffer in model.named_buffers():
        # An empty buffer is one whose size depends on the training data, such as support vectors.
        if buffer.numel() == 0 and key in tensors:
            buffer.resize_(tensors[key].shape)
    try:
        model.load_state_dict(tensors)
    except RuntimeError as error:
        cause = " ".join(str(error).split())
        raise RunError(f"{path} does not fit the model in {RESULT}: {cause}") from None


def _get_fingerprints_metadata(record: RunRecord) -> dict[str, str]:
    # One key, because safetensors writes several in random order.
    content = {"format_version": _FINGERPRINTS_VERSION, "data_sha256": record.data.sha256}
    return {"lightloom": json.dumps(content)}


def _read_fingerprints(path: Path, record: RunRecord) -> Fingerprints | None:
    """Return None unless the file is intact and this run's. `score` then reads the data again."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            if file.metadata() != _get_fingerprints_metadata(record):
                return None
            return Fingerprints.from_hashes(file.get_tensor("hashes"))
    except (OSError, safetensors.SafetensorError):
        return None
