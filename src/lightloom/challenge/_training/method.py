"""The description of a method, and of one way to train it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lightloom._errors import get_by_name
from lightloom.challenge._training.classifier import Classifier
from lightloom.challenge._training.learner import Learner
from lightloom.challenge._training.settings import Settings


def _mark_none_as_scored(images: NDArray[np.float32]) -> NDArray[np.bool_]:
    return np.zeros(len(images), dtype=bool)


def run_epochs(learner: Learner, epoch_count: int, features: Tensor, labels: Tensor) -> None:
    """Train without checkpoints. This is the default of `Task.pretrain`.

    Args:
        learner: Updates its model in place.
        epoch_count: The number of epochs.
        features: The inputs of the model's `classify`.
        labels: Their class indices.
    """
    for number in range(1, epoch_count + 1):
        learner.epoch(number, features, labels)


@dataclass(frozen=True)
class Task:
    """What a model may know about its data when it is built.

    Args:
        image_shape: The images' (height, width).
        classes: The number of classes.
        is_scored: Maps images to the mask of those that copy a test image. A model that learns
            from other data must call it and leave those out. The rest are recorded as training
            images.
        pretrain: `pretrain(learner, epoch_count, features, labels)` runs the epochs of a stage
            inside `Classifier.prepare`, with checkpoints if the run has them.

    Example:
        >>> Task((28, 28), classes=10).pixels
        784
    """

    image_shape: tuple[int, int]
    classes: int
    is_scored: Callable[[NDArray[np.float32]], NDArray[np.bool_]] = field(
        default=_mark_none_as_scored, compare=False, repr=False
    )
    pretrain: Callable[[Learner, int, Tensor, Tensor], None] = field(
        default=run_epochs, compare=False, repr=False
    )

    @property
    def pixels(self) -> int:
        """The number of pixels in one image."""
        return self.image_shape[0] * self.image_shape[1]


@dataclass(frozen=True)
class Method[S: Settings]:
    """A model, its named settings and its classical baselines.

    Args:
        name: The name in commands and records.
        build: Builds the untrained model from a `Task` and settings.
        presets: Settings by name. The first is the default.
        controls: The classical baselines. Each is a `Method` with the same preset names.
        learner: Builds the `Learner` from the model and the settings.
        summary: One line, for lists of methods.
        published: The accuracy in the challenge's paper, on the challenge's data.
        seeds: The default number of runs in a challenge, for the method and for each baseline.
        quick: The settings that change in a quick challenge. A baseline takes those that it has,
            and then its own.

    Example:
        >>> def build(task, settings):
        ...     head = torch.nn.Linear(task.pixels, task.classes)
        ...     return Pipeline(task, [torch.nn.Flatten()], [head])
        >>> Method("linear", build, {"short": Settings(epochs=2)}).plan().preset
        'short'
    """

    name: str
    build: Callable[[Task, S], Classifier]
    presets: Mapping[str, S]
    controls: tuple["Method[Any]", ...] = ()
    learner: Callable[[Any, S], Learner] = Learner
    summary: str = ""
    published: float | None = None
    seeds: int = 5
    quick: Mapping[str, object] = field(default_factory=dict)

    def plan(
        self, preset: str | None = None, control: str | None = None, *, quick: bool = False
    ) -> "Plan":
        """Select a preset, and either the method itself or one of its baselines.

        Args:
            preset: A key of `presets`. Default: the first.
            control: The name of one of `controls`. Default: the method itself.
            quick: Apply the `quick` settings.

        Returns:
            The argument of `train`.

        Raises:
            RunError: If `preset` or `control` is unknown.
        """
        preset = next(iter(self.presets)) if preset is None else preset
        controls = {method.name: method for method in self.controls}
        trained = self if control is None else get_by_name("control", control, controls)
        settings = get_by_name("preset", preset, trained.presets)
        if quick:
            fields = type(settings).model_fields
            inherited = {name: value for name, value in self.quick.items() if name in fields}
            settings = settings.changed(**{**inherited, **trained.quick})
        return Plan(self.name, control, preset, settings, trained)


@dataclass(frozen=True)
class Plan:
    """A model to train and its validated settings. `Method.plan` creates one.

    Args:
        method: The method's name.
        control: The baseline's name, or None for the method itself.
        preset: The name of the preset that `settings` started from.
        settings: The settings to train with.
        trained: The method or baseline whose model is built.

    Example:
        >>> plan = find_method("qnn").plan("paper", control="mlp").changed(epochs=2)
        >>> plan.name, plan.settings.epochs
        ('qnn-mlp', 2)
    """

    method: str
    control: str | None
    preset: str
    settings: Settings
    trained: Method[Any]

    @property
    def name(self) -> str:
        """The method's name, followed by the baseline's if there is one."""
        return self.method if self.control is None else f"{self.method}-{self.control}"

    def changed(self, /, **settings: object) -> Self:
        """Return a copy with some settings replaced.

        Args:
            **settings: New values by setting name.

        Returns:
            The new plan.

        Raises:
            RunError: If a name is unknown or a value is invalid.
        """
        return replace(self, settings=self.settings.changed(**settings))
