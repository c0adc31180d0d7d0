import itertools

import numpy as np
import pytest
from scipy import stats

from offline_replay.experiments.score_statistics import bootstrap_interval, interquartile_mean


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([7], 7),
        ([1, 2, 9], 4),
        ([100, 1, 4, 2], 3),
        ([-50, 1, 2, 6, 1000], 3),
        ([0, 1, 2, 3, 4, 10, 99], 4),
        ([8, 7, 6, 5, 4, 3, 200, -100], 5.5),
    ],
)
def test_interquartile_mean_of_worked_examples(scores, expected):
    assert interquartile_mean(scores) == expected


@pytest.mark.parametrize("seeds", range(1, 14))
def test_interquartile_mean_is_scipys_trimmed_mean(seeds):
    scores = np.random.default_rng(seeds).exponential(size=(6, seeds))
    np.testing.assert_allclose(interquartile_mean(scores), stats.trim_mean(scores, 0.25, axis=-1))


def test_interval_of_worked_examples():
    # Drawing the lowest seed every time has a chance of 1/4 and 1/27: more than 2.5%.
    assert bootstrap_interval([3, 5]) == (3, 5)
    assert bootstrap_interval([1, 2, 9]) == (1, 9)
    # The outlier is drawn twice or more in 26% of resamples, 3 times in 5.8%, and 4 in 0.7%.
    assert bootstrap_interval([0, 0, 0, 0, 30]) == (0, 20)
    assert bootstrap_interval([4, 4, 4]) == (4, 4)
    assert bootstrap_interval([4]) is None


def test_interval_cuts_the_tails_of_all_possible_resamples():
    scores = [1.0, 2.3, 4.1, 7.9, 12.7, 31.0]
    every = stats.trim_mean(list(itertools.product(scores, repeat=6)), 0.25, axis=-1)
    for end, tail in zip(bootstrap_interval(scores), (0.025, 0.975), strict=True):
        assert np.quantile(every, tail - 0.006) <= end <= np.quantile(every, tail + 0.006)


def test_interval_agrees_with_scipy():
    scores = np.random.default_rng(0).normal(100, 20, size=20)
    theirs = stats.bootstrap(
        (scores,),
        lambda sample, axis: stats.trim_mean(sample, 0.25, axis=axis),
        method="percentile",
        n_resamples=50_000,
        random_state=np.random.default_rng(1),
    ).confidence_interval
    tolerance = 0.02 * (theirs.high - theirs.low)
    assert bootstrap_interval(scores) == pytest.approx(tuple(theirs), abs=tolerance)


def test_interval_depends_on_the_seed_and_not_on_the_order():
    scores = np.random.default_rng(0).normal(size=12)
    assert bootstrap_interval(scores, 3) == bootstrap_interval(scores[::-1], 3)
    assert bootstrap_interval(scores, 3) != bootstrap_interval(scores, 4)
