"""Post-selection that skips rejected outcomes, and second photons added to readings."""

import itertools
import math

import numpy as np
import pytest
import torch

import lightloom as ll
from lightloom.fock import selected
from lightloom.fock.bounds import BoundedStates, CountBound, ReadingRanges
from lightloom.fock.experiment import Experiment
from lightloom.nn.evaluators import EnumeratedEvaluator

THRESHOLD = ll.Detector.threshold()
ALGORITHMS = ["_Direct", "_Projection", "_MeetInTheMiddle", "_Permanents"]


def build_layer(state, readout=None, mode_count=None, dtype=torch.float64, **options):
    torch.manual_seed(0)
    circuit = ll.Circuit(mode_count or len(state)).mesh().encode().mesh()
    return ll.PhotonicLayer(circuit, state, readout, dtype=dtype, **options)


def create_parameter(value):
    return torch.nn.Parameter(torch.tensor(value, dtype=torch.float64))


def force_algorithm(monkeypatch, name):
    def list_algorithms(task):
        algorithm = getattr(selected, name)(task)
        if name == "_Direct" or algorithm.cost == math.inf:
            return [selected._Direct(task, skips_empty_modes=True)]
        return [algorithm]

    monkeypatch.setattr(selected, "_list_algorithms", list_algorithms)


