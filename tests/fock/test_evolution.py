import math
from fractions import Fraction

import numpy as np
import pytest
import thewalrus
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import (
    TOLERANCE,
    assert_close,
    compute_amplitude,
    enumerate_states,
    sample_unitary,
    states,
)

import lightloom as ll

FUNCTIONS = [ll.amplitudes, ll.probabilities, ll.mean_counts]


@pytest.mark.parametrize("mode_count", [1, 2, 3, 5])
@pytest.mark.parametrize("photon_count", [0, 1, 3, 5])
def test_outcomes_are_in_descending_order(mode_count, photon_count):
    expected = enumerate_states(mode_count, photon_count)
    assert list(map(tuple, ll.fock_states(mode_count, photon_count).tolist())) == expected
    collision_free = ll.fock_states(mode_count, photon_count, collision_free=True)
    assert list(map(tuple, collision_free.tolist())) == [
        state for state in expected if max(state) < 2
    ]


@given(st.integers(1, 5).flatmap(states), st.integers(0, 99))
def test_functions_match_the_definition(state, seed):
    unitary = sample_unitary(len(state), seed)
    outcomes = enumerate_states(len(state), sum(state))
    expected = np.array([compute_amplitude(unitary, state, outcome) for outcome in outcomes])
    assert_close(ll.amplitudes(unitary, state), expected)
    assert_close(ll.probabilities(unitary, state), abs(expected) ** 2)
    assert_close(ll.mean_counts(unitary, state), abs(expected) ** 2 @ np.array(outcomes))


@pytest.mark.parametrize(
    "state", [[1, 0] * 8, [3, 0, 2, 1] + [0] * 11 + [1, 1], [1] * 3 + [0] * 97]
)
def test_large_spaces_match_the_walrus(state):
    unitary = sample_unitary(len(state))
    outcomes = ll.fock_states(len(state), sum(state))
    indices = [0, len(outcomes) - 1, *np.random.default_rng(0).integers(len(outcomes), size=60)]
    expected = [
        compute_amplitude(unitary, state, outcomes[index].tolist(), thewalrus.perm)
        for index in indices
    ]
    assert_close(ll.amplitudes(unitary, state)[indices], expected)
    assert_close(ll.probabilities(unitary, state).sum(), 1)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("state", [(180, 0), (35, 0), (10, 10), (90, 90), (150, 30), (1000, 0)])
def test_many_photons_on_a_balanced_splitter(state, dtype):
    a, b = state
    n = a + b

    def compute_probability(k):
        coefficient = sum(
            (-1) ** i * math.comb(b, i) * math.comb(a, k - i) for i in range(min(b, k) + 1)
        )
        return float(Fraction(coefficient**2 * math.comb(n, a), math.comb(n, k) * 2**n))

    layer = ll.PhotonicLayer(ll.Circuit(2).bs(0, ll.Weight(math.pi / 2)), state, dtype=dtype)
    values = layer()
    assert values.dtype == dtype
    assert_close(values, [compute_probability(k) for k in range(n, -1, -1)], TOLERANCE[dtype])
    (values @ layer.outcomes[:, 0].to(dtype)).backward()
    assert_close(layer.weights.grad / n, [(b - a) / (2 * n)], 10 * TOLERANCE[dtype])


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("state", [[1, 0, 2], [0, 0, 0]])
def test_derivatives(function, state):
    matrices = torch.randn(2, 3, 3, dtype=torch.complex128, requires_grad=True)
    assert torch.autograd.gradcheck(lambda U: function(U, state), matrices, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(lambda U: function(U, state), matrices, fast_mode=True)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_any_batch_shape_layout_and_container(function):
    state = [1, 1, 0]
    unitary = sample_unitary(3)
    expected = function(unitary, state)
    assert_close(function(unitary.expand(2, 4, 3, 3), state), expected.expand(2, 4, -1))
    assert_close(function(unitary.mH.contiguous().mH, torch.tensor(state)), expected)
    assert_close(function(unitary.numpy(), np.array(state)), expected)
    assert_close(function(unitary.tolist(), tuple(state)), expected)
    assert_close(
        torch.vmap(lambda U: function(U, state))(unitary.expand(2, 3, 3)), expected.expand(2, -1)
    )
    assert function(unitary.expand(0, 3, 3), state).shape == (0, len(expected))
    assert function(torch.eye(3), state).real.dtype == torch.float32


@pytest.mark.parametrize("function", FUNCTIONS)
def test_compiles_as_one_graph(function):
    compiled = torch.compile(
        lambda U, state: function(U, state).abs().square().sum(),
        fullgraph=True,
        backend="aot_eager",
    )
    for state in [(1, 1, 0), (0, 2, 1)]:
        unitary = sample_unitary(3).requires_grad_()
        expected = torch.autograd.grad(function(unitary, state).abs().square().sum(), unitary)[0]
        assert_close(
            torch.autograd.grad(compiled(unitary, state), unitary)[0].resolve_conj(),
            expected.resolve_conj(),
        )


@pytest.mark.parametrize(
    ("matrix", "state", "error", "message"),
    [
        (torch.ones(2, 3), [1, 0], ValueError, r"U must be shaped \(..., m, m\), got \(2, 3\)"),
        ("identity", [1], TypeError, "U must be"),
        (
            torch.eye(2),
            [1, 0, 0],
            ValueError,
            "state must hold a photon count for each of the 2 modes",
        ),
        (torch.eye(2), [1, -1], ValueError, r"state\[1\] must be at least 0, got -1"),
        (torch.eye(2), [0.5, 1], TypeError, r"state\[0\] must be an integer"),
        (torch.eye(2), 2, TypeError, "state must be a sequence"),
        (torch.eye(2), [1001, 0], ValueError, "state has 1,001 photons"),
        (torch.eye(32), [1, 0] * 16, MemoryError, "1,503,232,609,098 outcomes.* GB.*mean_counts"),
    ],
)
def test_errors_name_the_argument(matrix, state, error, message):
    with pytest.raises(error, match=message):
        ll.probabilities(matrix, state)


def test_an_enumeration_that_exceeds_memory_is_refused():
    with pytest.raises(MemoryError, match="1,503,232,609,098 outcomes"):
        ll.fock_states(32, 16)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_a_superposition_of_any_scale_is_normalised(scale):
    superposition = ll.Superposition({(1, 0): 3 * scale, (0, 1): 4j * scale})
    assert_close(superposition.amplitudes, [0.6, 0.8j])
