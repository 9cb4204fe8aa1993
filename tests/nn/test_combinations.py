"""Random combinations of all of a layer's arguments, against a brute-force simulator."""

import copy
import math
import operator
import re
from collections import Counter
from typing import NamedTuple

import numpy as np
import pytest
import reference
import torch
from goodness_of_fit import assert_fits
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from oracles import assert_close, sample_unitary

import lightloom as ll


def compute_monomial(counts, exponents):
    return math.prod(np.power(counts, exponents))


VECTORS = sample_unitary(3, 5).numpy() + 0.6
VECTORS /= np.linalg.norm(VECTORS, axis=0)
GRAM = VECTORS.conj().T @ VECTORS
SOURCES = [
    {},
    {},
    {"indistinguishability": 0.7},
    {"brightness": [0.9, 0.8, 0.7, 1.0], "indistinguishability": [0.5, 1.0, 0.9, 0.0]},
    {"brightness": 0.8, "g2": 0.2, "indistinguishability": 0.6},
    {"g2": 0.3, "g2_distinguishable": False, "indistinguishability": 0.8},
    {"overlaps": GRAM},
]
LOSSES = [{}, {}, {"transmittance": 0.8}, {"transmittance": [1.0, 0.9, 0.5, 0.7]}]
DETECTORS = [
    [ll.Detector()] * 4,
    [ll.Detector()] * 4,
    [ll.Detector(efficiency=0.8)] * 4,
    [
        ll.Detector(dark_count=0.1),
        ll.Detector(),
        ll.Detector(efficiency=0.6),
        ll.Detector(dark_count=0.2),
    ],
    [
        ll.Detector.ppnr(3, 2),
        ll.Detector.threshold(),
        ll.Detector(max_count=1),
        ll.Detector.threshold(efficiency=0.7, dark_count=0.1),
    ],
]
STATES = [
    [1, 0, 1, 0],
    [1, 1, 0, 1],
    [2, 0, 1, 0],
    {(1, 1, 0, 0): 1, (0, 0, 2, 0): 0.5j, (1, 0, 0, 1): -0.7},
    {(1, 0, 0, 0): 1, (0, 1, 1, 1): 1j, (0, 0, 0, 0): 0.3},
]
SELECTIONS = [
    {},
    {},
    {"heralds": {3: 0}},
    {"heralds": {2: 1, 3: 0}},
    {"min_photons": 2},
    {"postselect": lambda outcomes: outcomes[:, 0] > 0, "heralds": {3: 0}},
]
# For each readout: its constructor from the number of modes, and an outcome's value in a column.
READOUTS = {
    "Probabilities": (lambda _: ll.Probabilities(), operator.eq),
    "CollisionFree": (lambda _: ll.CollisionFree(), operator.eq),
    "Outcomes": (lambda mode_count: ll.Outcomes([[1, 1] + [0] * (mode_count - 2)]), operator.eq),
    "DualRail": (lambda _: ll.DualRail(), operator.eq),
    "MeanCounts": (lambda _: ll.MeanCounts(), compute_monomial),
    "Correlations": (lambda _: ll.Correlations(), compute_monomial),
    "Marginal": (lambda _: ll.Marginal([1, 0]), lambda counts, column: counts[1::-1] == column),
    "BinCounts": (
        lambda _: ll.BinCounts([[0, 1]]),
        lambda counts, column: (counts[0] + counts[1],) == column,
    ),
}
READOUT_SELECTIONS = {
    "CollisionFree": lambda counts: max(counts) < 2,
    "DualRail": lambda counts: all(sum(counts[i : i + 2]) == 1 for i in range(0, len(counts), 2)),
}
EXPECTED_ERRORS = re.compile(
    "describes sources|injected photons|no outcome can pass|cannot give|even number|row for each"
)


