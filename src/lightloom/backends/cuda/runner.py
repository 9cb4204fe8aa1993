"""Planning a simulation for a GPU once, and launching it on each batch."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lightloom.backends.cuda.gate_tables import GateTables, SampleLayout
from lightloom.backends.cuda.language import upload
from lightloom.backends.cuda.slos.expansion import ExpansionRunner
from lightloom.backends.devices import retain_for_cuda_graph
from lightloom.backends.expansion import PolynomialExpansion
from lightloom.backends.measurement import Intensities, Measurement, SLOSMeasurement
from lightloom.backends.program import Program


class CudaRunner:
    """It allocates nothing before the first launch, so that `estimate_bytes` can refuse a job."""

    def __init__(
        self, program: Program, measurement: Measurement, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._program = program
        self._measurement = measurement
        self._device = device
        self._dtype = dtype
        self._gains = np.empty(0)
        if isinstance(measurement, PolynomialExpansion):
            self._gains = measurement.gains
        self._input_count = program.modes * program.width + len(self._gains)
        self._expansion = None
        if isinstance(measurement, SLOSMeasurement | PolynomialExpansion):
            self._expansion = ExpansionRunner(measurement, self._input_count, device, dtype)

    def estimate_bytes(self, batch_size: int, backward: bool) -> int:
        """Return what a pass allocates, excluding partial gradients (some hundred MB at most)."""
        input_size = 2 * self._input_count
        sample_size = input_size + (input_size if backward else self._measurement.width)
        workspace = self._expansion.estimate_bytes(batch_size, backward) if self._expansion else 0
        return batch_size * sample_size * self._dtype.itemsize + workspace

    def forward(self, rows: Tensor, weights: Tensor) -> Tensor:
        if not (batch_size := rows.shape[0]):
            return rows.new_empty(0, self._measurement.width)
        gates = retain_for_cuda_graph(self, self._device)._gates
        layout = self._select_layout(batch_size)
        columns = gates.forward(rows, weights, gates.compute_folds(weights), layout)
        if self._expansion:
            return self._expansion.forward(columns, batch_size)
        if self._photon_counts is None:
            # Autograd forbids writing to a view that a custom function returns.
            return columns.view(batch_size, self._measurement.width).detach()
        return self._view_by_mode(columns).square_().mul_(self._photon_counts).sum(2)

    def backward(self, gradient: Tensor, rows: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        if not (batch_size := rows.shape[0]):
            return torch.empty_like(rows), torch.zeros_like(weights)
        gates = retain_for_cuda_graph(self, self._device)._gates
        layout = self._select_layout(batch_size)
        folded = gates.compute_folds(weights)
        columns = gates.forward(rows, weights, folded, layout)
        if self._expansion:
            gradient = self._expansion.backward(columns, gradient)
        elif self._photon_counts is not None:
            derivatives = self._view_by_mode(columns) * (2 * self._photon_counts)
            gradient = derivatives.mul_(gradient[:, :, None])
        return gates.backward(gradient, columns, rows, weights, folded, layout)

    def _select_layout(self, batch_size: int) -> SampleLayout:
        size = 2 * self._input_count
        if self._expansion is None:
            return SampleLayout(size)
        return SampleLayout(size, 1, self._expansion.plan.select_lane_count(batch_size))

    def _view_by_mode(self, columns: Tensor) -> Tensor:
        return columns.view(columns.shape[0], self._program.modes, 2 * self._program.width)

    @cached_property
    def _gates(self) -> GateTables:
        return GateTables(self._program, self._gains, self._device, self._dtype)

    @cached_property
    def _photon_counts(self) -> Tensor | None:
        if not isinstance(self._measurement, Intensities):
            return None
        return upload(np.repeat(self._measurement.photon_counts, 2), self._device, self._dtype)
