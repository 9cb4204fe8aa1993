"""A training step of a MerLin model, before and after `from_merlin`."""

from functools import partial

import torch

import lightloom as ll
from benchmarks.peers import build_merlin_layer, is_installed
from benchmarks.timing import format_duration, format_ratio, measure_best_over_threads, start_table

_SIZES = [(6, 3, 32), (10, 5, 64)]


class _Model(torch.nn.Module):
    """Calls the layer from user code, so the converted layer keeps MerLin's interface."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x)


def _run_step(module, x, output_gradient):
    module.zero_grad()
    module(x).backward(output_gradient)


def run_conversion():
    print_row = start_table(
        "Forward and backward pass of a converted layer, on collision-free outcomes",
        "Modes, photons, batch",
        "MerLin",
        "As a PhotonicLayer",
        "Speed-up",
        "With MerLin's interface",
        "Speed-up",
    )
    if not is_installed("merlin", "perceval"):
        return
    for mode_count, photon_count, batch_size in _SIZES:
        original = build_merlin_layer(mode_count, photon_count, "CollisionFree")
        x = torch.rand(batch_size, mode_count)
        output_gradient = torch.rand(batch_size, original.output_size)
        merlin_seconds, *converted_seconds = (
            measure_best_over_threads(partial(_run_step, module, x, output_gradient), budget=0.3)
            for module in (original, ll.from_merlin(original), ll.from_merlin(_Model(original)))
        )
        cells = [f"{mode_count}, {photon_count}, {batch_size}", format_duration(merlin_seconds)]
        for seconds in converted_seconds:
            cells += [format_duration(seconds), format_ratio(merlin_seconds, seconds)]
        print_row(*cells)
