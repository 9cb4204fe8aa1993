"""`lightloom train`."""

import errno
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from lightloom._io import CHECKPOINT
from lightloom.challenge import Learner, run_folder
from lightloom.cli import main

TRAIN = ["train", "qnn", "--control", "mlp", "--epochs", "2", "--data", "pets.csv"]


@pytest.fixture(autouse=True)
def _working_directory_with_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    labels = ("cat", "dog")
    rows = [f'"[{index % 2}, 0.5, {index / 20}, 0]",{labels[index % 2]}' for index in range(20)]
    Path("pets.csv").write_text("\n".join(["image,label", *rows]))


@pytest.fixture
def interrupt_training(monkeypatch, capsys):
    """Run a command with Ctrl-C in its second epoch."""
    run_epoch = Learner.epoch

    def interrupt_second_epoch(self, number, features, labels):
        loss = run_epoch(self, number, features, labels)
        if number == 2:
            raise KeyboardInterrupt
        return loss

    def run(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(Learner, "epoch", interrupt_second_epoch)
            assert main(list(arguments)) == 130
        assert "The same command resumes" in capsys.readouterr().err

    return run


def read_result(directory):
    return json.loads(Path(directory, "result.json").read_text())


def read_weights(directory):
    return Path(directory, "weights.safetensors").read_bytes()


def test_training_the_qnn_on_the_default_data(run_command):
    options = ["--epochs", "1", "--seed", "4", "--preset", "paper", "--out", "a/b"]
    out, err = run_command("train", "qnn", *options)
    record = read_result("a/b")
    assert (record["parameters"], record["seed"]) == (21_084, 4)
    assert record["data"]["test_images"] == 1000
    assert f"{record['accuracy']:.2%} of 1,000 test images" in out
    assert "epoch 1/1" in err
    assert "epoch" not in out
    assert "\x1b" not in out + err


def test_a_log_has_no_line_for_each_epoch_and_names_the_splits(run_command, monkeypatch):
    monkeypatch.setattr("lightloom._progress._LOG_INTERVAL_SECONDS", 3600)
    out, err = run_command(*TRAIN[:4], "--epochs", "9", "--data", "pets.csv", "--set", "keep=best")
    _, _, last_line = err.splitlines()
    assert last_line.startswith("epoch 9/9  training loss")
    assert "test accuracy" in last_line
    assert "best training accuracy" in out


def test_repeated_runs_get_new_directories_and_the_same_weights():
    assert main(TRAIN) == main(TRAIN) == 0
    first, second = Path("runs").iterdir()
    assert read_weights(first) == read_weights(second)


def test_settings_and_data_options_reach_the_run(run_command, tmp_path):
    settings = ["--set", "betas=0.5,0.9", "--set", "keep=last"]
    run_command(*TRAIN, *settings, "--image-size", "1x4", "--pixel-max", "2", "--out", "run")
    record = read_result("run")
    assert (record["settings"]["betas"], record["settings"]["keep"]) == ([0.5, 0.9], "last")
    assert record["data"]["image_shape"] == [1, 4]
    assert record["load_arguments"]["pixel_max"] == 2
    assert record["load_arguments"]["source"] == str(tmp_path.resolve() / "pets.csv")


def test_copies_of_training_images_are_reported(run_command):
    images = np.random.default_rng(0).random((30, 4, 4))
    labels = np.arange(30) % 2
    np.savez(
        "overlap.npz",
        x_train=images[:20],
        y_train=labels[:20],
        x_test=images[14:],
        y_test=labels[14:],
    )
    out, _ = run_command(*TRAIN[:-1], "overlap.npz")
    assert "of 10 test images" in out
    assert "Not scored: 6 more test images" in out


def test_an_existing_run_is_refused_before_training_unless_overwritten(run_command, get_error):
    run_command(*TRAIN, "--out", "run")
    assert "--overwrite" in get_error(*TRAIN, "--out", "run", "--seed", "1")
    assert read_result("run")["seed"] == 0
    run_command(*TRAIN, "--out", "run", "--seed", "1", "--overwrite")
    assert read_result("run")["seed"] == 1


def test_a_directory_in_use_is_refused_before_training(get_error):
    with run_folder("qnn", "run"):
        assert "is running in run" in get_error(*TRAIN, "--out", "run", "--overwrite")


@pytest.mark.parametrize("out", ["all", "all/qnn/seed-0"])
def test_a_challenges_directory_is_refused_even_with_overwrite(get_error, out):
    Path("all").mkdir()
    Path("all/challenge.json").write_text('{"data_sha256": ""}')
    assert "lightloom challenge" in get_error(*TRAIN, "--out", out, "--overwrite")
    assert os.listdir("all") == ["challenge.json"]


@pytest.mark.parametrize("options", [[], ["--out", "runs/mine"]], ids=["default", "--out"])
def test_the_same_command_resumes_after_ctrl_c(options, interrupt_training, run_command):
    interrupt_training(*TRAIN, *options)
    _, err = run_command(*TRAIN, *options)
    (directory,) = Path("runs").iterdir()
    assert f"Resuming from the checkpoint in {directory}, after epoch 1" in err
    assert not (directory / CHECKPOINT).exists()
    run_command(*TRAIN, "--out", "uninterrupted")
    assert read_weights(directory) == read_weights("uninterrupted")


@pytest.mark.parametrize("options", [[], ["--out", "run"]], ids=["default", "--out"])
def test_a_run_inside_its_own_data_resumes(options, interrupt_training, run_command):
    images = np.random.default_rng(0).integers(0, 256, (10, 4, 4), dtype=np.uint8)
    for index, image in enumerate(images):
        Path(str(index % 2)).mkdir(exist_ok=True)
        Image.fromarray(image).save(f"{index % 2}/{index}.png")
    command = [*TRAIN[:-1], ".", *options]
    interrupt_training(*command)
    assert "Resuming" in run_command(*command).err


def test_another_command_does_not_resume(interrupt_training, run_command, get_error):
    interrupt_training(*TRAIN)
    (directory,) = Path("runs").iterdir()
    other = [*TRAIN, "--set", "learning_rate=0.5"]
    assert "Resuming" not in run_command(*other).err
    error = get_error(*other, "--out", directory)
    assert "differs in: setting learning_rate" in error
    assert "--overwrite" in error
    assert "interrupted" in get_error("score", directory)
    assert os.listdir(directory) == [CHECKPOINT]


def test_a_checkpoint_in_use_is_not_resumed(interrupt_training, run_command):
    interrupt_training(*TRAIN)
    (directory,) = Path("runs").iterdir()
    with run_folder("qnn", directory):
        assert "Resuming" not in run_command(*TRAIN).err
    assert CHECKPOINT in os.listdir(directory)


KILL_IN_SECOND_EPOCH = """
import os, signal, sys
from lightloom.challenge import Learner
from lightloom.cli import main

run_epoch = Learner.epoch
def kill_in_second_epoch(self, number, features, labels):
    if number == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    return run_epoch(self, number, features, labels)

Learner.epoch = kill_in_second_epoch
main(sys.argv[1:])
"""


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs SIGKILL")
def test_the_same_command_resumes_after_sigkill(run_command):
    command = [*TRAIN, "--set", "augment=1"]
    killed = subprocess.run([sys.executable, "-c", KILL_IN_SECOND_EPOCH, *command])
    assert killed.returncode == -signal.SIGKILL
    assert "after epoch 1" in run_command(*command).err
    (directory,) = Path("runs").iterdir()
    run_command(*command, "--out", "uninterrupted")
    assert read_weights(directory) == read_weights("uninterrupted")
    assert sorted(os.listdir(directory)) == sorted(os.listdir("uninterrupted"))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["train", "qqn"], "unknown method 'qqn'"),
        (["train", "qnn", "--preset", "best"], "unknown preset 'best'"),
        (["train", "qnn", "--control", "cnn"], "known controls: mlp, bottleneck"),
        (["train", "qnn", "--data", "two\nlines.csv"], r"two\nlines.csv: no such file"),
        (["train", "qnn", "--out", "pets.csv"], "cannot write to pets.csv"),
        (["train", "qnn", "--out", "pets.csv/run"], "cannot write to pets.csv"),
        (["train", "qnn", "--epochs", "-1"], "--epochs"),
        (["train", "qnn", "--seed", "x"], "--seed"),
        (["train", "qnn", "--epoch", "1"], "--epoch"),
        (["train", "qnn", "--set", "epochs"], "name=value"),
        (["train", "qnn", "--set", "rate=1"], "unknown setting 'rate'"),
        (["train", "qnn", "--set", "batch_size=0"], "bad setting batch_size"),
        (["train", "qnn", "--set", "epochs=1", "--epochs", "2"], "given twice"),
        (["train", "qnn", "--image-size", "0x3"], "--image-size"),
        (["train", "qnn", "--pixel-max", "nan"], "--pixel-max"),
        (["train", "qnn", "--background", "grey"], "--background"),
        ([*TRAIN, "--classes", "cat,7"], "no image is labelled '7'"),
        ([*TRAIN, "--classes", "cat"], "at least two classes"),
        (["train", "qnn", "--set", "modes=40", "--set", "photons=20"], "photons"),
        (["train"], "Missing argument"),
        (["trian"], "trian"),
    ],
)
def test_bad_input_gives_one_line_and_leaves_nothing(get_error, arguments, cause):
    assert cause in get_error(*arguments)
    assert not list(Path().glob("runs/*"))


