"""Training steps under noise, on amplitudes, and over the patches of images."""

import torch

import lightloom as ll
from benchmarks.peers import build_merlin_amplitude_layer, build_merlin_layer, is_installed
from benchmarks.steps import build_encoding_layer, prepare_training_step
from benchmarks.timing import (
    format_duration,
    format_ratio,
    measure_best_over_threads,
    measure_best_seconds,
    start_table,
)

NOISE = {"indistinguishability": 0.9, "transmittance": 0.8}
# Modes, photons and batch size.
NOISE_SIZES = [(6, 3, 32), (8, 4, 32), (8, 4, 1024), (10, 5, 64)]
AMPLITUDE_SIZES = [
    (6, 3, 32),
    (8, 4, 32),
    (8, 4, 1024),
    (10, 5, 64),
    (24, 2, 100),
    (5, 5, 2000),
    (12, 3, 500),
]
CONVOLUTION_CASES = [
    ("Probabilities", 4),
    ("Probabilities", 32),
    ("Probabilities", 256),
    ("MeanCounts", 32),
]


def _compare_steps(layer, x, merlin_layer, merlin_x):
    """Return the table cells of one training step: Lightloom, MerLin and their ratio."""
    seconds = measure_best_seconds(prepare_training_step(layer, x), budget=0.5)
    merlin_seconds = None
    if merlin_layer is not None:
        merlin_step = prepare_training_step(merlin_layer, merlin_x)
        merlin_seconds = measure_best_over_threads(merlin_step, budget=0.7, min_calls=1)
    ratio = format_ratio(merlin_seconds, seconds)
    return format_duration(seconds), format_duration(merlin_seconds), ratio


def build_noisy_merlin_layer(mode_count, photon_count):
    if not is_installed("merlin", "perceval"):
        return None
    import perceval as pcvl

    return build_merlin_layer(mode_count, photon_count, noise=pcvl.NoiseModel(**NOISE))


def run_noise():
    title = "Training step with indistinguishability 0.9 and transmittance 0.8"
    print_row = start_table(title, "Modes, photons, batch", "Lightloom", "MerLin", "Ratio")
    for mode_count, photon_count, batch_size in NOISE_SIZES:
        layer = build_encoding_layer(mode_count, photon_count, noise=ll.Noise(**NOISE))
        merlin_layer = build_noisy_merlin_layer(mode_count, photon_count)
        x = torch.rand(batch_size, mode_count)
        cells = _compare_steps(layer, x, merlin_layer, x)
        print_row(f"{mode_count}, {photon_count}, {batch_size}", *cells)


def run_amplitudes():
    title = "Training step on amplitudes over the whole Fock space, through one mesh"
    print_row = start_table(title, "Modes, photons, batch", "Lightloom", "MerLin", "Ratio")
    for mode_count, photon_count, batch_size in AMPLITUDE_SIZES:
        layer = ll.PhotonicLayer(ll.Circuit(mode_count).mesh(), ll.AmplitudeEncoding(photon_count))
        merlin_layer = build_merlin_amplitude_layer(mode_count, photon_count)
        x = torch.randn(batch_size, layer.in_amplitudes, dtype=torch.complex64)
        x = torch.nn.functional.normalize(x)
        cells = _compare_steps(layer, x, merlin_layer, x)
        print_row(f"{mode_count}, {photon_count}, {batch_size}", *cells)


def run_convolution():
    title = "PhotonicConv2d at 5 modes and 2 photons, beside a MerLin layer on extracted patches"
    headings = "Patch, readout, images of 28 x 28", "Lightloom", "MerLin", "Ratio"
    print_row = start_table(title, *headings)
    for readout, batch_size in CONVOLUTION_CASES:
        convolution = ll.PhotonicConv2d(build_encoding_layer(5, 2, readout), (1, 5))
        images = torch.rand(batch_size, 1, 28, 28)
        patches = images.unfold(3, 5, 1).reshape(-1, 5)
        cells = _compare_steps(convolution, images, build_merlin_layer(5, 2, readout), patches)
        print_row(f"1 x 5, {readout}, {batch_size}", *cells)
