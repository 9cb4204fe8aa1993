"""A chi-square test of samples against their exact distribution."""

import numpy as np
import torch
from scipy.stats import chi2

# Rounding leaves less than this of a probability that is exactly zero, in float32 too.
MIN_POSSIBLE_PROBABILITY = 1e-13
MIN_EXPECTED_COUNT = 10


def assert_fits(samples, outcomes, probabilities, significance=1e-4):
    """Assert that `samples`, (shots, m), fit `outcomes`, (K, m), with `probabilities`, (K,)."""
    samples = _convert_to_array(samples)
    outcomes = _convert_to_array(outcomes)
    probabilities = _convert_to_array(probabilities).astype(float)
    assert len(samples) > 0
    assert samples.shape[1:] == outcomes.shape[1:]
    assert probabilities.shape == outcomes.shape[:1]
    assert abs(probabilities.sum() - 1) < 1e-4, f"the probabilities sum to {probabilities.sum()}"

    rows = np.concatenate([outcomes, samples]).reshape(len(outcomes) + len(samples), -1)
    keys = np.ascontiguousarray(rows).view(f"V{rows[0].nbytes}").ravel()
    _, first_rows, categories = np.unique(keys, return_index=True, return_inverse=True)
    weights = probabilities / probabilities.sum()
    category_probabilities = np.bincount(categories[: len(outcomes)], weights, len(first_rows))
    observed = np.bincount(categories[len(outcomes) :], minlength=len(first_rows))
    is_impossible = (observed > 0) & (category_probabilities < MIN_POSSIBLE_PROBABILITY)
    examples = rows[first_rows[is_impossible]][:5].tolist()
    assert not examples, f"impossible outcomes were drawn: {examples}"

    expected = category_probabilities * len(samples)
    bins, bin_count = _merge_rare_categories(expected)
    if bin_count < 2:
        assert len(samples) - expected.max() < 1, "there are too few samples to test"
        return
    expected = np.bincount(bins, expected)
    statistic = ((np.bincount(bins, observed) - expected) ** 2 / expected).sum()
    p_value = chi2.sf(statistic, bin_count - 1)
    assert p_value > significance, (
        f"chi-square is {statistic:.1f} on {bin_count - 1} degrees of freedom: p = {p_value:.2g}"
    )


def _convert_to_array(values):
    return np.asarray(values.detach().cpu() if isinstance(values, torch.Tensor) else values)


def _merge_rare_categories(expected):
    """Return each category's bin and the number of bins, each of `MIN_EXPECTED_COUNT` or more."""
    bins = np.empty(len(expected), int)
    bin_count = 0
    total = 0.0
    for category in np.argsort(expected, kind="stable"):
        bins[category] = bin_count
        total += expected[category]
        if total >= MIN_EXPECTED_COUNT:
            bin_count += 1
            total = 0.0
    # The categories that did not fill a bin join the last one.
    return np.minimum(bins, bin_count - 1), bin_count
