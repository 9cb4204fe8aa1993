"""Calls that take from seconds to hours, and a script that runs them until it is interrupted.

For each line "NAME THREAD_COUNT" of its input, the script prints "started", makes the long call,
and prints "interrupted" with its CPU time. It then reports on the state of the process.

Each `prepare_*` function also builds a short call that compiles the kernels of the long one.
"""

import json
import signal
import sys
import threading
import time
from functools import partial

import numpy as np
import torch
from oracles import build_encoding_circuit, sample_unitary

import lightloom as ll
from lightloom.backends.cpu.fidelities import CpuFidelityRunner
from lightloom.backends.cpu.matches import compute_match_fractions
from lightloom.backends.cpu.runner import CpuSimulationRunner
from lightloom.backends.cpu.sampling.random import draw_indices
from lightloom.backends.glynn import Glynn
from lightloom.backends.measurement import SLOSMeasurement
from lightloom.backends.program import Program


def build_layer(mode_count, photon_count, readout):
    state = [1] * photon_count + [0] * (mode_count - photon_count)
    return ll.PhotonicLayer(build_encoding_circuit(mode_count), state, readout)


def prepare_forward(layer, batch_size):
    return partial(layer, torch.rand(batch_size, layer.in_features, dtype=layer.weights.dtype))


def prepare_marginal(is_long):
    photon_count = 28 if is_long else 6
    return prepare_forward(build_layer(photon_count, photon_count, ll.Marginal([0])).double(), 8)


def prepare_permanent(is_long):
    size = 34 if is_long else 12
    return partial(ll.permanent, torch.randn(size, size, dtype=torch.complex128))


def prepare_permanent_batch(is_long):
    size = 22 if is_long else 5
    return partial(ll.permanent, torch.randn(4000, size, size, dtype=torch.complex64))


def prepare_large_batch(is_long):
    circuit = ll.Circuit(64).mesh()
    for _ in range(8 if is_long else 1):
        circuit = circuit.encode([0]).mesh()
    layer = ll.PhotonicLayer(circuit, [1, 0] * 32, ll.MeanCounts())
    return prepare_forward(layer, 400_000 if is_long else 20)


def prepare_slos(is_long):
    # Most of the states are in lower levels, so the results are small beside the work.
    layer = build_layer(*((24, 22) if is_long else (12, 9)), ll.CollisionFree())
    return prepare_forward(layer, 2000 if is_long else 1)


def prepare_slos_backward(is_long):
    # The runner needs no forward pass first, which would take as long.
    mode_count, photon_count = (24, 22) if is_long else (12, 9)
    program = Program.from_input_columns(mode_count, photon_count)
    measurement = SLOSMeasurement(mode_count, (1,) * photon_count, collision_free=True)
    runner = CpuSimulationRunner(program, measurement, torch.float32, 1)
    rows = torch.randn(2000 if is_long else 5, program.features) / mode_count
    return partial(runner.backward, torch.rand(len(rows), measurement.width), rows, torch.empty(0))


def prepare_superposition(is_long, empty_mode_count):
    """An empty input mode selects Horner's scheme. Otherwise the kernel is that of rotations."""
    mode_count = 12 if is_long else 8
    terms = ll.fock_states(mode_count - empty_mode_count, mode_count // 2)[::3].tolist()
    state = ll.Superposition({(*term, *[0] * empty_mode_count): 1 for term in terms})
    layer = ll.PhotonicLayer(build_encoding_circuit(mode_count), state)
    return prepare_forward(layer, 10_000 if is_long else 9)


def prepare_fidelities(is_long, photon_count=12, point_count=4000):
    photon_count = photon_count if is_long else 4
    kernel = ll.FidelityKernel(build_encoding_circuit(photon_count), [1] * photon_count)
    points = torch.rand(point_count if is_long else 30, photon_count, dtype=torch.float64)
    return partial(kernel.double(), points)


def prepare_fidelity_backward(is_long):
    size = 30 if is_long else 8
    runner = CpuFidelityRunner(Glynn((1,) * size), size, False, 1.0, torch.float64)
    x = torch.randn(40, 2 * size * size, dtype=torch.float64) / size
    return partial(runner.backward, x.new_ones(40, 40), x, x.flatten())


def prepare_sampler(is_long, state, short_state, shots):
    state = state if is_long else short_state
    unitary = torch.as_tensor(sample_unitary(100))
    padded_state = state + [0] * (100 - len(state))
    return lambda: ll.sample(unitary, padded_state, shots if is_long else 3, torch.Generator())


def prepare_draws(is_long):
    cumulative = torch.arange(1.0, 1 << (23 if is_long else 5), dtype=torch.float64)
    return partial(draw_indices, cumulative[None], 100_000_000 if is_long else 9, 1)


def prepare_matches(is_long):
    shape = (12_000, 4096) if is_long else (9, 9)
    values = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    return partial(compute_match_fractions, values, values, 8, torch.float64, False)


CALLS = {
    "marginal": prepare_marginal,
    "permanent": prepare_permanent,
    "permanent_batch": prepare_permanent_batch,
    "large_batch": prepare_large_batch,
    "slos": prepare_slos,
    "slos_backward": prepare_slos_backward,
    "expansion": partial(prepare_superposition, empty_mode_count=1),
    "rotations": partial(prepare_superposition, empty_mode_count=0),
    "fidelity_matrix": prepare_fidelities,
    "single_fidelity": partial(prepare_fidelities, photon_count=32, point_count=2),
    "fidelity_backward": prepare_fidelity_backward,
    "tiled_shots": partial(prepare_sampler, state=[1] * 14, short_state=[1] * 12, shots=1_000_000),
    "whole_shots": partial(prepare_sampler, state=[1] * 22, short_state=[1] * 15, shots=100_000),
    "shared_shot": partial(prepare_sampler, state=[1] * 32, short_state=[2] * 9, shots=50),
    "annihilation": partial(prepare_sampler, state=[80] * 3, short_state=[20] * 2, shots=10_000),
    "draws": prepare_draws,
    "matches": prepare_matches,
}


def interrupt_call(name, thread_count):
    torch.set_num_threads(thread_count)
    short_call = CALLS[name](is_long=False)
    expected = short_call()  # This also compiles the kernels.
    long_call = CALLS[name](is_long=True)
    try:
        print("started", flush=True)
        long_call()
        print("completed", time.process_time(), flush=True)
    except KeyboardInterrupt:
        print("interrupted", time.process_time(), flush=True)
    threads = [thread.name for thread in threading.enumerate()]
    torch.testing.assert_close(short_call(), expected, rtol=0, atol=0)
    print(json.dumps(threads), flush=True)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs inherit SIG_IGN.
    # Large permanents and small success probabilities switch to float64, unlike the short calls.
    ll.permanent(torch.ones(9, 9, dtype=torch.complex128))
    prepare_forward(build_layer(12, 9, ll.CollisionFree()).double(), 1)()
    for line in sys.stdin:
        call_name, count = line.split()
        interrupt_call(call_name, int(count))
