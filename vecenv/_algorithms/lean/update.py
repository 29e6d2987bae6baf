"""Runs SB3's own `train()` on a view of the model, in which the networks and the optimizers are the lean ones."""

from collections.abc import Callable
from functools import partial
from typing import Any

from stable_baselines3 import SAC, TD3
from stable_baselines3.common.base_class import BaseAlgorithm
from torch.optim import Optimizer

from vecenv._algorithms.lean import buffers
from vecenv._algorithms.lean.actor_critic import LeanActorCritic
from vecenv._algorithms.lean.gate import Gate
from vecenv._algorithms.lean.networks import parameter_lister
from vecenv._algorithms.lean.off_policy import LeanActorAndCritics, LeanQPolicy, LeanSACPolicy, LeanTD3Policy
from vecenv._algorithms.lean.optimizers import FlatOptimizer, clip_gradients
from vecenv._algorithms.lean.policy import LeanPolicy
from vecenv._algorithms.lean.view import View
from vecenv._gate.structure import check_gradients, check_rollout_buffer


class LeanUpdate:
    """Updates one model."""

    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._lean: LeanPolicy | None = None
        self._optimizers: dict[Optimizer, FlatOptimizer] = {}

    def view(self, model: BaseAlgorithm, unobserved: bool) -> View:
        """Return what to pass to `train()` as `self`.

        :param unobserved: whether `copy_results_to_torch` will be called before any user code could read a gradient.
        """
        lean = self._gate.lean(model.policy)
        view = View(model, policy=View(model.policy, set_training_mode=(lean or model.policy).set_training_mode))

        def update_learning_rate(optimizers: list[Optimizer] | Optimizer) -> None:
            model._update_learning_rate(optimizers)  # a subclass may change anything in it, so the rest comes after
            vars(view).update(self._parts(model, unobserved))
            if unobserved:  # this view is used again, and nothing can change the parts
                del vars(view)["_update_learning_rate"]

        vars(view)["_update_learning_rate"] = update_learning_rate
        return view

    def copy_results_to_torch(self) -> None:
        """Leave the gradients and the distribution as SB3's last update would have."""
        if isinstance(self._lean, LeanActorAndCritics):
            self._lean.critics["critic"].add_deferred_gradients()
        if self._lean:
            self._lean.publish()

    def _parts(self, model: Any, unobserved: bool) -> dict[str, object]:
        lean, known = self._gate.lean(model.policy), self._optimizers
        if lean is not self._lean:
            self._lean, self._parameters = lean, parameter_lister(model.policy)
        if lean and not self._gate.admits("the networks", check_gradients, self._parameters()):
            lean = None
        self._optimizers = {}
        # For each of the model's attributes, what to replace in it.
        parts: dict[str, dict[str, object]] = _networks(model, lean, unobserved) if lean else {}
        parts["policy"] = {"set_training_mode": (lean or model.policy).set_training_mode}
        if isinstance(lean, LeanActorCritic):
            parts["policy"]["evaluate_actions"] = partial(
                lean.evaluate_actions, learn_entropy=bool(model.ent_coef != 0)
            )
            buffer = model.rollout_buffer
            stock = self._gate.admits("the rollout buffer", check_rollout_buffer, buffer)
            if stock and not isinstance(buffer.observations, dict):
                parts["rollout_buffer"] = {"get": partial(buffers.minibatches, buffer)}
        for name in ("actor", "critic") if isinstance(model, SAC | TD3) else ("policy",):
            optimizer = getattr(model, name).optimizer
            if not (flat := self._flat(optimizer, known)):
                continue
            step: Callable[[], None] = flat.step
            if lean and name == "policy":
                # train() lists the parameters only to clip their gradients, just before the step. So give it none,
                # and clip in the step.
                parts[name]["parameters"], step = list, partial(self._clip_and_step, model, flat)
            parts.setdefault(name, {})["optimizer"] = View(optimizer, step=step, zero_grad=flat.zero_grad)
        if (
            isinstance(model, SAC)
            and model.ent_coef_optimizer
            and (flat := self._flat(model.ent_coef_optimizer, known))
        ):
            parts["ent_coef_optimizer"] = {"step": flat.step, "zero_grad": flat.zero_grad}
        views: dict[str, object] = {}
        for name, replacements in parts.items():
            target = getattr(model, name)
            views[name] = View(target, **{"forward": target, **replacements})
        return views

    def _flat(self, optimizer: Optimizer, known: dict[Optimizer, FlatOptimizer]) -> FlatOptimizer | None:
        flat = self._optimizers[optimizer] = known.get(optimizer) or FlatOptimizer(optimizer)
        return flat if self._gate.admits("the optimizer", flat.check) else None

    def _clip_and_step(self, model: Any, optimizer: FlatOptimizer) -> None:
        clip_gradients(self._parameters(), model.max_grad_norm)
        optimizer.step()


def _networks(model: BaseAlgorithm, lean: LeanPolicy, unobserved: bool) -> dict[str, dict[str, object]]:
    """The off-policy algorithms reach their networks by attributes of their own, which a user may have replaced."""
    parts: dict[str, dict[str, object]] = {}
    if isinstance(lean, LeanQPolicy):
        parts = {"q_net": {"forward": lean.q_net}, "q_net_target": {"forward": lean.q_net_target}}
    if isinstance(lean, LeanSACPolicy):
        parts = {"actor": {"action_log_prob": lean.action_log_prob}}
    if isinstance(lean, LeanTD3Policy):
        parts = {"actor": {"forward": lean.actor}, "actor_target": {"forward": lean.actor_target}}
    if isinstance(lean, LeanActorAndCritics):
        lean.critics["critic"].defers = unobserved and lean.has_separate_networks
        for name, critic in lean.critics.items():
            parts[name] = {"forward": critic.forward, "q1_forward": critic.q1_forward, "parameters": critic.parameters}
    networks = lean.structure.networks
    return {name: part for name, part in parts.items() if getattr(model, name) is networks[name].model}
