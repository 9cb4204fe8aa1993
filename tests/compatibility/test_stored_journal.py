"""A journal written by 0.3.0 gives the same values and pays for nothing again."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
from oracles import assert_close

import lightloom as ll

DIRECTORY = Path(__file__).parent / "fixtures" / "journal"
SCRIPT = runpy.run_path(str(DIRECTORY / "write_journal.py"))
STORED = json.loads((DIRECTORY / "expected.json").read_text())


class ReplayHandler(SCRIPT["Handler"]):
    """Serves only the result of the pending job."""

    def __init__(self, case):
        super().__init__(case, STORED["pending_results"])

    def create_job(self, request):
        pytest.fail("a stored row was submitted again")


@pytest.fixture
def journal(tmp_path):
    return shutil.copy(DIRECTORY / "jobs.sqlite", tmp_path)


def open_computer(journal):
    communication_layer = SCRIPT["RPCBasedCommunicationLayer"](ReplayHandler("ideal"))
    remote = SCRIPT["pcvl"].RemoteComputer(communication_layer)
    return ll.PercevalComputer(remote, budget=0, journal=journal)


@pytest.mark.parametrize("case", SCRIPT["LAYER_OPTIONS"])
def test_stored_rows_replay_without_a_new_job(journal, case):
    actual = SCRIPT["measure_case"](case, ReplayHandler(case), journal, budget=0)
    values, success_probabilities, accepted_shots = STORED["expected"][case]
    assert_close(actual[0], values, 1e-6)
    assert_close(actual[1], success_probabilities, 1e-6)
    assert actual[2] == accepted_shots
    assert open_computer(journal).spent == STORED["spent"]
