"""Evaluation of large batches in chunks of rows, within a bounded amount of working memory."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightloom.backends.memory import check_memory
from lightloom.backends.torch_compat import is_forward_ad_active, is_jit_tracing, is_transformed
from lightloom.fock.columns import LayerInputs
from lightloom.fock.noise import Noise
from lightloom.nn.evaluators import Evaluator, EvaluatorWrapper, ReadoutResult
from lightloom.nn.inputs import needs_gradient, select_rows, split_rows

# Recomputation costs one more forward pass, so moderate batches are evaluated whole.
MAX_UNCHUNKED_BYTES = 1 << 30
CHUNK_BYTES = 256 << 20
_GPU_SCALE = 8  # A GPU needs larger chunks to stay occupied.
_ROW_ALIGNMENT = 32  # The largest tile of the kernels.


class ChunkedEvaluator(EvaluatorWrapper):
    """Splits a batch whose intermediate tensors would exceed `MAX_UNCHUNKED_BYTES`.

    Args:
        inner: An evaluator whose rows are independent.
        noise: The noise of the experiment.
        is_deterministic: Whether the backward pass may evaluate each chunk again. Otherwise all
            chunks keep their intermediate tensors, and a batch that does not fit is refused.
    """

    def __init__(self, inner: Evaluator, noise: Noise, is_deterministic: bool) -> None:
        super().__init__(inner)
        self._noise = noise
        self._is_deterministic = is_deterministic

    def evaluate(self, inputs: LayerInputs, need_success: bool) -> ReadoutResult:
        features = inputs.features
        if torch.compiler.is_compiling():
            return self.inner.evaluate(inputs, need_success)
        row_bytes = self.working_size * features.itemsize
        scale = _GPU_SCALE if features.is_cuda else 1
        if features.shape[0] * row_bytes <= MAX_UNCHUNKED_BYTES * scale or features.is_meta:
            return self.inner.evaluate(inputs, need_success)

        chunk_size = max(CHUNK_BYTES * scale // row_bytes, 1)
        if chunk_size > _ROW_ALIGNMENT:
            chunk_size -= chunk_size % _ROW_ALIGNMENT
        is_eager = not (is_transformed(features) or is_forward_ad_active() or is_jit_tracing())
        if is_eager and not needs_gradient(inputs, self._noise):
            self._check_memory(features, chunk_size, result_copy_count=1)
            return _evaluate_into_result(self.inner, inputs, need_success, chunk_size)
        # Noise tensors are not inputs, and `functional_call` restores them before backward.
        if is_eager and self._is_deterministic and not self._noise.get_tensors():
            self._check_memory(features, chunk_size, result_copy_count=1)
            tensors = _flatten_inputs(inputs)
            return ReadoutResult(*_Recompute.apply(self.inner, need_success, chunk_size, *tensors))

        self._check_memory(features, len(features), result_copy_count=2)
        chunks = split_rows(inputs, chunk_size)
        results = [self.inner.evaluate(chunk, need_success) for chunk in chunks]
        values, success, accepted_shots = zip(*results, strict=True)
        return ReadoutResult(torch.cat(values), _concatenate(success), _concatenate(accepted_shots))

    def _check_memory(self, features: Tensor, held_row_count: int, result_copy_count: int) -> None:
        row_count = len(features)
        result_size = result_copy_count * row_count * self.output_size
        byte_count = (result_size + held_row_count * self.working_size) * features.itemsize
        job = f"A batch of {row_count:,} with {self.output_size:,} results each"
        advice = "Try a smaller batch." if row_count > 1 else "Try fewer modes or photons."
        check_memory(byte_count, features.device, job, advice)


def add_chunking(inner: Evaluator, noise: Noise, is_deterministic: bool) -> Evaluator:
    """Wrap `inner` in a `ChunkedEvaluator`, unless it has no intermediate tensors."""
    return ChunkedEvaluator(inner, noise, is_deterministic) if inner.working_size else inner


class _Recompute(torch.autograd.Function):
    """Saves only the inputs, and evaluates each chunk again in the backward pass.

    `torch.utils.checkpoint` would hold the result twice, and imports the compiler.
    """

    @staticmethod
    def forward(
        ctx: Any, evaluator: Evaluator, need_success: bool, chunk_size: int, *tensors: Any
    ) -> tuple[Tensor, Tensor | None]:
        ctx.settings = (evaluator, need_success, chunk_size)
        ctx.save_for_backward(*tensors)
        inputs = _unflatten_inputs(tensors)
        result = _evaluate_into_result(evaluator, inputs, need_success, chunk_size)
        return result.values, result.success_probability

    @staticmethod
    def backward(ctx: Any, *output_gradients: Any) -> tuple[Tensor | None, ...]:
        evaluator, need_success, chunk_size = ctx.settings
        inputs = _unflatten_inputs(ctx.saved_tensors)
        input_indices = [index for index, needed in enumerate(ctx.needs_input_grad[3:]) if needed]
        gradients: list[Any] = [None] * len(ctx.saved_tensors)
        for index in input_indices:
            gradients[index] = torch.zeros_like(ctx.saved_tensors[index])

        create_graph = torch.is_grad_enabled()
        for start in range(0, len(inputs.features), chunk_size):
            rows = slice(start, start + chunk_size)
            with torch.enable_grad(), torch.autocast(inputs.features.device.type, enabled=False):
                # The view separates the weights' gradient from that of features made from them.
                chunk = select_rows(inputs, rows)._replace(weights=inputs.weights[:])
                outputs = evaluator.evaluate(chunk, need_success)[:2]
            pairs = [
                (output, gradient[rows].to(output.dtype))
                for output, gradient in zip(outputs, output_gradients, strict=True)
                if gradient is not None and output is not None and output.requires_grad
            ]
            chunk_tensors = _flatten_inputs(chunk)
            chunk_gradients = torch.autograd.grad(
                [output for output, _ in pairs],
                [chunk_tensors[index] for index in input_indices],
                [gradient for _, gradient in pairs],
                create_graph=create_graph,
                materialize_grads=True,
            )
            for index, gradient in zip(input_indices, chunk_gradients, strict=True):
                is_shared = chunk_tensors[index] is chunk.weights
                gradients[index][slice(None) if is_shared else rows] += gradient
        return None, None, None, *gradients


def _evaluate_into_result(
    evaluator: Evaluator, inputs: LayerInputs, need_success: bool, chunk_size: int
) -> ReadoutResult:
    """Copy each chunk's values into the result, so that only one chunk is alive at a time."""
    row_count = len(inputs.features)
    values = None
    successes = []
    accepted_shots = []
    for start in range(0, row_count, chunk_size):
        rows = slice(start, start + chunk_size)
        result = evaluator.evaluate(select_rows(inputs, rows), need_success)
        if values is None:
            values = result.values.new_empty(row_count, evaluator.output_size)
        values[rows] = result.values
        successes.append(result.success_probability)
        accepted_shots.append(result.accepted_shots)
    assert values is not None
    success = _concatenate(successes) if need_success else None
    return ReadoutResult(values, success, _concatenate(accepted_shots))


def _flatten_inputs(inputs: LayerInputs) -> tuple[Any, ...]:
    return inputs.features, inputs.weights, inputs.amplitudes, *inputs.blocks


def _unflatten_inputs(tensors: Sequence[Any]) -> LayerInputs:
    features, weights, amplitudes, *blocks = tensors
    return LayerInputs(features, weights, amplitudes, tuple(blocks))


def _concatenate(parts: Sequence[Tensor | None]) -> Tensor | None:
    tensors = [part for part in parts if part is not None]
    return torch.cat(tensors) if tensors else None
