"""DQN, SAC, TD3 and DDPG. SB3's own loop collects for them: their time goes on the policy and the update."""

from typing import Any

import stable_baselines3 as sb3
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import RolloutReturn
from stable_baselines3.common.vec_env import VecEnv

from vecenv._algorithms.base import LeanAlgorithm
from vecenv._policies.view import View


class _LeanOffPolicy(LeanAlgorithm, OffPolicyAlgorithm):
    @staticmethod
    def _mixin() -> type:
        return _LeanOffPolicy

    def collect_rollouts(self, env: VecEnv, callback: BaseCallback, *args: Any, **kwargs: Any) -> RolloutReturn:
        """Collect with SB3's own loop."""
        stock, gate = super().collect_rollouts, self._fast.gate
        admitted = gate.admits("collection", self._check_stock, stock, OffPolicyAlgorithm)
        if not (admitted and (lean := gate.lean(self.policy))):
            return stock(env, callback, *args, **kwargs)
        # The loop shows its variables to callbacks, which must get the model and not its view.
        real = {"self": self, "callback": callback}
        shown: Any = View(callback, update_locals=lambda variables: callback.update_locals(variables | real))
        model: Any = View(self, policy=View(self.policy, set_training_mode=lean.set_training_mode))
        return OffPolicyAlgorithm.collect_rollouts(model, env, shown, *args, **kwargs)


class DQN(_LeanOffPolicy, sb3.DQN):
    """SB3's DQN, with its arguments and its results bit for bit, in less time."""


class SAC(_LeanOffPolicy, sb3.SAC):
    """SB3's SAC, with its arguments and its results bit for bit, in less time."""


class TD3(_LeanOffPolicy, sb3.TD3):
    """SB3's TD3, with its arguments and its results bit for bit, in less time."""


class DDPG(_LeanOffPolicy, sb3.DDPG):
    """SB3's DDPG, with its arguments and its results bit for bit, in less time."""
