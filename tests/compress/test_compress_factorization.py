"""Gains, factors and rank allocation, each against an independent formula."""

import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from lightloom._devices import CPU
from lightloom.compress import PRESETS, Pool
from lightloom.compress._factorization import budget
from lightloom.compress._factorization.budget import count_removed_parameters
from lightloom.compress._factorization.factors import (
    balance_factors,
    compute_spectrum,
    factorize_matrix,
    fit_ridge_regression,
)
from lightloom.compress._factorization.gains import (
    GatedProjection,
    cache_gains,
    compute_gains,
    create_gain,
    get_photonic_layer,
)
from lightloom.compress._model.structure import MatrixSpec


def sample_doubles(*shape):
    return torch.randn(shape, dtype=torch.float64)


def create_seeded_gain(kind):
    pool = Pool.simulated() if kind == "pool" else None
    settings = PRESETS["tuned"].changed(gain=kind)
    return create_gain(5, settings, pool, torch.Generator().manual_seed(1))


def list_mlp_matrices(hidden_size, intermediate_size, layer_count=32):
    shapes = {
        "gate": (intermediate_size, hidden_size),
        "up": (intermediate_size, hidden_size),
        "down": (hidden_size, intermediate_size),
    }
    return [
        MatrixSpec(f"{layer}.{role}", layer, role, *shape)
        for layer in range(layer_count)
        for role, shape in shapes.items()
    ]


def apply_clements_mesh(amplitudes, angles):
    for column in range(16):
        for mode in range(column % 2, 15, 2):
            phase = np.exp(1j * next(angles))
            theta = next(angles)
            cell = [[phase * np.cos(theta), -np.sin(theta)], [phase * np.sin(theta), np.cos(theta)]]
            amplitudes[mode : mode + 2] = cell @ amplitudes[mode : mode + 2]


def test_circuit_is_two_clements_meshes_around_phases():
    phases = sample_doubles(496)
    angles = iter(phases.tolist())
    amplitudes = np.full(16, 0.25, complex)
    apply_clements_mesh(amplitudes, angles)
    amplitudes *= np.exp(1j * np.array([next(angles) for _ in range(16)]))
    apply_clements_mesh(amplitudes, angles)
    layer = get_photonic_layer(CPU)
    assert layer(phases).numpy() == pytest.approx(abs(amplitudes) ** 2, abs=1e-10)
    assert torch.autograd.gradcheck(layer, phases.requires_grad_(), fast_mode=True)


@pytest.mark.parametrize(
    ("kind", "parameter_count"), [("photonic", 5 * 16 + 496), ("free", 5), ("frozen", 5 * 16)]
)
def test_gain_starts_at_the_photonic_value(kind, parameter_count):
    photonic = create_seeded_gain("photonic")
    expected = 1 + 0.5 * (photonic.mixing @ get_photonic_layer(CPU)(photonic.phases)).tanh()
    gain = create_seeded_gain(kind)
    assert_close(compute_gains([gain])[0], expected)
    assert sum(parameter.numel() for parameter in gain.parameters()) == parameter_count


@pytest.mark.parametrize("kind", ["photonic", "pool", "free", "frozen", "none"])
def test_folding_is_exact_and_cached_gains_keep_their_gradients(kind):
    gain = create_seeded_gain(kind)
    projection = GatedProjection(
        torch.randn(7, 5), torch.randn(5, 6), torch.rand(6), torch.randn(7), gain
    )
    x = torch.randn(4, 6)
    assert_close(projection.fold_gain()(x), projection(x))
    assert_close(projection(torch.zeros(6)), projection.bias)
    expected = torch.autograd.grad(projection(x).square().sum(), list(projection.parameters()))
    with cache_gains([projection]):
        for half in x.chunk(2):
            projection(half).square().sum().backward()
    for parameter, gradient in zip(projection.parameters(), expected, strict=True):
        assert gradient.any()
        assert_close(parameter.grad, gradient, atol=1e-4, rtol=1e-4)


def sample_weighting(size, is_diagonal):
    """Return a random weighting and its lower Cholesky factor."""
    samples = sample_doubles(40, size)
    moment = samples.T @ samples
    if is_diagonal:
        return moment.diag(), moment.diag().sqrt().diag()
    return moment, torch.linalg.cholesky(moment)


@pytest.mark.parametrize("shape", [(9, 6), (6, 9)])
@pytest.mark.parametrize("is_diagonal", [False, True])
@pytest.mark.parametrize("weights_outputs", [False, True])
def test_factors_are_the_truncated_svd_of_the_whitened_matrix(shape, is_diagonal, weights_outputs):
    weight = sample_doubles(*shape)
    input_weighting, right = sample_weighting(shape[1], is_diagonal)
    output_weighting, left = sample_weighting(shape[0], is_diagonal)
    if not weights_outputs:
        output_weighting = None
        left = torch.eye(shape[0]).double()
    u, values, vt = torch.linalg.svd(left.T @ weight @ right, full_matrices=False)
    expected = left.T.inverse() @ u[:, :3] * values[:3] @ vt[:3] @ right.inverse()
    factors = factorize_matrix(weight, 3, input_weighting, output_weighting)
    expand, reduce = balance_factors(*factors)
    assert_close(expand @ reduce, expected)
    assert_close(compute_spectrum(weight, input_weighting, output_weighting), values**2)


