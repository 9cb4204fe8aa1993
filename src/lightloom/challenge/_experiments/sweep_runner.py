"""Running a sweep, in one resumable directory."""

import json
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lightloom._devices import DeviceLike
from lightloom._experiment_io import (
    check_same_experiment,
    open_experiment_directory,
    read_manifest,
    write_manifest,
)
from lightloom._io import PathLike
from lightloom.challenge._execution import open_executor
from lightloom.challenge._experiments.result_store import SweepJob, SweepResultStore
from lightloom.challenge._experiments.search_space import (
    SearchSpace,
    TPESearch,
    build_search_spaces,
    list_ignored_settings,
)
from lightloom.challenge._experiments.stored_runs import StoredRunValidator
from lightloom.challenge._experiments.sweep import FORMAT_VERSION, Measurement, Sweep, SweepResult
from lightloom.challenge._training.subsets import held_out
from lightloom.data import Dataset, Fingerprints


def run_sweep(
    sweep: Sweep,
    dataset: Dataset,
    out: PathLike | None = None,
    *,
    processes: int | None = None,
    scheduler: str | None = None,
    device: DeviceLike = "cpu",
    overwrite: bool = False,
    on_start: Callable[[Path, int], None] = lambda directory, measurement_count: None,
    on_run: Callable[[Measurement], None] = lambda measurement: None,
    on_note: Callable[[str], None] = lambda text: None,
) -> SweepResult:
    """Train and score the runs of a sweep that `out` does not hold yet.

    A point that fails does not stop the others.

    Args:
        sweep: The grid or the search.
        dataset: The data. Unless `sweep.on_test`, the sweep runs on `held_out(dataset)`, and
            neither trains nor scores on the test images.
        out: The output directory. Pass it again to resume, or to add seeds, trials, grid values or
            baselines. Default: a new one under `./runs`.
        processes: The number of local runs at a time, each on one thread. Default: one for each
            CPU core, as memory allows, or one on a GPU.
        scheduler: The address of a Dask scheduler, to run on its cluster instead.
        device: Where the models run, such as "cuda".
        overwrite: Replace another sweep in `out`, and damaged runs. Runs with the same data and
            settings are still reused.
        on_start: Called before training, with the directory and the number of measurements.
        on_run: Called with each measurement, stored ones included.
        on_note: Called with messages about the cluster.

    Returns:
        Every point of the sweep.

    Raises:
        RunError: If the sweep or an argument is invalid, `out` is in use or belongs to another
            command, it holds another sweep and `overwrite` is not set, or the scheduler is lost.

    Example:
        >>> from lightloom.data import Dataset, LabelledImages
        >>> rng = np.random.default_rng(0)
        >>> parts = [LabelledImages(rng.random((12, 4, 4), "f"), np.arange(12) % 2) for _ in "ab"]
        >>> dataset = Dataset("noise", *parts, ("even", "odd"))
        >>> sweep = Sweep(find_method("reference-cnn"), grid={"epochs": [1, 2]}, seeds=1)
        >>> [point.values for point in run_sweep(sweep, dataset, "out", processes=1).points]
        [{'epochs': 1}, {'epochs': 2}]

    References:
        Bergstra, Bardenet, Bengio and Kégl, *Algorithms for Hyper-Parameter Optimization*, 2011.
    """
    reserved_images = None
    if not sweep.on_test:
        # A caller may withhold the test images entirely.
        if dataset.test is not None:
            reserved_images = Fingerprints.from_images(dataset.test.images)
        dataset = held_out(dataset)
    spaces = build_search_spaces(sweep, len(dataset.train))
    searches = {space: TPESearch(sweep, space) for space in spaces if space.ranges}
    validator = StoredRunValidator(dataset)
    manifest = _build_manifest(sweep, spaces, validator.data.sha256)
    pending_jobs: deque[SweepJob] = deque()
    with (
        open_executor(dataset, pending_jobs, processes, scheduler, str(device), on_note) as results,
        open_experiment_directory("sweep", out, overwrite) as directory,
    ):
        stored_manifest = read_manifest("sweep", directory)
        if stored_manifest is not None and not overwrite:
            changed_keys = _find_changed_keys(manifest, stored_manifest, spaces)
            check_same_experiment("sweep", directory, changed_keys)
        write_manifest("sweep", directory, manifest)
        on_start(directory, sweep.seeds * sum(space.size for space in spaces))
        store = SweepResultStore(
            sweep=sweep,
            directory=directory,
            dataset=dataset,
            validator=validator,
            reserved_images=reserved_images,
            pending_jobs=pending_jobs,
            on_run=on_run,
            overwrite=overwrite,
            device=str(device),
        )
        for space in spaces:
            for candidate in space.candidates:
                store.request_candidate(candidate)
        _request_trials(searches.values(), store)
        for job, result in results:
            store.record_result(job, result)
            _request_trials(searches.values(), store)

    numbered_candidates = [
        entry for space in spaces for entry in enumerate(searches.get(space, space).candidates)
    ]
    return SweepResult(
        directory,
        sweep,
        spaces[0].plan.preset,
        dataset,
        tuple(store.build_point(candidate, number) for number, candidate in numbered_candidates),
        store.compute_image_accuracies([candidate for _, candidate in numbered_candidates]),
    )


