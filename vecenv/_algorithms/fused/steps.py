"""The steps of a synchronous rollout, with the actions from the kernels."""

from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vecenv._algorithms.collection.masks import masks_for_steps
from vecenv._algorithms.collection.rollout_loop import Step
from vecenv._algorithms.fused.kernels.compiling import Matrix, OutMatrix, Real, Vector, kernel
from vecenv._algorithms.fused.learners.acting import NO_VALUES
from vecenv._algorithms.lean import buffers
from vecenv._algorithms.lean.networks import TensorObs
from vecenv._algorithms.lockstep import SCORED_TOGETHER, Lockstep
from vecenv._batches import map_arrays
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
        self._unstored_log_probs: list[np.ndarray] = []

    def prepare(self) -> None:
        assert self._fused
        self._fused.lean.set_training_mode(False)
        if self.model.use_sde:
            self._reset_noise()

    def _reset_noise(self) -> None:
        owner: Any = self._fused.distribution if self._fused else self.model.policy
        owner.reset_noise(self.env.num_envs)

    def steps(self, first: int = 0) -> Generator[Step, None, None]:
        observed, fused, given = not is_read_only(self.callback, self.env), self._fused, self.model._last_obs
        is_kept_whole = type(given) is np.ndarray and given.dtype == self.buffer.observations.dtype
        if not observed and is_kept_whole and fused.only_flattens and fused.one_call:
            return self._steps_of_the_actor()
        return self._whole_steps(observed)

    def _steps_of_the_actor(self) -> Generator[Step, None, None]:
        """Where nothing reads the values, the critic waits for the observations in the buffer."""
        model: Any = self.model
        buffer, step, log_probs_so_far = self.buffer, self.env.step, self._unstored_log_probs
        flatten, decide = self._fused.extractor.infer, self._fused.one_call.decide
        stored_observations = buffer.observations.reshape(-1, *model._last_obs.shape)
        stored_actions = buffer.actions.reshape(-1, buffer.n_envs, *model.action_space.shape)
        for row in range(self.n_steps):
            actions, clipped, _, log_probs, _, _ = decide(flatten(model._last_obs), NO_VALUES, False)
            new_obs, rewards, dones, infos = step(clipped)
            yield None, actions, clipped, None, None, new_obs, rewards, dones, infos
            stored_observations[row], stored_actions[row], buffer.rewards[row] = model._last_obs, actions, rewards
            buffer.episode_starts[row], buffer.pos = model._last_episode_starts, row + 1
            model._last_obs, model._last_episode_starts = new_obs, dones
            log_probs_so_far.append(log_probs)
            if len(log_probs_so_far) == SCORED_TOGETHER:
                self._store_scores()

    def _store_scores(self) -> None:
        if log_probs := self._unstored_log_probs:
            buffer, fused = self.buffer, self._fused
            steps = slice(buffer.pos - len(log_probs), buffer.pos)
            features = fused.extractor.infer(buffer.observations[steps].reshape(-1, *buffer.obs_shape))
            buffer.values[steps], buffer.log_probs[steps] = fused.one_call.values(features, buffer.n_envs), log_probs
            buffer.full = buffer.pos == buffer.buffer_size
            log_probs.clear()

    def _whole_steps(self, observed: bool) -> Generator[Step, None, None]:
        model: Any = self.model
        env, buffer, inputs, masks = self.env, self.buffer, None, None
        noise_steps = model.sde_sample_freq if model.use_sde else 0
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
                decision = fused.act_on(*fused.both_features(model._last_obs), observed)
                actions, clipped, values, log_probs, value_tensor, log_prob_tensor = decision
                if observed:
                    inputs = map_arrays(torch.from_numpy, model._last_obs)
                new_obs, rewards, dones, infos = env.step(clipped)
                yield inputs, actions, clipped, value_tensor, log_prob_tensor, new_obs, rewards, dones, infos
                buffer.values[buffer.pos], buffer.log_probs[buffer.pos] = values.ravel(), log_probs
                buffers.add_step(buffer, model._last_obs, actions, rewards, model._last_episode_starts, masks)
                model._last_obs, model._last_episode_starts = new_obs, dones
        if observed:
            self._fused = self._find()

    def stop(self) -> None:
        self._store_scores()
        super().stop()

    def _values(self, inputs: TensorObs, n_rows: int) -> Tensor:
        if not self._fused:
            return super()._values(inputs, n_rows)
        self._fused.check(to_train=False)
        return torch.from_numpy(self._fused.values(map_arrays(Tensor.numpy, inputs)))

    def finish(self) -> Tensor:
        if not self._fused:
            return super().finish()
        self._store_scores()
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
