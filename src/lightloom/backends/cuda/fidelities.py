"""A matrix of fidelities on a GPU.

For a few photons in distinct modes, one thread keeps the product A(y)†·A(x) of a pair in registers
and computes its permanent there. Other states, and gradients, go through matrix products and
`GlynnTerms`, one block of pairs at a time.
"""

# Triton would take an annotation of a growing tuple as one of its own types.
# mypy: disable-error-code="assignment"

import math
from collections.abc import Iterator

import torch
import triton.language as tl
from torch import Tensor

from lightloom.backends.cuda.glynn import GlynnTerms, get_terms
from lightloom.backends.cuda.language import ceil_div, get_program_id, inline, kernel
from lightloom.backends.glynn import Glynn

_MAX_FUSED_PHOTONS = 6  # Larger products do not fit a thread's registers.
_FUSED_TILES = {torch.float32: (8, 32), torch.float64: (4, 32)}


@inline
def _load_tuple(pointer: tl.tensor, stride: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    values = ()
    for index in tl.static_range(COUNT):
        values += (tl.load(pointer + index * stride),)
    return values


@inline
def _accumulate_mode(products: tl.tensor, x: tl.tensor, y: tl.tensor, N: tl.constexpr) -> tl.tensor:
    """Add conj(y[row])·x[column] to the pair at `products[2·(N·row + column)]`."""
    sums = ()
    for row in tl.static_range(0, 2 * N, 2):
        for column in tl.static_range(0, 2 * N, 2):
            re = products[N * row + column] + y[row] * x[column] + y[row + 1] * x[column + 1]
            im = products[N * row + column + 1] + y[row] * x[column + 1] - y[row + 1] * x[column]
            sums += (re, im)
    return sums


@inline
def _sum_glynn_terms(
    products: tl.tensor, sums: tl.tensor, ROW: tl.constexpr, N: tl.constexpr
) -> tl.tensor:
    """Sum over the signs of the rows from `ROW` on, given the column sums of the earlier rows."""
    if ROW == N:
        re = sums[0]
        im = sums[1]
        for column in tl.static_range(2, 2 * N, 2):
            product_re = re * sums[column] - im * sums[column + 1]
            im = re * sums[column + 1] + im * sums[column]
            re = product_re
    else:
        plus = ()
        minus = ()
        for index in tl.static_range(2 * N):
            plus += (sums[index] + products[2 * N * ROW + index],)
            minus += (sums[index] - products[2 * N * ROW + index],)
        re, im = _sum_glynn_terms(products, plus, ROW + 1, N)
        minus_re, minus_im = _sum_glynn_terms(products, minus, ROW + 1, N)
        re -= minus_re
        im -= minus_im
    return re, im


@kernel()
def compute_fidelities(
    results: tl.tensor,
    x_points: tl.tensor,
    y_points: tl.tensor,
    height: tl.int64,
    width: tl.int64,
    mode_count: tl.int64,
    symmetric: tl.int64,
    N: tl.constexpr,
    TILE_HEIGHT: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
) -> None:
    """`x_points` is (height, modes, N, 2), and `y_points` is (modes, N, 2, width)."""
    tiles_per_row = (width + TILE_WIDTH - 1) // TILE_WIDTH
    top = get_program_id() // tiles_per_row * TILE_HEIGHT
    left = get_program_id() % tiles_per_row * TILE_WIDTH
    if (symmetric == 0) | (top < left + TILE_WIDTH):
        row = top + tl.arange(0, TILE_HEIGHT)[:, None]
        column = left + tl.arange(0, TILE_WIDTH)[None, :]
        x = x_points + tl.minimum(row, height - 1) * mode_count * (2 * N)
        y = y_points + tl.minimum(column, width - 1)
        zeros = tl.full((TILE_HEIGHT, TILE_WIDTH), 0.0, results.dtype.element_ty)
        products = (zeros,) * (2 * N * N)
        for mode in range(mode_count):
            x_row = _load_tuple(x + mode * (2 * N), 1, 2 * N)
            y_row = _load_tuple(y + mode * (2 * N) * width, width, 2 * N)
            products = _accumulate_mode(products, x_row, y_row, N)
        re, im = _sum_glynn_terms(products, products, 1, N)
        fidelity = (re * re + im * im) * (0.25 ** (N - 1))
        fidelity = tl.where((symmetric != 0) & (row == column), 1.0, fidelity)
        mask = (row < height) & (column < width)
        tl.store(results + row * width + column, fidelity, mask & (symmetric * row <= column))
        if symmetric != 0:
            tl.store(results + column * width + row, fidelity, mask & (row < column))


class CudaFidelityRunner:
    def __init__(
        self, glynn: Glynn, mode_count: int, symmetric: bool, scale: float, dtype: torch.dtype
    ) -> None:
        self._glynn = glynn
        self._mode_count = mode_count
        self._symmetric = symmetric
        self._scale = scale
        self._tile = _FUSED_TILES[dtype]
        self._is_fused = glynn.size == len(glynn.counts) <= _MAX_FUSED_PHOTONS

    def forward(self, rows: Tensor, shared: Tensor) -> Tensor:
        x, y = self._view_points(rows, shared)
        results = rows.new_empty(len(x), len(y))
        if self._is_fused and results.numel():
            compute_fidelities(
                ceil_div(len(x), self._tile[0]) * ceil_div(len(y), self._tile[1]),
                results,
                rows,
                shared.view(len(y), -1).T.contiguous(),
                *results.shape,
                self._mode_count,
                int(self._symmetric),
                self._glynn.size,
                *self._tile,
            )
            return results
        for terms, x_slice, y_slice, products in self._iterate_blocks(x, y):
            amplitudes = torch.view_as_real(terms.compute_sum(products) * self._scale)
            block = amplitudes.square_().sum(1).view_as(results[x_slice, y_slice])
            if self._symmetric and x_slice == y_slice:
                block = (block.triu(1) + block.triu(1).T).fill_diagonal_(1)
            elif self._symmetric:
                results[y_slice, x_slice] = block.T
            results[x_slice, y_slice] = block
        return results

    def backward(self, gradient: Tensor, rows: Tensor, shared: Tensor) -> tuple[Tensor, Tensor]:
        x, y = self._view_points(rows, shared)
        x_gradient = torch.zeros_like(x, dtype=torch.complex128)
        y_gradient = torch.zeros_like(y, dtype=torch.complex128)
        for terms, x_slice, y_slice, products in self._iterate_blocks(x, y):
            weights = gradient[x_slice, y_slice]
            if self._symmetric:
                weights = weights + gradient[y_slice, x_slice].T
                weights = weights.triu(x_slice.start - y_slice.start + 1)
            derivatives = terms.compute_derivatives(products) * self._scale
            # A permanent is linear in each column, so its derivatives also give its value.
            amplitudes = (derivatives[..., 0] * products[..., 0]).sum(1)
            cotangents = derivatives.conj() * (2 * weights.flatten() * amplitudes)[:, None, None]
            cotangents = cotangents.unflatten(0, weights.shape).to(torch.complex128)
            x_block = x[x_slice].to(torch.complex128)
            y_block = y[y_slice].to(torch.complex128)
            x_gradient[x_slice] += torch.einsum("xyrc,ykr->xkc", cotangents, y_block)
            y_gradient[y_slice] += torch.einsum("xyrc,xkc->ykr", cotangents.conj(), x_block)
        return (
            torch.view_as_real(x_gradient.to(x.dtype)).flatten(1),
            torch.view_as_real(y_gradient.to(y.dtype)).flatten(),
        )

    def _view_points(self, rows: Tensor, shared: Tensor) -> tuple[Tensor, Tensor]:
        x = rows.unflatten(1, (self._mode_count, -1, 2))
        y = shared.unflatten(0, (-1, self._mode_count, len(self._glynn.counts), 2))
        return torch.view_as_complex(x), torch.view_as_complex(y)

    def _iterate_blocks(
        self, x: Tensor, y: Tensor
    ) -> Iterator[tuple[GlynnTerms, slice, slice, Tensor]]:
        """Yield each block's slices and products. If symmetric, none is below the diagonal."""
        terms = get_terms(self._glynn.counts, x.device, x.dtype)
        max_pairs = terms.get_max_batch_size(self._glynn.size)
        height = max(1, min(len(x), max(math.isqrt(max_pairs), max_pairs // max(len(y), 1))))
        width = height if self._symmetric else max_pairs // height
        for top in range(0, len(x), height):
            x_slice = slice(top, top + height)
            for left in range(top * self._symmetric, len(y), width):
                y_slice = slice(left, left + width)
                x_block = x[x_slice].to(torch.complex128)
                y_block = y[y_slice].to(torch.complex128)
                products = torch.einsum("ykr,xkc->xyrc", y_block.conj(), x_block)
                yield terms, x_slice, y_slice, products.to(x.dtype).flatten(0, 1)
