"""Conversion of one MerLin layer or kernel. Every use of MerLin's private attributes is here."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from lightloom import _checks
from lightloom.fock.basis import fock_states
from lightloom.fock.noise import Noise
from lightloom.fock.states import AmplitudeEncoding, Superposition
from lightloom.interop._importing import from_perceval
from lightloom.interop._merlin_modules import (
    ColumnGrouping,
    ConvertedFidelity,
    ConvertedKernel,
    ConvertedLayer,
)
from lightloom.interop._merlin_partial import PartialReadout
from lightloom.interop._merlin_phases import PhaseNoise
from lightloom.nn.fidelity import FidelityKernel
from lightloom.nn.grouping import Grouped
from lightloom.nn.layer import PhotonicLayer
from lightloom.nn.readouts import Amplitudes, CollisionFree, DualRail, Outcomes, Probabilities
from lightloom.nn.statistics import MeanCounts
from lightloom.optics.analysis import diagnose_unused_features
from lightloom.optics.angles import Angle, Feature, Weight
from lightloom.optics.circuit import Circuit
from lightloom.optics.gates import Gate, PhaseShifter

type Key = tuple[int, ...]

_SPACE_READOUTS = {"fock": Probabilities, "unbunched": CollisionFree, "dual_rail": DualRail}


class _ImportedCircuit(NamedTuple):
    circuit: Circuit
    weight_indices: dict[Weight, int]  # Into the concatenated parameters.
    input_widths: list[int]

    def get_weight_indices(self) -> list[int]:
        return [self.weight_indices[weight] for weight in self.circuit.weights]


def import_merlin() -> Any:
    try:
        import merlin
    except ImportError:
        raise ImportError("from_merlin needs MerLin: install merlinquantum") from None
    return merlin


def is_simple_layer(module: Any) -> bool:
    """Return whether `QuantumLayer.simple` created `module`. Each call defines a new class."""
    module_type = type(module)
    is_merlin = module_type.__module__.startswith("merlin.")
    return is_merlin and module_type.__name__ == "SimpleSequential"


def get_quantum_layer(module: Any) -> Any:
    """Return the `QuantumLayer` that holds the weights of a layer, a simple layer or a kernel."""
    if is_simple_layer(module):
        return module.quantum_layer
    return module._quantum_layer if isinstance(module, import_merlin().FidelityKernel) else module


def get_parameters(layer: Any) -> dict[str, Parameter]:
    """Return the parameter of each trainable prefix of a `QuantumLayer`."""
    parameters = dict(zip(layer.trainable_parameters, layer.thetas, strict=True))
    registered = dict(layer.named_parameters(remove_duplicate=False))
    for name in parameters | registered:
        if parameters.get(name) is not registered.get(name):
            raise ValueError(
                f"its parameter {name!r} is not the tensor in layer.thetas, which MerLin evaluates"
            )
    return parameters


def convert_grouping(grouping: Any) -> ColumnGrouping:
    merlin = import_merlin()
    if type(grouping) not in (merlin.LexGrouping, merlin.ModGrouping):
        raise ValueError(
            f"grouping must be a LexGrouping or ModGrouping, got {_checks.get_type_name(grouping)}"
        )
    columns = torch.arange(grouping.input_size)
    group_count = grouping.output_size
    if type(grouping) is merlin.ModGrouping:
        return ColumnGrouping(columns % group_count, group_count)
    return ColumnGrouping(columns // math.ceil(len(columns) / group_count), group_count)


def convert_layer(module: Any) -> ConvertedLayer:
    """Convert a `QuantumLayer` or a simple layer on the CPU. The result shares its parameters."""
    layer = get_quantum_layer(module)
    if type(layer) is not import_merlin().QuantumLayer:
        raise ValueError(f"its quantum_layer is a {_checks.get_type_name(layer)}")
    kind = _get_measurement_kind(layer)
    if kind == "PARTIAL" and layer.has_custom_detectors and _get_space(layer) == "fock":
        raise ValueError("MeasurementStrategy.partial is not supported with custom detectors")
    if layer.return_object and kind in ("PROBABILITIES", "AMPLITUDES"):
        raise ValueError("return_object=True returns MerLin objects: set return_object=False")
    groupings = _read_groupings(layer) if kind == "PROBABILITIES" else []
    if module is not layer and type(module.post_processing) is not torch.nn.Identity:
        groupings.append(convert_grouping(module.post_processing))
    converted = _build_layer(layer, _import_circuit(layer), groupings)
    converted.output_size = module.output_size  # A strategy's grouping does not change MerLin's.
    return converted


def convert_kernel(kernel: Any) -> ConvertedKernel:
    """Convert a `FidelityKernel` on the CPU. The result shares its parameters."""
    layer = kernel._quantum_layer
    imported = _import_circuit(layer)
    circuit = imported.circuit
    if circuit.features != kernel.input_size:
        raise ValueError(
            f"its FeatureMap has input_size={kernel.input_size} but encodes {circuit.features} "
            "features, through an encoder or MerLin's deprecated padding: encode the data first"
        )
    if layer.computation_process._phase_error:
        raise ValueError("phase_error is not supported in a FidelityKernel")
    if kernel.shots and kernel.sampling_method == "gaussian":
        raise ValueError("sampling_method must be 'multinomial' or 'binomial', got 'gaussian'")

    # MerLin's entry is |⟨s|U(x1)·U(x2)†|s⟩|², which is Lightloom's for the inverse circuit.
    entries: ConvertedFidelity | ConvertedLayer
    widths = [circuit.features] * 2
    pair = imported._replace(circuit=circuit.inverse() >> circuit, input_widths=widths)
    is_constant = diagnose_unused_features(pair.circuit.gates, kernel.input_state, False)
    is_ideal = layer._noise_groups is None and layer._detector_is_identity
    if is_ideal and _get_space(layer) == "fock" and not is_constant:
        inverse = imported._replace(circuit=circuit.inverse())
        fidelity = FidelityKernel(inverse.circuit, kernel.input_state, dtype=layer.dtype)
        entries = ConvertedFidelity(fidelity, get_parameters(layer), inverse.get_weight_indices())
    else:
        entries = _build_layer(layer, pair, [], _compute_input_readings(layer))
    is_binomial = layer._input_detection_index is not None
    converted = ConvertedKernel(
        entries, kernel.input_size, kernel.shots, kernel.force_psd, is_binomial
    )
    converted.check_shots()
    return converted


def _get_measurement_kind(layer: Any) -> str:
    strategy = layer.measurement_strategy
    return str(strategy.type.name) if hasattr(strategy, "type") else "AMPLITUDES"


def _get_space(layer: Any) -> str:
    return str(layer.computation_space.name).lower()


def _get_keys(layer: Any) -> list[Key]:
    """Return the outcomes after loss and detectors, in MerLin's order."""
    keys = layer._photon_loss_keys if layer._detector_is_identity else layer._detector_keys
    is_sectored = isinstance(keys[0], list)  # Under g2, there is one list for each photon count.
    return [key for sector in keys for key in sector] if is_sectored else list(keys)


