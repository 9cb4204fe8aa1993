"""The noise model: imperfect sources, loss and phase noise."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightloom import _checks
from lightloom._constraints import overwrite_values, register_constraints
from lightloom.backends.devices import CPU, get_constant, is_capturing
from lightloom.backends.operation import can_inspect
from lightloom.fock.matrices import check_square_matrices
from lightloom.fock.projection import (
    MAX_BRIGHTNESS_G2,
    complete_gram_matrix,
    limit_product,
    project_gram_matrix,
    project_probabilities,
)

PerMode = float | Sequence[float] | Tensor

SOURCE_FIELDS = ("brightness", "indistinguishability", "g2")
_IDEAL_VALUES = {"brightness": 1.0, "indistinguishability": 1.0, "g2": 0.0, "transmittance": 1.0}
_TENSOR_FIELDS = (*_IDEAL_VALUES, "overlaps")
_JOINT_FIELDS = ("brightness", "g2")  # The range of each depends on the other.
_PHASE_FIELDS = ("phase_imprecision", "phase_error")
_FIELDS = (*_TENSOR_FIELDS, *_PHASE_FIELDS, "g2_distinguishable")
# A tensor's value may change, so these decide its set of outcomes: each is inside its range.
_GENERIC_VALUES = dict.fromkeys(SOURCE_FIELDS, 0.25) | {"transmittance": 0.5}
_GRAM_TOLERANCE = 1e-5


class _ProjectedField:
    """A field of `Noise` whose tensor is projected in place before it is read."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, noise: "Noise | None", owner: type | None = None) -> Any:
        if noise is None:
            return self
        if self._name not in noise._parameters and self._name not in noise.__dict__:
            raise AttributeError(self._name)
        value = noise._get_stored(self._name)
        if isinstance(value, Tensor) and _can_overwrite(value):
            noise._project_in_place(self._name, value)
        return value

    def __set__(self, noise: "Noise", value: Any) -> None:
        noise.__dict__[self._name] = value

    def __delete__(self, noise: "Noise") -> None:
        del noise.__dict__[self._name]


