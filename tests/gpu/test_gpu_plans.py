"""GPU steps traced at full size on meta tensors, and the kernels compiled for sm_90."""

import re
import runpy
import weakref
from types import SimpleNamespace

import pytest
import torch
from capturable import CAPTURABLE, run_both_passes

import lightloom as ll
from benchmarks import gpu
from benchmarks.steps import build_encoding_layer
from lightloom.backends import devices, memory
from lightloom.backends.measurement import SLOSMeasurement
from lightloom.backends.program import Program

pytest.importorskip("triton")
from benchmarks.tracing import Trace, get_kernel_resources, redirect_launches, trace_warm_call
from lightloom.backends.cuda.runner import CudaRunner

META = torch.device("meta")
GB = 10**9


def prepare_meta_step(layer, batch_size):
    return gpu.prepare_passes(layer.to(META), batch_size)


@pytest.mark.parametrize(
    ("size", "max_launches"),
    [((10, 5, 64), 11), ((6, 3, 100_000), 11), ((10, 5, 4096), 20), ((16, 8, 64), 32)],
    ids=str,
)
def test_a_step_takes_few_launches(size, max_launches):
    trace = trace_warm_call(prepare_meta_step(build_encoding_layer(*size[:2]), size[2]))
    assert len(trace.launches) + len(trace.operations) <= max_launches


@pytest.mark.parametrize("name", CAPTURABLE)
def test_a_warm_step_copies_nothing_from_the_host(name):
    """Reading a value would raise, as these tensors have none."""
    module = CAPTURABLE[name]().to(META)
    x = torch.empty(3, module.in_features, device=META)
    trace = trace_warm_call(lambda: run_both_passes(module, x))
    assert trace.launches
    assert trace.host_copies == []


def test_a_captured_table_outlives_its_cache(monkeypatch):
    monkeypatch.setattr(devices, "_CAPTURED", set())
    with torch.inference_mode():
        idle, used = (weakref.ref(devices.get_constant([7, last], META)) for last in (0, 1))
    assert not used().is_inference()
    monkeypatch.setattr(devices, "is_capturing", lambda _: True)
    assert devices.get_constant([7, 1], META) is used()
    devices._get_device_constant.cache_clear()
    assert (idle() is None, used() is None) == (True, False)


def test_the_trace_sees_copies_from_the_host():
    x = torch.empty(3, 3, device=META)
    for copy in (lambda: x[:, [0, 2]], lambda: x.new_tensor([1.0]), lambda: torch.ones(2).to(META)):
        assert trace_warm_call(copy).host_copies


def test_834_million_outcomes_and_their_gradient_fit_a_gpu():
    runner = CudaRunner(
        Program.from_input_columns(24, 12), SLOSMeasurement(24, (1,) * 12), META, torch.float32
    )
    rows = torch.empty(1, 2 * 24 * 12, device=META)
    weights = torch.empty(0, device=META)
    with Trace() as trace:
        results = runner.forward(rows, weights)
        forward = trace.peak_bytes
        runner.backward(results, rows, weights)
    assert results.shape == (1, 834_451_800)
    assert forward == pytest.approx(runner.estimate_bytes(1, backward=False), rel=0.05)
    assert trace.peak_bytes == pytest.approx(
        results.nbytes + runner.estimate_bytes(1, backward=True), rel=0.05
    )
    assert trace.peak_bytes < 15 * GB


def test_memory_beyond_the_results_does_not_grow_with_the_batch():
    layer = build_encoding_layer(12, 6)
    for batch_size in (10_000, 100_000):
        peak_bytes = trace_warm_call(prepare_meta_step(layer, batch_size)).peak_bytes
        assert peak_bytes < 4 * batch_size * layer.out_features + 0.8 * GB


@pytest.fixture
def small_host_and_large_gpu(monkeypatch):
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: SimpleNamespace(available=GB))
    for name, answer in {
        "device_count": 1,
        "get_device_properties": SimpleNamespace(total_memory=80 * GB),
        "mem_get_info": (60 * GB, 80 * GB),
        "memory_reserved": 15 * GB,
        "memory_allocated": 5 * GB,
        "is_current_stream_capturing": False,
    }.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)


@pytest.mark.usefixtures("small_host_and_large_gpu")
def test_the_guard_counts_the_memory_of_the_device_in_use():
    layer = build_encoding_layer(24, 12)
    with pytest.raises(MemoryError, match=r"834,451,800 outcomes.*but 1\.0 GB is free"):
        layer(torch.rand(1, 24))
    with pytest.raises(MemoryError, match="14 photons have"):
        build_encoding_layer(28, 14)
    memory.check_memory(69 * GB, torch.device("cuda"), "It", "")
    with pytest.raises(MemoryError, match=r"but 70\.0 GB is free"):
        memory.check_memory(71 * GB, torch.device("cuda"), "It", "")


