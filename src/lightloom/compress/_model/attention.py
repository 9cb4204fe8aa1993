"""Causal attention for CPU training, where PyTorch's fused kernel takes twice as long per step."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

_IMPLEMENTATION_NAME = "lightloom_blocks"
_BLOCK_SIZE = 128
# Above this length, the probabilities saved for the backward pass take too much memory.
_MAX_LENGTH = 1024


def enable_blocked_attention(model: Any) -> None:
    """Switch `model` to blocked attention if it uses PyTorch's `sdpa`."""
    # transformers has no public getter. Without this attribute, the model keeps its attention.
    if getattr(model.config, "_attn_implementation", None) == "sdpa":
        AttentionInterface.register(_IMPLEMENTATION_NAME, _dispatch_attention)
        AttentionMaskInterface.register(_IMPLEMENTATION_NAME, AttentionMaskInterface()["sdpa"])
        model.set_attn_implementation(_IMPLEMENTATION_NAME)


def compute_blocked_attention(query: Tensor, key: Tensor, value: Tensor, scaling: float) -> Tensor:
    """Compute causal attention, multiplying each block of queries only by the keys up to its end.

    Query heads that share a key head are rows of one matrix product.

    Shape:
        `query` is (batch, heads, length, head_size), `key` and `value` are
        (batch, key_heads, length, head_size), and the result is (batch, length, heads, head_size).
    """
    batch_size, head_count, _, head_size = query.shape
    group_size = head_count // key.shape[1]
    keys = key.to(value.dtype).flatten(0, 1)
    values = value.flatten(0, 1)
    key_count = 0
    outputs = []
    for block in (query * scaling).to(value.dtype).split(_BLOCK_SIZE, 2):
        query_count = block.shape[2]
        key_count += query_count
        mask = _build_causal_mask(query_count, key_count, group_size, value.dtype)
        queries = block.reshape(-1, group_size * query_count, head_size)
        scores = torch.baddbmm(mask, queries, keys[:, :key_count].mT)
        output = scores.softmax(-1) @ values[:, :key_count]
        outputs.append(output.view(batch_size, head_count, query_count, -1).transpose(1, 2))
    return torch.cat(outputs, 1)


@lru_cache(2 * _MAX_LENGTH // _BLOCK_SIZE)
def _build_causal_mask(
    query_count: int, key_count: int, group_size: int, dtype: torch.dtype
) -> Tensor:
    mask = torch.full((query_count, key_count), -torch.inf, dtype=dtype)
    return mask.triu(key_count - query_count + 1).repeat(group_size, 1)


def _dispatch_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> Any:
    is_standard_causal = (
        attention_mask is None
        and getattr(module, "is_causal", True)
        and options.get("position_bias") is None
        and options.get("softcap") is None
    )
    is_cpu_training = query.requires_grad and query.is_cpu
    if is_standard_causal and is_cpu_training and query.shape[2] == key.shape[2] <= _MAX_LENGTH:
        scaling = options.get("scaling") or query.shape[-1] ** -0.5
        return compute_blocked_attention(query, key, value, scaling), None
    return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **options)
