"""Gate records, and the functions that validate their arguments. Conventions are Perceval's.

Pickled estimators store these classes' module, names and fields. A new field needs a default.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from lightloom import _checks
from lightloom.backends.program import BLOCK, MIX, PHASE, SWAP, Instruction
from lightloom.optics.angles import Angle, check_angle, fold_gain
from lightloom.optics.unitaries import to_unitary_array

MAX_MODES = 10_000
# The phase factor of a beam splitter's upper right entry, by convention.
# H is a phase of π on the second mode, followed by Ry.
_OFF_DIAGONAL_PHASES = {"rx": 1j, "ry": -1 + 0j, "h": -1 + 0j}


@dataclass(frozen=True)
class BeamSplitter:
    """Mixes `mode` and `mode + 1` by the angle `gain * angle`."""

    mode: int
    angle: Angle
    convention: str
    gain: float = 1.0
    shape: ClassVar[str] = "splitter"

    @property
    def modes(self) -> range:
        return range(self.mode, self.mode + 2)

    def to_instructions(self, source: int, slot: int, scale: float) -> list[Instruction]:
        half_scale = self.gain * scale / 2
        phase = _OFF_DIAGONAL_PHASES[self.convention]
        mix = Instruction(MIX, self.mode, self.mode + 1, source, slot, half_scale, phase)
        if self.convention == "h":
            return [Instruction(PHASE, self.mode + 1, scale=math.pi), mix]
        return [mix]

    def inverse(self) -> "BeamSplitter":
        if self.convention == "h":  # H is a reflection at every angle.
            return self
        return self.replace_angle(*fold_gain(self.angle, -self.gain))

    def replace_angle(self, angle: Angle, gain: float) -> "BeamSplitter":
        return BeamSplitter(self.mode, angle, self.convention, gain)

    def format_label(self, angle_text: str) -> str:
        is_balanced = self.convention == "rx" and self.angle == math.pi / 2 and self.gain == 1
        return "" if is_balanced else f"{self.convention.capitalize()}({angle_text})"


@dataclass(frozen=True)
class PhaseShifter:
    """Multiplies `mode` by exp(i·gain·angle).

    Attributes:
        ideal: Phase noise does not apply, as to the phases inside Perceval's beam splitter.
        joined: This is a further term of the previous phase shifter's angle. Phase noise applies
            once, to the sum.
    """

    mode: int
    angle: Angle
    gain: float = 1.0
    ideal: bool = False
    joined: bool = False
    shape: ClassVar[str] = "phase"

    @property
    def modes(self) -> range:
        return range(self.mode, self.mode + 1)

    def to_instructions(self, source: int, slot: int, scale: float) -> list[Instruction]:
        return [Instruction(PHASE, self.mode, self.mode, source, slot, self.gain * scale)]

    def inverse(self) -> "PhaseShifter":
        return self.replace_angle(*fold_gain(self.angle, -self.gain))

    def replace_angle(self, angle: Angle, gain: float) -> "PhaseShifter":
        # `dataclasses.replace` takes twice as long, and a mesh has thousands of gates.
        return PhaseShifter(self.mode, angle, gain, self.ideal, self.joined)

    def format_label(self, angle_text: str) -> str:
        return angle_text


@dataclass(frozen=True)
class Permutation:
    """Routes mode `mode + i` to mode `mode + order[i]`."""

    mode: int
    order: tuple[int, ...]
    angle: ClassVar[None] = None
    shape: ClassVar[str] = "crossing"

    @property
    def modes(self) -> range:
        return range(self.mode, self.mode + len(self.order))

    def to_instructions(self) -> list[Instruction]:
        """Decompose the permutation into swaps, one cycle at a time."""
        targets = list(self.order)
        swaps = []
        for index in range(len(targets)):
            while (target := targets[index]) != index:
                targets[index] = targets[target]
                targets[target] = target
                swaps.append(Instruction(SWAP, self.mode + index, self.mode + target))
        return swaps

    def inverse(self) -> "Permutation":
        return Permutation(self.mode, tuple(np.argsort(self.order).tolist()))

    def format_label(self, angle_text: str) -> str:
        return ""


@dataclass(frozen=True, eq=False)
class Block:
    """A fixed unitary, indexed [output, input], on consecutive modes that start at `mode`.

    Attributes:
        ideal: Phase noise does not apply, as to Perceval's `Unitary`. Otherwise the block is
            decomposed into a mesh, whose phase shifters are noisy.
    """

    mode: int
    matrix: NDArray[np.complex128]
    ideal: bool = False
    angle: ClassVar[None] = None
    shape: ClassVar[str] = "box"

    @property
    def modes(self) -> range:
        return range(self.mode, self.mode + len(self.matrix))

    def to_instructions(self, slot: int) -> list[Instruction]:
        return [Instruction(BLOCK, self.mode, self.modes[-1], slot=slot)]

    def inverse(self) -> "Block":
        adjoint = np.ascontiguousarray(self.matrix.conj().T)
        adjoint.flags.writeable = False
        return replace(self, matrix=adjoint)

    def format_label(self, angle_text: str) -> str:
        return "U"


@dataclass(frozen=True)
class InputBlock:
    """A unitary that is an input of the layer: `blocks[index]`, or its adjoint."""

    mode: int
    size: int
    index: int
    adjoint: bool = False
    angle: ClassVar[None] = None
    shape: ClassVar[str] = "box"

    @property
    def modes(self) -> range:
        return range(self.mode, self.mode + self.size)

    def inverse(self) -> "InputBlock":
        return replace(self, adjoint=not self.adjoint)

    def format_label(self, angle_text: str) -> str:
        return f"B{self.index}†" if self.adjoint else f"B{self.index}"


# Measured photon counts, and the gates that follow them.
type Branch = tuple[tuple[int, ...], tuple[Gate, ...]]


@dataclass(frozen=True)
class Detection:
    """Counts the photons in `modes`, leaving vacuum there. The counts select the next gates."""

    modes: tuple[int, ...]
    branches: tuple[Branch, ...]
    otherwise: tuple["Gate", ...]
    record: bool
    angle: ClassVar[None] = None

    @property
    def branch_gates(self) -> list[tuple["Gate", ...]]:
        """The gates of each of `branches`, followed by `otherwise`."""
        return [*(gates for _, gates in self.branches), self.otherwise]

    def select_branches(self, counts: np.ndarray) -> np.ndarray:
        """Return the index into `branch_gates` that each row of `counts` selects."""
        branch_indices = np.full(len(counts), len(self.branches))
        for index, (branch_counts, _) in enumerate(self.branches):
            branch_indices[(counts == branch_counts).all(1)] = index
        return branch_indices


@dataclass(frozen=True)
class Injection:
    """Adds `photons` photons to a mode that holds vacuum."""

    mode: int
    photons: int
    angle: ClassVar[None] = None
    shape: ClassVar[str] = "source"

    @property
    def modes(self) -> range:
        return range(self.mode, self.mode + 1)

    def format_label(self, angle_text: str) -> str:
        return f"|{self.photons}⟩"


AngledGate = BeamSplitter | PhaseShifter
LinearGate = AngledGate | Permutation | Block
Gate = LinearGate | InputBlock | Detection | Injection


def walk_gates(gates: Iterable[Gate]) -> Iterator[Gate]:
    """Yield every gate depth first: a detection, then the gates of its branches."""
    for gate in gates:
        yield gate
        if isinstance(gate, Detection):
            for branch in gate.branch_gates:
                yield from walk_gates(branch)


def rewrite_gates(
    gates: Iterable[Gate], rewrite: Callable[[Gate], Iterable[Gate]]
) -> tuple[Gate, ...]:
    """Replace each gate by `rewrite(gate)`, depth first. Of a detection, only branches change."""
    result: list[Gate] = []
    for gate in gates:
        if isinstance(gate, Detection):
            branches = tuple(
                (counts, rewrite_gates(branch, rewrite)) for counts, branch in gate.branches
            )
            otherwise = rewrite_gates(gate.otherwise, rewrite)
            result.append(replace(gate, branches=branches, otherwise=otherwise))
        else:
            result += rewrite(gate)
    return tuple(result)


def is_joined(gate: Gate) -> bool:
    """Return whether `gate` is a further term of the previous phase shifter's angle."""
    return isinstance(gate, PhaseShifter) and gate.joined


