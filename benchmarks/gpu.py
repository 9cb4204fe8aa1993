"""Lightloom beside MerLin on one GPU. `--plan` needs no GPU: launches, bytes and registers."""

import argparse
import gc
import warnings
from functools import partial
from unittest.mock import patch

import torch

import lightloom as ll
from benchmarks.peers import build_alternating_state, build_merlin_layer
from benchmarks.steps import build_encoding_layer, prepare_training_step
from benchmarks.timing import format_duration, format_ratio, measure_best_seconds, start_table
from lightloom.backends.devices import uses_triton
from lightloom.backends.measurement import SLOSMeasurement

LARGE_SIZES = [(10, 5, 4096), (12, 6, 1024), (16, 8, 64)]
STEP_SIZES = [(10, 5, 64), (10, 5, 500), (12, 6, 100), (14, 7, 200), *LARGE_SIZES]
LARGEST_SIZE = (24, 12, 1)
FIDELITY_SIZE = (20, 5, 60_000)
SIZE_HEADING = "Modes, photons, batch"


def measure_gpu_seconds(call):
    def call_and_synchronise():
        call()
        torch.cuda.synchronize()

    return measure_best_seconds(call_and_synchronise, 0.3)


def measure_time_and_memory(prepare_call):
    """Return the seconds of the prepared call, and the peak bytes of preparing and making it."""
    gc.collect()
    initial_bytes = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    seconds = measure_gpu_seconds(prepare_call())
    return seconds, torch.cuda.max_memory_allocated() - initial_bytes


def capture_graph(call):
    """Capture `call` in a CUDA graph, and return the function that replays it."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay


def prepare_passes(layer, batch_size):
    """Return a call of the layer's forward and backward passes, with no loss between them."""
    x = layer.weights.new_empty(batch_size, layer.in_features).uniform_().requires_grad_()

    def run_passes():
        values = layer(x)
        return torch.autograd.grad(values, (x, layer.weights), values.detach())

    return run_passes


def prepare_layer_passes(mode_count, photon_count, batch_size, device):
    return prepare_passes(build_encoding_layer(mode_count, photon_count, device=device), batch_size)


def prepare_fidelities(mode_count, photon_count, point_count, device):
    circuit = ll.Circuit(mode_count).mesh().encode().mesh()
    state = build_alternating_state(mode_count, photon_count)
    kernel = ll.FidelityKernel(circuit, state, device=device)
    x, y = torch.rand(2, point_count, mode_count, device=device)
    return torch.no_grad()(lambda: kernel(x, y))


def prepare_step(build_layer, mode_count, photon_count, batch_size, device):
    layer = build_layer(mode_count, photon_count, device=device)
    return prepare_training_step(layer, torch.rand(batch_size, mode_count, device=device))


def format_megabytes(byte_count):
    return "" if byte_count is None else f"{byte_count / 1e6:,.0f} MB"


def format_size(size):
    return ", ".join(map(str, size))


def run_steps(device, sizes=STEP_SIZES):
    headings = "Lightloom", "MerLin", "Ratio", "Lightloom's peak", "MerLin's peak", "Ratio"
    print_row = start_table("Training step", SIZE_HEADING, *headings)
    for size in sizes:
        prepare = partial(prepare_step, build_encoding_layer, *size, device)
        seconds, peak_bytes = measure_time_and_memory(prepare)
        peer_seconds = None
        peer_bytes = None
        try:
            if build_merlin_layer(2, 1):
                prepare = partial(prepare_step, build_merlin_layer, *size, device)
                peer_seconds, peer_bytes = measure_time_and_memory(prepare)
            peer_time = format_duration(peer_seconds)
        except torch.OutOfMemoryError:
            peer_time = "out of memory"
        print_row(
            format_size(size),
            format_duration(seconds),
            peer_time,
            format_ratio(peer_seconds, seconds),
            format_megabytes(peak_bytes),
            format_megabytes(peer_bytes),
            format_ratio(peer_bytes, peak_bytes),
        )


