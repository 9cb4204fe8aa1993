"""With every readout, a layer meets the contract of `torch.nn.Module`."""

import copy
import io
import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import perceval as pcvl
import pytest
import torch
from oracles import assert_close, build_encoding_circuit, sample_unitary
from torch.func import functional_call, grad, hessian, jacfwd, jacrev, stack_module_state, vmap

import lightloom as ll

READOUTS = [
    ll.Probabilities(),
    ll.CollisionFree(),
    ll.Amplitudes(),
    ll.MeanCounts(),
    ll.Correlations(),
    ll.Grouped(ll.Probabilities(), 3),
]


@pytest.fixture(params=READOUTS, ids=lambda readout: type(readout).__name__)
def layer(request):
    shared = ll.Weight()
    circuit = (
        build_encoding_circuit(4)
        .bs(1, shared, "h")
        .block(sample_unitary(2), 2)
        .bs(0, ll.Feature(1, 0.5), "ry")
        .bs(2, shared)
    )
    return ll.PhotonicLayer(
        circuit.permute([2, 0, 1]), [2, 0, 1, 0], request.param, dtype=torch.float64
    )


@pytest.fixture
def x():
    return torch.randn(3, 4, dtype=torch.float64, requires_grad=True)


def compute_loss(values):
    return (values * torch.arange(1, values.shape[-1] + 1)).real.sin().sum()


def compute_gradients(model, x):
    gradients = torch.autograd.grad(compute_loss(model(x)), [x, *model.parameters()])
    return torch.cat([gradient.flatten() for gradient in gradients])


def make_functional(layer):
    return lambda x, weights: functional_call(layer, {"weights": weights}, (x,))


@pytest.mark.parametrize("shape", [(), (1,), (2, 3), (0,), (2, 0), (19,)])
def test_any_batch_shape(layer, shape):
    x = torch.randn(*shape, 4, dtype=torch.float64)
    values, success = layer.run(x)
    assert (values.shape, success.shape) == ((*shape, layer.out_features), shape)
    assert layer.unitary(x).shape == (*shape, 4, 4)
    assert len(layer.outcomes) == layer.out_features
    assert_close(layer(x), values)
    for row, value in zip(x.reshape(-1, 4), values.reshape(-1, layer.out_features), strict=True):
        assert_close(layer(row), value)
    compute_loss(layer(x)).backward()
    assert layer.weights.grad.any() == (0 not in shape)


def test_first_and_second_derivatives(layer, x):
    inputs = (x, layer.weights)
    assert torch.autograd.gradcheck(make_functional(layer), inputs, check_batched_grad=True)
    assert torch.autograd.gradcheck(
        make_functional(layer), inputs, check_forward_ad=True, fast_mode=True
    )
    assert torch.autograd.gradgradcheck(
        make_functional(layer), inputs, check_fwd_over_rev=True, fast_mode=True
    )
    assert torch.autograd.gradcheck(
        lambda x: (layer.unitary(x), sum(t.real.sin().sum() for t in layer.run(x))), x
    )


def test_function_transforms(layer, x):
    def compute_scalar(row, weights=layer.weights):
        return compute_loss(make_functional(layer)(row, weights))

    assert_close(vmap(layer, in_dims=1)(x.T), layer(x))
    assert_close(vmap(vmap(layer))(x.expand(2, 3, 4)), layer(x).expand(2, 3, -1))
    per_sample = torch.stack(
        [torch.autograd.grad(compute_scalar(row), layer.weights)[0] for row in x]
    )
    assert_close(vmap(grad(compute_scalar, 1), (0, None))(x, layer.weights), per_sample)
    empty_gradients = vmap(grad(compute_scalar, 1), (0, None))(x[:0], layer.weights)
    assert empty_gradients.shape == (0, len(layer.weights))
    assert_close(jacrev(compute_scalar)(x), jacfwd(compute_scalar)(x))
    expected = torch.autograd.functional.hessian(compute_scalar, x[0])
    assert_close(hessian(compute_scalar)(x[0]), expected, 1e-10)
    assert_close(jacrev(jacrev(compute_scalar))(x[0]), expected, 1e-10)


def test_an_ensemble_under_vmap(layer, x):
    other = copy.deepcopy(layer)
    other.reset_parameters()
    weights = stack_module_state([layer, other])[0]["weights"]
    values = vmap(make_functional(layer), (None, 0))(x, weights)
    assert_close(values, torch.stack([layer(x), other(x)]))
    assert_close(
        torch.autograd.grad(compute_loss(values), weights)[0][1],
        torch.autograd.grad(compute_loss(other(x)), other.weights)[0],
    )


