"""Each method against its published description."""

import math
from dataclasses import replace

import pytest
import torch
from challenge.toy_experiments import select_images

import lightloom as ll
from lightloom.challenge import METHODS, Task, find_method, train
from lightloom.challenge.annotator import AnnotatorSettings, PhotonicEmbedding
from lightloom.challenge.dilation import Dilation, DilationSettings
from lightloom.challenge.glase import GLASE, GLASESettings, SurrogateLearner
from lightloom.challenge.kernel_svm import KernelSettings, PhotonicKernel
from lightloom.challenge.pqk_conv import PQKSettings, build_patch_layer
from lightloom.challenge.qcnn import two_photon_network
from lightloom.challenge.qconv import MostProbableOutcome, build_dagonet_circuit
from lightloom.challenge.ssl import compute_info_nce_loss
from lightloom.data import LabelledImages

MNIST_TASK = Task((28, 28), 10)
SHALLOW_BACKBONE = {"backbone": "shallow", "pretraining": "train"}
# For each method: changes that make the run short, and a lower bound on its accuracy.
TUNED_RUNS = {
    "kernel-svm": ({}, 0.8),
    "dilation": ({"side": 8, "uploads": 2, "epochs": 10}, 0.5),
    "qnn": ({"epochs": 10}, 0.7),
    "glase": ({"width": 4, "modes": 6, "epochs": 8, "batch_size": 16}, 0.5),
    "qcnn": ({"side": 6, "epochs": 10}, 0.55),
    "pqk-conv": ({"channels": 8, "hidden": 64, "epochs": 5}, 0.4),
    "qconv": ({"epochs": 4}, 0.75),
    "quantum-train": ({"epochs": 6}, 0.75),
    "annotator": ({"epochs": 5}, 0.75),
    "hybrid-features": ({"epochs": 10}, 0.7),
    "transfer": (SHALLOW_BACKBONE, 0.75),
    "ssl": ({"epochs": 15}, 0.55),
    "graph-permanents": ({"epochs": 15}, 0.17),
    "reference-cnn": ({"epochs": 4}, 0.8),
}


def build_paper_model(name, control=None, **changes):
    plan = find_method(name).plan("paper", control).changed(**changes)
    return plan.trained.build(MNIST_TASK, plan.settings)


@pytest.fixture(scope="module")
def few_digits(digits):
    train_split = select_images(digits.train, slice(None, None, 8))
    return replace(digits, train=train_split, test=select_images(digits.test, slice(None, None, 5)))


@pytest.mark.parametrize(
    ("name", "control", "changes", "count"),
    [
        ("hybrid-features", None, {}, 2122),
        ("hybrid-features", None, {"circuit_only": True}, 112),
        ("hybrid-features", "mlp", {}, 2290),
        ("qconv", None, {}, 48 + 15_220),
        ("qconv", None, {"circuit": "dagonet"}, 96 + 15_220),
        ("qconv", None, {"readout": "likeliest"}, 15_220),
        ("dilation", None, {}, 325 + 260),
        ("dilation", "cnn", {}, 530),
        ("qcnn", None, {}, 926),
        ("qcnn", None, {"side": 4}, 126),
        ("qcnn", "cnn", {}, 3681),
        ("qcnn", "cnn", {"side": 4}, 165),
        ("annotator", None, {}, 21_150),
        ("annotator", "mlp", {}, 8778),
        ("ssl", None, {}, 3208),
        ("ssl", None, {"hidden": 32, "train_projector": True}, 13_096 + 180),
        ("qnn", None, {"encoding": "radians", "repeats": 3}, 21_084 - 784 + 2 * 90),
        ("glase", None, {}, 369_284),
        ("glase", "mlp", {}, 669_706),
        ("quantum-train", None, {}, 3292),
        ("quantum-train", None, {"bond": 1}, 223),
        ("quantum-train", None, {"bond": 7}, 1711),
        ("quantum-train", "cnn", {}, 6690),
        ("quantum-train", "shared", {}, 4770),
        ("transfer", None, {}, 66_430),
        ("transfer", "mlp", {}, 66_954),
        ("graph-permanents", None, {}, 1866),
    ],
)
def test_published_parameter_counts(name, control, changes, count):
    assert build_paper_model(name, control, **changes).count_parameters() == count


