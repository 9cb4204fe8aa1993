"""Qubit gates of the preparation circuits. Qubit 0 is the most significant."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_GATES = 5_000_000
Float64Array = NDArray[np.float64]


@dataclass(frozen=True)
class Hadamard:
    target: int


@dataclass(frozen=True, eq=False)
class UniformlyControlledRy:
    """Applies Ry(angles[i]) to `target` when `controls`, most significant first, hold i."""

    target: int
    controls: Sequence[int]
    angles: Float64Array


QubitGate = Hadamard | UniformlyControlledRy


def count_elementary_gates(gates: Sequence[QubitGate]) -> dict[str, int]:
    """Count the "h", "ry" and "cx" gates that `gates` decompose into."""
    counts: Counter[str] = Counter()
    for gate in gates:
        if isinstance(gate, Hadamard):
            counts["h"] += 1
        else:
            counts.update(ry=gate.angles.size, cx=gate.angles.size if gate.controls else 0)
    return {name: counts[name] for name in ("h", "ry", "cx")}


def check_gate_count(gate_count: int) -> None:
    if gate_count > MAX_GATES:
        raise ValueError(
            f"the circuit would have about {gate_count:,} gates, over the limit of {MAX_GATES:,}; "
            "shrink the image with size=, or use TNR with a small bond"
        )


def build_qiskit_circuit(gates: Sequence[QubitGate], qubit_count: int, name: str) -> Any:
    """Decompose `gates` into H, Ry and CNOT gates, with the CNOT controls in Gray-code order."""
    check_gate_count(sum(count_elementary_gates(gates).values()))
    try:
        from qiskit import QuantumCircuit
    except ImportError:
        raise ImportError("circuits need Qiskit: pip install qiskit") from None

    circuit = QuantumCircuit(qubit_count, name=name)
    qubits = circuit.qubits[::-1]  # Qiskit's last qubit is the most significant.
    for gate in gates:
        target = qubits[gate.target]
        if isinstance(gate, Hadamard):
            circuit.h(target)
            continue
        indices = np.arange(gate.angles.size)
        gray_codes = indices ^ (indices >> 1)
        angles = _apply_walsh_hadamard(gate.angles)[gray_codes]
        flipped_bits = gray_codes ^ np.roll(gray_codes, -1)
        for angle, flipped_bit in zip(angles.tolist(), flipped_bits.tolist(), strict=True):
            circuit.ry(angle, target)
            if flipped_bit:
                circuit.cx(qubits[gate.controls[-flipped_bit.bit_length()]], target)
    return circuit


def _apply_walsh_hadamard(angles: Float64Array) -> Float64Array:
    """Return the Walsh–Hadamard transform of `angles`, divided by their number."""
    for bit in range(angles.size.bit_length() - 1):
        low, high = angles.reshape(-1, 2, 1 << bit).swapaxes(0, 1)
        angles = np.stack([low + high, low - high], axis=1) / 2
    return angles.ravel()
