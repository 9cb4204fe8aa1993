"""Gradient estimators that only evaluate the circuit, as on a processor."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lightloom import _checks
from lightloom.fock.columns import LayerInputs
from lightloom.nn.angles import AngleEvaluator, GateAngles
from lightloom.nn.evaluators import Evaluator, ReadoutResult

# Evaluates angles shaped (copies × batch, gates), in which each copy is the whole batch.
type AngleFunction = Callable[[Tensor], ReadoutResult]

_CHUNK_SIZE = 1 << 22  # Angles and values in one evaluation of shifted copies.


class AngleSpectrum(NamedTuple):
    """Determines the frequencies with which a probability depends on each angle."""

    periods: Tensor  # See `GateAngles.periods`.
    photon_count: int


class GradientEstimator(ABC):
    """The base class of the values of a layer's `gradient` argument."""

    @abstractmethod
    def build_module(
        self, spectrum: AngleSpectrum, output_size: int, typical_value: float
    ) -> torch.nn.Module:
        """Build the module that becomes `layer.estimator`.

        Args:
            spectrum: The periods of the angles, and the highest photon count.
            output_size: The number of the readout's columns.
            typical_value: The scale of the readout's values.

        Returns:
            A module that maps an `AngleFunction`, the angles and a mask of those that need a
            gradient to a differentiable `ReadoutResult`.
        """


class GradientEvaluator(AngleEvaluator):
    """Evaluates `inner` without autograd, and takes the gradient from an estimator's module."""

    def __init__(self, inner: Evaluator, gate_angles: GateAngles, module: torch.nn.Module) -> None:
        super().__init__(inner, gate_angles)
        self.module = module

    def evaluate(self, inputs: LayerInputs, need_success: bool) -> ReadoutResult:
        tensors = (inputs.amplitudes, *inputs.blocks)
        if any(tensor is not None and tensor.requires_grad for tensor in tensors):
            raise ValueError(
                "gradient estimators vary only angles: detach amplitudes and blocks, "
                "or use gradient=None"
            )
        angles = self.gate_angles.compute_angles(inputs)
        mask = self.gate_angles.get_gradient_mask(inputs)
        result: ReadoutResult = self.module(partial(self._evaluate_angles, inputs), angles, mask)
        return result

    def _evaluate_angles(self, inputs: LayerInputs, angles: Tensor) -> ReadoutResult:
        with torch.no_grad():
            return self.inner.evaluate(self.gate_angles.build_inputs(inputs, angles), True)


