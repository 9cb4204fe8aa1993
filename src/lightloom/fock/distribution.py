"""Exact distributions over enumerated outcomes: a source followed by a list of stages."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from lightloom.backends.devices import CPU, DeviceConstant
from lightloom.backends.fock_index import FockIndex, IntArray
from lightloom.backends.measurement import SLOSMeasurement
from lightloom.backends.reference import normalise_amplitudes
from lightloom.fock.basis import fock_states
from lightloom.fock.bounds import CountBound
from lightloom.fock.columns import LayerInputs, UnitaryColumns, unflatten_complex
from lightloom.fock.detectors import DetectorArray, DetectorStage
from lightloom.fock.interference import PartialInterference
from lightloom.fock.resources import check_allocation, check_workspace
from lightloom.fock.sources import PhotonSources
from lightloom.fock.superposition import build_superposition_expansion
from lightloom.fock.tables import ColumnGather, ColumnScatterAdd, enumerate_states, find_unique_rows


class Source(Protocol):
    """Computes the probabilities or amplitudes of some outcomes, shaped (batch, outcome_count)."""

    outcome_count: int
    workspace_size: int

    def get_outcomes(self) -> IntArray:
        """Return the counts that each column stands for. They may be built on demand."""

    def __call__(self, inputs: LayerInputs) -> Tensor: ...


class Stage(Protocol):
    """Maps the values of one table of outcomes to those of another."""

    workspace_size: int

    def __call__(self, values: Tensor) -> Tensor: ...


class OutcomeDistribution:
    """The values of `source`, passed through each of `stages` in turn.

    Attributes:
        outcome_count: The number of columns that `evaluate` returns.
        workspace_size: The real numbers that a forward and backward pass hold for each sample.
        typical_success: The sum of the probabilities for a random circuit, or 1 if it is unknown.
    """

    typical_success = 1.0

    def __init__(
        self, source: Source, stages: tuple[Stage, ...] = (), outcomes: IntArray | None = None
    ) -> None:
        self.source = source
        self.stages = stages
        self.outcome_count = source.outcome_count if outcomes is None else len(outcomes)
        self.workspace_size = source.workspace_size + sum(stage.workspace_size for stage in stages)
        self._outcomes = outcomes

    def get_outcomes(self) -> IntArray:
        """Return the counts that each column stands for, shaped (outcome_count, columns)."""
        return self.source.get_outcomes() if self._outcomes is None else self._outcomes

    def evaluate(self, inputs: LayerInputs) -> Tensor:
        """Return the probabilities or amplitudes, shaped (batch, outcome_count)."""
        if not self.stages:
            return self.source(inputs)
        check_workspace(inputs.features, self.workspace_size, "The distribution of outcomes")
        values = self.source(inputs)
        for stage in self.stages:
            values = stage(values)
        return values

    def with_stage(self, stage: Stage, outcomes: IntArray) -> "OutcomeDistribution":
        """Return a copy that ends in `stage`, whose columns stand for `outcomes`."""
        return OutcomeDistribution(self.source, (*self.stages, stage), outcomes)

    def with_detectors(
        self,
        detector_array: DetectorArray,
        *,
        include_loss: bool,
        bounds: Sequence[CountBound] = (),
    ) -> "OutcomeDistribution":
        """Return the distribution of the readings. Those that violate `bounds` may be omitted."""
        if detector_array.is_exact and not (include_loss and detector_array.is_lossy):
            return self
        stage = DetectorStage(
            detector_array, self.get_outcomes(), include_loss=include_loss, bounds=bounds
        )
        return self.with_stage(stage, stage.outcomes)

    def select_outcomes(self, mask: np.ndarray, columns: Sequence[int]) -> "OutcomeDistribution":
        """Return the outcomes where `mask` is True, each reduced to its counts in `columns`."""
        indices = np.flatnonzero(mask)
        outcomes = self.get_outcomes()
        task = f"Selecting {len(indices):,} outcomes"
        check_allocation(8 * len(indices) * len(columns), CPU, task)
        selected = outcomes[indices[:, None], np.array(columns, np.int64)]
        if len(indices) == len(outcomes):
            return OutcomeDistribution(self.source, self.stages, selected)
        return self.with_stage(ColumnGather(indices), selected)


class SLOSSource:
    """Indistinguishable photons in a Fock state, by strong linear optical simulation (SLOS)."""

    def __init__(self, columns: UnitaryColumns, measurement: SLOSMeasurement) -> None:
        self._measurement = measurement
        self._measure = columns.fuse_measurement(measurement)
        self._returns_amplitudes = measurement.amplitudes
        self.outcome_count = measurement.outcome_count
        self.workspace_size = self._measure.workspace_size

    def get_outcomes(self) -> IntArray:
        measurement = self._measurement
        states = fock_states(
            measurement.mode_count, measurement.degree, collision_free=measurement.collision_free
        )
        return states.numpy()

    def __call__(self, inputs: LayerInputs) -> Tensor:
        values = self._measure(inputs)
        return unflatten_complex(values, self.outcome_count) if self._returns_amplitudes else values


class NoisySource:
    """Photons from noisy sources, after loss but before the detectors' other imperfections.

    Detector i of `detector_array` reads row `rows[i]` of the columns, or row i if `rows` is None.
    """

    def __init__(
        self,
        columns: UnitaryColumns,
        sources: PhotonSources,
        detector_array: DetectorArray,
        rows: IntArray | None = None,
    ) -> None:
        self._columns = columns
        self._rows = None if rows is None else DeviceConstant(rows)
        self._mode_count = len(detector_array.detectors)
        self._photon_count = sources.max_photon_count
        self._can_lose_photons = detector_array.is_lossy or sources.has_random_photon_count
        bins = np.eye(self._mode_count, dtype=np.int64)
        self._interference = PartialInterference(
            sources, detector_array, bins, self._can_lose_photons
        )
        fock_index = FockIndex(self._mode_count + self._can_lose_photons)
        self.outcome_count = fock_index.count_states(self._photon_count)
        self.workspace_size = columns.workspace_size + self._interference.workspace_size

    def get_outcomes(self) -> IntArray:
        return enumerate_states(
            self._mode_count, self._photon_count, or_fewer=self._can_lose_photons
        )

    def __call__(self, inputs: LayerInputs) -> Tensor:
        columns = self._columns(inputs)
        if self._rows is not None:
            columns = columns[:, self._rows.on(columns.device)]
        return self._interference(columns)


class SuperpositionSource:
    """The terms of a superposition that hold `photon_count` photons.

    `terms` has the photon counts of every term of the superposition, in each of the columns.
    """

    def __init__(
        self, columns: UnitaryColumns, terms: IntArray, photon_count: int, *, amplitudes: bool
    ) -> None:
        self._mode_count = columns.mode_count
        self._photon_count = photon_count
        self._returns_amplitudes = amplitudes
        indices = np.flatnonzero(terms.sum(1) == photon_count)
        # The probabilities of all terms sum to the squared norm, so the kernel can normalise them.
        self._kernel_normalises = len(indices) == len(terms) and not amplitudes
        expansion = build_superposition_expansion(
            terms[indices],
            self._mode_count,
            amplitudes=amplitudes,
            normalised=self._kernel_normalises,
        )
        self._gather_terms = ColumnGather(indices)
        self._measure = columns.fuse_measurement(expansion)
        self.outcome_count = expansion.outcome_count
        self.workspace_size = self._measure.workspace_size
        if not self._kernel_normalises:
            self.workspace_size += 16 * len(terms)

    def get_outcomes(self) -> IntArray:
        return enumerate_states(self._mode_count, self._photon_count)

    def __call__(self, inputs: LayerInputs) -> Tensor:
        if self._kernel_normalises:
            return self._measure(inputs)
        assert inputs.amplitudes is not None
        check_workspace(inputs.features, self.workspace_size, "Evolving a superposition")
        amplitudes = self._gather_terms(normalise_amplitudes(inputs.amplitudes)[0])
        values = self._measure(
            LayerInputs(inputs.features, inputs.weights, amplitudes, inputs.blocks)
        )
        return unflatten_complex(values, self.outcome_count) if self._returns_amplitudes else values


class ConcatenatedSource:
    """The columns of several distributions side by side. Their outcomes may repeat."""

    def __init__(self, parts: Sequence[OutcomeDistribution]) -> None:
        self.parts = tuple(parts)
        self.outcome_count = sum(part.outcome_count for part in parts)
        self.workspace_size = 4 * self.outcome_count + sum(part.workspace_size for part in parts)

    def get_outcomes(self) -> IntArray:
        tables = [part.get_outcomes() for part in self.parts]
        task = f"Merging {self.outcome_count:,} outcomes"
        check_allocation(8 * self.outcome_count * tables[0].shape[1], CPU, task)
        return np.concatenate(tables)

    def __call__(self, inputs: LayerInputs) -> Tensor:
        return torch.cat([part.evaluate(inputs) for part in self.parts], 1)


def merge_equal_outcomes(source: Source) -> OutcomeDistribution:
    """Return the unique outcomes of `source` in descending order, with their values summed."""
    outcomes, indices = find_unique_rows(source.get_outcomes())
    return OutcomeDistribution(source, (ColumnScatterAdd(indices, len(outcomes)),), outcomes)


def build_slos_distribution(
    columns: UnitaryColumns, measurement: SLOSMeasurement
) -> OutcomeDistribution:
    """Return the distribution of a Fock state of indistinguishable photons."""
    return OutcomeDistribution(SLOSSource(columns, measurement))


def build_superposition_distribution(
    columns: UnitaryColumns, terms: IntArray, *, amplitudes: bool
) -> OutcomeDistribution:
    """Return the distribution of a superposition. Different photon numbers never interfere."""
    sectors = [
        OutcomeDistribution(SuperpositionSource(columns, terms, count, amplitudes=amplitudes))
        for count in np.unique(terms.sum(1)).tolist()
    ]
    return merge_sectors(sectors)


def merge_sectors(sectors: Sequence[OutcomeDistribution]) -> OutcomeDistribution:
    """Return one distribution from those of different photon numbers."""
    return sectors[0] if len(sectors) == 1 else merge_equal_outcomes(ConcatenatedSource(sectors))
