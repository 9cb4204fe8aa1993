"""The base class of all readouts, and the hooks for defining a new one."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from lightloom.backends.fock_index import IntArray
from lightloom.fock.distribution import OutcomeDistribution
from lightloom.fock.experiment import Experiment
from lightloom.nn.evaluators import EnumeratedEvaluator, Evaluator, ExactEvaluator


class Tally(NamedTuple):
    """A readout as weighted sums over outcomes, either enumerated or sampled.

    Args:
        width: The number of columns.
        columns: Returns the table for `layer.outcomes`, with one row for each column.
        over: Takes outcomes shaped ([batch,] outcome_count, modes), and returns the function from
            their (batch, outcome_count) weights to the (batch, width) sums.

    Example:
        >>> def sum_photons(outcomes):
        ...     totals = torch.from_numpy(outcomes.sum(-1))
        ...     return lambda weights: (weights * totals).sum(1, keepdim=True)
        >>> tally = Tally(1, lambda: np.ones((1, 2), int), sum_photons)
        >>> tally.over(np.array([[1, 1], [1, 0]]))(torch.tensor([[0.5, 0.5]])).tolist()
        [[1.5]]
    """

    width: int
    columns: Callable[[], IntArray]
    over: Callable[[IntArray], Callable[[Tensor], Tensor]]


class Readout:
    """The base class of readouts. By default it reports the probability of each outcome.

    A subclass overrides `tally` to define its columns, `restricted` to post-select, and `shortcut`
    to avoid enumeration.

    Attributes:
        sees_phases: Whether the values depend on the phases of the output amplitudes.
        is_distribution: Whether the values are probabilities of mutually exclusive events.
        is_complete: Whether every accepted run is one of those events.
        has_fixed_columns: Whether the columns are the same under any noise and detectors.

    Example:
        >>> class Bunched(Readout):
        ...     def restricted(self, experiment):
        ...         return experiment.with_postselection(lambda counts: counts.amax(1) > 1)
        >>> ll.PhotonicLayer(ll.Circuit(2).bs(0), [1, 1], Bunched()).outcomes.tolist()
        [[2, 0], [0, 2]]
    """

    sees_phases: bool = False
    is_distribution: bool = True
    is_complete: bool = True
    has_fixed_columns: bool = False

    def restricted(self, experiment: Experiment) -> Experiment:
        """Add the readout's own post-selection.

        Args:
            experiment: The layer's experiment.

        Returns:
            The experiment to evaluate. By default, `experiment` itself.
        """
        return experiment

    def tally(self, experiment: Experiment) -> Tally | None:
        """Describe the readout as sums over outcomes.

        Args:
            experiment: The result of `restricted`. `experiment.selection.shown` lists the columns
                of the outcomes that are not heralds.

        Returns:
            A `Tally`, or None for one column for each outcome.
        """
        return None

    def shortcut(self, experiment: Experiment) -> Evaluator | None:
        """Return an evaluator that does not enumerate all outcomes, if `experiment` allows one.

        Args:
            experiment: The layer's experiment, before `restricted`.

        Returns:
            An evaluator from `lightloom.nn.evaluators`, or None to enumerate the outcomes.
        """
        return None

    def build_evaluator(self, experiment: Experiment) -> Evaluator:
        """Build the exact evaluator from the other hooks.

        Args:
            experiment: The layer's experiment, before `restricted`.

        Returns:
            The result of `shortcut`, or else an evaluator that enumerates the outcomes.
        """
        restricted = self.restricted(experiment)
        tally = self.tally(restricted)  # This validates the readout's arguments, so it goes first.
        shortcut = self.shortcut(experiment)
        if shortcut is not None:
            return shortcut

        distribution = restricted.build_distribution()
        working_size = get_working_size(restricted, distribution)
        if tally is None:
            output_size = distribution.outcome_count
            get_outcomes = distribution.get_outcomes
            reduce = None
        else:
            output_size = tally.width
            get_outcomes = tally.columns
            reduce = tally.over(distribution.get_outcomes())
            working_size += self.estimate_tally_size(restricted, distribution.outcome_count)
        compute = distribution.evaluate
        if restricted.selection.accepts_all:
            return ExactEvaluator(output_size, get_outcomes, compute, reduce, working_size)
        return EnumeratedEvaluator(
            output_size,
            get_outcomes,
            compute,
            reduce,
            self.is_distribution,
            working_size,
            distribution.typical_success,
        )

    def estimate_tally_size(self, experiment: Experiment, outcome_count: int) -> int:
        """Estimate the memory that `tally` needs, which sets the chunk size of large batches.

        Args:
            experiment: The result of `restricted`.
            outcome_count: The number of outcomes that are summed.

        Returns:
            The number of real values in one row's intermediate tensors.
        """
        return 2 * outcome_count


def get_working_size(experiment: Experiment, distribution: OutcomeDistribution) -> int:
    """Return the `Evaluator.working_size` of `distribution`: 0 if it is a single kernel."""
    is_single_kernel = experiment.is_ideal and not experiment.circuit.input_blocks
    return 0 if is_single_kernel else distribution.workspace_size
