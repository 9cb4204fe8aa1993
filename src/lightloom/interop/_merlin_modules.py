"""The modules that replace MerLin's. They keep its calling conventions and do not import it."""

import math
import warnings
from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from lightloom import _checks
from lightloom.fock.basis import fock_states
from lightloom.fock.states import AmplitudeEncoding, dual_rail_states
from lightloom.interop._merlin_partial import PartialMeasurement, PartialReadout
from lightloom.interop._merlin_phases import PhaseNoise
from lightloom.nn.gram import nearest_psd
from lightloom.nn.layer import PhotonicLayer
from lightloom.nn.weighted import WeightedCircuit

_MIN_SUCCESS = 1e-24  # MerLin does not normalise a state whose norm is below 1e-12.


class ColumnGrouping(Module):
    """Replaces `LexGrouping` and `ModGrouping`: adds column i to column `labels[i]`."""

    labels: Tensor

    def __init__(self, labels: Tensor, output_size: int) -> None:
        super().__init__()
        self.input_size = len(labels)
        self.output_size = output_size
        self.register_buffer("labels", labels, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1:] != (self.input_size,):
            raise ValueError(f"x must be shaped (..., {self.input_size}), got {tuple(x.shape)}")
        sums = x.new_zeros(*x.shape[:-1], self.output_size)
        return sums.scatter_add(-1, self.labels.to(x.device).expand(x.shape), x)


class ConvertedCircuit(Module):
    """Owns MerLin's parameters, under their names, and evaluates a Lightloom module with them.

    One parameter for each name prefix keeps the ties, `requires_grad` flags and checkpoint keys.

    Args:
        inner: The module to evaluate. Its own weights are discarded.
        parameters: The parameter of each prefix.
        weight_indices: The index of each weight in the concatenated parameters.
    """

    _weight_indices: Tensor | None

    def __init__(
        self, inner: WeightedCircuit, parameters: Mapping[str, Parameter], weight_indices: list[int]
    ) -> None:
        super().__init__()
        self._inner = _remove_weights(inner)
        self._parameter_names = tuple(parameters)
        for name, parameter in parameters.items():
            self.register_parameter(name, parameter)
        is_identity = weight_indices == list(range(sum(map(len, parameters.values()))))
        indices = None if is_identity else torch.tensor(weight_indices, dtype=torch.int64)
        self.register_buffer("_weight_indices", indices, persistent=False)

    def _gather_weights(self) -> Tensor:
        parameters: list[Tensor] = [getattr(self, name) for name in self._parameter_names]
        if not parameters:
            return self._inner.weights
        weights = parameters[0] if len(parameters) == 1 else torch.cat(parameters)
        return weights if self._weight_indices is None else weights[self._weight_indices]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        earlier_values = list(destination.values())
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if keep_vars:
            return
        # safetensors refuses entries that share memory, as tied parameters do.
        for name in self._parameter_names:
            value = destination.get(prefix + name)
            if value is not None and any(_is_alias(value, other) for other in earlier_values):
                destination[prefix + name] = value.clone()
            earlier_values.append(value)


