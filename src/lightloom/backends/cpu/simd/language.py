"""The types that kernels are written in: SIMD vectors, raw pointers and read-only records.

The protocol classes exist for annotations. `to_numba_type` converts an annotation to the Numba type
of one precision, so one source serves float32 and float64. Raw pointers avoid reference counting
and array headers, which cost time in loops, in calls and in compilation.
"""

import inspect
import operator
import os
from collections.abc import Callable
from functools import cache
from typing import Any, Protocol, Self, get_args, get_origin, get_type_hints

from llvmlite import binding, ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

from lightloom.backends.cpu.simd.numba_compat import AttributeRegistry

INT32 = ir.IntType(32)
INT64 = ir.IntType(64)

# `(context, builder, signature, values)` to the LLVM value of a call.
type Emitter = Callable[[Any, Any, Any, Any], Any]


def _select_vector_bytes() -> int:
    """Return the vector width: `LIGHTLOOM_VECTOR_BYTES`, or else 64 with AVX-512 and 32 without."""
    if requested := os.environ.get("LIGHTLOOM_VECTOR_BYTES"):
        if requested not in ("16", "32", "64"):
            raise ValueError(f"LIGHTLOOM_VECTOR_BYTES must be 16, 32 or 64, got {requested!r}")
        return int(requested)
    try:
        return 64 if binding.get_host_cpu_features().get("avx512f") else 32
    except RuntimeError:  # LLVM cannot detect the features on this platform.
        return 32


VECTOR_BYTES = _select_vector_bytes()
COMPLEX_VECTOR_BYTES = 2 * VECTOR_BYTES
VECTORS_PER_CACHE_LINE = 64 // VECTOR_BYTES


class Real(Protocol):
    """One real number in each lane."""

    def __add__(self, other: "Real | float") -> "Real": ...
    def __sub__(self, other: "Real | float") -> "Real": ...
    def __mul__(self, other: "Real | float") -> "Real": ...
    def __truediv__(self, other: "Real | float") -> "Real": ...


class Complex(Protocol):
    """One complex number in each lane: a vector of real parts, then one of imaginary parts."""

    real: Real
    imag: Real

    def __add__(self, other: "Complex") -> "Complex": ...
    def __sub__(self, other: "Complex") -> "Complex": ...
    def __mul__(self, other: "Complex | Real | float") -> "Complex": ...


class Pointer[T](Protocol):
    """An address. `Pointer[float]` points to scalars of the kernel's precision."""

    def __getitem__(self, index: int) -> T: ...
    def __setitem__(self, index: int, value: T) -> None: ...
    def __add__(self, count: int) -> "Pointer[T]": ...


class Record(Protocol):
    """The address of a C struct of 8-byte fields, which subclasses declare by annotations.

    Indexing treats the address as the start of an array of such structs.
    """

    def __getitem__(self, index: int) -> Self: ...


class Index(int):
    """An unsigned 32-bit entry of an index table, which halves the table's cache footprint."""


class VectorType(types.Type):  # type: ignore[misc]
    """The Numba type of `Real` and `Complex`. Above `order` 0, it holds hyper-dual numbers."""

    def __init__(self, scalar: Any, is_complex: bool, order: int = 0) -> None:
        self.order = order
        self.scalar = scalar
        self.is_complex = is_complex
        self.lane_count = VECTOR_BYTES * 8 // scalar.bitwidth
        prefix = "Complex" if is_complex else "Real"
        super().__init__(f"{prefix}{scalar.bitwidth}x{self.lane_count}_order{order}")

    @property
    def llvm_type(self) -> Any:
        """The LLVM type of one real vector."""
        element = ir.FloatType() if self.scalar.bitwidth == 32 else ir.DoubleType()
        return ir.VectorType(element, self.lane_count)


class PointerType(types.Type):  # type: ignore[misc]
    """The Numba type of `Pointer`. `order` is that of the vectors that it can be cast to."""

    def __init__(self, element: Any, order: int) -> None:
        self.element = element
        self.order = order
        super().__init__(f"Pointer{order}_{element}")


class RecordType(types.Type):  # type: ignore[misc]
    """The Numba type of a subclass of `Record`, in one precision. Its fields have order 0."""

    def __init__(self, record_class: type, scalar: Any) -> None:
        annotations = get_type_hints(record_class)
        self.fields = {name: to_numba_type(hint, scalar) for name, hint in annotations.items()}
        _RECORD_FIELDS.declare_names(self.fields)
        super().__init__(f"{record_class.__module__}.{record_class.__name__}{scalar.bitwidth}")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector_type: VectorType) -> None:
        part = vector_type.llvm_type
        llvm_type = ir.ArrayType(part, 2) if vector_type.is_complex else part
        super().__init__(manager, vector_type, llvm_type)


@register_model(PointerType)
@register_model(RecordType)
class _AddressModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, address_type: Any) -> None:
        element = INT64
        if isinstance(address_type, PointerType):
            element = manager.lookup(address_type.element).get_value_type()
        super().__init__(manager, address_type, element.as_pointer())


