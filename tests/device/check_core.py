"""Layers, kernels and functions give the CPU's values and gradients."""

import io

import numpy as np
import pytest
import torch
from oracles import sample_unitary
from second_device import DEVICE, CallModule, assert_same_as_cpu, get_rng_states

import lightloom as ll
from lightloom.images import FRQI, NEQR, QPIE, TNR
from lightloom.nn.hardware import Computer, DetectionCounts

EMPTY = ll.Circuit(4)
STATE = [1, 0, 1, 0]
CIRCUIT = (
    EMPTY.block(sample_unitary(4))
    .ps(0, ll.Feature(0))
    .bs(0, ll.Weight(), "h")
    .bs(2, ll.Feature(1, 2))
    .bs(1, ll.Weight())
)
FEED_FORWARD = CIRCUIT.measure(
    [3], {1: EMPTY.bs(1, ll.Weight()).bs(0)}, EMPTY.inject(3).bs(2, ll.Feature(0)), record=False
)
X = torch.linspace(-1, 2, 6, dtype=torch.float64).view(3, 2)
READOUTS = [
    ll.Probabilities(),
    ll.CollisionFree(),
    ll.DualRail(),
    ll.Outcomes([[1, 1, 0, 0], [0, 0, 0, 2]]),
    ll.MeanCounts(),
    ll.Correlations(),
    ll.Marginal([1, 0]),
    ll.BinCounts([[0, 1]]),
    ll.Grouped(ll.Probabilities(), 3),
]
SUPERPOSED = ll.Superposition({(1, 1, 0, 0): 1, (0, 0, 2, 0): 0.5j, (1, 0, 0, 0): -0.7})


def create_parameter(value):
    return torch.nn.Parameter(torch.tensor(value, dtype=torch.float64))


EXPERIMENTS = {
    "ideal": {},
    "trained noise": {
        "noise": ll.Noise(
            indistinguishability=create_parameter(0.7),
            transmittance=create_parameter([1, 0.9, 0.5, 0.7]),
        )
    },
    "overlaps": {
        "noise": ll.Noise(overlaps=create_parameter([[1, 0.6], [0.6, 1]]), brightness=0.9)
    },
    "detectors": {
        "detectors": {0: ll.Detector.ppnr(3, 2), 1: ll.Detector(efficiency=0.7, dark_count=0.1)}
    },
    "superposed": {"state": SUPERPOSED},
    "shots": {"shots": 50},
}
OTHER_OPTIONS = {
    "selection": {"postselect": lambda outcomes: outcomes[:, 2] < 2, "min_photons": 1},
    "amplitudes": {"readout": ll.Amplitudes()},
    "heralded amplitudes": {"readout": ll.Amplitudes(), "heralds": {3: 0}, "state": SUPERPOSED},
    "vacuum heralds": {
        "readout": ll.MeanCounts(),
        "heralds": {3: 0},
        "noise": ll.Noise(transmittance=0.8),
    },
    "g2": {"noise": ll.Noise(g2=0.1, brightness=0.8), "heralds": {2: 1}},
    "rounded phases": {"noise": ll.Noise(phase_imprecision=0.1)},
    "feed-forward": {"circuit": FEED_FORWARD, "detectors": ll.Detector(efficiency=0.8)},
    "noisy feed-forward": {"circuit": FEED_FORWARD, "noise": ll.Noise(indistinguishability=0.8)},
    "pooling": {"circuit": CIRCUIT.pool([0, 1]).bs(0, ll.Weight())},
    "parameter shift": {"gradient": ll.ParameterShift(), "heralds": {3: 0}},
    "many shots": {"shots": 10**6},
    "vacuum": {"state": [0] * 4},
}


def build_layer(circuit=CIRCUIT, state=STATE, **options):
    return ll.PhotonicLayer(circuit, state, **options, dtype=torch.float64)


def call_and_run(layer, x):
    return layer(x), *layer.run(x)


