"""Factor the model one layer at a time, with Stage I. Only one layer's activations are in memory.

The dense model's states advance through the layers, and with the setting `sequential` so do the
compressed model's. Both are lists of batches: the calibration windows, then the validation windows.
"""

from collections import defaultdict
from functools import partial

import torch
from torch import Tensor, nn

from lightloom.compress._checkpoints import CheckpointStore, TensorDict
from lightloom.compress._context import CompressionContext, create_generator
from lightloom.compress._factorization.budget import Ranks
from lightloom.compress._factorization.factors import (
    add_damping,
    balance_factors,
    factorize_matrix,
    fit_ridge_regression,
    get_diagonal,
)
from lightloom.compress._factorization.gains import GatedProjection, create_gain
from lightloom.compress._factorization.statistics import (
    GradientStatistics,
    InputStatistics,
    MomentAccumulator,
    select_input_groups,
)
from lightloom.compress._model.decoder import Hook, LayerState
from lightloom.compress._model.structure import DOWN, MLP_ROLES, MatrixSpec
from lightloom.compress._records import track_progress
from lightloom.compress._training.mlp import (
    CurvatureLoss,
    MLPExamples,
    MLPLoss,
    PaperLoss,
    train_mlp,
)


def fit_layers(
    context: CompressionContext, gradients: GradientStatistics, ranks: Ranks, store: CheckpointStore
) -> dict[int, list[list[float]]]:
    """Replace each matrix of `ranks` by a fitted `GatedProjection`.

    Returns:
        The validation history of `train_mlp`, by layer.
    """
    settings = context.settings
    first_layer = min(matrix.layer for matrix in ranks)
    last_layer = max(matrix.layer for matrix in ranks)
    dense_states: list[LayerState] = []
    if settings.needs_activations and not store.contains(f"layer{last_layer}"):
        dense_states += context.embed_windows(context.windows.calibration)
        if settings.local_steps:
            dense_states += context.embed_windows(context.windows.validation)
    compressed_states: list[LayerState] | None = None
    histories = {}
    stage = "Stage I" if settings.local_steps else "Factoring"
    for layer in track_progress(stage, range(last_layer + 1), context.on_progress):
        if settings.sequential and layer == first_layer:
            compressed_states = list(dense_states)
        name = f"layer{layer}"
        layer_ranks = {matrix: rank for matrix, rank in ranks.items() if matrix.layer == layer}
        if layer_ranks and not store.contains(name):
            fitter = _LayerFitter(context, gradients, layer_ranks, dense_states, compressed_states)
            store.write_replicated(name, fitter.fit())
            del fitter
        else:
            context.advance_states(dense_states, layer)
        if layer_ranks:
            # A new result is read back too, so that a resumed run continues from the same state.
            checkpoint = store.read(name)
            for matrix in layer_ranks:
                _load_projection(context, matrix, checkpoint)
            if "history" in checkpoint:
                histories[layer] = checkpoint["history"].tolist()
        if compressed_states is not None:
            context.advance_states(compressed_states, layer)
    return histories


@torch.no_grad()
def attach_gain(context: CompressionContext, matrix: MatrixSpec) -> None:
    """Give the projection of `matrix` a new gain of the kind that the settings name."""
    projection = context.decoder.get_module(matrix)
    generator = create_generator(context.seed, matrix.path)
    projection.gain = create_gain(len(projection.reduce), context.settings, context.pool, generator)
    gain = projection.to(context.decoder.device).compute_gain()
    # The paper lets the random gain perturb its truncated SVD. Fitted factors are preserved.
    if gain is not None and context.settings.start != "svd":
        projection.reduce /= gain[:, None]


def _install_projection(
    context: CompressionContext,
    matrix: MatrixSpec,
    expand: Tensor,
    reduce: Tensor,
    input_scale: Tensor,
) -> None:
    decoder = context.decoder
    projection = GatedProjection(expand, reduce, input_scale, decoder.get_module(matrix).bias, None)
    decoder.model.set_submodule(matrix.path, projection.to(decoder.device))
    attach_gain(context, matrix)


