"""Summaries of a few seeds' scores. Seeds are the last axis."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

CONFIDENCE = 0.95
RESAMPLES = 10_000


def interquartile_mean(scores: ArrayLike) -> NDArray[np.float64]:
    """The mean without the lowest and the highest quarter, each rounded down to whole seeds."""
    ordered = np.sort(np.asarray(scores, np.float64), axis=-1)
    count = ordered.shape[-1]
    return np.asarray(ordered[..., count // 4 : count - count // 4].mean(axis=-1))


def bootstrap_interval(scores: ArrayLike, seed: int = 0) -> tuple[float, float] | None:
    """The percentile interval of the interquartile mean. One score has none."""
    ordered = np.sort(np.asarray(scores, np.float64))  # so that the runs' order cannot matter
    if len(ordered) < 2:
        return None
    resampled = np.random.default_rng(seed).choice(ordered, (RESAMPLES, len(ordered)))
    tail = (1 - CONFIDENCE) / 2
    low, high = np.quantile(interquartile_mean(resampled), [tail, 1 - tail])
    return float(low), float(high)
