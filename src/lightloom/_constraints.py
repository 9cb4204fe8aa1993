"""Hooks that keep constrained parameters feasible after every optimiser step.

A module that registers here has its tensors projected in place, so the caller's own `Parameter`
holds the value in use. Except for L-BFGS, nothing here reads a value on the host, so a step can be
captured in a CUDA graph.
"""

import threading
import weakref
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

# A step that leaves the feasible set covers this fraction of the distance to its boundary, as in
# interior-point methods. A log-likelihood is often infinite on the boundary itself.
_FRACTION_TO_BOUNDARY = 0.9
_PENALTY_WEIGHT = 10.0


class ConstrainedModule(Protocol):
    """A module whose tensors must stay in a feasible set."""

    def get_tensors(self) -> dict[str, Tensor]:
        """Return the constrained tensors by name, in the order in which to project them."""

    def project_values(self, name: str, values: Tensor) -> Tensor:
        """Return the feasible values that replace `values` in the tensor `name`."""


class Snapshot(NamedTuple):
    """A constrained tensor and its feasible values before an optimiser step."""

    module: ConstrainedModule
    name: str
    tensor: Tensor
    previous: Tensor


_modules: weakref.WeakSet[ConstrainedModule] = weakref.WeakSet()
_modules_lock = threading.Lock()
_snapshots: weakref.WeakKeyDictionary[Optimizer, list[Snapshot]] = weakref.WeakKeyDictionary()


def register_constraints(module: ConstrainedModule) -> None:
    """Project the tensors of `module` after each step of any optimiser that updates them."""
    with _modules_lock:
        _install_hooks()
        _modules.add(module)


def take_snapshots(parameters: Iterable[Tensor]) -> list[Snapshot]:
    """Record the constrained tensors among `parameters`. Call this before an update."""
    if not _modules:
        return []
    with _modules_lock:
        modules = list(_modules)
    identities = set(map(id, parameters))
    return [
        Snapshot(module, name, tensor, module.project_values(name, tensor.detach()))
        for module in modules
        for name, tensor in module.get_tensors().items()
        if id(tensor) in identities
    ]


def project_step(snapshots: Iterable[Snapshot], fraction: float = _FRACTION_TO_BOUNDARY) -> None:
    """Shorten the updates that left the feasible set, and undo those that gave NaN."""
    for module, name, tensor, previous in snapshots:
        updated = tensor.detach()
        updated = torch.where(updated.isnan(), previous, updated)
        projected = module.project_values(name, updated)
        shortened = previous.lerp(projected, fraction)
        values = torch.where(projected == updated, updated, shortened)
        overwrite_values(tensor, module.project_values(name, values))


def overwrite_values(tensor: Tensor, values: Tensor) -> None:
    """Copy `values` into `tensor` without invalidating a pending backward pass."""
    # An expanded dimension repeats one element, which may be written only once.
    index = tuple(slice(None if stride else 1) for stride in tensor.stride())
    with torch.inference_mode(tensor.is_inference()):
        tensor.data[index].copy_(values[index])


@cache
def _install_hooks() -> None:
    register_optimizer_step_pre_hook(_record_before_step)
    register_optimizer_step_post_hook(_project_after_step)


def _record_before_step(
    optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    parameters = (tensor for group in optimizer.param_groups for tensor in group["params"])
    snapshots = take_snapshots(parameters)
    _snapshots[optimizer] = snapshots
    if not (snapshots and isinstance(optimizer, torch.optim.LBFGS)):
        return None
    if "closure" in kwargs:
        return args, kwargs | {"closure": partial(_evaluate_closure, snapshots, kwargs["closure"])}
    if len(args) > 1:  # The first argument is the optimiser.
        return (args[0], partial(_evaluate_closure, snapshots, args[1]), *args[2:]), kwargs
    return None


def _project_after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    # L-BFGS has already evaluated the loss at the projection of its last point.
    fraction = 1.0 if isinstance(optimizer, torch.optim.LBFGS) else _FRACTION_TO_BOUNDARY
    project_step(_snapshots.get(optimizer, ()), fraction)


def _evaluate_closure(snapshots: list[Snapshot], closure: Callable[[], Any]) -> Any:
    """Evaluate L-BFGS's closure at the projection of a trial point.

    A line search needs a gradient that matches the loss. So outside the feasible set, the loss is
    that of the projection plus a quadratic penalty on the distance, and so is the gradient.
    """
    trials = [snapshot.tensor.detach().clone() for snapshot in snapshots]
    project_step(snapshots, 1.0)
    loss = closure()
    for (_, _, tensor, previous), trial in zip(snapshots, trials, strict=True):
        # Entries that the optimiser did not move, such as a mirrored triangle, carry no penalty.
        excess = torch.where(trial == previous, 0, trial - tensor.detach())
        loss = loss + _PENALTY_WEIGHT / 2 * excess.abs().square().sum().item()
        if tensor.grad is not None:
            tensor.grad = torch.where(excess == 0, tensor.grad, _PENALTY_WEIGHT * excess)
    for snapshot, trial in zip(snapshots, trials, strict=True):
        overwrite_values(snapshot.tensor, trial)
    return loss
