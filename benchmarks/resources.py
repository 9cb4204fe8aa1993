"""Start-up time and memory, each in a new process."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from typing import NamedTuple

from benchmarks.timing import format_duration, measure_best_seconds, start_table

_SCRIPT = """
import resource, sys, time, torch
start = time.perf_counter()
from lightloom import Circuit, PhotonicLayer, {readout}
import_end = time.perf_counter()
from benchmarks.peers import build_alternating_state
circuit = Circuit({mode_count}).mesh().encode().mesh()
layer = PhotonicLayer(circuit, build_alternating_state({mode_count}, {photon_count}), {readout}())
build_end = time.perf_counter()
x = torch.rand({batch_size}, {mode_count}, requires_grad=True)
layer(x).square().sum().backward()
first_step_end = time.perf_counter()
layer(x).square().sum().backward()
end = time.perf_counter()
unit_bytes = 1 if sys.platform == "darwin" else 1024
peak_bytes = unit_bytes * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print(import_end - start, build_end - import_end, first_step_end - build_end, end - first_step_end)
print(peak_bytes)
"""
# A process inherits its parent's peak memory, so a small launcher must be the parent.
_LAUNCHER = "import subprocess, sys; subprocess.check_call([sys.executable, '-c', sys.argv[1]])"


class Job(NamedTuple):
    readout: str
    mode_count: int
    photon_count: int
    batch_size: int


def _run_python(*arguments, **environment):
    command = [sys.executable, *arguments]
    return subprocess.check_output(command, env=os.environ | environment, text=True)


def _measure_job(job, note="", **environment):
    """Return the cells of the job's row."""
    output = _run_python("-c", _LAUNCHER, _SCRIPT.format(**job._asdict()), **environment)
    *times, peak_bytes = map(float, output.split())
    label = f"{job.readout} at {job.mode_count}, {job.photon_count}, {job.batch_size}{note}"
    return label, *map(format_duration, times), f"{peak_bytes / 1e9:.2f} GB"


def run_resources():
    headings = "Job", "Import", "Build", "First step", "Second step", "Peak memory"
    print_row = start_table("Start-up and memory", *headings)
    small_job = Job("Probabilities", 10, 5, 64)
    with tempfile.TemporaryDirectory() as cache_directory:
        print_row(*_measure_job(small_job, ", empty kernel cache", NUMBA_CACHE_DIR=cache_directory))
    for job in [
        small_job,
        Job("Probabilities", 16, 8, 16),
        Job("Probabilities", 20, 10, 1),
        Job("MeanCounts", 200, 50, 64),
    ]:
        _measure_job(job)  # Fills the kernel cache.
        print_row(*_measure_job(job))
    help_seconds = measure_best_seconds(partial(_run_python, "-m", "lightloom", "--help"))
    print(f"\n`lightloom --help` takes {format_duration(help_seconds)}.")
