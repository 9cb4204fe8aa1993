"""Batches of matrix product states (MPS).

A batch is a list of sites, each shaped (count, left bond, physical dimension, right bond).
"""

from collections.abc import Sequence

import torch
from torch import Tensor

_CHUNK_SIZE = 1 << 19
# Eigenvalues that are closer than this, relative to the largest, count as degenerate.
_MIN_RELATIVE_GAP = 1e-14


def build_truncated_mps(
    vectors: Tensor, physical_dims: Sequence[int], max_bond: int | None
) -> list[Tensor]:
    """Factorise float64 `vectors` from the right into normalised, right-canonical states.

    Each cut keeps at most `max_bond` singular values. Factorising stops where no further cut could
    truncate, so the first site may span several of `physical_dims`.
    """
    count = len(vectors)
    sites = []
    remainder = vectors[..., None]
    for physical_dim in reversed(physical_dims):
        row_count = remainder.shape[1] // physical_dim
        right_bond = remainder.shape[2]
        if max_bond is None or row_count <= max_bond:
            break
        column_count = physical_dim * right_bond
        remainder = remainder.reshape(count, row_count, column_count)
        if column_count <= max_bond:
            basis = _build_identities(remainder)
        else:
            basis = _compute_leading_eigenvectors(remainder.mT @ remainder, max_bond)
            remainder = remainder @ basis
        sites.append(basis.mT.unflatten(2, (physical_dim, right_bond)))
    first_site = remainder / torch.linalg.matrix_norm(remainder, keepdim=True)
    return [first_site[:, None], *reversed(sites)]


def _build_identities(matrices: Tensor) -> Tensor:
    """Return an identity on the columns of each of `matrices`."""
    identity = torch.eye(matrices.shape[2], dtype=matrices.dtype, device=matrices.device)
    return identity.expand(len(matrices), -1, -1)


def _compute_leading_eigenvectors(gram: Tensor, count: int) -> Tensor:
    """Return the leading singular vectors from the Gram matrix, which costs less than an SVD."""
    values, vectors = torch.linalg.eigh(gram.detach())
    leading: Tensor = vectors[..., -count:]
    if not gram.requires_grad:
        return leading
    # Only the leading subspace matters, so use its first-order perturbation. The gradient of `eigh`
    # would also divide by the gaps within that subspace, which can be zero.
    dropped = vectors[..., :-count]
    gaps = values[:, None, -count:] - values[:, :-count, None]
    gaps = torch.where(gaps > _MIN_RELATIVE_GAP * values[:, -1:, None], gaps, torch.inf)
    perturbed: Tensor = leading + dropped @ (dropped.mT @ (gram - gram.detach()) @ leading / gaps)
    return perturbed


def split_first_site(mps: Sequence[Tensor], physical_dims: Sequence[int]) -> list[Tensor]:
    """Return the same states with one site for each of `physical_dims`."""
    first_site, *sites = mps
    for physical_dim in reversed(physical_dims[1 : len(physical_dims) - len(sites)]):
        count, _, joint_dim, right_bond = first_site.shape
        matrix = first_site.reshape(count, joint_dim // physical_dim, physical_dim * right_bond)
        is_tall = matrix.shape[2] <= matrix.shape[1]
        basis = _build_identities(matrix) if is_tall else torch.linalg.qr(matrix.mT).Q
        first_site = (matrix @ basis)[:, None]
        sites.insert(0, basis.mT.unflatten(2, (physical_dim, right_bond)))
    return [first_site, *sites]


def contract_mps(mps: Sequence[Tensor]) -> Tensor:
    """Return the state vectors, shaped (count, product of the physical dimensions)."""
    vectors = mps[0][:, 0]
    for site in mps[1:]:
        vectors = (vectors @ site.flatten(2)).unflatten(2, site.shape[2:]).flatten(1, 2)
    return vectors[..., 0]


def compute_mps_overlaps(x: Sequence[Tensor], y: Sequence[Tensor]) -> Tensor:
    """Return the inner products of all pairs, site by site, without building state vectors."""
    max_site_size = max(site[0].numel() for site in y)
    rows_per_chunk = max(1, _CHUNK_SIZE // (max_site_size * len(y[0])))
    chunks = []
    for first_site, *sites in zip(*(site.split(rows_per_chunk) for site in x), strict=True):
        environment = torch.einsum("xia,yib->xyab", first_site[:, 0], y[0][:, 0])
        for x_site, y_site in zip(sites, y[1:], strict=True):
            partial = torch.einsum("xyab,ybid->xyaid", environment, y_site)
            environment = torch.einsum("xaic,xyaid->xycd", x_site, partial)
        chunks.append(environment[..., 0, 0])
    return torch.cat(chunks)
