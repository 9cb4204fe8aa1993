"""The overhead of running a layer on Perceval's local computer, over Perceval's own time."""

import time
from unittest.mock import patch

import torch

import lightloom as ll
from benchmarks.peers import is_installed
from benchmarks.steps import build_encoding_layer
from benchmarks.timing import format_duration, start_table
from lightloom.challenge.qcnn import two_photon_network

_REPEAT_COUNT = 3


def _build_cases():
    """Yield the label, layer and batch size of each row."""
    for mode_count, photon_count, readout, batch_size in [
        (4, 2, "Probabilities", 32),
        (6, 3, "Probabilities", 32),
        (6, 3, "MeanCounts", 32),
        (10, 5, "Probabilities", 8),
    ]:
        layer = build_encoding_layer(mode_count, photon_count, readout)
        yield f"{mode_count}, {photon_count}, {readout}", layer, batch_size
    yield "8, 2, `qcnn` with 9 branches", two_photon_network(4, 2), 4


def _measure_call(layer, computer, x):
    """Return the seconds of one call inside `computer.execute`, and outside it."""
    execute = computer.execute
    execution_times = []

    def time_execution(*arguments):
        execution_start = time.perf_counter()
        results = execute(*arguments)
        execution_times.append(time.perf_counter() - execution_start)
        return results

    with patch.object(computer, "execute", time_execution):
        start = time.perf_counter()
        layer.measure(x)
        seconds = time.perf_counter() - start
    return sum(execution_times), seconds - sum(execution_times)


def run_interop():
    title = "A row of 10,000 shots on Perceval's SLOS computer, at transmittance 0.8"
    headings = "Modes, photons, readout, batch", "Inside Perceval", "Added by Lightloom", "Share"
    print_row = start_table(title, *headings)
    if not is_installed("perceval"):
        return
    import perceval as pcvl

    for label, simulated_layer, batch_size in _build_cases():
        computer = pcvl.SimulatedComputer("SLOS")
        computer.noise = pcvl.NoiseModel(transmittance=0.8)
        layer = simulated_layer.variant(computer=ll.PercevalComputer(computer), shots=10_000)
        x = torch.rand(batch_size, layer.in_features or layer.in_amplitudes)
        times = [_measure_call(layer, computer, x) for _ in range(_REPEAT_COUNT)]
        perceval_seconds, added_seconds = map(min, zip(*times, strict=True))
        print_row(
            f"{label}, {batch_size}",
            format_duration(perceval_seconds / batch_size),
            format_duration(added_seconds / batch_size),
            f"{added_seconds / perceval_seconds:.1%}",
        )
