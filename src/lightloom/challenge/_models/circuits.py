"""Input states and weight initialisation that the methods' circuits share."""

import math
from collections.abc import Iterable

from torch import nn

import lightloom as ll
from lightloom._errors import RunError


def build_fock_state(occupied_modes: Iterable[int], mode_count: int) -> list[int]:
    """Return the Fock state with one photon in each of `occupied_modes`."""
    occupied = set(occupied_modes)
    return [int(mode in occupied) for mode in range(mode_count)]


def build_alternating_state(photon_count: int, mode_count: int) -> list[int]:
    """Return the Fock state with one photon in each of modes 0, 2, 4 and so on."""
    min_mode_count = 2 * photon_count - 1
    if mode_count < min_mode_count:
        raise RunError(
            f"{photon_count} photons need at least {min_mode_count} modes, got modes={mode_count}"
        )
    return build_fock_state(range(0, 2 * photon_count, 2), mode_count)


def select_evenly_spaced_modes(photon_count: int, mode_count: int) -> list[int]:
    """Divide the modes into `photon_count` equal segments, and return the middle mode of each."""
    return [(2 * index + 1) * mode_count // (2 * photon_count) for index in range(photon_count)]


def check_fewer_photons_than_modes(photon_count: int, mode_count: int) -> None:
    if photon_count >= mode_count:
        raise RunError(
            f"photons must be fewer than modes, got photons={photon_count} and modes={mode_count}"
        )


def initialize_normal_angles(layer: ll.PhotonicLayer) -> None:
    """Draw the layer's weights from N(0, π²), as the challenge's reference code does."""
    nn.init.normal_(layer.weights, std=math.pi)
