"""The values and gradients of Triton's kernels match those of the CPU's."""

import copy

import pytest
import torch
from goodness_of_fit import assert_fits
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from oracles import TOLERANCE, assert_close, circuits, sample_unitary, states

import lightloom as ll
from lightloom.backends.cpu.sampling.random import unrank_states
from lightloom.backends.fidelities import Fidelities
from lightloom.backends.fock_index import FockIndex
from lightloom.fock import selected
from lightloom.fock.sampling import sample_columns

pytest.importorskip("triton")
import emulation

from lightloom.backends.cuda import gate_tables, glynn
from lightloom.backends.cuda.slos import expansion, plan, transitions

COMPLEX = torch.complex128
TERMS = {(1, 1, 0, 0): 1, (0, 0, 2, 0): 0.5j, (1, 0, 0, 1): -0.7}


def build_shallow_circuit(mode_count):
    """A circuit with few gate layers, since each is slow in the interpreter."""
    return (
        ll.Circuit(mode_count)
        .block(sample_unitary(mode_count))
        .encode()
        .bs(0, ll.Weight())
        .block(sample_unitary(mode_count, 1))
    )


def compute_values_and_gradients(function, inputs, device):
    function = (
        copy.deepcopy(function).to(device) if isinstance(function, torch.nn.Module) else function
    )
    tensors = [tensor.detach().to(device).requires_grad_() for tensor in inputs]
    values = function(*tensors)
    direction = torch.randn(
        values.shape, dtype=values.dtype, generator=torch.Generator().manual_seed(1)
    )
    leaves = [*tensors, *getattr(function, "parameters", list)()]
    gradients = torch.autograd.grad(values, leaves, direction.to(device), materialize_grads=True)
    assert values.device.type == torch.device(device).type
    return [tensor.detach().cpu() for tensor in (values, *gradients)]


@pytest.fixture
def assert_backends_agree(run_on_triton):
    def check(function, *inputs):
        actual = run_on_triton(
            lambda device: compute_values_and_gradients(function, inputs, device)
        )
        for value, expected in zip(
            actual, compute_values_and_gradients(function, inputs, "cpu"), strict=True
        ):
            size = max(1, expected.abs().max()) if expected.numel() else 1
            torch.testing.assert_close(
                value, expected, rtol=0, atol=float(3 * size * TOLERANCE[value.real.dtype])
            )

    return check


def sample_features(*shape, dtype=torch.float64):
    return 3 * torch.randn(shape, dtype=dtype)


