"""Readouts and shots at sizes whose outcomes cannot be enumerated."""

import math

import numpy as np
import pytest
import torch
from goodness_of_fit import assert_fits
from oracles import assert_close, build_encoding_circuit, sample_unitary

import lightloom as ll

NOISE = {"brightness": 0.9, "indistinguishability": 0.8, "transmittance": 0.7}


def build_fixed_layer(mode_count, state, readout, noise=None, **options):
    circuit = ll.Circuit(mode_count).block(sample_unitary(mode_count))
    return ll.PhotonicLayer(
        circuit, state, readout, noise and ll.Noise(**noise), dtype=torch.float64, **options
    )


@pytest.mark.parametrize("state", [[1, 0] * 7, [3, 2, 0, 1, 1] + [0] * 9])
def test_selected_outcomes_by_permanents(state):
    layer = ll.PhotonicLayer(build_encoding_circuit(14), state).double()
    indices = [0, 7, 40_000, 77_519]
    x = torch.rand(2, 14, dtype=torch.float64, requires_grad=True)
    selected = layer.variant(readout=ll.Outcomes(layer.outcomes[indices]))
    assert_close(selected(x), layer(x)[:, indices], 1e-15)
    gradient = torch.autograd.grad(selected(x).sum(), x)[0]
    assert_close(gradient, torch.autograd.grad(layer(x)[:, indices].sum(), x)[0], 1e-15)


def test_one_outcome_of_sixteen_photons_in_32_modes():
    layer = ll.PhotonicLayer(
        ll.Circuit(32).block(sample_unitary(32)), [1, 0] * 16, ll.Outcomes([[16] + [0] * 31])
    ).double()
    assert_close(
        layer() / (math.factorial(16) * sample_unitary(32)[0, ::2].abs().square().prod()), [1], 1e-9
    )


@pytest.mark.parametrize(
    "noise", [None, NOISE, {"overlaps": np.full((4, 4), 0.6) + 0.4 * np.eye(4)}]
)
@pytest.mark.parametrize("bins", [[[0, 3], [1]], [[0, 1, 2, 3], [4, 5, 6, 7, 8, 9, 10, 11]]])
def test_the_fourier_method_matches_the_expansion(noise, bins, monkeypatch):
    layer = ll.PhotonicLayer(
        build_encoding_circuit(12),
        [1] * 4 + [0] * 8,
        ll.BinCounts(bins),
        noise and ll.Noise(**noise),
    ).double()
    monkeypatch.setattr("lightloom.nn.bins._MAX_EXPANSION_STEPS", 0)
    x = torch.rand(2, 12, dtype=torch.float64, requires_grad=True)
    assert_close(layer.variant()(x), layer(x))
    assert torch.autograd.gradcheck(layer.variant(), x, fast_mode=True)
    assert layer.variant()(x[:0]).shape == (0, layer.out_features)


@pytest.mark.parametrize(
    ("state", "noise"),
    [([1, 0, 0] * 14, None), ([1, 0, 0] * 14, NOISE), ([7, 6, 5] + [0] * 39, None)],
)
def test_marginals_correlations_and_runs_agree(state, noise):
    marginal = build_fixed_layer(42, state, ll.Marginal([3, 8]), noise)
    probabilities = marginal()
    counts = marginal.outcomes.double()
    correlations = marginal.variant(readout=ll.Correlations())
    pair = (correlations.outcomes[:, [3, 8]] == 1).all(1).nonzero().item()
    assert_close(probabilities @ counts, marginal.variant(readout=ll.MeanCounts())()[[3, 8]], 1e-9)
    assert_close(probabilities @ counts.prod(1), correlations()[pair], 1e-9)
    shot_counts = (marginal.variant(shots=3000)() * 3000).round().long()
    assert_fits(
        marginal.outcomes.repeat_interleave(shot_counts, 0), marginal.outcomes, probabilities
    )


