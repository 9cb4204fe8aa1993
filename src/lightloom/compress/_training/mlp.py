"""Stage I: train the factors of one MLP to reproduce its targets."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lightloom.compress._checkpoints import TensorDict
from lightloom.compress._context import CompressionContext, create_generator
from lightloom.compress._factorization.factors import compute_root
from lightloom.compress._factorization.gains import GatedProjection, cache_gains
from lightloom.compress._model.structure import DOWN, GATE, MLP_ROLES, UP, get_activation
from lightloom.compress._training.optimizer import FactorOptimizer

_VALIDATION_COUNT = 5
_MAX_CACHE_BYTES = 2**30
_MICRO_BATCH_TOKENS = 8192
_COSINE_WEIGHT = 0.1
_DOWN_INPUT = "down_input"


@dataclass(frozen=True)
class MLPExamples:
    """This process's tokens, one in each row.

    Attributes:
        inputs: The MLP's input.
        targets: The output that it should give.
        squared_norms: The squared norm of the dense layer's output.
    """

    inputs: Tensor
    targets: Tensor
    squared_norms: Tensor


def compute_paper_distance(
    student: Tensor, teacher: Tensor, teacher_sum_of_squares: Tensor, token_count: int
) -> Tensor:
    """Compute these tokens' term of the paper's distance D: relative error plus cosine distance.

    `teacher_sum_of_squares` and `token_count` are those of the whole batch, so the terms of its
    micro-batches add up to D.
    """
    student = student.float()
    teacher = teacher.float()
    relative_error = (student - teacher).square().sum() / (teacher_sum_of_squares.float() + 1e-8)
    cosine_distance = (1 - torch.cosine_similarity(student, teacher, -1)).sum()
    return relative_error + _COSINE_WEIGHT * cosine_distance / token_count


class MLPLoss(ABC):
    """The loss of one MLP on a set of examples."""

    def __init__(self, context: CompressionContext, layer: int, examples: MLPExamples) -> None:
        self.examples = examples
        self._context = context
        self._decoder = context.decoder
        self._mlp = context.decoder.get_mlp(layer)

    def evaluate_batch(self, rows: Tensor, token_count: int) -> Tensor:
        """Return this process's terms of the loss and of the gate's distance.

        `token_count` is the size of the batch over all processes. If gradients are enabled, this
        also runs the backward pass.
        """
        total = torch.zeros(2, device=self._decoder.device)
        for loss, gate_distance in self._compute_terms(
            rows.split(_MICRO_BATCH_TOKENS), token_count
        ):
            if loss.requires_grad:
                loss.backward()
            total += torch.stack([loss, gate_distance]).detach()
        return total

    @abstractmethod
    def _compute_terms(
        self, micro_batches: Sequence[Tensor], token_count: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the loss and the gate's distance (NaN if it is not measured) by micro-batch."""


