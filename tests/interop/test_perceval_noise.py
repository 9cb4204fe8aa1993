"""An imported experiment gives Perceval's numbers under every noise, or is refused."""

import math

import numpy as np
import perceval as pcvl
import pytest
import torch
from fake_platform import create_local_computer
from oracles import assert_close, sample_unitary

import lightloom as ll

ROUNDING = {"phase_imprecision": 0.25}


def build_experiment(circuit, state, **noise):
    experiment = pcvl.Experiment(circuit, pcvl.NoiseModel(**noise))
    experiment.with_input(pcvl.BasicState(state))
    experiment.min_detected_photons_filter(0)
    return experiment


def assert_matches_perceval(layer, experiment):
    computer = pcvl.SimulatedComputer("SLOS")
    computer.noise = experiment.noise  # Perceval takes phase noise only from the computer.
    result = pcvl.ExecutionFactory(computer, experiment).probs(precision=0.0)
    expected = {tuple(state): probability for state, probability in result["results"].items()}
    values, success = layer.double().run()
    assert_close(values, [expected.get(tuple(row), 0) for row in layer.outcomes.tolist()], 1e-6)
    assert_close(success, result["global_perf"], 1e-6)


def build_mixed_circuit():
    """Return a circuit with every kind of component that has a phase."""
    nested = pcvl.PS(-0.9) // pcvl.PS(0.12) // pcvl.PS(0.12)
    circuit = pcvl.Circuit(3) // pcvl.Unitary(sample_unitary(3).numpy()) // (1, nested)
    circuit //= pcvl.BS.H(0.8, 0.38, 0.11, 2.1, 0.6)
    return circuit // (2, pcvl.PS(7.0)) // (1, pcvl.BS.Ry(1.1, phi_bl=0.3)) // pcvl.BS()


