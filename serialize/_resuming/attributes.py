"""Copies the state out of an object that the script built, and back into the one that it builds next time."""

import random
from collections import deque
from collections.abc import Container
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import StackedObservations

from vecenv.wrappers._replay_view import ReplayView

_DATA = bool | int | float | str | bytes | np.generic | np.random.Generator | np.random.RandomState | random.Random
#: Objects whose attributes are state. Any other object is taken for a setting, which the script makes again.
_STATEFUL = ActionNoise | RunningMeanStd | StackedObservations | ReplayView
_ATTRIBUTES, _WEIGHTS = "vecenv.attributes", "vecenv.weights"


class _NotState(Exception):
    """A value is, or holds, something other than data."""


def capture(instance: object, skipped: Container[str] = ()) -> dict[str, Any]:
    """Return the attributes that hold data, generators, torch modules or optimizers. Arrays are not copied."""
    state = {}
    for name, value in vars(instance).items():
        try:
            if name not in skipped:
                state[name] = _captured(value)
        except (_NotState, RecursionError):
            continue
    return state


def _captured(value: Any) -> Any:
    if value is None or isinstance(value, _DATA) or (type(value) is np.ndarray and not value.dtype.hasobject):
        return value
    if isinstance(value, torch.Tensor):
        return value.detach()
    if isinstance(value, torch.nn.Module | torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler):
        return {_WEIGHTS: value.state_dict()}
    if isinstance(value, _STATEFUL):
        return {_ATTRIBUTES: capture(value)}
    if type(value) is list:
        return list(map(_captured, value))
    if type(value) is dict:
        return {key: _captured(item) for key, item in value.items()}
    if isinstance(value, tuple | set | deque | dict):  # kept whole, so only if all is data
        for item in value.values() if isinstance(value, dict) else value:
            if _is_marked(_captured(item)):
                raise _NotState
        if getattr(value, "default_factory", None) in (None, int, float, list, dict, set):
            return value
    raise _NotState


def _is_marked(value: Any) -> bool:
    return type(value) is dict and (_WEIGHTS in value or _ATTRIBUTES in value)


def restore(instance: object, state: dict[str, Any]) -> None:
    """The inverse of `capture`. Objects and tensors are changed in place, since others may refer to them."""
    for name, saved in state.items():
        vars(instance)[name] = _restored(vars(instance).get(name), saved)


def _restored(current: Any, saved: Any) -> Any:
    if _is_marked(saved):
        if current is not None:
            current.load_state_dict(saved[_WEIGHTS]) if _WEIGHTS in saved else restore(current, saved[_ATTRIBUTES])
        return current
    if isinstance(saved, torch.Tensor) and isinstance(current, torch.Tensor) and current.shape == saved.shape:
        current.data.copy_(saved)
        return current
    if type(saved) is list and type(current) is list and len(saved) == len(current):
        return list(map(_restored, current, saved))
    if type(saved) is dict and type(current) is dict:
        return {key: _restored(current.get(key), item) for key, item in saved.items()}
    return saved
