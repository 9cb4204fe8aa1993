import math
import pickle
import subprocess
import sys

import numpy as np
import perceval as pcvl
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import assert_close, build_encoding_circuit, circuits, sample_unitary
from perceval.serialization import deserialize, serialize

import lightloom as ll

NUMBERS = st.floats(-12, 12).map(lambda number: round(number, 6))


@st.composite
def perceval_circuits(draw, modes=5, depth=2):
    circuit = pcvl.Circuit(modes)
    for kind in draw(
        st.lists(
            st.sampled_from(["bs", "bs", "ps", "perm", "unitary", "nested", "bar"]), max_size=6
        )
    ):
        size = draw(st.integers(2, modes))
        if kind == "bs":
            part = pcvl.BS(
                *(draw(NUMBERS) for _ in range(5)),
                convention=draw(st.sampled_from(pcvl.BSConvention)),
            )
        elif kind == "ps":
            part = pcvl.PS(draw(NUMBERS))
        elif kind == "perm":
            part = pcvl.PERM(list(draw(st.permutations(range(size)))))
        elif kind == "unitary":
            part = pcvl.Unitary(sample_unitary(size, draw(st.integers(0, 9))).numpy())
        else:
            part = (
                draw(perceval_circuits(size, depth - 1))
                if depth and kind == "nested"
                else pcvl.Barrier(size)
            )
        circuit.add(draw(st.integers(0, modes - part.m)), part)
    return circuit


def set_parameter_values(circuit, **values):
    for parameter in circuit.get_parameters():
        parameter.set_value(values[parameter.name])
    return circuit


def assert_same_distribution(layer, experiment, x=None):
    result = pcvl.ExecutionFactory(pcvl.SimulatedComputer("SLOS"), experiment).probs(precision=0.0)
    expected = {tuple(state): probability for state, probability in result["results"].items()}
    values, success = layer.double().run(x)
    assert_close(
        values, [expected.get(tuple(outcome), 0) for outcome in layer.outcomes.tolist()], 1e-6
    )
    assert_close(success, result["global_perf"], 1e-6)


@given(perceval_circuits())
def test_random_circuits_import_and_export(circuit):
    imported = ll.from_perceval(circuit)
    assert_close(imported.unitary(), circuit.compute_unitary(), 1e-10)
    assert_close(ll.to_perceval(imported).compute_unitary(), circuit.compute_unitary(), 1e-10)


@settings(max_examples=20)
@given(circuits(max_modes=4), st.booleans())
def test_random_circuits_export_with_their_parameters(circuit, inverted):
    circuit = (
        circuit >> circuit.inverse().block(sample_unitary(circuit.modes)) if inverted else circuit
    )
    weights, x = (
        30 * torch.randn(size, dtype=torch.float64)
        for size in (len(circuit.weights), circuit.features)
    )
    values = {
        f"{kind}{index}": float(v)
        for kind, part in [("w", weights), ("x", x)]
        for index, v in enumerate(part)
    }
    expected = circuit.bind(weights, x).unitary()
    assert_close(
        set_parameter_values(ll.to_perceval(circuit), **values).compute_unitary(), expected, 1e-10
    )


def test_a_parameter_shared_by_gates_of_different_periods_is_not_wrapped_even_after_serialisation():
    shared = ll.Weight()
    circuit = (
        ll.Circuit(3).bs(0, shared).ps(0, shared).bs(1, ll.Feature(0, 0.5)).ps(1, ll.Feature(0))
    )
    for exported in (ll.to_perceval(circuit), deserialize(serialize(ll.to_perceval(circuit)))):
        assert_close(
            set_parameter_values(exported, w0=7, x0=9).compute_unitary(),
            circuit.bind([7], [9]).unitary(),
            1e-10,
        )


@pytest.mark.parametrize("name", pcvl.catalog.list())
def test_catalog_circuits_round_trip(name):
    options = {
        "postprocessed controlled gate": {"n": 3, "alpha": 0.7},
        "qloq ansatz": {
            "group_sizes": [pcvl.Encoding.DUAL_RAIL, pcvl.Encoding.QUDIT2],
            "layers": ["Y"],
        },
    }
    circuit = pcvl.catalog[name].build_circuit(**options.get(name, {}))
    values = {
        parameter.name: 0.3 + index for index, parameter in enumerate(circuit.get_parameters())
    }
    imported = ll.from_perceval(circuit, values)
    assert_close(
        imported.unitary(), set_parameter_values(circuit, **values).compute_unitary(), 1e-10
    )
    assert_close(ll.to_perceval(imported).compute_unitary(), imported.unitary(), 1e-10)