@pytest.mark.parametrize(
    ("control", "changes", "millions"),
    [(None, {"model": "a"}, 5.6), (None, {"model": "b"}, 8), (None, {}, 8), ("cnn", {}, 2)],
)
def test_published_sizes_of_pqk_conv(control, changes, millions):
    count = build_paper_model("pqk-conv", control, **changes).count_parameters()
    assert round(count / 1e6, 1) == millions
    assert count <= 8_000_000


@pytest.mark.parametrize(
    "name", ["hybrid-features", "qconv", "dilation", "qcnn", "annotator", "pqk-conv"]
)
def test_every_parameter_gets_a_gradient(name):
    model = build_paper_model(name)
    model(torch.rand(3, 28, 28)).square().sum().backward()
    assert all(parameter.grad.abs().max() > 0 for parameter in model.parameters())


@pytest.mark.parametrize(
    ("name", "changes", "min_accuracy"),
    [
        ("hybrid-features", {}, 0.65),
        ("qconv", {"learning_rate": 0.02, "batch_size": 32}, 0.6),
        (
            "dilation",
            {"side": 8, "uploads": 1, "epochs": 10, "batch_size": 50, "learning_rate": 0.05},
            0.3,
        ),
        ("qcnn", {"side": 6, "epochs": 5, "batch_size": 32}, 0.45),
        ("kernel-svm", {}, 0.6),
        ("annotator", {}, 0.7),
        ("pqk-conv", {"channels": 8, "stride": 3, "hidden": 32, "learning_rate": 0.003}, 0.7),
        (
            "quantum-train",
            {"angles": "exact", "epochs": 4, "batch_size": 32, "learning_rate": 0.003},
            0.5,
        ),
        ("transfer", SHALLOW_BACKBONE, 0.5),
        ("ssl", {"epochs": 2, "standardise": True, "probe_rate": 0.1}, 0.25),
    ],
)
def test_each_method_learns_real_digits(few_digits, name, changes, min_accuracy):
    plan = find_method(name).plan("paper").changed(**changes)
    assert train(plan, few_digits).record.accuracy > min_accuracy


@pytest.mark.parametrize("name", METHODS)
def test_each_tuned_method_learns_real_digits(few_digits, name):
    changes, min_accuracy = TUNED_RUNS[name]
    plan = find_method(name).plan("tuned").changed(**changes)
    assert train(plan, few_digits).record.accuracy > min_accuracy


def test_transfer_does_not_saturate_its_sigmoids(few_digits):
    plan = find_method("transfer").plan("paper").changed(**SHALLOW_BACKBONE, epochs=1)
    model = train(plan, few_digits).model
    features = model.features(torch.from_numpy(few_digits.train.images))
    assert features.norm(dim=1).mean().item() == pytest.approx(1, abs=0.1)
    activations = model.trained[:2](features)
    assert ((activations < 0.01) | (activations > 0.99)).float().mean() < 0.01


def test_dilation_features_are_the_counts_of_the_accepted_outcomes():
    model = Dilation(Task((4, 4), 2), DilationSettings(side=4, renormalise=False))
    mean_counts = model.trained[0]
    images = torch.rand(3, 4, 4)
    unitaries = model.features(images)
    outcomes = ll.fock_states(8, 2)
    probabilities = ll.probabilities(mean_counts.layer.unitary(unitaries), [1, 0, 1, 0, 0, 0, 0, 0])
    accepted = probabilities * ~outcomes[:, 4:].any(1)
    torch.testing.assert_close(mean_counts(unitaries), accepted @ outcomes[:, :4].float())
    torch.testing.assert_close(model.acceptance(images), accepted.sum(1))
    block_norms = torch.linalg.matrix_norm(unitaries[:, :4, :4], 2)
    torch.testing.assert_close(block_norms, torch.full((3,), 1 / 1.7))


