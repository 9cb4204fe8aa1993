"""Boson sampling: photon counts drawn from the exact distribution."""

import math
from collections.abc import Sequence
from enum import Enum, auto
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from lightloom import _checks
from lightloom.backends import annihilation, simulation
from lightloom.backends.cpu.sampling.random import draw_stream_key
from lightloom.backends.cpu.sampling.sampler import (
    MAX_CLIFFORD_PHOTONS,
    estimate_shot_seconds,
    select_precision,
)
from lightloom.backends.devices import CPU, get_constant
from lightloom.backends.dispatch import get_backend, has_kernels
from lightloom.backends.fock_index import FockIndex, IntArray
from lightloom.backends.memory import MEMORY_CHECK_THRESHOLD, check_memory
from lightloom.backends.progress import report_shots, show_shot_progress
from lightloom.backends.reference import compute_squared_norm
from lightloom.fock.basis import check_state, find_occupied_modes
from lightloom.fock.detectors import DetectorArray
from lightloom.fock.evolution import probabilities
from lightloom.fock.matrices import check_square_matrices
from lightloom.fock.sources import PhotonSources
from lightloom.fock.tables import find_unique_rows
from lightloom.optics.unitaries import check_unitary

_MAX_ENUMERATED_OUTCOMES = 1 << 25  # The most probabilities that are held at once.
_MAX_ANNIHILATION_AMPLITUDES = 1 << 20
_MIN_ANNIHILATION_PHOTONS = 21  # With fewer, Clifford and Clifford's sampler is always faster.
_TERMS_PER_AMPLITUDE = 1000  # The cost of one amplitude of that sampler, in terms of a permanent.
_CHUNK_SIZE = 1 << 23  # The most counts that one PyTorch or NumPy call processes.
_MAX_UNGATHERED_WORK = 8192  # Skipping this many empty entries is faster than gathering columns.
_MEMORY_ADVICE = "Ask for fewer shots or a smaller batch at a time."


class SamplerKind(Enum):
    """An exact sampling algorithm."""

    ENUMERATION = auto()  # Compute the whole distribution, and draw from it.
    CLIFFORD = auto()  # Clifford and Clifford's algorithm, in O(n·2ⁿ) time for each shot.
    ANNIHILATION = auto()  # Detect one photon at a time, for many photons in few input modes.


def select_sampler(state: Sequence[int], shots: int, outcome_count: int | None) -> SamplerKind:
    """Return the fastest sampler for `shots` shots of one Fock state through one unitary.

    An `outcome_count` of None rules out enumeration. Raises `ValueError` if no sampler applies.
    """
    photon_count = sum(state)
    if outcome_count is not None and should_enumerate(outcome_count, photon_count, shots):
        return SamplerKind.ENUMERATION
    if photon_count < _MIN_ANNIHILATION_PHOTONS:
        return SamplerKind.CLIFFORD
    amplitude_count = annihilation.count_amplitudes(list(state))
    if photon_count <= MAX_CLIFFORD_PHOTONS:
        is_bunched = amplitude_count * _TERMS_PER_AMPLITUDE < 2**photon_count
        return SamplerKind.ANNIHILATION if is_bunched else SamplerKind.CLIFFORD
    if amplitude_count > _MAX_ANNIHILATION_AMPLITUDES:
        raise ValueError(
            f"state must have at most {MAX_CLIFFORD_PHOTONS} photons, or have them in a few modes, "
            f"to be sampled; got {photon_count:,} in {np.count_nonzero(state)} modes. "
            "mean_counts() works at any size."
        )
    return SamplerKind.ANNIHILATION


def should_enumerate(outcome_count: int, photon_count: int, shots: int) -> bool:
    """Return whether drawing from the whole distribution is faster than sampling each photon."""
    if outcome_count > _MAX_ENUMERATED_OUTCOMES or photon_count > simulation.MAX_PHOTONS:
        return False
    if photon_count > MAX_CLIFFORD_PHOTONS:
        return outcome_count * photon_count <= 8 * _MAX_ENUMERATED_OUTCOMES
    evolution_seconds = 2e-4 + outcome_count * (4 + photon_count) * 1e-9
    search_seconds = shots * 4e-9 * math.log2(outcome_count + 1)
    unranking_seconds = min(shots, outcome_count) * photon_count * 2e-8
    clifford_seconds = shots * estimate_shot_seconds(photon_count, 2 * photon_count)
    return evolution_seconds + search_seconds + unranking_seconds < clifford_seconds


