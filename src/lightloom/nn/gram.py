"""Functions of Gram matrices, from any kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightloom.backends.memory import check_memory
from lightloom.backends.operation import can_inspect
from lightloom.fock.matrices import check_matrices
from lightloom.fock.resources import run_interruptibly

# Ctrl-C takes effect only between PyTorch calls, so each must take well under a second.
_CHUNK_SIZE = 1 << 21
_MAX_UNINTERRUPTED_SIZE = 1 << 20  # Entries of the matrices in an eigendecomposition.


def nearest_psd(K: Any) -> Tensor:
    """Project matrices onto the positive semidefinite cone, in the Frobenius norm.

    The result is the symmetric part of `K` with its negative eigenvalues set to zero. Its gradient
    is finite everywhere, also at repeated eigenvalues.

    Args:
        K: Real square matrices, as a tensor, an array or nested lists.

    Returns:
        The nearest positive semidefinite matrices.

    Raises:
        ValueError: If `K` is not square.
        TypeError: If `K` is complex.
        MemoryError: If the eigendecomposition would not fit in memory.

    Shape:
        (..., N, N) to (..., N, N).

    Example:
        >>> ll.nearest_psd([[1.0, 2.0], [2.0, 1.0]]).round(decimals=3).tolist()
        [[1.5, 1.5], [1.5, 1.5]]

    References:
        Higham, "Computing a nearest symmetric positive semidefinite matrix", Linear Algebra and
        its Applications 103, 1988.
    """
    matrices = _check_gram_matrices(K)
    promoted = matrices.to(torch.promote_types(matrices.dtype, torch.float32))
    _check_copies_fit(promoted, 6 * promoted.itemsize, "Projecting")
    project: Callable[[Tensor], tuple[Tensor, ...]] = _ClipSpectrum.apply
    return project(_symmetrise(promoted))[0].to(matrices.dtype)


def kernel_alignment_loss(K: Any, labels: Any, *, centred: bool = False) -> Tensor:
    """Compute the negative cosine between Gram matrices and the ideal one for some labels.

    Among C classes, the ideal entry is 1 within a class and −1/(C − 1) between classes.

    Args:
        K: Real Gram matrices.
        labels: The integer class of each of the N points.
        centred: Whether to subtract the row and column means of both matrices first, which suits
            classes of unequal size.

    Returns:
        The loss, between −1 and 1. It is 0 for a zero matrix.

    Raises:
        ValueError: If `K` is not square, or `labels` has another length.
        TypeError: If `labels` are not integers.

    Shape:
        (..., N, N) and (N,) to (...).

    Example:
        >>> ll.kernel_alignment_loss([[1.0, -1.0], [-1.0, 1.0]], [0, 1]).item()
        -1.0

    References:
        Cristianini, Shawe-Taylor, Elisseeff and Kandola, "On kernel-target alignment", NIPS 2001.
        Cortes, Mohri and Rostamizadeh, "Algorithms for learning kernels based on centered
        alignment", JMLR 13, 2012.
    """
    matrices = _check_gram_matrices(K)
    classes = _check_labels(labels, matrices)
    actual = matrices.to(torch.promote_types(matrices.dtype, torch.float32))
    _check_copies_fit(actual, 5 * actual.itemsize, "Aligning")
    is_same_class = (classes[:, None] == classes).to(actual.dtype)
    class_count = is_same_class.sum(1).reciprocal().sum().round()
    ideal = is_same_class - (1 - is_same_class) / (class_count - 1).clamp(min=1)
    if centred:
        actual = _centre_matrices(actual)
        ideal = _centre_matrices(ideal)
    norms = torch.linalg.matrix_norm(actual) * torch.linalg.matrix_norm(ideal)
    alignment = (actual * ideal).sum((-2, -1)) / torch.where(norms == 0, torch.inf, norms)
    return -alignment.to(matrices.dtype)


def sample_kernel_matrix(
    exact: Tensor, shots: int, generator: torch.Generator | None, symmetric: bool
) -> Tensor:
    """Estimate each entry from `shots` runs on `generator`'s device. The gradient is exact."""
    _check_copies_fit(exact, 4 * exact.itemsize, "Sampling")
    device = exact.device if generator is None else generator.device
    # One experiment estimates both k(x, y) and k(y, x).
    entries = exact.detach().triu() if symmetric else exact.detach()
    chunks = []
    for chunk in entries.flatten().split(_CHUNK_SIZE):
        probabilities = chunk.to(device, torch.float64).clamp(0, 1)
        trials = probabilities.new_full((), shots).expand_as(probabilities)
        chunks.append((torch.binomial(trials, probabilities, generator) / shots).to(exact))
    estimate = torch.cat(chunks).view(exact.shape)
    if symmetric:
        estimate = estimate + estimate.triu(1).mT
    return estimate + (exact - exact.detach())


