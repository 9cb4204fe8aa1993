"""Detecting images whose polarity or range clearly differs from the training images'."""

import itertools
import math
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

type Images = NDArray[np.float32]

_PERCENTILES = (0, 1, 50, 99, 100)
# How far each statistic may lie outside its training range, as a fraction of the typical contrast.
_TOLERANCES = {"darkest": 0.25, "brightest": 0.25, "background": 0.03, "mean": 0.12}
# One image varies more than the median of several.
_SINGLE_IMAGE_FACTOR = 1.5
_MIN_CONTRAST = 0.05
_MIN_SAMPLE_SIZE = 10
# As a fraction of an image's range. A border that is farther from both extremes is no background.
_MAX_BACKGROUND_NOISE = 0.25


class _Percentiles(NamedTuple):
    minimum: float
    low: float
    median: float
    high: float
    maximum: float


class Correction(NamedTuple):
    """The arguments of `PixelStatistics.correct_images`."""

    invert: bool
    auto_contrast: bool


class PixelStatistics(BaseModel):
    """The percentiles 0, 1, 50, 99 and 100, over the training images, of four statistics.

    The statistics of an image are its darkest pixel, its brightest pixel, its background (the
    median of its border) and its mean.
    """

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    image_count: int
    darkest: _Percentiles
    brightest: _Percentiles
    background: _Percentiles
    mean: _Percentiles

    @classmethod
    def from_images(cls, images: Images) -> Self:
        percentiles = {
            name: np.percentile(values.astype(float), _PERCENTILES).round(4).tolist()
            for name, values in _compute_statistics(images).items()
        }
        return cls(image_count=len(images), **percentiles)

    def find_mismatches(self, images: Images) -> NDArray[np.bool_]:
        """Return the mask of the images that clearly differ from the training images.

        An image is marked if it lies far outside their range. If the median image lies outside
        their central 98%, so is every image that does. If all of a sample are too dark, all are
        marked. Blank images are never marked.
        """
        statistics = _compute_statistics(images)
        has_content: NDArray[np.bool_] = statistics["brightest"] > statistics["darkest"]
        is_mismatch = np.zeros(len(images), dtype=bool)
        if not has_content.any():
            return is_mismatch
        for name, values in statistics.items():
            minimum, low, _, high, maximum = getattr(self, name)
            margin = self._compute_margin(name)
            wide_margin = _SINGLE_IMAGE_FACTOR * margin
            is_mismatch |= _is_outlier(name, values, minimum - wide_margin, maximum + wide_margin)
            median = np.median(values[has_content], keepdims=True)
            if _is_outlier(name, median, low - margin, high + margin).any():
                is_mismatch |= _is_outlier(name, values, low - margin, high + margin)
        # Photographs vary too much for the rules above, but some of a sample reach the usual peak.
        min_peak = self.brightest.median - self._compute_margin("brightest")
        if has_content.sum() >= _MIN_SAMPLE_SIZE and statistics["brightest"].max() < min_peak:
            return has_content
        return is_mismatch & has_content

    def correct_images(self, images: Images, invert: bool, auto_contrast: bool) -> Images:
        """Optionally invert the images, and then stretch each to the typical training range."""
        if invert:
            images = 1 - images
        if not auto_contrast:
            return images
        statistics = _compute_statistics(images)
        low = statistics["darkest"]
        high = statistics["brightest"]
        background = statistics["background"]
        max_noise = _MAX_BACKGROUND_NOISE * (high - low)
        # Where training had a flat background, the noise of a scan's background is clipped.
        if self.background.median == self.darkest.median:
            low = np.where(background - low <= max_noise, background, low)
        elif self.background.median == self.brightest.median:
            high = np.where(high - background <= max_noise, background, high)
        contrast = (high - low)[:, None, None]
        fractions = ((images - low[:, None, None]) / contrast.clip(min=1e-6)).clip(0, 1)
        stretched = self.darkest.median + fractions * (self.brightest.median - self.darkest.median)
        return np.where(contrast > 0, stretched, images).astype(np.float32)

    def find_correction(self, images: Images) -> Correction | None:
        """Return the simplest correction under which nine in ten `images` match, or None."""
        for auto_contrast, invert in itertools.product((False, True), repeat=2):
            corrected = self.correct_images(images, invert, auto_contrast)
            if self.find_mismatches(corrected).mean() < 0.1:
                return Correction(invert, auto_contrast)
        return None

    def describe_difference(self, images: Images) -> str:
        """Compare the typical range and background of `images` with those of training."""
        actual = PixelStatistics.from_images(images)
        return f"pixels run {actual._describe()}, but the training images' run {self._describe()}"

    def _describe(self) -> str:
        return (
            f"from {self.darkest.median:.0%} to {self.brightest.median:.0%} of white "
            f"on a background of {self.background.median:.0%}"
        )

    def _compute_margin(self, name: str) -> float:
        contrast = max(self.brightest.median - self.darkest.median, _MIN_CONTRAST)
        minimum, *_, maximum = getattr(self, name)
        # Few training images understate the range.
        sampling_error: float = 2 * (maximum - minimum) / math.sqrt(self.image_count)
        return _TOLERANCES[name] * contrast + sampling_error


def _is_outlier(
    name: str, values: NDArray[np.float32], low: float, high: float
) -> NDArray[np.bool_]:
    is_outside: NDArray[np.bool_] = (values < low) | (values > high)
    if name != "mean":
        return is_outside
    # The mean also depends on the amount of ink, so it counts only where inversion explains it.
    return is_outside & (low <= 1 - values) & (1 - values <= high)


def _compute_statistics(images: Images) -> dict[str, NDArray[np.float32]]:
    is_border = np.ones(images.shape[1:], dtype=bool)
    is_border[1:-1, 1:-1] = False
    return {
        "darkest": images.min(axis=(1, 2)),
        "brightest": images.max(axis=(1, 2)),
        "background": np.median(images[:, is_border], axis=1),
        "mean": images.mean(axis=(1, 2)),
    }
