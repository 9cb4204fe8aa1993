"""The contract of every built-in method, baseline and variant."""

import doctest
import subprocess
import sys
from dataclasses import replace
from importlib import import_module

import numpy as np
import pytest
import torch
from challenge.toy_experiments import select_images
from torch import nn

from lightloom.challenge import (
    METHODS,
    RunError,
    Task,
    find_method,
    load_run,
    save_run,
    train,
    with_imperfections,
)
from lightloom.data import Dataset, LabelledImages

PLANS = [
    method.plan(control=control, quick=True)
    for method in METHODS.values()
    for control in (None, *(baseline.name for baseline in method.controls))
]
VARIANTS = [
    ("kernel-svm", {"kernel": "fidelity", "transform": "polynomial"}),
    (
        "kernel-svm",
        {"components": 8, "photons": 2, "spread": True, "depth": 3, "transform": "linear"},
    ),
    ("dilation", {"side": 5, "uploads": 2, "gradient": "spsa", "renormalise": False}),
    ("dilation", {"side": 4, "gradient": "none", "shrink": 1}),
    ("qcnn", {"side": 6, "kernel_size": 3, "train_circuit": False}),
    ("qconv", {"circuit": "dagonet"}),
    ("qconv", {"readout": "likeliest", "angle_scale": 6}),
    ("annotator", {"encoding": "thumbnail", "mesh": "triangular", "beside": "pixels"}),
    ("annotator", {"modes": 6, "photons": 3, "beside": "nothing"}),
    ("hybrid-features", {"circuit_only": True, "uploads": 2, "components": 5}),
    (
        "ssl",
        {"readout": "collision-free", "train_projector": True, "hidden": 4, "standardise": True},
    ),
    ("ssl", {"similarity": "dot"}),
    (
        "glase",
        {"modes": 6, "photons": 2, "readout": "collision-free", "loss": "paper", "batch_size": 149},
    ),
    ("glase", {"modes": 4, "photons": 1, "gradient": "exact", "standardise": False, "swing": 6.28}),
    ("pqk-conv", {"model": "a", "circuit": "paper", "train_circuit": False}),
    ("pqk-conv", {"model": "b", "circuit": "repaired", "depth": 2, "stride": 3}),
    ("pqk-conv", {"model": "a", "circuit": "per-pixel", "stride": 3}),
    (
        "qnn",
        {
            "modes": 5,
            "photons": 2,
            "encoding": "turns",
            "components": 7,
            "repeats": 2,
            "train_images": 20,
        },
    ),
    (
        "qnn",
        {"modes": 8, "photons": 8, "spread": True, "distinguishable": True, "standardise": True},
    ),
    ("quantum-train", {"angles": "frozen", "bond": 1}),
    ("transfer", {"modes": 5, "photons": 2, "train_circuit": False}),
    ("graph-permanents", {"vertices": 5, "subsets": 7, "beside": "cnn"}),
]
VARIANT_PLANS = [
    *(method.plan("paper", quick=True) for method in METHODS.values()),
    *(find_method(name).plan("paper", quick=True).changed(**changes) for name, changes in VARIANTS),
]
for_every_plan = pytest.mark.parametrize("plan", PLANS, ids=lambda plan: plan.name)


def build_minimal_dataset(shape):
    """Return one training image for each of two classes. The first is blank."""
    noise = np.random.default_rng(0).random((3, *shape), np.float32)
    train_images = np.stack([np.zeros(shape, np.float32), noise[0]])
    splits = [LabelledImages(images, np.arange(2)) for images in (train_images, noise[1:])]
    return Dataset("minimal", *splits, ("blank", "noise"))


@pytest.mark.parametrize("plan", PLANS + VARIANT_PLANS, ids=lambda plan: plan.name)
def test_loaded_run_gives_the_same_logits(plan, stripes, tmp_path):
    run = train(plan.changed(epochs=1), stripes, seed=3)
    save_run(run, tmp_path)
    rng_state = torch.get_rng_state()
    loaded = load_run(tmp_path)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert loaded.record == run.record
    images = torch.from_numpy(stripes.test.images)
    logits = run.model(images)
    assert torch.equal(loaded.model(images), logits)
    is_correct = loaded.model.predict(images).numpy() == stripes.test.labels
    assert is_correct.mean() == run.record.accuracy
    torch.testing.assert_close(loaded.model(images[:1]), logits[:1], atol=1e-4, rtol=1e-4)


