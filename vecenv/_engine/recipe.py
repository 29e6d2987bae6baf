"""How `make_vec_env` builds one environment. This is what a worker unpickles, so it imports no torch."""

import dataclasses
import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from vecenv._code.signatures import parameters_of
from vecenv._data.members import members_of
from vecenv._engine.compatibility import as_gymnasium, is_known_task, is_self_contained_wrapper
from vecenv._engine.description import MADE_BY, MADE_WITH, TRAINING_ONLY, recorded_arguments
from vecenv._engine.shard import REBUILDING
from vecenv._state.kinds import PLAIN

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
    #: How many of those, the last ones, are `train_wrappers`.
    n_training_only: int = 0

    def is_self_contained(self) -> bool:
        """Whether it is known to give the same results in any process: none of it is the user's code, or can change."""
        arguments = [self.env_kwargs, self.monitor_kwargs, *(kwargs for _, kwargs in self.wrappers)]
        source = self.env_id
        if isinstance(source, partial) and source.func is gym.make and len(source.args) == 1:
            arguments.append(source.keywords)
            source = source.args[0]
        return (
            is_known_task(source)
            and all(kwargs.get("render_mode") != "human" for kwargs in arguments)
            and all(is_self_contained_wrapper(wrapper) for wrapper, _ in self.wrappers)
            and all(_is_constant(value) for kwargs in arguments for value in kwargs.values())
        )

    def __call__(self) -> gym.Env:
        env = self._make()
        if self.seed is not None:
            env.action_space.seed(self.seed + self.rank)
        inner, env = env, self._monitored(env)
        setattr(env, MADE_BY, (self.monitor, {}, inner))  # `vars` would slow every later access to its attributes
        for position, (wrapper, kwargs) in enumerate(self.wrappers):
            inner, env = env, wrapper(env, **kwargs)
            if type(env) is wrapper:
                vars(env)[MADE_BY] = wrapper, kwargs, inner
            if position >= len(self.wrappers) - self.n_training_only:
                for member in members_of(env)[: -len(members_of(inner))]:
                    vars(member)[TRAINING_ONLY] = True
        return env

    def _make(self) -> gym.Env:
        if isinstance(self.env_id, str):
            try:
                return gym.make(self.env_id, **{"render_mode": "rgb_array", **self.env_kwargs})
            except TypeError:
                if "render_mode" in self.env_kwargs or _declares_render_mode(self.env_id):
                    raise  # a second try would run the constructor twice
                return gym.make(self.env_id, **self.env_kwargs)
        kwargs = dict(self.env_kwargs)
        if "in_evaluation" in parameters_of(self.env_id):
            kwargs.setdefault("in_evaluation", self.in_evaluation)
        recorded = recorded_arguments(kwargs)
        env = as_gymnasium(self.env_id(**kwargs))
        vars(env.unwrapped)[MADE_WITH] = recorded, type(env.unwrapped) is self.env_id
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
    with suppress(gym.error.Error, ValueError):  # an id without its version
        creator: Any = gym.spec(env_id.rpartition(":")[2]).entry_point
        creator = gym.envs.registration.load_env_creator(creator) if isinstance(creator, str) else creator
        return "render_mode" in parameters_of(creator)
    return False


def _is_constant(value: object) -> bool:
    if type(value) is tuple:
        return all(map(_is_constant, value))
    return type(value) in PLAIN or isinstance(value, np.generic | os.PathLike)