@pytest.mark.parametrize(
    "invalid_call",
    [
        lambda on_device: on_device + torch.ones(2),
        lambda on_device: torch.zeros(()).add_(on_device[0]),
        lambda on_device: torch.stack([on_device[0], torch.ones(())]),
        lambda on_device: on_device.index_select(0, torch.tensor([0])),
        lambda on_device: torch.ones(2)[on_device.long()],
        lambda on_device: on_device.numpy(),
        lambda on_device: on_device.uniform_(generator=torch.Generator()),
        lambda on_device: on_device.long()[None] @ on_device.long()[:, None],
    ],
)
def test_the_device_refuses_what_cuda_does(invalid_call):
    on_device = torch.ones(2, device=DEVICE)
    assert (on_device[torch.tensor([1])] * torch.tensor(3.0)).tolist() == [3]
    with pytest.raises(
        (RuntimeError, TypeError),
        match=r"same device|indices should be|numpy|generator|implemented",
    ):
        invalid_call(on_device)


@pytest.mark.parametrize("experiment", EXPERIMENTS)
@pytest.mark.parametrize("readout", READOUTS, ids=lambda readout: type(readout).__name__)
def test_readouts(readout, experiment):
    assert_same_as_cpu(
        CallModule(build_layer(readout=readout, **EXPERIMENTS[experiment]), ll.PhotonicLayer.run), X
    )


@pytest.mark.parametrize("name", OTHER_OPTIONS)
def test_other_layers(name):
    assert_same_as_cpu(CallModule(build_layer(**OTHER_OPTIONS[name]), call_and_run), X)


@pytest.mark.parametrize(
    ("readout", "options"),
    [
        (ll.Marginal([0]), {"noise": ll.Noise(indistinguishability=0.9, transmittance=0.9)}),
        (ll.Outcomes([[1] * 11 + [0] * 5]), {}),
        (
            ll.MeanCounts(),
            {"shots": 5, "noise": ll.Noise(brightness=0.9, g2=0.1, transmittance=0.8)},
        ),
    ],
    ids=["bins", "permanents", "single runs"],
)
def test_spaces_that_are_not_enumerated(readout, options):
    circuit = ll.Circuit(16).block(sample_unitary(16)).encode([0, 1]).block(sample_unitary(16, 1))
    assert_same_as_cpu(build_layer(circuit, [1] * 11 + [0] * 5, readout=readout, **options), X[:1])


def test_amplitudes_and_blocks_as_inputs():
    layer = build_layer(CIRCUIT.input_block(3, 1).bs(0, ll.Weight()), ll.AmplitudeEncoding(2))
    call = CallModule(
        layer, lambda layer, x, a, b: (layer(x, amplitudes=a, blocks=b), layer.unitary(x, blocks=b))
    )
    assert_same_as_cpu(call, X, torch.randn(3, 10, dtype=torch.complex128), sample_unitary(3))


@pytest.mark.parametrize("as_default", [False, True])
@pytest.mark.parametrize("modes", [4, 40])
def test_single_runs(modes, as_default):
    def sample_and_measure(layer, x):
        with torch.device(x.device if as_default else "cpu"):
            return *layer.sample(x, shots=4), *layer.measure(x)

    circuit = ll.Circuit(modes).block(sample_unitary(modes)).encode([0, 1]).bs(0)
    noise = ll.Noise(transmittance=0.8, indistinguishability=0.9)
    detectors = {0: ll.Detector.threshold()}
    layer = build_layer(
        circuit,
        [1] * 4 + [0] * (modes - 4),
        readout=ll.MeanCounts(),
        noise=noise,
        shots=9,
        detectors=detectors,
    )
    assert_same_as_cpu(CallModule(layer, sample_and_measure), X)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"gradient": ll.SPSA(0.01, 2000)}, 0.1),
        ({"noise": ll.Noise(phase_error=1e-4)}, 1e-2),
        ({"gradient": ll.Surrogate((8,), 0)}, 1e-9),
    ],
    ids=["spsa", "phase error", "surrogate"],
)
def test_layers_that_draw_on_the_device(options, tolerance):
    assert_same_as_cpu(build_layer(readout=ll.MeanCounts(), **options), X[:1], tolerance=tolerance)


class FixedCountsComputer(Computer):
    def build_count_function(self, experiment, branch_circuits):
        return lambda inputs, shots: (
            [DetectionCounts(np.array([STATE, [0, 2, 0, 0]]), np.array([2, 1]), 1.0)]
            * len(inputs.features)
        )


def test_counts_from_a_computer():
    layer = build_layer(computer=FixedCountsComputer(), shots=3)
    assert_same_as_cpu(
        CallModule(
            layer, lambda layer, x: (*layer.run(x), *layer.measure(x), *layer.sample(x, shots=3))
        ),
        X,
    )


