"""On-policy algorithms that collect from whichever environments are ready."""

from typing import Any

import numpy as np
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv

from vecenv._batches import copy_of, put, stack, take
from vecenv._types import StepBatch
from vecenv.rollout._arrivals import refuse_evaluation_on
from vecenv.rollout._inference import Inference
from vecenv.rollout._slots import SlotsMixin, store
from vecenv.rollout._training.on_policy import PPO
from vecenv.wrappers._layer import check_first_ready, recv, send


class AsyncOnPolicyMixin(SlotsMixin):
    """Put it first: `class AsyncA2C(AsyncOnPolicyMixin, A2C)`. Only `collect_rollouts` changes.

    Every environment contributes `n_steps` at its own pace, so fast ones are not favoured. Callbacks are
    called once for every `n_envs` steps, in order of arrival; `locals["env_ids"]` says whose they are.

    :raises TypeError: if the buffer is a recurrent or maskable one, or a layer cannot step some environments alone.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.env and hasattr(self, "rollout_buffer"):  # not while it is being loaded, which may be only to play
            self._check_buffer()
            check_first_ready(self.env)

    def learn(self, total_timesteps: int, callback: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Train as the stock algorithm does."""
        self._check_buffer()
        refuse_evaluation_on(self.env, callback)
        try:
            return super().learn(total_timesteps, callback, *args, **kwargs)
        except BaseException:
            self._last_obs = None  # steps may be in flight, so the next learn() resets
            raise

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool:
        """Fill `rollout_buffer`. Return False if a callback stopped training."""
        n_envs, inference = env.num_envs, Inference(self.policy, env)
        self.policy.set_training_mode(False)
        rollout_buffer.reset()
        inference.resample_noise()
        callback.on_rollout_start()
        observations, starts = copy_of(self._last_obs), np.array(self._last_episode_starts)

        filled = np.zeros(n_envs, np.intp)
        idle, in_flight, n_steps, going = np.arange(n_envs), 0, 0, True
        arrived: list[tuple[Any, ...]] = []
        while len(idle) or in_flight:
            if len(idle):
                batch, slots = take(observations, idle), (filled[idle], idle)
                decision = inference.act(batch, idle, starts[idle], deterministic=False)
                send(env, decision.env_actions, idle)
                in_flight += len(idle)
                store(rollout_buffer.observations, slots, batch)
                store(rollout_buffer.actions, slots, decision.actions)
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
                times, env_ids, observed, rewards, dones, infos = map(list, zip(*arrived[:n_envs]))
                del arrived[:n_envs]
                step = StepBatch(stack(observed), np.array(rewards), np.array(dones), infos)
                going = self._report_steps(callback, (times, env_ids), np.array(env_ids), step, n_steps)
                n_steps += 1
                if self.sde_sample_freq > 0 and n_steps % self.sde_sample_freq == 0:
                    inference.resample_noise()
            idle = ready[(filled[ready] < n_rollout_steps) & going]

        if going:
            self._finish_rollout(callback, observations, starts)
            callback.on_rollout_end()
        else:
            self._last_obs, self._last_episode_starts = observations, starts
        return going


class AsyncPPO(AsyncOnPolicyMixin, PPO):
    """SB3's PPO, with its arguments, in which a slow step or reset holds up only its own environment."""
