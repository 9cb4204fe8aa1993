"""Pools and their files."""

import json
import math

import numpy as np
import pytest
import torch

from lightloom.compress import Pool, RunError
from lightloom.data import DataError


def build_pool_arrays():
    """Build three patterns: the vacuum, a frequent one, and one with too few events."""
    phases = np.linspace(0, 2 * np.pi, 20, endpoint=False)
    counts = [5000 + 0 * phases, 2000 + 1000 * np.cos(2 * phases + 1), 2 + np.sin(phases)]
    return {
        "counts": np.stack(counts, 1)[None],
        "shots": np.full((1, 20), 10**4),
        "phases": phases[None],
        "patterns": np.array([[0, 0, 0, 0], [1, 0, 2, 0], [1, 1, 0, 0]]),
        "meta": json.dumps({"version": 1, "device": "bench", "source": "measured"}),
    }


def test_frequent_click_patterns_become_standardised_curves(tmp_path):
    np.savez(tmp_path / "pool.npz", **build_pool_arrays())
    pool = Pool.load(tmp_path / "pool.npz")
    assert pool.measured
    values = pool.build_curves()(torch.tensor([0.3]))
    assert values.tolist() == pytest.approx([math.sqrt(2) * math.cos(1.6)], abs=1e-6)


def test_simulated_pool_round_trip(tmp_path):
    path = tmp_path / "simulated.npz"
    Pool.simulated().save(path)
    with pytest.raises(RunError, match="overwrite=True"):
        Pool.simulated(1).save(path)
    pool = Pool.load(path)
    assert not pool.measured
    assert np.array_equal(pool.counts, Pool.simulated().counts)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"counts": np.zeros((1, 20, 3))}, "no pattern"),
        ({"counts": np.array([{}])}, "pickle"),
        ({"shots": np.ones((1, 20))}, "between 0 and its shots"),
        ({"shots": np.ones(20)}, "needs counts"),
        ({"phases": np.arange(20)[None] * 18}, "radians"),
        ({"phases": np.zeros((1, 20))}, "different phases"),
        ({"meta": '{"version": 2}'}, "version 1"),
        ({"meta": "{}"}, "missing"),
    ],
)
def test_invalid_pool_is_refused(tmp_path, change, cause):
    np.savez(tmp_path / "pool.npz", **build_pool_arrays() | change)
    with pytest.raises(DataError, match=cause):
        Pool.load(tmp_path / "pool.npz")
