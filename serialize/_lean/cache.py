"""Chooses the lean form of a policy by its type, and keeps it for as long as the policy stays as it is."""

import sys
from functools import cache
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.dqn.policies import DQNPolicy
from stable_baselines3.sac.policies import SACPolicy
from stable_baselines3.td3.policies import TD3Policy

from vecenv.serialize._lean.actor_critic import LeanActorCritic
from vecenv.serialize._lean.off_policy import LeanQPolicy, LeanSACPolicy, LeanTD3Policy
from vecenv.serialize._lean.policy import LeanPolicy
from vecenv.serialize._lean.stock import NotStock, Watch, generators_kept, is_library_code, report

_FORMS: dict[type, Any] = {
    ActorCriticPolicy: LeanActorCritic,
    DQNPolicy: LeanQPolicy,
    SACPolicy: LeanSACPolicy,
    TD3Policy: LeanTD3Policy,
}


def contrib_class(module: str, name: str) -> Any:
    """Return a class of sb3-contrib. If that is not imported, nothing is an instance, so any new class will do."""
    return getattr(sys.modules.get(f"sb3_contrib.{module}"), name, _Absent)


class _Absent:
    """Has no instances."""


def maskable_policy_class() -> Any:
    return contrib_class("common.maskable.policies", "MaskableActorCriticPolicy")


def space_kind(space: spaces.Space) -> type:
    """Which of SB3's four kinds of action space this is."""
    return next(kind for kind in type(space).__mro__ if kind.__module__.startswith("gymnasium.spaces."))


def small_space(kind: type[spaces.Space]) -> spaces.Space:
    """An action space of that kind for a self-check."""
    examples = [spaces.Discrete(3), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2), spaces.Box(-1, 2, (2,))]
    return next((space for space in examples if type(space) is kind), examples[-1])


class LeanCache:
    """Holds the lean form of the policy that it was last asked about. A copy or a pickle of it is empty."""

    def __init__(self) -> None:
        self._policy: object = None
        self._lean: LeanPolicy | None = None
        self._watch: Watch | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()

    def get(self, policy: object) -> LeanPolicy | None:
        """Return the lean form of `policy`, or None where its own code must run."""
        lean, watch = self._lean, self._watch
        if policy is self._policy and (watch is None or watch.unchanged()) and (lean is None or lean.is_current()):
            return lean
        try:
            lean = _lean_form(policy)
        except NotStock as reason:
            report("the policy", str(reason))
            lean = None
        self._policy, self._lean = policy, lean
        self._watch = Watch(policy) if isinstance(policy, torch.nn.Module) else None
        return lean

    def predictor(self, predict: Any, deterministic: bool) -> Any:
        """Return what does the work of `predict`, a bound method of a model or policy, in the least time."""
        owner, function = getattr(predict, "__self__", None), getattr(predict, "__func__", None)
        if isinstance(owner, BaseAlgorithm):
            # These two only hand the call on to the policy.
            plain = function is BaseAlgorithm.predict or (deterministic and function is DQN.predict)
            owner = owner.policy if plain and is_library_code(function) else None
        lean = self.get(owner) if isinstance(owner, BasePolicy) else None
        return lean.predict if lean else predict


def _lean_form(policy: Any) -> LeanPolicy:
    for base, form in {**_FORMS, maskable_policy_class(): LeanActorCritic}.items():
        if isinstance(policy, base):
            lean = form(policy, base)
            if not _predicts_alike(base, form, space_kind(policy.action_space)):
                raise NotStock(f"a check of {base.__name__} gave other bits with these versions of SB3 and torch")
            return lean
    raise NotStock(f"{type(policy).__name__} is not one of the policies that have a lean form")


@cache
def _predicts_alike(base: type, form: type[LeanPolicy], action_kind: type[spaces.Space]) -> bool:
    """Whether a small policy and its lean form choose the same actions, and draw as many random numbers."""
    observations = np.linspace(-2, 2, 21, dtype=np.float32).reshape(7, 3)
    with generators_kept():
        try:
            stock = base(spaces.Box(-2, 2, (3,)), small_space(action_kind), lambda _: 0.0, net_arch=[5])
            start, results = torch.get_rng_state(), []
            for policy in (stock, form(stock, base)):
                torch.set_rng_state(start)
                actions = [policy.predict(observations, deterministic=flag)[0] for flag in (False, True)]
                results.append([array.tobytes() for array in (*actions, torch.get_rng_state().numpy())])
        except Exception:  # in another version, anything may have changed
            return False
    return results[0] == results[1]
