import math

import numpy as np
import pytest
import scipy.linalg
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import assert_close, build_perceval_circuit, sample_unitary

import lightloom as ll
from lightloom.optics.gates import PhaseShifter

for_each_shape = pytest.mark.parametrize("shape", ["rectangular", "triangular"])


def recompose_with_perceval(unitary, shape):
    return np.array(build_perceval_circuit(ll.decompose(unitary, shape)).compute_unitary())


@for_each_shape
@pytest.mark.parametrize("modes", range(1, 9))
def test_perceval_rebuilds_a_random_unitary(shape, modes):
    assert_close(recompose_with_perceval(sample_unitary(modes, 1), shape), sample_unitary(modes, 1))


@for_each_shape
def test_sixty_modes_are_accurate(shape):
    assert_close(ll.decompose(sample_unitary(60), shape).unitary(), sample_unitary(60), 1e-12)


@for_each_shape
@pytest.mark.parametrize("unitary", [sample_unitary(5), sample_unitary(6), np.eye(4)])
def test_the_gates_are_a_row_of_phases_and_then_the_standard_mesh(shape, unitary):
    circuit = ll.decompose(unitary, shape)
    phases = [gate.angle for gate in circuit.gates if isinstance(gate, PhaseShifter)]
    template = ll.Circuit(len(unitary)).encode().mesh(shape, data=True)
    assert circuit.gates == template.bind(features=phases).gates
    assert all(type(phase) is float and 0 <= phase < math.tau for phase in phases)


@for_each_shape
@pytest.mark.parametrize(
    "unitary",
    [
        np.eye(5),
        -np.eye(2),
        np.eye(4)[::-1],
        np.diag([1j, -1, 1]),
        scipy.linalg.dft(6, "sqrtn"),
        [[0, 1], [1, 0]],
    ],
)
def test_special_matrices(shape, unitary):
    assert_close(recompose_with_perceval(unitary, shape), unitary)


@given(
    st.lists(st.integers(1, 3), min_size=1, max_size=4),
    st.sampled_from([0, 5e-324, 1e-310, 1e-160, 1e-17, 1e-9]),
    st.sampled_from(["rectangular", "triangular"]),
    st.integers(0, 99),
)
def test_sparse_and_nearly_sparse_matrices(sizes, perturbation, shape, seed):
    generator = np.random.default_rng(seed)
    sparse = scipy.linalg.block_diag(*(sample_unitary(size, seed).numpy() for size in sizes))
    sparse = generator.permutation(generator.permutation(sparse), axis=1)
    noise = generator.normal(size=sparse.shape)
    unitary = sparse + 1j * perturbation * (noise + noise.T) @ sparse
    assert_close(ll.decompose(unitary, shape).unitary(), unitary)


@for_each_shape
def test_single_precision_input_is_not_modified(shape):
    unitary = sample_unitary(20).to(torch.complex64)
    assert_close(
        ll.decompose(unitary.mH, shape).unitary(), sample_unitary(20).numpy().conj().T, 1e-6
    )
    assert torch.equal(unitary, sample_unitary(20).to(torch.complex64))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ([[[1, 1], [0, 1]]], ValueError, "U must be unitary"),
        ([0.999 * sample_unitary(3)], ValueError, "U must be unitary"),
        ([[[math.inf]]], ValueError, "U must be unitary"),
        ([np.ones((2, 3))], ValueError, "U must be square"),
        ([np.ones((0, 0))], ValueError, "U must be square"),
        ([sample_unitary(2).expand(2, 2, 2)], ValueError, r"got shape \(2, 2, 2\)"),
        (["fourier"], TypeError, "U must be a square array"),
        ([sample_unitary(2).requires_grad_()], ValueError, "U requires a gradient"),
        ([sample_unitary(2), "round"], ValueError, "shape must be one of"),
    ],
)
def test_invalid_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        ll.decompose(*arguments)
