"""A backward pass may reuse the work of the forward pass, but only with identical results."""

import pytest
import torch
from oracles import build_encoding_circuit

from lightloom.backends.buffers import clear_buffer_caches
from lightloom.backends.cpu import runner as runner_module
from lightloom.backends.cpu.runner import CpuSimulationRunner
from lightloom.backends.cpu.simd.kernel import get_lane_count
from lightloom.backends.measurement import SLOSMeasurement
from lightloom.optics.transforms import lower_gates

BATCH_SIZE = 37


@pytest.fixture(params=[torch.float32, torch.float64])
def dtype(request):
    return request.param


@pytest.fixture(params=[{}, {"amplitudes": True}, {"collision_free": True, "normalised": True}])
def runner(request, dtype):
    program = lower_gates(build_encoding_circuit(8).gates, 8, [0, 2, 5])
    measurement = SLOSMeasurement(8, (1, 2, 1), **request.param)
    return CpuSimulationRunner(program, measurement, dtype, get_lane_count(dtype))


@pytest.fixture
def inputs(dtype):
    circuit = build_encoding_circuit(8)
    features = torch.randn(BATCH_SIZE, circuit.features, dtype=dtype)
    return features, torch.randn(len(circuit.weights), dtype=dtype)


@pytest.fixture
def saved_flags(monkeypatch):
    """The `saves_tiles` field of each job."""
    flags = []
    pack_job = runner_module._pack_job
    index = list(runner_module.SimulationJob.__annotations__).index("saves_tiles")

    def record_flag(*fields):
        flags.append(bool(fields[index]))
        return pack_job(*fields)

    monkeypatch.setattr(runner_module, "_pack_job", record_flag)
    return flags


def recompute_gradients(runner, gradient, features, weights):
    clear_buffer_caches()
    return runner.backward(gradient, features, weights)


def start_training(runner, gradient, features, weights):
    """Run enough steps for the next forward pass to save its tiles."""
    for _ in range(3):
        runner.forward(features, weights)
        runner.backward(gradient, features, weights)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_saved_tiles_give_the_same_bits(runner, inputs, saved_flags):
    expected_results = runner.forward(*inputs)
    gradient = torch.randn_like(expected_results)
    expected = recompute_gradients(runner, gradient, *inputs)
    start_training(runner, gradient, *inputs)
    assert_identical(runner.forward(*inputs), expected_results)
    # The second backward pass stands for `retain_graph=True`.
    for _ in range(2):
        assert_identical(runner.backward(gradient, *inputs), expected)
    assert saved_flags[-3:] == [True, True, False]


@pytest.mark.parametrize("change", ["one feature", "one weight", "fewer rows", "more rows"])
def test_tiles_of_other_inputs_are_not_reused(runner, inputs, change):
    features, weights = inputs
    gradient = torch.randn_like(runner.forward(*inputs))
    expected = recompute_gradients(runner, gradient, *inputs)
    start_training(runner, gradient, *inputs)
    other_features = features.clone()
    other_weights = weights.clone()
    other_features[-1, -1] += change == "one feature"
    other_weights[-3] += change == "one weight"
    row_count = BATCH_SIZE + {"fewer rows": -1, "more rows": 20}.get(change, 0)
    runner.forward(other_features.repeat(2, 1)[:row_count], other_weights)
    assert_identical(runner.backward(gradient, *inputs), expected)


def test_inference_stops_saving_tiles(runner, inputs, saved_flags):
    start_training(runner, torch.randn_like(runner.forward(*inputs)), *inputs)
    for _ in range(3):
        runner.forward(*inputs)
    assert saved_flags[-3:] == [True, True, False]
