"""Scoring a trained model again under noise and finite shots."""

from dataclasses import replace

import pytest
import torch

import lightloom as ll
from lightloom.challenge import RunError, find_method, score, train, with_imperfections
from lightloom.challenge._training.imperfections import copy_with_imperfections
from lightloom.data import LabelledImages

SMALL_SETTINGS = {
    "kernel-svm": {"components": 6, "photons": 2},
    "dilation": {"side": 4, "uploads": 1},
    "qnn": {},
    "glase": {"modes": 6},
    "qcnn": {"side": 4},
    "pqk-conv": {"stride": 3},
    "qconv": {},
    "quantum-train": {},
    "annotator": {},
    "hybrid-features": {},
    "transfer": {},
    "graph-permanents": {"vertices": 4},
}


def train_small(name, dataset, **changes):
    plan = find_method(name).plan("paper", quick=True)
    return train(plan.changed(**{"epochs": 1, **SMALL_SETTINGS.get(name, {}), **changes}), dataset)


@pytest.mark.parametrize("name", SMALL_SETTINGS)
def test_every_method_runs_with_loss_and_shots_and_the_original_is_unchanged(name, stripes):
    run = train_small(name, stripes)
    images = torch.from_numpy(stripes.test.images[:4])
    ideal = run.model(images)
    if name not in ("dilation", "qcnn"):  # In these, loss also changes a herald or the pooling.
        lossy = with_imperfections(run.model, ll.Noise(transmittance=0.6))
        torch.testing.assert_close(lossy(images), ideal, atol=2e-3, rtol=2e-3)
    # With fewer shots, post-selection leaves some rows empty. With more, no SVM vote changes.
    shots = 5 if name == "kernel-svm" else 500
    sampled = with_imperfections(run.model, ll.Noise(transmittance=0.9), shots=shots)(images)
    assert sampled.isfinite().all()
    assert not torch.equal(sampled, ideal)
    assert torch.equal(run.model(images), ideal)


def test_extra_and_distinguishable_photons_change_the_values_but_not_the_columns(stripes):
    run = train_small("hybrid-features", stripes, components=6)
    images = torch.from_numpy(stripes.test.images)
    noisy = with_imperfections(
        run.model, ll.Noise(g2=0.1, indistinguishability=0.5, brightness=0.8)
    )
    assert 1e-4 < (noisy(images) - run.model(images)).abs().max() < 1


def test_noise_parameters_that_are_not_named_keep_their_training_values(stripes):
    model = train_small("qnn", stripes, modes=4, photons=2, distinguishable=True).model
    images = torch.from_numpy(stripes.test.images)
    lossy = copy_with_imperfections(model, ll.Noise(transmittance=0.6), None, ["transmittance"])
    torch.testing.assert_close(lossy(images), model(images))
    identical = copy_with_imperfections(model, ll.Noise(), None, ["indistinguishability"])
    assert (identical(images) - model(images)).abs().max() > 1e-3


def test_few_shots_lower_the_accuracy_reproducibly(stripes):
    run = train_small("qnn", stripes, epochs=30)
    assert score(run, stripes) == run.record.accuracy > 0.9
    assert score(run, stripes, shots=10**6) == pytest.approx(run.record.accuracy, abs=0.04)
    one_shot_accuracy = score(run, stripes, shots=1, seed=1)
    assert score(run, stripes, shots=1, seed=1) == one_shot_accuracy < run.record.accuracy


def test_classes_are_matched_by_name(stripes):
    run = train_small("hybrid-features", stripes)
    flipped = LabelledImages(stripes.test.images, 2 - stripes.test.labels)
    reordered = replace(stripes, test=flipped, class_names=stripes.class_names[::-1])
    assert score(run, reordered) == run.record.accuracy
    with pytest.raises(RunError, match="no class 'c'"):
        score(run, replace(stripes, class_names=("top", "upper", "c")))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("ssl", {}, "runs no circuit when it classifies"),
        ("reference-cnn", {}, "runs no circuit when it classifies"),
        ("qcnn", {}, "state must be a Fock state"),
        ("kernel-svm", {"kernel": "fidelity"}, "takes shots, but no noise"),
        ("graph-permanents", {}, "no noise but brightness and transmittance"),
    ],
)
def test_noise_is_never_ignored(name, changes, message, stripes):
    run = train_small(name, stripes, **changes)
    with pytest.raises(RunError, match=message):
        score(run, stripes, noise=ll.Noise(indistinguishability=0.9))


@pytest.mark.parametrize("name", ["kernel-svm", "graph-permanents", "qnn"])
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"shots": 0}, ValueError, "shots must be"),
        ({"shots": -5}, ValueError, "shots must be"),
        ({"shots": 2.5}, TypeError, "shots must be an integer"),
        ({"noise": {"g2": 0.1}}, TypeError, "noise must be a lightloom.Noise, got dict"),
    ],
)
def test_invalid_noise_or_shots_are_refused(name, options, error, message, stripes):
    changes = {"kernel": "fidelity"} if name == "kernel-svm" else {}
    with pytest.raises(error, match=message):
        score(train_small(name, stripes, **changes), stripes, **options)


@pytest.mark.parametrize(
    ("name", "message"), [("qnn", "no accepted shot"), ("glase", "no photon was detected")]
)
def test_an_evaluation_without_detections_is_refused(name, message, stripes):
    with pytest.raises(RunError, match=message):
        score(train_small(name, stripes), stripes, noise=ll.Noise(transmittance=0.01), shots=3)
