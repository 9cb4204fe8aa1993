"""A device named "strict", which computes on the CPU but refuses what CUDA refuses.

Importing this module makes it the accelerator of the process, irreversibly.
"""

import torch
from torch import Tensor
from torch.utils import backend_registration

aten = torch.ops.aten
_CPU = torch.device("cpu")
_GENERATOR = torch.Generator()
_COPIES = {aten.copy_, aten._to_copy}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_FILLS = {
    aten.fill,
    aten.fill_,
    aten.masked_fill,
    aten.masked_fill_,
    aten.index_fill,
    aten.index_fill_,
}
_TAKE_SCALARS = _INDEXING | _FILLS | {aten.floor_divide, aten.rsub}
_FLOATING_ONLY = {
    aten.mm,
    aten.bmm,
    aten.mv,
    aten.dot,
    aten.addmm,
    aten.addmv,
    aten.baddbmm,
    aten.convolution,
}


class _StrictDeviceModule(backend_registration._DummyBackendModule):
    """What `torch.cuda` is to CUDA."""

    def synchronize(self, device=None):
        pass

    def get_amp_supported_dtype(self):
        return [torch.bfloat16]

    def get_rng_state(self, device=None):
        return _GENERATOR.get_state()

    def set_rng_state(self, state, device=None):
        _GENERATOR.set_state(state)

    manual_seed = _GENERATOR.manual_seed
    manual_seed_all = _GENERATOR.manual_seed


backend_registration._setup_privateuseone_for_python_backend("strict", _StrictDeviceModule())
# As on CUDA, a parameter stays the same object when its module moves.
torch.__future__.set_swap_module_params_on_conversion(True)
DEVICE = torch.device("strict", 0)


class StrictTensor(Tensor):
    """A tensor on the strict device, whose values are in the CPU tensor `host`."""

    def __new__(cls, host):
        tensor = Tensor._make_wrapper_subclass(
            cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=DEVICE
        )
        torch._C._set_conj(tensor, host.is_conj())
        torch._C._set_neg(tensor, host.is_neg())
        tensor.host = host
        return tensor

    def _replace_data(self, other):
        Tensor.data.__set__(self, other)
        self.host = other.host

    data = property(Tensor.detach, _replace_data)

    def tolist(self):
        return self.host.tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("can't convert a strict tensor to numpy: use Tensor.cpu() first")
        return self.detach().cpu().numpy(force=True)

    def __repr__(self):
        return f"Strict({self.host})"

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments=(), options=None):
        return _run_operation(operation, *arguments, **options or {})


def _map_nested(function, value):
    return (
        type(value)([_map_nested(function, v) for v in value])
        if isinstance(value, list | tuple)
        else function(value)
    )


def _get_layout(tensor):
    strides = zip(tensor.stride(), tensor.shape, strict=True)
    return tensor.dtype, *(stride for stride, size in strides if size > 1)


def _check_operation(operation, arguments, inputs):
    kind = operation.overloadpacket
    first = arguments[0] if arguments else None
    if any(isinstance(value, torch.Generator) for value in inputs):
        raise RuntimeError(f"{operation} expected a strict generator, but found a CPU one")
    if kind in _FLOATING_ONLY and not (first.is_floating_point() or first.is_complex()):
        raise RuntimeError(f"{operation} is not implemented for {first.dtype}")
    if kind is aten._fused_adam_:
        for tensors in zip(*arguments[:4], strict=True):
            if len(set(map(_get_layout, tensors))) > 1:
                raise RuntimeError(
                    f"{operation} needs one dtype and layout for a parameter and its statistics"
                )
    cpu_tensors = (
        []
        if kind in _COPIES
        else [value for value in inputs if isinstance(value, Tensor) and value.is_cpu]
    )
    if kind in _INDEXING and not first.is_cpu:
        cpu_tensors = [
            cpu_tensor
            for cpu_tensor in cpu_tensors
            if not any(cpu_tensor is index for index in arguments[1])
        ]
    if (kind in _TAKE_SCALARS or torch.Tag.pointwise in operation.tags) and not (
        operation._schema.is_mutable and first.is_cpu
    ):
        cpu_tensors = [cpu_tensor for cpu_tensor in cpu_tensors if cpu_tensor.ndim]
    if cpu_tensors:
        raise RuntimeError(
            f"{operation} expected all tensors to be on the same device, but found strict and cpu"
        )


def _run_operation(operation, *arguments, **options):
    inputs = []
    target = options.get("device") or DEVICE

    def unwrap(value):
        inputs.append(value)
        return (
            value.host
            if isinstance(value, StrictTensor)
            else _CPU
            if isinstance(value, torch.device)
            else value
        )

    host_arguments = _map_nested(unwrap, arguments)
    host_options = {name: _map_nested(unwrap, value) for name, value in options.items()}
    _check_operation(operation, arguments, inputs)
    if torch.Tag.nondeterministic_seeded in operation.tags:
        with torch.random.fork_rng([]):
            torch.set_rng_state(_GENERATOR.get_state())
            results = operation(*host_arguments, **host_options)
            _GENERATOR.set_state(torch.get_rng_state())
    else:
        results = operation(*host_arguments, **host_options)

    def wrap(result):
        if not isinstance(result, Tensor) or target == _CPU:
            return result
        for value in inputs if operation._schema.is_mutable else ():
            if result is getattr(value, "host", value):
                if (value.shape, value.stride()) != (result.shape, result.stride()):
                    value._replace_data(StrictTensor(result))
                return value
        return StrictTensor(result)

    return _map_nested(wrap, results)


# Operations that take no tensor, or hide its class, come here by their device.
_LIBRARIES = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_LIBRARIES[0].fallback(_run_operation, "PrivateUse1")
_LIBRARIES[1].impl(
    "_copy_from",
    lambda source, target, _=False: _run_operation(aten.copy_.default, target, source),
    "PrivateUse1",
)
