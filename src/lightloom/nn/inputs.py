"""Validation and batching of a layer's inputs: features, amplitudes and input blocks."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightloom import _checks
from lightloom.backends.operation import can_inspect
from lightloom.fock.columns import LayerInputs
from lightloom.fock.noise import Noise
from lightloom.optics.circuit import Circuit
from lightloom.optics.gates import Block, Gate, InputBlock, rewrite_gates
from lightloom.optics.unitaries import check_unitary

_MAX_NORM = 1e10  # The squares of a norm and of its reciprocal must be normal float32 numbers.
# `tensor.real.dtype` would record two views for autograd.
_REAL_DTYPES = {
    torch.complex32: torch.float16,
    torch.complex64: torch.float32,
    torch.complex128: torch.float64,
}


def add_complex_inputs(
    inputs: LayerInputs,
    batch_shape: torch.Size,
    amplitudes: Any,
    amplitude_count: int,
    blocks: Any,
    block_sizes: tuple[int, ...],
) -> tuple[LayerInputs, torch.Size]:
    """Validate `amplitudes` and `blocks`, and broadcast them with the features.

    Args:
        inputs: The features and weights.
        batch_shape: The batch shape that the features had.
        amplitudes: The caller's amplitudes, or None.
        amplitude_count: The expected size of their last dimension; 0 if the layer takes none.
        blocks: The caller's tensor or sequence of tensors, or None.
        block_sizes: The expected size of each block.

    Returns:
        All inputs in one precision, with one row for each sample, and their common batch shape.
    """
    if blocks is None:
        blocks = ()
    elif isinstance(blocks, Tensor):
        blocks = (blocks,)
    if not isinstance(blocks, list | tuple) or len(blocks) != len(block_sizes):
        actual = len(blocks) if isinstance(blocks, list | tuple) else _checks.format_type(blocks)
        raise ValueError(
            f"blocks must be {len(block_sizes)} tensors, one for each input block of the circuit, "
            f"got {actual}"
        )
    if amplitudes is not None and not amplitude_count:
        raise ValueError("amplitudes are only for a layer whose state is an AmplitudeEncoding")

    arguments: list[tuple[str, Any, tuple[int, ...]]] = []
    if amplitude_count:
        arguments.append(("amplitudes", amplitudes, (amplitude_count,)))
    for index, size in enumerate(block_sizes):
        arguments.append((f"blocks[{index}]", blocks[index], (size, size)))

    features = inputs.features
    dtype = features.dtype
    batch_shapes = [batch_shape]
    for name, tensor, sample_shape in arguments:
        _check_tensor(name, tensor, sample_shape, features.device)
        dtype = torch.promote_types(dtype, _REAL_DTYPES.get(tensor.dtype, tensor.dtype))
        batch_shapes.append(tensor.shape[: -len(sample_shape)])
    common_shape = _broadcast_shapes(batch_shapes)

    complex_dtype = torch.promote_types(dtype, torch.complex64)
    tensors = []
    for name, tensor, sample_shape in arguments:
        promoted = _convert_dtype(tensor, complex_dtype if tensor.is_complex() else dtype)
        if can_inspect(promoted):
            if name == "amplitudes":
                _check_norms(promoted)
            else:
                check_unitary(name, promoted, advice="dilate() embeds any contraction")
        promoted = _convert_dtype(promoted, complex_dtype)
        tensors.append(_flatten_batch(promoted, common_shape, sample_shape))

    feature_shape = features.shape[1:]
    if len(batch_shape) > 1:  # Otherwise they broadcast as they are.
        features = features.reshape(*batch_shape, *feature_shape)
    features = _flatten_batch(_convert_dtype(features, dtype), common_shape, feature_shape)
    weights = _convert_dtype(inputs.weights, dtype)
    amplitudes = tensors.pop(0) if amplitude_count else None
    return LayerInputs(features, weights, amplitudes, tuple(tensors)), common_shape


def select_rows(inputs: LayerInputs, rows: Tensor | slice) -> LayerInputs:
    """Return the inputs of some samples."""
    amplitudes = None if inputs.amplitudes is None else inputs.amplitudes[rows]
    blocks = tuple(block[rows] for block in inputs.blocks)
    return LayerInputs(inputs.features[rows], inputs.weights, amplitudes, blocks)


def split_rows(inputs: LayerInputs, chunk_size: int) -> list[LayerInputs]:
    """Split a batch. Unlike slices, the chunks share one gradient tensor in the backward pass."""
    features = inputs.features.split(chunk_size)
    amplitudes = None if inputs.amplitudes is None else inputs.amplitudes.split(chunk_size)
    blocks = [block.split(chunk_size) for block in inputs.blocks]
    return [
        LayerInputs(
            features[index],
            inputs.weights,
            None if amplitudes is None else amplitudes[index],
            tuple(chunks[index] for chunks in blocks),
        )
        for index in range(len(features))
    ]


def convert_to_float64(inputs: LayerInputs, device: torch.device) -> LayerInputs:
    """Return the inputs in double precision on `device`."""
    amplitudes = inputs.amplitudes
    if amplitudes is not None:
        amplitudes = amplitudes.to(device).to(torch.complex128)
    blocks = tuple(block.to(device).to(torch.complex128) for block in inputs.blocks)
    features = inputs.features.to(device).double()
    return LayerInputs(features, inputs.weights.to(device).double(), amplitudes, blocks)


def needs_gradient(inputs: LayerInputs, noise: Noise) -> bool:
    """Return whether autograd records an evaluation of `inputs` under `noise`."""
    if not torch.is_grad_enabled():
        return False
    tensors = (inputs.features, inputs.weights, inputs.amplitudes, *inputs.blocks)
    has_trained_input = any(tensor is not None and tensor.requires_grad for tensor in tensors)
    return has_trained_input or noise.needs_gradient


def bind_input_blocks(circuit: Circuit, matrices: Sequence[np.ndarray]) -> Circuit:
    """Return `circuit` with its input blocks replaced by one sample's `matrices`."""

    def bind_gate(gate: Gate) -> list[Gate]:
        if not isinstance(gate, InputBlock):
            return [gate]
        block = Block(gate.mode, matrices[gate.index].astype(complex))
        return [block.inverse() if gate.adjoint else block]

    return Circuit.from_gates(circuit.modes, rewrite_gates(circuit.gates, bind_gate))