def check_mode_count(value: Any) -> int:
    """Validate the width of a circuit."""
    return _checks.check_integer("modes", value, 1, MAX_MODES)


def check_first_mode(mode_count: int, mode: Any, size: int) -> int:
    """Validate the first mode of a gate that spans `size` of a circuit's `mode_count` modes."""
    if size > mode_count:
        raise ValueError(
            f"mode {mode} starts a gate of {size} modes, but the circuit has {mode_count}"
        )
    name = "mode" if size == 1 else f"mode (the first of the gate's {size})"
    return _checks.check_integer(name, mode, 0, mode_count - size)


def check_modes(mode_count: int, modes: Any) -> tuple[int, ...]:
    """Validate a sequence of modes. None selects all of them."""
    if modes is None:
        return tuple(range(mode_count))
    return _checks.check_integers("modes", modes, mode_count - 1)


def check_gates(mode_count: int, gates: Sequence[Gate]) -> None:
    """Check that gate records fit one circuit: their modes, and their input blocks' indices."""
    block_sizes: dict[int, int] = {}
    for index, gate in enumerate(gates):
        if not isinstance(gate, Gate):
            raise TypeError(f"gates[{index}] must be a gate, got {_checks.format_type(gate)}")
        modes: Sequence[int] = gate.modes
        if isinstance(gate, Detection):
            modes = sorted(modes)
            for branch in gate.branch_gates:
                check_gates(mode_count, branch)
        if modes[0] < 0 or modes[-1] >= mode_count:
            raise ValueError(
                f"gates[{index}] must act on modes 0 to {mode_count - 1}, got {list(modes)}"
            )
        if isinstance(gate, InputBlock):
            block_sizes.setdefault(gate.index, gate.size)
        elif is_joined(gate):
            _check_joined_phase(gates, index)
    if block_sizes:
        _check_input_blocks(gates, block_sizes)


