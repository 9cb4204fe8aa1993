"""Run a model one layer at a time, with the arguments that its own forward pass gives each layer.

`Decoder` checks on two different batches that this replay reproduces the model's logits.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self
from unittest.mock import patch

import torch
from torch import Tensor, nn

from lightloom._errors import RunError
from lightloom.compress._model.attention import enable_blocked_attention
from lightloom.compress._model.head import OutputHead
from lightloom.compress._model.structure import DOWN, MLP_ROLES, MatrixSpec, find_matrices

type Hook = Callable[[Tensor, Tensor], Tensor | None]
type LayerArguments = tuple[tuple[Any, ...], dict[str, Any]]

# The keyword argument in which transformers passes keys and values from one layer to later ones.
_SHARED_KV_ARGUMENT = "shared_kv_states"
_PROBE_SHAPE = (2, 8)
# The largest relative error of replayed logits, and the distance from 1 at which a fitted logit
# scale is taken for rounding error.
_REPLAY_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.05}
_SCALE_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 0.02}
# Features are multiplied by these. At the first, a soft cap is linear; at the second, saturated.
_SMALL_MULTIPLIER = 2.0**-12
_LARGE_MULTIPLIER = 2.0**5


@dataclass(frozen=True)
class LayerState:
    """All that a decoder layer needs to process one batch of windows.

    Attributes:
        hidden: The hidden states, (windows, length, hidden_size) in float32.
        arguments: The other arguments of each layer. They can depend on the batch's tokens.
        shared_kv: The keys and values that earlier layers computed for later ones.
    """

    hidden: Tensor
    arguments: list[LayerArguments]
    shared_kv: dict[Any, tuple[Tensor, ...]] = field(default_factory=dict)

    def to(self, device: torch.device | str) -> Self:
        """Move the activations to `device`. The arguments stay on the model's device."""
        shared_kv = {
            key: tuple(tensor.to(device) for tensor in tensors)
            for key, tensors in self.shared_kv.items()
        }
        return replace(self, hidden=self.hidden.to(device), shared_kv=shared_kv)


class _StopForward(Exception):
    """Ends a forward pass once the requested activation is known."""


