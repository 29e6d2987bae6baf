"""The collection that any on-policy algorithm can share."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from vecenv._algorithms.base import LeanAlgorithm
from vecenv._algorithms.collection.chooser import LeanChooser, Rollout
from vecenv._algorithms.collection.lockstep import Lockstep
from vecenv._algorithms.collection.rollout_loop import collect
from vecenv._algorithms.fast_paths import fast_paths_of
from vecenv._algorithms.methods import Before
from vecenv._gate.admission import report


def collect_rollouts(
    model: OnPolicyAlgorithm,
    stock: Callable[..., bool],
    env: VecEnv,
    callback: BaseCallback,
    rollout_buffer: RolloutBuffer,
    n_rollout_steps: int,
    *args: bool,
    **kwargs: bool,
) -> bool:
    """Fill `rollout_buffer`, and return False if a callback stopped training."""
    fast = fast_paths_of(model)
    gate, row, callback = fast.gate, fast.algorithm, fast.episodes.guarded(callback)
    masked, recurrent = (row.masked, row.recurrent) if row else (False, False)
    if masked:
        usual = (args[0] if args else kwargs.get("use_masking", True)) and env.has_attr("action_masks")
    else:
        usual = not (args or kwargs)
    owner = row.name if row and (masked or recurrent) else "OnPolicyAlgorithm"
    if recurrent and not fast.wants_fused:
        gate.reasons["collection"] = reason = "only fused=True makes this algorithm faster"
        report("collection", reason)
    elif usual and model._last_obs is not None and fast.decided("collect", fast.may_collect, stock, owner):
        rollout = Rollout(model, env, callback, rollout_buffer, gate)
        fused: Any = fast.fused()
        if fused or not recurrent:
            chooser = fused.chooser(rollout, fused, partial(fast.fused, False)) if fused else LeanChooser(rollout)
            return collect(Lockstep(chooser, n_rollout_steps, masked), fast.unobserved)
    return stock(env, callback, rollout_buffer, n_rollout_steps, *args, **kwargs)


class LeanOnPolicyMixin(LeanAlgorithm, OnPolicyAlgorithm):
    """Makes an on-policy algorithm faster, and changes no bit of its results.

    Put it first: `class Fast(LeanOnPolicyMixin, Yours)`. It serves any algorithm that collects with SB3's own loop.
    One that has a loop of its own keeps that.
    """

    _FAST_METHODS: ClassVar[list[Before]] = [collect_rollouts]
