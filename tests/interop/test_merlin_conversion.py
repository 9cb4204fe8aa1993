"""`from_merlin`, compared with MerLin itself."""

import copy
import math
import pickle

import merlin
import perceval as pcvl
import pytest
import safetensors.torch
import torch
from merlin.core import StateVector
from torch import nn

import lightloom as ll

Strategy = merlin.MeasurementStrategy
FOCK = merlin.ComputationSpace.FOCK
UNBUNCHED = merlin.ComputationSpace.UNBUNCHED
DUAL_RAIL = merlin.ComputationSpace.DUAL_RAIL
SPACES = [FOCK, UNBUNCHED, DUAL_RAIL]
STATE = [1, 0, 1, 0]
SUPERPOSITION = pcvl.StateVector(STATE) + 0.5j * pcvl.StateVector([0, 1, 1, 0])
DISTINGUISHABLE = pcvl.NoiseModel(indistinguishability=0.5)

pytestmark = pytest.mark.filterwarnings("ignore:::merlin")


def create_builder(*encodings):
    builder = merlin.CircuitBuilder(n_modes=4)
    builder.add_entangling_layer(name="left")
    for encoding in encodings:
        builder.add_angle_encoding(**encoding)
    builder.add_superpositions(depth=2, trainable=True, name="right")
    return builder


def create_layer(strategy=None, encodings=({},), input_state=STATE, **options):
    builder = create_builder(*encodings)
    return merlin.QuantumLayer(
        builder=builder, input_state=input_state, measurement_strategy=strategy, **options
    )


