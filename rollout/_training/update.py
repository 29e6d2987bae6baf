"""What SB3's `train()` calls, made cheaper. The replacements are in place only while it runs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from vecenv.rollout._training import buffers
from vecenv.rollout._training.optimizers import FlatOptimizer, clip_gradients
from vecenv.serialize._lean.actor_critic import LeanActorCritic
from vecenv.serialize._lean.networks import parameter_lister
from vecenv.serialize._lean.off_policy import LeanCritic, LeanQPolicy, LeanSACPolicy, LeanTD3Policy
from vecenv.serialize._lean.policy import LeanPolicy
from vecenv.serialize._lean.stock import NotStock, is_library_code, report

#: An object, the name of one of its methods, and what runs in its place.
Replacement = tuple[object, str, Callable[..., Any]]


@contextmanager
def replaced(replacements: list[Replacement]) -> Iterator[None]:
    """Shadow methods on their instances. No callback may run meanwhile: it could copy or save those."""
    try:
        for instance, name, function in replacements:
            instance.__dict__[name] = function
        yield
    finally:
        for instance, name, _ in replacements:
            instance.__dict__.pop(name, None)


class LeanUpdate:
    """Lists the replacements for one model's `train()`. A copy or a pickle of it is empty."""

    def __init__(self) -> None:
        self._lean: LeanPolicy | None = None
        self._of_policy: list[Replacement] = []
        self._optimizers: dict[torch.optim.Optimizer, FlatOptimizer] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()

    def replacements(self, model: Any, lean: LeanPolicy | None) -> list[Replacement]:
        """Return those that are exact for `model` as it is now. `lean` is its policy's lean form, if it has one."""
        if lean is not self._lean:
            self._lean, self._of_policy = lean, _of_policy(lean) if lean else []
            self._parameters = parameter_lister(model.policy)
        result = list(self._of_policy)
        if isinstance(lean, LeanActorCritic):
            evaluate = partial(lean.evaluate_actions, learn_entropy=bool(model.ent_coef != 0))
            result.append((lean.policy, "evaluate_actions", evaluate))
            if buffers.is_stock(buffer := model.rollout_buffer) and not isinstance(buffer.observations, dict):
                result.append((buffer, "get", partial(buffers.minibatches, buffer)))
        if hasattr(model, "critic"):
            optimizers = [model.actor.optimizer, model.critic.optimizer, getattr(model, "ent_coef_optimizer", None)]
        else:
            optimizers = [model.policy.optimizer]
        known = self._optimizers
        self._optimizers = {each: known.get(each) or FlatOptimizer(each) for each in optimizers if each is not None}
        for optimizer, flat in self._optimizers.items():
            if flat.usable():
                result += [(optimizer, "step", flat.step), (optimizer, "zero_grad", flat.zero_grad)]
                if isinstance(lean, LeanActorCritic | LeanQPolicy) and is_library_code(torch.nn.utils.clip_grad_norm_):
                    # train() lists the parameters only to clip their gradients, just before the step. So give it
                    # none, and clip in the step.
                    step = partial(self._clip_and_step, flat, model.max_grad_norm)
                    result += [(lean.policy, "parameters", list), (optimizer, "step", step)]
        return result

    def _clip_and_step(self, optimizer: FlatOptimizer, max_norm: float) -> None:
        clip_gradients(self._parameters(), max_norm)
        optimizer.step()


def _of_policy(lean: LeanPolicy) -> list[Replacement]:
    policy = lean.policy
    result: list[Replacement] = [(policy, "set_training_mode", lean.set_training_mode)]
    if isinstance(lean, LeanQPolicy):
        result += [(policy.q_net, "forward", lean.q_net), (policy.q_net_target, "forward", lean.q_net_target)]
    if isinstance(lean, LeanSACPolicy):
        result.append((policy.actor, "action_log_prob", lean.action_log_prob))
    if isinstance(lean, LeanTD3Policy):
        result += [(policy.actor, "forward", lean.actor), (policy.actor_target, "forward", lean.actor_target)]
    if isinstance(lean, LeanSACPolicy | LeanTD3Policy):
        for critic in (policy.critic, policy.critic_target):
            try:
                form = LeanCritic(critic)
            except NotStock as reason:
                report("the critic", str(reason))
            else:
                result += [(critic, name, getattr(form, name)) for name in ("forward", "q1_forward", "parameters")]
    return result
