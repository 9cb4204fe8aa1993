"""Applying a kernel under autograd, forward-mode AD and any nesting of `torch.func` transforms.

`torch.autograd.Function` supports the transforms too, but it creates a class and flattens several
pytrees at each level of each call, which takes ten times as long as a small kernel. It also runs
`jvp` with forward-mode AD disabled, so that nested forward derivatives are zero. `apply_primitive`
therefore unwraps one level at a time itself. Without the private names that this needs, it uses
`torch.autograd.Function` for reverse mode and `vmap`, and the reference for forward mode.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from lightloom.backends.torch_compat import (
    HAS_INTERPRETER_API,
    SingleLevelFunction,
    exclude_from_compilation,
    interpreters,
    is_forward_ad_active,
    is_gradient_used,
    is_legacy_batched,
)

_UNCHANGED_MODE = nullcontext()

type Tensors = Sequence[Any]
"""Tensors, and None for each that is zero or is not needed."""


class Primitive(ABC):
    """A function from tensors to tensors, with its rules. The rules may apply other primitives."""

    @abstractmethod
    def run(self, *inputs: Any) -> Tensors:
        """Run the kernel on unwrapped tensors. No output may be a view."""

    @abstractmethod
    def evaluate_reference(self, *inputs: Any) -> Tensors:
        """Compute the same outputs with PyTorch operations."""

    @abstractmethod
    def compute_vjp(
        self, inputs: Tensors, gradients: Tensors, needs_gradient: Sequence[bool]
    ) -> Tensors:
        """Return the gradients of the selected inputs, given at least one of the outputs'."""

    @abstractmethod
    def compute_jvp(self, inputs: Tensors, tangents: Tensors) -> Tensors:
        """Return the tangents of the outputs, given at least one of the inputs'."""

    @abstractmethod
    def map_slices(self, size: int, inputs: Tensors, is_mapped: Sequence[bool]) -> Tensors:
        """Apply the primitive along dimension 0 of the mapped inputs and of all outputs."""


def apply_primitive(primitive: Primitive, *inputs: Any) -> Tensors:
    """Return the outputs of `primitive`, tracked by autograd and by every active transform."""
    is_compiling = torch.compiler.is_compiling()
    if HAS_INTERPRETER_API and not is_compiling:
        # `make_fx`, which `torch.func.linearize` uses, would not record what a kernel writes.
        if _is_fx_tracing():
            return primitive.evaluate_reference(*inputs)
        return _dispatch(primitive, inputs)
    if is_forward_ad_active():
        return primitive.evaluate_reference(*inputs)
    if is_compiling:  # The compiler cannot trace planning or launching a kernel.
        return cast(Tensors, torch.compiler.disable(apply_primitive)(primitive, *inputs))
    if _has_legacy_batch(inputs):
        return primitive.evaluate_reference(*inputs)
    return _apply_public_function(primitive, *inputs)


def can_read_under_transforms(tensor: Tensor) -> bool:
    """Return whether transforms are active, and `read_under_transforms` works for `tensor`."""
    if not HAS_INTERPRETER_API or torch.compiler.is_compiling():
        return False
    return tensor.is_cpu and interpreters.peek() is not None and not _is_fx_tracing()


@exclude_from_compilation
def read_under_transforms(tensor: Tensor) -> np.ndarray:
    """Return the values of all slices of `tensor`, with the dimensions of `vmap` in any order."""
    if interpreters.peek() is None:
        return torch.func.debug_unwrap(tensor).numpy(force=True)
    return _call_at_outer_level(read_under_transforms, tensor)


def _is_fx_tracing() -> bool:
    return interpreters.get_dispatch_mode(interpreters.proxy_mode_key) is not None


def has_any_tensor(tensors: Tensors) -> bool:
    """Return whether any entry is not None."""
    return any(tensor is not None for tensor in tensors)


def _wrap_for_grad(tensors: Tensors, level: int) -> Tensors:
    wrap = interpreters.wrap_for_grad
    return [None if tensor is None else wrap(tensor, level) for tensor in tensors]


def _unwrap_for_grad(tensors: Tensors, level: int) -> Tensors:
    unwrap = interpreters.unwrap_for_grad
    return [None if tensor is None else unwrap(tensor, level) for tensor in tensors]


def _is_recorded(tensors: Tensors) -> bool:
    for tensor in tensors:
        if tensor is not None and tensor.requires_grad:
            return torch.is_grad_enabled()
    return False


@exclude_from_compilation
def _dispatch(primitive: Primitive, inputs: Tensors) -> Tensors:
    """Apply `primitive` at the innermost transform."""
    # The function that `torch.func.vjp` returns holds the wrappers of a transform that has ended.
    unwrap_if_dead = interpreters.unwrap_if_dead
    inputs = [None if tensor is None else unwrap_if_dead(tensor) for tensor in inputs]
    interpreter = interpreters.peek()
    if interpreter is None:
        if _has_legacy_batch(inputs):
            return _apply_to_legacy_batch(primitive, inputs)
        if _is_recorded(inputs) or is_forward_ad_active():
            return _apply_eager_function(primitive, *inputs)
        return primitive.run(*inputs)
    apply_at_level = _LEVEL_HANDLERS.get(interpreters.get_kind(interpreter))
    if apply_at_level is None:
        return primitive.evaluate_reference(*inputs)
    return apply_at_level(primitive, inputs, interpreter, interpreters.get_level(interpreter))


