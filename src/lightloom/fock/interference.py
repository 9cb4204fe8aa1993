"""The distribution of partially distinguishable photons over any bins of modes.

Each bin has a variable, and lost photons have one more. With A the occupied columns and S the
overlaps, let M be the matrix of linear forms S ∘ (A† diag(z) A). The probabilities are the
coefficients of a polynomial in z. By MacMahon's master theorem, s[a] shared photons in each column
a give [xˢ] ∏ₐ (Mx)ₐ^s[a], and each distinguishable photon of column a multiplies that by M[a, a].

One pass over the rows of M sums this over everything that the sources can emit, and shares all
common factors. A second photon that is independent of the first is one more factor of that sum.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightloom.backends.devices import (
    CPU,
    DeviceConstant,
    get_constant,
    get_real_dtype,
    select_float64_device,
)
from lightloom.backends.expansion import MAX_STEPS, ONE, ExpansionBuilder, PolynomialExpansion
from lightloom.backends.fock_index import FockIndex, IntArray
from lightloom.backends.program import Program
from lightloom.backends.simulation import check_state_space_memory, simulation
from lightloom.fock.columns import flatten_complex
from lightloom.fock.detectors import DetectorArray
from lightloom.fock.resources import check_allocation, check_workspace
from lightloom.fock.sources import PhotonSources, compute_outer_products
from lightloom.fock.tables import cast_like

# Terms cancel, and the rounding error grows with the number of photons.
_MAX_FLOAT32_PHOTONS = 8
_MAX_PHOTONS = 30
_PLANNING_BYTES_PER_STEP = 256

# Maps a state to the register of its polynomial. For each column whose row is done, a state holds
# how often the column must still be chosen. For each other column, it holds how often it has been.
_Registers = dict[tuple[int, ...], int]


def estimate_step_count(sources: PhotonSources) -> int:
    """Estimate the number of steps in the expansion of `PartialInterference`."""
    photon_counts = sources.photon_counts
    if sources.is_ideal and len(photon_counts) == 1:
        return sources.max_photon_count
    max_shared = 1 if sources.noise.g2_distinguishable else sources.max_photons_per_source
    state_count = math.prod(max_shared * count + 1 for count in photon_counts)
    return state_count * (len(photon_counts) + 8) * max(photon_counts, default=1) ** 2 // 2


class PartialInterference:
    """Map columns to the probability of each list of counts in the bins, in descending order.

    `bins[j, i]` is 1 if mode j is in bin i. If `lossy`, the outcomes include those with fewer
    photons. With `counts_vacancies`, the last bins are empty of modes, and each counts the sources
    of one column that emit nothing.

    `workspace_size` counts the real numbers that both passes hold for each sample.
    """

    def __init__(
        self,
        sources: PhotonSources,
        detector_array: DetectorArray,
        bins: IntArray,
        lossy: bool,
        counts_vacancies: bool = False,
    ) -> None:
        variable_count = bins.shape[1] + lossy
        _check_size(sources, variable_count)
        variables = np.eye(variable_count)
        vacancy_forms = variables[-1:]
        if counts_vacancies:
            vacancy_forms = variables[bins.shape[1] - len(sources.photon_counts) : bins.shape[1]]
        expansion = _ExpansionPlanner(sources, variable_count, len(vacancy_forms)).build_expansion()
        program = Program.from_input_columns(1, 0).append_coefficients(len(expansion.gains))
        self._operation = simulation(program, expansion)
        self._sources = sources
        self._detector_array = detector_array
        self._is_lossy = lossy
        self._needs_float64 = sum(sources.photon_counts) > _MAX_FLOAT32_PHOTONS
        self._bins = DeviceConstant(bins.astype(float))
        self._vacancy_forms = DeviceConstant(vacancy_forms.flatten())
        product_count = len(bins) * len(sources.photon_counts) ** 2
        size = 8 * product_count + 10 * len(expansion.gains) + 4 * expansion.width
        self.workspace_size = size * (1 + self._needs_float64)

    def __call__(self, columns: Tensor) -> Tensor:
        check_workspace(columns, self.workspace_size, "The distribution of noisy photons")
        dtype = get_real_dtype(columns)
        if self._needs_float64:
            columns = columns.to(torch.complex128)
        rows = flatten_complex(self._compute_coefficients(columns))
        values = self._operation(rows, rows.new_empty(0))[:, ::2]
        # Cancellation can leave a zero slightly negative.
        values = values - values.detach().clamp(max=0)
        if self._sources.needs_normalising:
            values = values / values.sum(1, keepdim=True)
        return values.to(dtype)

    def _compute_coefficients(self, columns: Tensor) -> Tensor:
        """Return each sample's input of the expansion, in the layout of `_ExpansionPlanner`."""
        sources = self._sources
        device = select_float64_device(columns)
        # The probability [j, i] that a photon in mode j is counted by variable i.
        routing = self._detector_array.get_survival_probabilities(device)[:, None]
        routing = routing * self._bins.on(device)
        if self._is_lossy:
            routing = torch.cat([routing, 1 - routing.sum(1, keepdim=True)], 1)
        routing = cast_like(routing, columns).to(columns.dtype)
        forms = compute_outer_products(columns).permute(0, 2, 3, 1) @ routing
        overlaps = sources.get_overlaps(columns)
        if overlaps is not None:
            forms = forms * overlaps[..., None]

        vacancy_forms = self._vacancy_forms.like(columns)
        emission = _remove_second_photons(sources, sources.get_emission(columns))
        constants = torch.cat([vacancy_forms, cast_like(emission, columns).flatten()])
        parts = [forms.flatten(1), constants.expand(forms.shape[0], -1)]
        if sources.has_independent_second_photons:
            second = cast_like(sources.get_second_photon_probabilities(columns), columns)
            own_forms = forms.diagonal(0, 1, 2).mT
            second_forms = second[:, None] * own_forms + (1 - second[:, None]) * vacancy_forms
            parts.append(second_forms.flatten(1))
        return torch.cat(parts, 1)


