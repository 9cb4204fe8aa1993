"""The points of a sweep for one model: validated before any training, or drawn by a search."""

import itertools
import json
import math
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import ConfigDict, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from lightloom._errors import RunError, get_by_name
from lightloom._sweep_checks import (
    MAX_RUNS,
    check_noise_prefix,
    check_run_count,
    check_sweep_counts,
    check_sweep_structure,
)
from lightloom.challenge._experiments.sweep import Range, Sweep
from lightloom.challenge._training.method import Plan
from lightloom.challenge._training.noise_settings import IDEAL, NOISE_PREFIX, NoiseSettings
from lightloom.challenge._training.settings import Settings, UntrainedSettings

_RANDOM_TRIAL_COUNT = 8
_NOISE_FIELDS = {NOISE_PREFIX + name: field for name, field in NoiseSettings.model_fields.items()}
# Every common setting configures the epoch loop, except the size of the training set.
_EPOCH_SETTINGS = frozenset(Settings.model_fields) - {"train_images"}


@dataclass(frozen=True)
class Candidate:
    """A point before it is run. `values` and `settings` are as in `Point`."""

    values: dict[str, Any]
    settings: dict[str, Any]
    plan: Plan
    noise: NoiseSettings = IDEAL
    error: str | None = None
    """Why its values are invalid in combination."""


def build_search_spaces(sweep: Sweep, image_count: int) -> list["SearchSpace"]:
    """Validate a sweep, and return the method's space followed by each baseline's.

    `image_count` is the number of training images.
    """
    _check_structure(sweep)
    controls = (None, *dict.fromkeys(sweep.controls))
    plans = [sweep.method.plan(sweep.preset, control) for control in controls]
    _check_names(sweep, plans)
    spaces = [SearchSpace(sweep, plan, image_count) for plan in plans]
    check_run_count(sweep.seeds * sum(space.size for space in spaces))
    return spaces


