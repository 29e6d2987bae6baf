"""`vec_env_cls="auto"`: the fastest arrangement that is certain to give the results of `DummyVecEnv`."""

import dataclasses
import logging
import os
from collections.abc import Sequence
from contextlib import closing
from typing import Any

from vecenv._backends.backend import Backend
from vecenv._backends.dummy_vec_env import DummyVecEnv
from vecenv._backends.step_timing import WORKER_SECONDS, StepCost, measure_step, suggest_workers_if_slow
from vecenv._backends.subproc_vec_env import SubprocVecEnv
from vecenv._engine.placement import usable_cores
from vecenv._engine.process.load import Load
from vecenv._engine.recipe import Recipe
from vecenv._engine.step_buffer import shared_size
from vecenv._platform import LINUX

_log = logging.getLogger("vecenv")

# Observations cross between cores at about this rate.
_BYTES_PER_SECOND = 5e9
# Each further worker adds this share of the first one's cost, since they wake at the same time.
_FURTHER_WORKER = 1 / 6


def auto_backend(recipes: Sequence[Recipe], **options: Any) -> Backend:
    """Time a throwaway instance of an environment that is known to affect nothing. Any other stays in this process."""
    if options.keys() - {"start_method"}:
        _log.info("auto: SubprocVecEnv, as %s was given.", ", ".join(sorted(options)))
        return SubprocVecEnv(recipes, **options)
    if len(recipes) == 1:
        _log.info("auto: DummyVecEnv, as there is one environment.")
        return DummyVecEnv(recipes)
    if not (isinstance(recipes[0], Recipe) and recipes[0].is_self_contained()):
        _log.info("auto: DummyVecEnv, as the environments may share something with the script.")
        suggest_workers_if_slow(venv := DummyVecEnv(recipes))
        return venv

    cores = usable_cores()
    with closing(dataclasses.replace(recipes[0], monitor_dir=None)()) as throwaway:
        load = Load() if LINUX else None
        cost, size = measure_step(throwaway), shared_size(throwaway.observation_space, len(recipes)) or 0
    if load:
        cores = max(min(cores, round(len(os.sched_getaffinity(0)) - load.read())), 1)
    n_workers = best_worker_count(len(recipes), cores, cost, size)
    reason = f"a step takes {cost.seconds * 1e6:,.0f} µs, and {cores} of the cores are free"
    if n_workers == 0:
        _log.info("auto: DummyVecEnv, as %s.", reason)
        return DummyVecEnv(recipes)
    _log.info("auto: SubprocVecEnv(n_workers=%d, step_in_caller=True), as %s.", n_workers, reason)
    return SubprocVecEnv(recipes, n_workers=n_workers, step_in_caller=True, **options)


def best_worker_count(n_envs: int, cores: int, cost: StepCost, size: int) -> int:
    """Return the number of worker processes beside the caller, for steps whose results have `size` bytes."""

    def step_seconds(shards: int) -> float:
        each = -(-n_envs // shards)
        waking = WORKER_SECONDS * (1 + _FURTHER_WORKER * (shards - 2))
        return cost.seconds * each + (waking + size / _BYTES_PER_SECOND + cost.info_seconds * each) * (shards > 1)

    return min(range(1, min(cores, n_envs) + 1), key=step_seconds) - 1
