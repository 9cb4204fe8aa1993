"""Declaring kernels, uploading their tables, and memory accesses that they share."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

inline: Callable[[Callable[..., Any]], Any] = triton.jit


def kernel(*aligned: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Declare a kernel, called as `name(program_count, tensor, *other_arguments)`.

    It is compiled once for its dtypes, its constants and the alignment of the `aligned` pointers.
    By default Triton would also specialise on each integer that is 1 or a multiple of 16.
    """

    def declare(function: Callable[..., None]) -> Callable[..., None]:
        unspecialised = [
            name
            for name, annotation in inspect.get_annotations(function).items()
            if annotation is not tl.constexpr and name not in aligned
        ]
        jitted = triton.jit(function, do_not_specialize=unspecialised)

        def launch(program_count: int, *arguments: Any, **options: int) -> None:
            with torch.cuda.device_of(arguments[0]):  # Triton launches on the current device.
                jitted[(program_count,)](*arguments, **options, enable_fp_fusion=True)

        return launch

    return declare


def upload(table: Any, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """Copy an array-like table to `device`."""
    return torch.tensor(np.ascontiguousarray(table), dtype=dtype, device=device)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


@inline
def get_program_id() -> tl.tensor:
    """Return the index on grid axis 0, the only axis that may exceed 65,535."""
    return tl.program_id(0).to(tl.int64)


@inline
def mask_if(condition: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Return `mask & condition` for a scalar condition, which the interpreter makes an integer."""
    return tl.where(condition, mask, False)


@inline
def load_complex(pointer: tl.tensor, stride: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load complex numbers whose imaginary parts are `stride` further on; zeros where masked."""
    return tl.load(pointer, mask, 0.0), tl.load(pointer + stride, mask, 0.0)


@inline
def store_complex(
    pointer: tl.tensor, stride: tl.tensor, re: tl.tensor, im: tl.tensor, mask: tl.tensor
) -> None:
    tl.store(pointer, re, mask)
    tl.store(pointer + stride, im, mask)


@inline
def accumulate_complex(
    pointer: tl.tensor, re: tl.tensor, im: tl.tensor, mask: tl.tensor, is_initialised: tl.tensor
) -> None:
    """Add to sums that only this program accesses, or overwrite them if not `is_initialised`."""
    old_re, old_im = load_complex(pointer, 1, mask_if(is_initialised, mask))
    store_complex(pointer, 1, old_re + re, old_im + im, mask)
