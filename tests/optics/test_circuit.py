import copy
import math
import pickle

import numpy as np
import perceval as pcvl
import pytest
import torch
from hypothesis import given
from oracles import assert_close, build_perceval_circuit, circuits, sample_unitary

import lightloom as ll
from lightloom.optics.gates import Detection, Injection, InputBlock, Permutation, PhaseShifter

COSINE = math.cos(0.35)
SINE = math.sin(0.35)


@pytest.mark.parametrize(
    ("convention", "matrix"),
    [
        ("rx", [[COSINE, 1j * SINE], [1j * SINE, COSINE]]),
        ("ry", [[COSINE, -SINE], [SINE, COSINE]]),
        ("H", [[COSINE, SINE], [SINE, -COSINE]]),
    ],
)
def test_splitter_conventions(convention, matrix):
    assert_close(ll.Circuit(2).bs(0, 0.7, convention).unitary(), matrix)


def test_a_permutation_sends_input_i_to_output_order_i():
    assert_close(ll.Circuit(3).permute([1, 2, 0]).unitary(), [[0, 0, 1], [1, 0, 0], [0, 1, 0]])


def test_an_empty_circuit_is_the_identity():
    unitary = ll.Circuit(3).unitary()
    assert unitary.dtype == torch.complex128
    assert_close(unitary, np.eye(3))


@given(circuits())
def test_unitaries_match_perceval(circuit):
    layer = ll.PhotonicLayer(circuit, [1] * circuit.modes, ll.MeanCounts()).double()
    x = torch.randn(circuit.features, dtype=torch.float64)
    bound = layer.bound_circuit(x)
    expected = np.array(build_perceval_circuit(bound).compute_unitary())
    assert_close(bound.unitary(), expected)
    assert_close(layer.unitary(x), expected)


@pytest.mark.parametrize(
    ("shape", "perceval_shape"), [("rectangular", "RECTANGLE"), ("triangular", "TRIANGLE")]
)
@pytest.mark.parametrize("modes", [2, 5, 6])
def test_meshes_match_perceval_interferometers(shape, perceval_shape, modes):
    angles = np.random.default_rng(0).uniform(0, 6, modes * (modes - 1))
    expected = pcvl.GenericInterferometer(
        modes,
        lambda i: pcvl.BS() // pcvl.PS(angles[2 * i]) // pcvl.BS() // pcvl.PS(angles[2 * i + 1]),
        shape=getattr(pcvl.InterferometerShape, perceval_shape),
    )
    assert_close(
        ll.Circuit(modes).mesh(shape).bind(angles).unitary(), np.array(expected.compute_unitary())
    )


def test_mesh_options():
    circuit = (
        ll.Circuit(6)
        .encode([4])
        .mesh(depth=2, cell=("ry", "ps2"), modes=range(2, 5), data=True, scale=3)
    )
    expected = (
        ll.Circuit(6).ps(4, ll.Feature(0)).bs(2, ll.Feature(1, 3), "ry").ps(3, ll.Feature(2, 3))
    )
    assert circuit.gates == expected.bs(3, ll.Feature(3, 3), "ry").ps(4, ll.Feature(4, 3)).gates
    assert len(ll.Circuit(10).mesh(cell=("bs", "ps", "bs", "ps")).weights) == 180


def test_circuits_are_immutable():
    matrix = sample_unitary(2).numpy()
    base = ll.Circuit(2).block(matrix)
    base.ps(0, 1.0)
    matrix[:] = 0
    assert_close(base.unitary(), sample_unitary(2))


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda circuit: pickle.loads(pickle.dumps(circuit))]
)
def test_a_long_circuit_is_copied_with_its_shared_weights(clone):
    circuit = ll.Circuit(2)
    weight = ll.Weight()
    for _ in range(5000):
        circuit = circuit.ps(0, weight)
    assert (len(clone(circuit).gates), len(clone(circuit).weights)) == (5000, 1)


def test_input_blocks_are_numbered_in_order_and_can_be_reused():
    circuit = (
        ll.Circuit(4).input_block().input_block(mode=1).input_block(2, 2).input_block(3, index=1)
    )
    assert circuit.gates == (
        InputBlock(0, 4, 0),
        InputBlock(1, 3, 1),
        InputBlock(2, 2, 2),
        InputBlock(0, 3, 1),
    )
    assert (circuit.input_blocks, circuit.features) == ((4, 3, 2), 0)