def create_experiment(detector=None, noise=None):
    """Return an experiment with every kind of component, and a parameter that two gates share."""
    shared = pcvl.P("theta_shared")
    circuit = pcvl.Circuit(3) // pcvl.BS.H(shared, phi_bl=0.3) // (1, pcvl.BS.Ry(pcvl.P("px0")))
    circuit //= pcvl.PS(pcvl.P("px1")) // pcvl.PS(0.38)
    circuit = circuit // pcvl.PERM([1, 2, 0]) // (1, pcvl.PS(shared))
    circuit //= pcvl.Unitary(pcvl.Matrix(pcvl.BS(1.0).compute_unitary()))
    circuit //= (1, pcvl.BS(pcvl.P("theta1"), phi_tl=pcvl.P("theta2")))
    experiment = pcvl.Experiment(circuit // pcvl.BS(), noise)
    if detector is not None:
        experiment.add(0, detector)
        experiment.add(2, detector)
    return experiment


def create_experiment_layer(detector=None, noise=None, input_state=(1, 1, 0), **options):
    return merlin.QuantumLayer(
        experiment=create_experiment(detector, noise),
        input_state=input_state,
        trainable_parameters=["theta"],
        input_parameters=["px"],
        measurement_strategy=Strategy.probs(FOCK, **options),
    )


def create_kernel(detector=None, noise=None, **options):
    feature_map = merlin.FeatureMap(
        experiment=create_experiment(detector, noise),
        input_size=2,
        input_parameters="px",
        trainable_parameters=["theta"],
    )
    return merlin.FidelityKernel(feature_map, [1, 1, 0], **options)


def assert_equivalent(original, converted, *inputs):
    """Compare the outputs and the input gradients, before and after a training step of each."""
    for _ in range(2):
        results = []
        for module in (original, converted):
            torch.manual_seed(0)
            leaves = [x.clone().requires_grad_() for x in inputs]
            output = module(*leaves)
            module.zero_grad()
            (output * torch.randn(output.shape, dtype=output.dtype)).real.sum().backward()
            torch.optim.SGD(module.parameters(), lr=0.05).step()
            results.append((output, [x.grad for x in leaves]))
        torch.testing.assert_close(results[1][0], results[0][0], atol=2e-5, rtol=0)
        torch.testing.assert_close(results[1][1], results[0][1], atol=2e-4, rtol=1e-3)


def check_conversion(original, *inputs):
    converted = ll.from_merlin(original)
    serialized = pickle.dumps(converted)
    assert b"merlin." not in serialized
    assert b"perceval" not in serialized
    assert_equivalent(original, pickle.loads(serialized), *inputs)
    return converted


class Model(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x, **options):
        return torch.cat([layer(x, **options) for layer in self.layers], -1)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("space", SPACES)
@pytest.mark.parametrize("measure", ["probs", "mode_expectations", "amplitudes"])
def test_measurement_strategies(measure, space):
    check_conversion(create_layer(getattr(Strategy, measure)(space)), torch.rand(3, 4))


@pytest.mark.parametrize("grouping", [merlin.LexGrouping, merlin.ModGrouping])
@pytest.mark.parametrize("group_count", [3, 4, 8])
def test_groupings(grouping, group_count):
    layer = create_layer(Strategy.probs(grouping=grouping(6, group_count)))
    check_conversion(nn.Sequential(layer, grouping(group_count, 2)), torch.rand(3, 4))


@pytest.mark.parametrize("space", [FOCK, UNBUNCHED])
def test_partial_measurement(space):
    original = create_layer(Strategy.partial([2, 0], space))
    x = torch.rand(3, 4, requires_grad=True)
    expected = original(x)
    actual = ll.from_merlin(original)(x)
    assert actual.outcomes == expected.outcomes
    assert actual.measured_modes == expected.measured_modes
    torch.testing.assert_close(actual.probabilities, expected.probabilities)
    for state, expected_state in zip(actual.amplitudes, expected.amplitudes, strict=True):
        assert state.n_photons == expected_state.n_photons
        torch.testing.assert_close(state.tensor, expected_state.tensor, atol=1e-4, rtol=0)
    gradients = [torch.autograd.grad(result.tensor[:, 0].sum(), x) for result in (actual, expected)]
    torch.testing.assert_close(*gradients)


def test_a_layer_that_ignores_its_input_is_converted_with_a_warning():
    builder = merlin.CircuitBuilder(n_modes=4).add_angle_encoding().add_entangling_layer()
    original = merlin.QuantumLayer(builder=builder, input_state=STATE)
    with pytest.warns(UserWarning, match="ignores its input"):
        check_conversion(original, torch.rand(3, 4))


def test_a_scaled_encoding_gives_a_photonic_layer():
    original = create_layer(encodings=[{"scale": math.pi}])
    converted = check_conversion(original, torch.rand(3, 4))
    assert type(converted) is ll.PhotonicLayer
    assert list(map(tuple, converted.outcomes.tolist())) == original.output_keys


def test_subset_encoding():
    encoding = {"modes": [0, 1, 3], "scale": 0.7, "subset_combinations": True, "max_order": 2}
    check_conversion(create_layer(encodings=[encoding]), torch.rand(3, 3))


def test_several_input_tensors():
    encodings = [{"modes": [0], "name": "a", "scale": 2.0}, {"modes": [1, 2], "name": "b"}]
    original = create_layer(encodings=encodings)
    converted = check_conversion(original, torch.rand(3, 1), torch.rand(3, 2))
    assert_equivalent(original, ll.from_merlin(original), torch.rand(3, 3))
    with pytest.raises(ValueError, match=r"shaped \(rows, 1\), \(rows, 2\)"):
        converted(torch.rand(3, 2), torch.rand(3, 1))


def test_simple_layer_in_float64():
    original = merlin.QuantumLayer.simple(3, output_size=4, dtype=torch.float64).eval()
    converted = check_conversion(original, torch.rand(3, 3, dtype=torch.float64))
    assert (converted.weights.dtype, converted.training) == (torch.float64, False)


def test_overlapping_prefixes():
    original = merlin.QuantumLayer(
        experiment=create_experiment(),
        input_state=[1, 1, 0],
        trainable_parameters=["theta", "theta1"],
        input_parameters=["px"],
    )
    check_conversion(Model(original), torch.rand(3, 2))


def test_collision_free_outcomes_are_selected_before_the_loss():
    noise = pcvl.NoiseModel(transmittance=0.7)
    circuit = pcvl.Circuit(2) // pcvl.BS(1.0)
    converted = ll.from_merlin(
        merlin.QuantumLayer(circuit=circuit, input_state=[1, 1], noise=noise)
    )
    assert converted.output_keys == [(1, 1), (1, 0), (0, 1), (0, 0)]
    torch.testing.assert_close(converted(), torch.tensor([[0.49, 0.21, 0.21, 0.09]]))


@pytest.mark.parametrize(
    ("space", "noise"),
    [
        (FOCK, {"transmittance": 0.7}),
        (UNBUNCHED, {"transmittance": 0.7, "brightness": 0.9}),
        (DUAL_RAIL, {"transmittance": 0.7}),
        (UNBUNCHED, {"indistinguishability": 0.8}),
        (FOCK, {"g2": 0.1, "brightness": 0.5}),
        (FOCK, {"g2": 0.1, "indistinguishability": 0.8}),
        (UNBUNCHED, {"phase_imprecision": 0.25}),
        (UNBUNCHED, {"phase_imprecision": 0.25, "phase_error": 0.3}),
    ],
)
def test_noise(space, noise):
    encodings = [{"modes": [0, 2], "scale": 5.0, "subset_combinations": True}]
    options = {"noise": pcvl.NoiseModel(**noise), "n_phase_error_samples": 2}
    check_conversion(create_layer(Strategy.probs(space), encodings, **options), torch.randn(3, 2))


@pytest.mark.parametrize(
    ("detector", "noise", "options"),
    [
        (None, None, {"input_state": (2, 0, 1), "occupancy_readout": True}),
        (None, pcvl.NoiseModel(phase_imprecision=0.25), {}),
        (pcvl.Detector.threshold(), None, {}),
        (pcvl.Detector.ppnr(2), pcvl.NoiseModel(transmittance=0.8), {}),
        (None, pcvl.NoiseModel(indistinguishability=0.8), {"grouping": merlin.LexGrouping(6, 3)}),
        (None, pcvl.NoiseModel(transmittance=0.8), {"occupancy_readout": True}),
    ],
)
def test_experiments(detector, noise, options):
    check_conversion(create_experiment_layer(detector, noise, **options), torch.rand(3, 2))


@pytest.mark.parametrize(("space", "size"), [(FOCK, 10), (FOCK, 6), (UNBUNCHED, 6), (DUAL_RAIL, 4)])
@pytest.mark.parametrize("measure", ["probs", "amplitudes"])
def test_amplitude_input(measure, space, size):
    original = create_layer(getattr(Strategy, measure)(space), encodings=[])
    converted = check_conversion(original, torch.randn(3, size, dtype=torch.complex64))
    with pytest.raises(TypeError, match="complex tensor"):
        converted(torch.rand(3, size))


def test_phase_error_without_features():
    original = create_layer(encodings=[], noise=pcvl.NoiseModel(phase_error=0.2))
    check_conversion(original)
    check_conversion(original, torch.randn(3, 6, dtype=torch.complex64))


def test_state_vector_input():
    original = create_layer(Strategy.probs(FOCK), encodings=[])
    state = StateVector.from_basic_state([0, 1, 1, 0])
    torch.testing.assert_close(ll.from_merlin(original)(state), original(state))


@pytest.mark.parametrize("space", SPACES)
def test_superposed_input_state(space):
    original = create_layer(Strategy.probs(space), input_state=SUPERPOSITION)
    check_conversion(original, torch.rand(3, 4))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"computation_space": UNBUNCHED},
        {"computation_space": UNBUNCHED, "noise": pcvl.NoiseModel(transmittance=0.8)},
        {"detector": pcvl.Detector.threshold(), "noise": pcvl.NoiseModel(brightness=0.8)},
        {"noise": pcvl.NoiseModel(indistinguishability=0.8), "force_psd": False},
    ],
)
def test_kernels(options):
    original = create_kernel(**options)
    check_conversion(original, 3 * torch.rand(3, 2))
    converted = ll.from_merlin(original)
    x = torch.rand(3, 2).numpy()
    torch.testing.assert_close(converted(x, x[:2]), original(x, x[:2]))
    assert converted(x[0], x[1]) == pytest.approx(original(x[0], x[1]), abs=1e-5)


