"""Superpositions, amplitude encoding, qubits and per-sample blocks."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import assert_close, build_encoding_circuit, sample_unitary

import lightloom as ll


def test_a_superposition_in_the_collision_free_space():
    state = ll.Superposition({(1, 1, 0): 1, (1, 0, 1): 1})
    layer = ll.PhotonicLayer(ll.Circuit(3).bs(0, math.pi / 3), state, ll.CollisionFree()).double()
    values, success = layer.run()
    assert_close(values, [0.2, 0.6, 0.2])
    assert_close(success, 0.625)


@pytest.mark.parametrize("shots", [3, 100_000])
def test_a_sampled_superposition_interferes(shots):
    state = ll.Superposition({(1, 0): 1, (0, 1): 1})
    layer = ll.PhotonicLayer(ll.Circuit(2).bs(0, convention="h"), state, shots=shots)
    assert layer().tolist() == [1, 0]


@given(mode_count=st.integers(1, 5), photon_count=st.integers(0, 4), row_count=st.integers(1, 9))
def test_amplitude_encoding_is_linear_in_the_basis_states(mode_count, photon_count, row_count):
    unitary = sample_unitary(mode_count)
    basis = ll.fock_states(mode_count, photon_count)
    layer = ll.PhotonicLayer(
        ll.Circuit(mode_count).block(unitary), ll.AmplitudeEncoding(photon_count), ll.Amplitudes()
    )
    vectors = torch.randn(row_count, len(basis), dtype=torch.complex128)
    matrix = torch.stack([ll.amplitudes(unitary, state) for state in basis])
    assert_close(layer(vectors), vectors / vectors.norm(dim=1, keepdim=True) @ matrix)
    assert layer.in_amplitudes == len(basis)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_superpositions_of_many_photons_are_stable(dtype):
    terms = {(60, 60): 0.6, (120, 0): 0.8j}
    layer = ll.PhotonicLayer(
        ll.Circuit(2).block(sample_unitary(2)),
        ll.Superposition(terms),
        ll.Amplitudes(),
        dtype=dtype,
    )
    expected = sum(
        amplitude * ll.amplitudes(sample_unitary(2), state) for state, amplitude in terms.items()
    )
    assert_close(layer(), expected, 1e-12 if dtype == torch.float64 else 1e-5)


def test_all_inputs_at_once_broadcast_and_are_differentiable():
    circuit = ll.Circuit(3).encode().input_block(2, 1).mesh()
    layer = ll.PhotonicLayer(
        circuit.then(ll.Circuit(3).input_block().inverse()), ll.AmplitudeEncoding(2)
    ).double()
    x = torch.rand(2, 1, 3, dtype=torch.float64)
    vectors = torch.randn(4, 6, dtype=torch.complex128)
    inputs = [
        tensor.requires_grad_() for tensor in (x, vectors, sample_unitary(2), sample_unitary(3))
    ]

    def compute_values(x, vectors, *blocks):
        return layer(x, amplitudes=vectors, blocks=blocks)

    bound = layer.bound_circuit(x[1, 0], blocks=inputs[2:])
    assert_close(bound.unitary(), layer.unitary(x[1, 0], blocks=inputs[2:]))
    assert_close(
        bound.unitary(), sample_unitary(3).mH @ ll.Circuit.from_gates(3, bound.gates[:-1]).unitary()
    )
    assert_close(
        compute_values(*inputs)[1], ll.PhotonicLayer(bound, ll.AmplitudeEncoding(2))(vectors)
    )
    assert torch.autograd.gradcheck(compute_values, inputs, fast_mode=True)


def test_a_post_selected_cnot_on_dual_rail_qubits():
    one_third_angle = 2 * math.acos(3**-0.5)
    controlled_sign = (
        ll.Circuit(6)
        .permute([0, 2, 4, 3, 1, 5])
        .bs(0, one_third_angle)
        .bs(2, one_third_angle)
        .bs(4, one_third_angle)
        .permute([0, 4, 1, 3, 2, 5])
    )
    circuit = ll.Circuit(6).bs(2, convention="h").then(controlled_sign).bs(2, convention="h")
    basis = [[*state, 0, 0] for state in ll.dual_rail_states(2).tolist()]
    assert basis[2] == [*ll.dual_rail("10"), 0, 0] == [0, 1, 1, 0, 0, 0]
    layer = ll.PhotonicLayer(
        circuit, ll.AmplitudeEncoding(basis), ll.DualRail(), heralds={4: 0, 5: 0}
    )
    values, success = layer.run(torch.eye(4, dtype=torch.float64))
    assert_close(values, np.eye(4)[[0, 1, 3, 2]])
    assert_close(success, np.full(4, 1 / 9))


def test_heralded_amplitudes_are_a_branch_of_a_partial_measurement():
    circuit = ll.Circuit(4).block(sample_unitary(4))
    state = [1, 2, 0, 0]
    unselected = ll.PhotonicLayer(circuit, state, ll.Amplitudes()).double()
    branches = ll.partial_measurement(unselected(), unselected.outcomes, [3, 1])
    assert_close(sum(branch.probability for branch in branches), 1)
    for counts, probability, amplitudes, states in branches:
        heralded = unselected.variant(heralds={3: counts[0], 1: counts[1]})
        assert_close(heralded(), amplitudes)
        assert_close(heralded.run()[1], probability)
        assert_close(heralded.outcomes, states)


@pytest.mark.parametrize(
    "matrix",
    [
        torch.zeros(3, 3),
        torch.eye(3) / 2,
        0.1 * torch.arange(9.0).view(3, 3) / 1.5,
        0.9 * sample_unitary(3) * torch.tensor([1, 0.5, 0.2]),
    ],
)
def test_dilation(matrix):
    matrix = matrix.to(torch.promote_types(matrix.dtype, torch.float64)).requires_grad_()
    unitary = ll.dilate(matrix)
    assert_close(unitary.mH @ unitary, np.eye(6))
    assert_close(unitary[:3, :3], matrix)
    assert torch.autograd.gradcheck(ll.dilate, matrix)
    assert_close(ll.dilate(sample_unitary(3))[:3, 3:], np.zeros((3, 3)), 1e-7)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: ll.Superposition({(1, 0): 0}), ValueError, "not all zero"),
        (lambda: ll.Superposition({(1, 0): 1, (1,): 1}), ValueError, "must each hold 2"),
        (lambda: ll.AmplitudeEncoding([[1, 0], [1, 0]]), ValueError, "basis must all be different"),
        (
            lambda: ll.PhotonicLayer(build_encoding_circuit(3), ll.Superposition({(1, 0): 1})),
            ValueError,
            "must each hold 3",
        ),
        (
            lambda: ll.PhotonicLayer(ll.Circuit(32), ll.AmplitudeEncoding(16)),
            MemoryError,
            "1,503,232,609,098",
        ),
        (
            lambda: ll.PhotonicLayer(ll.Circuit(2), ll.AmplitudeEncoding(1))(torch.ones(3)),
            ValueError,
            r"amplitudes .*\(..., 2\)",
        ),
        (
            lambda: ll.PhotonicLayer(ll.Circuit(2), ll.AmplitudeEncoding(1))(torch.eye(3)[:, :2]),
            ValueError,
            r"sample \(2,\)",
        ),
        (
            lambda: ll.PhotonicLayer(ll.Circuit(2), [1, 0])(amplitudes=torch.ones(2)),
            ValueError,
            "only for a layer",
        ),
        (
            lambda: ll.PhotonicLayer(ll.Circuit(2).input_block(), [1, 0])(),
            ValueError,
            "blocks must be 1",
        ),
        (
            lambda: ll.PhotonicLayer(ll.Circuit(2).input_block(), [1, 0])(torch.ones(2, 2)),
            ValueError,
            "must be unitary",
        ),
        (lambda: ll.dilate(2 * torch.eye(2)), ValueError, "spectral norm of at most 1"),
        (lambda: ll.dual_rail("012"), TypeError, r"bits\[2\]"),
    ],
)
def test_errors_name_the_argument(build, error, message):
    with pytest.raises(error, match=message):
        build()
