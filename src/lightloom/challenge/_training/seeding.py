"""Seeding, saving and restoring PyTorch's global random generators."""

from contextlib import AbstractContextManager
from numbers import Integral

import torch
from torch import Tensor

from lightloom._devices import CPU, fork_seeded_rng
from lightloom._errors import RunError
from lightloom._limits import MAX_SEED


def use_seed(seed: int, device: torch.device = CPU) -> AbstractContextManager[None]:
    """Validate `seed`, seed the generators with it, and restore them on exit."""
    if not (isinstance(seed, Integral) and 0 <= seed <= MAX_SEED):
        raise RunError(f"seed must be an integer from 0 to {MAX_SEED}, got {seed!r}")
    return fork_seeded_rng(int(seed), device)


def get_rng_states(device: torch.device) -> list[Tensor]:
    """Return the state of the CPU's generator, and of `device`'s if it is another."""
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    return states


def set_rng_states(device: torch.device, states: list[Tensor]) -> None:
    """Restore the result of `get_rng_states`."""
    torch.set_rng_state(states[0])
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(states[1], device)
