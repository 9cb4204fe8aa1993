"""Converting training state to JSON and tensors, and back, without pickle."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor


def copy_for_saving(tensor: Tensor) -> Tensor:
    """Copy to the CPU. safetensors refuses strided tensors and those that share memory."""
    return tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)


def encode_state(value: Any, tensors: dict[str, Tensor]) -> Any:
    """Return `value` as JSON, and add the tensors in it to `tensors`.

    Anything but a JSON scalar becomes `[tag, content]`. Objects of other types than those below,
    such as functions and settings, are taken to be constant and are not stored.
    """
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Tensor):
        key = str(len(tensors))
        tensors[key] = copy_for_saving(value)
        return ["tensor" if value.is_cpu else "device_tensor", key]
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return ["array", encode_state(torch.from_numpy(value.copy()), tensors)]
    if isinstance(value, torch.Generator):
        return ["generator", encode_state(value.get_state(), tensors)]
    if isinstance(value, np.random.Generator):
        return ["numpy_generator", encode_state(value.bit_generator.state, tensors)]
    if hasattr(value, "load_state_dict") and not isinstance(value, type):
        return ["state_dict", encode_state(value.state_dict(), tensors)]
    if isinstance(value, dict) and all(isinstance(key, str | int) for key in value):
        items = [[key, encode_state(item, tensors)] for key, item in value.items()]
        return ["dict", items]
    if type(value) in (list, tuple):
        return [type(value).__name__, [encode_state(item, tensors) for item in value]]
    return ["constant", None]


class StateDecoder:
    """The inverse of `encode_state`. Tensors that were not on the CPU go to `device`."""

    def __init__(self, tensors: Mapping[str, Tensor], device: torch.device) -> None:
        self._tensors = tensors
        self._device = device

    def decode(self, encoded: Any, current: Any = None) -> Any:
        """Return the stored value, restoring it in place wherever `current` has its counterpart.

        Modules, optimisers and generators need a counterpart.
        """
        if not isinstance(encoded, list):
            return encoded
        tag, content = encoded
        match tag:
            case "tensor" | "device_tensor":
                device = "cpu" if tag == "tensor" else self._device
                return _restore_tensor(self._tensors[content].to(device), current)
            case "array":
                return self.decode(content).numpy()
            case "generator":
                current.set_state(self.decode(content))
            case "numpy_generator":
                current.bit_generator.state = self.decode(content)
            case "state_dict":
                current.load_state_dict(self.decode(content))
            case "dict":
                result = current if isinstance(current, dict) else {}
                result.update({key: self.decode(item, result.get(key)) for key, item in content})
                return result
            case "list" | "tuple":
                counterparts = dict(enumerate(current)) if isinstance(current, list | tuple) else {}
                items = [
                    self.decode(item, counterparts.get(index)) for index, item in enumerate(content)
                ]
                return items if tag == "list" else tuple(items)
        return current


def _restore_tensor(stored: Tensor, current: Any) -> Tensor:
    """Keep `current` if an optimiser may refer to it, or if it may be a buffer of the model."""
    if not isinstance(current, Tensor):
        return stored.clone()
    if current.shape == stored.shape and current.dtype == stored.dtype:
        if current.requires_grad:
            current.detach().copy_(stored)
        if current.device == stored.device and torch.equal(current, stored):
            return current
    return stored.clone()
