"""Reloading a run's data set, and loading other data with the same arguments."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote_from_bytes, unquote_to_bytes

from lightloom._errors import RunError
from lightloom._parameters import format_parameter
from lightloom.challenge._training.pixel_statistics import PixelStatistics
from lightloom.challenge._training.record import DataDescription, Run, RunRecord
from lightloom.challenge._training.subsets import held_out
from lightloom.data import DIGITS, DataError, Dataset, find_class_name, load_dataset, select_classes

# Marks a percent-encoded path. No absolute path starts with it.
_URI_PREFIX = "file:"


def encode_load_arguments(dataset: Dataset) -> dict[str, Any] | None:
    """Return `dataset.load_arguments` as JSON, which cannot hold a path that is not Unicode."""
    if dataset.load_arguments is None:
        return None
    arguments = dict(dataset.load_arguments)
    if (source := arguments["source"]) is not None:
        try:
            source.encode()
        except UnicodeEncodeError:
            arguments["source"] = _URI_PREFIX + quote_from_bytes(os.fsencode(source))
    return arguments


def get_load_arguments(record: RunRecord) -> dict[str, Any]:
    """Return the run's arguments of `load_dataset`, or as many as an older record implies."""
    data = record.data
    if record.load_arguments is None:
        return {
            "source": None if data.source == DIGITS else data.source,
            "split_seed": data.split_seed or 0,
            "image_size": data.image_shape,
            "classes": data.class_names,
        }
    arguments: dict[str, Any] = {**record.load_arguments, "image_size": data.image_shape}
    if (arguments["source"] or "").startswith(_URI_PREFIX):
        encoded = arguments["source"].removeprefix(_URI_PREFIX)
        arguments["source"] = os.fsdecode(unquote_to_bytes(encoded))
    return arguments


def find_training_split(record: RunRecord, dataset: Dataset) -> Dataset | None:
    """Return `dataset` or, as in a sweep, `held_out(dataset)`, if the run was trained on it."""
    if len(dataset.train) == record.data.train_images + record.data.test_images:
        dataset = held_out(dataset)
    return dataset if DataDescription.from_dataset(dataset).sha256 == record.data.sha256 else None


def reload_dataset(run: Run, overrides: Mapping[str, Any] | None = None) -> Dataset:
    """Load the run's own data, with `overrides` in place of some stored arguments.

    Raises:
        RunError: If the data cannot be found, or have changed.
        DataError: If they cannot be read.
    """
    arguments = get_load_arguments(run.record) | dict(overrides or {})
    errors: list[Exception] = []
    for source in _find_sources(run, arguments["source"]):
        arguments["source"] = source
        try:
            dataset = load_dataset(**arguments)
        except DataError as error:
            errors.append(error)
            continue
        if find_training_split(run.record, dataset) is not None:
            return dataset
        advice = "restore it"
        if run.record.load_arguments is None or overrides:
            advice += f", or pass the same {format_parameter('pixel_max')} as in training"
        errors.append(
            RunError(
                f"{dataset.source} is not as it was in training, so the run's test images cannot "
                f"be read again; {advice}"
            )
        )
    if errors:
        raise errors[0]
    raise RunError(f"the run's data, {arguments['source']}, are missing")


def load_other_dataset(run: Run, source: str, overrides: Mapping[str, Any]) -> Dataset:
    """Load `source` with the run's image size, split seed, pixel range and class selection."""
    stored = get_load_arguments(run.record)
    arguments = {**stored, "source": source, "classes": None, **overrides}
    try:
        dataset = load_dataset(**arguments)
    except DataError:
        if "pixel_max" in overrides or arguments.get("pixel_max") is None:
            raise
        # Image files state their own range, and another table may have a wider one.
        arguments["pixel_max"] = None
        dataset = load_dataset(**arguments)

    classes = [
        name for name in stored["classes"] or () if find_class_name(name, dataset.class_names)
    ]
    if 2 <= len(classes) < len(dataset.class_names):
        selection = select_classes(dataset, classes)
        # An older record does not say whether its classes were selected, but its hash does.
        if run.record.load_arguments or find_training_split(run.record, selection):
            return selection
    return dataset


def recover_dataset(run: Run, candidate: Dataset | None = None) -> Dataset | None:
    """Return the run's own data: `candidate` if it is equal, else from its source, else None."""
    if candidate is not None and find_training_split(run.record, candidate) is not None:
        return candidate
    attempts: list[dict[str, Any]] = [{}]
    # An older record lacks `pixel_max`. The caller may have repeated it for `candidate`.
    if candidate is not None and candidate.load_arguments and run.record.load_arguments is None:
        attempts.append({"pixel_max": candidate.load_arguments["pixel_max"]})
    for overrides in attempts:
        with suppress(RunError, DataError):
            return reload_dataset(run, overrides)
    return None


def find_pixel_statistics(run: Run) -> PixelStatistics | None:
    """Return the statistics of the training images. An older run needs its data for them."""
    if run.record.pixel_statistics is not None:
        return run.record.pixel_statistics
    dataset = recover_dataset(run)
    return None if dataset is None else PixelStatistics.from_images(dataset.train.images)


def _find_sources(run: Run, source: str | None) -> Iterator[Path | None]:
    """Yield the existing paths that may hold the data. The caller verifies them by their hash.

    A relative path is also tried from each parent of the run, which finds a project that has been
    moved as a whole, and the data of an older run from any working directory.
    """
    if source is None:
        yield None
        return
    parents = () if run.directory is None else run.directory.parents
    given_path = Path(run.record.data.source)
    paths = (Path(source), given_path, *(parent / given_path for parent in parents))
    yield from {os.path.abspath(path): path for path in paths if os.path.exists(path)}.values()