class ConvertedLayer(ConvertedCircuit):
    """Replaces a `QuantumLayer`.

    Args:
        inner: The layer to evaluate.
        parameters: The parameter of each prefix.
        weight_indices: The index of each weight in the concatenated parameters.
        input_widths: The number of columns of each input tensor.
        space: The computation space: "fock", "unbunched" or "dual_rail".
        output_keys: MerLin's `output_keys`.
        is_distribution: Whether the outputs are probabilities.
        output_matrix: A matrix that multiplies the values of `inner` from the right.
        state_amplitudes: A fixed input for `inner`, if its state is an `AmplitudeEncoding`.
        phase_noise: The module that computes the features of `inner`.
        partial_readout: The module that measures some modes of the amplitudes of `inner`.
    """

    _inner: PhotonicLayer
    _output_matrix: Tensor | None
    _state_amplitudes: Tensor | None

    def __init__(
        self,
        inner: PhotonicLayer,
        parameters: Mapping[str, Parameter],
        weight_indices: list[int],
        *,
        input_widths: Sequence[int],
        space: str,
        output_keys: Sequence[tuple[int, ...]],
        is_distribution: bool,
        output_matrix: Tensor | None,
        state_amplitudes: Tensor | None,
        phase_noise: PhaseNoise | None,
        partial_readout: PartialReadout | None,
    ) -> None:
        super().__init__(inner, parameters, weight_indices)
        self.input_size = sum(input_widths)
        self.output_size = inner.out_features if output_matrix is None else output_matrix.shape[1]
        self.output_keys = list(output_keys)
        self.n_photons = int(_get_basis(inner)[0].sum())
        self._input_widths = list(input_widths)
        self._space = space
        self._is_distribution = is_distribution
        self._phase_noise = phase_noise
        self._partial_readout = partial_readout
        self._amplitude_layers: dict[int, PhotonicLayer] = {}
        self.register_buffer("_output_matrix", output_matrix, persistent=False)
        # `Module.to(torch.float64)` would discard the imaginary part of a complex buffer.
        parts = None if state_amplitudes is None else torch.view_as_real(state_amplitudes)
        self.register_buffer("_state_amplitudes", parts, persistent=False)

    @property
    def accepts_amplitudes(self) -> bool:
        """Whether the input may be a state, which requires ideal sources and no features."""
        return not self.input_size and not _has_source_noise(self._inner)

    def forward(
        self,
        *inputs: Any,
        shots: int | None = None,
        sampling_method: str | None = None,
        simultaneous_processes: int | None = None,
    ) -> Tensor | PartialMeasurement:
        """Evaluate features or amplitudes. `simultaneous_processes` has no effect on the result."""
        layer = self._inner
        weights = self._gather_weights()
        amplitudes = None
        if inputs and not self.input_size:
            amplitudes = _check_amplitudes(inputs).to(weights.device, weights.dtype.to_complex())
            layer = self._get_amplitude_layer(amplitudes.shape[-1])
            inputs = ()
        elif self._state_amplitudes is not None:
            amplitudes = torch.view_as_complex(self._state_amplitudes)
        x = self._join_features(inputs, weights)
        if self._phase_noise is not None:
            x = self._phase_noise(x, weights)
            weights = self._inner.weights
        elif layer.in_features < self.input_size:  # No gate reads the last columns.
            x = x[:, : layer.in_features]
        layer = _bind_weights(layer, weights)
        if amplitudes is not None and self._space != "fock":
            amplitudes = _rescale_amplitudes(layer, x, amplitudes)
        values: Tensor = layer(x, amplitudes=amplitudes)
        if self._phase_noise is not None:
            values = values.mean(0)
        if self._output_matrix is not None:
            with torch.autocast(values.device.type, enabled=False):
                values = values @ self._output_matrix
        if shots:
            values = self._sample_values(values, shots, sampling_method)
        if self._phase_noise is not None and self._phase_noise.max_error:
            # MerLin drops the dimension of a single row here, and only here.
            is_squeezed = isinstance(layer.state, tuple) and not _has_source_noise(layer)
            values = values.squeeze(0) if is_squeezed else values
        return values if self._partial_readout is None else self._partial_readout.forward(values)

    def variant(self, **changes: Any) -> "ConvertedLayer":
        """Create a layer that shares these parameters, as `PhotonicLayer.variant` does."""
        inner = _create_variant(self._inner, **changes)
        has_new_outcomes = not inner.outcomes.equal(self._inner.outcomes)
        has_new_values = has_new_outcomes or "readout" in changes
        if has_new_values and (self._output_matrix is not None or self._partial_readout):
            raise ValueError(
                f"variant() cannot change {', '.join(changes)} here: this layer post-processes "
                "a fixed list of outcomes, which that would change"
            )
        layer = copy(self)
        # A shallow copy shares the registries of parameters, buffers, submodules and hooks.
        for name, value in vars(self).items():
            if isinstance(value, dict | set):
                vars(layer)[name] = copy(value)
        layer._inner = _remove_weights(inner)
        layer._amplitude_layers = {}
        if "state" in changes:
            layer._state_amplitudes = None
            layer.n_photons = int(_get_basis(inner)[0].sum())
        if has_new_outcomes:
            layer.output_size = inner.out_features
            layer.output_keys = list(map(tuple, inner.outcomes.tolist()))
        if "readout" in changes:
            layer._is_distribution = inner.readout.is_distribution
        return layer

    def simplify(self) -> Module:
        """Return an equivalent `PhotonicLayer` with a copy of the weights, or else this layer."""
        flags = {parameter.requires_grad for parameter in self.parameters()}
        stages = (
            self._phase_noise,
            self._output_matrix,
            self._state_amplitudes,
            self._partial_readout,
        )
        has_one_input = self._input_widths == [self._inner.in_features]
        if len(flags) > 1 or not has_one_input or any(stage is not None for stage in stages):
            return self
        layer = _create_variant(self._inner)
        if layer.circuit.weights:
            layer.weights = Parameter(self._gather_weights().detach().clone(), flags.pop())
        return layer

    def count_amplitudes(self) -> int:
        """Return the dimension of the computation space, which amplitude input spans."""
        mode_count = self._inner.circuit.modes
        if self._space == "dual_rail":
            return 1 << self.n_photons
        extra_count = self.n_photons - 1 if self._space == "fock" else 0
        return math.comb(mode_count + extra_count, self.n_photons)

    def _join_features(self, inputs: Sequence[Any], weights: Tensor) -> Tensor:
        if not self.input_size:
            return weights.new_empty(1, 0)
        widths = [self.input_size] if len(inputs) == 1 else self._input_widths
        shapes = [
            tuple(x.shape) if isinstance(x, Tensor) else _checks.get_type_name(x) for x in inputs
        ]
        if [shape[-1:] for shape in shapes if len(shape) < 3] != [(width,) for width in widths]:
            expected = ", ".join(f"(rows, {width})" for width in widths)
            raise ValueError(f"the inputs must be tensors shaped {expected}, got {shapes}")
        x: Tensor = inputs[0] if len(inputs) == 1 else torch.cat(list(inputs), -1)
        if x.is_complex():
            raise TypeError(f"the layer has input parameters, which must be real, got {x.dtype}")
        return (x if x.ndim == 2 else x[None]).to(weights.dtype)

    def _get_amplitude_layer(self, size: int) -> PhotonicLayer:
        if size not in self._amplitude_layers:
            if not self.accepts_amplitudes:
                raise ValueError(
                    "amplitude input cannot be converted under indistinguishability or g2: "
                    "MerLin replaces the superposition by an incoherent mixture"
                )
            state = AmplitudeEncoding(self._enumerate_basis(size))
            self._amplitude_layers[size] = _create_variant(self._inner, state=state)
        return self._amplitude_layers[size]

    def _enumerate_basis(self, size: int) -> Tensor:
        mode_count = self._inner.circuit.modes
        is_complete = size == self.count_amplitudes()
        if is_complete and self._space == "dual_rail":
            return dual_rail_states(self.n_photons)
        if is_complete and self._space == "fock":
            return fock_states(mode_count, self.n_photons)
        if self._space != "dual_rail" and size == math.comb(mode_count, self.n_photons):
            return fock_states(mode_count, self.n_photons, collision_free=True)
        raise ValueError(f"the amplitudes must have {self.count_amplitudes()} columns, got {size}")

    def _sample_values(self, values: Tensor, shots: int, sampling_method: str | None) -> Tensor:
        is_trainable = any(parameter.requires_grad for parameter in self.parameters())
        if self.training and is_trainable and torch.is_grad_enabled():
            warnings.warn(
                f"shots={shots} is ignored while gradients are computed, as in MerLin: "
                "use layer.variant(shots=...) to train with shots",
                stacklevel=2,
            )
            return values
        if sampling_method not in (None, "multinomial"):
            raise ValueError(f"sampling_method must be 'multinomial', got {sampling_method!r}")
        if not self._is_distribution:
            raise ValueError(
                f"shots={shots} needs MeasurementStrategy.probs: for mode expectations, "
                "use layer.variant(shots=...)"
            )
        shots = _checks.check_integer("shots", shots, 1)
        if not len(values):
            return values
        indices = torch.multinomial(values.detach().clamp(min=0), shots, replacement=True)
        ones = values.new_ones(()).expand(indices.shape)
        return torch.zeros_like(values).scatter_add(1, indices, ones) / shots


