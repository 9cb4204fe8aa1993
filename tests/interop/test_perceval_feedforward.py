"""Layers that run as several Perceval experiments, with the simulation as the reference."""

import perceval as pcvl
import pytest
import torch
from fake_platform import create_local_computer
from oracles import assert_close, sample_unitary

import lightloom as ll
from lightloom.challenge.qcnn import two_photon_network
from lightloom.interop import RunError

MANY_SHOTS = 10**10
EMPTY = ll.Circuit(3)
MIXED = EMPTY.block(sample_unitary(3)).ps(0, ll.Feature(0)).bs(0, ll.Weight(0.8))
NESTED = EMPTY.bs(1, ll.Weight(0.4)).measure([1], {1: EMPTY.inject(1)})
CIRCUITS = {
    "static": MIXED,
    "recorded": MIXED.measure([2, 0], record=True).bs(0),
    "pooled": MIXED.pool([2, 0]).bs(1, ll.Weight(1.1)),
    "nested": MIXED.measure(
        [2], {1: EMPTY.inject(2, 2), 0: NESTED}, EMPTY.permute([2, 0, 1]), record=True
    ).bs(1),
}
DARK_COUNT_DETECTORS = [
    ll.Detector.threshold(dark_count=0.2),
    ll.Detector(dark_count=0.1),
    ll.Detector.ppnr(3, 2, dark_count=0.3),
]
SUPERPOSED = ll.Superposition({(1, 1, 0): 1, (0, 0, 2): 1j, (0, 1, 0): 0.5, (0, 0, 0): 0.5})
# A photon is measured with probability sin²(x/2), and then two are injected.
DOUBLING = ll.Circuit(2).bs(0, ll.Feature(0)).measure([1], {1: ll.Circuit(2).inject(1, 2)})
X = torch.tensor([[0.7], [1.4], [2.6]])
DOUBLING_PROBABILITIES = torch.cat([(X / 2).cos() ** 2, (X / 2).sin() ** 2], 1)


def build_doubling_layer(computer, shots=MANY_SHOTS, **options):
    return ll.PhotonicLayer(DOUBLING, [1, 0], computer=computer, shots=shots, **options)


@pytest.mark.parametrize("circuit", CIRCUITS)
@pytest.mark.parametrize(
    "options",
    [
        {"readout": ll.CollisionFree()},
        {
            "noise": ll.Noise(brightness=0.7, indistinguishability=0.8),
            "readout": ll.MeanCounts(),
            "heralds": {0: 0},
        },
        {
            "noise": ll.Noise(transmittance=[0.9, 0.5, 0.7]),
            "detectors": DARK_COUNT_DETECTORS,
            "min_photons": 1,
        },
        {"noise": ll.Noise(transmittance=0.6), "state": SUPERPOSED},
    ],
    ids=["ideal", "sources", "dark", "superposed"],
)
def test_computer_matches_the_simulation_at_the_estimated_cost(circuit, options):
    layer = ll.PhotonicLayer(CIRCUITS[circuit], **{"state": [1, 1, 0]} | options)
    computer = create_local_computer()
    hardware_layer = layer.variant(computer=computer, shots=MANY_SHOTS)
    with torch.no_grad():
        for actual, expected in zip(hardware_layer.run(X[:2]), layer.run(X[:2]), strict=True):
            assert_close(actual, expected, 2e-4)
    assert torch.equal(hardware_layer.outcomes, layer.outcomes)
    assert computer.cost(hardware_layer, X[:2]) == computer.spent


def test_loss_does_not_bias_paths_with_more_photons():
    computer = create_local_computer(transmittance=0.5)
    values, success, accepted = build_doubling_layer(computer).measure(X)
    assert_close(values, DOUBLING_PROBABILITIES, 2e-4)
    assert_close(success, [(1 / 2 + 1 / 8) / 2] * 3, 2e-4)
    # One shot in 7 has all of three photons.
    assert_close(accepted / MANY_SHOTS, DOUBLING_PROBABILITIES @ torch.tensor([1, 1 / 7]), 2e-4)
    assert computer.spent == 2 * len(X) * MANY_SHOTS


def test_computer_loss_applies_to_a_superposition():
    layer = ll.PhotonicLayer(ll.Circuit(2).bs(0), ll.Superposition({(2, 0): 1, (1, 1): 1j}))
    lossy_computer = create_local_computer(transmittance=0.5)
    values, success, accepted = layer.variant(computer=lossy_computer, shots=MANY_SHOTS).measure()
    assert_close(values, layer(), 2e-4)
    assert_close(torch.stack([success, accepted / MANY_SHOTS]), [1 / 4, 1 / 3], 2e-4)