def _import_circuit(layer: Any) -> _ImportedCircuit:
    if layer._memristive_metadata:
        names = ", ".join(memristor["name"] for memristor in layer._memristive_metadata)
        raise ValueError(f"memristive phase shifters ({names}) have no Lightloom counterpart")
    converter = layer.computation_process.converter
    # `converter.param_mapping` locates each circuit parameter in one of these vectors.
    vectors: list[Sequence[Weight | list[Feature]]] = [
        [Weight() for _ in range(len(parameter))] for parameter in get_parameters(layer).values()
    ]
    weights = [weight for vector in vectors for weight in vector if isinstance(weight, Weight)]
    input_widths: list[int] = []
    for prefix in layer.input_parameters:
        encoding = layer.angle_encoding_specs.get(prefix) or {}
        scales = encoding.get("scales", {})
        subsets = encoding.get("combinations") or [
            (index,) for index in range(len(converter.spec_mappings[prefix]))
        ]
        offset = sum(input_widths)
        vectors.append(
            [[Feature(offset + i, scales.get(i, 1.0)) for i in subset] for subset in subsets]
        )
        input_widths.append(len(set().union(*subsets)))

    angles: dict[str, Angle] = {}
    feature_sums: list[list[Feature]] = []
    for name, (vector_index, index) in converter.param_mapping.items():
        value = vectors[vector_index][index]
        if isinstance(value, Weight):
            angles[name] = value
        else:
            angles[name] = Feature(len(feature_sums))
            feature_sums.append(value)
    # Under phase noise, `converter.circuit` has each `Unitary` decomposed.
    circuit = from_perceval(converter.circuit, angles)
    gates = [term for gate in circuit.gates for term in _expand_feature_sum(gate, feature_sums)]
    weight_indices = {weight: index for index, weight in enumerate(weights)}
    return _ImportedCircuit(Circuit.from_gates(circuit.modes, gates), weight_indices, input_widths)


