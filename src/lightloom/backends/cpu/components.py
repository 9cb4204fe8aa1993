"""Moving hyper-dual features between the lanes of vectors and one tensor for each component.

`simd.dual` describes the lanes.
"""

from lightloom.backends.cpu.simd.kernel import CpuKernel
from lightloom.backends.cpu.simd.language import Pointer, Real, Record
from lightloom.backends.cpu.simd.vectors import as_scalars, count_lanes


class ComponentTensor(Record):
    """The (batch, feature count) tensor of one component."""

    is_present: int  # Otherwise the component is zero, or its gradient is not needed.
    values: Pointer[float]


@CpuKernel
def read_components(
    vectors: Pointer[Real], count: int, tensors: ComponentTensor, rows: Pointer[int], order: int
) -> None:
    """Set each lane of `count` vectors from the selected row of its component's tensor."""
    lane_count = count_lanes(vectors)
    for lane in range(lane_count):
        tensor = tensors[lane & ((1 << order) - 1)]
        row = tensor.values + rows[lane] * count
        for index in range(count):
            as_scalars(vectors + index)[lane] = row[index] if tensor.is_present else 0


@CpuKernel
def write_component_gradients(
    vectors: Pointer[Real], count: int, tensors: ComponentTensor, rows: Pointer[int], order: int
) -> None:
    """Write the gradient of each component S, which is component ¬S of the hyper-dual gradient.

    Padding lanes repeat the last row, so the lowest lane is written last.
    """
    for lane in range(count_lanes(vectors) - 1, -1, -1):
        tensor = tensors[~lane & ((1 << order) - 1)]
        if tensor.is_present:
            row = tensor.values + rows[lane] * count
            for index in range(count):
                row[index] = as_scalars(vectors + index)[lane]
