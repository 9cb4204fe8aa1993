"""Saving and loading the weights of layers, kernels and convolutions."""

import pytest
import safetensors.torch
import torch
from oracles import assert_close, sample_unitary
from torch import nn

import lightloom as ll

STATE = [1, 0, 1, 0]
MODULES = {
    "layer": lambda circuit: ll.PhotonicLayer(circuit, STATE),
    "kernel": lambda circuit: ll.FidelityKernel(circuit, STATE),
    "convolution": lambda circuit: ll.PhotonicConv2d(ll.PhotonicLayer(circuit, STATE), 2),
    "nested": lambda circuit: nn.Sequential(nn.Linear(4, 4), ll.PhotonicLayer(circuit, STATE)),
}


def build_circuit(shape="rectangular", scale=1.0):
    return ll.Circuit(4).mesh(shape).encode(scale=scale).mesh(shape)


def build_branching_circuit(counts=1, photons=1):
    empty = ll.Circuit(4)
    return build_circuit().measure([3], {counts: empty.inject(3, photons).bs(2)}, empty.bs(0))


def copy_through_safetensors(state):
    return safetensors.torch.load(safetensors.torch.save(state))


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("kind", MODULES)
def test_weights_of_another_mesh_are_refused(kind, strict):
    state = copy_through_safetensors(MODULES[kind](build_circuit()).state_dict())
    module = MODULES[kind](build_circuit("triangular"))
    weights = [*module.parameters()][-1]
    before = weights.detach().clone()
    with pytest.raises(RuntimeError, match="weights were saved from a different circuit"):
        module.load_state_dict(state, strict=strict)
    assert torch.equal(weights, before)
    MODULES[kind](build_circuit()).load_state_dict(state)


def test_every_difference_between_circuits_is_detected():
    first = ll.Weight()
    second = ll.Weight()
    base = build_circuit()
    shared = base.ps(0, first).bs(0, second)
    circuits = [
        base,
        base.inverse(),
        build_circuit(scale=1.001),
        base.bs(0),
        base.bs(1),
        base.bs(0, 1.0),
        base.bs(0, convention="h"),
        base.bs(0, ll.Feature(0)),
        base.bs(0, ll.Feature(1)),
        base.ps(0, 1.0).bs(0),
        base.permute([1, 0, 2]),
        base.permute([0, 2, 1]),
        base.block(sample_unitary(3)),
        base.block(sample_unitary(3).T),
        base.block(sample_unitary(3).conj()),
        base.input_block(2),
        base.input_block(3),
        shared.bs(1, first),
        shared.bs(1, second),
        build_branching_circuit(),
        build_branching_circuit(counts=0),
        build_branching_circuit(photons=2),
    ]
    states = [ll.PhotonicLayer(circuit, STATE).state_dict() for circuit in circuits]
    assert len({tuple(state["circuit_fingerprint"].tolist()) for state in states}) == len(circuits)
    for circuit, state in zip(circuits, states, strict=True):
        ll.PhotonicLayer(ll.Circuit.from_json(circuit.to_json()), STATE).load_state_dict(state)


def test_fingerprint_is_stable_across_releases():
    circuit = build_branching_circuit().permute([1, 0]).block([[0, 1j], [1j, 0]]).input_block(2)
    signs = ll.PhotonicLayer(circuit, STATE).state_dict()["circuit_fingerprint"]
    assert hex(int("".join("1" if sign > 0 else "0" for sign in signs), 2)) == "0xf964919700bf1165"


def test_rounding_and_initial_values_do_not_distinguish_circuits():
    unitary = sample_unitary(4)
    exact = ll.Circuit(4).block(unitary).bs(0, ll.Weight()).ps(1, torch.pi)
    rounded = ll.Circuit(4).block(unitary.to(torch.complex64)).bs(0, ll.Weight(1.0))
    rounded = rounded.ps(1, torch.tensor(torch.pi))
    ll.PhotonicLayer(rounded, STATE).load_state_dict(ll.PhotonicLayer(exact, STATE).state_dict())


@pytest.mark.parametrize("kind", MODULES)
def test_state_without_a_fingerprint_loads_strictly(kind):
    source = MODULES[kind](build_circuit())
    target = MODULES[kind](build_circuit())
    target.load_state_dict(dict(source.named_parameters()))
    torch.testing.assert_close(target.state_dict(), source.state_dict(), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="Missing key"):
        target.load_state_dict({})


