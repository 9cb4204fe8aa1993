"""An experiment as linear circuits, one for each path, for hardware without feed-forward."""

from dataclasses import replace
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from lightloom.backends.fock_index import IntArray
from lightloom.fock.experiment import Experiment
from lightloom.fock.feedforward.deferred import BranchPath, enumerate_paths
from lightloom.fock.feedforward.reachability import PhotonReachability
from lightloom.optics.angles import Feature
from lightloom.optics.circuit import Circuit
from lightloom.optics.gates import AngledGate, Detection, Gate, Injection, Permutation


class BranchCircuit(NamedTuple):
    """The linear circuit of one path through an experiment.

    Attributes:
        circuit: Linear gates. Each feature is the angle of one gate.
        basis: The Fock states of the input, injected photons included.
        feature_indices: For each feature of `circuit`, that of the experiment.
        original_modes: For each mode of `circuit`, the experiment's mode whose detector reads it.
        path: The path.
        measured_modes: The mode of `circuit` for each of `path.measured_modes`, or -1 for one that
            no photon can reach.
    """

    circuit: Circuit
    basis: IntArray
    feature_indices: list[int]
    original_modes: list[int]
    path: BranchPath
    measured_modes: IntArray


def build_branch_circuits(experiment: Experiment) -> list[BranchCircuit]:
    """Return a circuit for each reachable path. Each feature must be the angle of one gate."""
    reachability = PhotonReachability.from_basis(
        experiment.basis, experiment.detectors, experiment.sources.max_photons_per_source
    )
    paths = enumerate_paths(experiment.circuit, "a computer, which runs each", reachability)
    return [_build_branch_circuit(experiment, path) for path in paths]


def _build_branch_circuit(experiment: Experiment, path: BranchPath) -> BranchCircuit:
    ancillas = np.tile(np.array(path.ancilla_photons, np.int64), (len(experiment.basis), 1))
    basis = np.hstack([experiment.basis, ancillas])
    if experiment.is_adaptive:
        gates, input_mask, output_mask = _remove_idle_modes(path.gates, np.any(basis, axis=0))
    else:
        gates = list(path.gates)
        input_mask = np.ones(experiment.mode_count, bool)
        output_mask = input_mask
    feature_indices: list[int] = []
    for index, gate in enumerate(gates):
        if isinstance(gate, AngledGate) and isinstance(gate.angle, Feature):
            gates[index] = replace(gate, angle=Feature(len(feature_indices)))
            feature_indices.append(gate.angle.index)
    original_modes = np.array(path.original_modes)[output_mask].tolist()
    return BranchCircuit(
        circuit=Circuit.from_gates(len(original_modes), gates),
        basis=basis[:, input_mask],
        feature_indices=feature_indices,
        original_modes=original_modes,
        path=path,
        measured_modes=np.where(output_mask, output_mask.cumsum() - 1, -1)[path.measured_modes],
    )


def _remove_idle_modes(
    gates: list[Gate], is_occupied: np.ndarray
) -> tuple[list[Gate], np.ndarray, np.ndarray]:
    """Remove the empty modes that are only permuted, since chips have few modes.

    Returns:
        The remaining gates, and masks of the remaining input modes and output modes.
    """
    runs = [list(run) for _, run in groupby(gates, lambda gate: isinstance(gate, Permutation))]
    is_used = is_occupied.copy()
    is_used[0] |= not is_used.any()
    # Before and after each run, the input mode that each mode carries.
    layouts = [np.arange(len(is_used))]
    for run in runs:
        layout = layouts[-1].copy()
        for gate in run:
            inputs = layout[list(gate.modes)]
            if isinstance(gate, Permutation):
                layout[gate.mode + np.array(gate.order)] = inputs
            else:
                is_used[inputs] = True
        layouts.append(layout)

    remaining: list[Gate] = []
    for run, (before, after) in zip(runs, pairwise(layouts), strict=True):
        new_modes = is_used[after].cumsum() - 1
        if isinstance(run[0], Permutation):
            destinations = np.empty_like(after)
            destinations[after] = new_modes
            remaining.append(Permutation(0, tuple(destinations[before[is_used[before]]].tolist())))
        else:
            remaining += [
                replace(gate, mode=int(new_modes[gate.mode]))
                for gate in run
                if not isinstance(gate, Detection | Injection)
            ]
    return remaining, is_used, is_used[layouts[-1]]
