"""Output directories, atomic writes and digests. Nothing here imports PyTorch.

Every command writes through `open_output_directory`, which checks who owns the directory and
locks it. A directory's owner is recognised by its files, so it needs no marker.
"""

import hashlib
import itertools
import json
import os
import re
import tempfile
import time
import uuid
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from lightloom._errors import RunError
from lightloom._parameters import format_parameter

type PathLike = str | os.PathLike[str]
type Command = Literal["train", "challenge", "sweep", "images", "compress", "evaluate"]

RESULT = "result.json"
WEIGHTS = "weights.safetensors"
FINGERPRINTS = "fingerprints.safetensors"
RUN_FILES = (WEIGHTS, FINGERPRINTS, RESULT)
CHECKPOINT = "lightloom-checkpoint.safetensors"
DEFAULT_OUTPUT_ROOT = Path("runs")

_LOCK = ".lock"
# Long enough to outlast `is_locked` in another process, which holds the lock for an instant.
_LOCK_TIMEOUT_SECONDS = 0.1
_DEFAULT_NAME = re.compile(r".+-[0-9]{8}-[0-9]{6}(-[0-9]+)?")
_TEMPORARY_PATTERN = f".{'[0-9a-f]' * 32}.partial"

# Names that only one command writes. They exist from the start of its work.
_SIGNATURE_FILES: dict[str, Command] = {
    "challenge.json": "challenge",
    "sweep.json": "sweep",
    "lightloom-checkpoints": "compress",
}
# Keys that only one command writes to `RESULT`.
_SIGNATURE_KEYS: dict[Command, set[str]] = {
    "train": {"method", "kept_epoch"},
    "images": {"kernels", "pairs"},
    "compress": {"method", "parameters_before"},
    "evaluate": {"tasks", "tokens_per_second"},
}
# These commands create and delete subdirectories of their output directory.
_OWNS_SUBDIRECTORIES = frozenset(_SIGNATURE_FILES.values())

# By process ID too, because a forked child inherits this table but not the locks.
_held_locks: dict[tuple[int, Path], Command] = {}


def expand_path(path: PathLike) -> Path:
    """Expand a leading `~`. Unlike `Path.expanduser`, leave an unknown user's name as it is."""
    return Path(os.path.expanduser(path))


