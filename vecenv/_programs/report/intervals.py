"""95% intervals for a mean over runs. With few runs, a bootstrap's would be too narrow."""

from collections.abc import Sequence

import numpy as np
from scipy.special import stdtrit

Interval = tuple[float, float]
_QUANTILE = 0.975


def half_width(values: np.ndarray) -> np.ndarray:
    """Student's, over the first axis."""
    return stdtrit(len(values) - 1, _QUANTILE) * values.std(0, ddof=1) / np.sqrt(len(values))


def of_mean(values: Sequence[float]) -> Interval | None:
    if len(values) < 2:
        return None
    mean, half = np.mean(values), half_width(np.array(values))
    return float(mean - half), float(mean + half)


def of_difference(values: Sequence[float], first: Sequence[float]) -> Interval | None:
    """Welch's, which allows the two groups different spreads."""
    if min(len(values), len(first)) < 2:
        return None
    sizes = np.array([len(values), len(first)])
    variances = np.array([np.var(values, ddof=1), np.var(first, ddof=1)]) / sizes
    total, difference = variances.sum(), np.mean(values) - np.mean(first)
    half = stdtrit(1 / ((variances / total) ** 2 / (sizes - 1)).sum(), _QUANTILE) * np.sqrt(total) if total else 0
    return float(difference - half), float(difference + half)
