"""The progress display of every command and of sampling, on standard error."""

import math
import time
from datetime import timedelta
from typing import Self

from lightloom._errors import escape_controls

_LOG_INTERVAL_SECONDS = 10


class ProgressDisplay:
    """One progress bar on a terminal. Elsewhere, a line at most every ten seconds.

    The first and last step of a stage always get a line. All text is printed literally, so it may
    hold users' paths and labels.
    """

    def __init__(self) -> None:
        # Imported here, so that `--help` does not load Rich.
        from rich import progress
        from rich.console import Console
        from rich.table import Column

        self._console = Console(
            stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True
        )
        self._bar = progress.Progress(
            progress.SpinnerColumn(),
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(bar_width=12, table_column=Column(no_wrap=True)),
            progress.MofNCompleteColumn(table_column=Column(no_wrap=True)),
            progress.TimeRemainingColumn(table_column=Column(no_wrap=True)),
            # Only the status wraps on a narrow terminal.
            progress.TextColumn("{task.fields[status]}", markup=False, table_column=Column()),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            disable=not self._console.is_interactive,
        )
        self._task_id = self._bar.add_task("", visible=False, status="")
        self._initial_count = 0
        self._start_time = time.monotonic()
        self._log_time = -math.inf

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_interactive:
            self._bar.stop()

    def print(self, text: str) -> None:
        """Print a line that stays above the bar."""
        self._console.print(escape_controls(text))

    def start(self, description: str, total: int, completed: int = 0) -> None:
        """Start a stage of `total` steps, such as "epoch". It replaces the previous stage."""
        self._bar.reset(
            self._task_id,
            description=escape_controls(description),
            total=total,
            completed=completed,
            visible=True,
            status="",
        )
        self._initial_count = completed
        self._start_time = time.monotonic()
        self._log_time = -math.inf

    def advance(self, status: str = "") -> None:
        """Complete one more step. `status` is shown beside the count."""
        self.update(int(self._bar.tasks[0].completed) + 1, status)

    def update(self, completed: int, status: str = "") -> None:
        """Set the number of completed steps. `status` is shown beside the count."""
        self._bar.update(self._task_id, completed=completed, status=escape_controls(status))
        if not self._console.is_interactive:
            self._log(completed, status)

    def _log(self, completed: int, status: str) -> None:
        (task,) = self._bar.tasks
        total = int(task.total or 0)
        now = time.monotonic()
        if completed < total and now - self._log_time < _LOG_INTERVAL_SECONDS:
            return
        self._log_time = now
        elapsed = now - self._start_time
        times = f"{timedelta(seconds=round(elapsed))} elapsed"
        if self._initial_count < completed < total:
            remaining = elapsed * (total - completed) / (completed - self._initial_count)
            times += f", {timedelta(seconds=round(remaining))} remaining"
        parts = (f"{task.description} {completed:,}/{total:,}", status, times)
        self.print("  ".join(filter(None, parts)))
