"""A computer's own detectors and loss are corrected for, or else the layer is refused."""

import perceval as pcvl
import pytest
import torch
from fake_platform import create_local_computer
from oracles import assert_close, sample_unitary

import lightloom as ll

SHOTS = 10**8
THRESHOLD = ll.Detector.threshold()
WEAK_SPLITTER = ll.Circuit(2).bs(0, 0.2)
RANDOM_CIRCUIT = ll.Circuit(3).block(sample_unitary(3))


def assert_matches_simulation(layer, computer):
    assert_close(layer.variant(computer=computer, shots=SHOTS)(), layer(), 3e-3)


def test_threshold_layer_on_a_lossy_chip_is_refused_with_advice_that_works(platform):
    platform.set_detectors([pcvl.Detector.threshold()] * 2)
    platform.set_transmittance(0.05)
    computer = platform.create_computer()
    layer = ll.PhotonicLayer(WEAK_SPLITTER, [1, 1])
    with pytest.raises(ValueError, match=r"such detectors and noise=.*CollisionFree\(\)"):
        layer.variant(computer=computer, shots=SHOTS)
    with pytest.raises(ValueError, match=r"transmittance of 0.05.*CollisionFree.*min_photons=2"):
        layer.variant(computer=computer, shots=SHOTS, detectors=THRESHOLD)
    assert not platform.jobs

    lossy = ll.Noise(transmittance=0.05)
    assert_matches_simulation(layer.variant(detectors=THRESHOLD, noise=lossy), computer)
    layer = ll.PhotonicLayer(RANDOM_CIRCUIT, [1, 1, 0])
    platform.set_detectors([pcvl.Detector.threshold()] * 3)
    computer = platform.create_computer()
    assert_matches_simulation(layer.variant(readout=ll.CollisionFree()), computer)
    assert_matches_simulation(layer.variant(detectors=THRESHOLD, min_photons=2), computer)


def test_loss_that_the_calibration_omits_is_found_in_the_results(platform):
    platform.simulator.noise = pcvl.NoiseModel(transmittance=0.05)
    layer = ll.PhotonicLayer(WEAK_SPLITTER, [1, 1], detectors=THRESHOLD)
    with pytest.raises(ValueError, match=r"detected no photon in 90.*CollisionFree"):
        layer.variant(computer=platform.create_computer(), shots=1000)()


@pytest.mark.parametrize(
    "options",
    [
        {"detectors": THRESHOLD},
        {"detectors": ll.Detector.ppnr(4), "readout": ll.MeanCounts()},
        {"detectors": {1: ll.Detector(max_count=1)}, "heralds": {0: 0}},
        {"detectors": THRESHOLD, "circuit": RANDOM_CIRCUIT.pool([0, 1])},
        {"state": ll.Superposition({(1, 1, 0): 1, (0, 1, 0): 1})},
    ],
)
def test_lossless_layer_that_cannot_recognise_loss_is_refused(options):
    layer = ll.PhotonicLayer(**{"circuit": RANDOM_CIRCUIT, "state": [1, 1, 0]} | options)
    with pytest.raises(ValueError, match="lost photons would also give"):
        layer.variant(computer=create_local_computer(transmittance=0.5), shots=10)
    assert_matches_simulation(layer, create_local_computer())


@pytest.mark.parametrize(
    "options",
    [
        {"detectors": THRESHOLD, "state": [0, 1, 0]},
        {"detectors": ll.Detector(max_count=2)},
        {"detectors": ll.Detector(dark_count=0.1)},
        {"detectors": ll.Detector.ppnr(2), "min_photons": 2},
        {"detectors": ll.Detector(dark_count=0.1), "circuit": RANDOM_CIRCUIT.pool([0, 1])},
    ],
)
@pytest.mark.parametrize("readout", [ll.Probabilities(), ll.MeanCounts()], ids=repr)
def test_lossless_layer_rejects_shots_with_lost_photons(options, readout):
    defaults = {"circuit": RANDOM_CIRCUIT, "state": [1, 1, 0], "readout": readout}
    layer = ll.PhotonicLayer(**defaults | options)
    assert_matches_simulation(layer, create_local_computer(transmittance=0.3))


