"""Writing a circuit or a diagram to a path that the user gives."""

import os
from pathlib import Path
from typing import Any

from lightloom import _checks, _io


def check_path(path: Any) -> Path:
    """Return `path` with a leading `~` expanded."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a str or a Path, got {_checks.format_type(path)}")
    return _io.expand_path(path)


def write_file(path: Path, content: bytes, *, overwrite: bool) -> None:
    """Write atomically, through a symbolic link if `path` is one. Errors name `path`."""
    try:
        _io.write_atomically(Path(os.path.realpath(path)), content, overwrite=overwrite)
    except FileExistsError:
        raise FileExistsError(
            f"path {path} exists: choose another, or pass overwrite=True"
        ) from None
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
