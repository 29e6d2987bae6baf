"""SAC (Haarnoja et al., 2018), with its learnt temperature."""

import copy
from typing import Any

import numpy as np
from stable_baselines3.sac import policies

from vecenv._algorithms.fused.distributions.normal import Squashed, StateDependent
from vecenv._algorithms.fused.kernels.weights import Weights
from vecenv._algorithms.fused.learners.critics import WithCritics
from vecenv._algorithms.fused.learners.replay import Transitions, mean
from vecenv._algorithms.lean.policy import LeanPolicy

f32 = np.float32


class SAC(WithCritics):
    distribution: Squashed | StateDependent
    error_scale = 0.5

    def __init__(self, model: Any, lean: LeanPolicy) -> None:
        super().__init__(model, lean)
        actor, stock, weights = self.networks["actor"], lean.structure.distribution, self.weights_of(self.policy.actor)
        self.extractor = self.extractor_of(actor, weights)
        self._body, self._mean, *self._log_std = (
            self.operation(layers, weights) for layers in (actor.body, *actor.heads)
        )
        self.distribution = (
            Squashed(stock) if self._log_std else StateDependent(weights, self.policy.actor.log_std, stock)
        )
        self._optimizer = self.optimizer_of(weights, lambda: self.policy.actor.optimizer)
        self._learns_temperature = model.ent_coef_optimizer is not None
        if self._learns_temperature:
            self._log_alpha = Weights(lambda: [model.log_ent_coef])
            self._log_alpha.claim(model.log_ent_coef)
            self._weights.append(self._log_alpha)
            self._alpha_optimizer = self.optimizer_of(self._log_alpha, lambda: model.ent_coef_optimizer)

    def is_current(self) -> bool:
        return self._learns_temperature == (self.model.ent_coef_optimizer is not None) and super().is_current()

    def _distribution_inputs(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        latent = self._body(features)
        return _bounded(self._log_std[0](latent)) if self._log_std else latent, self._mean(latent)

    def actions(self, features: np.ndarray, deterministic: bool) -> np.ndarray:
        inputs = self._distribution_inputs(features)
        return self.distribution.mode(*inputs) if deterministic else self.distribution.sample(*inputs)[0]

    def soft_targets(self, batch: Transitions, next_values: list[np.ndarray], penalties: np.ndarray) -> np.ndarray:
        return batch.rewards + batch.discounts * (np.minimum.reduce(next_values).ravel() - penalties)

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        model = self.model
        optimizers = [model.actor.optimizer, model.critic.optimizer, model.ent_coef_optimizer]
        self.update_learning_rate(optimizers[: 2 + self._learns_temperature])
        logs: dict[str, list[float]] = {"ent_coef": [], "actor_loss": [], "critic_loss": [], "ent_coef_loss": []}
        for step in range(gradient_steps):
            batch = self.sample(batch_size)
            if isinstance(self.distribution, StateDependent):
                self.distribution.reset_noise()
            latent = self._body.forward(self.extractor.forward(batch.observations))
            log_std = self._log_std[0].forward(latent) if self._log_std else None
            current = copy.copy(self.distribution)  # it keeps this sample, while the next state's is drawn
            actions, log_probs = current.sample(
                latent if log_std is None else _bounded(log_std), self._mean.forward(latent)
            )

            if self._learns_temperature:
                log_alpha, shortfall = (
                    float(self._log_alpha.values[0]),
                    float(log_probs.mean()) + float(model.target_entropy),
                )
                alpha, self._log_alpha.gradients[0] = np.exp(f32(log_alpha)), -shortfall
                logs["ent_coef_loss"].append(-log_alpha * shortfall)
                self._alpha_optimizer.step()
            else:
                alpha = f32(model.ent_coef_tensor.item())
            logs["ent_coef"].append(float(alpha))

            next_features = self.extractor.infer(batch.next_observations)
            next_actions, next_log_probs = self.distribution.sample(*self._distribution_inputs(next_features))
            next_values = self.target_values(batch.next_observations, next_actions)
            targets = self.soft_targets(batch, next_values, alpha * next_log_probs)
            logs["critic_loss"].append(self.fit_critics(batch, targets))

            values, d_actions = self.judge(batch.observations, actions, by_all=True)
            logs["actor_loss"].append(float((alpha * log_probs - values).mean()))
            d_mean = current.backward_through_sample(d_actions, np.full(len(actions), alpha / len(actions), f32))
            d_latent = self._mean.backward(d_mean, to_inputs=True)
            if log_std is not None:
                d_latent += self._log_std[0].backward(current.d_latent * (log_std == _bounded(log_std)), to_inputs=True)
            elif current.learns_latent:
                d_latent += current.d_latent
            d_features = self._body.backward(d_latent, to_inputs=self.extractor.learns)
            if self.extractor.learns:
                self.extractor.backward(d_features)
            self._optimizer.step()

            if step % model.target_update_interval == 0:
                self.move_critic_targets()
                self.copy_statistics("batch_norm_stats")
        self.record(gradient_steps, **{name: mean(values) for name, values in logs.items() if values})


def _bounded(log_std: np.ndarray) -> np.ndarray:
    return np.minimum(np.maximum(log_std, f32(policies.LOG_STD_MIN)), f32(policies.LOG_STD_MAX))