def test_qcnn_adds_the_probabilities_of_its_pooling_branches():
    layer = two_photon_network(4, 2).double()
    image = torch.rand(4, 4).double()
    row_angles, column_angles, dense_angles = layer.weights.detach().split([2, 2, 12])

    def compute_mesh_unitary(mode_count, angles):
        mesh = ll.Circuit(mode_count).mesh(cell=("ps", "50:50", "ps", "50:50"))
        return mesh.bind(angles.tolist()).unitary()

    row_convolution = torch.block_diag(*[compute_mesh_unitary(2, row_angles)] * 2)
    column_convolution = torch.block_diag(*[compute_mesh_unitary(2, column_angles)] * 2)
    state = row_convolution @ (image / image.norm() + 0j) @ column_convolution.T
    dense = compute_mesh_unitary(4, dense_angles)
    input_basis = torch.eye(4, dtype=torch.complex128)
    output_basis = torch.eye(2, dtype=torch.complex128)
    reinjections = [output_basis[mode, :, None] * input_basis[2 * mode + 1] for mode in range(2)]
    kraus_operators = [input_basis[::2], *reinjections]
    branches = [
        dense[:, :2] @ row_operator @ state @ column_operator.T @ dense[:, 2:].T
        for row_operator in kraus_operators
        for column_operator in kraus_operators
    ]
    expected = sum((branch + branch.T).abs().square() for branch in branches) / (1 + torch.eye(4))
    torch.testing.assert_close(layer(image.flatten()), expected[tuple(torch.triu_indices(4, 4))])


def test_dagonet_encodes_negated_pixels_then_pixels_then_sines():
    angles = [gate.angle for gate in build_dagonet_circuit(1).gates[:27]]
    assert [angle.index for angle in angles] == [*range(9), *range(18)]
    assert [angle.scale for angle in angles] == [-math.tau] * 9 + [math.tau] * 9 + [1] * 9


def test_most_probable_outcome_breaks_ties_by_index():
    probabilities = torch.tensor([0.2, 0.4, 0.4 + 1e-7]).view(1, 3, 1, 1)
    assert MostProbableOutcome(ll.fock_states(2, 2))(probabilities).flatten().tolist() == [1, 1]


@pytest.mark.parametrize("kernel", ["overlap", "fidelity"])
def test_kernel_is_unchanged_by_dropping_unreachable_modes(kernel):
    splitters = ll.Circuit(20).mesh(depth=2, cell=("50:50",))
    circuit = splitters.encode(scale=math.pi) >> splitters
    points = torch.rand(4, 20) / 2
    states = ll.PhotonicLayer(circuit, [1, 0] * 5 + [0] * 10, ll.Amplitudes())(points.double())
    if kernel == "overlap":
        expected = states.abs() @ states.abs().T
    else:
        expected = (states @ states.mH).abs().square()
    actual = PhotonicKernel(KernelSettings(kernel=kernel))(points, points)
    torch.testing.assert_close(actual, expected.tanh().float())


@pytest.mark.parametrize(("changes", "count"), [({}, 11), ({"spread": True, "depth": 4}, 20)])
def test_number_of_components_that_affect_the_kernel(changes, count):
    settings = KernelSettings(kernel="fidelity", transform="linear", **changes)
    kernel = PhotonicKernel(settings).double()
    similarities = kernel(torch.zeros(1, 20).double(), torch.eye(20).double())
    assert (similarities < 1 - 1e-9).sum() == count


