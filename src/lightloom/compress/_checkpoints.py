"""Checkpoints. Each file name hashes all that its content depends on, so runs can share files."""

from collections.abc import Callable
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from lightloom._errors import RunError
from lightloom._io import compute_digest, replace_atomically, wrap_write_errors
from lightloom.compress._process_group import ProcessGroup

type TensorDict = dict[str, Tensor]

_FORMAT_VERSION = 1


class CheckpointStore:
    """The named checkpoints in `directory` that depend on the JSON values `key_parts`.

    Names, key parts and tensor names are a stored format: changing one discards finished work.
    """

    def __init__(self, directory: Path, processes: ProcessGroup, *key_parts: object) -> None:
        self._directory = directory
        self._processes = processes
        self._key = compute_digest(_FORMAT_VERSION, *key_parts)

    def with_key(self, *key_parts: object) -> "CheckpointStore":
        """Return the store of checkpoints that also depend on `key_parts`."""
        return CheckpointStore(self._directory, self._processes, self._key, *key_parts)

    def get_path(self, name: str) -> Path:
        return self._directory / f"{name}-{self._key}.safetensors"

    def contains(self, name: str) -> bool:
        return self.get_path(name).exists()

    def read(self, name: str) -> TensorDict:
        path = self.get_path(name)
        try:
            return load_file(path)
        except SafetensorError as error:
            raise RunError(
                f"the checkpoint {path} is damaged ({error}); delete it and run again"
            ) from None

    def write(self, name: str, tensors: TensorDict) -> None:
        """Write a checkpoint atomically, from this process alone."""
        tensors = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
        with wrap_write_errors(self._directory), replace_atomically(self.get_path(name)) as path:
            try:
                save_file(tensors, path)
            except SafetensorError as error:
                raise RunError(f"cannot write to {self._directory}: {error}") from None

    def write_replicated(self, name: str, tensors: TensorDict) -> None:
        """Write a checkpoint that every process has computed. Every process must call this."""
        # The first barrier keeps the file from appearing while a process still tests for it.
        self._processes.barrier()
        if self._processes.is_main_process:
            self.write(name, tensors)
        self._processes.barrier()

    def get_or_compute(self, name: str, compute: Callable[[], TensorDict]) -> TensorDict:
        """Read a checkpoint, after computing and writing it if it is missing."""
        if not self.contains(name):
            self.write_replicated(name, compute())
        return self.read(name)
