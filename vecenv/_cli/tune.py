"""`vecenv tune`."""

import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import gymnasium as gym
import numpy as np

from vecenv._backends.dummy_vec_env import DummyVecEnv
from vecenv._backends.make_vec_env import make_atari_env, make_vec_env
from vecenv._backends.subproc_vec_env import SubprocVecEnv
from vecenv._cli.environments import find_env
from vecenv._cli.progress import with_progress
from vecenv._engine.placement import usable_cores

_ROUNDS = 3


def _arrangements(n_envs: int) -> list[dict[str, Any] | None]:
    """Arguments for `SubprocVecEnv`, or None for `DummyVecEnv`."""
    cores = usable_cores()
    counts = sorted({min(count, n_envs) for count in (max(cores // 2, 2), cores, 2 * cores, n_envs)})
    beside_caller = [{"n_workers": count - 1, "step_in_caller": True} for count in counts if 1 < count <= cores]
    return [None, *beside_caller, *({"n_workers": count} for count in counts if n_envs > 1)]


def _is_atari(env: Any) -> bool:
    """Games are timed with `make_atari_env`, so that the engines all do the same work."""
    return isinstance(env, str) and env in gym.registry and "game" in gym.spec(env).kwargs and bool(find_spec("cv2"))


def _native_engines(env: Any) -> list[str]:
    """Those that are installed, and have this environment."""
    if _is_atari(env):
        if not isinstance(gym.spec(env).kwargs.get("frameskip"), int):
            return []
        return ["ale", "envpool"] if find_spec("envpool") else ["ale"]
    return ["envpool"] if find_spec("envpool") and env in import_module("envpool").list_all_envs() else []


def _steps_per_second(env: Any, n_envs: int, options: Any, seconds: float) -> float:
    with ExitStack() as stack:
        maker: Callable[..., Any] = make_atari_env if _is_atari(env) else make_vec_env
        if isinstance(options, str):
            venv = maker(env, n_envs, 0, vec_env_cls=options)
        else:
            venv = maker(env, n_envs, 0, vec_env_cls=SubprocVecEnv if options else DummyVecEnv, vec_env_kwargs=options)
        stack.callback(venv.close)
        batches: list[Any] = [[venv.action_space.sample() for _ in range(n_envs)] for _ in range(16)]
        if venv.action_space.shape is not None:
            batches = [np.array(batch) for batch in batches]
        venv.reset()
        venv.step(batches[0])
        steps, start = 0, time.perf_counter()
        while steps < 2 or time.perf_counter() - start < seconds:
            venv.step(batches[steps % len(batches)])
            steps += 1
        return steps * n_envs / (time.perf_counter() - start)


def tune(env_id: str, n_envs: int, seconds: float) -> None:
    """Time each arrangement in turns, one alive at a time, and print the fastest as code."""
    env = find_env(env_id)
    arrangements = _arrangements(n_envs)
    rates: list[list[float]] = [[] for _ in arrangements]
    for position, options in with_progress(list(enumerate(arrangements)) * _ROUNDS, "Measuring"):
        rates[position].append(_steps_per_second(env, n_envs, options, seconds / _ROUNDS))
    ranked = sorted(zip(map(statistics.median, rates), arrangements), key=lambda pair: -pair[0])
    for rate, options in ranked:
        settings = ", ".join(f"{key}={value}" for key, value in (options or {}).items())
        print(f"{rate:12,.0f} steps/s  {f'SubprocVecEnv({settings})' if options else 'DummyVecEnv'}")
    best = ranked[0][1]
    if not best or best["n_workers"] < n_envs:
        print("\nEnvironments then share a process, which is wrong for a simulator with process-wide state.")
    maker = "make_atari_env" if _is_atari(env) else "make_vec_env"
    for engine in _native_engines(env):
        rate = statistics.median(_steps_per_second(env, n_envs, engine, seconds / _ROUNDS) for _ in range(_ROUNDS))
        print(f'\n{rate:12,.0f} steps/s  vec_env_cls="{engine}": another implementation, with other numbers')
    backend = "SubprocVecEnv" if best else "DummyVecEnv"
    print(f"\nfrom vecenv import {backend}, {maker}")
    module, _, function = env_id.rpartition(":")
    if callable(env):
        print(f"from {module} import {function}")
    extra = f", vec_env_kwargs={best}" if best else ""
    source = function if callable(env) else repr(env)
    print(f"venv = {maker}({source}, n_envs={n_envs}, vec_env_cls={backend}{extra})")