def _expand_feature_sum(gate: Any, feature_sums: list[list[Feature]]) -> list[Gate]:
    """Replace a gate that reads `feature_sums[i]` as feature i by one gate for each term."""
    if not isinstance(gate.angle, Feature):
        return [gate]
    first, *others = feature_sums[gate.angle.index]
    # Only `add_angle_encoding` creates sums, and it creates phase shifters.
    terms = [PhaseShifter(gate.mode, feature, joined=True) for feature in others]
    return [replace(gate, angle=first), *terms]


def _read_state(layer: Any, noise: Noise | None) -> tuple[Any, Tensor | None]:
    """Return the `state` argument, and the amplitudes to pass if it is an `AmplitudeEncoding`."""
    state = layer.computation_process.input_state
    if not isinstance(state, Tensor):
        return tuple(state), None
    if state.requires_grad or state.numel() != state.shape[-1]:
        raise ValueError("input_state must be a single state that does not require a gradient")
    if noise is not None and noise.affects_sources:
        raise ValueError(
            "under indistinguishability or g2, MerLin replaces a superposed input_state by an "
            "incoherent mixture"
        )
    vector = state.to_dense().flatten().to(layer.complex_dtype)
    basis = fock_states(layer.circuit.m, layer.n_photons)[vector != 0]
    amplitudes = vector[vector != 0]
    if _get_space(layer) != "fock":
        return AmplitudeEncoding(basis), amplitudes
    terms = zip(map(tuple, basis.tolist()), amplitudes.tolist(), strict=True)
    return Superposition(dict(terms)), None


def _read_noise(layer: Any) -> Noise | None:
    """Return the source noise and loss. MerLin treats `brightness` as loss."""
    source = getattr(layer._noise_groups, "source", None) or {}
    if not source and layer._photon_loss_is_identity:
        return None
    return Noise(
        indistinguishability=source.get("indistinguishability", 1.0),
        g2=source.get("g2", 0.0),
        g2_distinguishable=source.get("g2_distinguishable", "g2" not in source),
        transmittance=layer._photon_survival_probs[0],
    )


def _read_detectors(layer: Any) -> Any:
    if layer._detector_is_identity or _get_measurement_kind(layer) == "PARTIAL":
        return None
    return list(map(from_perceval, layer._detectors))


def _read_groupings(layer: Any) -> list[ColumnGrouping]:
    groupings = []
    strategy = layer.measurement_strategy
    if strategy.occupancy_readout:
        columns = {key: column for column, key in enumerate(layer.output_keys)}
        labels = [columns[tuple(min(count, 1) for count in key)] for key in _get_keys(layer)]
        groupings.append(ColumnGrouping(torch.tensor(labels), len(columns)))
    if strategy.grouping is not None:
        groupings.append(convert_grouping(strategy.grouping))
    return groupings


def _compute_input_readings(layer: Any) -> Tensor:
    """Return the distribution of the input state itself after loss and detectors, as a column."""
    state = layer.computation_process.input_state
    noise = Noise(transmittance=layer._photon_survival_probs[0])
    detection = PhotonicLayer(
        Circuit(len(state)), state, None, noise, detectors=_read_detectors(layer), dtype=layer.dtype
    )
    keys = map(tuple, detection.outcomes.tolist())
    probabilities = dict(zip(keys, detection().tolist(), strict=True))
    column = [[probabilities.get(key, 0.0)] for key in _get_keys(layer)]
    return torch.tensor(column, dtype=layer.dtype)