def build_enumerated_variant(layer):
    """Return the same layer, built by enumerating every Fock state before the selection."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Experiment, "_can_select_arrivals", lambda self: False)
        patch.setattr(Experiment, "_adds_second_photons", lambda self: False)
        return layer.variant()


def run_with_gradients(layer, x):
    values, success = layer.run(x)
    real_values = torch.view_as_real(values) if values.is_complex() else values
    weights = torch.arange(real_values.numel()).cos().view_as(real_values)
    loss = (real_values * weights).sum() + success.log().sum()
    return values, success, *torch.autograd.grad(loss, [x, *layer.parameters()])


def assert_matches_enumeration(layer):
    expected_layer = build_enumerated_variant(layer)
    assert torch.equal(layer.outcomes, expected_layer.outcomes)
    x = torch.rand(5, layer.in_features, dtype=torch.float64, requires_grad=True)
    actual = run_with_gradients(layer, x)
    torch.testing.assert_close(actual, run_with_gradients(expected_layer, x), rtol=1e-9, atol=1e-11)
    assert layer(x[:0]).shape == (0, layer.out_features)


def compute_amplitude(unitary, state, outcome):
    factorials = math.prod(map(math.factorial, [*state, *outcome]))
    return ll.permanent(unitary, outcome, state) / math.sqrt(factorials)


@pytest.mark.parametrize("photon_count", range(6))
def test_bounded_states_are_those_that_satisfy_the_bounds(photon_count):
    generator = np.random.default_rng(photon_count)
    states = ll.fock_states(6, photon_count).numpy()
    ranges = ReadingRanges.from_exact_detectors(6, photon_count)
    for _ in range(20):
        bounds = []
        is_expected = np.ones(len(states), bool)
        for size in generator.integers(1, 5, 3):
            columns = tuple(generator.choice(6, size, replace=False).tolist())
            minimum = int(generator.integers(2))
            bounds.append(CountBound(columns, minimum, minimum + int(generator.integers(3))))
            totals = states[:, columns].sum(1)
            is_expected &= (minimum <= totals) & (totals <= bounds[-1].maximum)
        bounded = BoundedStates(photon_count, bounds, ranges)
        assert bounded.count == is_expected.sum()
        np.testing.assert_array_equal(bounded.enumerate(), states[is_expected])


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize(
    ("state", "readout", "options"),
    [
        ([1, 1, 1, 1, 1, 0], ll.Amplitudes(), {"heralds": {0: 1, 2: 0, 5: 2}}),
        ([2, 0, 1, 2, 0], ll.Amplitudes(), {"heralds": {1: 1, 3: 1}}),
        ([0, 6, 0, 4], ll.Probabilities(), {"heralds": {0: 5}}),
        ([1, 1, 1, 0], ll.Amplitudes(), {"heralds": {0: 2, 1: 1}}),
        ([1, 0, 1, 1, 0], ll.MeanCounts(), {"heralds": {1: 0, 3: 1}}),
        ([1, 0, 1, 1, 0, 1], ll.CollisionFree(), {"heralds": {1: 0, 4: 2}}),
        ([1, 0, 1, 0, 1, 0, 1], ll.DualRail(), {"heralds": {2: 1}}),
        ([1, 0, 1, 1, 0], ll.Amplitudes(), {"postselect": lambda counts: counts[:, 1] > 0}),
        ([1, 0, 1, 1, 0], None, {"detectors": THRESHOLD, "min_photons": 3}),
        ([1, 1, 1, 1, 0], None, {"detectors": THRESHOLD, "heralds": {0: 1, 4: 0}}),
    ],
)
def test_each_algorithm_matches_enumeration(monkeypatch, algorithm, state, readout, options):
    force_algorithm(monkeypatch, algorithm)
    assert_matches_enumeration(build_layer(state, readout, **options))


@pytest.mark.parametrize("algorithm", ALGORITHMS[:2])
@pytest.mark.parametrize("readout", [ll.Amplitudes(), ll.Probabilities()])
def test_heralded_superposition_matches_enumeration(monkeypatch, algorithm, readout):
    force_algorithm(monkeypatch, algorithm)
    terms = {(2, 0, 1, 1, 0): 1, (1, 1, 0, 1, 1): 2j, (0, 1, 1, 0, 1): -1, (1, 0, 0, 0, 0): 1}
    layer = build_layer(ll.Superposition(terms), readout, 5, heralds={1: 1, 2: 0, 4: 1})
    assert_matches_enumeration(layer)


@pytest.mark.parametrize("algorithm", ALGORITHMS[:2])
def test_square_block_of_the_unitary_is_not_treated_as_unitary(monkeypatch, algorithm):
    force_algorithm(monkeypatch, algorithm)
    states = ll.fock_states(6, 5).tolist()
    terms = {(*state, 0): 1 + index % 3 for index, state in enumerate(states)}
    heralds = {0: int(algorithm == "_Projection")}
    assert_matches_enumeration(build_layer(ll.Superposition(terms), None, 7, heralds=heralds))


@pytest.mark.parametrize(
    "detectors",
    [None, THRESHOLD, ll.Detector.ppnr(3, 2, dark_count=0.1), {0: ll.Detector(dark_count=1)}],
)
@pytest.mark.parametrize(
    "options", [{"heralds": {0: 1, 2: 0}}, {"min_photons": 3}, {"readout": ll.DualRail()}]
)
@pytest.mark.parametrize("brightness", [1, create_parameter(0.7)])
def test_selection_with_loss_matches_enumeration(detectors, options, brightness):
    noise = ll.Noise(transmittance=create_parameter([0.9, 0.6, 0.8, 0.7]), brightness=brightness)
    assert_matches_enumeration(
        build_layer([1, 0, 2, 0], noise=noise, detectors=detectors, **options)
    )


@pytest.mark.parametrize(
    ("expression", "bound_count"),
    [
        ("[0,1] == 1 & ([2] > 0 & [3] <= 1)", 3),
        ("([0] == 1 | [1] >= 2) & [2] != 1 & [3] < 2", 1),
        ("![0] < 1 & [1] == 1", 0),
    ],
)
def test_perceval_conditions_match_enumeration(expression, bound_count):
    postselect = ll.from_perceval(pytest.importorskip("perceval").PostSelect(expression))
    layer = build_layer([1, 1, 0, 1, 0], postselect=postselect)
    assert_matches_enumeration(layer)
    assert len(postselect.get_count_bounds(5)) == bound_count


def test_fifteen_photons_with_eleven_heralds_are_evaluated_once(monkeypatch):
    state = [1] * 15 + [0] * 4
    heralds = dict.fromkeys(range(8, 19), 1)
    layer = build_layer(state, dtype=torch.float32, heralds=heralds)
    dtypes = []
    compute_sums = EnumeratedEvaluator.compute_sums

    def record_dtype(evaluator, inputs):
        dtypes.append(inputs.features.dtype)
        return compute_sums(evaluator, inputs)

    monkeypatch.setattr(EnumeratedEvaluator, "compute_sums", record_dtype)
    x = torch.rand(19)
    values, success = layer.run(x)
    assert dtypes == [torch.float64]
    assert values.shape == (330,)
    unitary = layer.unitary(x.double())
    for index in (0, 100, 329):
        outcome = layer.outcomes[index].tolist() + [1] * 11
        expected = compute_amplitude(unitary, state, outcome).abs().square().item()
        assert (values[index] * success).item() == pytest.approx(expected, rel=1e-6, abs=0)
    counted = layer.variant(readout=ll.MeanCounts(), shots=10**13)(x)
    torch.testing.assert_close(counted, values @ layer.outcomes.float(), atol=0.05, rtol=0)


def test_dual_rail_enumerates_only_the_qubit_strings():
    state = [1, 0] * 12  # These photons have 834,451,800 outcomes.
    layer = build_layer(state, ll.DualRail())
    x = torch.rand(24, dtype=torch.float64)
    values, success = layer.run(x)
    for index in (0, 1234, 4095):
        amplitude = compute_amplitude(layer.unitary(x), state, layer.outcomes[index].tolist())
        expected = amplitude.abs().square().item()
        assert (values[index] * success).item() == pytest.approx(expected, rel=1e-9, abs=0)


@pytest.mark.parametrize(
    "build",
    [
        lambda: build_layer([1, 1, 1, 1, 0], heralds={0: 1, 1: 1}),
        lambda: build_layer([1, 0, 1], noise=ll.Noise(g2=0.1), detectors=THRESHOLD),
    ],
)
def test_higher_derivatives_and_vmap(monkeypatch, build):
    force_algorithm(monkeypatch, "_Projection")
    layer = build()
    x = torch.rand(3, layer.in_features, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(layer, x, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(layer, x, fast_mode=True)
    torch.testing.assert_close(torch.vmap(layer)(x), layer(x))


@pytest.mark.parametrize(
    ("algorithm", "noise"), [("_Projection", ll.Noise(brightness=0.9)), ("_MeetInTheMiddle", None)]
)
def test_laplace_expansions_compile_and_export(monkeypatch, algorithm, noise):
    force_algorithm(monkeypatch, algorithm)
    layer = build_layer([1, 1, 0, 0], noise=noise, heralds={0: 1, 1: 0})
    x = torch.rand(5, 4, dtype=torch.float64)
    compiled = torch.compile(layer, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(x), layer(x))
    exported = torch.export.export(layer, (x,), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    torch.testing.assert_close(exported.module()(x[:3]), layer(x[:3]))


def test_one_sample_and_a_batch_agree():
    layer = build_layer([1, 0] * 6, heralds={0: 1})  # Each uses its own algorithm.
    x = torch.rand(4, 12, dtype=torch.float64)
    torch.testing.assert_close(layer(x[0]), layer(x)[0])


def test_too_many_kept_outcomes_are_refused_before_they_are_enumerated():
    with pytest.raises(MemoryError, match="Post-selection keeps"):
        ll.PhotonicLayer(ll.Circuit(60), [1, 0] * 30, heralds={0: 1})


SECOND_PHOTON_CASES = list(
    itertools.product(
        [
            ([1, 0, 1, 1], {}),
            ([2, 0, 1, 0], {"brightness": 0.8}),
            ([1, 0, 1, 0], {"overlaps": [[1, 0.5j], [-0.5j, 1]], "transmittance": [1, 0, 1, 0.5]}),
            (
                [1, 1, 0, 1],
                {
                    "brightness": create_parameter([0.9, 0.8, 0.7, 0.6]),
                    "indistinguishability": create_parameter(0.9),
                    "transmittance": create_parameter(0.7),
                },
            ),
        ],
        [
            {"detectors": THRESHOLD},
            {"detectors": THRESHOLD, "heralds": {0: 1, 1: 0}, "min_photons": 1},
            {"detectors": {0: ll.Detector.ppnr(3, dark_count=0.1), 2: ll.Detector(max_count=2)}},
            {"heralds": {3: 2}},
            {"postselect": lambda counts: counts.sum(1) == 3},
        ],
    )
)


@pytest.mark.parametrize(("source", "options"), SECOND_PHOTON_CASES)
def test_second_photons_match_enumeration(source, options):
    state, arguments = source
    noise = ll.Noise(g2=create_parameter([0.05, 0.1, 0.2, 0.3]), **arguments)
    assert_matches_enumeration(build_layer(state, noise=noise, **options))


def test_second_photons_in_float32_with_many_modes():
    state = [1, 1] + [0] * 30  # Two words of packed readings, and several windows of the kernel.
    layer = build_layer(state, dtype=torch.float32, noise=ll.Noise(g2=0.02), detectors=THRESHOLD)
    expected_layer = build_enumerated_variant(layer)
    assert torch.equal(layer.outcomes, expected_layer.outcomes)
    x = torch.rand(11, 32, requires_grad=True)
    actual = run_with_gradients(layer, x)
    expected = run_with_gradients(expected_layer, x)
    torch.testing.assert_close(actual[0], expected[0], rtol=1e-4, atol=1e-9)
    torch.testing.assert_close(actual[2:], expected[2:], rtol=1e-3, atol=1e-5)
