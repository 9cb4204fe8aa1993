"""Permanents and their gradients on a GPU."""

import torch
from torch import Tensor

from lightloom.backends.balancing import MatrixBalancer
from lightloom.backends.cuda.glynn import get_terms
from lightloom.backends.glynn import Glynn


class CudaPermanentRunner:
    def __init__(self, glynn: Glynn) -> None:
        self._glynn = glynn
        self._balancer = MatrixBalancer(glynn)

    def __call__(self, rows: Tensor, gradient: Tensor | None = None) -> Tensor:
        """Return the permanents as pairs or, given their `gradient`, that of the matrices."""
        terms = get_terms(self._glynn.counts, rows.device, rows.dtype.to_complex())
        results = rows.new_empty(len(rows), 2 if gradient is None else rows.shape[1])
        chunk_size = terms.get_max_batch_size(self._glynn.size)
        for start in range(0, len(rows), chunk_size):
            chunk = slice(start, start + chunk_size)
            matrices, entry_exponents, sum_exponents = self._balancer.balance(rows[chunk])
            if gradient is None:
                values = terms.compute_sum(matrices)
                exponents = sum_exponents[:, None]
            else:
                cotangents = torch.complex(*gradient[chunk, None, None].unbind(-1))
                values = terms.compute_derivatives(matrices).conj() * cotangents
                exponents = entry_exponents + sum_exponents[:, None, None, None]
            results[chunk] = self._balancer.restore_scale(values, exponents).flatten(1)
        return results