def test_modules_on_one_circuit_exchange_weights():
    source = ll.PhotonicLayer(build_circuit(), STATE)
    state = source.state_dict()
    targets = [
        ll.PhotonicLayer(build_circuit(), [0, 2, 0, 1], ll.MeanCounts(), dtype=torch.float64),
        ll.PhotonicLayer(build_circuit(), STATE, noise=ll.Noise(phase_error=0.1), shots=10),
        ll.PhotonicLayer(build_circuit(), STATE, heralds={0: 0}, gradient=ll.SPSA()),
        ll.FidelityKernel(build_circuit(), STATE),
    ]
    for target in targets:
        target.load_state_dict(state)
        assert_close(target.weights, source.weights, 0)
    assert "circuit_fingerprint" in state


def test_the_echo_of_a_circuit_loads_its_weights_and_other_extensions_do_not():
    circuit = build_circuit()
    kernel = ll.FidelityKernel(circuit, STATE)
    echo = ll.PhotonicLayer(circuit >> circuit.inverse(), STATE, ll.Outcomes([STATE]))
    echo.load_state_dict(kernel.state_dict())
    x = torch.rand(2, 4)
    assert_close(echo(x.flatten()), [kernel(x)[0, 1].item()], 1e-5)
    for extended in (circuit.bs(0), circuit >> circuit):
        with pytest.raises(RuntimeError, match="different circuit"):
            ll.PhotonicLayer(extended, STATE).load_state_dict(kernel.state_dict())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_converted_and_averaged_states_load(dtype):
    layers = [ll.PhotonicLayer(build_circuit(), STATE).to(dtype) for _ in range(3)]
    first, second, third = (layer.state_dict() for layer in layers)
    mean = {key: (first[key] + second[key] + third[key]) / 3 for key in first}
    moving_average = {key: torch.zeros_like(value) for key, value in first.items()}
    for _ in range(50):
        for key, value in moving_average.items():
            value.mul_(0.99).add_(second[key], alpha=0.01)
    target = ll.PhotonicLayer(build_circuit(), STATE)
    other = ll.PhotonicLayer(build_circuit("triangular"), STATE)
    for state in (first, mean, moving_average):
        target.load_state_dict(state)
        assert torch.equal(target.weights, state["weights"].float())
        with pytest.raises(RuntimeError, match="different circuit"):
            other.load_state_dict(state)


def test_state_works_with_pytorch_utilities():
    layer = ll.PhotonicLayer(build_circuit(), STATE)
    x = torch.rand(2, 4)
    assert layer.state_dict()["weights"].data_ptr() == layer.weights.data_ptr()
    assert_close(torch.func.functional_call(layer, layer.state_dict(), (x,)), layer(x), 0)
    averaged = torch.optim.swa_utils.AveragedModel(layer, use_buffers=True)
    averaged.update_parameters(layer)
    layer.load_state_dict(averaged.module.state_dict())
    shell = ll.PhotonicLayer(build_circuit(), STATE, device="meta")
    shell.load_state_dict(shell.state_dict())
    shell.load_state_dict(layer.state_dict(), assign=True)
    assert_close(shell(x), layer(x), 0)
    assert not ll.PhotonicLayer(ll.Circuit(4).bs(0), STATE).state_dict()


def test_safetensors_saves_a_layer_with_its_variants(tmp_path):
    def build_model():
        level = nn.Parameter(torch.rand(()))
        noise = ll.Noise(transmittance=level, brightness=level)
        layer = ll.PhotonicLayer(build_circuit(), STATE, noise=noise)
        convolution = ll.PhotonicConv2d(layer.variant(readout=ll.MeanCounts()), 2)
        return nn.ModuleList([layer, layer.variant(shots=10), convolution, layer])

    model = build_model()
    path = tmp_path / "weights.safetensors"
    safetensors.torch.save_file(model.state_dict(), path)
    loaded = build_model()
    loaded.load_state_dict(safetensors.torch.load_file(path))
    x = torch.rand(2, 4)
    assert_close(loaded[0](x), model[0](x), 0)
    assert loaded[1].weights is loaded[0].weights
    safetensors.torch.save_model(model, path)
    assert safetensors.torch.load_model(build_model(), path) == (set(), [])