def test_compiles_as_one_graph(layer, x):
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for rows in (x, x.repeat(4, 1), x.repeat(2, 3, 1)):
        assert_close(compute_gradients(compiled, rows), compute_gradients(layer, rows))
    compiled_run = torch.compile(layer.run, fullgraph=True, backend="aot_eager")
    assert_close(compiled_run(x)[1], layer.run(x)[1])


def test_compiling_a_transform_keeps_the_values(x):
    layer = ll.PhotonicLayer(build_encoding_circuit(4), [1, 0, 1, 0]).double()
    per_sample = vmap(grad(lambda row: compute_loss(layer(row))))
    assert_close(torch.compile(per_sample, backend="aot_eager")(x), per_sample(x))


def test_exporting_keeps_the_values_for_other_inputs(layer, x):
    program = torch.export.export(layer, (x.detach(),))
    assert_close(program.module()(x + 1), layer(x + 1))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no torch.jit.trace")
def test_tracing_keeps_the_values_for_other_inputs(x):
    layer = ll.PhotonicLayer(build_encoding_circuit(4), [1, 0, 1, 0]).double()
    assert_close(torch.jit.trace(layer, x, check_trace=False)(x + 1), layer(x + 1))


def test_compiles_with_inductor():
    model = torch.nn.Sequential(
        torch.nn.Linear(4, 4), ll.PhotonicLayer(build_encoding_circuit(4), [1, 0, 1, 0])
    )
    x = torch.randn(5, 4, requires_grad=True)
    assert_close(
        compute_gradients(torch.compile(model, fullgraph=True), x),
        compute_gradients(model, x),
        1e-4,
    )


def test_copies(layer, x):
    expected = layer(x)
    file = io.BytesIO()
    for clone in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_close(clone(x), expected, 0)
        clone.reset_parameters()
        assert_close(layer(x), expected, 0)
    torch.save(layer.state_dict(), file)
    file.seek(0)
    clone.load_state_dict(torch.load(file, weights_only=True))
    assert_close(clone(x), expected, 0)
    assert list(layer.state_dict()) == ["weights", "circuit_fingerprint"]


def test_precisions(layer, x):
    layer.float()
    assert layer(x.float()).real.dtype == torch.float32
    assert layer(x).real.dtype == torch.float64
    assert layer(x.long()).real.dtype == torch.float32
    assert_close(layer(x.float()), layer(x), 1e-5)
    assert_close(layer(x), layer.double()(x), 0)
    with torch.autocast("cpu"):
        assert_close(layer.float()(x.bfloat16()), layer(x.bfloat16().double()), 1e-5)
    values = layer.to(torch.bfloat16)(x.bfloat16())
    assert values.dtype == (torch.complex64 if values.is_complex() else torch.bfloat16)


def test_another_device(layer, x):
    assert layer.to("meta")(x.to("meta")).shape == (3, layer.out_features)
    with pytest.raises(ValueError, match="x is on cpu, but the layer is on meta"):
        layer(x)


def test_forward_stores_nothing_and_results_stay_intact():
    layer = ll.PhotonicLayer(build_encoding_circuit(10), [1, 0] * 5)
    attributes = dict(vars(layer))
    x = torch.rand(64, 10)
    with torch.inference_mode():
        part = layer(x)[5:9]
        expected = part.clone()
        for _ in range(4):
            layer(torch.rand(64, 10))
    assert_close(part, expected, 0)
    assert vars(layer) == attributes


def test_strided_inputs_and_results_changed_in_place(layer, x):
    assert_close(compute_gradients(layer, x.T.contiguous().T), compute_gradients(layer, x), 0)
    doubled = torch.autograd.grad(layer(x).mul_(2).real[:, 0].sum(), x)[0]
    assert_close(doubled, 2 * torch.autograd.grad(layer(x).real[:, 0].sum(), x)[0])


def test_a_nan_stays_in_its_row(layer):
    x = torch.rand(5, 4, dtype=torch.float64)
    x[2, 0] = torch.nan
    assert layer(x).isnan().any(1).tolist() == [False, False, True, False, False]


def test_initial_weights():
    circuit = ll.Circuit(2).bs(0, ll.Weight(0.1)).ps(0, ll.Weight())
    torch.manual_seed(3)
    first = ll.PhotonicLayer(circuit, [1, 0])
    torch.manual_seed(3)
    second = ll.PhotonicLayer(circuit, [1, 0])
    assert torch.equal(first.weights, second.weights)
    assert first.weights is not second.weights
    assert first.weights[0] == 0.1
    fixed = ll.PhotonicLayer(ll.Circuit(2).bs(0), [1, 1]).double()
    assert not list(fixed.parameters())
    assert_close(fixed(), [0.5, 0, 0.5])


