"""TQC (Kuznetsov et al., 2020): SAC with critics that give quantiles, of which the target drops the highest."""

import numpy as np
import sb3_contrib

from vecenv._algorithms.fused.learners.replay import Transitions
from vecenv._algorithms.fused.losses.quantiles import quantile_loss
from vecenv._algorithms.fused.losses.sac import SAC


class TQC(SAC):
    model: sb3_contrib.TQC

    def soft_targets(self, batch: Transitions, next_values: list[np.ndarray], penalties: np.ndarray) -> np.ndarray:
        pooled = np.sort(np.concatenate(next_values, 1))
        kept = pooled[:, : pooled.shape[1] - self.model.top_quantiles_to_drop_per_net * len(next_values)]
        return batch.rewards[:, None] + batch.discounts[:, None] * (kept - penalties[:, None])

    def critic_loss(self, values: np.ndarray, targets: np.ndarray) -> tuple[float, np.ndarray]:
        scale, d_values = 1 / (values.size * targets.shape[1] * len(self.critics)), np.empty_like(values)
        return quantile_loss(values, targets, scale, d_values), d_values

    def objective(self, values: list[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
        pooled = np.concatenate(values, 1)
        return pooled.mean(1), [np.full_like(values[0], -1 / pooled.size)] * len(values)
