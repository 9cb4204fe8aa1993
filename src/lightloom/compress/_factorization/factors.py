"""The optimal low-rank factors of a matrix when errors are weighted by input, by output or by both.

A weighting is a symmetric matrix, or a vector that holds a diagonal one. All tensors are float64.
In W ≈ PB, `expand` is P and `reduce` is B.
"""

import torch
from torch import Tensor


def get_diagonal(weighting: Tensor) -> Tensor:
    return weighting if weighting.ndim == 1 else weighting.diagonal()


def compute_root(weighting: Tensor) -> Tensor:
    """Compute the upper triangular R with RᵀR = `weighting`, which must be positive definite."""
    return weighting.sqrt() if weighting.ndim == 1 else torch.linalg.cholesky(weighting).T


def compute_spectrum(
    weight: Tensor, input_weighting: Tensor, output_weighting: Tensor | None = None
) -> Tensor:
    """Compute the squared singular values of the weighted matrix, in descending order.

    The weighted error at rank k is the sum of the values from index k on.
    """
    if output_weighting is not None:
        weight = _apply_weighting(compute_root(output_weighting), weight)
    gram, _ = _compute_smaller_gram(weight, input_weighting)
    eigenvalues: Tensor = torch.linalg.eigvalsh(gram)
    return eigenvalues.flip(0).clamp(min=0)


def factorize_matrix(
    weight: Tensor, rank: int, input_weighting: Tensor, output_weighting: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Compute the P and B that minimise tr(output_weighting · E · input_weighting · Eᵀ).

    E is `weight` − PB. The leading columns of P and rows of B are optimal for each lower rank.
    B is a projection of the rows of `weight`, so `input_weighting` is not inverted and may be
    singular.
    """
    if output_weighting is None:
        root = torch.ones_like(weight[:, 0])
    else:
        root = compute_root(output_weighting)
    weighted = _apply_weighting(root, weight)
    gram, whitened = _compute_smaller_gram(weighted, input_weighting)
    basis = torch.linalg.eigh(gram).eigenvectors[:, -rank:].flip(1)
    if whitened is not None:
        basis = torch.linalg.qr(whitened @ basis).Q
    if root.ndim == 1:
        expand = basis / root[:, None]
    else:
        expand = torch.linalg.solve_triangular(root, basis, upper=True)
    return expand, basis.T @ weighted


def balance_factors(expand: Tensor, reduce: Tensor) -> tuple[Tensor, Tensor]:
    """Give each column of P the norm of its row of B. For a plain SVD, these are U√Σ and √Σ Vᵀ."""
    scale = (reduce.norm(dim=1) / expand.norm(dim=0)).sqrt().clamp(min=1e-12)
    return expand * scale, reduce / scale[:, None]


def fit_ridge_regression(
    prior_weight: Tensor, moment: Tensor, cross_moment: Tensor, ridge: float
) -> Tensor:
    """Fit the linear map from x to t, given E[x xᵀ] and E[t xᵀ], shrunk towards `prior_weight`."""
    residual = cross_moment - prior_weight @ moment
    cholesky_factor = torch.linalg.cholesky(add_damping(moment, ridge))
    return prior_weight + torch.cholesky_solve(residual.T, cholesky_factor).T


def add_damping(moment: Tensor, damping: float) -> Tensor:
    """Make an estimated second moment positive definite, by adding to its diagonal."""
    variances = get_diagonal(moment)
    # The median, because a few massive activations can make up nearly all of the mean.
    min_variance = max(float(variances.median()), 1e-12 * float(variances.max()), 1e-30)
    increment = damping * variances.clamp(min=min_variance)
    return moment + (increment if moment.ndim == 1 else increment.diag())


def _apply_weighting(weighting: Tensor, matrix: Tensor) -> Tensor:
    return weighting[:, None] * matrix if weighting.ndim == 1 else weighting @ matrix


def _compute_smaller_gram(weight: Tensor, input_weighting: Tensor) -> tuple[Tensor, Tensor | None]:
    """For M = weight · √input_weighting, return (M Mᵀ, None) if M is wide, else (MᵀM, M)."""
    if weight.shape[0] <= weight.shape[1]:
        return weight @ _apply_weighting(input_weighting, weight.T), None
    if input_weighting.ndim == 1:
        whitened = weight * input_weighting.sqrt()
    else:
        eigenvalues, eigenvectors = torch.linalg.eigh(input_weighting)
        whitened = weight @ (eigenvectors * eigenvalues.clamp(min=0).sqrt())
    return whitened.T @ whitened, whitened
