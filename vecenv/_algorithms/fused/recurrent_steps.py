"""The steps of RecurrentPPO's rollout."""

from collections.abc import Generator
from typing import Any

import numpy as np
import torch
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3.common.utils import obs_as_tensor
from torch import Tensor

from vecenv._algorithms.collection.rollout_loop import Step
from vecenv._algorithms.fused.steps import FusedLockstep
from vecenv._algorithms.lean import buffers
from vecenv._algorithms.lean.networks import TensorObs
from vecenv._batches import map_arrays
from vecenv._types import Observations
from vecenv.wrappers._hooks.read_only import is_read_only


def _arrays(state: Any, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An episode starts with a state of zeros."""
    hidden, cells = state[0].numpy(), state[1].numpy()
    if not starts.any():
        return hidden, cells
    going_on = 1 - starts.astype(np.float32)[:, None]
    return hidden * going_on, cells * going_on


class RecurrentLockstep(FusedLockstep):
    """If a callback changes the model so that the kernels no longer cover it, the policy itself is called."""

    buffer: Any
    shows_end = False

    def steps(self, first: int = 0) -> Generator[Step, None, None]:
        model: Any = self.model
        env, buffer, observed = self.env, self.buffer, not is_read_only(self.callback, self.env)
        self._states, inputs = model._last_lstm_states, None
        for number in range(self.n_steps):
            if observed:
                self._fused = self._find()
            if model.use_sde and model.sde_sample_freq > 0 and number % model.sde_sample_freq == 0:
                self._reset_noise()
            starts = np.asarray(model._last_episode_starts)
            actions, clipped, values, log_probs = self._decide_from(model._last_obs, starts)
            if observed:
                inputs, flags = obs_as_tensor(model._last_obs, model.device), torch.from_numpy(np.float32(starts))
                self.callback.update_locals({"lstm_states": self._states, "episode_starts": flags})
                model._fast.settle()
            new_obs, rewards, dones, infos = env.step(clipped)
            yield inputs, actions, clipped, values, log_probs, new_obs, rewards, dones, infos
            row, before = buffer.pos, model._last_lstm_states
            buffer.hidden_states_pi[row], buffer.cell_states_pi[row] = map(Tensor.numpy, before.pi)
            buffer.hidden_states_vf[row], buffer.cell_states_vf[row] = map(Tensor.numpy, before.vf)
            buffer.values[row], buffer.log_probs[row] = values.numpy().ravel(), log_probs.numpy()
            buffers.add_step(buffer, model._last_obs, actions, rewards, model._last_episode_starts)
            model._last_obs, model._last_episode_starts, model._last_lstm_states = new_obs, dones, self._states
        if observed:
            self._fused = self._find()

    def _decide_from(self, observations: Observations, starts: np.ndarray) -> tuple[Any, Any, Tensor, Tensor]:
        space: Any = self.model.action_space
        if self._fused:
            before = (_arrays(state, starts) for state in self._states)
            (actions, _, values, log_probs, _, _), *after = self._fused.decide_from(observations, *before)
            self._states = RNNStates(*(tuple(map(torch.from_numpy, state)) for state in after))
            values, log_probs = torch.from_numpy(values), torch.from_numpy(log_probs)
        else:
            with torch.no_grad():
                inputs, flags = obs_as_tensor(observations, self.model.device), torch.from_numpy(np.float32(starts))
                chosen, values, log_probs, self._states = self.model.policy(inputs, self._states, flags)
            actions = chosen.numpy()
        # sb3-contrib clips, even where the policy squashes.
        return actions, actions.clip(space.low, space.high) if hasattr(space, "low") else actions, values, log_probs

    def terminal_values(self, observations: list[Observations], rows: list[int]) -> list[tuple[TensorObs, Tensor]]:
        tensors = [self.model.policy.obs_to_tensor(each)[0] for each in observations]
        states = (tuple(part[:, row : row + 1].contiguous() for part in self._states.vf) for row in rows)
        return [(each, self._values_from(each, state, np.zeros(1))[0]) for each, state in zip(tensors, states)]

    def _last_values(self) -> Tensor:
        model: Any = self.model
        inputs = obs_as_tensor(model._last_obs, model.device)
        return self._values_from(inputs, self._states.vf, np.asarray(model._last_episode_starts))

    def _values_from(self, inputs: TensorObs, state: Any, starts: np.ndarray) -> Tensor:
        if self._fused:
            self._fused.check(to_train=False)
            return torch.from_numpy(self._fused.values_from(map_arrays(Tensor.numpy, inputs), _arrays(state, starts)))
        policy: Any = self.model.policy
        with torch.no_grad():
            return policy.predict_values(inputs, state, torch.from_numpy(np.float32(starts)))

    def finish(self) -> Tensor:
        return self._finish_with(self._last_values())
