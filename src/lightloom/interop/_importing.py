"""Conversion from Perceval's objects."""

import ast
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightloom import _checks
from lightloom.fock.bounds import UNBOUNDED, CountBound
from lightloom.fock.detectors import Detector
from lightloom.fock.noise import Noise
from lightloom.fock.states import Superposition
from lightloom.interop._perceval import (
    NOISE_MODEL_FIELDS,
    get_reflectivity,
    get_wire_count,
    import_perceval,
)
from lightloom.nn.layer import PhotonicLayer
from lightloom.optics.angles import Angle, Weight, check_angle, fold_gain
from lightloom.optics.circuit import Circuit
from lightloom.optics.gates import BeamSplitter, Block, Gate, Permutation, PhaseShifter
from lightloom.optics.unitaries import to_unitary_array

_COMPARISON = re.compile(r"\[([\d, ]+)\] *([=!<>]+) *(\d+)")

_MAX_NAMES_IN_ERROR = 8


def from_perceval(source: Any, parameters: Mapping[str, Angle] | None = None) -> Any:
    """Convert a Perceval object to its Lightloom counterpart.

    As in Perceval, phase noise applies once to each `PS`, and not to a `Unitary` or to the phases
    of a `BS`.

    Args:
        source: A circuit or component, an `Experiment` or `Processor` with an input, a state, a
            `NoiseModel`, a detector or a `PostSelect`.
        parameters: Maps parameter names to a `Weight`, a `Feature` or a number. A parameter that
            is not listed keeps its value if it has one, and otherwise becomes a new `Weight`.

    Returns:
        Respectively a `Circuit`, a `PhotonicLayer`, a tuple of counts or a `Superposition`, a
        `Noise`, a `Detector`, or a function for a layer's `postselect`.

    Raises:
        TypeError: If `source` is none of these.
        ValueError: If a part of `source` has no counterpart, such as a time delay or a nonlinear
            expression, or if `parameters` names an unknown parameter.

    Example:
        >>> import perceval as pcvl
        >>> chip = pcvl.BS(pcvl.P("theta")) // pcvl.PS(pcvl.P("pixel")) // pcvl.BS()
        >>> ll.from_perceval(chip, {"pixel": ll.Feature(0)})
        Circuit(modes=2, gates=3, weights=1, features=1)
    """
    pcvl = import_perceval()
    if not isinstance(parameters, Mapping | None):
        raise TypeError(
            "parameters must map names to a Weight, a Feature or a number, "
            f"got {_checks.get_type_name(parameters)}"
        )
    if isinstance(source, pcvl.AProcessor):
        source = source.experiment
    if isinstance(source, pcvl.Experiment):
        return _import_experiment(source, parameters or {})
    if isinstance(source, pcvl.AComponent) and not isinstance(source, pcvl.IDetector):
        return _import_circuit(source.m, [(range(source.m), source)], parameters or {})

    type_name = _checks.get_type_name(source)
    if type_name.startswith("merlin."):
        raise TypeError(f"source must be a Perceval object, got {type_name}: use from_merlin")
    if parameters:
        raise ValueError(f"parameters are for a circuit or an Experiment, got a {type_name}")
    if isinstance(source, pcvl.NoiseModel):
        return _import_noise(source)
    if isinstance(source, pcvl.IDetector):
        return import_detector(source)
    if isinstance(source, pcvl.PostSelect):
        return PostSelectPredicate(str(source))
    if isinstance(source, pcvl.BasicState | pcvl.StateVector | pcvl.SVDistribution):
        return _import_state(source)
    raise TypeError(
        "source must be a Perceval circuit, Experiment, state, NoiseModel, detector or PostSelect, "
        f"got {type_name}"
    )


@dataclass(frozen=True)
class PostSelectPredicate:
    """A `PostSelect` as a layer's `postselect`. It stores the text, so it can be pickled."""

    expression: str

    def __call__(self, outcomes: Tensor) -> Tensor:
        pcvl = import_perceval()
        predicate = pcvl.PostSelect(self.expression)
        accepted = [predicate(pcvl.FockState(outcome)) for outcome in outcomes.tolist()]
        return torch.tensor(accepted, dtype=torch.bool, device="cpu")

    def get_count_bounds(self, column_count: int) -> list[CountBound]:
        """Return the comparisons that are joined to the whole expression only by `&`."""
        # Perceval's negation binds less tightly than Python's, so the tree below could differ.
        if "!" in self.expression.replace("!=", ""):
            return []
        # With each comparison in quotes, Perceval's parenthesised text is a Python expression.
        source = _COMPARISON.sub(lambda match: repr(match[0]), self.expression)
        pending = [ast.parse(source, mode="eval").body] if source else []
        bounds = []
        while pending:
            node = pending.pop()
            if isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitAnd):
                pending += [node.left, node.right]
            elif isinstance(node, ast.Constant) and (match := _COMPARISON.match(str(node.value))):
                modes = tuple(map(int, match[1].split(",")))
                operator = match[2]
                count = int(match[3])
                minimum = {"==": count, ">=": count, ">": count + 1}.get(operator, 0)
                maximum = {"==": count, "<=": count, "<": count - 1}.get(operator, UNBOUNDED)
                if operator != "!=" and max(modes) < column_count:
                    bounds.append(CountBound(modes, minimum, maximum))
        return bounds


