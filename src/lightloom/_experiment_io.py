"""The options and the output directory of a challenge or a sweep, without importing PyTorch.

The directory's manifest, `challenge.json` or `sweep.json`, identifies the experiment that it holds.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from lightloom._errors import RunError
from lightloom._io import (
    RESULT,
    PathLike,
    check_output_directory,
    expand_path,
    open_output_directory,
    read_json_object,
    write_files,
)
from lightloom._parameters import format_parameter

type ExperimentKind = Literal["challenge", "sweep"]

REPORT = "report.html"
TABLE = "results.csv"


def check_execution_options(processes: int | None, scheduler: str | None) -> None:
    if processes is not None and processes < 1:
        raise RunError(f"processes must be at least 1, got {processes}")
    if scheduler is None:
        return
    name = format_parameter("scheduler")
    if processes is not None:
        raise RunError(
            f"pass {format_parameter('processes')} or {name}, not both: "
            "a cluster runs one job at a time on each worker"
        )
    if not scheduler.strip():
        raise RunError(f"{name} must be an address such as tcp://HOST:PORT, got {scheduler!r}")


def check_experiment_directory(kind: ExperimentKind, out: PathLike | None, overwrite: bool) -> None:
    """Run the checks of `open_experiment_directory` without creating anything."""
    may_replace = overwrite or _has_manifest(kind, out)
    check_output_directory(kind, out, _list_files(kind), overwrite=may_replace)


@contextmanager
def open_experiment_directory(
    kind: ExperimentKind, out: PathLike | None, overwrite: bool
) -> Iterator[Path]:
    """Create and lock the directory. A report without a valid manifest needs `overwrite`."""
    may_replace = overwrite or _has_manifest(kind, out)
    with open_output_directory(kind, out, _list_files(kind), overwrite=may_replace) as directory:
        yield directory


def read_manifest(kind: ExperimentKind, directory: Path) -> dict[str, Any] | None:
    return read_json_object(directory / f"{kind}.json")


def write_manifest(kind: ExperimentKind, directory: Path, manifest: Mapping[str, object]) -> None:
    write_files(directory, {f"{kind}.json": encode_json(manifest)}, overwrite=True)


def check_same_experiment(
    kind: ExperimentKind, directory: Path, changed_keys: Sequence[str]
) -> None:
    """Refuse to resume in `directory` if any keys of its manifest have changed."""
    if changed_keys:
        names = ", ".join(key.removesuffix("_sha256") for key in changed_keys)
        raise RunError(
            f"{directory} holds a {kind} that differs in: {names}; choose another directory, "
            f"or replace it with {format_parameter('overwrite', True)}"
        )


def write_report_files(
    kind: ExperimentKind, out: PathLike, page: bytes, table: bytes, summary: Mapping[str, object]
) -> Path:
    """Replace the three files of the report under the directory's lock. Return the page's path."""
    contents = {REPORT: page, TABLE: table, RESULT: encode_json(summary)}
    with open_output_directory(kind, out, overwrite=True, reentrant=True) as directory:
        write_files(directory, contents, overwrite=True)
    return directory / REPORT


def encode_json(content: Mapping[str, object]) -> bytes:
    return f"{json.dumps(content, indent=2)}\n".encode()


def _has_manifest(kind: ExperimentKind, out: PathLike | None) -> bool:
    return out is not None and read_manifest(kind, expand_path(out)) is not None


def _list_files(kind: ExperimentKind) -> tuple[str, ...]:
    return f"{kind}.json", REPORT, TABLE, RESULT
