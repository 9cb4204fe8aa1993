"""The hyper-dual CPU kernels against nested forward-mode derivatives of the PyTorch reference."""

from functools import partial

import pytest
import torch
from oracles import assert_close

import lightloom as ll
from lightloom.backends.cpu.derivatives import CpuDerivativeRunner, get_max_order
from lightloom.backends.expansion import ONE, ExpansionBuilder
from lightloom.backends.measurement import Columns, Intensities, SLOSMeasurement
from lightloom.backends.reference import ReferenceRunner
from lightloom.optics.transforms import lower_gates


def build_expansion():
    """Return (column 0)·(column 1) + coefficient·(column 1)², on five modes and two columns."""
    builder = ExpansionBuilder()
    scaled = builder.add(None, ONE, 10, form=False)
    linear = builder.add(None, ONE, 0, form=True)
    builder.add(linear, scaled, 5, form=True)
    return builder.finish(builder.add(None, linear, 5, form=True), 5, 1)


MEASUREMENTS = {
    "probabilities": SLOSMeasurement(5, (2, 1)),
    "amplitudes": SLOSMeasurement(5, (1, 1), amplitudes=True),
    "normalised": SLOSMeasurement(5, (1, 1), collision_free=True, normalised=True),
    "intensities": Intensities(5, (2, 1)),
    "columns": Columns(5, 2),
    "expansion": build_expansion(),
}


def differentiate(function, *components):
    """Return the last component of `function` at the hyper-dual number `components`."""
    if len(components) == 1:
        return function(*components)
    half = len(components) // 2
    lower = partial(differentiate, function)
    return torch.func.jvp(lower, components[:half], components[half:])[1]


@pytest.mark.parametrize(
    ("name", "dtype", "order", "batch_size", "tolerance"),
    [
        *[(name, torch.float64, 1, 7, 1e-12) for name in MEASUREMENTS],
        *[(name, torch.float64, 2, 3, 1e-12) for name in MEASUREMENTS],
        ("normalised", torch.float32, 3, 3, 1e-5),
    ],
)
def test_derivative_kernels_match_the_reference(name, dtype, order, batch_size, tolerance):
    order = min(order, get_max_order(dtype))
    measurement = MEASUREMENTS[name]
    circuit = ll.Circuit(5).mesh().encode().mesh().bs(1, ll.Feature(0)).ps(2, ll.Weight()).bs(2)
    program = lower_gates(circuit.gates, 5, [0, 2])
    if name == "expansion":
        program = program.append_coefficients(1)
    weights = torch.randn(program.weights, dtype=dtype)
    components = torch.randn(2**order, batch_size, program.features, dtype=dtype)
    components[-1] = 0 if order == 2 else components[-1]
    features, *directions = [part if part.any() else None for part in components]
    reference = ReferenceRunner(program, measurement)
    expected, compute_vjp = torch.func.vjp(
        lambda shared, parts: differentiate(lambda rows: reference(rows, shared), *parts),
        weights.double(),
        components.double(),
    )
    runner = CpuDerivativeRunner(program, measurement, dtype, order)
    actual = runner.differentiate(weights, features, directions)
    assert_close(actual, expected, tolerance * float(expected.abs().max()))

    gradient = torch.randn_like(actual)
    needs_gradient = [True] * (1 + 2**order)
    weight_gradient, *gradients = runner.backpropagate(
        gradient, weights, features, directions, needs_gradient
    )
    pairs = zip(
        (weight_gradient, torch.stack(gradients)), compute_vjp(gradient.double()), strict=True
    )
    for actual, expected in pairs:
        assert_close(actual, expected, tolerance * float(expected.abs().max()))