def _import_experiment(experiment: Any, parameters: Mapping[str, Angle]) -> PhotonicLayer:
    circuit = _import_circuit(experiment.circuit_size, experiment.components, parameters)
    if experiment.input_state is None:
        raise ValueError(
            "the Experiment has no input: call its with_input(), or convert its unitary_circuit()"
        )
    state = _import_state(experiment.input_state)
    noise = None if experiment.noise is None else _import_noise(experiment.noise)
    has_ideal_source = noise is None or not (
        noise.affects_sources or noise.affects("transmittance")
    )
    if isinstance(state, Superposition) and not has_ideal_source:
        raise ValueError(
            "Perceval applies no transmittance or source noise to a superposed input, but the "
            f"Experiment has both a StateVector and {noise}. Remove that noise; after importing, "
            "layer.variant(noise=Noise(transmittance=...)) applies loss to any state"
        )
    detectors = {
        mode: import_detector(detector)
        for mode, detector in enumerate(experiment.detectors)
        if detector is not None
    }
    min_photons = experiment.min_photons_filter
    has_imperfect_detector = any(detector != Detector() for detector in detectors.values())
    if min_photons is None and has_ideal_source and has_imperfect_detector:
        # Perceval's default filter for an ideal Fock input requires every photon to be detected.
        is_fock = isinstance(state, tuple)
        min_photons = max(sum(state) - sum(experiment.heralds.values()), 0) if is_fock else 0
    postselect = experiment.post_select_fn
    return PhotonicLayer(
        circuit,
        state,
        noise=noise,
        detectors=detectors or None,
        heralds=experiment.heralds or None,
        postselect=PostSelectPredicate(str(postselect)) if postselect.has_condition else None,
        min_photons=min_photons or 0,
    )


def _import_noise(noise_model: Any) -> Noise:
    return Noise(**{name: getattr(noise_model, name) for name in NOISE_MODEL_FIELDS})


def _import_state(state: Any) -> Any:
    pcvl = import_perceval()
    if isinstance(state, pcvl.SVDistribution):
        if len(state) != 1:
            raise ValueError(
                f"cannot convert an SVDistribution of {len(state)} states: "
                "use a NoiseModel, or one state"
            )
        return _import_state(next(iter(state.keys())))
    if isinstance(state, pcvl.StateVector):
        return Superposition({_import_state(term): amplitude for term, amplitude in state})
    if not isinstance(state, pcvl.FockState):
        raise ValueError(
            f"cannot convert the {type(state).__name__} {state}: use Noise(overlaps=...) instead"
        )
    return tuple(state)


def import_detector(detector: Any) -> Detector:
    pcvl = import_perceval()
    max_count = detector.max_detections
    if isinstance(detector, pcvl.Detector):
        wire_count = get_wire_count(detector)
        return Detector(
            wires=wire_count,
            max_count=None if max_count == wire_count else max_count,
            efficiency=detector.efficiency,
        )
    if isinstance(detector, pcvl.BSLayeredPPNR) and get_reflectivity(detector) == 0.5:
        return Detector.ppnr(max_count)
    raise ValueError(
        f"cannot convert this {type(detector).__name__}: "
        "a detector's wires must receive equal shares of the light"
    )


def _import_circuit(mode_count: int, components: Any, parameters: Mapping[str, Angle]) -> Circuit:
    pcvl = import_perceval()
    importer = _ComponentImporter(parameters)
    gates: list[Gate] = []
    for modes, component in components:
        # Iterating over a circuit flattens the circuits nested in it.
        parts = component if isinstance(component, pcvl.Circuit) else [((0,), component)]
        for part_modes, part in parts:
            gates += importer.import_component(part, int(modes[0] + part_modes[0]))
    importer.check_parameters_exist()
    return Circuit.from_gates(mode_count, gates)


