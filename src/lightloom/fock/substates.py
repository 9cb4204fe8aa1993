"""The parts into which a Laplace expansion splits Fock states."""

import numpy as np

from lightloom.backends.devices import CPU
from lightloom.backends.fock_index import IntArray
from lightloom.fock.resources import check_allocation
from lightloom.fock.tables import compute_log_factorials, expand_ranges, find_unique_rows


def count_substates(terms: IntArray, photon_count: int) -> np.ndarray:
    """Count, for each term t, the states s ≤ t of `photon_count` photons."""
    counts = np.zeros((len(terms), photon_count + 1))
    counts[:, 0] = 1
    for column in terms.T:
        # Convolve with 1 + x + ... + x**column, as a difference of cumulative sums.
        sums = np.pad(counts.cumsum(1), ((0, 0), (1, 0)))
        starts = (np.arange(photon_count + 1) - column[:, None]).clip(min=0)
        counts = sums[:, 1:] - np.take_along_axis(sums, starts, 1)
    return counts[:, -1]


def list_substates(terms: IntArray, photon_count: int) -> tuple[IntArray, IntArray]:
    """Return the index of t, and s, for each term t and s ≤ t of `photon_count` photons."""
    pair_count = int(count_substates(terms, photon_count).sum())
    byte_count = 48 * pair_count * terms.shape[1]
    check_allocation(byte_count, CPU, f"Planning the {pair_count:,} terms that heralds leave")
    later_counts = terms.sum(1, keepdims=True) - terms.cumsum(1)
    owners = np.arange(len(terms))
    remaining = np.full(len(terms), photon_count)
    substates = np.empty((len(terms), 0), np.int64)
    for column in range(terms.shape[1]):
        lowest = (remaining - later_counts[owners, column]).clip(min=0)
        highest = np.minimum(remaining, terms[owners, column])
        parents, counts = expand_ranges(lowest, highest - lowest + 1)
        owners = owners[parents]
        remaining = remaining[parents] - counts
        substates = np.concatenate([substates[parents], counts[:, None]], 1)
    return owners, substates


def compute_log_binomials(totals: IntArray, parts: IntArray) -> np.ndarray:
    """Return the logarithm of the product of C(total, part) along each row."""
    denominators = compute_log_factorials(parts) + compute_log_factorials(totals - parts)
    return np.asarray(compute_log_factorials(totals) - denominators)


def count_distinct_prefixes(rows: IntArray) -> list[int]:
    """Return the number of distinct prefixes of each length, starting at 1."""
    rows = find_unique_rows(rows)[0]
    differs = np.logical_or.accumulate(rows[1:] != rows[:-1], 1)
    return list(map(int, differs.sum(0) + 1))
