"""The interface between jobs and the executors that run them."""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from lightloom._errors import RunError
from lightloom.data import Dataset

type JobFunction[Result] = Callable[[Dataset], Result]
type JobResults[JobType] = Generator[tuple[JobType, Any], None, None]
"""Each job with the value that its function returned, or with a `JobFailure`."""


class Job(Protocol):
    def build_function(self) -> JobFunction[Any]:
        """Return what the worker calls. It is built only when a worker is free: it may be large."""


@dataclass(frozen=True)
class JobFailure:
    """The result of a job that raised, or whose worker died. An exception might not pickle."""

    reason: str

    @classmethod
    def from_exception(cls, error: BaseException) -> "JobFailure":
        is_explained = isinstance(error, RunError)
        return cls(str(error) if is_explained else f"{type(error).__name__}: {error}")


def call_job_function[Result](
    function: JobFunction[Result], dataset: Dataset
) -> Result | JobFailure:
    try:
        return function(dataset)
    except Exception as error:
        return JobFailure.from_exception(error)


def call_single_threaded[Result](function: JobFunction[Result], dataset: Dataset) -> Result:
    """Call `function` on one PyTorch thread.

    The thread count determines the order of sums, and training amplifies their rounding errors.
    """
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return function(dataset)
    finally:
        torch.set_num_threads(thread_count)