class _ComponentImporter:
    """Converts the components of one circuit, with one angle for each parameter name."""

    def __init__(self, parameters: Mapping[str, Angle]) -> None:
        self._requested_angles = {
            name: check_angle(f"parameters[{name!r}]", angle) for name, angle in parameters.items()
        }
        self._angles: dict[str, Angle] = {}

    def import_component(self, component: Any, mode: int) -> Iterator[Gate]:
        pcvl = import_perceval()
        if isinstance(component, pcvl.BS):
            yield from self._import_beam_splitter(component, mode)
        elif isinstance(component, pcvl.PS):
            if component.param("max_error"):
                raise ValueError(
                    f"cannot convert the PS on mode {mode}, which has a max_error: "
                    "use Noise(phase_error=...)"
                )
            for index, (angle, gain) in enumerate(self._get_terms(component.param("phi"))):
                yield PhaseShifter(mode, angle, gain, joined=index > 0)
        elif isinstance(component, pcvl.PERM):
            yield Permutation(mode, tuple(map(int, component.perm_vector)))
        elif isinstance(component, pcvl.Unitary) and not component.requires_polarization:
            matrix = to_unitary_array("a Unitary", component.compute_unitary(), component.m)
            yield Block(mode, matrix, ideal=True)
        # A detector among the components precedes a feed-forward configurator, which is refused.
        elif not isinstance(component, pcvl.Barrier | pcvl.IDetector):
            raise ValueError(
                f"cannot convert the {type(component).__name__} on mode {mode}: only BS, PS, PERM, "
                "a Unitary without polarisation, and circuits of them are supported"
            )

    def check_parameters_exist(self) -> None:
        for name in self._requested_angles:
            if name not in self._angles:
                known_names = list(self._angles)
                if len(known_names) > _MAX_NAMES_IN_ERROR:
                    known_names[_MAX_NAMES_IN_ERROR:] = ["..."]
                listing = ", ".join(known_names) or "none"
                raise ValueError(f"the circuit has no parameter {name!r}; it has: {listing}")

    def _import_beam_splitter(self, splitter: Any, mode: int) -> Iterator[Gate]:
        yield from self._import_splitter_phase(splitter.param("phi_tl"), mode)
        yield from self._import_splitter_phase(splitter.param("phi_bl"), mode + 1)
        convention = splitter.convention.name.lower()
        for angle, gain in self._get_terms(splitter.param("theta")):
            yield BeamSplitter(mode, angle, convention, gain)
            if convention == "h":  # H(a + b) is H(a) followed by Ry(b).
                convention = "ry"
        yield from self._import_splitter_phase(splitter.param("phi_tr"), mode)
        yield from self._import_splitter_phase(splitter.param("phi_br"), mode + 1)

    def _import_splitter_phase(self, parameter: Any, mode: int) -> Iterator[Gate]:
        if parameter:  # False for a fixed zero, which needs no gate.
            for angle, gain in self._get_terms(parameter):
                yield PhaseShifter(mode, angle, gain, ideal=True)

    def _get_terms(self, parameter: Any) -> list[tuple[Angle, float]]:
        """Split a parameter or linear expression into one or more pairs of an angle and a gain."""
        if parameter.fixed:
            return [(_check_value(parameter), 1.0)]
        if not isinstance(parameter, import_perceval().Expression):
            return [(self._get_angle(parameter), 1.0)]
        angles_by_name = {part.name: self._get_angle(part) for part in parameter.parameters}
        symbols = sorted(parameter.spv.free_symbols, key=str)
        angles = {symbol: angles_by_name[symbol.name] for symbol in symbols}
        constants = {symbol: angle for symbol, angle in angles.items() if isinstance(angle, float)}
        formula = parameter.spv.subs(constants)
        gains = {symbol: formula.diff(symbol) for symbol in symbols if formula.has(symbol)}
        if any(gain.free_symbols for gain in gains.values()):
            raise ValueError(
                f"cannot convert the Expression {parameter.name}: "
                "it must be linear in its parameters"
            )
        name = f"a coefficient of {parameter.name}"
        terms = [
            fold_gain(angles[symbol], _checks.check_finite(name, float(gain)))
            for symbol, gain in gains.items()
        ]
        offset = _checks.check_finite(name, float(formula.subs(dict.fromkeys(gains, 0))))
        return [*terms, (offset, 1.0)] if offset or not terms else terms

    def _get_angle(self, parameter: Any) -> Angle:
        name = parameter.name
        if name in self._requested_angles:
            self._angles[name] = self._requested_angles[name]
        elif name not in self._angles:
            self._angles[name] = _check_value(parameter) if parameter.defined else Weight()
        return self._angles[name]


def _check_value(parameter: Any) -> float:
    return _checks.check_finite(f"the parameter {parameter.name}", float(parameter))
