"""No accuracy includes an image that the model was trained on."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from lightloom.challenge import (
    Classifier,
    Method,
    Run,
    RunError,
    Settings,
    compute_score,
    find_method,
    held_out,
    score,
    train,
)
from lightloom.data import Dataset, LabelledImages, load_dataset

GENERATOR = np.random.default_rng(0)
IMAGES = GENERATOR.random((300, 6, 6), dtype=np.float32)
LABELS = GENERATOR.permutation(300) % 10
EXTRA_IMAGES = GENERATOR.random((100, 6, 6), dtype=np.float32)


class NearestNeighbour(Classifier):
    """On random labels, it is right on every training image and on a tenth of the others."""

    def __init__(self, task, settings):
        super().__init__()
        self.register_buffer("examples", torch.empty(0))
        self.register_buffer("logits", torch.empty(0))

    def prepare(self, images, labels):
        self.examples = images.flatten(1)
        self.logits = torch.eye(10)[labels]

    def classify(self, features):
        return self.logits[torch.cdist(features.flatten(1), self.examples).argmin(1)]


PLAN = Method("nearest", NearestNeighbour, {"plain": Settings(epochs=0)}).plan()


@pytest.fixture(autouse=True)
def _working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_and_load(images, labels, path="data.npz"):
    np.savez(path, images=images, labels=labels)
    return load_dataset(path)


def remove_provenance(run):
    """Return the run as 0.3.0 would have stored it."""
    fields = dict.fromkeys(("excluded_test_indices", "load_arguments", "pixel_statistics"))
    return Run(run.model, run.record.model_copy(update=fields))


@pytest.mark.parametrize(
    "transform",
    [lambda x: x, lambda x: np.rint(255 * x).astype(np.uint8), lambda x: x.round(2)],
    ids=["float32", "uint8", "two decimals"],
)
def test_reordered_rows_give_the_original_test_images(transform):
    run = train(PLAN, save_and_load(IMAGES, LABELS))
    result = compute_score(run, save_and_load(transform(IMAGES[::-1]), LABELS[::-1]))
    assert (result.scored_count, result.excluded_count) == (60, 240)
    assert result.accuracy == run.record.accuracy < 0.25


@pytest.mark.parametrize(
    ("images", "labels", "expected_count"),
    [
        (np.concatenate([EXTRA_IMAGES, IMAGES]), np.concatenate([LABELS[:100], LABELS]), 160),
        (np.concatenate([IMAGES, IMAGES]), np.tile(LABELS, 2), 120),
    ],
    ids=["added", "duplicated"],
)
def test_only_unseen_rows_are_scored(images, labels, expected_count):
    run = train(PLAN, save_and_load(IMAGES, LABELS))
    result = compute_score(run, save_and_load(images, labels))
    assert result.scored_count == expected_count
    assert result.accuracy < 0.3


def test_unrelated_data_are_scored_on_their_test_images():
    run = train(PLAN, save_and_load(IMAGES, LABELS))
    other = save_and_load(EXTRA_IMAGES, np.arange(100) % 10)
    result = compute_score(run, other)
    assert (result.scored_count, result.excluded_count) == (20, 0)
    assert result.accuracy == np.mean(
        run.model.predict(other.test.images).numpy() == other.test.labels
    )


def test_training_images_alone_are_refused():
    dataset = save_and_load(IMAGES, LABELS)
    run = train(PLAN, dataset)
    for other in (save_and_load(dataset.train.images, dataset.train.labels), held_out(dataset)):
        with pytest.raises(RunError, match="trained on all 240 images"):
            score(run, other)
    with pytest.raises(RunError, match=r"all 240 test images .* are copies of training images"):
        train(PLAN, replace(dataset, test=dataset.train))


def test_a_test_set_that_overlaps_the_training_set():
    names = tuple("0123456789")
    train_split = LabelledImages(IMAGES[:200], LABELS[:200])
    clean = Dataset("clean", train_split, LabelledImages(IMAGES[200:], LABELS[200:]), names)
    overlapping = replace(clean, test=LabelledImages(IMAGES[50:], LABELS[50:]))
    run = train(PLAN, overlapping)
    assert run.record.accuracy == score(run, overlapping) == train(PLAN, clean).record.accuracy
    assert run.record.excluded_test_indices == tuple(range(150))
    assert (run.record.scored_image_count, len(run.record.predictions)) == (100, 250)

    mlp = find_method("qnn").plan(control="mlp").changed(epochs=2)
    histories = [train(mlp, dataset).record.history for dataset in (clean, overlapping)]
    assert [epoch.accuracy for epoch in histories[0]] == [epoch.accuracy for epoch in histories[1]]


def test_duplicated_rows_that_the_split_separates_are_not_scored():
    dataset = save_and_load(np.concatenate([IMAGES, IMAGES]), np.tile(LABELS, 2))
    run = train(PLAN, dataset)
    assert run.record.scored_image_count < 60
    assert run.record.accuracy < 0.4
    older = remove_provenance(run)
    assert score(older, dataset) == run.record.accuracy
    assert compute_score(older, dataset).recorded_accuracy is None


def test_an_older_run_recovers_its_split_or_refuses():
    dataset = save_and_load(IMAGES, LABELS)
    run = remove_provenance(train(PLAN, dataset))
    reversed_rows = save_and_load(IMAGES[::-1], LABELS[::-1], "reversed.npz")
    assert score(run, reversed_rows) == run.record.accuracy
    save_and_load(IMAGES[::-1], LABELS[::-1])
    assert score(run, dataset) == run.record.accuracy
    with pytest.raises(RunError, match="does not record which images it was trained on"):
        score(run, reversed_rows)


def test_a_run_of_a_sweep_is_scored_on_the_test_images():
    dataset = save_and_load(IMAGES, LABELS)
    run = train(PLAN, held_out(dataset))
    for variant in (run, Run(run.model, run.record)):
        result = compute_score(variant, dataset)
        assert (result.scored_count, result.recorded_accuracy) == (60, None)


def test_pretraining_images_count_as_training_images():
    other = save_and_load(EXTRA_IMAGES, np.arange(100) % 10, "other.npz")
    plan = find_method("transfer").plan(quick=True)
    plan = plan.changed(pretraining="other.npz", pretraining_epochs=1, epochs=1, train_images=20)
    dataset = save_and_load(IMAGES, LABELS)
    run = train(plan, dataset)
    swapped = replace(other, train=other.test, test=other.train, split_seed=None)
    with pytest.raises(RunError, match="trained on all 80 images"):
        score(run, swapped)
    assert score(remove_provenance(run), dataset) == run.record.accuracy
    with pytest.raises(RunError, match=r"other\.npz it was pretrained on"):
        score(remove_provenance(run), swapped)