class ConvertedFidelity(ConvertedCircuit):
    """Evaluates a `FidelityKernel` with MerLin's parameters."""

    def forward(self, x1: Tensor, x2: Tensor | None) -> Tensor:
        matrix: Tensor = _bind_weights(self._inner, self._gather_weights())(x1, x2)
        return matrix


class ConvertedKernel(Module):
    """Replaces MerLin's `FidelityKernel`.

    Args:
        entries: For an ideal kernel in the Fock space, the module that computes the whole matrix.
            Otherwise a layer that maps a pair (x2, x1) to its entry.
        input_size: The number of features of a point.
        shots: The number of samples of each entry, or 0 for exact entries.
        force_psd: Whether to project Gram matrices onto the positive semidefinite cone.
        is_binomial: Whether an entry is the probability of one outcome, which `shots` requires.
    """

    def __init__(
        self,
        entries: ConvertedFidelity | ConvertedLayer,
        input_size: int,
        shots: int,
        force_psd: bool,
        is_binomial: bool,
    ) -> None:
        super().__init__()
        self._quantum_layer = entries  # MerLin's name, which is part of its checkpoint keys.
        self._is_binomial = is_binomial
        self.input_size = input_size
        self.shots = shots
        self.force_psd = force_psd

    def forward(self, x1: Any, x2: Any = None) -> Tensor | float:
        """Compute the matrix between two sets of points, or the float between two points."""
        x1 = self._convert_points("x1", x1)
        x2 = None if x2 is None else self._convert_points("x2", x2)
        if x1.ndim == 2:
            return self._compute_matrix(x1, None if x2 is None else x2.reshape(-1, self.input_size))
        if x2 is None or x2.numel() != self.input_size:
            raise ValueError("x1 is a single point, so x2 must be a single point too")
        return self._compute_matrix(x1.reshape(1, -1), x2.reshape(1, -1)).item()

    def check_shots(self) -> None:
        """Raise `ValueError` if `shots` is set and its distribution would differ from MerLin's."""
        if self.shots and not self._is_binomial:
            raise ValueError(
                "shots must be 0 for a kernel with loss or probabilistic detectors, "
                f"got {self.shots}"
            )

    def _convert_points(self, name: str, points: Any) -> Tensor:
        weights = self._quantum_layer._inner.weights
        tensor = torch.as_tensor(points, dtype=weights.dtype, device=weights.device)
        is_column = name == "x2" and tensor.ndim == 1 and self.input_size == 1
        width = tensor.shape[-1] if tensor.ndim else 1
        if tensor.ndim > 2 or not (width == self.input_size or is_column):
            raise ValueError(
                f"{name} must be shaped (points, {self.input_size}) or ({self.input_size},), "
                f"got {tuple(tensor.shape)}"
            )
        return tensor

    def _compute_matrix(self, x1: Tensor, x2: Tensor | None) -> Tensor:
        self.check_shots()
        is_ideal = isinstance(self._quantum_layer, ConvertedFidelity)
        matrix: Tensor = self._quantum_layer(x1, x2) if is_ideal else self._evaluate_pairs(x1, x2)
        if is_ideal and not self.shots:
            return matrix  # An exact Gram matrix of states is positive semidefinite already.
        if self.shots:
            probabilities = matrix.detach().clamp(0, 1)
            matrix = torch.binomial(torch.full_like(matrix, self.shots), probabilities) / self.shots
        if x2 is None:
            upper = matrix.triu(1)
            matrix = upper + upper.T + torch.eye(len(x1), dtype=x1.dtype, device=x1.device)
        is_gram = x2 is None or (x1.shape == x2.shape and torch.allclose(x1, x2))
        return nearest_psd(matrix) if self.force_psd and is_gram else matrix

    def _evaluate_pairs(self, x1: Tensor, x2: Tensor | None) -> Tensor:
        """Return the entries; if `x2` is None, only those above the diagonal."""
        column_points = x1 if x2 is None else x2
        matrix = x1.new_ones(len(x1), len(column_points))
        rows, columns = (matrix.triu(1) if x2 is None else matrix).nonzero(as_tuple=True)
        entries = self._quantum_layer(column_points[columns], x1[rows])
        return matrix.index_put((rows, columns), entries[:, 0])


