"""The counterpart of MerLin's partial measurement, with the attribute names of its results."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import Module

from lightloom.fock.partial import partial_measurement
from lightloom.fock.tables import enumerate_states, find_row_indices


@dataclass(frozen=True)
class StateVector:
    """Amplitudes over all Fock states of `n_photons` photons in `n_modes` modes."""

    tensor: Tensor
    n_modes: int
    n_photons: int


@dataclass(frozen=True)
class MeasurementBranch:
    """The counts of the measured modes, their probability, and the state of the other modes."""

    outcome: tuple[int, ...]
    probability: Tensor
    amplitudes: StateVector


@dataclass(frozen=True)
class PartialMeasurement:
    """The branches in ascending order of outcome; `tensor` holds their grouped probabilities."""

    branches: tuple[MeasurementBranch, ...]
    measured_modes: tuple[int, ...]
    unmeasured_modes: tuple[int, ...]
    tensor: Tensor

    @property
    def probabilities(self) -> Tensor:
        return self.tensor

    @property
    def amplitudes(self) -> list[StateVector]:
        return [branch.amplitudes for branch in self.branches]

    @property
    def outcomes(self) -> list[tuple[int, ...]]:
        return [branch.outcome for branch in self.branches]


class PartialReadout(Module):
    """Measures `modes` of a state whose amplitudes belong to the rows of `states`."""

    def __init__(self, states: Tensor, modes: Sequence[int], grouping: Module) -> None:
        super().__init__()
        self.grouping = grouping
        self._states = states
        self._modes = tuple(sorted(modes))
        self._other_modes = tuple(mode for mode in range(states.shape[1]) if mode not in modes)
        # A branch lists the states that can occur, and MerLin embeds them in the whole Fock basis.
        self._embeddings = {}
        for branch in partial_measurement(torch.ones(len(states)), states, self._modes):
            photon_count = int(branch.states[0].sum())
            basis = enumerate_states(len(self._other_modes), photon_count)
            indices = torch.from_numpy(find_row_indices(branch.states.numpy(), basis))
            self._embeddings[branch.counts] = (indices, len(basis), photon_count)

    def forward(self, amplitudes: Tensor) -> PartialMeasurement:
        branches = []
        for branch in partial_measurement(amplitudes, self._states, self._modes):
            indices, size, photon_count = self._embeddings[branch.counts]
            zeros = amplitudes.new_zeros(amplitudes.shape[0], size)
            vector = zeros.index_add(1, indices.to(zeros.device), branch.amplitudes)
            state = StateVector(vector, len(self._other_modes), photon_count)
            branches.append(MeasurementBranch(branch.counts, branch.probability, state))
        branches.sort(key=lambda branch: branch.outcome)
        probabilities = self.grouping(torch.stack([branch.probability for branch in branches], 1))
        return PartialMeasurement(tuple(branches), self._modes, self._other_modes, probabilities)
