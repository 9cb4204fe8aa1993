"""A circuit with its input state, noise, detectors and post-selection."""

from collections.abc import Mapping, Sequence
from copy import copy
from functools import cached_property
from typing import Any

import numpy as np

from lightloom import _checks
from lightloom.backends.devices import CPU
from lightloom.backends.fock_index import FockIndex
from lightloom.backends.measurement import SLOSMeasurement
from lightloom.backends.simulation import MAX_PHOTONS, check_state_space_memory
from lightloom.fock.basis import check_state, find_occupied_modes
from lightloom.fock.bounds import BoundedStates, CountBound, ReadingRanges
from lightloom.fock.columns import UnitaryColumns
from lightloom.fock.detectors import Detector, DetectorArray, DetectorResponses
from lightloom.fock.distribution import (
    NoisySource,
    OutcomeDistribution,
    build_slos_distribution,
    build_superposition_distribution,
    merge_sectors,
)
from lightloom.fock.feedforward.branching import build_branching_distribution
from lightloom.fock.feedforward.deferred import build_deferred_distribution
from lightloom.fock.generating import MAX_PERMANENT_PHOTONS
from lightloom.fock.noise import Noise
from lightloom.fock.second_photons import SecondPhotonSource
from lightloom.fock.selected import SelectedSource
from lightloom.fock.selection import Rule, Selection
from lightloom.fock.sources import PhotonSources
from lightloom.fock.states import AmplitudeEncoding, Superposition
from lightloom.optics.analysis import count_injected_photons, propagate_occupancy
from lightloom.optics.circuit import Circuit
from lightloom.optics.gates import Detection, Injection

# Beyond these sizes, loss is cheaper as a stage after SLOS than inside `PartialInterference`.
_MAX_LOSSY_PHOTONS = 10
_MAX_LOSSY_PHOTONS_PER_MODE = 2
# Up to this many outcomes, one expansion of all photons is cheaper than `SecondPhotonSource`.
_MAX_G2_EXPANSION_STATES = 10_000
_NO_OUTCOME_MESSAGE = (
    "no outcome can pass these heralds, postselect, min_photons and readout together"
)


