"""Image kernels beside NumPy, SciPy and PennyLane; TNR's encoding; and `lightloom images`."""

import math
import subprocess
import sys
import tempfile
import timeit
import tracemalloc
from functools import partial

import numpy as np
from scipy.spatial.distance import cdist

from benchmarks.peers import is_installed
from benchmarks.timing import format_duration, format_ratio, measure_best_seconds, start_table
from lightloom.images import FRQI, NEQR, QPIE, TNR

_IMAGE_COUNTS = 1000, 3000, 10_000
_measure_briefly = partial(measure_best_seconds, budget=0.5, min_calls=2)


def _draw_images(count, side=16):
    return np.random.default_rng(0).integers(0, 256, (count, side, side), dtype=np.uint8)


def _measure_pennylane_pair():
    """Time one entry of QPIE's kernel as a circuit: one preparation, then another's adjoint."""
    if not is_installed("pennylane"):
        return None
    import pennylane as qml

    @qml.qnode(qml.device("default.qubit", wires=8))
    def compute_probabilities(x, y):
        qml.StatePrep(x, range(8))
        qml.adjoint(qml.StatePrep(y, range(8)))
        return qml.probs(range(8))

    pair = _draw_images(2)
    call = partial(compute_probabilities, *QPIE().state(pair))
    assert np.isclose(call()[0], QPIE().kernel(pair)[0, 1])
    return measure_best_seconds(call)


def _print_product_kernels():
    pair_seconds = _measure_pennylane_pair()
    print_row = start_table(
        f"Gram matrices of 16 x 16 images. PennyLane, one pair: {format_duration(pair_seconds)}",
        "Kernel",
        "Images",
        "Whole call",
        "Encoding",
        "NumPy's S @ S.T",
        "Call without encoding, over NumPy",
        "PennyLane over the whole call",
    )
    for representation in (QPIE(), FRQI(), TNR()):
        for count in _IMAGE_COUNTS:
            images = _draw_images(count)
            states = representation.state(images)
            seconds = _measure_briefly(partial(representation.kernel, images))
            encoding_seconds = _measure_briefly(partial(representation.state, images))
            product_seconds = _measure_briefly(partial(np.matmul, states, states.T))
            pennylane_seconds = pair_seconds and pair_seconds * math.comb(count, 2)
            print_row(
                type(representation).__name__,
                f"{count:,}",
                *map(format_duration, (seconds, encoding_seconds, product_seconds)),
                f"{(seconds - encoding_seconds) / product_seconds:.2f}x",
                format_ratio(pennylane_seconds, seconds),
            )


def _measure_relative_memory(images):
    """Return the peak memory of NEQR's kernel, as a multiple of its output's."""
    NEQR().kernel(images[:2])
    tracemalloc.start()
    output_bytes = NEQR().kernel(images).nbytes
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak_bytes / output_bytes


def _print_neqr_kernels():
    headings = "Images", "Lightloom", "Hamming cdist", "Ratio", "Peak of arrays over the output"
    print_row = start_table("NEQR's Gram matrix, with encoding", *headings)
    for count in _IMAGE_COUNTS:
        images = _draw_images(count)
        rows = images.reshape(count, -1)
        seconds = _measure_briefly(partial(NEQR().kernel, images))
        run_scipy = partial(cdist, rows, rows, "hamming")
        scipy_seconds = min(timeit.repeat(run_scipy, number=1, repeat=3 if count < 10_000 else 1))
        print_row(
            f"{count:,}",
            format_duration(seconds),
            format_duration(scipy_seconds),
            format_ratio(scipy_seconds, seconds),
            f"{_measure_relative_memory(images):.2f}x",
        )


def _print_tnr_encodings():
    print_row = start_table("TNR at bond dimension 6", "Images", "States", "Gram matrix")
    for count, side in [(10_000, 16), (1000, 64), (1, 1024), (20, 1024)]:
        images = _draw_images(count, side)
        times = [
            _measure_briefly(partial(function, images), min_calls=1)
            for function in (TNR().state, TNR().kernel)
        ]
        print_row(f"{count:,} of {side} x {side}", *map(format_duration, times))


def run_images():
    _print_product_kernels()
    _print_neqr_kernels()
    _print_tnr_encodings()
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-m", "lightloom", "images", "--out", directory]
        run_command = partial(subprocess.run, command, check=True, capture_output=True)
        seconds = timeit.timeit(run_command, number=1)
    print(f"\n`lightloom images` takes {format_duration(seconds)}.")
