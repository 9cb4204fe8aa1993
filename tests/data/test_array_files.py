"""Reading IDX and npz files."""

import gzip
import struct

import numpy as np
import pytest

from lightloom.data import DataError, _files, load_dataset

IMAGES = np.random.default_rng(0).integers(0, 256, (10, 5, 6), dtype=np.uint8)
LABELS = np.arange(10, dtype=np.uint8) % 2
RGB_IMAGES = np.repeat(IMAGES[..., None], 3, axis=-1)


def write_idx(path, array):
    content = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def load_npz(directory, **arrays):
    np.savez(directory / "a.npz", **arrays)
    return load_dataset(directory / "a.npz")


def assert_has_all_images(dataset):
    images = np.concatenate([dataset.train.images, dataset.test.images])
    labels = np.concatenate([dataset.train.labels, dataset.test.labels])
    actual = sorted(zip(np.rint(images * 255).tolist(), labels.tolist(), strict=True))
    assert images.dtype == np.float32
    assert actual == sorted(zip(IMAGES.tolist(), LABELS.tolist(), strict=True))


@pytest.mark.parametrize(
    "patterns", [["{}-idx{}-ubyte"], ["{}.IDX{}-UBYTE.gz"], ["{}-idx{}-ubyte", "{}-idx{}-ubyte.gz"]]
)
def test_a_directory_of_idx_files_keeps_its_split(tmp_path, patterns):
    for pattern in patterns:
        for split, rows in (("train", slice(7)), ("t10k", slice(7, None))):
            write_idx(tmp_path / pattern.format(f"{split}-images", 3), IMAGES[rows])
            write_idx(tmp_path / pattern.format(f"{split}-labels", 1), LABELS[rows])
    dataset = load_dataset(tmp_path)
    assert_has_all_images(dataset)
    assert (len(dataset.train), dataset.split_seed) == (7, None)


def test_one_idx_file_is_split_and_its_errors_are_named(tmp_path):
    images = write_idx(tmp_path / "my-images-idx3-ubyte", IMAGES)
    with pytest.raises(DataError, match=r"no labels in its directory.*my-labels-idx1-ubyte"):
        load_dataset(images)
    labels = write_idx(tmp_path / "my-labels-idx1-ubyte.gz", LABELS[:9])
    with pytest.raises(DataError, match=r"10 images, but the labels have shape \(9,\)"):
        load_dataset(images)
    with pytest.raises(DataError, match="'images' in its name"):
        load_dataset(labels)
    write_idx(labels, LABELS)
    assert_has_all_images(load_dataset(images))
    original = images.read_bytes()
    for content, cause in [
        (original[:-1], "316 bytes, but it has 315"),
        (original[:6], "too short"),
        (b"<html>", "not an IDX file"),
        (gzip.compress(original), r"add \.gz"),
    ]:
        images.write_bytes(content)
        with pytest.raises(DataError, match=f"my-images-idx3-ubyte: .*{cause}"):
            load_dataset(images)


EQUIVALENT_ARRAYS = {
    "clean": {"images": IMAGES, "labels": LABELS},
    "floats": {"X": IMAGES / 255, "y": LABELS.astype(float)},
    "unnamed": {"arr_0": IMAGES, "arr_1": LABELS},
    "channels last": {"images": RGB_IMAGES, "labels": LABELS[:, None]},
    "channels first": {"images": RGB_IMAGES.transpose(0, 3, 1, 2), "labels": LABELS},
    "one channel": {"images": IMAGES[:, None], "labels": LABELS},
    "one-hot": {"images": IMAGES, "labels": np.eye(2)[LABELS]},
    "text": {"images": IMAGES, "labels": np.array([b"cat", b"dog"])[LABELS]},
    "split": {
        "x_train": IMAGES[:6],
        "y_train": LABELS[:6],
        "val_images": IMAGES[6:],
        "val_labels": LABELS[6:],
    },
}