def build_circuits():
    empty = ll.Circuit(4)
    prefix = (
        empty.block(sample_unitary(4))
        .ps(0, ll.Feature(0))
        .bs(0, ll.Weight(), "h")
        .bs(2, ll.Feature(1, 2))
    )
    branch = empty.bs(1, ll.Weight()).ps(1, ll.Weight()).bs(0)
    return [
        prefix,
        prefix.input_block(3, 1).ps(1, ll.Weight()).bs(1).input_block(3, 0, index=0),
        prefix.measure([3], {1: branch}, empty.bs(2, ll.Feature(0))).bs(1),
        prefix.measure(
            [2, 0],
            {(1, 0): empty.inject(2).bs(2), (0, 1): branch.measure([1], {0: branch})},
            record=True,
        ),
        prefix.pool([0, 1]).bs(0).bs(1, ll.Weight()),
    ]


class Case(NamedTuple):
    layer: ll.PhotonicLayer
    inputs: dict
    values: np.ndarray
    success: float
    distribution: dict


def build_input_state(state, generator):
    """Return the `state` argument, and the inputs that it needs."""
    if not isinstance(state, dict):
        return state, {}
    if generator.integers(2):
        return ll.Superposition(state), {}
    amplitudes = torch.tensor(list(state.values()), dtype=torch.complex128)
    return ll.AmplitudeEncoding(list(state)), {"amplitudes": amplitudes}


def select_outcomes(distribution, selection, readout_name):
    """Return the probability of each accepted outcome, without its heralds."""
    heralds = selection.get("heralds", {})
    accepted = Counter()
    for outcome, probability in distribution.items():
        counts = tuple(count for mode, count in enumerate(outcome) if mode not in heralds)
        is_accepted = (
            all(outcome[mode] == count for mode, count in heralds.items())
            and sum(counts) >= selection.get("min_photons", 0)
            and ("postselect" not in selection or outcome[0] > 0)
            and READOUT_SELECTIONS.get(readout_name, bool)(counts)
        )
        accepted[counts] += probability * is_accepted
    return accepted


@st.composite
def cases(draw):
    # One seeded generator makes all choices, since Hypothesis favours the first options.
    generator = np.random.default_rng(draw(st.integers(0, 10**9)))
    torch.manual_seed(int(generator.integers(10**9)))

    def choose_option(options):
        return options[generator.integers(len(options))]

    circuit = choose_option(build_circuits()[:2] + build_circuits())
    state = choose_option(STATES)
    noise_options = choose_option(SOURCES) | choose_option(LOSSES)
    detectors = choose_option(DETECTORS)
    selection = choose_option(SELECTIONS)
    readout_name = choose_option(list(READOUTS))
    # With more photons, the reference would take too long.
    assume("g2" not in noise_options or (isinstance(state, list) and sum(state) <= 2))

    inputs = {"x": torch.randn(2, dtype=torch.float64)}
    if circuit.input_blocks:
        inputs["blocks"] = sample_unitary(3, 1)
    input_state, state_inputs = build_input_state(state, generator)
    inputs |= state_inputs
    build_readout, compute_value = READOUTS[readout_name]
    is_recorded = any(getattr(gate, "record", False) for gate in circuit.gates)
    mode_count = 4 + 2 * is_recorded - len(selection.get("heralds", {}))
    try:
        readout = build_readout(mode_count)
        noise = ll.Noise(**noise_options)
        layer = ll.PhotonicLayer(
            circuit, input_state, readout, noise, detectors=detectors, **selection
        ).double()
    except ValueError as error:
        assume(not EXPECTED_ERRORS.search(str(error)))
        raise

    bound_circuit = layer.bound_circuit(inputs["x"], blocks=inputs.get("blocks"))
    distribution = reference.compute_distribution(bound_circuit, state, noise_options, detectors)
    accepted = select_outcomes(distribution, selection, readout_name)
    success = accepted.total()
    assume(success > 1e-3)
    sums = [
        sum(weight * compute_value(counts, tuple(column)) for counts, weight in accepted.items())
        for column in layer.outcomes.tolist()
    ]
    if readout_name not in ("Outcomes", "MeanCounts", "Correlations"):
        assert_close(sum(sums), success)  # No column is missing.
    return Case(layer, inputs, np.array(sums) / success, success, distribution)


