"""A circuit's inputs as a processor takes them: one angle for each gate."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from lightloom.backends.devices import DeviceConstant
from lightloom.backends.memory import check_memory
from lightloom.fock.columns import LayerInputs
from lightloom.fock.noise import Noise
from lightloom.nn.evaluators import Evaluator, EvaluatorWrapper, ReadoutResult
from lightloom.optics.angles import Feature, Weight
from lightloom.optics.circuit import Circuit
from lightloom.optics.decomposition import decompose
from lightloom.optics.gates import AngledGate, Block, Gate, PhaseShifter, is_joined, rewrite_gates

_ANGLE_COPY_COUNT = 8  # Temporary tensors of all angles, with phase noise and its gradient.


class GateAngles:
    """Maps a circuit's weights and features to the angle of each variable gate.

    Under phase noise, fixed phases are variable too, and fixed blocks are decomposed, unless they
    are marked `ideal`. The noise of a phase applies to its sum with the terms `joined` to it.

    Attributes:
        circuit: The equivalent circuit whose features are these angles.
        periods: Each angle's period in units of 2π. One such turn of a beam splitter flips the
            sign of its two modes, so its period is 2.
    """

    def __init__(self, circuit: Circuit, noise: Noise) -> None:
        self._noise = noise
        gates = circuit.gates
        if noise.affects_phases:
            if circuit.input_blocks:
                raise ValueError(
                    "phase noise needs phase shifters, but an input block has none: "
                    "it would stay ideal"
                )
            gates = rewrite_gates(gates, lambda gate: decompose_block(gate, circuit.modes))

        # Each angle is a scale times one entry of the vector (1, *weights, *features).
        weight_indices = {weight: 1 + index for index, weight in enumerate(circuit.weights)}
        self._feature_offset = 1 + len(weight_indices)
        source_indices: list[int] = []
        scales: list[float] = []
        exposed_gates: list[AngledGate] = []

        def expose_angle(gate: Gate) -> list[Gate]:
            if not isinstance(gate, AngledGate):
                return [gate]
            if isinstance(gate.angle, Weight):
                source_indices.append(weight_indices[gate.angle])
                scales.append(gate.gain)
            elif isinstance(gate.angle, Feature):
                source_indices.append(self._feature_offset + gate.angle.index)
                scales.append(gate.gain * gate.angle.scale)
            elif noise.affects_phases and _is_noisy_phase(gate):
                source_indices.append(0)
                scales.append(gate.gain * gate.angle)
            else:
                return [gate]
            exposed_gates.append(gate)
            return [replace(gate, angle=Feature(len(scales) - 1), gain=1.0)]

        self.circuit = Circuit.from_gates(circuit.modes, rewrite_gates(gates, expose_angle))
        is_phase = [isinstance(gate, PhaseShifter) for gate in exposed_gates]
        self.periods = torch.from_numpy(2 - np.array(is_phase, np.int64))
        self._source_indices = DeviceConstant(np.array(source_indices, np.int64))
        self._scales = DeviceConstant(np.array(scales, float))
        is_term = np.array(list(map(is_joined, exposed_gates)), bool)
        is_noisy = np.array(list(map(_is_noisy_phase, exposed_gates)), bool)
        self._is_noisy = DeviceConstant(is_noisy & ~is_term)
        # For each angle, the index of the first term of its sum.
        first_terms = np.maximum.accumulate(np.arange(len(is_term)) * ~is_term)
        self._first_terms = DeviceConstant(first_terms) if is_term.any() else None

    def compute_angles(self, inputs: LayerInputs) -> Tensor:
        """Return the nominal angles, shaped (batch, gates)."""
        features = inputs.features
        device = features.device
        row_count = features.shape[0]
        if not torch.compiler.is_compiling():
            byte_count = _ANGLE_COPY_COUNT * row_count * len(self.periods) * features.itemsize
            job = f"A batch of {row_count:,} with {len(self.periods):,} gate angles each"
            check_memory(byte_count, device, job, "Try a smaller batch.")
        shared = torch.nn.functional.pad(inputs.weights, (1, 0), value=1.0)
        sources = torch.cat([shared.expand(row_count, -1), features], 1)
        return sources[:, self._source_indices.on(device)] * self._scales.on(device, features.dtype)

    def get_gradient_mask(self, inputs: LayerInputs) -> Tensor:
        """Return whether each angle needs a gradient."""
        source_indices = self._source_indices.on(inputs.features.device)
        is_feature = source_indices >= self._feature_offset
        is_weight = (source_indices > 0) & ~is_feature
        weight_mask = is_weight & inputs.weights.requires_grad
        feature_mask = is_feature & inputs.features.requires_grad
        return weight_mask | feature_mask

    def build_inputs(self, inputs: LayerInputs, angles: Tensor) -> LayerInputs:
        """Return the inputs of `circuit` for `angles`, which stacks copies of the batch."""
        amplitudes = inputs.amplitudes
        blocks = inputs.blocks
        if angles.shape[0] != inputs.features.shape[0]:
            copy_count = angles.shape[0] // inputs.features.shape[0]
            amplitudes = None if amplitudes is None else amplitudes.repeat(copy_count, 1)
            blocks = tuple(block.repeat(copy_count, 1, 1) for block in blocks)
        no_weights = inputs.weights.new_empty(0)
        return LayerInputs(self._apply_phase_noise(angles), no_weights, amplitudes, blocks)

    def convert_inputs(self, inputs: LayerInputs) -> LayerInputs:
        """Convert the inputs of the original circuit to those of `circuit`."""
        return self.build_inputs(inputs, self.compute_angles(inputs))

    def _apply_phase_noise(self, angles: Tensor) -> Tensor:
        """Add a random error to each phase, then round it with a straight-through gradient."""
        if not self._noise.affects_phases:
            return angles
        nominal = angles.detach()
        sums = nominal
        if self._first_terms is not None:
            first_terms = self._first_terms.on(angles.device)
            sums = torch.zeros_like(nominal).index_add(1, first_terms, nominal)
        phases = torch.where((sums >= 0) & (sums <= math.tau), sums, sums % math.tau)
        if error := self._noise.phase_error:
            phases = phases + (2 * torch.rand_like(phases) - 1) * error
        if step := self._noise.phase_imprecision:
            phases = (phases / step).round() * step
        if self._first_terms is not None:
            phases = phases - (sums - nominal)  # The other terms keep their gates.
        return torch.where(self._is_noisy.on(angles.device), phases, nominal) + (angles - nominal)


class AngleEvaluator(EvaluatorWrapper):
    """Calls `inner`, an evaluator of `gate_angles.circuit`, with the original circuit's inputs."""

    def __init__(self, inner: Evaluator, gate_angles: GateAngles) -> None:
        super().__init__(inner)
        self.gate_angles = gate_angles

    def evaluate(self, inputs: LayerInputs, need_success: bool) -> ReadoutResult:
        return self.inner.evaluate(self.gate_angles.convert_inputs(inputs), need_success)


def decompose_block(gate: Gate, mode_count: int) -> tuple[Gate, ...]:
    """Replace a fixed block by phase shifters and beam splitters, to which phase noise applies."""
    if not isinstance(gate, Block) or gate.ideal:
        return (gate,)
    return Circuit(mode_count).then(decompose(gate.matrix), gate.mode).gates


def _is_noisy_phase(gate: Gate) -> bool:
    return isinstance(gate, PhaseShifter) and not gate.ideal
