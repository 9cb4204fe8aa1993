"""Training and scoring jobs.

A run is sent to and from a worker as the bytes of its files, so workers need no shared disk.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightloom._io import RESULT, write_files
from lightloom.challenge._execution.protocol import JobFunction, call_single_threaded
from lightloom.challenge._loading import load_run
from lightloom.challenge._training.classifier import Classifier
from lightloom.challenge._training.code_digest import serialize_code_digest
from lightloom.challenge._training.method import Method, Plan, Task
from lightloom.challenge._training.noise_settings import NoiseSettings
from lightloom.challenge._training.record import RunRecord
from lightloom.challenge._training.scoring import compute_score
from lightloom.challenge._training.settings import Settings
from lightloom.challenge._training.storage import read_record, serialize_run
from lightloom.challenge._training.trainer import train
from lightloom.data import Dataset, Fingerprints

type RunFiles = Mapping[str, bytes]


@dataclass(frozen=True)
class TrainingJob:
    """Train one seed of a plan. Its result is the run's files, which belong in `directory`."""

    plan: Plan
    seed: int
    directory: Path
    device: str
    single_threaded: bool = False
    reserved_images: Fingerprints | None = None
    """Images outside the job's data set that pretraining must not use: a sweep's test images."""

    def build_function(self) -> JobFunction[RunFiles]:
        plan = self.plan
        if self.reserved_images is not None:
            build = partial(_build_with_reserved_images, plan.trained.build, self.reserved_images)
            plan = replace(plan, trained=replace(plan.trained, build=build))
        function = partial(_train_run, plan, self.seed, self.device)
        return partial(call_single_threaded, function) if self.single_threaded else function

    def save_files(self, files: RunFiles) -> RunRecord:
        write_files(self.directory, {**serialize_code_digest(self.plan), **files}, overwrite=True)
        return read_record(self.directory / RESULT)


@dataclass(frozen=True)
class ScoringJob:
    """Score the run in `directory` under noise. Its result is the accuracy."""

    method: Method[Any]
    directory: Path
    noise: NoiseSettings
    device: str

    def build_function(self) -> JobFunction[float]:
        files = _read_run_files(self.directory)
        function = partial(_score_run, self.method, files, self.noise, self.device)
        return partial(call_single_threaded, function)


def _train_run(plan: Plan, seed: int, device: str, dataset: Dataset) -> RunFiles:
    return serialize_run(train(plan, dataset, seed=seed, device=device))


def _score_run(
    method: Method[Any], files: RunFiles, noise: NoiseSettings, device: str, dataset: Dataset
) -> float:
    with TemporaryDirectory() as directory:
        write_files(directory, files)
        run = load_run(directory, method, device=device)
    result = compute_score(
        run,
        dataset,
        noise=noise.build_noise(),
        shots=noise.shots,
        seed=run.record.seed,
        noise_names=noise.noise_arguments.keys(),
    )
    return result.accuracy


def _read_run_files(directory: Path) -> RunFiles:
    paths = [*sorted(directory.glob("*.safetensors")), directory / RESULT]
    # `load_run` reports a missing file.
    return {path.name: path.read_bytes() for path in paths if path.is_file()}


def _build_with_reserved_images(
    build: Callable[[Task, Any], Classifier], reserved: Fingerprints, task: Task, settings: Settings
) -> Classifier:
    def is_scored_or_reserved(images: NDArray[np.float32]) -> NDArray[np.bool_]:
        mask = reserved.find_copies(images)
        mask[~mask] = task.is_scored(images[~mask])
        return mask

    return build(replace(task, is_scored=is_scored_or_reserved), settings)