@pytest.mark.parametrize("shape", list(pcvl.InterferometerShape))
def test_free_parameters_of_an_interferometer_become_weights(shape):
    mesh = pcvl.GenericInterferometer(
        4,
        pcvl.catalog["mzi phase last"].generate,
        shape,
        phase_shifter_fun_gen=lambda i: pcvl.PS(pcvl.P(f"in{i}")),
    )
    values = {parameter.name: 0.7 * index for index, parameter in enumerate(mesh.get_parameters())}
    imported = ll.from_perceval(mesh)
    assert_close(
        imported.bind(list(values.values())).unitary(),
        set_parameter_values(mesh, **values).compute_unitary(),
        1e-10,
    )
    assert not ll.from_perceval(mesh).weights


@pytest.mark.parametrize("convention", list(pcvl.BSConvention))
def test_shared_parameters_and_linear_expressions(convention):
    a = pcvl.P("a")
    b = pcvl.P("b")
    c = pcvl.P("c")
    circuit = (
        pcvl.Circuit(3)
        // pcvl.BS(2 * a - b + 0.4, -a, b / 3, 0.2, a * c, convention)
        // (1, pcvl.BS(a))
    )
    weight = ll.Weight(0.9)
    imported = ll.from_perceval(
        circuit.add(0, pcvl.PS(c**2)), {"a": weight, "b": ll.Feature(1, 0.5), "c": 1.5}
    )
    assert imported.weights == (weight,)
    expected = set_parameter_values(circuit, a=0.9, b=1.1, c=1.5).compute_unitary()
    assert_close(imported.bind([0.9], [0, 2.2]).unitary(), expected, 1e-10)


@pytest.mark.parametrize("name", ["heralded cnot", "postprocessed cnot"])
def test_a_gate_keeps_its_heralds_and_postselection(name):
    experiment = pcvl.catalog[name].build_experiment()
    experiment.with_input(pcvl.BasicState([0, 1, 1, 0]))
    layer = pickle.loads(pickle.dumps(ll.from_perceval(experiment)))
    assert layer.outcomes[layer().argmax()].tolist() == [0, 1, 0, 1]
    assert_same_distribution(layer, experiment)
    assert_same_distribution(layer, ll.to_perceval(layer))


@pytest.mark.parametrize(
    "options",
    [
        {
            "noise": ll.Noise(
                brightness=0.8, g2=0.05, indistinguishability=0.9, transmittance=[0.7] * 3
            )
        },
        {
            "detectors": [
                ll.Detector.threshold(),
                ll.Detector.ppnr(3, 5, efficiency=0.8),
                ll.Detector(max_count=1),
            ]
        },
        {"noise": ll.Noise(transmittance=torch.tensor(0.8)), "heralds": {1: 1}, "min_photons": 1},
        {"state": ll.Superposition({(1, 1, 0): 1, (0, 0, 2): 1j}), "heralds": {0: 0}},
    ],
)
def test_trained_layer_round_trips(options):
    layer = ll.PhotonicLayer(build_encoding_circuit(3), **{"state": [1, 0, 1]} | options).double()
    x = torch.rand(3).double()
    experiment = ll.to_perceval(layer)
    reimported = ll.from_perceval(
        experiment, {f"x{column}": ll.Feature(column) for column in range(3)}
    )
    set_parameter_values(
        experiment.unitary_circuit(),
        **{f"x{column}": value for column, value in enumerate(x.tolist())},
    )
    assert_same_distribution(layer, experiment, x)
    assert_same_distribution(reimported, experiment, x)


def test_noise_states_and_detectors_convert():
    model = pcvl.NoiseModel(0.9, 0.8, 0.02, False, 0.5, 0.01, 0.03)
    assert ll.from_perceval(model).transmittance == 0.5
    assert ll.to_perceval(ll.from_perceval(model)) == model
    assert ll.from_perceval(pcvl.BasicState([2, 0, 1])) == (2, 0, 1)
    assert ll.to_perceval(np.array([2, 0, 1])) == pcvl.BasicState([2, 0, 1])
    assert ll.from_perceval(pcvl.Detector.threshold()) == ll.Detector.threshold()
    for detector in (pcvl.BSLayeredPPNR(2), pcvl.Detector.ppnr(4, 2)):
        assert_close(
            ll.from_perceval(detector).compute_response_matrix(3)[3, :4],
            [detector.detect(3)[pcvl.FockState([k])] for k in range(4)],
        )
    assert ll.from_perceval(pcvl.Detector.ppnr(4, 2, 0.7)) == ll.Detector.ppnr(4, 2, efficiency=0.7)