class _ShiftRule(GradientEstimator):
    """Estimates the gradient as a weighted sum of results at shifted angles."""

    @abstractmethod
    def generate_shifts(
        self, angles: Tensor, mask: Tensor, spectrum: AngleSpectrum, max_count: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Generate the shifts of the rule in chunks.

        Args:
            angles: The nominal angles, shaped (batch, gates).
            mask: Whether each angle needs a gradient.
            spectrum: The periods of the angles, and the highest photon count.
            max_count: The preferred number of shifts in a chunk.

        Yields:
            The shifts, and the coefficient of each one's result in each angle's derivative. Both
            broadcast to (shifts, batch, gates).
        """

    def build_module(
        self, spectrum: AngleSpectrum, output_size: int, typical_value: float
    ) -> torch.nn.Module:
        return _ShiftRuleModule(self, spectrum)


@dataclass(frozen=True)
class ParameterShift(_ShiftRule):
    """Estimate gradients by the parameter-shift rule, which is exact up to shot noise.

    With up to n photons, each phase costs 2n more evaluations, and each beam splitter 4n.

    Example:
        >>> circuit = ll.Circuit(2).bs(0, ll.Weight(torch.pi / 2))
        >>> layer = ll.PhotonicLayer(circuit, [1, 0], gradient=ll.ParameterShift())
        >>> layer()[1].backward()
        >>> round(layer.weights.grad.item(), 3)
        0.5

    References:
        Wierichs, Izaac, Wang and Lin, "General parameter-shift rules for quantum gradients",
        arXiv:2107.12390.
    """

    def generate_shifts(
        self, angles: Tensor, mask: Tensor, spectrum: AngleSpectrum, max_count: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        periods = spectrum.periods.to(angles.device)
        shift_counts = 2 * spectrum.photon_count * periods * mask
        gate_indices = torch.repeat_interleave(shift_counts)
        offsets = (shift_counts.cumsum(0) - shift_counts)[gate_indices]
        term_indices = torch.arange(len(gate_indices), device=angles.device) - offsets
        term_counts = shift_counts[gate_indices]
        phases = (2 * term_indices + 1).to(angles.dtype) * math.pi / term_counts
        signs = 1 - 2 * (term_indices % 2)
        coefficients = signs / (2 * term_counts * periods[gate_indices] * (phases / 2).sin() ** 2)
        for start in range(0, len(gate_indices), max_count):
            chunk = slice(start, start + max_count)
            one_hot = torch.nn.functional.one_hot(gate_indices[chunk], len(mask))[:, None]
            shifts = one_hot * periods * phases[chunk, None, None]
            yield shifts, one_hot * coefficients[chunk, None, None]


@dataclass(frozen=True)
class SPSA(_ShiftRule):
    """Estimate gradients by simultaneous perturbation of all angles in random directions.

    Args:
        width: The shift of each angle, in radians.
        directions: The number of random directions for each sample. Each costs two evaluations.

    Raises:
        ValueError: If `width` or `directions` is not positive.

    Example:
        >>> circuit = ll.Circuit(2).bs(0, ll.Weight(torch.pi / 2))
        >>> layer = ll.PhotonicLayer(circuit, [1, 0], gradient=ll.SPSA(width=0.01))
        >>> layer()[1].backward()
        >>> round(layer.weights.grad.item(), 2)
        0.5

    References:
        Spall, "Multivariate stochastic approximation using a simultaneous perturbation gradient
        approximation", IEEE Transactions on Automatic Control 37(3), 1992.
    """

    width: float = 0.1
    directions: int = 1

    def __post_init__(self) -> None:
        if _checks.check_finite("width", self.width) <= 0:
            raise ValueError(f"width must be above 0, got {self.width}")
        _checks.check_integer("directions", self.directions, 1)

    def generate_shifts(
        self, angles: Tensor, mask: Tensor, spectrum: AngleSpectrum, max_count: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        chunk_size = max(max_count // 2, 1)
        for start in range(0, self.directions, chunk_size):
            direction_count = min(chunk_size, self.directions - start)
            signs = angles.new_empty(direction_count, *angles.shape).bernoulli_() * 2 - 1
            directions = torch.cat([signs, -signs]) * mask
            yield directions * self.width, directions / (2 * self.width * self.directions)


class _ShiftRuleModule(torch.nn.Module):
    def __init__(self, rule: _ShiftRule, spectrum: AngleSpectrum) -> None:
        super().__init__()
        self.rule = rule
        self.spectrum = spectrum

    def extra_repr(self) -> str:
        return repr(self.rule)

    def forward(self, evaluate: AngleFunction, angles: Tensor, mask: Tensor) -> ReadoutResult:
        result = evaluate(angles)
        values, success = _ShiftRuleFunction.apply(
            self, evaluate, angles, mask, result.values, result.get_success()
        )
        return ReadoutResult(values, success, result.accepted_shots)


class _ShiftRuleFunction(torch.autograd.Function):
    """Makes `values` and `success` functions of `angles`, with the gradient of a shift rule."""

    @staticmethod
    def forward(
        ctx: Any,
        module: _ShiftRuleModule,
        evaluate: AngleFunction,
        angles: Tensor,
        mask: Tensor,
        values: Tensor,
        success: Tensor,
    ) -> tuple[Tensor, Tensor]:
        ctx.module = module
        ctx.evaluate = evaluate
        ctx.save_for_backward(angles, mask, values, success)
        return values.clone(), success.clone()

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, values_gradient: Tensor, success_gradient: Tensor
    ) -> tuple[Tensor | None, ...]:
        angles, mask, values, success = ctx.saved_tensors
        # A conditional value is a ratio, and a shift rule holds only for its numerator and its
        # denominator, so the quotient rule combines them. A shifted row with no accepted shot
        # contributes 0 to both, which is unbiased.
        sums_gradient = values_gradient * torch.where(success > 0, 1 / success, 0)[:, None]
        success_gradient = success_gradient - (sums_gradient * values).sum(1)
        angles_gradient = torch.zeros_like(angles)
        max_count = max(_CHUNK_SIZE // max(values.numel() + angles.numel(), 1), 1)
        chunks = ctx.module.rule.generate_shifts(angles, mask, ctx.module.spectrum, max_count)
        for shifts, coefficients in chunks:
            shifted = ctx.evaluate((angles + shifts).flatten(0, 1))
            shifted_values = shifted.values.reshape(len(shifts), *values.shape)
            shifted_success = shifted.get_success().view(len(shifts), len(values))
            losses = shifted_success * ((shifted_values * sums_gradient).sum(2) + success_gradient)
            angles_gradient += (losses[..., None] * coefficients).sum(0)
        return None, None, angles_gradient, None, None, None


@dataclass(frozen=True)
class Surrogate(GradientEstimator):
    """Estimate gradients by differentiating an MLP that is fitted to the circuit's outputs.

    The MLP's parameters belong to the layer, under `estimator`, so the same optimiser trains them:
    in training mode, each backward pass adds the gradient of the MLP's squared error.

    Args:
        hidden: The width of each hidden layer.
        jitter: The standard deviation, in radians, of the perturbation of the angles at which the
            MLP is fitted. It costs one more evaluation, and lets the MLP learn the derivative by
            weights that the whole batch shares. With 0, the MLP is fitted on the batch itself.

    Raises:
        ValueError: If a width is below 1, or `jitter` is negative.

    Example:
        >>> layer = ll.PhotonicLayer(ll.Circuit(2).mesh(), [1, 0], gradient=ll.Surrogate((8,)))
        >>> layer()[0].backward()
        >>> all(parameter.grad is not None for parameter in layer.parameters())
        True
    """

    hidden: tuple[int, ...] = (256, 256)
    jitter: float = 0.3

    def __post_init__(self) -> None:
        object.__setattr__(self, "hidden", _checks.check_integers("hidden", self.hidden))
        if 0 in self.hidden:
            raise ValueError(f"hidden must hold widths of at least 1, got {self.hidden}")
        _checks.check_range("jitter", self.jitter, 0, math.inf)

    def build_module(
        self, spectrum: AngleSpectrum, output_size: int, typical_value: float
    ) -> torch.nn.Module:
        return _SurrogateModule(self, spectrum, output_size, typical_value)


class _SurrogateModule(torch.nn.Module):
    """`network` predicts the values, divided by `typical_value`, and the success probability."""

    turns: Tensor

    def __init__(
        self, settings: Surrogate, spectrum: AngleSpectrum, output_size: int, typical_value: float
    ) -> None:
        super().__init__()
        self.jitter = settings.jitter
        self.typical_value = typical_value
        self.register_buffer("turns", spectrum.periods, persistent=False)
        sizes = [2 * len(spectrum.periods), *settings.hidden, output_size + 1]
        layers: list[torch.nn.Module] = []
        for input_size, layer_size in pairwise(sizes):
            layers += [torch.nn.Linear(input_size, layer_size), torch.nn.SiLU()]
        self.network = torch.nn.Sequential(*layers[:-1])

    def forward(self, evaluate: AngleFunction, angles: Tensor, mask: Tensor) -> ReadoutResult:
        result = evaluate(angles)
        if not torch.is_grad_enabled():
            return result
        prediction = self._predict(angles, is_fitting=False)
        # This is zero, with the gradient of the prediction.
        correction = prediction - prediction.detach()
        if self.training and len(angles):
            fit_angles = angles.detach() + self.jitter * mask * torch.randn_like(angles)
            loss = self._compute_loss(fit_angles, evaluate(fit_angles) if self.jitter else result)
            correction = _AddAuxiliaryLoss.apply(correction, loss)
        values = result.values + self.typical_value * correction[:, :-1]
        success = result.get_success() + correction[:, -1]
        return ReadoutResult(values, success, result.accepted_shots)

    def _predict(self, angles: Tensor, is_fitting: bool) -> Tensor:
        parameters = {
            name: (parameter if is_fitting else parameter.detach()).to(angles.dtype)
            for name, parameter in self.network.named_parameters()
        }
        phases = angles / self.turns.to(angles.device)
        features = torch.cat([phases.cos(), phases.sin()], 1)
        prediction: Tensor = torch.func.functional_call(self.network, parameters, features)
        return prediction.to(angles.dtype)

    def _compute_loss(self, angles: Tensor, result: ReadoutResult) -> Tensor:
        prediction = self._predict(angles, is_fitting=True)
        success = result.get_success().to(angles.dtype)[:, None]
        # A row with no accepted run has no values to fit, only its success probability.
        values = result.values / self.typical_value
        values = torch.where(success > 0, values, prediction[:, :-1].detach())
        return (prediction - torch.cat([values, success], 1)).square().mean()


class _AddAuxiliaryLoss(torch.autograd.Function):
    """Returns `values`, and adds the gradient of `loss` to any backward pass through them."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, loss: Tensor) -> Tensor:
        return values.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor]:
        return gradients[0], gradients[0].new_ones(())
