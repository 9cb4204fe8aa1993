"""The derivatives of an operation, to any order and in either mode, as two primitives.

Both take the operation's rows as a hyper-dual number Σ x[S]·ε^S of *order* k, where S runs over the
subsets of k generators whose squares are zero. Its 2ᵏ *components* are in the binary order of S:
the rows themselves, then the *directions*, of which any may be None.

- `Derivative` is the last component of the result: f(x) for (x), Df(x)[v] for (x, v), and
  D²f(x)[v, w] for (x, v, w, None).
- `Adjoint` is the gradient of that by `shared` and by each component.

The derivative of either along a tangent of its components is the same primitive at the components
followed by their tangents, so the two are closed under differentiation. Beyond the orders that the
operation has kernels for, the rules differentiate its reference implementation.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightloom.backends.operation_counter import get_active_counter
from lightloom.backends.primitives import (
    Primitive,
    Tensors,
    apply_primitive,
    compute_reference_jvp,
    compute_reference_vjp,
    has_any_tensor,
)
from lightloom.backends.torch_compat import is_zero_tensor

# With more rows in each slice of `vmap`, one launch for each slice is faster than applying the
# shared gates to each row.
_MAX_UNSHARED_ROW_COUNT = 32
# From this many gradients for each input, the Jacobian in forward mode costs less than adjoints.
_MIN_GRADIENTS_PER_INPUT = 4


class DifferentiableKernel(ABC):
    """A function from (batch, inputs) `rows` and the vector `shared` to a (batch, width) matrix.

    Kernels take contiguous tensors of one floating-point dtype.

    Attributes:
        width: Values in each row of the result.
        multiplications: Real multiply-adds in the forward pass of one row.
    """

    width: int
    multiplications: int

    @abstractmethod
    def forward(self, rows: Tensor, shared: Tensor) -> Tensor:
        """Run the kernel."""

    @abstractmethod
    def backward(self, gradient: Tensor, rows: Tensor, shared: Tensor) -> tuple[Tensor, Tensor]:
        """Run the adjoint kernel, and return the gradients of `rows` and `shared`."""

    @abstractmethod
    def evaluate_reference(self, rows: Tensor, shared: Tensor) -> Tensor:
        """Compute the same function with PyTorch operations."""

    def get_max_order(self, rows: Tensor) -> int:
        """Return the highest order with kernels. Above 0, the following methods must exist."""
        return 0

    def differentiate(self, shared: Tensor, rows: Tensor, directions: Tensors) -> Tensor:
        """Run the kernel of `Derivative`."""
        raise NotImplementedError

    def backpropagate(
        self,
        gradient: Tensor,
        shared: Tensor,
        rows: Tensor,
        directions: Tensors,
        needs_gradient: Sequence[bool],
    ) -> Tensors:
        """Run the kernel of `Adjoint`."""
        raise NotImplementedError

    def get_unshared(self) -> "DifferentiableKernel":
        """Return the same function of rows that each start with their own `shared` values."""
        raise NotImplementedError


def run_forward(kernel: DifferentiableKernel, rows: Tensor, shared: Tensor) -> Tensor:
    """Run `kernel.forward` on tensors of any strides, and count its multiply-adds."""
    if counter := get_active_counter():
        counter.multiplications += rows.shape[0] * kernel.multiplications
    return kernel.forward(rows.contiguous().resolve_neg(), shared.contiguous().resolve_neg())


def run_adjoint(
    kernel: DifferentiableKernel, gradient: Tensor, rows: Tensor, shared: Tensor
) -> tuple[Tensor, Tensor]:
    """Run `kernel.backward` on tensors of any strides."""
    return kernel.backward(
        gradient.contiguous().resolve_neg(),
        rows.contiguous().resolve_neg(),
        shared.contiguous().resolve_neg(),
    )


@dataclass(slots=True)
class Derivative(Primitive):
    """The function from (shared, *components) to the last component of the kernel's result."""

    kernel: DifferentiableKernel

    def run(self, *inputs: Any) -> Tensors:
        shared, rows, *directions = _materialise(inputs, inputs[1].dtype)
        if not directions:
            return (run_forward(self.kernel, rows, shared),)
        return (self.kernel.differentiate(shared, rows, directions),)

    def evaluate_reference(self, *inputs: Any) -> Tensors:
        if len(inputs) == 2:
            return (self.kernel.evaluate_reference(inputs[1], inputs[0]),)
        shared, rows, *directions = inputs
        half = len(directions) // 2
        tangents = None, *directions[half:]
        primals = [shared, rows] + [
            torch.zeros_like(rows) if direction is None and tangent is not None else direction
            for direction, tangent in zip(directions[:half], tangents[2:], strict=True)
        ]
        return compute_reference_jvp(self.evaluate_reference, primals, tangents, 1)

    def compute_vjp(
        self, inputs: Tensors, gradients: Tensors, needs_gradient: Sequence[bool]
    ) -> Tensors:
        return apply_primitive(Adjoint(self.kernel, needs_gradient), *gradients, *inputs)

    def compute_jvp(self, inputs: Tensors, tangents: Tensors) -> Tensors:
        if not _has_next_order(self.kernel, inputs):
            return compute_reference_jvp(self.evaluate_reference, inputs, tangents, 1)
        kernel, *extended = _append_tangents(self.kernel, inputs, tangents)
        return apply_primitive(Derivative(kernel), *extended)

    def map_slices(self, size: int, inputs: Tensors, is_mapped: Sequence[bool]) -> Tensors:
        shared, *components = inputs
        batch_size = components[0].shape[-2]
        if not is_mapped[0]:
            flattened = _flatten_slices(size, components, is_mapped[1:])
            (results,) = apply_primitive(self, shared, *flattened)
            return (results.view(size, batch_size, self.kernel.width),)
        if _should_unshare(self.kernel, components[0]):
            unshared = _unshare_inputs(inputs)
            derivative = Derivative(self.kernel.get_unshared())
            return derivative.map_slices(size, unshared, (False, True, *is_mapped[2:]))
        if not size:
            return (components[0].new_empty(0, batch_size, self.kernel.width),)
        return _loop_over_slices(self, size, inputs, is_mapped)


