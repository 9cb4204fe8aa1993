"""The optimizer of both stages: Adam, optionally in a rotated basis."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from lightloom._errors import RunError
from lightloom.compress._checkpoints import TensorDict
from lightloom.compress._context import CompressionContext
from lightloom.compress._factorization.gains import GatedProjection

_WARMUP_FRACTION = 0.05
_ROTATED_BETAS = (0.9, 0.99)
_ROTATED_EPSILON = 1e-12
_COVARIANCE_UPDATE_WEIGHT = 0.05
_BASIS_UPDATE_INTERVAL = 16
_DAMPING_EXPONENT = 0.25


class _SOAPState:
    """One-sided SOAP for one factor: Adam in the eigenbasis of the gradient's covariance.

    The covariance is taken along the rank dimension. Most of a gradient lies along a few
    directions of high curvature. Plain Adam moves every row along them, so it needs a small rate.

    Attributes:
        rms: The factor's initial root mean square, to which its rate is relative.
        update: The tensor that Adam treats as the parameter. It is zero before each step.
        tensors: The state to checkpoint. "strides" scales the step along each eigenvector.
    """

    def __init__(self, factor: Tensor, is_transposed: bool, dtype: torch.dtype) -> None:
        self._factor = factor
        self._is_transposed = is_transposed
        self._dtype = dtype
        rows = self._move_rank_first(factor.detach())
        rank = len(rows)
        self.rms = float(rows.square().mean().sqrt())
        self.update = rows.new_zeros(rows.shape)
        self.tensors = {
            "covariance": rows.new_zeros(rank, rank),
            "basis": torch.eye(rank, device=rows.device),
            "strides": rows.new_ones(rank),
        }

    def rotate_gradient(self, step: int, adam_state: TensorDict) -> None:
        """Move the factor's gradient to `update`, in the eigenbasis."""
        assert self._factor.grad is not None
        gradient = self._move_rank_first(self._factor.grad.to(self._dtype))
        self._factor.grad = None
        is_early = step < _BASIS_UPDATE_INTERVAL
        if is_early or step % 2 == 0:
            covariance = (gradient @ gradient.T).float()
            self.tensors["covariance"].lerp_(covariance, _COVARIANCE_UPDATE_WEIGHT)
        # Early on the covariance changes quickly, so the basis is also updated at powers of two.
        if step % _BASIS_UPDATE_INTERVAL == 0 or (is_early and step.bit_count() == 1):
            self._update_basis(adam_state)
        self.update.grad = (self.tensors["basis"].to(self._dtype).T @ gradient).float()

    def apply_update(self) -> None:
        """Rotate Adam's step back, and add it to the factor."""
        basis = (self.tensors["basis"] * self.tensors["strides"]).to(self._dtype)
        update = self.update.to(self._dtype)
        self._factor.detach().add_(update.T @ basis.T if self._is_transposed else basis @ update)
        self.update.zero_()

    def _update_basis(self, adam_state: TensorDict) -> None:
        eigenvalues, eigenvectors = torch.linalg.eigh(self.tensors["covariance"].double())
        if adam_state:
            rotation = eigenvectors.float().T @ self.tensors["basis"]
            adam_state["exp_avg"] = rotation @ adam_state["exp_avg"]
            adam_state["exp_avg_sq"] = rotation.square() @ adam_state["exp_avg_sq"]
        median = eigenvalues.median().clamp(min=1e-6 * float(eigenvalues[-1]) + 1e-30)
        self.tensors["basis"] = eigenvectors.float().contiguous()
        self.tensors["strides"] = (eigenvalues / median).clamp(min=1).float() ** -_DAMPING_EXPONENT

    def _move_rank_first(self, tensor: Tensor) -> Tensor:
        return tensor.T if self._is_transposed else tensor


