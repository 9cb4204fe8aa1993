"""The study and its command."""

import csv
import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import balanced_accuracy_score
from sklearn.svm import SVC

from lightloom.cli import main
from lightloom.data import DataError, Dataset, LabelledImages, load_dataset
from lightloom.images._tasks import BinaryTask, sample_task
from lightloom.images.study import run_study

NAMES = ["<b>$\\frac$", "=1+1", "猫"]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def build_noisy_dataset(train, test):
    """Return noise images, with the given counts per class and a slightly darker class 0."""
    generator = np.random.default_rng(0)

    def build_split(counts):
        labels = np.repeat(np.arange(len(counts)), counts)
        images = 0.8 * generator.random((len(labels), 4, 4)) + 0.1 * (labels > 0)[:, None, None]
        return LabelledImages(images.astype(np.float32), labels)

    return Dataset(
        "noise", build_split(train), build_split(test), tuple(map(str, range(len(train))))
    )


def test_the_command_without_qiskit_on_text_labels_an_odd_size_and_a_blank_image(
    capsys, monkeypatch
):
    monkeypatch.setitem(sys.modules, "qiskit", None)
    labels = np.repeat(np.arange(3), 5)
    images = np.random.default_rng(0).integers(0, 30, (15, 9, 5))
    images[np.arange(15), 4 * labels] = 255
    images[-1] = 0
    np.savez("shapes.npz", images=images, labels=np.array(NAMES)[labels])
    command = ["images", "--data", "shapes.npz", "--out", "study", "--side", "6", "--bond", "5"]
    assert main(command) == 0
    out, err = capsys.readouterr()
    assert "report.html" in out
    assert "Scoring" in err

    record = json.loads(Path("study/result.json").read_text())
    assert (record["format_version"], record["blank_images"]) == (1, 1)
    assert [pair["classes"] for pair in record["pairs"]] == [NAMES[:2], NAMES[::2]]
    kernels = {name: scores for name, scores in record["kernels"].items() if name != "NEQR"}
    assert {scores["fixed"]["pairs"][0] for scores in kernels.values()} == {1}
    assert record["bonds"]["5"] == record["kernels"]["TNR"]["fixed"]
    assert record["representations"]["FRQI"]["qubits"] == 7
    rows = list(csv.DictReader(Path("study/accuracy.csv").read_text("utf-8").splitlines()))
    assert (len(rows), rows[0]["against"]) == (16, "'=1+1")
    page = Path("study/report.html").read_text("utf-8")
    assert (page.count("<figure>"), page.count("<table>"), page.count("<b>")) == (3, 3, 0)

    assert main(command) == 1
    assert "already holds a run" in capsys.readouterr().err
    assert json.loads(Path("study/result.json").read_text()) == record


def test_a_test_set_of_one_class_is_refused_in_one_line(capsys):
    images = np.random.default_rng(0).random((5, 3, 3))
    np.savez(
        "one_class.npz", x_train=images[:4], y_train=[0, 0, 1, 1], x_test=images[4:], y_test=[0]
    )
    assert main(["images", "--data", "one_class.npz", "--out", "study"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "the test images are all of one class" in line
    assert not Path("study").exists()


def test_real_digits_score_as_published():
    findings = run_study(load_dataset(), pairs=1).findings
    assert min(scores.fixed.mean for scores in findings.kernels.values()) >= 0.97
    assert findings.bonds[16] == findings.kernels["QPIE"].fixed
    assert findings.representations["NEQR"].retrieval_errors[100_000] == 0


def test_hundreds_of_classes_of_one_image_some_never_tested():
    noisy_dataset = build_noisy_dataset([1] * 300, [0, 1, 0] + [1] * 297)
    findings = run_study(noisy_dataset, side=2, pairs=2).findings
    assert [pair.classes for pair in findings.pairs] == [("1", "3"), ("1", "4")]
    assert findings.kernels["RBF"].penalties == (1, 1)


def test_pairs_are_balanced_seeded_and_keep_test_images_apart():
    dataset = build_noisy_dataset([700, 600, 30], [80, 70, 9])
    task = sample_task(dataset, 0, [1], 4, seed=0)
    assert np.bincount(task.is_positive[:1000]).tolist() == [500, 500]
    assert np.bincount(task.is_positive[1000:]).tolist() == [50, 50]
    test_images = {
        image.tobytes() for image in (255 * dataset.test.images).round().astype(np.uint8)
    }
    assert [image.tobytes() in test_images for image in task.images] == [False] * 1000 + [
        True
    ] * 100
    assert np.array_equal(task.images, sample_task(dataset, 0, [1], 4, seed=0).images)
    assert not np.array_equal(task.images, sample_task(dataset, 0, [1], 4, seed=1).images)
    assert np.bincount(sample_task(dataset, 0, [2], 4, seed=0).is_positive).tolist() == [39, 39]


def test_scores_are_balanced_and_tuning_never_sees_the_test_images():
    task = sample_task(build_noisy_dataset([20, 40, 40], [10, 30, 30]), 0, [1, 2], 4, seed=0)
    rows = task.images.reshape(-1, 16) / 255
    train_rows, test_rows = np.split(rows, [task.train_count])
    train_labels, test_labels = np.split(task.is_positive, [task.train_count])
    gram = rows @ rows.T
    svc = SVC(kernel="linear", class_weight="balanced").fit(train_rows, train_labels)
    expected = balanced_accuracy_score(test_labels, svc.predict(test_rows))
    assert task.compute_accuracy(gram) == pytest.approx(expected)

    masked_gram = gram.copy()
    masked_gram[task.train_count :] = np.nan
    masked_gram[:, task.train_count :] = np.nan
    masked_task = BinaryTask(task.images, train_labels, task.train_count)
    assert masked_task.select_penalty(masked_gram) == task.select_penalty(gram)
    assert task.select_penalty(1000 * gram) == pytest.approx(task.select_penalty(gram) / 1000)


def test_copies_of_training_images_are_not_scored():
    dataset = build_noisy_dataset([10, 10], [4, 4])
    images = np.concatenate([dataset.test.images, dataset.train.images])
    labels = np.concatenate([dataset.test.labels, dataset.train.labels])
    findings = run_study(replace(dataset, test=LabelledImages(images, labels)), side=4).findings
    assert findings == replace(run_study(dataset, side=4).findings, training_copies=20)
    with pytest.raises(DataError, match="20 of the 20 test images are copies of training images"):
        run_study(replace(dataset, test=dataset.train))
