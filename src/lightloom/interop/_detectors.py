"""Reconciliation of a layer's detectors with a computer's own detectors and loss.

A shot is complete if it counts every photon that was sent. Only then is the reading certainly the
true Fock state, so that loss can be filtered out and the detectors' response divided out. A layer
that also accepts incomplete shots must model the computer's detectors and loss itself.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lightloom._errors import RunError
from lightloom.fock.branch_circuits import BranchCircuit
from lightloom.fock.detectors import Detector
from lightloom.fock.experiment import Experiment
from lightloom.interop._importing import import_detector
from lightloom.interop._jobs import Target
from lightloom.interop._perceval import import_perceval
from lightloom.nn.hardware import DetectionCounts

# Simulators drop improbable terms, so a lossless one reports slightly less than 1.
_MIN_LOSSLESS_DETECTION_PROBABILITY = 0.999


class DetectorCorrection:
    """Weights a computer's counts so that they estimate a layer's distribution.

    Raises:
        ValueError: If the computer's counts cannot determine that distribution.
    """

    def __init__(
        self, target: Target, experiment: Experiment, branches: Sequence[BranchCircuit]
    ) -> None:
        self._name = target.computer.name
        self._experiment = experiment
        self._branches = branches
        self._photon_count = max(int(branch.basis.sum(1).max()) for branch in branches)
        chip_detectors = _get_chip_detectors(target.computer)
        is_lossless = not (
            experiment.detector_array.is_lossy or experiment.noise.affects("brightness")
        )
        transmittance = target.noise_model.brightness * target.noise_model.transmittance
        transmittance *= min((chip.efficiency for chip in chip_detectors if chip), default=1.0)
        has_unmodelled_loss = is_lossless and transmittance < 1
        self._check_resolution(chip_detectors, has_unmodelled_loss)

        # The test may enumerate outcomes, so skip it where its answer changes nothing.
        can_differ = is_lossless or any(chip_detectors)
        needs_complete_shots = can_differ and self._accepts_only_complete_shots(is_lossless)
        self._is_sensitive_to_loss = is_lossless and not needs_complete_shots
        if self._is_sensitive_to_loss and has_unmodelled_loss:
            raise self._create_loss_error(f"has a transmittance of {transmittance:.3g}")
        # If the layer conserves the photon count, it rejects incomplete shots by itself.
        needs_filter = is_lossless and not experiment.conserves_photon_count
        self._weight_tables: list[np.ndarray | None] = []
        for branch in branches:
            layer_detectors = [experiment.detectors[mode] for mode in branch.original_modes]
            pairs = _pair_detectors(layer_detectors, chip_detectors)
            table = None
            if not needs_complete_shots:
                self._check_responses(pairs)
            elif branch.basis.any():
                table = _build_weight_table(pairs, experiment.max_photon_count)
                if not needs_filter and (table == 1).all():
                    table = None
            self._weight_tables.append(table)

    def apply(self, rows: list[DetectionCounts]) -> list[DetectionCounts]:
        """Attach weights to the counts of a batch, whose rows are ordered by path."""
        sample_count = len(rows) // len(self._branches)
        corrected = []
        for index, counts in enumerate(rows):
            branch = self._branches[index // sample_count]
            table = self._weight_tables[index // sample_count]
            if self._is_sensitive_to_loss:
                self._check_no_loss(branch, counts)
            if table is not None:
                readings = np.minimum(counts.outcomes, table.shape[1] - 1, dtype=np.int64)
                weights = table[np.arange(len(table)), readings].prod(1)
                is_complete = counts.outcomes.sum(1) >= branch.basis.sum(1).max()
                counts = counts._replace(weights=weights * is_complete)
            corrected.append(counts)
        return corrected

    def _accepts_only_complete_shots(self, is_lossless: bool) -> bool:
        experiment = self._experiment
        photon_count = self._photon_count
        can_merge_photons = photon_count > 1 and any(
            detector.wires or (detector.max_count or photon_count) < photon_count
            for detector in experiment.detectors
        )
        has_fixed_photon_count = len(set(experiment.basis.sum(1))) == 1
        if is_lossless and has_fixed_photon_count and not can_merge_photons:
            return True
        if experiment.is_adaptive or experiment.selection.accepts_all:
            return False
        try:
            outcomes = experiment.build_distribution().get_outcomes()
        except MemoryError:
            return False
        heralded_count = sum(experiment.selection.heralds.values())
        return bool(outcomes.sum(1).min() + heralded_count >= photon_count)

    def _check_resolution(
        self, chip_detectors: Sequence[Detector | None], has_unmodelled_loss: bool
    ) -> None:
        """Refuse readings at which the chip saturates: bunched outcomes would go missing."""
        experiment = self._experiment
        photon_count = self._photon_count
        chip_readings = [chip.get_max_reading(photon_count) for chip in chip_detectors if chip]
        resolved = min(chip_readings, default=photon_count)
        required = max(
            replace(detector, dark_count=0).get_max_reading(photon_count)
            for detector in experiment.detectors
        )
        # Feed-forward paths are weighted by all their shots, so every reading matters there.
        if required > resolved and not (experiment.selection.accepts_all or experiment.is_adaptive):
            max_reading = int(experiment.build_distribution().get_outcomes().max())
            required = max([max_reading, *experiment.selection.heralds.values()])
        if required > resolved:
            advice = "give the layer such detectors"
            if has_unmodelled_loss:
                advice += " and noise=Noise(transmittance=...)"
            if not experiment.is_adaptive:
                advice += ", or read CollisionFree()"
            raise ValueError(
                f"{self._name} counts at most {resolved} in a mode, "
                f"but this layer reads up to {required}: {advice}"
            )

    def _check_responses(self, pairs: Sequence[tuple[Detector, Detector]]) -> None:
        """Check that each chip detector, clipped at the layer's maximum, reads like the layer's."""
        photon_count = self._photon_count
        for layer_detector, chip_detector in dict.fromkeys(pairs):
            max_reading = max(layer_detector.get_max_reading(photon_count), 1)
            clipped = replace(
                chip_detector, max_count=min(max_reading, chip_detector.max_count or max_reading)
            )
            expected = _compute_response(layer_detector, photon_count)
            if not np.allclose(_compute_response(clipped, photon_count), expected):
                raise ValueError(
                    f"{self._name} reads like {replace(chip_detector, efficiency=1.0)}, but the "
                    f"layer has {layer_detector} and accepts shots with missing photons, which "
                    "cannot be corrected: give the layer those detectors, or "
                    f"min_photons={self._get_min_photons()}"
                )

    def _check_no_loss(self, branch: BranchCircuit, counts: DetectionCounts) -> None:
        """Detect loss that the platform's calibration did not report."""
        probability = counts.detection_probability
        always_sends_photons = branch.basis.sum(1).min() > 0
        if always_sends_photons and 0 < probability < _MIN_LOSSLESS_DETECTION_PROBABILITY:
            raise self._create_loss_error(f"detected no photon in {1 - probability:.1%} of runs")

    def _create_loss_error(self, evidence: str) -> RunError:
        advice = "Give the layer noise=Noise(transmittance=...) to include the loss in its values"
        if not self._experiment.is_adaptive:
            advice += (
                ", or keep only shots with every photon: read CollisionFree() with the default "
                f"detectors, or set min_photons={self._get_min_photons()}"
            )
        return RunError(
            f"{self._name} {evidence}, but this layer is lossless and accepts outcomes with fewer "
            f"than {self._photon_count} counts, which lost photons would also give. {advice}"
        )

    def _get_min_photons(self) -> int:
        return self._photon_count - sum(self._experiment.selection.heralds.values())


