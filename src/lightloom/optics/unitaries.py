"""Validation of the unitary matrices that users pass in."""

import math
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightloom import _checks
from lightloom.backends.cpu.probe import compute_probe_error
from lightloom.backends.devices import uses_triton
from lightloom.backends.reference import compute_squared_norm

_FIXED_TOLERANCE = 1e-5  # Accepts a matrix that was computed in float32.
_BATCH_TOLERANCE = 1e-4  # Accepts a deep circuit that was multiplied out in float32.


def check_unitary(
    name: str,
    matrices: Tensor,
    *,
    use_probe: bool = False,
    tolerance: float = _BATCH_TOLERANCE,
    advice: str = "",
) -> None:
    """Raise `ValueError` unless every matrix U has U†U within `tolerance` of the identity.

    This reads the values on the host, so a traceable caller tests `can_inspect(matrices)` first.

    Args:
        name: The parameter to name in the error.
        matrices: Square matrices, shaped (..., m, m).
        use_probe: Apply U†U to one fixed vector, in O(m²) time, instead of forming the product.
            `matrices` must then be complex and shaped (batch, m, m), on a device with kernels, and
            have neither the conjugate nor the negative bit.
        tolerance: The largest accepted deviation of an entry.
        advice: A sentence to append to the error.
    """
    if not matrices.numel():
        return
    compute_error = _compute_probe_error if use_probe else _compute_gram_error
    error = compute_error(matrices)
    if error <= tolerance:
        return
    actual = f"U†U is {error:.2g} away" if math.isfinite(error) else "U†U has NaN or infinity"
    message = f"{name} must be unitary, with U†U within {tolerance:g} of the identity, but {actual}"
    raise ValueError(f"{message}. {advice}" if advice else message)


def to_unitary_array(name: str, matrix: Any, max_size: int) -> NDArray[np.complex128]:
    """Validate one fixed unitary of at most `max_size` rows, and return a read-only copy."""
    if isinstance(matrix, Tensor):
        if matrix.requires_grad:
            raise ValueError(
                f"{name} requires a gradient, but its gates are fixed: detach it, or train a mesh"
            )
        matrix = matrix.numpy(force=True)
    try:
        array = np.array(matrix, complex, order="C")
    except (TypeError, ValueError):
        actual = _checks.format_type(matrix)
        raise TypeError(f"{name} must be a square array of numbers, got {actual}") from None
    if array.ndim != 2 or array.shape[0] != array.shape[1] or not 0 < len(array) <= max_size:
        raise ValueError(
            f"{name} must be square, with 1 to {max_size} rows, got shape {array.shape}"
        )
    check_unitary(name, torch.from_numpy(array), tolerance=_FIXED_TOLERANCE)
    array.flags.writeable = False
    return array


def _compute_gram_error(matrices: Tensor) -> float:
    matrices = matrices.detach()
    identity = torch.eye(matrices.shape[-1], device=matrices.device)
    deviations = matrices.mH @ matrices - identity + 0j
    return float(compute_squared_norm(deviations).max().sqrt())


def _compute_probe_error(matrices: Tensor) -> float:
    probe = _get_probe(matrices.shape[-1], matrices.dtype)
    if not uses_triton(matrices):
        return compute_probe_error(matrices, probe)
    # A matrix product might be rounded to TF32.
    image = (matrices * probe.to(matrices.device)).sum(2, keepdim=True)
    conjugate = (image.conj() * matrices).sum(1).cpu()
    return float((conjugate - probe.conj()).abs().max())


@lru_cache(maxsize=32)
def _get_probe(size: int, dtype: torch.dtype) -> Tensor:
    """Return a CPU vector of unit entries with unrelated phases."""
    return torch.from_numpy(np.exp(1j * np.arange(size) ** 2).astype(f"c{dtype.itemsize}"))
