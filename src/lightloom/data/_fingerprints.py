"""Recognising copies of known images, so that no training image is scored as a test image.

An exact copy is found by a hash of its pixels. A copy that was rounded, compressed, resized,
rescaled or inverted is found by its thumbnail: it is much closer to one known thumbnail than to
any other, and closer than known images are to each other.
"""

import hashlib
import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from lightloom.data._dataset import Dataset

type Images = NDArray[np.float32]

_THUMBNAIL_SIDE = 8
# With fewer pixels, unrelated images are often equal up to brightness and contrast.
_MIN_NORMALISED_SIZE = 16
# Between unit vectors. JPEG moves a digit by 0.03 at quality 75, and by up to 0.13 at quality 30.
_MAX_NORMALISED_DISTANCE = 0.25
# Root mean square, in 8-bit levels.
_MAX_RAW_DISTANCE = 1.5
# The rounding error of a distance that is computed from float32 products.
_DISTANCE_RESOLUTION = 2e-3
# The second-nearest known image must be this many times farther than the nearest.
_MIN_DISTANCE_RATIO = 3
# With this share of clear inexact copies, the images are a lossy export of the known ones.
_LOSSY_EXPORT_SHARE = 0.15
_MIN_LOSSY_EXPORT_COUNT = 5
_SPACING_SAMPLE_SIZE = 500
_MAX_CHUNK_ELEMENTS = 1 << 21
_HASH_CHUNK_PIXELS = 1 << 16
# From this many pairs of images, a k-d tree saves more time than importing and building it takes.
_MIN_TREE_PAIR_COUNT = 1 << 26
_TREE_DIMENSION = 12


@dataclass(frozen=True, eq=False)
class Fingerprints:
    """A 64-bit hash and an 8-bit thumbnail of at most 8 x 8 pixels for each distinct image.

    Thumbnails reveal the images, so only the hashes are stored. Stored fingerprints therefore have
    thumbnails of only some images, or of none.
    """

    hashes: NDArray[np.int64]
    thumbnails: NDArray[np.uint8]

    @classmethod
    def from_images(cls, images: Images) -> Self:
        hashes, indices = np.unique(_hash_images(images), return_index=True)
        return cls(hashes, _create_thumbnails(images)[indices])

    @classmethod
    def from_hashes(cls, hashes: NDArray[np.int64]) -> Self:
        return cls(hashes, np.empty((0, 0), np.uint8))

    @property
    def has_all_thumbnails(self) -> bool:
        return len(self.thumbnails) == len(self.hashes)

    def restore_thumbnails(self, images: Images) -> "Fingerprints":
        """Return these fingerprints with the thumbnails of those `images` whose hash is known."""
        candidates = Fingerprints.from_images(images)
        is_known = np.isin(candidates.hashes, self.hashes)
        return Fingerprints(self.hashes, candidates.thumbnails[is_known])

    def merge(self, other: "Fingerprints") -> "Fingerprints":
        """Return the union of two sets that have all their thumbnails."""
        hashes, indices = np.unique(np.concatenate([self.hashes, other.hashes]), return_index=True)
        return Fingerprints(hashes, np.concatenate([self.thumbnails, other.thumbnails])[indices])

    def find_copies(self, images: Images) -> NDArray[np.bool_]:
        """Return the mask of those `images`, of the known images' size, that copy a known one."""
        is_copy = np.isin(_hash_images(images), self.hashes)
        if len(self.thumbnails) > 2 and not is_copy.all():
            remaining = ~is_copy
            is_copy[remaining] = self._find_inexact_copies(_create_thumbnails(images)[remaining])
        return is_copy

    def _find_inexact_copies(self, thumbnails: NDArray[np.uint8]) -> NDArray[np.bool_]:
        is_normalised = thumbnails.shape[1] >= _MIN_NORMALISED_SIZE
        search = _NeighbourSearch(self.thumbnails, is_normalised)

        # Column 0 is the image itself, and column 1 may be a copy of it among the known images.
        sample = self.thumbnails[:_SPACING_SAMPLE_SIZE]  # Sorted by hash, and so in random order.
        spacing = float(np.quantile(search.find_distances(sample, 3)[:, 2], 0.01))
        max_distance = _MAX_NORMALISED_DISTANCE if is_normalised else _MAX_RAW_DISTANCE
        limit = min(spacing / 2, max_distance)

        is_candidate = search.find_candidates(thumbnails, limit)
        distances = np.full((len(thumbnails), 2), np.inf, dtype=np.float32)
        distances[is_candidate] = search.find_distances(thumbnails[is_candidate], 2)
        nearest, second_nearest = distances.T
        limits = np.minimum(limit, second_nearest / _MIN_DISTANCE_RATIO)
        is_copy: NDArray[np.bool_] = np.maximum(nearest, _DISTANCE_RESOLUTION) < limits
        if is_copy.sum() >= max(_MIN_LOSSY_EXPORT_COUNT, _LOSSY_EXPORT_SHARE * len(is_copy)):
            distances[~is_candidate] = search.find_distances(thumbnails[~is_candidate], 2)
            nearest = np.maximum(distances[:, 0], _DISTANCE_RESOLUTION)
            second_nearest = distances[:, 1]
            # The clear copies measure the export's error. Anything that close may be a copy too.
            is_copy |= nearest <= 3 * np.median(nearest[is_copy])
            is_copy |= nearest < np.minimum(max_distance, second_nearest / 2)
        return is_copy


