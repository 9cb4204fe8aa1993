"""Running kernels without a GPU: in Triton's interpreter, with memory checks that it lacks.

TRITON_INTERPRET=1 must be set before Triton is imported, and then holds for the whole process. So
each launch is passed to the same interpreter instead, and the kernels remain compilable.
"""

from contextlib import contextmanager
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from benchmarks.tracing import redirect_launches

NO_PROGRAM = -1
SEVERAL_PROGRAMS = -2


class MemoryChecker:
    """Fails on an access outside the arguments, and on a data race.

    Two accesses are ordered if one program makes them with a barrier between. A store may also
    closely follow a load of the same pointers, as in `x += 1`: Triton stores from one of the
    threads that hold an element.
    """

    def __init__(self, arguments):
        tensors = {t.data_ptr(): t for t in arguments if isinstance(t, torch.Tensor) and t.numel()}
        assert all(tensor.is_contiguous() and not tensor.is_neg() for tensor in tensors.values())
        self._starts = np.array(sorted(tensors), np.int64)
        self._sizes = np.array([tensors[start].nbytes for start in self._starts])
        self._offsets = np.cumsum(self._sizes) - self._sizes
        # For each 4-byte word: the time and program of the last write, then of the last read.
        self._log = np.full((4, self._sizes.sum() // 4), NO_PROGRAM, np.int32)
        self._time = 0
        self._program = 0
        self._recent_loads = []

    def record_barrier(self):
        self._time += 1
        self._recent_loads = []

    def start_program(self, program):
        self._time += 1
        self._program = program
        self._recent_loads = []

    def record_access(self, pointers, mask, is_write):
        addresses = pointers.data[mask.data].view(np.int64)
        owners = self._starts.searchsorted(addresses, "right") - 1
        offsets = addresses - self._starts[owners]
        assert ((owners >= 0) & (offsets < self._sizes[owners])).all(), "out of bounds"
        words = (self._offsets[owners] + offsets) // 4
        write_time, writer, read_time, reader = self._log[:, words]
        follows_write = (writer == self._program) & (write_time < self._time)
        assert ((writer == NO_PROGRAM) | follows_write).all(), "a race with a write"
        is_only_reader = (reader == NO_PROGRAM) | (reader == self._program)
        if is_write:
            is_update = any(np.array_equal(pointers.data, load) for load in self._recent_loads)
            follows_read = (read_time < self._time) | is_update
            assert (is_only_reader & follows_read).all(), "a race with a read"
            assert len(np.unique(words)) == len(words), "a race within a store"
            self._log[0, words] = self._time
            self._log[1, words] = self._program
        else:
            self._log[2, words] = self._time
            self._log[3, words] = np.where(is_only_reader, self._program, SEVERAL_PROGRAMS)
            self._recent_loads = [pointers.data, *self._recent_loads[:6]]


_get_interpreted = cache(interpreter.InterpretedFunction)


def _call_interpreted(function, *arguments, **keywords):
    return _get_interpreted(function.fn).rewrite()(*arguments, **keywords)


@contextmanager
def interpret_kernels():
    """Run Triton's kernels on CPU tensors. New memory holds NaN, to expose uninitialised reads."""
    builder = interpreter.interpreter_builder
    checker = None
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    load = builder.create_masked_load
    store = builder.create_masked_store
    set_grid_index = builder.set_grid_idx

    def run_launch(launch):
        nonlocal checker
        # A float argument would lose digits.
        assert all(isinstance(argument, int | torch.Tensor) for argument in launch.arguments)
        checker = MemoryChecker(launch.arguments)
        with np.errstate(all="ignore"):  # Padding lanes may hold anything.
            _get_interpreted(launch.kernel.fn)[launch.grid](*launch.arguments, **launch.options)

    def check_load(pointers, mask, *options):
        checker.record_access(pointers, mask, is_write=False)
        return load(pointers, mask, *options)

    def check_store(pointers, values, mask, *options):
        checker.record_access(pointers, mask, is_write=True)
        return store(pointers, values, mask, *options)

    def start_program(*index):
        checker.start_program(index[0])
        set_grid_index(*index)

    with pytest.MonkeyPatch.context() as patch, redirect_launches("cpu", run_launch):
        patch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
        patch.setattr(builder, "create_masked_load", check_load)
        patch.setattr(builder, "create_masked_store", check_store)
        patch.setattr(builder, "create_barrier", lambda: checker.record_barrier())
        patch.setattr(builder, "set_grid_idx", start_program)
        patch.setattr(JITFunction, "__call__", _call_interpreted)
        # This fills new memory with NaN. The public function would import the compiler.
        torch._C._set_deterministic_algorithms(True)
        try:
            yield
        finally:
            torch._C._set_deterministic_algorithms(was_deterministic)
    assert checker, "no kernel ran"
