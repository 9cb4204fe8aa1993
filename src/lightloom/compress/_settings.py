"""The settings of compression. Presets and methods are named values of them.

Checkpoint keys hash the names of the settings.
"""

from typing import Annotated, Literal

from pydantic import Field

from lightloom._settings import BaseSettings

Precision = Literal["auto", "float32", "bfloat16"]
BOSPlacement = Literal["window", "text"]
_Count = Annotated[int, Field(ge=1, le=10**10)]
_Length = Annotated[int, Field(ge=2, le=10**6)]
_StepCount = Annotated[int, Field(ge=0, le=10**7)]
_Positive = Annotated[float, Field(gt=0)]
_LayerIndex = Annotated[int, Field(ge=0)]


class Settings(BaseSettings):
    """The settings of `compress`. The defaults are the `tuned` preset.

    Args:
        ranks: The rule that allocates ranks: by measured "sensitivity", the "paper"'s r, r and 2r,
            "uniform" retention, Swift-SVD's dynamic ranks ("swift"), or ASVD's "search".
        matrices: Factor "all" matrices of a layer, or only those of its "mlp".
        layers: The first and the last layer to factor, from 0. Default: all, or the middle ones
            for the "paper" ranks.
        start: The weighting of the initial factorisation: by inputs and loss "curvature", none
            ("svd"), "fisher" information, mean "activation" size, or the inputs' second moment
            ("whitened" or "swift").
        sequential: Fit each matrix from the compressed model's inputs, not the dense model's.
        ridge: The damping of the "curvature" start and of the sequential fit.
        gain: The source of the gain g. The method sets it.
        alpha: α in g = 1 + α tanh(C z).
        sensitivity_tokens: Tokens that measure curvature and ranks.
        calibration_tokens: Tokens for the initial factorisation and Stage I.
        calibration_length: Tokens in a sensitivity, calibration or validation window.
        validation_tokens: Tokens held out at the end of the text, at most a tenth of it.
        bos: If the tokenizer adds a BOS token, start every "window" with it, or only the "text".
        local_steps: Stage I's steps for each MLP.
        local_batch: Tokens in a batch of Stage I.
        local_loss: Stage I's loss: the "curvature"-weighted error, or the "paper"'s distances.
        local_weights: The weights of the paper's distances for the MLP, up and down.
        local_rate: Stage I's learning rate for the factors.
        steps: Stage II's steps.
        batch_size: Windows in a batch of Stage II.
        length: Tokens in a window of Stage II.
        max_epochs: The most passes of Stage II over the text, or None for no limit.
        rate: Stage II's learning rate for the factors.
        top_k: The teacher's candidates for each token, K.
        temperature: The distillation temperature τ.
        hard_weight: The weight λ of the cross-entropy. Distillation has 1 − λ.
        sampled_vocabulary: Tokens sampled to estimate the partition function, or None to sum over
            the whole vocabulary.
        optimiser: "rotated" is one-sided SOAP, with rates that are relative to each factor's size
            and decay linearly. "plain" is Adam at constant rates.
        gain_rate: The learning rate of a gain's parameters other than its phases.
        phase_rate: The learning rate of the phases.
        clip: The maximum gradient norm.
        precision: The dtype of matrix products. "auto" is bfloat16 where it is native.
        pass_tokens: Tokens in one forward pass, which bounds memory.
        checkpoint_steps: Stage II's steps between checkpoints.

    Example:
        >>> settings = PRESETS["paper"].changed(steps=10, layers=[8, 23])
        >>> settings.steps, settings.layers, settings.start
        (10, (8, 23), 'svd')
    """

    ranks: Literal["sensitivity", "paper", "uniform", "swift", "search"] = "sensitivity"
    matrices: Literal["all", "mlp"] = "all"
    layers: tuple[_LayerIndex, _LayerIndex] | None = None
    start: Literal["curvature", "svd", "fisher", "activation", "whitened", "swift"] = "curvature"
    sequential: bool = True
    ridge: _Positive = 0.03

    gain: Literal["photonic", "pool", "free", "frozen", "none"] = "photonic"
    alpha: float = Field(default=0.5, gt=0, lt=1)

    sensitivity_tokens: _Count = 16_384
    calibration_tokens: _Count = 65_536
    calibration_length: _Length = 512
    validation_tokens: _Count = 4096
    bos: BOSPlacement = "window"

    local_steps: _StepCount = 32
    local_batch: _Count = 1024
    local_loss: Literal["curvature", "paper"] = "curvature"
    local_weights: tuple[float, float, float] = (0.8, 0.1, 0.1)
    local_rate: _Positive = 0.02

    steps: _StepCount = 190
    batch_size: _Count = 2
    length: _Length = 512
    max_epochs: _Count | None = 3
    rate: _Positive = 0.003
    top_k: _Count = 64
    temperature: _Positive = 2.0
    hard_weight: float = Field(default=0.5, ge=0, le=1)
    sampled_vocabulary: _Count | None = 1024

    optimiser: Literal["rotated", "plain"] = "rotated"
    gain_rate: _Positive = 2e-3
    phase_rate: _Positive = 1e-2
    clip: _Positive = 1.0

    precision: Precision = "auto"
    pass_tokens: _Count = 1024
    checkpoint_steps: _Count = 25

    @property
    def needs_curvature(self) -> bool:
        has_curvature_loss = self.local_steps > 0 and self.local_loss == "curvature"
        return self.ranks == "sensitivity" or self.start == "curvature" or has_curvature_loss

    @property
    def needs_activations(self) -> bool:
        is_fitted = self.local_steps > 0 or self.sequential or self.optimiser == "rotated"
        return is_fitted or self.start not in ("svd", "fisher")


PRESETS = {
    "tuned": Settings(),
    "paper": Settings(
        ranks="paper",
        matrices="mlp",
        start="svd",
        sequential=False,
        calibration_tokens=256 * 2048,
        validation_tokens=32_768,
        local_steps=1500,
        local_batch=64 * 512,
        local_loss="paper",
        local_rate=5e-5,
        steps=1000,
        batch_size=24,
        max_epochs=None,
        rate=5e-5,
        sampled_vocabulary=None,
        optimiser="plain",
        gain_rate=2e-4,
        phase_rate=1e-3,
        pass_tokens=2048,
    ),
}
"""The named starting points of the settings."""

_UNTRAINED: dict[str, object] = {
    "gain": "none",
    "sequential": False,
    "local_steps": 0,
    "steps": 0,
    "optimiser": "plain",
}
_BASELINE = _UNTRAINED | {"ranks": "uniform", "matrices": "all"}
METHODS: dict[str, dict[str, object]] = {
    "quloc": {},
    "quloc-pool": {"gain": "pool"},
    "free-gain": {"gain": "free"},
    "frozen-gain": {"gain": "frozen"},
    "optimised-svd": {"gain": "none"},
    "svd": _UNTRAINED | {"start": "svd", "ranks": "paper"},
    "fwsvd": _BASELINE | {"start": "fisher"},
    "asvd": _BASELINE | {"start": "activation", "ranks": "search"},
    "svd-llm": _BASELINE | {"start": "whitened"},
    "swift-svd": _BASELINE | {"start": "swift"},
    "swift-svd-dynamic": _BASELINE | {"start": "swift", "ranks": "swift"},
}
"""The settings that each method changes in a preset."""
