"""Trainable noise stays physical, and the value that is read is the one in use."""

import copy
import gc
import math
import pickle
import weakref

import pytest
import torch
from oracles import assert_close, sample_unitary
from torch.nn import Parameter

import lightloom as ll
from lightloom.fock import projection

SPLITTER = ll.Circuit(2).bs(0)
TRITTER = ll.Circuit(3).block(torch.fft.fft(torch.eye(3), norm="ortho"))
RANDOM_CIRCUIT = ll.Circuit(3).block(sample_unitary(3))
GRAM = [[1, 0.3, 0.3], [0.3, 1, 0.3], [0.3, 0.3, 1]]
COMPLEX_GRAM = [[1, 0.3j, 0.3], [-0.3j, 1, 0.3], [0.3, 0.3, 1]]

# The trained fields and the constant ones.
NOISE_CASES = {
    "scalars": ({"indistinguishability": 0.5, "transmittance": 0.5}, {}),
    "vectors": ({"indistinguishability": [0.2, 0.5, 0.9], "transmittance": [0.9, 0.5, 0.2]}, {}),
    "brightness and g2": ({"brightness": [0.9, 0.5, 0.7], "g2": 0.3}, {}),
    "g2 under a constant brightness": ({"g2": [0.1, 0.2, 0.4]}, {"brightness": 0.9}),
    "brightness under a constant g2": ({"brightness": 0.4}, {"g2": [0.3, 0.9, 0.7]}),
    "real overlaps": ({"overlaps": GRAM}, {}),
    "complex overlaps": ({"overlaps": COMPLEX_GRAM, "brightness": 0.8}, {}),
}
OPTIMISERS = {
    "Adam": lambda parameters: torch.optim.Adam(parameters, 0.5),
    "AdamW": lambda parameters: torch.optim.AdamW(parameters, 2.0, foreach=True),
    "SGD": lambda parameters: torch.optim.SGD(parameters, 1e30, momentum=0.9),
    "SGD, maximising": lambda parameters: torch.optim.SGD(parameters, 100, maximize=True),
    "L-BFGS": lambda parameters: torch.optim.LBFGS(parameters, 50, max_iter=4),
}


def build_parameters(values, dtype=None):
    return {name: Parameter(torch.tensor(value, dtype=dtype)) for name, value in values.items()}


def build_layer(parameters, circuit=RANDOM_CIRCUIT, **constants):
    return ll.PhotonicLayer(circuit, [1] * circuit.modes, noise=ll.Noise(**parameters, **constants))


def assert_physical(layer, values, constants):
    """The constructor accepts only physical values, and a layer built from them must agree."""
    noise = ll.Noise(
        **{name: value.detach().clone() for name, value in values.items()}, **constants
    )
    probabilities = layer()
    assert_close(probabilities, layer.variant(noise=noise)(), 1e-6)
    assert_close(probabilities.sum(), 1, 1e-5)
    assert probabilities.min() >= 0


def take_steps(optimiser, compute_loss, step_count):
    def closure():
        optimiser.zero_grad()
        loss = compute_loss()
        loss.backward()
        return loss

    for _ in range(step_count):
        optimiser.step(closure)


@pytest.mark.parametrize("optimiser_name", OPTIMISERS)
@pytest.mark.parametrize("case", NOISE_CASES)
def test_every_optimiser_step_is_physical(case, optimiser_name):
    values, constants = NOISE_CASES[case]
    parameters = build_parameters(values)
    layer = build_layer(parameters, **constants)
    optimiser = OPTIMISERS[optimiser_name](layer.parameters())
    for _ in range(4):
        direction = torch.randn(layer.out_features)
        take_steps(optimiser, lambda direction=direction: layer() @ direction, 1)
        # Copied before the layer or its noise is used again.
        updated = {name: value.detach().clone() for name, value in parameters.items()}
        assert_physical(layer, updated, constants)
        for name, value in updated.items():
            assert getattr(layer.noise, name) is parameters[name]
            assert torch.equal(parameters[name], value)
    assert not any(torch.equal(updated[name], torch.tensor(values[name])) for name in values)


