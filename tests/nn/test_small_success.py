"""Conditional values and their gradients at very small success probabilities."""

import copy
import math

import pytest
import torch
from oracles import assert_close, build_encoding_circuit

import lightloom as ll

# Each readout accepts only runs in which two of the three photons leave mode 0.
SELECTIONS = {
    "heralds": {"heralds": {0: 1}},
    "postselect": {"postselect": lambda outcomes: outcomes[:, 0] == 1},
    "min_photons": {"detectors": {0: ll.Detector(efficiency=0)}, "min_photons": 2},
    "collision-free": {"readout": ll.CollisionFree()},
    "grouped": {"readout": ll.Grouped(ll.CollisionFree(), 2)},
    "amplitudes": {"readout": ll.Amplitudes(), "heralds": {0: 1}},
    "means": {"readout": ll.MeanCounts(), "heralds": {0: 1}},
    "vacuum-heralded means": {"readout": ll.MeanCounts(), "heralds": {0: 0}},
    "correlations": {"readout": ll.Correlations(), "heralds": {0: 1}},
    "marginal": {"readout": ll.Marginal([2]), "heralds": {0: 1}},
    "noisy": {"noise": ll.Noise(indistinguishability=0.9), "heralds": {0: 1}},
    "superposed": {"state": ll.Superposition({(3, 0, 0, 0): 1}), "heralds": {0: 1}},
}


def build_tap_layer(**options):
    """Each photon leaves mode 0 with probability sin²(x / 2), and then enters a mesh."""
    circuit = ll.Circuit(4).bs(0, ll.Feature(0)).mesh(modes=range(1, 4))
    return ll.PhotonicLayer(circuit, **{"state": [3, 0, 0, 0]} | options)


def compute_values_and_gradient(function, layer, x):
    values = function(x)
    loss = (values * torch.arange(1, layer.out_features + 1)).real.sin().sum()
    return values, torch.autograd.grad(loss, layer.weights)[0]


@pytest.mark.parametrize("angle", [1e-5, 2e-9, 1e-15, 1e-25])
@pytest.mark.parametrize("selection", SELECTIONS)
def test_conditional_values_do_not_depend_on_the_success_probability(selection, angle):
    layer = build_tap_layer(**SELECTIONS[selection])
    reference = copy.deepcopy(layer).double()
    # At 1e-5 the conditional values are within 1e-10 of their limit.
    expected = compute_values_and_gradient(
        reference, reference, torch.tensor([[1.0], [1e-5]], dtype=torch.float64)
    )
    x = torch.tensor([[1.0], [angle]], requires_grad=True)
    for function in (layer, lambda x: layer.run(x)[0]):
        values, gradient = compute_values_and_gradient(function, layer, x)
        assert values.real.dtype == torch.float32
        assert_close(values, expected[0], 1e-5)
        assert_close(gradient, expected[1], 1e-4)
    assert torch.autograd.grad(layer(x).real[:, 0].sum(), x)[0].isfinite().all()


@pytest.mark.parametrize("selection", ["heralds", "collision-free", "amplitudes"])
def test_transforms_and_compilation_are_exact(selection):
    layer = build_tap_layer(**SELECTIONS[selection])
    x = torch.tensor([[1.0], [1e-20]])
    expected = compute_values_and_gradient(layer, layer, x)
    torch.compiler.reset()
    for function in (torch.vmap(layer), torch.compile(layer, fullgraph=True, backend="aot_eager")):
        values, gradient = compute_values_and_gradient(function, layer, x)
        assert_close(values, expected[0], 1e-5)
        assert_close(gradient, expected[1], 1e-4)


@pytest.mark.parametrize(
    ("level", "dtype"),
    [(1e-7, torch.float32), (1e-12, torch.float32), (1e-20, torch.float32), (1e-95, torch.float64)],
)
@pytest.mark.parametrize("name", ["transmittance", "brightness"])
@pytest.mark.parametrize("gradient", [None, ll.ParameterShift()], ids=["exact", "shift"])
def test_runs_that_lose_no_photon_have_the_ideal_distribution(gradient, name, level, dtype):
    ideal = ll.PhotonicLayer(build_encoding_circuit(3), [1, 1, 1], dtype=dtype)
    lossy = ideal.variant(noise=ll.Noise(**{name: level}), min_photons=3, gradient=gradient)
    x = torch.rand(3, 3, dtype=dtype)
    values, weight_gradient = compute_values_and_gradient(lossy, lossy, x)
    expected, expected_gradient = compute_values_and_gradient(ideal, ideal, x)
    assert_close(values, expected, 1e-5)
    assert_close(weight_gradient, expected_gradient, 2e-4)
    expected_success = torch.full((3,), level**3, dtype=torch.float64).to(dtype)
    torch.testing.assert_close(lossy.run(x)[1], expected_success, rtol=1e-5, atol=0)


@pytest.mark.parametrize("row_count", [1, 70, 3000])
def test_a_small_success_is_found_in_the_last_row_of_any_batch(row_count):
    layer = build_tap_layer(readout=ll.CollisionFree())
    x = torch.ones(row_count, 1)
    x[-1] = 1e-20
    assert_close(layer(x), layer(x.double()), 1e-5)


def test_success_that_is_small_by_interference_is_exact():
    # The tritter suppresses all outcomes like (2, 1, 0), and a small phase error restores them.
    tritter = torch.fft.fft(torch.eye(3, dtype=torch.complex128), norm="ortho")
    circuit = ll.Circuit(3).bs(0, ll.Feature(0)).block(tritter)
    layer = ll.PhotonicLayer(circuit, [1, 1, 1], postselect=lambda counts: counts.amax(1) == 2)
    x = torch.tensor([[1e-4], [1e-7]])
    assert layer.run(x)[1].max() < 1e-7
    assert_close(layer(x), layer(x.double()), 1e-6)


def test_uniform_values_are_not_mistaken_for_zero_success():
    layer = ll.PhotonicLayer(
        ll.Circuit(2).bs(0, ll.Weight(math.pi / 2)), [1, 0], ll.CollisionFree()
    )
    assert_close(layer(), [0.5, 0.5], 1e-7)
    assert_close(torch.autograd.grad(layer()[1], layer.weights)[0], [0.5], 1e-6)


def test_partial_measurement_normalises_tiny_amplitudes():
    amplitudes = torch.tensor([1, 3e-30, 4e-30j])
    branch = ll.partial_measurement(amplitudes, ll.fock_states(3, 1), [0])[1]
    assert_close(branch.amplitudes, [0.6, 0.8j], 1e-6)
