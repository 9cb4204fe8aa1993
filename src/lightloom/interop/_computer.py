"""A Perceval computer as the `computer` of a layer."""

import copy
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch import Tensor

from lightloom import _checks
from lightloom.fock.branch_circuits import BranchCircuit
from lightloom.fock.columns import LayerInputs
from lightloom.fock.experiment import Experiment
from lightloom.interop._budget import Budget, Usage
from lightloom.interop._detectors import DetectorCorrection
from lightloom.interop._exporting import build_experiment, export_noise
from lightloom.interop._jobs import Batch, ExperimentTemplate, Target
from lightloom.interop._journal import Journal
from lightloom.interop._local import LocalExecutor
from lightloom.interop._perceval import import_perceval
from lightloom.interop._remote import RemoteExecutor
from lightloom.interop._retries import Backoff
from lightloom.nn.hardware import Computer, CountFunction, DetectionCounts
from lightloom.nn.layer import PhotonicLayer
from lightloom.optics.circuit import Circuit

DEFAULT_REMOTE_CIRCUIT_BUDGET = 1_000


class PercevalComputer(Computer):
    """Run layers on a Perceval computer: `layer.variant(computer=..., shots=...)`.

    A budget counts everything requested through the journal, by any process. A call that would
    exceed one raises `RunError` before it sends anything.

    Args:
        computer: A `SimulatedComputer` or a `RemoteComputer`.
        budget: The maximum number of shots. A remote computer requires it.
        circuit_budget: The maximum number of circuits: one for each row on each feed-forward path.
            By default 1,000 on a remote computer, where each may be billed, and unlimited locally.
        job_budget: The maximum number of jobs. By default only `circuit_budget` bounds it.
        journal: The SQLite file of a remote computer's jobs and results, so that a rerun pays for
            nothing twice. A remote computer requires it. A leading `~` is expanded.
        timeout: The seconds that one call may wait for a remote computer, retries included.
        rows_per_job: The maximum number of circuits in one job.

    Raises:
        ValueError: If a remote computer lacks `budget` or `journal`, or a local one has a journal.
        RunError: If `journal` cannot be opened, or is another kind of file.

    Example:
        >>> import perceval as pcvl
        >>> computer = ll.PercevalComputer(pcvl.SimulatedComputer("SLOS"))
        >>> layer = ll.PhotonicLayer(ll.Circuit(2).permute([1, 0]), [1, 0])
        >>> layer.variant(computer=computer, shots=100)().round().tolist()
        [0.0, 1.0]
        >>> computer.usage
        Usage(shots=100, circuits=1, jobs=1)
    """

    def __init__(
        self,
        computer: Any,
        *,
        budget: int | None = None,
        circuit_budget: int | None = None,
        job_budget: int | None = None,
        journal: str | os.PathLike[str] | None = None,
        timeout: float = 3600.0,
        rows_per_job: int = 32,
    ) -> None:
        pcvl = import_perceval()
        if not isinstance(computer, pcvl.AComputer):
            raise TypeError(
                "computer must be a SimulatedComputer or a RemoteComputer, "
                f"got {_checks.get_type_name(computer)}"
            )
        if not isinstance(journal, str | os.PathLike | None):
            raise TypeError(f"journal must be a path, got {_checks.get_type_name(journal)}")
        if computer.is_remote and (budget is None or journal is None):
            raise ValueError(
                "a remote computer's shots cost money, so budget and journal are required, "
                f"got budget={budget!r} and journal={journal!r}"
            )
        if not computer.is_remote and journal is not None:
            raise ValueError(f"a journal is for a remote computer, but {computer.name} is local")
        if computer.is_remote and circuit_budget is None:
            circuit_budget = DEFAULT_REMOTE_CIRCUIT_BUDGET

        self.is_simulator = computer.type == pcvl.ProcessorType.SIMULATOR
        self._computer = computer
        self._budget = Budget(
            _check_limit("budget", budget),
            _check_limit("circuit_budget", circuit_budget),
            _check_limit("job_budget", job_budget),
        )
        self._rows_per_job = _checks.check_integer("rows_per_job", rows_per_job, 1)
        self._timeout = _checks.check_range("timeout", timeout, 0, math.inf)
        self._executor: LocalExecutor | RemoteExecutor
        if journal is None:
            self._executor = LocalExecutor(self._budget)
        else:
            journal_file = Journal(journal, self._timeout)
            self._executor = RemoteExecutor(self._budget, journal_file, self._timeout)

    @property
    def usage(self) -> Usage:
        """The shots, circuits and jobs requested so far, failed and cancelled jobs included."""
        return self._executor.usage

    @property
    def spent(self) -> int:
        """The shots requested so far: `usage.shots`."""
        return self.usage.shots

    def estimate_usage(
        self, model: torch.nn.Module, *inputs: Any, backward: bool = False, **named: Any
    ) -> Usage:
        """Count what `model(*inputs, **named)` would request from this computer. No job is sent.

        Args:
            model: A module with at least one layer on this computer. It is not modified.
            *inputs: The model's positional arguments.
            backward: Include the gradient of the output, as in a training step.
            **named: The model's keyword arguments.

        Returns:
            The shots, circuits and jobs, including those that the journal already holds.

        Raises:
            ValueError: If no layer of `model` is on this computer.

        Example:
            >>> import perceval as pcvl
            >>> computer = ll.PercevalComputer(pcvl.SimulatedComputer("SLOS"))
            >>> circuit = ll.Circuit(2).bs(0, ll.Feature(0))
            >>> layer = ll.PhotonicLayer(circuit, [1, 0], computer=computer, shots=100)
            >>> computer.estimate_usage(layer, torch.rand(40, 1))
            Usage(shots=4000, circuits=40, jobs=2)
        """
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, got {_checks.format_type(model)}")
        # Every computer is replaced, or the copy would spend the shots of the others.
        layers = [module for module in model.modules() if isinstance(module, PhotonicLayer)]
        counters = {
            id(layer.computer): _UsageCounter(self if layer.computer is self else None)
            for layer in layers
            if layer.computer
        }
        if id(self) not in counters:
            raise ValueError(
                "model has no layer on this computer: use layer.variant(computer=..., shots=...)"
            )
        with torch.random.fork_rng(devices=[]), torch.set_grad_enabled(backward):
            model_copy = copy.deepcopy(model, memo=dict(counters))
            keywords = {name: _detach(value) for name, value in named.items()}
            output = model_copy(*map(_detach, inputs), **keywords)
            if backward and output.requires_grad:
                output.sum().backward()
        return counters[id(self)].usage

    def cost(
        self, model: torch.nn.Module, *inputs: Any, backward: bool = False, **named: Any
    ) -> int:
        """Count the shots that `model(*inputs, **named)` would take here. No job is sent.

        Args:
            model: A module with at least one layer on this computer.
            *inputs: The model's positional arguments.
            backward: Include the gradient of the output, as in a training step.
            **named: The model's keyword arguments.

        Returns:
            The `shots` of `estimate_usage`, which also counts circuits and jobs.
        """
        return self.estimate_usage(model, *inputs, backward=backward, **named).shots

    def settle(self, name: str, job_id: str | None) -> None:
        """Resolve a job whose submission ended before the platform returned its ID.

        Args:
            name: The job's name, as given by the `RunError`.
            job_id: The ID of the job of that name on the platform, or None if there is none. Its
                rows are then submitted again when they are next needed.

        Raises:
            RunError: If the journal has no job of that name.
        """
        if isinstance(self._executor, LocalExecutor):
            raise ValueError(
                f"settle() is for a remote computer, but {self._computer.name} is local"
            )
        if not isinstance(job_id, str | None):
            raise TypeError(f"job_id must be a string or None, got {job_id!r}")
        with self._executor.journal.open_session() as session:
            job = session.get_job(name)
            if job_id is None:
                session.finish_job(job, [])
            else:
                session.set_job_id(job, job_id)

    def build_count_function(
        self, experiment: Experiment, branches: Sequence[BranchCircuit]
    ) -> CountFunction:
        templates = [ExperimentTemplate(branch) for branch in branches]
        target = self._configure_computer(experiment)
        _check_constraints(target, experiment, templates)
        correction = DetectorCorrection(target, experiment, branches)
        return _CountFunction(self, experiment, templates, correction)

    def _build_batch(
        self,
        experiment: Experiment,
        templates: Sequence[ExperimentTemplate],
        inputs: LayerInputs,
        shots: int,
    ) -> Batch:
        target = self._configure_computer(experiment)
        return Batch(target, templates, inputs, shots, self._rows_per_job)

    def _execute_batch(self, batch: Batch) -> list[DetectionCounts]:
        if not batch.is_finite:
            raise ValueError(
                "a computer needs finite numbers, but the input or the weights hold NaN or infinity"
            )
        max_shots = _get_constraints(self._computer).get("max_sample_count", batch.shots)
        if batch.shots > max_shots:
            raise ValueError(
                f"shots must be at most {max_shots:,} on {self._computer.name}, got {batch.shots:,}"
            )
        return self._executor.execute(batch)

    def _configure_computer(self, experiment: Experiment) -> Target:
        """Apply the layer's noise, if this is a simulator that has no noise of its own.

        Perceval has one transmittance for all modes, and applies none to a superposed input. Loss
        that it cannot express is moved into the efficiency of the detectors.
        """
        computer = self._computer
        # A remote computer fetches its calibration for this.
        noise_model = Backoff(computer.name, self._timeout).retry(getattr, computer, "noise")
        noise = experiment.noise
        transmittances = [1.0] * experiment.mode_count
        is_noisy = noise.affects_sources or noise.affects_phases or noise.affects("transmittance")
        if is_noisy and self.is_simulator and noise_model == import_perceval().NoiseModel():
            per_mode = noise.get_values("transmittance", range(experiment.mode_count)).tolist()
            is_uniform = len(set(per_mode)) == 1
            noise_model = export_noise(noise, transmittance=per_mode[0] if is_uniform else 1.0)
            computer = copy.copy(computer)
            computer.noise = noise_model
            if not is_uniform:
                transmittances = per_mode
        if experiment.is_superposed and self.is_simulator:
            _check_ideal_sources(computer.name, noise_model)
            transmittances = [value * noise_model.transmittance for value in transmittances]
        detectors = [
            replace(detector, efficiency=detector.efficiency * transmittance, dark_count=0)
            for detector, transmittance in zip(experiment.detectors, transmittances, strict=True)
        ]
        return Target(computer, noise_model, detectors)

    def __repr__(self) -> str:
        return f"PercevalComputer({self._computer.name!r}, budget={self._budget.shots})"

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # Copies of a model share one budget.

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a computer may hold a token, so it is not saved: save the model's state_dict() instead"
        )


