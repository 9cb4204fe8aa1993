"""Circuit files written by 0.3.0 load with the same values and are written back byte for byte."""

import json
import runpy
from pathlib import Path

import pytest
from oracles import assert_close

import lightloom as ll

DIRECTORY = Path(__file__).parent / "fixtures" / "circuits"
SCRIPT = runpy.run_path(str(DIRECTORY / "write_circuits.py"))
EXPECTED = json.loads((DIRECTORY / "expected.json").read_bytes())


@pytest.mark.parametrize("name", EXPECTED)
def test_stored_circuit_has_the_same_distribution_and_diagram(name):
    circuit = ll.Circuit.load(DIRECTORY / f"{name}.json")
    assert_close(SCRIPT["compute_probabilities"](circuit), EXPECTED[name]["probabilities"])
    assert circuit.to_text() == EXPECTED[name]["diagram"]


@pytest.mark.parametrize("name", EXPECTED)
def test_loaded_and_rebuilt_circuits_are_saved_byte_for_byte(name, tmp_path):
    stored_path = DIRECTORY / f"{name}.json"
    for circuit in (ll.Circuit.load(stored_path), SCRIPT["build_circuits"]()[name]):
        circuit.save(tmp_path / "copy.json", overwrite=True)
        assert (tmp_path / "copy.json").read_bytes() == stored_path.read_bytes()
