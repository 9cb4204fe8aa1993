"""The fidelity kernel of a circuit, as a PyTorch module."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightloom import _checks
from lightloom._limits import MAX_SHOTS
from lightloom.backends.devices import get_constant
from lightloom.backends.fidelities import Fidelities
from lightloom.backends.measurement import Columns
from lightloom.backends.operation_counter import count_evaluations
from lightloom.backends.simulation import simulation
from lightloom.fock.basis import check_state, find_occupied_modes
from lightloom.nn.gram import nearest_psd, sample_kernel_matrix
from lightloom.nn.weighted import WeightedCircuit
from lightloom.optics.analysis import diagnose_unused_features, propagate_occupancy
from lightloom.optics.angles import Feature
from lightloom.optics.circuit import Circuit
from lightloom.optics.gates import BeamSplitter, Gate, LinearGate
from lightloom.optics.transforms import lower_gates


class FidelityKernel(WeightedCircuit):
    """Compute k(x, y) = |⟨state| U(y)†·U(x) |state⟩|², where U is the matrix of a circuit.

    Args:
        circuit: A circuit with features, and no input blocks or measurements. Its `Weight`s become
            the parameter `weights`, in the order of `circuit.weights`.
        state: The photon count of each mode.
        shots: Estimate each entry from this many runs, with the exact entry's gradient. By default
            the entries are exact.
        generator: The source of the shots. By default, PyTorch's global generator.
        psd: Whether Gram matrices pass through `nearest_psd`.
        device: The device of the weights.
        dtype: The real floating type of the weights.

    Raises:
        ValueError: If no feature can affect the kernel, or `generator` is given without `shots`.

    Shape:
        (N, features) and (M, features) to (N, M).

    Example:
        >>> kernel = ll.FidelityKernel(ll.Circuit(2).bs(0).ps(0, ll.Feature(0)), [1, 0])
        >>> kernel(torch.tensor([[0.0], [torch.pi / 2]])).round(decimals=3).tolist()
        [[1.0, 0.5], [0.5, 1.0]]

    References:
        Yin et al., "Experimental quantum-enhanced kernels on a photonic processor",
        arXiv:2407.20364.
    """

    _module_name = "kernel"

    def __init__(
        self,
        circuit: Circuit,
        state: Sequence[int],
        *,
        shots: int | None = None,
        generator: torch.Generator | None = None,
        psd: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(circuit, device=device, dtype=dtype)
        if not isinstance(generator, torch.Generator | None):
            raise TypeError(
                f"generator must be a torch.Generator, got {_checks.format_type(generator)}"
            )
        if generator is not None and shots is None:
            raise ValueError("generator needs shots: the exact kernel draws nothing")
        if not isinstance(psd, bool):
            raise TypeError(f"psd must be True or False, got {psd!r}")
        self.shots = shots
        self.generator = generator
        self.psd = psd

        # Pickled estimators store the following attributes under these names.
        self._state = check_state(state, circuit.modes)
        gates = _select_relevant_gates(circuit, self._state)
        columns, photon_counts = find_occupied_modes(self._state)
        is_reachable = propagate_occupancy(gates, np.array(self._state)[:, None] > 0)
        self._lit = np.flatnonzero(is_reachable).tolist()  # The modes that photons can reach.
        self._occupied = len(columns)  # The number of occupied input modes.
        self._fidelities = Fidelities(len(self._lit), photon_counts) if photon_counts else None
        program = lower_gates(gates, circuit.modes, columns, circuit.weights, circuit.features)
        self._columns = simulation(program, Columns(circuit.modes, len(columns)))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "shots" and value is not None:
            value = _checks.check_integer("shots", value, 1, MAX_SHOTS)
        super().__setattr__(name, value)

    @property
    def state(self) -> tuple[int, ...]:
        """The photon count of each mode."""
        return self._state

    def forward(self, X: Tensor, Y: Tensor | None = None) -> Tensor:
        """Compute the kernel between two sets of points.

        Args:
            X: Points shaped (..., features).
            Y: Points shaped (..., features). By default `X`, which gives a symmetric Gram matrix.

        Returns:
            The kernel's values, shaped `X.shape[:-1] + Y.shape[:-1]`.

        Raises:
            MemoryError: If the result would not fit in memory.
        """
        x, weights, x_shape, dtype = self._prepare_features(X, "X")
        if Y is None or Y is X:
            y = None
            y_shape = x_shape
            pair_count = x.shape[0] * (x.shape[0] - 1) // 2
        else:
            y, _, y_shape, y_dtype = self._prepare_features(Y, "Y")
            dtype = torch.promote_types(dtype, y_dtype)
            compute_dtype = torch.promote_types(x.dtype, y.dtype)
            x = x.to(compute_dtype)
            y = y.to(compute_dtype)
            weights = weights.to(compute_dtype)
            pair_count = x.shape[0] * y.shape[0]
        matrix = count_evaluations(pair_count, self._compute_exact_matrix, x, y, weights)
        if self.shots is not None:
            matrix = sample_kernel_matrix(matrix, self.shots, self.generator, symmetric=y is None)
        if self.psd and y is None:
            matrix = nearest_psd(matrix)
        return matrix.to(dtype).reshape(x_shape + y_shape)

    def extra_repr(self) -> str:
        return f"{self.circuit!r}, state={list(self.state)}, shots={self.shots}, psd={self.psd}"

    def _compute_exact_matrix(self, x: Tensor, y: Tensor | None, weights: Tensor) -> Tensor:
        points = x if y is None else torch.cat([x, y])
        x_count = x.shape[0]
        mode_count = self._circuit.modes
        columns = self._columns(points, weights)
        columns = columns.view(points.shape[0], mode_count, self._occupied, 2)
        if self._fidelities is None:
            # The vacuum gives ones. The product of empty matrices attaches a zero gradient.
            empty = columns.flatten(1)
            return 1 + empty[:x_count] @ (empty if y is None else empty[x_count:]).mT
        if len(self._lit) < mode_count:
            columns = columns[:, get_constant(self._lit, columns.device)]
        if y is None:
            return self._fidelities(columns, None)
        return self._fidelities(columns[:x_count], columns[x_count:])


def _select_relevant_gates(circuit: Circuit, state: tuple[int, ...]) -> tuple[Gate, ...]:
    """Return the gates up to the last feature. Later ones cancel in U(y)†·U(x)."""
    gates = circuit.gates
    if unsupported := next((gate for gate in gates if not isinstance(gate, LinearGate)), None):
        raise ValueError(
            "circuit must have no input blocks or measurements in a fidelity kernel, "
            f"got {type(unsupported).__name__}"
        )
    if not circuit.features:
        raise ValueError(
            "no feature of circuit can affect the kernel: it has none. Encode after a mesh."
        )
    # The inverse circuit makes a final phase interfere. These beam splitters model that.
    splitters = [BeamSplitter(mode, 1.0, "rx") for mode in range(circuit.modes - 1)]
    reason = diagnose_unused_features([*gates, *splitters], state, sees_phases=False)
    if reason and any(state):
        raise ValueError(
            f"no feature of circuit can affect the kernel: {reason}. Encode after a mesh."
        )
    last_index = max(index for index, gate in enumerate(gates) if isinstance(gate.angle, Feature))
    return gates[: last_index + 1]
