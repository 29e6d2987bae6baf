"""Episode hooks, and the record of an episode that they are given."""

import dataclasses
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, SupportsFloat

import gymnasium as gym

from vecenv._engine.snapshots import snapshot


@dataclasses.dataclass
class Episode:
    """One episode of one environment, as far as it has got."""

    env_index: int
    worker_index: int
    in_evaluation: bool
    log_dir: Path | None
    #: The environment itself, for a hook that runs beside it; otherwise None.
    env: gym.Env | None
    #: Counts this environment's episodes from 0.
    number: int
    observation: Any
    info: dict[str, Any]
    #: Unique across environments, restarts and runs.
    episode_id: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex[:16])
    #: For the hooks' own use; each episode has a new one.
    scratch: dict[str, Any] = dataclasses.field(default_factory=dict)
    #: Numbers put here are in `info["episode_metrics"]` of the last step, for `LogEpisodeMetrics`.
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    length: int = 0
    total_reward: float = 0.0
    action: Any = None
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    #: True at the end of an episode that `reset()` or `close()` cut short.
    aborted: bool = False


class EpisodeHook:
    """Subclass this, and override any of the three methods."""

    #: Whether the hook runs where the environment does, as a copy of its own for each, with `episode.env` set.
    beside_env = False

    def on_episode_start(self, episode: Episode) -> None:
        """Called after the reset."""

    def on_episode_step(self, episode: Episode) -> None:
        """Called after every step, the last included."""

    def on_episode_end(self, episode: Episode) -> None:
        """Called once for every episode that started."""


@dataclasses.dataclass
class EpisodeTracker:
    """Calls the hooks for one environment."""

    hooks: Sequence[EpisodeHook]
    env_index: int
    worker_index: int
    in_evaluation: bool
    log_dir: Path | None
    episode: Episode | None = None
    started: int = 0

    def start(self, observation: object, info: dict[str, Any], env: gym.Env | None = None) -> None:
        self.abort()
        self.episode = Episode(
            self.env_index, self.worker_index, self.in_evaluation, self.log_dir, env, self.started, observation, info
        )
        self.started += 1
        for hook in self.hooks:
            hook.on_episode_start(self.episode)

    def step(
        self,
        action: object,
        observation: object,
        reward: SupportsFloat,
        terminated: bool,
        truncated: bool,
        info: dict[str, Any],
    ) -> None:
        """Pass a step on. At an episode's end, add its metrics to `info`."""
        episode = self.episode
        if episode is None:
            return  # the hooks were added in the middle of this episode
        episode.action, episode.observation, episode.info = action, observation, info
        episode.reward, episode.terminated, episode.truncated = float(reward), bool(terminated), bool(truncated)
        episode.length += 1
        episode.total_reward += episode.reward
        for hook in self.hooks:
            hook.on_episode_step(episode)
        if terminated or truncated:
            self._end(episode)
            if episode.metrics:
                info["episode_metrics"] = {**info.get("episode_metrics", {}), **episode.metrics}

    def abort(self) -> None:
        if self.episode:
            self.episode.aborted = True
            self._end(self.episode)

    def _end(self, episode: Episode) -> None:
        self.episode = None
        for hook in self.hooks:
            hook.on_episode_end(episode)


class HookedEnv(gym.Wrapper):
    """Runs hooks beside the environment."""

    _SAVED_AS: ClassVar[dict[str, str | None]] = {"_tracker": "tracker"}

    def __init__(self, env: gym.Env, tracker: EpisodeTracker) -> None:
        super().__init__(env)
        self._tracker = snapshot(tracker)

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self._tracker.abort()
        observation, info = self.env.reset(**kwargs)
        self._tracker.start(observation, info, self.env)
        return observation, info

    def step(self, action: object) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        info = dict(info)  # the environment may reuse its own
        self._tracker.step(action, observation, reward, terminated, truncated, info)
        return observation, reward, terminated, truncated, info

    def close(self) -> None:
        try:
            self._tracker.abort()
        finally:
            self.env.close()