class SearchSpace:
    """The part of a sweep that applies to one model.

    A grid has `candidates`, and a search has `ranges`. All values are in their JSON form.
    """

    def __init__(self, sweep: Sweep, plan: Plan, image_count: int) -> None:
        self.plan = plan
        self._image_count = image_count
        names = {*sweep.names, *sweep.settings}
        if plan.control is not None:
            names -= set(sweep.method_only)
        self._adapters = {
            name: _build_adapter(field)
            for name, field in _get_fields(plan).items()
            if name in names
        }
        self.fixed_values = self._validate_values(sweep.settings)
        self.ranges = {
            name: self._validate_domain(name, domain)
            for name, domain in sweep.search.items()
            if name in self._adapters
        }
        self.candidates = [] if self.ranges else self._enumerate_grid(sweep)
        self.size = sweep.trials if self.ranges else len(self.candidates)
        if self.candidates and all(candidate.error for candidate in self.candidates):
            raise RunError(f"{plan.name} can run at no point: {self.candidates[0].error}")

    def build_candidate(self, values: Mapping[str, Any]) -> Candidate:
        settings = {**self.fixed_values, **values}
        noise_values = {
            name.removeprefix(NOISE_PREFIX): settings.pop(name)
            for name in _NOISE_FIELDS
            if name in settings
        }
        # Report the number of images that are really used.
        clamped = {}
        if (values.get("train_images") or 0) > self._image_count:
            clamped["train_images"] = self._image_count
        values = {**values, **clamped}
        try:
            noise = NoiseSettings(**noise_values)
            noise.build_noise()
            return Candidate(values, settings, self.plan.changed(**settings | clamped), noise)
        except RunError as error:
            return Candidate(values, settings, self.plan, error=str(error))

    def _enumerate_grid(self, sweep: Sweep) -> list[Candidate]:
        points = [self._validate_values(point) for point in sweep.points or [{}]]
        # A name that only some points give has the preset's value in the others.
        preset_values = self.plan.settings.model_dump(mode="json")
        defaults = {name: preset_values.get(name) for point in points for name in point}
        grid = {
            name: self._validate_choices(name, choices)
            for name, choices in sweep.grid.items()
            if name in self._adapters
        }
        unique_candidates = {}
        for point, *grid_values in itertools.product(points, *grid.values()):
            values = defaults | point | dict(zip(grid, grid_values, strict=True))
            candidate = self.build_candidate(values)
            unique_candidates[json.dumps(candidate.values)] = candidate
        return list(unique_candidates.values())

    def _validate_values(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Validate the values whose names this model takes, and drop the others."""
        return {
            name: self._validate_value(name, value)
            for name, value in values.items()
            if name in self._adapters
        }

    def _validate_choices(self, name: str, choices: Collection[Any]) -> list[Any]:
        values = (self._validate_value(name, choice) for choice in choices)
        return list({json.dumps(value): value for value in values}.values())

    def _validate_domain(self, name: str, domain: Range | Collection[Any]) -> Range | list[Any]:
        if not isinstance(domain, Range):
            return self._validate_choices(name, domain)
        low = self._validate_value(name, domain.low)
        high = self._validate_value(name, domain.high)
        number_type = type(low)
        if number_type not in (int, float) or type(high) is not number_type:
            raise RunError(f"{name} is not a number: give choices, not a range")
        if low >= high or (domain.log and low <= 0):
            condition = "rise from above 0" if domain.log else "rise"
            raise RunError(f"the range of {name} must {condition}, got {low} to {high}")
        step = domain.step
        if step is not None:
            if domain.log or not 0 < step <= high - low or number_type(step) != step:
                raise RunError(
                    f"the step of {name} must be a positive {number_type.__name__} of at most "
                    f"{high - low:g}, in a range without log, got {step}"
                )
            step = number_type(step)
            high = min(high, low + step * math.floor(round((high - low) / step, 9)))
        return replace(domain, low=low, high=high, step=step)

    def _validate_value(self, name: str, value: Any) -> Any:
        """Check one value without regard to the other settings, and return its JSON form."""
        adapter = self._adapters[name]
        try:
            validated = adapter.validate_python(value)
        except ValidationError as error:
            message = error.errors()[0]["msg"]
            raise RunError(
                f"bad setting {name}={value!r} for {self.plan.name}: {message}"
            ) from None
        if name in _NOISE_FIELDS:
            # At this brightness, every g2 is possible.
            noise_values = {"brightness": 0.5, name.removeprefix(NOISE_PREFIX): validated}
            NoiseSettings(**noise_values).build_noise()
        return adapter.dump_python(validated, mode="json")


class TPESearch:
    """Optuna's TPE sampler over one search space.

    Trials are asked and told in the order of their numbers, whichever finishes first, so the
    search does not depend on the number of workers.
    """

    def __init__(self, sweep: Sweep, space: SearchSpace) -> None:
        try:
            import optuna
        except ImportError:
            raise RunError(
                "a search needs Lightloom's search extra: pip install '.[search]' in its clone"
            ) from None
        sampler = optuna.samplers.TPESampler(
            seed=sweep.search_seed, n_startup_trials=_RANDOM_TRIAL_COUNT
        )
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._study = optuna.create_study(direction="maximize", sampler=sampler)
        optuna.logging.set_verbosity(verbosity)
        self._sweep = sweep
        self._space = space
        self._open_trials: deque[tuple[Any, Candidate]] = deque()
        self.candidates: list[Candidate] = []

    def draw_candidates(
        self, get_objective: Callable[[Candidate], float | None]
    ) -> Iterator[Candidate]:
        """Yield the trials that can start now. `get_objective` gives None for a running one."""
        while len(self.candidates) < self._sweep.trials:
            if len(self._open_trials) == self._sweep.at_once:
                oldest_trial, oldest_candidate = self._open_trials[0]
                objective = get_objective(oldest_candidate)
                if objective is None:
                    return
                self._study.tell(oldest_trial, objective)
                self._open_trials.popleft()
            trial = self._study.ask()
            values = {
                name: _draw_value(trial, name, domain)
                for name, domain in self._space.ranges.items()
            }
            candidate = self._space.build_candidate(values)
            self._open_trials.append((trial, candidate))
            self.candidates.append(candidate)
            yield candidate


def _draw_value(trial: Any, name: str, domain: Range | list[Any]) -> Any:
    if not isinstance(domain, Range):
        return domain[trial.suggest_categorical(name, range(len(domain)))]
    if isinstance(domain.low, int):
        step = domain.step or 1
        return trial.suggest_int(name, domain.low, domain.high, step=step, log=domain.log)
    value = trial.suggest_float(name, domain.low, domain.high, step=domain.step, log=domain.log)
    # Four significant digits are short enough to type. Steps and narrow ranges need more.
    is_narrow = domain.high - domain.low < 0.1 * abs(domain.high)
    digit_count = 12 if domain.step or is_narrow else 4
    return min(max(float(f"{value:.{digit_count}g}"), domain.low), domain.high)


def list_ignored_settings(plan: Plan) -> frozenset[str]:
    """Return the settings that have no effect because the model is fitted without epochs."""
    return _EPOCH_SETTINGS if isinstance(plan.settings, UntrainedSettings) else frozenset()


def _get_fields(plan: Plan) -> dict[str, FieldInfo]:
    """Return the fields that can be swept. A baseline has no circuit, and so takes no noise."""
    ignored = list_ignored_settings(plan)
    model_fields = type(plan.settings).model_fields
    fields = {name: field for name, field in model_fields.items() if name not in ignored}
    return fields if plan.control else fields | _NOISE_FIELDS


def _build_adapter(field: FieldInfo) -> TypeAdapter[Any]:
    annotation: Any = Annotated[field.annotation, field]
    return TypeAdapter(annotation, config=ConfigDict(allow_inf_nan=False))


def _check_names(sweep: Sweep, plans: list[Plan]) -> None:
    fields = {name: field for plan in plans for name, field in _get_fields(plan).items()}
    method_name = plans[0].name
    for name in (*sweep.names, *sweep.settings):
        check_noise_prefix(name, fields, method_name)
        if name not in _EPOCH_SETTINGS:
            get_by_name("setting", name, fields)
        elif name not in fields and name in sweep.names:
            raise RunError(
                f"sweeping {name} has no effect on {method_name}, which is fitted without epochs"
            )


def _check_structure(sweep: Sweep) -> None:
    point_names = [name for point in sweep.points for name in point]
    check_sweep_structure(sweep.settings, [*point_names, *sweep.grid], sweep.search, sweep.on_test)
    check_sweep_counts(vars(sweep))
    for name in point_names:
        if name in sweep.grid:
            raise RunError(f"{name} is both in a point and in the grid")
    for name, domain in (*sweep.grid.items(), *sweep.search.items()):
        if not (_is_value_list(domain) or (sweep.search and isinstance(domain, Range))):
            raise RunError(f"{name} needs a list of 1 to {MAX_RUNS:,} values, got {domain!r:.80}")
    # Before the grid is enumerated, since it may be huge.
    grid_size = math.prod(map(len, sweep.grid.values()))
    check_run_count(sweep.seeds * max(1, len(sweep.points)) * grid_size)


def _is_value_list(values: object) -> bool:
    # A set's order differs between processes.
    if isinstance(values, str | set | frozenset) or not isinstance(values, Collection):
        return False
    return 0 < len(values) <= MAX_RUNS
