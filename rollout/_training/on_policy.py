"""PPO and A2C, and the collection that any on-policy algorithm can share."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor

from vecenv._types import Observations
from vecenv.rollout._training import buffers
from vecenv.rollout._training.base import LeanAlgorithm, maskable_ppo_class
from vecenv.rollout._training.bystanders import only_watches
from vecenv.rollout._training.masks import masks_for_steps
from vecenv.serialize._lean.actor_critic import LeanActorCritic, Scores
from vecenv.serialize._lean.networks import TensorObs
from vecenv.serialize._lean.policy import env_actions
from vecenv.serialize._lean.threads import SmallInference

# Where nothing reads them, values and log-probabilities are computed for this many steps at a time. Each step has
# the kernels that it would have had, but their code is then in the processor's cache: three times as fast.
_SCORED_TOGETHER = 128


class LeanOnPolicyMixin(LeanAlgorithm, OnPolicyAlgorithm):
    """Makes an on-policy algorithm faster, and changes no bit of its results.

    Put it first: `class FastTRPO(LeanOnPolicyMixin, TRPO)`. It serves `MaskablePPO`, and any algorithm that collects
    with SB3's own loop. One that has a loop of its own, such as `RecurrentPPO`, keeps that.
    """

    @staticmethod
    def _mixin() -> type:
        return LeanOnPolicyMixin

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        rollout_buffer: RolloutBuffer,
        n_rollout_steps: int,
        *args: Any,
        **kwargs: Any,
    ) -> bool:
        """Fill `rollout_buffer`, and return False if a callback stopped training."""
        collect, maskable = super().collect_rollouts, self._stock_class is maskable_ppo_class()
        owner = self._stock_class if maskable else OnPolicyAlgorithm
        if self._is_stock(collect, owner, "collection") and self._last_obs is not None and self._lean_policy():
            if not (maskable or args or kwargs):
                return self._collect(env, callback, rollout_buffer, n_rollout_steps, None)
            if maskable and (args[0] if args else kwargs.get("use_masking", True)) and env.has_attr("action_masks"):
                with closing(masks_for_steps(env, callback, n_rollout_steps)) as masks:
                    return self._collect(env, callback, rollout_buffer, n_rollout_steps, masks)
        return collect(env, callback, rollout_buffer, n_rollout_steps, *args, **kwargs)

    def _collect(
        self,
        env: VecEnv,
        callback: BaseCallback,
        rollout_buffer: RolloutBuffer,
        n_rollout_steps: int,
        mask_source: Iterator[np.ndarray] | None,
    ) -> bool:
        # Callbacks read and change this function's variables, so they have the names that SB3 gives its own.
        (self._lean_policy() or self.policy).set_training_mode(False)
        rollout_buffer.reset()
        if self.use_sde:
            self.policy.reset_noise(env.num_envs)
        callback.on_rollout_start()
        lean, stock_buffer = self._lean_actor_critic(), buffers.is_stock(rollout_buffer)
        unread = stock_buffer and only_watches(callback, env)
        in_halves = type(env).step is VecEnv.step and "step" not in vars(env)
        use_masking, masks = mask_source is not None, {}
        unscored: list[Scores] = []

        for n_steps in range(n_rollout_steps):
            if self.use_sde and self.sde_sample_freq > 0 and n_steps % self.sde_sample_freq == 0:
                self.policy.reset_noise(env.num_envs)
            if mask_source:
                masks["action_masks"] = action_masks = next(mask_source)
            if not unread:
                lean = self._lean_actor_critic()  # the callback may have added a hook
            small_batch = env.num_envs if lean and lean.is_small(env.num_envs) else 0
            obs_tensor = _as_tensor(self._last_obs, lean, self.device)
            actions, scores = self._decide(lean, obs_tensor, env.num_envs, masks, publish=not unread)
            clipped_actions = env_actions(self.policy, actions)
            if small_batch and unread:
                unscored.append(scores)
                new_obs, rewards, dones, infos = env.step(clipped_actions)
            elif small_batch and in_halves:
                env.step_async(clipped_actions)
                try:
                    [(values, log_probs)] = _computed([scores], small_batch)  # while the workers step
                finally:
                    new_obs, rewards, dones, infos = env.step_wait()
            else:
                [(values, log_probs)] = _computed([scores], small_batch)
                new_obs, rewards, dones, infos = env.step(clipped_actions)
            self.num_timesteps += env.num_envs
            callback.update_locals(locals())
            if not callback.on_step():
                buffers.add_scores(rollout_buffer, _computed(unscored[:-1], small_batch))
                return False
            self._update_info_buffer(infos, dones)
            for idx in np.nonzero(dones)[0]:
                # An episode that was only cut off is worth what its last state is.
                last = infos[idx].get("terminal_observation")
                if last is not None and infos[idx].get("TimeLimit.truncated"):
                    rewards[idx] += self.gamma * self._values(self.policy.obs_to_tensor(last)[0], 1)[0]
            if isinstance(self.action_space, spaces.Discrete):
                actions = actions.reshape(-1, 1)
            step: Any = self._last_obs, actions, rewards, self._last_episode_starts
            if not stock_buffer:
                rollout_buffer.add(*step, values, log_probs, **masks)  # type: ignore[arg-type, call-arg]
            else:
                buffers.add_step(rollout_buffer, *step, **masks)
                if not (small_batch and unread):
                    buffers.add_scores(rollout_buffer, [(values, log_probs)])
                elif len(unscored) == _SCORED_TOGETHER or n_steps + 1 == n_rollout_steps:
                    buffers.add_scores(rollout_buffer, _computed(unscored, small_batch))
                    unscored.clear()
            self._last_obs, self._last_episode_starts = new_obs, dones  # type: ignore[assignment]

        n_steps = n_rollout_steps
        values = self._values(_as_tensor(new_obs, lean, self.device), env.num_envs)
        if stock_buffer:
            buffers.compute_advantages(rollout_buffer, values, dones)
        else:
            rollout_buffer.compute_returns_and_advantage(last_values=values, dones=dones)
        if not use_masking:  # MaskablePPO leaves its callbacks the last step's
            callback.update_locals(locals())
        callback.on_rollout_end()
        return True

    def _lean_actor_critic(self) -> LeanActorCritic | None:
        lean = self._lean_policy()
        return lean if isinstance(lean, LeanActorCritic) else None

    def _decide(
        self, lean: LeanActorCritic | None, inputs: TensorObs, n_rows: int, masks: dict[str, np.ndarray], publish: bool
    ) -> tuple[np.ndarray, Scores]:
        if lean:
            with lean.inferring(n_rows):
                actions, scores = lean.decide(inputs, False, masks.get("action_masks"), publish)
            # A copy, since an environment may change its action in place before it has been scored.
            return actions.numpy().reshape(-1, *self.action_space.shape).copy(), scores  # type: ignore[misc]
        with torch.no_grad():
            actions, values, log_probs = self.policy(inputs, **masks)
        return actions.cpu().numpy(), lambda: (values, log_probs)

    def _values(self, inputs: TensorObs, n_rows: int) -> Tensor:
        lean = self._lean_actor_critic()
        with lean.inferring(n_rows) if lean else torch.no_grad():
            return (lean or self.policy).predict_values(inputs)


def _as_tensor(observations: Observations, lean: LeanActorCritic | None, device: torch.device) -> TensorObs:
    plain = lean and type(observations) is np.ndarray
    return torch.from_numpy(observations) if plain else obs_as_tensor(observations, device)


def _computed(pending: list[Scores], small_batch: int) -> list[tuple[Tensor, Tensor]]:
    with SmallInference(small_batch) if small_batch else torch.no_grad():
        return [scores() for scores in pending]


class PPO(LeanOnPolicyMixin, sb3.PPO):
    """SB3's PPO, with its arguments and its results bit for bit, in less time."""


class A2C(LeanOnPolicyMixin, sb3.A2C):
    """SB3's A2C, with its arguments and its results bit for bit, in less time."""
