"""Statistics of the dense model's activations and gradients, and the spectra that they give."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from lightloom.compress._checkpoints import CheckpointStore, TensorDict
from lightloom.compress._context import CompressionContext
from lightloom.compress._factorization.factors import (
    add_damping,
    compute_spectrum,
    factorize_matrix,
)
from lightloom.compress._model.decoder import Decoder, LayerState
from lightloom.compress._model.structure import DOWN, MatrixSpec
from lightloom.compress._records import track_progress

type _GradientKind = Literal["curvature", "fisher"]

_CURVATURE_DAMPING = 0.1
_BLOCK_SIZE = 384
_ASVD_WINDOW_COUNT = 32
# ASVD adds this to its scales, and SVD-LLM to the smallest eigenvalue of a singular moment.
_EPSILON = 1e-6


def select_input_groups(
    decoder: Decoder, layer: int, matrices: Collection[MatrixSpec]
) -> list[list[MatrixSpec]]:
    """Group those of `matrices` that are in `layer` by shared input, in execution order."""
    groups = [
        [matrix for matrix in group if matrix in matrices] for group in decoder.input_groups[layer]
    ]
    return [group for group in groups if group]


class MomentAccumulator:
    """The mean of t xᵀ over tokens and processes; without `target_size`, that of x xᵀ."""

    def __init__(
        self, context: CompressionContext, input_size: int, target_size: int | None = None
    ) -> None:
        self._processes = context.processes
        self._is_symmetric = target_size is None
        self._token_count = 0
        self._sum = torch.zeros(
            target_size or input_size,
            input_size,
            dtype=torch.float64,
            device=context.decoder.device,
        )

    def add_batch(self, x: Tensor, target: Tensor | None = None) -> None:
        x = x.flatten(0, -2).to(self._sum.device, torch.float32)
        self._token_count += len(x)
        if target is not None:
            self._sum += target.flatten(0, -2).to(x).T @ x
            return
        # The moment is symmetric, so only the blocks of its upper triangle are multiplied.
        for start in range(0, x.shape[1], _BLOCK_SIZE):
            rows = slice(start, start + _BLOCK_SIZE)
            self._sum[rows, start:] += x[:, rows].T @ x[:, start:]

    def compute_mean(self) -> Tensor:
        mean = self._processes.compute_mean(self._sum, self._token_count)
        return mean.triu() + mean.triu(1).T if self._is_symmetric else mean


class GradientStatistics:
    """Statistics of the loss's gradients. The constructor measures and stores those needed."""

    def __init__(self, context: CompressionContext, matrices: Sequence[MatrixSpec]) -> None:
        self._context = context
        self._layers = sorted({matrix.layer for matrix in matrices})
        # Stage I weights an MLP's output by its curvature, even if its down matrix stays dense.
        self._matrices = [
            matrix
            for matrix in context.decoder.matrices
            if matrix in matrices or (matrix.role == DOWN and matrix.layer in self._layers)
        ]
        self._stores: dict[_GradientKind, CheckpointStore] = {}
        if context.settings.needs_curvature:
            self._store_statistics("curvature", context.windows.sensitivity)
        if context.settings.start == "fisher":
            self._store_statistics("fisher", context.windows.calibration)

    def read_curvature(self, matrix: MatrixSpec) -> Tensor:
        """Read the damped E[δ δᵀ], where δ is the loss's gradient at the matrix's output.

        If the output is wider than the hidden state, only the diagonal is measured.
        """
        return add_damping(self._read_statistic("curvature", matrix), _CURVATURE_DAMPING)

    def read_fisher(self, matrix: MatrixSpec) -> Tensor:
        """Read the mean squared gradient of a window's loss, summed over the matrix's rows."""
        return self._read_statistic("fisher", matrix)

    def _read_statistic(self, kind: _GradientKind, matrix: MatrixSpec) -> Tensor:
        checkpoint = self._stores[kind].read(f"{kind}{matrix.layer}")
        return checkpoint[matrix.role].to(self._context.decoder.device).double()

    def _store_statistics(self, kind: _GradientKind, windows: Tensor) -> None:
        paths = [matrix.path for matrix in self._matrices]
        store = self._context.store.with_key(windows.shape, paths)
        self._stores[kind] = store
        if store.contains(f"{kind}{self._layers[-1]}"):
            return
        means = self._measure_statistics(kind, windows)
        for layer in self._layers:
            checkpoint = {
                matrix.role: means[matrix] for matrix in self._matrices if matrix.layer == layer
            }
            store.write_replicated(f"{kind}{layer}", checkpoint)

    def _measure_statistics(self, kind: _GradientKind, windows: Tensor) -> dict[MatrixSpec, Tensor]:
        """Backpropagate the loss of each window separately, and average over the windows."""
        context = self._context
        decoder = context.decoder
        means: dict[MatrixSpec, Tensor] = {}

        def add_gradient(matrix: MatrixSpec, x: Tensor | None, gradient: Tensor) -> None:
            term = _compute_gradient_term(gradient, x, decoder.hidden_size)
            means[matrix] = means.get(matrix, 0) + term / len(windows)

        def watch_output(matrix: MatrixSpec, x: Tensor, output: Tensor) -> None:
            saved_input = x.detach() if kind == "fisher" else None
            output.register_hook(partial(add_gradient, matrix, saved_input))

        hooks = {
            decoder.get_module(matrix): partial(watch_output, matrix) for matrix in self._matrices
        }
        first_layer = self._layers[0]
        local_windows = context.processes.get_shard(windows).split(1)
        with decoder.register_hooks(hooks):
            for window in track_progress("Gradients", local_windows, context.on_progress):
                state = decoder.run_layers(decoder.embed_tokens(window), 0, first_layer)
                state.hidden.requires_grad_()
                features = decoder.compute_features(state, first_layer)
                loss = decoder.head.sum_cross_entropy(
                    features, window, context.windows.first_target
                )
                loss.backward()
        context.processes.all_reduce_sum(means[matrix] for matrix in self._matrices)
        return means


