"""Operators and intrinsics on SIMD vectors and on pointers to them.

They emit LLVM vector instructions, so kernels do not depend on auto-vectorisation. Each docstring
starts with the call as a kernel writes it. They also apply to the hyper-dual vectors of `dual`,
except those that infer their type with `_require_order_zero`.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types

from lightloom.backends.cpu.simd.codegen import (
    emit_broadcast,
    emit_llvm_intrinsic,
    emit_product,
    emit_shuffle,
    join_parts,
    split_parts,
)
from lightloom.backends.cpu.simd.dual import (
    emit_component,
    emit_constant,
    emit_dual_product,
    emit_infinitesimal,
    emit_power_series,
    get_order,
    promote_parts,
)
from lightloom.backends.cpu.simd.language import (
    INT32,
    INT64,
    Complex,
    Emitter,
    Pointer,
    PointerType,
    Real,
    VectorType,
    define_function,
    define_intrinsic,
    to_numba_type,
)
from lightloom.backends.cpu.simd.numba_compat import AttributeRegistry

_PI_REMAINDER = 1.2246467991473532e-16  # π minus its nearest float64.


def _infer_common_type(*operand_types: Any) -> VectorType:
    """Return the vector type of the highest order, which is complex if any operand is."""
    vector_types = [operand for operand in operand_types if isinstance(operand, VectorType)]
    is_complex = any(vector_type.is_complex for vector_type in vector_types)
    return VectorType(vector_types[0].scalar, is_complex, max(map(get_order, vector_types)))


def _infer_real_type(*operand_types: Any) -> VectorType:
    common_type = _infer_common_type(*operand_types)
    return VectorType(common_type.scalar, False, common_type.order)


def _infer_complex_type(*operand_types: Any) -> VectorType:
    common_type = _infer_common_type(*operand_types)
    return VectorType(common_type.scalar, True, common_type.order)


def _require_order_zero(infer_type: Callable[..., VectorType]) -> Callable[..., VectorType]:
    def infer_checked_type(*operand_types: Any) -> VectorType:
        if any(map(get_order, operand_types)):
            raise TypeError(f"this intrinsic takes no hyper-dual vectors, got {operand_types}")
        return infer_type(*operand_types)

    return infer_checked_type


def adapt_to_parts(compute: Callable[..., list[Any]]) -> Emitter:
    """Convert `compute(builder, *operands)`, whose operands and result are parts, to an emitter."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        operands = [
            promote_parts(context, builder, value, value_type, signature.return_type)
            for value, value_type in zip(values, signature.args, strict=True)
        ]
        return join_parts(builder, compute(builder, *operands))

    return emit


def _apply_to_each_part(instruction: str) -> Callable[..., list[Any]]:
    return lambda builder, *operands: [
        getattr(builder, instruction)(*parts) for parts in zip(*operands, strict=True)
    ]