class Experiment:
    """The validated physical set-up of a layer. Readouts use its properties to pick an algorithm.

    The arguments are those of `PhotonicLayer`.

    Attributes:
        basis: The Fock states of the input, shaped (term_count, mode_count).
        is_superposed: Whether the input is a `Superposition` or an `AmplitudeEncoding`.
        is_adaptive: Whether the circuit measures or injects photons.
        column_modes: The mode of each column of an outcome: all modes, then recorded measurements.
        max_photon_count: The most photons that the sources can emit, injected ones included.
    """

    def __init__(
        self,
        circuit: Circuit,
        state: Any,
        noise: Noise,
        detectors: Any,
        heralds: Any,
        postselect: Any,
        min_photons: Any,
    ) -> None:
        self.circuit = circuit
        self.mode_count = circuit.modes
        self.noise = noise
        noise.check_mode_count(self.mode_count)
        self.is_superposed = isinstance(state, Superposition | AmplitudeEncoding)
        if self.is_superposed:
            self.basis = state.get_basis(self.mode_count)
        else:
            self.basis = np.array([check_state(state, self.mode_count)])
        self.is_adaptive = any(isinstance(gate, Detection | Injection) for gate in circuit.gates)
        self.detectors = _check_detectors(detectors, self.mode_count)
        self.detector_array = DetectorArray(self.detectors, noise, range(self.mode_count))
        self.column_modes = list(range(self.mode_count))
        for gate in circuit.gates:
            if isinstance(gate, Detection) and gate.record:
                self.column_modes += gate.modes
        self.selection = Selection.from_arguments(
            len(self.column_modes), heralds, postselect, min_photons
        )
        injected_count = count_injected_photons(circuit.gates) if self.is_adaptive else 0
        self._check_combinations(injected_count)
        source_count = int(self.basis.sum(1).max()) + injected_count
        self.max_photon_count = source_count * (1 + noise.affects("g2"))
        occupied_modes, photon_counts = find_occupied_modes(tuple(self.basis.max(0).tolist()))
        self.sources = PhotonSources(noise, occupied_modes, photon_counts, occupied_modes)

    @property
    def is_boson_sampling(self) -> bool:
        """Whether a Fock state meets only linear gates: `sources` and `unitary_columns` suffice."""
        return not (self.is_superposed or self.is_adaptive)

    @property
    def is_noiseless(self) -> bool:
        """Whether the sources and the detectors are ideal and nothing is lost."""
        detector_array = self.detector_array
        return self.sources.is_ideal and detector_array.is_exact and not detector_array.is_lossy

    @property
    def conserves_photon_count(self) -> bool:
        """Whether the readings always sum to the photon count of the input."""
        can_vary = self.sources.has_random_photon_count or self.detector_array.is_lossy
        return self.detector_array.is_exact and not can_vary

    @property
    def is_ideal(self) -> bool:
        """Whether this is noiseless boson sampling without post-selection."""
        return self.is_boson_sampling and self.is_noiseless and self.selection.accepts_all

    @cached_property
    def unitary_columns(self) -> UnitaryColumns:
        """The columns of the circuit's unitary that `sources` feed."""
        circuit = self.circuit
        return UnitaryColumns(circuit, circuit.gates, self.mode_count, self.sources.columns)

    def get_detector(self, column: int) -> Detector:
        """Return the detector that produces `column` of an outcome."""
        return self.detectors[self.column_modes[column]]

    def get_max_total(self, columns: Sequence[int]) -> int:
        """Return an upper bound on the sum of an outcome's counts in `columns`."""
        detectors = [self.get_detector(column) for column in columns]
        max_dark_counts = sum(detector.dark_count > 0 for detector in detectors)
        max_readings = sum(item.get_max_reading(self.max_photon_count) for item in detectors)
        return min(self.max_photon_count + max_dark_counts, max_readings)

    def get_total_range(self) -> tuple[int, int]:
        """Return bounds on the sum of an outcome's counts, without the heralds."""
        if self.is_adaptive or not self.conserves_photon_count:
            return 0, self.get_max_total(self.selection.shown)
        totals = self.basis.sum(1) - sum(self.selection.heralds.values())
        return max(int(totals.min()), 0), max(int(totals.max()), 0)

    def estimate_enumeration_cost(self) -> int:
        """Estimate the cost of the whole distribution, in outcomes of an ideal simulation."""
        if self.is_noiseless:
            return FockIndex(self.mode_count).count_states(self.max_photon_count)
        outcome_count = FockIndex(self.mode_count + 1).count_states(self.max_photon_count)
        max_dark_counts = sum(detector.dark_count > 0 for detector in self.detectors)
        return outcome_count << (self.max_photon_count // 2 + max_dark_counts)

    def estimate_selection_cost(self) -> int:
        """Estimate the cost of `build_distribution`, in outcomes of an ideal simulation."""
        full_cost = self.estimate_enumeration_cost()
        photon_count = self.max_photon_count
        if photon_count > MAX_PERMANENT_PHOTONS or not self._can_select_arrivals():
            return full_cost
        state_count = int(sum(states.count for states in self._bound_arrivals()))
        stage_count = 1 if self.is_noiseless else self.mode_count
        return min(full_cost, 2**photon_count + state_count * photon_count * stage_count)

    def with_postselection(self, rule: Rule, bounds: Sequence[CountBound] = ()) -> "Experiment":
        """Return a copy that also requires `rule`, which sees the columns `selection.shown`.

        `bounds` on those columns must hold for every outcome that `rule` accepts.
        """
        experiment = copy(self)
        experiment.selection = self.selection.with_rule(rule, bounds)
        return experiment

    def build_distribution(self, amplitudes: bool = False) -> OutcomeDistribution:
        """Enumerate the accepted outcomes. Their probabilities sum to the success probability."""
        selection = self.selection
        if selection.accepts_all:
            return self.build_unselected_distribution(amplitudes)
        if self._can_select_arrivals():
            return self._build_selected_distribution(amplitudes)
        if self._adds_second_photons():
            return self._apply_selection(self._build_second_photon_distribution(selection))
        return self._apply_selection(self.build_unselected_distribution(amplitudes))

    def build_unselected_distribution(self, amplitudes: bool = False) -> OutcomeDistribution:
        """Enumerate all outcomes, before post-selection and with the heralds' columns."""
        if self._adds_second_photons():
            return self._build_second_photon_distribution(None)
        if not self.is_adaptive:
            # Refuse before the gates are lowered, which is slow for a wide circuit.
            check_state_space_memory(FockIndex(self.mode_count), self.max_photon_count, 24)
        if amplitudes:
            return self._build_pure_distribution(amplitudes=True)
        if self.is_adaptive and not self.sources.is_ideal and self.max_photon_count:
            state = self.basis[0].tolist()
            return build_deferred_distribution(self.circuit, state, self.noise, self.detectors)
        if self._uses_partial_interference():
            source = NoisySource(self.unitary_columns, self.sources, self.detector_array)
            distribution = OutcomeDistribution(source)
            return distribution.with_detectors(self.detector_array, include_loss=False)
        distribution = self._build_pure_distribution(amplitudes=False)
        return distribution.with_detectors(self.detector_array, include_loss=True)

    def _apply_selection(self, distribution: OutcomeDistribution) -> OutcomeDistribution:
        is_accepted = self.selection.accepts(distribution.get_outcomes())
        if not is_accepted.any():
            raise ValueError(_NO_OUTCOME_MESSAGE)
        return distribution.select_outcomes(is_accepted, self.selection.shown)

    def _can_select_arrivals(self) -> bool:
        """Return whether to simulate only the Fock states that can give an accepted reading."""
        if self.is_adaptive or self.selection.accepts_all:
            return False
        if not 0 < self.max_photon_count <= MAX_PHOTONS:
            return False
        if not (self.sources.is_ideal or self.sources.has_only_uniform_brightness):
            return False
        if not self._uses_partial_interference():
            return True
        # With loss only a minimum excludes states. `NoisySource` has columns for opaque modes too.
        has_minimum = any(bound.minimum for bound in self.selection.bounds)
        return has_minimum and bool(self._arrival_detectors.generic_survival.on(CPU).all())

    @cached_property
    def _arrival_detectors(self) -> DetectorArray:
        """The detectors with all loss, including the photons that the sources fail to emit."""
        modes = range(self.mode_count)
        return DetectorArray(self.detectors, self.noise, modes, includes_brightness=True)

    def _bound_arrivals(self) -> list[BoundedStates]:
        """Return, for each photon count of the input, the states that can reach the bounds."""
        max_count = self.max_photon_count
        if self.is_noiseless:
            ranges = ReadingRanges.from_exact_detectors(self.mode_count, max_count)
        else:
            responses = DetectorResponses(self._arrival_detectors, max_count, include_loss=True)
            ranges = ReadingRanges.from_support(responses.support)
        photon_counts = np.unique(self.basis.sum(1)).tolist()
        return [BoundedStates(count, self.selection.bounds, ranges) for count in photon_counts]

    def _build_selected_distribution(self, amplitudes: bool) -> OutcomeDistribution:
        selection = self.selection
        sectors = []
        typical_success = 0.0
        for states in self._bound_arrivals():
            table = states.enumerate()
            if self.is_noiseless and selection.rules and len(table):
                table = table[selection.accepts(table)]
            if not len(table):
                continue
            terms = self.basis[:, self.sources.columns]
            source = SelectedSource(
                self.unitary_columns,
                terms,
                table,
                is_superposed=self.is_superposed,
                amplitudes=amplitudes,
            )
            sectors.append(OutcomeDistribution(source))
            # A Haar-random circuit gives every Fock state the same mean probability.
            state_count = FockIndex(self.mode_count).count_states(int(table[0].sum()))
            typical_success = max(typical_success, len(table) / state_count)
        if not sectors:
            raise ValueError(_NO_OUTCOME_MESSAGE)

        distribution = merge_sectors(sectors)
        if self.is_noiseless:
            is_accepted = np.ones(distribution.outcome_count, bool)
            distribution = distribution.select_outcomes(is_accepted, selection.shown)
        else:
            distribution = self._apply_selection(
                distribution.with_detectors(
                    self._arrival_detectors, include_loss=True, bounds=selection.bounds
                )
            )
            heralded_count = sum(selection.heralds.values())
            min_total = int(distribution.get_outcomes().sum(1).min()) + heralded_count
            survival = float(self._arrival_detectors.generic_survival.on(CPU).mean())
            typical_success *= survival**min_total
        distribution.typical_success = typical_success
        return distribution

    def _adds_second_photons(self) -> bool:
        has_g2 = self.noise.affects("g2") and self.noise.g2_distinguishable
        if not (has_g2 and self.is_boson_sampling and self.max_photon_count):
            return False
        state_count = FockIndex(self.mode_count + 1).count_states(self.max_photon_count)
        has_fewer_readings = not (self.selection.accepts_all and self.detector_array.is_exact)
        return has_fewer_readings or state_count > _MAX_G2_EXPANSION_STATES

    def _build_second_photon_distribution(self, selection: Selection | None) -> OutcomeDistribution:
        # Refuse before the gates are lowered, which is slow for a wide circuit.
        is_complete = self.detector_array.is_exact and not (selection and selection.bounds)
        photon_count = self.max_photon_count if is_complete else self.max_photon_count // 2
        check_state_space_memory(FockIndex(self.mode_count + 1), photon_count, 1024)
        source = SecondPhotonSource(
            self.unitary_columns, self.sources, self.detector_array, selection
        )
        return OutcomeDistribution(source)

    def _uses_partial_interference(self) -> bool:
        sources = self.sources
        if not (self.is_boson_sampling and sources.max_photon_count):
            return False
        is_small = (
            sources.max_photon_count <= _MAX_LOSSY_PHOTONS
            and max(sources.photon_counts) <= _MAX_LOSSY_PHOTONS_PER_MODE
        )
        return not sources.is_ideal or (self.detector_array.is_lossy and is_small)

    def _build_pure_distribution(self, amplitudes: bool) -> OutcomeDistribution:
        if self.is_adaptive:
            return build_branching_distribution(self.circuit, self.basis, self.detector_array)
        columns = self.unitary_columns
        if self.is_superposed:
            terms = self.basis[:, self.sources.columns]
            return build_superposition_distribution(columns, terms, amplitudes=amplitudes)
        measurement = SLOSMeasurement(self.mode_count, self.sources.photon_counts, amplitudes)
        return build_slos_distribution(columns, measurement)

    def _check_combinations(self, injected_count: int) -> None:
        if not self.selection.shown:
            raise ValueError("heralds must leave at least one mode to read")
        if self.is_superposed and self.noise.affects_sources:
            raise ValueError(
                "noise in brightness, indistinguishability, g2 or overlaps describes sources of "
                "single photons, so state must be a Fock state. Transmittance, phase noise and "
                "detectors apply to any state"
            )
        if injected_count and self.noise.has_tensor("overlaps"):
            raise ValueError("overlaps have no rows for injected photons: use indistinguishability")
        if self.is_adaptive:
            # This raises for an injection into a mode that may be occupied.
            propagate_occupancy(self.circuit.gates, self.basis.max(0)[:, None] > 0)


def _check_detectors(detectors: Any, mode_count: int) -> list[Detector]:
    """Return one detector for each mode."""
    if isinstance(detectors, Mapping):
        by_mode = {
            _checks.check_integer("a mode of detectors", mode, 0, mode_count - 1): detector
            for mode, detector in detectors.items()
        }
        detectors = [by_mode.get(mode, Detector()) for mode in range(mode_count)]
    elif not isinstance(detectors, Sequence) or isinstance(detectors, str):
        detectors = [Detector() if detectors is None else detectors] * mode_count
    for detector in detectors:
        if not isinstance(detector, Detector):
            raise TypeError(
                "detectors must be a Detector, a list of them, or a mapping from modes, "
                f"got {_checks.format_type(detector)}"
            )
    if len(detectors) != mode_count:
        raise ValueError(
            f"detectors must hold one for each of {mode_count} modes, got {len(detectors)}"
        )
    return list(detectors)
