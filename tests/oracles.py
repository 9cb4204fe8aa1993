"""Slow, independent versions of what Lightloom computes, and random cases to compare them on."""

import itertools
import math

import numpy as np
import torch
from hypothesis import strategies as st
from scipy.stats import unitary_group

import lightloom as ll
from lightloom.optics.gates import BeamSplitter, Permutation, PhaseShifter

TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5}


def convert_to_array(values):
    return np.asarray(values.detach() if isinstance(values, torch.Tensor) else values)


def assert_close(actual, expected, tolerance=1e-12):
    actual = convert_to_array(actual)
    expected = convert_to_array(expected)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=False)


def sample_unitary(mode_count, seed=0):
    if mode_count == 1:
        return torch.tensor([[np.exp(1j * seed)]])
    return torch.tensor(unitary_group.rvs(mode_count, random_state=seed))


def build_encoding_circuit(mode_count):
    return ll.Circuit(mode_count).mesh().encode().mesh()


def enumerate_states(mode_count, photon_count):
    candidates = itertools.product(range(photon_count + 1), repeat=mode_count)
    return sorted((state for state in candidates if sum(state) == photon_count), reverse=True)


def compute_permanent(matrix):
    size = len(matrix)
    return sum(
        math.prod(matrix[row][order[row]] for row in range(size))
        for order in itertools.permutations(range(size))
    )


def compute_amplitude(unitary, input_state, output_state, permanent=compute_permanent):
    rows = np.repeat(np.arange(len(output_state)), output_state)
    columns = np.repeat(np.arange(len(input_state)), input_state)
    factorials = math.prod(math.factorial(count) for count in [*input_state, *output_state])
    return permanent(np.asarray(unitary)[np.ix_(rows, columns)]) / math.sqrt(factorials)


def build_perceval_circuit(circuit):
    """Rebuild a circuit with fixed angles from Perceval's own components."""
    import perceval as pcvl  # Optional: the tests that need no Perceval also run without it.

    splitters = {"rx": pcvl.BS.Rx, "ry": pcvl.BS.Ry, "h": pcvl.BS.H}
    result = pcvl.Circuit(circuit.modes)
    for gate in circuit.gates:
        if isinstance(gate, BeamSplitter):
            component = splitters[gate.convention](gate.angle)
        elif isinstance(gate, PhaseShifter):
            component = pcvl.PS(gate.angle)
        elif isinstance(gate, Permutation):
            component = pcvl.PERM(list(gate.order))
        else:
            component = pcvl.Unitary(pcvl.Matrix(gate.matrix.copy()))
        result.add(gate.mode, component)
    return result


def build_perceval_backend(circuit, state):
    import perceval as pcvl

    backend = pcvl.SLOSBackend()
    backend.set_circuit(build_perceval_circuit(circuit))
    backend.set_input_state(pcvl.BasicState(list(state)))
    return backend


def states(mode_count, max_photons=4, min_photons=0):
    """A Hypothesis strategy for Fock states."""
    photons = st.lists(st.integers(0, mode_count - 1), min_size=min_photons, max_size=max_photons)
    return photons.map(lambda modes: np.bincount(modes, minlength=mode_count).tolist())


@st.composite
def circuits(draw, max_modes=6):
    """A Hypothesis strategy for every kind of gate and angle, around an effective encoding."""
    mode_count = draw(st.integers(2, max_modes))
    constants = st.floats(-20, 20, allow_subnormal=False)
    features = st.builds(ll.Feature, st.integers(0, 3), st.floats(-2, 2))
    angles = constants | st.builds(ll.Weight) | st.just(ll.Weight()) | features
    circuit = _append_random_gates(draw, ll.Circuit(mode_count), angles)
    circuit = circuit.block(sample_unitary(mode_count)).bs(0, ll.Feature(0))
    return _append_random_gates(draw, circuit, angles)


def _append_random_gates(draw, circuit, angles):
    kinds = st.sampled_from(["bs", "bs", "ps", "permute", "block", "mesh"])
    for kind in draw(st.lists(kinds, max_size=7)):
        size = draw(st.integers(1, circuit.modes))
        mode = draw(st.integers(0, circuit.modes - size))
        if kind == "bs":
            angle = draw(angles)
            convention = draw(st.sampled_from(["rx", "ry", "h"]))
            circuit = circuit.bs(min(mode, circuit.modes - 2), angle, convention)
        elif kind == "ps":
            circuit = circuit.ps(mode, draw(angles))
        elif kind == "permute":
            circuit = circuit.permute(draw(st.permutations(range(size))), mode)
        elif kind == "block":
            circuit = circuit.block(sample_unitary(size, draw(st.integers(0, 99))), mode)
        else:
            shape = draw(st.sampled_from(["rectangular", "triangular"]))
            circuit = circuit.mesh(shape, data=draw(st.booleans()))
    return circuit
