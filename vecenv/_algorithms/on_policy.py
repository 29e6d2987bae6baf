"""PPO and A2C, and the collection that any on-policy algorithm can share."""

from functools import partial
from typing import Any

import stable_baselines3 as sb3
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from vecenv._algorithms.base import LeanAlgorithm
from vecenv._algorithms.fast_paths import maskable_ppo_class
from vecenv._algorithms.lockstep import Lockstep
from vecenv._algorithms.rollout_loop import collect


class LeanOnPolicyMixin(LeanAlgorithm, OnPolicyAlgorithm):
    """Makes an on-policy algorithm faster, and changes no bit of its results.

    Put it first: `class FastTRPO(LeanOnPolicyMixin, TRPO)`. It serves `MaskablePPO`, and any algorithm that collects
    with SB3's own loop. One that has a loop of its own, such as `RecurrentPPO`, keeps that.
    """

    @staticmethod
    def _mixin() -> type:
        return LeanOnPolicyMixin

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        rollout_buffer: RolloutBuffer,
        n_rollout_steps: int,
        *args: Any,
        **kwargs: Any,
    ) -> bool:
        """Fill `rollout_buffer`, and return False if a callback stopped training."""
        stock, gate, rollout = (
            super().collect_rollouts,
            self._fast.gate,
            (env, callback, rollout_buffer, n_rollout_steps),
        )
        if masked := self._fast.stock_class is maskable_ppo_class():
            usual = (args[0] if args else kwargs.get("use_masking", True)) and env.has_attr("action_masks")
        else:
            usual = not (args or kwargs)
        owner, fast = maskable_ppo_class() if masked else OnPolicyAlgorithm, self._fast
        admitted = fast.decided(
            "collect", lambda: gate.admits("collection", fast.check_stock, stock, owner) and gate.lean(self.policy)
        )
        if admitted and usual and self._last_obs is not None:
            if fused := self._fast.fused():
                from vecenv._algorithms.fused.steps import FusedLockstep

                return collect(FusedLockstep(fused, partial(self._fast.fused, False), gate, self, *rollout))
            return collect(Lockstep(gate, masked, self, *rollout))
        return stock(*rollout, *args, **kwargs)


class PPO(LeanOnPolicyMixin, sb3.PPO):
    """SB3's PPO, with its arguments and its results bit for bit, in less time."""


class A2C(LeanOnPolicyMixin, sb3.A2C):
    """SB3's A2C, with its arguments and its results bit for bit, in less time."""
