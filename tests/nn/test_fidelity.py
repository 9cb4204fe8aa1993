"""The fidelity kernel against overlaps of state vectors, and the functions of Gram matrices."""

import copy
import math
import pickle

import numpy as np
import perceval as pcvl
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import assert_close, build_encoding_circuit, build_perceval_backend, circuits, states
from torch.func import functional_call, grad, jacfwd, jacrev, vmap

import lightloom as ll
from lightloom.backends import fidelities


def sample_points(count, feature_count=4):
    return torch.randn(count, feature_count, dtype=torch.float64, requires_grad=True)


def build_kernel(circuit, state, **options):
    return ll.FidelityKernel(circuit, state, dtype=torch.float64, **options)


@pytest.fixture
def kernel():
    return build_kernel(
        build_encoding_circuit(4).bs(1, ll.Feature(2)).bs(0, ll.Weight()), [2, 0, 1, 0]
    )


def build_reference_kernel(kernel):
    layer = ll.PhotonicLayer(kernel.circuit, kernel.state, ll.Amplitudes())

    def compute_matrix(X, Y=None):
        parameters = {"weights": kernel.weights}
        x = functional_call(layer, parameters, (X,))
        y = functional_call(layer, parameters, (X if Y is None else Y,))
        return torch.view_as_real(x @ y.mH).square().sum(-1)

    return compute_matrix


def compute_matrix_and_gradients(function, kernel, *batches):
    matrix = function(*batches)
    loss = (matrix * torch.arange(matrix.numel()).sin().view(matrix.shape)).sum()
    gradients = torch.autograd.grad(loss, [*batches, *kernel.parameters()])
    return torch.cat([tensor.flatten() for tensor in (matrix, *gradients)])


def assert_matches_reference(kernel, *batches, tolerance=1e-10):
    assert_close(
        compute_matrix_and_gradients(kernel, kernel, *batches),
        compute_matrix_and_gradients(build_reference_kernel(kernel), kernel, *batches),
        tolerance,
    )


def test_a_final_phase_matters():
    kernel = build_kernel(ll.Circuit(2).bs(0).ps(0, ll.Feature(0)), [1, 0])
    assert_close(
        kernel(torch.zeros(1), torch.tensor([[0], [math.pi / 2], [math.pi]], dtype=torch.float64)),
        [1, 0.5, 0],
    )


@given(st.data(), circuits())
def test_any_circuit(data, circuit):
    kernel = build_kernel(circuit, data.draw(states(circuit.modes)))
    X = sample_points(data.draw(st.integers(1, 11)), circuit.features)
    Y = sample_points(data.draw(st.integers(1, 11)), circuit.features)
    assert_matches_reference(kernel, X, Y)
    assert_matches_reference(kernel, X)


def test_kernel_matches_perceval():
    kernel = build_kernel(build_encoding_circuit(5), [1, 0, 2, 0, 1])
    X = sample_points(2, 5)
    x, y = (kernel.circuit.bind(kernel.weights.tolist(), row.tolist()) for row in X)
    backend = build_perceval_backend(
        ll.Circuit(5).block(x.unitary()).block(y.unitary().mH.resolve_conj()), kernel.state
    )
    assert_close(kernel(X)[0, 1], backend.probability(pcvl.BasicState(list(kernel.state))))


@pytest.mark.parametrize("counts", [(301,), (203, 150), (1, 3000), (3000, 1)])
def test_many_blocks(counts):
    kernel = build_kernel(build_encoding_circuit(6), [1, 1, 0, 1, 0, 1])
    batches = [sample_points(count, 6) for count in counts]
    assert_matches_reference(kernel, *batches)
    expected = compute_matrix_and_gradients(kernel, kernel, *batches)
    assert_close(
        compute_matrix_and_gradients(kernel.float(), kernel, *(batch.float() for batch in batches)),
        expected,
        1e-3,
    )


@pytest.mark.parametrize("state", [[3, 2, 3, 2, 2, 2], [40, 25], [0, 100]])
def test_many_photons(state):
    kernel = build_kernel(build_encoding_circuit(len(state)), state)
    X = sample_points(5, len(state)) / 10
    assert_matches_reference(kernel, X, tolerance=1e-9)
    assert_close(kernel.float()(X.float()), kernel(X), 1e-4)