@pytest.mark.parametrize("state", [[180, 0], [15, 15], [28, 2], [40, 40]])
@pytest.mark.parametrize("mode_count", [3, 30])
def test_a_marginal_of_many_photons(state, mode_count):
    # Spreading the other two modes over many changes nothing in the first.
    circuit = (
        ll.Circuit(mode_count).block(sample_unitary(3)).block(sample_unitary(mode_count - 1), 1)
    )
    if mode_count == 30 and state == [40, 40]:
        with pytest.raises(MemoryError, match="outcomes"):
            ll.PhotonicLayer(circuit, state + [0] * 28, ll.Marginal([0]))
        return
    layer = ll.PhotonicLayer(circuit, state + [0] * (mode_count - 2), ll.Marginal([0])).double()
    counts = sum(state) - ll.fock_states(3, sum(state))[:, 0]
    assert_close(
        layer(), torch.bincount(counts, ll.probabilities(sample_unitary(3), [*state, 0])), 1e-8
    )


def test_noisy_runs_fit_the_exact_distribution(monkeypatch):
    monkeypatch.setattr("lightloom.nn.shots.should_enumerate", lambda *_: False)
    detectors = [
        ll.Detector(),
        ll.Detector.ppnr(3, dark_count=0.1),
        ll.Detector.threshold(efficiency=0.8),
    ]
    layer = build_fixed_layer(
        3, [2, 1, 0], ll.Marginal(range(3)), NOISE | {"g2": 0.2}, detectors=detectors
    )
    shot_counts = (layer.variant(shots=200_000)() * 200_000).round().long()
    assert_fits(layer.outcomes.repeat_interleave(shot_counts, 0), layer.outcomes, layer())


def test_post_selected_means_of_a_dilated_image():
    image = torch.rand(2, 14, 14, dtype=torch.float64)
    blocks = ll.dilate(image / (1.7 * torch.linalg.matrix_norm(image, 2, keepdim=True)))
    circuit = ll.Circuit(28).mesh(depth=2, modes=range(14)).input_block()
    state = [1, 0] * 7 + [0] * 14
    layer = ll.PhotonicLayer(
        circuit, state, ll.MeanCounts(), heralds=dict.fromkeys(range(14, 28), 0)
    ).double()
    weights = ll.probabilities(layer.unitary(blocks)[:, :14, :14], state[:14])
    values, success = layer.run(blocks)
    assert_close(success / weights.sum(1), np.ones(2), 1e-9)
    assert_close(
        values, weights @ ll.fock_states(14, 7).double() / weights.sum(1, keepdim=True), 1e-9
    )
    assert_close(layer.float()(blocks.to(torch.complex64)), values, 1e-4)


@pytest.mark.parametrize(
    ("state", "noise"),
    [
        ([2, 0, 3, 0], {"transmittance": [0.9, 0.8, 0.7, 0.6]}),
        (
            [1, 1, 0, 1],
            NOISE | {"brightness": [0.9, 0.5, 1, 0.7], "indistinguishability": [0.9, 0.3, 1, 0.6]},
        ),
        (
            [1, 1, 1, 0],
            {"overlaps": [[1, 0.5j, 0.3], [-0.5j, 1, 0.4], [0.3, 0.4, 1]], "brightness": 0.8},
        ),
        ([0, 1, 0, 0], NOISE),
    ],
)
def test_permanent_shortcuts_match_enumeration_under_noise(state, noise, monkeypatch):
    monkeypatch.setattr("lightloom.nn.bins._MAX_EXPANSION_STEPS", 0)
    for readout, heralds in [(ll.MeanCounts(), {1: 0, 3: 0}), (ll.Marginal([2]), None)]:
        layer = build_fixed_layer(4, state, readout, noise, heralds=heralds)
        enumerated = layer.variant(postselect=lambda outcomes: outcomes.sum(1) >= 0)
        for actual, expected in zip(layer.run(), enumerated.run(), strict=True):
            assert_close(actual, expected)


