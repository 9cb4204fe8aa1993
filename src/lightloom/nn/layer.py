"""`PhotonicLayer`: a circuit, an input state and a readout as one PyTorch module."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor

from lightloom import _checks
from lightloom.backends.devices import DeviceConstant
from lightloom.fock.columns import LayerInputs, UnitaryColumns
from lightloom.fock.detectors import Detector
from lightloom.fock.noise import Noise
from lightloom.fock.states import AmplitudeEncoding, Superposition
from lightloom.nn.assembly import Choices, build_components, freeze_noisy_groups
from lightloom.nn.estimators import GradientEstimator
from lightloom.nn.evaluators import ReadoutResult
from lightloom.nn.hardware import Computer
from lightloom.nn.inputs import add_complex_inputs, bind_input_blocks, select_rows
from lightloom.nn.reader import Readout
from lightloom.nn.readouts import Probabilities
from lightloom.nn.shots import NoAcceptedShotsError, describe_empty_rows, record_accepted_shots
from lightloom.nn.weighted import WeightedCircuit
from lightloom.optics.circuit import Circuit

type Blocks = Tensor | Sequence[Tensor] | None

_CHOICE_NAMES = tuple(field.name for field in fields(Choices))
_REBUILT_ATTRIBUTES = ("_components", "_evaluator", "_unitary_columns", "_fixed_amplitudes")
_PICKLE_VERSION = 1  # 0.3.0 stored none.


class PhotonicLayer(WeightedCircuit):
    """Send a photonic state through a circuit, and report a readout.

    Args:
        circuit: The gates. Its `Weight`s become the parameter `weights`, in the order of
            `circuit.weights`, and its `Feature`s are the columns of the input.
        state: The photon count of each mode, a `Superposition` or an `AmplitudeEncoding`.
        readout: What to report. By default, `Probabilities()`.
        noise: Imperfect sources, loss and phase errors. By default there are none.
        detectors: One `Detector` for all modes, one for each, or a mapping from some modes. By
            default, ideal number-resolving detectors.
        heralds: The counts that some modes must read for a run to be accepted. These modes are
            left out of the outcomes.
        postselect: A function from a (count, modes) tensor of outcomes to whether each is accepted.
        min_photons: The lowest total count, heralds aside, of an accepted run.
        shots: Estimate the values from this many runs of each sample, rejected ones included. By
            default the values are exact.
        computer: Take the shots on this `PercevalComputer`, instead of simulating them.
        gradient: `ParameterShift()`, `SPSA()` or `Surrogate()`, to estimate gradients from
            evaluations alone. By default the simulation is differentiated.
        device: The device of the weights.
        dtype: The real floating type of the weights.

    Attributes:
        in_features: The size of the last dimension of `x`.
        in_amplitudes: The size of the last dimension of `amplitudes`, or 0.
        out_features: The size of the last dimension of the values.

    Raises:
        ValueError: If the arguments contradict each other, or no feature can affect the readout.
        MemoryError: If one sample would not fit in memory.

    Shape:
        (..., in_features) to (..., out_features).

    Example:
        >>> layer = ll.PhotonicLayer(ll.Circuit(4).mesh().encode().mesh(), [1, 0, 1, 0])
        >>> layer(torch.rand(8, 4)).shape
        torch.Size([8, 10])
        >>> layer.outcomes[:2].tolist()
        [[2, 0, 0, 0], [1, 1, 0, 0]]
    """

    def __init__(
        self,
        circuit: Circuit,
        state: Sequence[int] | Superposition | AmplitudeEncoding,
        readout: Readout | None = None,
        noise: Noise | None = None,
        *,
        detectors: Detector | Sequence[Detector] | Mapping[int, Detector] | None = None,
        heralds: Mapping[int, int] | None = None,
        postselect: Callable[[Tensor], Tensor] | None = None,
        min_photons: int = 0,
        shots: int | None = None,
        computer: Computer | None = None,
        gradient: GradientEstimator | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(circuit, device=device, dtype=dtype)
        if not isinstance(noise, Noise | None):
            raise TypeError(f"noise must be a Noise, got {_checks.format_type(noise)}")
        self.noise = noise
        # Mutable arguments are copied, since a copied or unpickled layer is rebuilt from them.
        self._choices = Choices(
            state=state,
            readout=Probabilities() if readout is None else readout,
            detectors=copy(detectors),
            heralds=copy(heralds),
            postselect=postselect,
            min_photons=min_photons,
            shots=shots,
            computer=computer,
            gradient=gradient,
        )
        self.estimator: torch.nn.Module | None = None
        self._build_components()
        if self.estimator is not None:
            self.estimator.to(self.weights)

    @property
    def state(self) -> Any:
        """The input state. A Fock state is a tuple."""
        return self._choices.state

    @property
    def readout(self) -> Readout:
        """The readout."""
        return self._choices.readout

    @property
    def detectors(self) -> Any:
        """The `detectors` argument."""
        return copy(self._choices.detectors)

    @property
    def heralds(self) -> Any:
        """The `heralds` argument."""
        return copy(self._choices.heralds)

    @property
    def postselect(self) -> Any:
        """The `postselect` argument."""
        return self._choices.postselect

    @property
    def min_photons(self) -> int:
        """The lowest total count of an accepted run."""
        return self._choices.min_photons

    @property
    def shots(self) -> int | None:
        """The number of runs of each sample, or None for exact values."""
        return self._choices.shots

    @property
    def computer(self) -> Computer | None:
        """The computer that takes the shots, or None if they are simulated."""
        return self._choices.computer

    @property
    def gradient(self) -> GradientEstimator | None:
        """The gradient estimator, or None if the simulation is differentiated."""
        return self._choices.gradient

    @property
    def outcomes(self) -> Tensor:
        """The counts that each column stands for, shaped (out_features, modes)."""
        return torch.tensor(self._evaluator.get_outcomes(), device=self.weights.device)

    def forward(
        self, x: Tensor | None = None, *, amplitudes: Tensor | None = None, blocks: Blocks = None
    ) -> Tensor:
        """Evaluate the readout, conditional on post-selection.

        Args:
            x: The features, shaped (..., in_features). If the circuit has none, this may be
                omitted, or be the layer's only other input.
            amplitudes: The input of an `AmplitudeEncoding`, shaped (..., in_amplitudes).
            blocks: One (..., size, size) unitary for each input block. Batch shapes broadcast.

        Returns:
            The values, shaped (..., out_features).

        Raises:
            ValueError: If an input has the wrong shape or device, or a row has no accepted shot.
            MemoryError: If the batch would not fit in memory.
        """
        inputs, shape, dtype = self._prepare_inputs(x, amplitudes, blocks, self.in_amplitudes)
        result = self._evaluate(inputs, False)
        if result.accepted_shots is not None:
            self._check_accepted_shots(inputs, result.accepted_shots)
        return _reshape_result(result.values, shape, dtype)

    def run(
        self, x: Tensor | None = None, *, amplitudes: Tensor | None = None, blocks: Blocks = None
    ) -> tuple[Tensor, Tensor]:
        """Evaluate the readout and the success probability.

        Args:
            x: The features, as for `forward`.
            amplitudes: The input of an `AmplitudeEncoding`.
            blocks: The unitaries of the input blocks.

        Returns:
            The values (..., out_features), and the probability (...) that a run is accepted.

        Raises:
            ValueError: If an input has the wrong shape or device, or a row has no accepted shot.

        Example:
            >>> layer = ll.PhotonicLayer(ll.Circuit(2).bs(0), [2, 0], heralds={1: 0})
            >>> [result.round(decimals=3).tolist() for result in layer.run()]
            [[1.0], 0.25]
        """
        inputs, shape, dtype = self._prepare_inputs(x, amplitudes, blocks, self.in_amplitudes)
        result = self._evaluate(inputs, True)
        if result.accepted_shots is not None:
            self._check_accepted_shots(inputs, result.accepted_shots)
        values = _reshape_result(result.values, shape, dtype)
        return values, _reshape_result(result.get_success(), shape, dtype)

    @torch.no_grad()
    def measure(
        self, x: Tensor | None = None, *, amplitudes: Tensor | None = None, blocks: Blocks = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Evaluate a layer with `shots` without a gradient, and count the accepted shots.

        Unlike `forward` and `run`, this allows rows with no accepted shot. Their values are
        placeholders: uniform for probabilities, and 0 for means.

        Args:
            x: The features, as for `forward`.
            amplitudes: The input of an `AmplitudeEncoding`.
            blocks: The unitaries of the input blocks.

        Returns:
            The values (..., out_features), the estimated success probability (...), and the
            accepted shots (...) as int64.

        Raises:
            ValueError: If the layer has no `shots`.

        Example:
            >>> layer = ll.PhotonicLayer(ll.Circuit(2).bs(0), [1, 1], ll.CollisionFree(), shots=100)
            >>> layer.measure()[2]
            tensor(0)
        """
        if self.shots is None:
            raise ValueError(
                "measure() counts accepted shots, but the layer has none: "
                "use layer.variant(shots=...)"
            )
        inputs, shape, dtype = self._prepare_inputs(x, amplitudes, blocks, self.in_amplitudes)
        values, success, accepted_shots = self._evaluate(inputs, True)
        assert success is not None
        assert accepted_shots is not None
        return (
            _reshape_result(values, shape, dtype),
            _reshape_result(success, shape, dtype),
            accepted_shots.to(values.device).reshape(shape),
        )

    def sample(
        self,
        x: Tensor | None = None,
        *,
        shots: int,
        amplitudes: Tensor | None = None,
        blocks: Blocks = None,
        progress: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Sample single runs under the layer's noise and detectors, whatever its readout.

        Args:
            x: The features, as for `forward`.
            shots: The number of runs of each sample.
            amplitudes: The input of an `AmplitudeEncoding`.
            blocks: The unitaries of the input blocks.
            progress: Whether to show a progress bar on standard error. It does not affect the runs.

        Returns:
            The int64 readings (..., shots, modes), heralds included, and whether each run passes
            `heralds`, `postselect` and `min_photons`, shaped (..., shots).

        Raises:
            MemoryError: If the readings would not fit in memory.

        Example:
            >>> readings, passed = ll.PhotonicLayer(ll.Circuit(2), [2, 0]).sample(shots=2)
            >>> readings.tolist(), passed.tolist()
            ([[2, 0], [2, 0]], [True, True])
        """
        inputs, shape, _ = self._prepare_inputs(x, amplitudes, blocks, self.in_amplitudes)
        readings, is_accepted = self._components.sample(inputs, shots, progress)
        device = inputs.features.device
        return (
            readings.to(device).reshape(shape + readings.shape[1:]),
            is_accepted.to(device).reshape(shape + is_accepted.shape[1:]),
        )

    def unitary(self, x: Tensor | None = None, *, blocks: Blocks = None) -> Tensor:
        """Compute the circuit's matrix for each sample, without noise.

        Args:
            x: The features, as for `forward`.
            blocks: The unitaries of the input blocks.

        Returns:
            Complex matrices shaped (..., modes, modes), indexed [output mode, input mode].

        Raises:
            ValueError: If the circuit measures or injects photons.
        """
        if self._unitary_columns is None:
            raise ValueError("a circuit that measures or injects photons has no unitary")
        inputs, shape, dtype = self._prepare_inputs(x, None, blocks, 0)
        return _reshape_result(self._unitary_columns(inputs).contiguous(), shape, dtype)

    def bound_circuit(self, x: Tensor | None = None, *, blocks: Blocks = None) -> Circuit:
        """Fix the circuit's angles and blocks at the current weights and one sample's input.

        Args:
            x: One sample's features, shaped (in_features,).
            blocks: One sample's unitaries for the input blocks.

        Returns:
            A circuit with no weights, features or input blocks.

        Raises:
            ValueError: If the inputs have a batch dimension.
        """
        inputs, shape, _ = self._prepare_inputs(x, None, blocks, 0)
        if shape:
            raise ValueError(
                f"x must be one sample, shaped ({self.in_features},), "
                f"got a batch of shape {tuple(shape)}"
            )
        circuit = self.circuit.bind(inputs.weights.tolist(), inputs.features[0].tolist())
        return bind_input_blocks(circuit, [block[0].numpy(force=True) for block in inputs.blocks])

    def variant(self, **changes: Any) -> "PhotonicLayer":
        """Create a layer that shares this one's circuit and weights, with other arguments.

        Args:
            **changes: New values for any arguments but `circuit`, `device` and `dtype`.

        Returns:
            The new layer. Training either layer changes the weights of both.

        Raises:
            TypeError: If an argument is unknown or cannot be changed.

        Example:
            >>> layer = ll.PhotonicLayer(ll.Circuit(2).mesh(), [1, 0])
            >>> layer.variant(shots=1000).weights is layer.weights
            True
        """
        if unknown := changes.keys() - {*_CHOICE_NAMES, "noise"}:
            raise TypeError(
                f"variant() can change {', '.join(_CHOICE_NAMES)} and noise, "
                f"got {', '.join(sorted(unknown))}"
            )
        arguments = {name: getattr(self._choices, name) for name in _CHOICE_NAMES}
        arguments |= {"noise": self.noise, **changes}
        weights = self.weights
        # The new layer's initial weights are discarded, and must not advance the generator.
        with torch.random.fork_rng(devices=[]):
            layer = PhotonicLayer(
                self.circuit, **arguments, device=weights.device, dtype=weights.dtype
            )
        layer.weights = weights
        return layer.train(self.training)

    def extra_repr(self) -> str:
        # The gradient estimator appears as a submodule.
        arguments = {name: getattr(self, name) for name in _CHOICE_NAMES if name != "gradient"}
        options = [f"{name}={value!r}" for name, value in arguments.items() if value]
        return ", ".join([repr(self.circuit), *options, f"out_features={self.out_features}"])

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _CHOICE_NAMES or (name == "noise" and hasattr(self, name)):
            raise AttributeError(
                f"a layer's {name} is fixed when it is built: use layer.variant({name}=...)"
            )
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        stored = {name: value for name, value in state.items() if name not in _REBUILT_ATTRIBUTES}
        return stored | {"_pickle_version": _PICKLE_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        version = state.pop("_pickle_version", 0)
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if version == 0:
            self._choices = freeze_noisy_groups(self.circuit, self.noise or Noise(), self._choices)
        self._build_components()

    def _build_components(self) -> None:
        circuit = self.circuit
        # Constant tables belong on the CPU, and must be usable outside inference mode.
        with torch.device("cpu"), torch.inference_mode(False):
            noise = self.noise or Noise()
            components = build_components(circuit, noise, self._choices, self.estimator)
            self._unitary_columns = None
            if not components.experiment.is_adaptive:
                self._unitary_columns = UnitaryColumns(
                    circuit, circuit.gates, circuit.modes, range(circuit.modes)
                )
        self._components = components
        self._evaluator = components.evaluator
        self._block_sizes = circuit.input_blocks
        self.estimator = components.estimator
        self.out_features = components.evaluator.output_size

        state = self._choices.state
        basis = components.experiment.basis
        self.in_amplitudes = len(basis) if isinstance(state, AmplitudeEncoding) else 0
        self._fixed_amplitudes = None
        if isinstance(state, Superposition):
            self._fixed_amplitudes = DeviceConstant(state.amplitudes.numpy())
        elif not isinstance(state, AmplitudeEncoding):
            self._choices = replace(self._choices, state=tuple(basis[0].tolist()))

    def _prepare_inputs(
        self, x: Any, amplitudes: Any, blocks: Any, amplitude_count: int
    ) -> tuple[LayerInputs, torch.Size, torch.dtype]:
        """Validate the arguments of a call. Return the inputs, the batch shape and the dtype."""
        block_sizes = self._block_sizes
        if not self.in_features and x is not None and amplitudes is None and blocks is None:
            # The layer's only input may be positional.
            if amplitude_count and not block_sizes:
                amplitudes = x
                x = None
            elif block_sizes and not amplitude_count:
                blocks = x
                x = None
        features, weights, shape, dtype = self._prepare_features(x)
        inputs = LayerInputs(features, weights)
        if amplitude_count or block_sizes or amplitudes is not None or blocks is not None:
            inputs, shape = add_complex_inputs(
                inputs, shape, amplitudes, amplitude_count, blocks, block_sizes
            )
            if inputs.features.dtype != features.dtype:
                dtype = inputs.features.dtype
        if self._fixed_amplitudes is not None:
            features = inputs.features
            complex_dtype = torch.promote_types(features.dtype, torch.complex64)
            amplitudes = self._fixed_amplitudes.on(features.device, complex_dtype)
            amplitudes = amplitudes.expand(features.shape[0], -1)
            inputs = LayerInputs(features, inputs.weights, amplitudes, inputs.blocks)
        return inputs, shape, dtype

    def _evaluate(self, inputs: LayerInputs, need_success: bool) -> ReadoutResult:
        features = inputs.features
        device_type = "cpu" if features.is_cpu else features.device.type
        if device_type == "meta" or not torch.is_autocast_enabled(device_type):
            return self._evaluator.evaluate(inputs, need_success)
        # Autocast would round the matrix products of some readouts to three digits.
        with torch.autocast(device_type, enabled=False):
            return self._evaluator.evaluate(inputs, need_success)

    def _check_accepted_shots(self, inputs: LayerInputs, accepted_shots: Tensor) -> None:
        if self.computer is not None and self.computer.is_dry_run:
            return
        record_accepted_shots(accepted_shots)
        if accepted_shots.all():
            return
        assert self.shots is not None
        empty_rows = (accepted_shots == 0).nonzero()[:, 0].to(inputs.features.device)
        empty_inputs = select_rows(inputs, empty_rows)
        success = self._components.compute_exact_success(self.readout, empty_inputs)
        min_success = None if success is None else float(success.min())
        raise NoAcceptedShotsError(describe_empty_rows(accepted_shots, self.shots, min_success))


def _reshape_result(values: Tensor, batch_shape: torch.Size, dtype: torch.dtype) -> Tensor:
    if values.dtype != dtype and not values.is_complex():
        values = values.to(dtype)
    return values if len(batch_shape) == 1 else values.reshape(batch_shape + values.shape[1:])
