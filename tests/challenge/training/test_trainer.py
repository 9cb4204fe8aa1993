"""The training protocol and its hooks."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from lightloom.challenge import (
    METHODS,
    Adam,
    Classifier,
    Learner,
    Method,
    RunError,
    Settings,
    find_method,
    load_run,
    save_run,
    train,
)
from lightloom.challenge._training.subsets import select_training_subset
from lightloom.data import LabelledImages


class Linear(Classifier):
    def __init__(self, task, settings):
        super().__init__()
        self.layers = nn.Sequential(nn.Dropout(0.1), nn.Linear(task.pixels, task.classes))
        self.feature_row_count = 0

    def features(self, images):
        self.feature_row_count += len(images)
        return images.flatten(1)

    def classify(self, features):
        return self.layers(features)


LINEAR = Method("linear", Linear, {"plain": Settings(epochs=4, batch_size=16, learning_rate=0.05)})


def flatten_weights(run):
    return nn.utils.parameters_to_vector(run.model.parameters())


def test_the_record_reports_the_last_epoch(stripes):
    reported_epochs = []
    run = train(LINEAR.plan(), stripes, seed=5, on_epoch=reported_epochs.append)
    record = run.record
    assert [epoch.epoch for epoch in record.history] == [1, 2, 3, 4]
    assert tuple(reported_epochs) == record.history
    assert record.history[-1].train_loss < record.history[0].train_loss
    assert record.accuracy == record.history[-1].accuracy > 0.9
    assert record.accuracy == np.mean(
        run.model.predict(stripes.test.images).numpy() == stripes.test.labels
    )
    assert (record.method, record.preset, record.seed) == ("linear", "plain", 5)
    assert record.parameters == 63


def test_the_training_images_choose_the_best_epoch(stripes):
    class LateWrongLabelLearner(Learner):
        def epoch(self, number, features, labels):
            return super().epoch(number, features, labels if number < 4 else (labels + 1) % 3)

    # The test labels favour the corrupted last epoch.
    shifted = replace(
        stripes, test=LabelledImages(stripes.test.images, (stripes.test.labels + 1) % 3)
    )
    run = train(
        replace(LINEAR, learner=LateWrongLabelLearner).plan().changed(keep="best", epochs=8),
        shifted,
    )
    assert run.record.kept_epoch < 5
    assert run.record.accuracy < 0.1 < 0.9 < run.record.history[-1].accuracy
    assert np.mean(run.model.predict(stripes.test.images).numpy() == stripes.test.labels) > 0.9


def test_a_seed_fixes_the_run_and_preserves_the_global_generator(stripes):
    before = torch.get_rng_state()
    first = train(LINEAR.plan(), stripes, seed=1)
    assert torch.equal(torch.get_rng_state(), before)
    torch.rand(3)
    with torch.no_grad():
        assert torch.equal(
            flatten_weights(first), flatten_weights(train(LINEAR.plan(), stripes, seed=1))
        )
    assert not torch.equal(
        flatten_weights(first), flatten_weights(train(LINEAR.plan(), stripes, seed=2))
    )


def test_the_scored_images_have_no_influence_on_the_model(stripes):
    plan = find_method("qnn").plan(control="mlp").changed(epochs=2)
    other = replace(
        stripes, test=LabelledImages(1 - stripes.test.images[:7], stripes.test.labels[1:8])
    )
    first = train(plan, stripes)
    second = train(plan, other)
    torch.testing.assert_close(first.model.state_dict(), second.model.state_dict(), rtol=0, atol=0)
    assert first.record.data.sha256 != second.record.data.sha256


def test_features_are_computed_once_per_image(stripes):
    # The batches of 8 and 9 images measure the FLOPs.
    assert train(LINEAR.plan(), stripes).model.feature_row_count == 180 + 8 + 9


def test_an_epoch_visits_every_image_once_and_averages_the_loss_per_image(stripes):
    class MeanLabelLearner(Learner):
        def step(self, features, labels):
            assert self.model.training
            return labels.float().mean()

    record = train(replace(LINEAR, learner=MeanLabelLearner).plan(), stripes).record
    assert [epoch.train_loss for epoch in record.history] == pytest.approx([1.0] * 4)


def test_a_learner_can_replace_the_loss(stripes):
    class WrongLabelLearner(Learner):
        def loss(self, features, labels):
            return super().loss(features, (labels + 1) % 3)

    assert train(replace(LINEAR, learner=WrongLabelLearner).plan(), stripes).record.accuracy < 0.1


def test_a_learner_can_schedule_the_rate(stripes):
    class SingleEpochLearner(Learner):
        def epoch(self, number, features, labels):
            self.optimizer.learning_rate = self.settings.learning_rate * (number == 1)
            return super().epoch(number, features, labels)

    scheduled = train(replace(LINEAR, learner=SingleEpochLearner).plan(), stripes)
    assert torch.equal(
        flatten_weights(scheduled), flatten_weights(train(LINEAR.plan().changed(epochs=1), stripes))
    )


def test_a_method_without_epochs_or_gradients_trains_saves_and_loads(stripes, tmp_path):
    class NearestNeighbour(Classifier):
        def __init__(self, task, settings):
            super().__init__()
            self.class_count = task.classes
            self.register_buffer("examples", torch.empty(0))
            self.register_buffer("labels", torch.empty(0, dtype=torch.int64))

        def prepare(self, images, labels):
            self.examples = images.flatten(1)
            self.labels = labels

        def classify(self, features):
            nearest = torch.cdist(features.flatten(1), self.examples).argmin(1)
            return torch.eye(self.class_count)[self.labels[nearest]]

    method = Method("nearest", NearestNeighbour, {"plain": Settings(epochs=0)})
    run = train(method.plan(), stripes)
    assert (run.record.accuracy, run.record.history) == (1.0, ())
    save_run(run, tmp_path)
    predictions = load_run(tmp_path, method).model.predict(stripes.test.images)
    assert predictions.tolist() == stripes.test.labels.tolist()


def test_divergence_is_an_error_and_not_a_result(stripes):
    class NaNLearner(Learner):
        def loss(self, features, labels):
            return super().loss(features, labels) * torch.nan

    with pytest.raises(RunError, match=r"diverged.*epoch 1"):
        train(replace(LINEAR, learner=NaNLearner).plan(), stripes)
    with pytest.raises(RunError, match="diverged: a weight is not finite"):
        train(LINEAR.plan().changed(epochs=1, batch_size=150, learning_rate=1e39), stripes)


def test_adam_matches_pytorch_and_skips_parameters_without_a_gradient():
    settings = Settings(learning_rate=0.05, betas=(0.8, 0.99), weight_decay=0.1)
    actual = [torch.linspace(-1, 2, 5).requires_grad_() for _ in range(2)]
    expected = [torch.linspace(-1, 2, 5).requires_grad_() for _ in range(2)]
    reference = torch.optim.Adam(expected, lr=0.05, betas=(0.8, 0.99), weight_decay=0.1)
    for parameters, optimizer in ((actual, Adam(actual, settings)), (expected, reference)):
        for step in range(7):
            optimizer.zero_grad()
            sum(parameter.sin().sum() for parameter in parameters[: 1 + step % 2]).backward()
            optimizer.step()
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: find_method("qqn"), "unknown method 'qqn'; known methods: .*qnn"),
        (lambda: find_method("qnn").plan("best"), "unknown preset 'best'; known presets: .*paper"),
        (lambda: find_method("qnn").plan(control="cnn"), "known controls: mlp, bottleneck"),
        (lambda: LINEAR.plan(control="mlp"), "known controls: none"),
        (
            lambda: LINEAR.plan().changed(rate=1),
            "unknown setting 'rate'; known settings: .*learning_rate",
        ),
        (lambda: LINEAR.plan().changed(batch_size=0), "batch_size"),
        (lambda: LINEAR.plan().changed(learning_rate=float("inf")), "learning_rate"),
    ],
)
def test_an_invalid_argument_is_refused_by_name(call, message):
    with pytest.raises(RunError, match=message):
        call()


@pytest.mark.parametrize("seed", [-1, 2**32, 0.5])
def test_an_invalid_seed_is_refused(stripes, seed):
    with pytest.raises(RunError, match="seed must be"):
        train(LINEAR.plan(), stripes, seed=seed)


@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
def test_every_baseline_has_its_methods_presets(method):
    assert all(control.presets.keys() == method.presets.keys() for control in method.controls)


def test_settings_that_skipped_validation_are_refused(stripes):
    plan = LINEAR.plan()
    unchecked = replace(plan, settings=plan.settings.model_copy(update={"learning_rate": -1.0}))
    with pytest.raises(RunError, match="bad setting learning_rate"):
        train(unchecked, stripes)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda task, settings: torch.empty(2**57), "too large .* allocate"),
        (lambda task, settings: torch.empty(2**40, 2**40), "too large .* overflow"),
        (lambda task, settings: torch.empty(2**70), "too large .*Overflow"),
        (lambda task, settings: np.empty(2**57), "too large .* allocate"),
        (lambda task, settings: nn.Dropout(2), "cannot build linear .* got 2"),
    ],
)
def test_a_model_that_cannot_be_built_is_a_run_error(stripes, build, message):
    with pytest.raises(RunError, match=message):
        train(replace(LINEAR, build=build).plan(), stripes)


def test_a_subset_of_sorted_labels_alternates_between_the_classes():
    labels = torch.tensor([2, 2, 2, 0, 0, 0, 0, 1, 1])
    assert select_training_subset(labels, 5).tolist() == [0, 3, 7, 1, 4]
    assert select_training_subset(labels, 20).tolist() == list(range(9))


def test_the_confidence_is_the_softmax_probability_of_the_prediction(stripes):
    model = train(LINEAR.plan(), stripes).model
    indices, confidences = model.predict_with_confidence(stripes.test.images)
    probabilities = model(torch.from_numpy(stripes.test.images)).softmax(1)
    assert torch.equal(indices, model.predict(stripes.test.images))
    torch.testing.assert_close(confidences, probabilities.gather(1, indices[:, None])[:, 0])


def test_predictions_refuse_a_wider_pixel_range_than_in_training(stripes, tmp_path):
    run = train(LINEAR.plan().changed(epochs=1), stripes)
    save_run(run, tmp_path)
    byte_images = (255 * stripes.test.images).astype(np.uint8)
    for model in (run.model, load_run(tmp_path, LINEAR).model):
        for predict in (model.predict, model.predict_with_confidence):
            with pytest.raises(ValueError, match="images must have pixels from 0 to 1,"):
                predict(byte_images)

    wide_images = LabelledImages(255 * stripes.train.images, stripes.train.labels)
    wide_run = train(LINEAR.plan().changed(epochs=1), replace(stripes, train=wide_images))
    assert len(wide_run.model.predict(byte_images)) == len(byte_images)