def test_a_batch_too_large_is_refused_before_any_launch():
    launches = []
    with (
        redirect_launches("cpu", launches.append),
        pytest.raises(MemoryError, match="a batch of 100,000 would need"),
    ):
        build_encoding_layer(20, 10)(torch.zeros(100_000, 20))
    assert not launches


def test_other_devices_use_the_reference():
    launches = []
    with redirect_launches(None, launches.append):
        prepare_meta_step(build_encoding_layer(4, 2), 3)()
        assert ll.permanent(torch.empty(2, 3, 3, device=META)).shape == (2,)
    assert not launches


def test_the_environment_cannot_send_cpu_tensors_to_triton(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    gpu_tensor = SimpleNamespace(is_cpu=False, device=torch.device("cuda"))
    uses_triton = runpy.run_path(devices.__file__)["uses_triton"]
    assert (uses_triton(torch.ones(1)), uses_triton(gpu_tensor)) == (False, True)
    monkeypatch.setenv("LIGHTLOOM_TRITON", "0")
    assert not runpy.run_path(devices.__file__)["uses_triton"](gpu_tensor)


def test_the_benchmarks_fill_their_tables(monkeypatch, capsys):
    for name in ("synchronize", "reset_peak_memory_stats", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda: 0)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: 3e6)
    monkeypatch.setattr(gpu, "measure_best_seconds", lambda call, budget: (call(), 0.002)[1])
    monkeypatch.setattr(gpu, "capture_graph", lambda call: call)
    monkeypatch.setattr(gpu, "build_merlin_layer", build_encoding_layer)
    with Trace():
        gpu.run_steps(META, [(4, 2, 3)])
        gpu.run_ceilings(META, [(4, 2, 3)], side=8)
        gpu.run_large_jobs(META, (4, 2, 1), (4, 2, 5))
    rows = [line for line in capsys.readouterr().out.splitlines() if "4, 2" in line]
    assert rows[0] == "| 4, 2, 3 | 2 ms | 2 ms | 1x | 3 MB | 3 MB | 1x |"
    assert len(rows) == 4


def launch_every_kernel(dtype):
    """Launch every tile shape in float32, and one of each kernel in float64."""
    is_float32 = dtype == torch.float32
    complex_type = dtype.to_complex()
    for size in [(10, 5, 1), (12, 6, 16), (12, 6, 64)][0 if is_float32 else 2 :]:
        prepare_meta_step(build_encoding_layer(*size[:2], dtype=dtype), size[2])()
    for size in (4, 8, 14)[0 if is_float32 else 2 :]:
        square_matrix = torch.empty(size, size, dtype=complex_type, device=META, requires_grad=True)
        ll.permanent(square_matrix).abs().backward()
    photon_count = 5 if is_float32 else 2
    kernel = ll.FidelityKernel(
        ll.Circuit(6).mesh().encode(),
        [1] * photon_count + [0] * (6 - photon_count),
        device=META,
        dtype=dtype,
    )
    kernel(torch.empty(3, 6, device=META, dtype=dtype))
    if is_float32:
        ll.amplitudes(torch.empty(64, 4, 4, device=META), [1, 1, 0, 0])
        ll.mean_counts(torch.empty(1000, 1000, device=META), [1] + [0] * 999)


@pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_kernels_compile_for_sm_90(dtype):
    with Trace() as trace:
        launch_every_kernel(dtype)
    variants = trace.compile_kernels()
    names = {
        "apply_gates",
        "backpropagate_gates",
        "tabulate_transitions",
        "expand_forward",
        "expand_backward",
        "reduce_gradients",
        "sum_terms",
        "compute_fidelities",
    }
    assert {kernel.name for _, kernel in variants} == names
    assert len(variants) <= 24
    for _, kernel in variants:
        ptx = kernel.asm["ptx"]
        _, stack, shared = get_kernel_resources(kernel)
        assert ".target sm_90" in ptx
        assert not re.search(r"\b(atom|red)\.|(sin|cos)\.approx", ptx)
        # A 32-bit product of two variables could overflow an offset.
        int32_product = r"arith\.muli %\S+, %(?!c)\S+ : (i32|tensor<\S+xi32>)"
        assert not re.search(int32_product, kernel.asm["ttir"])
        assert ptx.count("shfl.sync") < 500  # A gather over many modes can take minutes to compile.
        assert stack <= 128  # Sine and cosine take some for huge angles.
        assert shared <= 48 * 1024
