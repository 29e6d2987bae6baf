"""`vec_env_cls="auto"`: the backend and arrangement that should be fastest."""

import logging
import os
from collections.abc import Sequence
from typing import Any

from vecenv._backends.backend import Backend, scheduler_of
from vecenv._backends.dummy_vec_env import DummyVecEnv
from vecenv._backends.step_timing import StepCost, measure_step
from vecenv._backends.subproc_vec_env import SubprocVecEnv
from vecenv._backends.worker_timing import measure_worker
from vecenv._engine.compatibility import is_packable
from vecenv._engine.placement import usable_cores
from vecenv._engine.protocol import Build
from vecenv._engine.shard import Shard
from vecenv._engine.standing_down import watch_workers
from vecenv._engine.step_buffer import shared_size
from vecenv._types import EnvFn

_log = logging.getLogger("vecenv")
# Observations cross between cores at about this rate.
_BYTES_PER_SECOND = 5e9
# A real worker runs more code for each message than the rehearsal does, and wakes beside torch's threads.
_BEYOND_REHEARSAL = 2.0
# Each further worker adds this share of the first one's cost, since they wake at the same time.
_FURTHER_WORKER = 1 / 6
# What a worker is taken to cost where that cannot be measured.
_UNMEASURED_SECONDS = 150e-6
# From here on a process for each environment costs little, so an unknown one gets that.
_SLOW_SECONDS = 1e-3


def auto_backend(env_fns: Sequence[EnvFn], **options: Any) -> Backend:
    """Build environment 0 here, see what it costs, and build the rest where they will run fastest."""
    if options.keys() - {"start_method"}:
        _log.info("auto: SubprocVecEnv, as %s was given.", ", ".join(sorted(options)))
        return SubprocVecEnv(env_fns, **options)
    if len(env_fns) == 1:
        _log.info("auto: DummyVecEnv, as there is one environment.")
        return DummyVecEnv(env_fns)
    shard = Shard(0, {0: env_fns[0]}, remote=False)
    for failure in shard.execute(Build([0], known_only=False)).failures:
        raise failure.error
    [first] = shard.envs
    size = shared_size(first.observation_space, len(env_fns)) or 0
    cost, cores, worker_seconds = measure_step(first), usable_cores(), _UNMEASURED_SECONDS
    computes = cost is not None and cost.computing >= 0.5
    if cost and computes and cores > 1:
        worker = measure_worker(cost.seconds * len(env_fns) / min(cores, len(env_fns)))
        idle = len(os.sched_getaffinity(0)) - worker.cores_taken
        cores, worker_seconds = max(min(cores, round(idle)), 1), _BEYOND_REHEARSAL * worker.seconds
    n_workers, reason = choose(len(env_fns), cores, cost, is_packable(first), size, worker_seconds)
    env_fns = [lambda: first, *env_fns[1:]]
    if n_workers == 0:
        _log.info("auto: DummyVecEnv, as %s.", reason)
        return DummyVecEnv(env_fns)
    _log.info("auto: SubprocVecEnv(n_workers=%d, step_in_caller=True), as %s.", n_workers, reason)
    venv = SubprocVecEnv(env_fns, n_workers=n_workers, step_in_caller=True, **options)
    if computes or is_packable(first):
        watch_workers(scheduler_of(venv, "auto"))
    return venv


def choose(
    n_envs: int, cores: int, cost: StepCost | None, known: bool, size: int, worker_seconds: float = _UNMEASURED_SECONDS
) -> tuple[int, str]:
    """Return the number of worker processes beside the caller, and why."""
    if cost is None:
        if known:
            return min(cores, n_envs) - 1, "the environment is known to share a process safely"
        return n_envs - 1, "the environment could not be timed in isolation, and may be a simulator"
    takes = f"a step takes {cost.seconds * 1e6:,.0f} µs"
    if not known and cost.computing < 0.5:
        return n_envs - 1, "the environment mostly waits"
    if not known and cost.seconds > _SLOW_SECONDS and cores > 1:
        return n_envs - 1, f"{takes}, so a process for each costs little"

    def step_seconds(shards: int) -> float:
        each = -(-n_envs // shards)
        waking = worker_seconds * (1 + _FURTHER_WORKER * (shards - 2))
        return cost.seconds * each + (waking + size / _BYTES_PER_SECOND + cost.info_seconds * each) * (shards > 1)

    reason = f"{takes}, a worker adds {worker_seconds * 1e6:,.0f} µs, and {cores} of the cores are free"
    return min(range(1, min(cores, n_envs) + 1), key=step_seconds) - 1, reason
