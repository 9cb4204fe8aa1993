"""The branches of a circuit that its photons can take, from its layout alone."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from lightloom.backends.fock_index import IntArray
from lightloom.fock.detectors import Detector
from lightloom.optics.analysis import propagate_occupancy
from lightloom.optics.gates import Detection, Gate, Injection


@dataclass(frozen=True)
class PhotonReachability:
    """Prune a branch if no bipartite matching assigns a distinct photon to every detection.

    Attributes:
        detectors: The detector of each mode.
        photons_per_source: The most photons that one source emits.
        occupancy: [mode, photon]: whether the photon may be in the mode.
        candidates: [detection, photon]: whether the photon may have caused a count so far.
    """

    detectors: Sequence[Detector]
    photons_per_source: int
    occupancy: np.ndarray
    candidates: np.ndarray

    @classmethod
    def from_basis(
        cls, basis: IntArray, detectors: Sequence[Detector], photons_per_source: int
    ) -> "PhotonReachability":
        """Let photon k start in any mode that holds the k-th photon of a state of `basis`."""
        ends = basis.cumsum(1)
        occupancy = np.zeros((basis.shape[1], ends.max()), bool)
        for photon in range(ends.max()):
            occupancy[:, photon] = ((ends - basis <= photon) & (photon < ends)).any(0)
        occupancy = occupancy.repeat(photons_per_source, 1)
        return cls(detectors, photons_per_source, occupancy, occupancy[:0])

    def apply_gates(self, gates: Sequence[Gate]) -> "PhotonReachability":
        """Return the reachability after `gates`, of which none is a detection."""
        occupancy = self.occupancy
        for gate in gates:
            if isinstance(gate, Injection):
                is_target = np.arange(len(occupancy))[:, None] == gate.mode
                injected = is_target.repeat(gate.photons * self.photons_per_source, 1)
                occupancy = np.hstack([occupancy, injected])
            else:
                occupancy = propagate_occupancy([gate], occupancy)
        injected_count = occupancy.shape[1] - self.occupancy.shape[1]
        candidates = np.pad(self.candidates, ((0, 0), (0, injected_count)))
        return replace(self, occupancy=occupancy, candidates=candidates)

    def enter_branch(self, detection: Detection, branch: int) -> "PhotonReachability | None":
        """Return the reachability after `detection` selects `branch`, or None if it cannot."""
        from scipy.optimize import linear_sum_assignment

        new_candidates = self._find_candidates(detection, branch)
        if new_candidates is None:
            return None
        candidates = np.vstack([self.candidates, new_candidates])
        match_count = candidates[linear_sum_assignment(candidates, maximize=True)].sum()
        if match_count < len(candidates):
            return None
        occupancy = self.occupancy.copy()
        occupancy[list(detection.modes)] = False
        return replace(self, occupancy=occupancy, candidates=candidates)

    def _find_candidates(self, detection: Detection, branch: int) -> np.ndarray | None:
        """Return a row for each photon that `branch` requires, or None if no reading selects it."""
        detectors = [self.detectors[mode] for mode in detection.modes]
        occupancy = self.occupancy[list(detection.modes)]
        photon_counts = occupancy.sum(1).tolist()
        max_readings = np.array(list(map(Detector.get_max_reading, detectors, photon_counts)))
        has_dark_counts = np.array([detector.dark_count > 0 for detector in detectors])
        patterns = [counts for counts, _ in detection.branches]
        if branch < len(patterns):
            if (patterns[branch] > max_readings).any():
                return None
            return occupancy.repeat(np.maximum(np.array(patterns[branch]) - has_dark_counts, 0), 0)
        # The default branch needs the lowest total that has a reading without a branch of its own.
        reading_counts = reduce(np.convolve, [np.ones(maximum + 1) for maximum in max_readings])
        pattern_counts = Counter(sum(item) for item in patterns if (item <= max_readings).all())
        for total, reading_count in enumerate(reading_counts):
            if reading_count > pattern_counts[total]:
                required_count = max(total - has_dark_counts.sum(), 0)
                return np.repeat(occupancy.any(0, keepdims=True), required_count, 0)
        return None
