"""DQN (Mnih et al., 2015): the Huber loss between Q and a one-step target."""

import numpy as np

from vecenv._algorithms.fused.kernels.compiling import Matrix, OutMatrix, Vector, kernel
from vecenv._algorithms.fused.learners.replay import QLearning, Transitions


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


class DQN(QLearning):
    def greedy(self, outputs: np.ndarray) -> np.ndarray:
        return outputs.argmax(1)

    def loss(self, outputs: np.ndarray, next_outputs: np.ndarray, batch: Transitions) -> tuple[float, np.ndarray]:
        d_outputs = np.empty_like(outputs)
        return _loss(outputs, next_outputs, batch.actions, batch.rewards, batch.discounts, d_outputs), d_outputs