@for_every_plan
def test_weights_do_not_depend_on_the_test_images(plan, stripes):
    inverted = LabelledImages(1 - stripes.test.images[:7], stripes.test.labels[:7])
    first, second = (
        train(plan.changed(epochs=1), dataset).model.state_dict()
        for dataset in (stripes, replace(stripes, test=inverted))
    )
    torch.testing.assert_close(first, second, atol=0, rtol=0)


@for_every_plan
@pytest.mark.parametrize("shape", [(1, 1), (3, 3), (33, 7)])
def test_two_images_of_any_size_are_enough(plan, shape):
    dataset = build_minimal_dataset(shape)
    if plan.method == "qconv" and plan.control != "linear" and shape == (1, 1):
        with pytest.raises(RunError, match="at least 3×3 pixels, got 1×1"):
            train(plan, dataset)
        return
    logits = train(plan.changed(epochs=1), dataset).model(torch.from_numpy(dataset.train.images))
    assert logits.shape == (2, 2)
    assert logits.isfinite().all()


@for_every_plan
def test_images_of_another_size_are_refused(plan):
    with pytest.raises(ValueError, match=r"images must be .* got \(2, 6, 6\)"):
        plan.trained.build(Task((4, 5), 3), plan.settings).predict(torch.zeros(2, 6, 6))


@for_every_plan
def test_no_model_has_a_strided_pointwise_convolution(plan):
    """oneDNN writes out of bounds in the weight gradient of one with few channels."""
    modules = plan.trained.build(Task((4, 5), 3), plan.settings).modules()
    convolutions = [module for module in modules if isinstance(module, nn.Conv2d)]
    assert {layer.stride for layer in convolutions if layer.kernel_size == (1, 1)} <= {(1, 1)}


@for_every_plan
def test_methods_depend_on_a_circuit_and_baselines_run_none(plan, stripes):
    dataset = replace(stripes, train=select_images(stripes.train, slice(30)))
    run = train(plan.changed(epochs=1), dataset)
    is_photonic = plan.control is None and plan.method != "reference-cnn"
    assert (run.record.train_evaluations > 0) == is_photonic
    if is_photonic:
        images = torch.from_numpy(stripes.test.images)
        sampled_logits = with_imperfections(run.model, shots=300)(images)
        # The circuit of `ssl` is used only in training.
        assert torch.equal(sampled_logits, run.model(images)) == (plan.method == "ssl")


@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
def test_method_has_a_summary_and_a_baseline(method):
    assert all(len(model.summary.splitlines()) == 1 for model in (method, *method.controls))
    assert method.controls or method.name == "reference-cnn"


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("hybrid-features", {"components": 3}, "3 outcomes, too few for 10 groups"),
        ("qcnn", {"kernel_size": 5}, "kernel_size must divide side"),
        ("qcnn", {"side": 5}, "side: .* multiple of 2"),
        ("kernel-svm", {"photons": 11}, "at least 21 components"),
        ("kernel-svm", {"train_images": 2}, "at least the 3 classes"),
        ("annotator", {"photons": 12}, "fewer than modes"),
        ("glase", {"photons": 20}, "fewer than modes"),
        ("transfer", {"photons": 5}, "at least 9 modes"),
        ("transfer", {"backbone": "shallow"}, "has no ImageNet weights"),
        ("ssl", {"epochs": 0}, "epochs: .* greater than or equal to 1"),
        ("qnn", {"modes": 40, "photons": 20}, "would need about"),
        ("kernel-svm", {"components": 60, "photons": 20}, "would need about"),
        ("annotator", {"modes": 60, "photons": 20}, "would need about"),
        ("transfer", {"modes": 60, "photons": 20}, "would need about"),
    ],
)
def test_impossible_settings_are_refused(name, changes, message, stripes):
    with pytest.raises(RunError, match=message):
        train(find_method(name).plan("paper").changed(**changes), stripes)


@pytest.mark.parametrize("name", [name for name in METHODS if name != "reference-cnn"])
def test_docstring_examples_of_the_method_module(name):
    result = doctest.testmod(
        import_module(f"lightloom.challenge.{name.replace('-', '_')}"), extraglobs={"torch": torch}
    )
    assert result.attempted > 0
    assert result.failed == 0


def test_importing_the_methods_does_not_import_scikit_learn():
    code = "import sys, lightloom.challenge; print('sklearn' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
