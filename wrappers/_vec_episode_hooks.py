"""The layer that calls episode hooks."""

import os
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from vecenv._backend import Backend
from vecenv._batches import take
from vecenv.wrappers._episode import EpisodeHook, EpisodeTracker, HookedEnv
from vecenv.wrappers._layer import Layer


class VecEpisodeHooks(Layer):
    """Calls `hooks` at the start, steps and end of every episode, from the next `reset()` on.

    A hook sees what `venv` returns, or what its own environment does if its `beside_env` is true.

    :param log_dir: the run's folder, which hooks get as `episode.log_dir`.
    :param in_evaluation: what hooks get as `episode.in_evaluation`.
    """

    def __init__(
        self,
        venv: VecEnv,
        hooks: Sequence[EpisodeHook],
        *,
        log_dir: str | os.PathLike[str] | None = None,
        in_evaluation: bool = False,
    ) -> None:
        super().__init__(venv)
        if not isinstance(hooks, Sequence) or not all(isinstance(hook, EpisodeHook) for hook in hooks):
            raise TypeError(f"hooks must be a list of EpisodeHook instances, not {hooks!r}.")
        backend = venv.unwrapped
        workers = backend._worker_indices() if isinstance(backend, Backend) else range(self.num_envs)
        folder = None if log_dir is None else Path(log_dir).absolute()

        def trackers(beside_env: bool) -> list[EpisodeTracker]:
            chosen = [hook for hook in hooks if bool(hook.beside_env) == beside_env]
            return [EpisodeTracker(chosen, *where, in_evaluation, folder) for where in enumerate(workers) if chosen]

        for tracker in trackers(True):
            if not isinstance(backend, Backend):
                raise TypeError(f"A hook that runs beside the environment needs vecenv's backend, not {type(backend)}.")
            backend._wrap_env(tracker.env_index, partial(HookedEnv, tracker=tracker))
        self._trackers = trackers(False)
        self._actions: dict[int, Any] = {}

    def reset(self) -> Any:
        """Reset every environment, which aborts the episodes under way."""
        observations = self.venv.reset()
        for index, tracker in enumerate(self._trackers):
            tracker.start(take(observations, index), self.reset_infos[index])
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        """Start a step."""
        self.venv.step_async(actions)
        self._actions.update(enumerate(actions))

    def send(self, actions: Any, env_ids: Iterable[int] | None = None) -> None:
        """Start a step in some environments."""
        indices = list(range(self.num_envs) if env_ids is None else env_ids)
        super().send(actions, indices)
        self._actions.update(zip((index % self.num_envs for index in indices), actions))

    def close(self) -> None:
        """Abort the episodes under way, and close `venv`."""
        try:
            for tracker in self._trackers:
                tracker.abort()
        finally:
            self.venv.close()

    def _transform(self, observations: Any, rewards: np.ndarray, dones: np.ndarray, infos: Any, rows: Any) -> Any:
        for position, index in enumerate(np.arange(self.num_envs)[rows].tolist() if self._trackers else ()):
            tracker, info, done = self._trackers[index], infos[position], dones[position]
            observation = take(observations, position)
            truncated = done and info.get("TimeLimit.truncated", False)
            last = info.get("terminal_observation", observation)
            tracker.step(self._actions[index], last, rewards[position], done and not truncated, truncated, info)
            if done:
                tracker.start(observation, self.reset_infos[index])
        return observations, rewards, dones, infos
