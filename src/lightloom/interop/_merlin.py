"""`from_merlin`: replacing the MerLin modules of a model, and checking each replacement."""

import math
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from lightloom import _checks
from lightloom._devices import CPU, fork_seeded_rng
from lightloom.interop._merlin_layers import (
    convert_grouping,
    convert_kernel,
    convert_layer,
    get_parameters,
    get_quantum_layer,
    import_merlin,
    is_simple_layer,
)
from lightloom.interop._merlin_modules import ConvertedKernel, ConvertedLayer

_TOLERANCE = 1e-5
_MAX_FLOAT32_ERROR = 1e-3  # A smaller difference in float32 is measured again in float64.
_ROW_COUNT = 4
_MAX_COMPARED_AMPLITUDES = 256
_FOREIGN_PACKAGES = ("merlin", "perceval", "exqalibur")
_HOOK_REGISTRIES = (
    "_forward_hooks",
    "_forward_pre_hooks",
    "_backward_hooks",
    "_backward_pre_hooks",
)


def from_merlin(module: Module) -> Any:
    """Convert a MerLin layer or kernel, or a model that holds some, to Lightloom's kernels.

    The result is a copy with the same outputs, in the same order, and the same gradients. It keeps
    the weights with their ties and `requires_grad`, the dtype, the device and the training mode.
    Each replaced module is compared with MerLin on seeded random inputs, at its current weights
    and at random ones. `module` and the global random generators do not change.

    Args:
        module: A `QuantumLayer`, the result of `QuantumLayer.simple`, a `FidelityKernel`, a
            `LexGrouping` or `ModGrouping`, or any `torch.nn.Module` that holds some of these.

    Returns:
        The converted module. A layer that is alone or only inside `torch.nn.Sequential` becomes a
        `PhotonicLayer` if one can express it. Any other layer keeps MerLin's call signature and
        parameter names, and also has `variant`.

    Raises:
        TypeError: If `module` is not a `torch.nn.Module`.
        ValueError: If `module` holds nothing to convert, or if a part of it has no counterpart,
            such as a memristor, or differs from MerLin by more than 1e-5. The message names it.

    Example:
        >>> import merlin
        >>> original = merlin.QuantumLayer.simple(input_size=3)
        >>> layer = ll.from_merlin(original)
        >>> x = torch.rand(8, 3)
        >>> torch.allclose(layer(x), original(x), atol=1e-5)
        True
        >>> layer.variant(shots=1000)(x).shape
        torch.Size([8, 6])
    """
    if not isinstance(module, Module):
        raise TypeError(f"module must be a torch.nn.Module, got {_checks.get_type_name(module)}")
    import_merlin()
    visits: dict[int, _Visit] = {}
    _visit_modules(module, "module", True, visits)
    sources = [visit for visit in visits.values() if _is_from_merlin(visit.module)]
    if not sources:
        raise ValueError(
            "module must be or hold a MerLin QuantumLayer or FidelityKernel as a registered "
            f"submodule, got a {_checks.get_type_name(module)} with none"
        )
    owner_counts = Counter(
        id(parameter)
        for visit in visits.values()
        for _, parameter in visit.module.named_parameters(
            recurse=_is_from_merlin(visit.module), remove_duplicate=False
        )
    )

    # `deepcopy` substitutes the entries of `memo` wherever the model refers to their originals.
    memo: dict[int, Any] = {}
    with torch.inference_mode(False), fork_seeded_rng(0, CPU):
        for visit in sources:
            is_tied = any(owner_counts[id(item)] > 1 for item in visit.module.parameters())
            try:
                converted = _convert_module(visit.module, memo)
            except (ValueError, TypeError, RuntimeError, LookupError, AttributeError) as error:
                name = type(visit.module).__name__
                raise ValueError(f"cannot convert {visit.path}, a {name}: {error}") from error
            if isinstance(converted, ConvertedLayer) and visit.is_sequential and not is_tied:
                converted = converted.simplify()
            memo[id(visit.module)] = converted.train(visit.module.training)
        result = _copy_model(module, list(visits.values()), memo)
    _check_no_foreign_objects(result)
    return result


