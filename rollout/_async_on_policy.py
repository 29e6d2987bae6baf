"""On-policy algorithms that collect from whichever environments are ready."""

from typing import Any

import numpy as np
import torch
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecEnv

from vecenv._batches import copy_of, map_arrays, put, stack, take
from vecenv.rollout._inference import Inference
from vecenv.rollout._training.on_policy import PPO
from vecenv.wrappers._layer import recv, send


class AsyncOnPolicyMixin(OnPolicyAlgorithm):
    """Put it first: `class AsyncA2C(AsyncOnPolicyMixin, A2C)`. Only `collect_rollouts` changes.

    Every environment contributes `n_steps` at its own pace, so fast ones are not favoured. Callbacks are
    called once for every `n_envs` steps, in order of arrival; `locals["env_ids"]` says whose they are.
    """

    _lockstep = False  # so `resumable_learn` cannot repeat its episodes

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool:
        """Fill `rollout_buffer`. Return False if a callback stopped training."""
        if type(rollout_buffer) not in (RolloutBuffer, DictRolloutBuffer):
            raise TypeError(
                f"Asynchronous collection cannot fill a {type(rollout_buffer).__name__}. Use the stock algorithm."
            )
        n_envs, inference = env.num_envs, Inference(self.policy, env)
        assert self._last_episode_starts is not None
        observations, starts = copy_of(self._last_obs), self._last_episode_starts.copy()
        self._last_obs = None  # if this fails with steps in flight, the next learn() resets
        self.policy.set_training_mode(False)
        rollout_buffer.reset()
        inference.resample_noise()
        callback.on_rollout_start()

        filled = np.zeros(n_envs, np.intp)
        idle, in_flight, n_steps, going = np.arange(n_envs), 0, 0, True
        arrived: list[tuple[Any, ...]] = []
        while len(idle) or in_flight:
            if len(idle):
                batch, slots = take(observations, idle), (filled[idle], idle)
                decision = inference.act(batch, idle, starts[idle], deterministic=False)
                send(env, decision.env_actions, idle)
                in_flight += len(idle)
                map_arrays(_store(slots), rollout_buffer.observations, batch)
                _store(slots)(rollout_buffer.actions, decision.actions)
                rollout_buffer.values[slots], rollout_buffer.log_probs[slots] = decision.values, decision.log_probs
                rollout_buffer.episode_starts[slots] = starts[idle]
            batch, step_rewards, step_dones, step_infos, ready = recv(env, 1, None)
            in_flight -= len(ready)
            put(observations, ready, batch)
            starts[ready] = step_dones
            each = [take(batch, row) for row in range(len(ready))]
            arrived += zip(filled[ready], ready, each, step_rewards, step_dones, step_infos)
            filled[ready] += 1
            while going and len(arrived) >= n_envs:
                group, arrived = arrived[:n_envs], arrived[n_envs:]
                going = self._report_steps(group, callback, rollout_buffer, n_steps)
                n_steps += 1
                if self.sde_sample_freq > 0 and n_steps % self.sde_sample_freq == 0:
                    inference.resample_noise()
            idle = ready[(filled[ready] < n_rollout_steps) & going]

        self._last_obs, self._last_episode_starts = observations, starts
        if not going:
            return False
        rollout_buffer.pos, rollout_buffer.full = n_rollout_steps, True
        with torch.no_grad():
            last_values = self.policy.predict_values(obs_as_tensor(observations, self.device))
        rollout_buffer.compute_returns_and_advantage(last_values, starts)
        callback.update_locals({"values": last_values})
        callback.on_rollout_end()
        return True

    def _report_steps(
        self, group: list[tuple[Any, ...]], callback: BaseCallback, buffer: RolloutBuffer, n_steps: int
    ) -> bool:
        """Show `n_envs` steps to the callbacks, and store the rewards as they leave them."""
        times, env_ids, observed, *outcomes, infos = map(list, zip(*group))
        slots, (rewards, dones) = (times, env_ids), map(np.array, outcomes)
        self.num_timesteps += len(group)
        actions = buffer.actions[slots].reshape(len(group), *(self.action_space.shape or ()))
        shown = {"new_obs": stack(observed), "rewards": rewards, "dones": dones, "infos": infos, "actions": actions}
        callback.update_locals(
            {**shown, "env_ids": np.array(env_ids), "n_steps": n_steps, "rollout_buffer": buffer, "env": self.env}
        )
        if not callback.on_step():
            return False
        self._update_info_buffer(infos, dones)
        # An episode that was only cut off is worth what its last state is.
        cut = [row for row in dones.nonzero()[0] if infos[row].get("TimeLimit.truncated")]
        if cut:
            last = self.policy.obs_to_tensor(stack([infos[row]["terminal_observation"] for row in cut]))[0]
            with torch.no_grad():
                rewards[cut] += self.gamma * self.policy.predict_values(last).cpu().numpy().reshape(-1)
        buffer.rewards[slots] = rewards
        return True


def _store(slots: tuple[np.ndarray, np.ndarray]) -> Any:
    """The buffer gives scalars, such as discrete actions, an axis of their own."""
    return lambda target, values: target.__setitem__(slots, values.reshape(-1, *target.shape[2:]))


class AsyncPPO(AsyncOnPolicyMixin, PPO):
    """SB3's PPO, with its arguments, in which a slow step or reset holds up only its own environment."""
