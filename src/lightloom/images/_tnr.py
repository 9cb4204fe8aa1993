"""The tensor network representation (TNR)."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightloom._checks import check_integer
from lightloom.images._gates import QubitGate
from lightloom.images._mps import (
    build_truncated_mps,
    compute_mps_overlaps,
    contract_mps,
    split_first_site,
)
from lightloom.images._pixels import convert_like, count_index_bits, pad_to_powers_of_two
from lightloom.images._qpie import AmplitudeRepresentation
from lightloom.images._representation import Fit
from lightloom.images._synthesis import synthesise_mps

# Images are factorised in chunks of this many pixels, which fit in cache.
_CHUNK_PIXELS = 1 << 18
# How much faster a multiply-add is in one large matrix product than in the small ones of an MPS.
_DENSE_SPEEDUP = 20


@dataclass(frozen=True)
class TNR(AmplitudeRepresentation):
    """Encode pixels as amplitudes ordered by nested quadrants, truncated to a matrix product state.

    Without truncation, the overlaps are those of `QPIE`. `Representation` has the methods.

    Args:
        bond: The maximum bond dimension, or None for no truncation.
        white: The value of a white pixel. By default 255 for integers, and otherwise 1.
        size: A side or a (height, width) to resize images to first.
        fit: "keep", "resize" or "pad", for a side that is not a power of two.
        shots: The number of shots that estimate each kernel entry. By default, entries are exact.
        depolarising: The probability that the state is replaced by the maximally mixed one.
        seed: Seeds the shots of every call. By default they come from PyTorch's generator.
        blank: An all-black image has no state: "error" refuses it, and "uniform" gives it the
            state of a white image.

    Example:
        >>> images = np.random.default_rng(0).random((3, 8, 8))
        >>> np.allclose(TNR(bond=None).kernel(images), QPIE().kernel(images))
        True

    References:
        Latorre, "Image compression and entanglement" (2005).
    """

    bond: int | None = 6
    fit: Fit = field(default="resize", kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.bond is not None:
            object.__setattr__(self, "bond", check_integer("bond", self.bond, 1))

    def tensors(self, image: Any) -> list[Any]:
        """Compute the matrix product state of one image.

        Args:
            image: One image, with or without channels.

        Returns:
            The right-canonical sites from coarsest to finest, each shaped (left bond, physical
            dimension, right bond).

        Example:
            >>> [site.shape for site in TNR(bond=2).tensors(np.ones((8, 8)))]
            [(1, 4, 2), (2, 4, 2), (2, 4, 1)]
        """
        sites = self._compute_sites(self._prepare_single_image(image))
        return [convert_like(site, image) for site in sites]

    def _compute_states(self, pixels: Tensor) -> Tensor:
        chunks = self._factorise_chunks(pixels)
        return torch.cat([contract_mps(mps).to(pixels.dtype) for mps in chunks])

    def _compute_overlaps(self, x: Tensor, y: Tensor | None, squared: bool) -> Tensor:
        if not self._is_mps_faster(x.shape[1:]):
            return super()._compute_overlaps(x, y, squared)
        x_mps = self._factorise(x)
        y_mps = x_mps if y is None else self._factorise(y)
        matrix = compute_mps_overlaps(x_mps, y_mps).to(x.dtype)
        matrix = (matrix + matrix.T) / 2 if y is None else matrix
        return matrix.square() if squared else matrix

    def _build_gates(self, pixels: Tensor) -> list[QubitGate]:
        return synthesise_mps([site.numpy() for site in self._compute_sites(pixels.double())])

    def _estimate_images(
        self, counts: Tensor, shape: tuple[int, ...], norm: Any
    ) -> tuple[Tensor, Tensor]:
        row_major_counts = counts[:, _compute_layout(shape).pixel_order.argsort()]
        return super()._estimate_images(row_major_counts, shape, norm)

    def _is_mps_faster(self, shape: torch.Size) -> bool:
        """Return whether an overlap costs less site by site than between state vectors."""
        if self.bond is None:
            return False
        multiply_add_count = 2 * sum(_compute_layout(shape).physical_dims) * self.bond**3
        return _DENSE_SPEEDUP * multiply_add_count <= shape.numel()

    def _factorise_chunks(self, pixels: Tensor) -> Iterator[list[Tensor]]:
        pixel_order, physical_dims = _compute_layout(pixels.shape[1:])
        for chunk in pixels.split(max(1, _CHUNK_PIXELS // len(pixel_order))):
            vectors = pad_to_powers_of_two(chunk).flatten(1)[:, pixel_order]
            # In float64, because truncating through a Gram matrix halves the significant digits.
            yield build_truncated_mps(vectors.double(), physical_dims, self.bond)

    def _factorise(self, pixels: Tensor) -> list[Tensor]:
        return [torch.cat(chunks) for chunks in zip(*self._factorise_chunks(pixels), strict=True)]

    def _compute_sites(self, pixels: Tensor) -> list[Tensor]:
        physical_dims = _compute_layout(pixels.shape[1:]).physical_dims
        mps = split_first_site(self._factorise(pixels), physical_dims)
        return [site[0].to(pixels.dtype, copy=True) for site in mps]


class _SiteLayout(NamedTuple):
    pixel_order: NDArray[np.int64]
    """The row-major index of the pixel that each amplitude holds."""
    physical_dims: list[int]


@lru_cache(maxsize=4)
def _compute_layout(shape: tuple[int, ...]) -> _SiteLayout:
    """Assign the index bits of an image (channels, height, width) to sites.

    The sites are the channel, then the halves of the longer side until a square is left, then the
    nested quadrants of that square.
    """
    channel_bit_count, row_bit_count, column_bit_count = count_index_bits(shape)
    bit_count = channel_bit_count + row_bit_count + column_bit_count
    channel_bits = tuple(range(channel_bit_count))
    row_bits = range(channel_bit_count, channel_bit_count + row_bit_count)
    column_bits = range(row_bits.stop, bit_count)
    extra_row_bit_count = max(row_bit_count - column_bit_count, 0)
    extra_column_bit_count = max(column_bit_count - row_bit_count, 0)
    half_bits = [*row_bits[:extra_row_bit_count], *column_bits[:extra_column_bit_count]]
    quadrant_bits = zip(
        row_bits[extra_row_bit_count:], column_bits[extra_column_bit_count:], strict=True
    )
    sites = [bits for bits in [channel_bits, *zip(half_bits), *quadrant_bits] if bits]
    indices = np.arange(1 << bit_count).reshape([2] * bit_count)
    pixel_order = indices.transpose([bit for bits in sites for bit in bits]).ravel()
    return _SiteLayout(pixel_order, [1 << len(bits) for bits in sites])
