"""Superpositions evolved by Givens rotations, against the reference implementation."""

import numpy as np
import pytest
import torch
from oracles import assert_close, build_encoding_circuit, sample_unitary

import lightloom as ll
from lightloom.backends.cpu import runner
from lightloom.backends.cpu.rotation_plan import should_rotate
from lightloom.backends.program import Program
from lightloom.backends.reference import ReferenceRunner
from lightloom.fock.superposition import build_superposition_expansion
from lightloom.optics.transforms import lower_gates


def build_simulation(circuit, terms, **options):
    program = lower_gates(circuit.gates, circuit.modes, range(circuit.modes))
    options = {"amplitudes": False} | options
    expansion = build_superposition_expansion(terms.numpy(), circuit.modes, **options)
    return program.append_coefficients(len(terms)), expansion


def assert_matches_reference(program, expansion, batch_size, dtype, tolerance):
    features = torch.randn(batch_size, program.features, dtype=dtype) / len(expansion.gains) ** 0.5
    weights = torch.randn(program.weights, dtype=dtype)
    reference = ReferenceRunner(program, expansion)
    expected, compute_vjp = torch.func.vjp(reference, features.double(), weights.double())
    tile_size = runner.select_tile_size(expansion, dtype, batch_size)
    kernel = runner.CpuSimulationRunner(program, expansion, dtype, tile_size)
    assert_close(kernel.forward(features, weights), expected, tolerance)
    gradient = torch.randn(expected.shape, dtype=dtype)
    actual_gradients = kernel.backward(gradient, features, weights)
    for actual, expected in zip(actual_gradients, compute_vjp(gradient.double()), strict=True):
        assert_close(actual, expected, 50 * tolerance)


@pytest.fixture
def forced_rotations(monkeypatch):
    monkeypatch.setattr(runner, "should_rotate", lambda *_: True)


@pytest.mark.usefixtures("forced_rotations")
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-13), (torch.float32, 1e-5)])
@pytest.mark.parametrize(
    ("mode_count", "photon_count", "term_step", "batch_size", "options"),
    [
        (2, 1, 1, 1, {}),
        (2, 12, 1, 3, {"amplitudes": True}),
        (3, 6, 1, 17, {"normalised": True}),
        (5, 4, 1, 9, {"amplitudes": True}),
        (6, 3, 3, 35, {}),
        (17, 2, 2, 2, {"normalised": True}),
    ],
)
def test_rotations_match_the_reference(
    mode_count, photon_count, term_step, batch_size, options, dtype, tolerance
):
    terms = ll.fock_states(mode_count, photon_count)[::term_step]
    terms = terms[torch.randperm(len(terms))]
    simulation = build_simulation(build_encoding_circuit(mode_count), terms, **options)
    assert_matches_reference(*simulation, batch_size, dtype, tolerance)


@pytest.mark.usefixtures("forced_rotations")
@pytest.mark.parametrize("angle", [0, 1e-200, 1e-150, 1e-20, 1e-17, 1e-8, np.pi])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-13), (torch.float32, 1e-5)])
def test_zero_and_tiny_entries_have_the_right_gradient(angle, dtype, tolerance):
    circuit = ll.Circuit(5).encode().bs(3).bs(0, angle).bs(1, angle).bs(2, angle).encode()
    simulation = build_simulation(circuit, ll.fock_states(5, 2), amplitudes=True)
    assert_matches_reference(*simulation, 3, dtype, tolerance)


def test_accuracy_at_the_maximum_photon_count():
    terms = ll.fock_states(3, 32)
    simulation = build_simulation(ll.Circuit(3).mesh(), terms)
    assert should_rotate(*simulation[::-1], torch.float64)
    state = ll.AmplitudeEncoding(32)
    layer = ll.PhotonicLayer(ll.Circuit(3).mesh(), state, ll.Amplitudes(), dtype=torch.float64)
    amplitudes = torch.eye(len(terms), dtype=torch.float64)[::50]
    expected = [ll.amplitudes(layer.unitary(), term) for term in terms[::50]]
    assert_close(layer(amplitudes), torch.stack(expected))


def test_rotations_are_selected_for_many_terms_through_a_dense_unitary():
    terms = ll.fock_states(8, 4)

    def is_selected(circuit, terms=terms, dtype=torch.float32):
        program, expansion = build_simulation(circuit, terms)
        return should_rotate(expansion, program, dtype)

    assert is_selected(ll.Circuit(8).mesh())
    assert is_selected(build_encoding_circuit(8))
    assert not is_selected(ll.Circuit(8).mesh(), terms[::100])
    # Post-selection relies on the exact zeros of outcomes that a shallow circuit cannot reach.
    assert not is_selected(ll.Circuit(8).bs(0).bs(2).bs(4).bs(6).bs(1).bs(3).bs(5))
    # A constant block may be unitary only to single precision, and an input need not be at all.
    rounded = ll.Circuit(8).block(sample_unitary(8).to(torch.complex64))
    assert is_selected(rounded)
    assert not is_selected(rounded, dtype=torch.float64)
    _, expansion = build_simulation(ll.Circuit(8), terms)
    assert not should_rotate(expansion, Program.from_input_columns(8, 8), torch.float32)


def test_a_layer_supports_transforms_and_empty_batches():
    state = ll.AmplitudeEncoding(4)
    layer = ll.PhotonicLayer(build_encoding_circuit(4), state, dtype=torch.float64)
    program, expansion = build_simulation(layer.circuit, ll.fock_states(4, 4))
    assert should_rotate(expansion, program, torch.float64)
    x = torch.rand(3, 4, dtype=torch.float64, requires_grad=True)
    amplitudes = torch.randn(3, layer.in_amplitudes, dtype=torch.complex128, requires_grad=True)

    def evaluate(x, amplitudes):
        return layer(x, amplitudes=amplitudes)

    assert torch.autograd.gradcheck(evaluate, (x, amplitudes), fast_mode=True)
    assert_close(torch.vmap(evaluate)(x, amplitudes), evaluate(x, amplitudes))
    evaluate(x[:0], amplitudes[:0]).sum().backward()
    assert not layer.weights.grad.any()
