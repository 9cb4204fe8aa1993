"""A brute-force simulator of whole experiments, which shares no algorithm with Lightloom.

A pure state maps sorted tuples of photons, each (mode, internal state), to the coefficient of that
product of creation operators. A mixture is a list of (probability, pure state, recorded readings),
and every random event is enumerated.
"""

import itertools
import math
from collections import Counter, defaultdict

import numpy as np

import lightloom as ll
from lightloom.optics.gates import Detection, Injection

_SHARED_LABEL = 0
_unique_labels = itertools.count(100)


def compute_distribution(circuit, state, noise=None, detectors=None):
    """Return the probability of each outcome, before post-selection.

    `state` is a list of counts or a dictionary of amplitudes. `noise` holds `Noise`'s arguments.
    """
    noise = noise or {}
    detectors = detectors or [ll.Detector()] * circuit.modes
    mixture = _prepare_input(state, noise)
    mixture = _apply_gates(circuit.gates, circuit.modes, mixture, noise, detectors)
    distribution = Counter()
    results = _measure_modes(mixture, range(circuit.modes), noise, detectors)
    for probability, _, records, readings in results:
        distribution[readings + records] += probability
    return distribution


def _prepare_input(state, noise):
    if isinstance(state, dict):
        vector = {}
        for counts, amplitude in state.items():
            photons = tuple((mode, _SHARED_LABEL) for mode in _list_photon_modes(counts))
            vector[photons] = amplitude / math.sqrt(_compute_squared_norm({photons: 1}))
        return [(1, vector, ())]
    if "overlaps" in noise:
        eigenvalues, eigenvectors = np.linalg.eigh(noise["overlaps"])
        internal_states = (eigenvectors * np.sqrt(eigenvalues.clip(0))).conj()
        vector = {(): 1}
        for mode, internal_state in zip(_list_photon_modes(state), internal_states, strict=True):
            terms = [((mode, label), factor) for label, factor in enumerate(internal_state)]
            vector = _create_photon(vector, terms)
        return [(1, vector, ())]
    mixture = [(1, {(): 1}, ())]
    for mode in _list_photon_modes(state):
        mixture = _emit_photons(mixture, mode, noise)
    return mixture


def _list_photon_modes(counts):
    return [mode for mode, count in enumerate(counts) for _ in range(count)]


def _get_noise_value(noise, name, default, mode):
    value = noise.get(name, default)
    return value[mode] if isinstance(value, list | tuple) else value


def _compute_squared_norm(state):
    return sum(
        abs(coefficient) ** 2 * math.prod(map(math.factorial, Counter(photons).values()))
        for photons, coefficient in state.items()
    )


def _create_photon(state, terms):
    """Multiply `state` by a sum of creation operators."""
    result = defaultdict(complex)
    for photons, coefficient in state.items():
        for photon, factor in terms:
            if factor:
                result[tuple(sorted((*photons, photon)))] += coefficient * factor
    return result


def _emit_photons(mixture, mode, noise):
    """Add one source to a mode that holds only the photons of other sources."""
    brightness = _get_noise_value(noise, "brightness", 1, mode)
    g2 = _get_noise_value(noise, "g2", 0, mode)
    shared = math.sqrt(_get_noise_value(noise, "indistinguishability", 1, mode))
    two_photons = (1 - brightness * g2 - math.sqrt(1 - 2 * brightness * g2)) / g2 if g2 else 0
    is_distinguishable = noise.get("g2_distinguishable", True)
    second_label = next(_unique_labels) if is_distinguishable else _SHARED_LABEL
    events = [(1 - brightness, [])]
    for probability, label in [(shared, _SHARED_LABEL), (1 - shared, next(_unique_labels))]:
        events.append((probability * (brightness - two_photons), [label]))
        events.append((probability * two_photons, [label, second_label]))
    result = []
    for (weight, state, records), (probability, labels) in itertools.product(mixture, events):
        for label in labels:
            state = _create_photon(state, [((mode, label), 1)])
        if probability > 0:
            result.append((weight * probability, state, records))
    return result


def _compute_reading_distribution(photon_count, mode, noise, detectors):
    detector = detectors[mode]
    survival = _get_noise_value(noise, "transmittance", 1, mode) * detector.efficiency
    dark_events = enumerate([1 - detector.dark_count, detector.dark_count])
    distribution = defaultdict(float)
    for detected, (dark, probability) in itertools.product(range(photon_count + 1), dark_events):
        probability *= math.comb(photon_count, detected)
        probability *= survival**detected * (1 - survival) ** (photon_count - detected)
        if not probability:
            continue
        assignments = [range(detected + dark)]
        if detector.wires:
            assignments = list(itertools.product(range(detector.wires), repeat=detected + dark))
        for wires in assignments:
            reading = min(len(set(wires)), detector.max_count or math.inf)
            distribution[reading] += probability / len(assignments)
    return distribution


def _measure_modes(mixture, modes, noise, detectors):
    """Yield the probability, the remaining state, the records and the readings of each event."""
    for weight, state, records in mixture:
        remainders = defaultdict(dict)
        for photons, coefficient in state.items():
            measured = tuple(photon for photon in photons if photon[0] in modes)
            unmeasured = tuple(photon for photon in photons if photon[0] not in modes)
            remainders[measured][unmeasured] = coefficient
        total = _compute_squared_norm(state)
        for measured, remainder in remainders.items():
            fraction = (
                _compute_squared_norm(remainder) * _compute_squared_norm({measured: 1}) / total
            )
            if fraction <= 1e-25:
                continue
            counts = Counter(mode for mode, _ in measured)
            distributions = [
                _compute_reading_distribution(counts[mode], mode, noise, detectors).items()
                for mode in modes
            ]
            for event in itertools.product(*distributions):
                readings, probabilities = zip(*event, strict=True)
                yield weight * fraction * math.prod(probabilities), remainder, records, readings


def _is_linear(gate):
    return not isinstance(gate, Detection | Injection)


def _apply_gates(gates, mode_count, mixture, noise, detectors):
    for is_linear, run in itertools.groupby(gates, _is_linear):
        if is_linear:
            unitary = ll.Circuit.from_gates(mode_count, run).unitary().numpy()
            mixture = [
                (weight, _apply_unitary(state, unitary), records)
                for weight, state, records in mixture
            ]
            continue
        for gate in run:
            if isinstance(gate, Injection):
                for _ in range(gate.photons):
                    mixture = _emit_photons(mixture, gate.mode, noise)
            else:
                mixture = _apply_detection(gate, mode_count, mixture, noise, detectors)
    return mixture


def _apply_detection(gate, mode_count, mixture, noise, detectors):
    result = []
    for weight, state, records, readings in _measure_modes(mixture, gate.modes, noise, detectors):
        branch = [(weight, state, records + readings * gate.record)]
        gates = dict(gate.branches).get(readings, gate.otherwise)
        result += _apply_gates(gates, mode_count, branch, noise, detectors)
    return result


def _apply_unitary(state, unitary):
    result = Counter()
    for photons, coefficient in state.items():
        product = {(): coefficient}
        for mode, label in photons:
            terms = [((output, label), factor) for output, factor in enumerate(unitary[:, mode])]
            product = _create_photon(product, terms)
        result.update(product)
    return result
