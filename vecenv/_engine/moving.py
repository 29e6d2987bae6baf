"""Moves environments from a worker into the caller, where that is known to change no bit."""

import csv
import io
import pickle
from typing import Any

import gymnasium as gym
from gymnasium.utils import EzPickle

from vecenv._engine.description import members_of
from vecenv._engine.keeping.environments import TRANSPARENT, is_kept

_WRAPPERS = ("gymnasium.wrappers.", "stable_baselines3.common.", "rl_zoo3.gym_patches")


def _reopened(path: str) -> io.TextIOWrapper:
    return open(path, "a", newline="\n")


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, logs: dict[int, Any]) -> None:
        super().__init__(file, 5)
        self._logs = logs

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, EzPickle):  # its own pickle holds only the constructor's arguments
            return object.__new__, (type(value),), vars(value), None, None, _set_attributes
        if isinstance(value, csv.DictWriter) and id(value) in self._logs:
            return csv.DictWriter, (self._logs[id(value)], value.fieldnames)
        if any(value is file for file in self._logs.values()):
            return _reopened, (value.name,)
        return NotImplemented


def _set_attributes(instance: object, attributes: dict[str, Any]) -> None:
    vars(instance).update(attributes)


def packed(env: gym.Env) -> bytes | None:
    """Return a pickle of `env` with all of its state, or None if it is not known to have no other."""
    *wrappers, base = members_of(env)
    if is_kept(env) or not type(base).__module__.startswith(TRANSPARENT):
        return None
    if not all(type(wrapper).__module__.startswith(_WRAPPERS) for wrapper in wrappers):
        return None
    writers = filter(None, (vars(wrapper).get("results_writer") for wrapper in wrappers))
    try:
        _Pickler(file := io.BytesIO(), {id(each.logger): each.file_handler for each in writers}).dump(env)
    except Exception:  # such as a window that it has opened
        return None
    return file.getvalue()
