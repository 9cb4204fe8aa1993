"""Saving and loading runs."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from lightloom.challenge import RunError, find_method, load_run, run_folder, save_run, score, train

MLP = find_method("qnn").plan(control="mlp").changed(epochs=1)


@pytest.fixture
def run_directory(stripes, tmp_path):
    save_run(train(MLP, stripes), tmp_path)
    return tmp_path


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_the_directory_holds_strict_json_and_weights(run_directory):
    assert read_files(run_directory).keys() == {
        "result.json",
        "weights.safetensors",
        "fingerprints.safetensors",
    }
    result = json.loads((run_directory / "result.json").read_text(), parse_constant=pytest.fail)
    assert result["format_version"] == 1
    assert 0 <= result["accuracy"] <= 1
    assert result["parameters"] == 20 * 27 + 27 + 27 * 3 + 3
    assert result["train_seconds"] == result["history"][-1]["train_seconds"]
    assert (result["method"], result["control"], result["settings"]["epochs"]) == ("qnn", "mlp", 1)
    assert result["data"]["class_names"] == ["top", "upper", "lower"]
    assert result["versions"].keys() >= {"python", "lightloom", "torch"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "format version 2, but .* only version 1"),
        ({"accuracy": "high"}, "damaged: accuracy"),
        ({"method": "mine"}, "unknown method 'mine'"),
        ({"control": "bottleneck"}, "does not fit"),
    ],
)
def test_an_invalid_record_is_refused(run_directory, change, message):
    path = run_directory / "result.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(RunError, match=message):
        load_run(run_directory)


@pytest.mark.parametrize("name", ["result.json", "weights.safetensors"])
def test_a_truncated_or_missing_file_is_named(run_directory, name):
    (run_directory / name).write_bytes((run_directory / name).read_bytes()[:50])
    with pytest.raises(RunError, match=name):
        load_run(run_directory)
    (run_directory / name).unlink()
    with pytest.raises(RunError, match=name):
        load_run(run_directory)


def test_a_run_is_replaced_only_on_request(run_directory, stripes):
    before = read_files(run_directory)
    second = train(MLP, stripes, seed=1)
    with pytest.raises(RunError, match=r"already holds a run .* overwrite=True"):
        save_run(second, run_directory)
    assert read_files(run_directory) == before
    save_run(second, run_directory, overwrite=True)
    assert load_run(run_directory).record.seed == 1


def test_a_full_disk_leaves_the_old_run_intact(run_directory, stripes, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    before = read_files(run_directory)
    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(RunError, match="No space left"):
        save_run(train(MLP, stripes, seed=1), run_directory, overwrite=True)
    assert read_files(run_directory) == before


def test_an_interrupted_overwrite_never_pairs_the_old_record_with_new_weights(
    run_directory, stripes, monkeypatch
):
    rename = Path.replace

    def interrupt_before_the_record(source, target):
        if target.name == "result.json":
            raise KeyboardInterrupt
        return rename(source, target)

    monkeypatch.setattr(Path, "replace", interrupt_before_the_record)
    with pytest.raises(KeyboardInterrupt):
        save_run(train(MLP, stripes, seed=1), run_directory, overwrite=True)
    assert read_files(run_directory).keys() == {"weights.safetensors", "fingerprints.safetensors"}


def test_concurrent_runs_get_their_own_directories_and_unused_ones_are_removed(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("time.strftime", lambda _: "now")
    with run_folder("qnn") as first, run_folder("qnn") as second:
        assert (first, second) == (Path("runs/qnn-now"), Path("runs/qnn-now-2"))
        (second / "result.json").touch()
    assert list(Path("runs").iterdir()) == [second]


def test_a_run_stored_by_the_first_release_gives_its_score(stripes):
    run = load_run(Path(__file__).parent / "run_v1")
    assert run.record.predictions is None
    predictions = run.model.predict(stripes.test.images).numpy()
    assert (predictions == stripes.test.labels).mean() == run.record.accuracy == 0.7
    assert score(run, stripes) == 0.7


def test_a_tilde_is_expanded(stripes, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    with run_folder("qnn", "~/run") as directory:
        save_run(train(MLP, stripes, checkpoint_directory="~/run"), "~/run")
    assert directory == load_run("~/run").directory == tmp_path / "home/run"
    assert [path.name for path in tmp_path.iterdir()] == ["home"]


@pytest.mark.parametrize("target", [".", "qnn/seed-0"])
def test_a_run_is_never_saved_into_a_challenge(stripes, tmp_path, target):
    (tmp_path / "challenge.json").write_text('{"data_sha256": ""}')
    with pytest.raises(RunError, match="lightloom challenge"):
        save_run(train(MLP, stripes), tmp_path / target, overwrite=True)
    assert read_files(tmp_path).keys() == {"challenge.json"}


def test_the_fingerprints_of_other_data_are_not_used(run_directory, stripes):
    assert len(load_run(run_directory).fingerprints.hashes) == len(stripes.train)
    stale = (run_directory / "fingerprints.safetensors").read_bytes()
    swapped = replace(stripes, train=stripes.test, test=stripes.train)
    save_run(train(MLP, swapped), run_directory, overwrite=True)
    (run_directory / "fingerprints.safetensors").write_bytes(stale)
    assert load_run(run_directory).fingerprints is None
