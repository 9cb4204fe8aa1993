"""Input states other than one Fock state, and the dual-rail encoding of qubits."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightloom import _checks
from lightloom.backends.devices import CPU
from lightloom.backends.fock_index import FockIndex, IntArray
from lightloom.backends.simulation import check_state_space_memory
from lightloom.fock.basis import LARGE_TABLE_SIZE
from lightloom.fock.resources import check_allocation
from lightloom.fock.tables import enumerate_states, find_unique_rows

_MAX_QUBITS = 24


def check_state_table(name: str, states: Any, mode_count: int | None = None) -> IntArray:
    """Return a copy of a list of unique Fock states, shaped (state_count, mode_count)."""
    is_integer_tensor = isinstance(states, Tensor) and states.dtype == torch.int64
    array = states.numpy(force=True) if is_integer_tensor else states
    if _is_state_table(array, mode_count):
        check_allocation(array.nbytes, CPU, f"Copying {len(array):,} {name}")
        table: IntArray = array.copy()
    else:
        table = _convert_rows(name, states, mode_count)
    unique_count = len(find_unique_rows(table)[0])
    if unique_count < len(table):
        raise ValueError(
            f"{name} must all be different, got {len(table)} of which {unique_count} are unique"
        )
    return table


def _is_state_table(array: Any, mode_count: int | None) -> bool:
    if not (isinstance(array, np.ndarray) and array.dtype == np.int64 and array.ndim == 2):
        return False
    return bool(array.size and array.min() >= 0 and mode_count in (None, array.shape[1]))


def _convert_rows(name: str, states: Any, mode_count: int | None) -> IntArray:
    items = states.tolist() if isinstance(states, Tensor | np.ndarray) else states
    if not isinstance(items, Sequence) or not items:
        raise TypeError(f"{name} must be a list of one or more Fock states, got {states!r}")
    rows = [_checks.check_integers(f"{name}[{index}]", state) for index, state in enumerate(items)]
    expected = len(rows[0]) if mode_count is None else mode_count
    for row in rows:
        if len(row) != expected:
            raise ValueError(f"{name} must each hold {expected} photon counts, got {list(row)}")
    return np.array(rows, np.int64)


class Superposition:
    """Describe a fixed superposition of Fock states, as the input state of a layer.

    Args:
        terms: A mapping from Fock states to their amplitudes, which are normalised. The states
            may hold different numbers of photons.

    Raises:
        TypeError: If `terms` does not map sequences of integers to numbers.
        ValueError: If the states differ in length, or the amplitudes are not finite or all zero.

    Example:
        >>> state = ll.Superposition({(1, 0): 3, (0, 1): 4j})
        >>> ll.PhotonicLayer(ll.Circuit(2), state)()
        tensor([0.3600, 0.6400])
    """

    def __init__(self, terms: Mapping[Any, complex]) -> None:
        if not isinstance(terms, Mapping):
            raise TypeError(
                f"terms must map Fock states to amplitudes, got {_checks.format_type(terms)}"
            )
        self._table = check_state_table("the states of terms", list(terms))
        try:
            amplitudes = np.array([complex(amplitude) for amplitude in terms.values()])
        except (TypeError, ValueError):
            raise TypeError(f"terms must map Fock states to numbers, got {terms!r}") from None
        max_magnitude = np.abs(amplitudes).max()
        if not 0 < max_magnitude < np.inf:
            raise ValueError(
                "terms must have finite amplitudes, not all zero, "
                f"got a largest magnitude of {max_magnitude}"
            )
        # An exact scaling by a power of two keeps the squares from underflowing or overflowing.
        amplitudes = np.ldexp(amplitudes.view(float), -np.frexp(max_magnitude)[1]).view(complex)
        self.amplitudes = torch.from_numpy(amplitudes / np.linalg.norm(amplitudes))

    def get_basis(self, mode_count: int) -> IntArray:
        return check_state_table("the states of a Superposition", self._table, mode_count)

    def __repr__(self) -> str:
        terms = zip(map(tuple, self._table.tolist()), self.amplitudes.tolist(), strict=True)
        return f"Superposition({dict(terms)})"


class AmplitudeEncoding:
    """Describe an input state whose amplitudes come with each sample, and are normalised.

    Args:
        basis: The Fock states that the amplitudes belong to, or a number of photons for all of
            `fock_states(modes, photons)`.

    Raises:
        ValueError: If the states repeat or differ in length.

    Example:
        >>> layer = ll.PhotonicLayer(ll.Circuit(2), ll.AmplitudeEncoding(1))
        >>> layer(torch.tensor([3.0, 4.0]))
        tensor([0.3600, 0.6400])
    """

    def __init__(self, basis: Any) -> None:
        self._basis: IntArray | int
        if isinstance(basis, Sequence) or getattr(basis, "ndim", 0) > 0:
            self._basis = check_state_table("basis", basis)
        else:
            self._basis = _checks.check_integer("basis", basis)

    def get_basis(self, mode_count: int) -> IntArray:
        if isinstance(self._basis, int):
            check_state_space_memory(FockIndex(mode_count), self._basis, 32 * mode_count)
            return enumerate_states(mode_count, self._basis)
        return check_state_table("the states of basis", self._basis, mode_count)

    def __repr__(self) -> str:
        basis = self._basis if isinstance(self._basis, int) else f"{len(self._basis)} states"
        return f"AmplitudeEncoding({basis})"


def dual_rail(bits: str | Sequence[int]) -> tuple[int, ...]:
    """Encode qubits as a Fock state, with one photon in two modes for each qubit.

    Args:
        bits: A string or a sequence of 0s and 1s. 0 becomes (1, 0), and 1 becomes (0, 1).

    Returns:
        The photon count of each of `2 * len(bits)` modes.

    Raises:
        TypeError: If a character or an item is not an integer.
        ValueError: If an integer is neither 0 nor 1.

    Example:
        >>> ll.dual_rail("01")
        (1, 0, 0, 1)
    """
    digits = [{"0": 0, "1": 1}.get(bit, bit) for bit in bits] if isinstance(bits, str) else bits
    values = _checks.check_integers("bits", digits, 1)
    return tuple(count for bit in values for count in (1 - bit, bit))


def dual_rail_states(qubits: int) -> Tensor:
    """Enumerate the dual-rail Fock states of 00...0, 00...1 and so on, in that order.

    Args:
        qubits: The number of qubits, from 1 to 24.

    Returns:
        The photon counts, as an int64 tensor on the CPU.

    Raises:
        MemoryError: If the states exceed the free memory.

    Shape:
        (2 ** qubits, 2 * qubits).

    Example:
        >>> ll.dual_rail_states(2).tolist()
        [[1, 0, 1, 0], [1, 0, 0, 1], [0, 1, 1, 0], [0, 1, 0, 1]]
    """
    qubit_count = _checks.check_integer("qubits", qubits, 1, _MAX_QUBITS)
    state_count = 2**qubit_count
    task = f"Enumerating the states of {qubit_count} qubits"
    check_allocation(16 * state_count * qubit_count, CPU, task, "Use fewer qubits.")
    states = np.empty((state_count, 2 * qubit_count), np.int64)
    shifts = np.arange(qubit_count)[::-1]
    chunk_size = LARGE_TABLE_SIZE // states.shape[1]
    for start in range(0, state_count, chunk_size):
        chunk = states[start : start + chunk_size]
        chunk[:, 1::2] = np.arange(start, start + len(chunk))[:, None] >> shifts & 1
        chunk[:, ::2] = 1 - chunk[:, 1::2]
    return torch.from_numpy(states)
