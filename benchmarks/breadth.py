"""Every public name on a small input and a ten times larger one, listed worst first."""

import contextlib
import gc
import io
import re
import tempfile
import time
from importlib import import_module
from typing import NamedTuple

import torch
import typer

from benchmarks import breadth_core, breadth_data, breadth_runs
from benchmarks.cases import SEED, Case
from benchmarks.timing import format_duration, start_table
from lightloom.cli._app import app

CLOCKS = {"wall": time.perf_counter, "process": time.process_time}
SCALE = 10
_MIN_TOTAL_SECONDS = 0.04
_SLOW_CALL_SECONDS = 0.25
# By subpackage. "core" is the top level of the package, and "commands" the command line.
_CASES = {
    "core": breadth_core.CASES,
    "images": breadth_data.IMAGE_CASES,
    "estimators": breadth_data.ESTIMATOR_CASES,
    "data": breadth_data.READER_CASES,
    "challenge": breadth_runs.CHALLENGE_CASES,
    "compress": breadth_runs.COMPRESSION_CASES,
    "commands": breadth_runs.COMMAND_CASES,
}


class Timing(NamedTuple):
    """The seconds of a call on the small input and on the large one."""

    small: float
    large: float


class Result(NamedTuple):
    group: str
    case: Case
    timing: Timing
    reference_timing: Timing | None

    @property
    def growth(self):
        return self.timing.large / self.timing.small

    @property
    def ratios(self):
        if self.reference_timing is None:
            return []
        pairs = zip(self.timing, self.reference_timing, strict=True)
        return [seconds / reference_seconds for seconds, reference_seconds in pairs]

    @property
    def severity(self):
        """The ratio on the large input or, if it is greater, the growth over linear growth."""
        return max([self.growth / SCALE, *self.ratios[1:]])


def _measure_call(call, clock, is_warm):
    """Return the shortest time. A slow call runs once if the code is already compiled."""
    times = []
    while len(times) < 2 or sum(times[1:]) + min(times) < _MIN_TOTAL_SECONDS:
        start = clock()
        call()
        times.append(clock() - start)
        if is_warm and times[0] > _SLOW_CALL_SECONDS:
            break
    return min(times)


def _measure_sizes(prepare, size, clock):
    # A full collection would otherwise scan every imported module during some timed call.
    gc.collect()
    gc.freeze()
    torch.manual_seed(SEED)
    small_seconds = _measure_call(prepare(size), clock, is_warm=False)
    large_seconds = _measure_call(prepare(SCALE * size), clock, is_warm=True)
    return Timing(small_seconds, large_seconds)


def _measure_case(group, case, clock):
    """Return None if the case needs a library that is not installed."""
    timing = None
    reference_timing = None
    with (
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
        contextlib.suppress(ModuleNotFoundError),
    ):
        timing = _measure_sizes(case.prepare, case.size, clock)
        if case.reference is not None:
            reference_timing = _measure_sizes(case.reference.prepare, case.size, clock)
    return timing and Result(group, case, timing, reference_timing)


def _list_public_names(group):
    if group == "commands":
        return list(typer.main.get_group(app).commands)
    return import_module("lightloom" if group == "core" else f"lightloom.{group}").__all__


def _list_uncovered_names():
    for group, cases in _CASES.items():
        words = set(re.findall(r"\w+", " ".join(case.name for case in cases)))
        yield from (f"{group}.{name}" for name in _list_public_names(group) if name not in words)


def _print_results(results, clock_name):
    title = f"Breadth, by {clock_name} time. A ratio is Lightloom's time over the reference's"
    headings = "Call", "Small input", "Time", "At ten times", "Growth", "Reference", "Ratios"
    print_row = start_table(title, *headings)
    for result in sorted(results, key=lambda result: result.severity, reverse=True):
        case = result.case
        ratios = (f"{ratio:,.0f}" if ratio >= 10 else f"{ratio:.2g}" for ratio in result.ratios)
        print_row(
            f"{result.group}: {case.name}",
            f"{case.size:,} {case.unit}",
            *map(format_duration, result.timing),
            f"{result.growth:.1f}x",
            case.reference.name if case.reference else "",
            ", ".join(ratios),
        )


def run_breadth(pattern="", clock_name="wall"):
    """Time the cases whose "group: name" matches the regular expression `pattern`."""
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        results = [
            _measure_case(group, case, CLOCKS[clock_name])
            for group, cases in _CASES.items()
            for case in cases
            if re.search(pattern, f"{group}: {case.name}")
        ]
    _print_results(filter(None, results), clock_name)
    print(f"\nPublic names without a case: {', '.join(_list_uncovered_names())}.")
