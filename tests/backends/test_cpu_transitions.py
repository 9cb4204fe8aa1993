"""The table of `add_photon`, and the output phases that make the last photon's column real."""

import numpy as np
import pytest
import torch
from oracles import assert_close

from lightloom.backends.cpu.runner import CpuSimulationRunner
from lightloom.backends.cpu.simd.kernel import get_lane_count
from lightloom.backends.cpu.slos import runs
from lightloom.backends.fock_index import ABSENT, FockIndex
from lightloom.backends.measurement import SLOSMeasurement
from lightloom.backends.program import Program
from lightloom.backends.reference import ReferenceRunner


def decode_edges(table):
    """Return the (source, mode, target) of every edge, and the first target of each window."""
    entries = table.entries.tolist()
    edges = []
    window_targets = []
    offset = 0
    first_target = 0
    while offset < len(entries):
        if offset in table.window_starts:
            window_targets.append(first_target)
        run = entries[offset : offset + runs.HEADER_SIZE + 2 * entries[offset + runs.FIXED_COUNT]]
        fixed_edges = np.reshape(run[runs.HEADER_SIZE :], (-1, 2))
        for position in range(run[runs.LENGTH]):
            target = first_target + position
            edges += [(source + position, mode, target) for source, mode in fixed_edges]
            if position or not run[runs.SKIPS_FIRST_PIVOT]:
                edges.append((run[runs.PIVOT_SOURCE], run[runs.PIVOT_MODE] + position, target))
        first_target += run[runs.LENGTH]
        offset += len(run)
    return edges, window_targets


@pytest.mark.parametrize("keep_probability", [1.0, 0.8])
@pytest.mark.parametrize("collision_free", [False, True])
@pytest.mark.parametrize(("mode_count", "photon_count"), [(1, 3), (2, 70), (9, 4), (70, 1), (3, 0)])
def test_runs_hold_every_edge_once(mode_count, photon_count, collision_free, keep_probability):
    level = FockIndex(mode_count, collision_free).build_levels(photon_count)[-1]
    is_kept = np.random.default_rng(0).random(level.child_indices.shape) < keep_probability
    is_edge = is_kept & (level.child_indices != ABSENT)
    children = np.full_like(level.child_indices, ABSENT)
    targets, children[is_edge] = np.unique(level.child_indices[is_edge], return_inverse=True)
    edges, window_targets = decode_edges(runs.build_run_table(children, 1))
    assert sorted(edges) == list(zip(*is_edge.nonzero(), children[is_edge], strict=True))
    assert window_targets == list(range(0, len(targets), runs.WINDOW_STATE_COUNT))


def assert_matches_reference(measurement, columns, dtype, tolerance):
    program = Program.from_input_columns(*columns.shape[1:])
    features = torch.view_as_real(columns).flatten(1).to(dtype)
    weights = torch.empty(0, dtype=dtype)
    reference = ReferenceRunner(program, measurement)
    expected, compute_vjp = torch.func.vjp(reference, features.double(), weights.double())
    runner = CpuSimulationRunner(program, measurement, dtype, get_lane_count(dtype))
    assert_close(runner.forward(features, weights), expected, tolerance * float(expected.max()))
    gradient = torch.randn_like(expected)
    expected_gradient = compute_vjp(gradient)[0]
    actual_gradient = runner.backward(gradient.to(dtype), features, weights)[0]
    assert_close(actual_gradient, expected_gradient, tolerance * float(expected_gradient.max()))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-13), (torch.float32, 1e-5)])
def test_zero_and_subnormal_entries_have_a_phase(dtype, tolerance):
    tiny = torch.finfo(dtype).tiny
    scales = torch.tensor([0, tiny / 1000, tiny, tiny**0.5 / 100, 1e-6], dtype=torch.float64)
    columns = torch.randn(len(scales), 6, 4, dtype=torch.complex128) / 3
    columns[:, :2, -1] *= scales[:, None]
    assert_matches_reference(SLOSMeasurement(6, (1, 1, 1, 1)), columns, dtype, tolerance)


def test_runs_with_more_fixed_edges_than_are_unrolled():
    columns = torch.randn(3, 11, 9, dtype=torch.complex128) / 3
    measurement = SLOSMeasurement(11, (1,) * 9, collision_free=True)
    assert_matches_reference(measurement, columns, torch.float64, 1e-13)
