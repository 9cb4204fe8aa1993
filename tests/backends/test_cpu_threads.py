"""The threads that run the CPU kernels, and their cancellation by signals."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import long_calls
import psutil
import pytest
import torch
from waiting import wait_until

import lightloom as ll
from lightloom.backends.cpu import threads
from lightloom.backends.cpu.simd import kernel, numba_compat
from lightloom.backends.cpu.slos.transitions import add_photon

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses POSIX signals and GNU OpenMP")

TIMEOUT_SECONDS = 120
EMPTY_JOB = threads.get_job_packer(threads.KernelJob)()
KernelFunction = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_int64))


def raise_interrupt(*_):
    raise KeyboardInterrupt


def launch_function(function, worker_count=1, cost=0):
    """Launch a Python function as a kernel. It receives a pointer to `KernelJob.cancelled`."""
    callback = KernelFunction(function)
    address = ctypes.cast(callback, ctypes.c_void_p).value
    threads.launch_kernel(address, EMPTY_JOB, worker_count, cost)


@pytest.fixture(autouse=True)
def _restore_process_state():
    thread_count = torch.get_num_threads()
    handler = signal.getsignal(signal.SIGUSR1)
    yield
    torch.set_num_threads(thread_count)
    signal.signal(signal.SIGUSR1, handler)


@pytest.fixture(scope="module")
def child():
    process = psutil.Popen(
        [sys.executable, long_calls.__file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join([*sys.path, str(Path(__file__).parent)])},
    )
    with process:
        yield process
        process.kill()


def get_cpu_seconds(process):
    times = process.cpu_times()
    return times.user + times.system


@pytest.mark.parametrize(
    ("name", "thread_count"),
    [*((name, 2) for name in long_calls.CALLS), ("permanent", 1), ("slos", 1), ("shared_shot", 1)],
)
def test_sigint_stops_a_long_call(child, name, thread_count):
    watchdog = threading.Timer(TIMEOUT_SECONDS, child.kill)
    watchdog.start()
    try:
        print(name, thread_count, file=child.stdin, flush=True)
        assert child.stdout.readline() == "started\n"
        start_seconds = get_cpu_seconds(child)
        wait_until(lambda: get_cpu_seconds(child) > start_seconds + 0.5)
        child.send_signal(signal.SIGINT)
        signal_seconds = get_cpu_seconds(child)
        status, stop_seconds = child.stdout.readline().split()
        # The child prints its threads once a short call has given the same bits as before.
        thread_names = json.loads(child.stdout.readline())
    finally:
        watchdog.cancel()
    assert status == "interrupted"
    # CPU time measures the work done after the signal, whatever the load of the machine.
    assert float(stop_seconds) - signal_seconds < 1
    assert thread_names == ["MainThread"]


@pytest.mark.parametrize("name", long_calls.CALLS)
def test_results_do_not_depend_on_the_threads_or_on_the_launch_mode(monkeypatch, name):
    call = long_calls.CALLS[name](is_long=False)
    torch.set_num_threads(1)
    expected = call()
    monkeypatch.setattr(threads, "MAX_BLOCKING_COST", 0)
    for thread_count in (1, 3):
        torch.set_num_threads(thread_count)
        torch.testing.assert_close(call(), expected, rtol=0, atol=0)


def test_short_launches_run_on_the_openmp_threads_of_pytorch():
    torch.set_num_threads(3)
    torch.ones(1 << 20).sin_()
    existing_ids = {thread.id for thread in psutil.Process().threads()}
    kernel_ids = set()
    launch_function(lambda job: kernel_ids.add(threading.get_native_id()), worker_count=3)
    assert len(kernel_ids) == 3
    assert threading.get_native_id() in kernel_ids
    assert kernel_ids <= existing_ids


def test_a_training_step_starts_no_thread_and_sets_no_signal_handler(monkeypatch):
    layer = long_calls.build_layer(12, 5, ll.Probabilities())
    monkeypatch.delattr(threads, "BackgroundCall")
    monkeypatch.delattr(threads, "ThreadPoolExecutor")
    with monkeypatch.context() as patch:
        patch.delattr(signal, "signal")
        layer(torch.rand(256, 12))[:, 0].sum().backward()
    assert layer.weights.grad.abs().sum() > 0


def test_a_handler_that_returns_may_run_kernels_during_a_long_call():
    torch.set_num_threads(1)
    matrix = torch.randn(26, 26, dtype=torch.complex128)
    expected = ll.permanent(matrix)
    handler_results = []

    def is_kernel_running():
        return any(thread.name == "lightloom-kernel" for thread in threading.enumerate())

    def handle_signal(*_):
        if is_kernel_running():
            handler_results.append(ll.permanent(torch.ones(5, 5, dtype=torch.complex128)).item())

    def send_signal():
        wait_until(is_kernel_running)
        signal.raise_signal(signal.SIGUSR1)

    def call_with_signal():
        sender = threading.Thread(target=send_signal)
        sender.start()
        assert torch.equal(ll.permanent(matrix), expected)
        sender.join()
        return handler_results

    signal.signal(signal.SIGUSR1, handle_signal)
    wait_until(call_with_signal)
    assert handler_results == [120]


def test_buffers_outlive_a_kernel_whose_cancellation_is_interrupted(monkeypatch):
    may_return = threading.Event()

    def run_kernel(job):
        signal.raise_signal(signal.SIGUSR1)
        wait_until(lambda: job[0])
        may_return.wait(TIMEOUT_SECONDS)

    def launch_with_buffer():
        buffer = torch.empty(1)
        references.append(weakref.ref(buffer))
        launch_function(run_kernel, cost=2 * threads.MAX_BLOCKING_COST)

    references = []
    signal.signal(signal.SIGUSR1, raise_interrupt)
    monkeypatch.setattr(threading.Thread, "join", raise_interrupt)  # The second Ctrl-C.
    try:  # `pytest.raises` would keep the frames alive through the traceback.
        launch_with_buffer()
    except KeyboardInterrupt:
        references.append("interrupted")
    assert references[1] == "interrupted"
    assert references[0]() is not None
    may_return.set()
    wait_until(lambda: references[0]() is None)


def test_a_signal_stops_the_wait_for_a_compilation_but_not_the_compiler(monkeypatch):
    may_compile = threading.Event()
    compiled = []
    compile_c_function = numba_compat.compile_c_function

    def compile_after_signal(*arguments):
        signal.raise_signal(signal.SIGUSR1)
        may_compile.wait(TIMEOUT_SECONDS)
        compiled.append(compile_c_function(*arguments))
        return compiled[-1]

    monkeypatch.setattr(numba_compat, "compile_c_function", compile_after_signal)
    signal.signal(signal.SIGUSR1, raise_interrupt)
    new_kernel = kernel.CpuKernel(add_photon.function)
    with pytest.raises(KeyboardInterrupt):
        new_kernel.get_address(torch.float32)
    assert not compiled
    may_compile.set()
    address = new_kernel.get_address(torch.float32)
    assert [function.address for function in compiled] == [address]


def test_a_long_launch_blocks_if_no_thread_can_start(monkeypatch):
    def refuse_thread(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(threading.Thread, "start", refuse_thread)
    calls = []
    launch_function(lambda job: calls.append((threading.get_ident(), job[0])), cost=float("inf"))
    assert calls == [(threading.get_ident(), 0)]
