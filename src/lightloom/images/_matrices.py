"""Matrices of inner products, and the entropies of their spectra."""

import math

import numpy as np
import torch
from torch import Tensor


def compute_inner_products(x: Tensor, y: Tensor | None, squared: bool) -> Tensor:
    """Multiply the rows of `x` with those of `y`, or of `x` again if `y` is None."""
    other = x if y is None else y
    if x.device.type != "cpu" or x.requires_grad or other.requires_grad:
        with torch.autocast(x.device.type, enabled=False):
            products = x @ other.T
        return products.square() if squared else products
    # NumPy detects a matrix times its own transpose, and does half the work.
    matrix = x.numpy() @ other.numpy().T
    return torch.from_numpy(np.square(matrix, out=matrix) if squared else matrix)


def compute_renyi_entropy(matrix: Tensor, order: float) -> float:
    """Return the entropy in bits of a positive semidefinite matrix, scaled to a trace of 1."""
    density = matrix / matrix.trace()
    if order == 2:
        return max(0.0, -math.log2(density.square().sum()))
    spectrum = torch.linalg.eigvalsh(density)
    largest = float(spectrum[-1])
    # Rounding leaves zero eigenvalues slightly positive, and low orders would count them.
    spectrum = spectrum[spectrum > largest * len(spectrum) * torch.finfo(spectrum.dtype).eps]
    if order == 1:
        entropy = -float(spectrum @ spectrum.log2())
    elif order == math.inf:
        entropy = -math.log2(largest)
    else:
        entropy = float(torch.logsumexp(order * spectrum.log(), 0)) / math.log(2) / (1 - order)
    return max(0.0, entropy)
