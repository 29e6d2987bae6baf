"""Times an environment's step in an isolated copy of the process, so that the environment itself is untouched."""

import pickle
import statistics
import time
from typing import NamedTuple

import gymnasium as gym

from vecenv._engine.isolation import run_isolated
from vecenv._platform import LINUX

_BUDGET_SECONDS = 0.05


class StepCost(NamedTuple):
    """The typical time of one step, and the share of the time that went on computing rather than waiting."""

    seconds: float
    computing: float
    #: What it takes to pickle one info and load it again.
    info_seconds: float = 0.0


def measure_step(env: gym.Env) -> StepCost | None:
    """Return what a step of `env` costs, or None if that cannot be found out safely."""
    if not LINUX or env.render_mode == "human":
        return None
    return run_isolated(lambda: _time_steps(env), seconds=2)


def _time_steps(env: gym.Env) -> StepCost:
    import resource

    env.reset(seed=0)
    times: list[float] = []
    info_times: list[float] = []
    start, computed = time.perf_counter(), time.process_time()
    sleeps = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
    while len(times) < 3 or (len(times) < 200 and time.perf_counter() - start < _BUDGET_SECONDS):
        action = env.action_space.sample()
        before = time.perf_counter()
        _, _, terminated, truncated, info = env.step(action)
        times.append(time.perf_counter() - before)
        before = time.perf_counter()
        if info:
            pickle.loads(pickle.dumps(info))
        info_times.append(time.perf_counter() - before)
        if terminated or truncated:
            env.reset()
    # If it never slept, any time off the core was other programs' doing.
    slept = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw > sleeps
    computing = (time.process_time() - computed) / (time.perf_counter() - start) if slept else 1.0
    return StepCost(statistics.median(times), computing, statistics.median(info_times))