def run_ceilings(device, sizes=LARGE_SIZES, side=8192):
    """Compare with the rates of a copy, and of a float32 matrix product without TF32."""
    source, target = torch.rand(2, 4 * side, side, device=device)
    bandwidth = 2 * source.nbytes / measure_gpu_seconds(lambda: target.copy_(source))
    torch.set_float32_matmul_precision("highest")
    rate = 4 * side**3 / measure_gpu_seconds(lambda: torch.mm(source, source[:side], out=target))
    title = f"Share of {bandwidth / 1e12:.2f} TB/s and {rate / 1e12:.1f} trillion multiply-adds/s"
    headings = "Both passes", "As a CUDA graph", "Of the bandwidth", "Of the arithmetic"
    print_row = start_table(title, SIZE_HEADING, *headings)
    for size in sizes:
        mode_count, photon_count, batch_size = size
        slos = SLOSMeasurement(mode_count, (1,) * photon_count)
        call = prepare_layer_passes(*size, device)
        eager_seconds = measure_gpu_seconds(call)
        graph_seconds = measure_gpu_seconds(capture_graph(call))
        # The minimum traffic if each kernel reads its inputs once: seven times the lower levels,
        # twice the top one, and the results and their gradient. Backward repeats forward.
        byte_count = (
            4 * batch_size * (14 * (slos.state_count - slos.outcome_count) + 6 * slos.outcome_count)
        )
        multiply_add_count = 4 * batch_size * slos.multiplications
        print_row(
            format_size(size),
            format_duration(eager_seconds),
            format_duration(graph_seconds),
            f"{byte_count / bandwidth / graph_seconds:.0%}",
            f"{multiply_add_count / rate / graph_seconds:.0%}",
        )


def run_large_jobs(device, largest_size=LARGEST_SIZE, fidelity_size=FIDELITY_SIZE):
    print_row = start_table("Large jobs", "Job", SIZE_HEADING, "Time", "Peak memory")
    for name, size, prepare in [
        ("Both passes", largest_size, prepare_layer_passes),
        ("Fidelity kernel of two sets", fidelity_size, prepare_fidelities),
    ]:
        seconds, peak_bytes = measure_time_and_memory(partial(prepare, *size, device))
        print_row(name, format_size(size), format_duration(seconds), format_megabytes(peak_bytes))


def print_plan(sizes=(STEP_SIZES[0], *LARGE_SIZES, LARGEST_SIZE), fidelity_size=FIDELITY_SIZE):
    from benchmarks.tracing import Trace, get_kernel_resources, trace_warm_call

    headings = "Job", SIZE_HEADING, "Triton's launches", "PyTorch's", "Allocated, tables included"
    print_row = start_table("Traced without a GPU", *headings)
    with patch("lightloom.backends.memory.get_free_bytes", return_value=80e9):
        jobs = [("Both passes", size, prepare_layer_passes(*size, "meta")) for size in sizes]
    jobs.append(("Fidelity kernel", fidelity_size, prepare_fidelities(*fidelity_size, "meta")))
    kernels = {}
    for name, size, call in jobs:
        with Trace() as cold:
            call()
        warm = trace_warm_call(call)
        counts = len(warm.launches), len(warm.operations)
        print_row(name, format_size(size), *counts, format_megabytes(cold.peak_bytes))
        kernels |= {kernel.hash: (source, kernel) for source, kernel in cold.compile_kernels()}
    headings = "Kernel", "Constants", "Warps", "Registers", "Stack bytes", "Shared bytes"
    print_row = start_table("Compiled for sm_90", *headings)
    for source, kernel in sorted(kernels.values(), key=lambda pair: pair[1].name):
        names = source.fn.arg_names
        constants = [f"{names[index]}={value}" for (index,), value in source.constants.items()]
        if source.signature.get("coefficients") == "*fp64":
            constants.append("float64")
        warp_count = kernel.metadata.num_warps
        print_row(kernel.name, ", ".join(constants), warp_count, *get_kernel_resources(kernel))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plan", action="store_true", help="trace and compile, but run nothing")
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    if parser.parse_args().plan:
        print_plan()
    elif not (torch.cuda.is_available() and uses_triton(torch.empty(0, device="cuda"))):
        parser.error("this needs a CUDA GPU and Triton; --plan needs only Triton")
    else:
        print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
        for run_suite in (run_steps, run_ceilings, run_large_jobs):
            run_suite(torch.device("cuda"))
