"""Gradient estimators against the gradient of the simulation."""

import copy

import pytest
import torch
from oracles import assert_close, build_encoding_circuit

import lightloom as ll


def compute_gradient(layer, x):
    return torch.autograd.grad(layer(x)[..., 0].mean(), layer.weights)[0]


def test_parameter_shift_on_splitters_whose_period_is_four_pi():
    shared = ll.Weight()
    circuit = (
        ll.Circuit(3)
        .mesh(cell=("bs", "ps"))
        .bs(0, shared, "h")
        .bs(1, ll.Feature(0))
        .bs(0, shared, "ry")
        .mesh()
    )
    layer = ll.PhotonicLayer(circuit, [2, 0, 1], ll.CollisionFree()).double()
    x = torch.rand(3, 1)
    estimate = compute_gradient(layer.variant(gradient=ll.ParameterShift()), x)
    assert_close(estimate, compute_gradient(layer, x), 1e-10)


@pytest.mark.parametrize("estimator", [ll.SPSA(0.05, directions=400), ll.ParameterShift()])
def test_estimates_from_shots_average_to_the_gradient(estimator):
    layer = ll.PhotonicLayer(build_encoding_circuit(3), [1, 1, 0], ll.MeanCounts(), min_photons=2)
    x = torch.rand(3).expand(64, 3)
    exact = compute_gradient(layer, x)
    estimate = compute_gradient(layer.variant(gradient=estimator, shots=1000), x)
    assert (estimate - exact).norm() < 0.1 * exact.norm()


@pytest.mark.parametrize(
    ("estimator", "step_count"),
    [(ll.ParameterShift(), 60), (ll.SPSA(), 150), (ll.Surrogate((64, 64)), 400)],
)
def test_a_noisy_sampled_device_learns(estimator, step_count):
    noise = ll.Noise(transmittance=0.9, indistinguishability=0.9, phase_error=0.02)
    layer = ll.PhotonicLayer(
        build_encoding_circuit(3), [1, 0, 1], ll.MeanCounts(), noise, shots=200, gradient=estimator
    )
    x = 0.2 * torch.rand(32, 3)
    optimizer = torch.optim.Adam(layer.parameters(), 0.03)
    initial_mean = layer(x)[:, 1].mean()
    for _ in range(step_count):
        optimizer.zero_grad()
        layer(x)[:, 1].mean().backward()
        optimizer.step()
    assert initial_mean > 0.3
    assert layer(x)[:, 1].mean() < 0.1


def test_a_surrogate_changes_only_the_gradient_and_is_saved():
    layer = ll.PhotonicLayer(build_encoding_circuit(3), [1, 1, 0], gradient=ll.Surrogate(jitter=0))
    x = torch.rand(4, 3)
    assert_close(layer(x), layer.variant(gradient=None)(x), 1e-6)
    other = ll.PhotonicLayer(build_encoding_circuit(3), [1, 1, 0], gradient=ll.Surrogate(jitter=0))
    other.load_state_dict(layer.state_dict())
    for clone in (other, copy.deepcopy(layer)):
        assert_close(compute_gradient(clone, x), compute_gradient(layer, x), 0)
    layer.eval()(x).sum().backward()
    assert all(parameter.grad is None for parameter in layer.estimator.parameters())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"readout": ll.Amplitudes()}, ValueError, "not for Amplitudes"),
        (
            {"noise": ll.Noise(g2=torch.tensor(0.1, requires_grad=True))},
            ValueError,
            "cannot train noise",
        ),
        ({"circuit": ll.Circuit(2).bs(0)}, ValueError, "nothing to estimate"),
        ({"gradient": "spsa"}, TypeError, "gradient must be"),
        ({"state": ll.AmplitudeEncoding(1)}, ValueError, "detach amplitudes"),
    ],
)
def test_errors_name_the_argument(options, error, message):
    arguments = {"circuit": ll.Circuit(2).mesh(), "state": [1, 0], "gradient": ll.SPSA()} | options
    with pytest.raises(error, match=message):
        ll.PhotonicLayer(**arguments)(torch.ones(2, requires_grad=True))
