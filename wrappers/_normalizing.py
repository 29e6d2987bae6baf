"""Normalization in plain NumPy, for any rows. Training, inference and collection all use it.

Every operation, its order and its dtype give the same bits as SB3's; only Python's overhead is gone.
Statistics are any objects with `mean`, `var` and `count`, read afresh on every call.
"""

import math
from typing import Any, Protocol

import numpy as np

_sum = np.add.reduce


class Statistics(Protocol):
    mean: Any
    var: Any
    count: Any


def batch_moments(batch: np.ndarray) -> tuple[Any, Any] | None:
    """Return the mean and variance over rows, or None if either is not finite."""
    if batch.dtype.char in "fd" and batch.ndim > 1:
        mean = _sum(batch, 0)
        mean /= len(batch)
        if not math.isfinite(_sum(mean, None)):
            return None
        squares = batch - mean
        squares *= squares
        var = _sum(squares, 0)
        var /= len(batch)
    else:
        with np.errstate(invalid="ignore"):
            mean, var = batch.mean(0), batch.var(0)
    return (mean, var) if math.isfinite(_sum(var, None)) else None


def merge(statistics: Statistics, mean: Any, var: Any, count: float) -> None:
    """Fold a batch's moments into `statistics`, by Chan's formula. The old arrays are left as they were."""
    before = statistics.count
    total = before + count
    gap = mean - statistics.mean
    statistics.mean = statistics.mean + gap * count / total
    statistics.var = (statistics.var * before + var * count + gap * gap * before * count / total) / total
    statistics.count = total


def merge_numbers(statistics: Statistics, numbers: np.ndarray) -> None:
    """Fold in a vector of float64, such as the returns."""
    mean = _sum(numbers) / len(numbers)
    squares = numbers - mean
    squares *= squares
    merge(statistics, mean, _sum(squares) / len(numbers), len(numbers))


def standardize(values: Any, mean: Any, var: Any, epsilon: float, clip: float) -> np.ndarray:
    """Return `(values - mean) / std`, clipped, in float64."""
    return np.minimum(np.maximum((values - mean) / np.sqrt(var + epsilon), -clip), clip)


def rescale(rewards: Any, var: Any, epsilon: float, clip: float) -> np.ndarray:
    """Return `rewards / std`, clipped."""
    return np.minimum(np.maximum(rewards / np.sqrt(var + epsilon), -clip), clip)


def normalize(observation: Any, statistics: Any, epsilon: float, clip: float) -> Any:
    """Standardize an array, or the keys of a dict that have statistics, to float32."""
    if not isinstance(statistics, dict):
        return standardize(observation, statistics.mean, statistics.var, epsilon, clip).astype(np.float32)
    return {
        key: normalize(value, statistics[key], epsilon, clip) if key in statistics else value
        for key, value in observation.items()
    }