def _remove_unused_features(circuit: Circuit, state: Any, sees_phases: bool) -> Circuit:
    """Set the features to 0 if none can affect the output, which `PhotonicLayer` would refuse."""
    is_superposed = not isinstance(state, tuple)
    max_counts = state.get_basis(circuit.modes).max(0).tolist() if is_superposed else state
    reason = diagnose_unused_features(circuit.gates, max_counts, sees_phases, is_superposed)
    if not reason:
        return circuit
    warnings.warn(f"the output of a MerLin layer ignores its input: {reason}", stacklevel=6)
    gates: list[Any] = list(circuit.gates)
    return Circuit.from_gates(
        circuit.modes,
        [replace(gate, angle=0.0) if isinstance(gate.angle, Feature) else gate for gate in gates],
    )


def _read_phase_noise(layer: Any, circuit: Circuit) -> PhaseNoise | None:
    process = layer.computation_process
    step = process._phase_imprecision
    max_error = process._phase_error
    if not (step or max_error):
        return None
    return PhaseNoise(circuit, step, max_error, process._n_phase_error_samples).to(layer.dtype)


def _build_partial_readout(layer: Any, inner: PhotonicLayer) -> PartialReadout:
    grouping = layer.measurement_strategy.grouping
    converted = torch.nn.Identity() if grouping is None else convert_grouping(grouping)
    return PartialReadout(inner.outcomes, layer.measurement_strategy.measured_modes, converted)


def _build_layer(
    layer: Any,
    imported: _ImportedCircuit,
    groupings: list[ColumnGrouping],
    output_matrix: Tensor | None = None,
) -> ConvertedLayer:
    kind = _get_measurement_kind(layer)
    space = _get_space(layer)
    noise = _read_noise(layer)
    state, state_amplitudes = _read_state(layer, noise)
    sees_phases = kind in ("AMPLITUDES", "PARTIAL")
    circuit = _remove_unused_features(imported.circuit, state, sees_phases)
    phase_noise = _read_phase_noise(layer, circuit)
    if phase_noise is not None:
        circuit = phase_noise.circuit

    readout: Any = _SPACE_READOUTS[space]()
    postselect = None
    if sees_phases:
        readout = Amplitudes()
        postselect = _SPACE_PREDICATES.get(space)
    elif kind == "MODE_EXPECTATIONS" and space == "fock":
        readout = MeanCounts()
    elif kind == "MODE_EXPECTATIONS":
        output_matrix = torch.tensor(_get_keys(layer), dtype=layer.dtype)
    elif space != "fock" and noise is not None:
        # MerLin selects the outcomes before the loss, so the loss becomes post-processing.
        noise = None
        loss_matrix = layer._photon_loss_transform._matrix
        output_matrix = loss_matrix if output_matrix is None else loss_matrix @ output_matrix
    detectors = _read_detectors(layer)
    inner = PhotonicLayer(
        circuit,
        state,
        readout,
        noise,
        detectors=detectors,
        postselect=postselect,
        dtype=layer.dtype,
    )
    if isinstance(readout, Probabilities) and (noise or detectors):
        keys = _get_keys(layer)
        if list(map(tuple, inner.outcomes.tolist())) != keys:
            inner = inner.variant(readout=Outcomes(keys))

    for grouping in groupings:
        labels = grouping.labels
        if output_matrix is not None:
            output_matrix = grouping(output_matrix)
        elif labels.max() + 1 == grouping.output_size:
            inner = inner.variant(readout=Grouped(inner.readout, labels.tolist()))
        else:  # `Grouped` has no empty trailing groups.
            one_hot = torch.nn.functional.one_hot(labels, grouping.output_size)
            output_matrix = one_hot.to(layer.dtype)
    return ConvertedLayer(
        inner,
        get_parameters(layer),
        imported.get_weight_indices(),
        input_widths=imported.input_widths,
        space=space,
        output_keys=layer.output_keys,
        is_distribution=kind == "PROBABILITIES",
        output_matrix=output_matrix,
        state_amplitudes=state_amplitudes,
        phase_noise=phase_noise,
        partial_readout=_build_partial_readout(layer, inner) if kind == "PARTIAL" else None,
    )


def _is_unbunched(outcomes: Tensor) -> Tensor:
    return outcomes.amax(1) <= 1


def _is_dual_rail(outcomes: Tensor) -> Tensor:
    return (outcomes[:, ::2] + outcomes[:, 1::2]).eq(1).all(1)


_SPACE_PREDICATES = {"unbunched": _is_unbunched, "dual_rail": _is_dual_rail}
