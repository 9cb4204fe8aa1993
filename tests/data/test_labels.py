"""Class names: distinct text stays distinct in every reader, and printed numbers are normalised."""

import numpy as np
import pytest
from PIL import Image

from lightloom.data import DataError, find_class_name, load_dataset

IMAGES_PER_CLASS = 2


def write_pixel_columns(directory, labels, images):
    rows = [
        ";".join([label, *map(str, image.ravel())])
        for label, image in zip(labels, images, strict=True)
    ]
    (directory / "a.csv").write_text("\n".join(["label;p0;p1;p2;p3", *rows]))


def write_pixel_lists(directory, labels, images):
    rows = [
        f"{image.ravel().tolist()};{label}" for label, image in zip(labels, images, strict=True)
    ]
    (directory / "a.csv").write_text("\n".join(["image;label", *rows]))


def write_npz_text(directory, labels, images):
    np.savez(directory / "a.npz", images=images, labels=labels)


def write_npz_class_names(directory, labels, images):
    class_names, indices = np.unique(labels, return_inverse=True)
    np.savez(directory / "a.npz", images=images, labels=indices, class_names=class_names)


def write_class_directories(directory, labels, images):
    for index, (label, image) in enumerate(zip(labels, images, strict=True)):
        (directory / label).mkdir(exist_ok=True)
        Image.fromarray(image).save(directory / label / f"{index}.png")


CELL_WRITERS = [write_pixel_columns, write_pixel_lists, write_npz_text]
WRITERS = [*CELL_WRITERS, write_npz_class_names, write_class_directories]


def load_classes(directory, write, names, **options):
    """Load a data set in which every pixel of the class `names[i]` is 200 + i."""
    levels = np.repeat(200 + np.arange(len(names), dtype=np.uint8), IMAGES_PER_CLASS)
    images = np.tile(levels[:, None, None], (1, 2, 2))
    write(directory, np.repeat(names, IMAGES_PER_CLASS).tolist(), images)
    return load_dataset(directory, **options)


def get_names_by_level(dataset):
    order = dataset.train.images[:, 0, 0].argsort()
    return [dataset.class_names[label] for label in dataset.train.labels[order]]


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize(
    "names",
    [
        ["4e00", "4e01", "4"],
        ["1e3", "2E3"],
        ["01", "001"],
        ["01", "02", "10"],
        ["007", "7", "8"],
        ["1", "1.0", "2"],
        ["1.0", "1.00"],
        ["1.0", "1.1", "1.10", "2.0"],
        ["+1", "1"],
        ["-0", "0"],
        ["2.0", "cat"],
        ["9007199254740992", "9007199254740993"],
        ["1.0", "1.00000000000000001"],
    ],
    ids=" ".join,
)
def test_distinct_text_labels_keep_their_spelling(tmp_path, write, names):
    assert get_names_by_level(load_classes(tmp_path, write, names)) == names


@pytest.mark.parametrize("write", CELL_WRITERS)
@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["7.0", "10.0"], ["7", "10"]),
        (["7,0", "10,00"], ["7", "10"]),
        (["7.000000000000000000e+00", "1.000000000000000000e+01"], ["7", "10"]),
        (["7E+00", "1.0E+01"], ["7", "10"]),
        (["+1", "-1"], ["1", "-1"]),
    ],
)
def test_printed_integers_are_normalised(tmp_path, write, names, expected):
    assert get_names_by_level(load_classes(tmp_path, write, names)) == expected


@pytest.mark.parametrize("write", CELL_WRITERS)
def test_several_numbers_in_two_spellings_are_refused(tmp_path, write):
    with pytest.raises(DataError, match=r"the labels '1\.0' and '1' are the same number"):
        load_classes(tmp_path, write, ["1", "2", "1.0", "2.0"])


@pytest.mark.parametrize("write", WRITERS)
def test_classes_are_selected_by_their_exact_names(tmp_path, write):
    dataset = load_classes(tmp_path, write, ["01", "001", "1", "2"], classes=["01", "2"])
    assert get_names_by_level(dataset) == ["01", "2"]
    assert np.rint(255 * np.unique(dataset.train.images)).tolist() == [200, 203]
    with pytest.raises(DataError, match=r"no image is labelled '02'; its classes are '1', '2', "):
        load_dataset(tmp_path, classes=["01", "02"])


def test_an_integer_finds_the_only_class_of_that_value():
    assert find_class_name("1", ["01", "02"]) == "01"
    assert find_class_name("7.0", ["7", "10"]) == "7"
    assert find_class_name("1", ["01", "1"]) == "1"
    assert find_class_name("1", ["01", "001"]) is None
    assert find_class_name("01", ["1", "2"]) is None
