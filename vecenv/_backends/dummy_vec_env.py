"""The backend that steps every environment in the caller."""

from collections import OrderedDict
from collections.abc import Sequence

import gymnasium as gym
import numpy as np
from stable_baselines3.common import vec_env as sb3
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from vecenv._backends.backend import Backend, check_env_fns
from vecenv._engine.worker import InlineWorker
from vecenv._types import Actions, EnvFn, OnFailure


class DummyVecEnv(Backend, sb3.DummyVecEnv):
    """Steps the environments one after another in this process. Best when a step takes only microseconds.

    :param env_fns: functions that each create one environment. Each is called once.
    :param on_failure: "raise", or "restart" to replace an environment that raised.
    :param max_restarts: failures in a row, of one environment, after which restarting ends in an error.
    :param restart_interval: seconds after which an environment is rebuilt, at the end of an episode.
    """

    def __init__(
        self,
        env_fns: Sequence[EnvFn],
        *,
        on_failure: OnFailure = "raise",
        max_restarts: int = 10,
        restart_interval: float | None = None,
    ) -> None:
        env_fns = check_env_fns(env_fns)
        inline = InlineWorker(range(len(env_fns)), env_fns)
        self._shard = inline.shard
        self._start(len(env_fns), None, inline, 1, None, on_failure, max_restarts, restart_interval)
        if not self._scheduler.restarts:
            self._shard.env_fns = {}  # they are often lambdas, which would keep this object from being pickled
        # Subclasses written for SB3 fill these in a step_wait() of their own.
        self.buf_obs = OrderedDict(self._scheduler.buffer.parts)
        self.keys = list(self.buf_obs)
        self.buf_rews = np.zeros(self.num_envs, np.float32)
        self.buf_dones = np.zeros(self.num_envs, np.bool_)
        self.buf_infos = [{} for _ in env_fns]

    @property
    def envs(self) -> list[gym.Env]:
        """The environments themselves."""
        return self._shard.envs

    @envs.setter
    def envs(self, envs: list[gym.Env]) -> None:
        self._shard.envs = envs

    def step_async(self, actions: Actions) -> None:
        """Keep the actions for `step_wait()`."""
        if self.closed:
            self._open("step")
        self.actions = actions
        self.waiting = True

    def step_wait(self) -> VecEnvStepReturn:
        """Step every environment. Nothing writes to the returned arrays and dicts again."""
        if self.waiting and not self._scheduler.restarts:
            self.waiting = False
            result = self._step_result(self._scheduler.step_here(self._shard, self._checked(self.actions)))
        else:
            if self.waiting:
                self.waiting = False
                Backend.step_async(self, self.actions)
            result = Backend.step_wait(self)
        _, self.buf_rews, self.buf_dones, self.buf_infos = result
        return result
