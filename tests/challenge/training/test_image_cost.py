"""The FLOPs and circuit evaluations that a run reports."""

import pytest
import torch
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import lightloom as ll
from lightloom.backends.operation_counter import OperationCounter
from lightloom.challenge import Classifier, Task, find_method, train
from lightloom.challenge._training.costs import measure_image_cost


def build_and_measure(name, control=None):
    plan = find_method(name).plan("paper", control)
    model = plan.trained.build(Task((28, 28), 10), plan.settings).eval()
    return model, measure_image_cost(model, torch.rand(28, 28))


@pytest.mark.parametrize(
    ("name", "control"), [("annotator", "cnn"), ("glase", "resnet"), ("hybrid-features", "mlp")]
)
def test_classical_flops_match_pytorchs_count(name, control):
    model, cost = build_and_measure(name, control)
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        model(torch.rand(1, 28, 28))
    assert cost.classical_flops == counter.get_total_flops()
    assert (cost.simulation_flops, cost.circuit_evaluations) == (0, 0)


def test_the_simulation_is_counted_separately():
    _, cost = build_and_measure("qnn")
    assert cost.classical_flops == 2 * (784 * 10 + 2002 * 10)
    # Ten phases and a 10×10 matrix on five columns; then 1,001 states gain a photon in each mode.
    assert cost.simulation_flops == 2 * 4 * (5 * (10 + 100) + 1001 * 10)


@pytest.mark.parametrize(
    ("name", "count"),
    [("qnn", 1), ("qconv", 169), ("pqk-conv", 26**2 + 22**2), ("quantum-train", 0), ("ssl", 0)],
)
def test_circuit_evaluations_for_each_image(name, count):
    assert build_and_measure(name)[1].circuit_evaluations == count


@pytest.mark.parametrize(("name", "expected"), [("hybrid-features", 3 * 150), ("annotator", 150)])
def test_training_counts_each_epoch_but_no_test_image(stripes, name, expected):
    plan = find_method(name).plan("paper").changed(epochs=3)
    assert train(plan, stripes).record.train_evaluations == expected


def test_the_evaluations_of_a_gradient_estimator_are_counted():
    layer = ll.PhotonicLayer(
        ll.Circuit(3).mesh().encode().mesh(), [1, 0, 1], gradient=ll.SPSA(directions=4)
    )
    with OperationCounter() as counter:
        layer(torch.rand(5, 3))[:, 0].sum().backward()
    assert counter.evaluations == 5 * (1 + 2 * 4)


def test_only_train_images_are_trained_on(stripes):
    plan = find_method("hybrid-features").plan("paper").changed(epochs=1, train_images=40)
    assert train(plan, stripes).record.train_evaluations == 40


class FunctionClassifier(Classifier):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def classify(self, features):
        return self.function(features)


MATRIX = torch.ones(6, 5)
# Each takes images shaped (count, 4, 6).
PRODUCTS = {
    "einsum": lambda x: torch.einsum("bij,jk->bik", x, MATRIX),
    "einsum list": lambda x: torch.einsum("bij, jk -> bk", [x, MATRIX]),
    "einsum implicit": lambda x: torch.einsum("...j,jk", x, MATRIX),
    "einsum batched": lambda x: torch.einsum("...ij,...kj->...ik", x, x),
    "einsum chain": lambda x: torch.einsum("bij,jk,blk->bil", x, MATRIX, x[:, :3, :5]),
    "einsum elementwise": lambda x: torch.einsum("bij,bij->bij", x, x),
    "addmm": lambda x: torch.addmm(MATRIX[0], x[:, 0], MATRIX),
    "addmm keywords": lambda x: torch.addmm(MATRIX[0], mat1=x[:, 0], mat2=MATRIX),
    "baddbmm": lambda x: torch.zeros(4, 4).baddbmm(x, x.mT),
    "linear keywords": lambda x: functional.linear(x, weight=MATRIX.T),
    "tensordot": lambda x: torch.tensordot(x, MATRIX, dims=1),
    "conv_transpose2d": lambda x: functional.conv_transpose2d(x[:, None], torch.ones(1, 2, 3, 3)),
    "attention": lambda x: functional.scaled_dot_product_attention(x, x[:, :3], x[:, :3, :2]),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_other_products_match_pytorchs_count(name):
    model = FunctionClassifier(PRODUCTS[name])
    totals = []
    for count in (8, 9):
        with FlopCounterMode(display=False) as counter:
            model(torch.rand(count, 4, 6))
        totals.append(counter.get_total_flops())
    assert measure_image_cost(model, torch.rand(4, 6)).classical_flops == totals[1] - totals[0]
