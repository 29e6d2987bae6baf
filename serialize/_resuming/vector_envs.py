"""Reaches each environment of a vector environment, wherever it runs."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
from stable_baselines3.common.callbacks import BaseCallback

from vecenv import _stock as sb3
from vecenv._backends.backend import Backend, scheduler_of
from vecenv._backends.chain import chain
from vecenv._backends.native.vec_env import NativeVecEnv
from vecenv._data.members import unique
from vecenv._engine.protocol import Call
from vecenv._engine.worker import InlineWorker
from vecenv.serialize._checkpoint.spaces import SpacesOnly


def venvs_of(model: Any, callbacks: Sequence[BaseCallback]) -> dict[str, sb3.VecEnv]:
    """Return the model's, as "env", and then those of the callbacks, by the names of their attributes."""
    found, backends = {"env": model.env}, [chain(model.env)[0]]
    for callback in callbacks:
        for attribute, venv in vars(callback).items():
            if isinstance(venv, sb3.VecEnv) and (backend := chain(venv)[0]) not in backends:
                found[unique(f"{type(callback).__name__}.{attribute}", found)] = venv
                backends.append(backend)
    return found


def local_envs(venv: sb3.VecEnv) -> list[gym.Env | None]:
    """Return each environment that is in this process, and None for each in a worker. Empty if none can be reached."""
    backend = chain(venv)[0]
    if isinstance(backend, Backend):
        owners = enumerate(backend._scheduler.owners)
        return [each.shard.envs[index] if isinstance(each, InlineWorker) else None for index, each in owners]
    if isinstance(backend, NativeVecEnv) and type(backend.envs.unwrapped) is gym.vector.SyncVectorEnv:
        return list(backend.envs.unwrapped.envs)
    return list(backend.envs) if isinstance(backend, sb3.DummyVecEnv) else []


def hides_environments(venv: sb3.VecEnv) -> bool:
    """Whether it runs Python environments that cannot be reached. Those of a C++ engine or a cluster start anew."""
    backend = chain(venv)[0]
    if isinstance(backend, NativeVecEnv):
        return isinstance(
            backend.envs.unwrapped, gym.vector.AsyncVectorEnv | gym.vector.SyncVectorEnv
        ) and not local_envs(venv)
    return not (local_envs(venv) or isinstance(backend, SpacesOnly))


def remote_processes(venv: sb3.VecEnv) -> list[range]:
    """The environments of each of its workers."""
    backend = chain(venv)[0]
    workers = backend._scheduler.workers if isinstance(backend, Backend) else []
    return [worker.indices for worker in workers if not isinstance(worker, InlineWorker)]


def call_on_env(
    venv: sb3.VecEnv, index: int, function: Callable[..., Any], *args: object, replay_as: str | None = None
) -> Any:
    """Call `function(env, *args)` beside one environment.

    :param replay_as: as for the scheduler's `call`.
    """
    if not isinstance(backend := chain(venv)[0], Backend):
        return function(local_envs(venv)[index], *args)
    call = Call("the keeping of its state", function, args)
    return scheduler_of(backend, "resumable_learn").call([index], call, replay_as)[0]