def test_kernel_shots():
    original = merlin.FidelityKernel(merlin.FeatureMap.simple(2), shots=10, force_psd=False)
    x = torch.rand(4, 2)
    converted = ll.from_merlin(original)
    counts = 10 * converted(x)
    torch.testing.assert_close(counts, counts.T.round())
    converted.shots = 1_000_000
    original.shots = 0
    torch.testing.assert_close(converted(x), original(x), atol=5e-3, rtol=0)


def test_shared_tied_and_frozen_parameters_stay_so():
    first = create_layer()
    second = create_layer(Strategy.probs(FOCK))
    second.left = first.left
    second.thetas[0] = first.left
    first.right.requires_grad_(False)
    original = Model(first, second, first)
    converted = check_conversion(original, torch.rand(3, 4))
    assert converted.layers[0] is converted.layers[2]
    assert converted.layers[0].left is converted.layers[1].left is not first.left
    assert not ll.from_merlin(first).right.requires_grad

    state = safetensors.torch.load(safetensors.torch.save(converted.state_dict()))
    restored = ll.from_merlin(original)
    restored.load_state_dict(state)
    x = torch.rand(3, 4)
    torch.testing.assert_close(restored(x), converted(x))
    restored.load_state_dict(original.state_dict())
    torch.testing.assert_close(restored(x), original(x))


