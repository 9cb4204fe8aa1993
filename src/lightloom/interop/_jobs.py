"""Conversion of a layer's rows to Perceval computations, and of their results to counts."""

import copy
import hashlib
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import batched
from typing import Any, NamedTuple

import numpy as np

from lightloom.fock.branch_circuits import BranchCircuit
from lightloom.fock.columns import LayerInputs
from lightloom.fock.detectors import Detector
from lightloom.interop._budget import Usage
from lightloom.interop._exporting import (
    build_experiment,
    build_state_vector,
    export_basis,
    get_period,
    has_phase_noise,
)
from lightloom.interop._perceval import import_perceval, parse_counts
from lightloom.nn.hardware import DetectionCounts
from lightloom.nn.inputs import bind_input_blocks
from lightloom.optics.angles import Feature
from lightloom.optics.circuit import Circuit
from lightloom.optics.gates import AngledGate, is_joined
from lightloom.optics.transforms import clear_noise_flags


class Target(NamedTuple):
    """A Perceval computer as configured for one layer."""

    computer: Any
    noise_model: Any  # Read once, because reading a remote computer's noise is a request.
    detectors: Sequence[Detector]  # The detector to send for each of the layer's modes.


class ExperimentTemplate:
    """Builds the Perceval experiments of one feed-forward path."""

    def __init__(self, branch: BranchCircuit) -> None:
        self.branch = branch
        gates = branch.circuit.gates
        angled_gates = [gate for gate in gates if isinstance(gate, AngledGate)]
        periods = [get_period(gate) for gate in angled_gates if isinstance(gate.angle, Feature)]
        self.periods = np.array(periods)
        self.has_joined_phases = any(map(is_joined, gates))
        self._fock_states = export_basis(branch.basis)
        # Building is slow, and consecutive jobs often differ only in their amplitudes.
        self._last_build: tuple[Any, Any] = (None, None)

    def get_circuit(self, noise_model: Any) -> Circuit:
        return self.branch.circuit if has_phase_noise(noise_model) else self._circuit_without_flags

    def get_detectors(self, target: Target) -> list[Detector]:
        return [target.detectors[mode] for mode in self.branch.original_modes]

    def build_experiment(self, target: Target, angles: np.ndarray, blocks: list[np.ndarray]) -> Any:
        """Build an experiment with no input. Angles that are NaN stay free parameters."""
        noise_model = target.noise_model
        detectors = self.get_detectors(target)
        arrays = [array.tobytes() for array in (angles, *blocks)]
        key = (arrays, detectors, noise_model.phase_error, noise_model.phase_imprecision)
        last_key, experiment = self._last_build
        if key != last_key:
            values = {
                f"x{index}": angle
                for index, angle in enumerate(angles.tolist())
                if not math.isnan(angle)
            }
            circuit = bind_input_blocks(self.get_circuit(noise_model), blocks)
            experiment = build_experiment(circuit, values, detectors, noise_model)
            # Request every shot, so that one result serves any readout and post-selection.
            experiment.min_detected_photons_filter(1)
            self._last_build = (key, experiment)
        return copy.copy(experiment)

    def build_input_state(self, amplitudes: np.ndarray | None) -> Any:
        if amplitudes is None:
            return self._fock_states[0]
        return build_state_vector(self._fock_states, amplitudes)

    @cached_property
    def _circuit_without_flags(self) -> Circuit:
        """Without phase noise the flags change no result, so they must not change a row's key."""
        circuit = self.branch.circuit
        return Circuit.from_gates(circuit.modes, clear_noise_flags(circuit.gates))


