"""Every sampler against exact distributions, or exact moments where none can be enumerated."""

import itertools

import numpy as np
import pytest
import torch
from goodness_of_fit import assert_fits
from oracles import sample_unitary
from scipy.stats import binom

import lightloom as ll
from lightloom.backends.annihilation import detect_photons
from lightloom.backends.cpu.probe import compute_probe_error
from lightloom.backends.cpu.sampling.random import unrank_states
from lightloom.backends.cpu.sampling.sampler import CpuCliffordSampler
from lightloom.fock.sampling import (
    SamplerKind,
    sample_categorical,
    sample_columns,
    select_sampler,
    should_enumerate,
)

SPLITTER = ll.Circuit(2).bs(0).unitary()


def assert_fits_state(samples, unitary, state):
    assert_fits(samples, ll.fock_states(len(state), sum(state)), ll.probabilities(unitary, state))


def sample_by_clifford(unitary, state, shots, tiled, dtype=torch.float32):
    counts = torch.empty(shots, len(state), dtype=torch.int64)
    input_counts = np.tile(state, (1, shots, 1))
    CpuCliffordSampler(unitary.numpy()[None], input_counts, counts, key=7).fill(
        np.arange(shots), sum(state), dtype, tiled
    )
    return counts


def sample_by_enumeration(unitary, state, shots):
    assert should_enumerate(len(ll.fock_states(len(state), sum(state))), sum(state), shots)
    return ll.sample(unitary, state, shots)


SAMPLERS = {
    "enumeration": sample_by_enumeration,
    "Clifford, tiled by shots": lambda *arguments: sample_by_clifford(*arguments, tiled=True),
    "Clifford, vectorised over terms": lambda *arguments: sample_by_clifford(
        *arguments, tiled=False
    ),
    "annihilation": lambda unitary, state, shots: detect_photons(
        unitary.numpy()[None], np.zeros(shots, int), state, 7
    ),
}


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize(
    "state", [[0, 1, 0], [1, 1, 1, 1], [2, 0, 1, 0, 1], [0, 4, 0], [3, 2, 2], [1] + [0] * 17 + [1]]
)
def test_shots_fit_the_exact_distribution(sampler, state):
    unitary = sample_unitary(len(state))
    assert_fits_state(SAMPLERS[sampler](unitary, state, 30_001), unitary, state)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_suppressed_outcomes_are_never_drawn(sampler):
    fourier = torch.fft.fft(torch.eye(4, dtype=torch.complex128), norm="ortho")
    for unitary, state in [
        (SPLITTER, [1, 1]),
        (SPLITTER, [3, 3]),
        (fourier, [1] * 4),
        (fourier @ fourier, [1, 2, 0, 0]),
    ]:
        assert_fits_state(SAMPLERS[sampler](unitary, state, 20_000), unitary, state)


def test_the_check_rejects_wrong_samples():
    unitary = sample_unitary(5)
    state = [1, 1, 1, 0, 0]
    distinguishable = sum(ll.sample(unitary, np.eye(5, dtype=int)[mode], 5000) for mode in range(3))
    with pytest.raises(AssertionError, match="chi-square"):
        assert_fits_state(distinguishable, unitary, state)
    for impossible_outcome in ([1, 1], [1, 0]):
        with pytest.raises(AssertionError, match="impossible"):
            assert_fits_state(
                torch.cat([ll.sample(SPLITTER, [1, 1], 999), torch.tensor([impossible_outcome])]),
                SPLITTER,
                [1, 1],
            )


@pytest.mark.parametrize(
    ("state", "shots"), [([1, 0] * 7, 500), ([1] * 18, 3), ([3, 1, 2] * 3 + [0] * 9, 20)]
)
def test_layouts_and_precisions_give_the_same_shots(state, shots):
    unitary = sample_unitary(len(state))
    expected = sample_by_clifford(unitary, state, shots, tiled=True)
    for dtype in (torch.float32, torch.float64):
        actual = sample_by_clifford(unitary, state, shots, False, dtype)
        assert (actual != expected).any(1).sum() <= shots // 500


@pytest.mark.parametrize(
    ("state", "shots"),
    [
        ([1] * 6 + [0] * 194, 20_000),
        ([1, 0] * 12, 10_000),
        ([1, 0] * 16, 4000),
        ([1] * 19, 1000),
        ([2, 1, 3, 0] * 3, 1500),
        ([30, 0, 25] + [0] * 9, 1000),
        ([0, 100] + [0] * 28, 1000),
    ],
)
def test_large_sizes_have_the_exact_means_and_correlations(state, shots):
    unitary = sample_unitary(len(state))
    photons = torch.tensor(state).double()
    samples = ll.sample(unitary, state, shots).double()
    intensities = unitary.abs().square()
    assert (samples.sum(1) == sum(state)).all()
    means = intensities @ photons
    exchange = ((unitary * photons) @ unitary.mH).abs().square()
    # ⟨nᵢ(nⱼ − δᵢⱼ)⟩
    pairs = means.outer(means) + exchange - (intensities * photons * (photons + 1)) @ intensities.T

    # Binning the modes makes every statistic frequent enough to be normally distributed.
    bins = torch.eye(8).double()[torch.arange(len(state)) % 8]
    binned = samples @ bins
    products = binned[:, :, None] * binned[:, None] - binned.diag_embed()
    collisions = (samples * (samples - 1)).sum(1)
    for values, expected in [
        (samples, means),
        (products, bins.T @ pairs @ bins),
        (collisions, pairs.trace()),
    ]:
        assert ((values.mean(0) - expected).abs() < 4.5 * values.std(0) / shots**0.5).all()