class CurvatureLoss(MLPLoss):
    """The MLP's squared output error, weighted by the curvature of the language-model loss."""

    def __init__(
        self, context: CompressionContext, layer: int, examples: MLPExamples, curvature: Tensor
    ) -> None:
        super().__init__(context, layer, examples)
        root = compute_root(curvature / curvature.diagonal().mean())
        self._root = root.T.to(context.decoder.dtype)

    def _compute_terms(
        self, micro_batches: Sequence[Tensor], token_count: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        device = self._decoder.device
        examples = self.examples
        for rows in micro_batches:
            with self._decoder.autocast():
                outputs = self._mlp(examples.inputs[rows].to(device))
                errors = (outputs - examples.targets[rows].to(device)) @ self._root
            # Later layers normalise the hidden state, so an error counts relative to its norm.
            losses = errors.float().square().sum(1) / examples.squared_norms[rows].to(device)
            loss = losses.sum() / token_count
            yield loss, torch.full_like(loss, torch.nan)


class PaperLoss(MLPLoss):
    """The paper's weighted distances from the dense MLP's output, up output and down output."""

    def __init__(
        self,
        context: CompressionContext,
        layer: int,
        examples: MLPExamples,
        dense_modules: dict[str, nn.Linear],
    ) -> None:
        super().__init__(context, layer, examples)
        matrices = self._decoder.get_mlp_matrices(layer)
        self._teacher = dense_modules
        self._student = {role: self._decoder.get_module(matrices[role]) for role in MLP_ROLES}
        self._activation = get_activation(self._mlp)
        self._cache: TensorDict | None = None
        # The teacher has three activations of the intermediate size.
        cache_bytes = 3 * examples.inputs[:, 0].nbytes * dense_modules[UP].out_features
        if cache_bytes <= _MAX_CACHE_BYTES:
            self._cache = self._run_teacher(torch.arange(len(examples.inputs)))

    def _compute_terms(
        self, micro_batches: Sequence[Tensor], token_count: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        teachers = [self._run_teacher(rows) for rows in micro_batches]
        sums_of_squares = {
            role: self._context.processes.compute_sum(
                sum(teacher[role].float().square().sum() for teacher in teachers)
            )
            for role in MLP_ROLES
        }
        output_weight, up_weight, down_weight = self._context.settings.local_weights
        for rows, teacher in zip(micro_batches, teachers, strict=True):
            targets = {
                role: (teacher[role], sums_of_squares[role], token_count) for role in MLP_ROLES
            }
            inputs = self.examples.inputs[rows].to(self._decoder.device)
            with self._decoder.autocast():
                gate = self._student[GATE](inputs)
                up = self._student[UP](inputs)
                output = self._student[DOWN](self._activation(gate) * up)
                teacher_forced_output = self._student[DOWN](teacher[_DOWN_INPUT])
            loss = (
                output_weight * compute_paper_distance(output, *targets[DOWN])
                + up_weight * compute_paper_distance(up, *targets[UP])
                + down_weight * compute_paper_distance(teacher_forced_output, *targets[DOWN])
            )
            if loss.requires_grad:
                yield loss, torch.full_like(loss, torch.nan)
            else:
                yield loss, compute_paper_distance(gate, *targets[GATE])

    @torch.no_grad()
    def _run_teacher(self, rows: Tensor) -> TensorDict:
        if self._cache is not None:
            return {name: values[rows] for name, values in self._cache.items()}
        inputs = self.examples.inputs[rows].to(self._decoder.device)
        targets = self.examples.targets[rows].to(self._decoder.device)
        with self._decoder.autocast():
            gate = self._teacher[GATE](inputs)
            up = self._teacher[UP](inputs)
            return {GATE: gate, UP: up, _DOWN_INPUT: self._activation(gate) * up, DOWN: targets}


def train_mlp(
    context: CompressionContext,
    layer: int,
    projections: Sequence[GatedProjection],
    training_loss: MLPLoss,
    validation_loss: MLPLoss,
) -> Tensor:
    """Train `projections`, and restore the weights with the lowest validation loss.

    Returns:
        One row of (step, loss, gate's distance) for each validation.
    """
    step_count = context.settings.local_steps
    optimizer = FactorOptimizer(context, projections, context.settings.local_rate, step_count)
    batch_size = min(context.settings.local_batch, context.windows.calibration.numel())
    batches = _sample_batches(context, layer, batch_size)
    validation_interval = math.ceil(step_count / _VALIDATION_COUNT)
    history: list[tuple[int, float, float]] = []
    best_values: list[Tensor] = []
    for step in range(step_count + 1):
        if step > 0:
            with cache_gains(projections):
                training_loss.evaluate_batch(next(batches), batch_size)
            optimizer.step(step - 1)
        if step == 0 or (step_count - step) % validation_interval == 0:
            loss, gate_distance = _validate_mlp(context, validation_loss)
            if all(loss < earlier_loss for _, earlier_loss, _ in history):
                best_values = [parameter.detach().clone() for parameter in optimizer.parameters]
            history.append((step, loss, gate_distance))
    for parameter, value in zip(optimizer.parameters, best_values, strict=True):
        parameter.detach().copy_(value)
    return torch.tensor(history)


@torch.no_grad()
def _validate_mlp(context: CompressionContext, loss: MLPLoss) -> list[float]:
    rows = torch.arange(len(loss.examples.inputs))
    terms = loss.evaluate_batch(rows, context.windows.validation.numel())
    return context.processes.compute_sum(terms).tolist()


def _sample_batches(context: CompressionContext, layer: int, batch_size: int) -> Iterator[Tensor]:
    """Yield this process's rows of each batch. Batches do not depend on the process count."""
    processes = context.processes
    calibration = context.windows.calibration
    length = calibration.shape[1]
    generator = create_generator(context.seed, "tokens", layer)
    while True:
        order = torch.randperm(calibration.numel(), generator=generator)
        for start in range(0, len(order) - batch_size + 1, batch_size):
            batch = order[start : start + batch_size]
            # Window w is window w // size of the process w % size.
            tokens = batch[batch // length % processes.size == processes.index]
            yield tokens // length // processes.size * length + tokens % length
