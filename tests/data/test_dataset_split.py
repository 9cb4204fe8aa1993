"""Drawing the test set of a source that is not split."""

import numpy as np
import pytest

from lightloom.data import DataError, load_dataset


def write_numbered_images(path, labels):
    rows = [f"[{index / 128}],{label}" for index, label in enumerate(labels)]
    path.write_text("\n".join(["image,label", *rows]))
    return path


def get_image_numbers(split):
    return (split.images.ravel() * 128).astype(int).tolist()


def test_the_default_digits_are_split_evenly():
    digits = load_dataset()
    assert digits.class_names == tuple("0123456789")
    assert digits.image_shape == (28, 28)
    assert np.bincount(digits.train.labels).tolist() == [400] * 10
    assert np.bincount(digits.test.labels).tolist() == [100] * 10
    assert digits.train.images.dtype == np.float32
    assert (digits.train.images.min(), digits.train.images.max()) == (0, 1)
    assert len(set(digits.train.labels[:100])) == 10
    brightness = [digits.train.images[digits.train.labels == digit].mean() for digit in range(10)]
    assert (np.argmin(brightness), np.argmax(brightness)) == (1, 0)


def test_a_split_is_stratified_and_keeps_each_image_once_with_its_label(tmp_path):
    labels = ["dog"] * 50 + ["cat"] * 20 + ["Eel"] * 2
    dataset = load_dataset(write_numbered_images(tmp_path / "pets.csv", labels))
    assert dataset.class_names == ("cat", "dog", "Eel")
    assert np.bincount(dataset.test.labels).tolist() == [4, 10, 1]
    numbers = get_image_numbers(dataset.train) + get_image_numbers(dataset.test)
    assert sorted(numbers) == list(range(72))
    for split in (dataset.train, dataset.test):
        expected = [labels[number] for number in get_image_numbers(split)]
        assert [dataset.class_names[label] for label in split.labels] == expected


def test_the_split_seed_alone_decides_the_split(tmp_path):
    path = write_numbered_images(tmp_path / "pets.csv", ["cat", "dog"] * 30)
    first, repeated, other = (
        set(get_image_numbers(load_dataset(path, split_seed=seed).test)) for seed in (3, 3, 4)
    )
    assert first == repeated != other


def test_a_class_of_one_image_is_named(tmp_path):
    with pytest.raises(DataError, match=r"line 4: this is the only image labelled 'cta'"):
        load_dataset(write_numbered_images(tmp_path / "pets.csv", ["cat", "cat", "cta"]))


def test_the_split_is_that_of_stored_runs(tmp_path):
    """A run records only the seed of its split. These numbers are from version 0.3.0."""
    dataset = load_dataset(write_numbered_images(tmp_path / "a.csv", ["10", "9.0", "2"] * 5))
    assert dataset.class_names == ("2", "9", "10")
    assert get_image_numbers(dataset.train) == [5, 4, 9, 10, 11, 2, 1, 6, 7, 3, 14, 12]
    assert get_image_numbers(dataset.test) == [8, 0, 13]
