"""The photons that noisy sources emit into the input modes."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lightloom.backends.devices import CPU, DeviceConstant, get_constant, select_float64_device
from lightloom.fock.noise import SOURCE_FIELDS, Noise
from lightloom.fock.resources import check_allocation
from lightloom.fock.tables import cast_like

_MAX_SOURCES_PER_MODE = 200


class PhotonSources:
    """The single-photon sources that feed some columns of a unitary.

    `photon_counts[c]` sources feed column `columns[c]`, with the noise of input mode `modes[c]`.
    With `overlaps`, every photon is a source of its own, and columns may repeat.

    A photon is *shared* if it is in the internal state common to all sources. Every other photon
    is *distinguishable*: it interferes with no other.

    Without `includes_second_photons`, a source that emits two photons is counted as emitting only
    the first.
    """

    def __init__(
        self,
        noise: Noise,
        columns: Sequence[int],
        photon_counts: Sequence[int],
        modes: Sequence[int],
        *,
        includes_second_photons: bool = True,
    ) -> None:
        self.noise = noise
        has_g2 = includes_second_photons and noise.affects("g2")
        self.is_bunched = max(photon_counts, default=0) > 1
        self.has_overlaps = noise.has_tensor("overlaps")
        self.has_random_photon_count = noise.affects("brightness") or has_g2
        if self.has_overlaps:
            self._check_overlaps(sum(photon_counts))
            columns = np.repeat(columns, photon_counts).tolist()
            modes = np.repeat(modes, photon_counts).tolist()
            photon_counts = [1] * sum(photon_counts)
        self.columns = list(columns)
        self.photon_counts = tuple(photon_counts)
        self.modes = list(modes)
        is_distinguishable = self.has_overlaps or noise.affects("indistinguishability")
        self.is_ideal = not (is_distinguishable or self.has_random_photon_count)
        self.max_photons_per_source = 1 + has_g2
        self.max_photon_count = sum(photon_counts) * self.max_photons_per_source
        # Overlapping photons in one mode are not a product of normalised states.
        self.needs_normalising = self.is_bunched and self.has_overlaps
        # A distinguishable second photon is independent of a first photon that is certain.
        self.has_independent_second_photons = (
            has_g2 and noise.g2_distinguishable and not noise.affects("brightness")
        )
        self._is_constant = not noise.has_tensor(*SOURCE_FIELDS)
        self._ones = (1,) * len(self.modes)
        self._generic_single_emission = DeviceConstant(self._compute_emission(self._ones, None))
        self._generic_second_photons = DeviceConstant(self._compute_second_photons(None))

    def without_second_photons(self) -> "PhotonSources":
        """Return the sources of only the first photons."""
        return PhotonSources(
            self.noise, self.columns, self.photon_counts, self.modes, includes_second_photons=False
        )

    @property
    def has_single_permanent(self) -> bool:
        """Whether `compute_generating_matrices` applies."""
        return self.is_ideal or not (self.is_bunched or self.max_photons_per_source > 1)

    @property
    def has_only_uniform_brightness(self) -> bool:
        """Whether the sources are ideal but for one brightness, which is equivalent to loss."""
        noise = self.noise
        if self.has_overlaps or noise.affects("indistinguishability") or noise.affects("g2"):
            return False
        return not np.shape(noise.brightness)

    @cached_property
    def generic_emission(self) -> DeviceConstant:
        """An emission table that is positive wherever that of `get_emission` can be."""
        return DeviceConstant(self._compute_emission(self.photon_counts, None))

    def get_emission(self, columns: Tensor, *, per_source: bool = False) -> Tensor:
        """Return the probability [c, s, d] of s shared and d distinguishable photons in column c.

        The table is float64, on `select_float64_device(columns)`. With `per_source`, it describes
        one source of each column instead of all together.
        """
        if self._is_constant:
            table = self._generic_single_emission if per_source else self.generic_emission
            return table.on(select_float64_device(columns))
        return self._compute_emission(self._ones if per_source else self.photon_counts, columns)

    def get_second_photon_probabilities(self, columns: Tensor) -> Tensor:
        """Return for each column the probability of a second photon from a source that emits."""
        if self._is_constant:
            return self._generic_second_photons.on(select_float64_device(columns))
        return self._compute_second_photons(columns)

    def get_overlaps(self, columns: Tensor) -> Tensor | None:
        """Return the noise's Gram matrix, if it has one, in the type of `columns`."""
        # PyTorch 2.11 cannot compile the read of an absent `overlaps` through its descriptor.
        overlaps = self.noise.get_overlaps() if self.has_overlaps else None
        return None if overlaps is None else overlaps.to(columns.device, columns.dtype)

    def compute_pair_weights(self, columns: Tensor) -> Tensor:
        """Return [a, b]: the probability that photon a is emitted, times its overlap with b."""
        overlaps = self.get_overlaps(columns)
        if overlaps is None:
            shared = self._get_indistinguishability(columns) ** 0.25
            overlaps = cast_like(shared[:, None] * shared + (1 - shared**2).diag(), columns)
        return cast_like(self._get_values("brightness", columns), columns)[:, None] * overlaps

    def compute_generating_matrices(self, columns: Tensor, points: Tensor) -> Tensor:
        """Return the matrices whose permanents give the counts' generating function.

        For each row z of `points`, the permanent with repeats `photon_counts`, divided by
        ∏ photon_counts!, is the mean of ∏ zⱼ^(count of mode j). The result is shaped
        (batch, points, columns, columns).
        """
        products = compute_outer_products(columns)
        inner = torch.einsum("bjac,zj->bzac", products, points.to(columns.dtype))
        vacuum = cast_like(1 - self._get_values("brightness", columns), columns)
        return inner * self.compute_pair_weights(columns) + vacuum.diag()

    def _check_overlaps(self, photon_count: int) -> None:
        row_count = len(self.noise.overlaps)
        if row_count != photon_count:
            raise ValueError(
                f"overlaps must have a row for each of {photon_count} photons, got {row_count}"
            )
        if self.is_bunched and self.has_random_photon_count:
            raise ValueError(
                "overlaps of photons in one mode describe one state, not sources with brightness "
                "or g2"
            )

    def _get_values(self, name: str, columns: Tensor | None) -> Tensor:
        """Return a parameter's current values for `columns`, or its generic values for None."""
        if columns is None:
            return self.noise.get_values(name, self.modes, CPU, generic=True)
        return self.noise.get_values(name, self.modes, select_float64_device(columns))

    def _get_indistinguishability(self, columns: Tensor | None) -> Tensor:
        values = self._get_values("indistinguishability", columns)
        if columns is None or not (self.modes and self.noise.has_tensor("indistinguishability")):
            return values
        # Probabilities depend on products √(VₐV_b), and near V = 0 the root's derivative amplifies
        # rounding errors. This is the highest floor that changes no product by more than epsilon.
        epsilon = torch.finfo(columns.dtype).eps
        partner = values.detach().amax()
        is_second_photon_shared = self.noise.affects("g2") and not self.noise.g2_distinguishable
        floor = epsilon**2 / partner.clamp(min=1.0 if is_second_photon_shared else epsilon)
        return values + (floor - values.detach()).clamp(min=0)

    def _compute_emission(self, source_counts: Sequence[int], columns: Tensor | None) -> Tensor:
        max_source_count = max(source_counts, default=0)
        if max_source_count > _MAX_SOURCES_PER_MODE:
            raise ValueError(
                f"state has {max_source_count:,} photons in one mode; with noise the limit is "
                f"{_MAX_SOURCES_PER_MODE}"
            )
        events = self._list_emission_events(columns)
        vacuum = events[0][1]
        size = max_source_count * self.max_photons_per_source + 1
        # Autograd keeps the shifted tables of every source.
        is_recorded = any(probability.requires_grad for _, probability in events)
        table_count = len(events) * (3 + max_source_count * is_recorded)
        byte_count = 8 * table_count * len(source_counts) * size**2
        check_allocation(byte_count, vacuum.device, "The sources' emission table")

        table = torch.ones_like(vacuum)[:, None, None]
        table = torch.nn.functional.pad(table, (0, size - 1, 0, size - 1))
        for source in range(max_source_count):
            shifted = [
                probability[:, None, None] * table.roll(counts, (1, 2))
                for counts, probability in events
            ]
            has_source = get_constant(source_counts, table.device)[:, None, None] > source
            table = torch.where(has_source, torch.stack(shifted).sum(0), table)
        return table

    def _compute_second_photons(self, columns: Tensor | None) -> Tensor:
        product = self._get_values("brightness", columns) * self._get_values("g2", columns)
        root = (1 - 2 * product).clamp(min=1e-24).sqrt()
        return product / (1 - product + root) * (self.max_photons_per_source - 1)

    def _list_emission_events(self, columns: Tensor | None) -> list[tuple[tuple[int, int], Tensor]]:
        """Return each (shared, distinguishable) count of a source, with its probability."""
        brightness = self._get_values("brightness", columns)
        shared = self._get_indistinguishability(columns).sqrt()
        two_photons = brightness * self._compute_second_photons(columns)
        one_photon = brightness - two_photons
        events = [
            ((0, 0), 1 - brightness),
            ((1, 0), one_photon * shared),
            ((0, 1), one_photon * (1 - shared)),
        ]
        if self.max_photons_per_source > 1:
            is_distinguishable = self.noise.g2_distinguishable
            events.append(((1, 1) if is_distinguishable else (2, 0), two_photons * shared))
            events.append(((0, 2) if is_distinguishable else (1, 1), two_photons * (1 - shared)))
        return events


def compute_outer_products(columns: Tensor) -> Tensor:
    """Return [..., j, a, b] = conj(A[j, a])·A[j, b] for the columns A."""
    return columns.conj()[..., None] * columns[..., None, :]
