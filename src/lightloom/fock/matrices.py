"""Conversion of array-like arguments to batches of matrices."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightloom import _checks


def check_matrices(name: str, matrices: Any) -> Tensor:
    """Return a real or complex tensor shaped (..., rows, columns).

    Python numbers and integer arrays become double precision.
    """
    tensor = _convert_to_tensor(name, matrices)
    if tensor.ndim < 2:
        raise ValueError(
            f"{name} must be a matrix or a batch of matrices, got shape {tuple(tensor.shape)}"
        )
    return tensor


def check_square_matrices(name: str, matrices: Any) -> Tensor:
    """Return a complex tensor shaped (..., m, m), in the precision that `check_matrices` gives."""
    tensor = _convert_to_tensor(name, matrices)
    if tensor.ndim < 2 or tensor.shape[-1] != tensor.shape[-2]:
        raise ValueError(f"{name} must be shaped (..., m, m), got {tuple(tensor.shape)}")
    return convert_to_complex(tensor)


def convert_to_complex(tensor: Tensor) -> Tensor:
    """Return `tensor` as complex64 or complex128, whichever holds its precision."""
    if tensor.dtype in (torch.complex128, torch.complex64):
        return tensor
    return tensor.to(torch.promote_types(tensor.dtype, torch.complex64))


def _convert_to_tensor(name: str, matrices: Any) -> Tensor:
    if isinstance(matrices, Tensor):
        tensor = matrices
    else:
        try:
            array = np.array(matrices)
            tensor = torch.from_numpy(array)
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(
                f"{name} must be a tensor or an array of numbers, "
                f"got {_checks.format_type(matrices)}"
            ) from None
    return tensor if tensor.is_complex() or tensor.is_floating_point() else tensor.double()
