import math
import pickle

import numpy as np
import perceval as pcvl
import pytest
import torch
from goodness_of_fit import assert_fits
from hypothesis import given
from hypothesis import strategies as st
from oracles import (
    assert_close,
    build_encoding_circuit,
    build_perceval_circuit,
    sample_unitary,
    states,
)

import lightloom as ll

SPLITTER = ll.Circuit(2).bs(0)
INTERFEROMETER = SPLITTER.ps(0, 0.38).bs(0)
FOURIER = ll.Circuit(3).block(np.fft.fft(np.eye(3)) / math.sqrt(3))


def compute_distribution(circuit, state, noise, **options):
    layer = ll.PhotonicLayer(circuit, state, noise=noise, dtype=torch.float64, **options)
    return dict(zip(map(tuple, layer.outcomes.tolist()), layer().tolist(), strict=True))


@pytest.mark.parametrize(
    ("circuit", "state", "noise", "outcome", "expected"),
    [
        (SPLITTER, [1, 1], {"indistinguishability": 0.81}, (1, 1), 0.095),
        (FOURIER, [1, 1, 1], {"indistinguishability": 0.81}, (1, 1, 1), 0.2762222),
        (ll.Circuit(1), [1], {"g2": 0.1}, (2,), 0.0557281),
        (ll.Circuit(1), [1], {"g2": 0.1, "brightness": 0.5}, (2,), 0.0131670),
        (SPLITTER, [1, 1], {"g2": 0.1}, (3, 0), 0.0263112),
        (SPLITTER, [1, 1], {"g2": 0.1, "g2_distinguishable": False}, (3, 0), 0.0394669),
        (SPLITTER, [1, 1], {"transmittance": 0.8}, (2, 0), 0.32),
        (SPLITTER, [1, 1], {"transmittance": 0.8}, (1, 0), 0.16),
        (SPLITTER, [1, 1], {"transmittance": 0.8}, (0, 0), 0.04),
        (SPLITTER, [1, 1], {"overlaps": [[1, 0.9j], [-0.9j, 1]]}, (1, 1), 0.095),
        (
            SPLITTER,
            [180, 0],
            {"transmittance": 0.5},
            (45, 45),
            math.comb(180, 90) * math.comb(90, 45) / 2**270,
        ),
        (SPLITTER, [0, 0], {"g2": 0.1, "transmittance": 0.5}, (0, 0), 1),
        (INTERFEROMETER, [1, 0], {"phase_imprecision": 0.25}, (1, 0), 0.0612087),
    ],
)
def test_known_values(circuit, state, noise, outcome, expected):
    assert compute_distribution(circuit, state, ll.Noise(**noise))[outcome] == pytest.approx(
        expected, abs=1e-7
    )


@given(
    state=states(3, max_photons=3, min_photons=1),
    noise=st.fixed_dictionaries(
        {},
        optional={
            "brightness": st.floats(0.3, 1),
            "indistinguishability": st.floats(0, 1),
            "g2": st.floats(0.01, 0.4),
            "g2_distinguishable": st.booleans(),
            "transmittance": st.floats(0.2, 1),
            "phase_imprecision": st.floats(0.05, 0.6),
        },
    ),
    detector=st.sampled_from([("pnr",), ("threshold",), ("ppnr", 3), ("ppnr", 4, 2)]),
)
def test_distributions_match_perceval(state, noise, detector):
    circuit = ll.Circuit(3).mesh().bind(np.random.default_rng(0).normal(0, 5, 6))
    processor = pcvl.Processor(
        "SLOS", build_perceval_circuit(circuit), noise=pcvl.NoiseModel(**noise)
    )
    for mode in range(3):
        processor.add(mode, getattr(pcvl.Detector, detector[0])(*detector[1:]))
    processor.min_detected_photons_filter(0)
    processor.with_input(pcvl.BasicState(state))
    expected = {
        tuple(outcome): probability
        for outcome, probability in processor.probs(precision=0)["results"].items()
    }
    own_detector = (
        ll.Detector() if detector[0] == "pnr" else getattr(ll.Detector, detector[0])(*detector[1:])
    )
    actual = compute_distribution(circuit, state, ll.Noise(**noise), detectors=own_detector)
    outcomes = sorted(expected | actual)
    assert_close(
        [actual.get(key, 0) for key in outcomes], [expected.get(key, 0) for key in outcomes], 1e-6
    )
    assert list(actual) == sorted(actual, reverse=True)


def test_a_herald_under_loss():
    layer = ll.PhotonicLayer(
        SPLITTER, [1, 1], noise=ll.Noise(transmittance=0.8), heralds={1: 0}
    ).double()
    values, success = layer.run()
    assert layer.outcomes.tolist() == [[2], [1], [0]]
    assert_close(values, [8 / 13, 4 / 13, 1 / 13])
    assert_close(success, 0.52)