def test_the_original_and_the_generator_do_not_change():
    original = nn.Sequential(nn.Linear(2, 4), create_layer()).requires_grad_(False)
    x = torch.rand(3, 2, requires_grad=True)
    expected = original(x)  # MerLin now caches non-leaf tensors.
    generator_state = torch.get_rng_state()
    converted = ll.from_merlin(original)
    assert torch.get_rng_state().equal(generator_state)
    assert type(converted[1]) is ll.PhotonicLayer
    for parameter in converted.parameters():
        assert not parameter.requires_grad
        parameter.zero_()
    assert original(x).equal(expected)


def test_a_layer_that_user_code_calls_keeps_the_call_options():
    original = Model(create_layer())
    converted = ll.from_merlin(original)
    x = torch.rand(4)
    torch.testing.assert_close(converted(x, shots=None), original(x))
    with pytest.warns(UserWarning, match="shots=7 is ignored"):
        torch.testing.assert_close(converted(x, shots=7), original(x))
    converted.eval()
    counts = 7 * converted(x, shots=7)
    torch.testing.assert_close(counts, counts.round())
    torch.testing.assert_close(converted(x, shots=100_000), original(x), atol=0.01, rtol=0)
    with pytest.raises(ValueError, match="sampling_method"):
        converted(x, shots=7, sampling_method="gaussian")
    assert copy.deepcopy(converted).double()(x).dtype == torch.float64


def test_variant_shares_the_parameters():
    layer = ll.from_merlin(create_layer(noise=pcvl.NoiseModel(transmittance=0.7)))
    sampled = layer.variant(shots=200_000)
    x = torch.rand(2, 4)
    assert sampled.left is layer.left
    assert not sampled(x).equal(layer(x))
    torch.testing.assert_close(sampled(x), layer(x), atol=0.02, rtol=0)
    with pytest.raises(ValueError, match="cannot change readout"):
        layer.variant(readout=ll.Probabilities())


def test_construction_objects_are_omitted():
    original = Model(create_layer())
    original.builder = create_builder()
    with pytest.warns(UserWarning, match=r"module\.builder"):
        assert not hasattr(ll.from_merlin(original), "builder")
    assert hasattr(original, "builder")


def create_memristive_layer():
    builder = create_builder({})
    builder.add_memristive_ps(0, update_rule=lambda state, output: output[:, 0], initial_state=0.1)
    return merlin.QuantumLayer(builder=builder, input_state=STATE)


def create_hooked_layer():
    layer = create_layer()
    layer.register_forward_hook(lambda module, inputs, output: 2 * output)
    return layer


def create_closure_model():
    layer = create_layer()
    model = Model(layer)
    model.evaluate = lambda x: layer(x)
    return model


def create_detached_parameter_layer():
    layer = create_layer()
    layer.left = nn.Parameter(layer.left.detach())
    return layer


def create_stale_circuit_layer():
    """Return a layer that agrees with its circuit at the current weights only."""
    circuit = pcvl.Circuit(2) // pcvl.BS(pcvl.P("theta"))
    layer = merlin.QuantumLayer(circuit=circuit, input_state=[1, 0], trainable_parameters=["theta"])
    nn.init.zeros_(layer.theta)
    circuit.add(0, pcvl.BS(circuit.param("theta")))
    return layer


@pytest.mark.parametrize(
    ("create_module", "message"),
    [
        (create_memristive_layer, "memristive"),
        (create_hooked_layer, "hooks"),
        (create_closure_model, r"evaluate\.__closure__"),
        (create_detached_parameter_layer, "'left' is not the tensor in layer.thetas"),
        (create_stale_circuit_layer, "at random weights, the outputs differ"),
        (lambda: create_layer(input_state=SUPERPOSITION, noise=DISTINGUISHABLE), "mixture"),
        (lambda: create_layer(return_object=True), "return_object"),
        (lambda: create_kernel(noise=pcvl.NoiseModel(brightness=0.5), shots=9), "shots must be 0"),
        (lambda: type("Subclass", (merlin.LexGrouping,), {})(4, 2), "Subclass"),
    ],
)
def test_refusals_name_the_module_and_the_cause(create_module, message):
    with pytest.raises(ValueError, match=rf"cannot convert module\.1.*{message}"):
        ll.from_merlin(nn.Sequential(nn.Identity(), create_module()))


def test_a_module_without_merlin_is_refused():
    with pytest.raises(ValueError, match="with none"):
        ll.from_merlin(nn.Linear(2, 2))
    with pytest.raises(TypeError, match=r"torch\.nn\.Module"):
        ll.from_merlin(create_builder())
