"""Gymnasium's vector interface on any backend."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, iterate
from stable_baselines3.common.vec_env import VecEnv

from vecenv._backend import Backend, scheduler_of
from vecenv._engine import calls
from vecenv._engine.protocol import Call
from vecenv._engine.step_buffer import TERMINATED, TRUNCATED


class GymnasiumVectorEnv(VectorEnv):
    """Shows `venv` as a `gymnasium.vector.VectorEnv` that resets in the same step.

    On a bare backend it equals `SyncVectorEnv(env_fns, autoreset_mode=AutoresetMode.SAME_STEP)`. Over
    layers, rewards have been through float32, and a step that both terminates and truncates only terminates.
    """

    def __init__(self, venv: VecEnv) -> None:
        self.venv = venv
        self.num_envs = venv.num_envs
        self.single_observation_space = venv.observation_space
        self.single_action_space = venv.action_space
        self.observation_space = batch_space(venv.observation_space, venv.num_envs)
        self.action_space = batch_space(venv.action_space, venv.num_envs)
        self.autoreset_mode = AutoresetMode.SAME_STEP
        self.metadata = {**venv.unwrapped.metadata, "autoreset_mode": self.autoreset_mode}
        self.render_mode = venv.render_mode

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Reset every environment. An integer seed gives environment `i` the seed `seed + i`."""
        if options and "reset_mask" in options:
            raise ValueError("reset_mask is not supported: environments reset themselves in the step that ends them.")
        if isinstance(seed, Sequence):
            if len(seed) != self.num_envs:
                raise ValueError(f"Got {len(seed)} seeds for {self.num_envs} environments.")
            self.venv.unwrapped._seeds = list(seed)  # noqa: SLF001 (SB3 has no other way)
        elif seed is not None:
            self.venv.seed(int(seed))
        if options:
            self.venv.set_options(options)
        observations = self.venv.reset()
        infos: dict[str, Any] = {}
        for index, info in enumerate(self.venv.unwrapped.reset_infos):
            infos = self._add_info(infos, info, index)
        return observations, infos

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        """Step every environment. A finished one's last results are in `final_obs` and `final_info`."""
        venv = self.venv
        each: Any = actions if isinstance(actions, np.ndarray) else list(iterate(self.action_space, actions))
        observations, rewards, dones, env_infos = venv.step(each)
        cut = [info.pop("TimeLimit.truncated", False) for info in env_infos]
        if isinstance(venv, Backend):
            buffer = scheduler_of(venv, "step").buffer
            rewards, terminated, truncated = (
                buffer.rewards.copy(),
                buffer.ends & TERMINATED > 0,
                buffer.ends & TRUNCATED > 0,
            )
        else:
            truncated = np.array(cut, np.bool_)
            rewards, terminated = rewards.astype(np.float64), dones & ~truncated
        infos: dict[str, Any] = {}
        for index, info in enumerate(env_infos):
            if "terminal_observation" in info:
                final = {"final_obs": info.pop("terminal_observation"), "final_info": info}
                infos = self._add_info(infos, final, index)
                info = venv.unwrapped.reset_infos[index]
            if info:
                infos = self._add_info(infos, info, index)
        return observations, rewards, terminated, truncated, infos

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of each environment, or return the attribute if it is not callable."""
        backend = self.venv.unwrapped
        if not isinstance(backend, Backend):
            raise TypeError(f"call() needs one of vecenv's backends, not {type(backend)}. Use venv.env_method().")
        return tuple(
            scheduler_of(backend, name).call(
                range(self.num_envs), Call(f"{name}()", calls.call_or_get, (name, args, kwargs))
            )
        )

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Return an attribute of each environment."""
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Set an attribute: to one value everywhere, or from a list or tuple with one for each environment."""
        if not isinstance(values, list | tuple):
            values = [values] * self.num_envs
        if len(values) != self.num_envs:
            raise ValueError(f"Got {len(values)} values for {self.num_envs} environments.")
        for index, value in enumerate(values):
            self.venv.env_method("set_wrapper_attr", name, value, indices=index)

    def render(self) -> tuple[Any, ...]:
        """Return each environment's frame."""
        return tuple(self.venv.env_method("render"))

    def close_extras(self, **kwargs: Any) -> None:
        """Close `venv`."""
        self.venv.close()
