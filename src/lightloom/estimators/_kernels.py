"""The kernels of `QuantumSVC` behind one interface: rows become points, and points a matrix."""

import math
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lightloom._checks import check_integers
from lightloom.backends.glynn import Glynn
from lightloom.estimators._base import FloatArray
from lightloom.estimators._phases import Phases
from lightloom.fock.noise import Noise
from lightloom.nn.fidelity import FidelityKernel
from lightloom.nn.layer import PhotonicLayer
from lightloom.nn.readouts import Outcomes

_PAIRS_PER_CHUNK = 1024
_MAX_PERMANENT_TERMS = 10**11  # Many minutes of computation.
# The number of evaluations that average the phase errors out of `Echo.peak`.
_PEAK_SAMPLE_COUNT = 64


@dataclass(frozen=True)
class Kernel:
    """A kernel function with its preprocessing of rows and its device."""

    function: Callable[[Any, Any], Any]
    """Computes a Gram matrix when it is passed the same object twice."""
    phases: Phases | None = None
    shape: tuple[int, ...] | None = None
    """The shape of a point, if rows are reshaped."""
    needs_repair: bool = False
    """Whether a Gram matrix may have negative eigenvalues."""
    takes_tensors: bool = False
    """Whether `function` accepts tensors as well as arrays. A module accepts only tensors."""
    device: torch.device | None = None
    """The device that points are moved to, or None to pass them unchanged."""

    def to(self, device: torch.device) -> "Kernel":
        if isinstance(self.function, torch.nn.Module):
            return replace(self, function=self.function.to(device), device=device)
        return replace(self, device=device) if self.takes_tensors and device.type != "cpu" else self

    def convert_rows(self, X: FloatArray) -> Any:
        """Convert the rows of a table to the points that `function` takes."""
        if self.phases:
            return self.phases(X)
        points = X.reshape(len(X), *self.shape) if self.shape else X
        if isinstance(self.function, torch.nn.Module):
            return torch.tensor(points, dtype=torch.float64)
        return points

    def __call__(self, first: Any, second: Any) -> Tensor:
        """Return the float64 kernel matrix of two sets of points, on the CPU."""
        if self.device is not None:
            is_gram = second is first
            first = torch.as_tensor(first, device=self.device)
            second = first if is_gram else torch.as_tensor(second, device=self.device)
        result = self.function(first, second)
        matrix = torch.as_tensor(result, dtype=torch.float64, device="cpu").detach()
        expected = (len(first), len(second))
        if matrix.shape != expected:
            raise ValueError(
                f"kernel must return a matrix shaped {expected}, got {tuple(matrix.shape)}"
            )
        return matrix


class Echo(torch.nn.Module):
    """A fidelity kernel under noise, as a Loschmidt echo that is simulated for each pair.

    An entry is the probability that U(y)†·U(x) returns the input state, divided by `peak`, its
    value at x = y. Otherwise loss would shrink every entry, which acts as stronger regularisation.
    """

    def __init__(self, kernel: FidelityKernel, noise: Noise) -> None:
        super().__init__()
        circuit = kernel.circuit >> kernel.circuit.inverse()
        readout = Outcomes([kernel.state])
        exact_layer = PhotonicLayer(circuit, kernel.state, readout, noise, dtype=torch.float64)
        exact_layer.weights = kernel.weights
        self.layer = exact_layer.variant(shots=kernel.shots)
        equal_pairs = torch.zeros(_PEAK_SAMPLE_COUNT, circuit.features, dtype=torch.float64)
        self.peak = float(exact_layer(equal_pairs).mean())
        if not self.peak:
            raise ValueError(f"noise must let some shots return the input state, got {noise}")

    def forward(self, X: Tensor, Y: Tensor) -> Tensor:
        is_gram = Y is X
        matrix = X.new_zeros(len(X), len(Y))
        mask = torch.ones_like(matrix, dtype=torch.bool)
        for pairs in (mask.triu() if is_gram else mask).nonzero().split(_PAIRS_PER_CHUNK):
            rows, columns = pairs.T
            probabilities = self.layer(torch.cat([X[rows], Y[columns]], 1))[:, 0]
            matrix[rows, columns] = probabilities / self.peak
        return matrix + matrix.triu(1).T if is_gram else matrix


def build_photonic_kernel(
    template: FidelityKernel,
    row_count: int,
    phases: Phases | None,
    noise: Noise | None,
    shots: int | None,
) -> Kernel:
    """Copy `template` with its weights but not its generator, so shots follow `random_state`."""
    formula = Glynn(tuple(count for count in template.state if count) or (1,))
    term_count = formula.term_count * row_count * (row_count + 1) // 2
    if term_count > _MAX_PERMANENT_TERMS:
        raise ValueError(
            f"{sum(template.state)} photons and {row_count:,} rows need {term_count:.1e} terms of "
            f"permanents, and the limit is {_MAX_PERMANENT_TERMS:.0e}: use fewer of either, or "
            "PhotonicFeatures and a linear model"
        )
    shots = template.shots if shots is None else shots
    kernel = FidelityKernel(template.circuit, template.state, shots=shots, dtype=torch.float64)
    kernel.weights.copy_(template.weights)
    function = kernel if noise is None else Echo(kernel, deepcopy(noise))
    return Kernel(function, phases, needs_repair=shots is not None or noise is not None)


def resolve_image_shape(image_shape: Any, column_count: int) -> tuple[int, ...]:
    """Check that `image_shape` has `column_count` values. None is a square."""
    if image_shape is None:
        side = math.isqrt(column_count)
        if side * side != column_count:
            raise ValueError(
                f"X has {column_count} columns, which make no square image: "
                "pass image_shape=(height, width)"
            )
        return side, side
    shape = check_integers("image_shape", image_shape)
    if len(shape) not in (2, 3) or math.prod(shape) != column_count:
        raise ValueError(
            f"image_shape must be (height, width[, channels]) with the {column_count} values of "
            f"a row of X, got {shape}"
        )
    return shape
