"""What PPO and A2C share: the networks, the minibatches, and the step along a loss's gradient."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common import distributions as sb3

from vecenv._algorithms.fused import discrete, distributions, normal
from vecenv._algorithms.fused.compiling import OutVector, Vector, kernel
from vecenv._algorithms.fused.model import FusedModel
from vecenv._batches import map_arrays
from vecenv._policies.internals import own_parameters
from vecenv._policies.policy import LeanPolicy
from vecenv._policies.structure import check_rollout_buffer

_COLUMNS = ("observations", "actions", "values", "log_probs", "advantages", "returns")


class Minibatch(NamedTuple):
    features: np.ndarray
    actions: np.ndarray
    old_values: np.ndarray
    old_log_probs: np.ndarray
    advantages: np.ndarray
    returns: np.ndarray


@kernel(OutVector)
def standardize(values: np.ndarray) -> None:
    """In place, by the sample's standard deviation."""
    total, squares = 0.0, 0.0
    for i in range(len(values)):
        total += values[i]
    mean = total / len(values)
    for i in range(len(values)):
        squares += (values[i] - mean) ** 2
    scale = 1 / (np.sqrt(squares / (len(values) - 1)) + 1e-8)
    for i in range(len(values)):
        values[i] = (values[i] - mean) * scale


@kernel(Vector, Vector)
def _explained_variance(values: np.ndarray, returns: np.ndarray) -> float:
    n, mean_return, mean_error, variance, unexplained = len(values), 0.0, 0.0, 0.0, 0.0
    for i in range(n):
        mean_return += returns[i]
        mean_error += returns[i] - values[i]
    for i in range(n):
        variance += (returns[i] - mean_return / n) ** 2
        unexplained += (returns[i] - values[i] - mean_error / n) ** 2
    return 1 - unexplained / variance if variance else np.nan


class ActorCritic(FusedModel):
    """A model with an `ActorCriticPolicy`."""

    distribution: distributions.OnPolicyDistribution

    def __init__(self, model: Any, lean: LeanPolicy) -> None:
        super().__init__(model, lean)
        weights, stock = self.weights_of(self.policy), lean.structure.distribution
        actor, critic = self.networks["actor"], self.networks["critic"]
        # Only gSDE reads the last hidden layer. Without it, the actor runs as one piece.
        uses_latent = isinstance(stock, sb3.StateDependentNoiseDistribution)
        self._body = self.mlp(actor.body if uses_latent else [], weights)
        self._head = self.mlp(actor.heads[0] if uses_latent else actor.body + actor.heads[0], weights)
        self.critic, self._has_body = self.mlp(critic.body + critic.heads[0], weights), uses_latent
        self._optimizer = self.optimizer_of(weights, lambda: self.policy.optimizer)
        if uses_latent:
            self.distribution = normal.StateDependent(weights, self.policy.log_std, stock)
        elif isinstance(stock, sb3.DiagGaussianDistribution):
            self.distribution = normal.Gaussian(weights, self.policy.log_std)
        elif isinstance(stock, sb3.BernoulliDistribution):
            self.distribution = discrete.Bernoulli()
        else:
            several = isinstance(stock, sb3.MultiCategoricalDistribution)
            self.distribution = discrete.Categorical(stock.action_dims if several else [stock.action_dim], several)

    def check(self, to_train: bool) -> None:
        if to_train:
            check_rollout_buffer(self.model.rollout_buffer)
        super().check(to_train)

    def actions(self, features: np.ndarray, deterministic: bool) -> np.ndarray:
        latent = self._body(features)
        outputs = self._head(latent)
        return (
            self.distribution.mode(latent, outputs) if deterministic else self.distribution.sample(latent, outputs)[0]
        )

    def decide(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return what the policy's `forward` does: actions, values and log-probabilities."""
        latent = self._body(features) if self._has_body else features
        actions, log_probs = self.distribution.sample(latent, self._head(latent))
        return actions.reshape(self._action_shape), self.critic(features), log_probs

    def minibatches(self, size: int | None) -> Iterator[Minibatch]:
        """One epoch, as the buffer's `get` draws it."""
        buffer = self.model.rollout_buffer
        if not buffer.full:
            raise RuntimeError("train() needs a full rollout buffer. Call learn() or collect_rollouts() first.")
        order = np.random.permutation(buffer.buffer_size * buffer.n_envs)
        if not buffer.generator_ready:
            vars(buffer).update({name: map_arrays(buffer.swap_and_flatten, vars(buffer)[name]) for name in _COLUMNS})
            buffer.generator_ready = True
        features = self.features(map_arrays(lambda array: array.take(order, 0), buffer.observations))
        actions = buffer.actions.take(order, 0).astype(np.float32, copy=False)
        values, log_probs, advantages, returns = (
            vars(buffer)[name].take(order).astype(np.float32, copy=False) for name in _COLUMNS[2:]
        )
        for start in range(0, len(order), size := size or len(order)):
            rows = slice(start, start + size)
            yield Minibatch(
                features[rows], actions[rows], values[rows], log_probs[rows], advantages[rows], returns[rows]
            )

    def evaluate(self, batch: Minibatch) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return what the policy's `evaluate_actions` does: values, log-probabilities and entropies."""
        latent = self._body.forward(batch.features)
        log_probs, entropies = self.distribution.evaluate(latent, self._head.forward(latent), batch.actions)
        return self.critic.forward(batch.features), log_probs, entropies

    def descend(self, d_values: np.ndarray, d_log_probs: np.ndarray) -> None:
        """Take a step, given the gradients of what `evaluate` returned. The entropy bonus is added here."""
        d_outputs = self.distribution.backward(d_log_probs, -self.model.ent_coef / len(d_values))
        d_latent = self._head.backward(d_outputs, to_inputs=self._has_body)
        self._body.backward(d_latent + self.distribution.d_latent if self.distribution.learns_latent else d_latent)
        self.critic.backward(d_values)
        self._optimizer.step(self.model.max_grad_norm)

    def record(self, count: int, **values: object) -> None:
        buffer = self.model.rollout_buffer
        values["explained_variance"] = _explained_variance(buffer.values.ravel(), buffer.returns.ravel())
        if (log_std := own_parameters(self.policy).get("log_std")) is not None:
            values["std"] = float(np.exp(log_std.detach().numpy()).mean())
        super().record(count, **values)
