"""Higher and forward-mode derivatives through `PhotonicLayer`."""

from functools import partial
from statistics import geometric_mean

import torch
from torch.func import hessian, jacfwd, jacrev, jvp

import lightloom as ll
from benchmarks.experiments import NOISE, build_noisy_merlin_layer
from benchmarks.peers import build_merlin_layer
from benchmarks.steps import build_encoding_layer
from benchmarks.timing import (
    format_duration,
    format_ratio,
    measure_best_over_threads,
    measure_best_seconds,
    start_table,
)

# The readout, the modes, the photons and the batch size. "Noisy" is `Probabilities` under `NOISE`.
CASES = [
    ("Probabilities", 3, 2, 32),
    ("Probabilities", 4, 2, 256),
    ("Probabilities", 6, 3, 64),
    ("Probabilities", 8, 4, 64),
    ("Probabilities", 10, 5, 64),
    ("CollisionFree", 3, 2, 32),
    ("CollisionFree", 9, 4, 128),
    ("MeanCounts", 5, 3, 1024),
    ("Noisy", 3, 2, 32),
    ("Noisy", 6, 3, 32),
]
_BUDGET_SECONDS = 0.08


def build_network(layer, mode_count):
    """Return a function of one coordinate: a `Linear`, the layer and a second `Linear`."""
    output_size = layer(torch.rand(1, mode_count)).shape[1]
    return torch.nn.Sequential(
        torch.nn.Linear(1, mode_count), layer, torch.nn.Linear(output_size, 1)
    )


def prepare_physics_step(network, batch_size):
    """Return a training step on the residual of a damped oscillator, u'' + u' + u = 0."""
    x = torch.rand(batch_size, 1, requires_grad=True)

    def run_step():
        u = network(x)
        (first_derivative,) = torch.autograd.grad(u.sum(), x, create_graph=True)
        (second_derivative,) = torch.autograd.grad(first_derivative.sum(), x, create_graph=True)
        (second_derivative + first_derivative + u).square().mean().backward()

    return run_step


def prepare_calls(layer, mode_count, batch_size):
    """Return a call of each workload. The Jacobians and the Hessian are those of one sample."""
    batch = torch.rand(batch_size, mode_count)
    coefficients = torch.randn(layer(batch).shape[1])

    def compute_scalar(row):
        return (layer(row) * coefficients).sum()

    return {
        "Physics-informed step": prepare_physics_step(build_network(layer, mode_count), batch_size),
        "`jacrev`": partial(jacrev(layer), batch[0]),
        "`jacfwd`": partial(jacfwd(layer), batch[0]),
        "`hessian`": partial(hessian(compute_scalar), batch[0]),
        "`jvp`": partial(jvp, layer, (batch,), (torch.rand_like(batch),)),
    }


def _build_layers(readout, mode_count, photon_count):
    """Return the layer, and MerLin's or None."""
    if readout == "Noisy":
        layer = build_encoding_layer(mode_count, photon_count, noise=ll.Noise(**NOISE))
        return layer, build_noisy_merlin_layer(mode_count, photon_count)
    sizes = mode_count, photon_count
    return build_encoding_layer(*sizes, readout), build_merlin_layer(*sizes, readout)


def run_derivatives():
    rows = {}
    for readout, mode_count, photon_count, batch_size in CASES:
        layer, peer = _build_layers(readout, mode_count, photon_count)
        peer_calls = peer and prepare_calls(peer, mode_count, batch_size)
        for name, call in prepare_calls(layer, mode_count, batch_size).items():
            seconds = measure_best_seconds(call, _BUDGET_SECONDS)
            peer_seconds = peer and measure_best_over_threads(
                peer_calls[name], budget=_BUDGET_SECONDS, min_calls=2
            )
            size = f"{mode_count}, {photon_count}, {batch_size}"
            rows.setdefault(name, []).append((readout, size, seconds, peer_seconds))

    headings = "Readout", "Modes, photons, batch", "Lightloom", "MerLin", "Ratio"
    for name, measurements in rows.items():
        print_row = start_table(f"Derivatives: {name}", *headings)
        ratios = []
        for readout, size, seconds, peer_seconds in measurements:
            durations = map(format_duration, (seconds, peer_seconds))
            print_row(readout, size, *durations, format_ratio(peer_seconds, seconds))
            if peer_seconds:
                ratios.append(peer_seconds / seconds)
        if ratios:
            print_row("Geometric mean", "", "", "", format_ratio(geometric_mean(ratios), 1))
