"""Construction of a layer's evaluator from its circuit, noise and other arguments."""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightloom import _checks
from lightloom._limits import MAX_SHOTS
from lightloom.backends.fock_index import IntArray
from lightloom.backends.progress import show_shot_progress
from lightloom.fock.columns import LayerInputs
from lightloom.fock.detectors import Detector
from lightloom.fock.experiment import Experiment
from lightloom.fock.noise import Noise
from lightloom.nn.angles import AngleEvaluator, GateAngles
from lightloom.nn.chunking import add_chunking
from lightloom.nn.estimators import AngleSpectrum, GradientEstimator, GradientEvaluator
from lightloom.nn.evaluators import CountingEvaluator, Evaluator, PositiveEvaluator
from lightloom.nn.grouping import (
    Grouped,
    check_readout,
    freeze_groups,
    group_columns,
    unwrap_groups,
)
from lightloom.nn.hardware import Computer, HardwareEvaluator
from lightloom.nn.reader import Readout
from lightloom.nn.shots import SimulatedSampler, build_sampled_evaluator
from lightloom.optics.analysis import diagnose_unused_features
from lightloom.optics.circuit import Circuit

_MAX_DIAGNOSIS_COST = 1 << 24  # The most outcomes that are enumerated for an error message.


@dataclass(frozen=True)
class Choices:
    """The arguments of a `PhotonicLayer`, except its circuit and noise. Pickles store it."""

    state: Any
    readout: Readout
    detectors: Any
    heralds: Any
    postselect: Any
    min_photons: int
    shots: int | None
    computer: Computer | None
    gradient: GradientEstimator | None


@dataclass(frozen=True)
class LayerComponents:
    """The parts of a layer that are built from its arguments, and are not stored.

    Attributes:
        evaluator: Evaluates the readout.
        experiment: What is simulated. With `gate_angles`, its circuit is `gate_angles.circuit`.
        sampler: Draws single runs of `experiment`.
        gate_angles: Converts the inputs, if there is phase noise, a computer or an estimator.
        estimator: The module of the gradient estimator, if there is one.
    """

    evaluator: Evaluator
    experiment: Experiment
    sampler: SimulatedSampler | HardwareEvaluator
    gate_angles: GateAngles | None
    estimator: torch.nn.Module | None

    def sample(self, inputs: LayerInputs, shots: int, progress: bool) -> tuple[Tensor, Tensor]:
        """Return the readings of single runs, and whether each is accepted, on the CPU."""
        shots = _checks.check_integer("shots", shots, 1, MAX_SHOTS)
        if self.gate_angles is not None:
            inputs = self.gate_angles.convert_inputs(inputs)
        with show_shot_progress(len(inputs.features) * shots) if progress else nullcontext():
            return self.sampler.sample(inputs, shots)

    @torch.no_grad()
    def compute_exact_success(self, readout: Readout, inputs: LayerInputs) -> Tensor | None:
        """Return the simulated success probability, or None if enumeration costs too much."""
        experiment = self.experiment
        is_expensive = experiment.estimate_selection_cost() > _MAX_DIAGNOSIS_COST
        if experiment.is_boson_sampling and is_expensive:
            return None
        if self.gate_angles is not None:
            inputs = self.gate_angles.convert_inputs(inputs)
        try:
            exact = unwrap_groups(readout)[0].build_evaluator(experiment)
            exact = add_chunking(exact, experiment.noise, is_deterministic=True)
            return exact.evaluate(inputs, True).get_success()
        except MemoryError:
            return None


def build_components(
    circuit: Circuit, noise: Noise, choices: Choices, estimator: torch.nn.Module | None = None
) -> LayerComponents:
    """Validate a layer's arguments, and build its components.

    Args:
        circuit: The layer's circuit.
        noise: The layer's noise.
        choices: Its other arguments.
        estimator: The module of the gradient estimator, if the layer is a copy and has one.
    """
    _check_choices(choices)
    gate_angles = None
    if choices.computer is not None:
        gate_angles = GateAngles(circuit, Noise())  # A computer has its own phase noise.
    elif choices.gradient is not None or noise.affects_phases:
        gate_angles = GateAngles(circuit, noise)
    evaluated_circuit = circuit if gate_angles is None else gate_angles.circuit
    experiment = _build_experiment(evaluated_circuit, noise, choices)
    _check_features_are_used(circuit, experiment, choices.readout)

    base = _build_base_evaluator(experiment, choices)
    evaluator = build_evaluator(base, circuit, experiment, choices)
    if gate_angles is not None and choices.gradient is not None:
        if estimator is None:
            spectrum = AngleSpectrum(gate_angles.periods, experiment.max_photon_count)
            estimator = _build_estimator(choices, noise, spectrum, evaluator.output_size)
        evaluator = GradientEvaluator(evaluator, gate_angles, estimator)
    elif gate_angles is not None:
        evaluator = AngleEvaluator(evaluator, gate_angles)
    sampler = base if isinstance(base, HardwareEvaluator) else SimulatedSampler(experiment)
    return LayerComponents(evaluator, experiment, sampler, gate_angles, estimator)


