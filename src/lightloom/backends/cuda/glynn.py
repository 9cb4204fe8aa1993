"""Glynn's sum for a batch of matrices, and its derivatives.

The rows are split into two halves, so that a term is a pair (outer, inner) of their points. One
matrix product gives each half's column sums, and a term's factor is then one addition. That is as
cheap as Gray-code order, but the terms are independent and rows may be repeated.
"""

import math
from functools import lru_cache

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from lightloom.backends.cuda.language import (
    accumulate_complex,
    ceil_div,
    get_program_id,
    inline,
    kernel,
    load_complex,
    store_complex,
    upload,
)
from lightloom.backends.devices import retain_for_cuda_graph
from lightloom.backends.glynn import Glynn

# By the maximum term count: the matrices, outer points and inner points in a tile.
_TILES = {32: (8, 4, 4), 4096: (1, 16, 16), math.inf: (1, 4, 128)}
MAX_COLUMN_SUMS = 1 << 23


@inline
def _load_factors(
    outer: tl.tensor, inner: tl.tensor, outer_mask: tl.tensor, inner_mask: tl.tensor
) -> tl.tensor:
    outer_re, outer_im = load_complex(outer, 1, outer_mask)
    inner_re, inner_im = load_complex(inner, 1, inner_mask)
    return outer_re + inner_re, outer_im + inner_im


@inline
def _replace_zeros(re: tl.tensor, im: tl.tensor) -> tl.tensor:
    """Replace factors too small to divide by with 1, and flag them. Column norms are near 1."""
    is_zero = re * re + im * im < (1e-22 if re.dtype == tl.float32 else 1e-36)
    return tl.where(is_zero, 1.0, re), tl.where(is_zero, 0.0, im), is_zero.to(tl.int32)


@kernel()
def sum_terms(
    results: tl.tensor,
    sums: tl.tensor,
    weights: tl.tensor,
    batch_size: tl.int64,
    size: tl.int64,
    first_outer: tl.int64,
    outer_count: tl.int64,
    first_inner: tl.int64,
    inner_count: tl.int64,
    DERIVATIVES: tl.constexpr,
    MATRICES: tl.constexpr,
    OUTERS: tl.constexpr,
    INNERS: tl.constexpr,
) -> None:
    """Sum the terms of each matrix and outer point, or differentiate that sum by each column sum.

    `sums` and the derivatives are (batch, size, points). A term's weight is the product of the
    `weights` of its two points.
    """
    outer_block_count = (outer_count + OUTERS - 1) // OUTERS
    point_count = outer_count + inner_count
    program = get_program_id()
    matrix = program // outer_block_count * MATRICES + tl.arange(0, MATRICES)[:, None, None]
    outer = program % outer_block_count * OUTERS + tl.arange(0, OUTERS)[None, :, None]
    outer_mask = (matrix < batch_size) & (outer < outer_count)
    outer_offset = 2 * (matrix * size * point_count + first_outer + outer)
    outer_sums = sums + outer_offset
    outer_re, outer_im = load_complex(weights + 2 * (first_outer + outer), 1, outer < outer_count)
    total_re = tl.full((MATRICES, OUTERS, INNERS), 0.0, outer_re.dtype)
    total_im = total_re
    for block in range(0, inner_count, INNERS):
        inner = block + tl.arange(0, INNERS)[None, None, :]
        inner_mask = (matrix < batch_size) & (inner < inner_count)
        inner_sums = sums + 2 * (matrix * size * point_count + first_inner + inner)
        inner_weights = weights + 2 * (first_inner + inner)
        inner_re, inner_im = load_complex(inner_weights, 1, inner < inner_count)
        re = tl.broadcast_to(outer_re * inner_re - outer_im * inner_im, total_re.shape)
        im = tl.broadcast_to(outer_re * inner_im + outer_im * inner_re, total_re.shape)
        zero_count = tl.full(total_re.shape, 0, tl.int32)
        for column in range(0, 2 * size * point_count, 2 * point_count):
            f_re, f_im = _load_factors(
                outer_sums + column, inner_sums + column, outer_mask, inner_mask
            )
            if DERIVATIVES:
                f_re, f_im, is_zero = _replace_zeros(f_re, f_im)
                zero_count += is_zero
            product_re = re * f_re - im * f_im
            im = re * f_im + im * f_re
            re = product_re
        if DERIVATIVES:
            for column in range(0, 2 * size * point_count, 2 * point_count):
                f_re, f_im = _load_factors(
                    outer_sums + column, inner_sums + column, outer_mask, inner_mask
                )
                f_re, f_im, is_zero = _replace_zeros(f_re, f_im)
                scale = tl.where(zero_count == is_zero, 1 / (f_re * f_re + f_im * f_im), 0.0)
                f_re *= scale
                f_im *= scale
                d_re = tl.sum(re * f_re + im * f_im, 2, keep_dims=True)
                d_im = tl.sum(im * f_re - re * f_im, 2, keep_dims=True)
                target = results + outer_offset + column
                accumulate_complex(target, d_re, d_im, outer_mask, inner_count * block > 0)
            tl.debug_barrier()
        else:
            total_re += re
            total_im += im
    if not DERIVATIVES:
        sum_re = tl.sum(total_re, 2, keep_dims=True)
        sum_im = tl.sum(total_im, 2, keep_dims=True)
        store_complex(results + 2 * (matrix * outer_count + outer), 1, sum_re, sum_im, outer_mask)


