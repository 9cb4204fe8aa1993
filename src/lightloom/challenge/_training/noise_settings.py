"""The noise and shots under which a sweep scores a trained model."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

import lightloom as ll
from lightloom._errors import RunError

NOISE_PREFIX = "noise."
_PerMode = float | tuple[float, ...] | None


class NoiseSettings(BaseModel):
    """The arguments of `ll.Noise`, and the number of shots. None keeps the value of training."""

    model_config = ConfigDict(frozen=True)

    brightness: _PerMode = None
    indistinguishability: _PerMode = None
    g2: _PerMode = None
    g2_distinguishable: bool | None = None
    transmittance: _PerMode = None
    phase_imprecision: float | None = None
    phase_error: float | None = None
    shots: int | None = Field(default=None, ge=1)

    @property
    def noise_arguments(self) -> dict[str, Any]:
        """The arguments of `ll.Noise` that are set."""
        return self.model_dump(exclude={"shots"}, exclude_none=True)

    def build_noise(self) -> ll.Noise | None:
        """Return the `Noise`, or None if only `shots` is set."""
        arguments = self.noise_arguments
        try:
            return ll.Noise(**arguments) if arguments else None
        except ValueError as error:
            raise RunError(f"bad noise: {error}") from None


IDEAL = NoiseSettings()
