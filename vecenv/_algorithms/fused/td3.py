"""TD3 (Fujimoto et al., 2018), of which DDPG is the case with one critic, no delay and no target noise."""

from typing import Any

import numpy as np

from vecenv._algorithms.fused.normal import Noise
from vecenv._algorithms.fused.replay import WithCritics, mean
from vecenv._policies.policy import LeanPolicy


class TD3(WithCritics):
    def __init__(self, model: Any, lean: LeanPolicy) -> None:
        super().__init__(model, lean)
        self._actor_weights, self._actor_target_weights = map(
            self.weights_of, (self.policy.actor, self.policy.actor_target)
        )
        self._actor = self.mlp(self.networks["actor"].heads[0], self._actor_weights)
        self._actor_target = self.mlp(self.networks["actor_target"].heads[0], self._actor_target_weights)
        self._optimizer, self._noise = (
            self.optimizer_of(self._actor_weights, lambda: self.policy.actor.optimizer),
            Noise(),
        )

    def actions(self, features: np.ndarray, deterministic: bool) -> np.ndarray:
        return self._actor(features)

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        model = self.model
        self.update_learning_rate([model.actor.optimizer, model.critic.optimizer])
        actor_losses, critic_losses = [], []
        for _ in range(gradient_steps):
            model._n_updates += 1
            batch, limit = self.sample(batch_size), np.float32(model.target_noise_clip)
            noise = self._noise.normal(batch.actions.shape, model.target_policy_noise).clip(-limit, limit)
            next_actions = (self._actor_target(batch.next_features) + noise).clip(-1, 1)
            targets = batch.rewards + batch.discounts * self.lowest_target(batch.next_features, next_actions)
            critic_losses.append(self.fit_critics(batch, targets, 1))

            if model._n_updates % model.policy_delay == 0:
                values, d_actions = self.lowest_value(batch.features, self._actor.forward(batch.features), 1)
                actor_losses.append(-float(values.mean()))
                self._actor.backward(np.ascontiguousarray(d_actions))
                self._optimizer.step()
                self.target_weights.follow(self.critic_weights, model.tau)
                self._actor_target_weights.follow(self._actor_weights, model.tau)
        self.record(0, **({"actor_loss": mean(actor_losses)} if actor_losses else {}), critic_loss=mean(critic_losses))
