"""A `Program` as tables on the GPU, and the launches that run it."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightloom.backends.cuda.gates import (
    CONSTANT,
    FOLDED,
    GATE_LAYER,
    ROW,
    apply_gates,
    backpropagate_gates,
)
from lightloom.backends.cuda.language import ceil_div, upload
from lightloom.backends.program import BLOCK, FEATURE, GIVEN, LOAD, WEIGHT, Instruction, Program
from lightloom.backends.reference import GateLayers

TARGET_PROGRAM_COUNT = 4096
_MAX_PARTIAL_SUMS = 1 << 24  # Values in the gradient rows of all programs together.
_NO_GAINS = np.empty(0)


class SampleLayout(NamedTuple):
    """Samples are stored as [tile, `size` reals, lane], and their matrices by row or by column."""

    size: int
    column_major: int = 0
    lane_count: int = 1


class _InstructionRun(NamedTuple):
    width: int
    instructions: Sequence[Instruction]  # The first one loads the columns.
    result_start: int = 0


class GateTables:
    """Runs a program's folds once, and the rest of its gates for each sample.

    The array `folded` and the shared gradients have one layout: the weights, then each fold's
    matrix. `gains` scale the complex numbers at the end of each row.
    """

    def __init__(
        self, program: Program, gains: np.ndarray, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._weight_count = program.weights
        fold_sizes = (2 * program.modes * len(fold.columns) for fold in program.folds)
        *fold_starts, self._shared_size = accumulate(fold_sizes, initial=program.weights)
        per_sample = _InstructionRun(program.width, program.instructions)
        self._samples = SegmentTables(program, [per_sample], fold_starts, gains, device, dtype)
        # A fold starts from columns of the identity, which are numbered after the other matrices.
        first_identity = len(program.blocks) + len(fold_starts)
        folds = [
            _InstructionRun(
                len(fold.columns), (Instruction(LOAD, slot=slot), *fold.instructions), start
            )
            for slot, (fold, start) in enumerate(
                zip(program.folds, fold_starts, strict=True), first_identity
            )
        ]
        self._folds = None
        if folds:
            self._folds = SegmentTables(
                program, folds, fold_starts, _NO_GAINS, device, torch.float64
            )

    def compute_folds(self, weights: Tensor) -> Tensor:
        folded = weights.new_empty(self._shared_size)
        if self._folds:
            self._folds.forward(folded, weights.new_empty(1, 0), weights, folded, SampleLayout(0))
        return folded

    def forward(
        self, rows: Tensor, weights: Tensor, folded: Tensor, layout: SampleLayout
    ) -> Tensor:
        tile_count = ceil_div(rows.shape[0], layout.lane_count)
        results = rows.new_empty(tile_count, layout.size // 2, 2, layout.lane_count)
        self._samples.forward(results, rows, weights, folded, layout)
        return results

    def backward(
        self,
        gradient: Tensor,
        results: Tensor,
        rows: Tensor,
        weights: Tensor,
        folded: Tensor,
        layout: SampleLayout,
    ) -> tuple[Tensor, Tensor]:
        row_gradient, shared_gradient = self._samples.backward(
            gradient, 0, self._shared_size, results, rows, weights, folded, layout
        )
        if not (self._folds and self._weight_count):
            return row_gradient, shared_gradient[: self._weight_count].clone()
        fold_inputs = folded, weights.new_empty(1, 0), weights, folded, SampleLayout(0)
        _, weight_gradient = self._folds.backward(
            shared_gradient, self._weight_count, self._weight_count, *fold_inputs
        )
        return row_gradient, weight_gradient


class SegmentTables:
    """The tables of some segments, which one launch runs side by side.

    A segment is (first stage, last stage, width, source kind, source start, result start).
    A stage is (GATE_LAYER, layer, round count, 0) or (matrix kind, start, first mode, span).
    For each mode, a gate layer has three `indices`: the partner mode, the angle's slot among the
    weights and then the features, and the round in which it adds to that slot's gradient. Its seven
    `coefficients` are those of `GateLayers`.
    """

    def __init__(
        self,
        program: Program,
        segments: list[_InstructionRun],
        fold_starts: list[int],
        gains: np.ndarray,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        height = max(16, 1 << (program.modes - 1).bit_length())
        block_width = max(1, min(8, 1024 // height))
        warp_count = min(8, height * block_width // 128)
        self._options = {"MODES": height, "COLUMNS": block_width, "num_warps": warp_count}
        self._segment_count = len(segments)
        self._block_count = max(1, *(ceil_div(item.width, block_width) for item in segments))
        self._mode_count = program.modes
        self._extra_count = 2 * len(gains)

        constants, matrices = _locate_matrices(program, fold_starts)
        records = []
        stages: list[tuple[int, ...]] = []
        indices = [np.empty((0, 3, height))]
        coefficients = [np.empty((0, 7, height))]
        for width, (load, *gates), result_start in segments:
            first_stage = len(stages)
            for is_dense, run in groupby(gates, lambda gate: gate.kind == BLOCK):
                if is_dense:
                    stages += [(*matrices[gate.slot], gate.mode, gate.span) for gate in run]
                    continue
                run_indices, run_coefficients = _tabulate_gate_layers(list(run), program, height)
                last_rounds = enumerate(run_indices[:, 2].max(1), sum(map(len, indices)))
                stages += [(GATE_LAYER.value, layer, last + 1, 0) for layer, last in last_rounds]
                indices.append(run_indices)
                coefficients.append(run_coefficients)
            source = (ROW.value, 0) if load.kind == GIVEN else matrices[load.slot]
            records.append((first_stage, len(stages), width, *source, result_start))
        self._tables = (
            upload(records, device),
            upload(stages, device),
            upload(np.concatenate(indices), device, torch.int32),
            upload(np.concatenate(coefficients), device, dtype),
            upload(constants, device, dtype),
            upload(gains, device, dtype),
        )

    def forward(
        self, results: Tensor, rows: Tensor, weights: Tensor, folded: Tensor, layout: SampleLayout
    ) -> None:
        worker_count = min(rows.shape[0], 4 * TARGET_PROGRAM_COUNT)
        split_count = min(self._block_count, ceil_div(TARGET_PROGRAM_COUNT, worker_count))
        apply_gates(
            self._segment_count * split_count * worker_count,
            *self._build_arguments(results, rows, weights, folded, layout),
            split_count,
            worker_count,
            **self._options,
        )

    def backward(
        self,
        gradient: Tensor,
        carried_count: int,
        shared_size: int,
        results: Tensor,
        rows: Tensor,
        weights: Tensor,
        folded: Tensor,
        layout: SampleLayout,
    ) -> tuple[Tensor, Tensor]:
        """Return the gradients of the rows, and of the first `shared_size` shared values."""
        batch_size, feature_count = rows.shape
        max_workers = min(TARGET_PROGRAM_COUNT, _MAX_PARTIAL_SUMS // max(shared_size, 1))
        worker_count = max(1, min(batch_size, max_workers))
        split_size = self._segment_count * worker_count * shared_size + batch_size * feature_count
        max_splits = min(self._block_count, _MAX_PARTIAL_SUMS // max(1, split_size))
        split_count = max(1, min(max_splits, TARGET_PROGRAM_COUNT // worker_count))
        program_count = self._segment_count * split_count * worker_count
        row_sums = rows.new_empty((split_count if feature_count else 1) * batch_size, feature_count)
        shared_sums = rows.new_empty(program_count, shared_size)
        backpropagate_gates(
            program_count,
            row_sums,
            shared_sums,
            gradient,
            carried_count,
            shared_size,
            *self._build_arguments(results, rows, weights, folded, layout),
            split_count,
            worker_count,
            **self._options,
        )
        if split_count > 1 and feature_count:
            row_sums = row_sums.view(split_count, batch_size, feature_count).sum(0)
        return row_sums, shared_sums.sum(0)

    def _build_arguments(
        self, results: Tensor, rows: Tensor, weights: Tensor, folded: Tensor, layout: SampleLayout
    ) -> tuple[Tensor | int, ...]:
        counts = self._mode_count, weights.shape[0], rows.shape[1], self._extra_count
        return results, rows, weights, folded, *self._tables, *counts, *layout, rows.shape[0]


def _locate_matrices(
    program: Program, fold_starts: list[int]
) -> tuple[np.ndarray, list[tuple[int, int]]]:
    """Return the constants as pairs of reals, and the kind and start of every matrix.

    The matrices are the blocks, the folds, and the identity columns from which each fold starts.
    """
    identities = [np.arange(program.modes)[:, None] == fold.columns for fold in program.folds]
    constants = [*program.blocks, *identities]
    starts = accumulate((2 * matrix.size for matrix in constants), initial=0)
    matrices = [(CONSTANT.value, start) for start in starts]
    block_count = len(program.blocks)
    matrices[block_count:block_count] = [(FOLDED.value, start) for start in fold_starts]
    values = np.concatenate([np.empty(0, complex), *(matrix.ravel() for matrix in constants)])
    return values.view(float), matrices


def _tabulate_gate_layers(
    gates: list[Instruction], program: Program, height: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and the coefficients, padded to `height` modes."""
    renumbered = [
        gate._replace(source=WEIGHT, slot=program.weights + gate.slot)
        if gate.source == FEATURE
        else gate
        for gate in gates
    ]
    layers = GateLayers(renumbered, program)
    slots = layers.slot - 1
    rounds = np.full(slots.shape, -1)
    use_counts: Counter[tuple[int, int]] = Counter()
    for layer, mode in np.argwhere(slots >= 0).tolist():
        rounds[layer, mode] = use_counts[layer, slots[layer, mode]]
        use_counts[layer, slots[layer, mode]] += 1
    padding = (0, 0), (0, 0), (0, height - program.modes)
    indices = np.pad(np.stack([layers.partner, slots, rounds], 1), padding, constant_values=-1)
    indices[:, 0, program.modes :] = np.arange(program.modes, height)
    coefficients = [
        layers.scale,
        layers.cosine,
        layers.sine,
        layers.diagonal.imag,
        layers.cross.real,
        layers.cross.imag,
        layers.is_swap,
    ]
    return indices, np.pad(np.stack(coefficients, 1), padding)
