"""QR-DQN (Dabney et al., 2018): DQN with quantiles of the return in the place of its mean."""

import numpy as np

from vecenv._algorithms.fused.learners.replay import QLearning, Transitions
from vecenv._algorithms.fused.losses.quantiles import quantile_loss


class QRDQN(QLearning):
    def _by_action(self, outputs: np.ndarray) -> np.ndarray:
        """The axes are rows, quantiles and actions."""
        return outputs.reshape(len(outputs), -1, int(self.policy.action_space.n))

    def greedy(self, outputs: np.ndarray) -> np.ndarray:
        return np.einsum("rqa->ra", self._by_action(outputs)).argmax(1)

    def loss(self, outputs: np.ndarray, next_outputs: np.ndarray, batch: Transitions) -> tuple[float, np.ndarray]:
        rows, taken = np.arange(len(outputs)), batch.actions[:, 0].astype(np.int64)
        following = self._by_action(next_outputs)[rows, :, self.greedy(next_outputs)]
        targets = batch.rewards[:, None] + batch.discounts[:, None] * following
        quantiles, d_outputs = self._by_action(outputs)[rows, :, taken], np.zeros_like(outputs)
        loss = quantile_loss(quantiles, targets, 1 / targets.size, d_quantiles := np.empty_like(quantiles))
        self._by_action(d_outputs)[rows, :, taken] = d_quantiles
        return loss, d_outputs
