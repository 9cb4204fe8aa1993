"""A PyTorch release that lacks a private name must cost only speed."""

import subprocess
import sys

import pytest
import torch
from oracles import build_encoding_circuit
from torch.func import jacfwd, jacrev, vmap

import lightloom as ll
from lightloom.backends import torch_compat

# The names are hidden only while they are looked up, because PyTorch itself needs them.
WITHOUT_PRIVATE_NAMES = """
import torch
from unittest.mock import patch
with (
    patch.object(torch._C, "_are_functorch_transforms_active", None),
    patch.object(torch._C._functorch, "is_legacy_batchedtensor", None),
    patch.object(torch._C._functorch, "peek_interpreter_stack", None),
    patch.object(torch.Tensor, "_is_zerotensor", None),
    patch.object(torch.autograd.forward_ad, "_current_level", None),
    patch.object(torch._C, "_is_tracing", None),
    patch.object(torch.jit, "is_tracing", None),
):
    from lightloom.backends import torch_compat
assert torch_compat.are_transforms_active()
assert not torch_compat.HAS_INTERPRETER_API

import lightloom as ll
layer = ll.PhotonicLayer(ll.Circuit(3).mesh().encode().mesh(), [1, 1, 0]).double()
x = torch.rand(2, 3, dtype=torch.float64, requires_grad=True)
assert torch.autograd.gradcheck(layer, x, check_batched_grad=True, check_forward_ad=True)
assert torch.autograd.gradgradcheck(layer, x)
torch.testing.assert_close(torch.func.vmap(layer)(x), layer(x))
assert not torch_compat.is_transformed(x)
assert torch.func.vmap(lambda row: row * torch_compat.is_transformed(row))(x).equal(x)
"""


def test_derivatives_are_correct_without_private_names():
    command = [sys.executable, "-c", WITHOUT_PRIVATE_NAMES]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr


def test_the_installed_pytorch_has_the_interpreter_names():
    assert torch_compat.HAS_INTERPRETER_API


def test_forward_ad_is_detected_below_other_transforms():
    observed = []

    def record_mode(x):
        observed.append(torch_compat.is_forward_ad_active())
        return x.sin()

    x = torch.rand(2, 2)
    for function in (record_mode, jacrev(record_mode), jacfwd(vmap(jacrev(record_mode)))):
        function(x)
    assert observed == [False, False, True]


@pytest.mark.parametrize("outer", [jacfwd, jacrev])
@pytest.mark.parametrize("inner", [jacfwd, jacrev])
def test_nested_transforms_match_finite_differences(outer, inner):
    layer = ll.PhotonicLayer(build_encoding_circuit(3), [1, 1, 0]).double()
    x = torch.rand(3, dtype=torch.float64)
    steps = 1e-6 * torch.eye(3, dtype=torch.float64)
    differences = [jacrev(layer)(x + step) - jacrev(layer)(x - step) for step in steps]
    expected = torch.stack(differences, -1) / 2e-6
    torch.testing.assert_close(outer(inner(layer))(x), expected, rtol=0, atol=1e-8)
