"""The gated projection P (g ⊙ B x), and its gain g = 1 + α tanh(C z) for each source of z.

Checkpoints store the parameters of these modules by name and by order of registration.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Self

import torch
from scipy.linalg import hadamard
from torch import Tensor, nn
from torch.nn.functional import linear

import lightloom as ll
from lightloom._devices import CPU
from lightloom.compress._model.structure import build_factor_pair
from lightloom.compress._pool import Pool
from lightloom.compress._settings import Settings

MODE_COUNT = 16
_INITIAL_STD = 0.1


@cache
def get_photonic_layer(device: torch.device) -> "ll.PhotonicLayer":
    """Return the layer that computes z: one photon in all modes, a mesh, phases and a mesh.

    The 496 phases are the layer's features, so the circuits of all projections run as one batch.
    """
    feature_indices = itertools.count()
    circuit = ll.Circuit(MODE_COUNT).block(hadamard(MODE_COUNT) / math.sqrt(MODE_COUNT))
    circuit = _append_mesh(circuit, feature_indices)
    for mode in range(MODE_COUNT):
        circuit = circuit.ps(mode, ll.Feature(next(feature_indices)))
    circuit = _append_mesh(circuit, feature_indices)
    return ll.PhotonicLayer(circuit, [1] + [0] * (MODE_COUNT - 1), ll.MeanCounts(), device=device)


def _append_mesh(circuit: "ll.Circuit", feature_indices: Iterator[int]) -> "ll.Circuit":
    for column in range(MODE_COUNT):
        for mode in range(column % 2, MODE_COUNT - 1, 2):
            circuit = circuit.ps(mode, ll.Feature(next(feature_indices)))
            # A beam splitter's theta is twice the angle by which it rotates the two modes.
            circuit = circuit.bs(mode, ll.Feature(next(feature_indices), 2.0), "ry")
    return circuit


def _create_parameter(
    generator: torch.Generator, *shape: int, std: float = _INITIAL_STD
) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape, generator=generator) * std)


class Gain(nn.Module, ABC):
    """A gain vector. Its `phases` train at `phase_rate`, and other parameters at `gain_rate`."""

    def __init__(self, alpha: float) -> None:
        super().__init__()
        self.alpha = alpha

    @classmethod
    @abstractmethod
    def compute_preactivations(cls, gains: Sequence[Self]) -> list[Tensor]:
        """Compute the argument of tanh for all `gains` at once, so that circuits are batched."""


class _MixingGain(Gain):
    """A gain whose preactivation is C z. `mixing` is C."""

    def __init__(self, rank: int, alpha: float, generator: torch.Generator) -> None:
        super().__init__(alpha)
        self.mixing = _create_parameter(generator, rank, MODE_COUNT)


class PhotonicGain(_MixingGain):
    """QuLoC's gain: z is the output of a simulated circuit with trainable phases."""

    def __init__(self, rank: int, alpha: float, generator: torch.Generator) -> None:
        super().__init__(rank, alpha, generator)
        self.phases = _create_parameter(generator, get_photonic_layer(CPU).in_features)

    @classmethod
    def compute_preactivations(cls, gains: Sequence[Self]) -> list[Tensor]:
        phases = torch.stack([gain.phases for gain in gains])
        outputs = get_photonic_layer(phases.device)(phases)
        return [gain.mixing @ z for gain, z in zip(gains, outputs, strict=True)]


class FrozenGain(PhotonicGain):
    """A baseline: z is constant, at the photonic gain's initial value."""

    z: Tensor

    def __init__(self, rank: int, alpha: float, generator: torch.Generator) -> None:
        super().__init__(rank, alpha, generator)
        self.register_buffer("z", get_photonic_layer(CPU)(self.phases.detach()))
        del self.phases

    @classmethod
    def compute_preactivations(cls, gains: Sequence[Self]) -> list[Tensor]:
        return [gain.mixing @ gain.z for gain in gains]


class FreeGain(Gain):
    """A baseline: the preactivation is a parameter, initialised to the photonic gain's."""

    def __init__(self, rank: int, alpha: float, generator: torch.Generator) -> None:
        super().__init__(alpha)
        (initial,) = PhotonicGain.compute_preactivations([PhotonicGain(rank, alpha, generator)])
        self.free = nn.Parameter(initial.detach())

    @classmethod
    def compute_preactivations(cls, gains: Sequence[Self]) -> list[Tensor]:
        return [gain.free for gain in gains]