def compute_digest(*parts: object) -> str:
    """Hash JSON values to 16 hexadecimal digits. Stored file names depend on the result."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


@contextmanager
def open_output_directory(
    command: Command,
    out: PathLike | None,
    files: Collection[str] = (),
    *,
    overwrite: bool = False,
    name: str | None = None,
    reentrant: bool = False,
) -> Iterator[Path]:
    """Check, create and lock an output directory. A new one is removed again if it stays empty.

    Args:
        command: The command whose results go there.
        out: The directory, or None for a new `runs/<name>-<timestamp>`.
        files: Names that must not exist there, unless `overwrite` is set.
        overwrite: Allow existing `files`. Another command's directory is refused regardless.
        name: The prefix of the default directory. Default: `command`.
        reentrant: Share the lock if this process holds it for `command`, on `out` or a parent.

    Raises:
        RunError: If `check_output_directory` refuses the directory.
    """
    if out is not None and reentrant and _is_locked_by_this_process(command, expand_path(out)):
        directory = expand_path(out)
        _prepare_directory(directory, files, overwrite)
        yield directory
        return

    check_output_directory(command, out, files, overwrite=overwrite)
    with wrap_write_errors(DEFAULT_OUTPUT_ROOT if out is None else out):
        directory = _create_default_directory(name or command) if out is None else expand_path(out)
        is_new = out is None or not directory.exists()
        directory.mkdir(parents=True, exist_ok=True)
    try:
        with _lock_directory(command, directory):
            # Another process may have finished here between the first check and the lock.
            _check_owner(command, directory)
            _check_files(directory, files, overwrite)
            for orphan in directory.glob(_TEMPORARY_PATTERN):
                with suppress(OSError):
                    orphan.unlink()
            yield directory
    finally:
        if is_new:
            with suppress(OSError):
                directory.rmdir()


def check_output_directory(
    command: Command, out: PathLike | None, files: Collection[str] = (), *, overwrite: bool = False
) -> None:
    """Run the checks of `open_output_directory` without creating anything.

    Raises:
        RunError: If the directory is not writable, is locked, belongs to another command or lies
            inside a directory that does, or holds one of `files` and `overwrite` is not set.
    """
    directory = DEFAULT_OUTPUT_ROOT if out is None else expand_path(out)
    with wrap_write_errors(directory):
        _check_writable(directory)
        if out is None:
            return
        if is_locked(directory):
            raise _create_lock_error(directory)
        _check_owner(command, directory)
        _check_parents(command, directory)
        _check_files(directory, files, overwrite)


def check_run_directory(directory: Path) -> None:
    """Raise `RunError` unless `directory` holds a finished run of `train`."""
    owner = find_owner(directory)
    if owner not in (None, "train"):
        advice = "; pass one of its seed-N directories" if owner in ("challenge", "sweep") else ""
        raise RunError(f"{directory} holds the results of `lightloom {owner}`, not a run{advice}")
    if os.path.exists(directory / RESULT):
        return
    if owner == "train":
        cause = "its training was interrupted or is still running; the same command resumes it"
    else:
        cause = f"it has no {RESULT}" if os.path.isdir(directory) else "no such directory"
    raise RunError(f"{directory} holds no finished run: {cause}")


def find_owner(directory: Path) -> Command | None:
    """Return the command whose results `directory` holds, finished or not."""
    for name, command in _SIGNATURE_FILES.items():
        if os.path.lexists(directory / name):
            return command
    result = read_json_object(directory / RESULT) or {}
    for command, keys in _SIGNATURE_KEYS.items():
        if keys <= result.keys():
            return command
    return "train" if os.path.lexists(directory / CHECKPOINT) else None


def is_training_output(directory: Path) -> bool:
    """Return whether `directory` is a run of `train`, or a `runs` that holds only results."""
    if find_owner(directory) == "train":
        return True
    if directory.name != DEFAULT_OUTPUT_ROOT.name:
        return False
    entries = list(directory.glob("[!.]*"))
    return bool(entries) and all(
        entry.is_dir() and (_DEFAULT_NAME.fullmatch(entry.name) or find_owner(entry))
        for entry in entries
    )


def is_locked(directory: Path) -> bool:
    """Return whether a running command holds the lock of `directory`."""
    if not os.path.lexists(directory / _LOCK):
        return False
    from filelock import FileLock, Timeout

    try:
        with FileLock(directory / _LOCK, timeout=0):
            return False
    except Timeout:
        return True


def read_json_object(path: Path) -> dict[str, Any] | None:
    """Return the JSON object in `path`, or None if the file is missing or holds anything else."""
    with suppress(OSError, ValueError):
        if path.is_file() and isinstance(content := json.loads(path.read_bytes()), dict):
            return content
    return None


def write_files(
    directory: PathLike, contents: Mapping[str, bytes], *, overwrite: bool = False
) -> None:
    """Write each file atomically. If the last one exists, so do those that were written with it.

    This takes no lock: call it inside `open_output_directory`.
    """
    directory = expand_path(directory)
    _prepare_directory(directory, contents, overwrite)
    with wrap_write_errors(directory), ExitStack() as stack:
        temporary_paths = {
            name: stack.enter_context(_write_temporary_file(directory, content))
            for name, content in contents.items()
        }
        if len(contents) > 1:
            (directory / list(contents)[-1]).unlink(missing_ok=True)
        for name, path in temporary_paths.items():
            path.replace(directory / name)


def write_atomically(path: Path, content: bytes, *, overwrite: bool = True) -> None:
    """Replace `path` with `content`. A crash leaves either the old file or the complete new one.

    Without `overwrite`, an existing file raises `FileExistsError`, even between racing writers.
    """
    with _write_temporary_file(path.parent, content) as temporary_path, ExitStack() as rollback:
        if not overwrite:
            path.touch(exist_ok=False)
            rollback.callback(path.unlink)
        temporary_path.replace(path)
        rollback.pop_all()


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a library to write, then flush it and rename it to `path`."""
    with _reserve_temporary_path(path.parent) as temporary_path:
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)


@contextmanager
def wrap_write_errors(directory: PathLike) -> Iterator[None]:
    """Convert an `OSError` to a `RunError` that names `directory`."""
    try:
        yield
    except OSError as error:
        is_file = isinstance(error, FileExistsError | NotADirectoryError)
        reason = "it is not a directory" if is_file else error.strerror or error
        raise RunError(f"cannot write to {os.fspath(directory)}: {reason}") from None


