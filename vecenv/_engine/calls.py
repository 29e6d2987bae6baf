"""What `get_attr` and its kin run beside each environment."""

import inspect
from collections.abc import Callable
from operator import is_
from typing import Any

import gymnasium as gym
from gymnasium.wrappers.utils import RunningMeanStd

from vecenv._data.members import members_of
from vecenv._engine import description
from vecenv._engine.attributes import attributes_of
from vecenv._engine.shard import Replacement

_ABSENT = object()


def spaces_and_description(env: gym.Env) -> tuple[gym.Space, gym.Space, dict[str, Any], description.Description]:
    found = description.description_of_env(env)
    found["attributes"] = attributes_of(env)
    return env.observation_space, env.action_space, env.metadata, found


def get_attr(env: gym.Env, name: str) -> object:
    return env.get_wrapper_attr(name)


def has_attr(env: gym.Env, name: str) -> bool:
    """As in SB3, it agrees with `get_attr`. `has_wrapper_attr` would miss a wrapper's own `get_wrapper_attr`."""
    try:
        get_attr(env, name)
    except AttributeError:
        return False
    return True


def set_attr(env: gym.Env, name: str, value: object) -> None:
    """A wrapper that only passes the attribute on, by `__getattr__` or a read-only property, does not have it."""
    for member in members_of(env):
        found = inspect.getattr_static(member, name, _ABSENT)
        passes_on = isinstance(member, gym.Wrapper) and isinstance(found, property) and found.fset is None
        if found is not _ABSENT and not (passes_on and has_attr(member.env, name)):
            return setattr(member, name, value)
    setattr(env, name, value)


def env_method(env: gym.Env, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    return env.get_wrapper_attr(name)(*args, **kwargs)


def watched_method(env: gym.Env, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, bool]:
    """Also return whether the call was a command: it returned nothing, or it assigned to an attribute."""
    members = members_of(env)
    before = [list(vars(member).values()) for member in members]
    value = env_method(env, name, args, kwargs)
    after = [vars(member).values() for member in members]
    same = all(len(old) == len(new) and all(map(is_, old, new)) for old, new in zip(before, after))
    return value, value is None or not same


def call_or_get(env: gym.Env, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    value = env.get_wrapper_attr(name)
    return value(*args, **kwargs) if callable(value) else value


def is_wrapped(env: gym.Env, wrapper_class: type) -> bool:
    return any(isinstance(wrapper, wrapper_class) for wrapper in members_of(env)[:-1])


class FrozenStatistics(RunningMeanStd):
    """For Gymnasium's `NormalizeObservation`, at play."""

    def update(self, x: Any) -> None:
        pass


def normalizer_of(env: gym.Env) -> tuple[RunningMeanStd, float]:
    """The statistics and the epsilon of Gymnasium's `NormalizeObservation`."""
    wrapper = next(each for each in members_of(env) if isinstance(each, gym.wrappers.NormalizeObservation))
    return wrapper.obs_rms, wrapper.epsilon


def wrap(env: gym.Env, wrapper: Callable[[gym.Env], gym.Env]) -> Replacement:
    return Replacement(wrapper(env))
