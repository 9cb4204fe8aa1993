"""The columns of a circuit's unitary, as a function of a batch of inputs."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from lightloom.backends.expansion import PolynomialExpansion
from lightloom.backends.measurement import Columns, Measurement
from lightloom.backends.program import FEATURE, Program
from lightloom.backends.simulation import simulation
from lightloom.fock.resources import check_workspace
from lightloom.optics.circuit import Circuit
from lightloom.optics.gates import Gate, InputBlock
from lightloom.optics.transforms import lower_gates


class LayerInputs(NamedTuple):
    """The tensors of one call, in one precision. All but `weights` have one row for each sample."""

    features: Tensor
    weights: Tensor
    amplitudes: Tensor | None = None  # Not yet normalised.
    blocks: tuple[Tensor, ...] = ()


InputFunction = Callable[[LayerInputs], Tensor]


def flatten_complex(values: Tensor) -> Tensor:
    """Return each sample's complex values as one row of (real, imaginary) pairs."""
    return torch.view_as_real(values.resolve_conj()).flatten(1)


def unflatten_complex(rows: Tensor, *shape: int) -> Tensor:
    """Invert `flatten_complex`, giving complex values shaped (batch, *shape)."""
    return torch.view_as_complex(rows.unflatten(1, (*shape, 2)))


class UnitaryColumns:
    """Some columns of the unitary of `gates`, whose weights and features are those of `circuit`.

    Attributes:
        program: The gates before the first input block.
        stages: The input blocks and the segments of gates that follow `program`.
        is_shared: Whether the columns are the same for every sample.
        workspace_size: The real numbers that a forward and backward pass hold for each sample.
    """

    def __init__(
        self, circuit: Circuit, gates: Sequence[Gate], mode_count: int, columns: Sequence[int]
    ) -> None:
        self.mode_count = mode_count
        self.column_count = len(columns)
        segments: list[list[Gate]] = []
        if gates is circuit.gates and mode_count == circuit.modes and not circuit.input_blocks:
            self.program = circuit._program.select_columns(columns)
        else:
            segments = [list(segment) for _, segment in groupby(gates, _is_input_block)]
            first_segment = (
                segments.pop(0) if segments and not _is_input_block(segments[0][0]) else []
            )
            self.program = lower_gates(
                first_segment, mode_count, columns, circuit.weights, circuit.features
            )
        self._first_columns = _ProgramColumns(self.program)
        self.is_shared = self._first_columns.is_shared and not segments
        self.stages: list[_BlockStage | _GateStage] = []
        for segment in segments:
            if _is_input_block(segment[0]):
                self.stages += [
                    _BlockStage(gate) for gate in segment if isinstance(gate, InputBlock)
                ]
            else:
                program = lower_gates(
                    segment, mode_count, range(mode_count), circuit.weights, circuit.features
                )
                self.stages.append(_GateStage(program))
        self.workspace_size = 4 * mode_count * len(columns) * (1 + len(self.stages))
        self.workspace_size += sum(stage.workspace_size for stage in self.stages)

    def __call__(self, inputs: LayerInputs) -> Tensor:
        """Return complex columns shaped (batch, mode_count, column_count)."""
        if self.stages:
            check_workspace(inputs.features, self.workspace_size, "The circuit's matrices")
        columns = self._first_columns(inputs)
        if self._first_columns.is_shared:
            columns = columns.expand(inputs.features.shape[0], -1, -1)
        for stage in self.stages:
            columns = stage(inputs, columns)
        return columns

    def fuse_measurement(self, measurement: Measurement) -> "FusedMeasurement":
        return FusedMeasurement(self, measurement)


class FusedMeasurement:
    """A measurement of the columns, in one kernel with the gates unless there are input blocks.

    A `PolynomialExpansion` takes the inputs' amplitudes as its coefficients.
    """

    def __init__(self, columns: UnitaryColumns, measurement: Measurement) -> None:
        self.workspace_size = 2 * measurement.width
        self._staged_columns = columns if columns.stages else None
        program = columns.program
        if columns.stages:
            program = Program.from_input_columns(columns.mode_count, columns.column_count)
            self.workspace_size += columns.workspace_size
        self._takes_amplitudes = False
        if isinstance(measurement, PolynomialExpansion):
            self._takes_amplitudes = True
            program = program.append_coefficients(len(measurement.gains))
            self.workspace_size += 8 * len(measurement.gains)
        self._operation = simulation(program, measurement)

    def __call__(self, inputs: LayerInputs) -> Tensor:
        rows = inputs.features
        weights = inputs.weights
        if self._staged_columns is not None:
            rows = flatten_complex(self._staged_columns(inputs))
            weights = weights.new_empty(0)
        if self._takes_amplitudes and inputs.amplitudes is not None:
            coefficients = flatten_complex(inputs.amplitudes)
            rows = torch.cat([rows, coefficients], 1) if rows.shape[1] else coefficients
        return self._operation(rows, weights)


class _ProgramColumns:
    """The columns of one program. If it reads no feature, the result has a single row."""

    def __init__(self, program: Program) -> None:
        self.is_shared = all(step.source != FEATURE for step in program.instructions)
        self._program = program
        self._operation = simulation(program, Columns(program.modes, program.width))

    def __call__(self, inputs: LayerInputs) -> Tensor:
        program = self._program
        rows = inputs.features.new_zeros(1, program.features) if self.is_shared else inputs.features
        rows = self._operation(rows, inputs.weights)
        return unflatten_complex(rows, program.modes, program.width)


class _GateStage:
    """Multiply the columns by the unitary of a segment of gates."""

    def __init__(self, program: Program) -> None:
        self._unitary = _ProgramColumns(program)
        # A batched matrix product expands even a shared matrix, and so does its gradient.
        self.workspace_size = 4 * program.modes**2

    def __call__(self, inputs: LayerInputs, columns: Tensor) -> Tensor:
        return self._unitary(inputs) @ columns


class _BlockStage:
    """Multiply some rows of the columns by each sample's input block."""

    def __init__(self, gate: InputBlock) -> None:
        self._gate = gate
        self.workspace_size = 2 * gate.size**2

    def __call__(self, inputs: LayerInputs, columns: Tensor) -> Tensor:
        gate = self._gate
        block = inputs.blocks[gate.index].mH if gate.adjoint else inputs.blocks[gate.index]
        before, inside, after = columns.tensor_split([gate.mode, gate.mode + gate.size], 1)
        return torch.cat([before, block @ inside, after], 1)


def _is_input_block(gate: Gate) -> bool:
    return isinstance(gate, InputBlock)