class GlynnTerms:
    """Sums for complex matrices (batch, len(counts), columns) with column norms of about 1 or less.

    Matrix products are in double precision, which PyTorch's TF32 setting does not affect.
    """

    def __init__(self, glynn: Glynn, device: torch.device, dtype: torch.dtype) -> None:
        self._dtype = dtype
        radices = glynn.radices

        def count_points(rows: range) -> int:
            return math.prod(radices[row] for row in rows)

        splits = [(range(row), range(row, len(radices))) for row in range(len(radices) + 1)]
        halves = min(splits, key=lambda split: sum(map(count_points, split)))
        tables = []
        weights = []
        for rows in sorted(halves, key=count_points, reverse=True):
            table = np.zeros((len(radices), count_points(rows)), complex)
            grids = np.meshgrid(*(glynn.points[row] for row in rows))
            for row, points in zip(rows, grids, strict=True):
                table[row] = points.ravel()
            tables.append(table)
            weights.append(table[list(rows)].prod(0))
        self._points = torch.tensor(np.concatenate(tables, 1), device=device)
        self._weights = torch.view_as_real(upload(np.concatenate(weights), device, dtype))
        self._outer_count = len(weights[0])
        self._halves = (0, self._outer_count), (self._outer_count, len(weights[1]))
        self._tile = next(tile for limit, tile in _TILES.items() if glynn.term_count <= limit)

    def get_max_batch_size(self, column_count: int) -> int:
        return max(1, MAX_COLUMN_SUMS // (column_count * self._points.shape[1]))

    def compute_sum(self, matrices: Tensor) -> Tensor:
        """Return what `Glynn.compute_reference_sum` does."""
        results = matrices.new_empty(len(matrices), self._outer_count)
        self._launch(results, self._compute_column_sums(matrices), *self._halves)
        return results.sum(1)

    def compute_derivatives(self, matrices: Tensor) -> Tensor:
        """Return the derivative of the sum by each entry."""
        sums = self._compute_column_sums(matrices)
        derivatives = torch.empty_like(sums)
        self._launch(derivatives, sums, *self._halves)
        self._launch(derivatives, sums, *self._halves[::-1])
        return (derivatives.to(torch.complex128) @ self._points.T).mT.to(self._dtype)

    def compute_minors(self, matrices: Tensor) -> Tensor:
        """Return the sum with each column left out, shaped (batch, columns)."""
        sums = self._compute_column_sums(matrices)
        derivatives = torch.empty_like(sums)
        self._launch(derivatives, sums, *self._halves)
        return derivatives[..., : self._outer_count].sum(2)

    def _compute_column_sums(self, matrices: Tensor) -> Tensor:
        transposed = matrices.mT.to(torch.complex128, memory_format=torch.contiguous_format)
        return (transposed @ self._points).to(self._dtype).contiguous()

    def _launch(
        self, results: Tensor, sums: Tensor, outer: tuple[int, int], inner: tuple[int, int]
    ) -> None:
        batch_size, size, _ = sums.shape
        sum_terms(
            ceil_div(batch_size, self._tile[0]) * ceil_div(outer[1], self._tile[1]),
            torch.view_as_real(results),
            torch.view_as_real(sums),
            self._weights,
            batch_size,
            size,
            *outer,
            *inner,
            results.ndim == 3,
            *self._tile,
            num_warps=1,
        )


_build_terms = lru_cache(maxsize=64)(GlynnTerms)


def get_terms(counts: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> GlynnTerms:
    """Return the cached terms for rows with multiplicities `counts`, in the complex `dtype`."""
    return retain_for_cuda_graph(_build_terms(Glynn(counts), device, dtype), device)
