"""Helpers that emit LLVM vector instructions.

An operand is handled as a list of *parts*: its real vector, then its imaginary vector if it is
complex.
"""

from typing import Any

from llvmlite import ir

from lightloom.backends.cpu.simd.language import INT32, VectorType


def emit_shuffle(builder: Any, left: Any, right: Any, indices: list[int]) -> Any:
    """Select the lanes `indices` from the concatenation of `left` and `right`."""
    mask = ir.Constant(ir.VectorType(INT32, len(indices)), indices)
    return builder.shuffle_vector(left, right, mask)


def emit_broadcast(builder: Any, scalar: Any, lane_count: int) -> Any:
    """Copy `scalar` to every lane."""
    empty = ir.Constant(ir.VectorType(scalar.type, lane_count), None)
    vector = builder.insert_element(empty, scalar, INT32(0))
    return emit_shuffle(builder, vector, vector, [0] * lane_count)


def emit_llvm_intrinsic(builder: Any, name: str, *vectors: Any) -> Any:
    """Call the elementwise intrinsic `llvm.<name>`, whose operands and result have one type."""
    vector_type = vectors[0].type
    function = builder.module.declare_intrinsic(
        f"llvm.{name}.v{vector_type.count}{vector_type.element.intrinsic_name}",
        fnty=ir.FunctionType(vector_type, [vector_type] * len(vectors)),
    )
    return builder.call(function, vectors)


def split_parts(
    context: Any, builder: Any, value: Any, value_type: Any, result_type: VectorType
) -> list[Any]:
    """Return the parts of `value`. A scalar is broadcast in the precision of `result_type`."""
    if not isinstance(value_type, VectorType):
        scalar = context.cast(builder, value, value_type, result_type.scalar)
        return [emit_broadcast(builder, scalar, result_type.lane_count)]
    if value_type.is_complex:
        return [builder.extract_value(value, 0), builder.extract_value(value, 1)]
    return [value]


def join_parts(builder: Any, parts: list[Any]) -> Any:
    """Return the real or complex vector that has these parts."""
    if len(parts) == 1:
        return parts[0]
    pair = ir.Constant(ir.ArrayType(parts[0].type, 2), ir.Undefined)
    return builder.insert_value(builder.insert_value(pair, parts[0], 0), parts[1], 1)


def emit_product(
    builder: Any, left: list[Any], right: list[Any], addend: list[Any] | None = None
) -> list[Any]:
    """Compute the parts of `left * right + addend` with fused multiply-adds."""
    sums = dict(enumerate(addend or []))
    for left_index, left_part in enumerate(left):
        for right_index, right_part in enumerate(right):
            # The product of two imaginary parts is real and negated.
            factor = builder.fneg(left_part) if left_index and right_index else left_part
            index = left_index ^ right_index
            if index in sums:
                sums[index] = emit_llvm_intrinsic(
                    builder, "fmuladd", factor, right_part, sums[index]
                )
            else:
                sums[index] = builder.fmul(factor, right_part)
    return list(sums.values())
