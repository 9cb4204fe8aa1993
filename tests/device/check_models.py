"""Estimators, methods and commands give the CPU's results."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from challenge.test_challenge_contract import PLANS, VARIANTS
from PIL import Image
from second_device import DEVICE, get_rng_states

import lightloom as ll
from lightloom.challenge import find_method, kl_separability, load_run, save_run, score, train
from lightloom.challenge._training.classifier import use_exact_convolutions
from lightloom.challenge._training.training_cost import TrainingCost
from lightloom.cli import main
from lightloom.data import Dataset, LabelledImages
from lightloom.estimators import PhotonicClassifier, PhotonicFeatures, QuantumSVC
from lightloom.images import QPIE

LABELS = np.arange(6) % 2
PIXEL_NOISE = 0.4 * np.random.default_rng(0).random((6, 4, 4))
IMAGES = (PIXEL_NOISE + 0.5 * np.eye(4)[LABELS, None]).astype(np.float32)
DATA = Dataset(
    "stripes",
    LabelledImages(IMAGES[:4], LABELS[:4]),
    LabelledImages(IMAGES[4:], LABELS[4:]),
    ("a", "b"),
)
SMALL = {
    "epochs": 1,
    "passes": 1,
    "probe_epochs": 1,
    "pretraining_epochs": 1,
    "bond": 2,
    "vertices": 4,
    "uploads": 1,
}
SIZES = {
    "kernel-svm": {"components": 4, "photons": 2},
    "dilation": {"side": 4},
    "qnn": {"modes": 4, "photons": 2},
    "glase": {"modes": 4, "width": 2},
    "qcnn": {"side": 4},
    "pqk-conv": {"channels": 2, "stride": 3, "hidden": 4},
    "annotator": {"modes": 4},
}
EXTRA_VARIANTS = [("reference-cnn", {"augment": 1, "schedule": "ramp"})]
SMALL_ESTIMATOR = {"state": [1, 1, 0], "random_state": 0}


@pytest.mark.parametrize(
    "estimator",
    [
        PhotonicClassifier(max_iter=2, class_weight="balanced", **SMALL_ESTIMATOR),
        PhotonicFeatures(shots=100, **SMALL_ESTIMATOR),
        QuantumSVC(**SMALL_ESTIMATOR),
        QuantumSVC(noise=ll.Noise(transmittance=0.8), shots=100, **SMALL_ESTIMATOR),
        QuantumSVC(QPIE()),
        QuantumSVC(lambda first, second: np.dot(first, second.T)),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_estimators(estimator):
    rows = IMAGES.reshape(6, -1).astype(float)
    before = get_rng_states()
    method = "transform" if hasattr(estimator, "transform") else "decision_function"
    expected = getattr(estimator.fit(rows, LABELS), method)(rows)
    estimator.set_params(device=DEVICE).fit(rows, LABELS)
    assert getattr(estimator, method)(rows) == pytest.approx(expected, abs=1e-6)
    assert not hasattr(estimator, "layer_") or estimator.layer_.weights.device == DEVICE
    assert get_rng_states() == before


def shrink_plan(plan, changes):
    fields = type(plan.settings).model_fields
    sizes = {
        name: value
        for name, value in (SMALL | SIZES.get(plan.method, {})).items()
        if name in fields
    }
    return plan.changed(**sizes | changes)


@pytest.mark.parametrize(
    "plan",
    [shrink_plan(plan, {}) for plan in PLANS]
    + [
        shrink_plan(find_method(name).plan("paper", quick=True), changes)
        for name, changes in VARIANTS + EXTRA_VARIANTS
    ],
    ids=lambda plan: plan.name,
)
def test_a_run_from_the_device_loads_on_the_cpu(plan, tmp_path):
    run = train(plan, DATA, device=DEVICE)
    save_run(run, tmp_path)
    loaded = load_run(tmp_path)
    images = torch.from_numpy(IMAGES)
    assert loaded.record.device == str(DEVICE)
    assert {tensor.device for tensor in run.model.state_dict().values()} == {DEVICE}
    with torch.no_grad(), use_exact_convolutions(DEVICE):
        torch.testing.assert_close(
            run.model(images.to(DEVICE)).cpu(), loaded.model(images), atol=1e-3, rtol=1e-3
        )


@pytest.mark.parametrize(
    ("name", "changes"), [("qnn", {}), ("graph-permanents", {}), ("dilation", {"gradient": "spsa"})]
)
def test_a_run_is_the_same_as_on_the_cpu(name, changes):
    plan = shrink_plan(find_method(name).plan("paper"), {"epochs": 2, "batch_size": 3} | changes)
    on_cpu, on_device = (
        train(plan, DATA, seed=2, device=device).record for device in ("cpu", DEVICE)
    )
    if not changes:  # SPSA's directions come from each device's own generator.
        expected_loss = on_cpu.history[-1].train_loss
        assert on_device.history[-1].train_loss == pytest.approx(expected_loss, rel=1e-4)
    assert on_device.image_cost == on_cpu.image_cost
    assert on_device.train_evaluations == on_cpu.train_evaluations


def test_the_seed_decides_the_devices_draws_and_leaves_its_generator():
    # This baseline has dropout.
    plan = shrink_plan(find_method("dilation").plan("paper", control="cnn"), {})
    losses = []
    for outer_seed in (1, 2):
        torch.manual_seed(outer_seed)
        before = get_rng_states()
        losses.append(train(plan, DATA, device=DEVICE).record.history[0].train_loss)
        assert get_rng_states() == before
    assert losses[0] == losses[1]


def test_a_run_on_the_device_resumes_to_the_same_weights(tmp_path):
    def interrupt(epoch):
        raise KeyboardInterrupt

    # It has dropout, which draws from the device's generator.
    plan = find_method("dilation").plan("paper", control="cnn").changed(epochs=3, keep="best")
    with pytest.raises(KeyboardInterrupt):
        train(plan, DATA, device=DEVICE, checkpoint_directory=tmp_path, on_epoch=interrupt)
    resumed = train(plan, DATA, device=DEVICE, checkpoint_directory=tmp_path)
    expected = train(plan, DATA, device=DEVICE)
    assert resumed.record.history[-1].train_loss == expected.record.history[-1].train_loss
    torch.testing.assert_close(
        resumed.model.cpu().state_dict(), expected.model.cpu().state_dict(), rtol=0, atol=0
    )


def test_the_timer_synchronises_the_device(monkeypatch):
    synchronisations = []
    monkeypatch.setattr(torch.get_device_module(DEVICE), "synchronize", synchronisations.append)
    monkeypatch.setattr(
        "lightloom.challenge._training.training_cost.time",
        SimpleNamespace(perf_counter=lambda: len(synchronisations)),
    )
    with (cost := TrainingCost(DEVICE)).measure():
        assert synchronisations == [DEVICE]
    assert cost.seconds == 1


def test_cobyla_updates_the_angles_on_the_device(monkeypatch):
    from scipy import optimize

    plan = shrink_plan(find_method("quantum-train").plan("paper"), {})
    monkeypatch.setattr(
        optimize, "minimize", lambda loss, x, **_: optimize.OptimizeResult(x=x + 1, fun=loss(x))
    )
    on_cpu, on_device = (
        train(plan, DATA, device=device).model.source.layers[0].weights
        for device in ("cpu", DEVICE)
    )
    torch.testing.assert_close(on_device.cpu(), on_cpu)


@pytest.mark.parametrize("name", ["qnn", "dilation", "graph-permanents"])
def test_a_run_from_the_cpu_is_scored_on_the_device(name, tmp_path):
    save_run(run := train(shrink_plan(find_method(name).plan("paper"), {}), DATA), tmp_path)
    loaded = load_run(tmp_path, device=DEVICE)
    options = {"noise": ll.Noise(transmittance=0.9), "shots": 10**9}
    assert loaded.model.predict(IMAGES).device == DEVICE
    assert score(loaded, DATA, **options) == score(run, DATA, **options)


def test_separability():
    parts = [torch.rand(6, 5).softmax(1), torch.from_numpy(LABELS)] * 2
    on_device = kl_separability(*(part.to(DEVICE) for part in parts))
    torch.testing.assert_close([part.cpu() for part in on_device], list(kl_separability(*parts)))


def test_commands_for_images(tmp_path, monkeypatch, capsys):
    def capture_output(command, device):
        assert main([*command.split(), "--device", str(device)]) == 0
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "lightloom.report.images.build_study_files",
        lambda study, _: {"result.json": repr(study.findings.kernels).encode()},
    )
    np.savez(
        "data.npz", x_train=IMAGES[:4], y_train=LABELS[:4], x_test=IMAGES[4:], y_test=LABELS[4:]
    )
    Image.fromarray((255 * IMAGES[0]).astype(np.uint8)).save("one.png")
    capture_output(
        "train qnn --data data.npz --epochs 1 --set modes=4 --set photons=2 --out run", DEVICE
    )
    assert json.loads((tmp_path / "run/result.json").read_text())["device"] == str(DEVICE)
    for command in (
        "predict run one.png",
        "score run --shots 100",
        "images --data data.npz --side 4 --out study --overwrite",
    ):
        assert capture_output(command, DEVICE.type) == capture_output(command, "cpu")
