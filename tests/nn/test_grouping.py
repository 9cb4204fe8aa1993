"""`Grouped`, and the continuity of every readout in the noise."""

import copy
import pickle

import numpy as np
import pytest
import torch
from oracles import assert_close, build_encoding_circuit

import lightloom as ll

EPSILON = 1e-9
STATE = [1, 0, 1, 0, 1]
NEGLIGIBLE_NOISE = {
    "transmittance": {"transmittance": 1 - EPSILON},
    "one lossy mode": {"transmittance": [1, 1 - EPSILON, 1, 1, 1]},
    "brightness": {"brightness": 1 - EPSILON},
    "indistinguishability": {"indistinguishability": 1 - EPSILON},
    "overlaps": {"overlaps": np.full((3, 3), 1 - EPSILON) + EPSILON * np.eye(3)},
    "g2": {"g2": EPSILON},
    "identical g2": {"g2": EPSILON, "g2_distinguishable": False},
    "phases": {"phase_error": EPSILON, "phase_imprecision": EPSILON},
    "tensor": {"transmittance": torch.tensor(1.0)},
}
NEGLIGIBLE_DETECTORS = {
    "efficiency": {"efficiency": 1 - EPSILON},
    "dark_count": {"dark_count": EPSILON},
    "wires": {"wires": 10**9},
    "max_count": {"max_count": 3},
}
BASELINES = {
    "ideal": {},
    "threshold": {"wires": 1},
    "two wires": {"wires": 2},
    "saturating": {"max_count": 2},
    "lossy": {"efficiency": 0.6},
}


def build_layer(readout=None, **options):
    return ll.PhotonicLayer(build_encoding_circuit(5), STATE, readout, **options).double()


def build_perturbed_variants(layer, detector_options):
    for noise_options in NEGLIGIBLE_NOISE.values():
        yield layer.variant(noise=ll.Noise(**noise_options))
    for changes in NEGLIGIBLE_DETECTORS.values():
        yield layer.variant(detectors=ll.Detector(**changes | detector_options))


def group_by_position(outcomes):
    return torch.arange(len(outcomes)) % 3


def group_by_first_mode(outcomes):
    return outcomes[:, 0] > 0


def test_groups_sum_the_columns():
    x = torch.rand(3, 8, dtype=torch.float64)

    def run_readout(readout):
        torch.manual_seed(1)
        return ll.PhotonicLayer(build_encoding_circuit(8), [1, 0] * 4, readout).run(x)

    collision_free, success = run_readout(ll.CollisionFree())
    probabilities, _ = run_readout(ll.Probabilities())
    values, grouped_success = run_readout(ll.Grouped(ll.CollisionFree(), 10))
    assert_close(values, collision_free.view(3, 10, 7).sum(2))
    assert_close(grouped_success, success)
    values, _ = run_readout(ll.Grouped(ll.CollisionFree(), torch.arange(70) % 10))
    assert_close(values, collision_free.view(3, 7, 10).sum(1))
    values, _ = run_readout(ll.Grouped(ll.Probabilities(), lambda outcomes: outcomes.amax(1) > 1))
    assert_close(values[:, 0], success)
    values, _ = run_readout(ll.Grouped(ll.Probabilities(), 4))
    assert_close(values[:, 0], probabilities[:, :83].sum(1))


@pytest.mark.parametrize("baseline", BASELINES)
@pytest.mark.parametrize("rule", [3, group_by_position, group_by_first_mode])
def test_groups_are_continuous_in_the_noise(rule, baseline):
    detector_options = BASELINES[baseline]
    layer = build_layer(
        ll.Grouped(ll.Probabilities(), rule), detectors=ll.Detector(**detector_options)
    )
    x = torch.rand(4, 5)
    for variant in build_perturbed_variants(layer, detector_options):
        assert_close(variant(x), layer(x), 1e-7)


@pytest.mark.parametrize(
    "options",
    [
        {"readout": ll.Grouped(ll.Probabilities(), [0, 2, 1, 1, 0] * 7)},
        {"readout": ll.Grouped(ll.Grouped(ll.Probabilities(), 7), 2)},
        {"readout": ll.Grouped(ll.CollisionFree(), 3)},
        {"readout": ll.Grouped(ll.Marginal([0, 3]), 3)},
        {"readout": ll.Grouped(ll.BinCounts([[0, 1], [2, 3, 4]]), 2)},
        {"readout": ll.Grouped(ll.Outcomes([STATE, [0, 3, 0, 0, 0]]), [1, 0])},
        {"readout": ll.Grouped(ll.Correlations(), 4)},
        {"readout": ll.Grouped(ll.Probabilities(), 3), "heralds": {4: 1}},
        {"readout": ll.Grouped(ll.DualRail(), 2), "heralds": {4: 1}},
        {"readout": ll.MeanCounts()},
        {"readout": ll.Correlations()},
        {"readout": ll.DualRail(), "heralds": {4: 1}},
    ],
    ids=str,
)
def test_readouts_with_fixed_columns_are_continuous_in_the_noise(options):
    layer = build_layer(**options)
    x = torch.rand(4, 5)
    for variant in build_perturbed_variants(layer, {}):
        assert_close(variant(x), layer(x), 1e-6)


