"""The fingerprint that identifies a circuit in a `state_dict`.

It is a hash, stored as a float tensor of signs. A tensor is all that safetensors can hold, and the
signs survive a change of precision and any weighted average of state dictionaries.
"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import assert_never

import numpy as np
import torch
from torch import Tensor

from lightloom.optics.angles import Feature, Weight
from lightloom.optics.circuit import Circuit
from lightloom.optics.gates import (
    AngledGate,
    BeamSplitter,
    Block,
    Detection,
    Gate,
    Injection,
    InputBlock,
    LinearGate,
    Permutation,
    PhaseShifter,
)

FINGERPRINT_KEY = "circuit_fingerprint"
_BYTE_COUNT = 8


def compute_fingerprint(circuit: Circuit) -> tuple[float, ...]:
    """Hash everything that determines what the weights of `circuit` mean, as 64 signs.

    Stored files depend on the hashed text, so it must stay the same for existing gates.
    """
    weight_indices = {weight: index for index, weight in enumerate(circuit.weights)}
    lines = [f"modes {circuit.modes}", *_describe_gates(circuit.gates, weight_indices)]
    digest = hashlib.sha256("\n".join(lines).encode()).digest()[:_BYTE_COUNT]
    return tuple((2.0 * np.unpackbits(np.frombuffer(digest, np.uint8)) - 1).tolist())


def matches_fingerprint(stored: object, expected: tuple[float, ...]) -> bool:
    """Return whether `stored` has the signs of `expected`. All zeros carry no information."""
    if not isinstance(stored, Tensor) or stored.shape != (len(expected),):
        return False
    if stored.is_meta:
        return True
    signs = stored.detach().to("cpu", torch.float32).sign().tolist()
    return tuple(signs) == expected or not any(signs)


def matches_echoed_circuit(stored: object, circuit: Circuit) -> bool:
    """Return whether `circuit` is `saved >> saved.inverse()`, where `stored` identifies `saved`.

    That circuit measures a fidelity kernel, and its weights mean what they do in `saved`.
    """
    gates = circuit.gates
    if not all(isinstance(gate, LinearGate) for gate in gates):
        return False
    first_half = Circuit.from_gates(circuit.modes, gates[: len(gates) // 2])
    if not matches_fingerprint(stored, compute_fingerprint(first_half)):
        return False
    return compute_fingerprint(first_half >> first_half.inverse()) == compute_fingerprint(circuit)


def _describe_gates(gates: Sequence[Gate], weight_indices: Mapping[Weight, int]) -> Iterator[str]:
    for gate in gates:
        match gate:
            case BeamSplitter():
                yield f"bs {gate.mode} {gate.convention} {_describe_angle(gate, weight_indices)}"
            case PhaseShifter():
                yield f"ps {gate.mode} {_describe_angle(gate, weight_indices)}"
            case Permutation():
                yield f"permute {gate.mode} {_format_integers(gate.order)}"
            case Block():
                yield f"block {gate.mode} {len(gate.matrix)} {_describe_matrix(gate.matrix)}"
            case InputBlock():
                yield f"input_block {gate.mode} {gate.size} {gate.index} {int(gate.adjoint)}"
            case Injection():
                yield f"inject {gate.mode} {gate.photons}"
            case Detection():
                yield f"measure {_format_integers(gate.modes)}"
                for counts, branch in gate.branches:
                    yield f"case {_format_integers(counts)}"
                    yield from _describe_gates(branch, weight_indices)
                yield "otherwise"
                yield from _describe_gates(gate.otherwise, weight_indices)
                yield "end"
            case _:
                assert_never(gate)


def _describe_angle(gate: AngledGate, weight_indices: Mapping[Weight, int]) -> str:
    angle = gate.angle
    if isinstance(angle, Weight):
        return f"weight {weight_indices[angle]} {_format_rounded(gate.gain, 5)}"
    if isinstance(angle, Feature):
        return f"feature {angle.index} {gate.gain * angle.scale + 0.0:.5g}"
    return _format_rounded(gate.gain * angle, 5)


def _describe_matrix(matrix: np.ndarray) -> str:
    """Project the matrix on one number.

    Rounding each entry would reject a matrix that another machine computed slightly differently.
    """
    squares = np.arange(1, len(matrix) + 1) ** 2
    projection = np.exp(1j * squares) @ matrix @ np.exp(2**0.5 * 1j * squares) / len(matrix) ** 0.5
    return f"{_format_rounded(projection.real, 3)} {_format_rounded(projection.imag, 3)}"


def _format_rounded(value: float, decimals: int) -> str:
    return f"{value:z.{decimals}f}"


def _format_integers(values: Sequence[int]) -> str:
    return ",".join(map(str, values))
