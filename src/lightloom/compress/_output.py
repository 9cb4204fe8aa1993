"""The output directory of `compress`. Nothing here imports PyTorch.

It holds the checkpoints during the run. The model is moved in only when it is complete.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lightloom._errors import RunError
from lightloom._io import (
    RESULT,
    PathLike,
    check_output_directory,
    expand_path,
    open_output_directory,
    replace_atomically,
    wrap_write_errors,
    write_atomically,
)

_CHECKPOINT_DIRECTORY = "lightloom-checkpoints"
# Marker files in the checkpoint directory. 0.3.0 wrote no layout file.
_PUBLISHING_MARKER = "publishing"
_LAYOUT_MARKER = "layout-2"
_MODELING_FILE = "modeling_low_rank.py"
# Every file that a run can write, for any model and tokenizer.
_OUTPUT_PATTERNS = (
    RESULT,
    "report.html",
    "ranks.csv",
    "config.json",
    "generation_config.json",
    _MODELING_FILE,
    "model*.safetensors",
    "model.safetensors.index.json",
    "tokenizer*.json",
    "chat_template.jinja",
    "dense/model*.safetensors*",
    "dense/*config.json",
    "dense/tokenizer.json",
    "dense/chat_template.jinja",
)


def check_model_directory(out: PathLike, *, overwrite: bool) -> None:
    """Run the checks of `ModelDirectory.lock` without creating anything."""
    check_output_directory("compress", out)
    ModelDirectory(out).check_contents()
    check_output_directory("compress", out, [RESULT], overwrite=overwrite)


class ModelDirectory:
    """The paths of one run. Only the main process calls the methods that write.

    Attributes:
        path: The output directory.
        checkpoint_path: Its subdirectory for unfinished work.
        staging_path: Where the model is written before it is published.
    """

    def __init__(self, out: PathLike) -> None:
        self.path = expand_path(out)
        self.checkpoint_path = self.path / _CHECKPOINT_DIRECTORY
        self.staging_path = self.checkpoint_path / "model"

    @contextmanager
    def lock(self, *, overwrite: bool) -> Iterator[None]:
        """Lock the directory. Refuse it unless it is empty, resumable or may be overwritten."""
        check_model_directory(self.path, overwrite=overwrite)
        with open_output_directory("compress", self.path, [RESULT], overwrite=overwrite):
            yield

    def check_contents(self) -> None:
        """Refuse a directory that holds anything but a run of `compress`, finished or not."""
        with wrap_write_errors(self.path):
            entries = os.listdir(self.path) if self.path.exists() else []
        names = {name for name in entries if not name.startswith(".")} - {_CHECKPOINT_DIRECTORY}
        is_publishing = (self.checkpoint_path / _PUBLISHING_MARKER).exists()
        if names and not is_publishing and not {RESULT, _MODELING_FILE} <= names:
            raise RunError(
                f"{self.path} is not empty, and holds no compressed model to replace; "
                "choose another directory"
            )

    def has_legacy_run(self, store_path: Path) -> bool:
        """Return whether 0.3.0 was interrupted here, and left checkpoints in `store_path`."""
        return (
            self.checkpoint_path.is_dir()
            and not (self.checkpoint_path / _LAYOUT_MARKER).exists()
            and any(store_path.glob("*.safetensors"))
        )

    def create_checkpoint_directory(self) -> None:
        """Create the directory, or delete the incomplete files that a killed run left in it."""
        with wrap_write_errors(self.path):
            self.checkpoint_path.mkdir(exist_ok=True)
            for path in self.checkpoint_path.glob("*.partial"):
                path.unlink()
            write_atomically(self.checkpoint_path / _LAYOUT_MARKER, b"")

    def clear_staging(self) -> None:
        shutil.rmtree(self.staging_path, ignore_errors=True)

    def publish(self) -> None:
        """Replace an earlier model by the staged one, and then delete the checkpoints."""
        with wrap_write_errors(self.path):
            write_atomically(self.checkpoint_path / _PUBLISHING_MARKER, b"")
            for pattern in _OUTPUT_PATTERNS:
                for path in self.path.glob(pattern):
                    path.unlink()
            move_files(self.staging_path, self.path, last_name=RESULT)
            shutil.rmtree(self.checkpoint_path)


def move_files(source: Path, destination: Path, *, last_name: str) -> None:
    """Move each file under `source`, flushed to disk. `last_name` appears after all the others."""
    paths = [path for path in source.rglob("*") if path.is_file()]
    for path in sorted(paths, key=lambda path: path.name == last_name):
        target = destination / path.relative_to(source)
        target.parent.mkdir(exist_ok=True)
        with replace_atomically(target) as temporary_path:
            shutil.move(path, temporary_path)
