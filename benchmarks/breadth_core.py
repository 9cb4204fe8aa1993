"""The cases of `breadth` for the top level of the package.

Peer libraries are imported inside the functions that use them, because they may be missing.
"""

import io
import math
import pickle
from functools import partial
from importlib import import_module

import numpy as np
import torch
from scipy.stats import unitary_group

import lightloom as ll
from benchmarks.cases import SEED, Case, Reference, bind_input, build_copy_reference, call_each
from benchmarks.peers import (
    build_alternating_state,
    build_merlin_amplitude_layer,
    build_merlin_layer,
    build_perceval_encoder,
    prepare_perceval_distribution,
)
from benchmarks.steps import build_encoding_layer, prepare_training_step
from lightloom.challenge.qcnn import two_photon_network

MODE_COUNT = 11
PHOTON_COUNT = 3
OUTCOME_COUNT = math.comb(MODE_COUNT + PHOTON_COUNT - 1, PHOTON_COUNT)
STATE = build_alternating_state(MODE_COUNT, PHOTON_COUNT)
ROW_COUNT = 50
GATE_COUNT = 700
_LAST_MODE = MODE_COUNT - 1
_NOISY_MODE_COUNT = 8
_SAMPLED_STATE = build_alternating_state(17, 6)
_PERMANENT_SIZE = 9


def _draw_unitary(mode_count):
    return torch.tensor(unitary_group.rvs(mode_count, random_state=SEED))


def _draw_unitaries(count, mode_count=MODE_COUNT):
    return torch.linalg.qr(torch.randn(count, mode_count, mode_count, dtype=torch.complex128))[0]


def _draw_square_matrix(entry_count):
    return torch.rand(math.isqrt(entry_count), math.isqrt(entry_count))


def _count_modes(gate_count):
    """Return the number of modes at which two meshes have about `gate_count` gates."""
    return round((gate_count / 4) ** 0.5)


def _build_encoder(mode_count):
    return ll.Circuit(mode_count).mesh().encode().mesh()


def _build_circuit(gate_count):
    return _build_encoder(_count_modes(gate_count))


def _bind_angles(circuit):
    return circuit.bind(np.linspace(0, 5, len(circuit.weights)), np.ones(circuit.features))


def _build_bound_circuit(gate_count):
    return _bind_angles(_build_circuit(gate_count))


def _build_perceval_circuit(gate_count):
    return ll.to_perceval(_build_bound_circuit(gate_count))


def _build_layer(gate_count):
    return build_encoding_layer(_count_modes(gate_count), 2)


def _build_and_run_layer(mode_count):
    return build_encoding_layer(mode_count, PHOTON_COUNT, "MeanCounts")(torch.rand(mode_count))


def _append_gates(create_circuit, append_gate, gate_count):
    circuit = create_circuit(MODE_COUNT)
    for index in range(gate_count):
        circuit = append_gate(circuit, index % _LAST_MODE)


def _prepare_appending(append_gate, gate_count):
    return partial(_append_gates, ll.Circuit, append_gate, gate_count)


def _prepare_perceval_appending(gate_count):
    import perceval as pcvl

    return partial(
        _append_gates, pcvl.Circuit, lambda circuit, mode: circuit.add(mode, pcvl.BS()), gate_count
    )


def _prepare_step(row_count, readout=None, circuit=None, state=STATE, **options):
    circuit = circuit or _build_encoder(MODE_COUNT)
    layer = ll.PhotonicLayer(circuit, state, readout, **options)
    return prepare_training_step(layer, torch.rand(row_count, layer.in_features))


def _prepare_merlin_step(row_count, readout="Probabilities", mode_count=MODE_COUNT, **noise):
    import_module("merlin")
    options = {"noise": import_module("perceval").NoiseModel(**noise)} if noise else {}
    layer = build_merlin_layer(mode_count, PHOTON_COUNT, readout, **options)
    return prepare_training_step(layer, torch.rand(row_count, mode_count))


def _draw_amplitudes(row_count, state_count=OUTCOME_COUNT):
    amplitudes = torch.randn(row_count, state_count, dtype=torch.complex64)
    return torch.nn.functional.normalize(amplitudes)


def _prepare_amplitude_step(row_count):
    layer = ll.PhotonicLayer(ll.Circuit(MODE_COUNT).mesh(), ll.AmplitudeEncoding(PHOTON_COUNT))
    return prepare_training_step(layer, _draw_amplitudes(row_count))


def _prepare_merlin_amplitude_step(row_count):
    import_module("merlin")
    layer = build_merlin_amplitude_layer(MODE_COUNT, PHOTON_COUNT)
    return prepare_training_step(layer, _draw_amplitudes(row_count))