def build_evaluator(
    base: Evaluator, circuit: Circuit, experiment: Experiment, choices: Choices
) -> Evaluator:
    """Wrap the evaluator of the ungrouped readout in grouping, chunking and operation counting."""
    readout, rules = unwrap_groups(choices.readout)
    evaluator = base
    if rules:
        ideal_outcomes = _find_ideal_outcomes(readout, circuit, experiment, choices)
        evaluator = group_columns(evaluator, rules[0], ideal_outcomes)
    for rule in rules[1:]:
        evaluator = group_columns(evaluator, rule)
    is_exact = choices.shots is None
    if is_exact and readout.is_distribution and experiment.noise.is_trainable:
        evaluator = PositiveEvaluator(evaluator)
    # A computer receives the whole batch, so that its budget is checked before any shot is taken.
    if choices.computer is None:
        evaluator = add_chunking(evaluator, experiment.noise, is_deterministic=is_exact)
    return CountingEvaluator(evaluator)


def freeze_noisy_groups(circuit: Circuit, noise: Noise, choices: Choices) -> Choices:
    """Keep the groups of a layer pickled by 0.3.0, which applied the rule to the noisy columns."""
    if not isinstance(choices.readout, Grouped):
        return choices
    readout = unwrap_groups(choices.readout)[0]
    components = build_components(circuit, noise, replace(choices, readout=readout, gradient=None))
    if _find_ideal_outcomes(readout, circuit, components.experiment, choices) is None:
        return choices
    return replace(choices, readout=freeze_groups(choices.readout, components.evaluator))


def _check_choices(choices: Choices) -> None:
    check_readout(choices.readout)
    if not isinstance(choices.gradient, GradientEstimator | None):
        raise TypeError(
            "gradient must be ParameterShift(), SPSA(), Surrogate() or None, "
            f"got {choices.gradient!r}"
        )
    if not isinstance(choices.computer, Computer | None):
        raise TypeError(
            "computer must be a PercevalComputer(...) or None, "
            f"got {_checks.get_type_name(choices.computer)}"
        )
    if _checks.is_perceval_object(choices.postselect):
        raise TypeError(
            "postselect must be a function of a tensor of outcomes, "
            f"got {_checks.format_type(choices.postselect)}"
        )
    if choices.shots is None:
        if choices.computer is not None:
            raise ValueError("a layer on a computer needs shots: how many to take of each row")
        return
    _checks.check_integer("shots", choices.shots, 1, MAX_SHOTS)
    if choices.readout.sees_phases:
        raise ValueError(
            "shots count photons, which does not determine Amplitudes(): use Probabilities()"
        )


def _check_features_are_used(circuit: Circuit, experiment: Experiment, readout: Readout) -> None:
    max_counts = experiment.basis.max(0).tolist()
    reason = diagnose_unused_features(
        circuit.gates, max_counts, readout.sees_phases, experiment.is_superposed
    )
    if reason and any(max_counts):
        raise ValueError(
            f"no feature of circuit can affect the readout: {reason}. Encode between two meshes."
        )


def _build_experiment(circuit: Circuit, noise: Noise, choices: Choices) -> Experiment:
    return Experiment(
        circuit,
        choices.state,
        noise,
        choices.detectors,
        choices.heralds,
        choices.postselect,
        choices.min_photons,
    )


def _build_base_evaluator(experiment: Experiment, choices: Choices) -> Evaluator:
    """Select the exact, sampled or hardware evaluator of the ungrouped readout."""
    readout = unwrap_groups(choices.readout)[0]
    if choices.shots is None:
        return readout.build_evaluator(experiment)
    shots = int(choices.shots)
    if choices.computer is None:
        return build_sampled_evaluator(readout, experiment, shots)
    return HardwareEvaluator(readout, experiment, shots, choices.computer)


def _build_estimator(
    choices: Choices, noise: Noise, spectrum: AngleSpectrum, output_size: int
) -> torch.nn.Module:
    assert choices.gradient is not None
    if choices.readout.sees_phases:
        raise ValueError(
            "gradient estimators are for devices that count photons, not for Amplitudes()"
        )
    if noise.needs_gradient:
        raise ValueError(
            "gradient estimators vary only angles, so they cannot train noise: leave gradient=None"
        )
    if not len(spectrum.periods):
        raise ValueError("gradient has nothing to estimate: circuit has no weights and no features")
    typical_value = 1 / output_size if choices.readout.is_distribution else 1.0
    return choices.gradient.build_module(spectrum, output_size, typical_value)


def _find_ideal_outcomes(
    readout: Readout, circuit: Circuit, experiment: Experiment, choices: Choices
) -> IntArray | None:
    """Return the columns of the noiseless layer, or None if noise cannot have changed them.

    If post-selection accepts no noiseless outcome, these are the columns under loss alone; if it
    accepts none of those either, the table is empty.
    """
    noise = experiment.noise
    photon_count = experiment.max_photon_count // (1 + noise.affects("g2"))
    detectors = [_idealise_detector(detector, photon_count) for detector in experiment.detectors]
    is_noisy = noise.affects_sources or noise.affects_phases or noise.affects("transmittance")
    if readout.has_fixed_columns or not (is_noisy or detectors != list(experiment.detectors)):
        return None
    choices = replace(choices, detectors=detectors)
    for reference_noise in (Noise(), Noise(transmittance=0.5)):
        reference = _build_experiment(circuit, reference_noise, choices)
        try:
            tally = readout.tally(readout.restricted(reference))
            return tally.columns() if tally else readout.build_evaluator(reference).get_outcomes()
        except ValueError:  # No outcome passes.
            continue
    return np.zeros((0, len(experiment.selection.shown)), np.int64)


def _idealise_detector(detector: Detector, photon_count: int) -> Detector:
    """Remove the imperfections that only add outcomes, and keep the limit on the reading."""
    max_reading = min(photon_count, detector.max_count or photon_count)
    wires = detector.wires if detector.wires and detector.wires < max_reading else None
    return Detector(wires=wires, max_count=max_reading if max_reading < photon_count else None)
