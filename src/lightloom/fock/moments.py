"""Means and pair correlations of the counts, in closed form from the occupied columns."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightloom.backends.devices import get_constant, select_float64_device
from lightloom.backends.reference import compute_squared_norm
from lightloom.fock.detectors import DetectorArray
from lightloom.fock.resources import check_workspace
from lightloom.fock.sources import PhotonSources
from lightloom.fock.tables import cast_like


class _EmissionMoments(NamedTuple):
    """Moments of the number N of photons that enter each column."""

    mean: Tensor
    pair_mean: Tensor  # The mean of N(N − 1).
    shared_mean: Tensor  # The mean number of photons in the shared internal state.


def estimate_mean_workspace(mode_count: int, sources: PhotonSources) -> int:
    """Return the real numbers that both passes of `compute_mean_counts` hold for each sample."""
    return 6 * mode_count * (len(sources.photon_counts) + 1)


def estimate_correlation_workspace(mode_count: int, sources: PhotonSources) -> int:
    """Return the real numbers that both passes of `compute_correlations` hold for each sample."""
    column_count = len(sources.photon_counts)
    size = 12 * mode_count * (mode_count + column_count)
    return size + 16 * mode_count**2 * column_count * sources.has_overlaps


def compute_mean_counts(
    columns: Tensor, sources: PhotonSources, detector_array: DetectorArray
) -> Tensor:
    """Return ⟨nᵢ⟩, shaped (batch, modes)."""
    check_workspace(columns, estimate_mean_workspace(columns.shape[1], sources), "The mean counts")
    survival, dark_counts = _get_detection_probabilities(detector_array, columns)
    mean = _compute_emission_moments(sources, columns).mean
    return compute_squared_norm(columns) @ mean * survival + dark_counts


def compute_correlations(
    columns: Tensor, sources: PhotonSources, detector_array: DetectorArray
) -> Tensor:
    """Return ⟨nᵢnⱼ⟩ for i ≤ j, row by row, shaped (batch, modes·(modes + 1)/2)."""
    mode_count = columns.shape[1]
    workspace_size = estimate_correlation_workspace(mode_count, sources)
    check_workspace(columns, workspace_size, "The correlations")
    mean, pair_mean, shared_mean = _compute_emission_moments(sources, columns)
    survival, dark_counts = _get_detection_probabilities(detector_array, columns)
    intensities = compute_squared_norm(columns)
    # Two photons reach modes i and j independently, or by exchange in proportion to their overlap.
    # Both sums pair a column with itself, which `correction` replaces by the pairs that it holds.
    exchange = _compute_exchange_terms(columns, shared_mean, sources.get_overlaps(columns))
    correction = (intensities * (pair_mean - mean**2 - shared_mean**2)) @ intensities.mT
    detected = intensities @ mean * survival
    readings = detected + dark_counts
    matrices = (
        (exchange + correction) * (survival[:, None] * survival)
        + readings[:, :, None] * readings[:, None]
        + (detected + dark_counts * (1 - dark_counts)).diag_embed()
    )
    rows, column_indices = torch.triu_indices(mode_count, mode_count, device=columns.device)
    indices = rows * mode_count + column_indices
    return matrices.flatten(1).gather(1, indices.expand(matrices.shape[0], -1))


def _compute_exchange_terms(
    columns: Tensor, shared_mean: Tensor, overlaps: Tensor | None
) -> Tensor:
    if overlaps is None:
        return compute_squared_norm((columns * shared_mean) @ columns.mH)
    paths = columns[:, :, None] * columns.conj()[:, None] * shared_mean
    visibilities = compute_squared_norm(overlaps).to(paths.dtype)
    return ((paths @ visibilities) * paths.conj()).real.sum(-1)


def _compute_emission_moments(sources: PhotonSources, columns: Tensor) -> _EmissionMoments:
    emission = cast_like(sources.get_emission(columns, per_source=True), columns)
    shared_counts = torch.arange(emission.shape[1], device=emission.device)[:, None]
    counts = shared_counts + shared_counts.T
    mean = (emission * counts).sum((1, 2))
    pair_mean = (emission * (counts * (counts - 1))).sum((1, 2))
    shared_mean = (emission * shared_counts).sum((1, 2))
    source_counts = get_constant(sources.photon_counts, emission.device, emission.dtype)
    return _EmissionMoments(
        source_counts * mean,
        source_counts * pair_mean + source_counts * (source_counts - 1) * mean**2,
        source_counts * shared_mean,
    )


def _get_detection_probabilities(
    detector_array: DetectorArray, columns: Tensor
) -> tuple[Tensor, Tensor]:
    """Return each mode's probabilities of detecting a photon, and of a dark count."""
    survival = detector_array.get_survival_probabilities(select_float64_device(columns))
    return cast_like(survival, columns), detector_array.dark_counts.like(columns)
