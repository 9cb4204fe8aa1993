"""Waiting for another process, with a timeout."""

import time


def wait_until(condition, timeout=120):
    """Return the first true result of `condition()`, or fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{condition} was still false after {timeout} s"
        time.sleep(0.01)
    return result
