"""Sampling on a GPU. The Clifford sampler draws one photon of every shot at a time."""

import torch
from torch import Tensor

from lightloom.backends.cpu.sampling.random import draw_stream_key
from lightloom.backends.cuda.glynn import get_terms
from lightloom.backends.cuda.language import upload
from lightloom.backends.fock_index import FockIndex, IntArray
from lightloom.backends.progress import get_active_progress, get_photon_share
from lightloom.backends.reference import compute_squared_norm

_MAX_CHUNK_ENTRIES = 1 << 24  # Matrix entries of the shots in progress.


def create_generator(
    device: torch.device, generator: torch.Generator | None
) -> torch.Generator | None:
    """Seed a generator on `device` from one on any device."""
    return (
        None
        if generator is None
        else torch.Generator(device).manual_seed(draw_stream_key(generator))
    )


def draw_indices(cumulative: Tensor, shots: int, generator: torch.Generator | None) -> Tensor:
    """Draw (batch, shots) indices from contiguous float64 cumulative weights, (batch, outcomes)."""
    uniform = torch.rand(
        len(cumulative), shots, dtype=torch.float64, device=cumulative.device, generator=generator
    )
    indices = torch.searchsorted(cumulative, uniform * cumulative[:, -1:], right=True)
    return indices.clamp_(max=cumulative.shape[1] - 1)


def unrank_states(indices: Tensor, mode_count: int, photon_count: int) -> Tensor:
    """Return `fock_states(mode_count, photon_count)[indices]` without enumerating the others."""
    fock_index = FockIndex(mode_count)
    counts = indices.new_zeros(len(indices), mode_count)
    tables = [
        (fock_index.compute_starts(level)[1:], fock_index.compute_shifts(level))
        for level in range(photon_count, 0, -1)
    ]
    for ends, shifts in upload(tables, indices.device):
        first_modes = torch.searchsorted(ends, indices, right=True)
        _increment_counts(counts, first_modes)
        indices = indices - shifts[first_modes]
    return counts


class CudaCliffordSampler:
    """Fills rows of `counts`, shaped (batch × shots, m), from (batch, m, c) `columns`.

    `input_counts` broadcasts to (batch, shots, c): the photons that enter each column.
    """

    def __init__(
        self,
        columns: Tensor,
        input_counts: IntArray,
        shots: int,
        counts: Tensor,
        generator: torch.Generator | None,
    ) -> None:
        self._columns = columns
        self._counts = counts
        self._generator = create_generator(columns.device, generator)
        cumulative_counts = upload(input_counts.cumsum(2), columns.device)
        self._cumulative_counts = cumulative_counts.expand(len(columns), shots, -1)

    def fill(self, shot_indices: IntArray, photon_count: int, dtype: torch.dtype) -> None:
        """Sample the shots `shot_indices`, each of which has `photon_count` photons."""
        columns = self._columns.mT.to(dtype.to_complex())
        _, shots, column_count = self._cumulative_counts.shape
        terms = get_terms((1,) * max(photon_count - 1, 1), columns.device, columns.dtype)
        max_shots = _MAX_CHUNK_ENTRIES // (columns.shape[2] * photon_count + column_count)
        chunk_size = max(1, min(terms.get_max_batch_size(photon_count), max_shots))
        for chunk in upload(shot_indices, columns.device).split(chunk_size):
            shape = len(chunk), photon_count
            keys = torch.rand(
                shape, dtype=torch.float64, device=chunk.device, generator=self._generator
            )
            cumulative_counts = self._cumulative_counts[chunk // shots, chunk % shots]
            shuffled = torch.searchsorted(cumulative_counts, keys.argsort(1), right=True)
            self._counts[chunk] = self._sample_matrices(columns[chunk[:, None] // shots, shuffled])

    def _sample_matrices(self, matrices: Tensor) -> Tensor:
        """Draw one shot from each (photons, m) matrix, by Laplace expansion of the permanents."""
        shots, photon_count, mode_count = matrices.shape
        counts = self._counts.new_zeros(shots, mode_count)
        rows = matrices.new_empty(shots, photon_count, photon_count)
        for photon in range(photon_count):
            amplitudes = matrices[:, 0]
            if photon:
                terms = get_terms((1,) * photon, matrices.device, matrices.dtype)
                minors = terms.compute_minors(rows[:, :photon, : photon + 1])
                amplitudes = (matrices[:, : photon + 1] * minors[:, :, None]).sum(1)
            cumulative = compute_squared_norm(amplitudes.to(torch.complex128)).cumsum(1)
            modes = draw_indices(cumulative, 1, self._generator)
            _increment_counts(counts, modes[:, 0])
            # Scaling a row changes no probability, and keeps the permanents from underflowing.
            row = matrices.gather(2, modes[:, None].expand(-1, photon_count, 1))[..., 0]
            rows[:, photon] = row / torch.linalg.vector_norm(row, dim=1, keepdim=True)
            if progress := get_active_progress():
                modes[0].item()  # Wait for the device.
                progress.advance(shots * get_photon_share(photon, photon_count))
        return counts


def _increment_counts(counts: Tensor, modes: Tensor) -> None:
    counts.scatter_(1, modes[:, None], counts.gather(1, modes[:, None]) + 1)
