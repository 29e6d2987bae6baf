"""The frame stack layer."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np
from stable_baselines3.common import vec_env as sb3

from vecenv._errors import warn
from vecenv.wrappers._layer import Layer
from vecenv.wrappers._stacking import FrameHistory, Stacker


def _parts(layer: sb3.VecFrameStack) -> dict[Any, sb3.StackedObservations]:
    return getattr(layer.stacked_obs, "sub_stacked_observations", {None: layer.stacked_obs})


def stackers_of(layer: sb3.VecFrameStack) -> dict[Any, Stacker]:
    """Return the stackers that do what `layer` does, be it SB3's or vecenv's."""
    n_offset = vars(layer).get("n_offset", 1)
    return {
        key: Stacker(space.shape or (), space.dtype, part.n_stack, part.channels_first, n_offset)
        for key, part in _parts(layer).items()
        for space in [part.observation_space]
    }


def rounding_dtype(normalizer: sb3.VecNormalize | None, stackers: dict[Any, Stacker]) -> str | None:
    """Return the integer dtype, if any, in which `stackers` would keep what `normalizer` has normalized."""
    if normalizer is None or not normalizer.norm_obs:
        return None
    keys = normalizer.norm_obs_keys or stackers
    return next((str(s.dtype) for key, s in stackers.items() if key in keys and s.dtype.kind != "f"), None)


class VecFrameStack(Layer, sb3.VecFrameStack):
    """Stacks each environment's latest frames, oldest first. Frames from before the episode are zeros.

    :param n_stack: frames in a stack.
    :param channels_order: "first" or "last", or a dict of those for a Dict space. The default is what
        an image has, and "last" for anything else.
    :param n_offset: steps between the frames of a stack: t - (n_stack - 1) * n_offset, ..., t - n_offset, t.
    """

    def __init__(
        self,
        venv: sb3.VecEnv,
        n_stack: int,
        channels_order: str | Mapping[str, str] | None = None,
        *,
        n_offset: int = 1,
    ) -> None:
        for name, value in (("n_stack", n_stack), ("n_offset", n_offset)):
            if not isinstance(value, Integral) or value < 1:
                raise ValueError(f"{name} must be a positive integer, not {value!r}.")
        sb3.VecFrameStack.__init__(self, venv, int(n_stack), channels_order)
        self.n_offset = int(n_offset)
        self._frames = FrameHistory(stackers_of(self), self.num_envs)
        if n_offset == 1:
            for key, part in _parts(self).items():
                part.stacked_obs = self._frames.histories[key]  # where scripts look for the current stack
        if dtype := rounding_dtype(sb3.unwrap_vec_normalize(venv), self._frames.stackers):
            warn(
                f"VecFrameStack rounds the normalized observations to {dtype}, the dtype of their space, as SB3 "
                "does. Put VecNormalize outside the stack, or give the space a float dtype."
            )

    def reset(self) -> Any:
        """Reset every environment, and its history."""
        return self._frames.reset(self.venv.reset())

    def _transform(self, observations: Any, rewards: np.ndarray, dones: np.ndarray, infos: Any, rows: Any) -> Any:
        starts = np.asarray(dones).nonzero()[0].tolist()
        terminals = {}
        for position in starts:
            if "terminal_observation" in infos[position]:
                terminals[position] = infos[position]["terminal_observation"]
            else:
                warn(
                    "VecFrameStack got an episode's end without info['terminal_observation'], so it cannot stack that."
                )
        stacks = self._frames.update(observations, starts, terminals, rows)
        for position, terminal in terminals.items():
            infos[position]["terminal_observation"] = terminal
        return stacks, rewards, dones, infos
