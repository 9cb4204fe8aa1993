import dataclasses
import errno
import json
import math
import os
import re
from functools import reduce
from operator import getitem
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import circuits

import lightloom as ll
from lightloom.optics import serialization

STORED_PATH = Path(__file__).with_name("circuit_v1.json")


def build_stored_circuit():
    empty = ll.Circuit(3)
    shared = ll.Weight(0.25)
    circuit = empty.bs(0, shared, "ry").ps(1, ll.Feature(1, 2)).ps(2, 0.1).permute([1, 2, 0])
    circuit = circuit.block([[0, 1j], [1, 0]], 1).input_block(2) >> empty.ps(0, shared).inverse()
    return circuit.measure([2], {1: empty.ps(0, ll.Weight())}, empty.inject(2), record=True)


def describe_circuit(circuit):
    """Every field of every gate, bit for bit, with each weight replaced by its index."""

    def describe_value(value):
        if isinstance(value, ll.Weight):
            return "weight", circuit.weights.index(value), value.initial
        if dataclasses.is_dataclass(value):
            return type(value), [describe_value(field) for field in vars(value).values()]
        if isinstance(value, tuple):
            return [describe_value(part) for part in value]
        return value.tobytes() if isinstance(value, np.ndarray) else repr(value)

    return circuit.modes, circuit.features, circuit.input_blocks, describe_value(circuit.gates)


def edit_stored_json(path, value):
    document = json.loads(STORED_PATH.read_bytes())
    reduce(getitem, path[:-1], document)[path[-1]] = value
    return json.dumps(document)


def list_json_paths(value):
    if not isinstance(value, dict | list):
        return []
    paths = []
    for key, child in value.items() if isinstance(value, dict) else enumerate(value):
        paths += [(key,), *((key, *path) for path in list_json_paths(child))]
    return paths


def test_version_1_is_read_and_written_as_stored():
    assert describe_circuit(ll.Circuit.load(STORED_PATH)) == describe_circuit(
        build_stored_circuit()
    )
    assert build_stored_circuit().to_json() == STORED_PATH.read_text()


@given(circuits(4))
def test_round_trips_are_exact(part):
    linear = part.input_block(1).input_block().then(part, share_inputs=True).inverse()
    circuit = linear.measure(
        [1, 0], {(0, 2): part.pool([0, 1])}, part.measure([0], {3: part.inverse()}), record=True
    )
    assert describe_circuit(ll.Circuit.from_json(circuit.to_json())) == describe_circuit(circuit)


def test_an_empty_circuit_round_trips():
    assert describe_circuit(ll.Circuit.from_json(ll.Circuit(7).to_json())) == describe_circuit(
        ll.Circuit(7)
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_encodings_and_line_endings_load(tmp_path, encoding):
    (tmp_path / "c.json").write_text(STORED_PATH.read_text(), encoding, newline="\r\n")
    assert describe_circuit(ll.Circuit.load(tmp_path / "c.json")) == describe_circuit(
        build_stored_circuit()
    )


def test_saving_overwrites_only_when_asked(tmp_path):
    path = tmp_path / "c.json"
    ll.Circuit(2).save(path)
    with pytest.raises(FileExistsError, match=r"c\.json exists.*overwrite=True"):
        ll.Circuit(3).save(path)
    assert ll.Circuit.load(path).modes == 2
    ll.Circuit(4).save(str(path), overwrite=True)
    assert ll.Circuit.load(str(path)).modes == 4
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("step", ["fsync", "replace"])
def test_a_failed_write_changes_nothing(tmp_path, monkeypatch, step):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    ll.Circuit(2).save(tmp_path / "old.json")
    monkeypatch.setattr(os, step, raise_disk_full)
    for name, overwrite in [("new.json", False), ("old.json", True)]:
        with pytest.raises(OSError, match=f"No space.*{name}"):
            ll.Circuit(3).save(tmp_path / name, overwrite)
    assert os.listdir(tmp_path) == ["old.json"]
    assert ll.Circuit.load(tmp_path / "old.json").modes == 2


def test_invalid_path_arguments(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"missing.c\.json"):
        ll.Circuit(2).save(tmp_path / "missing" / "c.json")
    with pytest.raises(TypeError, match="path must be"):
        ll.Circuit.load(3)
    with pytest.raises(TypeError, match="text must be"):
        ll.Circuit.from_json(STORED_PATH)


BLOCK = {"gate": "input_block", "mode": 0, "size": 3, "index": 0, "adjoint": False}


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (["version"], 2, "version must be 1, the only one this Lightloom reads, got 2"),
        (["format"], "other", '"format": "lightloom.circuit"'),
        (["modes"], 10**9, "modes must be between 1 and"),
        (["modes"], True, "modes: Input should be a valid integer, got True"),
        (["colour"], "red", "colour: Extra inputs"),
        (
            ["weights"],
            [0.1],
            "gates[7] (measure): then[0].gates[0] (ps): weight must number one of the 1",
        ),
        (["weights"], [0.1, 0.2, 0.3], "weights[2] is used by no gate"),
        (["weights", 0], math.inf, "weights[0]: Input should be a finite number"),
        (["gates", 0], 5, "gates[0]: a gate must be a JSON object"),
        (["gates", 0], {"gate": "ps", "mode": 0}, "gates[0] (ps): angle: Field required"),
        (["gates", 0], {"mode": 0}, 'gates[0]: a gate must have the key "gate"'),
        (["gates", 2, "joined"], True, "gates[2] is joined"),
        (
            ["gates", 7, "then", 0, "gates", 0, "angle", "weight"],
            "1",
            "gates[7] (measure): then[0].gates[0] (ps): angle.weight: Input should be a valid int",
        ),
        (["gates", 0, "gate"], "laser", "gates[0]: gate must be one of"),
        (
            ["gates", 0, "mode"],
            2,
            "gates[0] (bs): mode (the first of the gate's 2) must be between 0 and 1, got 2",
        ),
        (["gates", 0, "convention"], "rz", "gates[0] (bs): convention must be one of"),
        (["gates", 0, "angle", "weight"], -1, "gates[0] (bs): weight must number"),
        (["gates", 0, "loss"], 0.1, "gates[0] (bs): loss: Extra inputs"),
        (["gates", 2, "angle"], math.nan, "gates[2] (ps): angle: Input should be a finite number"),
        (["gates", 2, "angle"], "0.1", "gates[2] (ps): angle: Input should be a valid number"),
        (
            ["gates", 1, "angle", "feature"],
            -1,
            "gates[1] (ps): angle.feature: Input should be greater",
        ),
        (["gates", 3, "order"], [0, 0, 1], "gates[3] (permute): order must hold"),
        (["gates", 4, "matrix", 0, 0, 0], 0.5, "gates[4] (block): matrix must be unitary"),
        (["gates", 4, "matrix", 0], [[1, 0]], "gates[4] (block): matrix must be square"),
        (["gates", 5, "index"], 1, "gates[5] (input_block): index must be between 0 and 0"),
        (["gates", 6], BLOCK, "gates[6] (input_block): size must be 2"),
        (
            ["gates", 7, "otherwise", 0],
            BLOCK,
            "gates[7] (measure): otherwise must hold no input block",
        ),
        (
            ["gates", 7, "otherwise", 0, "photons"],
            0,
            "otherwise[0] (inject): photons must be at least 1",
        ),
        (
            ["gates", 7, "then"],
            [{"counts": [1], "gates": []}] * 2,
            "then[1] repeats the counts [1]",
        ),
    ],
)
def test_errors_name_the_file_and_the_gate(tmp_path, path, value, message):
    (tmp_path / "bad.json").write_text(edit_stored_json(path, value))
    with pytest.raises(ValueError, match=rf"bad\.json: .*{re.escape(message)}"):
        ll.Circuit.load(tmp_path / "bad.json")