def test_a_measurement_holds_its_branches():
    empty = ll.Circuit(3)
    branch = empty.ps(1, 0.5)
    default_branch = empty.inject(2, 3)
    branches = {(1, 0): branch, (0, 0): empty}
    [gate] = empty.measure([2, 0], branches, default_branch, record=True).gates
    assert gate == Detection(
        (2, 0), (((1, 0), branch.gates), ((0, 0), ())), (Injection(2, 3),), True
    )
    assert gate.branch_gates == [branch.gates, (), default_branch.gates]
    assert gate.select_branches(np.array([(0, 1), (1, 0), (0, 0)])).tolist() == [2, 0, 1]
    assert empty.measure([1]).gates == (Detection((1,), (), (), False),)
    assert empty.measure([1], {2: branch}).gates == empty.measure([1], {(2,): branch}).gates


def test_pooling_measures_the_second_of_each_pair_and_refills_the_first():
    def build_detection(measured, swap):
        return Detection((measured,), (((0,), ()),), (Injection(measured, 1), swap), False)

    assert ll.Circuit(4).pool().gates == (
        build_detection(1, Permutation(0, (1, 0))),
        build_detection(3, Permutation(2, (1, 0))),
    )
    assert ll.Circuit(5).pool([4, 1]).gates == (build_detection(1, Permutation(1, (3, 1, 2, 0))),)