def find_training_copies(dataset: Dataset) -> NDArray[np.bool_]:
    """Return the mask of the test images that are copies of training images."""
    return Fingerprints.from_images(dataset.train.images).find_copies(dataset.test.images)


class _NeighbourSearch:
    """Exact search. If `is_normalised`, it ignores brightness, contrast and polarity."""

    def __init__(self, thumbnails: NDArray[np.uint8], is_normalised: bool) -> None:
        self._is_normalised = is_normalised
        self._vectors = self._convert(thumbnails)

    def find_candidates(self, thumbnails: NDArray[np.uint8], radius: float) -> NDArray[np.bool_]:
        """Return a mask that includes every thumbnail with a neighbour within `radius`.

        Neither projecting on the leading principal axes nor dropping signs increases a distance, so
        a k-d tree on those few coordinates rules out most thumbnails and misses no neighbour.
        """
        if not self._is_normalised or len(thumbnails) * len(self._vectors) < _MIN_TREE_PAIR_COUNT:
            return np.ones(len(thumbnails), dtype=bool)
        from scipy.spatial import KDTree

        axes = np.linalg.eigh(self._vectors.T @ self._vectors).eigenvectors[:, -_TREE_DIMENSION:]
        tree = KDTree(np.abs(self._vectors @ axes), balanced_tree=False)
        lower_bounds, _ = tree.query(
            np.abs(self._convert(thumbnails) @ axes),
            distance_upper_bound=radius + _DISTANCE_RESOLUTION,
        )
        return np.asarray(np.isfinite(lower_bounds))

    def find_distances(self, thumbnails: NDArray[np.uint8], count: int) -> NDArray[np.float32]:
        """Return the distances to each thumbnail's `count` nearest neighbours, in rising order."""
        vectors = self._convert(thumbnails)
        squares = np.empty((len(vectors), count), dtype=np.float32)
        chunk_size = math.ceil(_MAX_CHUNK_ELEMENTS / len(self._vectors))
        for start in range(0, len(vectors), chunk_size):
            chunk = slice(start, start + chunk_size)
            all_squares = self._compute_squared_distances(vectors[chunk])
            rows = np.arange(len(all_squares))
            # For so few neighbours, repeated passes are faster than `np.partition`.
            for rank in range(count):
                columns = all_squares.argmin(axis=1)
                squares[chunk, rank] = all_squares[rows, columns]
                all_squares[rows, columns] = np.inf
        distances: NDArray[np.float32] = np.sqrt(squares.clip(min=0))
        return distances

    def _convert(self, thumbnails: NDArray[np.uint8]) -> NDArray[np.float32]:
        vectors = thumbnails.astype(np.float32)
        if self._is_normalised:
            vectors -= vectors.mean(axis=1, keepdims=True)
            vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-6)
        return vectors

    def _compute_squared_distances(self, vectors: NDArray[np.float32]) -> NDArray[np.float32]:
        squares: NDArray[np.float32] = vectors @ self._vectors.T
        if self._is_normalised:
            np.abs(squares, out=squares)
            squares *= -2
            squares += 2
        else:
            squares *= -2
            squares += np.square(vectors).sum(axis=1, keepdims=True)
            squares += np.square(self._vectors).sum(axis=1)
            squares /= vectors.shape[1]
        return squares


def _hash_images(images: Images) -> NDArray[np.int64]:
    """Hash at 16 bits a pixel, which hides the rounding errors of different readers."""
    chunk_size = math.ceil(_HASH_CHUNK_PIXELS / math.prod(images.shape[1:]))
    digests: list[bytes] = []
    for start in range(0, len(images), chunk_size):
        levels = np.rint(images[start : start + chunk_size] * 65535.0).astype("<i4", order="C")
        digests += [hashlib.sha256(image).digest()[:8] for image in levels]
    return np.frombuffer(b"".join(digests), dtype="<i8").astype(np.int64)


def _create_thumbnails(images: Images) -> NDArray[np.uint8]:
    """Average over a grid of blocks, and flatten."""
    _, height, width = images.shape
    means = _create_pooling_matrix(height) @ images @ _create_pooling_matrix(width).T
    levels: NDArray[np.uint8] = np.rint(255 * means).clip(0, 255).astype(np.uint8)
    return levels.reshape(len(images), math.prod(levels.shape[1:]))


def _create_pooling_matrix(length: int) -> NDArray[np.float32]:
    block_count = min(length, _THUMBNAIL_SIDE)
    blocks = np.arange(length) * block_count // length
    is_member = (blocks == np.arange(block_count)[:, None]).astype(np.float32)
    matrix: NDArray[np.float32] = is_member / is_member.sum(axis=1, keepdims=True)
    return matrix
