"""Transformations of a gate list: offsetting, inversion, binding, and lowering to a `Program`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from lightloom import _checks
from lightloom.backends.program import FEATURE, FIXED, WEIGHT, Instruction, Program
from lightloom.optics.analysis import collect_weights, count_features
from lightloom.optics.angles import Feature, Weight
from lightloom.optics.gates import (
    AngledGate,
    Block,
    Detection,
    Gate,
    Injection,
    InputBlock,
    LinearGate,
    Permutation,
    PhaseShifter,
    is_joined,
    rewrite_gates,
)


def offset_gates(
    gates: Sequence[Gate], mode_offset: int, feature_offset: int = 0, block_offset: int = 0
) -> tuple[Gate, ...]:
    """Add offsets to the modes, the feature indices and the input block indices of `gates`."""
    offsets = (mode_offset, feature_offset, block_offset)
    if not any(offsets):
        return tuple(gates)
    return tuple(_offset_gate(gate, *offsets) for gate in gates)


def _offset_gate(gate: Gate, mode_offset: int, feature_offset: int, block_offset: int) -> Gate:
    if isinstance(gate, Detection):
        offsets = (mode_offset, feature_offset, block_offset)
        return replace(
            gate,
            modes=tuple(mode + mode_offset for mode in gate.modes),
            branches=tuple(
                (counts, offset_gates(branch, *offsets)) for counts, branch in gate.branches
            ),
            otherwise=offset_gates(gate.otherwise, *offsets),
        )
    if isinstance(gate, InputBlock):
        gate = replace(gate, index=gate.index + block_offset)
    elif isinstance(gate.angle, Feature):
        gate = replace(gate, angle=replace(gate.angle, index=gate.angle.index + feature_offset))
    return replace(gate, mode=gate.mode + mode_offset)


def invert_gates(gates: Sequence[Gate]) -> list[Gate]:
    """Return the gates whose matrix is the adjoint of that of `gates`."""
    inverses: list[Gate] = []
    for index, gate in enumerate(gates):
        if isinstance(gate, Detection | Injection):
            action = "measures" if isinstance(gate, Detection) else "injects"
            raise ValueError(
                f"inverse() needs a unitary circuit, but gate {index} {action} photons"
            )
        inverse = gate.inverse()
        if isinstance(inverse, PhaseShifter):
            # In reverse order, a term is joined to the one that used to follow it.
            joined = index + 1 < len(gates) and is_joined(gates[index + 1])
            if joined != inverse.joined:
                inverse = replace(inverse, joined=joined)
        inverses.append(inverse)
    return inverses[::-1]


def clear_noise_flags(gates: Sequence[Gate]) -> tuple[Gate, ...]:
    """Reset `ideal` and `joined`, which have no effect without phase noise."""
    return rewrite_gates(gates, _clear_noise_flags)


def _clear_noise_flags(gate: Gate) -> list[Gate]:
    if isinstance(gate, PhaseShifter) and (gate.ideal or gate.joined):
        return [replace(gate, ideal=False, joined=False)]
    if isinstance(gate, Block) and gate.ideal:
        return [replace(gate, ideal=False)]
    return [gate]


def bind_angles(
    gates: Sequence[Gate], weights: Mapping[Weight, float], features: Sequence[float]
) -> tuple[Gate, ...]:
    """Replace every angle by its numeric value, with a gain of 1."""
    return rewrite_gates(gates, partial(_bind_angle, weights, features))


def _bind_angle(
    weights: Mapping[Weight, float], features: Sequence[float], gate: Gate
) -> list[Gate]:
    if not isinstance(gate, AngledGate):
        return [gate]
    angle = gate.angle
    if isinstance(angle, Weight):
        angle = weights[angle]
    elif isinstance(angle, Feature):
        angle = angle.scale * features[angle.index]
    value = _checks.check_finite("a weight or feature times its scale", gate.gain * angle)
    return [gate.replace_angle(value, 1.0)]


def lower_gates(
    gates: Sequence[Gate],
    mode_count: int,
    columns: Sequence[int],
    weights: Sequence[Weight] | None = None,
    feature_count: int | None = None,
) -> Program:
    """Compile linear gates to the program that computes `columns` of their matrix.

    If `gates` is a segment of a circuit, `weights` and `feature_count` are those of the circuit.
    """
    if weights is None:
        weights = collect_weights(gates)
    if feature_count is None:
        feature_count = count_features(gates)
    weight_slots = {weight: slot for slot, weight in enumerate(weights)}
    instructions: list[Instruction] = []
    blocks: list[NDArray[np.complex128]] = []
    # Keyed by identity, because the cells of a mesh share their 50:50 splitters.
    fixed_instructions: dict[int, list[Instruction]] = {}
    for gate in gates:
        if cached := fixed_instructions.get(id(gate)):
            instructions += cached
        elif not isinstance(gate, LinearGate):
            raise ValueError(
                "circuit must be a matrix that depends only on its angles, "
                f"but it has a gate of type {type(gate).__name__}"
            )
        elif isinstance(gate, Block):
            instructions += gate.to_instructions(len(blocks))
            blocks.append(gate.matrix)
        elif isinstance(gate, Permutation):
            instructions += gate.to_instructions()
        elif isinstance(gate.angle, Weight):
            instructions += gate.to_instructions(WEIGHT, weight_slots[gate.angle], 1.0)
        elif isinstance(gate.angle, Feature):
            instructions += gate.to_instructions(FEATURE, gate.angle.index, gate.angle.scale)
        else:
            fixed_instructions[id(gate)] = gate.to_instructions(FIXED, 0, gate.angle)
            instructions += fixed_instructions[id(gate)]
    return Program.from_instructions(
        mode_count, columns, instructions, blocks, feature_count, len(weight_slots)
    )
