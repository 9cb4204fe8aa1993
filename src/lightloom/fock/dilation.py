"""The unitary dilation of a contraction."""

import torch
from torch import Tensor

from lightloom.backends.operation import can_inspect
from lightloom.fock.matrices import check_square_matrices
from lightloom.fock.resources import check_allocation, run_interruptibly

_NORM_TOLERANCE = 1e-5
_CHUNK_SIZE = 1 << 16  # Matrix entries in one call of the SVD, which Ctrl-C cannot interrupt.
_WORKSPACE_BYTES_PER_ENTRY = 400


def dilate(A: Tensor) -> Tensor:
    """Embed a contraction as the top left block of a unitary.

    Args:
        A: Real or complex square matrices with a spectral norm of at most 1.

    Returns:
        The complex unitaries [[A, √(I − AA†)], [√(I − A†A), −A†]], differentiable in `A`.

    Raises:
        ValueError: If `A` is not square, is not finite or has a norm above 1.
        MemoryError: If the result exceeds the free memory.

    Shape:
        (..., n, n) to (..., 2n, 2n).

    Example:
        >>> ll.dilate(torch.tensor([[0.6]])).real
        tensor([[ 0.6000,  0.8000],
                [ 0.8000, -0.6000]])

    References:
        P. R. Halmos, "Normal dilations and extensions of operators", Summa Brasiliensis
        Mathematicae 2, 125 (1950).
    """
    matrices = check_square_matrices("A", A)
    if not can_inspect(matrices) or matrices.numel() <= _CHUNK_SIZE:
        return _dilate_chunk(matrices)
    size = matrices.shape[-1]
    is_recorded = matrices.requires_grad and torch.is_grad_enabled()
    is_chunked = matrices.is_cpu
    # Autograd keeps the intermediate matrices of every chunk.
    entry_count = size**2 if is_chunked and not is_recorded else matrices.numel()
    byte_count = 9 * matrices.numel() * matrices.itemsize + _WORKSPACE_BYTES_PER_ENTRY * entry_count
    task = f"Dilating matrices shaped {tuple(matrices.shape)}"
    check_allocation(byte_count, matrices.device, task, "Try a smaller batch.")
    if not is_chunked:
        return _dilate_chunk(matrices)
    chunks = matrices.reshape(-1, size, size).split(max(_CHUNK_SIZE // size**2, 1))
    if size**2 > _CHUNK_SIZE:
        unitaries = [run_interruptibly(_dilate_chunk, chunk) for chunk in chunks]
    else:
        unitaries = [_dilate_chunk(chunk) for chunk in chunks]
    return torch.cat(unitaries).view(*matrices.shape[:-2], 2 * size, 2 * size)


def _dilate_chunk(matrices: Tensor) -> Tensor:
    if can_inspect(matrices) and not matrices.isfinite().all():
        raise ValueError("A must be finite, got NaN or infinity")
    wide = matrices.to(torch.complex128)
    left, singular_values, right = torch.linalg.svd(wide.detach())
    if can_inspect(singular_values) and singular_values.numel():
        norm = float(singular_values.max())
        if norm > 1 + _NORM_TOLERANCE:
            raise ValueError(
                f"A must have a spectral norm of at most 1, got {norm:.6g}: divide it by its norm"
            )
    roots = (1 - singular_values**2).clamp(min=0).sqrt()
    top = torch.cat([wide, _compute_defect(wide @ wide.mH, left, roots)], -1)
    bottom = torch.cat([_compute_defect(wide.mH @ wide, right.mH, roots), -wide.mH], -1)
    return torch.cat([top, bottom], -2).to(matrices.dtype)


def _compute_defect(gram: Tensor, vectors: Tensor, roots: Tensor) -> Tensor:
    """Return the defect operator D = √(I − gram), from its eigenvectors and eigenvalues.

    The derivative of an SVD fails at repeated singular values, as in a blank image. That of D
    solves D·dD + dD·D = −d(gram) and stays finite. `differential` is zero, and carries it.
    """
    differential = vectors.mH @ (gram.detach() - gram) @ vectors
    sums = roots[..., :, None] + roots[..., None, :]
    in_eigenbasis = roots.diag_embed() + differential / torch.where(sums > 0, sums, torch.inf)
    return vectors @ in_eigenbasis @ vectors.mH
