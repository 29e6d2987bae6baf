"""SAC (Haarnoja et al., 2018), with its learnt temperature."""

from collections import defaultdict

import numpy as np
import stable_baselines3 as sb3

from vecenv._algorithms.fused.kernels.weights import Weights
from vecenv._algorithms.fused.learners.critics import WithCritics
from vecenv._algorithms.fused.learners.replay import Transitions, mean
from vecenv._algorithms.fused.learners.stochastic_actor import actor_of
from vecenv._algorithms.lean.policy import LeanPolicy

f32 = np.float32
Logs = dict[str, list[float]]


class SAC(WithCritics):
    model: sb3.SAC
    error_scale = 0.5

    def __init__(self, model: sb3.SAC, lean: LeanPolicy) -> None:
        super().__init__(model, lean)
        self._actor = actor_of(self)
        self.extractor, self.distribution = self._actor.extractor, self._actor.distribution
        self._optimizer = self.optimizer_of(self._actor.weights, lambda: self.policy.actor.optimizer)
        self._learns_temperature = model.ent_coef_optimizer is not None
        if self._learns_temperature:
            self._log_alpha = Weights(lambda: [vars(model)["log_ent_coef"]])
            self._log_alpha.claim(*self._log_alpha.parameters)
            self._weights.append(self._log_alpha)
            self._alpha_optimizer = self.optimizer_of(self._log_alpha, lambda: vars(model)["ent_coef_optimizer"])

    def is_current(self) -> bool:
        return self._learns_temperature == (self.model.ent_coef_optimizer is not None) and super().is_current()

    def actions(self, features: np.ndarray, deterministic: bool) -> np.ndarray:
        return self._actor.act(features, deterministic)

    def soft_targets(self, batch: Transitions, next_values: list[np.ndarray], penalties: np.ndarray) -> np.ndarray:
        return batch.rewards + batch.discounts * (np.minimum.reduce(next_values).ravel() - penalties)

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        model = self.model
        optimizers = model.actor.optimizer, model.critic.optimizer, model.ent_coef_optimizer
        self.update_learning_rate([each for each in optimizers if each])
        logs: Logs = defaultdict(list)
        for step in range(gradient_steps):
            self._update(self.sample(batch_size), logs)
            if step % model.target_update_interval == 0:
                self.move_critic_targets()
                self.copy_statistics("batch_norm_stats")
        self.record(gradient_steps, **{name: mean(values) for name, values in logs.items()})

    def _update(self, batch: Transitions, logs: Logs) -> None:
        (actions, log_probs), (next_actions, next_log_probs) = self._actor.sample_both(batch)
        alpha = self._fit_temperature(log_probs, logs)
        logs["ent_coef"].append(float(alpha))

        next_values = self.start_targets(batch.next_observations, next_actions)
        values = self.batch_values(batch)
        critic_loss = self.fit_critics(values, self.soft_targets(batch, next_values, alpha * next_log_probs))

        objective, d_actions = self.actor_objective(batch.observations, actions, by_all=True)
        self._actor.backward(d_actions, d_log_probs=np.full(len(actions), alpha / len(actions), f32))
        self._optimizer.step()
        logs["actor_loss"].append(float((alpha * log_probs - objective).sum()) / len(actions))
        logs["critic_loss"].append(critic_loss)

    def _fit_temperature(self, log_probs: np.ndarray, logs: Logs) -> f32:
        """Return the temperature as it was before its step."""
        if not self._learns_temperature:
            return f32(self.model.ent_coef_tensor.item())
        log_alpha = self._log_alpha.values.item()
        shortfall = float(log_probs.sum()) / len(log_probs) + float(self.model.target_entropy)
        logs["ent_coef_loss"].append(-log_alpha * shortfall)
        self._log_alpha.gradients[0] = -shortfall
        self._alpha_optimizer.step()
        return np.exp(f32(log_alpha))
