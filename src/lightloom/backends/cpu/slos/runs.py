"""The index table of `add_photon`: the edges of a level, grouped into runs of targets.

An *edge* (source, mode) of a target says that adding a photon in that mode to that source gives the
target. In lexicographic order, consecutive targets mostly differ only in the mode of their last
photon. Such targets form a *run*, whose edges are of two kinds:

- the *pivot edge* has one source throughout the run, and its mode advances with the target;
- each *fixed edge* has one mode throughout the run, and its source advances with the target.

The pivot's source and the factors of the fixed edges therefore stay in registers. If the first
target of a run has two photons in its last mode, its pivot edge is one of the fixed edges.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightloom.backends.fock_index import ABSENT, IntArray

# No run crosses a multiple of this many targets, so each such window can be computed by itself.
WINDOW_STATE_COUNT = 64

# The indices of a run's entries in the table. A source and a mode follow for each fixed edge.
FIXED_COUNT = 0
LENGTH = 1
SKIPS_FIRST_PIVOT = 2
PIVOT_SOURCE = 3
PIVOT_MODE = 4
HEADER_SIZE = 5


class RunTable(NamedTuple):
    """The entries of all runs, and the index among them of each window's first run."""

    entries: NDArray[np.uint32]
    window_starts: IntArray


class _Edges(NamedTuple):
    """The edges of each target. Row k has those with the k-th lowest mode."""

    degrees: IntArray
    sources: NDArray[np.int32]
    modes: NDArray[np.int32]


def _list_edges(child_indices: IntArray) -> _Edges:
    degrees = np.bincount(child_indices[child_indices != ABSENT])
    sources = np.zeros((degrees.max(initial=1), len(degrees)), np.int32)
    modes = np.zeros_like(sources)
    cursors = np.zeros_like(degrees)
    # A counting sort by target, in steps that are short enough to interrupt.
    for mode, children in enumerate(child_indices.T):
        mode_sources = np.flatnonzero(children != ABSENT)
        targets = children[mode_sources]
        rows = cursors[targets]
        sources[rows, targets] = mode_sources
        modes[rows, targets] = mode
        cursors[targets] = rows + 1
    return _Edges(degrees, sources, modes)


def _find_run_starts(edges: _Edges) -> IntArray:
    """Return the targets that do not continue the run of their predecessor."""
    degrees, sources, modes = edges
    targets = np.arange(len(degrees))
    degree_steps = np.diff(degrees)
    continues = np.diff(sources[degrees - 1, targets]) == 0
    continues &= np.diff(modes[degrees - 1, targets]) == 1
    for row in range(len(sources) - 1):
        is_fixed_edge = (np.diff(modes[row]) == 0) & (np.diff(sources[row]) == 1)
        continues &= is_fixed_edge | (row >= degrees[1:] - 1)
    continues &= (degree_steps == 0) | (degree_steps == 1)
    continues &= targets[1:] % WINDOW_STATE_COUNT != 0
    # Only the first target of a run may lack an edge.
    continues[1:] &= (degree_steps[1:] == 0) | ~continues[:-1]
    return np.flatnonzero(np.append(True, ~continues)[: len(targets)])


def build_run_table(child_indices: IntArray, stride: int) -> RunTable:
    """Group the edges of a `PhotonLevel` into runs. Indices and lengths are scaled by `stride`."""
    edges = _list_edges(child_indices)
    degrees, sources, modes = edges
    starts = _find_run_starts(edges)
    lengths = np.diff(starts, append=len(degrees))
    fixed_counts = degrees[starts + lengths - 1] - 1
    sizes = HEADER_SIZE + 2 * fixed_counts
    offsets = np.cumsum(sizes) - sizes
    entries = np.empty(sizes.sum(), np.uint32)
    entries[offsets + FIXED_COUNT] = fixed_counts
    entries[offsets + LENGTH] = lengths * stride
    entries[offsets + SKIPS_FIRST_PIVOT] = degrees[starts] == fixed_counts
    entries[offsets + PIVOT_SOURCE] = sources[degrees[starts] - 1, starts] * np.int64(stride)
    entries[offsets + PIVOT_MODE] = modes[degrees[starts] - 1, starts] * stride
    for row in range(len(sources) - 1):
        runs = np.flatnonzero(fixed_counts > row)
        positions = offsets[runs] + (HEADER_SIZE + 2 * row)
        entries[positions] = sources[row, starts[runs]] * np.int64(stride)
        entries[positions + 1] = modes[row, starts[runs]] * stride
    return RunTable(entries, offsets[starts % WINDOW_STATE_COUNT == 0])
