"""`vec_env_cls="auto"`: the backend and arrangement that should be fastest."""

import logging
from collections.abc import Sequence
from typing import Any

from vecenv._backends.backend import Backend
from vecenv._backends.dummy_vec_env import DummyVecEnv
from vecenv._backends.step_timing import StepCost, measure_step
from vecenv._backends.subproc_vec_env import SubprocVecEnv
from vecenv._engine.compatibility import is_packable
from vecenv._engine.placement import usable_cores
from vecenv._engine.protocol import Build
from vecenv._engine.shard import Shard
from vecenv._engine.step_buffer import shared_size
from vecenv._types import EnvFn

_log = logging.getLogger("vecenv")
# What a worker adds to a step: a message each way, and observations and infos that cross between cores.
_MESSAGE_SECONDS = 25e-6
_BYTES_PER_SECOND = 5e9
# What any number of workers add during training: they sleep while the policy runs, and wake beside torch's threads.
# A loop that only steps pays less. With one worker, whole PPO and A2C runs break even at a saving of 150 µs a step.
_WAKING_SECONDS = 125e-6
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
    n_workers, reason = choose(len(env_fns), usable_cores(), measure_step(first), is_packable(first), size)
    env_fns = [lambda: first, *env_fns[1:]]
    if n_workers == 0:
        _log.info("auto: DummyVecEnv, as %s.", reason)
        return DummyVecEnv(env_fns)
    _log.info("auto: SubprocVecEnv(n_workers=%d, step_in_caller=True), as %s.", n_workers, reason)
    return SubprocVecEnv(env_fns, n_workers=n_workers, step_in_caller=True, **options)


def choose(n_envs: int, cores: int, cost: StepCost | None, known: bool, size: int) -> tuple[int, str]:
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
        overhead = _WAKING_SECONDS + size / _BYTES_PER_SECOND + cost.info_seconds * each if shards > 1 else 0
        return cost.seconds * each + _MESSAGE_SECONDS * (shards - 1) + overhead

    return min(range(1, min(cores, n_envs) + 1), key=step_seconds) - 1, f"{takes}, on {cores} usable cores"
