"""The evolution of a superposition of Fock states.

The state is a polynomial in the input modes, and the circuit replaces each of them by a linear form
in the output modes. Horner's scheme does that on the prefix tree of the terms, so its cost depends
on the terms that are present. The CPU evolves many terms through a unitary by `cpu.rotations`.
"""

import math

import numpy as np

from lightloom.backends.devices import CPU
from lightloom.backends.expansion import MAX_STEPS, ONE, PolynomialExpansion
from lightloom.backends.fock_index import FockIndex, IntArray
from lightloom.backends.measurement import SLOSMeasurement
from lightloom.backends.simulation import check_state_space_memory
from lightloom.fock.resources import check_allocation
from lightloom.fock.tables import convert_to_mode_lists

# Sorted photons share the most prefixes, but more than this need the stable order of SLOS.
_MAX_SORTED_PHOTONS = 8


def build_superposition_expansion(
    terms: IntArray, mode_count: int, *, amplitudes: bool, normalised: bool = False
) -> PolynomialExpansion:
    """Build the expansion that evolves terms with one number of photons.

    Args:
        terms: The photon count of each term in each column. The expansion takes one amplitude for
            each term with each sample.
        mode_count: The number of output modes.
        amplitudes: Whether the result holds amplitudes instead of probabilities.
        normalised: Whether the probabilities are divided by their sum.
    """
    photon_count = int(terms[0].sum())
    check_state_space_memory(FockIndex(mode_count), photon_count, 256)
    byte_count = 8 * len(terms) * (12 * photon_count + 2 * terms.shape[1])
    check_allocation(byte_count, CPU, f"Planning the evolution of {len(terms):,} terms")
    log_factorials = np.array([math.lgamma(count + 1) for count in range(photon_count + 1)])
    gains = np.exp((log_factorials[photon_count] - log_factorials[terms].sum(1)) / 2)
    photon_columns = _order_photons(terms, photon_count)
    degrees, steps = _build_horner_steps(photon_columns, mode_count, terms.shape[1] * mode_count)
    is_square = terms.shape[1] == mode_count
    return PolynomialExpansion(
        mode_count,
        gains,
        degrees,
        steps,
        as_state=True,
        amplitudes=amplitudes,
        normalised=normalised,
        term_indices=_rank_terms(photon_columns, mode_count) if is_square else None,
    )


def _rank_terms(photon_columns: IntArray, mode_count: int) -> IntArray:
    """Return the Fock index of each term, given the columns of its photons."""
    fock_index = FockIndex(mode_count)
    indices = np.zeros(len(photon_columns), np.int64)
    for level, columns in enumerate(np.sort(photon_columns).T[::-1], 1):
        indices += fock_index.compute_shifts(level)[columns]
    return indices


def _order_photons(terms: IntArray, photon_count: int) -> IntArray:
    """Return the column of each photon of each term, from the root of the prefix tree down."""
    if photon_count <= _MAX_SORTED_PHOTONS:
        return convert_to_mode_lists(terms)
    schedules = (SLOSMeasurement(0, tuple(term)).schedule_photons() for term in terms.tolist())
    return np.array([[column for column, _ in reversed(schedule)] for schedule in schedules])


def _build_horner_steps(
    photon_columns: IntArray, mode_count: int, coefficient_offset: int
) -> tuple[IntArray, IntArray]:
    """Return the degree of each register, and the steps.

    A node's polynomial is the sum of its children's, each times the form of its edge's column.
    """
    term_count, photon_count = photon_columns.shape
    order = np.lexsort(photon_columns.T[::-1]) if photon_count else np.arange(term_count)
    photon_columns = photon_columns[order]
    # is_first[t, k]: term t is the first one below its node at depth k.
    is_first = np.ones((term_count, photon_count + 1), bool)
    is_first[1:, 0] = False
    is_first[1:, 1:] = np.logical_or.accumulate(photon_columns[1:] != photon_columns[:-1], 1)
    step_count = is_first.sum()
    if step_count > MAX_STEPS:
        raise ValueError(
            f"state has too many terms: they take {step_count:,} steps, and the limit is "
            f"{MAX_STEPS:,}"
        )
    # Registers are numbered by depth, then by term.
    registers = np.cumsum(is_first.T).reshape(photon_count + 1, term_count).T
    node_degrees = np.repeat(np.arange(photon_count, -1, -1), is_first.sum(0))

    # After each term, the nodes that it completes are added to their parents, deepest first.
    is_last = np.roll(is_first, -1, 0)
    leaves = np.stack([registers[:, -1], np.full(term_count, ONE), coefficient_offset + order], 1)
    edges = np.stack([registers[:, :-1], registers[:, 1:], photon_columns * mode_count], 2)
    steps = np.concatenate([leaves[:, None], edges[:, ::-1]], 1)
    is_needed = np.concatenate([np.ones((term_count, 1), bool), is_last[:, :0:-1]], 1)
    return np.concatenate([[0], node_degrees]), steps[is_needed]
