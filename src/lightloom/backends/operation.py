"""Autograd, `vmap` and `torch.compile` support for a kernel with a hand-written adjoint.

An operation maps `rows`, shaped (batch, inputs), and the vector `shared` to a real (batch, width)
matrix. Values and first derivatives run the kernels, as do the forward-mode and higher derivatives
up to `get_max_order`: see `derivatives`. Other derivatives, exported graphs and devices without
kernels run the operation's reference implementation in PyTorch.
"""

import weakref
from collections.abc import Callable
from functools import lru_cache
from typing import Any, cast

import torch
from torch import Tensor

from lightloom.backends.derivatives import (
    Derivative,
    DifferentiableKernel,
    run_adjoint,
    run_forward,
)
from lightloom.backends.devices import is_capturing, uses_triton
from lightloom.backends.dispatch import has_kernels
from lightloom.backends.primitives import apply_primitive
from lightloom.backends.torch_compat import (
    are_transforms_active,
    is_exporting,
    is_forward_ad_active,
    is_gradient_used,
    is_jit_tracing,
    is_legacy_batched,
    is_transformed,
    is_zero_tensor,
    mark_constant_result,
)

_REGISTRY: weakref.WeakValueDictionary[str, "Operation"] = weakref.WeakValueDictionary()


class Operation(DifferentiableKernel):
    """A differentiable function of `rows` and `shared`.

    Attributes:
        key: Identifies the function. Compiled graphs refer to it, and are cached on disk.
    """

    key: str

    def register(self) -> "Operation":
        """Return the one live operation with this key. Keep it: compiled graphs look it up."""
        return _REGISTRY.setdefault(self.key, self)

    def __call__(self, rows: Tensor, shared: Tensor) -> Tensor:
        if not has_kernels(rows):
            return self.evaluate_reference(rows, shared)
        if torch.compiler.is_compiling():
            # An exported graph must run in processes that do not hold this operation.
            if is_exporting():
                return self.evaluate_reference(rows, shared)
            if not are_transforms_active():
                return cast(Tensor, _compiled_forward(self.key, self.width, rows, shared))
        # A JIT trace would record the kernel's result as a constant.
        if is_jit_tracing():
            return self.evaluate_reference(rows, shared)
        if are_transforms_active() or is_forward_ad_active():
            if not self.get_max_order(rows) and is_forward_ad_active():
                return self.evaluate_reference(rows, shared)
            return cast(Tensor, apply_primitive(Derivative(self), shared, rows)[0])
        if (rows.requires_grad or shared.requires_grad) and torch.is_grad_enabled():
            return _apply_eager(self, rows, shared)
        return run_forward(self, rows, shared)


def can_inspect(tensor: Tensor) -> bool:
    """Return whether Python may branch on the values of `tensor`.

    It may not during compilation, CUDA graph capture or a function transform.
    """
    return not (
        torch.compiler.is_compiling()
        or is_transformed(tensor)
        or tensor.is_meta
        or is_capturing(tensor.device)
    )


def is_untracked_cpu_tensor(tensor: Tensor) -> bool:
    """Return whether a CPU kernel may read `tensor` without an `Operation`.

    Nothing may be differentiating, transforming or tracing it, and its memory must hold its values.
    """
    return tensor.is_cpu and not (
        torch.compiler.is_compiling()
        or (tensor.requires_grad and torch.is_grad_enabled())
        or are_transforms_active()
        or is_forward_ad_active()
        or is_jit_tracing()
        or uses_triton(tensor)
        or tensor.is_conj()
        or tensor.is_neg()
    )


class _PinnedOperations:
    """Operations of compiled graphs, as attributes: tracing sees new attributes, not new keys."""


def cached_operation[**P](build: Callable[P, Operation]) -> Callable[P, Operation]:
    """Cache a function that builds an operation, and keep `torch.compile` from tracing it."""
    build_cached: Any = lru_cache(maxsize=64)(build)

    def pin_operation(*arguments: Any, **keywords: Any) -> str:
        operation = build_cached(*arguments, **keywords)
        setattr(_PinnedOperations, f"key_{operation.key}", operation)
        return f"key_{operation.key}"

    mark_constant_result(pin_operation)

    def get_operation(*arguments: P.args, **keywords: P.kwargs) -> Operation:
        if torch.compiler.is_compiling():
            name = pin_operation(*arguments, **keywords)
            return cast(Operation, getattr(_PinnedOperations, name))
        return cast(Operation, build_cached(*arguments, **keywords))

    return get_operation


class _EagerFunction(torch.autograd.Function):
    """The `Derivative` of order 0 outside all transforms, with the least work for each call."""

    @staticmethod
    def forward(ctx: Any, operation: Operation, rows: Tensor, shared: Tensor) -> Tensor:
        ctx.operation = operation
        ctx.save_for_backward(rows, shared)
        return run_forward(operation, rows, shared)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,) = gradients
        rows, shared = ctx.saved_tensors
        if (
            torch.is_grad_enabled()
            or are_transforms_active()
            or is_forward_ad_active()
            or is_legacy_batched(gradient)
        ):
            _, needs_rows, needs_shared = ctx.needs_input_grad
            if needs_rows and needs_shared:
                needs_shared = is_gradient_used(ctx, 1)
            shared_gradient, row_gradient = Derivative(ctx.operation).compute_vjp(
                (shared, rows), gradients, (needs_shared, needs_rows)
            )
            return None, row_gradient, shared_gradient
        if is_zero_tensor(gradient):
            return None, None, None
        return None, *run_adjoint(ctx.operation, gradient, rows, shared)


_apply_eager: Callable[..., Tensor] = _EagerFunction.apply


def _get_registered(key: str) -> Operation:
    if (operation := _REGISTRY.get(key)) is None:
        raise RuntimeError(
            "this graph calls the kernel of a layer that does not exist in this process; "
            "export the layer with strict=False, whose graphs run anywhere"
        )
    return operation


@torch.library.custom_op("lightloom::simulate", mutates_args=())
def _compiled_forward(key: str, width: int, rows: Tensor, shared: Tensor) -> Tensor:
    return run_forward(_get_registered(key), rows, shared)


@torch.library.custom_op("lightloom::simulate_adjoint", mutates_args=())
def _compiled_adjoint(
    key: str, gradient: Tensor, rows: Tensor, shared: Tensor
) -> tuple[Tensor, Tensor]:
    return run_adjoint(_get_registered(key), gradient, rows, shared)


@_compiled_forward.register_fake
def _allocate_fake_result(key: str, width: int, rows: Tensor, shared: Tensor) -> Tensor:
    return rows.new_empty(rows.shape[0], width)


@_compiled_adjoint.register_fake
def _allocate_fake_gradients(
    key: str, gradient: Tensor, rows: Tensor, shared: Tensor
) -> tuple[Tensor, Tensor]:
    return rows.new_empty(rows.shape), shared.new_empty(shared.shape)


def _save_compiled_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.key = inputs[0]
    ctx.save_for_backward(*inputs[2:])


def _backpropagate_compiled(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return None, None, *_compiled_adjoint(ctx.key, gradient, *ctx.saved_tensors)


_compiled_forward.register_autograd(_backpropagate_compiled, setup_context=_save_compiled_inputs)
