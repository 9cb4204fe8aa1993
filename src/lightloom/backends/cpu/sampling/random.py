"""Counter-based random numbers for kernels, and sampling from enumerated distributions.

One key from PyTorch's generator defines a stream. Any thread can compute any element of it, so
shots do not depend on the number of threads.
"""

import threading
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from torch import Tensor

from lightloom.backends.buffers import allocate_matrix
from lightloom.backends.cpu.simd.kernel import CpuKernel, subroutine
from lightloom.backends.cpu.simd.language import INT64, Pointer, define_intrinsic
from lightloom.backends.cpu.threads import (
    KernelJob,
    atomic_fetch_increment,
    get_job_packer,
    is_cancelled,
    launch_kernel,
)
from lightloom.backends.devices import CPU
from lightloom.backends.fock_index import FockIndex, IntArray

_SHOTS_PER_TASK = 2048
_SCALAR_COST = 32  # The cost of one step of a binary search, or of writing one int64.


class _KeyBuffer(threading.local):
    """One int64 for each thread. Allocating it would take as long as drawing it."""

    def __init__(self) -> None:
        with torch.inference_mode(False):
            self.tensor = torch.empty((), dtype=torch.int64, device=CPU)


_key_buffer = _KeyBuffer()


def draw_stream_key(generator: torch.Generator | None) -> int:
    """Draw the key of a random stream from `generator`, or from PyTorch's default generator."""
    if generator is None or generator.device == CPU:
        key = _key_buffer.tensor
    else:
        key = torch.empty((), dtype=torch.int64, device=generator.device)
    return int(key.random_(generator=generator).item())


def allocate_integers(row_count: int, column_count: int) -> Tensor:
    """Return an uninitialised int64 matrix on the CPU."""
    return allocate_matrix(row_count, column_count, torch.int64)


