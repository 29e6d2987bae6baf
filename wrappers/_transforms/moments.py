"""Running moments and standardization in plain NumPy, for any rows.

Every operation, its order and its dtype give the same bits as SB3's; only Python's overhead is gone.
Statistics are any objects with `mean`, `var` and `count`, read afresh on every call.
"""

import importlib
import itertools
import math
from types import SimpleNamespace
from typing import Any, Protocol, TypeAlias

import numpy as np

#: The module built from _kernel.c, or None.
kernel: Any = None
_sum = np.add.reduce
_ZERO = np.zeros(())


#: An array with a value for each feature, or one number.
Features: TypeAlias = Any
#: A mean, a variance and a count.
Moments = tuple[Features, Features, float]


class Statistics(Protocol):
    mean: Features
    var: Features
    count: float


def updated(statistics: Statistics, batch: np.ndarray) -> Moments | None:
    """Return the mean, variance and count with `batch` folded in, or None if they would not be finite."""
    if kernel is not None:
        mean, var = statistics.mean, statistics.var
        new_mean, new_var = np.empty(batch.shape[1:]), np.empty(batch.shape[1:])
        finite = kernel.update(batch, mean, var, new_mean, new_var, statistics.count)
        if finite is not None:
            return (new_mean[()], new_var[()], statistics.count + len(batch)) if finite else None
    if batch.dtype.char == "d" or (batch.dtype.char == "f" and batch.ndim > 1):
        mean = _sum(batch, 0) / len(batch)
        if not _is_finite(mean):
            return None
        squares = batch - mean
        squares *= squares
        var = _sum(squares, 0) / len(batch)
    else:
        with np.errstate(invalid="ignore"):
            mean, var = batch.mean(0), batch.var(0)
    result = merged(statistics, mean, var, len(batch))
    return result if _is_finite(result[1]) else None


def _is_finite(values: Features) -> bool:
    # For a short vector, Python's sum is quicker than a call into NumPy.
    return math.isfinite(
        sum(values.tolist()) if values.ndim == 1 and len(values) < 64 else _sum(values, None) if values.ndim else values
    )


def merged(statistics: Statistics, mean: Features, var: Features, count: float) -> Moments:
    """Return the mean, variance and count with another sample's folded in, by Chan's formula."""
    before = statistics.count
    total = before + count
    gap = mean - statistics.mean
    spread = statistics.var * before + var * count + gap * gap * before * count / total
    return statistics.mean + gap * count / total, spread / total, total


def standardize(values: Features, mean: Features, var: Features, epsilon: float, clip: float) -> np.ndarray:
    """Return `(values - mean) / std`, clipped, as float32."""
    if kernel is not None and type(values) is np.ndarray:
        result = np.empty(values.shape, np.float32)
        if kernel.standardize(values, mean, var, result, epsilon, clip):
            return result
    return np.minimum(np.maximum((values - mean) / np.sqrt(var + epsilon), -clip), clip).astype(np.float32)


def rescale(rewards: Features, var: Features, epsilon: float, clip: float) -> np.ndarray:
    """Return `rewards / std`, clipped, as float32."""
    if kernel is not None and type(rewards) is np.ndarray:
        return standardize(rewards, _ZERO, var, epsilon, clip)
    return np.minimum(np.maximum(rewards / np.sqrt(var + epsilon), -clip), clip).astype(np.float32)


def _use_kernel_if_exact() -> None:
    """Switch to the compiled loops, if they were built and give this NumPy's bits on this machine.

    NumPy 1 never passes: it keeps float32 values in float32 when it combines them with a float64 scalar.
    """
    global kernel
    try:
        compiled = importlib.import_module("vecenv.wrappers._transforms._kernel")
    except ImportError:
        return

    def sample() -> list[bytes]:
        results: list[Any] = []
        for shape, dtype in itertools.product([(7, 5), (21, 1), (300, 2), (300,)], "fd"):
            batch = np.random.default_rng(0).normal(1, 3, shape).astype(dtype)
            statistics = SimpleNamespace(mean=np.full(shape[1:], 0.3), var=np.full(shape[1:], 1.7), count=3.1)
            mean, var, _ = updated(statistics, batch) or (None, None, None)
            results += [mean, var, standardize(batch, mean, var, 1e-8, 2.0)]
        return [result.tobytes() for result in results]

    expected, kernel = sample(), compiled
    if sample() != expected:
        kernel = None


_use_kernel_if_exact()
