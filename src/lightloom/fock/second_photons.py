"""Distinguishable second photons (g2), added to the detectors' readings one source at a time.

Such a photon interferes with no other, and a detector's reading is a Markov chain in the photons
that reach it. So the first photons are simulated and detected alone, and each source then applies
one stochastic matrix to the readings. No Fock state of more than the first photons is enumerated.

A source that emits nothing has no second photon. If brightness is below 1, the table of readings
therefore has one more column for each input mode, which counts its sources that emitted nothing.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lightloom.backends.devices import CPU, DeviceConstant, select_float64_device
from lightloom.backends.fock_index import IntArray
from lightloom.backends.measurement import SLOSMeasurement
from lightloom.backends.program import Program
from lightloom.backends.simulation import simulation
from lightloom.fock.bounds import CountBound
from lightloom.fock.columns import LayerInputs, UnitaryColumns, flatten_complex
from lightloom.fock.detectors import DetectorArray, DetectorStage, compute_unchanged_probabilities
from lightloom.fock.interference import PartialInterference
from lightloom.fock.resources import check_allocation, check_workspace
from lightloom.fock.selection import Selection
from lightloom.fock.sources import PhotonSources
from lightloom.fock.tables import SparseProduct, cast_like, enumerate_states, find_unique_rows

_WORD_BITS = 30  # `find_unique_rows` sorts two such words as one integer.
_PLANNING_BYTES_PER_ENTRY = 128


class SecondPhotonSource:
    """The detectors' readings for `sources` with a distinguishable g2.

    Only the readings that `selection` accepts are computed, or all if it is None.
    """

    def __init__(
        self,
        columns: UnitaryColumns,
        sources: PhotonSources,
        detector_array: DetectorArray,
        selection: Selection | None,
    ) -> None:
        self._columns = columns
        self._sources = sources
        self._detector_array = detector_array
        self._first_photons = _FirstPhotons(sources.without_second_photons(), detector_array)
        readings = self._first_photons.outcomes
        self._detect = None
        if not detector_array.is_exact:
            self._detect = DetectorStage(detector_array, readings, include_loss=False)
            readings = self._detect.outcomes

        bounds = selection.bounds if selection else ()
        planner = _ChainPlanner(readings, detector_array, sources.photon_counts, bounds)
        sizes, matrices = planner.build_matrices()
        self._outcomes = np.ascontiguousarray(planner.table[:, : columns.mode_count])
        if selection and len(self._outcomes):
            is_accepted = selection.accepts(self._outcomes)
            self._outcomes = self._outcomes[is_accepted]
            _remove_unused_entries(sizes, matrices, is_accepted)
        factor_count = len(sources.photon_counts) * planner.routing.shape[1]
        self._product = SparseProduct(factor_count, sizes, matrices)
        self._routing = DeviceConstant(planner.routing)
        self._no_photon = DeviceConstant(np.arange(planner.routing.shape[1]) == 0)
        self.outcome_count = len(self._outcomes)
        self.workspace_size = columns.workspace_size + self._first_photons.workspace_size
        self.workspace_size += self._product.workspace_size
        self.workspace_size += self._detect.workspace_size if self._detect else 0

    def get_outcomes(self) -> IntArray:
        return self._outcomes

    def __call__(self, inputs: LayerInputs) -> Tensor:
        check_workspace(inputs.features, self.workspace_size, "The distribution of noisy photons")
        columns = self._columns(inputs)
        values = self._first_photons(columns)
        if self._detect is not None:
            values = self._detect(values)
        return self._product(values, self._compute_factors(columns))

    def _compute_factors(self, columns: Tensor) -> Tensor:
        """Return the probability of each event of `_ChainPlanner.routing`, for each column."""
        no_photon = self._no_photon.like(columns)
        routing = self._routing.like(columns)
        if self._detector_array.is_lossy:
            device = select_float64_device(columns)
            survival = self._detector_array.get_survival_probabilities(device)[:, None]
            routing = cast_like(survival, columns) * routing
            routing = routing + cast_like(1 - survival, columns) * no_photon
        second = self._sources.get_second_photon_probabilities(columns)[:, None]
        events = torch.view_as_real(columns.resolve_conj()).square().sum(3).mT @ routing
        absent = cast_like(1 - second, columns) * no_photon
        return torch.addcmul(absent, cast_like(second, columns), events).flatten(1)


class _FirstPhotons:
    """Map columns to the probabilities of `outcomes`: the first photons' counts after loss.

    Like the table of all photons, `outcomes` has every total up to the number of sources.
    """

    def __init__(self, sources: PhotonSources, detector_array: DetectorArray) -> None:
        mode_count = len(detector_array.detectors)
        column_count = len(sources.photon_counts)
        photon_count = sources.max_photon_count
        self._interference = None
        if sources.is_ideal and not detector_array.is_lossy:
            measurement = SLOSMeasurement(mode_count, sources.photon_counts)
            program = Program.from_input_columns(mode_count, column_count)
            self._slos = simulation(program, measurement)
            fewer = enumerate_states(mode_count, photon_count - 1, or_fewer=True)
            self._padding = (0, len(fewer))
            self.outcomes = np.concatenate([enumerate_states(mode_count, photon_count), fewer])
            self.workspace_size = 4 * len(self.outcomes)
            return
        counts_vacancies = sources.has_random_photon_count
        bins = np.eye(mode_count, mode_count + counts_vacancies * column_count, dtype=np.int64)
        self._interference = PartialInterference(
            sources, detector_array, bins, lossy=True, counts_vacancies=counts_vacancies
        )
        self.outcomes = enumerate_states(bins.shape[1], photon_count, or_fewer=True)
        self.workspace_size = self._interference.workspace_size

    def __call__(self, columns: Tensor) -> Tensor:
        if self._interference is not None:
            return self._interference(columns)
        rows = flatten_complex(columns)
        return torch.nn.functional.pad(self._slos(rows, rows.new_empty(0)), self._padding)


class _ChainPlanner:
    """Build the matrix of each source, and the table of readings after it.

    Attributes:
        table: The current readings, followed by the vacancy counts if there are any.
        routing: The probability [mode, event] of an event, given a photon that is detected in the
            mode. Event 0 is that no photon is detected. Each other event raises or keeps one
            mode's reading, and serves every reading for which it has that probability.
    """

    def __init__(
        self,
        table: IntArray,
        detector_array: DetectorArray,
        source_counts: Sequence[int],
        bounds: Sequence[CountBound],
    ) -> None:
        self.table = table
        self._source_counts = source_counts
        self._bounds = bounds
        self._mode_count = len(detector_array.detectors)
        maxima = table.max(0)
        events: dict[tuple[int, float], int] = {}
        # For each mode, the event [is raised, reading], or 0 where its probability is 0.
        self._events = []
        for mode, detector in enumerate(detector_array.detectors):
            maxima[mode] = detector.get_max_reading(maxima[mode] + sum(source_counts))
            unchanged = compute_unchanged_probabilities(detector, maxima[mode] + 1)
            indices = [
                events.setdefault((mode, probability), len(events) + 1) if probability else 0
                for probability in np.concatenate([unchanged, 1 - unchanged]).tolist()
            ]
            self._events.append(np.reshape(indices, (2, -1)))
        self.routing = np.zeros((self._mode_count, len(events) + 1))
        for (mode, probability), event in events.items():
            self.routing[mode, event] = probability
        self._packing = _RowPacking(maxima)

    def build_matrices(self) -> tuple[list[int], list[IntArray]]:
        """Return the sizes and the matrices of a `SparseProduct`."""
        sizes = [len(self.table)]
        matrices = []
        pending_counts = np.array(self._source_counts)
        for column in np.repeat(np.arange(len(pending_counts)), pending_counts).tolist():
            pending_counts[column] -= 1
            matrices.append(self._add_source(column, pending_counts))
            sizes.append(len(self.table))
        return sizes, matrices

    def _add_source(self, column: int, pending_counts: IntArray) -> IntArray:
        """Advance `table` by one source of `column`, and return the entries of its matrix."""
        table = self.table
        entry_count = len(table) * (self._mode_count + 1)
        byte_count = entry_count * (_PLANNING_BYTES_PER_ENTRY + 32 * self._packing.word_count)
        self._check_memory(byte_count, len(table))
        keys = self._packing.pack(table)
        first_factor = 1 + column * self.routing.shape[1]
        # Each group of entries has its sources, their factors, and the keys of their targets.
        groups = []
        emitting = np.arange(len(table))
        if table.shape[1] > self._mode_count:
            vacancy_column = self._mode_count + column
            vacant = np.flatnonzero(table[:, vacancy_column])
            emitting = np.flatnonzero(table[:, vacancy_column] == 0)
            target_keys = keys[vacant] - self._packing.units[vacancy_column]
            groups.append((vacant, np.full(len(vacant), SparseProduct.UNIT_FACTOR), target_keys))
        groups.append((emitting, np.full(len(emitting), first_factor), keys[emitting]))
        for mode, events_by_reading in enumerate(self._events):
            readings = table[emitting, mode]
            for increment, events in enumerate(events_by_reading[:, readings]):
                sources = emitting[events > 0]
                target_keys = keys[sources] + increment * self._packing.units[mode]
                groups.append((sources, first_factor + events[events > 0], target_keys))

        sources, factors, target_keys = map(np.concatenate, zip(*groups, strict=True))
        keys, targets = find_unique_rows(target_keys)
        self._check_memory(24 * len(keys) * table.shape[1], len(keys))
        table = self._packing.unpack(keys)
        is_live = self._find_live_rows(table, pending_counts)
        self.table = table[is_live]
        return _select_targets(np.stack([sources, factors, targets]), is_live)

    def _find_live_rows(self, table: IntArray, pending_counts: IntArray) -> np.ndarray:
        """Return which rows the pending sources can still turn into an accepted reading."""
        vacancies = table[:, self._mode_count :]
        is_live: np.ndarray = (vacancies <= pending_counts[: vacancies.shape[1]]).all(1)
        photon_counts = pending_counts.sum() - vacancies.sum(1)
        for bound in self._bounds:
            totals = table[:, bound.columns].sum(1)
            is_live &= (totals <= bound.maximum) & (totals + photon_counts >= bound.minimum)
        return is_live

    def _check_memory(self, byte_count: int, row_count: int) -> None:
        task = f"Adding second photons to {row_count:,} or more outcomes"
        check_allocation(byte_count, CPU, task, "Try shots= with MeanCounts().")


def _select_targets(matrix: IntArray, is_kept: np.ndarray) -> IntArray:
    """Return the entries of the targets where `is_kept` is True, with those renumbered."""
    entries = matrix.compress(is_kept[matrix[2]], 1)
    entries[2] = (np.cumsum(is_kept) - 1)[entries[2]]
    return entries


def _remove_unused_entries(sizes: list[int], matrices: list[IntArray], is_kept: np.ndarray) -> None:
    """Reduce a chain in place to what its results need where `is_kept` is True."""
    for index in reversed(range(len(matrices))):
        matrices[index] = _select_targets(matrices[index], is_kept)
        sizes[index + 1] = int(is_kept.sum())
        if index:
            sources = matrices[index][0]
            is_kept = np.bincount(sources, minlength=sizes[index]) > 0
            sources[:] = (np.cumsum(is_kept) - 1)[sources]


class _RowPacking:
    """Packs rows of counts up to `maxima` into a few words, which sort as the rows do.

    Attributes:
        units: For each column, the words of a row with a single count there.
    """

    def __init__(self, maxima: IntArray) -> None:
        fields = []
        word = 0
        shift = _WORD_BITS
        for maximum in maxima.tolist():
            width = maximum.bit_length()
            if width > shift:
                word += 1
                shift = _WORD_BITS
            shift -= width
            fields.append((word, shift, (1 << width) - 1))
        self.word_count = word + 1
        self._words, self._shifts, self._masks = np.array(fields).T
        self.units = (self._words[:, None] == np.arange(self.word_count)) << self._shifts[:, None]

    def pack(self, table: IntArray) -> IntArray:
        return np.asarray(table @ self.units)

    def unpack(self, keys: IntArray) -> IntArray:
        return np.asarray((keys[:, self._words] >> self._shifts) & self._masks)