def _convert_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `tensor.to(dtype)`, without the cost of that call if there is nothing to convert."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def _check_tensor(
    name: str, tensor: Any, sample_shape: tuple[int, ...], device: torch.device
) -> None:
    if not isinstance(tensor, Tensor) or tensor.shape[-len(sample_shape) :] != sample_shape:
        expected = ", ".join(map(str, sample_shape))
        actual = tuple(tensor.shape) if isinstance(tensor, Tensor) else _checks.format_type(tensor)
        raise ValueError(f"{name} must be a tensor shaped (..., {expected}), got {actual}")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but the layer is on {device}")


def _check_norms(amplitudes: Tensor) -> None:
    parts = amplitudes.detach()
    if parts.is_complex():
        parts = torch.view_as_real(parts.resolve_conj()).flatten(-2)
    norms = torch.linalg.vector_norm(parts, dim=-1).numpy(force=True)
    is_out_of_range = (norms < 1 / _MAX_NORM) | (norms > _MAX_NORM)
    if is_out_of_range.any():
        index = tuple(np.argwhere(is_out_of_range)[0].tolist())
        raise ValueError(
            f"amplitudes must have a norm between {1 / _MAX_NORM:g} and {_MAX_NORM:g}, "
            f"but those of sample {index} have {norms[index]:g}"
        )


def _broadcast_shapes(shapes: list[torch.Size]) -> torch.Size:
    """Broadcast batch shapes.

    `torch.broadcast_shapes` imports SymPy on its first call, and `numpy.broadcast_shapes` turns
    the symbolic sizes of an exported graph into constants.
    """
    common = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(common) - len(shape)):
            if size == 1:
                continue
            if common[axis] not in (1, size):
                raise ValueError(
                    "x, amplitudes and blocks must have batch shapes that broadcast, "
                    f"got {[tuple(shape) for shape in shapes]}"
                )
            common[axis] = size
    return torch.Size(common)


def _flatten_batch(
    tensor: Tensor, batch_shape: torch.Size, sample_shape: tuple[int, ...]
) -> Tensor:
    # Each view would add a node to the backward pass.
    if len(batch_shape) == 1 and tensor.shape == batch_shape + sample_shape:
        return tensor
    if not batch_shape:
        return tensor.reshape(1, *sample_shape)
    expanded = tensor.expand(*batch_shape, *sample_shape)
    if len(batch_shape) == 1:
        return expanded
    return expanded.reshape(math.prod(batch_shape), *sample_shape)
