"""Exported programs hold only PyTorch operations, so they run in any process."""

import subprocess
import sys

import pytest
import torch
from oracles import build_encoding_circuit
from safetensors.torch import save_file

import lightloom as ll

CIRCUIT = build_encoding_circuit(4)
STATE = [1, 0, 1, 0]
LOADER = """
import sys, torch
from safetensors.torch import load_file
for name in sys.argv[1:]:
    tensors = load_file(f"{name}.safetensors")
    actual = torch.export.load(f"{name}.pt2").module()(tensors["input"])
    torch.testing.assert_close(actual, tensors["expected"])
assert "lightloom" not in sys.modules
"""


def build_layer(readout=None, **options):
    return ll.PhotonicLayer(CIRCUIT, options.pop("state", STATE), readout, **options)


def build_convolution():
    convolution = ll.PhotonicConv2d(build_layer(ll.MeanCounts()), 2)
    return torch.nn.Sequential(torch.nn.Unflatten(1, (1, 2, 2)), convolution)


BUILDERS = {
    "probabilities": build_layer,
    "collision_free": lambda: build_layer(ll.CollisionFree()),
    "mean_counts": lambda: build_layer(ll.MeanCounts()),
    "correlations": lambda: build_layer(ll.Correlations()),
    "outcomes": lambda: build_layer(ll.Outcomes([STATE])),
    "marginal": lambda: build_layer(ll.Marginal([0])),
    "grouped": lambda: build_layer(ll.Grouped(ll.Probabilities(), 3)),
    "heralded": lambda: build_layer(heralds={3: 0}),
    "noisy": lambda: build_layer(noise=ll.Noise(transmittance=0.8, indistinguishability=0.9)),
    "superposition": lambda: build_layer(
        state=ll.Superposition({(1, 1, 0, 0): 1, (0, 0, 2, 0): 1})
    ),
    "convolution": build_convolution,
    "kernel": lambda: ll.FidelityKernel(CIRCUIT, STATE),
}


def export_module(module):
    batch = {0: torch.export.Dim.DYNAMIC}
    return torch.export.export(module, (torch.rand(5, 4),), dynamic_shapes=(batch,))


@pytest.mark.parametrize("name", BUILDERS)
def test_exported_module_accepts_any_batch_size(name):
    module = BUILDERS[name]()
    x = torch.rand(300, 4)
    torch.testing.assert_close(export_module(module).module()(x), module(x))


def test_saved_program_runs_in_a_process_without_lightloom(tmp_path):
    names = ["probabilities", "noisy", "kernel"]
    for name in names:
        module = BUILDERS[name]()
        x = torch.rand(7, 4)
        torch.export.save(export_module(module), tmp_path / f"{name}.pt2")
        save_file({"input": x, "expected": module(x).detach()}, tmp_path / f"{name}.safetensors")
    command = [sys.executable, "-c", LOADER, *names]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr


def test_strict_export_calls_the_kernel_and_names_the_remedy_without_it():
    layer = build_layer()
    x = torch.rand(5, 4)
    torch.testing.assert_close(torch.export.export(layer, (x,), strict=True).module()(x), layer(x))
    with pytest.raises(RuntimeError, match="strict=False"):
        torch.ops.lightloom.simulate("a key of another process", 1, x, x[0])