class PoolGain(_MixingGain):
    """z = a ⊙ E f(θ) + b, with the pool's curves f and one phase θ for each device setting."""

    def __init__(self, rank: int, alpha: float, generator: torch.Generator, pool: Pool) -> None:
        super().__init__(rank, alpha, generator)
        self.curves = pool.build_curves()
        curve_count = len(self.curves)
        self.phases = _create_parameter(generator, len(pool.counts))
        self.expansion = _create_parameter(
            generator, MODE_COUNT, curve_count, std=curve_count**-0.5
        )
        self.slope = nn.Parameter(torch.full((MODE_COUNT,), 1 / MODE_COUNT))
        self.offset = nn.Parameter(torch.full((MODE_COUNT,), 1 / MODE_COUNT))

    @classmethod
    def compute_preactivations(cls, gains: Sequence[Self]) -> list[Tensor]:
        return [
            gain.mixing @ (gain.slope * (gain.expansion @ gain.curves(gain.phases)) + gain.offset)
            for gain in gains
        ]


def create_gain(
    rank: int, settings: Settings, pool: Pool | None, generator: torch.Generator
) -> Gain | None:
    """Create the gain that `settings.gain` names, or None for g = 1."""
    if settings.gain == "none":
        return None
    if pool is not None:
        return PoolGain(rank, settings.alpha, generator, pool)
    gain_class = {"photonic": PhotonicGain, "frozen": FrozenGain, "free": FreeGain}[settings.gain]
    return gain_class(rank, settings.alpha, generator)


def compute_gains(gains: Sequence[Gain]) -> list[Tensor]:
    """Compute g for gains of one class."""
    preactivations = gains[0].compute_preactivations(gains) if gains else []
    return [
        1 + gain.alpha * preactivation.tanh()
        for gain, preactivation in zip(gains, preactivations, strict=True)
    ]


class GatedProjection(nn.Module):
    """The trainable map P (g ⊙ B x) + bias.

    P is `expand`, and B is `reduce * input_scale`. Adam's steps are of equal size in `reduce`,
    so `input_scale` makes them small in the columns of large inputs.
    """

    input_scale: Tensor
    bias: Tensor | None

    def __init__(
        self,
        expand: Tensor,
        reduce: Tensor,
        input_scale: Tensor,
        bias: Tensor | None,
        gain: Gain | None,
    ) -> None:
        super().__init__()
        self.expand = nn.Parameter(expand.float().contiguous())
        self.reduce = nn.Parameter(reduce.float().contiguous())
        self.register_buffer("input_scale", input_scale.float().clone())
        self.register_buffer("bias", None if bias is None else bias.detach(), persistent=False)
        self.gain = gain
        self.cached_gain: Tensor | None = None

    def compute_gain(self) -> Tensor | None:
        """Compute g, or None if there is no gain. Inside `cache_gains`, return the cached g."""
        if self.gain is None or self.cached_gain is not None:
            return self.cached_gain
        with torch.autocast(self.reduce.device.type, enabled=False):
            return compute_gains([self.gain])[0]

    def forward(self, x: Tensor) -> Tensor:
        latent = linear(x, self.reduce * self.input_scale)
        gain = self.compute_gain()
        return linear(latent if gain is None else latent * gain, self.expand, self.bias)

    @torch.no_grad()
    def fold_gain(self) -> nn.Sequential:
        """Return the same map as two plain matrices, with g folded into B."""
        reduce = self.reduce * self.input_scale
        if (gain := self.compute_gain()) is not None:
            reduce = reduce * gain[:, None]
        return build_factor_pair(self.expand, reduce, self.bias)


@contextmanager
def cache_gains(projections: Sequence[GatedProjection]) -> Iterator[None]:
    """Compute all gains once for several micro-batches, and backpropagate through them on exit."""
    gains = {
        projection: projection.gain for projection in projections if projection.gain is not None
    }
    values = compute_gains(list(gains.values()))
    leaves = [value.detach().requires_grad_(value.requires_grad) for value in values]
    for projection, leaf in zip(gains, leaves, strict=True):
        projection.cached_gain = leaf
    try:
        yield
    finally:
        for projection in gains:
            projection.cached_gain = None
    gradients = {
        value: leaf.grad
        for value, leaf in zip(values, leaves, strict=True)
        if leaf.grad is not None
    }
    if gradients:
        torch.autograd.backward(list(gradients), list(gradients.values()))
