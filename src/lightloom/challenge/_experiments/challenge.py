"""A challenge: many methods, their baselines and their seeds, in one resumable directory."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from lightloom._devices import DeviceLike
from lightloom._errors import RunError
from lightloom._experiment_io import (
    check_same_experiment,
    open_experiment_directory,
    read_manifest,
    write_manifest,
)
from lightloom._io import RESULT, PathLike, expand_path
from lightloom._parameters import format_parameter
from lightloom.challenge._execution import open_executor
from lightloom.challenge._execution.jobs import TrainingJob
from lightloom.challenge._execution.protocol import JobFailure
from lightloom.challenge._experiments.stored_runs import StoredRunValidator
from lightloom.challenge._registry import METHODS, find_method
from lightloom.challenge._training.method import Method, Plan
from lightloom.challenge._training.record import RunRecord
from lightloom.challenge._training.storage import read_record
from lightloom.data import Dataset

# In version 1, the default preset of every built-in method was `paper`.
_MANIFEST_VERSION = 2


class Failure(NamedTuple):
    """A run that did not finish.

    Args:
        name: The method's name, or `method-control` for a baseline.
        seed: The run's seed.
        reason: The error, in one line.

    Example:
        >>> Failure("qnn-mlp", 0, "training diverged").name
        'qnn-mlp'
    """

    name: str
    seed: int
    reason: str


@dataclass(frozen=True)
class Challenge:
    """The result of `run_challenge`.

    Args:
        folder: The output directory.
        dataset: The data that every run was trained and scored on.
        methods: The built-in and the requested methods, by name.
        quick: Whether the runs have their methods' `quick` settings.
        records: All finished runs in `folder`, those of earlier calls included, sorted by name and
            seed.
        failures: The runs that failed in this call.

    Example:
        >>> from lightloom.data import Dataset, LabelledImages
        >>> rng = np.random.default_rng(0)
        >>> parts = [LabelledImages(rng.random((12, 4, 4), "f"), np.arange(12) % 2) for _ in "ab"]
        >>> dataset = Dataset("noise", *parts, ("even", "odd"))
        >>> result = run_challenge(dataset, "out", ["reference-cnn"], quick=True, processes=1)
        >>> result.folder_of(result.records[0]).as_posix()
        'out/reference-cnn/seed-0'
    """

    folder: Path
    dataset: Dataset
    methods: Mapping[str, Method[Any]]
    quick: bool
    records: tuple[RunRecord, ...]
    failures: tuple[Failure, ...]

    def folder_of(self, record: RunRecord) -> Path:
        """Locate a run.

        Args:
            record: One of `records`.

        Returns:
            The directory from which `load_run` loads that run.
        """
        return _get_run_directory(expand_path(self.folder), record.name, record.seed)


def run_challenge(
    dataset: Dataset,
    out: PathLike | None = None,
    methods: Iterable[Method[Any] | str] = METHODS.values(),
    *,
    preset: str | None = None,
    quick: bool = False,
    seeds: int | None = None,
    processes: int | None = None,
    scheduler: str | None = None,
    device: DeviceLike = "cpu",
    overwrite: bool = False,
    on_start: Callable[[Path, int, int], None] = lambda directory, finished, pending: None,
    on_run: Callable[[RunRecord | Failure], None] = lambda run: None,
    on_note: Callable[[str], None] = lambda text: None,
) -> Challenge:
    """Train and save the runs of each method and its baselines that `out` does not hold yet.

    A run that fails does not stop the others.

    Args:
        dataset: The data to train and score on.
        out: The output directory. Pass it again to resume. Default: a new one under `./runs`.
        methods: Methods, or the names of built-in ones. Default: all built-in methods.
        preset: The name of the settings. Default: the preset with which `out` was started, or else
            each method's first.
        quick: Apply each method's `quick` settings, and default to one seed.
        seeds: The number of runs of each model, with seeds from 0. Default: `Method.seeds`.
        processes: The number of local runs at a time. Default: one for each CPU core, as memory
            allows, or one on a GPU.
        scheduler: The address of a Dask scheduler, to run on its cluster instead.
        device: Where the models run, such as "cuda".
        overwrite: Replace runs in `out` that have other data or settings.
        on_start: Called before training, with the directory and the numbers of finished and of
            pending runs.
        on_run: Called with the record or the `Failure` of each run as it ends.
        on_note: Called with messages about the cluster.

    Returns:
        All finished runs in the directory, and this call's failures.

    Raises:
        RunError: Before any training, if an argument is invalid, or `out` is in use, belongs to
            another command or holds other runs and `overwrite` is not set. Later, if the
            scheduler is lost.

    Example:
        >>> from lightloom.data import Dataset, LabelledImages
        >>> rng = np.random.default_rng(0)
        >>> parts = [LabelledImages(rng.random((12, 4, 4), "f"), np.arange(12) % 2) for _ in "ab"]
        >>> dataset = Dataset("noise", *parts, ("even", "odd"))
        >>> result = run_challenge(dataset, "out", ["reference-cnn"], quick=True, processes=1)
        >>> [(record.name, record.seed) for record in result.records]
        [('reference-cnn', 0)]
    """
    selected = [find_method(method) if isinstance(method, str) else method for method in methods]
    _check_request(selected, preset, seeds)
    known_methods = {**METHODS, **{method.name: method for method in selected}}
    pending_jobs: deque[TrainingJob] = deque()
    with (
        open_executor(dataset, pending_jobs, processes, scheduler, str(device), on_note) as results,
        open_experiment_directory("challenge", out, overwrite) as directory,
    ):
        store = _ChallengeStore(directory, dataset, known_methods, preset, quick, overwrite)
        jobs = store.build_jobs(selected, seeds, str(device))
        pending_jobs.extend(job for job in jobs if job.directory not in store.records)
        if not overwrite:
            for job in pending_jobs:
                store.check_vacant(job)
        write_manifest("challenge", directory, store.manifest)
        on_start(directory, len(jobs) - len(pending_jobs), len(pending_jobs))

        failures = []
        for job, result in results:
            if isinstance(result, JobFailure):
                failures.append(Failure(job.plan.name, job.seed, result.reason))
                on_run(failures[-1])
            else:
                store.records[job.directory] = job.save_files(result)
                on_run(store.records[job.directory])
    records = tuple(sorted(store.records.values(), key=lambda record: (record.name, record.seed)))
    return Challenge(directory, dataset, known_methods, quick, records, tuple(sorted(failures)))


def list_controls(method: Method[Any]) -> list[str | None]:
    """Return the `control` arguments that select the method itself and each of its baselines."""
    return [None, *(baseline.name for baseline in method.controls)]


def _check_request(methods: Sequence[Method[Any]], preset: str | None, seeds: int | None) -> None:
    if seeds is not None and seeds < 1:
        raise RunError(f"seeds must be at least 1, got {seeds}")
    # Case-folded, because file systems may ignore case.
    names = [
        method.plan(preset, control).name.casefold()
        for method in methods
        for control in list_controls(method)
    ]
    for name in names:
        if names.count(name) > 1 or name.startswith(".") or Path(name).name != name:
            raise RunError(
                f"each method and control needs a name of its own that is valid for a directory, "
                f"got {name!r}"
            )


class _ChallengeStore:
    """A locked challenge directory: its manifest, and the stored runs that belong to it."""

    def __init__(
        self,
        directory: Path,
        dataset: Dataset,
        methods: Mapping[str, Method[Any]],
        preset: str | None,
        quick: bool,
        overwrite: bool,
    ) -> None:
        self._directory = directory
        self._methods = methods
        self._preset = preset
        self._quick = quick
        self._validator = StoredRunValidator(dataset)
        stored_records = {
            run_directory: record
            for run_directory, record in _read_records(directory).items()
            if self._validator.has_same_data(record)
        }
        self._stored_presets = {record.method: record.preset for record in stored_records.values()}
        self.manifest: dict[str, Any] = {
            "format_version": _MANIFEST_VERSION,
            "data_sha256": self._validator.data.sha256,
            "preset": preset,
            "quick": quick,
        }
        stored_manifest = read_manifest("challenge", directory)
        if stored_manifest is not None and self._check_resumable(stored_manifest, overwrite):
            self.manifest = stored_manifest
        else:
            self._stored_presets.clear()
        self.records: dict[Path, RunRecord] = {}
        for run_directory, record in stored_records.items():
            with suppress(RunError):
                self.records[run_directory] = self._validate_record(record, run_directory)

    def build_jobs(
        self, methods: Sequence[Method[Any]], seeds: int | None, device: str
    ) -> list[TrainingJob]:
        """Return a job for every run, ordered by seed, so that every model gets a result early."""
        jobs = []
        for method in methods:
            seed_count = seeds or (1 if self._quick else method.seeds)
            for control in list_controls(method):
                plan = self._build_plan(method, control)
                for seed in range(seed_count):
                    run_directory = _get_run_directory(self._directory, plan.name, seed)
                    jobs.append(TrainingJob(plan, seed, run_directory, device))
        return sorted(jobs, key=lambda job: job.seed)

    def check_vacant(self, job: TrainingJob) -> None:
        """Raise `RunError` with the cause if a pending job would replace a stored run."""
        if not (job.directory / RESULT).exists():
            return
        advice = f"replace it with {format_parameter('overwrite', True)}"
        try:
            self._validator.validate(read_record(job.directory / RESULT), job.directory, job.plan)
        except RunError as error:
            raise RunError(f"{error}; {advice}") from None
        raise RunError(f"{job.directory} holds a run of another model or seed; {advice}")

    def _check_resumable(self, stored_manifest: Mapping[str, Any], overwrite: bool) -> bool:
        """Return whether the stored challenge is this one. If not, raise unless `overwrite`."""
        changed_keys = self._find_changed_keys(stored_manifest)
        if overwrite or not changed_keys:
            return not changed_keys
        if changed_keys == ["preset"] and (stored_preset := stored_manifest.get("preset")):
            raise RunError(
                f"{self._directory} holds a challenge that differs in: preset; resume it with "
                f"{format_parameter('preset', stored_preset)}, choose another directory, "
                f"or replace it with {format_parameter('overwrite', True)}"
            )
        check_same_experiment("challenge", self._directory, changed_keys)
        return False

    def _find_changed_keys(self, stored_manifest: Mapping[str, Any]) -> list[str]:
        changed_keys = [
            key for key, value in self.manifest.items() if stored_manifest.get(key) != value
        ]
        initial_presets = set(self._stored_presets.values())
        if stored_manifest.get("format_version") == 1:
            changed_keys.remove("format_version")
            initial_presets = initial_presets or {"paper"}
        # A challenge that was started with the default preset may be resumed under its name.
        if stored_manifest.get("preset") is None and initial_presets == {self._preset}:
            changed_keys.remove("preset")
        return changed_keys

    def _build_plan(self, method: Method[Any], control: str | None) -> Plan:
        preset = self._preset
        if preset is None:
            # A directory keeps the preset that it was started with, even if the default changes.
            version_default = "paper" if self.manifest["format_version"] == 1 else None
            candidates = (self._stored_presets.get(method.name), version_default)
            preset = next((name for name in candidates if name in method.presets), None)
        return method.plan(preset, control, quick=self._quick)

    def _validate_record(self, record: RunRecord, run_directory: Path) -> RunRecord:
        # A user's method from an earlier call stays in the report, with unchecked settings.
        method = self._methods.get(record.method)
        plan = None if method is None else self._build_plan(method, record.control)
        return self._validator.validate(record, run_directory, plan)


def _get_run_directory(directory: Path, name: str, seed: int) -> Path:
    return directory / name / f"seed-{seed}"


def _read_records(directory: Path) -> dict[Path, RunRecord]:
    """Return each readable record that is in the run directory of its own name and seed."""
    records = {}
    for path in directory.glob(f"*/seed-*/{RESULT}"):
        with suppress(RunError):
            record = read_record(path)
            if path.parent == _get_run_directory(directory, record.name, record.seed):
                records[path.parent] = record
    return records