def test_shots_where_enumeration_exceeds_memory():
    layer = ll.PhotonicLayer(
        build_encoding_circuit(60),
        [1, 0, 0, 0] * 15,
        ll.MeanCounts(),
        ll.Noise(**NOISE, g2=0.02),
        shots=2000,
    )
    x = torch.rand(60, requires_grad=True)
    exact = layer.variant(shots=None)
    assert_close(layer(x), exact(x), 0.06)
    assert_close(*(torch.autograd.grad(model(x)[0], x)[0] for model in (layer, exact)), 1e-7)
    threshold_layer = layer.variant(detectors=ll.Detector.threshold(), shots=50)
    assert threshold_layer.sample(x.expand(2, 1, 60), shots=7)[0].shape == (2, 1, 7, 60)
    with pytest.raises(MemoryError, match="gradient=SPSA"):
        threshold_layer(x)
    assert torch.autograd.grad(threshold_layer.variant(gradient=ll.SPSA())(x).sum(), x)[0].any()


def test_rounding_loses_no_shot():
    # In float32 these probabilities sum to about 1 − 3e-5.
    circuit = ll.Circuit(2).mesh(depth=400, data=True)
    layer = ll.PhotonicLayer(circuit, [1, 1], shots=10**7)
    assert_close(layer(torch.rand(4, circuit.features)).double().sum(1), np.ones(4), 2e-7)


def test_a_seed_fixes_the_shots():
    layer = build_fixed_layer(
        4, [1, 1, 1, 0], ll.Probabilities(), NOISE | {"phase_error": 0.1}, shots=50
    )

    def evaluate_with_seed(seed):
        torch.manual_seed(seed)
        return layer()

    assert torch.equal(evaluate_with_seed(1), evaluate_with_seed(1))
    assert not torch.equal(evaluate_with_seed(1), evaluate_with_seed(2))


@pytest.mark.parametrize(
    ("readout", "options", "error", "message"),
    [
        (lambda: ll.Marginal([4]), {}, ValueError, "readout names mode 4"),
        (lambda: ll.Marginal([0]), {"heralds": {0: 1}}, ValueError, "which is a herald"),
        (lambda: ll.BinCounts([[0], [0, 1]]), {}, ValueError, "bins must not"),
        (lambda: ll.Outcomes([[1, 0, 0]]), {}, ValueError, r"outcomes holds \[1, 0, 0\]"),
        (lambda: ll.Outcomes([[1, 1]]), {}, ValueError, "outcomes must each hold 3"),
        (ll.DualRail, {}, ValueError, "even number"),
        (
            ll.CollisionFree,
            {"detectors": ll.Detector.threshold()},
            ValueError,
            "can see a collision",
        ),
        (ll.Amplitudes, {"shots": 10}, ValueError, "shots count photons"),
        (ll.Amplitudes, {"detectors": ll.Detector.threshold()}, ValueError, "pure state"),
        (ll.Probabilities, {"shots": 0}, ValueError, "shots must be between 1"),
        (ll.Probabilities, {"heralds": {0: 3}}, ValueError, "no outcome can pass"),
        (ll.Probabilities, {"heralds": {3: 0}}, ValueError, "a mode of heralds"),
        (ll.Probabilities, {"heralds": {0: 1, 1: 1, 2: 0}}, ValueError, "at least one mode"),
        (
            ll.Probabilities,
            {"postselect": lambda outcomes: outcomes[0] > 0},
            ValueError,
            "one boolean for each row",
        ),
        (ll.Probabilities, {"detectors": [ll.Detector()]}, ValueError, "one for each of 3 modes"),
        (ll.Probabilities, {"detectors": "threshold"}, TypeError, "detectors must be"),
    ],
)
def test_errors_name_the_argument(readout, options, error, message):
    with pytest.raises(error, match=message):
        build_fixed_layer(3, [1, 1, 0], readout(), **options)
