"""The processes of a run, one or those of `accelerate launch`, and their compute dtype."""

from collections.abc import Iterable

import torch
from accelerate import PartialState
from torch import Tensor

from lightloom._devices import DeviceLike, find_device
from lightloom._errors import RunError
from lightloom.compress._settings import Precision


class ProcessGroup:
    """Data parallelism: every process holds the whole model and a shard of the data.

    Attributes:
        size: The number of processes.
        index: This process's rank.
    """

    def __init__(self, device: DeviceLike | None = None) -> None:
        requested = find_device(device)
        self._state = PartialState(cpu=requested.type == "cpu")
        self.size: int = self._state.num_processes
        self.index: int = self._state.process_index
        self.is_main_process = self.index == 0
        if self.size > 1 and requested.index is not None:
            raise RunError(
                f"each of the {self.size} processes takes its own device, so device must be "
                f"{requested.type}, got {requested}"
            )
        self.device: torch.device = self._state.device if self.size > 1 else requested

    def get_shard(self, rows: Tensor) -> Tensor:
        return rows[self.index :: self.size]

    def split_shard(self, rows: Tensor, batch_size: int) -> list[Tensor]:
        """Split this process's shard into batches. An empty shard has none."""
        shard = self.get_shard(rows)
        return list(shard.split(batch_size)) if len(shard) else []

    def all_reduce_sum(self, tensors: Iterable[Tensor]) -> None:
        """Replace each tensor, in place, by its sum over the processes."""
        if self.size > 1:
            handles = [torch.distributed.all_reduce(tensor, async_op=True) for tensor in tensors]
            for handle in handles:
                assert handle is not None
                handle.wait()

    def compute_sum(self, value: Tensor | float) -> Tensor:
        """Return the sum of `value` over the processes, in float64."""
        total = torch.as_tensor(value, dtype=torch.float64, device=self.device).detach().clone()
        self.all_reduce_sum([total])
        return total

    def compute_mean(self, local_sum: Tensor, local_count: int) -> Tensor:
        """Return the mean of all processes' terms, from this process's sum and count."""
        return self.compute_sum(local_sum) / self.compute_sum(local_count)

    def barrier(self) -> None:
        self._state.wait_for_everyone()


def select_matmul_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """Select the dtype of matrix products. "auto" avoids emulated bfloat16, which is slow."""
    if precision != "auto":
        return torch.bfloat16 if precision == "bfloat16" else torch.float32
    if device.type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_native = (
            device.type == "cpu"
            and torch.backends.mkldnn.is_available()
            and torch.cpu.get_capabilities().get("avx512_bf16", False)
        )
    return torch.bfloat16 if is_native else torch.float32
