"""Every nesting of derivatives and `vmap` through the kernels, against the PyTorch reference."""

import math
from itertools import product

import pytest
import torch
from oracles import assert_close, build_encoding_circuit
from torch.autograd import forward_ad
from torch.func import functional_call, grad, hessian, jacfwd, jacrev, jvp, vmap

import lightloom as ll
from lightloom.backends import operation
from lightloom.backends.cpu.derivatives import get_max_order
from lightloom.backends.reference import ReferenceRunner

LAYER_OPTIONS = {
    "probabilities": {},
    "collision-free": {"readout": ll.CollisionFree()},
    "means": {"readout": ll.MeanCounts()},
    "heralded": {"heralds": {2: 0}},
    "noisy": {"noise": ll.Noise(transmittance=0.8, indistinguishability=0.9)},
}


def build_layer(**options):
    return ll.PhotonicLayer(build_encoding_circuit(3), [1, 1, 0], **options).double()


def assert_matches_reference(monkeypatch, compute, order=2):
    """Compare `compute()` with its reference. Up to `order`, it must itself use only kernels."""
    with monkeypatch.context() as patch:
        patch.setattr(operation, "has_kernels", lambda tensor: False)
        expected = compute()
    with monkeypatch.context() as patch:
        if order <= get_max_order(torch.float64):
            patch.delattr(ReferenceRunner, "__call__")
        actual = compute()
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-10)


def compute_residual_gradients(network, x, order):
    derivatives = [network(x)]
    for _ in range(order):
        derivatives += torch.autograd.grad(derivatives[-1].sum(), x, create_graph=True)
    return torch.autograd.grad(sum(derivatives).square().sum(), [x, *network.parameters()])


@pytest.mark.parametrize(
    ("name", "order", "batch_size"),
    [*product(LAYER_OPTIONS, [2], [5]), ("probabilities", 2, 0), ("probabilities", 4, 2)],
)
def test_a_loss_of_input_derivatives(monkeypatch, name, order, batch_size):
    layer = build_layer(**LAYER_OPTIONS[name])
    network = torch.nn.Sequential(
        torch.nn.Linear(1, 3), torch.nn.Tanh(), layer, torch.nn.Linear(layer.out_features, 1)
    )
    network.append(torch.nn.Tanh()).double()
    x = torch.rand(batch_size, 1, dtype=torch.float64, requires_grad=True)
    assert_matches_reference(
        monkeypatch, lambda: compute_residual_gradients(network, x, order), order
    )


def build_function(layer):
    def evaluate(x, weights):
        return functional_call(layer, {"weights": weights}, x).sin()

    return evaluate


@pytest.mark.parametrize("argnums", [0, 1, (0, 1)])
@pytest.mark.parametrize("outer", [jacfwd, jacrev])
@pytest.mark.parametrize("inner", [jacfwd, jacrev])
def test_second_derivatives_by_inputs_and_weights(monkeypatch, outer, inner, argnums):
    layer = build_layer()
    x = torch.rand(2, 3, dtype=torch.float64)
    function = outer(inner(build_function(layer), argnums), argnums)
    assert_matches_reference(monkeypatch, lambda: function(x, layer.weights))


@pytest.mark.parametrize("transforms", list(product([jacfwd, jacrev], repeat=3)))
def test_third_derivatives(monkeypatch, transforms):
    function = build_layer()
    for transform in transforms:
        function = transform(function)
    x = torch.rand(3, dtype=torch.float64)
    assert_matches_reference(monkeypatch, lambda: function(x), order=3)


@pytest.mark.parametrize("batch_size", [2, 33], ids=["one launch", "a launch for each slice"])
@pytest.mark.parametrize("in_dims", [(1, None), (None, 0), (1, 0)])
def test_derivatives_under_vmap(monkeypatch, in_dims, batch_size):
    layer = build_layer()
    evaluate = build_function(layer)
    x = torch.rand(batch_size, 2, 3, dtype=torch.float64)
    weights = torch.rand(2, len(layer.weights), dtype=torch.float64)
    arguments = x if in_dims[0] else x[:, 0], weights[0] if in_dims[1] is None else weights

    def compute_loss(rows, shared):
        return jvp(lambda rows: evaluate(rows, shared), (rows,), (rows.cos(),))[1].square().sum()

    function = vmap(grad(compute_loss, (0, 1)), in_dims)
    assert_matches_reference(monkeypatch, lambda: function(*arguments))