@pytest.mark.parametrize(
    ("state", "shots"), [([180, 0], 5000), ([90, 90], 5000), ([9, 8], 1), ([14, 12], 20)]
)
def test_many_photons_on_a_splitter(state, shots):
    copies = SPLITTER.expand(5000 // shots, 2, 2)
    assert_fits_state(ll.sample(copies, state, shots).flatten(0, 1), SPLITTER, state)


def test_more_photons_than_can_be_enumerated():
    counts = np.arange(1201)
    assert_fits(
        ll.sample(SPLITTER, [1200, 0], 500)[:, :1], counts[:, None], binom.pmf(counts, 1200, 0.5)
    )
    assert_fits_state(
        sample_columns(SPLITTER[None], torch.tensor([40, 40]), 2000, None)[0], SPLITTER, [40, 40]
    )


def test_wide_circuits_do_not_underflow():
    columns = torch.linalg.qr(torch.randn(1, 20_000, 20, dtype=torch.complex64))[0]
    for photons in (14, 20):
        samples = sample_columns(columns[..., :photons], torch.tensor(1), 8, None)[0]
        assert (samples.sum(1) == photons).all()
        assert samples.sum(0).max() <= 3


@pytest.mark.parametrize("shots", [1, 20_000])
def test_each_matrix_of_a_batch_has_its_own_shots(shots):
    unitaries = torch.stack([sample_unitary(4, seed) for seed in range(3)])
    state = [1, 0, 2, 0]
    batch = unitaries.to(torch.complex64).requires_grad_().conj().expand(20_000 // shots, 3, 4, 4)
    samples = ll.sample(batch, state, shots)
    assert (samples.shape, samples.dtype) == ((20_000 // shots, 3, shots, 4), torch.int64)
    for index, unitary in enumerate(unitaries):
        assert_fits_state(samples[:, index].flatten(0, 1), unitary.conj(), state)


def test_photon_numbers_may_vary_from_shot_to_shot():
    unitaries = torch.stack([sample_unitary(4, seed) for seed in range(2)])
    input_states = torch.tensor(
        [[0, 0, 0], [0, 1, 0], [1, 1, 0], [0, 0, 2], [2, 1, 1], [5, 5, 5], [0, 35, 1]]
    )
    chosen = torch.randint(len(input_states), (2, 12_000))
    samples = sample_columns(unitaries[..., :3], input_states[chosen], 12_000, None)
    for index, (state_index, state) in itertools.product(
        range(2), enumerate(input_states.tolist())
    ):
        assert_fits_state(
            samples[index, chosen[index] == state_index], unitaries[index], [*state, 0]
        )


@pytest.mark.parametrize("shape", [(), (60,), (9, 60), (2, 1, 60), (2, 9, 1), (2, 9, 60)])
def test_photons_broadcast_and_only_their_total_is_limited(shape):
    photons = (torch.rand(shape) < (0.1 if shape[-1:] == (60,) else 0)).int()
    samples = sample_columns(
        torch.eye(60, dtype=torch.complex64).expand(2, 60, 60), photons, 9, None
    )
    assert torch.equal(samples, photons.long().expand(2, 9, 60))


@pytest.mark.parametrize(
    ("state", "shots"), [([1, 1, 0], 30_000), ([1, 0] * 8, 700), ([1, 0] * 19, 5), ([1] * 15, 40)]
)
def test_a_seed_fixes_the_shots_on_any_number_of_threads(state, shots):
    unitary = sample_unitary(len(state))
    threads = torch.get_num_threads()
    results = []
    before = torch.get_rng_state()
    generator = torch.Generator()
    try:
        for count in (1, 2, 3):
            torch.set_num_threads(count)
            results.append(ll.sample(unitary, state, shots, generator.manual_seed(3)))
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(before, torch.get_rng_state())
    torch.manual_seed(3)
    assert all(map(ll.sample(unitary, state, shots).equal, results))
    assert not torch.equal(ll.sample(unitary, state, shots, generator), results[0])


def test_empty_inputs():
    assert torch.equal(
        ll.sample(sample_unitary(3), [0, 0, 0], 4), torch.zeros(4, 3, dtype=torch.int64)
    )
    assert ll.sample(sample_unitary(3), [1, 1, 0], 0).shape == (0, 3)
    assert ll.sample(sample_unitary(3).expand(2, 0, 3, 3), [1, 1, 0], 5).shape == (2, 0, 5, 3)
    assert ll.sample([[1]], [3], 2).tolist() == [[3], [3]]
    columns = sample_unitary(3)[None]
    no_shots = torch.ones(1, 0, 3, dtype=torch.int64)
    assert sample_columns(columns, no_shots, 0, None).shape == (1, 0, 3)
    no_columns = torch.ones(0, dtype=torch.int64)
    assert sample_columns(columns[..., :0], no_columns, 2, None).tolist() == [[[0] * 3] * 2]
    assert sample_categorical(torch.ones(2, 3), 0, None).shape == (2, 0)


@pytest.mark.parametrize("value", [float("nan"), float("inf"), 0.0, 0.5])
def test_a_matrix_that_is_not_unitary_is_refused(value):
    matrices = sample_unitary(4).repeat(2, 1, 1)
    matrices[1, 2, 3] = value
    with pytest.raises(ValueError, match="U must be unitary"):
        ll.sample(matrices, [1, 0, 0, 0], 1)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_the_probe_error_of_strided_matrices(dtype):
    matrices = torch.randn(3, 10, 5, dtype=dtype)[:, ::2].mT
    probe = torch.randn(5, dtype=dtype)
    expected = (matrices.mH @ matrices @ probe - probe).abs().max().item()
    assert compute_probe_error(matrices, probe) == pytest.approx(expected, rel=1e-5)


def test_gathering_the_occupied_columns_does_not_change_the_shots(monkeypatch):
    arguments = sample_unitary(12), [0, 2, 0, 1, 1, 0, 0, 1, 0, 0, 1, 0], 10
    expected = ll.sample(*arguments, torch.Generator().manual_seed(3))
    monkeypatch.setattr("lightloom.fock.sampling._MAX_UNGATHERED_WORK", 0)
    assert torch.equal(ll.sample(*arguments, torch.Generator().manual_seed(3)), expected)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match=r"state must have at most 32 photons.*got 33 in 33 modes"):
        ll.sample(sample_unitary(33), [1] * 33, 1)
    with pytest.raises(ValueError, match="shots must be at least 0"):
        ll.sample(SPLITTER, [1, 1], -1)
    with pytest.raises(TypeError, match="generator must be"):
        ll.sample(SPLITTER, [1, 1], 1, 42)
    with pytest.raises(MemoryError, match="shots of 2 modes"):
        ll.sample(SPLITTER, [1, 1], 10**14)
    for photons in ([1, -1], [1, 1, 1]):
        with pytest.raises(ValueError, match="photons must"):
            sample_columns(SPLITTER[None], torch.tensor(photons), 1, None)
    for weights in ([0.0, 0.0], [2.0, -1.0], [1.0, float("nan")], [1.0, float("inf")], []):
        with pytest.raises(ValueError, match="probabilities must be"):
            sample_categorical(torch.tensor([weights]), 1, None)


@pytest.mark.parametrize("scale", [5e-324, 1.0, 1e300])
def test_categorical_samples_follow_weights_of_any_scale(scale):
    weights = torch.tensor([[0, 3, 0, 0, 1, 2, 0], [5, 0, 1, 1, 0, 0, 9]]).double()
    for indices, row in zip(
        sample_categorical(weights * scale, 20_000, None), weights, strict=True
    ):
        assert_fits(indices[:, None], torch.arange(7)[:, None], row / row.sum())


def test_categorical_samples_reach_past_the_integers_of_float32():
    weights = torch.zeros(1, 2**24 + 4)
    indices = torch.tensor([1, 2**24 + 1, 2**24 + 2])
    weights[0, indices] = 1
    assert_fits(sample_categorical(weights, 3000, None).T, indices[:, None], [1 / 3] * 3)


@pytest.mark.parametrize(("modes", "photons"), [(1, 3), (2, 40), (7, 4), (30, 2)])
def test_unranking_matches_enumeration(modes, photons):
    states = ll.fock_states(modes, photons)
    assert torch.equal(unrank_states(torch.arange(len(states)), modes, photons), states)


def test_outcomes_are_enumerated_only_for_enough_shots():
    assert should_enumerate(12_376, 6, 100_000)
    assert not should_enumerate(12_376, 6, 10)
    assert not should_enumerate(10**400, 500, 10**9)
    assert should_enumerate(181, 180, 1)


@pytest.mark.parametrize(
    ("state", "shots", "outcome_count", "expected"),
    [
        ([1] * 6, 100_000, 12_376, SamplerKind.ENUMERATION),
        ([1] * 6, 100_000, None, SamplerKind.CLIFFORD),
        ([1] * 32, 1, None, SamplerKind.CLIFFORD),
        ([2] * 12, 1, None, SamplerKind.CLIFFORD),
        ([14, 12], 1, None, SamplerKind.ANNIHILATION),
        ([1200, 0], 1, 1201, SamplerKind.ANNIHILATION),
    ],
)
def test_sampler_selection(state, shots, outcome_count, expected):
    assert select_sampler(state, shots, outcome_count) is expected
