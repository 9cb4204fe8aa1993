"""The state that all stages of a run share."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lightloom._io import compute_digest
from lightloom.compress._checkpoints import CheckpointStore
from lightloom.compress._model.decoder import Decoder, LayerState
from lightloom.compress._pool import Pool
from lightloom.compress._process_group import ProcessGroup
from lightloom.compress._records import ProgressCallback
from lightloom.compress._settings import Settings
from lightloom.compress._tokens import WindowSplit


def create_generator(*key_parts: object) -> torch.Generator:
    """Create a generator that depends only on `key_parts`, so a resumed run draws the same."""
    return torch.Generator().manual_seed(int(compute_digest(*key_parts), 16))


@dataclass(frozen=True)
class CompressionContext:
    """The model, data and options of a run. Its methods work on this process's shard."""

    decoder: Decoder
    settings: Settings
    windows: WindowSplit
    processes: ProcessGroup
    store: CheckpointStore
    seed: int
    pool: Pool | None
    on_progress: ProgressCallback

    def get_micro_batch_size(self, windows: Tensor) -> int:
        """Return how many of `windows` run in one forward pass."""
        return max(1, self.settings.pass_tokens // windows.shape[1])

    def split_batches(self, windows: Tensor) -> list[Tensor]:
        return self.processes.split_shard(windows, self.get_micro_batch_size(windows))

    def embed_windows(self, windows: Tensor) -> list[LayerState]:
        """Compute the first layer's state for each batch, in main memory."""
        return [self.decoder.embed_tokens(batch).to("cpu") for batch in self.split_batches(windows)]

    @torch.no_grad()
    def run_layer(self, state: LayerState, layer: int) -> LayerState:
        """Compute the next layer's state, in main memory."""
        return self.decoder.run_layers(state, layer, layer + 1).to("cpu")

    def advance_states(self, states: list[LayerState], layer: int) -> None:
        """Replace each state in place by the next layer's, so only one layer's are in memory."""
        for index, state in enumerate(states):
            states[index] = self.run_layer(state, layer)

    @torch.no_grad()
    def compute_validation_loss(
        self, states: list[LayerState] | None = None, start_layer: int = 0
    ) -> float:
        """Compute the mean validation loss, from `states` at `start_layer` if they are given."""
        windows = self.windows.validation
        first_target = self.windows.first_target
        if states is None:
            states = self.embed_windows(windows)
        local_loss = 0.0
        for state, batch in zip(states, self.split_batches(windows), strict=True):
            features = self.decoder.compute_features(state, start_layer)
            local_loss += float(self.decoder.head.sum_cross_entropy(features, batch, first_target))
        loss = float(self.processes.compute_sum(local_loss).nan_to_num(math.inf))
        return loss / windows[:, first_target:].numel()
