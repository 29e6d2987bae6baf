"""DQN, SAC, TD3 and DDPG. SB3's own loop collects for them: their time goes on the policy and the update."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import RolloutReturn
from stable_baselines3.common.vec_env import VecEnv

from vecenv import _stock as sb3
from vecenv._algorithms.base import LeanAlgorithm
from vecenv._algorithms.frame_buffer import FrameStackReplayBuffer, advice_on_memory
from vecenv._algorithms.lean import buffers
from vecenv._algorithms.lean.view import View
from vecenv._errors import warn
from vecenv._gate.stock import is_library_code
from vecenv._types import Info, Observations


class LeanOffPolicy(LeanAlgorithm, OffPolicyAlgorithm):
    """Comes before an off-policy algorithm among the bases of a class."""

    @staticmethod
    def _mixin() -> type:
        return LeanOffPolicy

    def _setup_model(self) -> None:
        advice, n_steps = advice_on_memory(self), self.n_steps
        if self.replay_buffer_class and issubclass(self.replay_buffer_class, FrameStackReplayBuffer):
            given = {"n_steps": n_steps, "gamma": self.gamma, **self.replay_buffer_kwargs}
            self.replay_buffer_kwargs = given if given["n_steps"] > 1 else self.replay_buffer_kwargs
            self.n_steps = 1  # or SB3 warns that a buffer of one's own ignores it
        try:
            super()._setup_model()
        except MemoryError as error:
            if advice:
                raise MemoryError(advice) from error
            raise
        finally:
            self.n_steps = n_steps
        if advice:
            warn(advice)

    def collect_rollouts(self, env: VecEnv, callback: BaseCallback, *args: Any, **kwargs: Any) -> RolloutReturn:
        """Collect with SB3's own loop."""
        collect = self._fast.decided("collect", self._choose_collect)
        if not isinstance(collect, partial) or self._fast.unobserved:
            return collect(env, callback, *args, **kwargs)
        # The loop shows its variables to callbacks, which must get the model and not its view.
        real = {"self": self, "callback": callback}
        shown = View(callback, update_locals=lambda variables: callback.update_locals(variables | real))
        return collect(env, shown, *args, **kwargs)

    def _choose_collect(self) -> Callable[..., RolloutReturn]:
        stock, fast = super().collect_rollouts, self._fast
        admitted = fast.gate.admits("collection", fast.check_stock, stock, OffPolicyAlgorithm, fast.is_fused())
        if not (admitted and (lean := fast.gate.lean(self.policy))):
            return stock
        view: Any = View(self, policy=View(self.policy, set_training_mode=lean.set_training_mode))
        return partial(OffPolicyAlgorithm.collect_rollouts, view)

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Observations,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[Info],
    ) -> None:
        """Where no episode has ended and nothing is normalized, SB3's copies of the step are not needed."""
        stock = super()._store_transition
        plain = self._fast.unobserved and self._fast.decided("store", lambda: self._is_plain(stock))
        if not plain or replay_buffer is not self.replay_buffer or any(dones):
            return stock(replay_buffer, buffer_action, new_obs, reward, dones, infos)
        buffers.add_transition(replay_buffer, self._last_obs, new_obs, buffer_action, reward, infos)
        self._last_original_obs, self._last_obs = self._last_obs, new_obs

    def _is_plain(self, store: Any) -> bool:
        buffer = self.replay_buffer
        known = store.__func__ is OffPolicyAlgorithm._store_transition and is_library_code(store.__func__)
        return (
            known and not self._vec_normalize_env and type(buffer) is ReplayBuffer and buffers.is_plain_replay(buffer)
        )


class DQN(LeanOffPolicy, sb3.DQN):
    """SB3's DQN, with its arguments and its results bit for bit, in less time."""


class SAC(LeanOffPolicy, sb3.SAC):
    """SB3's SAC, with its arguments and its results bit for bit, in less time."""


class TD3(LeanOffPolicy, sb3.TD3):
    """SB3's TD3, with its arguments and its results bit for bit, in less time."""


class DDPG(TD3, sb3.DDPG):
    """SB3's DDPG, with its arguments and its results bit for bit, in less time."""