@pytest.mark.parametrize(
    ("readout", "expected"), [(ll.Probabilities(), [0.5, 0.5]), (ll.MeanCounts(), [0])]
)
def test_a_noisy_herald_with_zero_probability(readout, expected):
    circuit = ll.Circuit(2).bs(0, ll.Weight(0.0))
    noise = ll.Noise(transmittance=0.8)
    layer = ll.PhotonicLayer(circuit, [2, 0], readout, noise, heralds={1: 1})
    values, success = layer.run()
    assert_close(values, expected)
    assert_close(success, 0)
    assert_close(torch.autograd.grad(1e12 * values[0], layer.weights)[0], [0])


def test_phase_noise_applies_to_a_fixed_block():
    unitary = sample_unitary(3)
    noise = ll.Noise(phase_imprecision=0.25)
    with_block = compute_distribution(ll.Circuit(4).block(unitary, 1), [0, 1, 1, 0], noise)
    assert with_block == pytest.approx(
        compute_distribution(ll.Circuit(4).then(ll.decompose(unitary), 1), [0, 1, 1, 0], noise)
    )
    assert with_block != pytest.approx(
        compute_distribution(ll.Circuit(4).block(unitary, 1), [0, 1, 1, 0], None), abs=1e-3
    )


def test_phase_error_is_uniform_and_new_for_each_sample():
    circuit = SPLITTER.ps(0, ll.Feature(0)).bs(0)
    layer = ll.PhotonicLayer(circuit, [1, 0], noise=ll.Noise(phase_error=0.5)).double()
    errors = 2 * layer(torch.ones(20_000, 1))[:, 0].sqrt().asin() - 1
    assert_fits(
        ((errors + 0.5) * 10).floor().long()[:, None], torch.arange(10)[:, None], np.full(10, 0.1)
    )


def test_gradients_pass_the_rounding_of_phases():
    weight = ll.Weight(-0.38)
    circuit = SPLITTER.then(ll.Circuit(2).ps(0, weight).inverse()).bs(0)
    layer = ll.PhotonicLayer(circuit, [1, 0], noise=ll.Noise(phase_imprecision=0.25)).double()
    layer()[0].backward()
    assert_close(layer.weights.grad, [-math.sin(0.5) / 2])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"readout": ll.Correlations()},
        {"readout": ll.Marginal([1])},
        {"detectors": ll.Detector.threshold()},
    ],
)
@pytest.mark.parametrize("is_measured", [False, True])
def test_noise_parameters_are_differentiable(options, is_measured):
    circuit = ll.Circuit(3).block(sample_unitary(3))
    circuit = circuit.measure([0], {1: ll.Circuit(3).bs(1)}) if is_measured else circuit
    names = ("brightness", "indistinguishability", "g2", "transmittance")
    tensors = [
        torch.tensor(v, dtype=torch.float64, requires_grad=True)
        for v in (0.8, 0.7, 0.1, [0.9, 0.8, 0.7])
    ]
    layer = ll.PhotonicLayer(
        circuit, [1, 1, 0], noise=ll.Noise(**dict(zip(names, tensors, strict=True))), **options
    ).double()

    def evaluate(*tensors):
        return torch.func.functional_call(
            layer, {f"noise.{n}": v for n, v in zip(names, tensors, strict=True)}
        )

    assert torch.autograd.gradcheck(evaluate, tensors)


@pytest.mark.parametrize("readout", [ll.Probabilities(), ll.BinCounts([[0, 2], [1]])])
def test_second_photons_of_certain_sources(readout):
    """A constant brightness of 1 makes them independent factors, and a tensor of 1 does not."""
    g2 = torch.tensor([0.1, 0.3, 0.2], dtype=torch.float64, requires_grad=True)
    results = []
    for brightness in (1, torch.tensor(1.0)):
        noise = ll.Noise(
            g2=g2, brightness=brightness, indistinguishability=[0.7, 1, 0.4], transmittance=0.8
        )
        layer = ll.PhotonicLayer(
            ll.Circuit(3).block(sample_unitary(3)), [2, 0, 1], readout, noise
        ).double()
        values = layer()
        results.append([values, *torch.autograd.grad(values.cos().sum(), layer.noise.g2)])
    torch.testing.assert_close(*results, atol=1e-12, rtol=0)


def test_casting_a_layer_keeps_its_noise():
    parameter = torch.tensor(0.5, requires_grad=True)
    gram = [[1, 0.9j], [-0.9j, 1]]
    layer = ll.PhotonicLayer(
        SPLITTER, [1, 1], noise=ll.Noise(transmittance=parameter, overlaps=gram)
    ).to(torch.float64)
    parameter.data.fill_(1)
    assert_close(layer()[1], 0.095)


