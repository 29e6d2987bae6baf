"""Observations are arrays, or a dict or tuple of arrays. These functions treat the three alike."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vecenv._types import EnvSelection, Key, Observations


def by_key(value: Any) -> dict[Key, Any]:
    """Return a Dict's parts, or anything else as the one part with the key None. `parts.get(None, parts)` undoes it."""
    return value if isinstance(value, dict) else {None: value}


def map_arrays(function: Callable[..., object], first: Observations, *rest: Observations) -> Observations:
    """Apply `function` to the matching arrays of several observations."""
    if isinstance(first, dict):
        return {key: function(value, *(other[key] for other in rest)) for key, value in first.items()}
    if isinstance(first, tuple):
        return tuple(function(*parts) for parts in zip(first, *rest))
    return function(first, *rest)


def take(batch: Observations, rows: EnvSelection | int | slice) -> Observations:
    """Return `batch[rows]`."""
    return batch[rows] if type(batch) is np.ndarray else map_arrays(lambda array: array[rows], batch)


def put(batch: Observations, rows: EnvSelection | int | slice, values: Observations) -> None:
    """Do `batch[rows] = values`."""
    map_arrays(lambda array, value: array.__setitem__(rows, value), batch, values)


def copy_of(batch: Observations) -> Observations:
    """Return the same values in fresh arrays."""
    return map_arrays(np.array, batch)


def stack(observations: Sequence[Observations]) -> Observations:
    """Make a batch of single observations."""
    return map_arrays(lambda *parts: np.array(parts), *observations)


def concatenate(batches: Sequence[Observations]) -> Observations:
    """Join batches end to end."""
    return map_arrays(lambda *parts: np.concatenate(parts), *batches)
