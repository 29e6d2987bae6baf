"""Observations are arrays, or a dict or tuple of arrays. These functions treat the three alike."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

#: One observation or a batch of them: an array, or a dict or tuple of arrays, as the space has it.
Observations: TypeAlias = Any


def map_arrays(function: Callable[..., Any], first: Any, *rest: Any) -> Any:
    """Apply `function` to the matching arrays of several observations."""
    if isinstance(first, dict):
        return {key: function(value, *(other[key] for other in rest)) for key, value in first.items()}
    if isinstance(first, tuple):
        return tuple(function(*parts) for parts in zip(first, *rest))
    return function(first, *rest)


def take(batch: Any, rows: Any) -> Any:
    """Return `batch[rows]`."""
    return batch[rows] if type(batch) is np.ndarray else map_arrays(lambda array: array[rows], batch)


def put(batch: Any, rows: Any, values: Any) -> None:
    """Do `batch[rows] = values`."""
    map_arrays(lambda array, value: array.__setitem__(rows, value), batch, values)


def copy_of(batch: Any) -> Any:
    """Return the same values in fresh arrays."""
    return map_arrays(np.array, batch)


def stack(observations: Sequence[Any]) -> Any:
    """Make a batch of single observations."""
    return map_arrays(lambda *parts: np.array(parts), *observations)


def concatenate(batches: Sequence[Any]) -> Any:
    """Join batches end to end."""
    return map_arrays(lambda *parts: np.concatenate(parts), *batches)