def sample(
    U: Tensor,
    state: Sequence[int],
    shots: int,
    generator: torch.Generator | None = None,
    *,
    progress: bool = False,
) -> Tensor:
    """Sample the output photon counts of a Fock state.

    Shots are drawn from the enumerated distribution while that is cheaper. Otherwise Clifford and
    Clifford's sampler takes any number of modes and up to 32 photons, each of which doubles the
    time. More photons work if the outcomes can be enumerated, or if the photons enter few modes:
    ∏(sᵢ + 1) over all but the fullest mode must be at most 2²⁰.

    Sampling runs on the GPU of `U` if Triton is installed. Otherwise, and for over 20 photons in
    few modes, it runs on the CPU. Up to 26 photons, permanents may be summed in float32, which
    changes a photon's distribution by about 1e-6.

    Args:
        U: Unitaries, indexed [output mode, input mode].
        state: The photon count of each input mode.
        shots: The number of samples for each unitary.
        generator: The source of randomness, by default PyTorch's global generator. A seed fixes
            the shots on one device type, with any number of threads.
        progress: Whether to show a progress bar on standard error, which also advances within one
            long shot. It does not affect the shots.

    Returns:
        The photon counts, as an int64 tensor on the device of `U`.

    Raises:
        ValueError: If `U` is not unitary, or `state` is beyond the limits above.
        MemoryError: If the shots exceed the free memory.

    Shape:
        (..., m, m) to (..., shots, m).

    Example:
        >>> counts = ll.sample(ll.Circuit(2).bs(0).unitary(), [1, 1], shots=100)
        >>> counts.unique(dim=0).tolist()
        [[0, 2], [2, 0]]

    References:
        P. Clifford and R. Clifford, "The classical complexity of boson sampling", Proceedings of
        SODA 2018, arXiv:1706.01260.
    """
    matrices = check_square_matrices("U", U)
    *batch_shape, mode_count, _ = matrices.shape
    input_state = check_state(state, mode_count)
    shots = _checks.check_integer("shots", shots)
    if not (generator is None or isinstance(generator, torch.Generator)):
        raise TypeError(f"generator must be a torch.Generator or None, got {generator!r}")
    batch_size = math.prod(batch_shape)
    unitaries = _move_to_backend(matrices).reshape(batch_size, mode_count, mode_count)
    check_unitary("U", unitaries, use_probe=True)
    if progress:
        with show_shot_progress(batch_size * shots):
            counts = _sample_state(unitaries, input_state, shots, generator)
    else:
        counts = _sample_state(unitaries, input_state, shots, generator)
    if batch_shape:
        counts = counts.view(*batch_shape, shots, mode_count)
    return counts if matrices.is_cpu else counts.to(matrices.device)


def _sample_state(
    unitaries: Tensor, state: tuple[int, ...], shots: int, generator: torch.Generator | None
) -> Tensor:
    """Return (batch × shots, m) counts of one Fock state, by the fastest sampler."""
    batch_size, mode_count, _ = unitaries.shape
    if batch_size * shots == 0 or not any(state):
        counts = _allocate_counts(batch_size * shots, unitaries)
        for chunk in _split_counts(counts):
            chunk.zero_()
        return counts
    kind, outcome_count = _plan_state(state, shots)
    if kind is SamplerKind.ENUMERATION:
        return _sample_by_enumeration(unitaries, state, outcome_count, shots, generator)
    if batch_size * mode_count * (mode_count + shots) > _MAX_UNGATHERED_WORK:
        modes, state = find_occupied_modes(state)
        unitaries = unitaries.index_select(2, get_constant(modes, unitaries.device))
    return _sample_by_photon(unitaries, np.array(state, np.int64, ndmin=3), shots, generator)


@lru_cache(maxsize=64)
def _plan_state(state: tuple[int, ...], shots: int) -> tuple[SamplerKind, int]:
    """Return the fastest sampler and the number of outcomes."""
    outcome_count = FockIndex(len(state)).count_states(sum(state))
    return select_sampler(state, shots, outcome_count), outcome_count


