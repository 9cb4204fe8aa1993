"""What `compress` and `evaluate` share: options, checks, imports and progress."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from lightloom._errors import RunError
from lightloom._progress import ProgressDisplay
from lightloom.cli._errors import exit_on_error
from lightloom.cli._imports import configure_torch_import
from lightloom.cli._validation import check_device

if TYPE_CHECKING:
    from lightloom.compress import Progress

ModelArgument = Annotated[
    str, Argument(metavar="MODEL", help="A model's directory, or its name on the Hugging Face Hub.")
]
TEXT_OPTION = Option(
    metavar="FILE|hf:NAME",
    help="Plain text or JSON Lines, gzipped or not; or hf: and a data set's name.",
)
FieldOption = Annotated[
    str | None,
    Option(
        metavar="NAME", help="The records' field with the text. Default: text, content or messages."
    ),
]
SubsetOption = Annotated[str | None, Option(metavar="NAME", help="The data set's configuration.")]
SplitOption = Annotated[str | None, Option(metavar="NAME", help="The data set's split.")]
TrustRemoteCodeOption = Annotated[
    bool,
    Option("--trust-remote-code", help="Run Python code that comes with a model or tokenizer."),
]


@contextmanager
def open_language_command(device: str | None) -> Iterator[None]:
    """Check `device` and the llm extra. Inside the block, bad input ends in a one-line error."""
    with exit_on_error(RunError, ModuleNotFoundError):
        check_device(device)
        import lightloom.compress  # noqa: F401
        from lightloom.data import DataError
    with exit_on_error(DataError, RunError, MemoryError):
        yield


@contextmanager
def configure_transformers_import() -> Iterator[None]:
    """Wrap the imports that load PyTorch and transformers, and silence those libraries' logs."""
    with configure_torch_import():
        yield
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        logging.getLogger("lm_eval").setLevel(logging.ERROR)


class StageProgressDisplay(ProgressDisplay):
    """A progress display whose `show_progress` is an `on_progress` callback."""

    _previous: "Progress | None" = None

    def show_progress(self, progress: "Progress") -> None:
        previous = self._previous
        self._previous = progress
        if previous is None or progress.stage != previous.stage or progress.done <= previous.done:
            self.start(progress.stage, progress.total, progress.done)
        else:
            self.update(progress.done, "" if progress.loss is None else f"loss {progress.loss:.4f}")