@dataclass(slots=True)
class Adjoint(Primitive):
    """The function from (gradient, shared, *components) to the gradients of `Derivative`'s inputs.

    Attributes:
        needs_gradient: Which outputs to compute. The others are None.
    """

    kernel: DifferentiableKernel
    needs_gradient: Sequence[bool]

    def run(self, *inputs: Any) -> Tensors:
        gradient, shared, rows, *directions = _materialise(inputs, inputs[2].dtype)
        needs_gradient = self.needs_gradient
        if directions:
            return self.kernel.backpropagate(gradient, shared, rows, directions, needs_gradient)
        row_gradient, shared_gradient = self.kernel.backward(gradient, rows, shared)
        return (
            shared_gradient if needs_gradient[0] else None,
            row_gradient if needs_gradient[1] else None,
        )

    def evaluate_reference(self, *inputs: Any) -> Tensors:
        evaluate = Derivative(self.kernel).evaluate_reference
        return compute_reference_vjp(evaluate, inputs[1:], inputs[:1], self.needs_gradient)

    def compute_vjp(
        self, inputs: Tensors, gradients: Tensors, needs_gradient: Sequence[bool]
    ) -> Tensors:
        # A Hessian is symmetric, so the gradients of the outputs act as tangents of the inputs.
        gradient, *primals = inputs
        if not _has_next_order(self.kernel, primals):
            return compute_reference_vjp(self.evaluate_reference, inputs, gradients, needs_gradient)
        results = [None] * len(inputs)
        if needs_gradient[0]:
            results[:1] = Derivative(self.kernel).compute_jvp(primals, gradients)
        if any(needs_gradient[1:]):
            adjoint = Adjoint(self.kernel, needs_gradient[1:])
            results[1:] = adjoint._apply_next_order(gradient, primals, gradients)
        return results

    def compute_jvp(self, inputs: Tensors, tangents: Tensors) -> Tensors:
        gradient, *primals = inputs
        if not _has_next_order(self.kernel, primals):
            return compute_reference_jvp(self.evaluate_reference, inputs, tangents, len(primals))
        terms = []
        if tangents[0] is not None:
            terms.append(apply_primitive(self, tangents[0], *primals))
        if has_any_tensor(tangents[1:]):
            terms.append(self._apply_next_order(gradient, primals, tangents[1:]))
        return [
            None if first is None else sum(others, first)
            for first, *others in zip(*terms, strict=True)
        ]

    def map_slices(self, size: int, inputs: Tensors, is_mapped: Sequence[bool]) -> Tensors:
        gradient, shared, rows, *directions = inputs
        if is_mapped[1] or self.needs_gradient[0]:
            return self._map_slices_with_shared(size, inputs, is_mapped)
        has_many_gradients = size >= _MIN_GRADIENTS_PER_INPUT * rows.shape[-1] > 0
        has_one_jacobian = not (is_mapped[2] or directions)
        if has_many_gradients and has_one_jacobian and self.kernel.get_max_order(rows):
            return None, self._multiply_by_jacobian(gradient, shared, rows)
        flat_gradient, *components = _flatten_slices(
            size, (gradient, rows, *directions), (is_mapped[0], *is_mapped[2:])
        )
        outputs = apply_primitive(self, flat_gradient, shared, *components)
        shape = size, *rows.shape[-2:]
        return [None if output is None else output.view(shape) for output in outputs]

    def _map_slices_with_shared(
        self, size: int, inputs: Tensors, is_mapped: Sequence[bool]
    ) -> Tensors:
        """Map over slices that each have their own `shared`, or their own gradient of it."""
        gradient, *primals = inputs
        if _should_unshare(self.kernel, primals[1]):
            unshared = gradient, *_unshare_inputs(primals)
            is_unshared_mapped = is_mapped[0], False, any(is_mapped[1:3]), *is_mapped[3:]
            outputs = self._unshare().map_slices(size, unshared, is_unshared_mapped)
            return self._restore_shared(outputs, primals[0].shape[-1])
        if size:
            return _loop_over_slices(self, size, inputs, is_mapped)
        return [
            tensor.new_zeros(0, *tensor.shape[has_slices:]) if is_needed else None
            for tensor, has_slices, is_needed in zip(
                primals, is_mapped[1:], self.needs_gradient, strict=True
            )
        ]

    def _multiply_by_jacobian(self, gradients: Tensor, shared: Tensor, rows: Tensor) -> Tensor:
        """Return the gradients of the rows for (size, batch, width) `gradients` of the results."""
        input_count = rows.shape[1]
        identity = torch.eye(input_count, dtype=rows.dtype, device=rows.device)
        directions = identity[:, None].expand(input_count, *rows.shape)
        (jacobian,) = Derivative(self.kernel).map_slices(
            input_count, (shared, rows, directions), (False, False, True)
        )
        # Unlike the kernels, a matrix product would follow autocast.
        with torch.autocast(rows.device.type, enabled=False):
            return torch.bmm(gradients.transpose(0, 1), jacobian.permute(1, 2, 0)).transpose(0, 1)

    def _apply_next_order(self, gradient: Tensor, primals: Tensors, tangents: Tensors) -> Tensors:
        """Return the derivative of the outputs along the `tangents` of (shared, *components)."""
        kernel, *extended = _append_tangents(self.kernel, primals, tangents)
        is_unshared = kernel is not self.kernel
        needs_gradient = (self._unshare() if is_unshared else self).needs_gradient
        adjoint = Adjoint(kernel, (*needs_gradient, *[False] * (len(primals) - 1)))
        outputs = apply_primitive(adjoint, gradient, *extended)[: len(primals)]
        return self._restore_shared(outputs, primals[0].shape[0]) if is_unshared else outputs

    def _unshare(self) -> "Adjoint":
        needs_gradient = False, any(self.needs_gradient[:2]), *self.needs_gradient[2:]
        return Adjoint(self.kernel.get_unshared(), needs_gradient)

    def _restore_shared(self, outputs: Tensors, shared_count: int) -> Tensors:
        """Convert the outputs of `_unshare()` to those of this primitive."""
        gradients = [
            output[..., shared_count:] if is_needed else None
            for output, is_needed in zip(outputs[1:], self.needs_gradient[1:], strict=True)
        ]
        if not self.needs_gradient[0]:
            return None, *gradients
        return outputs[1][..., :shared_count].sum(-2), *gradients


