"""Conversion to Perceval's objects."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from lightloom import _checks
from lightloom.fock.detectors import Detector
from lightloom.fock.experiment import Experiment
from lightloom.fock.noise import Noise
from lightloom.fock.states import AmplitudeEncoding, Superposition
from lightloom.interop._importing import PostSelectPredicate
from lightloom.interop._perceval import NOISE_MODEL_FIELDS, import_perceval
from lightloom.nn.angles import decompose_block
from lightloom.nn.layer import PhotonicLayer
from lightloom.optics.angles import Feature, Weight
from lightloom.optics.circuit import Circuit
from lightloom.optics.gates import (
    AngledGate,
    BeamSplitter,
    Block,
    Permutation,
    PhaseShifter,
    is_joined,
    rewrite_gates,
)


def to_perceval(source: Any) -> Any:
    """Convert a Lightloom object to its Perceval counterpart.

    Feature i becomes the parameter `xi`, and a circuit's weight i the parameter `wi`. A layer's
    weights become numbers, and its readout and shots are not exported.

    Args:
        source: A `Circuit`, a `PhotonicLayer`, a sequence of photon counts, a `Superposition`, a
            `Noise` or a `Detector`.

    Returns:
        Respectively a `Circuit`, an `Experiment`, a `FockState`, a `StateVector`, a `NoiseModel`
        or a `Detector`.

    Raises:
        TypeError: If `source` is none of these.
        ValueError: If a part of `source` has no counterpart, such as an input block, a
            measurement inside the circuit, or dark counts.

    Example:
        >>> circuit = ll.Circuit(2).bs(0, ll.Weight()).ps(0, ll.Feature(0))
        >>> [parameter.name for parameter in ll.to_perceval(circuit).get_parameters()]
        ['w0', 'x0']
    """
    pcvl = import_perceval()
    if isinstance(source, Circuit):
        return _CircuitExporter(source, {}).export()
    if isinstance(source, PhotonicLayer):
        return _export_layer(source)
    if isinstance(source, Noise):
        return export_noise(source)
    if isinstance(source, Detector):
        return _export_detector(source)
    if isinstance(source, Superposition):
        return build_state_vector(export_basis(source._table), source.amplitudes.numpy())
    if isinstance(source, list | tuple | np.ndarray | torch.Tensor):
        return pcvl.FockState(list(_checks.check_integers("state", source)))
    raise TypeError(
        "source must be a Circuit, a PhotonicLayer, photon counts, a Superposition, a Noise or a "
        f"Detector, got {_checks.format_type(source)}"
    )


def build_experiment(
    circuit: Circuit, values: Mapping[str, float], detectors: Sequence[Detector], noise_model: Any
) -> Any:
    """Build a Perceval `Experiment` with no input, noise or post-selection.

    Args:
        circuit: A circuit of linear gates.
        values: Numbers that replace parameters, by name.
        detectors: The detector of each mode.
        noise_model: The noise that it will run under. Phase noise needs blocks to be decomposed.
    """
    if has_phase_noise(noise_model):
        gates = rewrite_gates(circuit.gates, lambda gate: decompose_block(gate, circuit.modes))
        circuit = Circuit.from_gates(circuit.modes, gates)
    experiment = import_perceval().Experiment(_CircuitExporter(circuit, values).export())
    for mode, detector in enumerate(detectors):
        if detector != Detector():
            experiment.add(mode, _export_detector(detector))
    return experiment


def has_phase_noise(noise_model: Any) -> bool:
    return bool(noise_model.phase_error or noise_model.phase_imprecision)


def get_period(gate: AngledGate) -> float:
    """Return the period of the gate's matrix in its angle."""
    return math.tau if isinstance(gate, PhaseShifter) else 2 * math.tau


def export_basis(basis: np.ndarray) -> list[Any]:
    return list(map(import_perceval().FockState, basis.tolist()))


def build_state_vector(fock_states: Sequence[Any], amplitudes: np.ndarray) -> Any:
    state_vector = import_perceval().StateVector()
    unit_amplitudes = amplitudes.astype(complex) / np.linalg.norm(amplitudes)
    for fock_state, amplitude in zip(fock_states, unit_amplitudes.tolist(), strict=True):
        if amplitude:
            state_vector += amplitude * fock_state
    return state_vector


def export_noise(noise: Noise, **overrides: float) -> Any:
    """Return the `NoiseModel` of `noise`, with some fields replaced by `overrides`."""
    if noise.overlaps is not None:
        raise ValueError("a NoiseModel has no overlaps: use indistinguishability")
    fields = {name: getattr(noise, name) for name in NOISE_MODEL_FIELDS} | overrides
    for name, value in fields.items():
        if isinstance(value, Sequence | torch.Tensor):
            modes = range(torch.as_tensor(value).numel())
            distinct_values = set(noise.get_values(name, modes).tolist())
            if len(distinct_values) > 1:
                raise ValueError(
                    f"a NoiseModel has one {name} for all modes, "
                    f"but this Noise has {len(distinct_values)} values"
                )
            fields[name] = distinct_values.pop()
    return import_perceval().NoiseModel(**fields)


def _export_detector(detector: Detector) -> Any:
    if detector.dark_count or not detector.efficiency:
        raise ValueError(
            f"Perceval's detectors have no dark_count, and an efficiency above 0: got {detector}"
        )
    pcvl = import_perceval()
    if detector == Detector.threshold():
        return pcvl.Detector.threshold()
    max_count = detector.max_count
    if max_count and detector.wires:
        max_count = min(max_count, detector.wires)
    return pcvl.Detector.ppnr(detector.wires, max_count, detector.efficiency)