def import_interferometer(phase, parameters):
    return ll.from_perceval(pcvl.BS() // pcvl.PS(phase) // pcvl.BS(), parameters)


def test_splitter_phases_and_unitaries_are_not_rounded():
    splitters = pcvl.BS() // pcvl.BS(phi_tl=0.38)
    unitary = pcvl.Unitary(pcvl.BS(1.0).compute_unitary())
    for circuit, expected in [(splitters, 0.035668), (unitary, 0.770151)]:
        layer = ll.from_perceval(build_experiment(circuit, [1, 0], **ROUNDING))
        assert_close(layer()[0], expected, 1e-6)
    native = ll.Circuit(2).block(pcvl.BS(1.0).compute_unitary())
    assert_close(ll.PhotonicLayer(native, [1, 0], noise=ll.Noise(**ROUNDING))()[0], 0.814087, 1e-6)


def test_splitter_phases_and_unitaries_get_no_phase_error():
    circuit = pcvl.BS(phi_tr=0.38) // pcvl.Unitary(sample_unitary(2).numpy()) // pcvl.BS()
    layer = ll.from_perceval(build_experiment(circuit, [1, 0], phase_error=1.0))
    assert_matches_perceval(layer, build_experiment(circuit, [1, 0]))


@pytest.mark.parametrize(
    "noise",
    [
        ROUNDING,
        {"phase_imprecision": 0.4, "transmittance": 0.6, "indistinguishability": 0.8},
        {"phase_imprecision": 0.7, "brightness": 0.7, "g2": 0.05, "g2_distinguishable": False},
    ],
)
def test_noisy_experiment_round_trips(noise):
    experiment = build_experiment(build_mixed_circuit(), [1, 0, 1], **noise)
    layer = ll.from_perceval(experiment)
    assert_matches_perceval(layer, experiment)
    assert_matches_perceval(layer, ll.to_perceval(layer))
    reloaded = ll.Circuit.from_json(ll.from_perceval(build_mixed_circuit()).to_json())
    assert_matches_perceval(
        ll.PhotonicLayer(reloaded, [1, 0, 1], noise=ll.Noise(**noise)), experiment
    )
    assert_close(layer.variant(computer=create_local_computer(), shots=10**9)(), layer(), 1e-3)


def test_variable_splitter_phase_is_not_rounded():
    circuit = pcvl.BS() // pcvl.BS(phi_bl=pcvl.P("phi"))
    imported = ll.from_perceval(circuit, {"phi": ll.Feature(0)})
    layer = ll.PhotonicLayer(imported, [1, 0], noise=ll.Noise(**ROUNDING))
    x = torch.tensor([[0.38], [1.1]])
    expected = layer.variant(noise=None)(x)
    assert_close(layer(x), expected, 1e-6)
    assert_close(layer.variant(computer=create_local_computer(), shots=10**9)(x), expected, 1e-3)


def test_sum_of_terms_is_rounded_once():
    phase = 2 * pcvl.P("a") + pcvl.P("b") + 0.12
    circuit = import_interferometer(phase, {"a": ll.Weight(0.06), "b": ll.Feature(0)})
    x = torch.tensor([[0.12], [0.3], [7.0]])
    rounded = ((x[:, 0] + 0.24) % math.tau / 0.25).round() * 0.25
    expected = (rounded / 2).sin() ** 2
    layer = ll.PhotonicLayer(circuit, [1, 0], noise=ll.Noise(**ROUNDING))
    assert_close(layer(x)[:, 0], expected, 1e-6)
    [gradient] = torch.autograd.grad(layer(x)[:, 0].sum(), layer.weights)
    assert_close(gradient, [rounded.sin().sum()], 1e-5)

    hardware_layer = layer.variant(computer=create_local_computer(), shots=10**9)
    assert_close(hardware_layer(x)[:, 0], expected, 1e-3)
    for copy in (ll.Circuit.from_json(circuit.to_json()), circuit.inverse().inverse()):
        assert_close(ll.PhotonicLayer(copy, [1, 0], noise=layer.noise)(x)[:, 0], expected, 1e-6)
    bound = layer.bound_circuit(x[0])
    assert_close(ll.PhotonicLayer(bound, [1, 0], noise=layer.noise)()[0], expected[0], 1e-6)


def test_inverse_keeps_adjacent_sums_apart():
    a = pcvl.P("a")
    circuit = pcvl.BS() // pcvl.PS(a + 0.1) // pcvl.PS(2 * a + 0.3) // pcvl.BS()
    inverse = ll.from_perceval(circuit, {"a": ll.Weight(0.1)}).inverse()
    expected = ll.Circuit(2).bs(0).ps(0, 0.2).ps(0, 0.5).bs(0).inverse()
    layers = [ll.PhotonicLayer(c, [1, 0], noise=ll.Noise(**ROUNDING)) for c in (inverse, expected)]
    assert_close(layers[0](), layers[1](), 1e-6)


def test_sum_of_terms_gets_one_phase_error():
    circuit = import_interferometer(pcvl.P("a") + pcvl.P("b") + 1, {"a": ll.Feature(0)})
    layer = ll.PhotonicLayer(circuit, [1, 0], noise=ll.Noise(phase_error=0.1)).double()
    torch.nn.init.zeros_(layer.weights)
    errors = 2 * layer(torch.zeros(2000, 1).double())[:, 0].sqrt().asin() - 1
    assert 0.099 < errors.abs().max() <= 0.1


def test_sum_of_terms_is_exported_as_one_phase_shifter():
    circuit = import_interferometer(2 * pcvl.P("a") + pcvl.P("b") + 1, {"b": ll.Feature(0)})
    exported = ll.to_perceval(circuit)
    assert exported.ncomponents() == 3
    for parameter in exported.get_parameters():
        parameter.set_value({"w0": 0.3, "x0": 9.0}[parameter.name])
    assert_close(np.array(exported.compute_unitary()), circuit.bind([0.3], [9.0]).unitary(), 1e-10)


def test_noise_flags_do_not_change_journal_keys_without_phase_noise(platform):
    imported = ll.from_perceval(pcvl.BS() // pcvl.BS(phi_tl=0.38))
    native = ll.Circuit(2).bs(0).ps(0, 0.38).bs(0)
    platform.kind = "simulator"
    for noise, job_count in [(None, 1), (ll.Noise(**ROUNDING), 3)]:
        for circuit in (native, imported):
            computer = platform.create_computer()
            ll.PhotonicLayer(circuit, [1, 0], noise=noise, computer=computer, shots=100)()
        assert len(platform.jobs) == job_count


@pytest.mark.parametrize(
    "noise",
    [{"transmittance": 0.5}, {"brightness": 0.5}, {"g2": 0.1}, {"indistinguishability": 0.5}],
)
@pytest.mark.parametrize("terms", [[[1, 1], [2, 0]], [[1, 1]]])
def test_state_vector_under_source_noise_or_loss_is_refused(noise, terms):
    experiment = pcvl.Experiment(pcvl.BS(), pcvl.NoiseModel(**noise))
    state = pcvl.StateVector()
    for term in terms:
        state += pcvl.BasicState(term)
    experiment.with_input(state)
    with pytest.raises(ValueError, match=f"superposed input.*{next(iter(noise))}"):
        ll.from_perceval(experiment)


@pytest.mark.parametrize("detector", [pcvl.Detector.threshold(), pcvl.Detector.ppnr(2, 2, 0.8)])
def test_default_photon_filter_is_imported(detector):
    experiment = pcvl.Experiment(build_mixed_circuit())
    for mode in range(3):
        experiment.add(mode, detector)
    experiment.with_input(pcvl.BasicState([1, 0, 1]))
    assert_matches_perceval(ll.from_perceval(experiment), experiment)
