import copy
import io

import perceval as pcvl
import pytest
import torch
from fake_platform import create_local_computer
from oracles import assert_close, build_encoding_circuit, sample_unitary

import lightloom as ll
from lightloom.interop import RunError, Usage

MANY_SHOTS = 10**9


def build_shallow_circuit(modes):
    return ll.Circuit(modes).mesh(depth=2, cell=("bs",)).encode().mesh(depth=2, cell=("h",))


READOUTS = [
    ll.Probabilities(),
    ll.CollisionFree(),
    ll.MeanCounts(),
    ll.Correlations(),
    ll.DualRail(),
    ll.Marginal([1]),
    ll.BinCounts([[0, 1], [2, 3]]),
    ll.Outcomes([[1, 0, 1, 0], [0, 2, 0, 0]]),
    ll.Grouped(ll.Grouped(ll.CollisionFree(), 4), 2),
]


@pytest.mark.parametrize("readout", READOUTS, ids=repr)
def test_lossy_computer_matches_the_simulation(readout):
    layer = ll.PhotonicLayer(build_shallow_circuit(4), [1, 0, 1, 0], readout)
    x = 9 * torch.randn(3, 1, 4)
    hardware_layer = layer.variant(
        computer=create_local_computer(transmittance=0.5), shots=MANY_SHOTS
    )
    (values, success, accepted) = hardware_layer.measure(x)
    (expected, expected_success) = layer.run(x)
    assert torch.equal(hardware_layer.outcomes, layer.outcomes)
    assert (values.dtype, accepted.dtype) == (torch.float32, torch.int64)
    assert_close(values, expected, 1e-3)
    assert_close(success, expected_success / 4, 1e-3)
    assert_close(accepted / MANY_SHOTS, expected_success / 3, 1e-3)  # Three runs in four are shots.


@pytest.mark.parametrize(
    "options",
    [
        {"noise": ll.Noise(brightness=0.7, g2=0.05, indistinguishability=0.8, transmittance=0.6)},
        {"noise": ll.Noise(transmittance=0.6), "readout": ll.MeanCounts(), "heralds": {1: 0}},
        {
            "noise": ll.Noise(phase_imprecision=0.5),
            "circuit": build_shallow_circuit(3).block(sample_unitary(3)),
        },
        {
            "detectors": [
                ll.Detector.threshold(),
                ll.Detector.ppnr(2, efficiency=0.7),
                ll.Detector(),
            ],
            "min_photons": 1,
        },
        {"postselect": lambda outcomes: outcomes[:, 0] < 2, "heralds": {2: 0}},
        {"state": ll.Superposition({(1, 1, 0): 1, (0, 0, 2): 1j, (0, 1, 0): 0.5})},
    ],
)
def test_a_noiseless_simulator_reproduces_the_whole_experiment(options):
    layer = ll.PhotonicLayer(**{"circuit": build_shallow_circuit(3), "state": [1, 0, 1]} | options)
    x = torch.randn(2, 3)
    for actual, expected in zip(
        layer.variant(computer=create_local_computer(), shots=MANY_SHOTS).run(x),
        layer.run(x),
        strict=True,
    ):
        assert_close(actual, expected, 1e-3)


def test_computer_noise_replaces_layer_noise():
    layer = ll.PhotonicLayer(build_shallow_circuit(3), [1, 0, 1], noise=ll.Noise(transmittance=0.9))
    x = torch.randn(3)
    expected = layer.variant(noise=ll.Noise(transmittance=0.4))(x)
    assert_close(
        layer.variant(computer=create_local_computer(transmittance=0.4), shots=MANY_SHOTS)(x),
        expected,
        1e-3,
    )


def test_rows_with_their_own_amplitudes_and_blocks_keep_their_order():
    circuit = ll.Circuit(3).bs(0, ll.Feature(0)).input_block(2, 1).inverse()
    layer = ll.PhotonicLayer(circuit, ll.AmplitudeEncoding(2))
    x = torch.randn(4, 1)
    blocks = torch.stack([sample_unitary(2, seed) for seed in (0, 1, 0, 0)]).to(torch.complex64)
    inputs = {
        "amplitudes": torch.randn(2, 6, dtype=torch.complex64)[[0, 0, 1, 0]],
        "blocks": blocks,
    }
    assert_close(
        layer.variant(computer=create_local_computer(), shots=MANY_SHOTS)(x, **inputs),
        layer(x, **inputs),
        1e-3,
    )