@settings(
    max_examples=4,
    phases=[Phase.generate],
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(circuit=circuits(max_modes=4), data=st.data())
def test_any_circuit(assert_backends_agree, circuit, data):
    state = data.draw(states(circuit.modes, max_photons=3, min_photons=1))
    assert_backends_agree(
        ll.PhotonicLayer(circuit, state, ll.Amplitudes()).double(),
        sample_features(1, circuit.features),
    )


@pytest.mark.parametrize(
    ("state", "readout", "shape", "dtype"),
    [
        ([1, 0, 1, 1, 0], ll.Probabilities(), (1, 2), torch.float32),
        ([2, 0, 3], ll.Probabilities(), (), torch.float64),
        ([1, 2, 0], ll.Amplitudes(), (9,), torch.float32),
        ([1, 0, 1, 1, 0], ll.CollisionFree(), (2,), torch.float32),
        ([1, 1, 1], ll.CollisionFree(), (1,), torch.float64),
        ([1, 0] * 5, ll.Probabilities(), (1,), torch.float32),
        ([13, 11], ll.Probabilities(), (1,), torch.float32),
        ([1, 0, 3], ll.MeanCounts(), (1,), torch.float32),
        ([1, 1, 0], ll.Correlations(), (2,), torch.float64),
    ],
    ids=str,
)
def test_readouts(assert_backends_agree, state, readout, shape, dtype):
    assert_backends_agree(
        ll.PhotonicLayer(build_shallow_circuit(len(state)), state, readout, dtype=dtype),
        sample_features(*shape, len(state), dtype=dtype),
    )


@pytest.mark.parametrize("programs", [2, 4096])
def test_folds_and_shared_angles(assert_backends_agree, monkeypatch, programs):
    monkeypatch.setattr(gate_tables, "TARGET_PROGRAM_COUNT", programs)
    shared = ll.Weight()
    circuit = ll.Circuit(3).mesh(depth=2).encode().mesh(depth=3)
    circuit = (
        circuit.ps(0, ll.Feature(1))
        .ps(1, ll.Feature(1, -2))
        .bs(1, shared)
        .ps(0, shared)
        .bs(0, ll.Feature(0))
    )
    assert_backends_agree(ll.PhotonicLayer(circuit, [1, 0, 1]).double(), sample_features(3, 3))


@pytest.mark.parametrize("programs", [1, 4096])
def test_more_columns_than_a_program_holds(assert_backends_agree, monkeypatch, programs):
    monkeypatch.setattr(gate_tables, "TARGET_PROGRAM_COUNT", programs)
    circuit = (
        ll.Circuit(9)
        .bs(7, ll.Weight())
        .ps(8, ll.Feature(0))
        .block(sample_unitary(9))
        .bs(7, ll.Weight())
    )
    assert_backends_agree(
        ll.PhotonicLayer(circuit, [1] * 8 + [2], ll.MeanCounts()).double(), sample_features(1, 1)
    )


def test_a_wide_circuit(assert_backends_agree):
    circuit = (
        ll.Circuit(70)
        .bs(0, ll.Weight())
        .ps(1, ll.Feature(0))
        .permute([69, *range(1, 69), 0])
        .bs(68, ll.Feature(1))
    )
    assert_backends_agree(
        ll.PhotonicLayer(
            circuit.block(sample_unitary(3), 67), [1, 1] + [0] * 68, ll.MeanCounts()
        ).double(),
        sample_features(1, 2),
    )


@pytest.mark.parametrize(
    ("function", "batch_size"), [(ll.probabilities, 33), (ll.amplitudes, 2), (ll.mean_counts, 2)]
)
def test_functions_of_a_matrix(assert_backends_agree, function, batch_size):
    assert_backends_agree(
        lambda U: function(U.mH, [1, 0, 2, 1]),
        torch.randn(batch_size, 4, 4, dtype=torch.complex64) / 2,
    )


def test_a_matrix_can_be_changed_in_place(assert_backends_agree):
    layer = ll.PhotonicLayer(build_shallow_circuit(2), [1, 1]).double()
    assert_backends_agree(lambda x: layer.to(x.device).unitary(x).mul_(2), sample_features(1, 2))


@pytest.mark.parametrize("options", [{"readout": ll.CollisionFree()}, {"heralds": {0: 1}}], ids=str)
def test_a_success_probability_below_the_range_of_float32(assert_backends_agree, options):
    circuit = ll.Circuit(4).bs(0, 1e-15).bs(1, ll.Feature(0)).bs(2, ll.Weight(1.0))
    assert_backends_agree(ll.PhotonicLayer(circuit, [3, 0, 0, 0], **options), torch.ones(2, 1))


@pytest.mark.parametrize("algorithm", [selected._Projection, selected._MeetInTheMiddle])
def test_laplace_expansions_of_heralded_outcomes(assert_backends_agree, monkeypatch, algorithm):
    monkeypatch.setattr(selected, "_list_algorithms", lambda task: [algorithm(task)])
    layer = ll.PhotonicLayer(build_shallow_circuit(4), [1, 1, 1, 0], heralds={0: 1, 1: 1})
    assert_backends_agree(layer.double(), sample_features(2, 4))


def test_input_blocks(assert_backends_agree):
    layer = ll.PhotonicLayer(ll.Circuit(3).bs(0).input_block(2, 1).bs(0), [1, 1, 0]).double()
    assert_backends_agree(
        lambda blocks: layer.to(blocks.device)(blocks),
        torch.stack([sample_unitary(2), sample_unitary(2, 1)]),
    )


def test_empty_inputs(assert_backends_agree):
    layer = ll.PhotonicLayer(build_shallow_circuit(3), [1, 1, 0]).double()
    assert_backends_agree(
        lambda U, x: ll.amplitudes(U, [0, 0, 0]) + layer.to(x.device)(x).sum(),
        sample_unitary(3),
        sample_features(2, 0, 3),
    )


@pytest.mark.parametrize(
    "options",
    [
        {"state": ll.Superposition(TERMS)},
        {"state": ll.Superposition(TERMS | {(0, 0, 0, 0): 1}), "readout": ll.Amplitudes()},
        {"state": [1, 0, 1, 0], "noise": ll.Noise(indistinguishability=0.7, transmittance=0.8)},
    ],
    ids=["superposed", "with the vacuum", "noisy"],
)
def test_expansions(assert_backends_agree, options):
    assert_backends_agree(
        ll.PhotonicLayer(build_shallow_circuit(4), **options).double(), sample_features(1, 4)
    )


def test_amplitude_encoding(assert_backends_agree):
    block_circuit = ll.Circuit(3).block(sample_unitary(3))
    layer = ll.PhotonicLayer(block_circuit, ll.AmplitudeEncoding(2)).double()
    assert_backends_agree(layer, torch.randn(9, 6, dtype=COMPLEX))


@pytest.mark.parametrize(
    "options",
    [
        {"state": [1, 0, 2, 0]},
        {"state": [1, 1, 1, 0], "readout": ll.CollisionFree()},
        {"state": ll.Superposition(TERMS)},
    ],
    ids=["all", "collision-free", "superposed"],
)
def test_windowed_tables_and_chunks(assert_backends_agree, monkeypatch, options):
    """Tables in windows, many parts that each take several blocks, and one sample in a chunk."""
    for module, name, value in [
        (transitions, "MAX_CACHED_ENTRIES", 30),
        (transitions, "WINDOW_ENTRIES", 8 * 9),
        (plan, "TARGET_PROGRAM_COUNT", 2),
        (plan, "MAX_FUSED_BLOCKS", 1),
        (expansion, "CHUNK_BYTES", 1),
    ]:
        monkeypatch.setattr(module, name, value)
    monkeypatch.setitem(plan.FORWARD_TILES, 1, plan.TileShape(8, 1))
    monkeypatch.setitem(plan.BACKWARD_TILES, 1, plan.TileShape(4, 1))
    circuit = ll.Circuit(4).block(sample_unitary(4, 7)).encode().block(sample_unitary(4, 8))
    layer = ll.PhotonicLayer(circuit, **options).double()
    assert_backends_agree(layer, sample_features(1 + ("readout" in options), 4))


@pytest.mark.parametrize(
    "fock_index", [FockIndex(1), FockIndex(5), FockIndex(6, collision_free=True)], ids=str
)
def test_tables_match_the_fock_index(run_on_triton, fock_index):
    shape = transitions.TableLayout(fock_index, 4)
    table, norms, *_ = run_on_triton(
        lambda device: next(
            transitions.TransitionTables(shape, True, device, torch.float64).iterate_windows(0, 0)
        )
    )
    levels = fock_index.build_levels(4)
    assert_close(norms.cpu(), levels[-1].norms)
    for start, level in zip(shape.starts[:, 1], levels[1:], strict=False):
        expected_indices = level.child_indices.T.ravel().tolist()
        assert table[start : start + level.child_indices.size].tolist() == expected_indices


def test_tables_reach_past_32_bits(run_on_triton, monkeypatch):
    monkeypatch.setattr(transitions, "MAX_CACHED_ENTRIES", 0)
    shape = transitions.TableLayout(FockIndex(26), 13)
    size = 100
    start = shape.state_counts[12] - 10**6

    def tabulate_children(device):
        table, norms = (
            torch.empty(26, size, dtype=dtype, device=device)
            for dtype in (shape.dtype, torch.float32)
        )
        window = transitions.Window(table, norms, start, start + size)
        return (
            transitions.TransitionTables(shape, True, device, torch.float32)
            .fill_window(window, 12, transitions.CHILDREN)
            .table
        )

    child_indices = run_on_triton(tabulate_children).cpu()
    parents = unrank_states(torch.arange(start, start + size), 26, 12)
    assert child_indices.max() > 2**32
    assert torch.equal(
        unrank_states(child_indices.ravel(), 26, 13),
        (parents + torch.eye(26).long()[:, None]).flatten(0, 1),
    )


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU replaces the interpreter")
def test_a_missing_barrier_is_detected(monkeypatch):
    monkeypatch.setattr(emulation.MemoryChecker, "record_barrier", lambda checker: None)
    with emulation.interpret_kernels(), pytest.raises(Exception, match="a race"):
        ll.probabilities(sample_unitary(2), [1, 1])


@pytest.mark.parametrize(
    ("shape", "dtype", "repeats"),
    [
        ((1, 1), COMPLEX, {}),
        ((3, 3, 4, 4), torch.complex64, {}),
        ((2, 7, 7), torch.float64, {}),
        ((11, 11), COMPLEX, {}),
        ((2, 3, 3), COMPLEX, {"rows": [2, 0, 3], "columns": [1, 2, 2]}),
    ],
)
def test_permanents(assert_backends_agree, monkeypatch, shape, dtype, repeats):
    monkeypatch.setattr(glynn, "MAX_COLUMN_SUMS", 200)
    assert_backends_agree(lambda A: ll.permanent(A, **repeats), torch.randn(shape, dtype=dtype))


def test_permanents_whose_factors_vanish_or_differ_in_scale(assert_backends_agree):
    unbalanced = (
        torch.randn(4, 4)
        * torch.tensor([1e-15, 1, 1e15, 1])
        * torch.tensor([[1e12], [1], [1], [1e-12]])
    )
    assert_backends_agree(
        ll.permanent,
        torch.stack([torch.ones(4, 4), torch.eye(4), torch.ones(4, 4).triu(1), torch.zeros(4, 4)]),
    )
    assert_backends_agree(ll.permanent, unbalanced)


@pytest.mark.parametrize(
    ("state", "counts", "dtype"),
    [
        ([1, 1, 1, 0, 1, 1], (2, 3), torch.float32),
        ([0, 1, 0], (5,), torch.float64),
        ([2, 0, 1], (5,), torch.float64),
        ([2, 1, 2], (4, 3), torch.float32),
    ],
)
def test_fidelities(assert_backends_agree, monkeypatch, state, counts, dtype):
    monkeypatch.setattr(glynn, "MAX_COLUMN_SUMS", 150)
    kernel = ll.FidelityKernel(
        ll.Circuit(len(state)).block(sample_unitary(len(state))).encode(), state, dtype=dtype
    )
    assert_backends_agree(
        kernel, *(sample_features(count, len(state), dtype=dtype) / 6 for count in counts)
    )


def test_a_gram_matrix_of_many_tiles_is_exactly_symmetric(run_on_triton):
    x = torch.view_as_real(torch.stack([sample_unitary(3, seed)[:, :2] for seed in range(37)]))
    matrix = run_on_triton(lambda device: Fidelities(3, (1, 1))(x.to(device), None)).cpu()
    assert_close(matrix, Fidelities(3, (1, 1))(x, None))
    assert torch.equal(matrix, matrix.T)


def test_transforms_and_second_derivatives(run_on_triton):
    layer = ll.PhotonicLayer(ll.Circuit(2).bs(0).encode().bs(0), [1, 1]).double()
    x = sample_features(2, 2)

    def compute_derivatives(device):
        first = copy.deepcopy(layer).to(device)
        gradient = torch.func.grad(lambda row: first(row)[0])
        return torch.func.vmap(gradient)(x.to(device)), torch.func.jacrev(gradient)(x[0].to(device))

    torch.testing.assert_close(
        run_on_triton(compute_derivatives), compute_derivatives("cpu"), check_device=False
    )


@pytest.mark.parametrize("state", [[1, 1, 0, 1], [2, 0, 1]])
def test_shots_fit_the_exact_distribution(run_on_triton, monkeypatch, state):
    # In the interpreter, a large tile takes as long as a small one.
    monkeypatch.setitem(glynn._TILES, 32, (1024, 2, 2))
    monkeypatch.setattr(glynn, "_build_terms", glynn.GlynnTerms)
    U = sample_unitary(len(state))
    photons = torch.tensor([state, [0] * len(state)]).repeat(4000, 1)

    def sample_shots(device):
        public_samples = ll.sample(U.to(device), state, 4000)
        return public_samples, sample_columns(U[None].to(device), photons, 8000, None)[0]

    enumerated, sequential = run_on_triton(sample_shots)
    assert not sequential[1::2].any()
    for counts in (enumerated, sequential[::2]):
        assert_fits(counts, ll.fock_states(len(state), sum(state)), ll.probabilities(U, state))


def test_a_seed_fixes_the_shots_of_each_matrix(run_on_triton):
    U = torch.stack([sample_unitary(30), torch.eye(30).roll(1, 0)])
    state = [1, 0, 1] * 2 + [0] * 24

    def sample_twice(device):
        return [ll.sample(U.to(device), state, 3, torch.Generator().manual_seed(5)) for _ in "12"]

    first, second = run_on_triton(sample_twice)
    assert torch.equal(first, second)
    assert first[1].tolist() == [[0, *state[:-1]]] * 3