def _is_locked_by_this_process(command: Command, directory: Path) -> bool:
    resolved = Path(os.path.realpath(directory))
    parents = resolved.parents if command in _OWNS_SUBDIRECTORIES else ()
    return any(_held_locks.get((os.getpid(), path)) == command for path in (resolved, *parents))


@contextmanager
def _lock_directory(command: Command, directory: Path) -> Iterator[None]:
    """Hold an operating-system lock, which ends with the process, however that ends."""
    from filelock import FileLock, Timeout

    resolved = directory.resolve()
    lock = FileLock(resolved / _LOCK, timeout=_LOCK_TIMEOUT_SECONDS)
    with wrap_write_errors(directory):
        try:
            lock.acquire()
        except Timeout:
            raise _create_lock_error(directory) from None
    key = (os.getpid(), resolved)
    _held_locks[key] = command
    try:
        yield
    finally:
        del _held_locks[key]
        # Before the release: filelock retries if the file that it locked has been unlinked.
        with suppress(OSError):
            (resolved / _LOCK).unlink()
        lock.release()


def _create_lock_error(directory: Path) -> RunError:
    owner = find_owner(directory) or "command"
    return RunError(
        f"another {owner} is running in {directory}; wait for it, or choose another directory"
    )


def _check_owner(command: Command, directory: Path) -> None:
    owner = find_owner(directory)
    if owner not in (None, command):
        raise RunError(
            f"{directory} already holds a run of `lightloom {owner}`, which `lightloom {command}` "
            "never replaces; choose another directory"
        )


def _check_parents(command: Command, directory: Path) -> None:
    if directory.parent == DEFAULT_OUTPUT_ROOT and _DEFAULT_NAME.fullmatch(directory.name):
        return  # A default directory's name is unique, so it cannot disturb a parent's owner.
    working_directory = Path.cwd()
    for parent in directory.resolve().parents:
        owner = find_owner(parent)
        if owner in ("challenge", "sweep"):
            manifest = read_json_object(parent / f"{owner}.json") or {}
            if "data_sha256" not in manifest:
                continue  # Another program's file of the same name, such as a configuration.
        # After `--out .`, the working directory must stay usable for other commands.
        is_shared = owner == command or working_directory.is_relative_to(parent)
        if owner in _OWNS_SUBDIRECTORIES or (owner is not None and not is_shared):
            raise RunError(
                f"{directory} is inside {parent}, which holds a run of `lightloom {owner}`; "
                "choose a directory outside it"
            )


def _check_files(directory: Path, files: Collection[str], overwrite: bool) -> None:
    # Beside a checkpoint, files other than `RESULT` are left from an interrupted save.
    is_resumable = (directory / CHECKPOINT).exists()
    for name in sorted(files, key=lambda name: name != RESULT):
        if (directory / name).is_dir():
            raise RunError(f"cannot write to {directory}: its {name} is a directory")
        is_protected = not overwrite and (name == RESULT or not is_resumable)
        if is_protected and (directory / name).exists():
            raise RunError(
                f"{directory} already holds a run ({name}); choose another directory, "
                f"or replace it with {format_parameter('overwrite', True)}"
            )


def _check_writable(directory: Path) -> None:
    """Write to `directory` or its nearest existing parent: permissions miss read-only mounts."""
    for path in (directory, *directory.parents):
        with suppress(FileNotFoundError):
            path.lstat()
            break
    if not path.is_dir():
        raise NotADirectoryError
    tempfile.TemporaryFile(dir=path).close()


def _prepare_directory(directory: Path, files: Collection[str], overwrite: bool) -> None:
    with wrap_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        _check_files(directory, files, overwrite)


def _create_default_directory(name: str) -> Path:
    DEFAULT_OUTPUT_ROOT.mkdir(exist_ok=True)
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    directory = DEFAULT_OUTPUT_ROOT / stem
    suffixes = itertools.count(2)
    while True:
        try:
            directory.mkdir()
        except FileExistsError:
            directory = DEFAULT_OUTPUT_ROOT / f"{stem}-{next(suffixes)}"
        else:
            return directory


@contextmanager
def _reserve_temporary_path(directory: Path) -> Iterator[Path]:
    path = directory / f".{uuid.uuid4().hex}.partial"
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)


@contextmanager
def _write_temporary_file(directory: Path, content: bytes) -> Iterator[Path]:
    """Yield a file that holds `content`, flushed to disk and ready to be renamed."""
    with _reserve_temporary_path(directory) as path:
        with path.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        yield path
