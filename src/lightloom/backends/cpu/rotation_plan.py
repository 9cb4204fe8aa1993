"""Selecting `rotations` instead of Horner's scheme for a superposition, and building its tables."""

import numpy as np
import torch

from lightloom.backends.buffers import OffsetAllocator
from lightloom.backends.cpu.expansion import pack_single_panel
from lightloom.backends.cpu.rotations import PANEL_ROW_COUNT, RotationPlan
from lightloom.backends.cpu.simd.records import PackedRecords, pack_record
from lightloom.backends.cpu.slos.outcomes import WINDOW_SIZE, transfer_outcomes
from lightloom.backends.expansion import PolynomialExpansion
from lightloom.backends.fock_index import FockIndex, IntArray, PhotonLevel
from lightloom.backends.measurement import Measurement
from lightloom.backends.program import BLOCK, LOAD, MIX, PHASE, SWAP, Instruction, Program

_MAX_PHOTONS = 32  # The matrices of larger blocks lose more than two digits.
_ROTATION_COST = 200  # The latency of one rotation's square roots and divisions.
_STEP_COST = 64  # The fixed cost of one step of Horner's scheme.
_UNITARY_TOLERANCE = 16  # In units of the precision's epsilon.


def estimate_rotation_work(mode_count: int, photon_count: int) -> int:
    """Return the vector multiply-adds, with overheads, of evolving one tile once."""
    other_modes = FockIndex(mode_count - 2)
    block_work = sum(
        (2 * size**2 + 4 * (size - 1)) * other_modes.count_states(photon_count + 1 - size)
        + 2 * size**2
        for size in range(2, photon_count + 2)
    )
    rotation_count = mode_count * (mode_count - 1) // 2
    diagonal_work = 4 * mode_count * FockIndex(mode_count).count_states(photon_count - 1)
    return rotation_count * (block_work + 8 * mode_count + _ROTATION_COST) + diagonal_work


def should_rotate(measurement: Measurement, program: Program, dtype: torch.dtype) -> bool:
    """Return whether rotations apply to a simulation, and make its training step faster."""
    if not isinstance(measurement, PolynomialExpansion) or measurement.term_indices is None:
        return False
    mode_count = measurement.mode_count
    photon_count = measurement.degree
    if mode_count < 2 or not 0 < photon_count <= _MAX_PHOTONS:
        return False
    parent_count = measurement.fock_index.count_states(photon_count - 1)
    cotangent_work = 4 * mode_count**2 * (parent_count + mode_count)
    rotation_cost = 3 * estimate_rotation_work(mode_count, photon_count) + cotangent_work
    horner_cost = 4 * (measurement.multiplications + _STEP_COST * len(measurement.steps))
    return rotation_cost < horner_cost and _is_dense_unitary(program, dtype)


def _is_dense_unitary(program: Program, dtype: torch.dtype) -> bool:
    """Return whether the program computes a whole unitary, in which every mode reaches every other.

    Rotations would leave rounding errors in the outcomes that a sparser circuit makes impossible,
    and post-selection needs their exact zeros.
    """
    tolerance = _UNITARY_TOLERANCE * torch.finfo(dtype).eps
    for block in program.blocks:
        if abs(block.conj().T @ block - np.eye(len(block))).max() > tolerance:
            return False
    is_reachable = np.eye(program.modes, dtype=bool)
    for gate in _inline_folds(program):
        if gate.kind == MIX:
            is_reachable[gate.mode] |= is_reachable[gate.other]
            is_reachable[gate.other] = is_reachable[gate.mode]
        elif gate.kind == SWAP:
            is_reachable[[gate.mode, gate.other]] = is_reachable[[gate.other, gate.mode]]
        elif gate.kind == BLOCK:
            rows = is_reachable[gate.mode : gate.other + 1]
            rows[:] = (program.blocks[gate.slot] != 0) @ rows
        elif gate.kind != PHASE:  # The matrix is an input, which need not be unitary.
            return False
    return bool(is_reachable.all())


