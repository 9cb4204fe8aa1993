"""The arguments of `load_dataset`: validation, path expansion, and the record of them."""

import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from lightloom.data import (
    DataError,
    check_source,
    list_image_files,
    load_dataset,
    read_images,
    read_text,
)

IMAGES = np.random.default_rng(0).integers(0, 121, (30, 4, 4), dtype=np.uint8)
LABELS = np.arange(30) % 3


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_recorded_arguments_load_the_same_data_from_any_directory(tmp_path, monkeypatch):
    np.savez("blob.npz", images=IMAGES, labels=LABELS)
    (tmp_path / "link.npz").symlink_to((tmp_path / "blob.npz").rename("blob"))
    dataset = load_dataset(
        "link.npz", split_seed=np.int64(3), image_size=2, pixel_max=120, classes={0, 2}
    )
    (tmp_path / "other").mkdir()
    monkeypatch.chdir("other")
    reloaded = load_dataset(**json.loads(json.dumps(dataset.load_arguments)))
    assert (reloaded.class_names, reloaded.split_seed) == (("0", "2"), 3)
    assert reloaded.load_arguments == dataset.load_arguments
    for actual, expected in [(reloaded.train, dataset.train), (reloaded.test, dataset.test)]:
        np.testing.assert_array_equal(actual.images, expected.images)
        np.testing.assert_array_equal(actual.labels, expected.labels)


def test_every_path_argument_expands_the_home_directory(tmp_path, monkeypatch):
    home = tmp_path / "home"
    (home / "mnist").mkdir(parents=True)
    (home / "scans").mkdir()
    np.savez(home / "mnist" / "a.npz", images=IMAGES, labels=LABELS)
    Image.fromarray(IMAGES[0]).save(home / "scans" / "a.png")
    (home / "a.txt").write_text("text")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("USERPROFILE", str(home))
    monkeypatch.setenv("LIGHTLOOM_DATA", "~")
    check_source("~/mnist/a.npz")
    assert load_dataset("~/mnist/a.npz").source == str(home / "mnist" / "a.npz")
    assert load_dataset("mnist").source == str(home / "mnist")
    assert list_image_files("~/scans") == [home / "scans" / "a.png"]
    np.testing.assert_allclose(read_images(["~/scans/a.png"], 4), IMAGES[:1] / 255, atol=1e-7)
    assert "".join(read_text("~/a.txt")) == "text"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pixel_max": 0}, "pixel_max must be finite and positive, got 0"),
        ({"background": "grey"}, "background must be 'black' or 'white', got 'grey'"),
        ({"split_seed": None}, "split_seed must be a non-negative integer, got None"),
        ({"ignore_columns": "age"}, "ignore_columns must be a list of names"),
        ({"classes": ["1", "1"]}, r"classes must name at least two classes, got \['1'\]"),
    ],
)
def test_an_invalid_argument_is_named(options, message):
    np.savez("a.npz", images=IMAGES, labels=LABELS)
    with pytest.raises(DataError, match=message):
        load_dataset("a.npz", **options)


def test_checking_a_source_reads_no_file(tmp_path):
    (tmp_path / "damaged.npz").touch()
    (tmp_path / "a.xlsx").touch()
    (tmp_path / "empty").mkdir()
    check_source(None)
    check_source("damaged.npz")
    causes = {
        "absent.csv": "no such file or directory",
        "": "no such file or directory",
        "a.xlsx": "unknown kind of file",
        "empty": "expected a directory of images for each class",
    }
    for source, cause in causes.items():
        with pytest.raises(DataError, match=cause):
            check_source(source)


def test_loading_data_imports_no_slow_library():
    script = (
        "import sys, lightloom.data; lightloom.data.load_dataset();"
        "print(sys.modules.keys() & {'torch', 'sklearn', 'scipy', 'pandas', 'pooch'})"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