@pytest.mark.parametrize("transmittance", [1, 0.2])
@pytest.mark.parametrize("balancing", ["none", "default", "requested", "disabled"])
def test_pseudo_resolving_detectors_are_corrected_once(platform, transmittance, balancing):
    platform.set_detectors([pcvl.Detector.ppnr(2)] * 2)
    platform.set_transmittance(transmittance)
    platform.specs.known_mitigations = ["DetectorBalancing"]
    if balancing in ("default", "disabled"):
        platform.specs.default_mitigations = [pcvl.DetectorBalancing()]
    remote = platform.create_remote()
    remote.mitigations = {"requested": [pcvl.DetectorBalancing()], "disabled": []}.get(balancing)
    computer = platform.create_computer(remote)
    layer = ll.PhotonicLayer(ll.Circuit(2).bs(0, 1.0), [1, 1], computer=computer, shots=SHOTS)
    values, success = layer.run()
    assert_close(values, [0.354, 0.292, 0.354], 2e-3)
    assert_close(success, transmittance**2, 2e-3)
    assert success <= 1


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"readout": ll.Correlations()},
        {"heralds": {2: 1}},
        {"detectors": ll.Detector.ppnr(5), "min_photons": 3},
        {"detectors": ll.Detector(dark_count=0.1)},
        {"noise": ll.Noise(indistinguishability=0.5)},
    ],
)
def test_uneven_detectors_are_corrected(platform, options):
    platform.kind = "simulator"
    platform.set_detectors(
        [pcvl.Detector.ppnr(3, 3, 0.5), pcvl.BSLayeredPPNR(2), pcvl.Detector.ppnr(None, None, 0.8)]
    )
    layer = ll.PhotonicLayer(RANDOM_CIRCUIT, [1, 1, 1], **options)
    assert_matches_simulation(layer, platform.create_computer())


def test_feedforward_paths_are_corrected(platform):
    platform.set_detectors([pcvl.Detector.ppnr(3)] * 4)
    platform.set_transmittance(0.5)
    layer = ll.PhotonicLayer(RANDOM_CIRCUIT.pool([0, 1]).bs(1), [1, 1, 0])
    assert_matches_simulation(layer, platform.create_computer())


def test_single_shots_are_thinned_to_the_corrected_distribution(platform):
    platform.set_detectors([pcvl.Detector.ppnr(2)] * 2)
    computer = platform.create_computer()
    layer = ll.PhotonicLayer(ll.Circuit(2).bs(0, 1.0), [1, 1], computer=computer, shots=1)
    readings, is_accepted = layer.sample(shots=40_000)
    frequencies = torch.bincount(readings[is_accepted][:, 1]) / is_accepted.sum()
    assert_close(frequencies, [0.354, 0.292, 0.354], 0.015)


def test_lossy_layer_needs_the_detectors_of_the_chip(platform):
    platform.set_detectors([pcvl.Detector.ppnr(2)] * 2)
    platform.set_transmittance(0.5)
    computer = platform.create_computer()
    layer = ll.PhotonicLayer(ll.Circuit(2).bs(0, 1.0), [1, 1], noise=ll.Noise(transmittance=0.5))
    with pytest.raises(ValueError, match=r"reads like Detector\(wires=2.*min_photons=2"):
        layer.variant(computer=computer, shots=SHOTS)
    for options in [{"detectors": ll.Detector.ppnr(2)}, {"detectors": THRESHOLD}]:
        assert_matches_simulation(layer.variant(**options), computer)
    assert_matches_simulation(layer.variant(min_photons=2), computer)
