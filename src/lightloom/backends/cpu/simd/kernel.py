"""Compiling kernels on first use, and caching them on disk."""

import hashlib
import inspect
import os
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import FunctionType
from typing import Any, cast

import numba
import torch
from llvmlite import ir

from lightloom.backends.cpu.background import BackgroundCall, is_main_thread
from lightloom.backends.cpu.simd import numba_compat
from lightloom.backends.cpu.simd.language import VECTOR_BYTES, define_intrinsic, to_numba_type

_SCALAR_TYPES = {torch.float32: numba.float32, torch.float64: numba.float64}

# Numba invalidates a cached kernel only when the kernel's own file changes, so the cache key also
# has a digest of every file whose functions, records or constants are compiled into a kernel.
_BACKENDS_DIRECTORY = Path(__file__).parents[2]
SOURCE_FILES = [
    *sorted((_BACKENDS_DIRECTORY / "cpu").rglob("*.py")),
    _BACKENDS_DIRECTORY / "program.py",
]
_SOURCE_DIGEST = hashlib.sha256(b"".join(map(Path.read_bytes, SOURCE_FILES))).hexdigest()[:12]

_compilation_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    # A child that is forked during a compilation would inherit Numba's locks in the locked state.
    os.register_at_fork(
        before=_compilation_lock.acquire,
        after_in_parent=_compilation_lock.release,
        after_in_child=_compilation_lock.release,
    )


def get_lane_count(dtype: torch.dtype) -> int:
    """Return the number of lanes in a vector of `dtype`."""
    return VECTOR_BYTES // dtype.itemsize


def subroutine[F: Callable[..., Any]](function: F) -> F:
    """Decorate a function that is compiled into each kernel that calls it."""
    return cast(F, numba_compat.compile_subroutine(function))


def inlined_subroutine[F: Callable[..., Any]](function: F) -> F:
    """Decorate a subroutine that LLVM inlines, and so specialises for its constant arguments."""
    return cast(F, numba_compat.compile_subroutine(function, is_inlined=True))


class CpuKernel:
    """A function with a C address for each precision and order. Annotations are its signature."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = cast(FunctionType, function)
        self._compiled: dict[tuple[torch.dtype, int], Any] = {}

    def get_address(self, dtype: torch.dtype, order: int = 0) -> int:
        """Return the address of the machine code, which is compiled or loaded on first use.

        Above `order` 0, the vectors of the parameters hold hyper-dual numbers: see `dual`.
        """
        key = dtype, order
        if key not in self._compiled:
            compile_variant = partial(self._compile, dtype, order)
            if is_main_thread():
                # LLVM's callbacks into Python would discard a `KeyboardInterrupt`, and elsewhere
                # it can corrupt Numba's state. An interrupted caller leaves the compiler running.
                BackgroundCall(compile_variant, "lightloom-compiler").start_and_wait()
            else:
                compile_variant()
        return int(self._compiled[key].address)

    def get_argument_types(self, dtype: torch.dtype, order: int = 0) -> tuple[Any, ...]:
        """Return the Numba types of the parameters in the precision `dtype`."""
        parameters = inspect.signature(self.function).parameters.values()
        scalar = _SCALAR_TYPES[dtype]
        return tuple(to_numba_type(parameter.annotation, scalar, order) for parameter in parameters)

    def _compile(self, dtype: torch.dtype, order: int) -> None:
        variant = FunctionType(self.function.__code__, self.function.__globals__)
        # The name selects the cache file, so different variants never write to the same file.
        interface = "private" if numba_compat.USES_PRIVATE_API else "public"
        vector = f"{_SCALAR_TYPES[dtype]}_{VECTOR_BYTES}_{order}"
        variant.__qualname__ = f"{variant.__name__}_{vector}_{interface}_{_SOURCE_DIGEST}"
        with _compilation_lock:
            if (dtype, order) not in self._compiled:
                types = self.get_argument_types(dtype, order)
                self._compiled[dtype, order] = numba_compat.compile_c_function(variant, types)


@define_intrinsic(lambda *_: numba.types.none)
def call_kernel(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """`call_kernel(address, *arguments)` calls another kernel through its address.

    Unlike a subroutine, the callee is compiled once, and only if a plan needs it.
    """
    address, *arguments = values
    function_type = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    builder.call(builder.inttoptr(address, function_type.as_pointer()), arguments)
    return context.get_dummy_value()
