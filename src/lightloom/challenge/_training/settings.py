"""The settings that every method has."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from lightloom._settings import BaseSettings

_DecayRate = Annotated[float, Field(ge=0, lt=1)]


class Settings(BaseSettings):
    """The hyperparameters of training. A method adds its own typed fields in a subclass.

    Settings are immutable. `changed(**changes)` returns a validated copy.

    Args:
        epochs: Passes over the training images.
        batch_size: Images in each optimiser step.
        learning_rate: Adam's learning rate, which is the peak of a schedule.
        betas: Adam's decay rates.
        weight_decay: Adam's L2 penalty.
        schedule: "constant"; "cosine", which decays after each epoch towards a thousandth of
            `learning_rate`; or "ramp", which rises linearly for a tenth of the steps and then
            falls to 0.
        augment: The strength of the random shifts, rotations and zooms of each epoch. At 1 they
            reach a fourteenth of the side, 12° and 12%.
        label_smoothing: The label smoothing of the cross-entropy.
        train_images: The maximum number of training images. None uses all.
        settle: Recompute batch normalisation statistics on the training images before an epoch's
            weights are kept.
        keep: Keep the weights of the "last" epoch, or of the "best" by training accuracy.

    Example:
        >>> Settings(epochs=3).changed(learning_rate="0.01").learning_rate
        0.01
    """

    epochs: int = Field(default=10, ge=0)
    batch_size: int = Field(default=64, ge=1)
    learning_rate: float = Field(default=1e-3, gt=0)
    betas: tuple[_DecayRate, _DecayRate] = (0.9, 0.999)
    weight_decay: float = Field(default=0.0, ge=0)
    schedule: Literal["constant", "cosine", "ramp"] = "constant"
    augment: float = Field(default=0.0, ge=0, le=5)
    label_smoothing: float = Field(default=0.0, ge=0, lt=1)
    train_images: int | None = Field(default=None, ge=2)
    settle: bool = True
    keep: Literal["last", "best"] = "last"

    def remark(self) -> str:
        """Describe what a reader of the results must know about these settings.

        Returns:
            One line, printed with the results. Empty by default.
        """
        return ""


class UntrainedSettings(Settings):
    """The settings of a model that `prepare` fits completely. `epochs` is always 0."""

    epochs: int = Field(default=0, ge=0)

    @field_validator("epochs")
    @classmethod
    def _ignore_epochs(cls, epochs: int) -> int:
        return 0
