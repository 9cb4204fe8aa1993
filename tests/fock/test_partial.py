"""`partial_measurement` on batches, against each branch computed by itself."""

import pytest
import torch

import lightloom as ll


@pytest.mark.parametrize("batch_shape", [(), (0,), (3,), (2, 3)])
def test_branches_of_mixed_sizes_match_masked_vectors(batch_shape):
    generator = torch.Generator().manual_seed(0)
    states = ll.fock_states(5, 3)[torch.randperm(35, generator=generator)[:29]]
    vectors = torch.randn(*batch_shape, 29, dtype=torch.complex128, generator=generator).conj()
    branches = ll.partial_measurement(vectors, states, [3, 0])
    results = {tuple(counts) for counts in states[:, [3, 0]].tolist()}
    assert [branch.counts for branch in branches] == sorted(results, reverse=True)
    for branch in branches:
        mask = (states[:, [3, 0]] == torch.tensor(branch.counts)).all(1)
        norms = torch.linalg.vector_norm(vectors[..., mask], dim=-1)
        torch.testing.assert_close(branch.probability, norms**2)
        torch.testing.assert_close(branch.amplitudes, vectors[..., mask] / norms[..., None])
        assert branch.amplitudes.is_contiguous()
        assert torch.equal(branch.states, states[mask][:, [1, 2, 4]])


def test_branches_are_differentiable():
    def measure_first_mode(vectors):
        branches = ll.partial_measurement(vectors, ll.fock_states(3, 2), [0])
        return tuple(tensor for branch in branches for tensor in branch[1:3])

    vectors = torch.randn(2, 6, dtype=torch.complex128, requires_grad=True)
    assert torch.autograd.gradcheck(measure_first_mode, vectors, check_forward_ad=True)


def test_an_impossible_branch_is_uniform_and_has_finite_gradients():
    vectors = torch.tensor([1.0, 0, 0], requires_grad=True)
    _, branch = ll.partial_measurement(vectors, ll.fock_states(3, 1), [0])
    assert branch.probability == 0
    torch.testing.assert_close(branch.amplitudes, torch.full((2,), 0.5**0.5 + 0j))
    (branch.probability + branch.amplitudes.real.sum()).backward()
    assert vectors.grad.tolist() == [0, 0, 0]
