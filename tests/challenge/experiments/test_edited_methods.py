"""Stored runs of a user's method are not reused after its code changes."""

import pytest
from challenge.toy_experiments import PRESETS
from torch import nn

from lightloom.challenge import Method, Pipeline, RunError, Sweep, run_challenge, run_sweep

SOURCE = """
WIDTH = 4

class Head(nn.Linear):
    def forward(self, x):
        return super().forward(x.relu())

def build_layers(task):
    return [nn.Linear(task.pixels, WIDTH), Head(WIDTH, task.classes)]

def build_model(task, settings):
    return Pipeline(task, [nn.Flatten()], build_layers(task))
"""


def define_method(source):
    namespace = {"__name__": "notebook", "nn": nn, "Pipeline": Pipeline}
    exec(source, namespace)
    return Method("mine", namespace["build_model"], PRESETS, seeds=1)


def run_as_challenge(method, dataset, directory, **options):
    run_challenge(dataset, directory, [method], processes=1, **options)


def run_as_sweep(method, dataset, directory, **options):
    sweep = Sweep(method, grid={"epochs": [1]}, seeds=1)
    run_sweep(sweep, dataset, directory, processes=1, **options)


@pytest.mark.parametrize("run", [run_as_challenge, run_as_sweep])
@pytest.mark.parametrize("edit", [("WIDTH = 4", "WIDTH = 5"), ("relu", "tanh")])
def test_edited_method_is_refused_or_retrained(run, edit, stripes, tmp_path):
    run(define_method(SOURCE), stripes, tmp_path)
    (weights,) = tmp_path.rglob("weights.safetensors")
    original = weights.read_bytes(), weights.stat().st_mtime_ns
    run(define_method(f"# A comment moves the lines.\n{SOURCE}"), stripes, tmp_path)
    edited = define_method(SOURCE.replace(*edit))
    with pytest.raises(RunError, match="before the code of mine changed"):
        run(edited, stripes, tmp_path)
    assert (weights.read_bytes(), weights.stat().st_mtime_ns) == original
    run(edited, stripes, tmp_path, overwrite=True)
    assert weights.read_bytes() != original[0]
