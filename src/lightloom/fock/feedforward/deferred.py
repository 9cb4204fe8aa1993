"""Feed-forward by deferred measurement, for noisy sources and for hardware.

Along one path through the circuit's branches, a detection swaps its modes with ancilla modes, and
an injection swaps its photons in from one. Each path is then a linear circuit, of which only the
outcomes that would have selected the path are kept.
"""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from lightloom.backends.devices import CPU
from lightloom.backends.fock_index import IntArray
from lightloom.fock.columns import UnitaryColumns
from lightloom.fock.detectors import Detector, DetectorArray
from lightloom.fock.distribution import (
    ConcatenatedSource,
    NoisySource,
    OutcomeDistribution,
    merge_equal_outcomes,
)
from lightloom.fock.feedforward.reachability import PhotonReachability
from lightloom.fock.noise import Noise
from lightloom.fock.resources import check_allocation
from lightloom.fock.sources import PhotonSources
from lightloom.optics.analysis import propagate_occupancy
from lightloom.optics.circuit import Circuit
from lightloom.optics.gates import Detection, Gate, Injection, Permutation

MAX_PATHS = 1024


class _BranchChoice(NamedTuple):
    detection: Detection
    branch: int


class BranchPath:
    """One path through a circuit's branches, as linear gates on its modes and some ancillas.

    Attributes:
        gates: The linear gates.
        original_modes: For each mode of the path, the circuit's mode that it stands for.
        ancilla_photons: The photon count with which each ancilla starts.
        measured_modes: The modes that are read: the circuit's, then those of each detection.
        outcome_columns: The indices into `measured_modes` that make up an outcome.
    """

    def __init__(self, mode_count: int, steps: Sequence[Gate | _BranchChoice]) -> None:
        self.gates: list[Gate] = []
        self.original_modes = list(range(mode_count))
        self.ancilla_photons: list[int] = []
        self.measured_modes = list(range(mode_count))
        self.outcome_columns = list(range(mode_count))
        self._choices: list[tuple[_BranchChoice, list[int]]] = []
        for step in steps:
            if isinstance(step, _BranchChoice):
                self._add_detection(step)
            elif isinstance(step, Injection):
                self._swap_with_ancilla(step.mode, step.photons)
            else:
                self.gates.append(step)

    def is_selected_by(self, readings: IntArray) -> np.ndarray:
        """Return whether each row of readings of `measured_modes` would select this path."""
        mask = np.ones(len(readings), bool)
        for (detection, branch), columns in self._choices:
            mask &= detection.select_branches(readings[:, columns]) == branch
        return mask

    def _add_detection(self, choice: _BranchChoice) -> None:
        start = len(self.measured_modes)
        self.measured_modes += [self._swap_with_ancilla(mode, 0) for mode in choice.detection.modes]
        columns = list(range(start, len(self.measured_modes)))
        if choice.detection.record:
            self.outcome_columns += columns
        self._choices.append((choice, columns))

    def _swap_with_ancilla(self, mode: int, photon_count: int) -> int:
        """Swap `mode` with a new ancilla that holds `photon_count` photons. Return its index."""
        ancilla = len(self.original_modes)
        distance = ancilla - mode
        self.gates.append(Permutation(mode, (distance, *range(1, distance), 0)))
        self.original_modes.append(mode)
        self.ancilla_photons.append(photon_count)
        return ancilla


def enumerate_paths(
    circuit: Circuit, purpose: str, reachability: PhotonReachability | None = None
) -> list[BranchPath]:
    """Return all paths, or those that `reachability` allows. `purpose` is for the error."""
    paths = list(islice(_generate_steps(circuit.gates, reachability), MAX_PATHS + 1))
    if len(paths) > MAX_PATHS:
        raise ValueError(
            f"circuit has over {MAX_PATHS:,} paths through its branches: too many for {purpose}"
        )
    return [BranchPath(circuit.modes, steps) for steps in paths]


def _generate_steps(
    gates: Sequence[Gate], reachability: PhotonReachability | None
) -> Iterator[list[Gate | _BranchChoice]]:
    for index, gate in enumerate(gates):
        if not isinstance(gate, Detection):
            continue
        before = None if reachability is None else reachability.apply_gates(gates[:index])
        for branch, branch_gates in enumerate(gate.branch_gates):
            after = None if before is None else before.enter_branch(gate, branch)
            if before is not None and after is None:
                continue
            for steps in _generate_steps([*branch_gates, *gates[index + 1 :]], after):
                yield [*gates[:index], _BranchChoice(gate, branch), *steps]
        return
    yield list(gates)


def build_deferred_distribution(
    circuit: Circuit, state: Sequence[int], noise: Noise, detectors: Sequence[Detector]
) -> OutcomeDistribution:
    """Return the distribution after all detectors. Recorded counts follow the modes' columns."""
    parts = [
        _build_path_distribution(path, circuit, state, noise, detectors)
        for path in enumerate_paths(circuit, "noisy sources")
    ]
    return merge_equal_outcomes(ConcatenatedSource(parts))


def _build_path_distribution(
    path: BranchPath,
    circuit: Circuit,
    state: Sequence[int],
    noise: Noise,
    detectors: Sequence[Detector],
) -> OutcomeDistribution:
    original_modes = np.array(path.original_modes)
    photon_counts = np.array([*state, *path.ancilla_photons])
    occupied = np.flatnonzero(photon_counts)
    sources = PhotonSources(
        noise,
        occupied.tolist(),
        photon_counts[occupied].tolist(),
        original_modes[occupied].tolist(),
    )
    columns = UnitaryColumns(circuit, path.gates, len(original_modes), sources.columns)
    reachable = np.flatnonzero(propagate_occupancy(path.gates, photon_counts[:, None] > 0))
    loss = DetectorArray(detectors, noise, original_modes[reachable].tolist())
    source = NoisySource(columns, sources, loss, reachable)

    # Unreachable modes take no part in the interference, but their detectors have dark counts.
    task = f"Enumerating the {source.outcome_count:,} outcomes of one path"
    check_allocation(24 * source.outcome_count * len(original_modes), CPU, task)
    outcomes = np.zeros((source.outcome_count, len(original_modes)), np.int64)
    outcomes[:, reachable] = source.get_outcomes()
    distribution = OutcomeDistribution(source, outcomes=outcomes[:, path.measured_modes])
    detector_array = DetectorArray(detectors, noise, original_modes[path.measured_modes].tolist())
    distribution = distribution.with_detectors(detector_array, include_loss=False)
    mask = path.is_selected_by(distribution.get_outcomes())
    return distribution.select_outcomes(mask, path.outcome_columns)
