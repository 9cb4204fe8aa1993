"""Large batches are evaluated in chunks, or refused before their memory is allocated."""

import pytest
import torch
from goodness_of_fit import assert_fits
from oracles import assert_close, build_encoding_circuit, sample_unitary
from torch.overrides import TorchFunctionMode

import lightloom as ll

NOISE = ll.Noise(indistinguishability=0.8, transmittance=0.7)
STATE = [1, 0, 1, 0, 1, 0]
LAYERS = {
    "correlations": {"readout": ll.Correlations()},
    "enumerated correlations": {"readout": ll.Correlations(), "min_photons": 3},
    "noisy means": {"readout": ll.MeanCounts(), "noise": NOISE},
    "vacuum-heralded means": {"readout": ll.MeanCounts(), "heralds": {5: 0}},
    "marginal": {"readout": ll.Marginal([0, 1]), "noise": NOISE},
    "outcomes": {"readout": ll.Outcomes([STATE])},
    "grouped": {"readout": ll.Grouped(ll.Probabilities(), 3)},
    "heralded amplitudes": {"readout": ll.Amplitudes(), "heralds": {0: 1}},
    "detectors": {"noise": NOISE, "detectors": ll.Detector.threshold(dark_count=0.1)},
    "estimator": {"readout": ll.Correlations(), "gradient": ll.ParameterShift()},
}


class LargestTensor(TorchFunctionMode):
    """Records the size of the largest tensor that a PyTorch function returns."""

    byte_count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.byte_count = max(self.byte_count, result.untyped_storage().nbytes())
        return result


def limit_chunks(monkeypatch, byte_count):
    monkeypatch.setattr("lightloom.nn.chunking.MAX_UNCHUNKED_BYTES", byte_count)
    monkeypatch.setattr("lightloom.nn.chunking.CHUNK_BYTES", byte_count)


def compute_results(layer, x, **inputs):
    values, success = layer.run(x, **inputs)
    loss = (values * torch.arange(layer.out_features)).real.sin().sum() + success.sum()
    tensors = [x, *layer.parameters(), *inputs.values()]
    with torch.no_grad():
        forward = layer(x, **inputs)
    return [values, success, forward, *torch.autograd.grad(loss, tensors)]


def assert_chunks_change_nothing(monkeypatch, layer, x, **inputs):
    expected = compute_results(layer, x, **inputs)
    limit_chunks(monkeypatch, 100_000 if layer.gradient else 1000)
    torch.testing.assert_close(compute_results(layer, x, **inputs), expected, rtol=0, atol=1e-11)


@pytest.mark.parametrize("name", LAYERS)
def test_chunks_give_the_same_values_and_gradients(name, monkeypatch):
    layer = ll.PhotonicLayer(build_encoding_circuit(6), STATE, **LAYERS[name]).double()
    x = torch.rand(5, 6, dtype=torch.float64, requires_grad=True)
    assert_chunks_change_nothing(monkeypatch, layer, x)


def test_chunks_split_amplitudes_and_blocks(monkeypatch):
    circuit = build_encoding_circuit(3).input_block(2)
    layer = ll.PhotonicLayer(circuit, ll.AmplitudeEncoding(2), ll.Correlations()).double()
    x = torch.rand(5, 3, dtype=torch.float64, requires_grad=True)
    amplitudes = torch.randn(5, 6, dtype=torch.complex128, requires_grad=True)
    blocks = torch.stack([sample_unitary(2, seed) for seed in range(5)]).requires_grad_()
    assert_chunks_change_nothing(monkeypatch, layer, x, amplitudes=amplitudes, blocks=blocks)


def test_chunks_use_the_noise_of_a_functional_call(monkeypatch):
    noise = ll.Noise(transmittance=torch.nn.Parameter(torch.tensor(0.5)))
    layer = ll.PhotonicLayer(build_encoding_circuit(6), STATE, ll.Correlations(), noise).double()
    parameters = {
        name: (0.9 * parameter).detach().requires_grad_()
        for name, parameter in layer.named_parameters()
    }
    x = torch.rand(5, 6)

    def compute_gradients():
        loss = torch.func.functional_call(layer, parameters, (x,)).sin().sum()
        return torch.autograd.grad(loss, list(parameters.values()))

    expected = compute_gradients()
    limit_chunks(monkeypatch, 1000)
    torch.testing.assert_close(compute_gradients(), expected)