def test_plain_svd_splits_the_singular_values_evenly():
    weight = sample_doubles(9, 6)
    expand, reduce = balance_factors(*factorize_matrix(weight, 3, torch.ones(6).double()))
    for gram in (expand.T @ expand, reduce @ reduce.T):
        assert_close(gram, torch.linalg.svdvals(weight)[:3].diag())


def test_singular_input_moment():
    weight = sample_doubles(9, 6)
    x = sample_doubles(2, 6)
    expand, reduce = factorize_matrix(weight, 3, x.T @ x)
    assert_close(expand @ reduce @ x.T, weight @ x.T)


def test_ridge_interpolates_between_least_squares_and_the_prior():
    prior = sample_doubles(3, 5)
    x = sample_doubles(50, 5)
    targets = sample_doubles(50, 3)
    least_squares = torch.linalg.lstsq(x, targets).solution.T
    assert_close(fit_ridge_regression(prior, x.T @ x, targets.T @ x, 1e-12), least_squares)
    assert_close(fit_ridge_regression(prior, x.T @ x, targets.T @ x, 1e12), prior)


@pytest.mark.parametrize(
    ("sizes", "count_before", "remove", "layers", "rank", "count_after"),
    [
        ((2560, 9216), 4_205_751_296, 0.2004, (8, 23), 384, 3_362_696_192),
        ((4096, 11008), 6_738_415_616, 0.2006, (8, 23), 840, 5_386_145_792),
        ((4096, 11008), 6_738_415_616, 0.399, (4, 27), 384, 4_048_818_176),
        ((576, 1536, 30), 134_515_008, 0.2, (7, 22), 115, 107_592_000),
    ],
)
def test_paper_ranks_and_sizes(sizes, count_before, remove, layers, rank, count_after):
    all_matrices = list_mlp_matrices(*sizes)
    matrices = budget.select_matrices(all_matrices, PRESETS["paper"], remove, count_before)
    ranks = budget.allocate_paper_ranks(matrices, math.ceil(remove * count_before))
    assert (matrices[0].layer, matrices[-1].layer) == layers
    assert list(ranks.values()) == [rank, rank, 2 * rank] * (layers[1] - layers[0] + 1)
    assert count_before - count_removed_parameters(ranks) == count_after


@given(st.integers(0, 10**6), st.floats(0.01, 0.65))
def test_every_rule_meets_the_target_with_ranks_that_shrink_their_matrix(seed, fraction):
    generator = np.random.default_rng(seed)
    matrices = list_mlp_matrices(12, 30, 3)
    target = int(fraction * sum(matrix.parameter_count for matrix in matrices))
    uniform_ranks = budget.allocate_uniform_ranks(matrices, target)
    errors = {matrix: 10 ** generator.uniform(-2, 30) for matrix in matrices}
    importances = dict(enumerate(generator.random(3)))
    swift_ranks = budget.allocate_swift_ranks(
        uniform_ranks, errors, importances, generator.random()
    )
    assert count_removed_parameters(swift_ranks) == count_removed_parameters(uniform_ranks)
    spectra = {matrix: np.sort(generator.random(12) ** 4)[::-1] for matrix in matrices}
    losses = {matrix: generator.random(9).tolist() for matrix in matrices}
    for ranks in (
        swift_ranks,
        budget.allocate_paper_ranks(matrices, target),
        budget.allocate_sensitivity_ranks(spectra, target),
        budget.allocate_threshold_ranks(losses, target),
    ):
        assert count_removed_parameters(ranks) >= target
        for matrix, rank in ranks.items():
            assert 0 < rank * matrix.parameters_per_rank < matrix.parameter_count


def test_sensitivity_ranks_have_the_least_error_for_their_size():
    scales = dict(zip(list_mlp_matrices(8, 20, 1), (1, 5, 90), strict=True))
    spectra = {matrix: scale * 0.5 ** np.arange(8) for matrix, scale in scales.items()}

    def compute_error(ranks):
        return sum(spectra[matrix][rank:].sum() for matrix, rank in ranks.items())

    actual = budget.allocate_sensitivity_ranks(spectra, 180)
    allocations = [
        {matrix: rank for matrix, rank in zip(spectra, ranks, strict=True) if rank}
        for ranks in itertools.product([None, 1, 2, 3, 4, 5], repeat=3)
    ]
    assert compute_error(actual) == min(
        compute_error(ranks)
        for ranks in allocations
        if count_removed_parameters(ranks) >= count_removed_parameters(actual)
    )


def test_swift_ranks_match_a_worked_example():
    first, second = (matrix for matrix in list_mlp_matrices(100, 100, 2) if matrix.role == "up")
    # Scores 1 and 2 give 10 + 20/3 and 10 + 40/3, and the remainder goes to the higher score.
    ranks = budget.allocate_swift_ranks(
        {first: 20, second: 20}, {first: 5, second: 1}, {0: 0.1, 1: 0.3}, 1.0
    )
    assert ranks == {first: 16, second: 24}
