"""States, kernels and entropies compared with direct formulas."""

import dataclasses
import itertools
import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from lightloom.images import FRQI, NEQR, QPIE, TNR

REPRESENTATIONS = [QPIE(), FRQI(), NEQR(), TNR(bond=3)]
for_each_representation = pytest.mark.parametrize(
    "representation", REPRESENTATIONS, ids=["QPIE", "FRQI", "NEQR", "TNR"]
)


def build_images(*shape, seed=0):
    """Return uint8 images in which about half of the pixels are black."""
    generator = np.random.default_rng(seed)
    images = generator.integers(1, 256, shape, dtype=np.uint8) * (generator.random(shape) < 0.5)
    images.reshape(shape[0], -1)[:, 0] = 200
    return images


def truncate_by_svd(image, bond):
    levels = len(image).bit_length() - 1
    vector = np.zeros(image.size)
    for y, x in np.ndindex(image.shape):
        index = sum((2 * (y >> bit & 1) + (x >> bit & 1)) * 4**bit for bit in range(levels))
        vector[index] = image[y, x]
    for cut in range(1, levels):
        u, s, vt = np.linalg.svd(vector.reshape(-1, 4**cut), full_matrices=False)
        vector = (u[:, :bond] * s[:bond] @ vt[:bond]).ravel()
    return vector / np.linalg.norm(vector)


def test_states_are_the_defining_sums():
    image = np.array([[0, 255], [51, 102]], np.uint8)
    angles = image.ravel() / 255 * np.pi / 2
    assert np.allclose(QPIE().state(image), image.ravel() / math.hypot(255, 51, 102))
    assert np.allclose(FRQI().state(image), np.concatenate([np.cos(angles), np.sin(angles)]) / 2)
    state = NEQR().state(image)
    expected = dict.fromkeys([0, 255 * 4 + 1, 51 * 4 + 2, 102 * 4 + 3], 0.5)
    assert {int(index): state[index] for index in state.nonzero()[0]} == expected
    assert [representation.qubits((16, 16)) for representation in REPRESENTATIONS] == [8, 9, 16, 8]
    assert [representation.qubits((28, 28, 3)) for representation in REPRESENTATIONS] == [
        12,
        13,
        20,
        12,
    ]


@pytest.mark.parametrize(("side", "bond"), [(16, 1), (16, 3), (16, 6), (32, 5), (32, 16), (2, 1)])
def test_tnr_matches_sequential_svd_truncation(side, bond):
    images = build_images(3, side, side)
    expected = [truncate_by_svd(image, bond) for image in images]
    assert np.allclose(TNR(bond).state(images), expected, atol=1e-10)


def test_tnr_tensors_are_right_canonical_and_give_the_state():
    image = build_images(1, 16, 16)[0]
    sites = TNR().tensors(image)
    assert [site.shape for site in sites] == [(1, 4, 4), (4, 4, 6), (6, 4, 4), (4, 4, 1)]
    assert all(
        np.allclose(np.einsum("aib,cib->ac", site, site), np.eye(len(site))) for site in sites
    )
    assert np.allclose(np.einsum("aib,bjc,ckd,dle->ijkl", *sites).ravel(), TNR().state(image))


@pytest.mark.parametrize("bond", [None, 16])
def test_untruncated_tnr_has_the_kernel_of_qpie(bond):
    images = build_images(5, 16, 16)
    assert np.allclose(TNR(bond).kernel(images), QPIE().kernel(images))


def test_mps_overlaps_of_large_images_match_dense_overlaps():
    images = build_images(5, 128, 128)
    representation = TNR(bond=2)
    states = representation.state(images)
    assert np.allclose(representation.overlaps(images[:2], images[2:]), states[:2] @ states[2:].T)
    assert np.allclose(representation.kernel(images), (states @ states.T) ** 2)