def sample_columns(
    columns: Tensor, photons: Tensor, shots: int, generator: torch.Generator | None
) -> Tensor:
    """Sample (batch, shots, m) counts behind orthonormal `columns`, shaped (batch, m, c).

    `photons` broadcasts to (batch, shots, c), and counts the indistinguishable photons that enter
    each column in each shot. No outcomes are enumerated, and the limits are those of `sample`.
    """
    batch_size, mode_count, column_count = columns.shape
    if photons.is_floating_point() or photons.is_complex():
        raise TypeError(f"photons must hold integers, got {photons.dtype}")
    expected = (batch_size, shots, column_count)
    shape = (1,) * (3 - photons.ndim) + tuple(photons.shape)
    if len(shape) > 3 or any(size not in (1, n) for size, n in zip(shape, expected, strict=True)):
        raise ValueError(
            f"photons must broadcast to (batch, shots, columns) = {expected}, "
            f"got {tuple(photons.shape)}"
        )
    input_counts = photons.numpy(force=True).reshape(shape)
    input_counts = np.broadcast_to(input_counts, (*shape[:2], column_count))
    input_counts = np.ascontiguousarray(input_counts, np.int64)
    if input_counts.min(initial=0) < 0:
        raise ValueError(f"photons must be at least 0, got {input_counts.min()}")
    matrices = _move_to_backend(columns)
    # NumPy starts no threads that would compete with the kernels.
    if not (np.isfinite(matrices.numpy()) if matrices.is_cpu else matrices.isfinite()).all():
        raise ValueError("columns must be finite, got NaN or infinity")
    counts = _sample_by_photon(matrices, input_counts, shots, generator)
    return counts.view(batch_size, shots, mode_count).to(columns.device)


def sample_categorical(weights: Tensor, shots: int, generator: torch.Generator | None) -> Tensor:
    """Sample (batch, shots) indices in proportion to non-negative `weights`, shaped (batch, K)."""
    batch_size, category_count = weights.shape
    if batch_size * shots == 0:
        return torch.empty(batch_size, shots, dtype=torch.int64, device=weights.device)
    values = _move_to_backend(weights)
    # `cumsum` first converts its input to float64.
    values_per_row = shots + category_count * (1 + (values.dtype != torch.float64))
    task = f"Drawing {batch_size * shots:,} shots"
    check_memory(8 * batch_size * values_per_row, values.device, task, _MEMORY_ADVICE)
    cumulative = values.cumsum(1, dtype=torch.float64).contiguous()
    totals = cumulative[:, -1:].numpy(force=True)
    if not (category_count and values.min() >= 0 and totals.min() > 0 and totals.max() < math.inf):
        actual = "no weights"
        if category_count:
            actual = f"weights from {values.min():.3g} and sums from {totals.min():.3g}"
        raise ValueError(
            "probabilities must be finite and non-negative, with a positive sum in each row, "
            f"got {actual}"
        )
    if totals.min() < 1e-290:  # A fraction of a subnormal total can round up to all of it.
        cumulative = cumulative / cumulative[:, -1:]
    return get_backend(values).draw_indices(cumulative, shots, generator).to(weights.device)