class Noise(torch.nn.Module):
    """Describe imperfect sources, loss and phase noise.

    The first seven parameters have the names and meanings of Perceval's `NoiseModel`.

    `brightness`, `indistinguishability`, `g2`, `transmittance` and `overlaps` may be tensors, which
    are differentiated. A `Parameter` is trained with its layer. Every tensor is kept physical in
    place: after each optimiser step, and whenever it is used or read through this module. The
    gradient passes through that projection, so a parameter can leave a bound again.

    Args:
        brightness: The probability that a source emits at least one photon. One number, or one for
            each input mode.
        indistinguishability: The visibility V. A photon is in the shared internal state with
            probability √V, and otherwise orthogonal to all others. One number, or one for each
            input mode.
        g2: The second-order correlation 2p₂/(p₁ + 2p₂)², where p₁ and p₂ are the probabilities of
            one and two photons. One number, or one for each input mode. `brightness * g2` is at
            most 0.5.
        g2_distinguishable: Whether a second photon is orthogonal to all others, rather than in the
            shared state.
        transmittance: The probability that a photon reaches its detector. One number, or one for
            each output mode.
        phase_imprecision: The step in radians to which each phase is rounded, or 0 for none.
        phase_error: The half-width in radians of a uniform random error in each phase.
        overlaps: The Gram matrix of the photons' internal states, in the order of their modes, in
            place of `indistinguishability`. Training updates its upper triangle.

    Raises:
        ValueError: If a value is outside its range, `overlaps` is not a Gram matrix, or two
            parameters contradict each other.

    Example:
        >>> noise = ll.Noise(indistinguishability=0.8)
        >>> ll.PhotonicLayer(ll.Circuit(2).bs(0), [1, 1], noise=noise)()
        tensor([0.4500, 0.1000, 0.4500])
    """

    # Not buffers: `to()` would replace a trained tensor by a copy, and drop complex phases.
    brightness = _ProjectedField()
    indistinguishability = _ProjectedField()
    g2 = _ProjectedField()
    transmittance = _ProjectedField()
    overlaps = _ProjectedField()

    def __init__(
        self,
        *,
        brightness: PerMode = 1.0,
        indistinguishability: PerMode = 1.0,
        g2: PerMode = 0.0,
        g2_distinguishable: bool = True,
        transmittance: PerMode = 1.0,
        phase_imprecision: float = 0.0,
        phase_error: float = 0.0,
        overlaps: Any = None,
    ) -> None:
        super().__init__()
        self.brightness = _check_probabilities("brightness", brightness)
        self.indistinguishability = _check_probabilities(
            "indistinguishability", indistinguishability
        )
        self.g2 = _check_probabilities("g2", g2)
        self.transmittance = _check_probabilities("transmittance", transmittance)
        _checks.check_choice("g2_distinguishable", g2_distinguishable, (True, False))
        self.g2_distinguishable = bool(g2_distinguishable)
        self.phase_imprecision = _checks.check_range(
            "phase_imprecision", phase_imprecision, 0, math.inf
        )
        self.phase_error = _checks.check_range("phase_error", phase_error, 0, math.pi)
        self.overlaps = None if overlaps is None else _check_overlaps(overlaps)
        self._check_combinations()
        self._track_tensors()

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return {name: value for name, value in state.items() if name != "_last_projected"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._track_tensors()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIELDS and (name in self._parameters or name in self.__dict__):
            replaces_tensor = isinstance(value, Tensor) and self.has_tensor(name)
            if not replaces_tensor:
                raise AttributeError(
                    f"{name} determines a layer's outcomes: use layer.variant(noise=Noise(...)) "
                    "to change it"
                )
        super().__setattr__(name, value)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        for name, tensor in self.get_tensors().items():
            if _can_overwrite(tensor):
                self._project_in_place(name, tensor)
        return super().state_dict(*args, **kwargs)

    def extra_repr(self) -> str:
        names = [name for name in _IDEAL_VALUES if self.affects(name)]
        names += [name for name in _PHASE_FIELDS if getattr(self, name)]
        arguments = [
            f"{name}={torch.as_tensor(getattr(self, name), dtype=torch.float64).tolist()}"
            for name in names
        ]
        if not self.g2_distinguishable:
            arguments.append("g2_distinguishable=False")
        if self.has_tensor("overlaps"):
            arguments.append("overlaps=...")
        return ", ".join(arguments)

    def affects(self, name: str) -> bool:
        value = self._get_stored(name)
        if isinstance(value, Tensor):
            return True
        values = value if isinstance(value, tuple) else (value,)
        return any(item != _IDEAL_VALUES[name] for item in values)

    @property
    def affects_sources(self) -> bool:
        return self.has_tensor("overlaps") or any(map(self.affects, SOURCE_FIELDS))

    @property
    def affects_phases(self) -> bool:
        return bool(self.phase_imprecision or self.phase_error)

    @property
    def needs_gradient(self) -> bool:
        return any(tensor.requires_grad for tensor in self.get_tensors().values())

    @property
    def is_trainable(self) -> bool:
        return any(map(_is_trainable, self.get_tensors().values()))

    def has_tensor(self, *names: str) -> bool:
        return any(isinstance(self._get_stored(name), Tensor) for name in names)

    def get_tensors(self) -> dict[str, Tensor]:
        return {name: self._get_stored(name) for name in _TENSOR_FIELDS if self.has_tensor(name)}

    def check_mode_count(self, mode_count: int) -> None:
        for name in _IDEAL_VALUES:
            shape = np.shape(self._get_stored(name))
            if shape not in ((), (mode_count,)):
                raise ValueError(
                    f"{name} must be one number or one for each of {mode_count} modes, "
                    f"got {shape[0]}"
                )

    def get_values(
        self, name: str, modes: Sequence[int], device: torch.device = CPU, *, generic: bool = False
    ) -> Tensor:
        """Return the value of a per-mode parameter in each of `modes`.

        Args:
            name: `brightness`, `indistinguishability`, `g2` or `transmittance`.
            modes: The indices of the modes.
            device: The device of the result.
            generic: Replace a tensor by a constant inside its range, under which every outcome
                that the tensor could ever allow has a positive probability.

        Returns:
            A float64 vector that is differentiable in the parameter.
        """
        stored = self._get_stored(name)
        if not isinstance(stored, Tensor):
            values = get_constant(stored, device, torch.float64)
        elif generic:
            values = get_constant(_GENERIC_VALUES[name], device, torch.float64)
        else:
            values = self._project_tensor(name, stored).to(device, torch.float64, copy=True)
        return values[get_constant(modes, device)] if values.ndim else values.expand(len(modes))

    def get_overlaps(self) -> Tensor | None:
        """Return the Gram matrix in use.

        Returns:
            The projected `overlaps`, differentiable in the upper triangle, or None.
        """
        stored = self._get_stored("overlaps")
        if stored is None:
            return None
        # A constant was validated, and a projection takes many launches on a GPU.
        if stored.is_cpu or _is_trainable(stored):
            stored = self._project_tensor("overlaps", stored)
        return complete_gram_matrix(stored)

    def project_values(self, name: str, values: Tensor) -> Tensor:
        """Return the physical values that replace `values`, given the other parameters.

        Args:
            name: The field that `values` are for.
            values: Candidate values, without a gradient.

        Returns:
            A new tensor of the same shape and type.
        """
        if not (values.is_floating_point() or values.is_complex()):
            return self.project_values(name, values.float()).to(values.dtype)
        if name == "overlaps":
            return project_gram_matrix(values)
        projected = project_probabilities(values)
        if not (self.affects("g2") and name == self._select_limited_field()):
            return projected
        other = self._get_stored("g2" if name == "brightness" else "brightness")
        if isinstance(other, Tensor):
            return limit_product(projected, project_probabilities(other.detach().to(values)))
        return limit_product(projected, get_constant(other, values.device, values.dtype))

    def _select_limited_field(self) -> str:
        """Return the field that is reduced when `brightness * g2` exceeds its maximum."""
        brightness = self._get_stored("brightness")
        g2 = self._get_stored("g2")
        if not isinstance(g2, Tensor):
            return "brightness"
        is_brightness_trained = isinstance(brightness, Tensor) and brightness.requires_grad
        return "brightness" if is_brightness_trained and not g2.requires_grad else "g2"

    def _get_stored(self, name: str) -> Any:
        """Return a field without projecting it."""
        if name in self._parameters:
            return self._parameters[name]
        # `torch.nn.utils.parametrize` replaces a field by a property of a subclass.
        return self.__dict__[name] if name in self.__dict__ else getattr(self, name)

    def _project_tensor(self, name: str, tensor: Tensor) -> Tensor:
        """Return the physical values of `tensor`, with its gradient passed straight through."""
        if _can_overwrite(tensor):
            self._project_in_place(name, tensor)
            return tensor
        zeros = tensor - tensor.detach()
        return self.project_values(name, tensor.detach()) + torch.where(zeros.isnan(), 0, zeros)

    def _project_in_place(self, name: str, tensor: Tensor) -> None:
        # Comparing values is cheap on the CPU, and would wait for a GPU.
        previous = self._last_projected.get(name) if tensor.is_cpu else None
        if previous is not None and torch.equal(previous, tensor):
            return
        projected = self.project_values(name, tensor.detach())
        if not (tensor.is_cpu and torch.equal(projected, tensor)):
            overwrite_values(tensor, projected)
        if tensor.is_cpu and name not in _JOINT_FIELDS:
            self._last_projected[name] = projected

    def _track_tensors(self) -> None:
        self._last_projected: dict[str, Tensor] = {}
        # Not `get_tensors`: a parametrisation may be only partly restored while it is unpickled.
        values = [*self._parameters.values(), *self.__dict__.values()]
        if any(isinstance(value, Tensor) for value in values):
            register_constraints(self)

    def _check_combinations(self) -> None:
        brightness = torch.as_tensor(self._get_stored("brightness")).detach().cpu()
        g2 = torch.as_tensor(self._get_stored("g2")).detach().cpu()
        if brightness.ndim and g2.ndim and brightness.shape != g2.shape:
            raise ValueError(
                f"brightness and g2 must cover the same modes, got {len(brightness)} and {len(g2)}"
            )
        product = float((brightness * g2).max())
        if product > MAX_BRIGHTNESS_G2:
            raise ValueError(
                f"brightness times g2 must be at most {MAX_BRIGHTNESS_G2}, got {product:.3g}"
            )
        if not self.has_tensor("overlaps"):
            return
        if self.affects("indistinguishability"):
            raise ValueError(
                "give overlaps or indistinguishability, not both: each defines the photons' "
                "internal states"
            )
        if self.affects("g2") and not self.g2_distinguishable:
            raise ValueError(
                "g2_distinguishable must be True with overlaps, which define no shared state for "
                "a second photon"
            )


def _is_trainable(tensor: Tensor) -> bool:
    return tensor.requires_grad or isinstance(tensor, torch.nn.Parameter)


def _can_overwrite(tensor: Tensor) -> bool:
    """Return False while `tensor` is traced or transformed. A CUDA graph can record a copy."""
    if can_inspect(tensor):
        return True
    return not torch.compiler.is_compiling() and is_capturing(tensor.device)


def _check_probabilities(name: str, value: Any) -> PerMode:
    numbers = value.tolist() if isinstance(value, Tensor | np.ndarray) else value
    constant: PerMode
    if isinstance(numbers, Sequence) and not isinstance(numbers, str):
        constant = tuple(
            _checks.check_range(f"{name}[{mode}]", number, 0, 1)
            for mode, number in enumerate(numbers)
        )
    else:
        constant = _checks.check_range(name, numbers, 0, 1)
    return value if isinstance(value, Tensor) else constant


def _check_overlaps(overlaps: Any) -> Tensor:
    matrix = check_square_matrices("overlaps", overlaps).detach()
    if matrix.ndim != 2 or not len(matrix):
        raise ValueError(
            f"overlaps must be one (photons, photons) matrix, got shape {tuple(matrix.shape)}"
        )
    prefix = "overlaps must be a Gram matrix"
    error = float((matrix - complete_gram_matrix(matrix)).abs().max())
    if not error <= _GRAM_TOLERANCE:
        raise ValueError(
            f"{prefix}, Hermitian with a unit diagonal, got an entry that deviates by {error:.2g}"
        )
    eigenvalue = float(torch.linalg.eigvalsh(matrix)[0])
    if eigenvalue < -_GRAM_TOLERANCE:
        raise ValueError(f"{prefix}, positive semidefinite, got the eigenvalue {eigenvalue:.2g}")
    return overlaps if isinstance(overlaps, Tensor) else matrix
