"""Resuming an interrupted run."""

import errno
import json
import os
from dataclasses import replace
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from lightloom._io import CHECKPOINT
from lightloom.challenge import (
    METHODS,
    Learner,
    Method,
    Pipeline,
    RunError,
    Settings,
    find_method,
    load_run,
    save_run,
    train,
)
from lightloom.challenge._training import checkpoint
from lightloom.data import LabelledImages

MLP = find_method("qnn").plan(control="mlp").changed(epochs=4)
SMALL_SETTINGS = {
    "epochs": 3,
    "train_images": 24,
    "batch_size": 8,
    "passes": 1,
    "probe_epochs": 2,
    "pretraining_epochs": 3,
    "bond": 2,
    "width": 2,
    "vertices": 4,
    "uploads": 1,
}


def create_small_plan(name, preset=None, control=None, **changes):
    plan = find_method(name).plan(preset, control, quick=True)
    fields = type(plan.settings).model_fields
    sizes = {name: value for name, value in SMALL_SETTINGS.items() if name in fields}
    return plan.changed(**sizes | changes)


PLANS = [
    *(create_small_plan(name) for name in METHODS if name != "kernel-svm"),
    create_small_plan("glase", "paper", refresh=2, shots=50),
    create_small_plan("glase", control="resnet", keep="best", width=8),
    create_small_plan("ssl", "paper", train_projector=True),
    create_small_plan("dilation", side=4, gradient="spsa"),
    create_small_plan("quantum-train", "paper", angles="cobyla", evaluations=194),
    create_small_plan("quantum-train", control="pruned"),
    create_small_plan("quantum-train", control="random"),
    create_small_plan("qnn", control="mlp", keep="best", learning_rate=5, schedule="cosine"),
]


@pytest.fixture(autouse=True)
def _checkpoint_every_epoch(monkeypatch):
    monkeypatch.setattr(checkpoint, "_TRAINING_TO_WRITING_RATIO", 0)


def train_until_interrupted(plan, dataset, directory, last_epoch=2, **options):
    def interrupt(epoch):
        if epoch.epoch == last_epoch:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(plan, dataset, checkpoint_directory=directory, on_epoch=interrupt, **options)


def assert_same_run(actual, expected):
    torch.testing.assert_close(
        actual.model.state_dict(), expected.model.state_dict(), rtol=0, atol=0
    )
    timings = {"train_seconds": True, "history": {"__all__": {"train_seconds"}}}
    assert actual.record.model_dump(exclude=timings) == expected.record.model_dump(exclude=timings)
    assert np.array_equal(actual.fingerprints.hashes, expected.fingerprints.hashes)


@pytest.mark.parametrize("plan", PLANS, ids=lambda plan: f"{plan.name}-{plan.preset}")
def test_a_resumed_run_equals_an_uninterrupted_one(plan, stripes, tmp_path):
    train_until_interrupted(plan, stripes, tmp_path)
    epochs = []
    resumed = train(plan, stripes, checkpoint_directory=tmp_path, on_epoch=epochs.append)
    assert [epoch.epoch for epoch in epochs] == [3]
    assert resumed.record.history[2].train_seconds > resumed.record.history[1].train_seconds
    assert_same_run(resumed, train(plan, stripes))


def test_pretraining_resumes_and_is_not_repeated(stripes, tmp_path, monkeypatch):
    plan = create_small_plan("transfer")
    expected = train(plan, stripes)
    run_epoch = Learner.epoch
    numbers = []

    def interrupt_some_epochs(self, number, features, labels):
        numbers.append(number)
        loss = run_epoch(self, number, features, labels)
        if len(numbers) in (2, 6):
            raise KeyboardInterrupt
        return loss

    monkeypatch.setattr(Learner, "epoch", interrupt_some_epochs)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            train(plan, stripes, checkpoint_directory=tmp_path)
    assert_same_run(train(plan, stripes, checkpoint_directory=tmp_path), expected)
    assert numbers == [1, 2, 2, 3, 1, 2, 2, 3]


def test_changed_pretraining_data_are_refused(stripes, tmp_path):
    path = tmp_path / "other.npz"
    plan = create_small_plan("transfer", pretraining=str(path))
    np.savez(path, images=stripes.train.images[:30], labels=stripes.train.labels[:30])
    train_until_interrupted(plan, stripes, tmp_path / "run")
    np.savez(path, images=stripes.train.images[30:60], labels=stripes.train.labels[:30])
    with pytest.raises(RunError, match="differs in: pretraining data"):
        train(plan, stripes, checkpoint_directory=tmp_path / "run")
    restarted = train(plan, stripes, checkpoint_directory=tmp_path / "run", overwrite=True)
    assert_same_run(restarted, train(plan, stripes))


class StatefulLearner(Learner):
    """Keeps state in every kind of attribute that a checkpoint supports."""

    def __init__(self, model, settings):
        super().__init__(model, settings)
        self.gain = torch.ones((), requires_grad=True)
        self.optimizer = torch.optim.AdamW([*model.parameters(), self.gain], lr=0.1)
        self.helpers = [torch.optim.lr_scheduler.StepLR(self.optimizer, 5, 0.5), nn.BatchNorm1d(3)]
        self.generators = (torch.Generator().manual_seed(1), np.random.default_rng(2))
        self.totals = {"steps": 0, "logits": None, "draws": np.zeros(2)}
        self.activation = torch.tanh

    def loss(self, features, labels):
        logits = self.gain * self.helpers[1](self.model.classify(features))
        previous = self.totals["logits"]
        self.totals["logits"] = logits.detach().mean(0) + (0 if previous is None else previous / 2)
        self.totals["draws"] += self.generators[1].random(2)
        self.totals["steps"] += 1
        noise = torch.rand(3, generator=self.generators[0]) * self.totals["draws"].mean()
        offset = self.activation(noise / self.totals["steps"] + self.totals["logits"])
        return self.cross_entropy(logits + offset, labels)

    def step(self, features, labels):
        loss = super().step(features, labels)
        self.helpers[0].step()
        return loss


