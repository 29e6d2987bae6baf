"""A2C (Mnih et al., 2016): one step along the policy gradient, with the values as its baseline."""

import numpy as np
import stable_baselines3 as sb3

from vecenv._algorithms.fused.learners.actor_critic import ActorCritic, standardize
from vecenv._algorithms.fused.learners.chooser import FusedChooser


class A2C(ActorCritic):
    model: sb3.A2C
    chooser = FusedChooser

    def train(self) -> None:
        self.update_learning_rate(self.policy.optimizer)
        [batch] = self.minibatches(None)
        if self.model.normalize_advantage:
            standardize(batch.advantages)
        values, log_probs, entropies = self.evaluate(batch)
        errors, n = values - batch.returns[:, None], len(values)
        self.descend(errors * np.float32(float(self.model.vf_coef) * 2 / n), batch.advantages / -n)
        self.record(
            1,
            entropy_loss=-float(entropies.sum()) / n,
            policy_loss=-float((batch.advantages * log_probs).sum()) / n,
            value_loss=float((errors * errors).sum()) / n,
        )