def _check_size(sources: PhotonSources, variable_count: int) -> None:
    fock_index = FockIndex(variable_count)
    check_state_space_memory(fock_index, sources.max_photon_count, 1024)
    step_count = estimate_step_count(sources)
    if step_count > MAX_STEPS:
        raise MemoryError(
            f"The {fock_index.count_states(sources.max_photon_count):,} outcomes of these photons "
            f"take about {step_count:,} steps, and the limit is {MAX_STEPS:,}. MeanCounts() and "
            "Correlations() work at any size."
        )
    photon_count = sum(sources.photon_counts)
    if len(sources.photon_counts) > 1 and photon_count > _MAX_PHOTONS:
        raise ValueError(
            f"state has {photon_count} photons in several modes; with this noise the limit is "
            f"{_MAX_PHOTONS}"
        )
    check_allocation(_PLANNING_BYTES_PER_STEP * step_count, CPU, f"Planning {step_count:,} steps")


def _remove_second_photons(sources: PhotonSources, emission: Tensor) -> Tensor:
    """Return the emission table without the second photons that are factors of their own."""
    if not sources.has_independent_second_photons:
        return emission
    counts = torch.arange(emission.shape[1], device=emission.device)
    source_counts = get_constant(sources.photon_counts, counts.device)[:, None, None]
    return emission.sum(2, keepdim=True) * (counts[:, None] + counts == source_counts)


class _ExpansionPlanner:
    """Build the steps that multiply out the polynomial of the module's docstring.

    A sample's input holds the forms M[a, b], the form of a missing photon (one, or one for each
    column), the emission table, and then the form of each column's independent second photon, if
    there are any.
    """

    def __init__(
        self, sources: PhotonSources, variable_count: int, vacancy_form_count: int
    ) -> None:
        self._sources = sources
        self._variable_count = variable_count
        self._column_count = len(sources.photon_counts)
        self._builder = ExpansionBuilder()
        emission = _remove_second_photons(sources, sources.generic_emission.on(CPU))
        self._support = emission.numpy() > 0
        self._max_shared = [int(np.flatnonzero(table.any(1))[-1]) for table in self._support]
        vacancy_forms = self._column_count**2 + np.arange(self._column_count) % vacancy_form_count
        self._vacancy_offsets = (vacancy_forms * variable_count).tolist()
        self._emission_start = (self._column_count**2 + vacancy_form_count) * variable_count
        offsets = self._emission_start + np.arange(self._support.size)
        self._emission_offsets: Any = offsets.reshape(self._support.shape).tolist()

    def build_expansion(self) -> PolynomialExpansion:
        empty_state = (0,) * self._column_count
        registers = {empty_state: ONE}
        for row in range(self._column_count):
            registers = self._add_row(registers, row)
        result = registers[empty_state]
        input_size = self._emission_start + self._support.size
        if self._sources.has_independent_second_photons:
            for photon_count in self._sources.photon_counts:
                for _ in range(photon_count):
                    result = self._builder.add(None, result, input_size, form=True)
                input_size += self._variable_count
        return self._builder.finish(result, self._variable_count, input_size)

    def _add_row(self, previous: _Registers, row: int) -> _Registers:
        """Apply Horner's scheme to the number of shared photons in `row`, from the highest down."""
        registers: _Registers = {}
        for shared_count in range(self._max_shared[row], -1, -1):
            registers = self._multiply_by_row(registers, row)
            if not self._support[row, shared_count].any():
                continue
            for state, source in previous.items():
                if state[row] <= shared_count:
                    key = (*state[:row], shared_count - state[row], *state[row + 1 :])
                    registers[key] = self._add_distinguishable_photons(
                        registers.get(key), source, row, shared_count
                    )
        return registers

    def _multiply_by_row(self, registers: _Registers, row: int) -> _Registers:
        """Multiply each polynomial by one factor (Mx)[row], choosing each column in turn."""
        products: _Registers = {}
        add_step = self._builder.add
        offsets = [self._get_form_offset(row, column) for column in range(self._column_count)]
        for state, source in registers.items():
            for column, count in enumerate(state):
                new_count = count - 1 if column <= row else count + 1
                if 0 <= new_count <= self._max_shared[column]:
                    key = (*state[:column], new_count, *state[column + 1 :])
                    products[key] = add_step(products.get(key), source, offsets[column], form=True)
        return products

    def _add_distinguishable_photons(
        self, target: int | None, source: int, row: int, shared_count: int
    ) -> int:
        """Add to `target` the product of `source` and the other photons of `row`.

        Each of them is distinguishable or missing. This is Horner's scheme over the missing ones.
        """
        sources = self._sources
        add_step = self._builder.add
        per_source = 1 if sources.has_independent_second_photons else sources.max_photons_per_source
        max_count = per_source * sources.photon_counts[row] - shared_count
        total = None
        for count in range(max_count + 1):
            if count:
                source = add_step(None, source, self._get_form_offset(row, row), form=True)
            register = target if count == max_count else None
            if total is None:
                total = register
            else:
                total = add_step(register, total, self._vacancy_offsets[row], form=True)
            if self._support[row, shared_count, count]:
                offset = self._emission_offsets[row][shared_count][count]
                total = add_step(total, source, offset, form=False)
        assert total is not None
        return total

    def _get_form_offset(self, row: int, column: int) -> int:
        return (row * self._column_count + column) * self._variable_count
