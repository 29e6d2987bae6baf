"""What the lean on-policy and off-policy algorithms share."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import stable_baselines3 as sb3
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv

from vecenv._algorithms.self_check import check_training
from vecenv._algorithms.signatures import show_stock_signature
from vecenv._algorithms.update import LeanUpdate
from vecenv._backends.dummy_vec_env import DummyVecEnv
from vecenv._backends.native.vec_env import as_vec_env
from vecenv._lazy import contrib_class
from vecenv._policies.gate import CHECKING, Gate, space_kind
from vecenv._policies.internals import global_module_hooks
from vecenv._policies.policy import RecurrentState
from vecenv._policies.stock import NotStock, check_ambient_state, is_library_code
from vecenv._types import Observations
from vecenv.wrappers._hooks.read_only import is_read_only

_Self = TypeVar("_Self", bound="LeanAlgorithm")


def maskable_ppo_class() -> type:
    return contrib_class("ppo_mask.ppo_mask", "MaskablePPO")


class FastPaths:
    """What vecenv keeps for one model."""

    def __init__(self, kind: type) -> None:
        known = (sb3.PPO, sb3.A2C, sb3.DQN, sb3.SAC, sb3.TD3, maskable_ppo_class())
        #: The algorithm whose `train()` the fast paths know, if the model is one.
        self.stock_class = next((each for each in known if issubclass(kind, each)), None)
        self.gate = Gate()
        self.update = LeanUpdate(self.gate)
        #: Whether `learn()` is running, with no subclass or callback that could look at the model before it ends.
        self.unobserved = False
        self.learning = False


class LeanAlgorithm(BaseAlgorithm):
    """Runs the `train()` of the class that follows it, with cheaper policies and optimizers beneath it."""

    # In a slot, because SB3 saves all that is in `__dict__`, and its archives must load without vecenv.
    __slots__ = ("_fast_paths",)

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        for name in ("__init__", "learn"):
            show_stock_signature(cls, name)

    def __getstate__(self) -> dict[str, object]:
        return vars(self)

    def __setstate__(self, state: dict[str, object] | tuple[dict[str, object], object]) -> None:
        vars(self).update(state[0] if isinstance(state, tuple) else state)  # earlier releases also pickled slots

    @property
    def _fast(self) -> FastPaths:
        try:
            return self._fast_paths
        except AttributeError:
            self._fast_paths: FastPaths = FastPaths(type(self))
            return self._fast_paths

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        env = as_vec_env(env)
        wrapped = BaseAlgorithm._wrap_env(env, verbose, monitor_wrapper)
        if isinstance(env, VecEnv):
            return wrapped
        [monitored] = wrapped.unwrapped.envs  # type: ignore[attr-defined]
        return BaseAlgorithm._wrap_env(DummyVecEnv([lambda: monitored]))

    def learn(self: _Self, *args: Any, **kwargs: Any) -> _Self:
        """Train with SB3's own `learn()`."""
        fast = self._fast
        fast.gate.forget()
        fast.learning = True
        try:
            return super().learn(*args, **kwargs)  # type: ignore[safe-super]
        finally:
            fast.learning = fast.unobserved = False
            fast.update.settle()

    def _init_callback(self, *args: Any, **kwargs: Any) -> BaseCallback:
        callback = super()._init_callback(*args, **kwargs)
        own_code = not type(self).__module__.startswith("vecenv.") or any(
            callable(getattr(type(self), name, None)) for name in vars(self)
        )
        self._fast.unobserved = self._fast.learning and not own_code and is_read_only(callback, self.env)
        return callback

    def train(self, *args: Any, **kwargs: Any) -> None:
        """Update the policy with SB3's own `train()`."""
        train, fast = super().train, self._fast  # type: ignore[misc]
        if not fast.gate.admits("the update", self._check_stock, train, fast.stock_class):
            return train(*args, **kwargs)
        train.__func__(fast.update.view(self, fast.unobserved), *args, **kwargs)
        if not fast.unobserved:
            fast.update.settle()

    def predict(
        self,
        observation: Observations,
        state: RecurrentState = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        *args: np.ndarray | None,
        **kwargs: np.ndarray | None,
    ) -> tuple[np.ndarray, RecurrentState]:
        """Return the action for one observation or a batch, and `state`, exactly as SB3 does."""
        predict = self._fast.gate.predictor(super().predict, deterministic)
        return predict(observation, state, episode_start, deterministic, *args, **kwargs)

    def _check_stock(self, method: Callable[..., object], owner: type | None) -> None:
        """Raise unless `method` is that of the library's class `owner`, and the lean code reproduces it here."""
        function = getattr(method, "__func__", method)
        if function is not getattr(owner, function.__name__, None) or not is_library_code(function):
            raise NotStock(f"{function.__qualname__} is not one that the lean code knows")
        if self.device.type != "cpu":
            raise NotStock(f"lean code is untried on {self.device.type}")
        check_ambient_state()
        if any(global_module_hooks()):  # it would also see the self-check
            raise NotStock("every module has a hook")
        if not CHECKING.get():
            check_training(self._mixin(), self._fast.stock_class or sb3.A2C, space_kind(self.action_space))

    @staticmethod
    def _mixin() -> type:
        """Return the class to put before SB3's in a self-check."""
        raise NotImplementedError
