"""The `Dataset` type, and how a reader's examples become one: class names and the split."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightloom._parameters import format_parameter

TEST_FRACTION = 0.2
# The names that sources give their splits, in order of preference.
TRAIN_SPLIT_NAMES = ("train", "training")
TEST_SPLIT_NAMES = ("test", "testing", "t10k", "val", "valid", "validation")

# What spreadsheets, R, SQL and pandas write in a cell that has no value.
MISSING_VALUE = re.compile(r"|-|\?|#?n/?a|<na>|nan|-?inf|null|#[a-z/0]+[!?]", re.IGNORECASE)
# How programs print numbers. "01" and "4e00" do not match: they are codes, not numbers.
_PRINTED_NUMBER = re.compile(
    r"[-+]?(0|[1-9][0-9]{0,14})(,00?|\.[0-9]*(e[-+]?0?[0-9])?|e[-+]0?[0-9])?", re.IGNORECASE
)
_ANY_NUMBER = re.compile(r"[-+]?[0-9]{1,15}(,00?|\.[0-9]*)?(e[-+]?0?[0-9])?", re.IGNORECASE)


class DataError(ValueError):
    """The data cannot be used. The message names the file and, where there is one, the line.

    Example:
        >>> try:
        ...     load_dataset("missing.csv")
        ... except DataError as error:
        ...     print(error)
        missing.csv: no such file or directory, ...
    """


@dataclass(frozen=True, eq=False)
class LabelledImages:
    """Greyscale images and the class index of each. `len` gives the number of images.

    Args:
        images: Pixels from 0 to 1, shaped (count, height, width).
        labels: Class indices, shaped (count,).

    Example:
        >>> len(LabelledImages(np.zeros((2, 4, 4), np.float32), np.array([0, 1])))
        2
    """

    images: NDArray[np.float32]
    labels: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.labels)


@dataclass(frozen=True, eq=False)
class Dataset:
    """A training set and a test set of images.

    Args:
        source: The name or path of the data, for messages and reports.
        train: The training images.
        test: The test images.
        class_names: The name of each class, indexed by the labels.
        split_seed: The seed that drew the test images, or None if the source was already split.
        load_arguments: The keyword arguments with which `load_dataset` reads the same data from
            any working directory, as JSON values. None unless `load_dataset` built the data set.

    Example:
        >>> images = LabelledImages(np.zeros((2, 4, 6), np.float32), np.array([0, 1]))
        >>> Dataset("blank images", images, images, ("cat", "dog")).image_shape
        (4, 6)
    """

    source: str
    train: LabelledImages
    test: LabelledImages
    class_names: tuple[str, ...]
    split_seed: int | None = None
    load_arguments: Mapping[str, Any] | None = field(default=None, repr=False)

    @property
    def image_shape(self) -> tuple[int, int]:
        """The height and width of every image."""
        _, height, width = self.train.images.shape
        return height, width


@dataclass(frozen=True, eq=False)
class Examples:
    """The output of a reader for one split, or for a whole source that is not split."""

    images: NDArray[Any]
    """(count, height, width) or (count, height, width, channels), with the values as stored."""
    labels: Sequence[str]
    origins: Sequence[str]
    """The file and the line or index of each image, for error messages."""
    is_scaled: bool = False
    """Whether the images are already greyscale float32 from 0 to 1."""
    has_text_labels: bool = False
    """Whether the labels are text from a file, in which "7.0" may be the printed number 7."""

    def find_origin(self, label: str) -> str:
        """Return the origin of the first image with `label`."""
        return self.origins[self.labels.index(label)]


def normalise_text(text: str) -> str:
    """Collapse whitespace, compose accents, and escape what is not Unicode, as in a file name."""
    composed = unicodedata.normalize("NFC", " ".join(text.split()))
    return composed.encode(errors="backslashreplace").decode()


def parse_label(origin: str, text: str) -> str:
    """Return the label in a cell, and refuse a missing value."""
    text = text.strip()
    if MISSING_VALUE.fullmatch(text):
        raise DataError(f"{origin}: the label is missing (the cell holds {text!r})")
    return normalise_text(text)


def parse_integer(text: str, pattern: re.Pattern[str] = _PRINTED_NUMBER) -> int | None:
    """Return the integer that `text` prints, such as 7 for "7.0", or None."""
    if not pattern.fullmatch(text):
        return None
    number = Decimal(text.replace(",", "."))
    return int(number) if number == int(number) else None


def normalise_integer_labels(splits: Sequence[Examples]) -> list[Examples]:
    """Rename labels such as "7.0" to "7" if every label of every split is a printed integer.

    Two labels of one split are never merged: if it has both "1" and "1.0", they are text.
    """
    integers = {label: parse_integer(label) for split in splits for label in set(split.labels)}
    if None in integers.values() or any(map(_has_equal_numbers, splits)):
        return list(splits)
    return [
        replace(split, labels=[str(integers[label]) for label in split.labels])
        if split.has_text_labels
        else split
        for split in splits
    ]


def _has_equal_numbers(examples: Examples) -> bool:
    """Return whether two distinct labels print the same integer."""
    spellings = defaultdict(list)
    for label in dict.fromkeys(examples.labels):
        spellings[parse_integer(label)].append(label)
    groups = [labels for labels in spellings.values() if len(labels) > 1]
    # Several such groups are what concatenating the output of two programs gives.
    if len(groups) > 1 and examples.has_text_labels:
        first, second, *_ = groups[0]
        raise DataError(
            f"{examples.find_origin(second)}: the labels {second!r} and "
            f"{first!r} are the same number; spell them alike if they are one class, or rename "
            "one if they are two"
        )
    return bool(groups)


def find_class_name(name: str, class_names: Collection[str]) -> str | None:
    """Return `name` if it is in `class_names`, else the only class of its integer value, else None.

    "1" thus finds the class "01", which runs saved by 0.3.0 record as "1".
    """
    if name in class_names:
        return name
    number = parse_integer(name)
    if number is None:
        return None
    matches = [other for other in class_names if parse_integer(other, _ANY_NUMBER) == number]
    return matches[0] if len(matches) == 1 else None


def split_examples(source: str, examples: Examples, seed: int) -> Dataset:
    """Draw a stratified test set, with at least one image of each class."""
    class_names = _collect_class_names(source, examples)
    labels = _encode_labels(examples, class_names)
    generator = np.random.default_rng(seed)
    is_test = np.zeros(len(labels), dtype=bool)
    class_ends = np.bincount(labels).cumsum()
    indices_by_class = np.split(np.argsort(labels, kind="stable"), class_ends[:-1])
    for name, indices in zip(class_names, indices_by_class, strict=True):
        if len(indices) == 1:
            raise DataError(
                f"{examples.origins[indices[0]]}: this is the only image labelled {name!r}; "
                "a class needs at least two, one for training and one for testing"
            )
        test_count = max(1, round(TEST_FRACTION * len(indices)))
        is_test[generator.permutation(indices)[:test_count]] = True
    # Files are often sorted by class. After shuffling, any leading slice is a fair sample.
    order = generator.permutation(len(labels))
    train_indices = order[~is_test[order]]
    test_indices = order[is_test[order]]
    return Dataset(
        source,
        LabelledImages(examples.images[train_indices], labels[train_indices]),
        LabelledImages(examples.images[test_indices], labels[test_indices]),
        class_names,
        split_seed=seed,
    )


def combine_splits(source: str, train: Examples, test: Examples) -> Dataset:
    """Build a data set from a source that is already split, keeping the order of its images."""
    if test.images.shape[1:] != train.images.shape[1:]:
        raise DataError(
            f"{test.origins[0]}: the image has shape {test.images.shape[1:]}, "
            f"but the training images have shape {train.images.shape[1:]}"
        )
    class_names = _collect_class_names(source, train)
    return Dataset(
        source,
        LabelledImages(train.images, _encode_labels(train, class_names)),
        LabelledImages(test.images, _encode_labels(test, class_names)),
        class_names,
    )


def select_classes(dataset: Dataset, classes: Iterable[str]) -> Dataset:
    """Keep only the images of `classes`, and renumber the labels."""
    selected = set()
    for name in classes:
        class_name = find_class_name(normalise_text(name), dataset.class_names)
        if class_name is None:
            raise DataError(
                f"{dataset.source}: no image is labelled {name!r}; "
                f"its classes are {format_names(dataset.class_names)}"
            )
        selected.add(class_name)
    if len(selected) < 2:
        raise DataError(
            f"{format_parameter('classes')} must name at least two classes, got {sorted(selected)}"
        )
    is_selected = np.array([name in selected for name in dataset.class_names])
    test = _filter_images(dataset.test, is_selected)
    if not len(test):
        raise DataError(f"{dataset.source}: no test image is of the classes {sorted(selected)}")
    return replace(
        dataset,
        train=_filter_images(dataset.train, is_selected),
        test=test,
        class_names=tuple(name for name in dataset.class_names if name in selected),
    )


def format_names(names: Sequence[str], max_count: int = 12) -> str:
    """Format the first `max_count` names for an error message."""
    text = ", ".join(map(repr, names[:max_count]))
    return text if len(names) <= max_count else f"{text} and {len(names) - max_count:,} more"


def _filter_images(split: LabelledImages, is_class_selected: NDArray[np.bool_]) -> LabelledImages:
    mask = is_class_selected[split.labels]
    new_labels = is_class_selected.cumsum() - 1
    return LabelledImages(split.images[mask], new_labels[split.labels[mask]])


def _collect_class_names(source: str, examples: Examples) -> tuple[str, ...]:
    """Return the distinct labels in sorted order, which determines the class indices."""
    spellings: dict[str, str] = {}
    for label in dict.fromkeys(examples.labels):
        earlier = spellings.setdefault(label.casefold(), label)
        if earlier != label:
            raise DataError(
                f"{examples.find_origin(label)}: the labels {label!r} and {earlier!r} differ only "
                "in letter case; spell them alike if they are one class, or rename one if they "
                "are two"
            )
    if len(spellings) == 1:
        raise DataError(
            f"{source}: every training image is labelled {examples.labels[0]!r}; "
            "two classes are needed"
        )
    if all(name.isdecimal() for name in spellings):
        return tuple(sorted(spellings.values(), key=lambda name: (len(name), name)))
    return tuple(spellings[name] for name in sorted(spellings))


def _encode_labels(examples: Examples, class_names: tuple[str, ...]) -> NDArray[np.int64]:
    indices = {name: index for index, name in enumerate(class_names)}
    for label in dict.fromkeys(examples.labels):
        if label not in indices:
            raise DataError(
                f"{examples.find_origin(label)}: no training image is labelled {label!r}; "
                f"the training classes are {format_names(class_names)}"
            )
    return np.array([indices[label] for label in examples.labels], dtype=np.int64)
