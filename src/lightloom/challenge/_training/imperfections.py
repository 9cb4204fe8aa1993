"""A trained model with noise and finite shots in its circuits."""

import copy
import inspect
from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import lightloom as ll
from lightloom import _checks
from lightloom._errors import RunError
from lightloom._limits import MAX_SHOTS
from lightloom.challenge._training.classifier import Classifier


def with_imperfections(
    model: Classifier, noise: ll.Noise | None = None, shots: int | None = None
) -> Classifier:
    """Copy a model, and give every circuit in the copy noise and a finite number of shots.

    Each layer keeps its output columns and their scale, as in a laboratory: a distribution is
    post-selected on the ideal photon number, and mean counts are rescaled to their ideal sum.

    Args:
        model: The model to copy.
        noise: Replaces the whole noise model of every circuit. None keeps each circuit's own.
        shots: The shots of each circuit evaluation, including rejected ones. None keeps each
            circuit's own.

    Returns:
        The copy.

    Raises:
        ValueError: If `shots` is less than 1.
        RunError: If one of the circuits cannot have this noise.

    Example:
        >>> plan = find_method("qnn").plan().changed(modes=4, photons=2)
        >>> model = plan.trained.build(Task((2, 2), classes=3), plan.settings).eval()
        >>> noisy = with_imperfections(model, ll.Noise(transmittance=0.9), shots=100)
        >>> noisy(torch.rand(5, 2, 2)).shape
        torch.Size([5, 3])
    """
    return copy_with_imperfections(model, noise, shots)


def copy_with_imperfections(
    model: Classifier,
    noise: ll.Noise | None,
    shots: int | None,
    noise_names: Collection[str] | None = None,
) -> Classifier:
    """Like `with_imperfections`, but replace only the noise parameters in `noise_names`.

    A layer that was trained under noise keeps its other parameters. None replaces all.
    """
    changes: dict[str, Any] = {}
    if noise is not None:
        if not isinstance(noise, ll.Noise):
            raise TypeError(f"noise must be a lightloom.Noise, got {_checks.format_type(noise)}")
        changes["noise"] = noise
    if shots is not None:
        changes["shots"] = _checks.check_integer("shots", shots, 1, MAX_SHOTS)
    imperfect_model = copy.deepcopy(model)
    for parent_name, parent in list(imperfect_model.named_modules()) if changes else ():
        for name, child in list(parent.named_children()):
            try:
                variant = _create_variant(child, changes, noise_names)
            except ValueError as error:
                path = f"{parent_name}.{name}".lstrip(".")
                raise RunError(
                    f"cannot apply noise={noise!r}, shots={shots} to submodule {path!r}: {error}"
                ) from None
            if variant is not child:  # A layer refuses any assignment to its `noise` submodule.
                setattr(parent, name, variant)
    return imperfect_model


def _create_variant(
    module: Any, changes: dict[str, Any], noise_names: Collection[str] | None
) -> Any:
    if isinstance(module, ll.FidelityKernel):
        if "noise" in changes:
            raise ValueError("a fidelity kernel takes shots, but no noise")
        module.shots = changes["shots"]
        return module
    if not hasattr(module, "variant"):
        return module
    if not (isinstance(module, ll.PhotonicLayer) and "noise" in changes):
        return module.variant(**changes)
    if module.noise is not None and noise_names is not None:
        changes = changes | {"noise": _merge_noise(module.noise, changes["noise"], noise_names)}
    if isinstance(module.readout, ll.MeanCounts | ll.Correlations):
        return _RescaledLayer(module, module.variant(**changes))
    photon_counts = module.variant(readout=ll.Probabilities()).outcomes.sum(1).unique().cpu()
    postselect = partial(_select_photon_counts, photon_counts, module)
    return module.variant(**changes, postselect=postselect, min_photons=0)


def _merge_noise(base: ll.Noise, override: ll.Noise, override_names: Collection[str]) -> ll.Noise:
    arguments = {
        name: getattr(override if name in override_names else base, name)
        for name in inspect.signature(ll.Noise).parameters
    }
    return ll.Noise(**arguments)


def _select_photon_counts(
    photon_counts: Tensor, layer: ll.PhotonicLayer, outcomes: Tensor
) -> Tensor:
    """Accept the outcomes that `layer` accepts and that have one of the ideal `photon_counts`."""
    detected_counts = outcomes.sum(1) - sum((layer.heralds or {}).values())
    is_accepted = torch.isin(detected_counts, photon_counts)
    if layer.postselect is None:
        return is_accepted
    return is_accepted & torch.as_tensor(layer.postselect(outcomes))


class _RescaledLayer(nn.Module):
    """The `noisy` layer, with each row rescaled to the sum that the `ideal` layer gives."""

    def __init__(self, ideal: ll.PhotonicLayer, noisy: ll.PhotonicLayer) -> None:
        super().__init__()
        self.ideal = ideal
        self.noisy = noisy
        self.in_features = ideal.in_features
        self.out_features = ideal.out_features

    def run(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        values, success_probability = self.noisy.run(*args, **kwargs)
        ideal_sums = self.ideal(*args, **kwargs).sum(-1, keepdim=True)
        noisy_sums = values.sum(-1, keepdim=True)
        is_dark = (noisy_sums == 0) & (ideal_sums > 0)
        if is_dark.any():
            raise RunError(
                f"no photon was detected in {int(is_dark.sum()):,} of {is_dark.numel():,} circuit "
                "evaluations, so their mean counts are unknown; use more shots or less loss"
            )
        return values * (ideal_sums / noisy_sums).nan_to_num(), success_probability

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.run(*args, **kwargs)[0]