def test_an_svm_with_more_classes_than_images_gives_one_line(get_error):
    images = np.random.default_rng(0).random((2000, 4, 4))
    np.savez("many.npz", images=images, labels=np.arange(2000) % 1000)
    error = get_error(
        "train", "kernel-svm", "--preset", "paper", "--control", "linear", "--data", "many.npz"
    )
    assert "classes" in error


def test_a_read_only_directory_is_refused_before_training(get_error, monkeypatch):
    # Permission bits would not stop the tests where they run as root.
    def raise_read_only(*arguments, **options):
        raise OSError(errno.EROFS, "Read-only file system")

    Path("locked").mkdir()
    monkeypatch.setattr("tempfile.TemporaryFile", raise_read_only)
    assert "cannot write to locked: Read-only" in get_error(*TRAIN, "--out", "locked")


@pytest.mark.parametrize("is_terminal", [False, True])
def test_paths_are_printed_as_text_and_not_as_markup(run_command, monkeypatch, is_terminal):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(is_terminal)))
    Path("pets.csv").rename("[bold]pets.csv")
    out, err = run_command(*TRAIN[:-1], "[bold]pets.csv", "--out", "[red]run")
    assert "[bold]pets.csv" in err
    assert "[red]run" in out


def test_training_does_not_import_the_torch_compiler():
    arguments = ["train", "qnn", "--epochs", "1", "--data", "pets.csv"]
    script = (
        "import sys, lightloom.cli\n"
        f"print(lightloom.cli.main({arguments}), 'torch._dynamo' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.splitlines()[-1] == "0 False"