def _compute_gradient_term(gradient: Tensor, x: Tensor | None, max_full_size: int) -> Tensor:
    """Compute one window's Fisher information if the input `x` is given, else its curvature."""
    delta = gradient.flatten(0, -2).float()
    token_count, output_size = delta.shape
    if x is not None:
        return (delta.T @ x.flatten(0, -2).float()).square().sum(0) / token_count**2
    if output_size > max_full_size:
        return delta.square().sum(0) / token_count
    return delta.T @ delta / token_count


class InputStatistics:
    """Statistics of the input that a group of matrices shares, as the setting `start` needs."""

    def __init__(
        self,
        context: CompressionContext,
        gradients: GradientStatistics,
        input_size: int,
        start: str,
    ) -> None:
        self._context = context
        self._gradients = gradients
        self._start = start
        needs_full_moment = start in ("whitened", "swift", "curvature")
        self._moment = MomentAccumulator(context, input_size) if needs_full_moment else None
        device = context.decoder.device
        self._square_sum = torch.zeros(input_size, dtype=torch.float64, device=device)
        self._magnitude_sum = torch.zeros_like(self._square_sum)
        self._token_count = 0
        self._magnitude_token_count = 0
        # ASVD averages magnitudes over the first windows only, whichever processes hold them.
        processes = context.processes
        self._remaining_windows = len(range(processes.index, _ASVD_WINDOW_COUNT, processes.size))

    def add_batch(self, x: Tensor, _output: Tensor | None = None) -> None:
        """Add inputs (windows, length, input_size). The signature is that of a decoder hook."""
        if self._moment is not None:
            self._moment.add_batch(x)
            return
        self._square_sum += x.float().square().sum((0, 1))
        self._token_count += len(x) * x.shape[1]
        leading_windows = x[: self._remaining_windows]
        self._magnitude_sum += leading_windows.float().abs().sum((0, 1))
        self._magnitude_token_count += len(leading_windows) * x.shape[1]
        self._remaining_windows -= len(leading_windows)

    def compute_moment(self) -> Tensor:
        """Compute E[x xᵀ], or only its diagonal if `start` needs no more."""
        if self._moment is None:
            return self._context.processes.compute_mean(self._square_sum, self._token_count)
        return self._moment.compute_mean()

    def compute_weightings(
        self, matrix: MatrixSpec, moment: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """Compute the input weighting and the output weighting of the matrix's error."""
        match self._start:
            case "svd":
                return torch.ones_like(moment), None
            case "fisher":
                return self._gradients.read_fisher(matrix), None
            case "activation":
                magnitudes = self._context.processes.compute_mean(
                    self._magnitude_sum, self._magnitude_token_count
                )
                return (magnitudes.sqrt() + _EPSILON).square(), None
            case "whitened" if torch.linalg.cholesky_ex(moment).info:
                shift = _EPSILON - torch.linalg.eigvalsh(moment)[0]
                return moment + shift * torch.eye(len(moment)).to(moment), None
            case "curvature":
                damped_moment = add_damping(moment, self._context.settings.ridge)
                return damped_moment, self._gradients.read_curvature(matrix)
        return moment, None


class SpectrumCache:
    """The weighted spectrum of each matrix. The constructor measures and stores what is missing.

    Rules that search for ranks also get each matrix's factors at its highest rank.
    """

    def __init__(
        self,
        context: CompressionContext,
        gradients: GradientStatistics,
        matrices: Sequence[MatrixSpec],
    ) -> None:
        settings = context.settings
        self._context = context
        self._gradients = gradients
        self._matrices = matrices
        self._is_sensitivity = settings.ranks == "sensitivity"
        self._start = "curvature" if self._is_sensitivity else settings.start
        windows = (
            context.windows.sensitivity if self._is_sensitivity else context.windows.calibration
        )
        self.store = context.store.with_key(
            self._is_sensitivity,
            self._start,
            windows.shape,
            (settings.ridge, context.windows.sensitivity.shape),
            [matrix.path for matrix in matrices],
        )
        last_layer = matrices[-1].layer
        if self.store.contains(self._get_name(last_layer)):
            return
        states = context.embed_windows(windows)
        for layer in track_progress("Spectra", range(last_layer + 1), context.on_progress):
            name = self._get_name(layer)
            if self.store.contains(name):
                context.advance_states(states, layer)
            else:
                self.store.write_replicated(name, self._measure_layer(states, layer))

    def read_spectrum(self, matrix: MatrixSpec) -> Tensor:
        """Read the error that dropping each singular component would add."""
        return self._read_layer(matrix.layer)[f"{matrix.role}.energies"].clone()

    def read_importance(self, layer: int) -> float:
        """Read the mean cosine distance between the layer's input and its output."""
        return float(self._read_layer(layer)["importance"])

    def read_factors(self, matrix: MatrixSpec, rank: int) -> tuple[Tensor, Tensor]:
        checkpoint = self._read_layer(matrix.layer)
        expand = checkpoint[f"{matrix.role}.expand"]
        reduce = checkpoint[f"{matrix.role}.reduce"]
        return expand[:, :rank], reduce[:rank]

    @staticmethod
    def _get_name(layer: int) -> str:
        return f"survey{layer}"

    def _read_layer(self, layer: int) -> TensorDict:
        return self.store.read(self._get_name(layer))

    def _measure_layer(self, states: list[LayerState], layer: int) -> TensorDict:
        """Measure one layer, and advance `states` past it."""
        context = self._context
        decoder = context.decoder
        groups = select_input_groups(decoder, layer, self._matrices)
        statistics = {
            group[0]: InputStatistics(context, self._gradients, group[0].in_features, self._start)
            for group in groups
        }
        hooks = {
            decoder.get_module(first): inputs.add_batch for first, inputs in statistics.items()
        }
        input_states = list(states)
        with decoder.register_hooks(hooks):
            context.advance_states(states, layer)
        distances = torch.cat(
            [
                1 - torch.cosine_similarity(before.hidden, after.hidden, -1).flatten()
                for before, after in zip(input_states, states, strict=True)
            ]
        )
        checkpoint = {"importance": context.processes.compute_mean(distances.sum(), len(distances))}
        for group in groups:
            inputs = statistics[group[0]]
            moment = inputs.compute_moment()
            for matrix in group:
                weight = decoder.get_module(matrix).weight.double()
                weightings = inputs.compute_weightings(matrix, moment)
                checkpoint[f"{matrix.role}.energies"] = compute_spectrum(weight, *weightings)
                if not self._is_sensitivity:
                    expand, reduce = factorize_matrix(weight, matrix.max_rank, *weightings)
                    checkpoint[f"{matrix.role}.expand"] = expand.float()
                    checkpoint[f"{matrix.role}.reduce"] = reduce.float()
        return checkpoint
