"""The tuned presets, and the training techniques that they share."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from challenge.toy_experiments import select_images
from torch import nn

from lightloom.challenge import METHODS, Learner, Pipeline, Settings, Task, find_method, train
from lightloom.challenge._training.augmentation import augment_images
from lightloom.challenge._training.subsets import select_training_subset

PUBLISHED_SIZES = {
    "dilation": 585,
    "qnn": 21_084,
    "glase": 517_000,
    "qcnn": 926,
    "pqk-conv": 8_000_000,
    "qconv": 15_316,
    "quantum-train": 3_292,
    "annotator": 21_150,
    "hybrid-features": 2_122,
    "transfer": 66_430,
    "ssl": 13_276,
    "graph-permanents": 1_866,
}


@pytest.mark.parametrize("name", PUBLISHED_SIZES)
def test_tuned_model_is_no_larger_than_the_published_one(name):
    plan = find_method(name).plan()
    model = plan.trained.build(Task((28, 28), 10), plan.settings)
    assert model.count_parameters() <= PUBLISHED_SIZES[name]


@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
def test_baselines_have_both_presets_and_the_methods_schedule(method):
    assert all(list(model.presets) == ["tuned", "paper"] for model in (method, *method.controls))
    expected = method.presets["tuned"]
    for baseline in method.controls:
        actual = baseline.presets["tuned"]
        if actual.epochs > 1 and (method.name, baseline.name) != ("graph-permanents", "cnn"):
            assert (actual.epochs, actual.schedule) == (expected.epochs, expected.schedule)


@pytest.mark.parametrize("shape", [(56, 56), (40, 80)])
def test_augmentation_moves_a_centred_disc_but_keeps_it_round(shape):
    coordinates = [torch.arange(side) - (side - 1) / 2 for side in shape]
    rows, columns = torch.meshgrid(*coordinates, indexing="ij")
    discs = (rows**2 + columns**2 < 64).float().expand(300, -1, -1)
    torch.manual_seed(0)
    torch.testing.assert_close(augment_images(discs, 0), discs, atol=1e-4, rtol=0)
    augmented = augment_images(discs, 1)

    def compute_mean(values):
        return (augmented * values).sum((1, 2)) / augmented.sum((1, 2))

    def compute_covariance(first, second):
        return compute_mean(first * second) - compute_mean(first) * compute_mean(second)

    for axis, side in zip((rows, columns), shape, strict=True):
        assert side / 16 < compute_mean(axis).abs().max() < side / 9
    row_variance = compute_covariance(rows, rows)
    torch.testing.assert_close(
        row_variance, compute_covariance(columns, columns), rtol=0.03, atol=0
    )
    assert compute_covariance(rows, columns).abs().max() < 0.03 * row_variance.min()
    areas = augmented.sum((1, 2)) / discs[0].sum()
    assert (areas.min(), areas.max()) == pytest.approx((math.exp(-0.24), math.exp(0.24)), abs=0.03)


def test_augmentation_keeps_a_light_background():
    torch.testing.assert_close(augment_images(torch.ones(9, 5, 7), 5), torch.ones(9, 5, 7))


def test_ramp_schedule_rises_for_a_tenth_and_decays_to_zero():
    rates = []

    class RecordingLearner(Learner):
        def step(self, features, labels):
            rates.append(self.optimizer.learning_rate)
            return torch.zeros(())

    model = Pipeline(Task((1, 1), 2), [], [nn.Linear(1, 2)])
    settings = Settings(epochs=4, batch_size=1, learning_rate=2, schedule="ramp")
    learner = RecordingLearner(model, settings)
    for number in range(1, 5):
        learner.epoch(number, torch.zeros(25, 1), torch.zeros(25))
    assert rates == pytest.approx(np.interp(np.arange(100) + 0.5, [0, 10, 100], [0, 2, 0]))


def test_short_run_ends_with_the_batch_statistics_of_its_last_weights(digits):
    dataset = replace(
        digits, train=select_images(digits.train, digits.train.labels[:600].argsort())
    )
    run = train(find_method("qnn").plan().changed(epochs=3, augment=0, modes=9), dataset)
    readout = run.model.layers[:-1](run.model.features(torch.from_numpy(dataset.train.images)))
    assert readout.mean(0).abs().max() < 1e-3
    assert readout.std(0).median().item() == pytest.approx(1, abs=0.03)
    assert run.record.accuracy > 0.5


def test_training_subset_is_the_first_images_unless_they_are_sorted_by_class():
    assert select_training_subset(torch.tensor([1, 1, 0, 1, 0, 0]), 3).tolist() == [0, 1, 2]
    sorted_labels = torch.tensor([0, 0, 0, 0, 1, 1, 2, 2])
    assert select_training_subset(sorted_labels, 4).tolist() == [0, 4, 6, 1]


def test_train_names_the_types_that_it_got(stripes):
    with pytest.raises(TypeError, match="got str and Dataset"):
        train("qnn", stripes)
