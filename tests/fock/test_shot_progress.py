"""The progress of sampling: what the samplers report, and what the display shows."""

import subprocess
import sys
import threading

import pytest
import torch
from oracles import sample_unitary

import lightloom as ll
from lightloom.backends import progress
from lightloom.backends.cpu.sampling import sampler

STATES = {
    "enumeration": ([1, 1, 0], 50_000),
    "tiles": ([1] * 10, 300),
    "whole shots": ([1] * 15, 20),
    "shared shots": ([1] * 19, 2),
    "annihilation": ([20, 10, 0] + [0] * 9, 3),
    "one input mode": ([40] + [0] * 11, 3),
}


@pytest.fixture
def trackers(monkeypatch):
    """The `ShotProgress` of each call."""
    created = []

    def create_tracker(tracker_class=progress.ShotProgress):
        created.append(tracker_class())
        return created[-1]

    monkeypatch.setattr(progress, "ShotProgress", create_tracker)
    return created


@pytest.mark.parametrize(("state", "shots"), STATES.values(), ids=STATES)
def test_every_sampler_reports_its_shots_and_draws_the_same_ones(state, shots, trackers, capsys):
    unitaries = sample_unitary(len(state)).expand(2, -1, -1)
    expected = ll.sample(unitaries, state, shots, torch.Generator().manual_seed(1))
    assert capsys.readouterr().err == ""
    actual = ll.sample(unitaries, state, shots, torch.Generator().manual_seed(1), progress=True)
    assert torch.equal(actual, expected)
    assert trackers[0].get_completed_shots() == pytest.approx(2 * shots, rel=1e-4)
    output = capsys.readouterr()
    assert output.out == ""
    assert f"Sampling {2 * shots:,} shots, percent 100/100" in output.err


@pytest.mark.parametrize(("mode_count", "shots"), [(3, 100_000), (12, 5)])
def test_a_noisy_layer_reports_its_shots(mode_count, shots, trackers):
    noise = ll.Noise(brightness=0.5, indistinguishability=0.9)
    layer = ll.PhotonicLayer(
        ll.Circuit(mode_count).mesh().encode().mesh(), [1] * mode_count, ll.MeanCounts(), noise
    )
    x = torch.rand(3, mode_count)
    torch.manual_seed(1)
    expected, _ = layer.sample(x, shots=shots)
    torch.manual_seed(1)
    actual, _ = layer.sample(x, shots=shots, progress=True)
    assert torch.equal(actual, expected)
    assert trackers[0].get_completed_shots() == pytest.approx(3 * shots)


def test_the_progress_follows_a_running_kernel(trackers, monkeypatch):
    observed = []
    launch_kernel = sampler.launch_kernel

    def launch_and_observe(*arguments):
        before = trackers[0].get_completed_shots()
        launch_kernel(*arguments)
        observed.append(trackers[0].get_completed_shots() - before)

    monkeypatch.setattr(sampler, "launch_kernel", launch_and_observe)
    # Through the identity no photons share a mode, so the last one has the most chunks.
    ll.sample(torch.eye(23), [1] * 23, 1, progress=True)
    assert max(observed) == pytest.approx(0.5, abs=0.05)


def test_an_interrupt_ends_the_display(monkeypatch, capsys):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(sampler, "launch_kernel", interrupt)
    with pytest.raises(KeyboardInterrupt):
        ll.sample(sample_unitary(10), [1] * 10, 3, progress=True)
    assert progress.get_active_progress() is None
    assert "lightloom-progress" not in [thread.name for thread in threading.enumerate()]
    assert "100/100" not in capsys.readouterr().err


def test_zero_shots_complete_the_display(capsys):
    assert ll.sample(torch.eye(2), [1, 1], 0, progress=True).shape == (0, 2)
    assert "100/100" in capsys.readouterr().err


def test_sampling_without_progress_does_not_import_rich():
    script = (
        "import sys, torch, lightloom as ll\n"
        "ll.sample(torch.eye(4), [1] * 4, 2)\n"
        "assert 'rich.progress' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
