"""Testing matrices for unitarity with one vector, in O(m²) time.

NumPy's calls for this take longer than ten shots of a small matrix, and BLAS would start threads
that compete with the kernels.
"""

import math

import torch
from torch import Tensor

from lightloom.backends.buffers import acquire_workspace, release_workspace
from lightloom.backends.cpu.simd.kernel import CpuKernel
from lightloom.backends.cpu.simd.language import Pointer
from lightloom.backends.cpu.threads import KernelJob, get_job_packer, is_cancelled, launch_kernel

_ENTRY_COST = 16


class ProbeJob(KernelJob):
    """A batch of complex matrices, and one vector. Complex numbers are (real, imaginary) pairs."""

    matrices: Pointer[float]
    batch_size: int
    size: int
    matrix_stride: int  # In complex numbers, like the next two.
    row_stride: int
    column_stride: int
    probe: Pointer[float]
    workspace: Pointer[float]  # The result, then one complex vector.


_pack_job = get_job_packer(ProbeJob)


@CpuKernel
def _run_probe(job: ProbeJob) -> None:
    residual = job.workspace + 1
    max_squared_error = 0.0
    for sample in range(job.batch_size):
        for index in range(2 * job.size):
            residual[index] = -job.probe[index]
        for row in range(job.size):
            if is_cancelled(job):
                return
            entries = job.matrices + 2 * (sample * job.matrix_stride + row * job.row_stride)
            real = 0.0
            imag = 0.0
            for column in range(job.size):
                entry = entries + 2 * column * job.column_stride
                probe = job.probe + 2 * column
                real += entry[0] * probe[0] - entry[1] * probe[1]
                imag += entry[0] * probe[1] + entry[1] * probe[0]
            for column in range(job.size):
                entry = entries + 2 * column * job.column_stride
                residual[2 * column] += entry[0] * real + entry[1] * imag
                residual[2 * column + 1] += entry[0] * imag - entry[1] * real
        for column in range(job.size):
            pair = residual + 2 * column
            squared_error = pair[0] * pair[0] + pair[1] * pair[1]
            if squared_error > max_squared_error or squared_error != squared_error:
                max_squared_error = squared_error
    job.workspace[0] = math.sqrt(max_squared_error)


def compute_probe_error(matrices: Tensor, probe: Tensor) -> float:
    """Return the largest magnitude in U†U·probe − probe, which is NaN if any entry is.

    `matrices` is complex, shaped (batch, m, m), and has neither the conjugate nor the negative bit.
    `probe` is contiguous and has the same dtype.
    """
    batch_size, size, _ = matrices.shape
    dtype = matrices.dtype.to_real()
    workspace = acquire_workspace(16 * (size + 1))
    job = _pack_job(
        matrices.data_ptr(),
        batch_size,
        size,
        *matrices.stride(),
        probe.data_ptr(),
        workspace.address,
    )
    launch_kernel(_run_probe.get_address(dtype), job, 1, _ENTRY_COST * batch_size * size**2)
    error: float = workspace.buffer[:8].cast("f" if dtype == torch.float32 else "d")[0]
    release_workspace(workspace)
    return error
