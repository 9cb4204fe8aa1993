"""Static analysis of a gate list: its parameters, and where its photons can go."""

from collections.abc import Sequence

import numpy as np

from lightloom.optics.angles import Feature, Weight
from lightloom.optics.gates import (
    Block,
    Detection,
    Gate,
    Injection,
    InputBlock,
    Permutation,
    PhaseShifter,
    walk_gates,
)

# What `diagnose_unused_features` knows about a mode. A gate's state is the maximum over its modes.
_VACUUM = 0
_FOCK = 1  # A definite photon count, so a phase on this mode is a global phase.
_SUPERPOSED = 2
_ENCODED = 3  # Superposed, with a feature's phase that has not interfered yet.


def collect_weights(gates: Sequence[Gate]) -> tuple[Weight, ...]:
    """Return the distinct weights in order of first use."""
    weights = (gate.angle for gate in walk_gates(gates) if isinstance(gate.angle, Weight))
    return tuple(dict.fromkeys(weights))


def count_features(gates: Sequence[Gate]) -> int:
    """Return one more than the highest feature index, or 0 if there is no feature."""
    indices = (gate.angle.index for gate in walk_gates(gates) if isinstance(gate.angle, Feature))
    return max(indices, default=-1) + 1


def count_gates(gates: Sequence[Gate]) -> int:
    """Count the gates, including those inside branches."""
    return sum(1 for _ in walk_gates(gates))


def get_block_sizes(gates: Sequence[Gate]) -> dict[int, int]:
    """Return the size of each input block by its index. Branches hold no input blocks."""
    return {gate.index: gate.size for gate in gates if isinstance(gate, InputBlock)}


def count_injected_photons(gates: Sequence[Gate]) -> int:
    """Return the maximum number of injected photons over all paths through the branches."""
    photon_count = 0
    for gate in gates:
        if isinstance(gate, Detection):
            photon_count += max(map(count_injected_photons, gate.branch_gates))
        elif isinstance(gate, Injection):
            photon_count += gate.photons
    return photon_count


def propagate_occupancy(gates: Sequence[Gate], occupied: np.ndarray) -> np.ndarray:
    """Return which modes may hold photons after `gates`.

    Args:
        gates: The gates to apply.
        occupied: Booleans shaped (modes, cases): which modes may hold photons at the input.

    Raises:
        ValueError: If photons are injected into a mode that may be occupied.
    """
    occupied = occupied.copy()
    for gate in gates:
        if isinstance(gate, Detection):
            occupied[list(gate.modes)] = False
            branch_results = [propagate_occupancy(branch, occupied) for branch in gate.branch_gates]
            occupied = np.any(branch_results, 0)
            continue
        rows = occupied[gate.modes.start : gate.modes.stop]
        if isinstance(gate, Injection):
            if rows.any():
                raise ValueError(
                    f"inject needs an empty mode, but mode {gate.mode} may hold photons: "
                    "measure it first"
                )
            rows[:] = True
        elif isinstance(gate, Permutation):
            rows[list(gate.order)] = rows.copy()
        elif isinstance(gate, Block):
            rows[:] = (gate.matrix != 0) @ rows
        elif len(rows) > 1:
            rows[:] = rows.any(0)
    return occupied


def diagnose_unused_features(
    gates: Sequence[Gate], state: Sequence[int], sees_phases: bool, superposed: bool = False
) -> str | None:
    """Explain why no feature can affect the readout, if the circuit's layout proves that.

    Args:
        gates: The gates of the circuit.
        state: The maximum photon count of each input mode.
        sees_phases: Whether the readout depends on the phases of the output amplitudes.
        superposed: Whether the input is a superposition of Fock states.

    Returns:
        The reasons, or None if there is no feature or one of them may have an effect.
    """
    occupied_state = _SUPERPOSED if superposed else _FOCK
    mode_states = [occupied_state if photon_count else _VACUUM for photon_count in state]
    reasons = []
    for gate in gates:
        if isinstance(gate, PhaseShifter) and not isinstance(gate.angle, Feature):
            continue
        if isinstance(gate, Detection | Injection):
            return None
        span = slice(gate.modes.start, gate.modes.stop)
        if isinstance(gate, Permutation):
            by_target = sorted(zip(gate.order, mode_states[span], strict=True))
            mode_states[span] = [mode_state for _, mode_state in by_target]
            continue
        gate_state = max(mode_states[span], default=_VACUUM)
        if isinstance(gate.angle, Feature):
            if gate_state == _VACUUM:
                reasons.append("no light reaches its gate")
            elif gate.angle.scale == 0:
                reasons.append("its scale is zero")
            elif sees_phases or not isinstance(gate, PhaseShifter):
                return None
            elif gate_state == _FOCK:
                reasons.append("a phase straight after a Fock input does nothing")
            else:
                mode_states[gate.mode] = _ENCODED
                reasons.append("a phase straight before counting does nothing")
        size = span.stop - span.start
        if size > 1 and gate_state == _ENCODED:
            return None
        if size > 1 and gate_state != _VACUUM:
            mode_states[span] = [_SUPERPOSED] * size
    return "; ".join(dict.fromkeys(reasons)) or None