def _has_source_noise(layer: PhotonicLayer) -> bool:
    return layer.noise is not None and layer.noise.affects_sources


def _get_basis(layer: PhotonicLayer) -> Any:
    """Return the Fock states that the input of `layer` spans, one in each row."""
    state = layer.state
    return (
        torch.tensor([state]) if isinstance(state, tuple) else state.get_basis(layer.circuit.modes)
    )


def _remove_weights[M: WeightedCircuit](module: M) -> M:
    """Replace the weights by a buffer of NaNs, which only records the dtype and the device."""
    placeholder = torch.full_like(module.weights, math.nan)
    del module.weights
    module.register_buffer("weights", placeholder, persistent=False)
    return module


def _bind_weights[M: WeightedCircuit](module: M, weights: Tensor) -> M:
    """Return a shallow replica of `module` with other weights.

    `torch.func.functional_call` swaps them in place, which is slower and not thread-safe.
    """
    replica = object.__new__(type(module))
    replica.__dict__.update(module.__dict__)
    replica.__dict__["_parameters"] = {"weights": weights}
    return replica


def _create_variant(layer: PhotonicLayer, **changes: Any) -> PhotonicLayer:
    """Call `variant` on a layer whose weights are not a `Parameter`."""
    weights = layer.weights.detach()
    return _bind_weights(layer, Parameter(weights) if len(weights) else weights).variant(**changes)


