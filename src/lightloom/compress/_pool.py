"""Pools: click counts against one scanned phase, measured once and then used as fixed curves."""

import io
import json
import math
import zipfile
import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

import lightloom as ll
from lightloom._io import PathLike, expand_path, write_files
from lightloom.data import DataError, check_file_size, read_unpacked

_FORMAT_VERSION = 1
_ARRAY_NAMES = ("counts", "shots", "phases", "patterns")
_FOURIER_ORDER = 4
_MIN_EVENT_COUNT = 100
_GRID_SIZE = 100
# A wider range suggests degrees.
_MAX_PHASE_RANGE = 8 * math.pi
_READ_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    KeyError,
    TypeError,
    ValueError,
    MemoryError,
)


class PoolCurves(nn.Module):
    """Map one phase for each device setting to the value of every curve.

    Attributes:
        coefficients: The Fourier coefficients of each curve, cosines and then sines.
        setting_indices: The device setting of each curve.
    """

    coefficients: Tensor
    setting_indices: Tensor

    def __init__(self, coefficients: Tensor, setting_indices: Tensor) -> None:
        super().__init__()
        self.register_buffer("coefficients", coefficients, persistent=False)
        self.register_buffer("setting_indices", setting_indices, persistent=False)

    def __len__(self) -> int:
        return len(self.setting_indices)

    def forward(self, phases: Tensor) -> Tensor:
        return (_compute_harmonics(phases)[self.setting_indices] * self.coefficients).sum(-1)