def compute_gradients(layer, inputs):
    x = inputs["x"].expand(2, -1).clone().requires_grad_()
    values, success = layer.run(**inputs | {"x": x})
    loss = (values * torch.arange(1, layer.out_features + 1).sin()).sum() + success.sum()
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, [x, layer.weights])])


@settings(max_examples=150)
@given(cases())
def test_values_match_brute_force(case):
    layer = case.layer
    values, success = layer.run(**case.inputs)
    assert_close(values, case.values, 1e-10)
    assert_close(success, case.success)
    assert_close(
        layer(**case.inputs | {"x": case.inputs["x"].expand(2, 5, 2)}),
        np.broadcast_to(case.values, (2, 5, len(values))),
        1e-10,
    )
    assert layer(**case.inputs | {"x": torch.empty(0, 2)}).shape == (0, layer.out_features)
    float32_inputs = {
        name: tensor.to(torch.complex64 if tensor.is_complex() else torch.float32)
        for name, tensor in case.inputs.items()
    }
    float32_values = copy.deepcopy(layer).float()(**float32_inputs)
    assert float32_values.dtype == torch.float32
    assert_close(float32_values * case.success, case.values * case.success, 1e-5)


@settings(max_examples=60)
@given(cases())
def test_parameter_shift_gives_the_exact_gradient(case):
    estimated = case.layer.variant(gradient=ll.ParameterShift())
    assert_close(
        compute_gradients(estimated, case.inputs), compute_gradients(case.layer, case.inputs), 1e-8
    )


@settings(max_examples=15)
@given(cases())
def test_second_derivatives_and_transforms(case):
    def compute_values(x):
        return case.layer(**case.inputs | {"x": x})

    x = case.inputs["x"].requires_grad_()
    assert torch.autograd.gradgradcheck(compute_values, x, fast_mode=True)
    assert_close(torch.vmap(compute_values)(x.expand(2, 2))[1], case.values, 1e-10)
    torch.compiler.reset()
    compiled = torch.compile(compute_values, fullgraph=True, backend="eager")
    assert_close(compiled(x), case.values, 1e-10)


@pytest.mark.parametrize("samples_runs", [False, True])
@settings(max_examples=60)
@given(case=cases())
def test_shots_estimate_the_values_and_keep_the_gradient(samples_runs, case):
    shots = 40_000
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lightloom.nn.shots.should_enumerate", lambda *_: not samples_runs)
        layer = case.layer.variant(shots=shots)
        readings, is_accepted = layer.sample(**case.inputs, shots=shots)
    values, success = layer.run(**case.inputs)
    assert_fits(
        readings, list(case.distribution), list(case.distribution.values()), significance=1e-6
    )
    assert_close(
        is_accepted.double().mean(),
        case.layer.variant(readout=None).run(**case.inputs)[1],
        5 / math.sqrt(shots),
    )
    assert_close(success * shots, (success * shots).round(), 1e-6)
    assert_close(success, case.success, 5 * math.sqrt(case.success / shots))
    # No variance exceeds the mean times the highest value, which is 1 for a probability.
    is_statistic = any(name in repr(layer) for name in ("MeanCounts", "Correlations"))
    variance = max(case.values.max(), 0.01) * (10 if is_statistic else 1)
    assert_close(values, case.values, 5 * math.sqrt(variance / shots / case.success))
    assert layer(**case.inputs | {"x": torch.empty(0, 2)}).shape == (0, layer.out_features)
    assert_close(
        compute_gradients(layer, case.inputs), compute_gradients(case.layer, case.inputs), 1e-8
    )