def _has_legacy_batch(tensors: Tensors) -> bool:
    return any(map(is_legacy_batched, [tensor for tensor in tensors if tensor is not None]))


def _apply_to_legacy_batch(primitive: Primitive, inputs: Tensors) -> Tensors:
    """Apply `primitive` under the `vmap` of `is_grads_batched=True` and `vectorize=True`."""
    interpreters.enter_legacy_vmap()
    level = interpreters.exit_legacy_vmap()
    dims = [0 if tensor is not None and is_legacy_batched(tensor) else None for tensor in inputs]
    tensors = [
        tensor if dim is None else interpreters.unwrap_legacy_batched(tensor, level, 1, dim)
        for tensor, dim in zip(inputs, dims, strict=True)
    ]
    # The batches are nested, or they belong to the thread that started a GPU's backward pass.
    if _has_legacy_batch(tensors):
        return primitive.evaluate_reference(*inputs)
    return [
        None if output is None else interpreters.wrap_legacy_batched(output, 0, level)
        for output in _map_along_dims(primitive, tensors, dims)
    ]


def _call_at_outer_level[R](function: Callable[..., R], *arguments: Any) -> R:
    """Call `function` without the innermost transform."""
    layer = interpreters.pop()
    try:
        return function(*arguments)
    finally:
        interpreters.push(layer)


def _apply_at_vmap_level(
    primitive: Primitive, inputs: Tensors, interpreter: Any, level: int
) -> Tensors:
    unwrap = interpreters.unwrap_batched
    pairs = [(None, None) if tensor is None else unwrap(tensor, level) for tensor in inputs]
    tensors, dims = zip(*pairs, strict=True)
    if dims.count(None) == len(dims):
        return _call_at_outer_level(_dispatch, primitive, tensors)
    outputs = _call_at_outer_level(_map_along_dims, primitive, tensors, dims)
    wrap = interpreters.wrap_batched
    return [None if output is None else wrap(output, 0, level) for output in outputs]


def _map_along_dims(primitive: Primitive, inputs: Tensors, dims: Sequence[int | None]) -> Tensors:
    moved = [
        tensor.movedim(dim, 0) if dim else tensor for tensor, dim in zip(inputs, dims, strict=True)
    ]
    is_mapped = [dim is not None for dim in dims]
    return primitive.map_slices(moved[is_mapped.index(True)].shape[0], moved, is_mapped)


def _apply_at_jvp_level(
    primitive: Primitive, inputs: Tensors, interpreter: Any, level: int
) -> Tensors:
    primals = _unwrap_for_grad(inputs, level)
    # The tangent of a tensor that is not wrapped at this level belongs to an outer transform.
    wrapped_tangents = [
        None if primal is tensor else forward_ad.unpack_dual(tensor).tangent
        for primal, tensor in zip(primals, inputs, strict=True)
    ]
    tangents = _unwrap_for_grad(wrapped_tangents, level)
    was_enabled = interpreters.was_forward_grad_enabled(interpreters.as_jvp(interpreter))
    with _UNCHANGED_MODE if was_enabled else interpreters.set_forward_grad_enabled(False):
        outputs = _wrap_for_grad(_call_at_outer_level(_dispatch, primitive, primals), level)
        if not has_any_tensor(tangents):
            return outputs
        output_tangents = _call_at_outer_level(primitive.compute_jvp, primals, tangents)
    return [
        output if tangent is None else forward_ad.make_dual(output, tangent)
        for output, tangent in zip(outputs, _wrap_for_grad(output_tangents, level), strict=True)
    ]


def _apply_at_grad_level(
    primitive: Primitive, inputs: Tensors, interpreter: Any, level: int
) -> Tensors:
    unwrapped = _unwrap_for_grad(inputs, level)
    was_enabled = interpreters.was_grad_enabled(interpreters.as_grad(interpreter))
    with _UNCHANGED_MODE if was_enabled else torch.no_grad():
        outputs = _wrap_for_grad(_call_at_outer_level(_dispatch, primitive, unwrapped), level)
    # Wrapping a captured tensor hides that an outer level, or eager autograd, tracks it.
    wrapped = [
        tensor
        if tensor is None or tensor is not inner
        else interpreters.wrap_for_grad(inner, level)
        for tensor, inner in zip(inputs, unwrapped, strict=True)
    ]
    if not _is_recorded(wrapped):
        return outputs
    was_allowed = interpreters.is_single_level_function_allowed()
    interpreters.allow_single_level_function(True)
    try:
        return _apply_level_function(primitive, outputs, *wrapped)
    finally:
        interpreters.allow_single_level_function(was_allowed)