@dataclass(frozen=True)
class _CountFunction:
    """Runs the rows of one layer."""

    computer: PercevalComputer
    experiment: Experiment
    templates: Sequence[ExperimentTemplate]
    correction: DetectorCorrection

    def __call__(self, inputs: LayerInputs, shots: int) -> list[DetectionCounts]:
        batch = self.computer._build_batch(self.experiment, self.templates, inputs, shots)
        return self.correction.apply(self.computer._execute_batch(batch))


class _UsageCounter(Computer):
    """Replaces a computer in a dry run. It adds up the usage of `computer`, if one is given."""

    is_dry_run = True

    def __init__(self, computer: PercevalComputer | None) -> None:
        self.computer = computer
        self.usage = Usage()

    def build_count_function(
        self, experiment: Experiment, branches: Sequence[BranchCircuit]
    ) -> CountFunction:
        return partial(
            self._count_usage, experiment, [ExperimentTemplate(branch) for branch in branches]
        )

    def _count_usage(
        self,
        experiment: Experiment,
        templates: Sequence[ExperimentTemplate],
        inputs: LayerInputs,
        shots: int,
    ) -> list[DetectionCounts]:
        if self.computer is not None:
            batch = self.computer._build_batch(experiment, templates, inputs, shots)
            jobs = batch.split_into_jobs(range(len(batch)))
            self.usage = self.usage.add(batch.compute_usage(jobs))
        return [
            DetectionCounts.create_empty(template.branch.circuit.modes)
            for template in templates
            for _ in range(len(inputs.features))
        ]