def _request_trials(searches: Iterable[TPESearch], store: SweepResultStore) -> None:
    for search in searches:
        for candidate in search.draw_candidates(store.compute_objective):
            store.request_candidate(candidate)


def _build_manifest(
    sweep: Sweep, spaces: Sequence[SearchSpace], data_sha256: str
) -> dict[str, Any]:
    plan = spaces[0].plan
    manifest = {
        "format_version": FORMAT_VERSION,
        "method": plan.method,
        "preset": [plan.preset, plan.settings.model_dump(mode="json", exclude_defaults=True)],
        "data_sha256": data_sha256,
        "settings": [[space.plan.control, space.fixed_values] for space in spaces],
        "points": [
            [space.plan.control, candidate.values]
            for space in spaces
            for candidate in space.candidates
        ],
        "search": [
            [space.plan.control, list(space.ranges.items()), sweep.search_seed, sweep.at_once]
            for space in spaces
            if space.ranges
        ],
        "trials": sweep.trials if sweep.search else 0,
        "seeds": sweep.seeds,
    }
    # Through JSON, so that it compares equal to a stored manifest.
    return dict(json.loads(json.dumps(manifest, default=asdict)))


def _find_changed_keys(
    manifest: Mapping[str, Any], stored_manifest: Mapping[str, Any], spaces: Sequence[SearchSpace]
) -> list[str]:
    """Return the keys by which the new report would lack a result that the stored sweep has."""
    ignored = {space.plan.control: list_ignored_settings(space.plan) for space in spaces}
    changed_keys = []
    for key, value in manifest.items():
        stored_value = stored_manifest.get(key)
        is_covered = value == stored_value
        with suppress(TypeError, ValueError):  # A damaged value counts as changed.
            if key in ("trials", "seeds"):
                is_covered = value >= stored_value
            elif key in ("settings", "points", "search"):
                stored_entries = _serialise_entries(key, stored_value, ignored)
                is_covered = stored_entries <= _serialise_entries(key, value, ignored)
        if not is_covered:
            changed_keys.append(key)
    return changed_keys


def _serialise_entries(
    key: str, entries: Any, ignored: Mapping[str | None, frozenset[str]]
) -> set[str]:
    """Serialise a manifest's `[control, values, ...]` entries, without settings of no effect.

    0.3.0 also listed `augment` and `settle` for models that are fitted without epochs.
    """
    serialised = set()
    for control, values, *search_options in entries:
        ignored_names = ignored.get(control, ())
        items = [item for item in dict(values).items() if item[0] not in ignored_names]
        if key != "search":
            serialised.add(json.dumps([control, dict(items)], sort_keys=True))
        elif items:
            # The order of a search's names determines its draws.
            serialised.add(json.dumps([control, items, search_options], sort_keys=True))
    return serialised
