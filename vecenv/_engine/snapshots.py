"""Copies of what an environment returned, safe from its next step or reset."""

from collections import OrderedDict
from copy import deepcopy
from typing import Any

import numpy as np

from vecenv._engine.failures import ContractError

_NUMPY_SCALARS = {np.dtype(code).type for code in "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]}
_IMMUTABLE = frozenset({bool, int, float, complex, str, bytes, type(None), *_NUMPY_SCALARS})


def snapshot(value: Any, depth: int = 0) -> Any:
    """`deepcopy`, several times faster for the plain data that infos and observations hold."""
    kind = type(value)
    if kind in _IMMUTABLE:
        return value
    if kind is np.ndarray and not value.dtype.hasobject:
        return value.copy("K")
    if depth < 4:  # deeper data may be cyclic
        if kind is dict:
            return {key: item if type(item) in _IMMUTABLE else snapshot(item, depth + 1) for key, item in value.items()}
        if kind is OrderedDict:
            return OrderedDict(snapshot(dict(value), depth))
        if kind is list or kind is tuple:
            return kind([item if type(item) in _IMMUTABLE else snapshot(item, depth + 1) for item in value])
    return deepcopy(value)


def snapshot_info(info: Any) -> dict[str, Any]:
    """Copy an info, naming the key of a value that cannot be copied."""
    if type(info) is dict:
        copy = info.copy()
        if _IMMUTABLE.issuperset(map(type, info.values())):
            return copy
    elif hasattr(info, "items"):
        return deepcopy(info)
    else:
        raise ContractError(f"returned {info!r:.100} as its info. Return a dict; {{}} will do.", TypeError)
    for key, value in info.items():
        if type(value) not in _IMMUTABLE:
            try:
                copy[key] = snapshot(value)
            except Exception as error:
                raise bad_info_value(key, error) from error
    return copy


def bad_info_value(key: object, error: Exception) -> ContractError:
    """The error for an info value that can be neither copied nor pickled."""
    return ContractError(
        f"returned info[{key!r}], which cannot be copied ({error}). Leave it out, or put plain data there.", TypeError
    )
