"""The steps of a synchronous rollout, with the actions from the kernels."""

from collections.abc import Callable, Generator
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.utils import obs_as_tensor
from torch import Tensor

from vecenv._algorithms import buffers
from vecenv._algorithms.fused.actor_critic import ActorCritic
from vecenv._algorithms.fused.compiling import Matrix, OutMatrix, Real, Vector, kernel
from vecenv._algorithms.fused.normal import StateDependent
from vecenv._algorithms.lockstep import Lockstep
from vecenv._algorithms.rollout_loop import Step
from vecenv._batches import map_arrays
from vecenv._policies.gate import Gate
from vecenv._policies.networks import TensorObs
from vecenv._policies.policy import env_actions
from vecenv.wrappers._hooks.read_only import is_read_only


@kernel(Matrix, Matrix, Matrix, Vector, Vector, Real, Real, OutMatrix)
def _advantages(
    rewards: np.ndarray,
    values: np.ndarray,
    starts: np.ndarray,
    last_values: np.ndarray,
    last_dones: np.ndarray,
    gamma: float,
    decay: float,
    advantages: np.ndarray,
) -> None:
    """Generalized advantage estimation (Schulman et al., 2016). `decay` is gamma times lambda."""
    for column in range(len(last_values)):
        following, going_on, advantage = last_values[column], np.float32(1) - last_dones[column], np.float32(0)
        for t in range(len(rewards) - 1, -1, -1):
            advantage = rewards[t, column] + (gamma * following + decay * advantage) * going_on - values[t, column]
            advantages[t, column] = advantage
            following, going_on = values[t, column], np.float32(1) - starts[t, column]


class FusedLockstep(Lockstep):
    """If a callback changes the model so that the kernels no longer cover it, `Lockstep` finishes the rollout.

    :param find: returns the model's fused form as it is now, or None.
    """

    def __init__(self, fused: Any, find: Callable[[], Any], gate: Gate, *args: Any) -> None:
        super().__init__(gate, False, *args)
        self._fused: ActorCritic | None = fused
        self._find = find

    def prepare(self) -> None:
        assert self._fused
        self._fused.lean.set_training_mode(False)
        self._reset_noise(self._fused)

    def _reset_noise(self, fused: ActorCritic) -> None:
        if self.model.use_sde and isinstance(fused.distribution, StateDependent):
            fused.distribution.reset_noise(self.env.num_envs)

    def steps(self, first: int = 0) -> Generator[Step, None, None]:
        model: Any = self.model
        env, buffer, observed = self.env, self.buffer, not is_read_only(self.callback, self.env)
        noise_steps = model.sde_sample_freq if model.use_sde else 0
        inputs = value_tensor = log_prob_tensor = None
        for number in range(self.n_steps):
            if observed:
                self._fused = self._find()
            if not (fused := self._fused):
                yield from super().steps(number)
                return
            if noise_steps > 0 and number % noise_steps == 0:
                self._reset_noise(fused)
            actions, values, log_probs = fused.decide(fused.features(model._last_obs))
            clipped = env_actions(model.policy, actions)
            if observed:
                inputs = obs_as_tensor(model._last_obs, model.device)
                value_tensor, log_prob_tensor = torch.from_numpy(values), torch.from_numpy(log_probs)
                fused.settle()
            new_obs, rewards, dones, infos = env.step(clipped)
            yield inputs, actions, clipped, value_tensor, log_prob_tensor, new_obs, rewards, dones, infos
            buffer.values[buffer.pos], buffer.log_probs[buffer.pos] = values.ravel(), log_probs
            buffers.add_step(buffer, model._last_obs, actions, rewards, model._last_episode_starts)
            model._last_obs, model._last_episode_starts = new_obs, dones
        if observed:
            self._fused = self._find()

    def _values(self, inputs: TensorObs, n_rows: int) -> Tensor:
        if not self._fused:
            return super()._values(inputs, n_rows)
        self._fused.check(to_train=False)
        return torch.from_numpy(self._fused.critic(self._fused.features(map_arrays(Tensor.numpy, inputs))))

    def finish(self) -> Tensor:
        if not self._fused:
            return super().finish()
        model: Any = self.model
        buffer, values = self.buffer, self._fused.critic(self._fused.features(model._last_obs))
        ends = values.ravel(), np.asarray(model._last_episode_starts, np.float32)
        decay = buffer.gamma * buffer.gae_lambda
        _advantages(buffer.rewards, buffer.values, buffer.episode_starts, *ends, buffer.gamma, decay, buffer.advantages)
        buffer.returns = buffer.advantages + buffer.values
        return torch.from_numpy(values)