def test_phase_noise_reaches_an_exported_block():
    layer = ll.PhotonicLayer(
        ll.Circuit(2).block(sample_unitary(2)), [1, 0], noise=ll.Noise(phase_imprecision=0.5)
    )
    rounded = ll.to_perceval(layer).use_phase_noise().unitary_circuit().compute_unitary()
    assert_close(abs(np.array(rounded)[:, 0]) ** 2, layer(), 1e-6)


def build_feedforward_experiment():
    return (
        pcvl.Experiment(3).add(0, pcvl.Detector()).add(0, pcvl.FFCircuitProvider(1, 0, pcvl.BS()))
    )


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (pcvl.Circuit(3) // (1, pcvl.PBS()), "PBS on mode 1"),
        (pcvl.HWP(0.1), "HWP"),
        (pcvl.Experiment(2).add(1, pcvl.TD(1)), "TD on mode 1"),
        (pcvl.LC(0.1), "LC"),
        (build_feedforward_experiment(), "FFCircuitProvider"),
        (pcvl.PS(1, max_error=0.1), "max_error"),
        (pcvl.PS(pcvl.P("a") * pcvl.P("b")), "must be linear"),
        (pcvl.BasicState("|{0},{1}>"), "overlaps"),
        (pcvl.BSLayeredPPNR(1, 0.3), "BSLayeredPPNR"),
        (pcvl.Experiment(2), "no input"),
    ],
)
def test_unsupported_import_is_refused_by_name(source, message):
    with pytest.raises(ValueError, match=message):
        ll.from_perceval(source)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (ll.Circuit(2).input_block(), "InputBlock"),
        (ll.Circuit(2).measure([1]), "Detection on mode 1"),
        (ll.Noise(transmittance=[0.5, 0.6]), "one transmittance"),
        (ll.Noise(overlaps=np.eye(2)), "overlaps"),
        (ll.Detector(dark_count=0.1), "dark_count"),
        (ll.PhotonicLayer(build_encoding_circuit(2), ll.AmplitudeEncoding(1)), "AmplitudeEncoding"),
        (
            ll.PhotonicLayer(
                build_encoding_circuit(2), [1, 0], postselect=lambda outcomes: outcomes[:, 0] > 0
            ),
            "postselect",
        ),
        (
            ll.PhotonicLayer(
                build_encoding_circuit(2),
                ll.Superposition({(1, 0): 1}),
                noise=ll.Noise(transmittance=0.5),
            ),
            "superposed",
        ),
    ],
)
def test_unsupported_export_is_refused_by_name(source, message):
    with pytest.raises(ValueError, match=message):
        ll.to_perceval(source)


def test_invalid_arguments():
    with pytest.raises(ValueError, match="no parameter 'phy'; it has: phi"):
        ll.from_perceval(pcvl.PS(pcvl.P("phi")), {"phy": math.pi})
    for convert in (ll.from_perceval, ll.to_perceval):
        with pytest.raises(TypeError, match="got str"):
            convert("BS")


def test_perceval_is_needed_only_when_used():
    code = """
import sys
sys.modules["perceval"] = None
import lightloom as ll
ll.to_perceval(ll.Circuit(2))
"""
    errors = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert errors.endswith("install Lightloom's `perceval` extra\n")


def test_type_errors_name_the_full_type_and_the_converter():
    circuit = ll.Circuit(2)
    for convert in [
        circuit.then,
        circuit.__rshift__,
        circuit.block,
        ll.decompose,
        ll.to_perceval,
        lambda other: circuit.measure([0], {1: other}),
        lambda other: circuit.ps(0, other),
        lambda other: ll.PhotonicLayer(other, [1, 0]),
    ]:
        with pytest.raises((TypeError, ValueError), match=r"got perceval\..*\.BS\b.*from_perceval"):
            convert(pcvl.BS())


def test_type_errors_for_a_merlin_object_name_the_converter():
    merlin_layer = type("QuantumLayer", (), {"__module__": "merlin.algorithms.layer"})()
    with pytest.raises(TypeError, match=r"merlin\.algorithms\.layer\.QuantumLayer.*from_merlin"):
        ll.Circuit(2).then(merlin_layer)
    with pytest.raises(TypeError, match=r"QuantumLayer: use from_merlin"):
        ll.from_perceval(merlin_layer)


def test_non_finite_parameter_is_refused():
    with pytest.raises(ValueError, match="phi must be finite"):
        ll.from_perceval(pcvl.PS(math.nan))
