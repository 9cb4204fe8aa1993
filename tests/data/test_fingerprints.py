"""Recognising copies of known images."""

import io

import numpy as np
import pytest
from PIL import Image

from lightloom.data import Fingerprints, _fingerprints, find_training_copies, load_dataset


@pytest.fixture(scope="module")
def digits():
    return load_dataset()


def compress_as_jpeg(image):
    file = io.BytesIO()
    Image.fromarray(np.rint(255 * image).astype(np.uint8)).save(file, "JPEG")
    return np.asarray(Image.open(file)) / 255


def enlarge_and_shrink(image):
    enlarged = Image.fromarray(image).resize((100, 100), Image.Resampling.BICUBIC)
    return np.asarray(enlarged.resize(image.shape, Image.Resampling.BILINEAR)).clip(0, 1)


TRANSFORMS = {
    "unchanged": lambda image: image,
    "rounded": lambda image: image.round(2),
    "dimmed": lambda image: np.rint(120 * image) / 255,
    "inverted": lambda image: 1 - image,
    "jpeg": compress_as_jpeg,
    "resized": enlarge_and_shrink,
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_every_exported_copy_is_found(name, digits):
    originals = np.concatenate([digits.train.images[:400], digits.test.images[:100]])
    exported = np.stack([TRANSFORMS[name](image) for image in originals]).astype(np.float32)
    is_copy = Fingerprints.from_images(digits.train.images).find_copies(exported)
    assert is_copy[:400].all()
    assert is_copy[400:].sum() <= (5 if name == "resized" else 0)


@pytest.mark.parametrize("copy_count", [0, 20, 200], ids=["no copies", "a few", "a lossy export"])
def test_the_tree_finds_the_same_copies_as_brute_force(copy_count, digits, monkeypatch):
    transforms = [TRANSFORMS[name] for name in ("jpeg", "inverted", "resized", "dimmed")]
    copies = [transforms[index % 4](digits.train.images[index]) for index in range(copy_count)]
    images = np.stack([*copies, *digits.test.images[:300]]).astype(np.float32)
    fingerprints = Fingerprints.from_images(digits.train.images)
    expected = fingerprints.find_copies(images)
    assert expected.sum() >= 0.8 * copy_count
    monkeypatch.setattr(_fingerprints, "_MIN_TREE_PAIR_COUNT", 0)
    np.testing.assert_array_equal(fingerprints.find_copies(images), expected)


def test_distinct_digits_are_not_copies(digits):
    assert not find_training_copies(digits).any()


@pytest.mark.parametrize("shape", [(1, 4), (3, 3), (4, 5), (9, 30)])
def test_random_images_are_found_after_rounding_to_eight_bits(shape):
    images = np.random.default_rng(0).random((300, *shape), dtype=np.float32)
    is_copy = Fingerprints.from_images(images[:200]).find_copies(np.floor(255 * images) / 255)
    assert is_copy.tolist() == [True] * 200 + [False] * 100


@pytest.mark.parametrize(
    "create_images",
    [
        lambda noise: noise / 1000,
        lambda noise: 0.9 * np.eye(8)[np.arange(300) % 2, :, None] + noise / 50,
        lambda noise: np.linspace(0.1, 1, 300)[np.argsort(noise[:, 0, 0]), None, None] * np.eye(8),
    ],
    ids=["low contrast", "two prototypes", "one pattern at many brightnesses"],
)
def test_similar_but_distinct_images_are_not_copies(create_images):
    images = create_images(np.random.default_rng(0).random((300, 8, 8))).astype(np.float32)
    assert not Fingerprints.from_images(images[:200]).find_copies(images[200:]).any()