def _materialise(tensors: Tensors, dtype: torch.dtype) -> Tensors:
    """Return contiguous tensors of `dtype` that have storage. A tangent can have another dtype."""
    results = []
    for tensor in tensors:
        if tensor is not None:
            if is_zero_tensor(tensor):
                tensor = torch.zeros(tensor.shape, dtype=dtype, device=tensor.device)
            elif tensor.dtype != dtype:
                tensor = tensor.to(dtype)
            tensor = tensor.contiguous().resolve_neg()
        results.append(tensor)
    return results


def _has_next_order(kernel: DifferentiableKernel, inputs: Tensors) -> bool:
    """Return whether there are kernels for one order above that of (shared, *components)."""
    return len(inputs) - 1 < 1 << kernel.get_max_order(inputs[1])


def _append_tangents(kernel: DifferentiableKernel, inputs: Tensors, tangents: Tensors) -> Tensors:
    """Return the (kernel, shared, *components) of the next order."""
    if tangents[0] is None:
        return kernel, *inputs, *tangents[1:]
    shared_tangent, row_tangent, *direction_tangents = tangents
    if row_tangent is None:
        row_tangent = torch.zeros_like(inputs[1])
    _, *unshared_tangents = _unshare_inputs((shared_tangent, row_tangent, *direction_tangents))
    return kernel.get_unshared(), *_unshare_inputs(inputs), *unshared_tangents


