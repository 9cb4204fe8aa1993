"""Readouts of the joint counts in a few modes, or in a few bins of modes."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from lightloom import _checks
from lightloom.backends.fock_index import IntArray
from lightloom.fock.experiment import Experiment
from lightloom.fock.generating import MAX_PERMANENT_PHOTONS, BinProbabilities
from lightloom.fock.interference import PartialInterference, estimate_step_count
from lightloom.fock.tables import build_histogram, enumerate_states
from lightloom.nn.evaluators import Evaluator, ExactEvaluator, TensorFunction
from lightloom.nn.reader import Readout, Tally

# A polynomial expansion runs faster than the permanents, but takes longer to plan.
_MAX_EXPANSION_STEPS = 10_000


class BinCounts(Readout):
    """Report the joint distribution of the total counts in bins of modes.

    Args:
        bins: Disjoint, non-empty lists of modes. Modes in no bin are ignored.

    Raises:
        ValueError: If a bin is empty or a mode is repeated, or, when the layer is built, a mode is
            a herald or out of range.

    Example:
        >>> layer = ll.PhotonicLayer(ll.Circuit(3).bs(1), [1, 1, 0], ll.BinCounts([[0, 1], [2]]))
        >>> layer.outcomes.tolist()
        [[2, 0], [1, 1], [0, 2]]
        >>> layer().round(decimals=3).tolist()
        [0.5, 0.5, 0.0]

    References:
        Seron, Novo, Arkhipov and Cerf, "Efficient validation of Boson Sampling from binned
        photon-number distributions", arXiv:2212.09643.
    """

    def __init__(self, bins: Sequence[Sequence[int]]) -> None:
        if not isinstance(bins, Sequence) or not bins:
            raise TypeError(f"bins must be a list of lists of modes, got {bins!r}")
        self._bins = [
            _checks.check_integers(f"bins[{index}]", modes) for index, modes in enumerate(bins)
        ]
        all_modes = [mode for modes in self._bins for mode in modes]
        if not all(self._bins) or len(set(all_modes)) < len(all_modes):
            raise ValueError(f"bins must not be empty, nor name a mode twice, got {self._bins}")

    def __repr__(self) -> str:
        return f"BinCounts({self._bins})"

    def tally(self, experiment: Experiment) -> Tally:
        membership = self._build_membership(experiment)
        min_total, max_total = experiment.get_total_range()
        has_fixed_total = min_total == max_total and bool(membership.any(1).all())
        max_counts = [experiment.get_max_total(modes) for modes in self._bins]
        max_total = min(max_total, sum(max_counts))
        table = enumerate_states(len(self._bins), max_total, or_fewer=not has_fixed_total)
        table = table[(table <= max_counts).all(1)]
        return Tally(len(table), lambda: table, partial(_build_bin_histogram, membership, table))

    def shortcut(self, experiment: Experiment) -> Evaluator | None:
        sources = experiment.sources
        detector_array = experiment.detector_array
        photon_count = sources.max_photon_count
        is_supported = experiment.is_boson_sampling and experiment.selection.accepts_all
        if not (is_supported and detector_array.is_exact and photon_count):
            return None

        is_small = estimate_step_count(sources) <= _MAX_EXPANSION_STEPS
        can_use_permanents = sources.has_single_permanent and photon_count <= MAX_PERMANENT_PHOTONS
        if not is_small and sources.is_ideal:
            grid_size = (photon_count + 1) ** len(self._bins)
            term_count = math.prod(count + 1 for count in sources.photon_counts)
            permanent_cost = grid_size * term_count * photon_count
            if not can_use_permanents or experiment.estimate_enumeration_cost() < permanent_cost:
                return None

        membership = self._build_membership(experiment)
        tally = self.tally(experiment)
        table = tally.columns()
        reduce: BinProbabilities | PartialInterference
        if can_use_permanents and not is_small:
            reduce = BinProbabilities(sources, detector_array, membership, table)
        else:
            has_vacuum_outcome = not table[-1].any()
            reduce = PartialInterference(sources, detector_array, membership, has_vacuum_outcome)
        unitary_columns = experiment.unitary_columns
        working_size = unitary_columns.workspace_size + reduce.workspace_size
        return ExactEvaluator(tally.width, tally.columns, unitary_columns, reduce, working_size)

    def _build_membership(self, experiment: Experiment) -> IntArray:
        """Return the (modes, bins) matrix that is 1 where a mode is in a bin."""
        selection = experiment.selection
        columns = selection.shown
        missing = [mode for modes in self._bins for mode in modes if mode not in columns]
        if missing:
            raise ValueError(
                f"readout names mode {missing[0]}, which is a herald or not below "
                f"{selection.column_count}"
            )
        return np.array([np.isin(columns, modes) for modes in self._bins], np.int64).T


class Marginal(BinCounts):
    """Report the joint distribution of the counts in some modes.

    Args:
        modes: Distinct modes, in the order of the columns of `layer.outcomes`.

    Raises:
        ValueError: If `modes` is empty or repeats a mode.

    Example:
        >>> layer = ll.PhotonicLayer(ll.Circuit(2).bs(0), [2, 0], ll.Marginal([0]))
        >>> layer.outcomes.tolist()
        [[2], [1], [0]]
        >>> layer().round(decimals=3).tolist()
        [0.25, 0.5, 0.25]
    """

    def __init__(self, modes: Sequence[int]) -> None:
        modes = _checks.check_integers("modes", modes)
        if not modes or len(set(modes)) < len(modes):
            raise ValueError(f"modes must name at least one mode, and each once, got {list(modes)}")
        super().__init__([[mode] for mode in modes])

    def __repr__(self) -> str:
        return f"Marginal({[mode for (mode,) in self._bins]})"


def _build_bin_histogram(
    membership: IntArray, table: IntArray, outcomes: IntArray
) -> TensorFunction:
    return build_histogram(outcomes @ membership, table)