def test_modes_that_no_photon_reaches():
    circuit = ll.Circuit(6).bs(0).permute([3, 0, 1, 2]).bs(3, ll.Weight()).encode().mesh()
    assert_matches_reference(
        build_kernel(circuit, [1, 1, 0, 0, 0, 0]), sample_points(5, 6), sample_points(3, 6)
    )


def test_a_gram_matrix_is_exactly_symmetric(kernel):
    X = torch.randn(333, 4)
    gram = kernel.float()(X)
    assert torch.equal(gram, gram.T)
    assert torch.equal(gram.diagonal(), torch.ones(333))
    assert torch.equal(kernel(X, X), gram)
    assert_close(kernel(X, X.clone()), gram, 1e-5)


@pytest.mark.parametrize("counts", [(3,), (3, 2)])
def test_derivatives_and_transforms(kernel, counts):
    def compute_matrix(weights, *batches):
        return functional_call(kernel, {"weights": weights}, batches)

    inputs = (kernel.weights, *map(sample_points, counts))
    assert torch.autograd.gradcheck(
        compute_matrix, inputs, check_forward_ad=True, check_batched_grad=True, fast_mode=True
    )
    assert torch.autograd.gradgradcheck(compute_matrix, inputs, fast_mode=True)
    assert_close(jacrev(compute_matrix, 1)(*inputs), jacfwd(compute_matrix, 1)(*inputs))
    stack = torch.randn(2, 3, 4, dtype=torch.float64)
    rest = inputs[2:]
    for mapped in (lambda X: kernel(X, *rest), grad(lambda X: kernel(X, *rest).square().sum())):
        assert_close(vmap(mapped)(stack), torch.stack([mapped(X) for X in stack]))


@pytest.mark.parametrize("counts", [(7,), (7, 5)])
def test_reference_implementation_in_blocks(kernel, counts, monkeypatch):
    monkeypatch.setattr(fidelities, "_REFERENCE_BLOCK_BYTES", 10_000)
    monkeypatch.setattr(
        fidelities._FidelityOperation, "__call__", fidelities._FidelityOperation.evaluate_reference
    )
    assert_matches_reference(kernel, *map(sample_points, counts))


def test_compiles_as_one_graph(kernel):
    torch.compiler.reset()
    compiled = torch.compile(kernel, fullgraph=True, backend="aot_eager")
    for counts in [(3,), (5, 2), (6, 4)]:
        batches = list(map(sample_points, counts))
        assert_close(
            compute_matrix_and_gradients(compiled, kernel, *batches),
            compute_matrix_and_gradients(kernel, kernel, *batches),
        )


def test_copies_precisions_and_devices(kernel):
    X = sample_points(3)
    for clone in (copy.deepcopy(kernel), pickle.loads(pickle.dumps(kernel))):
        assert_close(clone(X), kernel(X), 0)
        clone.reset_parameters()
        assert not torch.equal(clone(X), kernel(X))
    assert list(kernel.state_dict()) == ["weights", "circuit_fingerprint"]
    assert kernel.float()(X.float()).dtype == torch.float32
    assert_close(kernel(X.float(), X), kernel.double()(X.float().double(), X), 0)
    assert kernel.bfloat16()(X.bfloat16()).dtype == torch.bfloat16
    assert kernel.to("meta")(X.to("meta")).shape == (3, 3)


@pytest.mark.parametrize("options", [{}, {"shots": 10, "psd": True}])
@pytest.mark.parametrize(
    "shapes", [[(0,)], [(0,), (3,)], [(3,), (0,)], [()], [(), (3,)], [(2, 3)], [(2, 3), (5,)]]
)
def test_any_batch_shape(shapes, options):
    kernel = build_kernel(build_encoding_circuit(4), [1, 0, 1, 0], **options)
    matrix = kernel(*(torch.randn(*shape, 4) for shape in shapes))
    assert matrix.shape == shapes[0] + shapes[-1]
    matrix.sum().backward()
    assert kernel.weights.grad.isfinite().all()