_LEVEL_HANDLERS = {
    interpreters.vmap_kind: _apply_at_vmap_level,
    interpreters.jvp_kind: _apply_at_jvp_level,
    interpreters.grad_kind: _apply_at_grad_level,
}


def _save_inputs(ctx: Any, primitive: Primitive, inputs: Tensors) -> None:
    ctx.primitive = primitive
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs)


def _backpropagate(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
    """Serve as `backward` for a function whose last arguments are the saved inputs."""
    needs_gradient = ctx.needs_input_grad
    if not has_any_tensor(gradients):
        return (None,) * len(needs_gradient)
    inputs = ctx.saved_tensors
    start = len(needs_gradient) - len(inputs)
    needs_first, *needs_others = needs_gradient[start:]
    # A derivative by the rows needs no gradient of the first input: `shared`, or another gradient.
    if needs_first and any(needs_others):
        needs_first = is_gradient_used(ctx, 0)
    results = ctx.primitive.compute_vjp(inputs, gradients, (needs_first, *needs_others))
    return *[None] * start, *results


class _EagerFunction(torch.autograd.Function):
    """A primitive outside all transforms, where forward-mode AD has only one level."""

    @staticmethod
    def forward(ctx: Any, primitive: Primitive, *inputs: Any) -> Tensors:
        _save_inputs(ctx, primitive, inputs)
        ctx.save_for_forward(*inputs)
        return tuple(primitive.run(*inputs))

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensors:
        return tuple(ctx.primitive.compute_jvp(ctx.saved_tensors, tangents[1:]))

    backward = staticmethod(_backpropagate)


class _LevelFunction(SingleLevelFunction):  # type: ignore[misc]
    """Records outputs that the outer levels have computed in the graph of one `grad` level."""

    @staticmethod
    def forward(ctx: Any, primitive: Primitive, outputs: Tensors, *inputs: Any) -> Tensors:
        _save_inputs(ctx, primitive, inputs)
        return tuple(outputs)

    backward = staticmethod(_backpropagate)


class _PublicFunction(torch.autograd.Function):
    """A primitive under reverse-mode AD and `vmap`, through PyTorch's public interface."""

    @staticmethod
    def forward(primitive: Primitive, *inputs: Any) -> Tensors:
        return tuple(primitive.run(*inputs))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _save_inputs(ctx, inputs[0], inputs[1:])

    @staticmethod
    def vmap(info: Any, dims: Any, primitive: Primitive, *inputs: Any) -> tuple[Tensors, int]:
        return tuple(_map_along_dims(primitive, inputs, dims[1:])), 0

    backward = staticmethod(_backpropagate)


_apply_eager_function: Callable[..., Tensors] = _EagerFunction.apply
_apply_level_function: Callable[..., Tensors] = _LevelFunction.apply
_apply_public_function: Callable[..., Tensors] = _PublicFunction.apply


def _restrict(
    function: Callable[..., Tensors],
    inputs: Tensors,
    is_variable: Sequence[bool],
    is_output: Sequence[bool] | None = None,
) -> tuple[Callable[..., dict[int, Tensor]], dict[int, Tensor]]:
    """Return `function` of only its variable inputs, and those inputs, in the form of `torch.func`.

    The inputs and the outputs become dictionaries by index, which omit each None.
    """

    def evaluate(variables: dict[int, Tensor]) -> dict[int, Tensor]:
        outputs = function(*[variables.get(index, tensor) for index, tensor in enumerate(inputs)])
        return _select_entries(outputs, is_output)

    return evaluate, _select_entries(inputs, is_variable)


def _select_entries(tensors: Tensors, mask: Sequence[bool] | None = None) -> dict[int, Tensor]:
    return {
        index: tensor
        for index, tensor in enumerate(tensors)
        if tensor is not None and (mask is None or mask[index])
    }


def compute_reference_vjp(
    function: Callable[..., Tensors],
    inputs: Tensors,
    gradients: Tensors,
    needs_gradient: Sequence[bool],
) -> Tensors:
    """Do what `Primitive.compute_vjp` does, for a `function` in PyTorch operations."""
    has_gradient = [gradient is not None for gradient in gradients]
    evaluate, variables = _restrict(function, inputs, needs_gradient, has_gradient)
    (results,) = torch.func.vjp(evaluate, variables)[1](_select_entries(gradients))
    return [results.get(index) for index in range(len(inputs))]


def compute_reference_jvp(
    function: Callable[..., Tensors], inputs: Tensors, tangents: Tensors, output_count: int
) -> Tensors:
    """Do what `Primitive.compute_jvp` does, for a `function` in PyTorch operations.

    It transposes the VJP, because `torch.func.jvp` cannot run inside `forward_ad.dual_level`.
    """
    has_tangent = [tangent is not None for tangent in tangents]
    outputs, compute_vjp = torch.func.vjp(*_restrict(function, inputs, has_tangent))[:2]
    zeros = {index: torch.zeros_like(output) for index, output in outputs.items()}
    (results,) = torch.func.vjp(compute_vjp, zeros)[1]((_select_entries(tangents),))
    return [results.get(index) for index in range(output_count)]
