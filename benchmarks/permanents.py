"""Permanents beside exqalibur, Perceval's compiled core, and the fidelity kernel beside MerLin."""

import time
from functools import partial

import torch

import lightloom as ll
from benchmarks.peak import measure_peak_rate
from benchmarks.peers import build_alternating_state, build_perceval_encoder, is_installed
from benchmarks.timing import format_duration, format_ratio, measure_best_seconds, start_table

SINGLE_SIZES = [8, 12, 13, 14, 15, 16, 20, 24, 26]
BATCHED_SIZES = [4, 6, 8, 10]
BATCH_SIZE = 4096
# Modes, photons, the point count of each argument, and whether MerLin is timed too.
KERNEL_CASES = [
    (6, 3, [80], True),
    (20, 5, [30], True),
    (20, 5, [80], False),
    (20, 5, [1000], False),
    (20, 5, [6000, 6000], False),
    (20, 10, [1000], False),
]
COST_HEADINGS = "Lightloom", "Multiply-adds", "Of peak", "With gradient"

_measure_seconds = partial(measure_best_seconds, budget=0.3, min_calls=1)


def _count_multiply_adds(size):
    """Count four for each factor of each of Glynn's terms, and none for forming the factors."""
    return 4 * size * 2 ** (size - 1)


def _measure_cost(function, inputs, multiply_add_count, peak_rate):
    """Return the seconds of `function(*inputs)`, and the table cells under `COST_HEADINGS`."""
    with torch.no_grad():
        seconds = _measure_seconds(partial(function, *inputs))
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    gradient = torch.randn_like(function(*inputs))
    step_seconds = _measure_seconds(lambda: function(*leaves).backward(gradient))
    peak_fraction = multiply_add_count / seconds / peak_rate / torch.get_num_threads()
    cells = [
        format_duration(seconds),
        f"{multiply_add_count / 1e6:,.2f} M",
        f"{peak_fraction:.0%}",
        format_duration(step_seconds),
    ]
    return seconds, cells


def _measure_exqalibur(matrices):
    """Time its Glynn's formula on each matrix, at the better of one thread and all threads."""
    if not is_installed("exqalibur"):
        return None
    import exqalibur

    arrays = list(matrices.numpy())

    def compute_permanents():
        for array in arrays:
            exqalibur.permanent_cx(array, "glynn")

    original_thread_count = exqalibur.Config.compute_max_thread_count
    durations = []
    for thread_count in {1, torch.get_num_threads()}:
        exqalibur.Config.compute_max_thread_count = thread_count
        durations.append(_measure_seconds(compute_permanents))
    exqalibur.Config.compute_max_thread_count = original_thread_count
    return min(durations)


def _compare_permanents(title, sizes, batch_size, peak_rate):
    print_row = start_table(title, "Size, batch", *COST_HEADINGS, "exqalibur", "Ratio")
    for size in sizes:
        matrices = torch.randn(batch_size, size, size, dtype=torch.complex128)
        work = batch_size * _count_multiply_adds(size)
        seconds, cells = _measure_cost(ll.permanent, [matrices.squeeze(0)], work, peak_rate)
        peer_seconds = _measure_exqalibur(matrices)
        ratio = format_ratio(peer_seconds, seconds)
        print_row(f"{size}, {batch_size}", *cells, format_duration(peer_seconds), ratio)


def run_permanents():
    peak_rate = measure_peak_rate() / 2  # Double precision has half the lanes.
    _compare_permanents("One complex128 permanent", SINGLE_SIZES, 1, peak_rate)
    _compare_permanents("Batches of complex128 permanents", BATCHED_SIZES, BATCH_SIZE, peak_rate)


@torch.no_grad()
def _measure_merlin_kernel(mode_count, photon_count, points):
    """Time one call, which takes seconds, after a warm-up on two points."""
    if not is_installed("merlin", "perceval"):
        return None
    import merlin

    circuit = build_perceval_encoder(mode_count)
    feature_map = merlin.FeatureMap(
        circuit, mode_count, input_parameters="x", trainable_parameters=["w"]
    )
    state = build_alternating_state(mode_count, photon_count)
    kernel = merlin.FidelityKernel(feature_map, state, force_psd=False)
    kernel(points[:2])
    start = time.perf_counter()
    kernel(points)
    return time.perf_counter() - start


def run_kernels():
    peak_rate = measure_peak_rate()
    headings = "Modes, photons", "Points", *COST_HEADINGS, "MerLin", "Ratio"
    print_row = start_table("Fidelity kernel", *headings)
    for mode_count, photon_count, point_counts, has_peer in KERNEL_CASES:
        circuit = ll.Circuit(mode_count).mesh().encode().mesh()
        kernel = ll.FidelityKernel(circuit, build_alternating_state(mode_count, photon_count))
        batches = [torch.rand(point_count, mode_count) for point_count in point_counts]
        if len(point_counts) == 1:
            pair_count = point_counts[0] * (point_counts[0] - 1) // 2
            label = f"{point_counts[0]:,}, Gram"
        else:
            pair_count = point_counts[0] * point_counts[1]
            label = f"{point_counts[0]:,} x {point_counts[1]:,}"
        pair_work = 4 * mode_count * photon_count**2 + _count_multiply_adds(photon_count)
        seconds, cells = _measure_cost(kernel, batches, pair_count * pair_work, peak_rate)
        peer_cells = ["", ""]
        if has_peer:
            peer_seconds = _measure_merlin_kernel(mode_count, photon_count, *batches)
            peer_cells = [format_duration(peer_seconds), format_ratio(peer_seconds, seconds)]
        print_row(f"{mode_count}, {photon_count}", label, *cells, *peer_cells)
