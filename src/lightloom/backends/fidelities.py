"""The fidelities between two batches of Fock states, as a differentiable operation."""

import math
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lightloom.backends.devices import get_constant
from lightloom.backends.dispatch import Backend, Runner, get_backend
from lightloom.backends.glynn import MAX_FLOAT32_ROWS, Glynn
from lightloom.backends.memory import check_memory
from lightloom.backends.operation import Operation
from lightloom.backends.torch_compat import are_transforms_active, is_exporting

_REFERENCE_BLOCK_BYTES = 256 << 20


class Fidelities:
    """Computes |perm(A(y)†·A(x)) / ∏ photon_counts!|², where A are columns of unitaries.

    `photon_counts[c]` photons enter column c.
    """

    def __init__(self, mode_count: int, photon_counts: tuple[int, ...]) -> None:
        glynn = Glynn(photon_counts)
        glynn.check_limits("state")
        self._mode_count = mode_count
        self._photon_counts = photon_counts
        self._pair_cost = 4 * mode_count * len(photon_counts) * glynn.size + glynn.multiplications
        self._photon_columns = [
            column for column, count in enumerate(photon_counts) for _ in range(count)
        ]
        self._cross = _FidelityOperation(mode_count, photon_counts, False, 0, 0).register()
        self._gram = _FidelityOperation(mode_count, photon_counts, True, 0, 0).register()

    def __reduce__(self) -> tuple[Any, ...]:
        return Fidelities, (self._mode_count, self._photon_counts)

    def __call__(self, x: Tensor, y: Tensor | None) -> Tensor:
        """Compare points shaped (points, modes, columns, 2); without `y`, `x` with itself."""
        dtype = x.dtype
        photon_count = len(self._photon_columns)
        symmetric = y is None
        if photon_count > MAX_FLOAT32_ROWS:
            x = x.double()
        y = x if y is None else y.to(x.dtype)
        if photon_count != len(self._photon_counts):
            x = x[:, :, get_constant(self._photon_columns, x.device)]
        key = (self._gram if symmetric else self._cross).key
        operation = _FidelityOperation(
            self._mode_count, self._photon_counts, symmetric, y.shape[0], self._pair_cost, key
        )
        return operation(x.flatten(1), y.flatten()).to(dtype)


class _FidelityOperation(Operation):
    """The rows are the x, with one column for each photon. All the y are shared.

    The key omits the width, so that one compiled graph serves any number of points. If `symmetric`,
    x and y must be the same points, and only the sum of their gradients is meaningful. One entry
    takes `pair_cost` multiply-adds.
    """

    def __init__(
        self,
        mode_count: int,
        photon_counts: tuple[int, ...],
        symmetric: bool,
        width: int,
        pair_cost: int,
        key: str = "",
    ) -> None:
        self._mode_count = mode_count
        self._photon_counts = photon_counts
        self._symmetric = symmetric
        self.width = width
        self.key = key or f"fidelities {mode_count} {photon_counts} {symmetric}"
        self.multiplications = width * pair_cost // (1 + symmetric)

    def forward(self, rows: Tensor, shared: Tensor) -> Tensor:
        self._check_memory(rows, shared, 1)
        return self._get_runner(rows).forward(rows, shared)

    def backward(self, gradient: Tensor, rows: Tensor, shared: Tensor) -> tuple[Tensor, Tensor]:
        return self._get_runner(rows).backward(gradient, rows, shared)

    def evaluate_reference(self, rows: Tensor, shared: Tensor) -> Tensor:
        glynn = Glynn(self._photon_counts)
        x = torch.complex(*rows.unflatten(1, (self._mode_count, glynn.size, 2)).unbind(-1))
        y_shape = self._count_y_points(shared), self._mode_count, len(glynn.counts), 2
        y = torch.complex(*shared.view(y_shape).unbind(-1))
        if is_exporting():  # The number of points may be symbolic.
            matrix = _compute_reference_block(glynn, x, y)
        else:
            pair_size = 6 * (glynn.term_count + len(glynn.counts)) * glynn.size
            row_bytes = pair_size * rows.itemsize * max(1, y.shape[0])
            blocks = x.split(max(1, _REFERENCE_BLOCK_BYTES // row_bytes))
            # Function transforms cannot recompute a block, so they keep all intermediate values.
            recompute = len(blocks) > 1 and not are_transforms_active()
            self._check_memory(rows, shared, 2 if recompute else pair_size)
            matrix = torch.cat(
                [
                    checkpoint(_compute_reference_block, glynn, block, y, use_reentrant=False)
                    if recompute
                    else _compute_reference_block(glynn, block, y)
                    for block in blocks
                ]
            )
        if not self._symmetric:
            return matrix
        upper = matrix.triu(1)
        return upper + upper.mT + torch.eye(upper.shape[0], dtype=upper.dtype, device=upper.device)

    def _get_runner(self, rows: Tensor) -> Runner:
        return _create_runner(
            get_backend(rows), self._mode_count, self._photon_counts, self._symmetric, rows.dtype
        )

    def _count_y_points(self, shared: Tensor) -> int:
        return shared.shape[0] // (2 * self._mode_count * len(self._photon_counts))

    def _check_memory(self, rows: Tensor, shared: Tensor, pair_size: int) -> None:
        height = rows.shape[0]
        width = self._count_y_points(shared)
        check_memory(
            height * width * pair_size * rows.itemsize,
            rows.device,
            f"A kernel matrix of {height:,} by {width:,} points",
            "Pass fewer points at a time.",
        )


def _compute_amplitude_scale(glynn: Glynn) -> float:
    """Return the factor that turns Glynn's sum into an amplitude."""
    return math.ldexp(*glynn.compute_scale(math.prod(map(math.factorial, glynn.counts))))


def _compute_reference_block(glynn: Glynn, x: Tensor, y: Tensor) -> Tensor:
    products = torch.einsum("ykr,xkc->xyrc", y.conj(), x)
    amplitudes = glynn.compute_reference_sum(products) * _compute_amplitude_scale(glynn)
    return amplitudes.real.square() + amplitudes.imag.square()


@lru_cache(maxsize=64)
def _create_runner(
    backend: Backend,
    mode_count: int,
    photon_counts: tuple[int, ...],
    symmetric: bool,
    dtype: torch.dtype,
) -> Runner:
    glynn = Glynn(photon_counts)
    scale = _compute_amplitude_scale(glynn)
    return backend.create_fidelity_runner(glynn, mode_count, symmetric, scale, dtype)
