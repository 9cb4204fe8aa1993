"""The FLOPs and circuit evaluations of classifying one image.

PyTorch's `FlopCounterMode` would import the compiler, which takes longer than a short run.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightloom.backends.operation_counter import OperationCounter
from lightloom.challenge._training.classifier import Classifier
from lightloom.challenge._training.record import ImageCost

# The operands' keywords in PyTorch's functions, in positional order.
_KEYWORDS = (
    *("input", "query", "key"),
    *("mat1", "batch1", "mat"),
    *("mat2", "batch2", "vec", "other", "tensor", "weight"),
)


def _count_product(result: Tensor, left: Tensor, *_: Any) -> int:
    return result.numel() * left.shape[-1]


def _count_added_product(result: Tensor, _: Tensor, left: Tensor, *rest: Any) -> int:
    return _count_product(result, left)


def _count_summed_products(result: Tensor, _: Tensor, left: Tensor, *rest: Any) -> int:
    return len(left) * _count_product(result, left)


def _count_convolution(result: Tensor, _: Tensor, weight: Tensor, *rest: Any) -> int:
    return result.numel() * weight.shape[1:].numel()


def _count_transposed_convolution(_: Tensor, inputs: Tensor, weight: Tensor, *rest: Any) -> int:
    return inputs.numel() * weight.shape[1:].numel()


def _count_tensordot(result: Tensor, left: Tensor, right: Tensor, *_: Any) -> int:
    # The shapes are (m, k), (k, n) and (m, n), so the product of their sizes is (m·k·n)².
    return math.isqrt(left.numel() * right.numel() * result.numel())


def _count_attention(result: Tensor, query: Tensor, key: Tensor, *_: Any) -> int:
    return (query.numel() + result.numel()) * key.shape[-2]


def _count_einsum(_: Tensor, equation: str, *operands: Any) -> int:
    """Contract from left to right. A step that sums over no index is an elementwise product."""
    tensors = operands if isinstance(operands[0], Tensor) else operands[0]
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = list(map(_get_index_sizes, inputs.split(","), tensors))
    output_indices = {
        index
        for term in terms
        for index in term
        if isinstance(index, int) or (index in output if arrow else inputs.count(index) == 1)
    }
    count = 0
    current = terms[0]
    for position, term in enumerate(terms[1:], start=2):
        needed = output_indices.union(*terms[position:])
        contracted_sizes = [term[index] for index in (term.keys() & current.keys()) - needed]
        current = {index: size for index, size in (current | term).items() if index in needed}
        if contracted_sizes:
            count += math.prod(current.values()) * math.prod(contracted_sizes)
    return count


def _get_index_sizes(subscripts: str, tensor: Tensor) -> dict[str | int, int]:
    """Map each index that is not broadcast to its size. An ellipsis has the indices ..., -2, -1."""
    before, _, after = subscripts.partition("...")
    ellipsis = range(len(before) + len(after) - tensor.ndim, 0)
    indices: list[str | int] = [*before, *ellipsis, *after]
    return {index: size for index, size in zip(indices, tensor.shape, strict=True) if size != 1}


# Each counter takes the result and the arguments, and returns the number of multiply-adds.
_FUNCTION_NAMES: dict[Callable[..., int], Sequence[str]] = {
    _count_product: ("linear", "matmul", "__matmul__", "linalg_matmul", "mm", "bmm", "mv", "dot"),
    _count_added_product: ("addmm", "addmm_", "baddbmm", "baddbmm_", "addmv", "addmv_"),
    _count_summed_products: ("addbmm", "addbmm_"),
    _count_convolution: ("conv1d", "conv2d", "conv3d"),
    _count_transposed_convolution: ("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
    _count_tensordot: ("tensordot",),
    _count_attention: ("scaled_dot_product_attention",),
    _count_einsum: ("einsum",),
}
_COUNTERS = {name: counter for counter, names in _FUNCTION_NAMES.items() for name in names}


class _ProductCounter(TorchFunctionMode):
    """Count the real multiply-adds of matrix products and convolutions.

    Those inside a circuit evaluation are added to `simulation_counter`.
    """

    def __init__(self, simulation_counter: OperationCounter) -> None:
        super().__init__()
        self.simulation_counter = simulation_counter
        self.classical_count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if counter := _COUNTERS.get(getattr(func, "__name__", "")):
            keyword_operands = [kwargs[keyword] for keyword in _KEYWORDS if keyword in kwargs]
            count = counter(result, *args, *keyword_operands) * (4 if result.is_complex() else 1)
            if self.simulation_counter.evaluating:
                self.simulation_counter.multiplications += count
            else:
                self.classical_count += count
        return result


@torch.no_grad()
def measure_image_cost(model: Classifier, image: Tensor) -> ImageCost:
    """Measure one image's marginal cost, without per-batch costs such as generated weights."""
    smaller = _measure_batch_cost(model, image.expand(8, -1, -1))
    larger = _measure_batch_cost(model, image.expand(9, -1, -1))
    return ImageCost(**{name: larger[name] - smaller[name] for name in larger})


def _measure_batch_cost(model: Classifier, images: Tensor) -> dict[str, int]:
    with OperationCounter() as simulation, _ProductCounter(simulation) as products:
        model(images)
    return {
        "classical_flops": 2 * products.classical_count,
        "simulation_flops": 2 * simulation.multiplications,
        "circuit_evaluations": simulation.evaluations,
    }
