"""The methods' shared building blocks, against the libraries that they replace."""

import copy

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats
from sklearn.decomposition import PCA
from sklearn.svm import SVC
from torch import nn

from lightloom.challenge import MinMaxScaler, RunError, find_method, kl_separability, train
from lightloom.challenge._models import svm
from lightloom.challenge._models.preprocessing import (
    BilinearResize,
    PrincipalComponents,
    SeparableResize,
)
from lightloom.challenge._models.resnet import BasicBlock, ResNet
from lightloom.challenge._models.svm import DotProductKernel, SupportVectorMachine
from lightloom.data import Dataset, LabelledImages


@pytest.mark.parametrize("shape", [(40, 9), (9, 40)])
def test_principal_components_match_scikit_learn(shape):
    training_rows = torch.rand(shape).double()
    new_rows = torch.rand(3, shape[1]).double()
    components = PrincipalComponents(shape[1], 4).double()
    components.fit(training_rows)
    expected = PCA(4).fit(training_rows.numpy()).transform(new_rows.numpy())
    np.testing.assert_allclose(components(new_rows), expected, atol=1e-9)


def test_components_beyond_the_rank_are_zero():
    components = PrincipalComponents(6, 8)
    components.fit(torch.rand(3, 6))
    assert (components(torch.rand(6)) != 0).tolist() == [True] * 2 + [False] * 6


def test_min_max_scaler_ignores_constant_columns_and_clips():
    scaler = MinMaxScaler(3)
    scaler.fit(torch.tensor([[0.25, 0.5, 0.0], [0.75, 0.5, 0.125]]))
    scaled = scaler(torch.tensor([[0.5, 1.0, 1.0], [0.0, 0.5, 0.0]]))
    assert scaled.tolist() == [[0.5, 0, 1], [0, 0, 0]]


@pytest.mark.parametrize("kind", ["bilinear", "lanczos"])
@pytest.mark.parametrize("shape", [(28, 28), (5, 31), (1, 1)])
def test_resizing_matches_pillow(kind, shape):
    image = torch.rand(shape)
    resize = (
        BilinearResize((9, 14)) if kind == "bilinear" else SeparableResize(shape, (9, 14), kind)
    )
    expected = Image.fromarray(image.numpy()).resize((14, 9), Image.Resampling[kind.upper()])
    np.testing.assert_allclose(resize(image[None])[0], np.clip(expected, 0, 1), atol=1e-5)


def test_area_resizing_weights_pixels_by_their_overlap():
    image = torch.rand(7, 2)
    expected = image.repeat_interleave(3, 0).repeat_interleave(3, 1).view(3, 7, 3, 2).mean((1, 3))
    torch.testing.assert_close(SeparableResize((7, 2), (3, 3), "area")(image), expected)


@pytest.mark.parametrize("max_decision_values", [1 << 24, 175], ids=["whole", "chunked"])
@pytest.mark.parametrize("classes", [[0, 1, 2, 3, 4], [0, 1], [1, 3, 4]])
def test_svm_matches_scikit_learn(classes, max_decision_values, monkeypatch):
    monkeypatch.setattr(svm, "_MAX_DECISION_VALUES", max_decision_values)
    training_points = torch.randn(60, 4).double()
    new_points = torch.randn(200, 4).double()
    labels = torch.tensor(classes)[torch.randint(len(classes), (60,))]
    machine = SupportVectorMachine(DotProductKernel("polynomial"), 5, penalty=2).double()
    with pytest.raises(ValueError, match="not fitted"):
        machine(new_points)
    machine.fit(training_points, labels)
    reference = SVC(C=2, kernel="poly", gamma=1, decision_function_shape="ovo")
    expected = reference.fit(training_points.numpy(), labels.numpy()).predict(new_points.numpy())
    assert machine(new_points).argmax(1).tolist() == expected.tolist()

    sign = -1 if len(classes) == 2 else 1
    decisions = np.full((200, len(classes), len(classes)), np.inf)
    first, second = np.triu_indices(len(classes), 1)
    decisions[:, first, second] = sign * reference.decision_function(new_points).reshape(200, -1)
    decisions[:, second, first] = -decisions[:, first, second]
    expected_margins = decisions[np.arange(200), np.searchsorted(classes, expected)].min(1)
    _, margins = machine.compute_votes_and_margins(new_points)
    np.testing.assert_allclose(margins, expected_margins, atol=1e-6)


