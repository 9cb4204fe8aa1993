"""The matrix product states, the optimiser and the baselines of `quantum-train`."""

import pytest
import torch

from lightloom.challenge import Task, find_method
from lightloom.challenge._models.mps import BinaryMPS, DigitMPS
from lightloom.challenge.quantum_train import PAPER, AlternatingLearner, QuantumTrain


@pytest.mark.parametrize("output_count", [2, 11, 32, 33])
def test_binary_mps_is_the_product_of_its_sites(output_count):
    mps = BinaryMPS(output_count, 3).double()
    inputs = torch.rand(output_count, dtype=torch.float64)
    for parameter in mps.parameters():
        torch.nn.init.normal_(parameter)
    site_count = len(mps.cores)
    expected = []
    for index in range(output_count):
        values = [2 * int(bit) - 1 for bit in f"{index:0{site_count - 1}b}"] + [inputs[index]]
        matrices = [
            mps.biases[int(site >= site_count // 2)] + value * first + (1 - value) * second
            for site, (value, (first, second)) in enumerate(zip(values, mps.cores, strict=True))
        ]
        matrices.insert(site_count // 2, mps.centre)
        expected.append(torch.linalg.multi_dot(matrices)[0, 0])
    torch.testing.assert_close(mps(inputs), torch.stack(expected))


def test_digit_mps_is_the_product_of_one_matrix_for_each_digit():
    mps = DigitMPS(60, 3, 3)
    inputs = torch.rand(60)
    first, middle, last = (core / (0.2 * len(core) ** 0.5) for core in mps.cores)
    for index in range(60):
        last_matrix = last.view(3, 4, 2)[:, index % 4]
        offset, gain = (first[:, index // 16] @ middle[:, index // 4 % 4] @ last_matrix)[0]
        torch.testing.assert_close(mps(inputs)[index], offset + gain * (inputs[index] - 1) / 2)


def test_cobyla_lowers_the_loss_by_the_angles_alone():
    settings = PAPER.changed(bond=2, evaluations=194)
    model = QuantumTrain(Task((28, 28), 3), settings)
    images = torch.rand(6, 28, 28)
    labels = torch.arange(6) % 3
    torch.nn.init.normal_(model.mps.cores, std=0.02)
    initial_cores = model.mps.cores.clone()
    learner = AlternatingLearner(model, settings)
    initial_loss = learner.loss(images, labels)
    learner.optimize_angles(images, labels)
    assert learner.loss(images, labels) < initial_loss
    assert torch.equal(model.mps.cores, initial_cores)


def test_cnn_may_have_more_weights_than_the_circuits_have_outcomes():
    assert QuantumTrain(Task((28, 28), 200))(torch.rand(2, 28, 28)).shape == (2, 200)


def test_pruning_keeps_the_published_count_and_the_largest_filters():
    plan = find_method("quantum-train").plan("paper", "pruned")
    model = plan.trained.build(Task((28, 28), 10), plan.settings)

    def compute_largest_norms():
        filters = model.unflatten_weights(model.compute_weights())[0]
        return filters.flatten(1).norm(dim=1).topk(4).values

    expected = compute_largest_norms()
    model.prune()
    assert model.count_parameters() == model.compute_weights().count_nonzero() == 3370
    torch.testing.assert_close(compute_largest_norms(), expected)
