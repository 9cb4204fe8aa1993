"""Preparation circuits checked with Qiskit's simulator, and retrieval of images from counts."""

import dataclasses
import sys

import numpy as np
import pytest
import torch
from qiskit import qasm2
from qiskit.quantum_info import Statevector

from lightloom.images import FRQI, NEQR, QPIE, TNR

SHAPES = [(4, 4), (3, 5), (1, 2), (2, 3, 3), (3, 2, 4)]
for_each_representation = pytest.mark.parametrize(
    "representation",
    [QPIE(), FRQI(), NEQR(bits=3), TNR(bond=3)],
    ids=["QPIE", "FRQI", "NEQR", "TNR"],
)


def build_images(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)


def assert_circuit_prepares_state(representation, image):
    circuit = representation.circuit(image)
    assert np.allclose(Statevector(circuit).data, representation.state(image[None])[0], atol=1e-10)
    gate_counts = representation.gate_counts(image)
    assert {name: count for name, count in gate_counts.items() if count} == circuit.count_ops()


@for_each_representation
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_qiskit_simulates_each_circuit_to_the_state(representation, shape):
    assert_circuit_prepares_state(representation, build_images(*shape))


@pytest.mark.parametrize("bond", [1, 2, 5, 6, None])
def test_tnr_circuits_at_every_bond_and_rank(bond):
    for image in [
        build_images(16, 16),
        build_images(4, 32),
        np.ones((8, 8)),
        np.eye(16) * np.arange(16) / 16,
    ]:
        assert_circuit_prepares_state(TNR(bond), image)


def test_gate_counts_are_those_of_uniformly_controlled_rotations():
    image = build_images(16, 16)
    assert QPIE().gate_counts(image) == {"h": 0, "ry": 255, "cx": 254}
    assert FRQI().gate_counts(image) == {"h": 8, "ry": 256, "cx": 256}
    assert NEQR().gate_counts(image) == {"h": 8, "ry": 2048, "cx": 2048}
    small, middle, large = (
        TNR(4).gate_counts(build_images(side, side))["cx"] for side in (32, 64, 128)
    )
    assert large - middle == middle - small


@for_each_representation
def test_openqasm_keeps_the_state(representation):
    image = build_images(4, 4)
    circuit = qasm2.loads(qasm2.dumps(representation.circuit(image)))
    assert np.allclose(Statevector(circuit).data, representation.state(image))


def test_only_circuits_need_qiskit(monkeypatch):
    monkeypatch.setitem(sys.modules, "qiskit", None)
    assert TNR().gate_counts(build_images(4, 4))["cx"] > 0
    with pytest.raises(ImportError, match="pip install qiskit"):
        FRQI().circuit(build_images(4, 4))


def test_an_oversized_circuit_is_refused():
    with pytest.raises(ValueError, match="over the limit of 5,000,000"):
        NEQR(16).circuit(build_images(512, 512))


@pytest.mark.parametrize(
    "representation", [QPIE(), FRQI(), NEQR(), TNR(None, fit="pad"), FRQI(fit="pad")], ids=str
)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_many_shots_retrieve_the_images(representation, shape):
    representation = dataclasses.replace(representation, white=255)
    images = build_images(2, *shape)
    counts = representation.sample(images, 10**10)
    assert counts.sum(1).tolist() == [10**10] * 2
    norms = np.linalg.norm(images.reshape(2, -1), axis=1)
    actual, unseen = representation.retrieve(counts, shape, norm=norms)
    assert actual.shape == unseen.shape == images.shape
    assert np.array_equal(actual.round(), images)
    assert not unseen.any()


def test_a_resized_image_is_retrieved_at_its_own_size_and_brightness():
    image = torch.full((7, 5), 0.25)
    representation = TNR()
    counts = representation.sample(image, 10**10)
    with_norm = representation.retrieve(counts, image.shape, norm=representation.norm(image))
    without_norm = representation.retrieve(counts, image.shape)
    assert torch.allclose(with_norm.image, image, atol=1e-3)
    assert torch.allclose(without_norm.image, torch.ones(7, 5), atol=1e-3)


def test_a_few_shots_of_neqr_give_some_pixels_exactly():
    image = build_images(8, 8)
    representation = NEQR(seed=0)
    actual, unseen = representation.retrieve(representation.sample(image, 40), (8, 8))
    assert 24 <= unseen.sum() < 64
    assert np.array_equal(actual[~unseen], image[~unseen] / 255)
    assert np.array_equal(representation.sample(image, 40), representation.sample(image, 40))


def test_frqi_angles_have_the_predicted_variance():
    images = np.full((200, 4, 4), 0.4)
    actual = FRQI().retrieve(FRQI().sample(images, 10_000), (4, 4)).image
    assert np.var(actual * np.pi / 2) == pytest.approx(16 / 40_000, rel=0.1)


def test_depolarised_samples_are_a_mixture():
    frequencies = QPIE(depolarising=0.4).sample(np.array([[1.0, 0], [0, 0]]), 10**8) / 10**8
    assert np.allclose(frequencies, [0.7, 0.1, 0.1, 0.1], atol=1e-3)


def test_qiskit_counts_retrieve_the_image():
    image = build_images(2, 4)
    representation = NEQR(white=255)
    state = Statevector(representation.circuit(image))
    state.seed(0)
    assert np.array_equal(representation.retrieve(state.sample_counts(200), (2, 4)).image, image)


@pytest.mark.parametrize(
    ("counts", "message"),
    [({"01": 3}, "strings of 3 bits"), (np.ones(4), "8 outcomes"), (-np.ones(8), "not negative")],
)
def test_invalid_counts_are_refused(counts, message):
    with pytest.raises(ValueError, match=message):
        FRQI().retrieve(counts, (2, 2))
