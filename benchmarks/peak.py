"""The machine's peak rate of multiply-adds, and the fraction of it that each kernel reaches."""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

import lightloom as ll
from benchmarks.timing import format_duration, measure_best_seconds, start_table
from lightloom.backends.cpu.simd.kernel import CpuKernel, get_lane_count
from lightloom.backends.cpu.simd.language import COMPLEX_VECTOR_BYTES, Complex, Pointer
from lightloom.backends.cpu.simd.vectors import broadcast, fma
from lightloom.backends.cpu.slos.transitions import (
    add_photon,
    add_real_photon,
    backpropagate_photon,
    backpropagate_real_photon,
    pack_transition,
)
from lightloom.backends.cpu.threads import KernelJob, get_job_packer, launch_kernel
from lightloom.backends.fock_index import FockIndex
from lightloom.backends.measurement import Intensities, SLOSMeasurement
from lightloom.backends.simulation import simulation
from lightloom.optics.transforms import lower_gates

_ITERATION_COUNT = 2_000_000
_CHAIN_COUNT = 12  # Six complex vectors.
_LANE_COUNT = get_lane_count(torch.float32)
# Name, readout, modes, photons, batch size, and whether every gate has a feature.
_SIMULATIONS = [
    ("SLOS", "probabilities", 10, 5, 250, False),
    ("SLOS", "probabilities", 8, 4, 4096, False),
    ("SLOS", "probabilities", 16, 8, 16, False),
    ("Split SLOS", "probabilities", 16, 8, 2, False),
    ("Collision-free SLOS", "collision-free", 20, 5, 64, False),
    ("Mean counts", "means", 9, 4, 5408, False),
    ("Mean counts, data in all gates", "means", 20, 3, 1024, True),
]


class _Case(NamedTuple):
    """One row of the table. `byte_count` counts each input and each output once."""

    name: str
    size: str
    thread_count: int
    work: int
    byte_count: int
    call: Callable[[], object]


class MultiplyAddJob(KernelJob):
    values: Pointer[Complex]
    iteration_count: int


@CpuKernel
def _repeat_multiply_adds(job: MultiplyAddJob) -> None:
    values = job.values
    chain_0 = values[0]
    chain_1 = values[1]
    chain_2 = values[2]
    chain_3 = values[3]
    chain_4 = values[4]
    chain_5 = values[5]
    factor = values[6].real
    addend = broadcast(values, 1.0, 1.0)
    for _ in range(job.iteration_count):
        chain_0 = fma(chain_0, factor, addend)
        chain_1 = fma(chain_1, factor, addend)
        chain_2 = fma(chain_2, factor, addend)
        chain_3 = fma(chain_3, factor, addend)
        chain_4 = fma(chain_4, factor, addend)
        chain_5 = fma(chain_5, factor, addend)
    values[7] = chain_0 + chain_1 + chain_2 + chain_3 + chain_4 + chain_5


def measure_peak_rate():
    """Return the float32 multiply-adds per second of one core."""
    values = np.full(16 * _LANE_COUNT, 0.5, np.float32)
    job = get_job_packer(MultiplyAddJob)(values.ctypes.data, _ITERATION_COUNT)
    address = _repeat_multiply_adds.get_address(torch.float32)
    seconds = measure_best_seconds(partial(launch_kernel, address, job, 1, 0))
    return _ITERATION_COUNT * _CHAIN_COUNT * _LANE_COUNT / seconds


def _generate_transition_cases(mode_count, photon_count):
    """Yield the innermost loops alone, on the top level of one tile."""
    level = FockIndex(mode_count).build_levels(photon_count)[-1]
    transition = pack_transition(level, _LANE_COUNT, 2, False)
    buffers = [torch.rand(2 * _LANE_COUNT * (len(level.first) + _LANE_COUNT)) for _ in range(5)]
    addresses = [transition.address, *(buffer.data_ptr() for buffer in buffers)]
    size = f"{mode_count}, {photon_count}, {_LANE_COUNT}"
    # The name, the kernel, whether it is an adjoint, and its multiply-adds for each edge.
    for name, kernel, is_adjoint, edge_work in [
        ("Add a photon", add_photon, False, 4),
        ("Its adjoint", backpropagate_photon, True, 8),
        ("Add a photon with a real column", add_real_photon, False, 2),
        ("Its adjoint", backpropagate_real_photon, True, 6),
    ]:
        argument_count = 6 if is_adjoint else 4
        function_type = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * argument_count)
        function = function_type(kernel.get_address(torch.float32))
        work = edge_work * _LANE_COUNT * level.child_indices.size
        state_count = len(level.first) + (1 + is_adjoint) * len(level.child_indices)
        call = partial(function, *addresses[:argument_count])
        yield _Case(name, size, 1, work, state_count * COMPLEX_VECTOR_BYTES, call)