def test_results_do_not_depend_on_threads():
    kernel = ll.FidelityKernel(build_encoding_circuit(8), [1, 0] * 4)
    thread_count = torch.get_num_threads()
    X = sample_points(400, 8).float()
    Y = sample_points(170, 8).float()
    results = []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(
                torch.cat(
                    [
                        compute_matrix_and_gradients(kernel, kernel, X),
                        compute_matrix_and_gradients(kernel, kernel, X, Y),
                    ]
                )
            )
    finally:
        torch.set_num_threads(thread_count)
    assert torch.equal(*results)


def test_shots(kernel):
    noisy = build_kernel(
        kernel.circuit, kernel.state, shots=200, generator=torch.Generator().manual_seed(1)
    )
    noisy.load_state_dict(kernel.state_dict())
    X = sample_points(120) / 4
    clone = copy.deepcopy(noisy)
    gram = noisy(X)
    exact = kernel(X)
    assert torch.equal(gram, clone(X))
    assert torch.equal(gram, gram.T)
    assert (gram.diagonal() == 1).all()
    assert_close(gram * 200, (gram * 200).round())
    for estimate in (gram, noisy(X, X.clone())):
        scores = (estimate - exact) / (exact * (1 - exact) / 200).sqrt()
        scores = scores[~torch.eye(120, dtype=torch.bool)]
        assert_close(torch.stack([scores.mean(), scores.std()]), [0, 1], 0.05)
    assert_close(
        compute_matrix_and_gradients(noisy, noisy, X)[120**2 :],
        compute_matrix_and_gradients(kernel, kernel, X)[120**2 :],
    )


def test_the_psd_option_repairs_gram_matrices_only():
    X = sample_points(40) / 4
    torch.manual_seed(0)
    raw = build_kernel(build_encoding_circuit(4), [1, 0, 1, 0], shots=20)
    torch.manual_seed(0)
    repaired = build_kernel(build_encoding_circuit(4), [1, 0, 1, 0], shots=20, psd=True)
    assert torch.linalg.eigvalsh(raw(X))[0] < -0.1
    assert torch.linalg.eigvalsh(repaired(X))[0] > -1e-12
    cross = repaired(X, X.clone()) * 20
    assert_close(cross, cross.round())


def test_clipping_a_spectrum():
    assert_close(ll.nearest_psd([[1, 1.2], [1.2, 1]]), np.full((2, 2), 1.1))
    assert_close(ll.nearest_psd([[1, 2.4], [0, 1]]), np.full((2, 2), 1.1))
    positive = torch.tensor([[2.0, 0.3], [0.3, 1]])
    assert torch.equal(ll.nearest_psd(positive), positive)
    K = torch.randn(2, 4, 4, dtype=torch.float64, requires_grad=True)
    assert_close(vmap(ll.nearest_psd)(K), ll.nearest_psd(K))
    assert torch.autograd.gradcheck(ll.nearest_psd, K)
    assert torch.autograd.gradgradcheck(ll.nearest_psd, K, fast_mode=True)


def test_large_matrices_take_interruptible_paths_with_the_same_result(monkeypatch):
    kernel = build_kernel(build_encoding_circuit(4), [1, 0, 1, 0], shots=20, psd=True)
    X = sample_points(9)
    torch.manual_seed(1)
    expected = compute_matrix_and_gradients(kernel, kernel, X)
    monkeypatch.setattr("lightloom.nn.gram._CHUNK_SIZE", 7)
    monkeypatch.setattr("lightloom.nn.gram._MAX_UNINTERRUPTED_SIZE", 0)
    torch.manual_seed(1)
    assert_close(compute_matrix_and_gradients(kernel, kernel, X), expected)


def test_the_projection_has_a_gradient_at_repeated_eigenvalues():
    K = torch.diag(torch.tensor([2.0, 2, -1, -1], dtype=torch.float64)).requires_grad_()
    assert torch.autograd.gradcheck(ll.nearest_psd, K)
    for singular in (torch.zeros(3, 3), torch.ones(3, 3)):
        assert jacrev(ll.nearest_psd)(singular).isfinite().all()


