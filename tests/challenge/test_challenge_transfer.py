"""The pretrained backbones of `transfer`, with a local file in place of the Hugging Face Hub."""

import sys
from dataclasses import replace

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import torch
from challenge.toy_experiments import select_images

from lightloom.challenge import Learner, RunError, find_method, load_run, save_run, train
from lightloom.challenge._models.resnet import ResNet
from lightloom.challenge.transfer import Backbone

TRANSFER = find_method("transfer")


def test_runs_share_the_frozen_features_and_load_without_the_hub(stripes, tmp_path, monkeypatch):
    weights = {name: value.contiguous() for name, value in ResNet().state_dict().items()}
    weights_path = tmp_path / "model.safetensors"
    safetensors.torch.save_file(weights | {"fc.bias": torch.zeros(1000)}, weights_path)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_: weights_path)
    batch_sizes = []

    def record_and_forward(self, images, forward=Backbone.forward):
        batch_sizes.append(len(images))
        return forward(self, images)

    monkeypatch.setattr(Backbone, "forward", record_and_forward)
    dataset = replace(stripes, train=select_images(stripes.train, slice(12)))
    run, baseline_run = (
        train(TRANSFER.plan("paper", control).changed(side=33), dataset)
        for control in (None, "mlp")
    )
    assert batch_sizes.count(12) == batch_sizes.count(30) == 1
    assert run.record.image_cost.classical_flops > 10**7
    assert baseline_run.record.image_cost.classical_flops > 10**7
    torch.testing.assert_close(run.model.backbone.network.state_dict(), weights, rtol=0, atol=0)

    save_run(run, tmp_path / "run")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    predictions = load_run(tmp_path / "run").model.predict(dataset.test.images)
    assert tuple(predictions.tolist()) == run.record.predictions
    with pytest.raises(RunError, match=r"`hub` extra, or choose .*backbone=shallow"):
        train(TRANSFER.plan("paper"), dataset)


def test_failed_download_names_the_cause(stripes, monkeypatch):
    def raise_offline_error(*_):
        raise huggingface_hub.errors.LocalEntryNotFoundError("no connection\nmore")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", raise_offline_error)
    message = r"cannot download timm/resnet18.a1_in1k .*\(no connection\)"
    with pytest.raises(RunError, match=message):
        train(TRANSFER.plan("paper"), stripes)


def test_pretraining_excludes_the_scored_images(stripes, tmp_path, monkeypatch):
    images = np.concatenate([stripes.test.images, stripes.train.images[:9]])
    pixels = np.rint(255 * images).astype(np.uint8)
    labels = np.arange(39) % 2
    np.savez(
        tmp_path / "other.npz", x_train=pixels, y_train=labels, x_test=pixels[:2], y_test=[0, 1]
    )
    image_counts = []

    def record_epoch(self, number, features, labels):
        image_counts.append(len(labels))
        return 0.0

    monkeypatch.setattr(Learner, "epoch", record_epoch)
    monkeypatch.setenv("HOME", str(tmp_path))
    changes = {"backbone": "shallow", "pretraining": "~/other.npz", "pretraining_epochs": 1}
    train(TRANSFER.plan("paper").changed(**changes, epochs=0), stripes)
    assert image_counts == [9]


@pytest.mark.parametrize("backbone", ["shallow", "resnet18"])
def test_pretrained_features_have_unit_mean_norm(backbone, stripes):
    dataset = replace(stripes, train=select_images(stripes.train, slice(6)))
    changes = {"backbone": backbone, "pretraining": "train", "pretraining_epochs": 1, "side": 33}
    model = train(TRANSFER.plan("paper").changed(**changes, epochs=0), dataset).model
    features = model.features(torch.from_numpy(dataset.train.images))
    assert features.norm(dim=1).mean().item() == pytest.approx(1, abs=1e-4)
