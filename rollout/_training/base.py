"""What the lean on-policy and off-policy algorithms share."""

from typing import Any

import numpy as np
import stable_baselines3 as sb3
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv

from vecenv._dummy_vec_env import DummyVecEnv
from vecenv._native.vec_env import as_vec_env
from vecenv._types import Observations
from vecenv.rollout._training.self_check import CHECKING, trains_alike
from vecenv.rollout._training.update import LeanUpdate, replaced
from vecenv.serialize._lean.cache import LeanCache, contrib_class, space_kind
from vecenv.serialize._lean.policy import LeanPolicy, RecurrentState
from vecenv.serialize._lean.stock import is_library_code, report


def maskable_ppo_class() -> Any:
    return contrib_class("ppo_mask.ppo_mask", "MaskablePPO")


class LeanAlgorithm(BaseAlgorithm):
    """Runs the `train()` of the class that follows it, with cheaper policies and optimizers beneath it."""

    # In slots, because SB3 saves all that is in `__dict__`, and its archives must load without vecenv.
    __slots__ = ("_lean_cache", "_lean_update", "_stock_class")

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        model = super().__new__(cls)
        model._lean_cache, model._lean_update = LeanCache(), LeanUpdate()
        known = (sb3.PPO, sb3.A2C, sb3.DQN, sb3.SAC, sb3.TD3, maskable_ppo_class())
        #: The algorithm whose `train()` is known to the lean code, if this is one.
        model._stock_class = next((kind for kind in known if issubclass(cls, kind)), None)
        return model

    _lean_cache: LeanCache
    _lean_update: LeanUpdate
    _stock_class: Any

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        env = as_vec_env(env)
        wrapped = BaseAlgorithm._wrap_env(env, verbose, monitor_wrapper)
        if isinstance(env, VecEnv):
            return wrapped
        [monitored] = wrapped.unwrapped.envs  # type: ignore[attr-defined]
        return BaseAlgorithm._wrap_env(DummyVecEnv([lambda: monitored]))

    def train(self, *args: Any, **kwargs: Any) -> None:
        """Update the policy with SB3's own `train()`."""
        train = super().train  # type: ignore[misc]
        if not self._is_stock(train, self._stock_class, "the update"):
            return train(*args, **kwargs)
        with replaced(self._lean_update.replacements(self, self._lean_policy())):
            return train(*args, **kwargs)

    def predict(
        self,
        observation: Observations,
        state: RecurrentState = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[np.ndarray, RecurrentState]:
        """Return the action for one observation or a batch, and `state`, exactly as SB3 does."""
        predict = self._lean_cache.predictor(super().predict, deterministic)
        return predict(observation, state, episode_start, deterministic, *args, **kwargs)

    def _lean_policy(self) -> LeanPolicy | None:
        return self._lean_cache.get(self.policy)

    def _is_stock(self, method: Any, owner: type | None, part: str) -> bool:
        """Whether `method` is that of the library's class `owner`, and the lean code reproduces that here."""
        function = method.__func__
        if function is not getattr(owner, function.__name__, None) or not is_library_code(function):
            report(part, f"{function.__qualname__} is not one that the lean code knows")
        elif self.device.type != "cpu":
            report(part, f"lean code is untried on {self.device.type}")
        elif CHECKING.get() or trains_alike(self._mixin(), self._stock_class or sb3.A2C, space_kind(self.action_space)):
            return True
        else:
            report(part, "a check gave other bits with these versions of SB3 and torch")
        return False

    @staticmethod
    def _mixin() -> type:
        """The class to put before SB3's in a self-check."""
        raise NotImplementedError
