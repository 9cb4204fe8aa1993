"""A product of sparse real matrices whose entries are inputs, applied to each sample's vector."""

import hashlib
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from lightloom.backends.devices import DeviceConstant
from lightloom.backends.fock_index import IntArray


class SparseChain:
    """A sample's row holds a vector of `sizes[0]` values, then `factor_count` factors.

    Matrix i maps `sizes[i]` values to `sizes[i + 1]`. Each of its entries adds the value `source`
    times the factor `factor` to the value `target`.

    Attributes:
        matrices: For each matrix, the (3, entry count) indices of sources, factors and targets.
        state_count: The number of values in all vectors together.
    """

    def __init__(
        self, factor_count: int, sizes: Sequence[int], matrices: Sequence[IntArray]
    ) -> None:
        self.factor_count = factor_count
        self.sizes = tuple(sizes)
        self.matrices = tuple(matrices)
        self.width = sizes[-1]
        self.state_count = sum(sizes)
        self.multiplications = sum(matrix.shape[1] for matrix in matrices)
        self._constants = [DeviceConstant(matrix) for matrix in matrices]

    def __repr__(self) -> str:
        digest = hashlib.sha256(repr([matrix.shape for matrix in self.matrices]).encode())
        for matrix in self.matrices:
            digest.update(np.ascontiguousarray(matrix).data)
        return f"SparseChain({self.factor_count}, {self.sizes}, {digest.hexdigest()})"

    def evaluate_reference(self, rows: Tensor) -> Tensor:
        """Apply the matrices with PyTorch operations, to (batch, sizes[0] + factor_count) rows."""
        values, factors = rows.T.split([self.sizes[0], self.factor_count])
        for size, matrix in zip(self.sizes[1:], self._constants, strict=True):
            sources, factor_indices, targets = matrix.on(rows.device).unbind()
            terms = values.index_select(0, sources) * factors.index_select(0, factor_indices)
            values = terms.new_zeros(size, terms.shape[1]).index_add(0, targets, terms)
        result: Tensor = values.T
        return result