def _prepare_layer_call(function, row_count, readout="Probabilities"):
    layer = build_encoding_layer(MODE_COUNT, PHOTON_COUNT, readout)
    return partial(function, layer, torch.rand(row_count, MODE_COUNT))


def _prepare_perceval_computer(row_count):
    import perceval as pcvl

    computer = ll.PercevalComputer(pcvl.SimulatedComputer("SLOS"))
    layer = build_encoding_layer(7, 2, computer=computer, shots=400)
    return partial(layer, torch.rand(row_count, 7))


def _prepare_convolution(image_count):
    layer = build_encoding_layer(MODE_COUNT, PHOTON_COUNT)
    convolution = ll.PhotonicConv2d(layer, (1, MODE_COUNT))
    return prepare_training_step(convolution, torch.rand(image_count, 1, 15, MODE_COUNT + 5))


def _prepare_fidelities(entry_count):
    kernel = ll.FidelityKernel(_build_encoder(MODE_COUNT), STATE)
    return partial(kernel, torch.rand(math.isqrt(entry_count), MODE_COUNT))


def _prepare_column_products(entry_count):
    """Return the product that gives each pair of points its matrix, before any permanent."""
    row_count = PHOTON_COUNT * math.isqrt(entry_count)
    columns = torch.randn(row_count, MODE_COUNT, dtype=torch.complex64)
    return partial(torch.matmul, columns, columns.mH)


def _compute_alignment_loss(gram):
    return ll.kernel_alignment_loss(gram, torch.arange(len(gram)) % 4)


def _prepare_perceval_distributions(count):
    import_module("perceval")
    compute_distribution = prepare_perceval_distribution(_draw_unitary(MODE_COUNT), STATE)
    return lambda: [compute_distribution() for _ in range(count)]


def _compute_numpy_means(unitaries):
    return (abs(unitaries[..., : 2 * PHOTON_COUNT : 2]) ** 2).sum(-1)


def _prepare_permanents(count):
    return partial(call_each, ll.permanent, list(_draw_unitaries(count, _PERMANENT_SIZE)))


def _prepare_exqalibur_permanents(count):
    import exqalibur

    matrices = list(_draw_unitaries(count, _PERMANENT_SIZE).contiguous().numpy())
    return partial(call_each, partial(exqalibur.permanent_cx, ptype="glynn"), matrices)


def _prepare_shots(shot_count):
    return partial(ll.sample, _draw_unitary(len(_SAMPLED_STATE)), _SAMPLED_STATE, shot_count)


def _prepare_perceval_shots(shot_count):
    import perceval as pcvl

    backend = pcvl.Clifford2017Backend()
    backend.set_circuit(pcvl.Unitary(pcvl.Matrix(_draw_unitary(len(_SAMPLED_STATE)).numpy())))
    backend.set_input_state(pcvl.BasicState(_SAMPLED_STATE))
    return partial(backend.samples, shot_count)


def _prepare_partial_measurement(row_count):
    states = ll.fock_states(12, 4)
    amplitudes = _draw_amplitudes(row_count, len(states))
    return partial(ll.partial_measurement, amplitudes, states, [2, 5, 7])


_IDEAL_STEP = Reference("the ideal step", _prepare_step)
_PERCEVAL_MESHES = Reference("Perceval", bind_input(_count_modes, build_perceval_encoder))


def _build_circuit_case(name, function, build_input=_build_circuit, reference=None):
    return Case(name, GATE_COUNT, "gates", bind_input(build_input, function), reference)


def _build_appending_case(name, append_gate, gate_count, reference=None):
    return Case(name, gate_count, "gates", partial(_prepare_appending, append_gate), reference)


def _build_step_case(name, reference=_IDEAL_STEP, row_count=ROW_COUNT, **options):
    return Case(f"{name}, step", row_count, "rows", partial(_prepare_step, **options), reference)


def _build_readout_case(name):
    reference = Reference("MerLin", partial(_prepare_merlin_step, readout=name))
    return _build_step_case(name, reference, readout=getattr(ll, name)())


def _build_noise_case(name):
    noise = {name: 0.6}
    return _build_step_case(
        f"Noise({name})",
        Reference("MerLin", partial(_prepare_merlin_step, mode_count=_NOISY_MODE_COUNT, **noise)),
        circuit=_build_encoder(_NOISY_MODE_COUNT),
        state=STATE[:_NOISY_MODE_COUNT],
        noise=ll.Noise(**noise),
    )


def _build_matrix_case(name, function, reference):
    return Case(name, ROW_COUNT, "matrices", bind_input(_draw_unitaries, function), reference)


