"""The machine code of the kernels, the key of its disk cache, and Numba's private names."""

import ast
import importlib
import importlib.util
import pkgutil
import platform
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numba
import pytest
import torch
from llvmlite import binding

from lightloom.backends import cpu
from lightloom.backends.cpu.glynn import accumulate_terms
from lightloom.backends.cpu.simd import kernel, language, numba_compat
from lightloom.backends.cpu.slos.transitions import add_photon, backpropagate_photon

PRIVATE_NAMES = [
    "numba.core.ccallback.CFunc",
    "numba.core.caching.FunctionCache",
    "numba.core.caching.Cache._load_overload",
    "numba.core.cpu.CPUTargetOptions",
    "numba.core.typing.templates.AttributeTemplate",
]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86 assembly")
@pytest.mark.parametrize(
    ("cpu_kernel", "dtype", "suffix"),
    [
        (add_photon, torch.float32, "ps"),
        (backpropagate_photon, torch.float32, "ps"),
        (accumulate_terms, torch.float64, "pd"),
    ],
    ids=["SLOS", "SLOS adjoint", "Glynn"],
)
def test_multiply_adds_use_the_widest_registers(cpu_kernel, dtype, suffix):
    features = binding.get_host_cpu_features()
    if not features.get("fma"):
        pytest.skip("the CPU has no FMA instructions")
    dispatcher = numba_compat.compile_subroutine(cpu_kernel.function)
    argument_types = cpu_kernel.get_argument_types(dtype)
    dispatcher.compile(argument_types)
    pattern = r"vfn?m(?:add|sub)\d+(\w\w)\s.*%([xyz]mm)\d+$"
    instructions = re.findall(pattern, dispatcher.inspect_asm(argument_types), re.MULTILINE)
    assert len(instructions) >= 8
    assert set(instructions) == {(suffix, "zmm" if features.get("avx512f") else "ymm")}


def test_an_invalid_vector_width_is_refused(monkeypatch):
    monkeypatch.setenv("LIGHTLOOM_VECTOR_BYTES", "wide")
    with pytest.raises(ValueError, match="LIGHTLOOM_VECTOR_BYTES must be 16, 32 or 64, got 'wide'"):
        language._select_vector_bytes()


def find_compiled_names(module):
    """Return the global names that the kernels and subroutines of `module` use."""
    names = set()
    for value in vars(module).values():
        if isinstance(value, kernel.CpuKernel):
            names.update(value.function.__code__.co_names)
        elif numba.extending.is_jitted(value):
            names.update(value.py_func.__code__.co_names)
    return names


def test_the_cache_key_covers_every_compiled_source():
    compiled_files = set()
    for module_info in pkgutil.walk_packages(cpu.__path__, f"{cpu.__name__}."):
        module = importlib.import_module(module_info.name)
        compiled_files.add(Path(module.__file__))
        names = find_compiled_names(module)
        for node in ast.parse(Path(module.__file__).read_text(encoding="utf-8")).body:
            if isinstance(node, ast.ImportFrom) and names & {alias.name for alias in node.names}:
                compiled_files.add(Path(importlib.util.find_spec(node.module).origin))
    assert compiled_files == set(kernel.SOURCE_FILES) - {Path(cpu.__file__)}


def test_the_installed_numba_has_the_private_names(monkeypatch):
    assert numba_compat.USES_PRIVATE_API
    monkeypatch.delattr(numba, "cfunc")
    assert kernel.CpuKernel(add_photon.function).get_address(torch.float32)


@pytest.mark.parametrize("name", PRIVATE_NAMES)
def test_a_missing_private_name_selects_the_public_interface(monkeypatch, name):
    monkeypatch.delattr(name)
    assert runpy.run_path(numba_compat.__file__)["USES_PRIVATE_API"] is False


def test_a_changed_private_constructor_selects_the_public_interface(monkeypatch):
    monkeypatch.setattr(numba_compat, "CFunc", lambda: None)
    assert kernel.CpuKernel(add_photon.function).get_address(torch.float32)


COMPUTE_WITHOUT_PRIVATE_NAME = """
import numba.core.caching, torch
original = numba.core.caching.FunctionCache
del numba.core.caching.FunctionCache
from lightloom.backends.cpu.simd import numba_compat
numba.core.caching.FunctionCache = original  # Numba itself still needs it.
assert not numba_compat.USES_PRIVATE_API

import lightloom as ll
from unittest.mock import patch
layer = ll.PhotonicLayer(ll.Circuit(4).mesh().encode().mesh(), [1, 0, 1, 0], dtype=torch.float64)
x = torch.rand(5, 4, dtype=torch.float64, requires_grad=True)
with patch("lightloom.backends.operation.has_kernels", return_value=False):
    expected = layer(x)
torch.testing.assert_close(layer(x), expected)
assert torch.autograd.gradcheck(layer, x)
"""


def test_kernels_compile_through_the_public_interface():
    command = [sys.executable, "-c", COMPUTE_WITHOUT_PRIVATE_NAME]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
