"""Process-wide settings around the import of PyTorch, which a library must not make."""

import atexit
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def configure_torch_import() -> Iterator[None]:
    """Wrap the imports that load PyTorch."""
    # Idle OpenMP workers spin for milliseconds by default. When two runs share the cores, each
    # short parallel region waits for the other run's spinning, and training is ten times slower.
    if "torch" not in sys.modules and "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    # The imported objects live as long as the process, so garbage collection need not scan them.
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()


@atexit.register
def _release_triton() -> None:
    """Unfreeze, because Triton prints warnings if its objects outlive the last collection."""
    if "triton" in sys.modules:
        gc.unfreeze()
