"""Calling a blocking function on a background thread while the main thread handles signals."""

import inspect
import threading
from collections.abc import Callable

# On some platforms a signal does not interrupt a wait for a lock.
_SIGNAL_POLL_SECONDS = 0.05


def is_main_thread() -> bool:
    """Return whether this is the thread on which Python runs signal handlers."""
    return threading.current_thread() is threading.main_thread()


class BackgroundCall:
    """One call of `function` on a new thread named `thread_name`."""

    def __init__(self, function: Callable[[], None], thread_name: str) -> None:
        self._function = function
        self._error: Exception | None = None
        # Unlike an `Event`, a bare lock cannot be left inconsistent by an asynchronous exception.
        self._running = threading.Lock()
        # An interrupted caller can unwind before the function returns. The thread therefore
        # references the callers' frames, which own the memory that the function uses.
        self._thread = threading.Thread(
            target=self._run, args=(inspect.currentframe(),), name=thread_name
        )

    def start_and_wait(self) -> None:
        """Wait for the function to return, and raise its exception if it has one.

        An exception from a signal handler propagates at once, and the function continues.
        """
        self._running.acquire()
        try:
            self._thread.start()
        except RuntimeError:
            if self._thread in threading.enumerate():  # A signal handler raised this error.
                raise
            # The interpreter is exiting or has reached its thread limit: block instead.
            self._thread.run()
        while not self._running.acquire(timeout=_SIGNAL_POLL_SECONDS):
            pass
        if self._error is not None:
            raise self._error

    def join(self) -> None:
        """Wait for the thread to end, if it was started."""
        if self._thread.is_alive():
            self._thread.join()

    def _run(self, caller_frame: object) -> None:
        try:
            self._function()
        except Exception as error:
            self._error = error
        finally:
            self._running.release()
