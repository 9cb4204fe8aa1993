"""Fused Adam, without the start-up cost of `torch.optim.Adam`."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adam import adam

from lightloom._constraints import project_step, take_snapshots


class _ParameterState(NamedTuple):
    parameter: Tensor
    first_moment: Tensor
    second_moment: Tensor
    step_count: Tensor


class Adam:
    """The same updates as `torch.optim.Adam(fused=True)`, through its functional form.

    Constructing any `torch.optim.Optimizer` imports `torch._dynamo`, which takes as long as a whole
    training run. To follow a schedule, assign to `learning_rate`.
    """

    def __init__(
        self,
        parameters: Iterable[Tensor],
        learning_rate: float,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
    ) -> None:
        self.learning_rate = learning_rate
        self._betas = betas
        self._weight_decay = weight_decay
        self._states = [
            _ParameterState(
                parameter,
                first_moment=torch.zeros_like(parameter),
                second_moment=torch.zeros_like(parameter),
                step_count=parameter.new_zeros((), dtype=torch.float32),
            )
            for parameter in parameters
        ]

    def zero_grad(self) -> None:
        """Set every parameter's gradient to None."""
        for state in self._states:
            state.parameter.grad = None

    @torch.no_grad()
    def step(self) -> None:
        """Update the parameters that have a gradient."""
        states = [state for state in self._states if state.parameter.grad is not None]
        if not states:
            return
        parameters, first_moments, second_moments, step_counts = zip(*states, strict=True)
        snapshots = take_snapshots(parameters)
        adam(
            params=list(parameters),
            grads=[parameter.grad for parameter in parameters],
            exp_avgs=list(first_moments),
            exp_avg_sqs=list(second_moments),
            max_exp_avg_sqs=[],
            state_steps=list(step_counts),
            fused=True,
            amsgrad=False,
            beta1=self._betas[0],
            beta2=self._betas[1],
            lr=self.learning_rate,
            weight_decay=self._weight_decay,
            eps=1e-8,
            maximize=False,
        )
        project_step(snapshots)  # Keeps trainable noise parameters in their physical range.

    def state_dict(self) -> dict[str, Any]:
        """Return the learning rate, and each parameter's moments and step count."""
        return {
            "learning_rate": self.learning_rate,
            "state": [list(state[1:]) for state in self._states],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore the result of `state_dict`, for the same parameters in the same order."""
        self.learning_rate = state_dict["learning_rate"]
        for state, stored_tensors in zip(self._states, state_dict["state"], strict=True):
            for tensor, stored in zip(state[1:], stored_tensors, strict=True):
                tensor.copy_(stored)