def _check_joined_phase(gates: Sequence[Gate], index: int) -> None:
    pair = gates[max(index - 1, 0) : index + 1]
    modes = [gate.mode for gate in pair if isinstance(gate, PhaseShifter) and not gate.ideal]
    if len(modes) < 2 or modes[0] != modes[1]:
        raise ValueError(
            f"gates[{index}] is joined, so it and the gate before it must be phase shifters on "
            "one mode that are not ideal"
        )


def _check_input_blocks(gates: Sequence[Gate], block_sizes: dict[int, int]) -> None:
    """Blocks may appear in any order, as in an inverse, so only the whole list shows a gap."""
    for index, gate in enumerate(gates):
        if isinstance(gate, InputBlock):
            location = f"gates[{index}] (input_block)"
            _checks.check_integer(f"{location}: index", gate.index, 0, len(block_sizes) - 1)
            _check_block_size(f"{location}: size", gate, block_sizes)


def _check_block_size(name: str, gate: InputBlock, block_sizes: dict[int, int]) -> None:
    expected = block_sizes.get(gate.index, gate.size)
    if gate.size != expected:
        raise ValueError(
            f"{name} must be {expected}, as in the first use of block {gate.index}, got {gate.size}"
        )


def build_beam_splitter(mode_count: int, mode: Any, theta: Any, convention: Any) -> BeamSplitter:
    convention = convention.lower() if isinstance(convention, str) else convention
    _checks.check_choice("convention", convention, _OFF_DIAGONAL_PHASES)
    first_mode = check_first_mode(mode_count, mode, 2)
    return BeamSplitter(first_mode, check_angle("theta", theta), convention)