def test_single_shots_keep_the_path_probabilities():
    layer = ll.PhotonicLayer(
        ll.Circuit(2).bs(0).measure([1], {1: ll.Circuit(2).inject(1)}, record=True),
        [1, 0],
        computer=create_local_computer("CliffordClifford2017", transmittance=0.5),
        shots=1,
    )
    readings, is_accepted = layer.sample(shots=6000)
    outcomes, counts = readings[is_accepted].unique(dim=0, return_counts=True)
    assert outcomes.tolist() == [[0, 1, 1], [1, 0, 0]]
    assert_close(counts / 6000, [1 / 6, 1 / 6], 0.03)


def test_dark_counts_and_g2_make_more_paths_reachable():
    circuit = ll.Circuit(2).measure([0], {2: ll.Circuit(2).inject(0)})
    for options, path_count in [
        ({}, 1),
        ({"detectors": DARK_COUNT_DETECTORS[1]}, 2),
        ({"noise": ll.Noise(g2=0.1)}, 2),
    ]:
        layer = ll.PhotonicLayer(circuit, [1, 0], **options)
        computer = create_local_computer()
        assert_close(layer.variant(computer=computer, shots=MANY_SHOTS)(), layer(), 2e-4)
        assert computer.spent == path_count * MANY_SHOTS


@pytest.mark.parametrize("state", [[0, 0], ll.Superposition({(0, 0): 1})])
def test_dark_counts_on_vacuum_select_paths(state):
    for circuit in (
        ll.Circuit(2).bs(0),
        ll.Circuit(2).measure([0], {1: ll.Circuit(2).inject(0).bs(0)}),
    ):
        layer = ll.PhotonicLayer(circuit, state, detectors=DARK_COUNT_DETECTORS[1])
        assert_close(
            layer.variant(computer=create_local_computer(), shots=MANY_SHOTS)(), layer(), 2e-4
        )


def test_every_call_with_no_accepted_shot_raises():
    antibunched = ll.PhotonicLayer(ll.Circuit(2).bs(0), [1, 1], ll.CollisionFree())
    layers = [antibunched.variant(computer=create_local_computer(), shots=10) for _ in range(2)]
    for layer in layers * 2:
        with pytest.raises(RunError, match="no accepted shot"):
            layer()


def test_mps_backend_with_a_high_cutoff_is_exact():
    layer = ll.PhotonicLayer(ll.Circuit(4).mesh(), [1, 1, 1, 0])
    assert_close(
        layer.variant(computer=create_local_computer(pcvl.MPSBackend(16)), shots=MANY_SHOTS)(),
        layer(),
        2e-4,
    )


def test_threshold_detector_makes_paths_unreachable():
    circuit = ll.Circuit(2).bs(0).measure([0], dict.fromkeys(range(3), ll.Circuit(2)))
    computer = create_local_computer()
    layer = ll.PhotonicLayer(circuit, [2, 1], computer=computer, shots=1)
    assert computer.cost(layer) == 4
    assert computer.cost(layer.variant(detectors=ll.Detector.threshold())) == 2


def test_pooling_runs_only_the_paths_that_its_photons_can_take():
    layer = two_photon_network(4, 2)
    computer = create_local_computer(transmittance=0.7)
    pixels = torch.rand(2, 16)
    assert_close(layer.variant(computer=computer, shots=MANY_SHOTS)(pixels), layer(pixels), 2e-4)
    # Each photon is in one of two pooled modes, or in neither.
    assert computer.spent == 2 * 3**2 * MANY_SHOTS
    large_layer = two_photon_network(12, 2).variant(computer=computer, shots=1)
    assert computer.cost(large_layer, torch.rand(144)) == 7**2


def test_input_blocks_before_and_after_a_measurement():
    layer = ll.PhotonicLayer(EMPTY.input_block().pool([0, 1]).input_block(2, 1), [1, 0, 1])
    blocks = [torch.stack([sample_unitary(size, seed) for seed in range(2)]) for size in (3, 2)]
    assert_close(
        layer.variant(computer=create_local_computer(), shots=MANY_SHOTS)(blocks=blocks),
        layer(blocks=blocks),
        2e-4,
    )


@pytest.mark.parametrize(
    ("gradient", "run_count"),
    [(None, 1), (ll.ParameterShift(), 1 + 2 * 4 * 2), (ll.SPSA(0.01), 3), (ll.Surrogate((4,)), 2)],
)
def test_gradients_through_branches_under_loss(gradient, run_count):
    shared = ll.Weight(0.9)
    circuit = ll.Circuit(2).bs(0, shared).measure([1], {1: ll.Circuit(2).inject(1).bs(0, shared)})
    if isinstance(gradient, ll.SPSA):  # With one angle, it has no random error.
        circuit = ll.Circuit(2).bs(0, shared).measure([1], {1: ll.Circuit(2).inject(1).bs(0)})
    layer = ll.PhotonicLayer(circuit, [1, 0], ll.Outcomes([[1, 0]]))
    computer = create_local_computer(transmittance=0.6)
    hardware_layer = layer.variant(computer=computer, shots=10**13, gradient=gradient)
    assert computer.cost(hardware_layer, backward=True) == 2 * run_count * 10**13
    actual, expected = (
        torch.autograd.grad(variant().sum(), layer.weights)[0]
        for variant in (hardware_layer, layer)
    )
    assert computer.spent == 2 * run_count * 10**13
    if not isinstance(gradient, ll.Surrogate):
        assert_close(actual, expected, 1e-3)


