"""Sampling any number of photons from a few input modes, by detecting one photon at a time.

Detecting a photon in output mode i applies Σ_c A[i, c]·a_c, which leaves a state of the input modes
only. With s_c photons in column c, that state has at most ∏(s_c + 1) amplitudes. The column with
the most photons needs no axis, because the total photon count determines its occupation.
"""

import math

import numpy as np

from lightloom.backends.fock_index import IntArray
from lightloom.backends.progress import report_shots

_CHUNK_AMPLITUDES = 1 << 17


def count_amplitudes(input_counts: list[int]) -> int:
    """Return the number of amplitudes that `detect_photons` stores for one shot."""
    return math.prod(count + 1 for count in sorted(input_counts)[:-1])


def detect_photons(
    columns: np.ndarray, matrix_indices: IntArray, input_counts: list[int], key: int
) -> IntArray:
    """Sample one shot for each of `columns[matrix_indices]`.

    Args:
        columns: Complex (batch, modes, columns) orthonormal columns.
        matrix_indices: The index into the batch of each shot.
        input_counts: The photons that enter each column, in every shot.
        key: The seed of the random generator.

    Returns:
        The (shots, modes) photon counts.
    """
    occupied = [column for column, count in enumerate(input_counts) if count]
    occupied.sort(key=input_counts.__getitem__)
    columns = columns[:, :, occupied].astype(complex)
    sorted_counts = [input_counts[column] for column in occupied]
    mode_count = columns.shape[1]
    shot_size = len(occupied) * (count_amplitudes(sorted_counts) + mode_count)
    chunk_size = _CHUNK_AMPLITUDES // shot_size + 1
    generator = np.random.default_rng(key)
    output_counts = np.empty((len(matrix_indices), mode_count), np.int64)
    for start in range(0, len(matrix_indices), chunk_size):
        chunk = slice(start, start + chunk_size)
        chunk_columns = columns[matrix_indices[chunk]]
        output_counts[chunk] = _sample_chunk(chunk_columns, sorted_counts, generator)
    return output_counts


def _sample_chunk(
    columns: np.ndarray, input_counts: list[int], generator: np.random.Generator
) -> IntArray:
    """Sample one shot for each matrix of `columns`. `input_counts` is positive and ascending."""
    shot_count, mode_count, column_count = columns.shape
    if column_count == 1:  # Photons from one input mode are independent.
        weights = abs(columns[..., 0]) ** 2
        report_shots(shot_count)
        return generator.multinomial(input_counts[0], weights / weights.sum(1, keepdims=True))
    shape = [count + 1 for count in input_counts[:-1]]
    state_size = math.prod(shape)
    occupations = np.indices(shape).reshape(column_count - 1, state_size)
    sqrt_occupations = np.sqrt(occupations)
    occupation_sums = occupations.sum(0)
    conjugate_columns = columns.conj()
    shots = np.arange(shot_count)
    state = np.zeros((shot_count, state_size), complex)
    state[:, -1] = 1
    annihilated = np.zeros((shot_count, column_count, state_size), complex)  # a_c·state
    output_counts = np.zeros((shot_count, mode_count), np.int64)
    for remaining_count in range(sum(input_counts), 0, -1):
        for column in range(column_count - 1):
            stride = math.prod(shape[column + 1 :])
            factors = sqrt_occupations[column, stride:]
            np.multiply(state[:, stride:], factors, out=annihilated[:, column, :-stride])
        last_occupations = np.maximum(remaining_count - occupation_sums, 0)
        np.multiply(state, np.sqrt(last_occupations), out=annihilated[:, -1])
        overlaps = annihilated @ annihilated.conj().swapaxes(1, 2)
        weights = np.einsum("smc,smc->sm", columns @ overlaps, conjugate_columns).real.clip(0)
        cumulative = weights.cumsum(1)
        thresholds = generator.random((shot_count, 1)) * cumulative[:, -1:]
        modes = (cumulative[:, :-1] <= thresholds).sum(1)
        output_counts[shots, modes] += 1
        rows = columns[shots, modes] / np.sqrt(weights[shots, modes, None])
        state = (rows[:, None] @ annihilated)[:, 0]
        report_shots(shot_count / sum(input_counts))
    return output_counts
