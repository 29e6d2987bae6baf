"""What the off-policy algorithms share: samples from the replay buffer, and twin critics."""

from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from vecenv._algorithms.buffers import is_plain_replay
from vecenv._algorithms.fused.model import FusedModel
from vecenv._batches import map_arrays
from vecenv._policies.policy import LeanPolicy

f32 = np.float32


class Transitions(NamedTuple):
    features: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    next_features: np.ndarray
    #: What the next state's value is multiplied by: 0 at the end of an episode.
    discounts: np.ndarray


def mean(values: list[float]) -> np.float64:
    """`np.mean`, in a tenth of its time."""
    return np.float64(sum(values)) / len(values)


class OffPolicy(FusedModel):
    def sample(self, size: int) -> Transitions:
        """Draw from the model's buffer, of whatever class."""
        buffer, normalizer = self.model.replay_buffer, self.model._vec_normalize_env
        if is_plain_replay(buffer):
            data = _sample_plain(buffer, size, normalizer)
        else:
            tensors = buffer.sample(size, env=normalizer)
            columns = (getattr(tensors, name) for name in ReplayBufferSamples._fields)
            data = [None if each is None else map_arrays(lambda tensor: tensor.numpy(), each) for each in columns]
        observations, actions, next_observations, dones, rewards, discounts = data
        discounts = ((1 - dones) * (self.model.gamma if discounts is None else discounts)).astype(f32, copy=False)
        actions, rewards = np.ascontiguousarray(actions, f32), rewards.astype(f32, copy=False).ravel()
        return Transitions(
            self.features(observations), actions, rewards, self.features(next_observations), discounts.ravel()
        )


def _sample_plain(buffer: ReplayBuffer, size: int, normalizer: VecNormalize | None) -> list[Any]:
    """The buffer's `sample`, without tensors."""
    rows = np.random.randint(0, buffer.size(), size)
    if buffer.n_envs > 1:  # a choice among one draws nothing
        rows = rows * buffer.n_envs + np.random.randint(0, buffer.n_envs, size)

    def gather(array: np.ndarray) -> np.ndarray:
        return array.reshape(-1, *array.shape[2:]).take(rows, 0)

    before, after = map_arrays(gather, buffer.observations), map_arrays(gather, buffer.next_observations)
    rewards, dones = buffer.rewards.take(rows), buffer.dones.take(rows) * (1 - buffer.timeouts.take(rows))
    if normalizer:
        before, after = normalizer.normalize_obs(before), normalizer.normalize_obs(after)
        rewards = normalizer.normalize_reward(rewards[:, None])
    return [before, gather(buffer.actions), after, dones, rewards, None]


class WithCritics(OffPolicy):
    """A model whose policy has a `ContinuousCritic`, and a target of it."""

    def __init__(self, model: Any, lean: LeanPolicy) -> None:
        super().__init__(model, lean)
        self.critic_weights, self.target_weights = map(self.weights_of, (self.policy.critic, self.policy.critic_target))
        self.critics = [self.mlp(head, self.critic_weights) for head in self.networks["critic"].heads]
        self._targets = [self.mlp(head, self.target_weights) for head in self.networks["critic_target"].heads]
        self._critic_optimizer = self.optimizer_of(self.critic_weights, lambda: self.policy.critic.optimizer)
        self._from_actor: list[np.ndarray] = []

    def lowest_target(self, features: np.ndarray, actions: np.ndarray) -> np.ndarray:
        inputs = np.concatenate([features, actions], 1)
        return np.minimum.reduce([target(inputs) for target in self._targets]).ravel()

    def fit_critics(self, batch: Transitions, targets: np.ndarray, scale: float) -> float:
        """Take a step on `scale` times the sum of the critics' mean squared errors, and return that loss."""
        inputs, loss, self._from_actor = np.concatenate([batch.features, batch.actions], 1), 0.0, []
        for critic in self.critics:
            errors = critic.forward(inputs) - targets[:, None]
            critic.backward(errors * f32(2 * scale / len(errors)))
            loss += scale * float((errors * errors).sum()) / len(errors)
        self._critic_optimizer.step()
        return loss

    def lowest_value(self, features: np.ndarray, actions: np.ndarray, n_critics: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the lowest value among the first critics, and the gradient of minus its mean in `actions`."""
        inputs, critics = np.concatenate([features, actions], 1), self.critics[:n_critics]
        values = np.concatenate([critic.forward(inputs) for critic in critics], 1)
        lowest = values.argmin(1)[:, None]
        self._from_actor = [(lowest == index) * f32(-1 / len(inputs)) for index in range(n_critics)]
        parts = [each.backward(d, to_inputs=True, to_weights=False) for each, d in zip(critics, self._from_actor)]
        return values.min(1), np.add.reduce(parts)[:, features.shape[1] :]

    def settle(self) -> None:
        if self._from_actor:  # SB3 leaves the gradients of the actor's loss added to the critics' own
            gradients = self.critic_weights.gradients
            own, gradients[:] = gradients.copy(), 0
            for critic, d_values in zip(self.critics, self._from_actor):
                critic.backward(d_values)
            gradients += own
            self._from_actor = []
        super().settle()