def _is_alias(tensor: Tensor, other: Any) -> bool:
    is_dense = isinstance(other, Tensor) and other.layout == torch.strided
    return is_dense and other.data_ptr() == tensor.data_ptr()


def _check_amplitudes(inputs: Sequence[Any]) -> Tensor:
    """Return the only input as a matrix. It is a complex tensor or MerLin's `StateVector`."""
    state = inputs[0]
    is_state_vector = type(state).__name__ == "StateVector" and hasattr(state, "tensor")
    is_complex_tensor = isinstance(state, Tensor) and state.is_complex()
    if len(inputs) > 1 or not (is_state_vector or is_complex_tensor):
        actual = ", ".join(str(getattr(x, "dtype", _checks.get_type_name(x))) for x in inputs)
        raise TypeError(
            "the layer has no input parameters, so it takes no argument, one complex tensor of "
            f"amplitudes or one StateVector, got {actual}"
        )
    amplitudes: Tensor = (state.tensor if is_state_vector else state).to_dense()
    if amplitudes.ndim not in (1, 2):
        raise ValueError(f"the amplitudes must have 1 or 2 dimensions, got {amplitudes.ndim}")
    return amplitudes if amplitudes.ndim == 2 else amplitudes[None]


def _rescale_amplitudes(layer: PhotonicLayer, x: Tensor, amplitudes: Tensor) -> Tensor:
    """Divide each amplitude by the norm that its basis state keeps under post-selection.

    Outside the Fock space, MerLin normalises the image of each basis state before it adds them.
    """
    if layer.shots is not None:
        exact_layer = _create_variant(layer, shots=None, computer=None, gradient=None)
        layer = _bind_weights(exact_layer, layer.weights)
    basis = torch.eye(layer.in_amplitudes, dtype=amplitudes.dtype, device=amplitudes.device)
    success = layer.run(x[..., None, :], amplitudes=basis)[1]
    rescaled = amplitudes * torch.where(success > _MIN_SUCCESS, success, math.inf).rsqrt()
    return torch.nn.functional.normalize(rescaled, dim=-1)