class Batch:
    """The rows of one call: every sample on the first path, then every sample on the next."""

    def __init__(
        self,
        target: Target,
        templates: Sequence[ExperimentTemplate],
        inputs: LayerInputs,
        shots: int,
        rows_per_job: int,
    ) -> None:
        self.target = target
        self.shots = shots
        self._templates = templates
        self._rows_per_job = rows_per_job
        self._sample_count = len(inputs.features)
        self._blocks = [block.numpy(force=True) for block in inputs.blocks]
        self._amplitudes = None
        arrays = list(self._blocks)
        if inputs.amplitudes is not None:
            self._amplitudes = inputs.amplitudes.numpy(force=True)
            arrays.append(self._amplitudes)
        angles = inputs.features.numpy(force=True).astype(float)
        self.is_finite = all(np.isfinite(array).all() for array in [angles, *arrays])
        # Each sample's blocks and amplitudes, which a job cannot vary between its rows.
        self._sample_bytes = [
            b"".join(array[sample].tobytes() for array in arrays)
            for sample in range(self._sample_count)
        ]
        with np.errstate(invalid="ignore"):
            self._angles = [
                angles[:, template.branch.feature_indices] % template.periods
                for template in templates
            ]

    def __len__(self) -> int:
        return len(self._templates) * self._sample_count

    def get_mode_count(self, row: int) -> int:
        return self._templates[row // self._sample_count].branch.circuit.modes

    def compute_digests(self, platform: str) -> Iterator[bytes]:
        """Hash everything that decides each row's result.

        Journals store these digests. Any change to the hashed bytes, `repr(Detector)` and the
        circuit's JSON included, makes users pay for their stored rows again.
        """
        for template, angles in zip(self._templates, self._angles, strict=True):
            description = (
                platform,
                self.shots,
                template.get_circuit(self.target.noise_model).to_json(),
                template.branch.basis.tolist(),
                template.get_detectors(self.target),
            )
            prefix = hashlib.sha256(repr(description).encode()).digest()
            for row_angles, sample_bytes in zip(angles, self._sample_bytes, strict=True):
                yield hashlib.sha256(prefix + row_angles.tobytes() + sample_bytes).digest()

    def split_into_jobs(self, rows: Iterable[int]) -> list[tuple[int, ...]]:
        """Group rows that have the same path, amplitudes and blocks, up to `rows_per_job` each."""
        groups = defaultdict(list)
        for row in rows:
            path, sample = divmod(row, self._sample_count)
            groups[path, self._sample_bytes[sample]].append(row)
        jobs: list[tuple[int, ...]] = []
        for (path, _), group in groups.items():
            # Perceval cannot apply phase noise to a sum of parameters, so such angles are sent
            # as numbers.
            has_sums = self._templates[path].has_joined_phases
            needs_numbers = has_sums and has_phase_noise(self.target.noise_model)
            jobs += batched(group, 1 if needs_numbers else self._rows_per_job)
        return jobs

    def compute_usage(self, jobs: Sequence[Sequence[int]]) -> Usage:
        circuit_count = sum(map(len, jobs))
        return Usage(circuit_count * self.shots, circuit_count, len(jobs))

    def build_computation(self, rows: Sequence[int], command_name: str) -> Any:
        """Build the `ComputationIterator` of one job. Angles that its rows share are numbers."""
        pcvl = import_perceval()
        path = rows[0] // self._sample_count
        template = self._templates[path]
        samples = [row % self._sample_count for row in rows]
        angles = self._angles[path][samples]
        is_varied = (angles != angles[0]).any(0)
        shared_angles = np.where(is_varied, np.nan, angles[0])
        blocks = [block[samples[0]] for block in self._blocks]
        amplitudes = None if self._amplitudes is None else self._amplitudes[samples[0]]

        experiment = template.build_experiment(self.target, shared_angles, blocks)
        experiment.with_input(template.build_input_state(amplitudes))
        computation = pcvl.Computation(self.target.computer.get_command(command_name), experiment)
        computation.add_params(max_samples=self.shots, max_shots=self.shots)
        iterator = pcvl.ComputationIterator(computation)
        names = [f"x{index}" for index in np.flatnonzero(is_varied)]
        # `add_iteration` would traverse the whole circuit to check each name.
        for values in angles[:, is_varied].tolist():
            iterator.iterations.append({"circuit_params": dict(zip(names, values, strict=True))})
        return iterator


def read_counts(result: Any, mode_count: int) -> DetectionCounts | None:
    """Convert an entry of a job's `results_list`. Return None if it holds an error message."""
    if not isinstance(result, dict) or isinstance(counts := result.get("results"), str):
        return None
    if not counts:
        return DetectionCounts.create_empty(mode_count)
    return DetectionCounts(*parse_counts(counts, mode_count), get_detection_probability(result))


def get_detection_probability(result: dict[str, Any]) -> float:
    """Return `global_perf`, or the product of its two factors if a platform reports only those."""
    if result.get("global_perf") is not None:
        return float(result["global_perf"])
    factors = [result.get("physical_perf"), result.get("logical_perf")]
    return math.prod((float(factor) for factor in factors if factor is not None), start=1.0)