def _load_projection(
    context: CompressionContext, matrix: MatrixSpec, checkpoint: TensorDict
) -> None:
    prefix = f"{matrix.role}/"
    state = {
        name.removeprefix(prefix): tensor.clone()
        for name, tensor in checkpoint.items()
        if name.startswith(prefix)
    }
    # Attaching a gain rescales `reduce` in place.
    reduce = state["reduce"].clone()
    _install_projection(context, matrix, state["expand"], reduce, state["input_scale"])
    context.decoder.get_module(matrix).load_state_dict(state)


class _LayerFitter:
    """Fit the matrices of one layer, and advance the dense states past it."""

    def __init__(
        self,
        context: CompressionContext,
        gradients: GradientStatistics,
        ranks: Ranks,
        dense_states: list[LayerState],
        compressed_states: list[LayerState] | None,
    ) -> None:
        decoder = context.decoder
        self._context = context
        self._decoder = decoder
        self._gradients = gradients
        self._ranks = ranks
        self._layer = next(iter(ranks)).layer
        self._dense_states = dense_states
        self._compressed_states = compressed_states
        self._dense_input_states = [] if compressed_states is None else list(dense_states)
        self._calibration_batch_count = len(context.split_batches(context.windows.calibration))
        self._groups = select_input_groups(decoder, self._layer, ranks)
        self._mlp_matrices = decoder.get_mlp_matrices(self._layer)
        self._dense_mlp = {
            role: decoder.get_module(matrix) for role, matrix in self._mlp_matrices.items()
        }
        self._mlp_inputs: list[Tensor] = []
        self._mlp_targets: list[Tensor] = []
        # These two are indexed by the first matrix of a group.
        self._statistics = {
            first: InputStatistics(context, gradients, first.in_features, context.settings.start)
            for first, *_ in self._groups
        }
        self._dense_activations: dict[MatrixSpec, list[Tensor]] = defaultdict(list)

    def fit(self) -> TensorDict:
        """Install and train the projections. Return their state and Stage I's history."""
        mlp_groups = [group for group in self._groups if group[0].role in MLP_ROLES]
        with torch.no_grad():
            self._run_dense_layer()
            for group in self._groups:
                if [group] == mlp_groups[:1] and self._compressed_states is not None:
                    self._use_compressed_mlp_inputs(self._compressed_states)
                self._factorize_group(group)
        checkpoint = {}
        if mlp_groups and self._context.settings.local_steps:
            checkpoint["history"] = self._train_mlp()
        for matrix in self._ranks:
            checkpoint |= self._decoder.get_module(matrix).state_dict(prefix=f"{matrix.role}/")
        return checkpoint

    def _run_dense_layer(self) -> None:
        decoder = self._decoder
        validation_hooks: dict[nn.Module, Hook] = {decoder.get_mlp(self._layer): self._record_mlp}
        calibration_hooks = validation_hooks | {
            decoder.get_module(first): partial(self._record_group, first)
            for first in self._statistics
        }
        for index, state in enumerate(self._dense_states):
            is_calibration = index < self._calibration_batch_count
            with decoder.register_hooks(calibration_hooks if is_calibration else validation_hooks):
                self._dense_states[index] = self._context.run_layer(state, self._layer)

    def _record_mlp(self, x: Tensor, output: Tensor) -> None:
        self._mlp_inputs.append(x.to("cpu", self._decoder.dtype))
        self._mlp_targets.append(output.cpu())

    def _record_group(self, first: MatrixSpec, x: Tensor, output: Tensor) -> None:
        if self._compressed_states is None:
            self._statistics[first].add_batch(x)
        elif first.role != DOWN:
            activation = output if self._decoder.writes_residual(first) else x
            self._dense_activations[first].append(activation.to("cpu", self._decoder.dtype))

    def _use_compressed_mlp_inputs(self, compressed_states: list[LayerState]) -> None:
        """Give the MLP the compressed model's inputs, and targets that cancel its error so far."""
        for index, state in enumerate(compressed_states):
            x, residual = self._decoder.run_without_mlp(state, self._layer)
            self._mlp_inputs[index] = x.to("cpu", self._decoder.dtype)
            if self._decoder.is_additive(self._layer):
                self._mlp_targets[index] = self._dense_states[index].hidden - residual.cpu()

    def _factorize_group(self, group: list[MatrixSpec]) -> None:
        settings = self._context.settings
        statistics = self._statistics[group[0]]
        weights = [self._decoder.get_module(matrix).weight.double() for matrix in group]
        cross_moment = None
        if self._compressed_states is not None:
            cross_moment = self._measure_cross_moment(group, self._compressed_states)
        moment = statistics.compute_moment()
        if cross_moment is not None and moment.ndim == 2:
            # With few tokens for each input, an undamped regression would fit mostly noise.
            ridge = settings.ridge + len(moment) / self._context.windows.calibration.numel()
            stacked_weights = fit_ridge_regression(torch.cat(weights), moment, cross_moment, ridge)
            weights = list(stacked_weights.split([matrix.out_features for matrix in group]))
        input_scale = torch.ones_like(get_diagonal(moment))
        if settings.optimiser == "rotated":
            variances = add_damping(get_diagonal(moment), 1.0)
            input_scale = (variances.median() / variances).sqrt()
        for matrix, weight in zip(group, weights, strict=True):
            weightings = statistics.compute_weightings(matrix, moment)
            expand, reduce = factorize_matrix(weight, self._ranks[matrix], *weightings)
            expand, reduce = balance_factors(expand, reduce / input_scale)
            _install_projection(self._context, matrix, expand, reduce, input_scale)

    def _measure_cross_moment(
        self, group: list[MatrixSpec], compressed_states: list[LayerState]
    ) -> Tensor:
        """Measure E[t xᵀ] for the compressed model's input x, and add x to the group's statistics.

        The target t stacks the outputs that the group's matrices should give.
        """
        decoder = self._decoder
        first = group[0]
        # Other groups stored their dense input, which is smaller than all their outputs.
        has_output_target = first.role == DOWN or decoder.writes_residual(first)
        target_size = first.out_features if has_output_target else first.in_features
        accumulator = MomentAccumulator(self._context, first.in_features, target_size)
        bias = decoder.get_module(first).bias
        sources = self._mlp_inputs if first.role in MLP_ROLES else compressed_states
        targets = self._mlp_targets if first.role == DOWN else self._dense_activations[first]
        for index in range(self._calibration_batch_count):
            x = decoder.compute_matrix_input(first, sources[index])
            target = targets[index]
            if has_output_target and first.role != DOWN:
                # The attention output also cancels the error of the layers below.
                error = self._dense_input_states[index].hidden - compressed_states[index].hidden
                target = target + error
            if has_output_target and bias is not None:
                target = target - bias.cpu()
            self._statistics[first].add_batch(x)
            accumulator.add_batch(x, target)
        mean = accumulator.compute_mean()
        if has_output_target:
            return mean
        return torch.cat([decoder.get_module(matrix).weight.double() @ mean for matrix in group])

    def _train_mlp(self) -> Tensor:
        projections = [
            self._decoder.get_module(matrix) for matrix in self._ranks if matrix.role in MLP_ROLES
        ]
        training_loss = self._build_loss(slice(self._calibration_batch_count))
        validation_loss = self._build_loss(slice(self._calibration_batch_count, None))
        return train_mlp(self._context, self._layer, projections, training_loss, validation_loss)

    def _build_loss(self, batches: slice) -> MLPLoss:
        squared_norms = [state.hidden.square().sum(-1) for state in self._dense_states]
        examples = MLPExamples(
            inputs=_concatenate_tokens(self._mlp_inputs, batches),
            targets=_concatenate_tokens(self._mlp_targets, batches),
            squared_norms=_concatenate_tokens(squared_norms, batches),
        )
        if self._context.settings.local_loss == "paper":
            return PaperLoss(self._context, self._layer, examples, self._dense_mlp)
        curvature = self._gradients.read_curvature(self._mlp_matrices[DOWN])
        return CurvatureLoss(self._context, self._layer, examples, curvature)


def _concatenate_tokens(tensors: list[Tensor], batches: slice) -> Tensor:
    # A process can have no validation batch. The empty tensor then gives the result its shape.
    return torch.cat([tensors[0][:0], *tensors[batches]]).flatten(0, 1)
