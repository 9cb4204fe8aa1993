"""The losses of both training stages, each against an independent formula."""

import pytest
import torch
from torch.nn.functional import cross_entropy, kl_div
from torch.testing import assert_close

from lightloom.compress._model.head import OutputHead
from lightloom.compress._training.distillation import compute_distillation_loss, select_candidates
from lightloom.compress._training.mlp import compute_paper_distance


def test_paper_distance_adds_up_over_micro_batches():
    student, teacher = torch.randn(2, 6, 4)
    cosines = (student * teacher).sum(1) / student.norm(dim=1) / teacher.norm(dim=1)
    expected = ((student - teacher).norm() / teacher.norm()) ** 2 + 0.1 * (1 - cosines.mean())
    terms = [
        compute_paper_distance(*micro_batch, teacher.square().sum(), 6)
        for micro_batch in zip(student.split(4), teacher.split(4), strict=True)
    ]
    assert_close(sum(terms), expected)


@pytest.mark.parametrize("soft_cap", [None, 0.7])
def test_stage2_loss_counts_the_true_token_once(soft_cap):
    linear = torch.nn.Linear(5, 12)
    features = torch.randn(30, 5, requires_grad=True)
    teacher_logits = torch.randn(30, 12)
    targets = torch.randint(12, (30,))
    candidates, candidate_logits = select_candidates(teacher_logits, targets, 4)
    head = OutputHead.from_linear(linear, torch.float32, soft_cap)
    cross_entropies, logits = head.score_candidates(features, candidates)
    actual = cross_entropies + compute_distillation_loss(logits, candidate_logits, 2.0)

    student_logits = linear(features)
    if soft_cap is not None:
        student_logits = soft_cap * (student_logits / soft_cap).tanh()
    expected = []
    for student, teacher, target in zip(student_logits, teacher_logits, targets, strict=True):
        union = sorted({*teacher.topk(4).indices.tolist(), int(target)})
        divergence = kl_div(
            (student[union] / 2).log_softmax(0), (teacher[union] / 2).softmax(0), reduction="sum"
        )
        expected.append(cross_entropy(student, target) + 4 * divergence)
    assert_close(actual, torch.stack(expected))
    assert_close(
        torch.autograd.grad(actual.sum(), features), torch.autograd.grad(sum(expected), features)
    )


@pytest.mark.parametrize("soft_cap", [None, 1.5])
def test_sampled_vocabulary_estimates_the_partition_function_without_bias(soft_cap):
    head = OutputHead.from_linear(torch.nn.Linear(5, 3000), torch.float32, soft_cap)
    features = torch.randn(4, 5)
    candidates = torch.randint(3000, (4, 9))
    generator = torch.Generator().manual_seed(0)
    exact_losses, logits = head.score_candidates(features, candidates)
    estimates = [
        head.sample_vocabulary(candidates, 100, generator).score_candidates(features, candidates)
        for _ in range(200)
    ]
    assert_close(estimates[0][1], logits)
    ratios = torch.stack([(losses - exact_losses).exp() for losses, _ in estimates])
    assert ratios.std(0).min() > 0.01
    assert ratios.mean(0).tolist() == pytest.approx([1] * 4, abs=0.02)
