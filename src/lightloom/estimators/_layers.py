"""Building an estimator's circuit, input state and layer, and evaluating the layer on a table."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import Any

import torch
from scipy.linalg import dft
from torch import Tensor

from lightloom._checks import check_integers, format_type
from lightloom.fock.states import AmplitudeEncoding, Superposition
from lightloom.nn.layer import PhotonicLayer
from lightloom.optics.circuit import Circuit

# The number of output values that are computed in one call of a layer.
CHUNK_SIZE = 1 << 22
_DEFAULT_OCCUPIED_MODES = (0, 2)
# Outputs that vary less than this, relative to their size, are constant up to rounding.
_MIN_RELATIVE_DEVIATION = 1e-10


def resolve_circuit_and_state(
    circuit: Any,
    state: Any,
    default_mode_count: int,
    extend_circuit: Callable[[Circuit], Circuit] | None = None,
) -> tuple[Circuit, Any]:
    """Validate `circuit` and `state`, and fill in whichever is None.

    The default circuit is a Fourier interferometer, one encoding phase on each mode, and the gates
    that `extend_circuit` appends. The default state has one photon in each of modes 0 and 2.
    """
    if isinstance(state, AmplitudeEncoding):
        raise TypeError(
            "state must be photon counts or a Superposition, got AmplitudeEncoding: X sets phases"
        )
    if circuit is None:
        if isinstance(state, Superposition):
            raise ValueError("a Superposition as state needs a circuit, got circuit=None")
        mode_count = default_mode_count if state is None else len(check_integers("state", state))
        if mode_count < 2:
            raise ValueError(f"state must cover at least 2 modes, got {mode_count}")
        circuit = Circuit(mode_count).block(dft(mode_count, "sqrtn")).encode()
        circuit = extend_circuit(circuit) if extend_circuit else circuit
    if not isinstance(circuit, Circuit):
        raise TypeError(f"circuit must be a Circuit, got {format_type(circuit)}")
    if not circuit.features or circuit.input_blocks:
        raise ValueError(
            "circuit must take features and no input blocks, as Circuit(6).mesh().encode().mesh() "
            f"does, got {circuit.features} features and {len(circuit.input_blocks)} input blocks"
        )
    if state is None:
        state = [int(mode in _DEFAULT_OCCUPIED_MODES) for mode in range(circuit.modes)]
    if not isinstance(state, Superposition) and not any(check_integers("state", state)):
        raise ValueError(f"state must hold at least one photon, got {state}")
    return circuit, state


def build_layer(
    estimator: Any, default_mode_count: int, extend_circuit: Callable[[Circuit], Circuit]
) -> PhotonicLayer:
    """Build the float64 layer that the parameters of `estimator` describe."""
    circuit, state = resolve_circuit_and_state(
        estimator.circuit, estimator.state, default_mode_count, extend_circuit
    )
    noise = deepcopy(estimator.noise)  # Training must not change the estimator's parameter.
    return PhotonicLayer(
        circuit, state, estimator.readout, noise, shots=estimator.shots, dtype=torch.float64
    )


def evaluate_layer(layer: PhotonicLayer, phases: Tensor) -> Tensor:
    """Return the layer's output, with a real and an imaginary column for each amplitude."""
    values: Tensor = layer(phases.to(layer.weights.device))
    return torch.view_as_real(values).flatten(1) if values.is_complex() else values


def evaluate_layer_in_chunks(layer: PhotonicLayer, phases: Tensor) -> Iterator[Tensor]:
    for chunk in torch.split(phases, max(CHUNK_SIZE // layer.out_features, 1)):
        yield evaluate_layer(layer, chunk)


def compute_mean_and_gain(values: Tensor) -> tuple[Tensor, float]:
    """Return the column means, and the factor that gives `values` a total variance of 1.

    All columns share the factor: scaling each one would amplify the noise of improbable outcomes.
    """
    deviation = float(values.var(0, correction=0).sum().sqrt())
    is_constant = not deviation > _MIN_RELATIVE_DEVIATION * float(values.abs().max())
    return values.mean(0), 1.0 if is_constant else 1 / deviation