class Decoder:
    """A frozen causal language model that runs one layer at a time, on windows without padding.

    Attributes:
        dtype: The dtype of matrix products. Hidden states are always float32.
        input_groups: For each layer, the groups of matrices with one input, in execution order.
        shares_kv: Whether layers pass their keys and values on to later ones.
        has_token_arguments: Whether the layers' arguments depend on the tokens.

    Raises:
        RunError: If running the layers separately does not reproduce the model's logits.
    """

    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        self.model = model.eval().requires_grad_(False)
        self.dtype = dtype
        self.device: torch.device = model.device
        self.matrices = find_matrices(model)
        self.layers: nn.ModuleList = model.base_model.layers
        self.hidden_size: int = model.get_output_embeddings().in_features
        self.soft_cap: float | None = getattr(model.config, "final_logit_softcapping", None)
        self.input_groups: list[list[list[MatrixSpec]]] = []
        self.shares_kv = False
        self.has_token_arguments = False
        self._logit_scale = 1.0
        self._additive_layers: set[int] = set()
        enable_blocked_attention(model)
        # On a CPU, LayerNorm refuses float32 hidden states if its weights have another dtype.
        for module in model.modules():
            if isinstance(module, nn.LayerNorm):
                module.float()

        vocabulary_size = model.get_output_embeddings().out_features
        generator = torch.Generator().manual_seed(0)
        probes = torch.randint(vocabulary_size, (2, *_PROBE_SHAPE), generator=generator)
        with torch.no_grad():
            try:
                self._check_replay(probes)
                self._inspect_layers(*probes)
            except (RunError, torch.OutOfMemoryError):
                raise
            except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
                cause = f"{type(error).__name__}: {error}"
                raise self._create_error(f"a layer cannot be run by itself ({cause})") from error

    @cached_property
    def head(self) -> OutputHead:
        return OutputHead.from_linear(self.model.get_output_embeddings(), self.dtype, self.soft_cap)

    def autocast(self) -> torch.autocast:
        is_enabled = self.dtype == torch.bfloat16
        return torch.autocast(self.device.type, torch.bfloat16, is_enabled, cache_enabled=False)

    def get_module(self, matrix: MatrixSpec) -> Any:
        return self.model.get_submodule(matrix.path)

    def get_mlp(self, layer: int) -> Any:
        return self.layers[layer].mlp

    def get_mlp_matrices(self, layer: int) -> dict[str, MatrixSpec]:
        """Return the matrices of a layer's MLP by role."""
        return {
            matrix.role: matrix
            for matrix in self.matrices
            if matrix.layer == layer and matrix.role in MLP_ROLES
        }

    def is_additive(self, layer: int) -> bool:
        """Return whether the layer adds its MLP's output to the hidden state unchanged."""
        return layer in self._additive_layers

    def writes_residual(self, matrix: MatrixSpec) -> bool:
        """Return whether the matrix's output is added to the hidden state unchanged."""
        groups = self.input_groups[matrix.layer]
        attention_groups = [group for group in groups if group[0].role not in MLP_ROLES]
        is_attention_output = (
            attention_groups[-1:] == [[matrix]] and matrix.out_features == self.hidden_size
        )
        return self.is_additive(matrix.layer) and (matrix.role == DOWN or is_attention_output)

    def embed_tokens(self, tokens: Tensor) -> LayerState:
        """Compute the first layer's input, by running the model with identity layers."""
        inputs: list[Tensor] = []
        arguments: list[LayerArguments] = []

        def record_call(hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            inputs.append(hidden_states)
            arguments.append((args, kwargs))
            return hidden_states

        with ExitStack() as stack, torch.no_grad():
            for layer in self.layers:
                stack.enter_context(patch.object(layer, "forward", record_call))
            self.model.base_model(input_ids=tokens.to(self.device), use_cache=False)
        return LayerState(inputs[0].float(), arguments)

    def run_layers(self, state: LayerState, start: int = 0, stop: int | None = None) -> LayerState:
        """Run the layers from `start` up to `stop`. `state` is not modified."""
        # The layers write to this dictionary, which `to` has copied.
        state = state.to(self.device)
        hidden = state.hidden
        with self.autocast():
            for index in range(start, len(self.layers) if stop is None else stop):
                args, kwargs = state.arguments[index]
                if _SHARED_KV_ARGUMENT in kwargs:
                    kwargs = kwargs | {_SHARED_KV_ARGUMENT: state.shared_kv}
                hidden = self.layers[index](hidden, *args, **kwargs)
        return replace(state, hidden=hidden)

    def compute_features(self, state: LayerState, start: int = 0) -> Tensor:
        """Run the layers from `start` on and the final norm. The result is the input of `head`."""
        hidden = self.run_layers(state, start).hidden
        with self.autocast():
            features: Tensor = self.model.base_model.norm(hidden)
        return (features * self._logit_scale).to(self.dtype)

    def compute_matrix_input(self, matrix: MatrixSpec, source: LayerState | Tensor) -> Tensor:
        """Run up to `matrix`, from its layer's state or from its MLP's input."""
        inputs: list[Tensor] = []

        def stop_forward(x: Tensor) -> None:
            inputs.append(x)
            raise _StopForward

        with patch.object(self.get_module(matrix), "forward", stop_forward), suppress(_StopForward):
            if isinstance(source, LayerState):
                self.run_layers(source, matrix.layer, matrix.layer + 1)
            else:
                with self.autocast():
                    self.get_mlp(matrix.layer)(source.to(self.device))
        return inputs[0]

    def run_without_mlp(self, state: LayerState, layer: int) -> tuple[Tensor, Tensor]:
        """Return the MLP's input, and the layer's output when the MLP's output is zero."""
        inputs: list[Tensor] = []

        def skip_mlp(x: Tensor) -> Tensor:
            inputs.append(x)
            return torch.zeros_like(x)

        with patch.object(self.get_mlp(layer), "forward", skip_mlp):
            output = self.run_layers(state, layer, layer + 1).hidden
        return inputs[0], output

    @contextmanager
    def register_hooks(self, hooks: Mapping[nn.Module, Hook]) -> Iterator[None]:
        """Call each hook with its module's input and output. A result replaces the output."""
        with ExitStack() as stack:
            for module, hook in hooks.items():
                stack.enter_context(module.register_forward_hook(partial(self._call_hook, hook)))
            yield

    def _call_hook(
        self, hook: Hook, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor
    ) -> Tensor | None:
        with torch.autocast(self.device.type, enabled=False):
            return hook(inputs[0], output)

    def _create_error(self, reason: str) -> RunError:
        return RunError(f"{self.model.config.model_type} models are not supported: {reason}")

    def _check_replay(self, probes: Tensor) -> None:
        """Fit the logit scale, and compare replayed logits with the model's for each batch."""
        # Under autocast, as in the model's own pass, so that both round alike.
        with self.autocast():
            states = [self.embed_tokens(tokens) for tokens in probes]
        # The batches alternate, as in calibration, so state that leaks between them is detected.
        for layer in range(len(self.layers)):
            states = [self.run_layers(state, layer, layer + 1) for state in states]

        replayed = self._replay_logits(states[0], _SMALL_MULTIPLIER)
        expected = self._compute_model_logits(probes[0], _SMALL_MULTIPLIER)
        scale = float((expected * replayed).sum() / replayed.square().sum())
        if abs(scale - 1) >= _SCALE_TOLERANCES[self.dtype]:
            self._logit_scale = scale

        for tokens, state in zip(probes, states, strict=True):
            if not self._matches_model(tokens, state, _SMALL_MULTIPLIER):
                raise self._create_error(
                    "running their layers one at a time gives different logits"
                )
        for multiplier in (1.0, _LARGE_MULTIPLIER):
            if not self._matches_model(probes[0], states[0], multiplier):
                raise self._create_error(
                    "they transform their logits by more than a scale and final_logit_softcapping"
                )

    def _matches_model(self, tokens: Tensor, final_state: LayerState, multiplier: float) -> bool:
        expected = self._compute_model_logits(tokens, multiplier)
        error = (self._replay_logits(final_state, multiplier) - expected).norm()
        return bool(error <= _REPLAY_TOLERANCES[self.dtype] * expected.norm())

    def _replay_logits(self, final_state: LayerState, multiplier: float) -> Tensor:
        features = self.compute_features(final_state, len(self.layers))
        return self.head.compute_logits(features * multiplier)

    def _compute_model_logits(self, tokens: Tensor, multiplier: float) -> Tensor:
        """Run the model's own forward pass, with the final norm's output times `multiplier`."""
        first_forward = self.layers[0].forward

        def run_in_float32(hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
            return first_forward(hidden_states.float(), *args, **kwargs)

        with (
            self.autocast(),
            patch.object(self.layers[0], "forward", run_in_float32),
            self.register_hooks({self.model.base_model.norm: lambda _, y: y * multiplier}),
        ):
            logits: Tensor = self.model(input_ids=tokens.to(self.device), use_cache=False).logits
        return logits.float()

    def _inspect_layers(self, tokens: Tensor, other_tokens: Tensor) -> None:
        initial_state = self.embed_tokens(tokens)
        final_state = self.run_layers(initial_state)
        self.shares_kv = bool(final_state.shared_kv)

        other_arguments = self.embed_tokens(other_tokens).arguments
        mixed_state = self.run_layers(replace(initial_state, arguments=other_arguments))
        self.has_token_arguments = not torch.allclose(mixed_state.hidden, final_state.hidden)

        # Each layer is given the embeddings. Deeper hidden states are large, and round coarsely.
        state = replace(initial_state, shared_kv=final_state.shared_kv)
        for layer in range(len(self.layers)):
            self.input_groups.append(self._group_by_input(state, layer))
            if self._adds_mlp_output(state, layer):
                self._additive_layers.add(layer)

    def _group_by_input(self, state: LayerState, layer: int) -> list[list[MatrixSpec]]:
        matrices = [matrix for matrix in self.matrices if matrix.layer == layer]
        calls: list[tuple[MatrixSpec, Tensor]] = []

        def record_call(matrix: MatrixSpec, x: Tensor, _: Tensor) -> None:
            calls.append((matrix, x))

        hooks = {self.get_module(matrix): partial(record_call, matrix) for matrix in matrices}
        with self.register_hooks(hooks):
            self.run_layers(state, layer, layer + 1)
        called_matrices = [matrix for matrix, _ in calls]
        for matrix in matrices:
            if (call_count := called_matrices.count(matrix)) != 1:
                raise self._create_error(f"{matrix.path} must run once, but ran {call_count} times")
        groups: dict[tuple[int, bool], list[MatrixSpec]] = {}
        for matrix, x in calls:
            groups.setdefault((id(x), matrix.role in MLP_ROLES), []).append(matrix)
        return list(groups.values())

    def _adds_mlp_output(self, state: LayerState, layer: int) -> bool:
        _, residual = self.run_without_mlp(state, layer)
        with self.register_hooks({self.get_mlp(layer): lambda _, output: torch.ones_like(output)}):
            output = self.run_layers(state, layer, layer + 1).hidden
        return torch.allclose(output, residual + 1, rtol=1e-6, atol=1e-3)
