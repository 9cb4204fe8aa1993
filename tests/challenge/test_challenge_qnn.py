"""`qnn` and its baselines, against their published description."""

import math

import pytest
import torch

from lightloom.challenge import find_method, train
from lightloom.challenge.qnn import MLP, QNN, Bottleneck, PixelSums


@pytest.mark.parametrize(
    ("model_class", "count"), [(QNN, 21_084), (MLP, 21_475), (Bottleneck, 21_080)]
)
def test_parameter_counts(model_class, count):
    assert model_class().count_parameters() == count


def test_paper_preset_has_the_published_settings():
    settings = find_method("qnn").plan("paper").settings
    expected = {"learning_rate": 0.05, "betas": (0.8, 0.999), "batch_size": 64, "epochs": 10}
    assert settings.model_dump(include=set(expected)) == expected


def test_angles_are_initialised_normally_and_every_parameter_gets_a_gradient():
    model = QNN()
    angles = model.layers[1].weights.detach()
    assert len(angles) == 270
    assert abs(angles.mean()) < 0.6
    assert angles.std() == pytest.approx(math.pi, rel=0.15)
    logits = model(torch.rand(3, 28, 28))
    assert logits.shape == (3, 10)
    logits.square().sum().backward()
    assert all(parameter.grad.abs().max() > 0 for parameter in model.parameters())


def test_pixel_is_added_to_the_sum_of_its_index_modulo_ten():
    sums = PixelSums(784, 10)
    pixels = torch.rand(2, 784)
    weighted = pixels * sums.scales
    expected = torch.stack([weighted[:, mode::10].sum(1) for mode in range(10)], dim=1)
    torch.testing.assert_close(sums(pixels), expected)


def test_images_of_another_size_are_refused():
    with pytest.raises(ValueError, match=r"784 pixels, got \(2, 14, 14\)"):
        MLP().predict(torch.zeros(2, 14, 14))


@pytest.mark.parametrize(
    ("control", "min_accuracy"), [(None, 0.5), ("mlp", 0.85), ("bottleneck", 0.5)]
)
def test_each_model_learns_real_digits(digits, control, min_accuracy):
    plan = find_method("qnn").plan("paper", control=control).changed(epochs=3)
    assert train(plan, digits).record.accuracy > min_accuracy
