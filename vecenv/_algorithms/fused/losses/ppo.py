"""PPO (Schulman et al., 2017): the clipped surrogate objective, and its gradient."""

import math
from typing import NamedTuple

import numpy as np
import stable_baselines3 as sb3

from vecenv._algorithms.fused.kernels.compiling import Matrix, OutMatrix, OutVector, Real, Vector, kernel
from vecenv._algorithms.fused.learners.actor_critic import ActorCritic, standardize
from vecenv._algorithms.fused.learners.chooser import FusedChooser

f32 = np.float32


class Losses(NamedTuple):
    policy: float
    value: float
    entropy: float
    approx_kl: float
    clip_fraction: float


@kernel(Matrix, *[Vector] * 6, *[Real] * 3, OutMatrix, OutVector)
def _loss(
    values: np.ndarray,
    log_probs: np.ndarray,
    entropies: np.ndarray,
    old_values: np.ndarray,
    old_log_probs: np.ndarray,
    advantages: np.ndarray,
    returns: np.ndarray,
    clip: float,
    value_clip: float,
    value_coef: float,
    d_values: np.ndarray,
    d_log_probs: np.ndarray,
) -> tuple[float, float, float, float, float]:
    """Return the fields of `Losses`."""
    n = len(values)
    surrogate = squared_error = entropy = kl = clipped = 0.0
    for i in range(n):
        log_ratio = log_probs[i] - old_log_probs[i]
        ratio = math.exp(log_ratio)
        plain, bounded = advantages[i] * ratio, advantages[i] * min(max(ratio, f32(1) - clip), f32(1) + clip)
        surrogate += min(plain, bounded)
        d_log_probs[i] = 0 if bounded < plain else -plain / n

        change = values[i, 0] - old_values[i]
        beyond = abs(change) > value_clip
        error = (old_values[i] + math.copysign(value_clip, change) if beyond else values[i, 0]) - returns[i]
        squared_error += error * error
        d_values[i, 0] = 0 if beyond else value_coef * 2 * error / n

        entropy += entropies[i]
        kl += ratio - 1 - log_ratio
        clipped += abs(ratio - f32(1)) > clip
    return -surrogate / n, squared_error / n, -entropy / n, kl / n, clipped / n


class PPO(ActorCritic):
    model: sb3.PPO
    chooser = FusedChooser

    def train(self) -> None:
        model = self.model
        self.update_learning_rate(self.policy.optimizer)
        schedules = {name: vars(model)[name] for name in ("clip_range", "clip_range_vf")}
        ranges = {name: each(model._current_progress_remaining) for name, each in schedules.items() if each is not None}
        clip, value_clip = float(ranges["clip_range"]), float(ranges.get("clip_range_vf", math.inf))
        value_coef = float(model.vf_coef)
        kl_limit = math.inf if model.target_kl is None else 1.5 * model.target_kl
        history: list[Losses] = []
        for epoch in range(model.n_epochs):
            epoch_start = len(history)
            for batch in self.minibatches(model.batch_size):
                n = len(batch.actions)
                if model.normalize_advantage and n > 1:
                    standardize(batch.advantages)
                values, log_probs, entropies = self.evaluate(batch)
                d_values, d_log_probs = np.empty((n, 1), f32), np.empty(n, f32)
                losses = Losses._make(
                    _loss(
                        values, log_probs, entropies,
                        batch.old_values, batch.old_log_probs, batch.advantages, batch.returns,
                        clip, value_clip, value_coef,
                        d_values, d_log_probs,
                    )
                )  # fmt: skip
                history.append(losses)
                if stop := losses.approx_kl > kl_limit:
                    break
                self.descend(d_values, d_log_probs)
            if stop:
                if model.verbose >= 1:
                    print(f"Early stopping at step {epoch} due to reaching max kl: {losses.approx_kl:.2f}")
                break
        policy_loss, value_loss, entropy_loss, kl, clipped = np.array(history).T
        self.record(
            epoch + 1,
            entropy_loss=entropy_loss.mean(),
            policy_gradient_loss=policy_loss.mean(),
            value_loss=value_loss.mean(),
            approx_kl=f32(kl[epoch_start:].mean()),
            clip_fraction=clipped.mean(),
            loss=float(policy_loss[-1] + float(model.ent_coef) * entropy_loss[-1] + value_coef * value_loss[-1]),
            **ranges,
        )
