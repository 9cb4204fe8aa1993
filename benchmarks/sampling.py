"""Shots through `ll.sample`, beside Perceval's Clifford2017."""

import time
from functools import partial
from statistics import mean

import torch
from scipy.stats import unitary_group

import lightloom as ll
from benchmarks.peers import build_alternating_state, is_installed
from benchmarks.timing import format_duration, format_ratio, measure_best_seconds, start_table

# Modes, photons and shots.
FEW_PHOTONS = [
    (12, 6, 1),
    (12, 6, 1000),
    (12, 6, 100_000),
    (200, 6, 1),
    (200, 6, 1000),
    (200, 6, 20_000),
]
MANY_PHOTONS = [(32, 16, 1), (32, 16, 64), (36, 18, 32), (40, 20, 1), (40, 20, 16), (44, 22, 4)]
LONG_SHOTS = [(52, 26, 8), (56, 28, 6), (60, 30, 4)]
# Modes and photons.
NEW_MATRIX_SIZES = [(6, 3), (8, 4), (12, 6), (16, 8), (20, 10), (60, 6)]
NEW_MATRIX_SHOTS = 10


def _build_experiment(mode_count, photon_count):
    unitary = torch.tensor(unitary_group.rvs(mode_count, random_state=0))
    return unitary, build_alternating_state(mode_count, photon_count)


def _measure_mean_seconds(call, run_seconds=0.05):
    """Return the best mean of several runs of calls.

    The best single call would be a shot in which unusually many photons share a mode.
    """
    call()
    start = time.perf_counter()
    call()
    call_count = int(run_seconds / (time.perf_counter() - start)) + 1

    def run_calls():
        for _ in range(call_count):
            call()

    return measure_best_seconds(run_calls, 5 * run_seconds, min_calls=1) / call_count


def _measure_perceval(calls):
    """Return the best time of any call, at the better of one thread and all threads."""
    import exqalibur

    original_thread_count = exqalibur.Config.compute_max_thread_count
    durations = []
    for thread_count in {1, torch.get_num_threads()}:
        exqalibur.Config.compute_max_thread_count = thread_count
        durations += [measure_best_seconds(call, 0.2, min_calls=1) for call in calls]
    exqalibur.Config.compute_max_thread_count = original_thread_count
    return min(durations)


def _measure_perceval_shots(unitary, state, shots):
    """Time its bulk call on a prepared back end, and for one shot its single call too."""
    if not is_installed("perceval"):
        return None
    import perceval as pcvl

    backend = pcvl.Clifford2017Backend()
    backend.set_circuit(pcvl.Unitary(pcvl.Matrix(unitary.numpy())))
    backend.set_input_state(pcvl.BasicState(state))
    return _measure_perceval([partial(backend.samples, shots)] + [backend.sample] * (shots == 1))


def _measure_perceval_new_matrix(unitary, state):
    """Time `set_circuit` and the shots: from an array, and from a `Unitary` built beforehand.

    Only the first checks that the matrix is unitary, as `ll.sample` does.
    """
    if not is_installed("perceval"):
        return None, None
    import perceval as pcvl

    backend = pcvl.Clifford2017Backend()
    array = unitary.numpy()
    input_state = pcvl.BasicState(state)

    def sample_circuit(circuit):
        backend.set_circuit(circuit)
        backend.set_input_state(input_state)
        return backend.samples(NEW_MATRIX_SHOTS)

    def sample_array():
        return sample_circuit(pcvl.Unitary(pcvl.Matrix(array)))

    sample_prebuilt = partial(sample_circuit, pcvl.Unitary(pcvl.Matrix(array)))
    return _measure_perceval([sample_array]), _measure_perceval([sample_prebuilt])


def _format_microseconds(seconds, shots=1):
    return "not installed" if seconds is None else f"{seconds / shots * 1e6:,.2f} µs"


def _compare_shots(title, cases):
    headings = "Modes, photons", "Shots", "Lightloom, a shot", "Perceval, a shot", "Ratio"
    print_row = start_table(title, *headings)
    for mode_count, photon_count, shots in cases:
        unitary, state = _build_experiment(mode_count, photon_count)
        seconds = _measure_mean_seconds(partial(ll.sample, unitary, state, shots))
        peer_seconds = _measure_perceval_shots(unitary, state, shots)
        print_row(
            f"{mode_count}, {photon_count}",
            f"{shots:,}",
            _format_microseconds(seconds, shots),
            _format_microseconds(peer_seconds, shots),
            format_ratio(peer_seconds, seconds),
        )


def _compare_new_matrices():
    headings = "Lightloom", "Perceval", "Ratio", "Perceval, `Unitary` prebuilt", "Ratio"
    print_row = start_table("Ten shots of a new matrix", "Modes, photons", *headings)
    for mode_count, photon_count in NEW_MATRIX_SIZES:
        unitary, state = _build_experiment(mode_count, photon_count)
        seconds = measure_best_seconds(partial(ll.sample, unitary, state, NEW_MATRIX_SHOTS), 0.3)
        cells = [_format_microseconds(seconds)]
        for peer_seconds in _measure_perceval_new_matrix(unitary, state):
            cells += [_format_microseconds(peer_seconds), format_ratio(peer_seconds, seconds)]
        print_row(f"{mode_count}, {photon_count}", *cells)


def _time_long_shots():
    headings = "Modes, photons", "Shots", "Mean", "Fastest", "Slowest"
    print_row = start_table("Single shots of 26 to 30 photons", *headings)
    ll.sample(torch.eye(18), [1] * 18, 1)  # Compile the kernels of both precisions.
    ll.sample(torch.eye(18), [2] * 9 + [0] * 9, 1)
    generator = torch.Generator().manual_seed(0)
    for mode_count, photon_count, shots in LONG_SHOTS:
        unitary, state = _build_experiment(mode_count, photon_count)
        durations = []
        for _ in range(shots):
            start = time.perf_counter()
            ll.sample(unitary, state, 1, generator)
            durations.append(time.perf_counter() - start)
        cells = [format_duration(reduce(durations)) for reduce in (mean, min, max)]
        print_row(f"{mode_count}, {photon_count}", shots, *cells)


def run_sampling():
    _compare_shots("Sampling 6 photons", FEW_PHOTONS)
    _compare_shots("Sampling 16 to 22 photons", MANY_PHOTONS)
    _compare_new_matrices()
    _time_long_shots()