def test_overlaps_are_differentiable():
    gram = torch.tensor([[1, 0.5j], [-0.5j, 1]], dtype=torch.complex128, requires_grad=True)
    ll.PhotonicLayer(SPLITTER, [1, 1], noise=ll.Noise(overlaps=gram)).double()()[1].backward()
    assert_close(gram.grad.resolve_conj(), [[0, -0.5j], [0, 0]])  # P(1, 1) = (1 − |overlap|²) / 2


def test_noise_is_recovered_from_sampled_counts():
    truth = ll.Noise(indistinguishability=0.85, transmittance=0.7)
    device = ll.PhotonicLayer(FOURIER, [1, 1, 1], noise=truth, shots=200_000)
    visibility = torch.nn.Parameter(torch.tensor(1.0))
    transmittance = torch.nn.Parameter(torch.tensor(0.4))
    model = device.variant(
        noise=ll.Noise(indistinguishability=visibility, transmittance=transmittance), shots=None
    )
    assert set(model.state_dict()) == {"noise.indistinguishability", "noise.transmittance"}
    frequencies = device()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(400):
        optimizer.zero_grad()
        (-frequencies @ (model() + 1e-4).log()).backward()
        optimizer.step()
    assert_close(torch.stack([visibility, transmittance]), [0.85, 0.7], 0.01)
    assert_close(pickle.loads(pickle.dumps(model))(), model().detach(), 0)


def test_a_parameter_out_of_range_becomes_the_nearest_valid_value():
    parameter = torch.nn.Parameter(torch.tensor(0.5))
    layer = ll.PhotonicLayer(
        SPLITTER, [1, 1], noise=ll.Noise(indistinguishability=parameter, transmittance=parameter)
    )
    for value, expected in [(1.2, [0.5, 0, 0, 0.5, 0, 0]), (-0.1, [0, 0, 0, 0, 0, 1])]:
        parameter.data.fill_(value)
        assert_close(layer(), expected, 1e-6)
        assert torch.autograd.grad(layer()[1], parameter)[0].isfinite()


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: ll.Noise(transmittance=1.5), ValueError, "transmittance must be between 0 and 1"),
        (lambda: ll.Noise(brightness=[1, math.nan]), ValueError, r"brightness\[1\] must be finite"),
        (lambda: ll.Noise(g2=0.6), ValueError, "brightness times g2"),
        (lambda: ll.Noise(phase_error=-1), ValueError, "phase_error must be between"),
        (lambda: ll.Noise(overlaps=[[1, 2], [2, 1]]), ValueError, "overlaps must be a Gram matrix"),
        (lambda: ll.Noise(overlaps=np.eye(2), indistinguishability=0.5), ValueError, "not both"),
        (lambda: setattr(ll.Noise(), "g2", 0.1), AttributeError, "variant"),
        (
            lambda: setattr(ll.PhotonicLayer(SPLITTER, [1, 0]), "shots", 5),
            AttributeError,
            "variant",
        ),
        (
            lambda: setattr(ll.PhotonicLayer(SPLITTER, [1, 0]), "noise", ll.Noise()),
            AttributeError,
            "variant",
        ),
        (
            lambda: compute_distribution(SPLITTER, [1, 1], {"g2": 0.1}),
            TypeError,
            "noise must be a Noise",
        ),
        (
            lambda: compute_distribution(SPLITTER, [1, 1], ll.Noise(transmittance=[1, 1, 1])),
            ValueError,
            "one for each of 2 modes",
        ),
        (
            lambda: compute_distribution(SPLITTER, [1, 1], ll.Noise(overlaps=np.eye(3))),
            ValueError,
            "each of 2 photons",
        ),
        (
            lambda: compute_distribution(SPLITTER, [2, 0], ll.Noise(overlaps=np.eye(2), g2=0.1)),
            ValueError,
            "photons in one mode",
        ),
        (
            lambda: compute_distribution(SPLITTER, ll.AmplitudeEncoding(1), ll.Noise(g2=0.1)),
            ValueError,
            "must be a Fock state",
        ),
        (
            lambda: compute_distribution(SPLITTER.input_block(), [1, 0], ll.Noise(phase_error=0.1)),
            ValueError,
            "would stay ideal",
        ),
        (
            lambda: compute_distribution(
                SPLITTER, [1, 0], ll.Noise(transmittance=0.5), readout=ll.Amplitudes()
            ),
            ValueError,
            "pure state",
        ),
        (
            lambda: compute_distribution(
                build_encoding_circuit(32), [1, 0] * 16, ll.Noise(transmittance=0.5)
            ),
            MemoryError,
            "outcomes.*MeanCounts",
        ),
        (
            lambda: compute_distribution(build_encoding_circuit(32), [1, 0] * 16, ll.Noise(g2=0.1)),
            MemoryError,
            "outcomes.*MeanCounts",
        ),
    ],
)
def test_invalid_noise_is_refused(build, error, message):
    with pytest.raises(error, match=message):
        build()
