"""Every use of PyTorch's private or deprecated names.

Each is looked up once. If a release removes one, its fallback is right but slower.
"""

import contextlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_PROBE = torch.empty(0, device="cpu")
_HAS_DUAL_LEVEL = getattr(forward_ad, "_current_level", None) is not None


def _find(path: str) -> Any:
    """Return `torch.<path>`, or None if it does not exist."""
    value: Any = torch
    for name in path.split("."):
        value = getattr(value, name, None)
    return value


def _has_no_storage(tensor: Tensor) -> bool:
    try:
        return tensor.numel() > 0 and tensor.data_ptr() == 0
    except RuntimeError:
        return True


_are_transforms_active = _find("_C._are_functorch_transforms_active")

are_transforms_active: Callable[[], bool] = _are_transforms_active or (lambda: True)
"""Whether a `torch.func` transform may be running."""

is_legacy_batched: Callable[[Tensor], bool] = (
    _find("_C._functorch.is_legacy_batchedtensor") or _has_no_storage
)
"""Whether a gradient comes from `torch.autograd.grad(is_grads_batched=True)`."""

is_zero_tensor: Callable[[Tensor], bool] = _find("Tensor._is_zerotensor") or _has_no_storage
"""Whether a tensor is one of autograd's zeros, which have no storage."""

is_jit_tracing: Callable[[], bool] = (
    _find("_C._is_tracing") or _find("jit.is_tracing") or (lambda: False)
)
"""Whether `torch.jit.trace` is running, in the releases that have it."""

# What `primitives` needs to apply a function at one level of `torch.func` at a time.
_INTERPRETER_NAMES = {
    name: _find(f"_C._functorch.{path}")
    for name, path in {
        "peek": "peek_interpreter_stack",
        "get_level": "CInterpreter.level",
        "get_kind": "CInterpreter.key",
        "vmap_kind": "TransformType.Vmap",
        "grad_kind": "TransformType.Grad",
        "jvp_kind": "TransformType.Jvp",
        "as_grad": "CGradInterpreterPtr",
        "as_jvp": "CJvpInterpreterPtr",
        "was_grad_enabled": "CGradInterpreterPtr.prevGradMode",
        "was_forward_grad_enabled": "CJvpInterpreterPtr.prevFwdGradMode",
        "pop": "pop_dynamic_layer_stack",
        "push": "push_dynamic_layer_stack",
        "unwrap_batched": "_unwrap_batched",
        "wrap_batched": "_add_batch_dim",
        "unwrap_for_grad": "_unwrap_for_grad",
        "wrap_for_grad": "_wrap_for_grad",
        "unwrap_if_dead": "unwrap_if_dead",
        "allow_single_level_function": "set_single_level_autograd_function_allowed",
        "is_single_level_function_allowed": "get_single_level_autograd_function_allowed",
    }.items()
} | {
    "enter_legacy_vmap": _find("_C._vmapmode_increment_nesting"),
    "exit_legacy_vmap": _find("_C._vmapmode_decrement_nesting"),
    "unwrap_legacy_batched": _find("_remove_batch_dim"),
    "wrap_legacy_batched": _find("_add_batch_dim"),
    "get_dispatch_mode": _find("_C._get_dispatch_mode"),
    "proxy_mode_key": _find("_C._TorchDispatchModeKey.PROXY"),
    "set_forward_grad_enabled": _find("autograd.forward_ad._set_fwd_grad_enabled"),
    "SingleLevelFunction": _find("autograd.function._SingleLevelFunction"),
}

interpreters = SimpleNamespace(**_INTERPRETER_NAMES)
"""The stack of active transforms. Use it only if `HAS_INTERPRETER_API`."""

HAS_INTERPRETER_API = all(value is not None for value in _INTERPRETER_NAMES.values())
SingleLevelFunction: Any = interpreters.SingleLevelFunction or torch.autograd.Function


_will_execute_node = _find("_C._will_engine_execute_node") or (lambda node: True)


def is_gradient_used(ctx: Any, index: int) -> bool:
    """Return whether the running backward pass may use the gradient of tensor input `index`.

    Unlike `ctx.needs_input_grad`, this considers the `inputs` of `torch.autograd.grad`.
    """
    try:
        return bool(_will_execute_node(ctx.next_functions[index][0]))
    except RuntimeError:  # The tensor is a leaf among those `inputs`, or no pass is running.
        return True


def is_transformed(tensor: Tensor) -> bool:
    """Return whether a `torch.func` transform may hide the values of `tensor`."""
    if _are_transforms_active is None:
        return torch.func.debug_unwrap(tensor, recurse=False) is not tensor
    return are_transforms_active()


def is_forward_ad_active() -> bool:
    """Return whether a dual level is open.

    The tangents of the arguments do not tell: an inner transform hides those of an outer one.
    `unpack_dual` returns its argument itself only outside a dual level.
    """
    if _HAS_DUAL_LEVEL:
        return forward_ad._current_level >= 0
    return forward_ad.unpack_dual(_PROBE).primal is not _PROBE


def mark_constant_result(function: Callable[..., Any]) -> None:
    """Do what `torch.compiler.assume_constant_result` does, without importing the compiler.

    That import takes seconds. If the mark is ignored, `torch.compile` breaks its graph here.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]


def exclude_from_compilation[F: Callable[..., Any]](function: F) -> F:
    """Keep `torch.compile` from compiling the frames of `function` and of all that it calls.

    After a graph break, the compiler tries each frame that runs. Unlike `torch.compiler.disable`,
    this neither imports the compiler nor adds to the cost of a call.
    """
    frames = _find("_C._dynamo.eval_frame")
    with contextlib.suppress(AttributeError, TypeError):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def is_exporting() -> bool:
    """Return whether `torch.export` is tracing in its default, non-strict mode.

    Dynamo cannot trace the reference implementations, and in PyTorch 2.11 it reports
    `torch.compiler.is_exporting()` as true under `torch.compile` too.
    """
    return torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()
