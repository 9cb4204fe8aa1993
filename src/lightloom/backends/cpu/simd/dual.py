"""Hyper-dual arithmetic in SIMD vectors, with which the ordinary kernels compute derivatives.

A hyper-dual number of *order* k is Σ x[S]·ε^S over the subsets S of k generators ε₁…ε_k, each of
whose squares is zero. For any smooth f, the coefficient of ε₁⋯ε_k in f(x + v₁ε₁ + … + v_kε_k) is
the derivative Dᵏf(x)[v₁, …, v_k], without truncation error.

One number occupies 2ᵏ adjacent lanes, and its *component* x[S] is at the index whose set bits are
S. The first component is the *primal*. Vectors keep their size, so every plan serves every order.

A scalar, or a vector of order 0, is a constant. At the boundary of a kernel, a number that is read
from a tensor becomes a constant, and the last component is what is written or summed.
"""

from typing import Any

from lightloom.backends.cpu.simd.codegen import emit_product, emit_shuffle, split_parts
from lightloom.backends.cpu.simd.language import VectorType


def get_order(value_type: Any) -> int:
    """Return the order of a Numba type. That of a scalar is 0."""
    return int(getattr(value_type, "order", 0))


def _emit_gather(builder: Any, vector: Any, components: list[int | None]) -> Any:
    """Set component i of each number to its component `components[i]`, or to zero for None."""
    lane_count = vector.type.count
    indices = [
        lane_count if component is None else first_lane + component
        for first_lane in range(0, lane_count, len(components))
        for component in components
    ]
    if indices == list(range(lane_count)):
        return vector
    return emit_shuffle(builder, vector, vector.type(0.0), indices)


def emit_component(builder: Any, vector: Any, order: int, component: int) -> Any:
    """Copy one component of each number to all its lanes, which gives a vector of order 0."""
    return _emit_gather(builder, vector, [component] * (1 << order))


def emit_constant(builder: Any, vector: Any, order: int) -> Any:
    """Keep the primal of each number, and set its other components to zero."""
    return _emit_gather(builder, vector, [0] + [None] * ((1 << order) - 1))


def emit_infinitesimal(builder: Any, vector: Any, order: int) -> Any:
    """Set the primal of each number to zero."""
    return _emit_gather(builder, vector, [None, *range(1, 1 << order)])


def promote_parts(
    context: Any, builder: Any, value: Any, value_type: Any, result_type: VectorType
) -> list[Any]:
    """Return the parts of `value` in the precision and the order of `result_type`."""
    parts = split_parts(context, builder, value, value_type, result_type)
    if get_order(value_type) == result_type.order:
        return parts
    return [emit_constant(builder, part, result_type.order) for part in parts]


def emit_dual_product(
    builder: Any, order: int, left: list[Any], right: list[Any], addend: list[Any] | None = None
) -> list[Any]:
    """Compute the parts of `left * right + addend` as Σ_S left[S]·(ε^S·right)."""
    subsets = range(1 << order)
    for subset in subsets:
        sources = [target ^ subset if target & subset == subset else None for target in subsets]
        factor = [emit_component(builder, part, order, subset) for part in left]
        shifted = [_emit_gather(builder, part, sources) for part in right]
        addend = emit_product(builder, factor, shifted, addend)
    assert addend is not None
    return addend


def emit_power_series(
    builder: Any, order: int, infinitesimal: list[Any], coefficients: list[float]
) -> list[Any]:
    """Compute the parts of Σ_j coefficients[j]·infinitesimalʲ. Powers above `order` are zero."""
    vector_type = infinitesimal[0].type
    *lower, value = [[emit_constant(builder, vector_type(c), order)] for c in coefficients]
    for coefficient in reversed(lower):
        value = emit_dual_product(builder, order, value, infinitesimal, coefficient)
    return value
