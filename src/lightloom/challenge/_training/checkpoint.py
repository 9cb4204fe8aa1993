"""The checkpoint of an unfinished run: one safetensors file, with JSON in its metadata."""

import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import safetensors.torch
import torch
from torch import Tensor

from lightloom._devices import DeviceLike, find_device
from lightloom._errors import RunError
from lightloom._io import (
    CHECKPOINT,
    DEFAULT_OUTPUT_ROOT,
    RESULT,
    is_locked,
    write_atomically,
)
from lightloom._parameters import format_parameter
from lightloom.challenge._training.method import Plan
from lightloom.challenge._training.record import DataDescription, RunRecord
from lightloom.challenge._training.serialization import StateDecoder, encode_state
from lightloom.data import Dataset

type Stage = Literal["pretraining", "training"]
type RunIdentity = dict[str, Any]
"""Everything that decides a run's weights, as JSON. Only an equal identity resumes."""

_FORMAT_VERSION = 1
_METADATA_KEY = "lightloom"
# After a write, training continues for this many times as long before the next: 2% overhead.
_TRAINING_TO_WRITING_RATIO = 50


def identify_run(
    run: Plan | RunRecord, data: DataDescription, seed: int, device: DeviceLike
) -> RunIdentity:
    settings = run.settings.model_dump(mode="json") if isinstance(run, Plan) else run.settings
    return {
        "method": run.method,
        "control": run.control,
        "preset": run.preset,
        "seed": seed,
        "device": str(device).partition(":")[0],
        "data": [data.sha256, data.train_images, list(data.image_shape), list(data.class_names)],
        **{f"setting {name}": value for name, value in settings.items()},
    }


def find_interrupted_run(
    plan: Plan, dataset: Dataset, *, seed: int = 0, device: DeviceLike = "cpu"
) -> Path | None:
    """Return the newest default directory with a checkpoint of this run that nothing is using."""
    paths = sorted(DEFAULT_OUTPUT_ROOT.glob(f"{plan.name}-[0-9]*/{CHECKPOINT}"), reverse=True)
    if not paths:
        return None
    identity = identify_run(plan, DataDescription.from_dataset(dataset), seed, find_device(device))
    for path in paths:
        try:
            is_match = _read_header(path)["identity"] == identity
            if is_match and not (path.parent / RESULT).exists() and not is_locked(path.parent):
                return path.parent
        except (RunError, OSError):
            continue
    return None


def check_checkpoint(directory: Path, identity: RunIdentity, overwrite: bool) -> bool:
    """Return whether `directory` holds a checkpoint of this run.

    Raises:
        RunError: If it holds a damaged checkpoint or another run's, unless `overwrite` is set.
    """
    if not (directory / CHECKPOINT).exists():
        return False
    try:
        stored = _read_header(directory / CHECKPOINT)["identity"]
        if stored != identity:
            raise _create_mismatch_error(directory, _describe_differences(stored, identity))
    except RunError:
        if overwrite:
            return False
        raise
    return True


class Checkpointer:
    """Save and restore one run's state. With `directory=None`, it does nothing.

    Attributes:
        stored_stage: The stage of the checkpoint to resume from, or None if there is none.
        stored_epoch: The number of epochs that it had completed in that stage.
    """

    def __init__(
        self, directory: Path | None, identity: RunIdentity, device: torch.device, overwrite: bool
    ) -> None:
        self._path = None if directory is None else directory / CHECKPOINT
        self._identity = identity
        self._device = device
        self._overwrite = overwrite
        self._pretraining_digest: str | None = None
        self._next_save_time = 0.0
        self._header: dict[str, Any] = {}
        if directory is not None and check_checkpoint(directory, identity, overwrite):
            self._header = _read_header(directory / CHECKPOINT)
        self.stored_stage: Stage | None = self._header.get("stage")
        self.stored_epoch: int = self._header.get("epoch", 0)

    def check_pretraining_data(self, digest: str) -> None:
        """Add the pretraining data, which only `Classifier.prepare` reads, to the identity."""
        self._pretraining_digest = digest
        if self._path and self.stored_stage and self._header["pretraining_data"] != digest:
            if not self._overwrite:
                raise _create_mismatch_error(self._path.parent, "pretraining data")
            self.stored_stage = None

    def restore(self, name: str, current: Any = None) -> Any:
        """Return the stored part `name`, restored in place into `current` where possible."""
        assert self._path is not None
        try:
            decoder = StateDecoder(safetensors.torch.load_file(self._path), self._device)
            return decoder.decode(self._header["parts"][name], current)
        except (
            safetensors.SafetensorError,
            AttributeError,
            LookupError,
            RuntimeError,
            ValueError,
        ) as error:
            raise RunError(
                f"cannot restore the {name} from {self._path} ({error}); delete it to start again"
            ) from None

    def is_due(self) -> bool:
        """Return whether enough time has passed since the last write to be worth another."""
        return self._path is not None and time.monotonic() >= self._next_save_time

    def save(self, stage: Stage, epoch: int, parts: Mapping[str, Any]) -> None:
        """Replace the checkpoint atomically. If the write fails, the previous one remains."""
        if self._path is None:
            return
        start_time = time.monotonic()
        tensors: dict[str, Tensor] = {}
        header = {
            "format_version": _FORMAT_VERSION,
            "identity": self._identity,
            "pretraining_data": self._pretraining_digest,
            "stage": stage,
            "epoch": epoch,
            "parts": {name: encode_state(part, tensors) for name, part in parts.items()},
        }
        content = safetensors.torch.save(tensors, {_METADATA_KEY: json.dumps(header)})
        try:
            write_atomically(self._path, content)
        except OSError as error:
            advice = "; the run can resume from its last checkpoint" if self._path.exists() else ""
            raise RunError(
                f"cannot write to {self._path.parent}: {error.strerror}{advice}"
            ) from None
        end_time = time.monotonic()
        self._next_save_time = end_time + _TRAINING_TO_WRITING_RATIO * (end_time - start_time)

    def delete(self) -> None:
        if self._path is not None:
            self._path.unlink(missing_ok=True)


def _read_header(path: Path) -> dict[str, Any]:
    advice = f"start again with {format_parameter('overwrite', True)}"
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = dict(json.loads(file.metadata()[_METADATA_KEY]))
    except (OSError, safetensors.SafetensorError, LookupError, TypeError, ValueError) as error:
        raise RunError(f"{path} is damaged ({error}); {advice}") from None
    if (version := header.get("format_version")) != _FORMAT_VERSION:
        raise RunError(
            f"{path} has format version {version!r}, but this Lightloom reads only version "
            f"{_FORMAT_VERSION}; {advice}"
        )
    return header


def _describe_differences(stored: RunIdentity, requested: RunIdentity) -> str:
    names = [name for name in stored | requested if stored.get(name) != requested.get(name)]
    # Another model or preset has other settings too, which would only lengthen the message.
    if {"method", "control", "preset"} & set(names):
        names = [name for name in names if not name.startswith("setting ")]
    return ", ".join(
        name if name == "data" else f"{name} ({stored.get(name)}, not {requested.get(name)})"
        for name in names
    )


def _create_mismatch_error(directory: Path, differences: str) -> RunError:
    return RunError(
        f"{directory} holds an unfinished run that differs in: {differences}; resume it as it was "
        "started, choose another directory, "
        f"or replace it with {format_parameter('overwrite', True)}"
    )
