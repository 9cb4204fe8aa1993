"""Deciding whether a challenge or a sweep can reuse a stored run."""

from pathlib import Path

import numpy as np

from lightloom._errors import RunError
from lightloom.challenge._training.code_digest import has_code_changed
from lightloom.challenge._training.method import Plan
from lightloom.challenge._training.record import DataDescription, RunRecord
from lightloom.data import Dataset, find_training_copies


class StoredRunValidator:
    """Checks stored records against the data set of the current experiment."""

    def __init__(self, dataset: Dataset) -> None:
        self.data = DataDescription.from_dataset(dataset)
        self.is_training_copy = find_training_copies(dataset)
        self._test_labels = dataset.test.labels

    def has_same_data(self, record: RunRecord) -> bool:
        # The digest covers the pixels in order, but not the shape that they are arranged in.
        stored = record.data
        return stored.sha256 == self.data.sha256 and stored.image_shape == self.data.image_shape

    def validate(self, record: RunRecord, directory: Path, plan: Plan | None) -> RunRecord:
        """Return the record to report for the run in `directory`.

        Raises:
            RunError: If the run has other data, or other settings or code than `plan`, or its
                accuracy includes training images and cannot be corrected.
        """
        if not self.has_same_data(record) or (plan and not _has_same_settings(record, plan)):
            raise RunError(f"{directory} holds a run with other data or settings")
        if plan and has_code_changed(directory, plan):
            raise RunError(f"{directory} holds a run from before the code of {plan.name} changed")
        if record.excluded_test_indices is None and self.is_training_copy.any():
            return self._exclude_training_copies(record, directory)
        return record

    def _exclude_training_copies(self, record: RunRecord, directory: Path) -> RunRecord:
        """Correct a record of 0.3.0 or earlier, whose accuracies include every test image."""
        if record.predictions is None or self.is_training_copy.all():
            raise RunError(
                f"{directory} holds a run whose accuracy includes "
                f"{self.is_training_copy.sum():,} copies of training images"
            )
        is_correct = np.array(record.predictions) == self._test_labels
        corrections = {
            "accuracy": float(is_correct[~self.is_training_copy].mean()),
            "excluded_test_indices": tuple(np.flatnonzero(self.is_training_copy).tolist()),
            # Only the kept epoch's predictions are stored, so the other epochs cannot be corrected.
            "history": (),
        }
        return record.model_copy(update=corrections)


def _has_same_settings(record: RunRecord, plan: Plan) -> bool:
    try:
        return plan.settings.changed(**record.settings) == plan.settings
    except RunError:
        return False
