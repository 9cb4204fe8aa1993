"""The base class of the modules that own a circuit's weights."""

import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from lightloom import _checks
from lightloom.nn.fingerprint import (
    FINGERPRINT_KEY,
    compute_fingerprint,
    matches_echoed_circuit,
    matches_fingerprint,
)
from lightloom.optics.circuit import Circuit


class WeightedCircuit(torch.nn.Module):
    """A module whose parameter `weights` holds the angles of `circuit.weights`, in that order.

    Its `state_dict` also holds a fingerprint of the circuit, with which `load_state_dict` refuses
    the weights of another circuit.
    """

    weights: Tensor
    _module_name = "layer"  # For error messages.

    def __init__(
        self,
        circuit: Circuit,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(circuit, Circuit):
            raise TypeError(f"circuit must be a Circuit, got {_checks.format_type(circuit)}")
        if dtype is not None and not dtype.is_floating_point:
            raise TypeError(f"dtype must be a real floating type, got {dtype}")
        self._circuit = circuit
        self.in_features = circuit.features
        weights = torch.empty(len(circuit.weights), device=device, dtype=dtype)
        if circuit.weights:
            self.weights = torch.nn.Parameter(weights)
        else:
            # The empty buffer still records the module's device and precision.
            self.register_buffer("weights", weights, persistent=False)
        # A subclass may override the method for parameters that do not exist yet.
        WeightedCircuit.reset_parameters(self)

    @property
    def circuit(self) -> Circuit:
        """The circuit that the module was built from."""
        return self._circuit

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Set each weight to its `initial` value, or else draw it uniformly from [0, 2π)."""
        values = [
            math.nan if weight.initial is None else weight.initial
            for weight in self.circuit.weights
        ]
        initial = self.weights.new_tensor(values)
        # Drawn on the CPU, so that a seed gives the same weights on every device.
        uniform = torch.rand(len(initial), dtype=initial.dtype, device="cpu").to(initial)
        self.weights.copy_(torch.where(initial.isnan(), uniform * math.tau, initial))

    @cached_property
    def _fingerprint(self) -> tuple[float, ...]:
        return compute_fingerprint(self._circuit)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # `keep_vars` asks for the module's own tensors, as `torch.export` does.
        if keep_vars:
            return
        if self._circuit.weights:
            destination[prefix + FINGERPRINT_KEY] = self.weights.new_tensor(self._fingerprint)

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        # `load_state_dict` passes a copy. One written by 0.3.0 has no fingerprint.
        stored = state_dict.pop(prefix + FINGERPRINT_KEY, None)
        is_compatible = (
            stored is None
            or matches_fingerprint(stored, self._fingerprint)
            or matches_echoed_circuit(stored, self._circuit)
        )
        if not is_compatible:
            error_msgs.append(
                f"{prefix}weights were saved from a different circuit than this "
                f"{self._module_name}'s {self._circuit!r}: its gates, their order or their fixed "
                f"values differ. Build the {self._module_name} from the saved circuit, or delete "
                f"the key {prefix + FINGERPRINT_KEY!r} to load the numbers anyway."
            )
            return
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Return the parameters and buffers, and the fingerprint of the circuit.

        A tensor that an earlier module of the same model has already stored, as a `variant` shares
        its weights and noise, is copied: safetensors refuses entries that share memory.

        Args:
            *args: As for `torch.nn.Module.state_dict`.
            **kwargs: As for `torch.nn.Module.state_dict`.

        Returns:
            The mapping from names to tensors.
        """
        earlier_count = len(kwargs.get("destination") or ())
        state = super().state_dict(*args, **kwargs)
        if not kwargs.get("keep_vars"):
            _copy_shared_tensors(state, earlier_count)
        return state

    def _prepare_features(
        self, x: Any, name: str = "x"
    ) -> tuple[Tensor, Tensor, torch.Size, torch.dtype]:
        """Validate `x`.

        Returns:
            The (batch, features) matrix and the weights, both in float32 or both in float64; then
            the batch shape and the dtype of the result.
        """
        weights = self.weights
        feature_count = self.in_features
        if x is None and not feature_count:
            x = weights.new_empty(0)
        if not isinstance(x, Tensor):
            raise TypeError(
                f"{name} must be a tensor shaped (..., {feature_count}), "
                f"got {_checks.format_type(x)}"
            )
        shape = x.shape
        if not shape or shape[-1] != feature_count:
            raise ValueError(f"{name} must be shaped (..., {feature_count}), got {tuple(shape)}")
        weight_count = len(self._circuit.weights)
        if weights.shape != (weight_count,):
            raise ValueError(
                f"weights must be shaped ({weight_count},), got {tuple(weights.shape)}"
            )
        if not (x.is_cpu and weights.is_cpu) and x.device != weights.device:
            raise ValueError(
                f"{name} is on {x.device}, but the {self._module_name} is on {weights.device}"
            )
        dtype = weights.dtype
        if x.dtype != dtype or dtype not in (torch.float32, torch.float64):
            dtype = torch.promote_types(x.dtype, dtype)
            if not dtype.is_floating_point:
                raise TypeError(
                    f"{name} and weights must be real numbers, got {x.dtype} and {weights.dtype}"
                )
            compute_dtype = torch.promote_types(dtype, torch.float32)
            x = x.to(compute_dtype)
            weights = weights.to(compute_dtype)
        batch_shape = shape[:-1]
        if len(shape) != 2:
            x = x.reshape(math.prod(batch_shape), feature_count)
        return x, weights, batch_shape, dtype


def _copy_shared_tensors(state: dict[str, Any], start: int) -> None:
    """Clone each tensor from index `start` on that shares its memory with an earlier entry."""
    addresses = set()
    for index, (key, value) in enumerate(state.items()):
        address = _get_address(value)
        if index >= start and address and address in addresses:
            state[key] = value.clone()
        addresses.add(address)


def _get_address(value: Any) -> int:
    """Return 0 for anything but a dense tensor with memory of its own."""
    is_dense = type(value) is Tensor and value.layout == torch.strided
    return value.data_ptr() if is_dense else 0
