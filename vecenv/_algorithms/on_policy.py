"""PPO and A2C, and the collection that any on-policy algorithm can share."""

from functools import partial
from typing import Any

from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from vecenv import _stock as sb3
from vecenv._algorithms.base import LeanAlgorithm
from vecenv._algorithms.collection.rollout_loop import collect
from vecenv._algorithms.lean.gate import report
from vecenv._algorithms.lockstep import Lockstep


class LeanOnPolicyMixin(LeanAlgorithm, OnPolicyAlgorithm):
    """Makes an on-policy algorithm faster, and changes no bit of its results.

    Put it first: `class Fast(LeanOnPolicyMixin, Yours)`. It serves any algorithm that collects with SB3's own loop.
    One that has a loop of its own keeps that.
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
        stock, fast, rollout = super().collect_rollouts, self._fast, (env, callback, rollout_buffer, n_rollout_steps)
        gate, row = fast.gate, fast.algorithm
        masked, recurrent = (row.masked, row.recurrent) if row else (False, False)
        if masked:
            usual = (args[0] if args else kwargs.get("use_masking", True)) and env.has_attr("action_masks")
        else:
            usual = not (args or kwargs)
        owner = fast.stock_class if masked or recurrent else OnPolicyAlgorithm

        def admits() -> object:
            return gate.admits("collection", fast.check_stock, stock, owner, fast.is_fused()) and gate.lean(self.policy)

        if recurrent and not self.fused:
            gate.reasons["collection"] = reason = "only fused=True makes this algorithm faster"
            report("collection", reason)
        elif usual and self._last_obs is not None and fast.decided("collect", admits):
            fused: Any = fast.fused()
            if fused:
                return collect(fused.source(fused, partial(fast.fused, False), gate, masked, self, *rollout))
            if not recurrent:
                return collect(Lockstep(gate, masked, self, *rollout))
        return stock(*rollout, *args, **kwargs)


class PPO(LeanOnPolicyMixin, sb3.PPO):
    """SB3's PPO, with its arguments and its results bit for bit, in less time."""


class A2C(LeanOnPolicyMixin, sb3.A2C):
    """SB3's A2C, with its arguments and its results bit for bit, in less time."""