@dataclass(frozen=True, eq=False)
class Pool:
    """A device's click counts against one scanned phase, for several device settings.

    Each pattern with a click and at least 100 events is fitted by a Fourier series of order 4.
    The method `quloc-pool` computes its gains from these curves.

    Args:
        counts: How often each pattern occurred, (settings, points, patterns).
        shots: The number of shots at each point, (settings, points).
        phases: The phase at each point in radians, (settings, points). Each setting needs at least
            nine different ones.
        patterns: The clicks in each mode, (patterns, modes).
        device: A description of the device, for reports.
        measured: Whether the counts come from hardware and not from a simulation.

    Raises:
        DataError: If the arrays are inconsistent, or no pattern gives a varying curve.

    Example:
        >>> phases = np.linspace(0, 6, 12)[None]
        >>> counts = (500 + 400 * np.cos(phases)).round()[..., None]
        >>> pool = Pool(counts, np.full((1, 12), 1000), phases, [[1, 0]], "bench", measured=True)
        >>> pool.save("pool.npz")
        >>> Pool.load("pool.npz").counts.shape
        (1, 12, 1)

    References:
        "QuLoC: Photonic Quantum-Assisted Low-Rank LLM Compression" (2026).
    """

    counts: NDArray[Any]
    shots: NDArray[Any]
    phases: NDArray[Any]
    patterns: NDArray[Any]
    device: str
    measured: bool

    def __post_init__(self) -> None:
        for name in _ARRAY_NAMES:
            array = np.asarray(getattr(self, name))
            if array.dtype.kind not in "iuf":
                raise DataError(f"a pool's {name} must be finite numbers, got dtype {array.dtype}")
            if not np.isfinite(array).all():
                raise DataError(f"a pool's {name} must be finite numbers, got NaN or infinity")
            dtype = np.float64 if name == "phases" else array.dtype
            object.__setattr__(self, name, array.astype(dtype))
        self._check_arrays()
        if not len(self.build_curves()):
            raise DataError(
                f"the pool has no pattern with a click, {_MIN_EVENT_COUNT} events and a varying "
                "probability"
            )

    def build_curves(self) -> PoolCurves:
        return PoolCurves(*self._fourier_series)

    @staticmethod
    def simulated(seed: int = 0) -> "Pool":
        """Simulate one photon in seven random 4-mode circuits, each with one scanned phase.

        Args:
            seed: The seed of the circuits and of the shots.

        Returns:
            A pool with 40 points of 10,000 shots for each circuit, whose `measured` is False.

        Example:
            >>> Pool.simulated().counts.shape
            (7, 40, 4)
        """
        setting_count = 7
        point_count = 40
        shot_count = 10_000
        state = [1, 0, 0, 0]
        generator = torch.Generator().manual_seed(seed)
        circuit = ll.Circuit(len(state)).mesh(data=True).encode([0]).mesh(data=True)
        phases = _build_phase_grid(point_count).expand(setting_count, -1)
        uniform = torch.rand(setting_count, 1, circuit.features, generator=generator)
        angles = 2 * math.pi * uniform.repeat(1, point_count, 1)
        # The middle feature is the phase between the two meshes.
        angles[..., circuit.features // 2] = phases
        unitaries = ll.PhotonicLayer(circuit, state).unitary(angles)
        counts = ll.sample(unitaries, state, shot_count, generator=generator).sum(-2)
        return Pool(
            counts=counts.numpy(),
            shots=np.full((setting_count, point_count), shot_count),
            phases=phases.numpy(),
            patterns=np.eye(len(state), dtype=int),
            device="one photon in 4 modes",
            measured=False,
        )

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        """Write the pool to an `.npz` file, without pickles.

        Args:
            path: The file to write.
            overwrite: Replace the file if it exists.

        Raises:
            RunError: If the file cannot be written, or exists and `overwrite` is not set.
        """
        path = expand_path(path)
        metadata = {
            "version": _FORMAT_VERSION,
            "device": self.device,
            "source": "measured" if self.measured else "simulated",
        }
        arrays = {name: getattr(self, name) for name in _ARRAY_NAMES}
        buffer = io.BytesIO()
        np.savez_compressed(buffer, meta=json.dumps(metadata), **arrays)
        write_files(path.parent, {path.name: buffer.getvalue()}, overwrite=overwrite)

    @staticmethod
    def load(path: PathLike) -> "Pool":
        """Read a pool from a file in the format of `save`.

        Args:
            path: The `.npz` file.

        Returns:
            The pool.

        Raises:
            DataError: If the file is missing or damaged, or does not hold a valid pool.
        """
        path = expand_path(path)
        content = read_unpacked(path)
        try:
            with zipfile.ZipFile(content) as archive:
                check_file_size("its content", sum(item.file_size for item in archive.infolist()))
                arrays = {
                    name: np.lib.format.read_array(archive.open(f"{name}.npy"))
                    for name in (*_ARRAY_NAMES, "meta")
                }
            metadata = json.loads(arrays.pop("meta").item())
            if (version := metadata["version"]) != _FORMAT_VERSION:
                raise DataError(f"meta must have the version {_FORMAT_VERSION}, got {version!r}")
            if (source := metadata["source"]) not in ("measured", "simulated"):
                raise DataError(f"meta must have the source measured or simulated, got {source!r}")
            return Pool(**arrays, device=str(metadata["device"]), measured=source == "measured")
        except _READ_ERRORS as error:
            cause = f"missing: {error}" if isinstance(error, KeyError) else error
            raise DataError(f"{path}: not a usable pool ({cause})") from None

    def _check_arrays(self) -> None:
        counts = self.counts
        has_valid_shapes = (
            counts.ndim == 3
            and self.patterns.ndim == 2
            and self.shots.shape == self.phases.shape == counts.shape[:2]
            and len(self.patterns) == counts.shape[2]
        )
        if not has_valid_shapes:
            raise DataError(
                "a pool needs counts (settings, points, patterns), shots and phases (settings, "
                f"points) and patterns (patterns, modes), got {counts.shape}, {self.shots.shape}, "
                f"{self.phases.shape} and {self.patterns.shape}"
            )
        is_invalid = (counts < 0).any(-1) | (self.shots <= 0) | (counts.sum(-1) > self.shots)
        if is_invalid.any():
            setting, point = np.argwhere(is_invalid)[0]
            raise DataError(
                "a pool's shots must be positive, and each point's counts must be between 0 and "
                f"its shots in sum; got {counts[setting, point].sum()} counts and "
                f"{self.shots[setting, point]} shots at point {point} of setting {setting}"
            )
        phase_range = np.ptp(self.phases, axis=-1).max() if self.phases.size else 0
        if phase_range > _MAX_PHASE_RANGE:
            raise DataError(
                f"a pool's phases must be in radians and span at most 8π, got {phase_range:g}"
            )

    @cached_property
    def _fourier_series(self) -> tuple[Tensor, Tensor]:
        coefficients = [torch.empty(0, 2 * _FOURIER_ORDER)]
        setting_indices = []
        for setting in range(len(self.counts)):
            coefficients.append(self._fit_setting(setting))
            setting_indices += [setting] * len(coefficients[-1])
        return torch.cat(coefficients), torch.tensor(setting_indices, dtype=torch.long)

    def _fit_setting(self, setting: int) -> Tensor:
        """Fit the curves of one device setting, each with mean 0 and variance 1 over a period."""
        counts = self.counts[setting]
        harmonics = _compute_harmonics(torch.tensor(self.phases[setting])).numpy()
        design = np.column_stack([harmonics, np.ones(len(harmonics))])
        if (rank := np.linalg.matrix_rank(design)) < design.shape[1]:
            raise DataError(
                f"setting {setting} of the pool needs at least {design.shape[1]} different "
                f"phases, got {rank}"
            )
        is_used = self.patterns.any(-1) & (counts.sum(0) >= _MIN_EVENT_COUNT)
        frequencies = counts[:, is_used] / self.shots[setting][:, None]
        # The last row of the solution is the constant term.
        coefficients = torch.tensor(np.linalg.lstsq(design, frequencies)[0][:-1].T)
        curves = coefficients @ _compute_harmonics(_build_phase_grid(_GRID_SIZE)).T
        deviations = curves.square().mean(1, keepdim=True).sqrt()
        return (coefficients / deviations)[deviations[:, 0] > 1e-12].float()


def _build_phase_grid(point_count: int) -> Tensor:
    return torch.arange(point_count, dtype=torch.float64) * 2 * math.pi / point_count


def _compute_harmonics(phases: Tensor) -> Tensor:
    angles = phases[..., None] * torch.arange(1, _FOURIER_ORDER + 1, device=phases.device)
    return torch.cat([angles.cos(), angles.sin()], -1)