def test_svm_has_no_epochs(stripes):
    plan = find_method("kernel-svm").plan("paper", control="linear").changed(epochs=3)
    record = train(plan, stripes).record
    assert (record.history, record.settings["epochs"], record.accuracy) == ((), 0, 1)


def test_embedding_sets_a_mesh_from_the_principal_components():
    embedding = PhotonicEmbedding(MNIST_TASK, AnnotatorSettings()).double()
    images = torch.rand(130, 28, 28).double()
    embedding.fit(images)
    phases = math.tau * embedding.components(images[0].flatten())
    unitary = ll.Circuit(12).mesh().bind([*phases.tolist(), *[0] * 6]).unitary()
    expected = ll.probabilities(unitary, [1, 0, 0, 0, 0, 0] * 2)[ll.fock_states(12, 2).amax(1) == 1]
    torch.testing.assert_close(embedding(images[:1])[0], expected / expected.sum())


def test_embedding_from_shots_holds_frequencies():
    frequencies = PhotonicEmbedding(MNIST_TASK, AnnotatorSettings(shots=20))(torch.rand(2, 28, 28))
    torch.testing.assert_close(frequencies.sum(1), torch.ones(2))
    assert frequencies.count_nonzero(1).max() <= 20


@pytest.mark.parametrize(("use_cosine", "positive_logit"), [(True, 1 / 4), (False, 9 / 4)])
def test_info_nce_contrasts_the_positive_with_all_other_rows(use_cosine, positive_logit):
    loss = compute_info_nce_loss(3 * torch.eye(2).repeat(2, 1), 4, use_cosine)
    assert loss == pytest.approx(math.log(1 + 2 * math.exp(-positive_logit)))


def test_ssl_encoder_learns_without_labels(stripes):
    plan = find_method("ssl").plan("paper").changed(epochs=2, probe_epochs=1)
    relabelled = LabelledImages(stripes.train.images, stripes.train.labels[::-1].copy())
    first = train(plan, stripes).model
    second = train(plan, replace(stripes, train=relabelled)).model
    torch.manual_seed(0)
    untrained = plan.trained.build(Task(stripes.image_shape, 3), plan.settings)
    torch.testing.assert_close(first.trained.state_dict(), second.trained.state_dict())
    torch.testing.assert_close(first.projector.state_dict(), untrained.projector.state_dict())
    assert not torch.equal(first.trained[0][0].weight, untrained.trained[0][0].weight)
    assert not torch.equal(first.probe.linear.weight, second.probe.linear.weight)


@pytest.mark.parametrize(
    ("circuit", "rank"), [("code", 2), ("paper", 2), ("repaired", 6), ("per-pixel", 8)]
)
def test_jacobian_rank_of_the_patch_layer(circuit, rank):
    layer = build_patch_layer(PQKSettings(circuit=circuit)).double()
    jacobian = torch.autograd.functional.jacobian(layer, torch.rand(9, dtype=torch.float64))
    assert torch.linalg.matrix_rank(jacobian, atol=1e-9) == rank


def test_surrogate_trains_the_cnn_without_differentiating_the_circuit():
    settings = GLASESettings(width=2, modes=5)
    model = GLASE(Task((28, 28), 3), settings)
    outputs = []
    model.layer.register_forward_hook(lambda _module, _inputs, output: outputs.append(output))
    SurrogateLearner(model, settings).loss(torch.rand(6, 28, 28), torch.arange(6) % 3).backward()
    assert [output.requires_grad for output in outputs] == [False]
    assert model.trained[0][1].weight.grad.abs().max() > 0


def test_glase_learns_and_runs_its_circuit_only_when_it_refreshes(stripes):
    changes = {"width": 4, "modes": 6, "batch_size": 25, "epochs": 12, "refresh": 2}
    record = train(find_method("glase").plan("paper").changed(**changes), stripes).record
    assert record.train_evaluations == 6 * len(stripes.train)
    assert record.accuracy > 0.9