def test_gradients_do_not_depend_on_threads():
    layer = ll.PhotonicLayer(build_encoding_circuit(8), [1, 0] * 4)
    batches = [torch.rand(700, 8, requires_grad=True) for _ in range(8)]
    thread_count = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        expected = [compute_gradients(layer, x) for x in batches]
        torch.set_num_threads(3)
        with ThreadPoolExecutor(4) as pool:
            actual = list(pool.map(lambda x: compute_gradients(layer, x), batches))
    finally:
        torch.set_num_threads(thread_count)
    assert_close(torch.stack(actual), torch.stack(expected), 0)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.parametrize("thread_count", [1, 2])
def test_forked_workers(thread_count):
    layer = ll.PhotonicLayer(build_encoding_circuit(8), [1, 0] * 4).requires_grad_(False)
    batches = torch.rand(4, 64, 8)
    expected = layer(batches)
    loader = torch.utils.data.DataLoader(
        batches,
        batch_size=None,
        collate_fn=layer,
        num_workers=2,
        multiprocessing_context="fork",
        worker_init_fn=lambda _: torch.set_num_threads(thread_count),
        timeout=60,
    )
    assert_close(torch.stack(list(loader)), expected, 0)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda layer: layer(torch.rand(2, 5)),
            ValueError,
            r"x must be shaped \(..., 4\), got \(2, 5\)",
        ),
        (lambda layer: layer(), TypeError, "x must be a tensor"),
        (lambda layer: layer(torch.rand(4) * 1j), TypeError, "x and weights must be real"),
        (lambda layer: layer.bound_circuit(torch.rand(2, 4)), ValueError, "x must be one sample"),
        (
            lambda layer: make_functional(layer)(torch.rand(4), torch.rand(3)),
            ValueError,
            "weights must be shaped",
        ),
        (lambda layer: ll.PhotonicLayer("mesh", [1]), TypeError, "circuit must be a Circuit"),
    ],
)
def test_errors_name_the_argument(call, error, message):
    with pytest.raises(error, match=message):
        call(ll.PhotonicLayer(build_encoding_circuit(4), [1, 0, 1, 0]))


@pytest.mark.parametrize(
    ("build_module", "actual_type"),
    [
        (lambda: ll.PhotonicLayer(pcvl.Circuit(2), [1, 0]), "Circuit"),
        (lambda: ll.PhotonicLayer(pcvl.BS(), [1, 0]), "BS"),
        (lambda: ll.FidelityKernel(pcvl.Circuit(2), [1, 0]), "Circuit"),
        (lambda: ll.PhotonicLayer(ll.Circuit(2), [1, 0], noise=pcvl.NoiseModel()), "NoiseModel"),
        (lambda: ll.PhotonicLayer(ll.Circuit(1), pcvl.StateVector([1])), "StateVector"),
        (lambda: ll.PhotonicLayer(ll.Circuit(1), [1], postselect=pcvl.PostSelect()), "PostSelect"),
        (lambda: ll.PhotonicConv2d(pcvl.Experiment(2), 2), "Experiment"),
    ],
)
def test_errors_for_perceval_objects_name_the_converter(build_module, actual_type):
    with pytest.raises(
        TypeError, match=rf"got (perceval|exqalibur)\.[\w.]+\.{actual_type}\..*from_perceval"
    ):
        build_module()


def test_variant_exposes_its_arguments_and_rejects_others():
    layer = ll.PhotonicLayer(ll.Circuit(2).mesh(), [1, 0])
    spsa = ll.SPSA()
    changed = layer.variant(shots=10, gradient=spsa)
    assert (layer.shots, layer.gradient, changed.shots, changed.gradient) == (None, None, 10, spsa)
    for name in ("circuit", "dtype", "shot"):
        with pytest.raises(TypeError, match=f"can change state, .* and noise, got {name}$"):
            layer.variant(**{name: None})


def test_circuit_binds_the_weights_of_a_layer():
    layer = ll.PhotonicLayer(ll.Circuit(2).mesh().encode().mesh(), [1, 0])
    x = torch.rand(2, requires_grad=True)
    torch.testing.assert_close(
        layer.circuit.bind(layer.weights, x).unitary().to(torch.complex64), layer.unitary(x)
    )
