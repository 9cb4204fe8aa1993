"""What a computer has been asked for, and the limits on it."""

from typing import NamedTuple

from lightloom._errors import RunError


class Usage(NamedTuple):
    """The three quantities that platforms bill.

    Args:
        shots: Runs in which at least one photon is detected.
        circuits: Circuit settings: one for each row on each feed-forward path.
        jobs: Submissions, each of up to `rows_per_job` circuits.

    Example:
        >>> Usage(shots=1000, circuits=2, jobs=1).add(Usage(500, 1, 1))
        Usage(shots=1500, circuits=3, jobs=2)
    """

    shots: int = 0
    circuits: int = 0
    jobs: int = 0

    def add(self, other: "Usage") -> "Usage":
        return Usage(*(first + second for first, second in zip(self, other, strict=True)))


class Budget(NamedTuple):
    """The maximum of each field of `Usage`. None is unlimited."""

    shots: int | None
    circuits: int | None
    jobs: int | None

    def check(self, spent: Usage, requested: Usage) -> None:
        """Raise `RunError` if `requested` on top of `spent` would exceed a limit."""
        parameters = ("budget", "circuit_budget", "job_budget")
        for unit, parameter, limit, spent_count, requested_count in zip(
            self._fields, parameters, self, spent, requested, strict=True
        ):
            if limit is not None and spent_count + requested_count > limit:
                raise RunError(
                    f"this needs {requested_count:,} more {unit}, but {spent_count:,} of a budget "
                    f"of {limit:,} are spent. Nothing was sent: raise PercevalComputer's "
                    f"{parameter} to allow it"
                )
