"""The lazy import of Perceval, and every use of its private attributes and printed formats.

None of these has a public alternative in Perceval 1.3, which is why the extra pins that series.
"""

import copy
from functools import cache
from typing import Any

import numpy as np

NOISE_MODEL_FIELDS = (
    "brightness",
    "indistinguishability",
    "g2",
    "g2_distinguishable",
    "transmittance",
    "phase_imprecision",
    "phase_error",
)

_NON_DIGITS_TO_SPACES = bytes(byte if chr(byte) in "0123456789" else 32 for byte in range(256))


def import_perceval() -> Any:
    try:
        import perceval
    except ImportError:
        raise ImportError("this needs Perceval: install Lightloom's `perceval` extra") from None
    return perceval


def get_wire_count(detector: Any) -> int | None:
    """Return the number of wires of a `Detector`, or None if it resolves every photon."""
    wire_count: int | None = detector._wires
    return wire_count


def get_reflectivity(detector: Any) -> float:
    """Return the reflectivity of the beam splitters in a `BSLayeredPPNR`."""
    return float(detector._r)


def get_communication_layer(computer: Any) -> Any:
    """Return a `RemoteComputer`'s client. Its public `Execution` hides job IDs, and can hang."""
    return computer._communication_layer


def fetch_free_job_slots(client: Any) -> int:
    """Return how many more jobs the platform's queue accepts."""
    if not isinstance(client, import_perceval().QuandelaCommunicationLayer):
        return int(client.get_availability())
    # `get_availability` reports every HTTP error, even a rejected token, as a full queue.
    availability = client._rpc_handler.get_job_availability()
    return int(availability["max_jobs_in_queue"] - availability["num_jobs_in_queue"])


def is_session_missing(client: Any) -> bool:
    """Return whether the provider needs a session, as Scaleway does, and none has been started."""
    handler = getattr(client, "_rpc_handler", None)
    return not getattr(handler, "_session_id", True)


def use_exact_backend(computer: Any) -> Any:
    """Return `computer`, or for the MPS back end a copy that does not truncate the state."""
    if not isinstance(getattr(computer, "_backend", None), import_perceval().MPSBackend):
        return computer
    exact_computer = copy.copy(computer)
    exact_computer._backend = _define_exact_mps_backend()()
    return exact_computer


@cache
def _define_exact_mps_backend() -> Any:
    class ExactMPSBackend(import_perceval().MPSBackend):  # type: ignore[misc]
        def set_input_state(self, input_state: Any) -> None:
            # Each of n photons lies on one side of a cut, so the Schmidt rank is at most 2ⁿ.
            self.set_cutoff(2**input_state.n)
            self._compiled_input = None  # The cache ignores changes of cutoff and fixed gates.
            super().set_input_state(input_state)

    return ExactMPSBackend


def parse_counts(counts: Any, mode_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the states of a `BSCount` and their shots, ten times faster than by iterating."""
    digits = str(counts).encode().translate(_NON_DIGITS_TO_SPACES)
    table = np.fromstring(digits, np.int64, sep=" ").reshape(len(counts), mode_count + 1)
    return table[:, :-1].astype(np.uint8), table[:, -1].copy()


def parse_states(distribution: Any, mode_count: int, indices: np.ndarray) -> np.ndarray:
    """Return the states at `indices` of a `BSDistribution`, without creating an object for each."""
    text = np.frombuffer(str(distribution).encode(), np.uint8)
    # In "|1,0,12>", each count has up to three digits and ends at a comma or at ">".
    terminators = np.flatnonzero((text == ord(",")) | (text == ord(">")))
    ends = terminators.reshape(len(distribution), mode_count)[indices]
    # In uint8 arithmetic, any character but a digit gives a value above 9.
    ones, tens, hundreds = (text[ends - offset] - np.uint8(ord("0")) for offset in (1, 2, 3))
    states: np.ndarray = ones + (tens < 10) * (10 * tens + (hundreds < 10) * (100 * hundreds))
    return states
