"""The steps of a synchronous rollout, with the actions from the kernels."""

from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vecenv._algorithms import buffers
from vecenv._algorithms.fused.compiling import Matrix, OutMatrix, Real, Vector, kernel
from vecenv._algorithms.lockstep import Lockstep
from vecenv._algorithms.masks import masks_for_steps
from vecenv._algorithms.rollout_loop import Step
from vecenv._batches import map_arrays
from vecenv._policies.networks import TensorObs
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

    def __init__(self, fused: Any, find: Callable[[], Any], *args: Any) -> None:
        super().__init__(*args)
        self._fused = fused
        self._find = find

    def prepare(self) -> None:
        assert self._fused
        self._fused.lean.set_training_mode(False)
        if self.model.use_sde:
            self._reset_noise()

    def _reset_noise(self) -> None:
        owner: Any = self._fused.distribution if self._fused else self.model.policy
        owner.reset_noise(self.env.num_envs)

    def steps(self, first: int = 0) -> Generator[Step, None, None]:
        model: Any = self.model
        env, buffer, observed = self.env, self.buffer, not is_read_only(self.callback, self.env)
        noise_steps = model.sde_sample_freq if model.use_sde else 0
        inputs = value_tensor = log_prob_tensor = masks = None
        with closing(masks_for_steps(env, self.callback, self.n_steps)) as mask_source:
            for number in range(self.n_steps):
                if observed:
                    self._fused = self._find()
                if not (fused := self._fused):
                    yield from super().steps(number)
                    return
                if noise_steps > 0 and number % noise_steps == 0:
                    self._reset_noise()
                if self._masked:
                    vars(fused.distribution)["masks"] = masks = next(mask_source)
                    self.callback.update_locals({"action_masks": masks, "use_masking": True})
                actions, clipped, values, log_probs = fused.act_on(*fused.both_features(model._last_obs))
                if observed:
                    inputs = map_arrays(torch.from_numpy, model._last_obs)
                    value_tensor, log_prob_tensor = torch.from_numpy(values), torch.from_numpy(log_probs)
                    fused.settle()
                new_obs, rewards, dones, infos = env.step(clipped)
                yield inputs, actions, clipped, value_tensor, log_prob_tensor, new_obs, rewards, dones, infos
                buffer.values[buffer.pos], buffer.log_probs[buffer.pos] = values.ravel(), log_probs
                buffers.add_step(buffer, model._last_obs, actions, rewards, model._last_episode_starts, masks)
                model._last_obs, model._last_episode_starts = new_obs, dones
        if observed:
            self._fused = self._find()

    def _values(self, inputs: TensorObs, n_rows: int) -> Tensor:
        if not self._fused:
            return super()._values(inputs, n_rows)
        self._fused.check(to_train=False)
        return torch.from_numpy(self._fused.values(map_arrays(Tensor.numpy, inputs)))

    def finish(self) -> Tensor:
        if not self._fused:
            return super().finish()
        return self._finish_with(torch.from_numpy(self._fused.values(self.model._last_obs)))

    def _finish_with(self, values: Tensor) -> Tensor:
        buffer = self.buffer
        ends = values.numpy().ravel(), np.asarray(self.model._last_episode_starts, np.float32)
        rewards, earlier, starts = (
            np.ascontiguousarray(each, np.float32) for each in (buffer.rewards, buffer.values, buffer.episode_starts)
        )
        decay = float(buffer.gamma * buffer.gae_lambda)
        _advantages(rewards, earlier, starts, *ends, float(buffer.gamma), decay, buffer.advantages)
        buffer.returns = buffer.advantages + buffer.values
        return values