@pytest.mark.parametrize("transform", [jacrev, jacfwd, hessian])
def test_autograd_reaches_the_weights_through_transforms(monkeypatch, transform):
    # With 15 outcomes and 3 features, `jacrev` multiplies by a forward-mode Jacobian.
    layer = ll.PhotonicLayer(build_encoding_circuit(3), [2, 1, 1]).double()
    x = torch.rand(4, 3, dtype=torch.float64)

    def compute_gradient():
        derivatives = vmap(transform(layer))(x)
        return derivatives, torch.autograd.grad(derivatives.square().sum(), layer.weights)

    assert_matches_reference(monkeypatch, compute_gradient)


def test_transforms_follow_the_grad_mode():
    layer = build_layer()
    x = torch.rand(3, dtype=torch.float64)
    with torch.no_grad():
        assert not any(transform(layer)(x).requires_grad for transform in (jacrev, jacfwd))
    assert not jacrev(torch.no_grad()(layer))(x).any()


def test_dual_tensors_with_reverse_mode(monkeypatch):
    layer = build_layer()
    x = torch.rand(3, 3, dtype=torch.float64, requires_grad=True)
    direction = torch.rand(3, 3)  # A tangent may have another dtype than its primal.

    def compute_hessian_product():
        with forward_ad.dual_level():
            values = layer(forward_ad.make_dual(x, direction))
            gradients = torch.autograd.grad(values.square().sum(), [x, layer.weights])
            return [forward_ad.unpack_dual(tensor).tangent for tensor in (values, *gradients)]

    actual = compute_hessian_product()
    direction = direction.double()
    assert_close(actual[0], compute_hessian_product()[0], 1e-14)
    assert_matches_reference(monkeypatch, compute_hessian_product)


@pytest.mark.parametrize("strategy", ["reverse-mode", "forward-mode"])
def test_vectorised_functional_hessians(monkeypatch, strategy):
    layer = build_layer()
    x = torch.rand(3, dtype=torch.float64)

    def compute_loss(row):
        return layer(row).square().sum()

    options = {"vectorize": True, "outer_jacobian_strategy": strategy}
    monkeypatch.delattr(ReferenceRunner, "__call__")
    actual = torch.autograd.functional.hessian(compute_loss, x, **options)
    assert_close(actual, hessian(compute_loss)(x), 1e-12)


def test_gradients_of_intermediate_tensors_are_not_skipped(monkeypatch):
    evaluate = build_function(layer := build_layer())
    x = torch.rand(2, 3, dtype=torch.float64, requires_grad=True)
    scales = torch.rand(2, layer.out_features, dtype=torch.float64, requires_grad=True)

    def compute_gradients():
        weights = 2 * layer.weights
        gradient = 2 * scales
        first = torch.autograd.grad(evaluate(x, weights), (x, weights), gradient, create_graph=True)
        return first, torch.autograd.grad(first[0].sum(), (gradient, weights))

    assert_matches_reference(monkeypatch, compute_gradients)


def test_linearize_traces_the_layer():
    layer = build_layer().requires_grad_(False)
    x, direction = torch.rand(2, 4, 3, dtype=torch.float64)
    _, compute_jvp = torch.func.linearize(layer, x)
    assert_close(compute_jvp(direction), jvp(layer, (x,), (direction,))[1], 1e-12)


@pytest.mark.parametrize("options", [{"readout": ll.CollisionFree()}, {"heralds": {0: 1}}])
@pytest.mark.parametrize("angle", [0.3, math.pi / 2 + 1e-5], ids=["likely", "success of 1e-10"])
def test_float32_transforms_stay_accurate_under_postselection(options, angle):
    circuit = ll.Circuit(3).bs(0, ll.Feature(0)).bs(1, ll.Feature(1))
    layer = ll.PhotonicLayer(circuit, [1, 1, 0], **options)
    x = torch.tensor([[0.7, 0.2], [angle, 1e-5 if angle > 1 else 0.4]])
    expected = vmap(jacfwd(layer))(x.double())
    assert_close(vmap(jacfwd(layer))(x), expected, 1e-5 * float(expected.abs().max()))