@for_each_representation
@pytest.mark.parametrize("fit", ["keep", "resize", "pad"])
def test_kernels_are_squared_overlaps_of_states(representation, fit):
    representation = dataclasses.replace(representation, fit=fit)
    for shape in [(8, 8), (5, 7), (1, 1), (2, 19), (5, 4, 3), (3, 4, 6)]:
        X = build_images(5, *shape)
        Y = build_images(2, *shape, seed=1)
        x = representation.state(X)
        y = representation.state(Y)
        gram = representation.kernel(X)
        assert x.shape == (5, 2 ** representation.qubits(shape))
        assert np.allclose(gram, (x @ x.T) ** 2)
        assert np.array_equal(gram, gram.T)
        assert np.allclose(representation.kernel(X, Y), (x @ y.T) ** 2)
        assert np.allclose(representation.overlaps(X, Y), x @ y.T)
    assert representation.kernel(X[:0], Y).shape == (0, 2)
    assert len(representation.state(X[:0])) == 0


@pytest.mark.parametrize("shape", [(7, 9), (5, 5, 3)])
def test_kernels_of_any_size_follow_the_formulas(shape):
    images = build_images(6, *shape)
    rows = images.reshape(6, -1).astype(float)
    assert np.allclose(QPIE().kernel(images), (1 - cdist(rows, rows, "cosine")) ** 2)
    angle_differences = (rows[:, None] - rows) * np.pi / 510
    assert np.allclose(FRQI().kernel(images), np.cos(angle_differences).mean(2) ** 2)
    assert np.allclose(NEQR().kernel(images), (1 - cdist(rows, rows, "hamming")) ** 2)


