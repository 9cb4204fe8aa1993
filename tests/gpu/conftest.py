import pytest
import torch


@pytest.fixture
def run_on_triton():
    """Call `function(device)` on Triton's kernels: on the GPU, or else in the interpreter."""
    from emulation import interpret_kernels

    def run(function):
        if torch.cuda.is_available():
            return function(torch.device("cuda"))
        with interpret_kernels():
            return function(torch.device("cpu"))

    return run
