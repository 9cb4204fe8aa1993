"""The basic readouts against Perceval, and their errors."""

import math

import numpy as np
import perceval as pcvl
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import (
    TOLERANCE,
    assert_close,
    build_encoding_circuit,
    build_perceval_backend,
    circuits,
    states,
)

import lightloom as ll


@pytest.mark.parametrize("dtype", TOLERANCE)
@given(circuit=circuits(), data=st.data())
def test_every_readout_matches_perceval(dtype, circuit, data):
    state = data.draw(states(circuit.modes, min_photons=1))
    layer = ll.PhotonicLayer(circuit, state, dtype=dtype)
    x = torch.randn(circuit.features, dtype=dtype)
    backend = build_perceval_backend(layer.bound_circuit(x), state)
    outcomes = layer.outcomes.numpy()
    expected = np.array(backend.all_prob())

    def assert_readout(readout, values, run=lambda other: other(x)):
        other = ll.PhotonicLayer(circuit, state, readout, dtype=dtype)
        other.load_state_dict(layer.state_dict())
        assert_close(run(other), values, TOLERANCE[dtype])

    assert_readout(ll.Probabilities(), expected)
    assert_readout(
        ll.Amplitudes(),
        [backend.prob_amplitude(pcvl.BasicState(outcome.tolist())) for outcome in outcomes],
    )
    assert_readout(ll.MeanCounts(), expected @ outcomes)
    collision_free = expected[outcomes.max(1) < 2]
    if collision_free.sum() > 0.01:
        assert_readout(ll.CollisionFree(), collision_free / collision_free.sum())
        assert_readout(
            ll.CollisionFree(), collision_free / collision_free.sum(), lambda other: other.run(x)[0]
        )
        assert_readout(ll.CollisionFree(), collision_free.sum(), lambda other: other.run(x)[1])


def test_the_vacuum_stays_the_vacuum():
    layer = ll.PhotonicLayer(build_encoding_circuit(3), [0, 0, 0])
    x = torch.rand(2, 3)
    for readout in [ll.Probabilities(), ll.Amplitudes(), ll.CollisionFree()]:
        assert_close(layer.variant(readout=readout)(x), np.ones((2, 1)))
    assert_close(layer.variant(readout=ll.MeanCounts())(x), np.zeros((2, 3)))


def test_mean_counts_at_200_modes_and_50_photons():
    layer = ll.PhotonicLayer(build_encoding_circuit(200), [1, 0, 0, 0] * 50, ll.MeanCounts())
    x = torch.rand(3, 200)
    means = layer(x)
    assert_close(means, layer.unitary(x.double())[..., ::4].abs().square().sum(-1), 1e-6)
    assert_close(means.sum(1), [50] * 3, 1e-4)
    means[:, 0].sum().backward()
    assert layer.weights.grad.abs().max() > 0


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(
    ("theta", "state"), [(math.pi / 2, [1, 1]), (0.0, [2, 0]), (0.0, [2, 0, 0])]
)
def test_post_selection_that_never_succeeds(theta, state, dtype):
    layer = ll.PhotonicLayer(
        ll.Circuit(len(state)).bs(0, ll.Weight(theta)), state, ll.CollisionFree(), dtype=dtype
    )
    values, success = layer.run()
    assert_close(success, 0)
    for result in (values, layer()):
        assert_close(result, np.full(layer.out_features, 1 / layer.out_features), 1e-6)
        assert torch.autograd.grad(result[0], layer.weights)[0].isfinite().all()


@pytest.mark.parametrize(
    ("readout", "state", "error", "message"),
    [
        (
            lambda: ll.CollisionFree(),
            [2, 2, 0],
            ValueError,
            "no outcomes: state has 4 photons in 3 modes",
        ),
        (lambda: ll.Probabilities, [1, 0, 0], TypeError, "readout must be"),
        (
            lambda: ll.Grouped(ll.Amplitudes(), 2),
            [1, 0, 0],
            ValueError,
            "readout must not be Amplitudes",
        ),
        (
            lambda: ll.Grouped(ll.Probabilities(), 4),
            [1, 0, 0],
            ValueError,
            "groups must be between 1 and 3",
        ),
        (
            lambda: ll.Grouped(ll.Probabilities(), [0, 1]),
            [1, 0, 0],
            ValueError,
            "groups must name a group for each",
        ),
        (
            lambda: ll.Grouped(ll.Probabilities(), [0, -1, 1]),
            [1, 0, 0],
            ValueError,
            "groups must be integers",
        ),
    ],
)
def test_errors_name_the_argument(readout, state, error, message):
    with pytest.raises(error, match=message):
        ll.PhotonicLayer(build_encoding_circuit(3), state, readout())


def test_jobs_too_large_for_memory_are_refused():
    with pytest.raises(MemoryError, match=r"1,503,232,609,098 outcomes.* GB.*MeanCounts"):
        ll.PhotonicLayer(build_encoding_circuit(32), [1, 0] * 16)
    means = ll.PhotonicLayer(build_encoding_circuit(32), [1, 0] * 16, ll.MeanCounts())
    assert means(torch.rand(32)).shape == (32,)
    layer = ll.PhotonicLayer(build_encoding_circuit(14), [1] * 12 + [0, 0])
    with pytest.raises(
        MemoryError, match=r"5,200,300 outcomes here; a batch of 1,000,000.*smaller batch"
    ):
        layer(torch.zeros(14).expand(1_000_000, 14))


@pytest.mark.parametrize(
    ("circuit", "reason"),
    [
        (ll.Circuit(3).encode().mesh(), "straight after a Fock input"),
        (
            ll.Circuit(3).permute([2, 0, 1]).ps(2, ll.Feature(0)).mesh(),
            "straight after a Fock input",
        ),
        (ll.Circuit(3).mesh().encode(), "straight before counting"),
        (ll.Circuit(3).bs(0).ps(0, ll.Feature(0)).bs(1), "straight before counting"),
        (ll.Circuit(3).bs(1, ll.Feature(0)).mesh(), "no light reaches"),
    ],
)
def test_features_with_no_effect_are_refused(circuit, reason):
    with pytest.raises(ValueError, match=reason):
        ll.PhotonicLayer(circuit, [1, 0, 0])


def test_amplitudes_depend_on_a_final_phase():
    layer = ll.PhotonicLayer(ll.Circuit(1).encode(), [2], ll.Amplitudes())
    assert_close(layer(torch.tensor([0.3], dtype=torch.float64)), [np.exp(0.6j)])