def test_weights_and_features_in_branches_are_counted_and_bound():
    def build_circuit(outer, inner, data):
        empty = ll.Circuit(3)
        nested = empty.measure([1], {0: empty.ps(2, inner)}, empty.ps(2, data))
        return empty.bs(0, outer).measure([0], {1: nested}, empty.ps(1, outer))

    outer = ll.Weight()
    inner = ll.Weight()
    circuit = build_circuit(outer, inner, ll.Feature(1, 2.0))
    assert (circuit.weights, circuit.features) == ((outer, inner), 2)
    assert circuit.encode([0]).gates[-1] == PhaseShifter(0, ll.Feature(2))
    assert circuit.bind([0.1, 0.2], [9.0, 0.25]).gates == build_circuit(0.1, 0.2, 0.5).gates


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda c: ll.Circuit(0), ValueError, "modes must be between 1"),
        (lambda c: ll.Circuit(2.5), TypeError, "modes must be an integer"),
        (lambda c: c.bs(2), ValueError, "mode .* between 0 and 1, got 2"),
        (lambda c: ll.Circuit(1).bs(0), ValueError, "mode 0 starts a gate of 2"),
        (lambda c: c.ps(-1, 0.1), ValueError, "mode must be between 0 and 2, got -1"),
        (lambda c: c.ps(0, math.nan), ValueError, "phi must be finite"),
        (
            lambda c: c.ps(0, torch.tensor(1.0, requires_grad=True)),
            TypeError,
            "phi must be a number, a Weight",
        ),
        (lambda c: c.bs(0, "wide"), TypeError, "theta must be"),
        (lambda c: c.bs(0, convention="rz"), ValueError, "convention must be one of"),
        (lambda c: c.permute([0, 0, 1]), ValueError, "order must hold"),
        (lambda c: c.block([[1, 1], [0, 1]]), ValueError, "matrix must be unitary"),
        (lambda c: c.block([[math.nan]]), ValueError, "matrix must be unitary"),
        (lambda c: c.block(np.ones((2, 3))), ValueError, "matrix must be square"),
        (lambda c: c.block(np.eye(2), mode=2), ValueError, "mode .* got 2"),
        (
            lambda c: c.block(torch.eye(2, requires_grad=True)),
            ValueError,
            "matrix requires a gradient",
        ),
        (lambda c: c.mesh("round"), ValueError, "shape must be one of"),
        (lambda c: c.mesh(cell=("laser",)), ValueError, "cell must be one of"),
        (lambda c: c.mesh(modes=[0, 2]), ValueError, "modes must be consecutive"),
        (lambda c: c.mesh(scale=2), ValueError, "scale"),
        (lambda c: c.mesh(depth=10**9), ValueError, "depth"),
        (lambda c: c.mesh("triangular", depth=3), ValueError, "depth must be at most 2"),
        (lambda c: c.encode([3]), ValueError, r"modes\[0\] must be between 0 and 2"),
        (lambda c: ll.Feature(-1), ValueError, "index must be at least 0"),
        (lambda c: c.mesh().unitary(), ValueError, "needs fixed angles"),
        (lambda c: c.mesh().bind([1.0]), ValueError, "weights must hold 6"),
        (lambda c: c.encode([0]).bind(features=0.5), TypeError, "features must be a sequence"),
        (lambda c: c.encode([0], scale=1e9).bind([], [1e308]), ValueError, "must be finite"),
        (lambda c: c.encode([], scale=math.nan), ValueError, "scale must be finite"),
        (lambda c: c.input_block(0), ValueError, "size must be at least 1"),
        (lambda c: c.input_block(4), ValueError, "gate of 4 modes, but the circuit has 3"),
        (lambda c: c.input_block(2, 2), ValueError, "mode .* got 2"),
        (lambda c: c.input_block(mode=3), ValueError, "mode must be between 0 and 2"),
        (lambda c: c.input_block(index=1), ValueError, "index must be between 0 and 0"),
        (lambda c: c.input_block(2).input_block(3, index=0), ValueError, "size must be 2"),
        (lambda c: c.input_block().unitary(), ValueError, "InputBlock"),
        (lambda c: c.measure([]), ValueError, "modes must name at least one"),
        (lambda c: c.measure([1, 1]), ValueError, "each once"),
        (lambda c: c.measure([3]), ValueError, r"modes\[0\] must be between 0 and 2"),
        (lambda c: c.measure(0), TypeError, "modes must be a sequence"),
        (lambda c: c.measure([0], [c]), TypeError, "then must map counts"),
        (lambda c: c.measure([0], {(0, 1): c}), ValueError, "list of 1 counts"),
        (lambda c: c.measure([0], {1: c, (1,): c}), ValueError, "a different list"),
        (lambda c: c.measure([0], {-1: c}), ValueError, "a key of then.* at least 0"),
        (
            lambda c: c.measure([0], {1: ll.Circuit(2)}),
            ValueError,
            r"then\[1\] must be a Circuit on 3 modes",
        ),
        (lambda c: c.measure([0], otherwise="stop"), ValueError, "otherwise must be a Circuit"),
        (lambda c: c.measure([0], {1: c.input_block()}), ValueError, "no input block"),
        (
            lambda c: c.measure([0], None, c.measure([1], record=True)),
            ValueError,
            "no recorded measurement",
        ),
        (lambda c: c.measure([0]).unitary(), ValueError, "Detection"),
        (lambda c: c.inject(3), ValueError, "mode must be between 0 and 2"),
        (lambda c: c.inject(0, 0), ValueError, "photons must be at least 1"),
        (lambda c: c.pool(), ValueError, "modes must be an even number"),
        (lambda c: c.pool([1, 1]), ValueError, "different modes"),
    ],
)
def test_errors_name_the_argument(build, error, message):
    with pytest.raises(error, match=message):
        build(ll.Circuit(3))


@pytest.mark.parametrize(
    ("gates", "error", "message"),
    [
        (ll.Circuit(5).bs(2).gates, ValueError, r"gates\[0\] must act on modes 0 to 2, got \[2, 3"),
        (ll.Circuit(5).measure([4, 0]).gates, ValueError, "must act on modes 0 to 2"),
        (ll.Circuit(5).measure([0], {1: ll.Circuit(5).bs(3)}).gates, ValueError, "modes 0 to 2"),
        (ll.Circuit(3).input_block().input_block().gates[1:], ValueError, "index must be between"),
        ([PhaseShifter(0, 1.0, joined=True)], ValueError, r"gates\[0\] is joined"),
        (["bs"], TypeError, r"gates\[0\] must be a gate, got str"),
    ],
)
def test_from_gates_refuses_gates_that_do_not_fit(gates, error, message):
    with pytest.raises(error, match=message):
        ll.Circuit.from_gates(3, gates)
