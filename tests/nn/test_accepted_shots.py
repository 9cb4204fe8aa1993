"""Rows in which post-selection accepts no shot."""

import re

import numpy as np
import pytest
import torch
from oracles import assert_close, build_encoding_circuit

import lightloom as ll
from lightloom.nn.hardware import Computer, DetectionCounts
from lightloom.nn.shots import NoAcceptedShotsError, ShotStatistics

READOUTS = [
    ll.Probabilities(),
    ll.MeanCounts(),
    ll.Correlations(),
    ll.Marginal([0]),
    ll.Grouped(ll.Probabilities(), 3),
]


class FixedComputer(Computer):
    """Returns `accepted_shots[row]` shots with three photons, and the others with one."""

    def __init__(self, accepted_shots):
        self.accepted_shots = accepted_shots

    def build_count_function(self, experiment, branch_circuits):
        outcomes = np.array([[1, 1, 1, 0], [1, 0, 0, 0]])
        return lambda inputs, shots: [
            DetectionCounts(outcomes, np.array([count, shots - count]), 1.0)
            for count in self.accepted_shots
        ]


def build_lossy_layer(**options):
    """The success probability is 0.001."""
    noise = ll.Noise(transmittance=0.1)
    options = {"noise": noise, "min_photons": 3, "shots": 1000} | options
    return ll.PhotonicLayer(build_encoding_circuit(4), [1, 1, 1, 0], **options)


@pytest.mark.parametrize("enumerates", [True, False])
@pytest.mark.parametrize("readout", READOUTS, ids=repr)
def test_error_names_the_success_probability_and_enough_shots(readout, enumerates, monkeypatch):
    monkeypatch.setattr("lightloom.nn.shots.should_enumerate", lambda *_: enumerates)
    layer = build_lossy_layer(readout=readout)
    x = torch.rand(20, 4)
    message = r"of 20 rows have no accepted shot with shots=1000: the success probability is 0.001,"
    for function in (layer, layer.run):
        with pytest.raises(ValueError, match=message) as error:
            function(x)
    shots = int(re.search(r"about ([\d,]+) shots", str(error.value))[1].replace(",", ""))
    assert shots == 7600
    assert layer.variant(shots=shots)(x).isfinite().all()


@pytest.mark.parametrize("gradient", [ll.ParameterShift(), ll.SPSA(), ll.Surrogate((4,))], ids=repr)
def test_gradient_estimators_raise_too(gradient):
    with pytest.raises(NoAcceptedShotsError, match=r"success probability is 0.001,"):
        build_lossy_layer(gradient=gradient)(torch.rand(20, 4))


def test_measure_returns_empty_rows_with_their_counts():
    values, success, accepted_shots = build_lossy_layer().measure(torch.rand(50, 4))
    is_empty = accepted_shots == 0
    assert 0 < is_empty.sum() < 50
    assert_close(success, accepted_shots / 1000, 1e-9)
    assert_close(values[is_empty], np.full((is_empty.sum(), 20), 1 / 20), 1e-8)


def test_accepted_shots_are_exact_beyond_the_precision_of_float32():
    layer = ll.PhotonicLayer(ll.Circuit(2).bs(0), [1, 0], heralds={1: 0}, shots=10**12)
    accepted_shots = torch.stack([layer.measure()[2] for _ in range(20)])
    assert (accepted_shots % 2).any()


def test_error_for_impossible_and_underflowing_success():
    impossible = ll.PhotonicLayer(ll.Circuit(2), [1, 0], heralds={1: 1}, shots=10)
    with pytest.raises(NoAcceptedShotsError, match="probability is 0, so no number of shots"):
        impossible()
    with pytest.raises(NoAcceptedShotsError, match=r"is 1e-60, so about 4.6e\+60 shots"):
        build_lossy_layer(noise=ll.Noise(transmittance=1e-20))(torch.rand(4))


def test_error_gives_a_bound_where_outcomes_cannot_be_enumerated():
    noise = ll.Noise(transmittance=0.1)
    circuit = build_encoding_circuit(30)
    layer = ll.PhotonicLayer(
        circuit, [1, 0] * 15, ll.MeanCounts(), noise, min_photons=15, shots=100
    )
    with torch.no_grad(), pytest.raises(NoAcceptedShotsError, match=r"below 0.03, so at least 200"):
        layer(torch.rand(30))


@pytest.mark.parametrize(
    ("accepted_shots", "message"),
    [
        ([0, 4], r"1 of 2 rows .* is about 0.002, so about 2,600 shots"),
        ([0, 0], r"2 of 2 rows .* is below 0.0015, so at least 3,500 shots"),
        ([0, 1000], r"1 of 2 rows .* is below 0.003, so at least 2,000 shots"),
    ],
)
def test_a_computer_reports_its_measured_success(accepted_shots, message):
    layer = build_lossy_layer(noise=None, computer=FixedComputer(accepted_shots))
    x = torch.rand(2, 4)
    with pytest.raises(NoAcceptedShotsError, match=message):
        layer(x)
    assert layer.measure(x)[2].tolist() == accepted_shots


def test_shifted_rows_with_no_accepted_shot_leave_the_gradient_unbiased():
    # At a shift of π, the photon never reaches the accepted modes.
    circuit = ll.Circuit(3).bs(1).ps(1, ll.Weight(torch.pi / 2)).bs(1).bs(0, ll.Weight(1.0))
    exact = ll.PhotonicLayer(circuit, [0, 1, 0], heralds={2: 0}).double()
    sampled = exact.variant(shots=10**8, gradient=ll.ParameterShift())
    expected = torch.autograd.grad(exact()[0], exact.weights)[0]
    assert_close(torch.autograd.grad(sampled()[0], exact.weights)[0], expected, 1e-3)


def test_statistics_cover_all_calls_inside_the_context():
    first = build_lossy_layer(computer=FixedComputer([7, 3]))
    second = build_lossy_layer(computer=FixedComputer([20]))
    with ShotStatistics() as statistics:
        first(torch.rand(2, 4))
        second.run(torch.rand(4))
        first.variant(shots=None, computer=None)(torch.rand(5, 4))
    second(torch.rand(4))
    assert (statistics.row_count, statistics.min_accepted, statistics.mean_accepted) == (3, 3, 10)