def _inline_folds(program: Program) -> list[Instruction]:
    gates: list[Instruction] = []
    for gate in program.instructions:
        fold_index = gate.slot - len(program.blocks)
        is_fold = gate.kind in (LOAD, BLOCK) and fold_index >= 0
        gates += program.folds[fold_index].instructions if is_fold else [gate]
    return gates


def _compute_occupations(levels: list[PhotonLevel], mode_count: int) -> list[np.ndarray]:
    """Return the (states, modes) photon counts of each level."""
    occupations = [np.zeros((1, mode_count), np.uint8)]
    for level in levels[1:]:
        counts = occupations[-1][level.rest]
        counts[np.arange(len(counts)), level.first] += 1
        occupations.append(counts)
    return occupations


def _find_blocks(
    levels: list[PhotonLevel], occupations: list[np.ndarray], mode: int
) -> list[IntArray]:
    """Return the (blocks, size) states of `mode` and the next one, for each size from 2."""
    blocks: list[IntArray] = []
    for level, counts in zip(levels[1:], occupations, strict=True):
        # Each state without a photon in the two modes starts a block, and each photon extends it.
        empty_states = np.flatnonzero(~counts[:, mode : mode + 2].any(1))[:, None]
        children = level.child_indices
        blocks = [
            np.concatenate([children[states, mode], children[states[:, -1:], mode + 1]], 1)
            for states in (empty_states, *blocks)
        ]
    return blocks


def plan_rotations(
    expansion: PolynomialExpansion, program: Program, dtype: torch.dtype
) -> tuple[PackedRecords, int]:
    """Return a `RotationPlan` and the size of its scratch memory."""
    assert expansion.term_indices is not None
    mode_count = expansion.mode_count
    photon_count = expansion.degree
    real_dtype = f"f{dtype.itemsize}"
    levels = expansion.fock_index.build_levels(photon_count)
    occupations = _compute_occupations(levels[:-1], mode_count)
    pair_blocks = [_find_blocks(levels, occupations, mode) for mode in range(mode_count - 1)]
    block_states = np.array(
        [np.concatenate(blocks, axis=None) for blocks in pair_blocks], np.uint32
    )
    norms = levels[-1].norms
    panel_size = mode_count * max(PANEL_ROW_COUNT, mode_count)
    scratch = OffsetAllocator()
    plan = pack_record(
        RotationPlan,
        mode_count=mode_count,
        photon_count=photon_count,
        state_count=len(norms),
        norms=norms.astype(real_dtype),
        inverse_norms=(1 / norms).astype(real_dtype),
        negligible_weight=torch.finfo(dtype).tiny / torch.finfo(dtype).eps,
        term_count=len(expansion.term_indices),
        term_indices=expansion.term_indices.astype(np.uint32),
        first_coefficient_feature=program.features - 2 * len(expansion.term_indices),
        block_states=block_states,
        pair_stride=block_states.shape[1],
        block_counts=np.array([0, 0, *map(len, pair_blocks[0])], np.int64),
        parent_count=len(occupations[-1]),
        child_indices=levels[-1].child_indices.astype(np.uint32, order="C"),
        child_counts=occupations[-1].astype(np.uint32) + 1,
        outcomes=pack_single_panel(expansion, scratch.reserve(len(norms)), norms, dtype),
        output_copy_offset=scratch.reserve(len(norms)),
        matrix_offset=scratch.reserve(mode_count**2),
        powers_offset=scratch.reserve(photon_count + 1),
        block_matrices_offset=scratch.reserve(sum(s**2 for s in range(photon_count + 2)) // 2 + 1),
        block_inputs_offset=scratch.reserve(photon_count + 1),
        left_panel_offset=scratch.reserve(mode_count * PANEL_ROW_COUNT),
        right_panel_offset=scratch.reserve(panel_size),
        window_offset=scratch.reserve(WINDOW_SIZE),
        transfer_outcomes=transfer_outcomes.get_address(dtype),
    )
    return plan, scratch.size