@given(
    st.integers(1, 40), st.integers(1, 40), st.integers(1, 150), st.integers(1, 16), st.booleans()
)
def test_neqr_counts_equal_pixels(row_count, column_count, pixel_count, bits, is_float32):
    generator = np.random.default_rng(pixel_count)
    max_level = 2**bits - 1
    levels = np.array([0, max_level, max_level // 2, max_level - max_level // 2, max_level - 1])
    X, Y = (
        generator.choice(levels, (count, 1, pixel_count)).astype("f4" if is_float32 else "f8")
        for count in (row_count, column_count)
    )
    assert np.allclose(NEQR(bits, white=max_level).overlaps(X, Y), (X[:, None] == Y).mean((2, 3)))


def test_padding_dilutes_frqi_and_neqr_but_not_qpie():
    images = build_images(4, 3, 5)
    assert np.allclose(QPIE(fit="pad").overlaps(images), QPIE().overlaps(images))
    for representation_type in (FRQI, NEQR):
        assert np.allclose(
            representation_type(fit="pad").overlaps(images),
            (15 * representation_type().overlaps(images) + 17) / 32,
        )


def test_resizing_averages_areas_and_neqr_rounds_afterwards():
    images = build_images(3, 6, 6)
    small = images.repeat(2, 1).repeat(2, 2).reshape(3, 4, 3, 4, 3).mean((2, 4))
    assert np.allclose(FRQI(size=4).state(images), FRQI(white=255).state(small))
    assert np.array_equal(NEQR(size=4).state(images), NEQR().state(small.round().astype(int)))
    halves = build_images(20, 4, 4)
    float32_states = NEQR(size=2).state(np.float32(halves / 255))
    assert np.array_equal(NEQR(size=2).state(halves) > 0, float32_states > 0)


@for_each_representation
def test_every_dtype_and_layout_gives_the_same_kernel(representation):
    images = build_images(4, 4, 8, 3)
    expected = representation.kernel(images)
    explicit_white = dataclasses.replace(representation, white=255)
    read_only = np.broadcast_to(images[:, ::-1].copy()[:, ::-1], images.shape)
    for variant in [
        images / 255,
        images.astype(">i4"),
        images.astype("u2"),
        images.tolist(),
        images.transpose(0, 3, 1, 2),
    ]:
        assert np.allclose(representation.kernel(variant, read_only), expected)
    assert np.allclose(explicit_white.kernel(images.astype(float), images), expected)
    for variant in [torch.tensor(images), torch.tensor(images) / 255]:
        assert representation.kernel(variant).dtype == torch.float32
        assert np.allclose(representation.kernel(images, variant).numpy(), expected, atol=1e-5)
    assert representation.state(np.float32(images / 255)).dtype == np.float32
    assert np.allclose(representation.state(images > 0), representation.state((images > 0) * 255))


@for_each_representation
def test_a_dark_batch_is_scaled_like_a_bright_one(representation):
    bright = build_images(3, 4, 4)
    dark = (build_images(2, 4, 4) > 0).astype(np.uint8)
    assert np.allclose(
        representation.kernel(bright, dark),
        representation.kernel(np.concatenate([bright, dark]))[:3, 3:],
    )


def test_integers_of_ambiguous_range_are_refused():
    mask = np.eye(4, dtype=int)[None]
    with pytest.raises(ValueError, match="pass white=1 if"):
        FRQI().state(mask)
    with pytest.raises(ValueError, match="pass white=15 if"):
        NEQR(bits=4).kernel(mask * 12)
    assert np.allclose(FRQI(white=1).state(mask), FRQI().state(mask * 255))


@for_each_representation
@pytest.mark.parametrize(
    ("value", "message"),
    [(np.nan, "that is NaN"), (np.inf, "of inf"), (-0.1, "of -0.1"), (200, "of 200.*white=255")],
)
def test_a_bad_pixel_names_its_image(representation, value, message):
    valid = build_images(4, 4, 4) / 255
    invalid = valid.copy()
    invalid[2, 1, 3] = value
    with pytest.raises(ValueError, match=f"image 2 of Y has a pixel {message}"):
        representation.kernel(valid, invalid)


@pytest.mark.parametrize("representation_type", [QPIE, TNR])
def test_a_blank_image_is_named_or_made_uniform(representation_type):
    images = build_images(3, 4, 4)
    images[1] = 0
    with pytest.raises(ValueError, match="image 1 of X is blank"):
        representation_type().kernel(images)
    assert np.allclose(representation_type(blank="uniform").state(images)[1], 0.25)
    assert np.allclose(representation_type().state(np.full((4, 4), 1e-30, np.float32)), 0.25)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: QPIE().kernel(np.ones((5, 16))), r"X must be shaped \(count, height, width\)"),
        (lambda: QPIE().kernel(np.ones((2, 8, 8, 4))), "1 or 3 channels"),
        (
            lambda: TNR().kernel(np.ones((2, 4, 4)), np.ones((2, 3, 4))),
            "the same channels, height and width",
        ),
        (lambda: FRQI().state(np.full((2, 2), 256)), "the image has a pixel of 256"),
        (lambda: FRQI().state([np.ones((2, 2)), np.ones((3, 3))]), "one shape"),
        (lambda: FRQI().state(np.ones((2, 2), complex)), "real numbers"),
        (lambda: FRQI().entropy(np.ones((2, 2, 2)), -1), "order must be"),
        (
            lambda: FRQI().qubits((6, 8, 8)),
            r"one image must be shaped \(height, width\).*got \(6, 8, 8\)",
        ),
        (lambda: NEQR(bits=17), "bits must be between 1 and 16"),
        (lambda: TNR(bond=0), "bond must be at least 1"),
        (lambda: FRQI(white=0), "white must be positive"),
        (lambda: NEQR(16).state(np.ones((200, 128, 128))), "states of 30 qubits would need"),
    ],
)
def test_refusals_name_their_cause(call, message):
    with pytest.raises((ValueError, TypeError, MemoryError), match=message):
        call()