@pytest.mark.parametrize("arrays", EQUIVALENT_ARRAYS.values(), ids=EQUIVALENT_ARRAYS)
def test_every_layout_of_an_npz_gives_the_same_images(tmp_path, arrays):
    assert_has_all_images(load_npz(tmp_path, **arrays))


def test_a_directory_with_one_gzipped_npz_with_class_names(tmp_path):
    np.savez(tmp_path / ".a.npz", images=IMAGES, labels=1 - LABELS, class_names=["dog", "cat"])
    (tmp_path / "a.npz.gz").write_bytes(gzip.compress((tmp_path / ".a.npz").read_bytes()))
    dataset = load_dataset(tmp_path)
    assert_has_all_images(dataset)
    assert dataset.class_names == ("cat", "dog")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"labels": LABELS.astype(object)}, "labels.npy: it holds Python objects"),
        ({"y": LABELS}, "could each hold the labels"),
        ({"x_train": IMAGES}, "but it holds images, labels, x_train"),
        ({"x_test": IMAGES, "y_test": LABELS}, "but it holds images, labels, x_test, y_test"),
        ({"labels": np.where(np.arange(10) == 3, np.nan, LABELS)}, "index 3: the label is missing"),
        ({"labels": np.ones((10, 2))}, "index 0: .*not one-hot"),
        ({"class_names": ["cat"]}, "index 1: the label is '1'"),
        ({"images": IMAGES / 128 - 1}, "index 0: a pixel is -"),
        ({"images": np.zeros((10, 3, 3, 3))}, "which axis"),
        ({"images": IMAGES.astype(str)}, "must be numbers"),
    ],
)
def test_an_unusable_npz_is_refused_with_the_cause(tmp_path, changes, cause):
    with pytest.raises(DataError, match=rf"a\.npz.*{cause}"):
        load_npz(tmp_path, **{"images": IMAGES, "labels": LABELS} | changes)


def test_a_file_that_is_no_archive_is_refused(tmp_path):
    (tmp_path / "a.npz").write_bytes(b"<html>")
    with pytest.raises(DataError, match="not a complete npz file"):
        load_dataset(tmp_path / "a.npz")


@pytest.mark.parametrize(
    ("limit", "value", "cause"),
    [
        ("MAX_IMAGES", 9, "9 images"),
        ("MAX_PIXELS", 9, "9 pixels"),
        ("MAX_FILE_BYTES", 10**6, "1 MB once unpacked"),
    ],
)
def test_an_oversized_npz_is_refused(tmp_path, monkeypatch, limit, value, cause):
    monkeypatch.setattr(_files, limit, value)
    np.savez_compressed(
        tmp_path / "a.npz", images=np.zeros((10, 400, 400), np.uint8), labels=LABELS
    )
    with pytest.raises(DataError, match=f"over the limit of {cause}"):
        load_dataset(tmp_path / "a.npz")


@pytest.mark.parametrize(
    ("train_labels", "test_labels", "class_names", "expected"),
    [
        ([0, 1, 2], [1, 2], ["1", "2", "3"], ["2", "3"]),
        ([0, 1, 2], [1, 2], ["2", "0", "1"], ["0", "1"]),
        ([1, 2, 3], [1, 2], ["1", "2", "3"], ["1", "2"]),
        (["0", "1", "2"], ["1", "2"], ["2", "0", "1"], ["1", "2"]),
        (["0.0", "1.0", "2.0"], ["1", "2"], ["1.0", "2.0", "03"], ["2.0", "03"]),
    ],
)
def test_numerals_as_class_names_apply_to_both_splits_alike(
    tmp_path, train_labels, test_labels, class_names, expected
):
    images = {"x_train": IMAGES[:3], "x_test": IMAGES[3:5]}
    labels = {"y_train": train_labels, "y_test": test_labels}
    dataset = load_npz(tmp_path, **images, **labels, class_names=class_names)
    assert [dataset.class_names[label] for label in dataset.test.labels] == expected