def _get_chip_detectors(computer: Any) -> list[Detector | None]:
    """Return the detectors of the platform's architecture, as they appear in its results."""
    architecture = computer.specs.architecture
    if architecture is None:
        return []
    detectors = [
        None if detector is None else import_detector(detector)
        for detector in architecture.detectors
    ]
    mitigations = computer.mitigations
    if mitigations is None:
        mitigations = computer.specs.default_mitigations
    if not any(isinstance(item, import_perceval().DetectorBalancing) for item in mitigations):
        return detectors
    # The platform has divided out its detectors' response. Only their saturation remains.
    return [
        detector and Detector(max_count=detector.max_count or detector.wires)
        for detector in detectors
    ]


def _pair_detectors(
    layer_detectors: Sequence[Detector], chip_detectors: Sequence[Detector | None]
) -> list[tuple[Detector, Detector]]:
    """Pair the detectors by mode. Where the chip declares none, it applies the layer's."""
    pairs = []
    for mode, detector in enumerate(layer_detectors):
        layer_detector = replace(detector, efficiency=1.0, dark_count=0.0)
        chip_detector = chip_detectors[mode] if mode < len(chip_detectors) else None
        pairs.append((layer_detector, chip_detector or layer_detector))
    return pairs


def _build_weight_table(pairs: Sequence[tuple[Detector, Detector]], max_count: int) -> np.ndarray:
    """Return the weight [mode, k] of reading k photons in a complete shot.

    It is the probability that the layer's detector counts all of k photons, divided by that of the
    chip's. Efficiencies are relative to the best, because uniform loss biases no complete shot.
    """
    best_efficiency = max(chip_detector.efficiency for _, chip_detector in pairs)
    rows = {}
    for pair in dict.fromkeys(pairs):
        layer_detector, chip_detector = pair
        expected = _compute_response(layer_detector, max_count).diagonal()
        survival = (chip_detector.efficiency / best_efficiency) ** np.arange(len(expected))
        actual = _compute_response(chip_detector, max_count).diagonal() * survival
        # A reading that the chip cannot give never occurs, so its weight does not matter.
        rows[pair] = np.divide(expected, actual, out=np.ones_like(actual), where=actual > 0)
    return np.stack([rows[pair] for pair in pairs])


def _compute_response(detector: Detector, photon_count: int) -> np.ndarray:
    """Return the probability [n, k] of reading k when n photons are absorbed."""
    return detector.compute_response_matrix(photon_count).numpy()
