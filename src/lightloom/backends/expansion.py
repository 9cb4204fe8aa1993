"""Expanding sums of products of linear forms: the generalisation of SLOS.

A sample's input is a list of complex numbers: its program's columns in order, then the coefficients
at the end of its row of features. Registers hold homogeneous polynomials, and register 0 holds the
constant 1. Each step adds to one register another register times a number or a linear form.
"""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from lightloom.backends.fock_index import FockIndex, IntArray

ONE = 0
MAX_STEPS = 3_000_000


@dataclass(frozen=True, eq=False, repr=False)
class PolynomialExpansion:
    """The coefficients of the last step's target, in the order of `fock_states`.

    Attributes:
        mode_count: The number of variables.
        gains: A factor for each coefficient at the end of the row.
        degrees: The degree of each register.
        steps: Rows of (target, source, input index). The factor is that input if both registers
            have the same degree, or else the linear form whose coefficients start there. All steps
            to a register precede those from it.
        as_state: Whether to scale each coefficient by `PhotonLevel.norms`.
        amplitudes: Whether to return the coefficients, rather than their squared magnitudes.
        normalised: Whether to divide the squared magnitudes by their sum.
        term_indices: If the expansion evolves a superposition through a square matrix, the Fock
            index of each coefficient's term. A back end may then use another algorithm.
    """

    mode_count: int
    gains: NDArray[np.float64]
    degrees: IntArray
    steps: IntArray
    as_state: bool = False
    amplitudes: bool = True
    normalised: bool = False
    term_indices: IntArray | None = None

    @property
    def fock_index(self) -> FockIndex:
        return FockIndex(self.mode_count)

    @property
    def degree(self) -> int:
        return int(self.degrees[self.steps[-1, 0]])

    @property
    def outcome_count(self) -> int:
        return self.fock_index.count_states(self.degree)

    @property
    def width(self) -> int:
        return self.outcome_count * (2 if self.amplitudes else 1)

    @cached_property
    def state_count(self) -> int:
        """The number of coefficients in all registers together."""
        return self._sum_state_counts(np.bincount(self.degrees))

    @cached_property
    def multiplications(self) -> int:
        target_degrees = self.degrees[self.steps[:, 0]]
        source_degrees = self.degrees[self.steps[:, 1]]
        factor_counts = np.where(target_degrees > source_degrees, self.mode_count, 1)
        return 4 * self._sum_state_counts(np.bincount(source_degrees, factor_counts))

    def __repr__(self) -> str:
        tables = self.degrees.tobytes() + self.steps.tobytes() + self.gains.tobytes()
        options = f"{self.as_state}, {self.amplitudes}, {self.normalised}"
        digest = hashlib.sha256(tables).hexdigest()
        return f"PolynomialExpansion({self.mode_count}, {options}, {digest})"

    def _sum_state_counts(self, weights: np.ndarray) -> int:
        """Return the sum over degrees of the state count times `weights[degree]`."""
        return sum(
            self.fock_index.count_states(degree) * int(weight)
            for degree, weight in enumerate(weights)
        )


class ExpansionBuilder:
    """Collects the steps of a `PolynomialExpansion`."""

    def __init__(self) -> None:
        self._degrees = [0]
        self._steps: list[tuple[int, int, int]] = []

    def add(self, target: int | None, source: int, input_index: int, *, form: bool) -> int:
        """Add a product to `target`, or to a new register if it is None. Return the register."""
        if target is None:
            target = len(self._degrees)
            self._degrees.append(self._degrees[source] + form)
        self._steps.append((target, source, input_index))
        return target

    def finish(self, result: int, mode_count: int, input_count: int) -> PolynomialExpansion:
        """Return the expansion of the steps on which the register `result` depends."""
        live_registers = {ONE, result}
        steps = []
        for target, source, input_index in reversed(self._steps):
            if target in live_registers:
                live_registers.add(source)
                steps.append((target, source, input_index))
        registers = np.array(sorted(live_registers))
        table = np.array(steps[::-1], np.int64)
        table[:, :2] = np.searchsorted(registers, table[:, :2])
        degrees = np.array(self._degrees)[registers]
        return PolynomialExpansion(mode_count, np.ones(input_count), degrees, table)
