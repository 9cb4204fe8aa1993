"""Quantities that take a few permanents instead of the whole Fock space.

Each class maps the occupied columns of a batch of unitaries, shaped (batch, modes, columns), to its
result. `workspace_size` counts the real numbers that a forward and backward pass hold per sample.
"""

import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from lightloom.backends.devices import CPU, DeviceConstant, select_float64_device
from lightloom.backends.fock_index import IntArray
from lightloom.backends.torch_compat import is_exporting
from lightloom.fock.detectors import DetectorArray
from lightloom.fock.permanent import permanent
from lightloom.fock.resources import check_allocation, check_workspace
from lightloom.fock.sources import PhotonSources
from lightloom.fock.tables import (
    ColumnGather,
    cast_like,
    compute_log_factorials,
    convert_to_mode_lists,
)

MAX_PERMANENT_PHOTONS = 30  # Each permanent has up to 2 ** (photons - 1) terms.


class SelectedAmplitudes:
    """The amplitudes of `outcomes` for ideal photons, as one permanent each."""

    def __init__(self, outcomes: IntArray, photon_counts: tuple[int, ...]) -> None:
        self.workspace_size = 10 * len(outcomes) * sum(photon_counts) * len(photon_counts)
        self._photon_counts = photon_counts
        self._rows = DeviceConstant(convert_to_mode_lists(outcomes))
        input_logs = compute_log_factorials(np.array([photon_counts]))
        self._norms = DeviceConstant(np.exp(-(compute_log_factorials(outcomes) + input_logs) / 2))

    def __call__(self, columns: Tensor) -> Tensor:
        check_workspace(columns, self.workspace_size, "The permanents of the outcomes")
        submatrices = columns[:, self._rows.on(columns.device)]
        permanents = permanent(submatrices, columns=self._photon_counts)
        return permanents * self._norms.like(columns)


class BinProbabilities:
    """The probability of each row of `outcomes`, which holds the total count of each bin.

    `bins[j, i]` is 1 if mode j is in bin i. The characteristic function of the totals is one
    permanent at each point of a grid, and an inverse FFT turns it into probabilities.
    """

    def __init__(
        self,
        sources: PhotonSources,
        detector_array: DetectorArray,
        bins: IntArray,
        outcomes: IntArray,
    ) -> None:
        mode_count, bin_count = bins.shape
        side = sources.max_photon_count + 1
        self._sources = sources
        self._detector_array = detector_array
        self._outcome_count = len(outcomes)
        self._shape = [side] * bin_count
        # The other half of the grid holds the complex conjugates.
        self._half_shape = [*self._shape[:-1], side // 2 + 1]
        point_count = math.prod(self._half_shape)
        column_count = len(sources.photon_counts)
        task = f"The {point_count:,} permanents for {len(outcomes):,} outcomes of one sample"
        byte_count = 64 * point_count * (column_count**2 + mode_count)
        check_allocation(byte_count, CPU, task, "Use fewer bins, or shots=.")
        # The intermediates are double precision, which counts twice beside float32 columns.
        matrix_size = column_count * sum(sources.photon_counts)
        self.workspace_size = 24 * point_count * (matrix_size + 1) + 16 * mode_count * matrix_size

        points = np.indices(self._half_shape).reshape(bin_count, -1).T
        self._phase_offsets = DeviceConstant(np.exp(-2j * np.pi * (points @ bins.T / side)) - 1)
        self._gather = ColumnGather(np.ravel_multi_index(tuple(outcomes.T), self._shape))

    def __call__(self, columns: Tensor) -> Tensor:
        check_workspace(columns, self.workspace_size, "The permanents of the bins")
        counts = self._sources.photon_counts
        survival = self._detector_array.get_survival_probabilities(columns.device)
        points = 1 + survival * self._phase_offsets.on(columns.device)
        matrices = self._sources.compute_generating_matrices(columns.to(torch.complex128), points)
        characteristic = permanent(matrices, counts, counts) / _multiply_factorials(counts)
        # The FFT refuses an empty batch. An export must not specialise on the batch size.
        if not is_exporting() and columns.shape[0] == 0:
            probabilities = characteristic.real[:, :1].expand(0, self._outcome_count)
        else:
            table = torch.fft.irfftn(characteristic.unflatten(1, self._half_shape), self._shape)
            # Cancellation can leave a zero slightly negative.
            probabilities = self._gather((table - table.detach().clamp(max=0)).flatten(1))
        return probabilities.to(columns.real.dtype)


class VacuumHeraldedMeans:
    """The mean counts over the runs that detect no photon in the modes where `is_herald` is True.

    A call returns the sums over those runs, not yet divided by their probability, and that
    probability.
    """

    def __init__(
        self, sources: PhotonSources, detector_array: DetectorArray, is_herald: np.ndarray
    ) -> None:
        self._sources = sources
        self._detector_array = detector_array
        self._is_herald = DeviceConstant(is_herald)
        photon_columns = np.repeat(np.arange(len(sources.photon_counts)), sources.photon_counts)
        photon_count = len(photon_columns)
        minor_columns = [np.delete(photon_columns, photon) for photon in range(photon_count)]
        self._photon_columns = DeviceConstant(photon_columns)
        self._minor_columns = DeviceConstant(np.array(minor_columns))
        self.workspace_size = 6 * photon_count**4 + 10 * len(is_herald) * photon_count**2

    def __call__(self, columns: Tensor) -> tuple[Tensor, Tensor]:
        check_workspace(columns, self.workspace_size, "The permanents of the heralded means")
        sources = self._sources
        photons = self._photon_columns.on(columns.device)
        others = self._minor_columns.on(columns.device)
        survival = self._detector_array.get_survival_probabilities(select_float64_device(columns))
        undetected = cast_like(1 - survival * self._is_herald.on(survival.device), columns)
        matrix = sources.compute_generating_matrices(columns, undetected[None])[:, 0]
        # The derivative of a permanent by an entry is the permanent without its row and column.
        minors = permanent(matrix[:, others[:, None, :, None], others[None, :, None, :]])
        minors = minors / _multiply_factorials(sources.photon_counts)
        success = (matrix[:, 0, photons] * minors[:, 0]).sum(1).real
        derivatives = minors * sources.compute_pair_weights(columns)[photons[:, None], photons]
        photon_columns = columns[..., photons]
        sums = ((photon_columns.conj() @ derivatives) * photon_columns).sum(2).real
        return sums * cast_like(survival, columns), success


def _multiply_factorials(counts: Iterable[int]) -> float:
    return float(math.prod(map(math.factorial, counts)))
