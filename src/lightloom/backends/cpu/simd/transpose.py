"""In-register transposes of square matrices whose rows are vectors.

Each intrinsic is called as `transpose(source, rows, stride, target, rows, stride)`. Row i of either
side starts at `rows[i] * stride`, or at `i * stride` if `rows` is `CONSECUTIVE_ROWS`. If two target
rows have the same address, the first one is stored last.

`transpose` and `transpose_add` have one row for each lane. `transpose_blocks` and
`transpose_add_blocks` have `BLOCK_ROW_COUNT` rows, whose entries are blocks of adjacent lanes. The
`add` variants accumulate into the target.

Between a tensor and hyper-dual vectors, only the rows of the primals are read, and only those of
the last components are written.
"""

from collections.abc import Callable
from typing import Any

from numba import types

from lightloom.backends.cpu.simd.codegen import emit_shuffle
from lightloom.backends.cpu.simd.dual import get_order
from lightloom.backends.cpu.simd.language import INT64, VectorType, define_intrinsic

CONSECUTIVE_ROWS = 0
BLOCK_ROW_COUNT = 4


def _emit_interleave(builder: Any, rows: list[Any], group_size: int) -> list[Any]:
    """Emit one perfect shuffle of each `group_size` rows, within groups of that many lanes."""
    lane_count = len(rows)
    interleaved = []
    for index in range(lane_count):
        position = index % group_size
        first_row = index - position + position // 2
        start = position % 2 * group_size // 2
        indices = [
            lane - lane % group_size + start + lane % group_size // 2 + lane % 2 * lane_count
            for lane in range(lane_count)
        ]
        second_row = first_row + group_size // 2
        interleaved.append(emit_shuffle(builder, rows[first_row], rows[second_row], indices))
    return interleaved


def _emit_transpose(builder: Any, rows: list[Any], group_size: int) -> list[Any]:
    """Transpose within 128-bit groups of lanes, where shuffles are cheap, then across groups."""
    lane_count = rows[0].type.count
    lanes = range(lane_count)
    block_size = lane_count // len(rows)
    span = block_size
    if block_size == 1:
        for _ in range(group_size.bit_length() - 1):
            rows = _emit_interleave(builder, rows, group_size)
        span = group_size
    while span < lane_count:
        lower = [lane + lane_count - span if lane & span else lane for lane in lanes]
        upper = [lane + lane_count if lane & span else lane + span for lane in lanes]
        bit = span // block_size
        rows = [
            emit_shuffle(builder, rows[row & ~bit], rows[row | bit], upper if row & bit else lower)
            for row in range(len(rows))
        ]
        span *= 2
    return rows


def _emit_row_addresses(
    builder: Any, vector_type: VectorType, row_count: int, base: Any, rows: Any, stride: Any
) -> list[Any]:
    indices = [INT64(row) for row in range(row_count)]
    if rows.type != INT64:  # A pointer to indices, not `CONSECUTIVE_ROWS`.
        indices = [builder.load(builder.gep(rows, [index])) for index in indices]
    addresses = [builder.gep(base, [builder.mul(index, stride)]) for index in indices]
    return [builder.bitcast(address, vector_type.llvm_type.as_pointer()) for address in addresses]


def _define_transpose(accumulate: bool, max_row_count: int = 64) -> Callable[..., Any]:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        elements = [pointer.element for pointer in signature.args[::3]]
        vector_type = next(element for element in elements if isinstance(element, VectorType))
        row_count = min(vector_type.lane_count, max_row_count)
        sources = _emit_row_addresses(builder, vector_type, row_count, *values[:3])
        targets = _emit_row_addresses(builder, vector_type, row_count, *values[3:])
        rows = [builder.load(source, align=4) for source in sources]
        read_step, write_step = (1 << (vector_type.order - get_order(side)) for side in elements)
        zero = vector_type.llvm_type(0.0)
        rows = [zero if index % read_step else row for index, row in enumerate(rows)]
        rows = _emit_transpose(builder, rows, 128 // vector_type.scalar.bitwidth)
        for row, target in list(zip(rows, targets, strict=True))[::-write_step]:
            value = builder.fadd(row, builder.load(target, align=4)) if accumulate else row
            builder.store(value, target, align=4)
        return context.get_dummy_value()

    return define_intrinsic(lambda *_: types.none)(emit)


transpose = _define_transpose(accumulate=False)
transpose_add = _define_transpose(accumulate=True)
transpose_blocks = _define_transpose(accumulate=False, max_row_count=BLOCK_ROW_COUNT)
transpose_add_blocks = _define_transpose(accumulate=True, max_row_count=BLOCK_ROW_COUNT)