def test_initial_weights_match_the_cpu_and_a_variant_draws_nothing():
    torch.manual_seed(0)
    on_cpu = build_layer()
    torch.manual_seed(0)
    on_device = build_layer(device=DEVICE)
    before = get_rng_states()
    assert on_device.variant(shots=3).weights.tolist() == on_cpu.weights.tolist()
    assert get_rng_states() == before


def test_a_layer_is_exported_and_saved_from_the_device():
    layer = build_layer()
    file = io.BytesIO()
    on_device = build_layer(device=DEVICE)
    on_device.load_state_dict(layer.state_dict())
    assert on_device.outcomes.device == DEVICE
    assert torch.equal(
        on_device.bound_circuit(X[0].to(DEVICE)).unitary(), layer.bound_circuit(X[0]).unitary()
    )
    assert np.allclose(
        ll.decompose(on_device.unitary(X[0].to(DEVICE)).detach()).unitary(),
        layer.unitary(X[0]).detach(),
    )
    torch.save(on_device.cpu().state_dict(), file)
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()))["weights"], layer.weights)


@pytest.mark.parametrize(
    "options", [{"kernel_size": (1, 2), "padding": 1}, {"kernel_size": 2, "in_channels": 1}]
)
def test_convolutions(options):
    convolution = ll.PhotonicConv2d(build_layer(readout=ll.MeanCounts()), **options)
    assert_same_as_cpu(convolution, torch.rand(2, 1, 3, 3, dtype=torch.float64))


@pytest.mark.parametrize(
    "options", [{}, {"psd": True}, {"shots": 20, "generator": torch.Generator().manual_seed(0)}]
)
@pytest.mark.parametrize("state", [STATE, [2, 0, 1, 0]])
def test_fidelity_kernels(state, options):
    def compute_matrices(kernel, x, y):
        return kernel(x), kernel(x, y), ll.kernel_alignment_loss(kernel(x), [0, 1, 0], centred=True)

    assert_same_as_cpu(
        CallModule(
            ll.FidelityKernel(CIRCUIT, state, **options, dtype=torch.float64), compute_matrices
        ),
        X,
        X[:2] + 1,
    )


def measure_first_mode(U):
    branches = ll.partial_measurement(ll.amplitudes(U, STATE), ll.fock_states(4, 2), [0])
    return [part for branch in branches for part in branch[1:]]


FUNCTIONS = {
    "evolution": lambda U: [
        function(U, [2, 0, 1, 0]) for function in (ll.amplitudes, ll.probabilities, ll.mean_counts)
    ],
    "permanent": lambda U: (
        ll.permanent(U),
        ll.permanent(U.real),
        ll.permanent(U, [2, 0, 1, 0], [1, 1, 1, 0]),
    ),
    "sample": lambda U: [
        ll.sample(U, STATE, shots, torch.Generator().manual_seed(0)) for shots in (2, 5000)
    ],
    "dilate": lambda U: ll.dilate(U[..., :2, :2]),
    "nearest_psd": lambda U: ll.nearest_psd(U.real),
    "partial_measurement": measure_first_mode,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_of_a_matrix(name):
    assert_same_as_cpu(FUNCTIONS[name], torch.stack([sample_unitary(4), sample_unitary(4, 1)]))


@pytest.mark.parametrize("kind", [QPIE, FRQI, NEQR, TNR])
def test_image_representations(kind):
    exact = kind()
    noisy = kind(shots=50, seed=0, depolarising=0.1, size=4)
    images = torch.rand(3, 6, 7, dtype=torch.float64)

    def compute_results(x):
        retrieved = noisy.retrieve(noisy.sample(x, 99).double(), (6, 7))
        return (
            exact.state(x),
            exact.overlaps(x, images.numpy()),
            exact.kernel(x),
            noisy.kernel(x),
            *retrieved,
        )

    assert_same_as_cpu(compute_results, images)
    assert exact.entropy(images.to(DEVICE)) == pytest.approx(exact.entropy(images))
    assert noisy.gate_counts(images[0].to(DEVICE)) == noisy.gate_counts(images[0])


def test_matrix_product_state_overlaps():
    images = torch.rand(2, 32, 32, dtype=torch.float64)
    assert_same_as_cpu(lambda x: (TNR(bond=1).kernel(x), *TNR().tensors(x[0])), images)