@torch.no_grad()
def sample_detections(
    columns: Tensor, sources: PhotonSources, detector_array: DetectorArray, shots: int
) -> Tensor:
    """Sample the detectors' readings under noise, without enumerating any outcomes.

    The result is shaped (batch, shots, modes), on the CPU. `sources` must have no overlaps.
    """
    batch_size, mode_count, _ = columns.shape
    shot_size = mode_count if detector_array.is_exact else max(mode_count, sources.max_photon_count)
    shots_per_chunk = max(_CHUNK_SIZE // shot_size, 1)
    if batch_size * shots <= shots_per_chunk:
        return _sample_detection_chunk(columns, sources, detector_array, shots)
    readings = _allocate_counts(batch_size * shots, columns.new_empty(0, mode_count, device=CPU))
    readings = readings.view(batch_size, shots, mode_count)
    rows_per_chunk = max(shots_per_chunk // shots, 1)
    for start in range(0, batch_size, rows_per_chunk):
        rows = slice(start, start + rows_per_chunk)
        for chunk in readings[rows].split(shots_per_chunk, 1):
            shot_count = chunk.shape[1]
            chunk.copy_(_sample_detection_chunk(columns[rows], sources, detector_array, shot_count))
    return readings


def _sample_detection_chunk(
    columns: Tensor, sources: PhotonSources, detector_array: DetectorArray, shots: int
) -> Tensor:
    counts = _sample_arrivals(columns, sources, shots)
    if detector_array.is_lossy:
        survival = detector_array.get_survival_probabilities().expand(counts.shape)
        counts = torch.binomial(counts.double(), survival).long()
    for mode, detector in enumerate(detector_array.detectors):
        if not detector.is_exact:
            cumulative = detector.compute_response_matrix(sources.max_photon_count).cumsum(1)
            thresholds = cumulative[:, : detector.get_max_reading(sources.max_photon_count)]
            uniform = torch.rand(len(counts), shots, 1, dtype=torch.float64, device=CPU)
            counts[..., mode] = (thresholds[counts[..., mode]] <= uniform).sum(2)
    return counts


def _sample_arrivals(columns: Tensor, sources: PhotonSources, shots: int) -> Tensor:
    """Sample the photon counts before loss, on the CPU."""
    batch_size, _, column_count = columns.shape
    if sources.is_ideal or not column_count:
        photons = torch.tensor(sources.photon_counts, dtype=torch.int64, device=CPU)
        return sample_columns(columns, photons, shots, None).cpu()
    emission = sources.get_emission(torch.empty(0, dtype=torch.float64, device=CPU))
    events = sample_categorical(emission.flatten(1), batch_size * shots, None)
    events = events.T.reshape(batch_size, shots, column_count)
    shared_counts = events // emission.shape[2]
    distinguishable_counts = events % emission.shape[2]
    counts = sample_columns(columns, shared_counts, shots, None).cpu()
    intensities = compute_squared_norm(columns).cpu().mT.flatten(0, 1)
    for photon in range(int(distinguishable_counts.max()) if events.numel() else 0):
        modes = sample_categorical(intensities, shots, None).view(batch_size, column_count, shots)
        counts.scatter_add_(2, modes.mT, (distinguishable_counts > photon).long())
    return counts


def _move_to_backend(tensor: Tensor) -> Tensor:
    """Return the values of `tensor` on the device that samples."""
    values = tensor.detach()
    if not values.is_contiguous():  # Copies of an expanded batch can be far larger than it.
        task = f"Copying a tensor shaped {tuple(values.shape)}"
        check_memory(values.nbytes, values.device, task, _MEMORY_ADVICE)
    if values.is_conj() or values.is_neg():
        values = values.resolve_conj().resolve_neg()
    return values if has_kernels(values) else values.cpu()


def _check_shot_memory(shot_count: int, matrices: Tensor) -> None:
    """Check that the counts and indices of `shot_count` shots behind `matrices` fit."""
    mode_count = matrices.shape[1]
    if (byte_count := 8 * shot_count * (mode_count + 2)) > MEMORY_CHECK_THRESHOLD:
        task = f"{shot_count:,} shots of {mode_count} modes"
        check_memory(byte_count, matrices.device, task, _MEMORY_ADVICE)


def _allocate_counts(shot_count: int, matrices: Tensor) -> Tensor:
    _check_shot_memory(shot_count, matrices)
    return get_backend(matrices).allocate_counts(shot_count, matrices.shape[1], matrices.device)


def _split_counts(counts: Tensor) -> Sequence[Tensor]:
    """Split the rows of `counts`, so that no call on the CPU delays Ctrl-C."""
    if not counts.is_cpu or counts.numel() <= _CHUNK_SIZE:
        return [counts]
    return torch.split(counts, max(_CHUNK_SIZE // counts.shape[1], 1))


def _sample_by_enumeration(
    unitaries: Tensor,
    state: tuple[int, ...],
    outcome_count: int,
    shots: int,
    generator: torch.Generator | None,
) -> Tensor:
    """Return (batch × shots, m) counts, drawn from the whole distributions."""
    mode_count = len(state)
    backend = get_backend(unitaries)
    _check_shot_memory(len(unitaries) * shots, unitaries)
    chunk_size = max(_MAX_ENUMERATED_OUTCOMES // max(outcome_count, mode_count**2), 1)
    parts = []
    for chunk in unitaries.split(chunk_size):
        weights = probabilities(chunk.to(torch.complex128), state)
        parts.append(sample_categorical(weights, shots, generator))
        report_shots(len(chunk) * shots)
    indices = (torch.cat(parts) if len(parts) > 1 else parts[0]).view(-1)
    if len(indices) < 2 * outcome_count:
        return backend.unrank_states(indices, mode_count, sum(state))
    _check_shot_memory(len(indices) + outcome_count, unitaries)
    all_indices = torch.arange(outcome_count, device=indices.device)
    outcomes = backend.unrank_states(all_indices, mode_count, sum(state))
    counts = _allocate_counts(len(indices), unitaries)
    start = 0
    for chunk in _split_counts(counts):
        torch.index_select(outcomes, 0, indices[start : start + len(chunk)], out=chunk)
        start += len(chunk)
    return counts


def _sample_by_photon(
    columns: Tensor, input_counts: IntArray, shots: int, generator: torch.Generator | None
) -> Tensor:
    """Return (batch × shots, m) counts, without enumerating any outcomes.

    `input_counts` is contiguous, and broadcasts to (batch, shots, columns).
    """
    batch_size = columns.shape[0]
    counts = _allocate_counts(batch_size * shots, columns)
    if not batch_size * shots:
        return counts
    # Selecting every sampler first refuses an impossible state before any work is done.
    groups = _group_shots(input_counts, batch_size, shots)
    kinds = [select_sampler(state, shots, None) for state, _ in groups]
    sampler = get_backend(columns).create_sampler(columns, input_counts, shots, counts, generator)
    for (state, shot_indices), kind in zip(groups, kinds, strict=True):
        photon_count = sum(state)
        if not photon_count:
            counts[torch.from_numpy(shot_indices)] = 0
            report_shots(len(shot_indices))
        elif kind is SamplerKind.CLIFFORD:
            sampler.fill(shot_indices, photon_count, select_precision(photon_count, max(state) > 1))
        else:
            _fill_by_annihilation(counts, columns, state, shot_indices, shots, generator)
    return counts


def _group_shots(
    input_counts: IntArray, batch_size: int, shots: int
) -> list[tuple[list[int], IntArray]]:
    """Group the shots that share a sampler. Return an input state and the shot indices of each.

    Clifford and Clifford's sampler needs only the number of photons and whether any are bunched,
    so for its groups the state is a representative one with these two properties.
    """
    if input_counts.shape[:2] == (1, 1):
        return [(input_counts[0, 0].tolist(), np.arange(batch_size * shots))]
    is_bunched = bool(input_counts.max(initial=0) > 1)
    totals = np.broadcast_to(input_counts.sum(2), (batch_size, shots)).ravel()
    all_counts = np.broadcast_to(input_counts, (batch_size, shots, input_counts.shape[2]))
    groups = []
    for total in np.flatnonzero(np.bincount(totals)).tolist():
        indices = np.flatnonzero(totals == total)
        if total < _MIN_ANNIHILATION_PHOTONS or not is_bunched:
            groups.append(([total] if is_bunched else [1] * total, indices))
            continue
        states, state_indices = find_unique_rows(all_counts[indices // shots, indices % shots])
        for index in reversed(range(len(states))):
            groups.append((states[index].tolist(), indices[state_indices == index]))
    return groups


def _fill_by_annihilation(
    counts: Tensor,
    columns: Tensor,
    state: list[int],
    shot_indices: IntArray,
    shots: int,
    generator: torch.Generator | None,
) -> None:
    matrices = columns.numpy(force=True)
    chunk_size = max(_CHUNK_SIZE // counts.shape[1], 1)
    for start in range(0, len(shot_indices), chunk_size):
        indices = shot_indices[start : start + chunk_size]
        key = draw_stream_key(generator)
        chunk = annihilation.detect_photons(matrices, indices // shots, state, key)
        counts[torch.from_numpy(indices)] = torch.from_numpy(chunk).to(counts.device)
