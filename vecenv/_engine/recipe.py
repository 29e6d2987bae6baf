"""How `make_vec_env` builds one environment. This is what a worker unpickles, so it imports no torch."""

import copy
import dataclasses
import inspect
import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np

from vecenv._engine.compatibility import as_gymnasium
from vecenv._engine.description import MADE_BY, MADE_WITH, plain_arguments
from vecenv._engine.shard import REBUILDING

Wrapper = Callable[..., gym.Env]


@dataclasses.dataclass
class Recipe:
    """The `env_fn` of the environment numbered `rank`."""

    env_id: str | Callable[..., gym.Env]
    env_kwargs: dict[str, Any]
    rank: int
    seed: int | None
    in_evaluation: bool
    monitor: Wrapper
    monitor_dir: str | None
    monitor_kwargs: dict[str, Any]
    wrappers: Sequence[tuple[Wrapper, dict[str, Any]]]

    def __call__(self) -> gym.Env:
        env = self._make()
        if self.seed is not None:
            env.action_space.seed(self.seed + self.rank)
        env = self._monitored(env)
        for wrapper, kwargs in self.wrappers:
            inner, env = env, wrapper(env, **copy_config(kwargs))
            if type(env) is wrapper:
                vars(env)[MADE_BY] = wrapper, kwargs, inner
        return env

    def _make(self) -> gym.Env:
        if isinstance(self.env_id, str):
            try:
                return gym.make(self.env_id, **{"render_mode": "rgb_array", **copy_config(self.env_kwargs)})
            except TypeError:
                if "render_mode" in self.env_kwargs or _declares_render_mode(self.env_id):
                    raise  # a second try would run the constructor twice
                return gym.make(self.env_id, **copy_config(self.env_kwargs))
        kwargs = copy_config(self.env_kwargs)
        with suppress(ValueError, TypeError):  # some callables have no signature
            if "in_evaluation" in inspect.signature(self.env_id).parameters:
                kwargs.setdefault("in_evaluation", self.in_evaluation)
        plain = {name: found[name] for name, value in kwargs.items() if (found := plain_arguments({name: value}))}
        env = as_gymnasium(self.env_id(**kwargs))
        vars(env.unwrapped)[MADE_WITH] = plain, type(env.unwrapped) is self.env_id and len(plain) == len(kwargs)
        return env

    def _monitored(self, env: gym.Env) -> gym.Env:
        if self.monitor_dir is None:
            return self.monitor(env, filename=None, **self.monitor_kwargs)
        os.makedirs(self.monitor_dir, exist_ok=True)
        path = os.path.join(self.monitor_dir, str(self.rank))
        if REBUILDING.get():
            # A replacement goes on with its predecessor's log, and its clock.
            with suppress(OSError, ValueError), open(f"{path}.monitor.csv") as log:
                start = json.loads(log.readline()[1:])["t_start"]
                env = self.monitor(env, filename=path, **{**self.monitor_kwargs, "override_existing": False})
                env.t_start = start  # type: ignore[attr-defined]
                return env
        return self.monitor(env, filename=path, **self.monitor_kwargs)


def _declares_render_mode(env_id: str) -> bool:
    with suppress(gym.error.Error, ValueError, TypeError):  # an id without its version, or no signature
        creator: Any = gym.spec(env_id.rpartition(":")[2]).entry_point
        creator = gym.envs.registration.load_env_creator(creator) if isinstance(creator, str) else creator
        return creator is not None and "render_mode" in inspect.signature(creator).parameters
    return False


def copy_config(config: Any) -> Any:
    """Copy configuration data at every depth. Live objects in it, such as an opponent's model, stay shared."""
    memo: dict[int, Any] = {}  # deepcopy returns what it finds here as it is
    seen, queue = set(), [config]
    while queue:
        value = queue.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, dict):
            queue += [*value, *value.values()]
        elif isinstance(value, list | tuple | set):
            queue += value
        elif isinstance(value, SimpleNamespace) or (dataclasses.is_dataclass(value) and not isinstance(value, type)):
            queue += getattr(value, "__dict__", {}).values()
        elif not (type(value) is np.ndarray and value.flags.writeable and not value.dtype.hasobject):
            memo[id(value)] = value
    return copy.deepcopy(config, memo)
