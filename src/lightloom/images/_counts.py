"""Sampling measurement counts, and parsing those that users pass."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightloom._checks import check_finite
from lightloom._devices import create_numpy_generator
from lightloom.images._pixels import convert_to_float_tensor


def sample_counts(
    states: Tensor, shots: int, depolarising: float, generator: torch.Generator | None
) -> Tensor:
    """Measure each of the real `states` (count, outcomes) `shots` times."""
    probabilities = states.detach().cpu().double().square().numpy()
    probabilities *= (1 - depolarising) / probabilities.sum(1, keepdims=True)
    probabilities += depolarising / probabilities.shape[1]
    # NumPy, because PyTorch's multinomial draws the shots one by one.
    counts = create_numpy_generator(generator).multinomial(shots, probabilities)
    return torch.from_numpy(counts).to(states.device)


def parse_counts(counts: Any, qubit_count: int) -> Tensor:
    """Return counts shaped (outcomes,) or (count, outcomes). A mapping has bit strings as keys."""
    outcome_count = 1 << qubit_count
    if isinstance(counts, Mapping):
        dense_counts = np.zeros(outcome_count)
        for key, count in counts.items():
            if not isinstance(key, str) or len(key) != qubit_count or key.strip("01"):
                raise ValueError(
                    f"counts must have strings of {qubit_count} bits as keys, got {key!r}"
                )
            dense_counts[int(key, 2)] = check_finite(f"counts[{key!r}]", count)
        counts = dense_counts
    values, _ = convert_to_float_tensor("counts", counts)
    if values.ndim not in (1, 2) or values.shape[-1] != outcome_count:
        raise ValueError(
            f"counts must have {outcome_count:,} outcomes for each image, "
            f"got shape {tuple(values.shape)}"
        )
    invalid_values = values[~(values.isfinite() & (values >= 0))]
    if len(invalid_values):
        raise ValueError(f"counts must be finite and not negative, got {invalid_values[0]:g}")
    return values
