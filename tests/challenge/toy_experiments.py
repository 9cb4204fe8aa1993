"""Small methods and data for the tests of challenges, sweeps and their reports."""

from dataclasses import replace
from typing import Literal

import numpy as np
from pydantic import Field, model_validator
from torch import nn

from lightloom.challenge import Method, Pipeline, Settings, Sweep, run_challenge, run_sweep
from lightloom.data import Dataset, LabelledImages


def build_stripes():
    """Return noisy 4x5 images whose class is the index of the bright row."""
    generator = np.random.default_rng(0)

    def draw_images(image_count):
        labels = np.arange(image_count) % 3
        images = 0.4 * generator.random((image_count, 4, 5), dtype=np.float32)
        images[np.arange(image_count), labels] += 0.5
        return LabelledImages(images, labels)

    return Dataset("stripes", draw_images(150), draw_images(30), ("top", "upper", "lower"))


def select_images(split, indices):
    return LabelledImages(split.images[indices], split.labels[indices])


def build_linear_model(task, settings):
    return Pipeline(task, [nn.Flatten()], [nn.Linear(task.pixels, task.classes)])


def build_constant_model(task, settings):
    frozen = [nn.Flatten(), nn.Threshold(9, 0)]
    return Pipeline(task, frozen, [nn.Linear(task.pixels, task.classes)])


PRESETS = {"default": Settings(epochs=3, learning_rate=0.05)}
CONSTANT_BASELINE = Method("constant", build_constant_model, PRESETS)
LINEAR_METHOD = Method("mine", build_linear_model, PRESETS, (CONSTANT_BASELINE,), seeds=2)
FAILING_METHOD = Method("failing", lambda *_: 1 / 0, PRESETS, seeds=1)


class MLPSettings(Settings):
    width: int = Field(default=4, ge=1)
    activation: Literal["relu", "tanh"] = "relu"
    note: str = ""

    @model_validator(mode="after")
    def _check_combination(self):
        if self.activation == "tanh" and self.width == 3:
            raise ValueError("tanh needs another width")
        return self


def build_mlp_model(task, settings):
    activation = nn.ReLU() if settings.activation == "relu" else nn.Tanh()
    trained = [nn.Linear(task.pixels, settings.width), activation, nn.Linear(settings.width, 3)]
    return Pipeline(task, [nn.Flatten()], trained)


MLP_METHOD = Method(
    "mine",
    build_mlp_model,
    {"paper": MLPSettings(epochs=1, learning_rate=0.03)},
    controls=(Method("linear", build_linear_model, {"paper": Settings(epochs=1)}),),
)
GRID = Sweep(
    MLP_METHOD, grid={"learning_rate": [0.001, 0.1], "width": [2, 8]}, controls=["linear"], seeds=2
)


def run_local_challenge(dataset, out, methods=(LINEAR_METHOD,), **options):
    return run_challenge(dataset, out, methods, **{"processes": 1, **options})


def run_local_sweep(sweep, dataset, out, **options):
    return run_sweep(sweep, dataset, out, processes=1, **options)


def copy_training_images_to_test(dataset, count):
    """Replace the first `count` test images with training images, and mislabel the others."""
    images = np.concatenate([dataset.train.images[:count], dataset.test.images[count:]])
    labels = np.concatenate([dataset.train.labels[:count], (dataset.test.labels[count:] + 1) % 3])
    return replace(dataset, test=LabelledImages(images, labels))