def _export_layer(layer: PhotonicLayer) -> Any:
    pcvl = import_perceval()
    if isinstance(layer.state, AmplitudeEncoding):
        raise ValueError(
            "an Experiment has one input, not an AmplitudeEncoding: use layer.variant(state=...)"
        )
    if not isinstance(layer.postselect, PostSelectPredicate | None):
        raise ValueError(
            "cannot convert a postselect function: export layer.variant(postselect=None), "
            "and give the Experiment a PostSelect"
        )
    noise = layer.noise or Noise()
    source = Experiment(layer.circuit, layer.state, noise, layer.detectors, layer.heralds, None, 0)
    noise_model = export_noise(noise)
    if source.is_superposed and noise_model.transmittance < 1:
        raise ValueError(
            "Perceval applies no transmittance to a superposed input: use Detector(efficiency=...)"
        )
    weights = {f"w{index}": value for index, value in enumerate(layer.weights.tolist())}
    experiment = build_experiment(layer.circuit, weights, source.detectors, noise_model)
    experiment.with_input(to_perceval(layer.state))
    experiment.noise = None if layer.noise is None else noise_model
    for mode, count in source.selection.heralds.items():
        experiment.add_herald(mode, count, location=pcvl.PortLocation.OUTPUT)
    if layer.postselect:
        experiment.set_postselection(layer.postselect.expression)
    experiment.min_detected_photons_filter(int(layer.min_photons))
    return experiment


class _Term(NamedTuple):
    """`coefficient` times the free parameter `name`, or a constant if `name` is None."""

    name: str | None
    coefficient: float


class _CircuitExporter:
    """Converts one circuit. Parameters that are named in `values` become numbers."""

    def __init__(self, circuit: Circuit, values: Mapping[str, float]) -> None:
        self._pcvl = import_perceval()
        self._circuit = circuit
        self._values = values
        self._weight_names = {weight: f"w{index}" for index, weight in enumerate(circuit.weights)}
        # For each free parameter, the period and coefficient of every gate that uses it.
        self._uses: dict[str, set[tuple[float, float]]] = defaultdict(set)
        for gate in circuit.gates:
            if isinstance(gate, AngledGate) and (term := self._get_term(gate)).name:
                self._uses[term.name].add((get_period(gate), term.coefficient))
        self._parameters = {name: self._pcvl.Parameter(name) for name in self._uses}

    def export(self) -> Any:
        groups: list[list[Any]] = []  # A gate, and the phase terms that are joined to it.
        for gate in self._circuit.gates:
            if is_joined(gate):
                groups[-1].append(gate)
            else:
                groups.append([gate])
        result = self._pcvl.Circuit(self._circuit.modes)
        for group in groups:
            result.add(*self._export_component(group))
        return result

    def _export_component(self, group: list[Any]) -> tuple[int, Any]:
        """Return the first mode and the component for a gate and its joined terms."""
        pcvl = self._pcvl
        match gate := group[0]:
            case BeamSplitter():
                convention = pcvl.BSConvention[gate.convention.capitalize()]
                return gate.mode, pcvl.BS(self._export_angle(group), convention=convention)
            case PhaseShifter(ideal=True) if self._circuit.modes > 1:
                # Perceval's phase noise skips the phases of a beam splitter.
                if gate.mode == 0:
                    return 0, pcvl.BS(0, phi_tl=self._export_angle(group))
                return gate.mode - 1, pcvl.BS(0, phi_bl=self._export_angle(group))
            case PhaseShifter():
                return gate.mode, pcvl.PS(self._export_angle(group))
            case Permutation():
                return gate.mode, pcvl.PERM(list(gate.order))
            case Block():
                # Perceval refuses a matrix that is unitary only to the precision of float32, so
                # send the nearest unitary.
                left, _, right = np.linalg.svd(gate.matrix)
                return gate.mode, pcvl.Unitary(left @ right)
        raise ValueError(
            f"cannot convert the {type(gate).__name__} on mode {gate.modes[0]} "
            "to a Perceval component"
        )

    def _export_angle(self, gates: Sequence[AngledGate]) -> Any:
        """Return the sum of the gates' angles as a number, a parameter or an expression."""
        period = get_period(gates[0])
        constant = 0.0
        expression = None
        for name, coefficient in map(self._get_term, gates):
            if name is None:
                constant += coefficient
                continue
            # A component wraps a parameter into its own period, for every other use too. It does
            # not wrap an expression.
            can_wrap = self._uses[name] == {(period, 1.0)}
            term = self._parameters[name] if can_wrap else coefficient * self._parameters[name]
            expression = term if expression is None else expression + term
        if expression is None:
            return constant % period
        return expression + constant if constant else expression

    def _get_term(self, gate: AngledGate) -> _Term:
        if isinstance(gate.angle, Weight):
            name = self._weight_names[gate.angle]
            coefficient = gate.gain
        elif isinstance(gate.angle, Feature):
            name = f"x{gate.angle.index}"
            coefficient = gate.gain * gate.angle.scale
        else:
            return _Term(None, gate.gain * gate.angle)
        if name in self._values:
            return _Term(None, coefficient * self._values[name])
        return _Term(name if coefficient else None, coefficient)
