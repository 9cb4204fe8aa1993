"""Memory checks before an allocation, and Ctrl-C during a long library call."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

import torch
from torch import Tensor

from lightloom.backends.memory import MEMORY_CHECK_THRESHOLD, check_memory

_POLL_SECONDS = 0.1


def check_allocation(
    byte_count: int, device: torch.device, task: str, advice: str = "Use fewer modes or photons."
) -> None:
    """Call `check_memory`, except while a graph is traced, where it would break the graph."""
    if not torch.compiler.is_compiling() and byte_count > MEMORY_CHECK_THRESHOLD:
        check_memory(byte_count, device, task, advice)


def check_workspace(batch: Tensor, workspace_size: int, task: str) -> None:
    """Raise `MemoryError` unless `workspace_size` real numbers for each row of `batch` fit.

    A workspace is what a forward and a backward pass hold together. Layers use its size to split a
    batch into chunks.
    """
    if torch.compiler.is_compiling():
        return
    byte_count = batch.shape[0] * workspace_size * batch.dtype.to_real().itemsize
    if byte_count > MEMORY_CHECK_THRESHOLD:
        advice = "Try a smaller batch." if len(batch) > 1 else "Use fewer modes or photons."
        check_memory(byte_count, batch.device, f"{task} for a batch of {len(batch):,}", advice)


def run_interruptibly[T](function: Callable[..., T], *arguments: Any) -> T:
    """Return `function(*arguments)`, computed in another thread so that Ctrl-C raises at once.

    This is for a sort or a factorisation that cannot be split. `function` must release the GIL and
    have no side effects: after an interrupt it finishes in the background, and its result is lost.
    """
    future: Future[T] = Future()
    # Unlike an executor's thread, a daemon thread does not delay the interpreter's exit.
    thread_arguments = (future, torch.is_grad_enabled(), function, arguments)
    threading.Thread(target=_compute_future, args=thread_arguments, daemon=True).start()
    while not future.done():
        wait([future], _POLL_SECONDS)  # On Windows, a wait without a timeout ignores Ctrl-C.
    return future.result()


def _compute_future[T](
    future: Future[T], is_grad_enabled: bool, function: Callable[..., T], arguments: tuple[Any, ...]
) -> None:
    try:
        with torch.set_grad_enabled(is_grad_enabled):
            future.set_result(function(*arguments))
    except Exception as error:
        future.set_exception(error)
