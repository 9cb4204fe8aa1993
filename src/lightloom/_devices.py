"""Device selection and seeding."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from lightloom._errors import RunError

DeviceLike = torch.device | str
CPU = torch.device("cpu")


def find_device(device: DeviceLike | None) -> torch.device:
    """Return the device, or raise `RunError` if it is unavailable. None selects a GPU if any."""
    name = ("cuda" if torch.cuda.is_available() else "cpu") if device is None else str(device)
    if name == "cpu":
        return CPU
    known = ["cpu"]
    if (accelerator := torch.accelerator.current_accelerator(check_available=True)) is not None:
        indices = range(torch.accelerator.device_count())
        known += [accelerator.type, *(f"{accelerator.type}:{index}" for index in indices)]
    if name not in known:
        available = ", ".join(known)
        raise RunError(
            f"there is no device {name!r} here: PyTorch {torch.__version__} finds only {available}"
        )
    if name.startswith("mps"):
        raise RunError(f"the device {name!r} has no float64, which Lightloom needs: use cpu")
    return torch.device(name)


@contextmanager
def fork_seeded_rng(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the generators of the CPU and of `device`, and restore their states afterwards.

    Other devices are not initialised.
    """
    accelerators = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type):
        torch.default_generator.manual_seed(seed)
        if accelerators:
            with torch.accelerator.device_index(device.index):
                torch.get_device_module(device).manual_seed(seed)
        yield


def create_numpy_generator(generator: torch.Generator | None = None) -> np.random.Generator:
    """Create a NumPy generator, seeded by one draw from `generator` or PyTorch's default one."""
    return np.random.default_rng(int(torch.randint(2**62, (), generator=generator, device="cpu")))
