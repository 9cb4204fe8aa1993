"""`lightloom predict`."""

import csv
import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from lightloom.challenge import find_method, load_run, save_run, train
from lightloom.cli import main
from lightloom.data import load_dataset

CLASSES = ("-1", "=SUM(A1)", "cat; 野生")


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A directory with images in which class k has a bright row k, and a run trained on them."""
    directory = tmp_path_factory.mktemp("predict")
    generator = np.random.default_rng(0)
    for split in ("train", "test"):
        for row, name in enumerate(CLASSES):
            class_directory = directory / "images" / split / name
            class_directory.mkdir(parents=True)
            for index in range(8):
                pixels = generator.integers(0, 90, (3, 5), dtype=np.uint8)
                # The last test images are mislabelled, so that the accuracy is not perfect.
                pixels[0 if (split, index) == ("test", 7) else row] += 160
                Image.fromarray(pixels).save(class_directory / f"{index}.png")
    paths = ["--data", str(directory / "images"), "--out", str(directory / "run")]
    assert main(["train", "qnn", "--control", "mlp", "--epochs", "30", *paths]) == 0
    return directory


@pytest.fixture(scope="module")
def digits(project):
    """Save a model of the bundled digits, and return 50 test images and its labels for them."""
    dataset = load_dataset()
    run = train(find_method("qnn").plan(control="mlp").changed(epochs=3), dataset)
    save_run(run, project / "digits")
    return dataset.test.images[:50], np.array(run.record.predictions[:50]).astype(str)


@pytest.fixture(autouse=True)
def _working_directory(project, monkeypatch):
    monkeypatch.chdir(project)


def parse_rows(output):
    return list(csv.DictReader(io.StringIO(output)))


def save_images(directory, pixels, dtype=np.uint8):
    for index, image in enumerate(pixels):
        Image.fromarray(np.rint(image).astype(dtype)).save(directory / f"{index:02}.png")


def test_a_new_process_gives_the_scored_predictions():
    files = [f"images/test/{name}/{index}.png" for name in CLASSES for index in range(8)]
    command = [sys.executable, "-m", "lightloom", "predict", "run", *files]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    rows = parse_rows(output.decode())
    labels = [CLASSES.index(row["label"].removeprefix("'")) for row in rows]
    run = load_run("run")
    test = load_dataset("images").test
    assert [row["file"] for row in rows] == files
    assert labels == run.model.predict(test.images).tolist()
    assert np.mean(labels == test.labels) == run.record.accuracy == 22 / 24
    expected = run.model(torch.from_numpy(test.images)).softmax(1).amax(1).tolist()
    assert [float(row["confidence"]) for row in rows] == pytest.approx(expected, abs=1e-4)


def test_directories_are_searched_recursively(run_command, project, monkeypatch):
    files = [f"images/test/{name}/{index}.png" for name in CLASSES for index in range(8)]
    first = "images/train/-1/0.png"
    expected = run_command("predict", "run", first, *files).out
    assert run_command("predict", "run", first, "images/test").out == expected
    monkeypatch.setenv("HOME", str(project))
    assert len(parse_rows(run_command("predict", "~/run", f"~/{first}", "~/images/test").out)) == 25


def test_the_confidence_of_an_svm_is_lower_for_its_errors(run_command, tmp_path):
    dataset = load_dataset()
    save_run(train(find_method("kernel-svm").plan("paper", "linear"), dataset), tmp_path / "svm")
    (tmp_path / "scans").mkdir()
    save_images(tmp_path / "scans", 255 * dataset.test.images[:100])
    rows = parse_rows(run_command("predict", tmp_path / "svm", tmp_path / "scans").out)
    is_correct = np.array([int(row["label"]) for row in rows]) == dataset.test.labels[:100]
    confidences = np.array([float(row["confidence"]) for row in rows])
    assert 0 < confidences.min() < confidences.max() <= 1
    assert confidences[~is_correct].mean() < confidences[is_correct].mean()


def test_a_large_colour_photograph_and_its_negative(run_command):
    photograph = Image.open("images/train/-1/0.png").convert("RGB").resize((500, 300))
    photograph.save("photo.jpg")
    ImageOps.invert(photograph).save("negative.jpg")
    out, _ = run_command("predict", "run", *["photo.jpg"] * 3, "--no-confidence")
    assert out.splitlines() == ["file,label", *["photo.jpg,-1"] * 3]
    out, _ = run_command("predict", "run", "negative.jpg", "--invert", "--no-confidence")
    assert out.splitlines()[1:] == ["negative.jpg,-1"]


SCANS = {
    "dark on white": (lambda x: 255 - 255 * x, np.uint8, ["--invert"]),
    "dark on grey": (lambda x: 190 - 150 * x, np.uint8, ["--invert", "--auto-contrast"]),
    "faint on white": (lambda x: 255 - 100 * x, np.uint8, ["--invert", "--auto-contrast"]),
    "light on nearly black": (lambda x: 20 + 235 * x, np.uint8, ["--auto-contrast"]),
    "light on grey": (lambda x: 60 + 195 * x, np.uint8, ["--auto-contrast"]),
    "dim": (lambda x: 120 * x, np.uint8, ["--pixel-max", "120"]),
    "12 bits": (lambda x: 4095 * x, np.uint16, ["--pixel-max", "4095"]),
}


@pytest.mark.parametrize("kind", SCANS)
def test_another_polarity_or_range_is_refused_until_corrected(
    kind, digits, tmp_path, run_command, get_error
):
    transform, dtype, options = SCANS[kind]
    images, expected = digits
    save_images(tmp_path, transform(images), dtype)
    for path in (tmp_path, tmp_path / "00.png"):
        error = get_error("predict", "digits", path)
        assert all(option in error for option in options if option.startswith("--"))
        assert ("--invert" in error) == ("--invert" in options)
    rows = parse_rows(run_command("predict", "digits", tmp_path, *options).out)
    assert [row["label"] for row in rows] == expected.tolist()
    assert len(parse_rows(run_command("predict", "digits", tmp_path, "--no-pixel-check").out)) == 50


def test_a_wrong_invert_and_a_single_negative_are_named(digits, tmp_path, run_command, get_error):
    pixels = 255 * digits[0]
    pixels[3] = 0  # A blank image is no mismatch.
    save_images(tmp_path, pixels)
    assert len(parse_rows(run_command("predict", "digits", tmp_path).out)) == 50
    assert "omit --invert" in get_error("predict", "digits", tmp_path, "--invert")
    pixels[7] = 255 - pixels[7]
    save_images(tmp_path, pixels)
    assert "07.png: " in get_error("predict", "digits", tmp_path)


def test_an_older_run_is_checked_against_its_data(digits, tmp_path, run_command, get_error):
    directory = Path(shutil.copytree("digits", tmp_path / "older"))
    result = json.loads((directory / "result.json").read_text())
    del result["pixel_statistics"], result["load_arguments"]
    (directory / "result.json").write_text(json.dumps(result))
    save_images(tmp_path, 255 - 255 * digits[0][:1])
    assert "add --invert" in get_error("predict", directory, tmp_path / "00.png")
    (tmp_path / "noise").mkdir()
    save_images(tmp_path / "noise", np.random.default_rng(0).integers(0, 256, (5, 28, 28)))
    assert len(parse_rows(run_command("predict", directory, tmp_path / "noise").out)) == 5
    assert "--no-pixel-check" in get_error("predict", "digits", tmp_path / "noise")
    result["data"]["source"] = "deleted.csv"
    (directory / "result.json").write_text(json.dumps(result))
    assert len(parse_rows(run_command("predict", directory, tmp_path / "00.png").out)) == 1


def test_transparent_pixels_get_the_background_of_training(digits, tmp_path, run_command):
    images, expected = digits
    directory = Path(shutil.copytree("digits", tmp_path / "run"))
    result = json.loads((directory / "result.json").read_text())
    result["load_arguments"]["background"] = "black"
    (directory / "result.json").write_text(json.dumps(result))
    for ink, options in ((255, []), (0, ["--invert"])):
        scans = tmp_path / str(ink)
        scans.mkdir()
        save_images(scans, np.stack([np.full_like(images, ink), 255 * images], axis=-1))
        rows = parse_rows(run_command("predict", directory, scans, *options).out)
        assert [row["label"] for row in rows] == expected.tolist()


def test_users_text_stays_text(run_command):
    names = ["@a.png", 'b,"\x1b\n.png']
    for name, label in zip(names, CLASSES[1:], strict=True):
        shutil.copy(f"images/train/{label}/0.png", name)
    assert run_command("predict", "run", *names, "--no-confidence").out.splitlines()[1:] == [
        """ "'@a.png","'=SUM(A1)" """.strip(),
        r'"b,""\x1b\n.png","cat; 野生"',
    ]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run", "images/test/-1/0.png", "absent.png"], "absent.png: No such file"),
        (["run", "run/result.json"], "result.json: not an image"),
        (["run", "run"], "safetensors: not an image"),
        (["images", "images/test/-1/0.png"], "no finished run"),
        (["run"], "Missing argument"),
    ],
)
def test_bad_input_gives_one_line_and_no_rows(get_error, arguments, cause):
    assert cause in get_error("predict", *arguments)
