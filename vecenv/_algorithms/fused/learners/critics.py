"""What SAC, TQC and TD3 share: several critics of observations and actions, and their targets."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.utils import polyak_update

from vecenv._algorithms.fused.learners.replay import OffPolicy, Transitions
from vecenv._algorithms.lean.policy import LeanPolicy
from vecenv._gate.stock import NotStock
from vecenv._types import Observations

f32 = np.float32


class WithCritics(OffPolicy):
    #: What each critic's mean squared error is multiplied by.
    error_scale = 1.0

    def __init__(self, model: Any, lean: LeanPolicy) -> None:
        super().__init__(model, lean)
        critic, target = self.networks["critic"], self.networks["critic_target"]
        # An extractor that the critic shares is trained by the actor alone.
        shared, shared_target = (
            each.model.features_extractor if self.policy.critic.share_features_extractor else None
            for each in (critic, target)
        )
        if (self.policy.actor.features_extractor is critic.model.features_extractor) != (shared is not None):
            raise NotStock("its features extractor was replaced")
        self._shared = [list(each.parameters()) if each else [] for each in (shared, shared_target)]
        self._critic_weights = weights = self.weights_of(critic.model, shared)
        self._target_weights = self.weights_of(target.model, shared_target)
        self._critic_extractor = self.extractor_of(critic, None if shared else weights)
        self._target_extractor = self.extractor_of(target, None if shared else self._target_weights)
        self.critics = [self.operation(head, weights) for head in critic.heads]
        self._targets = [self.operation(head, self._target_weights) for head in target.heads]
        self._critic_optimizer = self.optimizer_of(weights, lambda: self.policy.critic.optimizer, idle=shared)
        self._from_actor: list[np.ndarray] = []
        self._actor_reached_features = False

    def critic_loss(self, values: np.ndarray, targets: np.ndarray) -> tuple[float, np.ndarray]:
        """Return one critic's share of the loss, and its gradient in `values`."""
        errors, scale = values - targets[:, None], self.error_scale / len(values)
        return scale * float((errors * errors).sum()), errors * f32(2 * scale)

    def objective(self, values: list[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return what the actor maximizes for each row, and the gradient of minus its mean in each critic's values."""
        pooled = np.concatenate(values, 1)
        lowest = pooled.argmin(1)[:, None]
        return pooled.min(1), [(lowest == index) * f32(-1 / len(pooled)) for index in range(len(values))]

    def target_values(self, observations: Observations, actions: np.ndarray) -> list[np.ndarray]:
        inputs = np.concatenate([self._target_extractor.infer(observations), actions], 1)
        return [target(inputs) for target in self._targets]

    def _inputs(self, observations: Observations, actions: np.ndarray, learn_features: bool) -> np.ndarray:
        extract = self._critic_extractor.forward if learn_features else self._critic_extractor.infer
        self._n_features = (features := extract(observations)).shape[1]
        return np.concatenate([features, actions], 1)

    def fit_critics(self, batch: Transitions, targets: np.ndarray) -> float:
        """Take a step, and return the loss."""
        learns, self._from_actor = self._critic_extractor.learns, []
        inputs = self._inputs(batch.observations, batch.actions, learns)
        losses, d_values = zip(*(self.critic_loss(critic.forward(inputs), targets) for critic in self.critics))
        d_inputs = self._backward(d_values, to_inputs=learns)
        if learns:
            self._critic_extractor.backward(d_inputs[:, : self._n_features])
        self._critic_optimizer.step()
        return sum(losses)

    def _backward(self, d_values: Sequence[np.ndarray], to_inputs: bool, to_weights: bool = True) -> np.ndarray:
        """Go back through as many critics as have a gradient. With `to_inputs`, return that of their inputs."""
        parts = [
            each.backward(d, to_inputs=to_inputs, to_weights=to_weights) for each, d in zip(self.critics, d_values)
        ]
        return np.add.reduce(parts) if to_inputs else parts[0]

    def judge(self, observations: Observations, actions: np.ndarray, by_all: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return the `objective` by all critics or by the first, and the gradient of minus its mean in `actions`."""
        self._actor_reached_features = by_all and self._critic_extractor.learns
        inputs = self._inputs(observations, actions, self._actor_reached_features)
        critics = self.critics if by_all else self.critics[:1]
        values, self._from_actor = self.objective([critic.forward(inputs) for critic in critics])
        if self.model.gradient_steps == 1 and not self.model._fast.unobserved:  # `settle` would go back once more
            d_inputs = self._add_actors_gradients()
        else:
            d_inputs = self._backward(self._from_actor, to_inputs=True, to_weights=False)
        return values, d_inputs[:, self._n_features :]

    def _add_actors_gradients(self) -> np.ndarray:
        """SB3 leaves the gradients of the actor's loss added to the critics' own. Return that of their inputs."""
        gradients = self._critic_weights.gradients
        own, gradients[:] = gradients.copy(), 0
        d_inputs = self._backward(self._from_actor, to_inputs=True)
        if self._actor_reached_features:
            self._critic_extractor.backward(d_inputs[:, : self._n_features])
        gradients += own
        self._from_actor, self._critic_weights.unpublished = [], True
        return d_inputs

    def move_critic_targets(self) -> None:
        self._target_weights.follow(self._critic_weights, self.model.tau)
        if self._shared[0]:
            polyak_update(self._shared[0], self._shared[1], self.model.tau)

    def copy_statistics(self, name: str) -> None:
        """Those of batch norm, which the model lists in the attribute `name`."""
        if statistics := getattr(self.model, name):
            polyak_update(statistics, getattr(self.model, f"{name}_target"), 1.0)

    def settle(self) -> None:
        if self._from_actor:
            self._add_actors_gradients()
        super().settle()
