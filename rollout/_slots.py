"""What the on-policy algorithms share that fill their rollout buffer in no fixed order."""

from typing import Any

import numpy as np
import torch
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.utils import obs_as_tensor

from vecenv._batches import by_key, map_arrays, stack
from vecenv._types import EnvIds, Observations, StepBatch
from vecenv.serialize._lean.policy import env_actions
from vecenv.wrappers._transforms.stack import space_parts

#: Places in the buffer: their steps, and their columns.
Slots = tuple[Any, Any]


def store(target: Observations, slots: Slots, values: Observations) -> None:
    """The buffer gives scalars, such as discrete actions, an axis of their own."""
    map_arrays(lambda array, part: array.__setitem__(slots, part.reshape(-1, *array.shape[2:])), target, values)


class SlotsMixin(OnPolicyAlgorithm):
    """Tells callbacks of steps that lie anywhere in the buffer, with the `locals` of SB3's own loop."""

    _lockstep = False  # so `resumable_learn` cannot repeat its episodes

    def _check_buffer(self) -> None:
        if type(buffer := self.rollout_buffer) not in (RolloutBuffer, DictRolloutBuffer):
            raise TypeError(f"{type(self).__name__} cannot fill a {type(buffer).__name__}. Use the stock algorithm.")

    def _report_steps(
        self, callback: BaseCallback, slots: Slots, env_ids: EnvIds, step: StepBatch, number: int
    ) -> bool:
        """Show `n_envs` steps to the callbacks, and store the rewards as they leave them. False stops training."""
        buffer, (new_obs, rewards, dones, infos) = self.rollout_buffer, step
        spaces = space_parts(self.observation_space)
        parts = {
            key: array[slots].reshape(-1, *spaces[key].shape) for key, array in by_key(buffer.observations).items()
        }
        self._last_obs, self._last_episode_starts = parts.get(None, parts), buffer.episode_starts[slots] > 0
        actions = buffer.actions[slots].reshape(-1, *(self.action_space.shape or ()))
        self.num_timesteps += len(env_ids)
        callback.update_locals(
            {
                "env": self.env,
                "rollout_buffer": buffer,
                "n_rollout_steps": buffer.buffer_size,
                "n_steps": number,
                "env_ids": env_ids,
                "obs_tensor": obs_as_tensor(self._last_obs, self.device),
                "actions": actions,
                "clipped_actions": env_actions(self.policy, actions),
                "values": torch.as_tensor(buffer.values[slots][:, None], device=self.device),
                "log_probs": torch.as_tensor(buffer.log_probs[slots], device=self.device),
                "new_obs": new_obs,
                "rewards": rewards,
                "dones": dones,
                "infos": infos,
            }
        )
        if not callback.on_step():
            return False
        self._update_info_buffer(infos, dones)
        # An episode that was only cut off is worth what its last state is.
        if cut := [row for row in dones.nonzero()[0] if infos[row].get("TimeLimit.truncated")]:
            values = self._values_of(stack([infos[row]["terminal_observation"] for row in cut]))
            rewards[cut] += self.gamma * values.cpu().numpy().reshape(-1)
        buffer.rewards[slots] = rewards
        return True

    def _finish_rollout(self, callback: BaseCallback, observations: Observations, starts: np.ndarray) -> None:
        buffer, last_values = self.rollout_buffer, self._values_of(observations)
        self._last_obs, self._last_episode_starts = observations, starts
        buffer.pos, buffer.full = buffer.buffer_size, True
        buffer.compute_returns_and_advantage(last_values, starts)
        callback.update_locals({"values": last_values})

    def _values_of(self, observations: Observations) -> torch.Tensor:
        with torch.no_grad():
            return self.policy.predict_values(self.policy.obs_to_tensor(observations)[0])