def test_alignment():
    K = torch.rand(6, 6, dtype=torch.float64, requires_grad=True)
    signs = torch.tensor([1, -1, 1, 1, -1, 1])
    ideal = torch.outer(signs, signs).double()
    centring = torch.eye(6, dtype=torch.float64) - 1 / 6
    assert_close(ll.kernel_alignment_loss(K, signs), -(K * ideal).sum() / (6 * K.norm()))
    assert_close(
        ll.kernel_alignment_loss(K, [7, -(2**40), 7, 7, -(2**40), 7]),
        ll.kernel_alignment_loss(K, signs),
    )
    left = centring @ K @ centring
    right = centring @ ideal @ centring
    assert_close(
        ll.kernel_alignment_loss(K, signs, centred=True),
        -(left * right).sum() / (left.norm() * right.norm()),
    )
    labels = np.array([5, 0, 9, 9, 0, 5])
    same = labels[:, None] == labels
    assert_close(ll.kernel_alignment_loss(np.where(same, 1, -0.5), labels), -1.0)
    assert_close(ll.kernel_alignment_loss(same, labels, centred=True), -1.0)
    assert torch.autograd.gradcheck(lambda K: ll.kernel_alignment_loss(K, labels, centred=True), K)


@pytest.mark.parametrize(
    ("K", "labels"), [(torch.ones(3, 3), [0, 1, 1]), (torch.eye(3), [4, 4, 4])]
)
def test_alignment_of_a_zero_centred_matrix(K, labels):
    loss = ll.kernel_alignment_loss(K.requires_grad_(), labels, centred=True)
    assert loss == 0
    assert not torch.autograd.grad(loss, K)[0].any()


def test_training_raises_the_alignment():
    kernel = build_kernel(build_encoding_circuit(4), [1, 0, 1, 0])
    X = torch.randn(40, 4)
    optimiser = torch.optim.Adam(kernel.parameters(), 0.1)
    losses = []
    for _ in range(30):
        optimiser.zero_grad()
        losses.append(ll.kernel_alignment_loss(kernel(X), X[:, 0] > X[:, 1], centred=True))
        losses[-1].backward()
        optimiser.step()
    assert losses[-1] < losses[0] - 0.1


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda _: build_kernel(ll.Circuit(2).encode().mesh(), [1, 1]),
            ValueError,
            "a phase straight after a Fock input",
        ),
        (
            lambda _: build_kernel(ll.Circuit(3).bs(0).ps(2, ll.Feature(0)), [1, 0, 0]),
            ValueError,
            "no light reaches",
        ),
        (
            lambda _: build_kernel(ll.Circuit(2).mesh(), [1, 1]),
            ValueError,
            "can affect the kernel: it has none",
        ),
        (
            lambda _: build_kernel(build_encoding_circuit(2).input_block(), [1, 1]),
            ValueError,
            "no input blocks or measurements",
        ),
        (
            lambda _: build_kernel(build_encoding_circuit(2).pool(), [1, 1]),
            ValueError,
            "no input blocks or measurements",
        ),
        (
            lambda _: build_kernel(build_encoding_circuit(41), [1] * 41),
            ValueError,
            "state needs a permanent of",
        ),
        (
            lambda _: build_kernel(build_encoding_circuit(2), [1, 1], shots=0),
            ValueError,
            "shots must be between 1",
        ),
        (
            lambda _: build_kernel(build_encoding_circuit(2), [1, 1], generator=torch.Generator()),
            ValueError,
            "generator needs shots",
        ),
        (
            lambda kernel: kernel(sample_points(2), sample_points(2, 3)),
            ValueError,
            r"Y must be shaped \(..., 4\), got \(2, 3\)",
        ),
        (lambda kernel: setattr(kernel, "shots", 0), ValueError, "shots must be between 1"),
        (lambda kernel: kernel([[0.0] * 4]), TypeError, "X must be a tensor"),
        (lambda kernel: kernel(torch.zeros(400_000, 4)), MemoryError, "400,000 by 400,000 points"),
        (lambda _: ll.nearest_psd(torch.ones(2, 3)), ValueError, r"K must be shaped \(..., N, N\)"),
        (lambda _: ll.nearest_psd([[1j]]), TypeError, "K must be real"),
        (
            lambda _: ll.kernel_alignment_loss(torch.eye(2), [0]),
            ValueError,
            r"labels must be shaped \(2,\)",
        ),
        (
            lambda _: ll.kernel_alignment_loss(torch.eye(2), [0.5, 1]),
            TypeError,
            "labels must be integers",
        ),
    ],
)
def test_errors_name_the_argument(kernel, call, error, message):
    with pytest.raises(error, match=message):
        call(kernel)
