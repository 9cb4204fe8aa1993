"""A sweep's runs on disk.

A run's directory is named by a digest of its data and settings, so points that differ only in
noise share their runs.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightloom._errors import RunError
from lightloom._experiment_io import encode_json
from lightloom._io import RESULT, compute_digest, read_json_object, write_files
from lightloom._parameters import format_parameter
from lightloom.challenge._execution.jobs import ScoringJob, TrainingJob
from lightloom.challenge._execution.protocol import JobFailure
from lightloom.challenge._experiments.search_space import Candidate
from lightloom.challenge._experiments.stored_runs import StoredRunValidator
from lightloom.challenge._experiments.sweep import FORMAT_VERSION, Measurement, Point, Sweep
from lightloom.challenge._training.noise_settings import IDEAL, NoiseSettings
from lightloom.challenge._training.record import RunRecord
from lightloom.challenge._training.storage import read_record
from lightloom.data import Dataset, Fingerprints

type SweepJob = TrainingJob | ScoringJob
type _Score = float | JobFailure


@dataclass
class _RunState:
    """One seed of one model. Its training has ended when `scores` has the key `IDEAL`."""

    directory: Path
    seed: int
    scores: dict[NoiseSettings, _Score] = field(default_factory=dict)
    pending: dict[NoiseSettings, list[Candidate]] = field(default_factory=dict)
    """The candidates that wait for each score."""
    parameter_count: int | None = None
    train_seconds: float = 0.0
    is_correct: NDArray[np.bool_] | None = None
    """For each scored image, without noise."""


@dataclass
class SweepResultStore:
    """Adds the jobs that a candidate needs to `pending_jobs`, and records their results."""

    sweep: Sweep
    directory: Path
    dataset: Dataset
    validator: StoredRunValidator
    reserved_images: Fingerprints | None
    pending_jobs: deque[SweepJob]
    on_run: Callable[[Measurement], None]
    overwrite: bool
    device: str
    _runs: dict[Path, _RunState] = field(default_factory=dict, init=False)

    def request_candidate(self, candidate: Candidate) -> None:
        """Report each seed's score if it is known, and otherwise queue the job that it needs."""
        for seed, run_directory in enumerate(self._list_run_directories(candidate)):
            if candidate.error is not None:
                self._notify(candidate, seed, JobFailure(candidate.error), is_new=True)
                continue
            if run_directory not in self._runs:
                self._runs[run_directory] = _RunState(run_directory, seed)
                self._load_or_train(self._runs[run_directory], candidate)
            run = self._runs[run_directory]
            if IDEAL in run.scores and candidate.noise not in run.pending:
                self._load_or_score(run, candidate.noise)
            if candidate.noise in run.scores:
                self._notify(candidate, seed, run.scores[candidate.noise], is_new=False)
            else:
                run.pending.setdefault(candidate.noise, []).append(candidate)

    def record_result(self, job: SweepJob, result: Any) -> None:
        """Save a job's result, queue the jobs that waited for it, and report the new scores."""
        run = self._runs[job.directory]
        if isinstance(job, ScoringJob):
            run.scores[job.noise] = result
            if not isinstance(result, JobFailure):
                self._write_score(run, job.noise, result)
        else:
            if isinstance(result, JobFailure):
                run.scores[IDEAL] = result
            else:
                self._add_record(run, job.save_files(result))
            for noise in run.pending:
                self._load_or_score(run, noise)
        for noise in [noise for noise in run.pending if noise in run.scores]:
            for candidate in run.pending.pop(noise):
                self._notify(candidate, run.seed, run.scores[noise], is_new=True)

    def compute_objective(self, candidate: Candidate) -> float | None:
        """Return the mean accuracy, or None until all seeds have ended.

        A failed seed counts as 0, so that a search avoids the region.
        """
        scores = self._get_scores(candidate)
        if scores is None:
            return None
        return sum(score for score in scores if not isinstance(score, JobFailure)) / len(scores)

    def build_point(self, candidate: Candidate, number: int) -> Point:
        """Summarise a candidate whose seeds have all ended."""
        scores = self._get_scores(candidate)
        assert scores is not None
        accuracies = [score for score in scores if not isinstance(score, JobFailure)]
        reasons = [score.reason for score in scores if isinstance(score, JobFailure)]
        trained = [run for run in self._get_runs(candidate) if run.parameter_count is not None]
        parameter_counts = [run.parameter_count or 0 for run in trained]
        return Point(
            control=candidate.plan.control,
            number=number,
            values=candidate.values,
            settings=candidate.settings,
            accuracy=fmean(accuracies) if accuracies else None,
            deviation=stdev(accuracies) if len(accuracies) > 1 else None,
            accuracies=tuple(None if isinstance(score, JobFailure) else score for score in scores),
            parameters=round(fmean(parameter_counts)) if trained else None,
            train_seconds=fmean(run.train_seconds for run in trained) if trained else None,
            folder=self._get_model_directory(candidate) if trained else None,
            failure=reasons[0] if reasons else None,
        )

    def compute_image_accuracies(
        self, candidates: list[Candidate]
    ) -> dict[str, NDArray[np.float32]]:
        """Return `SweepResult.image_accuracies`."""
        image_accuracies = {}
        noisy_models = set()
        for candidate in candidates:
            model_directory = self._get_model_directory(candidate)
            if candidate.noise != IDEAL:
                noisy_models.add(model_directory)
            runs = self._get_runs(candidate)
            rows = [run.is_correct for run in runs if run.is_correct is not None]
            if len(rows) == self.sweep.seeds:
                image_accuracies[model_directory] = np.mean(rows, axis=0, dtype=np.float32)
        return {key: value for key, value in image_accuracies.items() if key not in noisy_models}

    def _get_model_directory(self, candidate: Candidate) -> str:
        plan = candidate.plan
        # Without defaults, so that a setting which a later release adds does not change the digest.
        settings = plan.settings.model_dump(mode="json", exclude_defaults=True)
        digest = compute_digest(self.validator.data.sha256, plan.method, plan.control, settings)
        return f"runs/{digest}"

    def _list_run_directories(self, candidate: Candidate) -> list[Path]:
        model_directory = self.directory / self._get_model_directory(candidate)
        return [model_directory / f"seed-{seed}" for seed in range(self.sweep.seeds)]

    def _get_runs(self, candidate: Candidate) -> list[_RunState]:
        if candidate.error is not None:
            return []
        return [self._runs[directory] for directory in self._list_run_directories(candidate)]

    def _get_scores(self, candidate: Candidate) -> list[_Score] | None:
        if candidate.error is not None:
            return [JobFailure(candidate.error)] * self.sweep.seeds
        runs = self._get_runs(candidate)
        if any(candidate.noise not in run.scores for run in runs):
            return None
        return [run.scores[candidate.noise] for run in runs]

    def _load_or_train(self, run: _RunState, candidate: Candidate) -> None:
        if (run.directory / RESULT).exists():
            try:
                record = read_record(run.directory / RESULT)
                record = self.validator.validate(record, run.directory, candidate.plan)
                self._add_record(run, record)
                return
            except RunError as error:
                if not self.overwrite:
                    advice = f"replace it with {format_parameter('overwrite', True)}"
                    raise RunError(f"{error}; {advice}") from None
        for stale_score in run.directory.glob("score-*.json"):
            stale_score.unlink()
        job = TrainingJob(
            candidate.plan,
            run.seed,
            run.directory,
            self.device,
            single_threaded=True,
            reserved_images=self.reserved_images,
        )
        self.pending_jobs.append(job)

    def _add_record(self, run: _RunState, record: RunRecord) -> None:
        run.scores[IDEAL] = record.accuracy
        run.parameter_count = record.parameters
        run.train_seconds = record.train_seconds
        if record.predictions is not None:
            is_correct = np.array(record.predictions) == self.dataset.test.labels
            run.is_correct = is_correct[~self.validator.is_training_copy]

    def _load_or_score(self, run: _RunState, noise: NoiseSettings) -> None:
        """Get the score under `noise`, or queue its job, for a run whose training has ended."""
        if noise in run.scores:
            return
        if isinstance(failure := run.scores[IDEAL], JobFailure):
            run.scores[noise] = failure
        elif (accuracy := self._read_score(run, noise)) is not None:
            run.scores[noise] = accuracy
        else:
            job = ScoringJob(self.sweep.method, run.directory, noise, self.device)
            self.pending_jobs.appendleft(job)

    def _read_score(self, run: _RunState, noise: NoiseSettings) -> float | None:
        stored = read_json_object(run.directory / _get_score_name(noise)) or {}
        # 0.3.0 excluded no copies of training images, so its scores hold only if there are none.
        is_current = stored.get("excluded_images", 0) == self.validator.is_training_copy.sum()
        accuracy = stored.get("accuracy")
        if stored.get("format_version") == FORMAT_VERSION and is_current:
            return float(accuracy) if isinstance(accuracy, int | float) else None
        return None

    def _write_score(self, run: _RunState, noise: NoiseSettings, accuracy: float) -> None:
        content = {
            "format_version": FORMAT_VERSION,
            "noise": noise.model_dump(exclude_none=True),
            "accuracy": accuracy,
            "excluded_images": int(self.validator.is_training_copy.sum()),
        }
        write_files(run.directory, {_get_score_name(noise): encode_json(content)}, overwrite=True)

    def _notify(self, candidate: Candidate, seed: int, score: _Score, *, is_new: bool) -> None:
        accuracy = None if isinstance(score, JobFailure) else score
        reason = score.reason if isinstance(score, JobFailure) else None
        self.on_run(
            Measurement(candidate.plan.name, candidate.values, seed, accuracy, reason, is_new)
        )


def _get_score_name(noise: NoiseSettings) -> str:
    return f"score-{compute_digest(noise.model_dump(exclude_none=True))}.json"
