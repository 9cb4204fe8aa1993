"""Each layout of the CPU kernels against the PyTorch reference, which Perceval validates."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import assert_close, circuits, states

import lightloom as ll
from lightloom.backends.cpu.runner import CpuSimulationRunner
from lightloom.backends.cpu.simd.kernel import get_lane_count
from lightloom.backends.cpu.simd.transpose import BLOCK_ROW_COUNT
from lightloom.backends.measurement import SLOSMeasurement
from lightloom.backends.reference import ReferenceRunner
from lightloom.fock.basis import find_occupied_modes
from lightloom.optics.transforms import lower_gates

MEASUREMENT_OPTIONS = [
    {},
    {"amplitudes": True},
    {"collision_free": True},
    {"collision_free": True, "normalised": True},
]


@pytest.mark.parametrize(
    "lanes_per_sample", [1, BLOCK_ROW_COUNT, 64], ids=["full tile", "partial tile", "one sample"]
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-10), (torch.float32, 2e-3)])
@settings(max_examples=45)
@given(
    circuit=circuits(max_modes=10),
    options=st.sampled_from(MEASUREMENT_OPTIONS),
    batch_size=st.integers(1, 20),
    data=st.data(),
)
def test_kernels_match_the_reference(
    lanes_per_sample, dtype, tolerance, circuit, options, batch_size, data
):
    state = data.draw(states(circuit.modes, max_photons=min(5, circuit.modes)))
    columns, photon_counts = find_occupied_modes(state)
    program = lower_gates(circuit.gates, circuit.modes, columns)
    measurement = SLOSMeasurement(circuit.modes, photon_counts, **options)
    features = torch.randn(batch_size, program.features, dtype=dtype)
    weights = torch.randn(program.weights, dtype=dtype)
    reference = ReferenceRunner(program, measurement)
    expected, compute_vjp = torch.func.vjp(reference, features.double(), weights.double())
    tile_size = max(get_lane_count(dtype) // lanes_per_sample, 1)
    runner = CpuSimulationRunner(program, measurement, dtype, tile_size)
    assert_close(runner.forward(features, weights), expected, tolerance / 100)

    gradient = torch.randn(expected.shape, dtype=dtype)
    actual_gradients = runner.backward(gradient, features, weights)
    for actual, expected in zip(actual_gradients, compute_vjp(gradient.double()), strict=True):
        assert_close(actual, expected, tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-15), (torch.float32, 3e-7)])
def test_phases_are_accurate_for_large_angles(dtype, tolerance):
    layer = ll.PhotonicLayer(ll.Circuit(1).encode(), [1], ll.Amplitudes(), dtype=dtype)
    angles = (torch.randn(2000, 1) * torch.logspace(-3, 9, 2000)[:, None]).to(dtype)
    assert_close(layer(angles), np.exp(1j * angles.double().numpy()), tolerance)
    assert_close(layer(torch.tensor([[1e18], [-3e38]], dtype=dtype)).abs(), np.ones((2, 1)), 1e-6)


COMPARE_WITH_REFERENCE = """
import torch, lightloom as ll
from unittest.mock import patch
for readout in (ll.Probabilities(), ll.CollisionFree()):
    layer = ll.PhotonicLayer(ll.Circuit(13).mesh().encode().mesh(), [1, 0] * 5 + [0] * 3, readout)
    for batch_size in (1, 5, 21):
        x = torch.rand(batch_size, 13)
        direction = torch.rand(batch_size, 13)
        values, compute_vjp = torch.func.vjp(layer, x)
        with patch("lightloom.backends.operation.has_kernels", return_value=False):
            expected, tangent = torch.func.jvp(layer, (x,), (direction,))
        torch.testing.assert_close(values, expected)
        gradient = torch.randn_like(values)
        derivative = (compute_vjp(gradient)[0] * direction).sum()
        torch.testing.assert_close(derivative, (gradient * tangent).sum())
"""


@pytest.mark.parametrize(
    "environment",
    [
        {"LIGHTLOOM_VECTOR_BYTES": "64"},
        # With only this locator, Numba finds no cache, as if no directory were writable.
        {"LIGHTLOOM_VECTOR_BYTES": "16", "NUMBA_CACHE_LOCATOR_CLASSES": "IPythonCacheLocator"},
    ],
    ids=["wide vectors", "narrow vectors and no cache"],
)
def test_other_vector_widths(environment):
    command = [sys.executable, "-c", COMPARE_WITH_REFERENCE]
    process = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
