"""The three kinds of angle: a fixed number, a trainable weight and an input feature."""

from dataclasses import dataclass
from typing import Any

from lightloom import _checks


@dataclass(frozen=True, eq=False)
class Weight:
    """A trainable angle. Gates that are given the same object share one parameter.

    Args:
        initial: The initial value in radians. By default it is drawn uniformly from [0, 2π) when
            a layer is built.

    Raises:
        ValueError: If `initial` is not finite.

    Example:
        >>> shared = ll.Weight(initial=0.5)
        >>> circuit = ll.Circuit(3).bs(0, shared).bs(1, shared)
        >>> ll.PhotonicLayer(circuit, [1, 0, 0]).weights.tolist()
        [0.5]
    """

    initial: float | None = None

    def __post_init__(self) -> None:
        if self.initial is not None:
            object.__setattr__(self, "initial", _checks.check_finite("initial", self.initial))


@dataclass(frozen=True)
class Feature:
    """The angle `scale * x[..., index]`, where `x` is a layer's input.

    Args:
        index: The column of the input. Any number of gates may read the same column.
        scale: Radians for each unit of the input.

    Raises:
        ValueError: If `index` is negative or `scale` is not finite.

    Example:
        >>> ll.Circuit(2).bs(0, ll.Feature(2, scale=torch.pi)).features
        3
    """

    index: int
    scale: float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "index", _checks.check_integer("index", self.index))
        object.__setattr__(self, "scale", _checks.check_finite("scale", self.scale))


Angle = float | Weight | Feature


def check_angle(name: str, value: Any) -> Angle:
    """Return `value` as a `Weight`, a `Feature` or a finite float."""
    if isinstance(value, Weight | Feature):
        return value
    if _checks.is_perceval_object(value):
        actual = _checks.format_type(value)
        raise TypeError(f"{name} must be a number, a Weight or a Feature, got {actual}")
    return _checks.check_finite(name, value, "a number, a Weight or a Feature")


def fold_gain(angle: Angle, gain: float) -> tuple[Angle, float]:
    """Return an equivalent angle and gain. Only a weight, being shared, keeps a gain but 1."""
    if isinstance(angle, Weight):
        return angle, gain
    if isinstance(angle, Feature):
        return Feature(angle.index, gain * angle.scale), 1.0
    return gain * angle, 1.0
