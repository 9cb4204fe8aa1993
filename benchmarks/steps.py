"""A training step, and one distribution, through `PhotonicLayer`."""

from functools import partial
from statistics import geometric_mean

import torch

import lightloom as ll
from benchmarks.peers import (
    build_alternating_state,
    build_merlin_layer,
    prepare_perceval_distribution,
)
from benchmarks.timing import (
    format_duration,
    format_ratio,
    measure_best_over_threads,
    measure_best_seconds,
    start_table,
)

HEADLINE = [
    ("Probabilities", 6, 3, 32),
    ("Probabilities", 8, 4, 4096),
    ("Probabilities", 10, 5, 64),
    ("Probabilities", 10, 5, 250),
    ("Probabilities", 12, 6, 64),
    ("Probabilities", 16, 8, 16),
    ("CollisionFree", 10, 5, 64),
    ("CollisionFree", 20, 5, 64),
]
MEANS = [("MeanCounts", 20, 3, 64), ("MeanCounts", 9, 4, 5408)]
OTHER_SIZES = [
    ("Probabilities", 5, 2, 20000),
    ("Probabilities", 7, 4, 3),
    ("Probabilities", 11, 5, 1000),
    ("Probabilities", 14, 7, 37),
    ("Probabilities", 30, 3, 100),
    ("CollisionFree", 15, 7, 130),
]
_CLASS_COUNT = 10


def build_encoding_layer(mode_count, photon_count, readout="Probabilities", **options):
    circuit = ll.Circuit(mode_count).mesh().encode().mesh()
    return ll.PhotonicLayer(
        circuit,
        build_alternating_state(mode_count, photon_count),
        getattr(ll, readout)(),
        **options,
    )


def prepare_training_step(layer, x):
    """Return a call of forward, a weighted sum as the loss, and backward to weights and input."""
    x = x.detach().requires_grad_()
    weights = torch.randn_like(layer(x))
    return lambda: (layer(x) * weights).sum().backward()


def prepare_classifier_step(layer, x):
    """Return a call of forward, a `Linear`, cross-entropy, and backward to all weights."""
    linear = torch.nn.Linear(layer(x).shape[1], _CLASS_COUNT)
    model = torch.nn.Sequential(layer, linear)
    parameters = list(model.parameters())
    labels = torch.randint(_CLASS_COUNT, (len(x),))

    def run_step():
        for parameter in parameters:  # As an optimiser's `zero_grad` does.
            parameter.grad = None
        torch.nn.functional.cross_entropy(model(x), labels).backward()

    return run_step


class _ReturnStoredValues(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weights, values):
        ctx.save_for_backward(x, weights)
        return values.detach()

    @staticmethod
    def backward(ctx, gradient):
        x, weights = ctx.saved_tensors
        return torch.zeros_like(x), torch.zeros_like(weights), None


class _NoOpLayer(torch.nn.Module):
    """A layer that computes nothing, so that its step costs only PyTorch's loss and autograd."""

    def __init__(self, layer, x):
        super().__init__()
        self.weights = layer.weights
        self.values = layer(x).detach()

    def forward(self, x):
        return _ReturnStoredValues.apply(x, self.weights, self.values)


def _compare_steps(title, cases, prepare_step=prepare_training_step):
    headings = "Readout", "Modes, photons, batch", "Lightloom", "No-op layer", "MerLin"
    print_row = start_table(title, *headings, "Ratio", "Ratio of the no-op layer")
    all_ratios = []
    for readout, mode_count, photon_count, batch_size in cases:
        x = torch.rand(batch_size, mode_count)
        layer = build_encoding_layer(mode_count, photon_count, readout)
        times = [
            measure_best_seconds(prepare_step(layer, x)),
            measure_best_seconds(prepare_step(_NoOpLayer(layer, x), x), budget=0.3),
        ]
        peer = build_merlin_layer(mode_count, photon_count, readout)
        peer_seconds = peer and measure_best_over_threads(prepare_step(peer, x))
        print_row(
            readout,
            f"{mode_count}, {photon_count}, {batch_size}",
            *map(format_duration, (*times, peer_seconds)),
            *(format_ratio(peer_seconds, seconds) for seconds in times),
        )
        if peer_seconds:
            all_ratios.append([peer_seconds / seconds for seconds in times])
    if all_ratios:
        means = map(geometric_mean, zip(*all_ratios, strict=True))
        print_row("Geometric mean", "", "", "", "", *(format_ratio(mean, 1) for mean in means))


def run_steps():
    _compare_steps("Training step", HEADLINE)
    _compare_steps("With a Linear and cross-entropy", HEADLINE, prepare_classifier_step)
    _compare_steps("Training step on mean counts", MEANS)


def run_sizes():
    _compare_steps("Training step at other sizes", OTHER_SIZES)


def run_distribution():
    headings = "Modes, photons", "Forward", "With gradient", "Perceval SLOS", "Ratios"
    print_row = start_table("One distribution", *headings)
    for mode_count in (12, 14, 16):
        layer = build_encoding_layer(mode_count, mode_count // 2)
        x = torch.rand(1, mode_count)
        calls = partial(layer, x), prepare_training_step(layer, x)
        times = [measure_best_seconds(call) for call in calls]
        peer = prepare_perceval_distribution(layer.bound_circuit(x[0]).unitary(), list(layer.state))
        peer_seconds = peer and measure_best_seconds(peer)
        print_row(
            f"{mode_count}, {mode_count // 2}",
            *map(format_duration, (*times, peer_seconds)),
            ", ".join(format_ratio(peer_seconds, seconds) for seconds in times),
        )
