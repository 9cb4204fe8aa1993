"""The simulation in PyTorch operations, for other devices, export and higher derivatives."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from lightloom.backends.expansion import ONE, PolynomialExpansion
from lightloom.backends.fock_index import ABSENT, FockIndex, PhotonLevel
from lightloom.backends.measurement import (
    Columns,
    Intensities,
    Measurement,
    SLOSMeasurement,
    get_success_floor,
)
from lightloom.backends.program import (
    BLOCK,
    FEATURE,
    FIXED,
    LOAD,
    MIX,
    PHASE,
    SWAP,
    Instruction,
    Program,
)
from lightloom.backends.sparse import SparseChain

_get_levels = lru_cache(maxsize=4)(FockIndex.build_levels)


class GateLayers:
    """Gates sorted into layers on disjoint modes, so that a layer costs one tensor operation.

    In each layer, with c and s the cosine and sine of the angle at mode j, x[j] becomes
    (c + s·diagonal[j])·x[j] + (s·cross[j] + is_swap[j])·x[partner[j]]. The tables stay NumPy
    arrays: a cached tensor would belong to one device, and to the transform that first made it.
    """

    def __init__(self, gates: Sequence[Instruction], program: Program) -> None:
        depths = [0] * program.modes
        positions = []
        for gate in gates:
            modes = [gate.mode] if gate.kind == PHASE else [gate.mode, gate.other]
            layer = max(depths[mode] for mode in modes)
            positions.append((layer, modes))
            for mode in modes:
                depths[mode] = layer + 1
        shape = (max(depths), program.modes)
        self.has_features = any(gate.source == FEATURE for gate in gates)
        self.slot = np.zeros(shape, np.int64)
        self.scale = np.zeros(shape)
        # Fixed angles are evaluated here, so that they are exact in any precision.
        self.cosine = np.ones(shape)
        self.sine = np.zeros(shape)
        self.diagonal = np.zeros(shape, complex)
        self.cross = np.zeros(shape, complex)
        self.is_swap = np.zeros(shape)
        self.partner = np.tile(np.arange(program.modes), (shape[0], 1))
        for index, gate in zip(positions, gates, strict=True):
            self.partner[index] = index[1][::-1]
            if gate.kind == SWAP:
                self.cosine[index] = 0
                self.is_swap[index] = 1
            elif gate.source == FIXED:
                self.cosine[index] = np.cos(gate.scale)
                self.sine[index] = np.sin(gate.scale)
            else:
                self.slot[index] = 1 + gate.slot
                self.scale[index] = gate.scale
            if gate.kind == PHASE:
                self.diagonal[index] = 1j
            elif gate.kind == MIX:
                self.cross[index] = gate.off_diagonal_phase, -gate.off_diagonal_phase.conjugate()

    def apply(self, columns: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
        values = torch.nn.functional.pad(rows if self.has_features else weights, (1, 0))
        angles = values[..., _to_tensor(self.slot, values)] * _to_tensor(self.scale, values)
        cosine = angles.cos() * _to_tensor(self.cosine, values)
        sine = angles.sin() + _to_tensor(self.sine, values)
        diagonal = cosine + sine * _to_tensor(self.diagonal, values)
        cross = sine * _to_tensor(self.cross, values) + _to_tensor(self.is_swap, values)
        for layer_diagonal, layer_cross, partner in zip(
            diagonal.unsqueeze(-1).unbind(-3),
            cross.unsqueeze(-1).unbind(-3),
            _to_tensor(self.partner, values),
            strict=True,
        ):
            columns = layer_diagonal * columns + layer_cross * columns.index_select(-2, partner)
        return columns


def _to_tensor(table: np.ndarray, real: Tensor) -> Tensor:
    """Return `table` on the device and in the precision of the tensor `real`."""
    dtype = {"f": real.dtype, "c": real.dtype.to_complex()}.get(table.dtype.kind)
    return torch.tensor(table, dtype=dtype, device=real.device)


type _Stage = GateLayers | Instruction


def _build_stages(instructions: Sequence[Instruction], program: Program) -> list[_Stage]:
    stages: list[_Stage] = []
    groups = groupby(instructions, lambda gate: (gate.kind > SWAP, gate.source == FEATURE))
    for (is_matrix, _), group in groups:
        gates = list(group)
        stages += gates if is_matrix else [GateLayers(gates, program)]
    return stages


class ReferenceRunner:
    def __init__(self, program: Program, measurement: Measurement) -> None:
        self._program = program
        self._measurement = measurement
        self._fold_stages = [_build_stages(fold.instructions, program) for fold in program.folds]
        self._stages = _build_stages(program.instructions, program)

    def __call__(self, rows: Tensor, weights: Tensor) -> Tensor:
        program = self._program
        matrices = [_to_tensor(block, weights) for block in program.blocks]
        identity = np.eye(program.modes, dtype=complex)
        for stages, fold in zip(self._fold_stages, program.folds, strict=True):
            columns = _to_tensor(identity[:, list(fold.columns)], weights)
            matrices.append(self._apply_stages(stages, columns, matrices, rows, weights))
        columns = self._apply_stages(self._stages, rows, matrices, rows, weights)
        columns = columns.expand(rows.shape[0], program.modes, program.width)
        return _measure_columns(self._measurement, columns, rows)

    def _apply_stages(
        self,
        stages: list[_Stage],
        columns: Tensor,
        matrices: list[Tensor],
        rows: Tensor,
        weights: Tensor,
    ) -> Tensor:
        mode_count = self._program.modes
        width = self._program.width
        for stage in stages:
            if isinstance(stage, GateLayers):
                columns = stage.apply(columns, rows, weights)
            elif stage.kind == BLOCK:
                sizes = [stage.mode, stage.span, mode_count - stage.other - 1]
                before, inside, after = columns.split(sizes, -2)
                columns = torch.cat([before, matrices[stage.slot] @ inside, after], -2)
            elif stage.kind == LOAD:
                columns = matrices[stage.slot]
            else:
                entries = _combine_pairs(rows[:, : 2 * mode_count * width])
                columns = entries.unflatten(1, (mode_count, width))
        return columns


def _measure_columns(measurement: Measurement, columns: Tensor, rows: Tensor) -> Tensor:
    if isinstance(measurement, SparseChain):
        return measurement.evaluate_reference(rows)
    if isinstance(measurement, Columns):
        return _split_into_pairs(columns)
    if isinstance(measurement, Intensities):
        photon_counts = _to_tensor(np.array(measurement.photon_counts, float), columns.real)
        return (compute_squared_norm(columns) * photon_counts).sum(-1)
    if isinstance(measurement, SLOSMeasurement):
        amplitudes = _run_slos(measurement, columns)
    else:
        amplitudes = _expand_polynomial(measurement, columns, rows)
    if measurement.amplitudes:
        return _split_into_pairs(amplitudes)
    probabilities = compute_squared_norm(amplitudes)
    if not measurement.normalised:
        return probabilities
    return normalise(probabilities, getattr(measurement, "min_success", 0.0))


def _add_photon(level: PhotonLevel, form: Tensor, polynomial: Tensor) -> Tensor:
    """Multiply a polynomial of the level below `level` by a linear form."""
    state_count = len(level.first)
    children = np.where(level.child_indices == ABSENT, state_count, level.child_indices)
    terms = (polynomial[:, :, None] * form[:, None]).flatten(1)
    product = terms.new_zeros(terms.shape[0], state_count + 1)
    return product.index_add(1, _to_tensor(children.ravel(), form.real), terms)[:, :state_count]


def _run_slos(measurement: SLOSMeasurement, columns: Tensor) -> Tensor:
    levels = _get_levels(measurement.fock_index, measurement.degree)
    # An empty sum of the columns, so that the vacuum has a gradient too.
    polynomial = 1 + columns[:, :1, :0].sum(2)
    for level, (column, gain) in zip(levels[1:], measurement.schedule_photons(), strict=True):
        polynomial = _add_photon(level, gain * columns[:, :, column], polynomial)
    return polynomial * _to_tensor(levels[-1].norms, columns.real)


def _expand_polynomial(expansion: PolynomialExpansion, columns: Tensor, rows: Tensor) -> Tensor:
    coefficients = _combine_pairs(rows[:, -2 * len(expansion.gains) :])
    inputs = torch.cat([columns.mT.flatten(1), coefficients * _to_tensor(expansion.gains, rows)], 1)
    levels = _get_levels(expansion.fock_index, expansion.degree)
    degrees = expansion.degrees
    registers = {ONE: inputs.new_ones(inputs.shape[0], 1)}
    for target, source, index in expansion.steps.tolist():
        if degrees[target] > degrees[source]:
            form = inputs[:, index : index + expansion.mode_count]
            term = _add_photon(levels[degrees[target]], form, registers[source])
        else:
            term = inputs[:, index, None] * registers[source]
        registers[target] = registers[target] + term if target in registers else term
    if expansion.as_state:
        return registers[target] * _to_tensor(levels[-1].norms, inputs.real)
    return registers[target]


def _combine_pairs(pairs: Tensor) -> Tensor:
    return torch.complex(pairs[:, ::2], pairs[:, 1::2])


def _split_into_pairs(values: Tensor) -> Tensor:
    return torch.stack([values.real, values.imag], -1).flatten(1)


def compute_squared_norm(values: Tensor) -> Tensor:
    """Return |z|², which is smooth at zero, unlike the square of `abs`."""
    return values.real.square() + values.imag.square()


def normalise(probabilities: Tensor, min_success: float = 0.0) -> Tensor:
    """Divide each row by its sum. A row at or below `get_success_floor` becomes uniform."""
    sums = probabilities.sum(-1, keepdim=True)
    is_empty = sums <= get_success_floor(sums.dtype, min_success)
    normalised = probabilities / sums.masked_fill(is_empty, 1)
    return normalised.masked_fill(is_empty, 1 / probabilities.shape[-1])


def normalise_amplitudes(amplitudes: Tensor) -> tuple[Tensor, Tensor]:
    """Return unit vectors and their former squared norms. A zero vector becomes uniform."""
    # Scaling by the largest real or imaginary part keeps the squares from underflowing. Complex
    # `abs` and `where` are not vectorised, and would take most of the time.
    parts = torch.view_as_real(amplitudes.detach().resolve_conj())
    magnitudes = parts.abs().amax((-2, -1))[..., None]
    scales = magnitudes.clamp(min=torch.finfo(magnitudes.dtype).tiny)
    scaled = amplitudes * scales.reciprocal()
    squared_norms = torch.view_as_real(scaled).square().sum((-2, -1))[..., None]
    is_empty = magnitudes == 0
    factors = squared_norms.masked_fill(is_empty, 1).rsqrt().masked_fill(is_empty, 0)
    offsets = is_empty.to(factors.dtype) * amplitudes.shape[-1] ** -0.5
    return scaled * factors + offsets, (squared_norms * scales * scales)[..., 0]
