"""The frozen output head, whose logits over the whole vocabulary are computed in chunks."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, linear

_CPU_CHUNK_LOGITS = 2**23
_GPU_CHUNK_LOGITS = 2**27
_MIN_CHUNK_TOKENS = 128
# The CPU's matrix kernels are compiled for each shape, so sampled heads have few distinct sizes.
_SAMPLE_SIZE_MULTIPLE = 256
# Clamping before exp() avoids subnormal numbers, on which CPUs are many times slower.
_MIN_EXPONENT = -60


def get_chunk_size(vocabulary_size: int, device: torch.device) -> int:
    """Return the number of tokens whose logits are computed at once."""
    logit_count = _CPU_CHUNK_LOGITS if device.type == "cpu" else _GPU_CHUNK_LOGITS
    return max(_MIN_CHUNK_TOKENS, logit_count // vocabulary_size)


@dataclass(frozen=True)
class OutputHead:
    """The map from features to logits, over the whole vocabulary or a sample of it.

    Attributes:
        weight: One row for each token, in the dtype of matrix products.
        bias: In float32.
        soft_cap: If it is set, each logit x becomes `soft_cap * tanh(x / soft_cap)`.
        log_weights: For a sample, the log of each row's weight in the partition function.
        row_indices: For a sample, the row of each token of the vocabulary.
    """

    weight: Tensor
    bias: Tensor | None = None
    soft_cap: float | None = None
    log_weights: Tensor | None = None
    row_indices: Tensor | None = None

    @classmethod
    def from_linear(
        cls, head: torch.nn.Linear, dtype: torch.dtype, soft_cap: float | None = None
    ) -> Self:
        bias = None if head.bias is None else head.bias.detach().float()
        return cls(head.weight.detach().to(dtype), bias, soft_cap)

    def compute_logits(self, features: Tensor) -> Tensor:
        """Compute float32 logits. This is not differentiable."""
        logits = linear(features.detach(), self.weight).float()
        if self.bias is not None:
            logits += self.bias
        if self.soft_cap is not None:
            logits.div_(self.soft_cap).tanh_().mul_(self.soft_cap)
        return logits

    def sample_vocabulary(
        self, candidates: Tensor, sample_size: int, generator: torch.Generator
    ) -> Self:
        """Keep all `candidates` and at least `sample_size` random other tokens.

        The other tokens are weighted so that the partition function is estimated without bias.
        """
        vocabulary_size = len(self.weight)
        device = self.weight.device
        is_candidate = torch.zeros(vocabulary_size, dtype=torch.bool)
        is_candidate[candidates.flatten()] = True
        required_tokens = is_candidate.nonzero()[:, 0]
        other_tokens = (~is_candidate).nonzero()[:, 0]
        sample_size += -(len(required_tokens) + sample_size) % _SAMPLE_SIZE_MULTIPLE
        if sample_size >= len(other_tokens):
            return self
        sample = torch.randperm(len(other_tokens), generator=generator)[:sample_size]
        tokens = torch.cat([required_tokens, other_tokens[sample]]).to(device)
        log_weights = torch.zeros(len(tokens), device=device)
        log_weights[len(required_tokens) :] += torch.tensor(len(other_tokens) / sample_size).log()
        row_indices = torch.zeros(vocabulary_size, dtype=torch.long, device=device)
        row_indices[tokens] = torch.arange(len(tokens), device=device)
        return replace(
            self,
            weight=self.weight[tokens],
            bias=None if self.bias is None else self.bias[tokens],
            log_weights=log_weights,
            row_indices=row_indices,
        )

    def score_candidates(self, features: Tensor, candidates: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cross-entropy of each token's first candidate, and all candidates' logits.

        Shape:
            (tokens, hidden_size) and (tokens, candidates) to (tokens,) and (tokens, candidates).
        """
        candidates = candidates.to(features.device)
        rows = candidates if self.row_indices is None else self.row_indices[candidates]
        log_partitions, logits = _ChunkedLogits.apply(features, self, rows)
        return log_partitions - logits[:, 0], logits

    def sum_cross_entropy(self, features: Tensor, windows: Tensor, first_target: int) -> Tensor:
        """Sum the loss of predicting each window's tokens from index `first_target` on."""
        targets = windows[:, first_target:].reshape(-1, 1)
        losses, _ = self.score_candidates(features[:, first_target - 1 : -1].flatten(0, 1), targets)
        return losses.sum()


class _ChunkedLogits(torch.autograd.Function):
    """Compute each token's log-partition function, and its logits in the selected rows.

    The gradient of a log-partition function is one vector of the hidden size. The forward pass
    saves that in place of the logits.
    """

    @staticmethod
    def forward(ctx: Any, features: Tensor, head: OutputHead, rows: Tensor) -> Any:
        weight = head.weight
        chunk_size = get_chunk_size(len(weight), weight.device)
        log_partitions = []
        selected_chunks = []
        partition_gradients = []
        for chunk, chunk_rows in zip(
            features.split(chunk_size), rows.split(chunk_size), strict=True
        ):
            logits = head.compute_logits(chunk)
            selected_chunks.append(logits.gather(1, chunk_rows))
            derivatives = _differentiate_soft_cap(logits, head.soft_cap)
            if head.log_weights is not None:
                logits += head.log_weights
            max_logits = logits.amax(1, keepdim=True)
            exponentials = logits.sub_(max_logits).clamp_(min=_MIN_EXPONENT).exp_()
            partitions = exponentials.sum(1, keepdim=True)
            log_partitions.append((max_logits + partitions.log())[:, 0])
            if ctx.needs_input_grad[0]:
                if derivatives is not None:
                    exponentials *= derivatives
                partition_gradients.append((exponentials.to(weight.dtype) @ weight) / partitions)
        selected_logits = torch.cat(selected_chunks)
        if partition_gradients:
            derivatives = _differentiate_soft_cap(selected_logits, head.soft_cap)
            ctx.save_for_backward(torch.cat(partition_gradients), weight, rows, derivatives)
        return torch.cat(log_partitions), selected_logits

    @staticmethod
    def backward(ctx: Any, grad_log_partitions: Tensor, grad_logits: Tensor) -> Any:
        partition_gradients, weight, rows, derivatives = ctx.saved_tensors
        if derivatives is not None:
            grad_logits = grad_logits * derivatives
        logit_gradients = embedding_bag(
            rows, weight, mode="sum", per_sample_weights=grad_logits.to(weight)
        )
        grad_features = grad_log_partitions[:, None] * partition_gradients + logit_gradients
        return grad_features.to(weight.dtype), None, None


def _differentiate_soft_cap(capped_logits: Tensor, soft_cap: float | None) -> Tensor | None:
    return None if soft_cap is None else 1 - (capped_logits / soft_cap).square()
