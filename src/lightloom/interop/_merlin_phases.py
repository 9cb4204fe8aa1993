"""MerLin's model of phase noise."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import Module

from lightloom.optics.angles import Feature, Weight
from lightloom.optics.circuit import Circuit
from lightloom.optics.gates import AngledGate, Gate, PhaseShifter, is_joined


class PhaseNoise(Module):
    """Computes gate angles under MerLin's phase noise, as the features of `self.circuit`.

    Unlike `Noise`, MerLin rounds a phase without reducing it modulo 2π, adds the random error after
    rounding, and averages the probabilities over `sample_count` draws.
    """

    sources: Tensor
    scales: Tensor
    targets: Tensor
    noisy_angles: Tensor

    def __init__(self, circuit: Circuit, step: float, max_error: float, sample_count: int) -> None:
        super().__init__()
        self.step = step
        self.max_error = max_error
        self.sample_count = sample_count if max_error else 1
        # The source vector holds the constant 1, the weights, and then the features.
        weight_sources = {weight: 1 + index for index, weight in enumerate(circuit.weights)}
        terms: list[tuple[int, float, int]] = []
        is_noisy_angle: list[bool] = []
        gates: list[Gate] = []
        for gate in circuit.gates:
            is_noisy = isinstance(gate, PhaseShifter) and not gate.ideal
            is_variable = isinstance(gate.angle, Weight | Feature)
            if not (isinstance(gate, AngledGate) and (is_noisy or is_variable)):
                gates.append(gate)
                continue
            if not is_joined(gate):
                gates.append(replace(gate, angle=Feature(len(is_noisy_angle)), gain=1.0))
                is_noisy_angle.append(is_noisy)
            target = len(is_noisy_angle) - 1
            if isinstance(gate.angle, Weight):
                terms.append((weight_sources[gate.angle], gate.gain, target))
            elif isinstance(gate.angle, Feature):
                source = 1 + len(weight_sources) + gate.angle.index
                terms.append((source, gate.gain * gate.angle.scale, target))
            else:
                terms.append((0, gate.gain * gate.angle, target))
        self.circuit = Circuit.from_gates(circuit.modes, gates)
        table = torch.tensor(terms, dtype=torch.float64).reshape(-1, 3)
        noisy_angles = torch.tensor(is_noisy_angle, dtype=torch.bool).nonzero()[:, 0]
        self.register_buffer("sources", table[:, 0].long(), persistent=False)
        self.register_buffer("scales", table[:, 1].clone(), persistent=False)
        self.register_buffer("targets", table[:, 2].long(), persistent=False)
        self.register_buffer("noisy_angles", noisy_angles, persistent=False)

    def forward(self, x: Tensor, weights: Tensor) -> Tensor:
        """Map (rows, features) to the angles (sample_count, rows, circuit.features)."""
        row_count = x.shape[0]
        shared = torch.nn.functional.pad(weights, (1, 0), value=1.0)
        terms = torch.cat([shared.expand(row_count, -1), x], 1)[:, self.sources] * self.scales
        angles = terms.new_zeros(row_count, self.circuit.features).index_add(1, self.targets, terms)
        phases = angles.detach()[:, self.noisy_angles]
        errors = phases.new_zeros(self.sample_count, phases.shape[1], row_count)
        if self.max_error:
            # This layout consumes the CPU generator in MerLin's order, so a seed gives its draws.
            errors.uniform_(-self.max_error, self.max_error)
        errors = errors.mT
        if self.step:
            errors = errors + ((phases / self.step).round() * self.step - phases)
        return angles.expand(self.sample_count, -1, -1).index_add(2, self.noisy_angles, errors)