@dataclass
class _Visit:
    module: Module
    path: str
    is_sequential: bool  # Whether every ancestor is a `Sequential`, so no user code calls it.


class _DetachOnDeepCopy(TorchFunctionMode):
    """Lets `deepcopy` copy the non-leaf tensors that MerLin caches in each forward pass."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def _get_package(definition: type | MethodType) -> str:
    return str(definition.__module__).partition(".")[0]


def _is_from_merlin(module: Module) -> bool:
    return any(_get_package(base) == "merlin" for base in type(module).__mro__)


def _is_foreign(value: Any) -> bool:
    return _get_package(type(value)) in _FOREIGN_PACKAGES


def _visit_modules(
    module: Module, path: str, is_sequential: bool, visits: dict[int, _Visit]
) -> None:
    visit = visits.setdefault(id(module), _Visit(module, path, is_sequential))
    visit.is_sequential &= is_sequential
    if not _is_from_merlin(module):
        is_sequential &= type(module) is torch.nn.Sequential
        for name, child in module.named_children():
            _visit_modules(child, f"{path}.{name}", is_sequential, visits)


def _convert_module(module: Any, memo: dict[int, Any]) -> Module:
    """Convert one MerLin module. Its parameters are copied through `memo`, which keeps ties."""
    merlin = import_merlin()
    for part in module.modules():
        if "forward" in vars(part) or any(getattr(part, name) for name in _HOOK_REGISTRIES):
            raise ValueError("it has hooks or a patched forward: apply them after the conversion")
    if type(module) in (merlin.LexGrouping, merlin.ModGrouping):
        return convert_grouping(module)
    is_kernel = type(module) is merlin.FidelityKernel
    if not (is_kernel or type(module) is merlin.QuantumLayer or is_simple_layer(module)):
        raise ValueError(
            "only QuantumLayer, FidelityKernel, LexGrouping and ModGrouping are supported, "
            "without subclasses"
        )
    layer = get_quantum_layer(module)
    parameters = get_parameters(layer)
    device = torch.device(layer.device or CPU)

    # Calling a MerLin module changes its attributes, and the comparison changes the weights.
    with _DetachOnDeepCopy():
        reference = deepcopy(module)
    with CPU, torch.no_grad():
        if device != CPU:
            reference.cpu()
            reference.device = CPU  # A kernel does not update it.
        converted = convert_kernel(reference) if is_kernel else convert_layer(reference)
        _compare_modules(reference, converted)

    converted.to(device, layer.dtype)
    owner = converted._quantum_layer if isinstance(converted, ConvertedKernel) else converted
    for name, parameter in parameters.items():
        setattr(owner, name, deepcopy(parameter, memo))
    return converted


def _compare_modules(reference: Any, converted: ConvertedLayer | ConvertedKernel) -> None:
    """Raise `ValueError` unless the modules agree. Their shared parameters are overwritten."""
    shots = 0
    if isinstance(converted, ConvertedKernel):
        shots = converted.shots
        reference.shots = 0
        converted.shots = 0
    for description in ("its current weights", "random weights"):
        error = _measure_error(reference, converted)
        if _TOLERANCE < error < _MAX_FLOAT32_ERROR:
            reference.double()
            reference.dtype = torch.float64  # A kernel does not update it.
            error = _measure_error(reference, converted.double())
        if not error <= _TOLERANCE:
            raise ValueError(
                f"at {description}, the outputs differ from MerLin's by {error:.2g}, which "
                f"exceeds {_TOLERANCE:g}"
            )
        for parameter in reference.parameters():
            parameter.uniform_(-math.tau, math.tau)
    if isinstance(converted, ConvertedKernel):
        converted.shots = shots


def _measure_error(reference: Any, converted: ConvertedLayer | ConvertedKernel) -> float:
    errors = []
    for inputs in _generate_inputs(reference, converted):
        # Equal seeds give both modules the same phase errors.
        with fork_seeded_rng(1, CPU):
            try:
                expected = _collect_values(reference(*inputs))
            except (ValueError, RuntimeError, LookupError) as error:
                if inputs and inputs[0].is_complex():
                    continue  # MerLin rejects amplitude input under some readouts.
                raise ValueError(f"MerLin cannot evaluate it: {error}") from error
        with fork_seeded_rng(1, CPU):
            actual = _collect_values(converted(*inputs))
        if actual.shape != expected.shape:
            raise ValueError(
                f"the output is shaped {tuple(actual.shape)}, and MerLin's {tuple(expected.shape)}"
            )
        errors.append((actual - expected).abs().max())
    return float(torch.stack(errors).max())


def _collect_values(output: Any) -> Tensor:
    """Return a tensor, or the values of a partial measurement as one tensor."""
    if isinstance(output, Tensor):
        return output
    # The state of an impossible branch is arbitrary, so each is weighted by its probability.
    states = [branch.amplitudes.tensor * branch.probability[:, None] for branch in output.branches]
    return torch.cat([output.tensor, *states], 1)


def _generate_inputs(
    reference: Any, converted: ConvertedLayer | ConvertedKernel
) -> Iterator[tuple[Tensor, ...]]:
    dtype = get_quantum_layer(reference).dtype
    x = torch.randn(_ROW_COUNT, converted.input_size, dtype=dtype)
    if isinstance(converted, ConvertedKernel):
        yield (x,)
        yield x[:1], torch.randn_like(x[:2])
    elif converted.input_size:
        yield (x,)
        yield (x[0],)
    else:
        yield ()
        size = converted.count_amplitudes()
        if converted.accepts_amplitudes and size <= _MAX_COMPARED_AMPLITUDES:
            yield (torch.randn(_ROW_COUNT, size, dtype=dtype.to_complex()),)


def _copy_model(model: Module, visits: list[_Visit], memo: dict[int, Any]) -> Module:
    """Copy `model` without the attributes that are construction-time objects, such as builders."""
    omitted = [
        (visit, name, value)
        for visit in visits
        if not _is_from_merlin(visit.module)
        for name, value in vars(visit.module).items()
        if _is_foreign(value) and not isinstance(value, Module)
    ]
    memo.update({id(value): value for _, _, value in omitted})
    with _DetachOnDeepCopy():
        result = deepcopy(model, memo)
    for visit, name, _ in omitted:
        delattr(memo[id(visit.module)], name)
    if omitted:
        paths = ", ".join(f"{visit.path}.{name}" for visit, name, _ in omitted)
        warnings.warn(f"the copy omits these MerLin or Perceval objects: {paths}", stacklevel=3)
    return result


def _check_no_foreign_objects(model: Module) -> None:
    """Refuse a model that still reaches MerLin, for instance through a list or a closure."""
    pending: list[tuple[str, Any]] = [("module", model)]
    seen: dict[int, Any] = {}
    while pending:
        path, value = pending.pop()
        if id(value) in seen or _get_package(type(value)) == "lightloom":
            continue
        seen[id(value)] = value
        is_merlin_method = isinstance(value, MethodType) and _get_package(value) == "merlin"
        if _is_foreign(value) or is_merlin_method:
            raise ValueError(
                f"cannot convert {path}, a {_checks.get_type_name(value)} that is not a registered "
                "submodule: register it, for instance in a ModuleList, or delete the reference"
            )
        pending += [(path + suffix, item) for suffix, item in _get_references(value)]


def _get_references(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the objects that `value` holds, each with the expression that selects it."""
    if isinstance(value, dict):
        yield from ((f"[{key!r}]", item) for key, item in value.items())
    elif isinstance(value, list | tuple | set | frozenset):
        yield from ((f"[{index}]", item) for index, item in enumerate(value))
    elif isinstance(value, FunctionType):
        yield ".__closure__", value.__closure__
        yield ".__defaults__", value.__defaults__
    elif isinstance(value, CellType):
        with suppress(ValueError):  # The cell is empty.
            yield ".cell_contents", value.cell_contents
    elif isinstance(value, MethodType):
        yield ".__self__", value.__self__
    elif isinstance(value, partial):
        yield from ((f".{name}", getattr(value, name)) for name in ("func", "args", "keywords"))
    elif not isinstance(value, type | ModuleType):
        attributes = dict(getattr(value, "__dict__", {}))
        if isinstance(value, Module):
            attributes |= attributes.pop("_modules")
        yield from ((f".{name}", item) for name, item in attributes.items())
