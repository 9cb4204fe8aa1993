"""The progress of sampling, which samplers report and a background thread displays.

A kernel does not return to report. The display thread reads its task counter instead, so the
launches and the shots are the same with and without a display.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from lightloom._progress import ProgressDisplay

_POLL_SECONDS = 0.1
_ACTIVE: ContextVar["ShotProgress | None"] = ContextVar("shot_progress", default=None)


class ShotProgress:
    """The number of completed shots, including the completed fraction of unfinished ones."""

    def __init__(self) -> None:
        # One tuple, so that the display thread never sees the parts of different steps.
        self._state: tuple[float, float, Callable[[], float]] = (0.0, 0.0, float)

    def advance(self, shot_count: float) -> None:
        """Record that the work of `shot_count` more shots is complete."""
        self._state = (self._state[0] + shot_count, 0.0, float)

    def start_step(self, shot_count: float, get_fraction: Callable[[], float]) -> None:
        """Count `get_fraction()` of `shot_count` shots as complete, until the next `advance`."""
        self._state = (self._state[0], shot_count, get_fraction)

    def get_completed_shots(self) -> float:
        """Return the progress. Any thread may call this."""
        completed, step_size, get_fraction = self._state
        return completed + step_size * min(max(get_fraction(), 0), 1)


get_active_progress = _ACTIVE.get


def report_shots(shot_count: float) -> None:
    """Advance the active `ShotProgress`, if there is one."""
    if progress := get_active_progress():
        progress.advance(shot_count)


def get_photon_share(photon: int, photon_count: int) -> float:
    """Return one photon's share of a shot of Clifford and Clifford's sampler: each doubles."""
    return 2.0**photon / (2.0**photon_count - 1)


@contextmanager
def show_shot_progress(shot_count: int) -> Iterator[None]:
    """Display the progress of the `shot_count` shots that this thread samples in the context."""
    progress = ShotProgress()
    is_finished = threading.Event()
    with ProgressDisplay() as display:
        display.start(f"Sampling {shot_count:,} shot{'s' * (shot_count != 1)}, percent", 100)
        thread = threading.Thread(
            target=_poll_progress,
            args=(progress, shot_count, display, is_finished),
            name="lightloom-progress",
            daemon=True,
        )
        token = _ACTIVE.set(progress)
        try:
            thread.start()
            yield
        finally:
            _ACTIVE.reset(token)
            is_finished.set()
            if thread.is_alive():
                thread.join()
        display.update(100)


def _poll_progress(
    progress: ShotProgress, shot_count: int, display: ProgressDisplay, is_finished: threading.Event
) -> None:
    percent = 0
    while not is_finished.wait(_POLL_SECONDS):
        # A counter that was just reset must not move the bar back.
        percent = max(percent, int(100 * progress.get_completed_shots() / max(shot_count, 1)))
        display.update(min(percent, 99))
