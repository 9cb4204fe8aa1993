"""A circuit as a table of instructions, which every back end runs."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import NamedTuple, get_type_hints

import numpy as np
from numpy.typing import NDArray

# Instruction kinds. c and s are the cosine and sine of the angle, p is `off_diagonal_phase`, and x
# and y are the amplitudes of `mode` and `other`.
PHASE = 0  # x ← (c + is)·x
MIX = 1  # x, y ← c·x + s·p·y, c·y − s·conj(p)·x
SWAP = 2  # x, y ← y, x
BLOCK = 3  # Modes `mode` to `other` are multiplied by matrix number `slot`.
LOAD = 4  # The columns become matrix number `slot`.
GIVEN = 5  # The columns become the sample's row, read as a complex matrix.

# Angle sources. The angle is `scale` times:
FIXED = 0  # one
WEIGHT = 1  # weight number `slot`
FEATURE = 2  # the sample's feature number `slot`


class Instruction(NamedTuple):
    kind: int
    mode: int = 0
    other: int = 0
    source: int = FIXED
    slot: int = 0
    scale: float = 0.0
    off_diagonal_phase: complex = 0j

    @property
    def span(self) -> int:
        return self.other - self.mode + 1

    @property
    def multiplications(self) -> int:
        """Real multiply-adds for each column."""
        return 4 * self.span**2 if self.kind == BLOCK else {PHASE: 4, MIX: 12}.get(self.kind, 0)


def build_instruction_table(instructions: Sequence[Instruction]) -> np.ndarray:
    return np.array(list(instructions), list(get_type_hints(Instruction).items()))


class Fold(NamedTuple):
    """A segment without features. Its matrix's `columns` are computed once for each batch."""

    instructions: tuple[Instruction, ...]
    columns: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Program:
    """The instructions that compute the (modes, width) columns of each sample.

    `features` and `weights` are counts. Matrices are numbered: first `blocks`, then `folds`.
    """

    modes: int
    width: int
    features: int
    weights: int
    instructions: tuple[Instruction, ...]
    blocks: tuple[NDArray[np.complex128], ...] = ()
    folds: tuple[Fold, ...] = ()

    @cached_property
    def digest(self) -> str:
        runs = [self.instructions, *(fold.instructions for fold in self.folds)]
        arrays = [*map(build_instruction_table, runs), *self.blocks]
        shapes = (
            self.modes,
            self.width,
            self.features,
            self.weights,
            [array.shape for array in arrays],
        )
        header = repr((shapes, [fold.columns for fold in self.folds])).encode()
        return hashlib.sha256(header + b"".join(array.tobytes() for array in arrays)).hexdigest()

    def append_coefficients(self, count: int) -> "Program":
        """Return this program for rows that end with `count` complex inputs of the measurement."""
        return replace(self, features=self.features + 2 * count)

    def select_columns(self, columns: Sequence[int]) -> "Program":
        """Return the folded program of the same gates for other `columns`."""
        first, *others = self.folds
        folds = first._replace(columns=tuple(columns)), *others
        return replace(self, width=len(columns), folds=folds)

    def convert_weights_to_features(self) -> "Program":
        """Return the program without folds whose rows are the weights, then the features."""
        if not self.weights:
            return self
        identity = np.eye(self.modes, dtype=complex)[:, list(self.folds[0].columns)]
        unfolded: list[Instruction] = []
        for instruction in self.instructions:
            fold_index = instruction.slot - len(self.blocks)
            is_fold = instruction.kind in (BLOCK, LOAD) and fold_index >= 0
            if instruction.kind == LOAD or not is_fold:
                unfolded.append(instruction)
            if is_fold:
                unfolded += self.folds[fold_index].instructions
        offsets = {WEIGHT: 0, FEATURE: self.weights}
        instructions = tuple(
            gate._replace(source=FEATURE, slot=gate.slot + offsets[gate.source])
            if gate.source in offsets
            else gate
            for gate in unfolded
        )
        # The identity takes the matrix number of the first fold, which `LOAD` refers to.
        blocks = *self.blocks, identity
        feature_count = self.weights + self.features
        return Program(self.modes, self.width, feature_count, 0, instructions, blocks)

    @classmethod
    def from_input_columns(cls, mode_count: int, width: int) -> "Program":
        """Return the program whose input rows are the columns themselves."""
        return cls(mode_count, width, 2 * mode_count * width, 0, (Instruction(GIVEN),))

    @classmethod
    def from_instructions(
        cls,
        mode_count: int,
        columns: Sequence[int],
        instructions: Sequence[Instruction],
        blocks: Sequence[NDArray[np.complex128]],
        feature_count: int,
        weight_count: int,
    ) -> "Program":
        """Return the program for some `columns` of a circuit, with its shared segments folded."""
        segments = [
            (has_features, tuple(segment))
            for has_features, segment in groupby(instructions, lambda gate: gate.source == FEATURE)
        ]
        prefix = segments.pop(0)[1] if segments and not segments[0][0] else ()
        folds = [Fold(prefix, tuple(columns))]
        per_sample = [Instruction(LOAD, slot=len(blocks))]
        for has_features, segment in segments:
            if has_features or sum(gate.multiplications for gate in segment) < 3 * mode_count**2:
                per_sample += segment
            else:
                slot = len(blocks) + len(folds)
                per_sample.append(Instruction(BLOCK, 0, mode_count - 1, slot=slot))
                folds.append(Fold(segment, tuple(range(mode_count))))
        sizes = mode_count, len(columns), feature_count, weight_count
        return cls(*sizes, tuple(per_sample), tuple(blocks), tuple(folds))