class FactorOptimizer:
    """Train projections by the setting `optimiser`, with gradients summed over processes.

    "plain" is Adam at constant rates. With "rotated", the factors use one-sided SOAP, and all
    rates warm up and then decay linearly to zero over `step_count` steps.
    """

    def __init__(
        self,
        context: CompressionContext,
        projections: Sequence[GatedProjection],
        factor_rate: float,
        step_count: int,
    ) -> None:
        settings = context.settings
        self._context = context
        self._step_count = step_count
        self._is_plain = settings.optimiser == "plain"
        self._soap_states: list[_SOAPState] = []
        self.parameters: list[Tensor] = []
        self._tensors_by_rate: dict[float, list[Tensor]] = {}
        for projection in projections:
            for name, parameter in projection.named_parameters():
                self.parameters.append(parameter)
                tensor: Tensor = parameter
                if name.startswith("gain."):
                    rate = settings.phase_rate if name == "gain.phases" else settings.gain_rate
                elif self._is_plain:
                    rate = factor_rate
                else:
                    soap_state = _SOAPState(parameter, name == "expand", context.decoder.dtype)
                    self._soap_states.append(soap_state)
                    tensor = soap_state.update
                    rate = factor_rate * soap_state.rms
                self._tensors_by_rate.setdefault(rate, []).append(tensor)
        groups = [{"params": tensors} for tensors in self._tensors_by_rate.values()]
        if self._is_plain:
            self._adam = torch.optim.Adam(groups, fused=True)
        else:
            self._adam = torch.optim.Adam(
                groups, betas=_ROTATED_BETAS, eps=_ROTATED_EPSILON, fused=True
            )

    def step(self, step: int) -> None:
        """Take the step with index `step`, and clear the gradients."""
        self._reduce_and_clip_gradients(step)
        for soap_state in self._soap_states:
            soap_state.rotate_gradient(step, self._adam.state[soap_state.update])
        multiplier = self._compute_rate_multiplier(step)
        for group, rate in zip(self._adam.param_groups, self._tensors_by_rate, strict=True):
            group["lr"] = rate * multiplier
        self._adam.step()
        self._adam.zero_grad()
        for soap_state in self._soap_states:
            soap_state.apply_update()

    def state_dict(self) -> TensorDict:
        """Return the parameters and all other state that the next step depends on."""
        state = {f"value.{index}": parameter for index, parameter in enumerate(self.parameters)}
        for prefix, tensors in self._get_states().items():
            state |= {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}
        return state

    def load_state_dict(self, state: TensorDict) -> None:
        states = self._get_states()
        for key, tensor in state.items():
            prefix, name = key.split(".")
            if prefix == "value":
                self.parameters[int(name)].detach().copy_(tensor)
            else:
                states[prefix][name] = tensor.to(self._context.decoder.device, copy=True)

    def _get_states(self) -> dict[str, TensorDict]:
        """Return the mutable state of Adam and of SOAP, by its prefix in a checkpoint."""
        tensors = [tensor for group in self._tensors_by_rate.values() for tensor in group]
        states = {f"adam{index}": self._adam.state[tensor] for index, tensor in enumerate(tensors)}
        for index, soap_state in enumerate(self._soap_states):
            states[f"rotation{index}"] = soap_state.tensors
        return states

    def _compute_rate_multiplier(self, step: int) -> float:
        if self._is_plain:
            return 1.0
        warmup_steps = math.ceil(_WARMUP_FRACTION * self._step_count)
        decay = (self._step_count - step) / (self._step_count - warmup_steps + 1)
        return min((step + 1) / warmup_steps, decay)

    def _reduce_and_clip_gradients(self, step: int) -> None:
        gradients = []
        for parameter in self.parameters:
            # A process whose shard of the batch is empty still takes part in the reduction.
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
        self._context.processes.all_reduce_sum(gradients)
        norm = get_total_norm(gradients)
        if not norm.isfinite():
            raise RunError(
                f"training diverged at step {step + 1}; lower the settings rate and local_rate"
            )
        clip_grads_with_norm_(self.parameters, self._context.settings.clip, norm)
