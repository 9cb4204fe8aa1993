"""Detecting another polarity or range in images that vary as photographs do."""

import numpy as np

from lightloom.challenge._training.pixel_statistics import Correction, PixelStatistics

GENERATOR = np.random.default_rng(0)
# Each image has its own exposure, from 40% to 100% of white.
EXPOSURES = 1 - 0.6 * GENERATOR.random((1200, 1, 1)) ** 2
IMAGES = (EXPOSURES * GENERATOR.random((1200, 8, 8))).astype(np.float32)
STATISTICS = PixelStatistics.from_images(IMAGES[:1000])


def test_images_like_the_training_images_pass_together_and_alone():
    assert not STATISTICS.find_mismatches(IMAGES[1000:]).any()
    assert not any(STATISTICS.find_mismatches(image[None])[0] for image in IMAGES[1000:])


def test_a_dim_sample_is_found_although_each_image_is_plausible():
    dim = IMAGES[1000:] / 2
    assert STATISTICS.find_mismatches(dim).all()
    assert STATISTICS.find_correction(dim) == Correction(invert=False, auto_contrast=True)


def test_auto_contrast_clips_the_noise_of_a_background_and_keeps_blank_images():
    ink = np.zeros((1, 5, 5), dtype=np.float32)
    ink[0, 2, 1:4] = (0.5, 1, 0.5)
    scan = 0.8 - 0.6 * ink
    scan[0, 0, 0] = 0.9
    blank = np.ones_like(ink)
    corrected = PixelStatistics.from_images(ink).correct_images(
        np.concatenate([scan, blank]), invert=True, auto_contrast=True
    )
    np.testing.assert_allclose(corrected, np.concatenate([ink, 1 - blank]), atol=1e-6)
