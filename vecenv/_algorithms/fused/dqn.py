"""DQN (Mnih et al., 2015): the Huber loss between Q and a one-step target."""

from typing import Any

import numpy as np

from vecenv._algorithms.fused.compiling import Matrix, OutMatrix, Vector, kernel
from vecenv._algorithms.fused.replay import OffPolicy, mean
from vecenv._policies.policy import LeanPolicy


@kernel(Matrix, Matrix, Matrix, Vector, Vector, OutMatrix)
def _loss(
    q: np.ndarray, next_q: np.ndarray, actions: np.ndarray, rewards: np.ndarray, discounts: np.ndarray, d_q: np.ndarray
) -> float:
    (n, n_actions), loss = q.shape, 0.0
    for i in range(n):
        best = next_q[i, 0]
        for k in range(1, n_actions):
            best = max(best, next_q[i, k])
        for k in range(n_actions):
            error = q[i, k] - (rewards[i] + discounts[i] * best) if k == actions[i, 0] else np.float32(0)
            loss += float(abs(error) - 0.5 if abs(error) > 1 else 0.5 * error * error)
            d_q[i, k] = (np.sign(error) if abs(error) > 1 else error) / n
    return loss / n


class DQN(OffPolicy):
    def __init__(self, model: Any, lean: LeanPolicy) -> None:
        super().__init__(model, lean)
        weights = [self.weights_of(network.model) for network in self.networks.values()]
        self._q, self._target = (self.mlp(each.heads[0], own) for each, own in zip(self.networks.values(), weights))
        self._optimizer = self.optimizer_of(weights[0], lambda: self.policy.optimizer)

    def actions(self, features: np.ndarray, deterministic: bool) -> np.ndarray:
        return self._q(features).argmax(1)

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        self.update_learning_rate(self.policy.optimizer)
        losses = []
        for _ in range(gradient_steps):
            batch = self.sample(batch_size)
            q, next_q = self._q.forward(batch.features), self._target(batch.next_features)
            losses.append(_loss(q, next_q, batch.actions, batch.rewards, batch.discounts, d_q := np.empty_like(q)))
            self._q.backward(d_q)
            self._optimizer.step(self.model.max_grad_norm)
        self.record(gradient_steps, loss=mean(losses))
