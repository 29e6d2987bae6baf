"""Off-policy algorithms that collect from whichever environments are ready."""

from collections import deque
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.noise import VectorizedActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import RolloutReturn
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from vecenv._batches import copy_of, put, stack, take
from vecenv.rollout._inference import noise_of
from vecenv.rollout._training.off_policy import SAC
from vecenv.serialize._replay_buffers import has_independent_rows
from vecenv.wrappers._layer import recv, send


class _Transition(NamedTuple):
    env_id: int
    action: Any
    buffer_action: Any
    new_obs: Any
    reward: Any
    done: Any
    info: dict[str, Any]
    # What the replay buffer stores, which under VecNormalize is raw.
    stored_obs: Any
    stored_next_obs: Any
    stored_reward: Any


class _Arrivals(VecEnvWrapper):
    """What SB3's own loop takes for the environment: its `step` returns the next `n_envs` steps to have arrived."""

    def __init__(self, venv: VecEnv) -> None:
        super().__init__(venv)
        self.idle = np.arange(self.num_envs)
        self.actions_in_flight: dict[int, tuple[Any, Any]] = {}
        self.arrived: deque[_Transition] = deque()
        self.group: list[_Transition] = []

    def step(self, actions: np.ndarray) -> Any:
        _, _, _, observations, rewards, dones, infos, *_ = zip(*self.group)
        return stack(observations), np.array(rewards), np.array(dones), list(infos)

    def reset(self) -> Any:
        raise RuntimeError("Steps are in flight, so the training environment cannot be reset now.")

    step_wait = reset


class AsyncOffPolicyMixin(OffPolicyAlgorithm):
    """Put it first: `class AsyncTD3(AsyncOffPolicyMixin, TD3)`. Only collection changes.

    Environments step during gradient updates, and a fast one contributes more than a slow one. Callbacks
    are called once for every `n_envs` steps, in order of arrival; `locals["env_ids"]` says whose they are.
    """

    _arrivals: _Arrivals | None = None
    _lockstep = False  # so `resumable_learn` cannot repeat its episodes

    def learn(self, *args: Any, **kwargs: Any) -> Any:
        """Train as the stock algorithm does, and leave no step in flight."""
        if not has_independent_rows(self.replay_buffer):
            raise ValueError(
                "Asynchronous collection stores steps in order of arrival, which HER, n-step returns and "
                "optimize_memory_usage cannot use. Use the stock algorithm with those."
            )
        try:
            super().learn(*args, **kwargs)
            if self._arrivals and self._arrivals.actions_in_flight:
                self._receive(self._arrivals, len(self._arrivals.actions_in_flight))
        except BaseException:
            self._last_obs = self._arrivals = None  # the next learn() resets
            raise
        return self

    def collect_rollouts(self, env: VecEnv, *args: Any, action_noise: Any = None, **kwargs: Any) -> RolloutReturn:
        """Run SB3's loop over the steps as they arrive. Noise is reset here, by environment and not by row."""
        if self._arrivals is None or self._arrivals.venv is not env:
            self._arrivals = _Arrivals(env)
        self._callback = kwargs.get("callback") or args[0]
        return super().collect_rollouts(self._arrivals, *args, **kwargs)

    def _sample_action(
        self, learning_starts: int, action_noise: Any = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        arrivals = self._arrivals
        assert arrivals
        while len(arrivals.arrived) < n_envs:
            self._send(arrivals, learning_starts)
            self._receive(arrivals, 1)
        if n_envs > 1:
            self._send(arrivals, learning_starts)
        arrivals.group = [arrivals.arrived.popleft() for _ in range(n_envs)]
        env_ids, actions, buffer_actions, *_ = zip(*arrivals.group)
        self._callback.update_locals({"env_ids": np.array(env_ids)})
        return np.array(actions), np.array(buffer_actions)

    def _send(self, arrivals: _Arrivals, learning_starts: int) -> None:
        env_ids, arrivals.idle = arrivals.idle, arrivals.idle[:0]
        if not len(env_ids):
            return
        noises = self._noises()
        noise: Any = noises and (lambda: np.array([noises[env_id]() for env_id in env_ids]))
        everyone, self._last_obs = self._last_obs, take(self._last_obs, env_ids)
        with noise_of(self.policy, env_ids):
            actions, buffer_actions = super()._sample_action(learning_starts, noise, len(env_ids))
        self._last_obs = everyone
        send(arrivals.venv, actions, env_ids)
        arrivals.actions_in_flight.update(zip(env_ids.tolist(), zip(actions, buffer_actions)))

    def _receive(self, arrivals: _Arrivals, min_ready: int) -> None:
        observations, rewards, dones, infos, env_ids = recv(arrivals.venv, min_ready, None)
        normalizer, noises = self._vec_normalize_env, self._noises()
        before = take(self._last_original_obs if normalizer else self._last_obs, env_ids)
        self._last_obs = copy_of(self._last_obs)
        put(self._last_obs, env_ids, observations)
        after, stored_rewards = copy_of(observations), rewards
        if normalizer:
            self._last_original_obs = normalizer.get_original_obs()
            after, stored_rewards = take(self._last_original_obs, env_ids), normalizer.get_original_reward()[env_ids]
        for row, env_id in enumerate(env_ids.tolist()):
            if dones[row]:
                last = infos[row]["terminal_observation"]
                put(after, row, normalizer.unnormalize_obs(last) if normalizer else last)
                if noises:
                    noises[env_id].reset()
            outcome = take(observations, row), rewards[row], dones[row], infos[row]
            stored = take(before, row), take(after, row), stored_rewards[row]
            arrivals.arrived.append(_Transition(env_id, *arrivals.actions_in_flight.pop(env_id), *outcome, *stored))
        arrivals.idle = np.concatenate([arrivals.idle, env_ids])

    def _store_transition(
        self, replay_buffer: Any, buffer_action: Any, new_obs: Any, reward: Any, dones: Any, infos: Any
    ) -> None:
        assert self._arrivals
        *_, observations, next_observations, raw_rewards = zip(*self._arrivals.group)
        rewards = np.array(raw_rewards) if self._vec_normalize_env else reward
        replay_buffer.add(stack(observations), stack(next_observations), buffer_action, rewards, dones, infos)

    def _noises(self) -> Any:
        noise = self.action_noise
        return noise.noises if isinstance(noise, VectorizedActionNoise) else noise and [noise]

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_arrivals", "_callback"]


class AsyncSAC(AsyncOffPolicyMixin, SAC):
    """SB3's SAC, with its arguments, in which a slow step or reset holds up only its own environment."""
