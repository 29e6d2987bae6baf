"""Counts the frames beneath a frame skip."""

from typing import Any, ClassVar

import gymnasium as gym

from vecenv._data.members import members_of


class _FrameMeter(gym.Wrapper):
    """Sits directly on the base environment, so that no skip lies beneath it but ALE's own."""

    _SAVED_AS: ClassVar[dict[str, str | None]] = {"_ale": None}

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.frames = 0
        self._ale = getattr(env, "ale", None)

    def step(self, action: object) -> Any:
        if self._ale is None:
            self.frames += 1
            return self.env.step(action)
        before = self._ale.getEpisodeFrameNumber()
        result = self.env.step(action)
        self.frames += self._ale.getEpisodeFrameNumber() - before
        return result


class CountFrames(gym.Wrapper):
    """Puts in `info["frames"]` how many frames of the base environment each step took.

    Apply it outside the frame skip. A skip that an episode's end cuts short counts as what it ran, and
    frames that wrappers run during a reset, such as Atari's no-ops, count with the next step.
    """

    _SAVED_AS: ClassVar[dict[str, str | None]] = {"_meter": "meter"}

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        innermost = members_of(self)[-2]
        innermost.env = self._meter = _FrameMeter(innermost.env)

    def step(self, action: object) -> Any:
        *results, info = self.env.step(action)
        frames, self._meter.frames = self._meter.frames, 0
        return *results, {**info, "frames": frames}
