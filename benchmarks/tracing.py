"""Tracing a GPU call without a GPU: kernels get meta tensors, and are recorded, not run."""

import re
import subprocess
import tempfile
import weakref
from contextlib import ExitStack
from functools import cache
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import triton
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from lightloom.backends import devices

SM_90 = GPUTarget("cuda", 90, 32)


class Launch(NamedTuple):
    kernel: Any
    grid: tuple
    arguments: tuple
    options: dict

    def get_variant(self):
        """Return the specialised source and the options that `JITFunction.run` would compile."""
        backend, bind = _create_binder(self.kernel)
        bound, specialisation, options = bind(*self.arguments, **self.options)
        options, *source = self.kernel._pack_args(
            backend, self.options, bound, specialisation, options
        )
        return ASTSource(self.kernel, *source), options


@cache
def _create_binder(kernel):
    backend = make_backend(SM_90)
    return backend, create_function_from_signature(kernel.signature, kernel.params, backend)


def redirect_launches(device_type, handle):
    """Return a context in which `device_type` uses Triton, whose launches go to `handle`."""

    def run(kernel, *arguments, grid, warmup, **options):
        if not (len(grid) == 1 and 0 < grid[0] < 2**31):
            raise ValueError(f"CUDA has no grid {grid}")
        handle(Launch(kernel, grid, arguments, options))

    stack = ExitStack()
    stack.enter_context(patch.object(devices, "_TRITON_DEVICE", device_type))
    stack.enter_context(patch.object(JITFunction, "run", run))
    return stack


class _ListCopyDetector(TorchFunctionMode):
    """Records Python lists that become device tensors in a forward pass, which dispatch misses."""

    def __init__(self, host_copies):
        super().__init__()
        self._host_copies = host_copies

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        name = function.__name__
        copies_list = name in ("tensor", "as_tensor", "new_tensor")
        if name == "__getitem__":
            indices = args[1] if isinstance(args[1], tuple) else args[1:]
            copies_list = any(isinstance(index, list | np.ndarray) for index in indices)
        if copies_list and result.is_meta:
            self._host_copies.append(name)
        return result


class Trace(TorchDispatchMode):
    """Records Triton's launches, PyTorch's operations on meta tensors, and their peak bytes."""

    def __init__(self):
        super().__init__()
        self.launches = []
        self.operations = []
        self.host_copies = []
        self.peak_bytes = 0
        self._live_bytes = weakref.WeakKeyDictionary()

    @classmethod
    def _should_skip_dynamo(cls):  # Skipping would import the whole compiler.
        return False

    def __enter__(self):
        self._contexts = redirect_launches("meta", self._record_launch)
        self._contexts.enter_context(_ListCopyDetector(self.host_copies))
        return super().__enter__()

    def __exit__(self, *error):
        self._contexts.close()
        return super().__exit__(*error)

    def _record_launch(self, launch):
        mocks = (
            triton.MockTensor(argument.dtype) if isinstance(argument, torch.Tensor) else argument
            for argument in launch.arguments
        )
        self.launches.append(launch._replace(arguments=tuple(mocks)))

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        inputs = filter(torch.is_tensor, tree_leaves((args, kwargs)))
        outputs = [leaf for leaf in tree_leaves(result) if torch.is_tensor(leaf) and leaf.is_meta]
        name = function.__name__
        if outputs and any(tensor.is_cpu and tensor.ndim for tensor in inputs):
            self.host_copies.append(name)
        if outputs and not function.is_view:
            if "empty" not in name:
                self.operations.append(name)
            if not function._schema.is_mutable:
                for storage in (tensor.untyped_storage() for tensor in outputs):
                    self._live_bytes[storage] = storage.nbytes()
                self.peak_bytes = max(self.peak_bytes, sum(self._live_bytes.values()))
        return result

    def compile_kernels(self):
        """Return the source and the sm_90 binary of each variant that was launched."""
        variants = {
            (source.hash(), options): source
            for source, options in map(Launch.get_variant, self.launches)
        }
        return [
            (source, triton.compile(source, SM_90, options.__dict__))
            for (_, options), source in variants.items()
        ]


def trace_warm_call(call):
    """Return the trace of a second call, for which the tables are already uploaded."""
    for _ in range(2):
        with Trace() as trace:
            call()
    return trace


def get_kernel_resources(kernel):
    """Return the registers and stack bytes (with spills) of a thread, and the shared bytes."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    return *map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()), kernel.metadata.shared
