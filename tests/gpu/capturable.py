"""A module for each kind of step that a CUDA graph can hold."""

import torch

import lightloom as ll
from benchmarks.steps import build_encoding_layer

EMPTY = ll.Circuit(4)
CIRCUIT = EMPTY.mesh(depth=2).encode().mesh(depth=2)
FEED_FORWARD = CIRCUIT.measure(
    [3], {1: EMPTY.bs(1, ll.Weight())}, EMPTY.inject(3).bs(2, ll.Feature(0))
)
LOSSY = ll.Noise(transmittance=[1, 0.9, 0.5, 0.7], indistinguishability=0.9)
DETECTORS = {0: ll.Detector.ppnr(3, 2), 3: ll.Detector(efficiency=0.7, dark_count=0.1)}


def run_both_passes(module, x):
    x = x.to(next(module.parameters()).device, copy=True).requires_grad_()
    values = module(x)
    direction = (
        torch.arange(values.numel(), device=x.device)
        .view(values.shape)
        .remainder(7)
        .to(values.dtype)
    )
    return values, *torch.autograd.grad(values, (x, *module.parameters()), direction)


def build_layer(readout=None, noise=None, circuit=CIRCUIT, state=(1, 0, 1, 0), **options):
    return ll.PhotonicLayer(circuit, state, readout, noise, **options)


def build_trainable_noise(**levels):
    return ll.Noise(
        **{name: torch.nn.Parameter(torch.tensor(level)) for name, level in levels.items()}
    )


def build_large_layer(readout, noise=None):
    """Return a layer too large to enumerate or expand, which therefore uses permanents."""
    return build_layer(
        readout, noise, ll.Circuit(14).mesh(depth=2).encode().mesh(depth=2), [1] * 11 + [0] * 3
    )


class FunctionModule(torch.nn.Module):
    def __init__(self, inner, function):
        super().__init__()
        self.inner = inner
        self.function = function
        self.in_features = 4

    def forward(self, x):
        return self.function(self.inner, x)


def build_matrix_function(function, *arguments):
    return FunctionModule(build_layer(), lambda inner, x: function(inner.unitary(x), *arguments))


def build_convolution():
    inner = ll.PhotonicConv2d(build_layer(ll.MeanCounts()), 2, padding=1)
    return FunctionModule(inner, lambda inner, x: inner(x.view(-1, 1, 2, 2)))


CAPTURABLE = {
    "phase noise": lambda: build_layer(noise=ll.Noise(phase_error=0.1)),
    "SPSA": lambda: build_layer(gradient=ll.SPSA()),
    "surrogate": lambda: build_layer(gradient=ll.Surrogate((8,))),
    "probabilities": lambda: build_encoding_layer(10, 5),
    "windows and slabs": lambda: build_encoding_layer(20, 9),
    "amplitudes": lambda: build_layer(ll.Amplitudes()),
    "collision-free": lambda: build_layer(ll.CollisionFree()),
    "mean counts": lambda: build_layer(ll.MeanCounts()),
    "correlations": lambda: build_layer(ll.Correlations(), LOSSY),
    "dual rail": lambda: build_layer(ll.DualRail()),
    "grouped": lambda: build_layer(ll.Grouped(ll.Probabilities(), 3)),
    "bins": lambda: build_layer(ll.BinCounts([[0, 1]]), LOSSY),
    "marginal by permanents": lambda: build_large_layer(
        ll.Marginal([0]), build_trainable_noise(transmittance=0.9, brightness=0.9)
    ),
    "outcomes by permanents": lambda: build_large_layer(ll.Outcomes([[1] * 11 + [0] * 3])),
    "superposition": lambda: build_layer(
        state=ll.Superposition({(1, 1, 0, 0): 1, (0, 0, 2, 0): 1j, (1, 0, 0, 0): 1})
    ),
    "second photons": lambda: build_layer(noise=ll.Noise(g2=0.1)),
    "second photons on clicks": lambda: build_layer(
        noise=build_trainable_noise(g2=0.1), detectors=ll.Detector.threshold()
    ),
    "many heralds": lambda: build_large_layer(None).variant(heralds=dict.fromkeys(range(9), 1)),
    "trained sources": lambda: build_layer(
        noise=build_trainable_noise(brightness=[0.9] * 4, indistinguishability=0.8, g2=0.1)
    ),
    "overlaps": lambda: build_layer(noise=build_trainable_noise(overlaps=[[1, 0.6], [0.6, 1]])),
    "detectors": lambda: build_layer(ll.MeanCounts(), LOSSY, detectors=DETECTORS),
    "heralds and post-selection": lambda: build_layer(
        ll.Correlations(), heralds={3: 1}, postselect=lambda n: n[:, 0] < 1
    ),
    "dark heralds": lambda: build_layer(ll.MeanCounts(), LOSSY, heralds={3: 0}),
    "feed-forward": lambda: build_layer(
        None, build_trainable_noise(transmittance=0.9), FEED_FORWARD, detectors=DETECTORS
    ),
    "noisy feed-forward": lambda: build_layer(None, LOSSY, FEED_FORWARD),
    "pooling": lambda: build_layer(
        None, build_trainable_noise(transmittance=0.9), CIRCUIT.pool([0, 1]).bs(0, ll.Weight())
    ),
    "convolution": build_convolution,
    "fidelities": lambda: ll.FidelityKernel(EMPTY.mesh().encode(), [1, 1, 0, 1]),
    "bunched fidelities with a dark mode": lambda: ll.FidelityKernel(
        EMPTY.bs(0, ll.Weight()).encode(), [2, 0, 1, 0]
    ),
    "ll.permanent": lambda: build_matrix_function(ll.permanent),
    "ll.permanent with repeats": lambda: build_matrix_function(
        ll.permanent, [2, 0, 1, 0], [1, 1, 1, 0]
    ),
    "ll.probabilities": lambda: build_matrix_function(ll.probabilities, [1, 0, 2, 0]),
    "ll.amplitudes": lambda: build_matrix_function(ll.amplitudes, [1, 0, 2, 0]),
    "ll.mean_counts": lambda: build_matrix_function(ll.mean_counts, [1, 0, 2, 0]),
}