def test_representations_compare_hash_and_pickle_by_value():
    assert pickle.loads(pickle.dumps(REPRESENTATIONS)) == REPRESENTATIONS
    assert len({*REPRESENTATIONS, TNR(3), TNR(4), FRQI(size=4), FRQI(size=[4, 4])}) == 6
    assert not any(a == b for a, b in itertools.combinations(REPRESENTATIONS, 2))


@pytest.mark.parametrize(
    "representation", [QPIE(), FRQI(depolarising=0.1), TNR(2), TNR(1, size=32)], ids=str
)
def test_gradients(representation):
    X, Y = (0.1 + 0.8 * torch.rand(2, 2, 8, 8, dtype=torch.float64)).unbind()
    inputs = X.requires_grad_(), Y.requires_grad_()
    assert torch.autograd.gradcheck(
        lambda x, y: representation.kernel(x, y) + representation.kernel(x), inputs, fast_mode=True
    )


def test_tnr_has_a_finite_gradient_at_an_image_of_low_rank():
    images = torch.full((2, 16, 16), 0.5)
    images[0, :3] = 0
    TNR().kernel(images.requires_grad_()).sum().backward()
    assert images.grad.isfinite().all()


@for_each_representation
def test_noisy_kernels(representation):
    X = build_images(30, 4, 4)
    Y = build_images(30, 4, 4, seed=1)
    mixed = 0.8 * representation.kernel(X, Y) + 0.2 / 2 ** representation.qubits((4, 4))
    assert np.allclose(dataclasses.replace(representation, depolarising=0.2).kernel(X, Y), mixed)
    noisy = dataclasses.replace(representation, depolarising=0.2, shots=500, seed=1)
    counts = 500 * noisy.kernel(X, Y)
    assert np.allclose(counts, counts.round())
    expected_variance = np.mean(500 * mixed * (1 - mixed))
    assert np.mean((counts - 500 * mixed) ** 2) == pytest.approx(expected_variance, rel=0.2)
    gram = noisy.kernel(X)
    assert np.array_equal(gram, gram.T)
    assert np.array_equal(gram, noisy.kernel(X))
    assert np.linalg.eigvalsh(gram)[0] > -1e-12


def test_entropy_comes_from_the_overlaps_and_not_from_the_kernel():
    images = np.array([[[1.0, 0.0]], [[1.0, 1.0]]])
    assert QPIE().entropy(images) == pytest.approx(0.601, abs=1e-3)
    assert QPIE().kernel_entropy(images) == pytest.approx(0.811, abs=1e-3)


@pytest.mark.parametrize("representation", [QPIE(), FRQI(), NEQR(2), TNR(2)], ids=str)
@pytest.mark.parametrize("count", [5, 40])
def test_entropies_are_those_of_the_density_matrix(representation, count):
    images = build_images(count, 4, 4)
    states = representation.state(images)
    spectrum = np.linalg.eigvalsh(states.T @ states / count)
    spectrum = spectrum[spectrum > 1e-12]
    assert representation.entropy(images) == pytest.approx(-spectrum @ np.log2(spectrum))
    assert representation.entropy(images, 2) == pytest.approx(
        -np.log2(representation.kernel(images).mean())
    )
    assert representation.entropy(images, math.inf) == pytest.approx(-np.log2(spectrum[-1]))
    for order in (0, 0.5, 3):
        expected = np.log2(np.sum(spectrum**order)) / (1 - order)
        assert representation.entropy(images, order) == pytest.approx(expected)


@for_each_representation
def test_autocast_changes_nothing(representation):
    representation = dataclasses.replace(representation, size=4)
    images = torch.rand(3, 6, 6, requires_grad=True)
    with torch.autocast("cpu"):
        gram = representation.kernel(images)
    assert torch.equal(gram, representation.kernel(images))


def test_a_call_in_inference_mode_leaves_later_ones_differentiable():
    images = torch.rand(2, 2, 64, requires_grad=True)
    with torch.inference_mode():
        TNR().kernel(images)
    assert torch.autograd.grad(TNR().kernel(images).sum(), images)[0].any()