class _ClipSpectrum(torch.autograd.Function):
    """Sets negative eigenvalues to zero. The gradient of `eigh` would divide by their gaps."""

    generate_vmap_rule = True

    @staticmethod
    def forward(matrices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if matrices.is_cpu and can_inspect(matrices) and matrices.numel() > _MAX_UNINTERRUPTED_SIZE:
            return run_interruptibly(_clip_spectrum, matrices)
        return _clip_spectrum(matrices)

    @staticmethod
    def setup_context(
        ctx: Any, inputs: tuple[Tensor], output: tuple[Tensor, Tensor, Tensor]
    ) -> None:
        ctx.mark_non_differentiable(*output[1:])
        ctx.save_for_backward(*inputs, *output[1:])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        matrices, values, vectors = ctx.saved_tensors
        if torch.is_grad_enabled():
            # A second derivative depends on the derivatives of the eigenvectors.
            values, vectors = torch.linalg.eigh(matrices)
        # The divided differences of min(λ, 0), in a form without λᵢ − λⱼ.
        numerators = _compute_outer_sum((-values).relu())
        denominators = _compute_outer_sum(values.abs())
        differences = numerators / torch.where(denominators == 0, 1, denominators)
        rotated = vectors.mT @ gradients[0] @ vectors
        result: Tensor = gradients[0] - vectors @ (differences * rotated) @ vectors.mT
        return result


def _clip_spectrum(matrices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    values, vectors = torch.linalg.eigh(matrices)
    negative_part = (vectors * values.clamp(max=0)[..., None, :]) @ vectors.mT
    return matrices - _symmetrise(negative_part), values, vectors


def _compute_outer_sum(vectors: Tensor) -> Tensor:
    return vectors[..., None] + vectors[..., None, :]


def _symmetrise(matrices: Tensor) -> Tensor:
    return (matrices + matrices.mT) / 2


def _centre_matrices(matrices: Tensor) -> Tensor:
    matrices = matrices - matrices.mean(-1, keepdim=True)
    return matrices - matrices.mean(-2, keepdim=True)


def _check_copies_fit(matrices: Tensor, bytes_per_entry: int, action: str) -> None:
    if not torch.compiler.is_compiling():
        job = f"{action} a kernel matrix of shape {tuple(matrices.shape)}"
        check_memory(matrices.numel() * bytes_per_entry, matrices.device, job, "Use fewer points.")


def _check_gram_matrices(K: Any) -> Tensor:
    matrices = check_matrices("K", K)
    if matrices.shape[-1] != matrices.shape[-2]:
        raise ValueError(f"K must be shaped (..., N, N), got {tuple(matrices.shape)}")
    if matrices.is_complex():
        raise TypeError(f"K must be real, got {matrices.dtype}")
    return matrices


def _check_labels(labels: Any, matrices: Tensor) -> Tensor:
    try:
        classes = labels if isinstance(labels, Tensor) else torch.tensor(labels)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"labels must be integers, got {labels!r:.80}") from None
    if classes.shape != matrices.shape[-1:]:
        raise ValueError(
            f"labels must be shaped ({matrices.shape[-1]},), got {tuple(classes.shape)}"
        )
    if classes.numel() and (classes.is_floating_point() or classes.is_complex()):
        raise TypeError(f"labels must be integers, got {classes.dtype}")
    return classes.to(matrices.device)