def test_chunks_of_a_layer_that_is_applied_twice(monkeypatch):
    layer = ll.PhotonicLayer(build_encoding_circuit(3), [1, 1, 0], ll.Correlations()).double()
    x = torch.rand(5, 3)

    def compute_gradient():
        return torch.autograd.grad(layer(layer(x)[:, :3]).sin().sum(), layer.weights)[0]

    expected = compute_gradient()
    limit_chunks(monkeypatch, 1000)
    assert_close(compute_gradient(), expected)


def test_chunks_have_second_derivatives(monkeypatch):
    limit_chunks(monkeypatch, 1000)
    layer = ll.PhotonicLayer(build_encoding_circuit(3), [1, 1, 0], ll.Correlations()).double()
    x = torch.rand(3, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(layer, x, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(layer, x, fast_mode=True)
    assert_close(torch.vmap(layer)(x.expand(2, 3, 3))[1], layer(x))


@pytest.mark.parametrize("name", [name for name in LAYERS if name != "estimator"])
def test_intermediate_tensors_do_not_grow_with_the_batch(name, monkeypatch):
    chunk_bytes = 200_000
    limit_chunks(monkeypatch, chunk_bytes)
    layer = ll.PhotonicLayer(build_encoding_circuit(6), STATE, **LAYERS[name])
    x = torch.rand(2000, 6)
    saved_storages = {}

    def record_saved_tensor(tensor):
        saved_storages[tensor.data_ptr()] = tensor.nbytes
        return tensor

    hooks = torch.autograd.graph.saved_tensors_hooks(record_saved_tensor, lambda tensor: tensor)
    with hooks, LargestTensor() as largest:
        values = layer(x)
    assert largest.byte_count <= max(chunk_bytes, values.nbytes)
    assert sum(saved_storages.values()) <= chunk_bytes


@pytest.mark.parametrize("enumerates", [True, False])
@pytest.mark.parametrize("readout", [ll.Probabilities(), ll.Correlations()], ids=repr)
def test_shots_work_in_chunks(readout, enumerates, monkeypatch):
    monkeypatch.setattr("lightloom.nn.shots.should_enumerate", lambda *_: enumerates)
    monkeypatch.setattr("lightloom.nn.shots.CHUNK_SIZE", 5000)
    limit_chunks(monkeypatch, 1000)
    exact = ll.PhotonicLayer(build_encoding_circuit(3), [1, 1, 0], readout, heralds={2: 0}).double()
    layer = exact.variant(shots=100_000)
    x = torch.rand(3, 3, dtype=torch.float64, requires_grad=True)
    assert_close(layer(x), exact(x), 0.1)
    assert_close(layer.measure(x)[2] / layer.shots, exact.run(x)[1], 0.01)
    gradients = [torch.autograd.grad(module(x)[:, 0].sum(), x)[0] for module in (layer, exact)]
    assert_close(*gradients)

    readings, is_accepted = layer.sample(x, shots=4000)
    assert torch.equal(is_accepted, readings[..., 2] == 0)
    unselected = exact.variant(readout=None, heralds=None)
    for row, probabilities in zip(readings, unselected(x).detach(), strict=True):
        assert_fits(row, unselected.outcomes, probabilities)


@pytest.mark.parametrize(
    "options",
    [
        {"readout": ll.Correlations()},
        {"readout": ll.Correlations(), "shots": 10},
        {"readout": ll.MeanCounts(), "noise": NOISE},
        {"readout": ll.MeanCounts(), "noise": ll.Noise(phase_error=0.1)},
        {"readout": ll.Marginal([0, 1])},
    ],
    ids=str,
)
def test_a_result_too_large_for_memory_is_refused(options):
    layer = ll.PhotonicLayer(build_encoding_circuit(6), STATE, **options)
    x = torch.zeros(6).expand(10**12, 6)
    with pytest.raises(MemoryError, match=r"batch of 1,000,000,000,000 .* smaller batch"):
        layer(x)


def test_samples_and_kernel_matrices_too_large_for_memory_are_refused():
    layer = ll.PhotonicLayer(build_encoding_circuit(6), STATE)
    with pytest.raises(MemoryError, match="1,000,000,000,000 shots of 6 modes"):
        layer.sample(torch.zeros(6), shots=10**12)
    with pytest.raises(MemoryError, match=r"kernel matrix of shape \(1000000, 1000000\)"):
        ll.nearest_psd(torch.zeros(()).expand(10**6, 10**6))
