"""Projections onto the physical values of noise parameters. None waits for a GPU."""

import torch
from torch import Tensor

from lightloom.backends.devices import select_float64_device, uses_triton
from lightloom.backends.operation import can_inspect

MAX_BRIGHTNESS_G2 = 0.5  # Above this product, the probability of a single photon is negative.
# Each iteration scales a small eigenvalue by 1.5, so this many resolve 1e-11 of the norm.
_SIGN_ITERATION_COUNT = 64
_MIN_EIGENVALUE_TOLERANCE = 1e-12


def project_probabilities(values: Tensor) -> Tensor:
    """Clamp `values` to [0, 1]. NaN becomes 0.5."""
    return values.nan_to_num(0.5).clamp(0, 1)


def limit_product(values: Tensor, factors: Tensor) -> Tensor:
    """Reduce `values` until `values * factors` is at most `MAX_BRIGHTNESS_G2` in every mode."""
    if values.ndim < factors.ndim:
        factors = factors.amax()
    # The margin keeps the rounded quotient feasible in exact arithmetic too.
    limit = MAX_BRIGHTNESS_G2 * (1 - 2 * torch.finfo(values.dtype).eps)
    return torch.where(values * factors > MAX_BRIGHTNESS_G2, limit / factors, values)


def complete_gram_matrix(matrix: Tensor) -> Tensor:
    """Return the Hermitian matrix with a unit diagonal and the upper triangle of `matrix`."""
    upper = matrix.triu(1)
    return upper + upper.mH + torch.eye(len(upper), dtype=upper.dtype, device=upper.device)


def project_gram_matrix(matrix: Tensor) -> Tensor:
    """Return a positive semidefinite matrix with a unit diagonal, near `matrix`.

    Only the upper triangle is read, and it is unchanged if it is feasible up to rounding. Otherwise
    the negative eigenvalues are set to zero, and the diagonal is scaled back to one.
    """
    wide_dtype = torch.promote_types(matrix.dtype, torch.float64)
    gram = complete_gram_matrix(matrix.to(select_float64_device(matrix), wide_dtype))
    tolerance = len(matrix) * max(torch.finfo(matrix.dtype).eps, _MIN_EIGENVALUE_TOLERANCE)
    if uses_triton(gram) or not can_inspect(gram) or not _is_semidefinite(gram, tolerance):
        gram = gram.nan_to_num(0.0, 1.0, -1.0)
        gram = gram / gram.abs().clamp(min=1)
        negative_part = _compute_negative_part(gram)
        positive_part = gram - negative_part
        scales = positive_part.diagonal().real.rsqrt()
        repaired = complete_gram_matrix(positive_part * scales[:, None] * scales)
        gram = torch.where(torch.linalg.matrix_norm(negative_part) > tolerance, repaired, gram)
    return gram.to(matrix.device, matrix.dtype)


def _is_semidefinite(gram: Tensor, tolerance: float) -> bool:
    shifted = gram + tolerance * torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
    return bool(gram.isfinite().all()) and not torch.linalg.cholesky_ex(shifted).info


def _compute_negative_part(gram: Tensor) -> Tensor:
    """Return the part of a Hermitian matrix that has negative eigenvalues."""
    if not uses_triton(gram):
        eigenvalues, vectors = torch.linalg.eigh(gram)
        negative_part: Tensor = (vectors * eigenvalues.clamp(max=0)) @ vectors.mH
        return negative_part
    # On CUDA, `eigh` waits for the device. The Newton-Schulz iteration for the sign does not.
    sign = gram / len(gram)
    for _ in range(_SIGN_ITERATION_COUNT):
        sign = torch.addmm(sign, sign, sign.mH @ sign, beta=1.5, alpha=-0.5)
    return (gram - sign.mH @ gram) / 2