def _generate_simulation_cases(name, readout, mode_count, photon_count, batch_size, data_in_gates):
    """Yield the forward pass of a whole simulation, and both passes. Recomputation is not work."""
    circuit = ll.Circuit(mode_count)
    circuit = circuit.mesh(data=True) if data_in_gates else circuit.mesh().encode().mesh()
    program = lower_gates(circuit.gates, mode_count, range(0, 2 * photon_count, 2))
    photon_counts = (1,) * photon_count
    work = sum(gate.multiplications for gate in program.instructions) * photon_count
    top_edge_count = 0
    if readout == "means":
        measurement = Intensities(mode_count, photon_counts)
        work += 3 * mode_count * photon_count
    else:
        collision_free = readout == "collision-free"
        measurement = SLOSMeasurement(
            mode_count, photon_counts, collision_free=collision_free, normalised=collision_free
        )
        work += measurement.multiplications
        free_mode_count = mode_count - collision_free * (photon_count - 1)
        top_edge_count = measurement.fock_index.count_states(photon_count - 1) * free_mode_count
    # An adjoint costs twice as much, and the real column saves two for each edge in either pass.
    forward_work = batch_size * (work - 2 * top_edge_count)
    adjoint_work = batch_size * (2 * work - 2 * top_edge_count)
    operation = simulation(program, measurement)
    features = torch.rand(batch_size, program.features)
    weights = torch.rand(program.weights)
    gradient = torch.rand(batch_size, operation.width)
    size = f"{mode_count}, {photon_count}, {batch_size}"
    thread_count = torch.get_num_threads()
    byte_count = features.nbytes + gradient.nbytes

    def run_both_passes():
        operation.forward(features, weights)
        operation.backward(gradient, features, weights)

    forward = partial(operation.forward, features, weights)
    yield _Case(f"{name}, forward", size, thread_count, forward_work, byte_count, forward)
    work = forward_work + adjoint_work
    byte_count = 2 * byte_count + features.nbytes
    yield _Case(f"{name}, both passes", size, thread_count, work, byte_count, run_both_passes)


def _generate_cases():
    yield from _generate_transition_cases(12, 6)
    for parameters in _SIMULATIONS:
        yield from _generate_simulation_cases(*parameters)


def _measure_copy_seconds(byte_count, thread_count):
    """Return the time of a copy that reads and writes `byte_count` bytes in all."""
    source = torch.rand(byte_count // 8)
    copy = partial(torch.empty_like(source).copy_, source)
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    seconds = measure_best_seconds(copy, budget=0.1)
    torch.set_num_threads(previous_count)
    return seconds


def run_peak():
    rate = measure_peak_rate()
    add_row = start_table(
        f"Fraction of the peak of {rate / 1e9:.0f} billion float32 multiply-adds a second a core",
        "Kernel",
        "Modes, photons, batch",
        "Threads",
        "Multiply-adds",
        "Bytes",
        "Time",
        "Of peak",
        "Of a copy's rate",
    )
    for case in _generate_cases():
        seconds = measure_best_seconds(case.call, budget=0.5)
        add_row(
            case.name,
            case.size,
            case.thread_count,
            f"{case.work / 1e6:,.1f} M",
            f"{case.byte_count / 1e6:,.2f} MB",
            format_duration(seconds),
            f"{case.work / seconds / rate / case.thread_count:.0%}",
            f"{_measure_copy_seconds(case.byte_count, case.thread_count) / seconds:.0%}",
        )