def _emit_multiply_add(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """Multiply two operands, and add the third if there is one."""
    result_type = signature.return_type
    operands = list(zip(values, signature.args, strict=True))
    factors = [split_parts(context, builder, *operand, result_type) for operand in operands[:2]]
    orders = [get_order(factor_type) for factor_type in signature.args[:2]]
    if max(orders) < result_type.order:
        factors[0] = promote_parts(context, builder, *operands[0], result_type)
    addend = [promote_parts(context, builder, *operand, result_type) for operand in operands[2:]]
    # A constant factor scales each component, so its product is the elementwise one.
    return join_parts(builder, emit_dual_product(builder, min(orders), *factors, *addend))


def _emit_quotient(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """Divide real vectors, as a/(b + δ) = (a/b)·Σ (−δ/b)ʲ."""
    result_type = signature.return_type
    (dividend,) = promote_parts(context, builder, values[0], signature.args[0], result_type)
    (divisor,) = split_parts(context, builder, values[1], signature.args[1], result_type)
    order = get_order(signature.args[1])
    primal = emit_component(builder, divisor, order, 0)
    quotient = builder.fdiv(dividend, primal)
    if not order:
        return quotient
    ratio = builder.fdiv(emit_infinitesimal(builder, divisor, order), primal)
    series = emit_power_series(builder, order, [ratio], [(-1.0) ** j for j in range(order + 1)])
    return join_parts(builder, emit_dual_product(builder, order, [quotient], series))


def _define_operators(emit: Emitter, *operators: Any) -> None:
    patterns = [(VectorType, VectorType), (VectorType, types.Number)]
    for function in operators:
        define_function(function, _infer_common_type, emit, *patterns)


_define_operators(adapt_to_parts(_apply_to_each_part("fadd")), operator.add, operator.iadd)
_define_operators(adapt_to_parts(_apply_to_each_part("fsub")), operator.sub, operator.isub)
_define_operators(_emit_quotient, operator.truediv)
_define_operators(_emit_multiply_add, operator.mul, operator.imul)

_PART_NAMES = ("real", "imag")


def _infer_part_type(vector_type: VectorType, name: str) -> VectorType | None:
    return _infer_real_type(vector_type) if vector_type.is_complex and name in _PART_NAMES else None


def _emit_part(context: Any, builder: Any, vector_type: VectorType, value: Any, name: str) -> Any:
    return builder.extract_value(value, _PART_NAMES.index(name))


AttributeRegistry(VectorType, _infer_part_type, _emit_part).declare_names(_PART_NAMES)


@define_intrinsic(_infer_common_type)
def fma(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """`fma(a, b, c)` is a·b + c."""
    return _emit_multiply_add(context, builder, signature, values)


@define_intrinsic(_infer_common_type)
@adapt_to_parts
def conj(builder: Any, parts: list[Any]) -> list[Any]:
    """`conj(z)` is the complex conjugate."""
    return [parts[0], builder.fneg(parts[1])]


@define_intrinsic(_infer_common_type)
@adapt_to_parts
def multiply_by_i(builder: Any, parts: list[Any]) -> list[Any]:
    """`multiply_by_i(z)` is i·z."""
    return [builder.fneg(parts[1]), parts[0]]


@define_intrinsic(_infer_real_type)
def abs_squared(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """`abs_squared(z)` is |z|²."""
    (vector_type,) = signature.args
    real, imag = split_parts(context, builder, values[0], vector_type, vector_type)
    imag_squared = emit_dual_product(builder, vector_type.order, [imag], [imag])
    return emit_dual_product(builder, vector_type.order, [real], [real], imag_squared)[0]


@define_intrinsic(_require_order_zero(_infer_real_type))
@adapt_to_parts
def abs_sum(builder: Any, parts: list[Any]) -> list[Any]:
    """`abs_sum(z)` is |Re z| + |Im z|, which unlike |z|² keeps the exponent range of the type."""
    return [builder.fadd(*(emit_llvm_intrinsic(builder, "fabs", part) for part in parts))]


@define_intrinsic(_require_order_zero(_infer_real_type))
@adapt_to_parts
def sqrt(builder: Any, parts: list[Any]) -> list[Any]:
    """`sqrt(x)` is the square root of a real vector."""
    return [emit_llvm_intrinsic(builder, "sqrt", *parts)]


@define_intrinsic(_infer_complex_type)
@adapt_to_parts
def to_complex(builder: Any, real: list[Any], imag: list[Any]) -> list[Any]:
    """`to_complex(real, imag)` is real + i·imag."""
    return [*real, *imag]


@define_intrinsic(_require_order_zero(_infer_common_type))
@adapt_to_parts
def maximum(builder: Any, left: list[Any], right: list[Any]) -> list[Any]:
    """`maximum(a, b)` is a in the lanes where a > b, and b in the others."""
    return [builder.select(builder.fcmp_ordered(">", *left, *right), *left, *right)]


@define_intrinsic(_infer_real_type)
def compare_less_equal(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """`compare_less_equal(a, b)` is 1 in the lanes where a ≤ b, and 0 in the others."""
    llvm_type = signature.return_type.llvm_type
    mask = builder.select(builder.fcmp_ordered("<=", *values), llvm_type(1.0), llvm_type(0.0))
    return emit_constant(builder, mask, signature.return_type.order)


def _infer_broadcast_type(like: PointerType, *part_types: Any) -> VectorType:
    return VectorType(like.element.scalar, len(part_types) == 2, like.order)


@define_intrinsic(_infer_broadcast_type)
def broadcast(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """`broadcast(like, real[, imag])` has one number in every lane.

    The precision and the order are those of the vectors that `like` points to.
    """
    parts = [
        promote_parts(context, builder, value, value_type, signature.return_type)[0]
        for value, value_type in zip(values[1:], signature.args[1:], strict=True)
    ]
    return join_parts(builder, parts)


@define_intrinsic(lambda vector_type: vector_type.scalar)
def reduce_sum(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """`reduce_sum(vector)` is the pairwise sum of a real vector's lanes, or last components."""
    (vector,) = values
    component_count = 1 << signature.args[0].order
    while (half := vector.type.count // 2) >= component_count:
        lower = emit_shuffle(builder, vector, vector, list(range(half)))
        upper = emit_shuffle(builder, vector, vector, list(range(half, 2 * half)))
        vector = builder.fadd(lower, upper)
    return builder.extract_element(vector, INT32(component_count - 1))


@define_intrinsic(_infer_common_type)
def all_reduce_strided(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """`all_reduce_strided(vector, stride)` sums, in each lane i, all lanes j ≡ i modulo `stride`.

    `stride` must be a power of two.
    """
    vector, stride = values
    lane_count = vector.type.count
    distance = lane_count
    while distance := distance // 2:
        partners = [lane ^ distance for lane in range(lane_count)]
        summed = builder.fadd(vector, emit_shuffle(builder, vector, vector, partners))
        vector = builder.select(builder.icmp_signed("<=", stride, INT64(distance)), summed, vector)
    return vector


def _emit_taylor_series(builder: Any, square: Any, powers: range) -> Any:
    """Evaluate Σ (−1)^⌊p/2⌋·square^⌊p/2⌋ / p! over `powers` by Horner's rule."""
    *coefficients, value = [square.type((-1) ** (p // 2) / math.factorial(p)) for p in powers]
    for coefficient in reversed(coefficients):
        value = emit_llvm_intrinsic(builder, "fmuladd", value, square, coefficient)
    return value


def _emit_cis(builder: Any, vector_type: VectorType, angle: Any, scale: Any) -> list[Any]:
    """Compute the parts of exp(i·angle·scale) in each lane.

    The argument is reduced modulo π in float64, so large angles keep their accuracy. Taylor series
    give the cosine and the sine of the remainder.
    """
    is_float32 = vector_type.scalar.bitwidth == 32
    result_type = vector_type.llvm_type
    float64_type = ir.VectorType(ir.DoubleType(), vector_type.lane_count)

    angle = builder.fpext(angle, float64_type) if is_float32 else angle
    angle = builder.fmul(angle, emit_broadcast(builder, scale, vector_type.lane_count))
    quotient = emit_llvm_intrinsic(builder, "rint", builder.fmul(angle, float64_type(1 / math.pi)))
    for pi_part in (math.pi, _PI_REMAINDER):
        angle = emit_llvm_intrinsic(builder, "fmuladd", quotient, float64_type(-pi_part), angle)

    # `half_parity` is 0.5 for an odd quotient, which negates the result, and 0 for an even one.
    half_quotient = builder.fmul(quotient, float64_type(0.5))
    fraction = builder.fsub(half_quotient, emit_llvm_intrinsic(builder, "rint", half_quotient))
    half_parity = emit_llvm_intrinsic(builder, "fabs", fraction)
    if is_float32:
        half_parity = builder.fptrunc(half_parity, result_type)
        angle = builder.fptrunc(angle, result_type)
    sign = emit_llvm_intrinsic(builder, "fmuladd", half_parity, result_type(-4.0), result_type(1.0))

    # Above 1e16 a float64 does not resolve one period, and the remainder can exceed π/2. Replacing
    # it with zero keeps the gate unitary.
    magnitude = emit_llvm_intrinsic(builder, "fabs", angle)
    is_unresolved = builder.fcmp_ordered(">", magnitude, result_type(1.6))
    angle = builder.select(is_unresolved, result_type(0.0), angle)

    square = builder.fmul(angle, angle)
    degree = 14 if is_float32 else 22
    cosine = builder.fmul(_emit_taylor_series(builder, square, range(0, degree, 2)), sign)
    sine_ratio = _emit_taylor_series(builder, square, range(1, degree, 2))
    return [cosine, builder.fmul(sine_ratio, builder.fmul(angle, sign))]


@define_intrinsic(_infer_complex_type)
def cis(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """`cis(angle, scale)` is exp(i·angle·scale)."""
    angle, scale = values
    vector_type, scale_type = signature.args
    order = vector_type.order
    parts = _emit_cis(builder, vector_type, emit_component(builder, angle, order, 0), scale)
    if order:
        (factor,) = split_parts(context, builder, scale, scale_type, vector_type)
        offset = builder.fmul(emit_infinitesimal(builder, angle, order), factor)
        terms = [1j**power / math.factorial(power) for power in range(order + 1)]
        cosine = emit_power_series(builder, order, [offset], [term.real for term in terms])
        sine = emit_power_series(builder, order, [offset], [term.imag for term in terms])
        parts = emit_product(builder, parts, cosine + sine)
    return join_parts(builder, parts)


def _get_float_format(vector_type: VectorType) -> tuple[Any, int, int]:
    """Return the integer vector type of equal width, the mantissa bits and the exponent bias."""
    bit_count = vector_type.scalar.bitwidth
    integer_type = ir.VectorType(ir.IntType(bit_count), vector_type.lane_count)
    return (integer_type, 23, 127) if bit_count == 32 else (integer_type, 52, 1023)


def _emit_clamp(builder: Any, vector: Any, limit: int) -> Any:
    """Clamp each lane to [−limit, limit]."""
    for comparison, number in ((">", limit), ("<", -limit)):
        bound = vector.type(float(number))
        vector = builder.select(builder.fcmp_ordered(comparison, vector, bound), bound, vector)
    return vector


@define_intrinsic(_require_order_zero(_infer_common_type))
def floor_log2(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """`floor_log2(x)` is ⌊log₂ x⌋ for x ≥ 0, clamped so that 2 to ± that power is normal."""
    vector_type = signature.return_type
    integer_type, mantissa_bits, bias = _get_float_format(vector_type)
    biased = builder.lshr(builder.bitcast(values[0], integer_type), integer_type(mantissa_bits))
    int32_type = ir.VectorType(INT32, vector_type.lane_count)
    exponent = builder.trunc(builder.sub(biased, integer_type(bias)), int32_type)
    return _emit_clamp(builder, builder.sitofp(exponent, vector_type.llvm_type), bias - 1)


@define_intrinsic(_require_order_zero(_infer_common_type))
def ldexp(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """`ldexp(z, exponent)` is z·2**exponent for integer-valued exponents.

    The power is applied as two factors, because it can overflow where the product does not.
    """
    vector_type = signature.return_type
    integer_type, mantissa_bits, bias = _get_float_format(vector_type)
    int32_type = ir.VectorType(INT32, vector_type.lane_count)
    parts = split_parts(context, builder, values[0], signature.args[0], vector_type)
    remaining = values[1]
    for _ in range(2):
        exponent = _emit_clamp(builder, remaining, bias - 1)
        remaining = builder.fsub(remaining, exponent)
        integer = builder.sext(builder.fptosi(exponent, int32_type), integer_type)
        power = builder.shl(builder.add(integer, integer_type(bias)), integer_type(mantissa_bits))
        parts = emit_product(builder, parts, [builder.bitcast(power, vector_type.llvm_type)])
    return join_parts(builder, parts)


@define_intrinsic(lambda pointer: types.int64)
def count_lanes(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """`count_lanes(pointer)` is the lane count of the vectors it points to, as a constant."""
    return INT64(signature.args[0].element.lane_count)


@define_intrinsic(lambda pointer: types.int64)
def count_components(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """`count_components(pointer)` is the lane count of one number in those vectors: 2**order."""
    return INT64(1 << signature.args[0].order)


@define_intrinsic(lambda pointer: types.none)
def prefetch(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """`prefetch(pointer)` requests a cache line. The address need not be valid."""
    address = builder.bitcast(values[0], ir.IntType(8).as_pointer())
    function_type = ir.FunctionType(ir.VoidType(), [address.type, INT32, INT32, INT32])
    function = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=function_type)
    # The flags mean: for reading, into the L2 cache, as data.
    builder.call(function, [address, INT32(0), INT32(2), INT32(1)])
    return context.get_dummy_value()


@define_intrinsic(lambda like, count: like)
def allocate_local_vectors(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """`allocate_local_vectors(like, count)` points to vectors on the stack, like those of `like`.

    `count` must be a constant. If all indices are constants too, the vectors stay in registers.
    """
    return builder.alloca(context.get_value_type(signature.args[0].element), values[1])


def _define_pointer_cast(annotation: Any, scalar: Any = None) -> Callable[..., Any]:
    """Define a cast to `annotation` in the source's order, and by default in its precision."""

    def infer_type(pointer: PointerType) -> Any:
        source_scalar = getattr(pointer.element, "scalar", pointer.element)
        return to_numba_type(annotation, scalar or source_scalar, pointer.order)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(values[0], context.get_value_type(signature.return_type))

    return define_intrinsic(infer_type)(emit)


as_scalars = _define_pointer_cast(Pointer[float])
as_float32 = _define_pointer_cast(Pointer[float], types.float32)
as_integers = _define_pointer_cast(Pointer[int])
as_reals = _define_pointer_cast(Pointer[Real])
as_complex = _define_pointer_cast(Pointer[Complex])
