"""The immutable description of a linear-optical circuit."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from os import PathLike
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lightloom import _checks
from lightloom.backends.measurement import Columns
from lightloom.backends.program import Program
from lightloom.backends.reference import ReferenceRunner
from lightloom.optics.analysis import collect_weights, count_features, get_block_sizes
from lightloom.optics.angles import Angle, Weight
from lightloom.optics.drawing.layout import is_previewable
from lightloom.optics.drawing.text import render_text
from lightloom.optics.files import check_path, write_file
from lightloom.optics.gates import (
    Gate,
    PhaseShifter,
    build_beam_splitter,
    build_block,
    build_detection,
    build_injection,
    build_input_block,
    build_permutation,
    build_phase_shifter,
    build_pooling,
    check_gates,
    check_mode_count,
    check_modes,
)
from lightloom.optics.meshes import MZI, build_mesh, generate_features, generate_weights
from lightloom.optics.transforms import bind_angles, invert_gates, lower_gates, offset_gates

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class Circuit:
    """An immutable sequence of linear-optical gates. Every method returns a new circuit.

    Modes are numbered from 0, angles are in radians, and matrices are indexed [output, input].
    An angle is a number, a trainable `Weight` or an input `Feature`.

    Args:
        modes: The number of modes, from 1 to 10,000.

    Example:
        >>> ll.Circuit(4).mesh().encode().mesh()
        Circuit(modes=4, gates=52, weights=24, features=4)
    """

    def __init__(self, modes: int) -> None:
        self._modes = check_mode_count(modes)
        self._features = 0
        # A linked list of (previous node, appended gates), so that appending copies nothing.
        self._history: tuple[Any, ...] = ()

    @staticmethod
    def from_gates(modes: int, gates: Iterable[Gate]) -> "Circuit":
        """Build a circuit from the gate records of other circuits.

        Args:
            modes: The number of modes.
            gates: Records taken from `Circuit.gates`.

        Returns:
            A circuit of these gates.

        Raises:
            ValueError: If a gate lies outside the modes, or the input blocks' indices have a gap.

        Example:
            >>> circuit = ll.Circuit(2).bs(0).ps(0, 1.0)
            >>> ll.Circuit.from_gates(3, circuit.gates[:-1])
            Circuit(modes=3, gates=1, weights=0, features=0)
        """
        empty = Circuit(modes)
        gates = tuple(gates)
        check_gates(empty.modes, gates)
        return empty._append_gates(gates)

    @property
    def modes(self) -> int:
        """The number of modes."""
        return self._modes

    @property
    def features(self) -> int:
        """The number of input columns: one more than the highest `Feature` index."""
        return self._features

    @cached_property
    def gates(self) -> tuple[Gate, ...]:
        """The gate records, from input to output."""
        segments = []
        node = self._history
        while node:
            node, segment = node
            segments.append(segment)
        return tuple(gate for segment in reversed(segments) for gate in segment)

    @cached_property
    def weights(self) -> tuple[Weight, ...]:
        """The distinct weights in order of first use, which is their order in `layer.weights`."""
        return collect_weights(self.gates)

    @cached_property
    def input_blocks(self) -> tuple[int, ...]:
        """The size of each matrix in a layer's `blocks` argument."""
        return tuple(size for _, size in sorted(self._block_sizes.items()))

    @cached_property
    def _block_sizes(self) -> dict[int, int]:
        return get_block_sizes(self.gates)

    @cached_property
    def _program(self) -> Program:
        """The program of the whole matrix, cached for every layer on this circuit."""
        return lower_gates(self.gates, self.modes, range(self.modes), self.weights, self.features)

    def bs(self, mode: int, theta: Angle = math.pi / 2, convention: str = "rx") -> "Circuit":
        """Append a beam splitter on `mode` and `mode + 1`.

        Args:
            mode: The first of the two modes.
            theta: The mixing angle. The default, π/2, is 50:50.
            convention: With c = cos(θ/2) and s = sin(θ/2), "rx" is [[c, is], [is, c]], "ry" is
                [[c, −s], [s, c]] and "h" is [[c, s], [s, −c]].

        Returns:
            The extended circuit.

        Example:
            >>> ll.probabilities(ll.Circuit(2).bs(0).unitary(), [1, 1]).round(decimals=6).tolist()
            [0.5, 0.0, 0.5]
        """
        return self._append_gates([build_beam_splitter(self.modes, mode, theta, convention)])

    def ps(self, mode: int, phi: Angle) -> "Circuit":
        """Append a phase shifter, which multiplies `mode` by exp(i·phi).

        Args:
            mode: The mode to act on.
            phi: The phase.

        Returns:
            The extended circuit.

        Example:
            >>> ll.Circuit(1).ps(0, 0.5).unitary().angle().item()
            0.5
        """
        return self._append_gates([build_phase_shifter(self.modes, mode, phi)])

    def permute(self, order: Sequence[int], mode: int = 0) -> "Circuit":
        """Append a permutation that routes input `mode + i` to output `mode + order[i]`.

        Args:
            order: The integers 0 to k − 1, once each.
            mode: The first of the k modes.

        Returns:
            The extended circuit.

        Example:
            >>> ll.Circuit(3).permute([1, 2, 0]).unitary().real.argmax(0).tolist()
            [1, 2, 0]
        """
        return self._append_gates([build_permutation(self.modes, mode, order)])

    def block(self, matrix: Any, mode: int = 0) -> "Circuit":
        """Append a fixed unitary.

        Args:
            matrix: A (k, k) nested list, array or tensor, indexed [output, input]. It is copied.
            mode: The first of the k modes.

        Returns:
            The extended circuit.

        Raises:
            ValueError: If `matrix` is not unitary to 1e-5, or requires a gradient.

        Example:
            >>> ll.Circuit(3).block([[0, 1], [1, 0]], mode=1).unitary().real.int().tolist()
            [[1, 0, 0], [0, 0, 1], [0, 1, 0]]
        """
        return self._append_gates([build_block(self.modes, mode, matrix)])

    def input_block(
        self, size: int | None = None, mode: int = 0, *, index: int | None = None
    ) -> "Circuit":
        """Append a unitary that each sample supplies, in a layer's `blocks` argument.

        Args:
            size: The number of modes. By default, all from `mode` to the last.
            mode: The first mode.
            index: The index of an earlier block to apply again. By default the block is new.

        Returns:
            The extended circuit.

        Raises:
            ValueError: If `size` differs from that of the earlier block `index`.

        Example:
            >>> ll.Circuit(4).input_block().input_block(2, mode=1).input_blocks
            (4, 2)
        """
        gate = build_input_block(self.modes, mode, size, index, self._block_sizes)
        return self._append_gates([gate])

    def measure(
        self,
        modes: Sequence[int],
        then: Mapping[Any, "Circuit"] | None = None,
        otherwise: "Circuit | None" = None,
        *,
        record: bool = False,
    ) -> "Circuit":
        """Append a photon-counting measurement with feed-forward. It leaves vacuum in `modes`.

        Args:
            modes: The modes to measure.
            then: Maps counts (a tuple, or an integer for one mode) to the circuit that follows
                them. Each circuit has as many modes as this one.
            otherwise: The circuit that follows all other counts. By default it is empty.
            record: Append the counts to a layer's outcomes, after the columns of the modes.

        Returns:
            The extended circuit.

        Raises:
            ValueError: If a branch has another width, an input block or a recorded measurement.

        Example:
            >>> reinject = ll.Circuit(2).inject(1)
            >>> circuit = ll.Circuit(2).bs(0).measure([1], {1: reinject}, record=True)
            >>> sorted(ll.PhotonicLayer(circuit, [1, 0]).outcomes.tolist())
            [[0, 1, 1], [1, 0, 0]]
        """
        if not isinstance(then, Mapping | None):
            raise TypeError(f"then must map counts to circuits, got {_checks.format_type(then)}")
        branches = [
            (key, self._check_branch(f"then[{key!r}]", branch))
            for key, branch in (then or {}).items()
        ]
        default_gates = () if otherwise is None else self._check_branch("otherwise", otherwise)
        gate = build_detection(self.modes, modes, branches, default_gates, record)
        return self._append_gates([gate])

    def inject(self, mode: int, photons: int = 1) -> "Circuit":
        """Append a photon source on a mode that holds vacuum, such as one just measured.

        Args:
            mode: The mode. A layer refuses the circuit if photons can already be there.
            photons: The number of photons, at least 1.

        Returns:
            The extended circuit.

        Example:
            >>> circuit = ll.Circuit(2).measure([0]).inject(0, photons=2)
            >>> ll.PhotonicLayer(circuit, [1, 1], ll.MeanCounts())().tolist()
            [2.0, 1.0]
        """
        return self._append_gates([build_injection(self.modes, mode, photons)])

    def pool(self, modes: Sequence[int] | None = None) -> "Circuit":
        """Append a pooling layer, which measures the second mode of each pair.

        If it detects a photon, the first mode's content moves to the second, and one new photon
        enters the first. Otherwise the second mode is left with vacuum.

        Args:
            modes: An even number of distinct modes, paired in order. By default, all.

        Returns:
            The extended circuit.

        Example:
            >>> ll.PhotonicLayer(ll.Circuit(2).pool(), [0, 1], ll.MeanCounts())().tolist()
            [1.0, 0.0]
        """
        return self._append_gates(build_pooling(self.modes, modes))

    def mesh(
        self,
        shape: str = "rectangular",
        *,
        depth: int | None = None,
        cell: Sequence[str] = MZI,
        modes: Sequence[int] | None = None,
        data: bool = False,
        scale: float = 1.0,
    ) -> "Circuit":
        """Append a mesh of two-mode cells, in which each variable angle is a new `Weight`.

        Args:
            shape: "rectangular" or "triangular".
            depth: The number of rows of a rectangle, or diagonals of a triangle. By default the
                mesh is complete, with m(m − 1)/2 cells on m modes.
            cell: The parts of a cell, in order. "50:50" is a fixed beam splitter; "bs", "ry" and
                "h" are variable ones; "ps" and "ps2" are phases on its first and second mode.
            modes: The consecutive modes that the mesh covers. By default, all.
            data: Use the next unused features as the angles, instead of weights.
            scale: The scale of those features. It requires `data=True`.

        Returns:
            The extended circuit.

        Raises:
            ValueError: If the mesh would have more than 5,000,000 gates.

        Example:
            >>> ll.Circuit(6).mesh(depth=2, cell=("ry",), modes=range(1, 5))
            Circuit(modes=6, gates=3, weights=3, features=0)
        """
        scale = _checks.check_finite("scale", scale)
        if scale != 1.0 and not data:
            raise ValueError(f"scale multiplies features, so scale={scale:g} needs data=True")
        angles = generate_features(self.features, scale) if data else generate_weights()
        return self._append_gates(build_mesh(self.modes, shape, depth, cell, modes, angles))

    def encode(self, modes: Sequence[int] | None = None, *, scale: float = 1.0) -> "Circuit":
        """Append one phase shifter on each of `modes`, set by the next unused features.

        A phase directly after a Fock input or directly before detection has no effect, so encode
        between two meshes.

        Args:
            modes: The modes, in the order of the features. By default, all.
            scale: Radians for each unit of a feature.

        Returns:
            The extended circuit.

        Example:
            >>> ll.Circuit(4).mesh().encode([0, 2], scale=torch.pi).mesh().features
            2
        """
        features = generate_features(self.features, _checks.check_finite("scale", scale))
        return self._append_gates(map(PhaseShifter, check_modes(self.modes, modes), features))

    def bind(
        self, weights: Sequence[float] | Tensor = (), features: Sequence[float] | Tensor = ()
    ) -> "Circuit":
        """Replace every weight and feature by a number.

        Args:
            weights: One value for each of `self.weights`.
            features: One sample: `self.features` values.

        Returns:
            A circuit whose angles are all fixed.

        Raises:
            ValueError: If a sequence has the wrong length, or a value is not finite.

        Example:
            >>> circuit = ll.Circuit(2).bs(0, ll.Weight()).ps(0, ll.Feature(0, scale=2))
            >>> [gate.angle for gate in circuit.bind([0.3], [0.5]).gates]
            [0.3, 1.0]
        """
        weight_values = _check_values("weights", weights, len(self.weights))
        feature_values = _check_values("features", features, self.features)
        values_by_weight = dict(zip(self.weights, weight_values, strict=True))
        gates = bind_angles(self.gates, values_by_weight, feature_values)
        return Circuit(self.modes)._append_gates(gates)

    def then(self, other: "Circuit", mode: int = 0, *, share_inputs: bool = False) -> "Circuit":
        """Append another circuit. `a >> b` is `a.then(b)`. A `Weight` in both stays one weight.

        Args:
            other: A circuit of at most as many modes.
            mode: The mode at which `other` starts.
            share_inputs: Keep the indices of the features and input blocks of `other`, so that
                both circuits read the same data. By default they follow this circuit's.

        Returns:
            The combined circuit.

        Raises:
            ValueError: If `other` does not fit, or a shared input block has two sizes.

        Example:
            >>> stage = ll.Circuit(2).bs(0).encode()
            >>> (stage >> stage).features, stage.then(stage, share_inputs=True).features
            (4, 2)
        """
        if not isinstance(other, Circuit):
            raise TypeError(f"other must be a Circuit, got {_checks.format_type(other)}")
        if other.modes > self.modes:
            raise ValueError(f"other must have at most {self.modes} modes, got {other.modes}")
        name = f"mode (the first of the other circuit's {other.modes})"
        mode = _checks.check_integer(name, mode, 0, self.modes - other.modes)
        if not share_inputs:
            block_count = len(self._block_sizes)
            return self._append_gates(offset_gates(other.gates, mode, self.features, block_count))
        for index, size in other._block_sizes.items():
            if self._block_sizes.get(index, size) != size:
                raise ValueError(
                    f"share_inputs needs input block {index} to have one size, "
                    f"got {self._block_sizes[index]} and {size}"
                )
        return self._append_gates(offset_gates(other.gates, mode))

    def __rshift__(self, other: "Circuit") -> "Circuit":
        if isinstance(other, Circuit) or hasattr(other, "compute_unitary"):
            return self.then(other)  # For a Perceval circuit, its error names the converter.
        return NotImplemented

    def inverse(self) -> "Circuit":
        """Invert the circuit exactly, global phase included.

        Returns:
            A circuit with the adjoint matrix, on the same weights, features and input blocks.

        Raises:
            ValueError: If the circuit measures or injects photons.

        Example:
            >>> circuit = ll.Circuit(2).bs(0, 0.7).ps(0, 0.3)
            >>> torch.allclose(circuit.inverse().unitary(), circuit.unitary().mH)
            True
        """
        return Circuit(self.modes)._append_gates(invert_gates(self.gates))

    def unitary(self) -> Tensor:
        """Compute the matrix of a circuit whose angles are all fixed.

        Returns:
            A complex128 tensor shaped (modes, modes), indexed [output, input].

        Raises:
            ValueError: If there is a weight, feature, input block, measurement or injection.

        Example:
            >>> ll.Circuit(2).bs(0, convention="h").unitary().real.round(decimals=3).tolist()
            [[0.707, 0.707], [0.707, -0.707]]
        """
        if self.weights or self.features:
            raise ValueError(
                f"unitary() needs fixed angles, but the circuit has {len(self.weights)} weights "
                f"and {self.features} features: use PhotonicLayer.unitary(x), or bind() first"
            )
        runner = ReferenceRunner(self._program, Columns(self.modes, self.modes))
        empty_row = torch.empty(1, 0, dtype=torch.float64)
        entries = runner(empty_row, empty_row[0])
        return torch.view_as_complex(entries.view(self.modes, self.modes, 2))

    def to_json(self) -> str:
        """Serialize the circuit, keeping every number bit for bit.

        Returns:
            Versioned JSON text, with one gate on each line.

        Raises:
            ValueError: If the text exceeds 64 MiB, or measurements are nested over 32 deep.

        Example:
            >>> ll.Circuit(1).ps(0, 0.5).to_json().splitlines()[6].strip()
            '{"gate": "ps", "mode": 0, "angle": 0.5}'
        """
        from lightloom.optics.serialization import serialize_circuit

        return serialize_circuit(self.modes, self.gates)

    @staticmethod
    def from_json(text: str | bytes) -> "Circuit":
        """Parse the output of `to_json`.

        Args:
            text: The JSON text.

        Returns:
            An equal circuit with new `Weight` objects, shared between gates as in the original.

        Raises:
            ValueError: If the text is not a valid circuit. The message locates the gate.

        Example:
            >>> ll.Circuit.from_json(ll.Circuit(3).mesh().to_json())
            Circuit(modes=3, gates=12, weights=6, features=0)
        """
        from lightloom.optics.serialization import parse_circuit

        return Circuit.from_gates(*parse_circuit(text))

    def save(self, path: str | PathLike[str], overwrite: bool = False) -> None:
        """Write `to_json()` to a file atomically: a failed write changes nothing.

        Args:
            path: The file. A leading `~` is expanded.
            overwrite: Replace the file if it exists.

        Raises:
            FileExistsError: If the file exists and `overwrite` is False.

        Example:
            >>> ll.Circuit(2).bs(0).save("splitter.json", overwrite=True)
        """
        write_file(check_path(path), self.to_json().encode(), overwrite=overwrite)

    @staticmethod
    def load(path: str | PathLike[str]) -> "Circuit":
        """Read a file that `save` wrote.

        Args:
            path: The file. A leading `~` is expanded.

        Returns:
            The circuit, as from `from_json`.

        Raises:
            ValueError: If the file is not a valid circuit. The message locates the gate.

        Example:
            >>> ll.Circuit(2).bs(0).save("splitter.json", overwrite=True)
            >>> ll.Circuit.load("splitter.json")
            Circuit(modes=2, gates=1, weights=0, features=0)
        """
        from lightloom.optics.serialization import read_circuit

        return Circuit.from_gates(*read_circuit(check_path(path)))

    def to_text(self, width: int | None = 100) -> str:
        """Render a text diagram. `print(circuit)` shows it for small circuits.

        Args:
            width: The line length at which to wrap, at least 20. None does not wrap.

        Returns:
            The lines of the diagram.

        Example:
            >>> print(ll.Circuit(2).bs(0).ps(0, ll.Weight()).to_text())
            0 ─┬─[w0]──
               ╳
            1 ─┴───────
        """
        return render_text(self.modes, self.gates, width)

    def draw(
        self,
        state: Sequence[int] | None = None,
        *,
        ax: "Axes | None" = None,
        width: float | None = 12.0,
    ) -> "Figure":
        """Draw a diagram with matplotlib, without importing pyplot.

        Args:
            state: The photon count of each input mode, to show beside the wires.
            ax: The axes to draw on, scaled to fit. By default a new figure is created, whose
                `savefig` expands `~` and writes atomically.
            width: The width in inches at which to wrap, at least 2. None does not wrap.

        Returns:
            The figure.

        Raises:
            ValueError: If the circuit has more than 256 modes or 20,000 gates.

        Example:
            >>> ll.Circuit(2).bs(0).draw([1, 0]).savefig("splitter.svg")
        """
        from lightloom.optics.drawing.figure import draw_circuit

        return draw_circuit(self.modes, self.gates, state, ax, width)

    def _repr_png_(self) -> tuple[bytes, dict[str, int]] | None:
        """Render an image for a notebook, which falls back on `repr` if this returns None."""
        if not is_previewable(self.modes, self.gates):
            return None
        from lightloom.optics.drawing.canvas import render_png

        return render_png(self.draw())

    def __str__(self) -> str:
        if is_previewable(self.modes, self.gates):
            return self.to_text()
        return f"{self!r}: too large to preview, call to_text() for a diagram"

    def __repr__(self) -> str:
        sizes = f"gates={len(self.gates)}, weights={len(self.weights)}, features={self.features}"
        return f"Circuit(modes={self.modes}, {sizes})"

    def __getstate__(self) -> dict[str, Any]:
        # Flattened, because pickling the linked list would recurse once for each node.
        return {"_modes": self.modes, "_features": self.features, "_history": ((), self.gates)}

    def _append_gates(self, gates: Iterable[Gate]) -> "Circuit":
        """Return a new circuit that ends with `gates`, which the caller has validated."""
        segment = tuple(gates)
        circuit = Circuit(self.modes)
        circuit._history = (self._history, segment)
        circuit._features = max(self.features, count_features(segment))
        circuit._block_sizes = self._block_sizes | get_block_sizes(segment)
        return circuit

    def _check_branch(self, name: str, branch: Any) -> tuple[Gate, ...]:
        if isinstance(branch, Circuit) and branch.modes == self.modes:
            return branch.gates
        actual = repr(branch) if isinstance(branch, Circuit) else _checks.format_type(branch)
        raise ValueError(f"{name} must be a Circuit on {self.modes} modes, got {actual}")


def _check_values(name: str, values: Any, expected_count: int) -> list[float]:
    items = values.tolist() if isinstance(values, Tensor) else values
    if isinstance(items, str | Mapping | set) or not hasattr(items, "__len__"):
        raise TypeError(f"{name} must be a sequence of numbers, got {_checks.format_type(items)}")
    if len(items) != expected_count:
        raise ValueError(f"{name} must hold {expected_count} numbers, got {len(items)}")
    return [_checks.check_finite(name, value) for value in items]