@pytest.mark.parametrize(
    "readout",
    [
        ll.Probabilities(),
        ll.CollisionFree(),
        ll.Marginal([0, 3]),
        ll.BinCounts([[0, 1], [2, 3, 4]]),
    ],
    ids=repr,
)
def test_noise_adds_columns_and_keeps_the_ideal_ones(readout):
    layer = build_layer(readout)
    x = torch.rand(4, 5)
    for variant in build_perturbed_variants(layer, {}):
        columns = (layer.outcomes[:, None] == variant.outcomes).all(2).nonzero()[:, 1]
        assert_close(variant(x)[:, columns], layer(x), 1e-6)


def test_groups_are_continuous_with_feed_forward_and_shots():
    empty = ll.Circuit(3)
    circuit = empty.mesh().measure([2], {1: empty.inject(2).mesh()}, record=True)
    layer = ll.PhotonicLayer(circuit, [1, 1, 0], ll.Grouped(ll.Probabilities(), 3)).double()
    for noise in (ll.Noise(transmittance=1 - EPSILON), ll.Noise(g2=EPSILON)):
        assert_close(layer.variant(noise=noise)(), layer(), 1e-7)
        assert_close(layer.variant(noise=noise, shots=10**8)(), layer(), 1e-3)


def test_an_added_outcome_joins_its_nearer_ideal_neighbour():
    detector = ll.Detector(efficiency=0.5, dark_count=0.1)
    ungrouped = ll.PhotonicLayer(ll.Circuit(2).bs(0, 1.0), [1, 1], detectors=detector).double()
    layer = ungrouped.variant(readout=ll.Grouped(ll.Probabilities(), 3))
    groups = [
        [(3, 1), (3, 0), (2, 2), (2, 1), (2, 0)],
        [(1, 3), (1, 2), (1, 1), (1, 0)],
        [(0, 3), (0, 2), (0, 1), (0, 0)],
    ]
    probabilities = dict(zip(map(tuple, ungrouped.outcomes.tolist()), ungrouped(), strict=True))
    assert_close(layer(), [sum(probabilities[outcome] for outcome in group) for group in groups])
    assert_close(layer().sum(), 1)


def test_a_function_of_the_counts_assigns_added_outcomes_itself():
    readout = ll.Grouped(ll.Probabilities(), lambda outcomes: 3 - outcomes.sum(1))
    layer = build_layer(readout, noise=ll.Noise(transmittance=0.5))
    assert_close(layer(torch.rand(5)), [1 / 8, 3 / 8, 3 / 8, 1 / 8])


def test_a_list_may_cover_the_noisy_columns():
    ungrouped = build_layer(noise=ll.Noise(transmittance=0.5))
    layer = ungrouped.variant(readout=ll.Grouped(ll.Probabilities(), torch.arange(56) % 2))
    x = torch.rand(5)
    assert_close(layer(x), ungrouped(x).view(28, 2).sum(0))


def test_groups_when_no_ideal_outcome_is_accepted():
    readout = ll.Grouped(ll.Probabilities(), 3)
    noise = ll.Noise(transmittance=0.5)
    layer = build_layer(readout, noise=noise, postselect=lambda outcomes: outcomes.sum(1) % 2 == 0)
    x = torch.rand(5)
    assert_close(layer.variant(detectors=ll.Detector(dark_count=EPSILON))(x), layer(x), 1e-7)
    with pytest.raises(ValueError, match=r"groups=3 .* give groups as a function"):
        build_layer(readout, noise=ll.Noise(g2=0.1), min_photons=4)
    readout = ll.Grouped(ll.Probabilities(), group_by_first_mode)
    assert build_layer(readout, noise=ll.Noise(g2=0.1), min_photons=4).out_features == 2


def test_trained_noise_at_its_bound_has_a_finite_log_likelihood():
    noise = ll.Noise(transmittance=torch.nn.Parameter(torch.tensor(1.0)))
    readout = ll.Grouped(ll.Probabilities(), lambda outcomes: outcomes.sum(1))
    values = build_layer(readout, noise=noise)(torch.rand(5))
    assert values.log().isfinite().all()
    assert_close(values, [0, 0, 0, 1])


def test_copies_keep_the_groups():
    layer = build_layer(ll.Grouped(ll.Probabilities(), 3), noise=ll.Noise(transmittance=0.7))
    x = torch.rand(4, 5)
    for clone in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_close(clone(x), layer(x), 0)
        assert clone.readout.groups == 3


@pytest.mark.parametrize(
    ("readout", "expected"),
    [
        (ll.Grouped(ll.MeanCounts(), 2), 1),
        (ll.Grouped(ll.Grouped(ll.Correlations(), 4), 2), 1),
        (ll.Grouped(ll.Probabilities(), 4), 1 / 4),
    ],
)
def test_surrogate_scales_groups_like_their_readout(readout, expected):
    assert build_layer(readout, gradient=ll.Surrogate((4,))).estimator.typical_value == expected