_CIRCUIT_CASES = [
    _build_circuit_case(
        "Circuit.mesh, encode, Weight, Feature", _build_encoder, _count_modes, _PERCEVAL_MESHES
    ),
    _build_appending_case(
        "Circuit.bs", ll.Circuit.bs, 200, Reference("Perceval", _prepare_perceval_appending)
    ),
    _build_appending_case(
        "Circuit.then", lambda circuit, mode: circuit.then(ll.Circuit(2).bs(0), mode), 200
    ),
    _build_appending_case(
        "Circuit.input_block", lambda circuit, mode: circuit.input_block(2, mode), 80
    ),
    Case("Circuit.pool", 120, "modes", bind_input(ll.Circuit, ll.Circuit.pool)),
    _build_circuit_case("Circuit.inverse", ll.Circuit.inverse),
    _build_circuit_case("Circuit.bind", _bind_angles),
    _build_circuit_case(
        "Circuit.unitary",
        ll.Circuit.unitary,
        _build_bound_circuit,
        Reference("Perceval", lambda size: _build_perceval_circuit(size).compute_unitary),
    ),
    _build_circuit_case("Circuit.save", partial(ll.Circuit.save, path="c.json", overwrite=True)),
    _build_circuit_case(
        "Circuit.from_json", ll.Circuit.from_json, lambda size: _build_circuit(size).to_json()
    ),
    _build_circuit_case("Circuit.to_text", ll.Circuit.to_text),
    Case(
        "Circuit.draw",
        40,
        "gates",
        bind_input(_build_circuit, lambda circuit: circuit.draw().savefig(io.BytesIO())),
    ),
    _build_circuit_case(
        "decompose", ll.decompose, lambda size: _draw_unitary(_count_modes(2 * size))
    ),
    _build_circuit_case("to_perceval", ll.to_perceval, reference=_PERCEVAL_MESHES),
    _build_circuit_case(
        "from_perceval", ll.from_perceval, _build_perceval_circuit, _PERCEVAL_MESHES
    ),
]
_LAYER_CASES = [
    Case("PercevalComputer", 2, "rows", _prepare_perceval_computer),
    Case(
        "PhotonicLayer, built and run once",
        2500,
        "gates",
        bind_input(_count_modes, _build_and_run_layer),
        Reference("its circuit", bind_input(_count_modes, _build_encoder)),
    ),
    Case(
        "PhotonicLayer.variant", 2500, "gates", bind_input(_build_layer, ll.PhotonicLayer.variant)
    ),
    Case(
        "PhotonicLayer, pickled",
        2500,
        "gates",
        bind_input(_build_layer, lambda layer: pickle.loads(pickle.dumps(layer))),
    ),
    _build_circuit_case(
        "PhotonicLayer.bound_circuit",
        lambda layer: layer.bound_circuit(torch.rand(layer.in_features)),
        _build_layer,
    ),
    Case(
        "PhotonicLayer.unitary",
        ROW_COUNT,
        "rows",
        partial(_prepare_layer_call, ll.PhotonicLayer.unitary),
        build_copy_reference(2 * MODE_COUNT**2),
    ),
    Case(
        "PhotonicLayer.sample",
        ROW_COUNT,
        "rows",
        partial(_prepare_layer_call, partial(ll.PhotonicLayer.sample, shots=200)),
        build_copy_reference(2 * 200 * MODE_COUNT),
    ),
    Case(
        "Amplitudes",
        ROW_COUNT,
        "rows",
        partial(_prepare_layer_call, ll.PhotonicLayer.forward, readout="Amplitudes"),
        build_copy_reference(2 * OUTCOME_COUNT),
    ),
]
_STEP_CASES = [
    *map(_build_readout_case, ["Probabilities", "CollisionFree", "MeanCounts"]),
    _build_step_case("Correlations", readout=ll.Correlations()),
    _build_step_case("Marginal", readout=ll.Marginal([1, 4, 6])),
    _build_step_case("BinCounts", readout=ll.BinCounts([range(3), range(3, MODE_COUNT)])),
    _build_step_case("Outcomes", readout=ll.Outcomes([STATE, STATE[::-1]])),
    _build_step_case("Grouped", readout=ll.Grouped(ll.Probabilities(), 7)),
    _build_step_case(
        "DualRail, dual_rail",
        readout=ll.DualRail(),
        circuit=_build_encoder(8),
        state=ll.dual_rail("0110"),
    ),
    *map(_build_noise_case, ["transmittance", "indistinguishability"]),
    _build_step_case("Noise(g2)", noise=ll.Noise(g2=0.03)),
    _build_step_case("Noise(phase_error)", noise=ll.Noise(phase_error=0.03)),
    _build_step_case("Noise(g2, brightness)", noise=ll.Noise(g2=0.03, brightness=0.6)),
    _build_step_case("Detector.threshold", detectors=ll.Detector.threshold()),
    _build_step_case("Detector, dark counts", detectors=ll.Detector.threshold(dark_count=0.02)),
    _build_step_case("heralds", heralds={_LAST_MODE: 0}),
    _build_step_case("shots", shots=2000),
    _build_step_case(
        "Circuit.measure, inject",
        circuit=_build_encoder(MODE_COUNT).measure(
            [_LAST_MODE], {1: ll.Circuit(MODE_COUNT).inject(_LAST_MODE).mesh()}
        ),
    ),
    Case(
        "Circuit.pool, 12 x 12 pixels, step",
        ROW_COUNT,
        "rows",
        lambda size: prepare_training_step(two_photon_network(12, 2), torch.rand(size, 144)),
        _IDEAL_STEP,
    ),
    _build_step_case(
        "Superposition", state=ll.Superposition({tuple(STATE): 1, tuple(STATE[::-1]): 1j})
    ),
    _build_step_case(
        "Probabilities, 17 modes and 7 photons",
        build_copy_reference(math.comb(23, 7)),
        row_count=3,
        circuit=_build_encoder(17),
        state=build_alternating_state(17, 7),
    ),
    Case(
        "AmplitudeEncoding, step",
        130,
        "rows",
        _prepare_amplitude_step,
        Reference("MerLin", _prepare_merlin_amplitude_step),
    ),
    _build_step_case("SPSA", row_count=5, gradient=ll.SPSA()),
    _build_step_case("ParameterShift", row_count=5, gradient=ll.ParameterShift()),
    _build_step_case("Surrogate", row_count=5, gradient=ll.Surrogate()),
    Case(
        "PhotonicConv2d, step",
        5,
        "images",
        _prepare_convolution,
        Reference("its layer", lambda image_count: _prepare_step(90 * image_count)),
    ),
]
_FUNCTION_CASES = [
    Case(
        "FidelityKernel",
        40_000,
        "entries",
        _prepare_fidelities,
        Reference("the product of its columns", _prepare_column_products),
    ),
    Case(
        "nearest_psd",
        20_000,
        "entries",
        bind_input(_draw_square_matrix, ll.nearest_psd),
        Reference("eigh", bind_input(_draw_square_matrix, torch.linalg.eigh)),
    ),
    Case(
        "kernel_alignment_loss",
        70_000,
        "entries",
        bind_input(_draw_square_matrix, _compute_alignment_loss),
        build_copy_reference(1),
    ),
    _build_matrix_case(
        "amplitudes", partial(ll.amplitudes, state=STATE), build_copy_reference(4 * OUTCOME_COUNT)
    ),
    _build_matrix_case(
        "probabilities",
        partial(ll.probabilities, state=STATE),
        Reference("Perceval", _prepare_perceval_distributions),
    ),
    _build_matrix_case(
        "mean_counts",
        partial(ll.mean_counts, state=STATE),
        Reference(
            "NumPy", bind_input(lambda count: _draw_unitaries(count).numpy(), _compute_numpy_means)
        ),
    ),
    Case(
        "permanent, one by one",
        12,
        f"of size {_PERMANENT_SIZE}",
        _prepare_permanents,
        Reference("exqalibur", _prepare_exqalibur_permanents),
    ),
    Case("sample", 12, "shots", _prepare_shots, Reference("Perceval", _prepare_perceval_shots)),
    Case(
        "dilate",
        ROW_COUNT,
        "matrices",
        bind_input(lambda count: _draw_unitaries(count) / 3, ll.dilate),
        Reference("svd", bind_input(_draw_unitaries, torch.linalg.svd)),
    ),
    Case(
        "partial_measurement",
        ROW_COUNT,
        "rows",
        _prepare_partial_measurement,
        build_copy_reference(2 * math.comb(15, 4)),
    ),
    Case(
        "fock_states",
        math.comb(19, 4),
        "states",
        lambda size: partial(ll.fock_states, 16, 4 if size < 10_000 else 6),
        build_copy_reference(32),
    ),
    Case(
        "dual_rail_states",
        4096,
        "states",
        lambda size: partial(ll.dual_rail_states, int(math.log2(size))),
        build_copy_reference(48),
    ),
    Case(
        "AmplitudeEncoding, from a table",
        1700,
        "states",
        bind_input(lambda size: ll.fock_states(13, 7)[:size], ll.AmplitudeEncoding),
        build_copy_reference(26),
    ),
]
CASES = [*_CIRCUIT_CASES, *_LAYER_CASES, *_STEP_CASES, *_FUNCTION_CASES]
