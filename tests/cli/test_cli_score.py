"""`lightloom score`."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

LABELS = np.arange(150) % 3
# Class k is slightly brighter in row k, so some test images are misclassified. White is 120.
IMAGES = np.random.default_rng(0).integers(0, 100, (150, 4, 4), dtype=np.uint8)
IMAGES[np.arange(150), LABELS] += 20
TRAIN = ["train", "qnn", "--control", "mlp", "--epochs", "20", "--out", "run"]


@pytest.fixture(autouse=True)
def _working_directory_with_data(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    np.savez("rows.npz", images=IMAGES, labels=LABELS)


@pytest.fixture
def expected_start(run_command):
    """Train a run, and return the start of the line that scoring it must print."""
    run_command(*TRAIN, "--data", "rows.npz", "--pixel-max", "120")
    return f"qnn-mlp: {read_result()['accuracy']:.2%} of 30 test images"


def read_result():
    return json.loads(Path("run/result.json").read_text())


def remove_provenance():
    """Leave the run as 0.3.0 stored it."""
    added = ("excluded_test_indices", "load_arguments", "pixel_statistics")
    result = {key: value for key, value in read_result().items() if key not in added}
    Path("run/result.json").write_text(json.dumps(result))
    Path("run/fingerprints.safetensors").unlink()


def test_a_run_is_scored_again_on_its_own_classes_and_split(run_command, get_error):
    run_command("train", "qnn", "--data", "rows.npz", "--classes", "2, 0", "--out", "run")
    record = read_result()
    assert (record["data"]["class_names"], record["data"]["test_images"]) == (["0", "2"], 20)
    expected = f"qnn: {record['accuracy']:.2%} of 20 test images"
    noise = ["--noise", "transmittance=.5", "--noise", "g2-distinguishable=False"]
    assert run_command("score", "run", *noise).out.startswith(expected)
    assert run_command("score", "run", "--data", "rows.npz").out.startswith(expected)
    remove_provenance()
    assert run_command("score", "run", "--data", "rows.npz").out.startswith(expected)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--noise", "transmitance=0.5"], "known noise parameters: brightness"),
        (["--noise", "transmittance=2"], "transmittance must be"),
        (["--noise", "transmittance"], "takes name=value"),
        (["--noise", "g2=0", "--noise", "g2=0.1"], "given twice"),
        (["--data", "four.npz"], "no class '3'"),
    ],
)
def test_bad_input_gives_one_line(options, cause, expected_start, get_error):
    np.savez("four.npz", images=IMAGES, labels=np.arange(150) % 4)
    assert cause in get_error("score", "run", *options)


def test_changed_data_are_refused_or_scored_without_the_training_images(
    expected_start, run_command, get_error
):
    np.savez("rows.npz", images=IMAGES[::-1], labels=LABELS[::-1])
    error = get_error("score", "run")
    assert "is not as it was in training" in error
    assert "--data" not in error
    out, _ = run_command("score", "run", "--data", "rows.npz")
    assert out.startswith(expected_start)
    assert "Not scored: 120 images" in out
    remove_provenance()
    error = get_error("score", "run", "--data", "rows.npz", "--pixel-max", "120")
    assert "does not record which images it was trained on" in error


def test_a_converted_copy_is_recognised_or_refused(expected_start, run_command, get_error):
    assert load_file("run/fingerprints.safetensors").keys() == {"hashes"}
    np.savez("converted.npz", images=IMAGES[::-1] * 0.99 + 0.3, labels=LABELS[::-1])
    assert "Not scored: 120 images" in run_command("score", "run", "--data", "converted.npz").out
    os.remove("rows.npz")
    assert "converted copy" in get_error("score", "run", "--data", "converted.npz")


def test_the_data_are_found_from_any_directory(expected_start, run_command, get_error, monkeypatch):
    monkeypatch.chdir("..")
    monkeypatch.setenv("HOME", os.getcwd())
    assert run_command("score", "~/project/run").out.startswith(expected_start)
    out, _ = run_command("score", "project/run", "--data", "~/project/rows.npz")
    assert out.startswith(expected_start)
    shutil.move("project", "moved")
    assert run_command("score", "moved/run").out.startswith(expected_start)
    os.remove("moved/rows.npz")
    assert "rows.npz, are missing" in get_error("score", "moved/run")


def test_an_older_run_needs_its_pixel_max(expected_start, run_command, get_error, monkeypatch):
    remove_provenance()
    monkeypatch.chdir("..")
    for options in ([], ["--data", "project/rows.npz"]):
        assert "--pixel-max" in get_error("score", "project/run", *options)
        out, _ = run_command("score", "project/run", *options, "--pixel-max", "120")
        assert out.startswith(expected_start)


def save_class_directories(name, images):
    for index, (image, label) in enumerate(zip(images, LABELS, strict=True)):
        Path(name, str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"{name}/{label}/{index}.png")


def test_data_in_another_format_and_range(expected_start, run_command, get_error):
    full_range = np.rint(IMAGES * (255 / 120)).astype(np.uint8)
    save_class_directories("bright", full_range)
    np.savez("bright.npz", images=full_range, labels=LABELS)
    for source in ("bright", "bright.npz"):
        assert "of 30 test images" in run_command("score", "run", "--data", source).out

    save_class_directories("dim", IMAGES)
    np.savez("unit.npz", images=IMAGES / 120, labels=LABELS)
    for source in ("dim", "unit.npz"):
        assert "--pixel-max" in get_error("score", "run", "--data", source)
    assert "of 30 test" in run_command("score", "run", "--data", "dim", "--no-pixel-check").out
    out, _ = run_command("score", "run", "--data", "unit.npz", "--pixel-max", "1")
    assert out.startswith(expected_start)


@pytest.mark.skipif(sys.platform != "linux", reason="needs file names that are not UTF-8")
def test_a_path_that_is_not_unicode(run_command):
    path = os.fsdecode(b"caf\xe9.npz")
    os.rename("rows.npz", path)
    run_command(*TRAIN, "--data", path)
    assert "of 30 test images" in run_command("score", "run").out


def test_accepted_shots_are_printed_and_none_is_an_error(run_command, get_error):
    settings = ["--set", "modes=4", "--set", "photons=2", "--epochs", "1"]
    run_command("train", "qnn", "--data", "rows.npz", *settings, "--out", "run")
    assert "shots" not in run_command("score", "run").out
    out, _ = run_command("score", "run", "--noise", "transmittance=0.5", "--shots", "400")
    shots_pattern = r"Accepted shots.*: ([\d.]+) on average, at least (\d+)"
    mean, minimum = re.search(shots_pattern, out).groups()
    assert int(minimum) < float(mean) == pytest.approx(400 * 0.5**2, rel=0.1)
    error = get_error("score", "run", "--noise", "transmittance=0.01", "--shots", "100")
    assert "no accepted shot" in error
    assert "success probability is 0.0001" in error


def test_loss_does_not_make_distinguishable_photons_identical(run_command):
    settings = ["--set", "modes=4", "--set", "photons=2", "--set", "distinguishable=true"]
    run_command("train", "qnn", "--data", "rows.npz", "--epochs", "10", "--out", "run", *settings)
    expected = run_command("score", "run").out
    assert run_command("score", "run", "--noise", "transmittance=0.5").out == expected
    assert run_command("score", "run", "--noise", "indistinguishability=1").out != expected