@given(
    st.sampled_from([None, True, -1, 0, 2, 0.5, 1e308, 10**400, math.nan, "", "ps", [], [[]], {}])
)
def test_any_single_edit_is_refused_or_gives_a_valid_circuit(value):
    for path in list_json_paths(json.loads(STORED_PATH.read_bytes())):
        try:
            circuit = ll.Circuit.from_json(edit_stored_json(path, value))
        except ValueError as error:
            error_message = str(error)
        else:
            error_message = None
            assert describe_circuit(ll.Circuit.from_json(circuit.to_json())) == describe_circuit(
                circuit
            )
        assert error_message is None or error_message.startswith("text: ")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not valid JSON"),
        (b"\x89PNG\r\n", "not valid JSON"),
        ('{"modes": 2, "modes": 3}', "'modes' comes 2 times"),
        ("[]", "must be a JSON object"),
        pytest.param("[" * 200_000, "nested too deeply", id="brackets"),
    ],
)
def test_invalid_json_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        ll.Circuit.from_json(text)


def test_reading_and_writing_have_the_same_nesting_limit():
    empty = ll.Circuit(3)
    circuit = empty
    for _ in range(32):
        circuit = empty.measure([0], otherwise=circuit)
    assert ll.Circuit.from_json(circuit.to_json()).gates == circuit.gates
    with pytest.raises(ValueError, match="nested 32 deep"):
        empty.measure([0], otherwise=circuit).to_json()
    with pytest.raises(ValueError, match="nested 32 deep"):
        ll.Circuit.from_json(
            edit_stored_json(["gates", 7, "otherwise"], json.loads(circuit.to_json())["gates"])
        )


def test_reading_and_writing_have_the_same_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(serialization, "MAX_BYTES", 500)
    with pytest.raises(ValueError, match=r"circuit_v1\.json is too large"):
        ll.Circuit.load(STORED_PATH)
    with pytest.raises(ValueError, match="may have 500"):
        build_stored_circuit().save(tmp_path / "c.json")
    assert not os.listdir(tmp_path)


def test_nesting_beyond_the_schema_recursion_limit_is_refused():
    gates = []
    for _ in range(300):
        gates = [{"gate": "measure", "modes": [0], "then": [], "otherwise": gates, "record": False}]
    with pytest.raises(ValueError, match="nested 32 deep"):
        ll.Circuit.from_json(edit_stored_json(["gates"], gates))


def test_paths_expand_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    ll.Circuit(2).save("~/c.json")
    assert os.listdir(tmp_path) == ["c.json"]
    assert ll.Circuit.load(Path("~/c.json")).modes == 2


def test_saving_writes_through_a_symbolic_link(tmp_path):
    link = tmp_path / "link.json"
    link.symlink_to(tmp_path / "target.json")
    ll.Circuit(2).save(link)
    assert link.is_symlink()
    assert ll.Circuit.load(tmp_path / "target.json").modes == 2