def _check_limit(name: str, limit: Any) -> int | None:
    return None if limit is None else _checks.check_integer(name, limit)


def _detach(value: Any) -> Any:
    """Cut a tensor's graph, so that a dry run accumulates no gradient in the caller's tensors."""
    if isinstance(value, Tensor):
        return value.detach().requires_grad_(value.requires_grad)
    return value


def _get_constraints(computer: Any) -> dict[str, Any]:
    """Return the platform's constraints. Platforms publish None for a limit that they lack."""
    constraints = computer.specs.constraints or {}
    return {name: value for name, value in constraints.items() if value is not None}


def _check_constraints(
    target: Target, experiment: Experiment, templates: Sequence[ExperimentTemplate]
) -> None:
    """Check every path against the platform's limits on modes, photons and kinds of state."""
    computer = target.computer
    if "sample_count" not in computer.available_commands:
        raise ValueError(f"{computer.name} takes no shots: it has no sample_count command")
    constraints = _get_constraints(computer)
    for template in templates:
        branch = template.branch
        empty_circuit = Circuit(branch.circuit.modes)  # Perceval's constraints ignore the gates.
        detectors = template.get_detectors(target)
        probe = build_experiment(empty_circuit, {}, detectors, target.noise_model)
        amplitudes = np.ones(len(branch.basis)) if experiment.is_superposed else None
        probe.with_input(template.build_input_state(amplitudes))
        try:
            import_perceval().ConstraintChecker.verify_experiment(constraints, probe)
        except RuntimeError as error:
            reason = str(error)
            if "Unsupported input" in reason:
                reason = "it takes no superposed input"
            elif experiment.is_adaptive:
                reason += ". Injected photons and measured modes need modes of their own"
            raise ValueError(f"{computer.name} cannot run this layer: {reason}") from None


def _check_ideal_sources(name: str, noise_model: Any) -> None:
    if min(noise_model.brightness, noise_model.indistinguishability, 1 - noise_model.g2) < 1:
        raise ValueError(
            f"{name} would leave a superposed input ideal: its brightness, indistinguishability "
            "and g2 describe sources of single photons. Use a Fock state, or a computer with only "
            "loss and phase noise"
        )