def _should_unshare(kernel: DifferentiableKernel, rows: Tensor) -> bool:
    return rows.shape[-2] <= _MAX_UNSHARED_ROW_COUNT and kernel.get_max_order(rows) > 0


def _unshare_inputs(inputs: Tensors) -> Tensors:
    """Convert (shared, *components) for `get_unshared()`. Each may have a slice dimension."""
    shared, rows, *directions = inputs
    shape = *(shared.shape[:-1] or rows.shape[:-2]), rows.shape[-2], -1
    joined = torch.cat([shared.unsqueeze(-2).expand(shape), rows.expand(shape)], -1)
    padding = shared.shape[-1], 0
    padded = [
        None if direction is None else torch.nn.functional.pad(direction, padding)
        for direction in directions
    ]
    return torch.empty(0, dtype=rows.dtype, device=rows.device), joined, *padded


def _flatten_slices(size: int, matrices: Tensors, is_mapped: Sequence[bool]) -> Tensors:
    """Return each matrix with the rows of all `size` slices."""
    return [
        matrix.flatten(0, 1) if has_slices else _repeat_rows(matrix, size)
        for matrix, has_slices in zip(matrices, is_mapped, strict=True)
    ]


def _repeat_rows(matrix: Tensor | None, count: int) -> Tensor | None:
    """Return `matrix.repeat(count, 1)` in fewer operations, which are slow under transforms."""
    if matrix is None or count == 1:
        return matrix
    if matrix.shape[0] == 1:
        return matrix.expand(count, -1)
    return matrix.expand(count, -1, -1).flatten(0, 1)


def _loop_over_slices(
    primitive: Primitive, size: int, inputs: Tensors, is_mapped: Sequence[bool]
) -> Tensors:
    slices = [
        tensor.unbind() if has_slices else [tensor] * size
        for tensor, has_slices in zip(inputs, is_mapped, strict=True)
    ]
    outputs = [apply_primitive(primitive, *arguments) for arguments in zip(*slices, strict=True)]
    return [
        None if parts[0] is None else torch.stack(parts) for parts in zip(*outputs, strict=True)
    ]
