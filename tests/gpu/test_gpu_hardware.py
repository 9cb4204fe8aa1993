"""Tests that need a GPU: full sizes, CUDA graphs and repeatable gradients."""

import copy

import pytest
import torch
from capturable import CAPTURABLE, run_both_passes

import lightloom as ll
from benchmarks.gpu import capture_graph
from benchmarks.peers import build_alternating_state
from benchmarks.steps import build_encoding_layer
from lightloom.backends.fock_index import FockIndex

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def build_superposed_layer():
    return ll.PhotonicLayer(
        ll.Circuit(4).mesh().encode().mesh(), ll.Superposition({(1, 1, 0, 0): 1, (0, 0, 2, 0): 1j})
    )


MODULES = {
    "small": (lambda: build_encoding_layer(10, 5), 64),
    "many samples": (lambda: build_encoding_layer(10, 5), 4099),
    "eight lanes": (lambda: build_encoding_layer(14, 7), 19),
    "many outcomes": (lambda: build_encoding_layer(16, 8), 33),
    "tables in windows": (lambda: build_encoding_layer(20, 9), 2),
    "collision-free": (lambda: build_encoding_layer(20, 5, "CollisionFree"), 64),
    "many modes": (lambda: build_encoding_layer(70, 30, "MeanCounts"), 50),
    "noisy": (
        lambda: build_encoding_layer(
            8, 4, noise=ll.Noise(indistinguishability=0.9, transmittance=0.8)
        ),
        32,
    ),
    "superposed": (build_superposed_layer, 100),
    "fidelities": (
        lambda: ll.FidelityKernel(ll.Circuit(20).mesh().encode(), build_alternating_state(20, 5)),
        700,
    ),
}


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 1e-3)])
@pytest.mark.parametrize("name", MODULES)
def test_full_sizes_match_the_cpu_and_repeat_exactly(name, dtype, tolerance):
    build, batch_size = MODULES[name]
    module = build().to(dtype)
    x = torch.rand(batch_size, module.in_features, dtype=dtype)
    gpu_module = copy.deepcopy(module).cuda()
    torch.use_deterministic_algorithms(True)
    try:
        first = run_both_passes(gpu_module, x)
        second = run_both_passes(gpu_module, x)
    finally:
        torch.use_deterministic_algorithms(False)
    for actual, repeated, expected in zip(first, second, run_both_passes(module, x), strict=True):
        assert torch.equal(actual, repeated)
        torch.testing.assert_close(
            actual.cpu(), expected, rtol=0, atol=tolerance * expected.abs().max().item()
        )


STEPS = {name: (build, 9) for name, build in CAPTURABLE.items()} | {
    f"full size, {n}": m for n, m in MODULES.items()
}


@pytest.mark.parametrize("name", STEPS)
def test_a_graph_replays_a_step_on_new_inputs(name):
    build, batch_size = STEPS[name]
    module = build().cuda()
    results = []
    x = torch.rand(batch_size, module.in_features, device="cuda")
    replay = capture_graph(
        lambda: results.append([tensor.detach() for tensor in run_both_passes(module, x)])
    )
    x.uniform_()
    for parameter in module.parameters():
        parameter.data.uniform_(0.3, 0.7)
    torch.manual_seed(1)
    replay()
    torch.manual_seed(1)
    torch.testing.assert_close(results[-1], list(run_both_passes(module, x)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", CAPTURABLE)
def test_a_warm_step_never_synchronises(name):
    module = CAPTURABLE[name]().cuda()
    x = torch.rand(9, module.in_features, device="cuda")
    run_both_passes(module, x)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = run_both_passes(module, x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(result.isfinite().all() for result in results)


@pytest.mark.parametrize("name", ["small", "noisy", "fidelities"])
def test_a_side_stream_of_the_last_gpu(name):
    """With several GPUs, it is not the current device of the forward or backward thread."""
    build, batch_size = MODULES[name]
    module = build().double()
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    x = torch.rand(batch_size, module.in_features, dtype=torch.float64)
    with torch.cuda.stream(torch.cuda.Stream(device)), torch.cuda.device(0):
        actual = [tensor.cpu() for tensor in run_both_passes(copy.deepcopy(module).to(device), x)]
    torch.testing.assert_close(actual, list(run_both_passes(module, x)))


def test_compiles_as_one_graph():
    layer = build_encoding_layer(6, 3).cuda()
    x = torch.rand(9, 6)
    torch.testing.assert_close(
        run_both_passes(torch.compile(layer, fullgraph=True), x), run_both_passes(layer, x)
    )


@pytest.mark.parametrize(("size", "batch_size"), [(5, 100_000), (12, 300), (22, 2)])
def test_large_permanents(size, batch_size):
    A = torch.randn(batch_size, size, size, dtype=torch.complex128, requires_grad=True)
    results = [ll.permanent(A.cuda()).cpu(), ll.permanent(A)]
    torch.testing.assert_close(*results)
    actual, expected = (torch.autograd.grad(result.real.sum(), A)[0] for result in results)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-9 * expected.abs().max().item())


def test_shots_of_many_photons_have_the_exact_means():
    U = torch.linalg.qr(torch.randn(32, 32, dtype=torch.complex128))[0].cuda()
    state = build_alternating_state(32, 16)
    counts = ll.sample(U, state, 20_000).double()
    standard_errors = counts.std(0) / 20_000**0.5
    assert ((counts.mean(0) - ll.mean_counts(U, state)).abs() < 5 * standard_errors).all()


def test_834_million_outcomes_and_their_gradient():
    """The mean count of mode 0 has a closed form, and outcomes are ordered by that count."""
    if torch.cuda.mem_get_info()[0] < 24e9:
        pytest.skip("needs 24 GB of GPU memory")
    layer = build_encoding_layer(24, 12).cuda()
    x = torch.rand(1, 24, device="cuda", requires_grad=True)
    run_lengths = [FockIndex(23).count_states(rest) for rest in range(13)]
    counts = torch.cat([x.new_full((run,), 12 - rest) for rest, run in enumerate(run_lengths)])
    probabilities = layer(x)[0]
    means = (probabilities * counts).sum(), layer.variant(readout=ll.MeanCounts())(x)[0, 0]
    assert probabilities.sum().item() == pytest.approx(1, abs=1e-4)
    actual, expected = ((mean, *torch.autograd.grad(mean, (x, layer.weights))) for mean in means)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-3)