def test_known_values():
    rounded = ll.PhotonicLayer(ll.Circuit(2).bs(0).ps(0, 0.38).bs(0), [1, 0])
    rounding_computer = create_local_computer(phase_imprecision=0.25)
    rounded_values = rounded.variant(computer=rounding_computer, shots=MANY_SHOTS)()
    assert_close(rounded_values[0], 0.0612087, 1e-4)
    plus = ll.PhotonicLayer(
        ll.Circuit(2).bs(0, convention="h"), ll.Superposition({(1, 0): 1, (0, 1): 1})
    )
    readings, is_accepted = plus.variant(computer=create_local_computer(), shots=1).sample(shots=50)
    assert readings.tolist() == [[1, 0]] * 50
    assert is_accepted.all()


def test_single_shots_from_a_sampling_backend():
    layer = ll.PhotonicLayer(build_shallow_circuit(3), [1, 0, 1], ll.MeanCounts())
    x = torch.randn(3)
    computer = create_local_computer("CliffordClifford2017", transmittance=0.5)
    readings, is_accepted = layer.variant(computer=computer, shots=1).sample(x, shots=6000)
    assert torch.equal(is_accepted, readings.sum(1) == 2)
    assert_close(is_accepted[:3000].double().mean(), 1 / 3, 0.04)
    assert_close(readings[is_accepted].float().mean(0), layer(x), 0.06)
    assert computer.spent == 6000


def test_few_shots_over_many_outcomes_are_unbiased():
    layer = ll.PhotonicLayer(
        ll.Circuit(10).block(sample_unitary(10)), [1, 0] * 5, noise=ll.Noise(transmittance=0.7)
    )
    assert_close(layer.variant(computer=create_local_computer(), shots=1000)(), layer(), 0.02)


def test_counts_of_several_digits():
    layer = ll.PhotonicLayer(ll.Circuit(2).bs(0, 2.0), [12, 0])
    assert_close(layer.variant(computer=create_local_computer(), shots=MANY_SHOTS)(), layer(), 1e-3)


def test_convolution_runs_on_a_computer_and_copies_share_the_budget():
    conv = ll.PhotonicConv2d(ll.PhotonicLayer(build_shallow_circuit(2), [1, 0]), (1, 2))
    images = torch.rand(2, 1, 1, 3)
    expected = conv(images)
    computer = create_local_computer(budget=5 * MANY_SHOTS)
    conv.layer = conv.layer.variant(computer=computer, shots=MANY_SHOTS)
    assert conv(images[:0]).shape == (0, 2, 1, 2)
    assert_close(copy.deepcopy(conv).double()(images), expected, 1e-3)
    with pytest.raises(
        RunError, match="needs 4,000,000,000 more shots, but 4,000,000,000 of a budget of 5,0"
    ):
        conv(images)
    assert list(conv.state_dict()) == ["layer.weights", "layer.circuit_fingerprint"]
    with pytest.raises(TypeError, match="state_dict"):
        torch.save(conv, io.BytesIO())


@pytest.mark.parametrize(
    ("gradient", "run_count"), [(None, 1), (ll.ParameterShift(), 1 + 2 * 8 + 4)]
)
def test_gradients_after_loss_and_post_selection(gradient, run_count):
    shared = ll.Weight(0.7)
    circuit = (
        ll.Circuit(3)
        .block(sample_unitary(3))
        .bs(0, shared)
        .ps(1, ll.Feature(0))
        .bs(1, shared, "h")
        .block(sample_unitary(3, 1))
    )
    layer = ll.PhotonicLayer(circuit, [1, 1, 0], ll.CollisionFree())
    x = torch.rand(1, 1, requires_grad=True)
    computer = create_local_computer(transmittance=0.7)
    hardware_layer = layer.variant(computer=computer, shots=MANY_SHOTS, gradient=gradient)
    assert computer.cost(hardware_layer, x, backward=True) == run_count * MANY_SHOTS
    assert (computer.spent, x.grad, layer.weights.grad) == (0, None, None)
    actual, expected = (
        torch.autograd.grad(variant(x)[0, 0], [layer.weights, x])
        for variant in (hardware_layer, layer)
    )
    assert_close(
        torch.cat([actual[0], actual[1][0]]), torch.cat([expected[0], expected[1][0]]), 1e-3
    )
    assert computer.spent == run_count * MANY_SHOTS


