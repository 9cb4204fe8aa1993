"""Scaling a matrix's rows and columns by powers of two, so that its permanent cannot overflow."""

import numpy as np
import torch
from torch import Tensor

from lightloom.backends.devices import DeviceConstant
from lightloom.backends.glynn import Glynn


class MatrixBalancer:
    """The balancing of the CPU's permanent kernel, in PyTorch operations."""

    def __init__(self, glynn: Glynn) -> None:
        self._shape = len(glynn.counts), glynn.size
        self._mantissa, self._exponent = glynn.compute_scale()
        self._row_counts = DeviceConstant(np.array(glynn.counts))

    def balance(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Balance matrices that are flattened to rows of real pairs.

        Returns:
            The complex matrices, the binary exponent applied to each entry, and the exponent that
            turns each Glynn sum into the original permanent.
        """
        pairs = rows.reshape(rows.shape[0], *self._shape, 2)
        row_logs = _compute_log_norms(pairs, (2, 3))
        row_exponents = (row_logs.amax(1, keepdim=True) - row_logs).floor()
        pairs = _ldexp(pairs, row_exponents)
        column_exponents = _compute_log_norms(pairs, (1, 3)).floor()
        matrices = torch.complex(*_ldexp(pairs, -column_exponents).unbind(-1))
        row_counts = self._row_counts.on(rows.device, rows.dtype)
        row_total = (row_exponents.flatten(1) * row_counts).sum(1)
        sum_exponents = self._exponent + column_exponents.sum((1, 2, 3)) - row_total
        return matrices, row_exponents - column_exponents, sum_exponents

    def restore_scale(self, values: Tensor, exponents: Tensor) -> Tensor:
        """Return complex Glynn sums or their derivatives at the original scale, as pairs."""
        return _ldexp(torch.stack([values.real, values.imag], -1) * self._mantissa, exponents)


def _compute_log_norms(pairs: Tensor, dims: tuple[int, int]) -> Tensor:
    """Return the binary logarithms of the 1-norms over `dims`, or 0 where they vanish."""
    norms = pairs.detach().abs().sum(dims, keepdim=True)
    return torch.where(norms > 0, norms, 1).log2()


def _ldexp(values: Tensor, exponents: Tensor) -> Tensor:
    half = (exponents / 2).floor()  # The whole power may be out of range where the product is not.
    return values * half.exp2() * (exponents - half).exp2()
