"""Permanents as a differentiable operation."""

import math
from typing import Any, cast

import torch
from torch import Tensor

from lightloom.backends.balancing import MatrixBalancer
from lightloom.backends.dispatch import CPU_BACKEND, Backend, PermanentRunner, get_backend
from lightloom.backends.glynn import MAX_FLOAT32_ROWS, Glynn
from lightloom.backends.memory import check_memory
from lightloom.backends.operation import Operation, cached_operation, is_untracked_cpu_tensor
from lightloom.backends.operation_counter import get_active_counter
from lightloom.backends.torch_compat import is_exporting


@cached_operation
def get_permanent_operation(counts: tuple[int, ...]) -> Operation:
    """Return the operation from matrices to their permanents, both as pairs of reals.

    A matrix is shaped (len(counts), sum(counts)), and its row i is repeated `counts[i]` times.
    """
    return _PermanentOperation(Glynn(counts)).register()


def compute_permanents(matrices: Tensor, counts: tuple[int, ...]) -> Tensor:
    """Return the permanents of complex `matrices`, whose row i is repeated `counts[i]` times."""
    operation = get_permanent_operation(counts)
    if is_untracked_cpu_tensor(matrices):
        return cast(_PermanentOperation, operation).compute_on_cpu(matrices)
    batch_shape = matrices.shape[:-2]
    pairs = torch.view_as_real(matrices.resolve_conj())
    rows = pairs.reshape(math.prod(batch_shape), 2 * len(counts) * sum(counts))
    return torch.view_as_complex(operation(rows, rows.new_empty(0)).view(*batch_shape, 2))


class _PermanentOperation(Operation):
    width = 2

    def __init__(self, glynn: Glynn) -> None:
        glynn.check_limits("A")
        self.key = "permanents_" + "_".join(map(str, glynn.counts))
        self.multiplications = glynn.multiplications
        self._glynn = glynn
        self._size = glynn.size
        self._balancer = MatrixBalancer(glynn)
        self._runners: dict[tuple[Backend, torch.dtype], PermanentRunner] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_operation, (self._glynn.counts,)

    def __call__(self, rows: Tensor, shared: Tensor) -> Tensor:
        if self._size > MAX_FLOAT32_ROWS:
            return super().__call__(rows.double(), shared.double()).to(rows.dtype)
        return super().__call__(rows, shared)

    def compute_on_cpu(self, matrices: Tensor) -> Tensor:
        """Run the kernel on complex `matrices` for which `is_untracked_cpu_tensor` holds.

        The views that convert them to rows and back would take longer than a small permanent.
        """
        dtype = matrices.dtype
        if self._size > MAX_FLOAT32_ROWS and dtype != torch.complex128:
            return self.compute_on_cpu(matrices.to(torch.complex128)).to(dtype)
        results = matrices.new_empty(matrices.shape[:-2])
        batch_size = results.numel()
        if counter := get_active_counter():
            counter.multiplications += batch_size * self.multiplications
        runner: Any = self._get_runner(CPU_BACKEND, dtype.to_real())
        runner.fill_results(results, matrices.contiguous(), batch_size)
        return results

    def forward(self, rows: Tensor, shared: Tensor) -> Tensor:
        return self._get_runner(get_backend(rows), rows.dtype)(rows)

    def backward(self, gradient: Tensor, rows: Tensor, shared: Tensor) -> tuple[Tensor, Tensor]:
        runner = self._get_runner(get_backend(rows), rows.dtype)
        return runner(rows, gradient), torch.empty_like(shared)

    def evaluate_reference(self, rows: Tensor, shared: Tensor) -> Tensor:
        if rows.requires_grad and torch.is_grad_enabled() and not is_exporting():
            batch_size = rows.shape[0]
            term_count = self._glynn.term_count
            check_memory(
                6 * batch_size * term_count * self._size * rows.itemsize,
                rows.device,
                f"Differentiating {batch_size:,} permanents of {term_count:,} terms in PyTorch",
                "First derivatives on the CPU or on CUDA do not need this memory.",
            )
        matrices, _, exponents = self._balancer.balance(rows)
        sums = self._glynn.compute_reference_sum(matrices)
        return self._balancer.restore_scale(sums, exponents[:, None])

    def _get_runner(self, backend: Backend, dtype: torch.dtype) -> PermanentRunner:
        if (runner := self._runners.get((backend, dtype))) is None:
            runner = backend.create_permanent_runner(self._glynn, dtype)
            self._runners[backend, dtype] = runner
        return runner


def _restore_operation(counts: tuple[int, ...]) -> Operation:
    """Unpickle an operation. The cached function is a closure, which pickle cannot name."""
    return get_permanent_operation(counts)