@pytest.mark.parametrize(
    ("gradient", "step_count"), [(ll.SPSA(0.3), 25), (ll.Surrogate((32,)), 60)]
)
def test_training_on_a_noisy_computer_has_the_estimated_cost(gradient, step_count):
    circuit = ll.Circuit(2).bs(0, ll.Weight(1.5))
    computer = create_local_computer(transmittance=0.6, phase_error=0.05)
    layer = ll.PhotonicLayer(circuit, [1, 0], shots=1000, computer=computer, gradient=gradient)
    x = torch.empty(4, 0)
    optimizer = torch.optim.Adam(layer.parameters(), 0.05)
    cost = computer.cost(layer, x, backward=True)
    for _ in range(step_count):
        optimizer.zero_grad()
        layer(x)[:, 0].mean().backward()
        optimizer.step()
    assert computer.spent == step_count * cost
    assert layer()[0] < 0.25  # From 0.54.


def test_cost_estimate_spends_nothing_and_changes_no_model():
    computers = [create_local_computer(), create_local_computer()]
    layer = ll.PhotonicLayer(build_shallow_circuit(2), [1, 0])
    hardware_layer = [
        layer.variant(computer=computer, shots=10 * (index + 1))
        for index, computer in enumerate(computers)
    ]
    model = torch.nn.Sequential(*hardware_layer, torch.nn.BatchNorm1d(2))
    assert [computer.cost(model, torch.rand(3, 2)) for computer in computers] == [30, 60]
    assert [computer.spent for computer in computers] + [model[2].num_batches_tracked] == [0, 0, 0]


def test_a_simulated_layer_counts_its_accepted_shots_too():
    layer = ll.PhotonicLayer(build_encoding_circuit(3), [1, 1, 0], ll.CollisionFree())
    x = torch.rand(2, 3)
    assert_close(layer.variant(shots=10**6).measure(x)[2] / 10**6, layer.run(x)[1], 3e-3)
    with pytest.raises(ValueError, match="shots="):
        layer.measure(x)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"shots": None}, ValueError, "needs shots"),
        ({"computer": pcvl.SimulatedComputer("SLOS")}, TypeError, "PercevalComputer"),
        ({"readout": ll.Amplitudes()}, ValueError, "Amplitudes"),
        (
            {
                "state": ll.AmplitudeEncoding(1),
                "computer": create_local_computer("CliffordClifford2017"),
            },
            ValueError,
            "no superposed",
        ),
        (
            {"state": ll.AmplitudeEncoding(1), "computer": create_local_computer(g2=0.1)},
            ValueError,
            "leave a superposed input ideal",
        ),
    ],
)
def test_refusals_when_the_layer_is_built(options, error, message):
    with pytest.raises(error, match=message):
        ll.PhotonicLayer(
            **{
                "circuit": build_shallow_circuit(2),
                "state": [1, 0],
                "shots": 10,
                "computer": create_local_computer(),
            }
            | options
        )


@pytest.mark.parametrize("transmittance", [1, 0.6])
def test_mps_backend_does_not_truncate(transmittance):
    circuit = ll.Circuit(4).mesh().encode().mesh()
    layer = ll.PhotonicLayer(circuit, [1, 1, 1, 0], noise=ll.Noise(transmittance=transmittance))
    x = torch.rand(3, 4)
    hardware_layer = layer.variant(computer=create_local_computer("MPS"), shots=MANY_SHOTS)
    assert_close(hardware_layer(x), layer(x), 1e-3)


def test_usage_estimate_counts_a_job_for_each_distinct_amplitude_vector():
    computer = create_local_computer()
    circuit = ll.Circuit(2).bs(0, ll.Feature(0))
    layer = ll.PhotonicLayer(circuit, ll.AmplitudeEncoding(1), computer=computer, shots=10)
    amplitudes = torch.randn(2, 2)[[0, 0, 0, 1]].requires_grad_()
    x = torch.rand(4, 1)
    usage = computer.estimate_usage(layer, x, amplitudes=amplitudes, backward=True)
    assert amplitudes.grad is None
    layer(x, amplitudes=amplitudes)
    assert computer.usage == usage == Usage(shots=40, circuits=4, jobs=3)


def test_parameter_shift_is_exact_for_the_g2_of_a_computer():
    def build_layer(angle, **options):
        circuit = ll.Circuit(2).bs(0).ps(0, angle).bs(0)
        computer = create_local_computer(g2=0.2, transmittance=0.5)
        return ll.PhotonicLayer(circuit, [1, 1], computer=computer, shots=10**14, **options)

    layer = build_layer(ll.Weight(0.7), gradient=ll.ParameterShift()).double()
    [gradient] = torch.autograd.grad(layer()[1], layer.weights)
    above, below = (build_layer(0.7 + step).double()()[1] for step in (0.005, -0.005))
    assert_close(gradient, [(above - below) / 0.01], 1e-4)
