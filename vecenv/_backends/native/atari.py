"""SB3's Atari preprocessing, done by ALE's or EnvPool's own C++ code."""

import inspect
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.atari_wrappers import AtariWrapper

from vecenv._backends.native.engines import AleEngine, Engine, EngineStep, PoolEngine
from vecenv._lazy import require
from vecenv._types import Info, Observations


class _ChannelsLast(Engine):
    """Gives frames the shape that SB3's `WarpFrame` does."""

    def __init__(self, envs: Any) -> None:
        super().__init__(envs)
        self._shape = (*envs.single_observation_space.shape[1:], 1)
        self.observation_space = gym.spaces.Box(0, 255, self._shape, np.uint8)

    def reset(self, seeds: Sequence[int | None], options: dict[str, Any] | None) -> tuple[Observations, list[Info]]:
        observations, infos = super().reset(seeds, options)
        return observations.reshape(-1, *self._shape), infos

    def recv(self) -> EngineStep:
        step = super().recv()
        for row in step.reset_infos:
            step.infos[row]["terminal_observation"] = step.infos[row]["terminal_observation"].reshape(self._shape)
        return step._replace(observations=step.observations.reshape(-1, *self._shape))


class _PoolGames(_ChannelsLast, PoolEngine):
    pass


class _AleGames(_ChannelsLast, AleEngine):
    """Lives and clipping are handled here: ALE restarts the game at each lost life, and hides the raw reward."""

    def __init__(self, envs: Any, ends_with_life: bool, clips: bool) -> None:
        super().__init__(envs)
        self._ends_with_life, self._clips = ends_with_life, clips

    def reset(self, seeds: Sequence[int | None], options: dict[str, Any] | None) -> tuple[Observations, list[Info]]:
        observations, infos = super().reset(seeds, options)
        self._lives = [info["lives"] for info in infos]
        return observations, infos

    def recv(self) -> EngineStep:
        step = super().recv()
        before, self._lives = self._lives, [info["lives"] for info in step.infos]
        for row, (had, has) in enumerate(zip(before, self._lives) if self._ends_with_life else ()):
            if 0 < has < had and not step.finished[row]:
                step.terminated[row], step.reset_infos[row] = True, dict(step.infos[row])
                step.infos[row]["terminal_observation"] = step.observations[row].copy()
        return step._replace(rewards=np.sign(step.rewards)) if self._clips else step


def atari_engine(
    name: str, env_id: str, n_envs: int, wrapper_kwargs: dict[str, Any], env_kwargs: dict[str, Any], **options: Any
) -> Engine:
    """Build the games that `AtariWrapper(gym.make(env_id, **env_kwargs), **wrapper_kwargs)` stands for."""
    ale = require("ale_py", "atari", f'vec_env_cls="{name}"')
    arguments = inspect.signature(AtariWrapper).bind(None, **wrapper_kwargs)
    arguments.apply_defaults()
    wrapper, game = arguments.arguments, {**gym.spec(env_id.rpartition(":")[2]).kwargs, **env_kwargs}
    known = {
        "game",
        "obs_type",
        "frameskip",
        "repeat_action_probability",
        "full_action_space",
        "max_num_frames_per_episode",
    }
    if unknown := sorted(key for key, value in game.items() if key not in known and value is not None):
        raise ValueError(f'vec_env_cls="{name}" has no counterpart of env_kwargs["{unknown[0]}"]. Use "auto".')
    if "game" not in game or game.get("obs_type") == "ram" or not isinstance(game.get("frameskip", 4), int):
        raise ValueError(
            f'vec_env_cls="{name}" needs frames and a fixed skip, as in "PongNoFrameskip-v4", not {env_id}.'
        )
    skip, frames = game.get("frameskip", 4) * wrapper["frame_skip"], game.get("max_num_frames_per_episode") or 108_000
    moves = (1 - game.get("repeat_action_probability", 0.25)) * (1 - wrapper["action_repeat_probability"])
    options |= {
        "img_height": wrapper["screen_size"],
        "img_width": wrapper["screen_size"],
        "stack_num": 1,
        "noop_max": max(wrapper["noop_max"], 1),
        "repeat_action_probability": 1 - moves,
        "full_action_space": game.get("full_action_space", False),
    }
    ends_with_life, clips = wrapper["terminal_on_life_loss"], wrapper["clip_reward"]
    if name == "ale":
        options |= {"frameskip": skip, "max_num_frames_per_episode": frames, "autoreset_mode": "SameStep"}
        return _AleGames(
            ale.AtariVectorEnv(game["game"], n_envs, reward_clipping=False, **options), ends_with_life, clips
        )
    options |= {"frame_skip": skip, "max_episode_steps": frames // skip, "episodic_life": ends_with_life}
    task = f"{game['game'].title().replace('_', '')}-v5"
    envpool = require("envpool", "envpool", 'vec_env_cls="envpool"')
    return _PoolGames(envpool.make_gymnasium(task, num_envs=n_envs, reward_clip=clips, **options))
