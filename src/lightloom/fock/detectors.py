"""Detectors, and their effect on a distribution of photon counts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lightloom import _checks
from lightloom.backends.devices import CPU, DeviceConstant, select_float64_device
from lightloom.backends.fock_index import IntArray
from lightloom.fock.bounds import CountBound, ReadingRanges
from lightloom.fock.noise import Noise
from lightloom.fock.resources import check_allocation
from lightloom.fock.tables import ColumnScatterAdd, SparseProduct, cast_like, find_unique_rows


@dataclass(frozen=True, kw_only=True)
class Detector:
    """Describe the detector on one mode. The default resolves photon numbers perfectly.

    Args:
        wires: The number of threshold detectors over which the photons are spread uniformly. The
            reading is the number that are hit. None resolves every photon.
        max_count: The reading at which the detector saturates, or None for no limit.
        efficiency: The probability that a photon is detected.
        dark_count: The probability that one spurious photon is added in a run.

    Raises:
        TypeError: If a value is not a constant. To train a loss, use `Noise.transmittance`.
        ValueError: If `wires` or `max_count` is below 1, or a probability is outside [0, 1].

    Example:
        >>> detector = ll.Detector(efficiency=0.75)
        >>> ll.PhotonicLayer(ll.Circuit(1), [1], detectors=detector)().tolist()
        [0.75, 0.25]
    """

    wires: int | None = None
    max_count: int | None = None
    efficiency: float = 1.0
    dark_count: float = 0.0

    def __post_init__(self) -> None:
        for name in ("wires", "max_count"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, _checks.check_integer(name, getattr(self, name), 1))
        for name in ("efficiency", "dark_count"):
            object.__setattr__(self, name, _checks.check_range(name, getattr(self, name), 0, 1))

    @classmethod
    def threshold(cls, *, efficiency: float = 1.0, dark_count: float = 0.0) -> "Detector":
        """Create a detector that reads 1 for any number of photons, and 0 for none.

        Args:
            efficiency: The probability that a photon is detected.
            dark_count: The probability that one spurious photon is added in a run.

        Returns:
            A detector with one wire.

        Example:
            >>> ll.Detector.threshold().wires
            1
        """
        return cls(wires=1, efficiency=efficiency, dark_count=dark_count)

    @classmethod
    def ppnr(
        cls,
        wires: int,
        max_count: int | None = None,
        *,
        efficiency: float = 1.0,
        dark_count: float = 0.0,
    ) -> "Detector":
        """Create a pseudo-photon-number-resolving detector.

        Args:
            wires: The number of threshold detectors over which the photons are spread uniformly.
            max_count: The reading at which the detector saturates, or None for `wires`.
            efficiency: The probability that a photon is detected.
            dark_count: The probability that one spurious photon is added in a run.

        Returns:
            A detector that reads the number of wires that are hit.

        Example:
            >>> ll.PhotonicLayer(ll.Circuit(1), [2], detectors=ll.Detector.ppnr(4))().tolist()
            [0.75, 0.25]
        """
        return cls(wires=wires, max_count=max_count, efficiency=efficiency, dark_count=dark_count)

    @property
    def is_number_resolving(self) -> bool:
        return self.wires is None and self.max_count is None

    @property
    def is_exact(self) -> bool:
        """Whether the reading always equals the number of detected photons."""
        return self.is_number_resolving and not self.dark_count

    def get_max_reading(self, photon_count: int) -> int:
        """Return the highest reading that `photon_count` photons can give.

        Args:
            photon_count: The number of photons that arrive.

        Returns:
            The reading, with a dark count if the detector has any.
        """
        max_count = photon_count + (self.dark_count > 0)
        return min(max_count, self.wires or max_count, self.max_count or max_count)

    def compute_response_matrix(self, photon_count: int) -> Tensor:
        """Compute the distribution of the reading for each number of detected photons.

        Args:
            photon_count: The highest number of detected photons.

        Returns:
            The probability [n, k] that n detected photons read as k, in float64, shaped
            (photon_count + 1, photon_count + 2). It does not include `efficiency`.
        """
        size = photon_count + 2
        check_allocation(32 * size**2, CPU, f"A detector's response to {photon_count:,} photons")
        unchanged = compute_unchanged_probabilities(self, size)
        matrix = np.zeros((size, size))
        matrix[0, 0] = 1
        for count in range(1, size):
            previous = matrix[count - 1]
            matrix[count] = previous * unchanged + np.roll(previous * (1 - unchanged), 1)
        return torch.from_numpy((1 - self.dark_count) * matrix[:-1] + self.dark_count * matrix[1:])


def compute_unchanged_probabilities(detector: Detector, size: int) -> np.ndarray:
    """Return the probability that one more photon keeps each reading below `size` unchanged."""
    wires = detector.wires
    unchanged = np.minimum(np.arange(size) / wires, 1) if wires else np.zeros(size)
    unchanged[detector.max_count or size :] = 1
    return unchanged


class DetectorArray:
    """The loss and the detector of each column of a table of outcomes. Column i is `modes[i]`.

    With `includes_brightness`, the brightness counts as loss. It must be equal for all sources.
    """

    def __init__(
        self,
        detectors: Sequence[Detector],
        noise: Noise,
        modes: Sequence[int],
        *,
        includes_brightness: bool = False,
    ) -> None:
        self._loss_fields = ["transmittance"] + ["brightness"] * includes_brightness
        self.detectors = [detectors[mode] for mode in modes]
        self.is_exact = all(detector.is_exact for detector in self.detectors)
        self.is_constant = not noise.has_tensor(*self._loss_fields)
        self.dark_counts = DeviceConstant(np.array([item.dark_count for item in self.detectors]))
        self._noise = noise
        self._modes = list(modes)
        efficiencies = torch.from_numpy(np.array([item.efficiency for item in self.detectors]))
        self._efficiencies = DeviceConstant(efficiencies)
        survival = self._compute_survival(CPU, generic=True)
        self.generic_survival = DeviceConstant(survival)
        self.is_lossy = bool((survival < 1).any())

    def get_survival_probabilities(self, device: torch.device = CPU) -> Tensor:
        """Return for each column the probability that a photon is detected, in float64."""
        if self.is_constant:
            return self.generic_survival.on(device)
        return self._compute_survival(device, generic=False)

    def _compute_survival(self, device: torch.device, *, generic: bool) -> Tensor:
        survival = self._efficiencies.on(device)
        for name in self._loss_fields:
            survival = survival * self._noise.get_values(name, self._modes, device, generic=generic)
        return survival


class DetectorResponses:
    """The probability [column, n, k] that n arriving photons read as k, up to `photon_count`.

    Attributes:
        support: Where that probability can be positive.
    """

    def __init__(
        self, detector_array: DetectorArray, photon_count: int, *, include_loss: bool
    ) -> None:
        detectors = detector_array.detectors
        byte_count = 48 * len(detectors) * (photon_count + 2) ** 2
        check_allocation(byte_count, CPU, f"The detectors' responses to {photon_count:,} photons")
        matrices = {item: item.compute_response_matrix(photon_count) for item in set(detectors)}
        generic = torch.stack([matrices[detector] for detector in detectors])
        self._detector_array = detector_array
        self._lossless = DeviceConstant(generic)
        self._is_constant = True
        if include_loss and detector_array.is_lossy:
            counts = range(photon_count + 1)
            binomials = [[float(math.comb(total, count)) for count in counts] for total in counts]
            self._binomials = DeviceConstant(np.array(binomials))
            self._detected_counts = DeviceConstant(np.array(counts))
            self._lost_counts = DeviceConstant(np.subtract.outer(counts, counts).clip(min=0))
            self._is_constant = detector_array.is_constant
            generic = self._apply_loss(detector_array.generic_survival.on(CPU))
        self._generic = DeviceConstant(generic)
        self.support: np.ndarray = generic.numpy() > 0

    def get_probabilities(self, device: torch.device) -> Tensor:
        """Return the probabilities in float64, for the current transmittance."""
        if self._is_constant:
            return self._generic.on(device)
        return self._apply_loss(self._detector_array.get_survival_probabilities(device))

    def _apply_loss(self, survival: Tensor) -> Tensor:
        device = survival.device
        survival = survival[:, None, None]
        thinning = (
            self._binomials.on(device)
            * survival ** self._detected_counts.on(device)
            * (1 - survival) ** self._lost_counts.on(device)
        )
        return thinning @ self._lossless.on(device)


class DetectorStage:
    """Map the probabilities of `outcomes` to those of the detectors' readings.

    Columns of `outcomes` beyond those of `detector_array` are unchanged. A row is dropped as soon
    as its readings cannot satisfy `bounds`.

    Attributes:
        outcomes: The possible readings, in descending order.
    """

    def __init__(
        self,
        detector_array: DetectorArray,
        outcomes: IntArray,
        *,
        include_loss: bool,
        bounds: Sequence[CountBound] = (),
    ) -> None:
        self._responses = DetectorResponses(
            detector_array, int(outcomes.max(initial=0)), include_loss=include_loss
        )
        support = self._responses.support
        is_deterministic = (support.sum(2) == 1).all(1)
        _check_table_memory(len(outcomes), outcomes.shape[1], copy_count=1)
        table = outcomes.copy()
        self._bounds = bounds
        self._ranges = ReadingRanges.from_support(support)
        for column in np.flatnonzero(is_deterministic).tolist():
            table[:, column] = support[column].argmax(1)[table[:, column]]
            self._ranges.mark_as_read(column)
        self.outcomes, targets = find_unique_rows(table)
        self._merge = ColumnScatterAdd(targets, len(self.outcomes))
        self.workspace_size = self._merge.workspace_size
        self._product = None
        if not is_deterministic.all():
            self._product = self._build_product(np.flatnonzero(~is_deterministic).tolist())
            self.workspace_size += self._product.workspace_size

    def __call__(self, values: Tensor) -> Tensor:
        values = self._merge(values)
        if self._product is None:
            return values
        responses = self._responses.get_probabilities(select_float64_device(values)).flatten()
        factors = cast_like(responses[self._used_responses.on(responses.device)], values)
        return self._product(values, factors.expand(values.shape[0], -1))

    def _build_product(self, columns: list[int]) -> SparseProduct:
        """Return one sparse matrix for each of `columns`, and advance `outcomes` through them."""
        sizes = [len(self.outcomes)]
        matrices = []
        is_used = np.zeros(self._responses.support.size, bool)
        for column in columns:
            matrices.append(self._add_transition(column))
            sizes.append(len(self.outcomes))
            is_used[matrices[-1][1]] = True
        factor_indices = np.cumsum(is_used)
        for matrix in matrices:
            matrix[1] = factor_indices[matrix[1]]
        self._used_responses = DeviceConstant(np.flatnonzero(is_used))
        return SparseProduct(int(is_used.sum()), sizes, matrices)

    def _add_transition(self, column: int) -> IntArray:
        """Replace the counts of `column` in `outcomes` by its readings.

        Return the source, the index of the response probability and the target of each entry.
        """
        support = self._responses.support
        counts = self.outcomes[:, column]
        term_count = int(support[column].sum(1)[counts].sum())
        _check_table_memory(term_count, self.outcomes.shape[1], copy_count=4)
        sources, readings = np.nonzero(support[column][counts])
        table = self.outcomes[sources]
        table[:, column] = readings
        self._ranges.mark_as_read(column)
        for bound in self._bounds:
            if column in bound.columns:
                is_live = self._ranges.can_satisfy(bound, table)
                sources = sources[is_live]
                table = table[is_live]
        entries = np.ravel_multi_index((column, counts[sources], table[:, column]), support.shape)
        self.outcomes, targets = find_unique_rows(table)
        return np.stack([sources, entries, targets])


def _check_table_memory(row_count: int, column_count: int, *, copy_count: int) -> None:
    task = f"Reading {row_count:,} or more outcomes with these detectors"
    byte_count = 8 * copy_count * row_count * column_count
    check_allocation(byte_count, CPU, task, "Try shots= with MeanCounts().")
