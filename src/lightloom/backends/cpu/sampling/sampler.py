"""Selecting the layout, precision and threads of Clifford and Clifford's sampler, and launching it.

References:
    P. Clifford and R. Clifford, "The classical complexity of boson sampling", SODA 2018.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightloom.backends.buffers import Workspace, get_array_address, release_workspace
from lightloom.backends.cpu.sampling.job import ShotJob
from lightloom.backends.cpu.sampling.minors import MAX_CHUNK_COUNT
from lightloom.backends.cpu.sampling.terms import plan_terms, sample_shots, sum_shared_chunks
from lightloom.backends.cpu.sampling.tiles import TILES_PER_TASK, plan_tiles, sample_tiles
from lightloom.backends.cpu.simd.kernel import CpuKernel, get_lane_count
from lightloom.backends.cpu.threads import (
    COST_PER_SECOND,
    TASK_COUNTER,
    acquire_job_workspace,
    get_job_packer,
    launch_kernel,
    read_counter,
    reset_counters,
)
from lightloom.backends.fock_index import IntArray
from lightloom.backends.progress import get_active_progress, get_photon_share, report_shots

MAX_CLIFFORD_PHOTONS = 32
_MAX_TILED_PHOTONS = 14
_MAX_FLOAT32_PHOTONS = 26
_FIRST_SHARED_PHOTON = 16  # Earlier photons have too few terms to divide among threads.
_MIN_THREADED_SECONDS = 30e-6
_MAX_UNSHARED_SHOT_SECONDS = 1 / 16
_pack_job = get_job_packer(ShotJob)


def estimate_shot_seconds(photon_count: int, mode_count: int) -> float:
    """Estimate the duration of one shot on one core."""
    subset_count = 2.0**photon_count
    if photon_count > _MAX_TILED_PHOTONS:
        subset_count = 2e4 + subset_count / 2  # Repeated rows remove about half of the terms.
    return photon_count * (2e-8 + 7e-11 * (subset_count + mode_count * (photon_count + 8)))


def select_precision(photon_count: int, is_bunched: bool) -> torch.dtype:
    """Return the precision for a shot, which `is_bunched` if photons share an input mode.

    Repeated columns cause far more cancellation in Glynn's formula than orthonormal ones.
    """
    max_float32_photons = _MAX_TILED_PHOTONS if is_bunched else _MAX_FLOAT32_PHOTONS
    return torch.float32 if photon_count <= max_float32_photons else torch.float64


class _ShotLauncher(NamedTuple):
    """What the launches of one `CpuCliffordSampler.fill` have in common."""

    dtype: torch.dtype
    workspace: Workspace
    common_fields: tuple[int, ...]  # Those of `ShotJob` before `worker_count`.

    def launch(
        self, kernel: CpuKernel, worker_count: int, shots: IntArray, photons: range, seconds: float
    ) -> None:
        """Run `kernel` on `photons` of `shots`, which takes about `seconds` on one core."""
        reset_counters(self.workspace)
        job = _pack_job(
            *self.common_fields,
            worker_count,
            get_array_address(shots),
            len(shots),
            photons.start,
            photons.stop,
        )
        cost = seconds * COST_PER_SECOND / worker_count
        launch_kernel(kernel.get_address(self.dtype), job, worker_count, cost)

    def track_next_launch(self, shot_count: float, task_count: float, worker_count: int) -> None:
        """Let the progress follow a launch whose tasks are the work of `shot_count` shots."""
        if progress := get_active_progress():
            workspace = self.workspace
            reset_counters(workspace)
            # The counter includes the task that each worker is running.
            progress.start_step(
                shot_count,
                lambda: (read_counter(workspace, TASK_COUNTER) - worker_count) / task_count,
            )

    def share_shot(self, worker_count: int, shot: IntArray, photon_count: int) -> None:
        """Sample one shot, with all workers summing the terms of each late photon."""
        self.launch(sample_shots, 1, shot, range(_FIRST_SHARED_PHOTON), 0)
        report_shots(get_photon_share(_FIRST_SHARED_PHOTON, photon_count))
        for photon in range(_FIRST_SHARED_PHOTON, photon_count):
            # Each photon takes as long as all previous ones together.
            seconds = estimate_shot_seconds(photon, 0)
            share = get_photon_share(photon, photon_count)
            # A photon that takes over a few milliseconds has the maximum number of chunks.
            self.track_next_launch(share, MAX_CHUNK_COUNT, worker_count)
            self.launch(sum_shared_chunks, worker_count, shot, range(photon, photon), seconds)
            report_shots(share)
            self.launch(sample_shots, 1, shot, range(photon, photon + 1), 0)


class CpuCliffordSampler:
    """Samples rows of photon counts into a tensor.

    Args:
        columns: Complex (batch, modes, columns) orthonormal columns.
        input_counts: The int64 photons that enter each column. It is contiguous, and each of its
            first two axes has size 1 or that in (batch, shots, columns).
        output_counts: The contiguous int64 (batch × shots, modes) result.
        key: The key of the random stream.
    """

    def __init__(
        self, columns: np.ndarray, input_counts: IntArray, output_counts: Tensor, key: int
    ) -> None:
        self._columns = columns
        self._input_counts = input_counts
        self._output_counts = output_counts
        self._key = key
        self._padded_columns: dict[torch.dtype, np.ndarray] = {}

    def fill(
        self, shots: IntArray, photon_count: int, dtype: torch.dtype, tiled: bool | None = None
    ) -> None:
        """Sample the rows `shots` of the result.

        Args:
            shots: Contiguous row indices.
            photon_count: The photons in each of these shots, from 1 to `MAX_CLIFFORD_PHOTONS`.
            dtype: The precision of the permanents.
            tiled: Whether to put one shot in each lane. By default, the faster layout is used.
        """
        if tiled is None:
            tiled = photon_count <= _MAX_TILED_PHOTONS
        batch_size, mode_count, column_count = self._columns.shape
        input_batch_size, input_shot_count, _ = self._input_counts.shape
        columns = self._get_padded_columns(dtype)
        plan, area_size = (plan_tiles if tiled else plan_terms)(photon_count, mode_count, dtype)
        shot_seconds = estimate_shot_seconds(photon_count, mode_count)
        total_seconds = shot_seconds * len(shots)
        thread_count = torch.get_num_threads() if total_seconds > _MIN_THREADED_SECONDS else 1
        workspace = acquire_job_workspace(thread_count * area_size)
        common_fields = (
            self._key,
            photon_count,
            mode_count,
            column_count,
            self._output_counts.shape[0] // batch_size,
            get_array_address(columns),
            2 * columns.shape[2],
            get_array_address(self._input_counts),
            input_shot_count * column_count if input_batch_size > 1 else 0,
            column_count if input_shot_count > 1 else 0,
            self._output_counts.data_ptr(),
            plan.address,
            plan.address,
            workspace.address,
            area_size,
        )
        launcher = _ShotLauncher(dtype, workspace, common_fields)

        # Shots differ severalfold in cost, so threads that take whole shots are idle at the end
        # unless the shots are many and short. The order of summation is the same either way.
        is_unbalanced = len(shots) < 4 * thread_count or shot_seconds > _MAX_UNSHARED_SHOT_SECONDS
        if not tiled and photon_count > _FIRST_SHARED_PHOTON + 1 and is_unbalanced:
            for index in range(len(shots)):
                launcher.share_shot(thread_count, shots[index : index + 1], photon_count)
        elif len(shots):
            kernel = sample_tiles if tiled else sample_shots
            shots_per_task = TILES_PER_TASK * get_lane_count(dtype) if tiled else 1
            task_count = -(-len(shots) // shots_per_task)
            worker_count = min(thread_count, task_count)
            launcher.track_next_launch(len(shots), task_count, worker_count)
            launcher.launch(kernel, worker_count, shots, range(photon_count), total_seconds)
            report_shots(len(shots))
        release_workspace(workspace)

    def _get_padded_columns(self, dtype: torch.dtype) -> np.ndarray:
        """Return the columns as `ShotJob.columns` stores them."""
        if dtype not in self._padded_columns:
            batch_size, mode_count, column_count = self._columns.shape
            padded_count = mode_count + -mode_count % get_lane_count(dtype)
            padded = np.zeros((batch_size, column_count, padded_count), f"c{2 * dtype.itemsize}")
            padded[..., :mode_count] = self._columns.swapaxes(1, 2)
            self._padded_columns[dtype] = padded
        return self._padded_columns[dtype]
