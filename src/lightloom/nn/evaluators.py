"""The evaluator interface, which maps a layer's inputs to its readout, and the exact evaluators."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightloom.backends.devices import CPU, uses_triton
from lightloom.backends.fock_index import IntArray
from lightloom.backends.measurement import get_success_floor
from lightloom.backends.operation import can_inspect
from lightloom.backends.operation_counter import count_evaluations, get_active_counter
from lightloom.backends.primitives import can_read_under_transforms, read_under_transforms
from lightloom.backends.torch_compat import is_jit_tracing, is_transformed
from lightloom.fock.columns import InputFunction, LayerInputs
from lightloom.nn.inputs import convert_to_float64, select_rows

# At or below this success probability, cancellation and underflow limit float32's accuracy.
MIN_FLOAT32_SUCCESS = 1e-6
# Below this typical success probability, so many rows need float64 that float32 is skipped.
_MIN_TYPICAL_FLOAT32_SUCCESS = 10 * MIN_FLOAT32_SUCCESS

type TensorFunction = Callable[[Tensor], Tensor]
type OutcomeFunction = Callable[[], IntArray]


class ReadoutResult(NamedTuple):
    """The result of an evaluation, with one row for each row of the inputs.

    Attributes:
        values: Shaped (batch, output_size), in the precision of the inputs.
        success_probability: The probability of passing post-selection, shaped (batch,). It may be
            None unless it was requested, and float64 where float32 could underflow.
        accepted_shots: How many shots passed, as int64 on the CPU. None for an exact result.
    """

    values: Tensor
    success_probability: Tensor | None = None
    accepted_shots: Tensor | None = None

    def get_success(self) -> Tensor:
        """Return the success probability of an evaluation with `need_success=True`."""
        assert self.success_probability is not None
        return self.success_probability


class Evaluator(ABC):
    """A readout bound to one experiment.

    Args:
        output_size: The number of columns.
        get_outcomes: Returns the outcome that each column stands for.
        working_size: An estimate of the real numbers in one row's intermediate tensors, which sets
            the chunk size of large batches. 0 if the only tensor is the result of a kernel.
    """

    def __init__(
        self, output_size: int, get_outcomes: OutcomeFunction, working_size: int = 0
    ) -> None:
        self.output_size = output_size
        self.get_outcomes = get_outcomes
        self.working_size = working_size

    @abstractmethod
    def evaluate(self, inputs: LayerInputs, need_success: bool) -> ReadoutResult:
        """Evaluate the readout. Without `need_success`, the success probability may be omitted."""


class EvaluatorWrapper(Evaluator):
    """The base of evaluators that change how `inner` is called, and keep its columns."""

    def __init__(self, inner: Evaluator) -> None:
        super().__init__(inner.output_size, inner.get_outcomes, inner.working_size)
        self.inner = inner


class CountingEvaluator(EvaluatorWrapper):
    """Reports each evaluated row to the active `OperationCounter`."""

    def evaluate(self, inputs: LayerInputs, need_success: bool) -> ReadoutResult:
        if get_active_counter() is None:
            return self.inner.evaluate(inputs, need_success)
        row_count = len(inputs.features)
        return count_evaluations(row_count, self.inner.evaluate, inputs, need_success)


class PositiveEvaluator(EvaluatorWrapper):
    """Replaces probabilities of exactly 0 by 1e-30.

    A trained noise parameter at its bound makes some outcomes impossible, and a log-likelihood
    would then be NaN.
    """

    def evaluate(self, inputs: LayerInputs, need_success: bool) -> ReadoutResult:
        values, success, accepted_shots = self.inner.evaluate(inputs, need_success)
        return ReadoutResult(values + (values == 0) * 1e-30, success, accepted_shots)


class ExactEvaluator(Evaluator):
    """Evaluates `reduce(compute(inputs))`, for an experiment without post-selection."""

    def __init__(
        self,
        output_size: int,
        get_outcomes: OutcomeFunction,
        compute: InputFunction,
        reduce: TensorFunction | None = None,
        working_size: int = 0,
    ) -> None:
        super().__init__(output_size, get_outcomes, working_size)
        self._compute = compute
        self._reduce = reduce

    def evaluate(self, inputs: LayerInputs, need_success: bool) -> ReadoutResult:
        values = self._compute(inputs)
        if self._reduce is not None:
            values = self._reduce(values)
        if need_success:
            return ReadoutResult(values, inputs.features.new_ones(values.shape[0]))
        return ReadoutResult(values)


class PostselectedEvaluator(Evaluator):
    """Divides sums over the accepted outcomes by the success probability.

    Float32 rows at or below `MIN_FLOAT32_SUCCESS` are evaluated again in float64. Where the host
    cannot read the success probability, as on a GPU or in a traced graph, all rows use float64.
    So they do if `typical_success` predicts that most would be evaluated twice.
    Under a `torch.func` transform, all rows use float64 if any needs it.
    """

    def __init__(
        self,
        output_size: int,
        get_outcomes: OutcomeFunction,
        is_distribution: bool,
        working_size: int = 0,
        typical_success: float = 1.0,
    ) -> None:
        self._skips_float32 = typical_success < _MIN_TYPICAL_FLOAT32_SUCCESS
        super().__init__(output_size, get_outcomes, working_size * (1 + self._skips_float32))
        self._is_distribution = is_distribution

    @abstractmethod
    def compute_sums(self, inputs: LayerInputs) -> tuple[Tensor, Tensor]:
        """Return the unnormalised values and the success probability."""

    def divide_sums(self, sums: Tensor, success: Tensor) -> Tensor:
        """Return the conditional values, given that no success probability is small."""
        return sums / success[:, None]

    def normalise_sums(self, sums: Tensor, success: Tensor) -> Tensor:
        """Return the conditional values for any success probability, including 0."""
        return compute_conditional_values(sums, success, self._is_distribution)

    def evaluate(self, inputs: LayerInputs, need_success: bool) -> ReadoutResult:
        features = inputs.features
        if self._skips_float32 or features.dtype == torch.float64:
            return self._evaluate_in_float64(inputs)
        if not can_read_on_host(features):
            if can_read_under_transforms(features):
                sums, success = self.compute_sums(inputs)
                if (read_under_transforms(success) > MIN_FLOAT32_SUCCESS).all():
                    return ReadoutResult(self.divide_sums(sums, success), success)
            return self._evaluate_in_float64(inputs)
        sums, success = self.compute_sums(inputs)
        is_inexact = success.numpy(force=True) <= MIN_FLOAT32_SUCCESS
        if not np.count_nonzero(is_inexact):
            return ReadoutResult(self.divide_sums(sums, success), success)
        # The clamp keeps the gradient finite in the rows that are replaced.
        values = self.divide_sums(sums, success.clamp(min=MIN_FLOAT32_SUCCESS))
        return self._replace_rows(ReadoutResult(values, success), inputs, is_inexact)

    def _evaluate_in_float64(self, inputs: LayerInputs) -> ReadoutResult:
        features = inputs.features
        # Apple's GPUs have no float64.
        device = CPU if features.is_mps else features.device
        sums, success = self.compute_sums(convert_to_float64(inputs, device))
        values = self.normalise_sums(sums, success)
        if features.dtype != torch.float64:
            values = values.to(torch.complex64 if values.is_complex() else features.dtype)
        if features.is_mps:
            return ReadoutResult(values.to(features.device), success.float().to(features.device))
        return ReadoutResult(values, success)

    def _replace_rows(
        self, result: ReadoutResult, inputs: LayerInputs, is_inexact: np.ndarray
    ) -> ReadoutResult:
        indices = torch.from_numpy(np.flatnonzero(is_inexact)).to(inputs.features.device)
        exact = self._evaluate_in_float64(select_rows(inputs, indices))
        values = result.values.index_copy(0, indices, exact.values)
        if result.success_probability is None:
            return ReadoutResult(values)
        exact_success = exact.get_success()
        success = result.success_probability.to(exact_success.dtype)
        return ReadoutResult(values, success.index_copy(0, indices, exact_success))


class EnumeratedEvaluator(PostselectedEvaluator):
    """Post-selects by enumeration: `compute` returns the probability of each accepted outcome."""

    def __init__(
        self,
        output_size: int,
        get_outcomes: OutcomeFunction,
        compute: InputFunction,
        reduce: TensorFunction | None = None,
        is_distribution: bool = True,
        working_size: int = 0,
        typical_success: float = 1.0,
    ) -> None:
        super().__init__(output_size, get_outcomes, is_distribution, working_size, typical_success)
        self._compute = compute
        self._reduce = reduce

    def compute_sums(self, inputs: LayerInputs) -> tuple[Tensor, Tensor]:
        probabilities = self._compute(inputs)
        sums = probabilities if self._reduce is None else self._reduce(probabilities)
        return sums, probabilities.sum(1)


def compute_conditional_values(sums: Tensor, success: Tensor, is_distribution: bool) -> Tensor:
    """Divide `sums` by `success`. Where that is 0, a distribution is uniform and means are 0."""
    success = success[:, None]
    is_empty = success <= get_success_floor(success.dtype)
    values = sums / success.masked_fill(is_empty, torch.inf)
    return values.masked_fill(is_empty, 1 / sums.shape[1]) if is_distribution else values


def can_read_on_host(tensor: Tensor) -> bool:
    """Return whether a call may branch on values. A GPU step must not wait for the device."""
    # The CPU needs fewer tests than `can_inspect` makes, and its step is the most sensitive.
    if tensor.is_cpu:
        is_readable = not (torch.compiler.is_compiling() or is_transformed(tensor))
    else:
        is_readable = can_inspect(tensor)
    return is_readable and not (uses_triton(tensor) or is_jit_tracing())
