import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import assert_close, build_perceval_circuit, circuits, sample_unitary

import lightloom as ll
from lightloom.optics.gates import InputBlock


def compute_reference_unitary(circuit, weights, features):
    """Compute the matrix with Perceval. `weights` maps each `Weight` to its value."""
    bound = circuit.bind([weights[weight] for weight in circuit.weights], features)
    return np.array(build_perceval_circuit(bound).compute_unitary())


def sample_weight_values(*subcircuits):
    return {
        weight: 6 * torch.rand(()).item()
        for subcircuit in subcircuits
        for weight in subcircuit.weights
    }


@given(circuits(4), circuits(4), st.booleans(), st.data())
def test_composition_is_the_matrix_product(circuit_a, circuit_b, share, data):
    second, first = sorted([circuit_a, circuit_b], key=lambda circuit: circuit.modes)
    mode = data.draw(st.integers(0, first.modes - second.modes))
    weights = sample_weight_values(circuit_a, circuit_b)
    x = torch.randn(200).tolist()
    start = 0 if share else first.features
    embedded = np.eye(first.modes, dtype=complex)
    span = slice(mode, mode + second.modes)
    embedded[span, span] = compute_reference_unitary(
        second, weights, x[start : start + second.features]
    )
    composed = first.then(second, mode, share_inputs=share)
    assert composed.features == max(first.features, start + second.features)
    assert_close(
        compute_reference_unitary(composed, weights, x[: composed.features]),
        embedded @ compute_reference_unitary(first, weights, x[: first.features]),
    )


def test_rshift_shares_weights_and_offsets_features():
    subcircuit = ll.Circuit(3).mesh().encode()
    twice = subcircuit >> subcircuit
    assert (twice.weights, twice.features) == (subcircuit.weights, 6)
    assert twice.gates[-3:] == subcircuit.encode().gates[-3:]


def test_composition_offsets_nested_branches():
    def build_circuit(empty, mode, feature):
        inner = empty.measure(
            [mode], {2: empty.ps(mode + 2, ll.Feature(feature, 3))}, empty.inject(mode)
        )
        return empty.measure([mode + 1], {1: inner}, empty.bs(mode), record=True)

    first = ll.Circuit(5).encode([0, 1])
    expected_gates = first.gates + build_circuit(ll.Circuit(5), 2, 2).gates
    assert first.then(build_circuit(ll.Circuit(3), 0, 0), 2).gates == expected_gates


def test_input_blocks_are_renumbered_or_shared():
    first = ll.Circuit(4).input_block(2)
    second = ll.Circuit(3).input_block(2).input_block(3)
    assert first.then(second, 1).gates[1:] == (InputBlock(1, 2, 1), InputBlock(1, 3, 2))
    assert first.then(second, 1, share_inputs=True).gates[1:] == (
        InputBlock(1, 2, 0),
        InputBlock(1, 3, 1),
    )


@given(circuits(4))
def test_the_inverse_is_the_conjugate_transpose(circuit):
    weights = sample_weight_values(circuit)
    x = torch.randn(circuit.features).tolist()
    inverse = circuit.inverse()
    expected = compute_reference_unitary(circuit, weights, x)
    assert set(inverse.weights) == set(circuit.weights)
    assert_close(compute_reference_unitary(inverse, weights, x), expected.conj().T)
    assert_close(compute_reference_unitary(inverse.inverse(), weights, x), expected)


@pytest.mark.parametrize("convention", ["rx", "ry", "h"])
def test_a_splitter_with_general_phases_is_inverted(convention):
    circuit = ll.Circuit(2).ps(0, 0.3).ps(1, 1.1).bs(0, 0.7, convention).ps(0, -0.4).ps(1, 2.0)
    assert_close(circuit.inverse().unitary() @ circuit.unitary(), np.eye(2))


def test_a_layer_of_a_circuit_and_its_inverse_is_the_identity_with_no_gradient():
    circuit = (
        ll.Circuit(3)
        .mesh(cell=("bs", "ps", "ry", "ps2", "h"))
        .encode()
        .permute([1, 2, 0])
        .block(sample_unitary(3))
    )
    layer = ll.PhotonicLayer(circuit.then(circuit.inverse(), share_inputs=True), [1, 0, 1]).double()
    x = torch.randn(4, 3, dtype=torch.float64, requires_grad=True)
    unitary = layer.unitary(x)
    assert_close(unitary, np.broadcast_to(np.eye(3), (4, 3, 3)))
    for gradient in torch.autograd.grad(
        (unitary * torch.randn_like(unitary)).real.sum(), [layer.weights, x]
    ):
        assert_close(gradient, torch.zeros_like(gradient))


def test_the_inverse_takes_the_adjoint_of_the_same_input_blocks():
    circuit = ll.Circuit(3).input_block(2).input_block()
    assert circuit.inverse().gates == (
        InputBlock(0, 3, 1, adjoint=True),
        InputBlock(0, 2, 0, adjoint=True),
    )
    assert circuit.inverse().input_blocks == (2, 3)
    assert circuit.inverse().inverse().gates == circuit.gates


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda c: c.then(ll.Circuit(4)), ValueError, "other must have at most 3 modes, got 4"),
        (lambda c: c.then(ll.Circuit(2), 2), ValueError, "mode .* between 0 and 1, got 2"),
        (lambda c: c.then(np.eye(3)), TypeError, "other must be a Circuit"),
        (lambda c: c >> 1, TypeError, "unsupported operand"),
        (
            lambda c: c.input_block(2).then(c.input_block(), share_inputs=True),
            ValueError,
            "block 0 .* got 2 and 3",
        ),
        (lambda c: c.bs(0).measure([0]).inverse(), ValueError, "gate 1 measures"),
        (lambda c: c.inject(0).inverse(), ValueError, "gate 0 injects"),
    ],
)
def test_invalid_arguments(build, error, message):
    with pytest.raises(error, match=message):
        build(ll.Circuit(3))