def build_linear(task, settings):
    return Pipeline(task, [nn.Flatten()], [nn.Linear(task.pixels, task.classes)])


def test_a_custom_learners_attributes_are_restored(stripes, tmp_path):
    method = Method("custom", build_linear, {"plain": Settings(epochs=4)}, learner=StatefulLearner)
    train_until_interrupted(method.plan(), stripes, tmp_path)
    resumed = train(method.plan(), stripes, checkpoint_directory=tmp_path)
    assert_same_run(resumed, train(method.plan(), stripes))


@pytest.mark.parametrize("difference", ["seed", "data", "setting epochs", "control"])
def test_another_run_neither_resumes_nor_replaces_a_checkpoint(difference, stripes, tmp_path):
    train_until_interrupted(MLP, stripes, tmp_path)
    before = (tmp_path / CHECKPOINT).read_bytes()
    relabelled = LabelledImages(stripes.train.images, np.roll(stripes.train.labels, 1))
    changes = {
        "seed": {"seed": 1},
        "data": {"dataset": replace(stripes, train=relabelled)},
        "setting epochs": {"plan": MLP.changed(epochs=5)},
        "control": {"plan": find_method("qnn").plan(control="bottleneck").changed(epochs=1)},
    }
    arguments = {"plan": MLP, "dataset": stripes} | changes[difference]
    expected = train(**arguments)
    with pytest.raises(RunError, match=f"differs in: {difference}.*overwrite=True"):
        train(**arguments, checkpoint_directory=tmp_path)
    with pytest.raises(RunError, match=f"differs in: {difference}"):
        save_run(expected, tmp_path)
    assert (tmp_path / CHECKPOINT).read_bytes() == before
    assert_same_run(train(**arguments, checkpoint_directory=tmp_path, overwrite=True), expected)


def test_a_damaged_or_newer_checkpoint_is_refused(stripes, tmp_path):
    path = tmp_path / CHECKPOINT
    train_until_interrupted(MLP, stripes, tmp_path)
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(RunError, match="is damaged"):
        train(MLP, stripes, checkpoint_directory=tmp_path)
    safetensors.torch.save_file({}, path, {"lightloom": json.dumps({"format_version": 2})})
    with pytest.raises(RunError, match="format version 2"):
        train(MLP, stripes, checkpoint_directory=tmp_path)


@pytest.mark.parametrize("write_count", [2, 4, 6], ids=["epoch 3", "weights", "record"])
def test_a_full_disk_keeps_the_previous_checkpoint(write_count, stripes, tmp_path, monkeypatch):
    calls = count()

    def raise_disk_full(descriptor):
        if next(calls) >= write_count:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_disk_full)
        with pytest.raises(RunError, match="No space left"):
            save_run(train(MLP, stripes, checkpoint_directory=tmp_path), tmp_path)
    assert os.listdir(tmp_path) == [CHECKPOINT]
    starts = []
    save_run(train(MLP, stripes, checkpoint_directory=tmp_path, on_start=starts.append), tmp_path)
    assert starts == [min(write_count, 4)]
    assert not (tmp_path / CHECKPOINT).exists()
    assert_same_run(load_run(tmp_path), train(MLP, stripes))


@pytest.mark.parametrize("plan", [MLP, find_method("kernel-svm").plan(control="linear")])
def test_an_interrupted_save_resumes(plan, stripes, tmp_path, monkeypatch):
    rename = Path.replace

    def interrupt_before_the_record(source, target):
        if target.name == "result.json":
            raise KeyboardInterrupt
        return rename(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", interrupt_before_the_record)
        with pytest.raises(KeyboardInterrupt):
            save_run(train(plan, stripes, checkpoint_directory=tmp_path), tmp_path)
    assert (tmp_path / "weights.safetensors").exists()
    save_run(train(plan, stripes, checkpoint_directory=tmp_path), tmp_path)
    assert_same_run(load_run(tmp_path), train(plan, stripes))


def test_a_diverged_run_leaves_no_checkpoint(stripes, tmp_path):
    class LateNaNLearner(Learner):
        def epoch(self, number, features, labels):
            return super().epoch(number, features, labels) if number < 3 else torch.nan

    method = Method("custom", build_linear, {"plain": Settings()}, learner=LateNaNLearner)
    with pytest.raises(RunError, match="diverged"):
        train(method.plan(), stripes, checkpoint_directory=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_slow_writes_are_spaced_out(stripes, tmp_path, monkeypatch):
    clock = SimpleNamespace(seconds=0)
    write_times = []

    def write_in_one_second(path, content):
        write_times.append(clock.seconds)
        clock.seconds += 1

    def add_one_second(epoch):
        clock.seconds += 1

    monkeypatch.setattr(checkpoint, "_TRAINING_TO_WRITING_RATIO", 5)
    monkeypatch.setattr(checkpoint, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    monkeypatch.setattr(checkpoint, "write_atomically", write_in_one_second)
    train(MLP.changed(epochs=13), stripes, checkpoint_directory=tmp_path, on_epoch=add_one_second)
    assert write_times == [0, 6, 12, 15]  # After epochs 1, 6, 11 and the last.
