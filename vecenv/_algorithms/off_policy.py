"""The fast methods of off-policy algorithms. SB3's own loop collects for them: their time goes on the networks."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import RolloutReturn
from stable_baselines3.common.vec_env import VecEnv

from vecenv._algorithms.base import LeanAlgorithm
from vecenv._algorithms.fast_paths import FastPaths, fast_paths_of
from vecenv._algorithms.frame_buffer import FrameStackReplayBuffer, advice_on_memory
from vecenv._algorithms.lean import buffers
from vecenv._algorithms.lean.view import View
from vecenv._algorithms.methods import Before, following_method
from vecenv._data.types import Info, Observations
from vecenv._errors import warn
from vecenv._gate.releases import check_function


def _setup_model(model: OffPolicyAlgorithm, stock: Callable[[], None]) -> None:
    advice, n_steps = advice_on_memory(model), model.n_steps
    if isinstance(model.replay_buffer_class, type) and issubclass(model.replay_buffer_class, FrameStackReplayBuffer):
        given = {"n_steps": n_steps, "gamma": model.gamma, **model.replay_buffer_kwargs}
        model.replay_buffer_kwargs = given if given["n_steps"] > 1 else model.replay_buffer_kwargs
        model.n_steps = 1  # or SB3 warns that a buffer of one's own ignores it
    try:
        stock()
    except MemoryError as error:
        if advice:
            raise MemoryError(advice) from error
        raise
    finally:
        model.n_steps = n_steps
    if advice:
        warn(advice)


def collect_rollouts(
    model: OffPolicyAlgorithm, stock: Any, env: VecEnv, callback: BaseCallback, *args: object, **kwargs: object
) -> RolloutReturn:
    """Collect with SB3's own loop."""
    fast = fast_paths_of(model)
    view = fast.decided("collect", _view_for_collecting, model, fast, stock)
    if not fast.unobserved:  # the loop shows its variables to callbacks, which must get the model and not its view
        callback = fast.episodes.guarded(callback, always=True)
    return stock.__func__(view, env, callback, *args, **kwargs) if view else stock(env, callback, *args, **kwargs)


def _view_for_collecting(model: OffPolicyAlgorithm, fast: FastPaths, stock: Callable[..., object]) -> View | None:
    lean = fast.may_collect(stock, "OffPolicyAlgorithm")
    if not lean:
        return None
    view = View(model, policy=View(model.policy, set_training_mode=lean.set_training_mode))
    sample_action: Any = type(model)._sample_action
    if fast.unobserved and "predict" not in vars(model) and fast.gate.admits("acting", check_function, sample_action):
        # Nothing can change which methods these are, so the loop need not find them anew at each step.
        vars(view).update(
            _sample_action=partial(sample_action, view),
            predict=fast.predictor(following_method(model, "predict"), deterministic=False),
            _store_transition=partial(_store_transition, model, following_method(model, "_store_transition")),
        )
    return view


def _store_transition(
    model: OffPolicyAlgorithm,
    stock: Callable[..., None],
    replay_buffer: ReplayBuffer,
    buffer_action: np.ndarray,
    new_obs: Observations,
    reward: np.ndarray,
    dones: np.ndarray,
    infos: list[Info],
) -> None:
    """Where no episode has ended and nothing is normalized, SB3's copies of the step are not needed."""
    fast = fast_paths_of(model)
    is_usual = replay_buffer is model.replay_buffer and not any(dones)
    if not (is_usual and fast.decided("store", _stores_plainly, model, fast, stock)):
        return stock(replay_buffer, buffer_action, new_obs, reward, dones, infos)
    buffers.add_transition(replay_buffer, model._last_obs, new_obs, buffer_action, reward, infos)
    model._last_original_obs, model._last_obs = model._last_obs, new_obs


def _stores_plainly(model: OffPolicyAlgorithm, fast: FastPaths, stock: Callable[..., None]) -> bool:
    function, buffer = getattr(stock, "__func__", None), model.replay_buffer
    is_plain = not model._vec_normalize_env and type(buffer) is ReplayBuffer and buffers.is_plain_replay(buffer)
    return is_plain and fast.gate.admits("storing", check_function, function)


class LeanOffPolicy(LeanAlgorithm, OffPolicyAlgorithm):
    """Comes before an off-policy algorithm among the bases of a class."""

    _FAST_METHODS: ClassVar[list[Before]] = [_setup_model, collect_rollouts, _store_transition]
