"""A stock transformers model in which some matrices are products of two low-rank factors.

This file is copied into each compressed model's directory, so it imports only torch and
transformers.
"""

from typing import Any

import torch
import transformers
from torch import nn


class ConcatProjections(nn.ModuleList):
    """The row blocks of a fused matrix, such as Phi-3's `gate_up_proj`, factored separately."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([projection(x) for projection in self], -1)


def build_projection(
    in_features: int, out_features: int, rank: int | None, bias: bool
) -> nn.Module:
    """Build a pair of factors, or a dense matrix if `rank` is None."""
    if rank is None:
        return nn.Linear(in_features, out_features, bias)
    return nn.Sequential(nn.Linear(in_features, rank, False), nn.Linear(rank, out_features, bias))


def create_low_rank_classes(config_name: str, model_name: str) -> tuple[Any, Any]:
    """Subclass the named config and model classes of transformers.

    The config's `ranks` maps the path of a module to the rank of each of its row blocks.
    """
    stock_config = getattr(transformers, config_name)
    stock_model = getattr(transformers, model_name)

    class LowRankConfig(stock_config):  # type: ignore[misc,valid-type]
        # With the stock model_type, loading without trust_remote_code would succeed, and
        # initialise the factored matrices randomly.
        model_type = f"low_rank_{stock_config.model_type}"
        base_model_tp_plan = None

    class LowRankForCausalLM(stock_model):  # type: ignore[misc,valid-type]
        config_class = LowRankConfig

        def __init__(self, config: Any) -> None:
            super().__init__(config)
            for path, ranks in config.ranks.items():
                dense = self.get_submodule(path)
                row_count = dense.out_features // len(ranks)
                has_bias = dense.bias is not None
                blocks = [
                    build_projection(dense.in_features, row_count, rank, has_bias) for rank in ranks
                ]
                projection = blocks[0] if len(blocks) == 1 else ConcatProjections(blocks)
                self.set_submodule(path, projection)
            self.post_init()

    LowRankConfig.__qualname__ = "LowRankConfig"
    LowRankForCausalLM.__qualname__ = "LowRankForCausalLM"
    return LowRankConfig, LowRankForCausalLM
