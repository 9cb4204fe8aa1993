"""Transition tables between photon levels, computed on the GPU from state counts alone.

A state's Fock index is a sum of one term for each mode, which depends on the number of photons in
later modes. One pass over the modes thus gives the indices of all its parents or children. Low
levels are tabulated once and cached. The others are tabulated on each pass, one window at a time,
so that their tables take little memory.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from lightloom.backends.cuda.language import ceil_div, get_program_id, kernel, mask_if, upload
from lightloom.backends.fock_index import FockIndex

MAX_CACHED_ENTRIES = 1 << 27
WINDOW_ENTRIES = 1 << 25
PARENTS = 0
CHILDREN = 1
_BLOCK = 256


@kernel()
def tabulate_transitions(
    table: tl.tensor,
    norms: tl.tensor,
    index_terms: tl.tensor,
    log_factorials: tl.tensor,
    start: tl.int64,
    size: tl.int64,
    level: tl.int64,
    mode_count: tl.int64,
    bisection_count: tl.int64,
    collision_free: tl.int64,
    direction: tl.int64,
    with_norms: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    """Write (modes, size) children, or (slots, 2, size) parents and their modes; −1 if absent.

    `index_terms[r, j]` is what mode j adds to the index if r photons are in later modes (and, if
    collision-free, none in mode j).
    """
    index = get_program_id() * BLOCK + tl.arange(0, BLOCK)
    mask = index < size
    neighbour = start + tl.where(mask, index, 0)
    remainder = neighbour
    remaining = index * 0 + level
    slot = index * 0
    photon_change = 2 * direction - 1
    log_norm = tl.full((BLOCK,), 0.0, tl.float64) - tl.load(log_factorials + level)
    for mode in range(mode_count):
        terms = index_terms + mode
        later = remaining * 0
        if collision_free != 0:
            has_photon = remainder < tl.load(terms + remaining * mode_count)
            later = tl.where(has_photon, remaining - 1, remaining)
        else:
            for bisection in range(bisection_count):
                candidate = tl.minimum(later + (1 << (bisection_count - 1 - bisection)), remaining)
                fits = tl.load(terms + candidate * mode_count) <= remainder
                later = tl.where(fits, candidate, later)
        term = tl.load(terms + later * mode_count)
        is_occupied = later < remaining
        is_full = mask_if(collision_free != 0, is_occupied)
        entry = neighbour - collision_free * photon_change * term
        if direction != 0:
            tl.store(table + mode * size + index, tl.where(is_full, -1, entry), mask)
        else:
            tl.store(table + 2 * slot * size + index, entry, mask & is_occupied)
            tl.store(table + (2 * slot + 1) * size + index, slot * 0 + mode, mask & is_occupied)
        changed_term = tl.load(terms + tl.maximum(later + photon_change, 0) * mode_count)
        neighbour += tl.where(is_full, 0, changed_term - term)
        log_norm += tl.load(log_factorials + (remaining - later))
        remainder -= tl.where(is_full, 0, term)
        remaining = later
        slot += is_occupied.to(tl.int64)
    for row in range(2 * tl.minimum(level, mode_count) * (1 - direction)):
        tl.store(table + row * size + index, -1, mask & (2 * slot <= row))
    tl.store(norms + index, tl.exp(log_norm * 0.5), mask_if(with_norms != 0, mask))


class Window(NamedTuple):
    """The tables for the states from `start` to `stop`, of any level that has them."""

    table: Tensor
    norms: Tensor
    start: int
    stop: int


class TableLayout:
    """The size and start of each level's tables. It needs no device.

    `row_counts` and `starts` are indexed by [level][PARENTS or CHILDREN].
    """

    def __init__(self, fock_index: FockIndex, degree: int) -> None:
        self.fock_index = fock_index
        self.degree = degree
        levels = range(degree + 1)
        self.state_counts = [fock_index.count_states(level) for level in levels]
        self.dtype = torch.int32 if max(self.state_counts) < 2**31 else torch.int64
        self.row_counts = [
            (2 * min(level, fock_index.mode_count), fock_index.mode_count * (level < degree))
            for level in levels
        ]
        self.starts = np.zeros((degree + 1, 2), np.int64)
        self.cached_level_count = 0
        self.entry_count = 0
        for level, state_count in enumerate(self.state_counts):
            parent_rows, child_rows = self.row_counts[level]
            end = self.entry_count + state_count * (parent_rows + child_rows)
            if end > MAX_CACHED_ENTRIES:
                break
            self.starts[level] = self.entry_count, self.entry_count + state_count * parent_rows
            self.cached_level_count = level + 1
            self.entry_count = end
        self.window_size = max(1, WINDOW_ENTRIES // (2 * fock_index.mode_count))
        window_entries = WINDOW_ENTRIES * (self.cached_level_count <= degree)
        self.byte_count = (self.entry_count + window_entries) * self.dtype.itemsize


class TransitionTables:
    """The tables on a device. The top level's norms are those of a state if `as_state`, else 1."""

    def __init__(
        self, layout: TableLayout, as_state: bool, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._layout = layout
        fock_index = layout.fock_index
        levels = range(layout.degree + 1)
        modes = range(fock_index.collision_free, fock_index.mode_count + fock_index.collision_free)
        index_terms = [
            [later and fock_index.count_states(later - 1, mode) for mode in modes]
            for later in levels
        ]
        self._index_terms = upload(index_terms, device)
        log_factorials = [math.lgamma(count + 1) * as_state for count in levels]
        self._log_factorials = upload(log_factorials, device, torch.float64)
        table = torch.empty(layout.entry_count, dtype=layout.dtype, device=device)
        norm_count = layout.state_counts[-1] * (layout.cached_level_count > layout.degree)
        norms = torch.empty(norm_count, dtype=dtype, device=device)
        for level in range(layout.cached_level_count):
            for direction in (PARENTS, CHILDREN) if level < layout.degree else (PARENTS,):
                level_table = table[layout.starts[level, direction] :]
                window = Window(level_table, norms, 0, layout.state_counts[level])
                self.fill_window(window, level, direction)
        self._cached = Window(table, norms, 0, max(layout.state_counts))

    def iterate_windows(self, level: int, direction: int) -> Iterator[Window]:
        """Yield the windows of `level`, each overwriting the last. Cached levels share one."""
        layout = self._layout
        if level < layout.cached_level_count:
            yield self._cached
            return
        state_count = layout.state_counts[level]
        size = min(state_count, layout.window_size)
        table = self._cached.table.new_empty(size * layout.row_counts[level][direction])
        norms = self._cached.norms.new_empty(size)
        for start in range(0, state_count, size):
            window = Window(table, norms, start, min(start + size, state_count))
            yield self.fill_window(window, level, direction)

    def fill_window(self, window: Window, level: int, direction: int) -> Window:
        fock_index = self._layout.fock_index
        size = window.stop - window.start
        tabulate_transitions(
            ceil_div(size, _BLOCK),
            window.table,
            window.norms,
            self._index_terms,
            self._log_factorials,
            window.start,
            size,
            level,
            fock_index.mode_count,
            level.bit_length(),
            int(fock_index.collision_free),
            direction,
            int(level == self._layout.degree),
            BLOCK=_BLOCK,
        )
        return window