READERS = {
    "attribute": lambda layer, name: getattr(layer.noise, name),
    "state_dict": lambda layer, name: layer.state_dict()[f"noise.{name}"],
    "parameter after a call": lambda layer, name: (layer(), layer.noise._parameters[name])[1],
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("case", NOISE_CASES)
def test_manual_updates_are_projected(case, reader):
    values, constants = NOISE_CASES[case]
    parameters = build_parameters(values)
    layer = build_layer(parameters, **constants)
    for scale in (0.5, 3, 1e30, math.inf, math.nan):
        for parameter in parameters.values():
            parameter.data.add_(torch.randn_like(parameter) * scale)
        read = {name: READERS[reader](layer, name).detach().clone() for name in parameters}
        assert_physical(layer, read, constants)
        assert all(torch.equal(parameters[name], read[name]) for name in parameters)


@pytest.mark.parametrize("brightness", [1.0, 0.9, 0.7, 0.6])
def test_g2_stops_at_its_joint_limit(brightness):
    parameters = build_parameters({"brightness": brightness, "g2": 0.1})
    noise = ll.Noise(**parameters)
    parameters["g2"].data.fill_(0.95)
    assert 0.5 - 1e-6 < noise.g2.item() * noise.brightness.item() <= 0.5
    assert noise.brightness == torch.tensor(brightness)


def test_a_frozen_g2_limits_the_brightness_instead():
    brightness = Parameter(torch.tensor(0.5))
    noise = ll.Noise(brightness=brightness, g2=torch.tensor(0.8))
    brightness.data.fill_(1)
    assert_close(torch.stack([noise.brightness, noise.g2]), [0.625, 0.8], 1e-6)


@pytest.mark.parametrize(
    ("name", "target", "outside"),
    [
        ("indistinguishability", 0.6, -5),
        ("indistinguishability", 0.6, 5),
        ("indistinguishability", [0.6, 0.6, 0.6], -5),
        ("transmittance", 0.6, -5),
        ("transmittance", [0.6, 0.7, 0.8], 5),
        ("brightness", 0.6, -5),
        ("g2", 0.2, -5),
        ("g2", 0.2, 5),
        ("overlaps", GRAM, 5),
    ],
)
def test_a_parameter_returns_from_its_bound(name, target, outside):
    parameters = build_parameters({name: target})
    layer = build_layer(parameters)
    expected = layer().detach()
    parameters[name].data.fill_(outside)
    optimiser = torch.optim.Adam(layer.parameters(), 0.05)
    take_steps(optimiser, lambda: (layer() - expected).square().sum(), 120)
    assert_close(parameters[name], target, 0.02)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_gradient_at_zero_indistinguishability(dtype):
    visibility = Parameter(torch.tensor(0.0, dtype=dtype))
    layer = build_layer({"indistinguishability": visibility}, SPLITTER).to(dtype)
    coincidences = layer()[1]  # (1 − V) / 2
    assert_close(coincidences, 0.5, 4 * torch.finfo(dtype).eps)
    assert_close(torch.autograd.grad(coincidences, visibility)[0], -0.5, 1e-3)


@pytest.mark.parametrize(
    ("build_optimiser", "step_count"),
    [
        (lambda parameters: torch.optim.Adam(parameters, 0.1), 250),
        (lambda parameters: torch.optim.LBFGS(parameters, line_search_fn="strong_wolfe"), 4),
    ],
)
@pytest.mark.parametrize("truth", [(1, 0.7), (1, 1), (0.98, 0.98), (0, 0.7)])
def test_a_likelihood_fit_finds_values_at_and_near_the_bounds(truth, build_optimiser, step_count):
    names = ("indistinguishability", "transmittance")
    device = build_layer(dict(zip(names, torch.tensor(truth).float(), strict=True)), TRITTER)
    frequencies = device.variant(shots=200_000)()
    parameters = build_parameters(dict.fromkeys(names, 0.5))
    model = build_layer(parameters, TRITTER)
    optimiser = build_optimiser(model.parameters())
    take_steps(optimiser, lambda: -frequencies @ model().log(), step_count)
    assert_close(torch.stack(list(parameters.values())), truth, 0.01)


def test_a_nan_gradient_leaves_the_value_unchanged():
    transmittance = Parameter(torch.tensor([0.3, 0.8]))
    noise = ll.Noise(transmittance=transmittance)
    transmittance.grad = torch.tensor([math.nan, 0.1])
    torch.optim.SGD(noise.parameters(), 1).step()
    assert_close(transmittance, [0.3, 0.7], 1e-7)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_copies_are_constrained_too(clone):
    layer = clone(build_layer(build_parameters({"transmittance": 0.5})))
    (parameter,) = layer.parameters()
    parameter.grad = torch.tensor(-1.0)
    torch.optim.SGD([parameter], 100).step()
    assert 0.9 < parameter <= 1


def test_an_unphysical_state_dict_loads_as_the_values_in_use():
    layer = build_layer(build_parameters({"indistinguishability": 0.5, "g2": 0.1}))
    stored = {"noise.indistinguishability": torch.tensor(3.24), "noise.g2": torch.tensor(-1.0)}
    layer.load_state_dict(stored)
    assert (layer.noise.indistinguishability, layer.noise.g2) == (1, 0)


def test_other_parameters_are_not_constrained_and_noise_is_not_retained():
    noise = ll.Noise(transmittance=Parameter(torch.tensor(0.5)))
    other = Parameter(torch.tensor(0.5))
    other.grad = torch.tensor(-1.0)
    torch.optim.SGD([other, *noise.parameters()], 100).step()
    assert other == 100.5
    reference = weakref.ref(noise)
    del noise
    gc.collect()
    assert reference() is None


def test_tensors_that_are_not_parameters():
    leaf = torch.tensor(0.5, requires_grad=True)
    layer = build_layer({"transmittance": leaf.expand(3), "brightness": torch.tensor(1)})
    leaf.data.fill_(2)
    values = layer()
    assert leaf == 1
    assert_close(values[layer.outcomes.sum(1) == 3].sum(), 1, 1e-6)


def test_a_projection_keeps_a_pending_backward_pass_valid():
    transmittance = Parameter(torch.tensor(0.5))
    layer = build_layer({"transmittance": transmittance}, ll.Circuit(1))
    transmittance.data.fill_(2)
    penalty = transmittance.square()
    (penalty + layer()[0] + layer()[0]).backward()
    assert_close(transmittance.grad, 4, 1e-6)


def test_a_parametrisation_still_applies():
    noise = ll.Noise(transmittance=Parameter(torch.tensor(0.0)))
    torch.nn.utils.parametrize.register_parametrization(noise, "transmittance", torch.nn.Sigmoid())
    layer = ll.PhotonicLayer(ll.Circuit(1), [1], noise=noise)
    assert_close(torch.autograd.grad(layer()[0], list(layer.parameters()))[0], 0.25, 1e-6)


@pytest.mark.parametrize("case", ["brightness and g2", "real overlaps"])
def test_compiled_and_transformed_calls_use_the_projected_values(case):
    parameters = build_parameters(NOISE_CASES[case][0])
    layer = build_layer(parameters)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for parameter in parameters.values():
        parameter.data.mul_(torch.full_like(parameter, -3) if parameter.ndim == 2 else 3)
    stacked = {f"noise.{name}": value.detach()[None].clone() for name, value in parameters.items()}
    mapped = torch.vmap(lambda values: torch.func.functional_call(layer, values))(stacked)
    actual = compiled()
    expected = layer()
    assert_close(actual, expected, 1e-6)
    assert_close(mapped[0], expected, 1e-6)
    assert_close(expected.sum(), 1, 1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
@pytest.mark.parametrize("size", [1, 2, 5, 30])
def test_the_gpu_projection_matches_the_eigendecomposition(size, dtype, monkeypatch):
    ones = torch.ones(size, size, dtype=dtype)
    matrices = [ones, *(ones - scale * torch.randn_like(ones) for scale in (1e-6, 0.1, 10))]
    expected = list(map(projection.project_gram_matrix, matrices))
    monkeypatch.setattr(projection, "uses_triton", lambda _: True)
    monkeypatch.setattr(torch.linalg, "eigh", None)
    tolerance = 1e-5 if dtype == torch.float32 else 1e-9
    for matrix, gram in zip(matrices, expected, strict=True):
        actual = projection.project_gram_matrix(matrix)
        assert_close(actual, gram, tolerance)
        assert torch.linalg.eigvalsh(actual.cdouble())[0] > -tolerance
        assert torch.equal(projection.project_gram_matrix(actual), actual)


def test_trained_loss_keeps_every_outcome_of_many_photons():
    noise = ll.Noise(transmittance=Parameter(torch.tensor(1.0)))
    layer = ll.PhotonicLayer(ll.Circuit(1), [560], noise=noise)
    assert layer.outcomes[0] == 560
    assert_close(layer()[0], 1, 1e-6)


@pytest.mark.parametrize(
    "build",
    [
        lambda value: ll.Detector(efficiency=value),
        lambda value: ll.Detector.threshold(dark_count=value),
        lambda value: ll.Noise(phase_error=value),
        lambda value: ll.Noise(phase_imprecision=value),
    ],
)
def test_fields_that_cannot_be_trained_refuse_a_parameter(build):
    with pytest.raises(TypeError, match="must be a number"):
        build(Parameter(torch.tensor(0.5)))
