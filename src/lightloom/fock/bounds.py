"""Bounds on sums of counts, and the enumeration of only the states that can satisfy them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lightloom.backends.devices import CPU
from lightloom.backends.fock_index import IntArray
from lightloom.fock.resources import check_allocation
from lightloom.fock.tables import expand_ranges, find_unique_rows

UNBOUNDED = 1 << 40


class CountBound(NamedTuple):
    """The condition that the counts in `columns` sum to between `minimum` and `maximum`."""

    columns: tuple[int, ...]
    minimum: int = 0
    maximum: int = UNBOUNDED


class ReadingRanges(NamedTuple):
    """The lowest and the highest reading [column, n] of each detector when n photons arrive."""

    lowest: IntArray
    highest: IntArray

    @classmethod
    def from_exact_detectors(cls, column_count: int, photon_count: int) -> "ReadingRanges":
        counts = np.tile(np.arange(photon_count + 1), (column_count, 1))
        return cls(counts, counts.copy())

    @classmethod
    def from_support(cls, support: np.ndarray) -> "ReadingRanges":
        """Convert `DetectorResponses.support`."""
        # With a dark count, a reading can exceed the highest photon count.
        support = np.pad(support, ((0, 0), (0, 1), (0, 0)))
        return cls(support.argmax(2), support.shape[2] - 1 - support[..., ::-1].argmax(2))

    def mark_as_read(self, column: int) -> None:
        """Record that `column` of the tables now holds readings instead of photon counts."""
        self.lowest[column] = np.arange(self.lowest.shape[1])
        self.highest[column] = self.lowest[column]

    def can_satisfy(self, bound: CountBound, table: IntArray) -> np.ndarray:
        """Return whether some readings of each row of photon counts satisfy `bound`."""
        columns = np.array(bound.columns, np.int64)
        counts = table[:, columns]
        reaches_minimum = self.highest[columns, counts].sum(1) >= bound.minimum
        return np.asarray(reaches_minimum & (self.lowest[columns, counts].sum(1) <= bound.maximum))


class _Edges(NamedTuple):
    """The choices of one mode's count, sorted by source node and then by descending count."""

    sources: IntArray
    counts: IntArray
    targets: IntArray


class BoundedStates:
    """The Fock states of `photon_count` photons whose readings can satisfy each of `bounds`.

    The states are the paths of a decision diagram with one layer for each mode. A node holds the
    photons that remain and the partial sums of the open bounds, so the diagram is small. It counts
    the states before they are enumerated, and the enumeration visits no other state.

    Attributes:
        count: The number of states, as a float because it may be astronomical.
    """

    def __init__(
        self, photon_count: int, bounds: Sequence[CountBound], ranges: ReadingRanges
    ) -> None:
        self._photon_count = photon_count
        self._layers = _build_layers(photon_count, bounds, ranges)
        # The number of paths that continue each edge to the last layer.
        self._path_counts: list[np.ndarray] = []
        node_paths = np.ones(1)
        for mode in reversed(range(len(self._layers))):
            edges = self._layers[mode]
            is_live = edges.targets < len(node_paths)
            is_live[is_live] = node_paths[edges.targets[is_live]] > 0
            edges = _Edges(*(values[is_live] for values in edges))
            self._layers[mode] = edges
            self._path_counts.insert(0, node_paths[edges.targets])
            node_paths = np.bincount(edges.sources, self._path_counts[0], 1)
        self.count = float(node_paths[0])

    def enumerate(self) -> IntArray:
        """Return the states in descending order, shaped (count, mode_count)."""
        mode_count = len(self._layers)
        count = int(min(self.count, 1e30))
        check_allocation(
            8 * count * (mode_count + 6),
            CPU,
            f"Post-selection keeps {count:,} outcomes of {self._photon_count} photons; their table",
            "Add heralds, or use fewer modes or photons.",
        )
        table = np.empty((count, mode_count), np.int64)
        nodes = np.zeros(min(count, 1), np.int64)
        for mode, edges in enumerate(self._layers):
            degrees = np.bincount(edges.sources)
            starts = np.cumsum(degrees) - degrees
            _, chosen = expand_ranges(starts[nodes], degrees[nodes])
            repeats = self._path_counts[mode].astype(np.int64)[chosen]
            table[:, mode] = np.repeat(edges.counts[chosen], repeats)
            nodes = edges.targets[chosen]
        return table


def _build_layers(
    photon_count: int, bounds: Sequence[CountBound], ranges: ReadingRanges
) -> list[_Edges]:
    """Return the edges of each mode. The last layer has at most one target node."""
    mode_count = len(ranges.lowest)
    bounds_by_mode: list[list[CountBound]] = [[] for _ in range(mode_count)]
    for bound in dict.fromkeys(bounds):
        for mode in bound.columns:
            bounds_by_mode[mode].append(bound)

    layers = []
    # The remaining photons, then the sums of the lowest and highest readings of each open bound.
    nodes = np.array([[photon_count]])
    open_bounds: list[CountBound] = []
    for mode, mode_bounds in enumerate(bounds_by_mode):
        open_bounds += [bound for bound in mode_bounds if bound not in open_bounds]
        nodes = np.pad(nodes, ((0, 0), (0, 1 + 2 * len(open_bounds) - nodes.shape[1])))
        choice_counts = nodes[:, 0] + 1 if mode < mode_count - 1 else np.ones(len(nodes), np.int64)
        byte_count = 32 * int(choice_counts.sum()) * nodes.shape[1]
        check_allocation(byte_count, CPU, "Planning the post-selection")
        sources, remaining = expand_ranges(np.zeros(len(nodes), np.int64), choice_counts)
        children = nodes[sources]
        counts = children[:, 0] - remaining
        children[:, 0] = remaining

        is_valid = np.ones(len(children), bool)
        for bound in mode_bounds:
            index = 1 + 2 * open_bounds.index(bound)
            lowest = children[:, index] + ranges.lowest[mode, counts]
            highest = children[:, index + 1] + ranges.highest[mode, counts]
            is_valid &= lowest <= bound.maximum
            if mode == max(bound.columns):
                is_valid &= highest >= bound.minimum
                open_bounds.remove(bound)
                children = np.delete(children, [index, index + 1], 1)
            else:
                # Sums that can no longer make a difference are merged into one node.
                children[:, index] = lowest * (bound.maximum < UNBOUNDED)
                children[:, index + 1] = np.minimum(highest, bound.minimum)
        nodes, targets = find_unique_rows(children[is_valid])
        layers.append(_Edges(sources[is_valid], counts[is_valid], targets))
    return layers