def build_phase_shifter(mode_count: int, mode: Any, phi: Any) -> PhaseShifter:
    return PhaseShifter(check_first_mode(mode_count, mode, 1), check_angle("phi", phi))


def build_permutation(mode_count: int, mode: Any, order: Any) -> Permutation:
    targets = _checks.check_integers("order", order)
    if not 0 < len(targets) <= mode_count or sorted(targets) != list(range(len(targets))):
        raise ValueError(
            f"order must hold 0 to k − 1 once each, for some k up to {mode_count}, "
            f"got {list(targets)}"
        )
    return Permutation(check_first_mode(mode_count, mode, len(targets)), targets)


def build_block(mode_count: int, mode: Any, matrix: Any) -> Block:
    unitary = to_unitary_array("matrix", matrix, mode_count)
    return Block(check_first_mode(mode_count, mode, len(unitary)), unitary)


def build_input_block(
    mode_count: int, mode: Any, size: Any, index: Any, block_sizes: dict[int, int]
) -> InputBlock:
    """Build a new input block, or another use of one of the existing `block_sizes`."""
    if size is None:
        size = mode_count - check_first_mode(mode_count, mode, 1)
    size = _checks.check_integer("size", size, 1)
    if index is None:
        index = len(block_sizes)
    index = _checks.check_integer("index", index, 0, len(block_sizes))
    gate = InputBlock(check_first_mode(mode_count, mode, size), size, index)
    _check_block_size("size", gate, block_sizes)
    return gate


def build_detection(
    mode_count: int,
    modes: Any,
    branches: Iterable[tuple[Any, tuple[Gate, ...]]],
    otherwise: tuple[Gate, ...],
    record: bool,
) -> Detection:
    """Build a detection. The key of a branch is a sequence of counts, or a single count."""
    measured_modes = check_modes(mode_count, modes)
    if not measured_modes or len(set(measured_modes)) < len(measured_modes):
        raise ValueError(
            f"modes must name at least one mode, and each once, got {list(measured_modes)}"
        )
    gates_by_counts = {}
    for key, gates in branches:
        key_items = key if isinstance(key, Iterable) else [key]
        counts = _checks.check_integers("a key of then", key_items)
        if len(counts) != len(measured_modes) or counts in gates_by_counts:
            raise ValueError(
                f"each key of then must be a different list of {len(measured_modes)} counts, "
                f"got {key!r}"
            )
        _check_branch(f"then[{key!r}]", gates)
        gates_by_counts[counts] = gates
    _check_branch("otherwise", otherwise)
    return Detection(measured_modes, tuple(gates_by_counts.items()), otherwise, bool(record))


def _check_branch(name: str, gates: Sequence[Gate]) -> None:
    for gate in walk_gates(gates):
        if isinstance(gate, InputBlock) or (isinstance(gate, Detection) and gate.record):
            raise ValueError(
                f"{name} must hold no input block and no recorded measurement, because not every "
                "run takes this branch"
            )


def build_injection(mode_count: int, mode: Any, photons: Any) -> Injection:
    first_mode = check_first_mode(mode_count, mode, 1)
    return Injection(first_mode, _checks.check_integer("photons", photons, 1))


def build_pooling(mode_count: int, modes: Any) -> list[Detection]:
    """Build the detections of `Circuit.pool`, one for each pair of `modes`."""
    pooled_modes = check_modes(mode_count, modes)
    if len(pooled_modes) % 2 or len(set(pooled_modes)) < len(pooled_modes):
        raise ValueError(
            f"modes must be an even number of different modes, got {list(pooled_modes)}"
        )
    detections = []
    for output_mode, measured_mode in zip(pooled_modes[::2], pooled_modes[1::2], strict=True):
        distance = abs(output_mode - measured_mode)
        swap = Permutation(min(output_mode, measured_mode), (distance, *range(1, distance), 0))
        vacuum_branch: Branch = ((0,), ())
        otherwise = (Injection(measured_mode, 1), swap)
        detections.append(Detection((measured_mode,), (vacuum_branch,), otherwise, record=False))
    return detections
