"""What the lean on-policy and off-policy algorithms share."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from inspect import Parameter, signature
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, CallbackList
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.save_util import recursive_getattr
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv

from vecenv._algorithms.episode_ends import StepCount, check_evaluation_is_apart, end_episodes
from vecenv._algorithms.fast_paths import FastPaths, require_fused_extra
from vecenv._algorithms.lean.policy import RecurrentState
from vecenv._algorithms.signatures import show_stock_signature
from vecenv._algorithms.spaces import check_spaces, keep_fractions
from vecenv._backends.dummy_vec_env import DummyVecEnv
from vecenv._backends.native.vec_env import as_vec_env
from vecenv._gate.checking import CHECKING
from vecenv._installing import PROGRAM
from vecenv._nested import leaves
from vecenv._types import Observations
from vecenv.wrappers._hooks.read_only import is_read_only
from vecenv.wrappers._hooks.time_breakdown import TimeBreakdown
from vecenv.wrappers._transforms.flatten import ADVICE, helps_with

_Self = TypeVar("_Self", bound="LeanAlgorithm")


class _ProgramsDefault:
    """What `install` has chosen, for a model that has not chosen itself."""

    def __get__(self, *_: object) -> bool:
        return PROGRAM.fused


class LeanAlgorithm(BaseAlgorithm):
    """Runs the `train()` of the class that follows it, with cheaper policies and optimizers beneath it."""

    # In a slot, because SB3 saves all that is in `__dict__`, and its archives must load without vecenv.
    __slots__ = ("_fast_paths",)

    _SAVED_AS: ClassVar[dict[str, str | None]] = dict.fromkeys(["_fast_paths", "fused"])

    #: Whether to train on compiled kernels, which keep SB3's run up to rounding and not bit for bit.
    fused: Any = _ProgramsDefault()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if "fused" in kwargs:
            if not isinstance(fused := kwargs.pop("fused"), bool | np.bool_):
                raise TypeError(f"fused must be True or False, not {fused!r}.")
            if fused or self.fused:
                self.fused = bool(fused)
        if self.fused:
            require_fused_extra()
        with suppress(TypeError):  # SB3 says what is wrong with the arguments
            given = signature(super().__init__).bind_partial(*args, **kwargs).arguments
            self._fast.device_is_auto = given.get("device", kwargs.get("device", "auto")) == "auto"
        try:
            super().__init__(*args, **kwargs)
        except (AssertionError, RuntimeError, TypeError, ValueError) as error:
            if "action_space" in vars(self) and helps_with(self.observation_space, self.action_space):
                error.args = (
                    f"{error}\nSB3 cannot train on {self.observation_space} with {self.action_space}. {ADVICE}",
                )
            raise
        if "action_space" in vars(self) and "policy" in vars(self):  # one that is being loaded may still play
            check_spaces(self.observation_space, self.action_space)

    def _setup_model(self) -> None:
        if self.fused and self._fast.algorithm and self._fast.device_is_auto:
            parts = leaves(self.observation_space).values()
            if not any(is_image_space(part, normalized_image=True) for part in parts):
                self.device = torch.device("cpu")
        super()._setup_model()  # type: ignore[safe-super]

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        show_stock_signature(cls, "learn")
        show_stock_signature(
            cls, "__init__", Parameter("fused", Parameter.KEYWORD_ONLY, default=False, annotation=bool)
        )

    @classmethod
    def load(cls: type[_Self], path: Any, *args: Any, **kwargs: Any) -> _Self:
        """Load an archive with SB3's own `load()`, which runs any code that it holds."""
        if isinstance(path, str | os.PathLike) and os.path.isdir(path) and not os.path.isfile(f"{os.fspath(path)}.zip"):
            raise IsADirectoryError(
                f"{path} is a folder. Open a checkpoint with vecenv.serialize.load_model to train on, or with "
                "load_policy to play."
            )
        model = super().load(path, *args, **kwargs)
        for name in model._get_torch_save_params()[1]:  # SB3 has put these on the device that "auto" means to it
            if isinstance(tensor := recursive_getattr(model, name), torch.Tensor):
                tensor.data = tensor.data.to(model.device)
        return model

    def __getstate__(self) -> dict[str, object]:
        return vars(self)

    @property
    def _fast(self) -> FastPaths:
        try:
            return self._fast_paths
        except AttributeError:
            following: Any = super(LeanAlgorithm, type(self))
            self._fast_paths: FastPaths = FastPaths(self, self._mixin(), lambda: following.train)
            return self._fast_paths

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        env = as_vec_env(env)
        if any(len(path) > 1 for path in leaves(getattr(env, "observation_space", None))):  # type: ignore[arg-type]
            raise NotImplementedError(f"Nested observation spaces are not supported by SB3. {ADVICE}")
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
            fast.learning = False
            fast.reconsider()
            fast.settle()
            if PROGRAM.installed and not CHECKING.get():
                fast.report()

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        check_spaces(self.observation_space, self.action_space)
        fast = self._fast
        if fast.step_count and fast.step_count.has_foreign_steps():
            self._last_obs = None  # so SB3 starts new episodes
            end_episodes(vars(self).get("replay_buffer"))
        total, callback = super()._setup_learn(*args, **kwargs)
        check_evaluation_is_apart(callback, self.get_env())  # type: ignore[arg-type]
        fast.step_count = StepCount(self)
        keep_fractions(vars(self).get("rollout_buffer"), self.get_vec_normalize_env())
        return total, callback

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "fused"]

    def _init_callback(self, *args: Any, **kwargs: Any) -> BaseCallback:
        if PROGRAM.profile and not CHECKING.get():
            self._fast.breakdown = TimeBreakdown()
            added = super()._init_callback(self._fast.breakdown)
            callback: BaseCallback = CallbackList([super()._init_callback(*args, **kwargs), added])
            callback.model = self  # its members are set up already
        else:
            callback = super()._init_callback(*args, **kwargs)
        own_code = not type(self).__module__.startswith("vecenv.") or any(
            callable(getattr(type(self), name, None)) for name in vars(self)
        )
        self._fast.reconsider(self._fast.learning and not own_code and is_read_only(callback, self.env))
        return callback

    def train(self, *args: Any, **kwargs: Any) -> None:
        """Update the policy with SB3's own `train()`, or with its fused form."""
        fast = self._fast
        if fast.step_count and fast.learning and not fast.unobserved:
            fast.step_count.check()
        fast.decided("train", self._choose_train)(*args, **kwargs)
        if not fast.unobserved:
            fast.settle()

    def _choose_train(self) -> Callable[..., None]:
        train, fast = super().train, self._fast  # type: ignore[misc]
        if fused := fast.fused():
            return fused.train_with_threads
        if fast.algorithm and not fast.algorithm.lean_update:
            fast.gate.reasons["the update"] = "only fused=True makes this algorithm faster"
        elif fast.gate.admits("the update", fast.check_stock, train, fast.stock_class):
            return partial(train.__func__, fast.update.view(self, fast.unobserved))
        return train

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
        fast = self._fast
        predict = fast.predictor(super().predict, deterministic)
        result = predict(observation, state, episode_start, deterministic, *args, **kwargs)
        if self.fused and not fast.unobserved:
            fast.settle()
        return result

    @staticmethod
    def _mixin() -> type:
        """Return the class to put before SB3's in a self-check."""
        raise NotImplementedError
