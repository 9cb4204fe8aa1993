"""Training steps with heralds, with post-selection by counts, and with second photons (g2)."""

import math
import time

import numpy as np
import torch

import lightloom as ll
from benchmarks.peers import is_installed
from benchmarks.steps import build_encoding_layer, prepare_training_step
from benchmarks.timing import format_duration, format_ratio, measure_best_seconds, start_table

_THRESHOLD = ll.Detector.threshold()
_BUDGET = 0.2
# Perceval needs seconds to build its tables at this size, even with a mask.
_MAX_PEER_STATES = 20_000_000


def build_heralded_layer(mode_count, photon_count, herald_counts, **options):
    """Return mesh, phases and mesh, with photons in the first modes and heralds on the last."""
    circuit = ll.Circuit(mode_count).mesh().encode().mesh()
    state = [1] * photon_count + [0] * (mode_count - photon_count)
    heralds = dict(enumerate(herald_counts, mode_count - len(herald_counts)))
    return ll.PhotonicLayer(circuit, state, heralds=heralds, **options)


def build_cz_chain(qubit_count, gate_count):
    """Return dual-rail qubits with trained rotations between heralded CZ gates.

    The gate is that of E. Knill, Physical Review A 66, 052306 (2002). A Toffoli gate takes six.
    """
    mode_count = 2 * (qubit_count + gate_count)
    root = math.sqrt(2)
    plus = math.sqrt(3 + math.sqrt(6))
    minus = math.sqrt(3 - math.sqrt(6))
    # The modes are the two qubits' rails for 1, then the two ancillas.
    matrix = [
        [-1, -root, root, 2],
        [root, -1, -2, root],
        [-plus, minus, -plus / root, minus / root],
        [-minus, -plus, -minus / root, -plus / root],
    ]
    circuit = ll.Circuit(mode_count)
    for qubit in range(qubit_count):
        circuit = circuit.bs(2 * qubit, ll.Feature(qubit))
    for index in range(gate_count):
        rails = [2 * ((index + offset) % qubit_count) + 1 for offset in range(2)]
        ancilla = 2 * (qubit_count + index)
        modes = [*rails, ancilla, ancilla + 1]
        unitary = np.eye(mode_count, dtype=complex)
        unitary[np.ix_(modes, modes)] = np.array(matrix) / 3
        circuit = circuit.block(unitary).bs(rails[1] - 1, ll.Weight())
    state = [1, 0] * qubit_count + [1] * (2 * gate_count)
    heralds = dict.fromkeys(range(2 * qubit_count, mode_count), 1)
    return ll.PhotonicLayer(circuit, state, ll.DualRail(), heralds=heralds)


def prepare_masked_slos(layer, x):
    """Return a call of Perceval's SLOS with the heralds as its mask, which reuses its tables."""
    if not (layer.heralds and layer.detectors is None and is_installed("perceval")):
        return None
    photon_count = sum(layer.state)
    if math.comb(len(layer.state) + photon_count - 1, photon_count) > _MAX_PEER_STATES:
        return None
    import perceval as pcvl

    circuit = pcvl.Unitary(pcvl.Matrix(layer.unitary(x.double()).numpy(force=True)))
    state = pcvl.BasicState(list(layer.state))
    mask = "".join(str(layer.heralds.get(mode, " ")) for mode in range(state.m))
    backend = pcvl.SLOSBackend(mask=mask)

    def compute_distribution():
        backend.set_circuit(circuit)
        backend.set_input_state(state)
        return backend.all_prob()

    return compute_distribution


def _build_coincidence_layer(mode_count, photon_count):
    noise = ll.Noise(transmittance=0.8)
    options = {"noise": noise, "detectors": _THRESHOLD, "min_photons": photon_count}
    return build_encoding_layer(mode_count, photon_count, **options)


HERALD_CASES = {
    "19, 15; 11 heralds of 1": lambda: build_heralded_layer(19, 15, [1] * 11),
    "16, 12; heralds 0, 0, 1, 1, 1, 1, 2, 2": lambda: build_heralded_layer(
        16, 12, [0, 0, 1, 1, 1, 1, 2, 2]
    ),
    "14, 8; 2 heralds of 1": lambda: build_heralded_layer(14, 8, [1, 1]),
    "20, 6; 10 heralds of 0": lambda: build_heralded_layer(20, 6, [0] * 10),
    "19, 15; 11 threshold heralds": lambda: build_heralded_layer(
        19, 15, [1] * 11, detectors=_THRESHOLD
    ),
    "18, 15; 3 qubits, 6 CZ gates": lambda: build_cz_chain(3, 6),
    "20, 10; DualRail": lambda: build_encoding_layer(20, 10, "DualRail"),
    "16, 6; loss, 6 clicks": lambda: _build_coincidence_layer(16, 6),
}


def run_heralds():
    headings = ["Modes, photons; selection", "Kept", "Build", "Forward", "Step", "Step of 32"]
    print_row = start_table("Heralds and post-selection", *headings, "Perceval, forward", "Ratios")
    for name, build_layer in HERALD_CASES.items():
        start = time.perf_counter()
        layer = build_layer()
        build_seconds = time.perf_counter() - start
        x = torch.rand(32, layer.in_features)
        with torch.no_grad():
            forward = measure_best_seconds(lambda layer=layer, x=x: layer(x[:1]), _BUDGET)
        step = measure_best_seconds(prepare_training_step(layer, x[:1]), _BUDGET)
        batch_step = measure_best_seconds(prepare_training_step(layer, x), _BUDGET)
        cells = ["", ""]
        if peer := prepare_masked_slos(layer, x[0]):
            seconds = measure_best_seconds(peer, _BUDGET, min_calls=1)
            ratios = f"{format_ratio(seconds, forward)}, {format_ratio(seconds, step)}"
            cells = [format_duration(seconds), ratios]
        durations = map(format_duration, [build_seconds, forward, step, batch_step])
        print_row(name, f"{layer.out_features:,}", *durations, *cells)


_OTHER_NOISE = {"indistinguishability": 0.9, "transmittance": 0.8, "brightness": 0.7}
G2_CASES = [
    (20, 3, 16, {}),
    (20, 3, 64, {}),
    (12, 4, 64, {}),
    (10, 5, 256, {}),
    (20, 3, 16, _OTHER_NOISE),
]


def run_g2():
    title = "Training step with g2 = 0.02 and threshold detectors, beside the step without noise"
    headings = ["Modes, photons, batch", "Other noise", "Outcomes", "Step", "Of which the loss"]
    print_row = start_table(title, *headings, "Ideal step", "Ideal steps")
    for mode_count, photon_count, batch_size, other_noise in G2_CASES:
        x = torch.rand(batch_size, mode_count)
        noise = ll.Noise(g2=0.02, **other_noise)
        layer = build_encoding_layer(mode_count, photon_count, noise=noise, detectors=_THRESHOLD)
        ideal_layer = build_encoding_layer(mode_count, photon_count)
        seconds = measure_best_seconds(prepare_training_step(layer, x), _BUDGET)
        loss_step = prepare_training_step(torch.nn.Identity(), layer(x))
        ideal_seconds = measure_best_seconds(prepare_training_step(ideal_layer, x), _BUDGET)
        print_row(
            f"{mode_count}, {photon_count}, {batch_size}",
            ", ".join(other_noise),
            f"{layer.out_features:,}",
            format_duration(seconds),
            format_duration(measure_best_seconds(loss_step, _BUDGET)),
            format_duration(ideal_seconds),
            format_ratio(seconds, ideal_seconds),
        )
