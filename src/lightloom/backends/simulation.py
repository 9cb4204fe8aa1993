"""A program and a measurement as one differentiable operation."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from lightloom.backends.cpu.derivatives import CpuDerivativeRunner, estimate_bytes, get_max_order
from lightloom.backends.devices import CPU, uses_triton
from lightloom.backends.dispatch import CPU_BACKEND, SimulationRunner, get_backend
from lightloom.backends.expansion import PolynomialExpansion
from lightloom.backends.fock_index import FockIndex
from lightloom.backends.measurement import Measurement, SLOSMeasurement
from lightloom.backends.memory import MEMORY_CHECK_THRESHOLD, allow_if_fits_on_gpu, check_memory
from lightloom.backends.operation import Operation
from lightloom.backends.primitives import Tensors
from lightloom.backends.program import Program
from lightloom.backends.reference import ReferenceRunner
from lightloom.backends.sparse import SparseChain
from lightloom.backends.torch_compat import is_exporting

MAX_PHOTONS = 1000  # Coefficients span up to √(modes ** photons), which float64 must hold.
_MAX_FLOAT32_PHOTONS = 20
_MAX_GPU_MODES = 4096  # One Triton program holds a whole column.
_ADVICE = "MeanCounts() and mean_counts() enumerate no outcomes, and work at any size."


# Pickled kernels refer to this function by name.
def simulation(program: Program, measurement: Measurement) -> Operation:
    """Return the operation from (features, weights) to the measurement's results.

    Raises:
        MemoryError: If not even one sample fits in memory.
    """
    return _SimulationOperation(program, measurement).register()


class _SimulationOperation(Operation):
    def __init__(self, program: Program, measurement: Measurement) -> None:
        self._program = program
        self._measurement = measurement
        self._runners: dict[tuple[bool, int, torch.dtype], SimulationRunner] = {}
        self._derivative_runners: dict[tuple[torch.dtype, int], CpuDerivativeRunner] = {}
        self.width = measurement.width
        self.multiplications = program.width * sum(
            instruction.multiplications for instruction in program.instructions
        )
        if isinstance(measurement, SLOSMeasurement | PolynomialExpansion):
            self._polynomial: SLOSMeasurement | PolynomialExpansion | None = measurement
            self._photon_count = _check_photon_count(measurement.degree)
            self.multiplications += measurement.multiplications
        else:
            self._polynomial = None
            self._photon_count = 0
            self.multiplications += 2 * program.modes * program.width
        if isinstance(measurement, SparseChain):
            self.multiplications += measurement.multiplications
        self._check_one_sample_fits()
        self.key = hashlib.sha256(f"{program.digest} {measurement}".encode()).hexdigest()

    def __reduce__(self) -> tuple[Any, ...]:
        return simulation, (self._program, self._measurement)

    def __call__(self, rows: Tensor, shared: Tensor) -> Tensor:
        if self._program.modes > _MAX_GPU_MODES and not rows.is_cpu:
            return self.evaluate_reference(rows, shared)
        if self._photon_count > _MAX_FLOAT32_PHOTONS:
            return super().__call__(rows.double(), shared.double()).to(rows.dtype)
        return super().__call__(rows, shared)

    def forward(self, rows: Tensor, shared: Tensor) -> Tensor:
        return self._get_runner(rows, backward=False).forward(rows, shared)

    def backward(self, gradient: Tensor, rows: Tensor, shared: Tensor) -> tuple[Tensor, Tensor]:
        return self._get_runner(rows, backward=True).backward(gradient, rows, shared)

    def get_max_order(self, rows: Tensor) -> int:
        return get_max_order(rows.dtype) if get_backend(rows) is CPU_BACKEND else 0

    def differentiate(self, shared: Tensor, rows: Tensor, directions: Tensors) -> Tensor:
        runner = self._get_derivative_runner(rows, directions)
        return runner.differentiate(shared, rows, directions)

    def backpropagate(
        self,
        gradient: Tensor,
        shared: Tensor,
        rows: Tensor,
        directions: Tensors,
        needs_gradient: Sequence[bool],
    ) -> Tensors:
        runner = self._get_derivative_runner(rows, directions)
        return runner.backpropagate(gradient, shared, rows, directions, needs_gradient)

    def get_unshared(self) -> Operation:
        return self._unshared

    def evaluate_reference(self, rows: Tensor, shared: Tensor) -> Tensor:
        if self._polynomial and not is_exporting():
            # Every transition between levels is held for each sample, and in the index tables.
            transition_count = self._polynomial.multiplications // 4
            size = transition_count * (rows.shape[0] * 4 * rows.itemsize + 32)
            self._check_memory(size, rows.shape[0], rows.device)
        return self._reference_runner(rows, shared)

    @cached_property
    def _reference_runner(self) -> ReferenceRunner:
        return ReferenceRunner(self._program, self._measurement)

    @cached_property
    def _unshared(self) -> Operation:
        return _SimulationOperation(self._program.convert_weights_to_features(), self._measurement)

    def _get_derivative_runner(self, rows: Tensor, directions: Tensors) -> CpuDerivativeRunner:
        """Return the runner of the order of `directions`, after checking that its pass fits."""
        batch_size = rows.shape[0]
        order = len(directions).bit_length()
        if self._polynomial:
            size = estimate_bytes(self._polynomial, rows.dtype, order, batch_size)
            if size > MEMORY_CHECK_THRESHOLD:
                self._check_memory(size, batch_size, CPU)
        key = rows.dtype, order
        if (runner := self._derivative_runners.get(key)) is None:
            runner = CpuDerivativeRunner(self._program, self._measurement, *key)
            self._derivative_runners[key] = runner
        return runner

    def _get_runner(self, rows: Tensor, backward: bool) -> SimulationRunner:
        """Return the runner for `rows`, after checking that their pass fits in memory."""
        key = uses_triton(rows), rows.get_device(), rows.dtype
        if (runner := self._runners.get(key)) is None:
            runner = get_backend(rows).create_simulation_runner(
                self._program, self._measurement, rows.device, rows.dtype
            )
            self._runners[key] = runner
        if (size := runner.estimate_bytes(rows.shape[0], backward)) > MEMORY_CHECK_THRESHOLD:
            self._check_memory(size, rows.shape[0], rows.device)
        return runner

    def _check_one_sample_fits(self) -> None:
        dtype = torch.float64 if self._photon_count > _MAX_FLOAT32_PHOTONS else torch.float32
        state_count = self._polynomial.state_count if self._polynomial else 0
        runner = CPU_BACKEND.create_simulation_runner(self._program, self._measurement, CPU, dtype)
        with allow_if_fits_on_gpu((self.width + 2 * state_count) * dtype.itemsize):
            self._check_memory(runner.estimate_bytes(1, backward=False), 1, CPU)

    def _check_memory(self, size: int, batch_size: int, device: torch.device) -> None:
        job = f"A batch of {batch_size:,} with {self.width:,} results each"
        if self._polynomial:
            outcomes = _describe_outcomes(self._photon_count, self._polynomial.outcome_count)
            job = f"{outcomes}; a batch of {batch_size:,}"
        advice = f"Try a smaller batch. {_ADVICE}" if batch_size > 1 else _ADVICE
        check_memory(size, device, job, advice)


def check_state_space_memory(fock_index: FockIndex, photon_count: int, outcome_bytes: int) -> None:
    """Raise `MemoryError` if the outcomes, at `outcome_bytes` each, cannot fit in memory."""
    outcome_count = fock_index.count_states(_check_photon_count(photon_count))
    size = outcome_count * outcome_bytes
    with allow_if_fits_on_gpu(size):
        job = f"{_describe_outcomes(photon_count, outcome_count)}; one sample"
        check_memory(size, CPU, job, _ADVICE)


def _describe_outcomes(photon_count: int, outcome_count: int) -> str:
    return f"{photon_count} photons have {outcome_count:,} outcomes here"


def _check_photon_count(photon_count: int) -> int:
    if photon_count > MAX_PHOTONS:
        raise ValueError(
            f"state has {photon_count:,} photons; outcomes are enumerated for {MAX_PHOTONS:,} at "
            f"most. {_ADVICE}"
        )
    return photon_count