def test_a_chip_gets_every_path_within_the_budget_and_is_paid_once(platform):
    shots = 10**6
    platform.specs.constraints = {"max_mode_count": 3, "max_photon_count": 3}
    with pytest.raises(RunError, match="needs 6,000,000 more shots"):
        build_doubling_layer(platform.create_computer(budget=6 * shots - 1), shots)(X)
    assert not platform.jobs
    platform.job_statuses[1] = "canceled"
    platform.result_editors[1] = lambda rows: rows[:1]
    with pytest.raises(RunError, match="was cancelled"):
        build_doubling_layer(platform.create_computer(), shots)(X)
    values, success, accepted = build_doubling_layer(platform.create_computer(), shots).measure(X)
    assert_close(values, DOUBLING_PROBABILITIES, 3e-3)
    assert_close(torch.stack([success, accepted / shots]), torch.ones(2, 3), 3e-3)
    assert torch.equal(
        build_doubling_layer(platform.create_computer(budget=0), shots)(X.flip(0)), values.flip(0)
    )
    assert [job["rows"] for job in platform.jobs] == [3, 3, 2]
    assert platform.create_computer().spent == platform.billed_shots == 8 * shots


def test_a_row_with_an_empty_path_is_flagged_and_not_read_from_the_others(platform):
    platform.result_editors[1] = lambda rows: [
        rows[0],
        {"results": None, "global_perf": 0},
        rows[2],
    ]
    with pytest.raises(RunError, match="no accepted shot"):
        build_doubling_layer(platform.create_computer(), 1000)(X)
    _, success, accepted = build_doubling_layer(platform.create_computer(), 1000).measure(X)
    assert (accepted > 0).tolist() == (success > 0).tolist() == [True, False, True]


def test_a_remote_simulator_takes_pooled_amplitudes_with_loss_and_dark_counts(platform):
    platform.kind = "simulator"
    platform.specs.constraints = {"accepted_state_kinds": ["FS", "SV"]}
    layer = ll.PhotonicLayer(
        CIRCUITS["pooled"],
        ll.AmplitudeEncoding(1),
        noise=ll.Noise(transmittance=0.6),
        detectors=DARK_COUNT_DETECTORS,
    )
    inputs = {"x": X[:2], "amplitudes": torch.randn(2, 3)}
    assert_close(
        layer.variant(computer=platform.create_computer(), shots=10**7)(**inputs),
        layer(**inputs),
        2e-3,
    )


def test_no_dark_counts_are_added_to_a_chip(platform):
    layer = ll.PhotonicLayer(
        ll.Circuit(2), [1, 0], ll.MeanCounts(), detectors=DARK_COUNT_DETECTORS[1]
    )
    assert layer.variant(computer=platform.create_computer(), shots=1000)().tolist() == [1, 0]


@pytest.mark.parametrize(
    ("constraints", "message"),
    [
        ({"max_mode_count": 2}, r"3 modes > 2\). Injected photons"),
        ({"max_photon_count": 2}, "Too many photons"),
    ],
)
def test_every_path_must_fit_the_platform(platform, constraints, message):
    platform.specs.constraints = constraints
    with pytest.raises(ValueError, match=message):
        build_doubling_layer(platform.create_computer())


def test_threshold_chip_requires_threshold_detectors_for_feedforward(platform):
    platform.specs.architecture = pcvl.Experiment(1).add(0, pcvl.Detector.threshold())
    with pytest.raises(ValueError, match=r"reads up to 3: give the layer such detectors$"):
        build_doubling_layer(platform.create_computer(), readout=ll.CollisionFree())
    assert_close(
        build_doubling_layer(platform.create_computer(), 10**6, detectors=ll.Detector.threshold())(
            X
        ),
        DOUBLING_PROBABILITIES,
        3e-3,
    )


def test_too_many_paths_are_refused():
    circuit = ll.Circuit(2)
    for _ in range(11):
        circuit = circuit.bs(0).pool()
    with pytest.raises(ValueError, match="over 1,024 paths"):
        ll.PhotonicLayer(
            circuit, [1, 0], ll.MeanCounts(), computer=create_local_computer(), shots=1
        )
