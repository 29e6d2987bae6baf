"""Reaches each environment of a vector environment, wherever it runs."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
from stable_baselines3.common import vec_env as sb3
from stable_baselines3.common.callbacks import BaseCallback

from vecenv._backends.backend import Backend, scheduler_of
from vecenv._backends.native.vec_env import NativeVecEnv
from vecenv._engine.protocol import Call
from vecenv._engine.worker import InlineWorker
from vecenv.wrappers._layer import chain


def venvs_of(model: Any, callbacks: Sequence[BaseCallback]) -> dict[str, sb3.VecEnv]:
    """Return the model's, as "env", and then those of the callbacks, by the names of their attributes."""
    found, backends = {"env": model.env}, [chain(model.env)[0]]
    for callback in callbacks:
        for attribute, venv in vars(callback).items():
            if isinstance(venv, sb3.VecEnv) and (backend := chain(venv)[0]) not in backends:
                found[unique(f"{type(callback).__name__}.{attribute}", found)] = venv
                backends.append(backend)
    return found


def unique(name: str, taken: dict[str, Any]) -> str:
    return unique(f"{name}'", taken) if name in taken else name


def local_envs(venv: sb3.VecEnv) -> list[gym.Env | None]:
    """Return each environment that is in this process, and None for each in a worker. Empty if none can be reached."""
    backend = chain(venv)[0]
    if isinstance(backend, Backend):
        owners = enumerate(backend._scheduler.owners)
        return [each.shard.envs[index] if isinstance(each, InlineWorker) else None for index, each in owners]
    if isinstance(backend, NativeVecEnv) and type(backend.envs) is gym.vector.SyncVectorEnv:
        return list(backend.envs.envs)
    return list(backend.envs) if isinstance(backend, sb3.DummyVecEnv) else []


def each_env(
    venv: sb3.VecEnv,
    function: Callable[..., Any],
    arguments: Callable[[int, bool], tuple[Any, ...]] = lambda index, is_local: (),
    replay_as: str | None = None,
) -> list[Any]:
    """Call `function(env, *arguments(index, is_local))` beside each environment that can be reached.

    :param replay_as: as for the scheduler's `call`.
    """
    backend, results = chain(venv)[0], []
    for index, env in enumerate(local_envs(venv)):
        args = arguments(index, env is not None)
        if isinstance(backend, Backend):
            call = Call("the keeping of its state", function, args)
            results += scheduler_of(backend, "resumable_learn").call([index], call, replay_as)
        else:
            results.append(function(env, *args))
    return results