@define_intrinsic(lambda key, index: types.float64)
def draw_uniform(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """`draw_uniform(key, index)` is that element of the key's SplitMix64 stream, in [0, 1)."""
    bits = builder.add(values[0], builder.mul(values[1], INT64(0x9E3779B97F4A7C15)))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        bits = builder.mul(builder.xor(bits, builder.lshr(bits, INT64(shift))), INT64(factor))
    mantissa = builder.sitofp(builder.lshr(bits, INT64(11)), ir.DoubleType())
    return builder.fmul(mantissa, ir.DoubleType()(2.0**-53))


@define_intrinsic(lambda *_: types.int64)
def _select_step(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """`_select_step(value, threshold, step)` is `step` if value ≤ threshold, else 0, branchless."""
    value = context.cast(builder, values[0], signature.args[0], types.float64)
    threshold = context.cast(builder, values[1], signature.args[1], types.float64)
    step = builder.select(builder.fcmp_ordered("<=", value, threshold), values[2], INT64(0))
    step.set_metadata("unpredictable", builder.module.add_metadata([]))
    return step


@subroutine
def search_sorted(ascending: Pointer[float], count: int, threshold: float) -> int:
    """Return the index of the first value above `threshold`, or the last index if there is none."""
    low = 0
    while count > 1:
        half = count >> 1
        low += _select_step(ascending[low + half - 1], threshold, half)
        count -= half
    return low


class DrawJob(KernelJob):
    """Inverse-transform sampling from a batch of cumulative distributions."""

    task_counter: Pointer[int]
    shot_count: int  # Over the whole batch.
    key: int
    cumulative: Pointer[float]  # (batch, outcome_count)
    outcome_count: int
    shots_per_row: int
    indices: Pointer[int]


@CpuKernel
def _draw_outcomes(job: DrawJob) -> None:
    for _ in range(job.shot_count):
        start = atomic_fetch_increment(job.task_counter) * _SHOTS_PER_TASK
        if start >= job.shot_count or is_cancelled(job):
            return
        for shot in range(start, min(start + _SHOTS_PER_TASK, job.shot_count)):
            cumulative = job.cumulative + shot // job.shots_per_row * job.outcome_count
            threshold = draw_uniform(job.key, shot) * cumulative[job.outcome_count - 1]
            job.indices[shot] = search_sorted(cumulative, job.outcome_count, threshold)


class UnrankJob(KernelJob):
    """The conversion of Fock indices to photon counts."""

    task_counter: Pointer[int]
    shot_count: int
    mode_count: int
    photon_count: int
    # `FockIndex.compute_starts` and `compute_shifts` of each level, from the top level down.
    starts: Pointer[float]  # (photon_count, mode_count + 1)
    shifts: Pointer[int]  # (photon_count, mode_count)
    indices: Pointer[int]
    counts: Pointer[int]  # (shot_count, mode_count)


@CpuKernel
def _unrank_indices(job: UnrankJob) -> None:
    """Find each state's lowest occupied mode, remove that photon, and repeat one level down."""
    mode_count = job.mode_count
    for _ in range(job.shot_count):
        start = atomic_fetch_increment(job.task_counter) * _SHOTS_PER_TASK
        if start >= job.shot_count or is_cancelled(job):
            return
        for shot in range(start, min(start + _SHOTS_PER_TASK, job.shot_count)):
            index = job.indices[shot]
            counts = job.counts + shot * mode_count
            for mode in range(mode_count):
                counts[mode] = 0
            for level in range(job.photon_count):
                mode_ends = job.starts + (level * (mode_count + 1) + 1)
                mode = search_sorted(mode_ends, mode_count, float(index))
                counts[mode] += 1
                index -= job.shifts[level * mode_count + mode]


def _launch_shots(
    kernel: CpuKernel, job_class: type, shot_count: int, shot_cost: int, *fields: int
) -> None:
    """Launch a job that has a task counter, a shot count, and then `fields`."""
    task_counter = np.zeros(1, np.int64)
    job = get_job_packer(job_class)(task_counter.ctypes.data, shot_count, *fields)
    worker_count = min(torch.get_num_threads(), shot_count // _SHOTS_PER_TASK + 1)
    cost = shot_count * shot_cost // worker_count
    launch_kernel(kernel.get_address(torch.float64), job, worker_count, cost)


def draw_indices(cumulative: Tensor, shots_per_row: int, key: int) -> Tensor:
    """Draw (batch, shots_per_row) outcome indices.

    `cumulative` is a contiguous float64 (batch, outcomes) matrix of cumulative sums of weights.
    """
    batch_size, outcome_count = cumulative.shape
    indices = allocate_integers(batch_size, shots_per_row)
    _launch_shots(
        _draw_outcomes,
        DrawJob,
        batch_size * shots_per_row,
        _SCALAR_COST * (2 + outcome_count.bit_length()),
        key,
        cumulative.data_ptr(),
        outcome_count,
        shots_per_row,
        indices.data_ptr(),
    )
    return indices


@lru_cache(maxsize=32)
def _build_rank_tables(mode_count: int, photon_count: int) -> tuple[np.ndarray, IntArray]:
    fock_index = FockIndex(mode_count)
    levels = range(photon_count, 0, -1)
    starts = np.array([fock_index.compute_starts(level) for level in levels], float)
    shifts = np.array([fock_index.compute_shifts(level) for level in levels], np.int64)
    return starts, shifts


def unrank_states(indices: Tensor, mode_count: int, photon_count: int) -> Tensor:
    """Return `fock_states(mode_count, photon_count)[indices]` without enumerating the states.

    `indices` is a contiguous int64 vector.
    """
    starts, shifts = _build_rank_tables(mode_count, photon_count)
    counts = allocate_integers(len(indices), mode_count)
    _launch_shots(
        _unrank_indices,
        UnrankJob,
        len(indices),
        _SCALAR_COST * (mode_count + photon_count * mode_count.bit_length()),
        mode_count,
        photon_count,
        starts.ctypes.data,
        shifts.ctypes.data,
        indices.data_ptr(),
        counts.data_ptr(),
    )
    return counts
