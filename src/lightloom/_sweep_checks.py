"""The checks of a sweep that need no model, so that a command can run them before PyTorch loads."""

from collections.abc import Collection, Mapping

from lightloom._errors import RunError
from lightloom._limits import MAX_SEED
from lightloom._parameters import format_parameter

MAX_RUNS = 20_000
MAX_TRIALS = 2_000
_COUNT_LIMITS = {
    "seeds": (1, MAX_RUNS),
    "trials": (1, MAX_TRIALS),
    "at_once": (1, MAX_TRIALS),
    "search_seed": (0, MAX_SEED),
}


def check_sweep_structure(
    fixed_names: Collection[str],
    grid_names: Collection[str],
    search_names: Collection[str],
    on_test: bool,
) -> None:
    if not grid_names and not search_names:
        raise RunError(
            f"nothing to sweep: pass {format_parameter('grid')} or {format_parameter('search')}"
        )
    if grid_names and search_names:
        raise RunError("a sweep is a grid or a search, not both; a search takes choices too")
    if search_names and on_test:
        raise RunError(
            "a search selects points by their scores, so it may not score on the test images, "
            f"got {format_parameter('on_test', True)}"
        )
    for name in (*grid_names, *search_names):
        if name in fixed_names:
            raise RunError(f"{name} is both set and swept")


def check_sweep_counts(fields: Mapping[str, object]) -> None:
    """Check those integer fields of a `Sweep` that are in `fields`."""
    for name, (minimum, maximum) in _COUNT_LIMITS.items():
        value = fields.get(name, minimum)
        if not isinstance(value, int) or not minimum <= value <= maximum:
            raise RunError(
                f"{format_parameter(name)} must be an integer from {minimum} to {maximum:,}, "
                f"got {value!r}"
            )


def check_run_count(run_count: int) -> None:
    if run_count > MAX_RUNS:
        raise RunError(f"this sweep has {run_count:,} runs, and the limit is {MAX_RUNS:,}")


def check_noise_prefix(name: str, known_names: Collection[str], method_name: str) -> None:
    """Refuse the name of a noise parameter that lacks its prefix."""
    if name not in known_names and f"noise.{name}" in known_names:
        raise RunError(
            f"{name} is no setting of {method_name}; to score under it, write noise.{name}"
        )