@cache
def to_numba_type(annotation: Any, scalar: Any, order: int = 0) -> Any:
    """Convert an annotation to its Numba type in kernels of precision `scalar` and of `order`."""
    if get_origin(annotation) is Pointer:
        (element,) = get_args(annotation)
        element_type = scalar if element is float else to_numba_type(element, scalar, order)
        return PointerType(element_type, 0 if isinstance(element_type, types.Integer) else order)
    if annotation in (Real, Complex):
        return VectorType(scalar, annotation is Complex, order)
    number_types = {Index: types.uint32, int: types.int64, float: types.float64}
    return number_types.get(annotation) or RecordType(annotation, scalar)


# Numba packs `*arguments` into a tuple, but passes optional parameters one by one.
_VARIADIC_SIGNATURE = inspect.Signature(
    [
        inspect.Parameter(f"argument_{index}", inspect.Parameter.POSITIONAL_ONLY, default=None)
        for index in range(16)
    ]
)


def define_function(
    function: Any, infer_type: Callable[..., Any], emit: Emitter, *patterns: tuple[Any, ...]
) -> None:
    """Make `function` callable from kernels.

    Args:
        function: The Python callable or operator that kernels name.
        infer_type: Maps the Numba types of the arguments to the type of the result.
        emit: Generates the LLVM code of a call.
        *patterns: The accepted tuples of argument type classes. Without any, all are accepted.
    """

    def infer_signature(*arguments: Any) -> Any:
        argument_types = [types.unliteral(argument) for argument in arguments]
        if patterns and not any(all(map(isinstance, argument_types, p)) for p in patterns):
            return None
        return infer_type(*argument_types)(*argument_types)

    infer_signature.__signature__ = _VARIADIC_SIGNATURE  # type: ignore[attr-defined]
    type_callable(function)(lambda context: infer_signature)
    for pattern in patterns or [(types.VarArg(types.Any),)]:
        lower_builtin(function, *pattern)(emit)


def define_intrinsic(infer_type: Callable[..., Any]) -> Callable[[Emitter], Callable[..., Any]]:
    """Return a decorator that makes an emitter callable from kernels under its own name.

    Args:
        infer_type: Maps the Numba types of the arguments to the type of the result.
    """

    def register(emit: Emitter) -> Callable[..., Any]:
        define_function(emit, infer_type, emit)
        return emit

    return register


def _emit_offset(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    address_type = signature.args[0]
    count = context.cast(builder, values[1], signature.args[1], types.int64)
    if isinstance(address_type, RecordType):
        count = builder.mul(count, INT64(len(address_type.fields)))
    return builder.gep(values[0], [count], inbounds=True)


def _emit_load(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    value = builder.load(_emit_offset(context, builder, signature, values), align=4)
    return context.cast(builder, value, signature.args[0].element, signature.return_type)


def _emit_store(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    value = context.cast(builder, values[2], signature.args[2], signature.args[0].element)
    builder.store(value, _emit_offset(context, builder, signature, values), align=4)
    return context.get_dummy_value()


def _emit_field_load(
    context: Any, builder: Any, record_type: RecordType, address: Any, name: str
) -> Any:
    field = builder.gep(address, [INT64(list(record_type.fields).index(name))], inbounds=True)
    field_type = context.get_value_type(record_type.fields[name])
    value = builder.load(builder.bitcast(field, field_type.as_pointer()))
    # Fields are constant during a launch, so LLVM may hoist the load out of loops that store.
    value.set_metadata("invariant.load", builder.module.add_metadata([]))
    return value


def _infer_address_type(address_type: Any, index_type: Any) -> Any:
    return address_type


def _infer_element_type(pointer_type: PointerType, index_type: Any) -> Any:
    return types.int64 if pointer_type.element == types.uint32 else pointer_type.element


@define_intrinsic(_infer_element_type)
def load_invariant(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """`load_invariant(pointer, index)` is `pointer[index]`, which the kernel must not modify.

    LLVM may then keep the value in a register across stores.
    """
    value = builder.load(_emit_offset(context, builder, signature, values), align=4)
    value.set_metadata("invariant.load", builder.module.add_metadata([]))
    return context.cast(builder, value, signature.args[0].element, signature.return_type)


@define_intrinsic(lambda value: types.int64)
def make_opaque(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """`make_opaque(integer)` is its argument, behind an empty assembly statement.

    LLVM does not unroll a loop whose counter is opaque. Unrolling only slows a loop that mostly
    runs a few times, and its compilation.
    """
    return builder.asm(ir.FunctionType(INT64, [INT64]), "", "=r,0", values, side_effect=False)


_INDEXED_POINTER = (PointerType, types.Integer)
define_function(operator.add, _infer_address_type, _emit_offset, _INDEXED_POINTER)
define_function(operator.iadd, _infer_address_type, _emit_offset, _INDEXED_POINTER)
define_function(operator.getitem, _infer_address_type, _emit_offset, (RecordType, types.Integer))
define_function(operator.getitem, _infer_element_type, _emit_load, _INDEXED_POINTER)
define_function(
    operator.setitem, lambda *_: types.none, _emit_store, (*_INDEXED_POINTER, types.Type)
)
_RECORD_FIELDS = AttributeRegistry(
    RecordType, lambda record_type, name: record_type.fields.get(name), _emit_field_load
)
