"""DQN, SAC, TD3 and DDPG. SB3's own loop collects for them: their time goes on the policy and the update."""

from typing import Any

import numpy as np
import stable_baselines3 as sb3
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import RolloutReturn

from vecenv.rollout._training.base import LeanAlgorithm
from vecenv.rollout._training.update import replaced


class _LeanOffPolicy(LeanAlgorithm, OffPolicyAlgorithm):
    @staticmethod
    def _mixin() -> type:
        return _LeanOffPolicy

    def collect_rollouts(self, *args: Any, **kwargs: Any) -> RolloutReturn:
        """Collect with SB3's own loop."""
        collect, policy = super().collect_rollouts, self.policy
        if not (self._is_stock(collect, OffPolicyAlgorithm, "collection") and (lean := self._lean_policy())):
            return collect(*args, **kwargs)

        def set_training_mode(mode: bool) -> None:
            del vars(policy)["set_training_mode"]  # SB3 calls it first, so no callback sees the replacement
            lean.set_training_mode(mode)

        with replaced([(policy, "set_training_mode", set_training_mode)]):
            return collect(*args, **kwargs)


class DQN(_LeanOffPolicy, sb3.DQN):
    """SB3's DQN, with its arguments and its results bit for bit, in less time."""

    def _sample_action(self, *args: Any, **kwargs: Any) -> tuple[np.ndarray, np.ndarray]:
        lean = self._lean_policy()
        with replaced([(self.policy, "predict", lean.predict)] if lean else []):
            return super()._sample_action(*args, **kwargs)


class SAC(_LeanOffPolicy, sb3.SAC):
    """SB3's SAC, with its arguments and its results bit for bit, in less time."""


class TD3(_LeanOffPolicy, sb3.TD3):
    """SB3's TD3, with its arguments and its results bit for bit, in less time."""


class DDPG(_LeanOffPolicy, sb3.DDPG):
    """SB3's DDPG, with its arguments and its results bit for bit, in less time."""