@pytest.fixture(scope="module")
def thousand_classes():
    generator = np.random.default_rng(0)
    patterns = generator.integers(0, 2, (1000, 6, 6)).astype(np.float32)
    splits = []
    for image_count in (1500, 20):
        labels = np.arange(image_count) % 1000
        noise = 0.3 * generator.random((image_count, 6, 6), dtype=np.float32)
        splits.append(LabelledImages(np.abs(patterns[labels] - noise), labels))
    return Dataset("patterns", *splits, tuple(map(str, range(1000))))


@pytest.mark.filterwarnings("error")
def test_svm_classifies_a_thousand_classes(thousand_classes):
    run = train(find_method("qnn").plan(control="linear-svm"), thousand_classes)
    assert run.record.accuracy == 1


def test_svm_with_fewer_images_than_classes_is_refused(thousand_classes):
    with pytest.raises(RunError, match="train_images must be at least the 1,000 classes, got 600"):
        train(find_method("kernel-svm").plan("paper", "linear"), thousand_classes)


def test_svm_that_exceeds_memory_is_refused_before_it_allocates():
    with pytest.raises(MemoryError, match="SVM of 10,000,000 classes"):
        SupportVectorMachine(DotProductKernel("linear"), 10**7, 1)
    machine = SupportVectorMachine(DotProductKernel("linear"), 2, 1)
    with pytest.raises(MemoryError, match=r"10,000,000 images.*smaller train_images"):
        machine.fit(torch.zeros(1, 1).expand(10**7, 1), torch.zeros(1).expand(10**7))


def test_resnet_18_has_its_published_size_and_timms_names():
    network = ResNet()
    assert sum(parameter.numel() for parameter in network.parameters()) == 11_689_512 - 513_000
    names = {"conv1.weight", "layer2.0.downsample.1.running_mean", "layer4.1.bn2.bias"}
    assert names <= set(network.state_dict())


@pytest.mark.parametrize("side", [7, 14])
def test_subsampled_shortcut_equals_a_strided_convolution(side):
    block = BasicBlock(4, 8).eval()
    maps = torch.randn(3, 4, side, side)
    convolution, batch_norm = block.downsample
    shortcut = batch_norm(nn.functional.conv2d(maps, convolution.weight, stride=2))
    residual = block.bn2(block.conv2(block.bn1(block.conv1(maps)).relu()))
    torch.testing.assert_close(block(maps), (residual + shortcut).relu())


def test_resnet_output_can_be_rescaled():
    network = ResNet(1, (4, 8), small_images=True)
    for parameter in network.parameters():
        nn.init.normal_(parameter)
    images = torch.rand(5, 1, 12, 12)
    network(images)  # Moves the running statistics away from their defaults.
    scaled = copy.deepcopy(network.eval())
    scaled.scale_output(0.1)
    torch.testing.assert_close(scaled(images), 0.1 * network(images), atol=1e-3, rtol=1e-4)


def test_separability_is_scipys_divergence_from_the_class_means():
    known = torch.rand(9, 5).softmax(1)
    distributions = torch.rand(4, 5).softmax(1)
    result = kl_separability(known, torch.arange(9) % 3, distributions, torch.tensor([0, 0, 0, 0]))
    divergences = stats.entropy(distributions[:, None], known.view(3, 3, 5).mean(0)[None], axis=2)
    np.testing.assert_allclose(result.own, divergences[:, 0], atol=1e-6)
    np.testing.assert_allclose(result.nearest_other, divergences[:, 1:].min(1), atol=1e-6)
