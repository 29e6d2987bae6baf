"""Finds out what a user's own layer does, by showing a throwaway copy of it some made-up steps."""

import copy
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from vecenv._batches import by_key, map_arrays, stack
from vecenv._engine.isolation import run_isolated
from vecenv._platform import LINUX
from vecenv._policies.stock import generators_kept
from vecenv._types import Actions, Observations
from vecenv.serialize._checkpoint.spaces import SpacesOnly

_STEPS = 6


class _MadeUp(SpacesOnly):
    """Gives the same steps every time. Unbounded values are small and large, so that clipping shows."""

    def __init__(self, venv: VecEnv) -> None:
        super().__init__(copy.deepcopy(venv.observation_space), venv.action_space, venv.num_envs)
        self.observation_space.seed(0)
        self._steps = 0

    def _sample(self, space: spaces.Space) -> Observations:
        if isinstance(space, spaces.Dict):
            return {key: self._sample(part) for key, part in space.items()}
        value = space.sample()
        if isinstance(space, spaces.Box) and value.dtype.kind == "f" and not space.is_bounded():
            return (value * 10.0**self._steps).clip(space.low, space.high).astype(value.dtype)
        return value

    def reset(self) -> Observations:  # type: ignore[override]
        return stack([self._sample(self.observation_space) for _ in range(self.num_envs)])

    def step_async(self, actions: Actions) -> None:  # type: ignore[override]
        self._steps += 1

    def step_wait(self) -> Any:  # type: ignore[override]
        dones = np.full(self.num_envs, self._steps == _STEPS // 2)
        infos: list[Any] = [defaultdict(float) for _ in dones]
        for info in infos if dones[0] else ():
            info["terminal_observation"] = self._sample(self.observation_space)
        return self.reset(), np.ones(self.num_envs, np.float32), dones, infos


def differs(layer: VecEnvWrapper, build_reference: Callable[[VecEnv], VecEnv]) -> bool | None:
    """Whether `layer` is seen to give other observations than the reference does. None if it could not be run."""

    def compare(attributes: dict[str, object]) -> bool:
        twin, reference = object.__new__(type(layer)), build_reference(_MadeUp(layer.venv))
        vars(twin).update(attributes, venv=_MadeUp(layer.venv))
        actions: Actions = [copy.deepcopy(layer.action_space).sample()] * layer.num_envs
        for step in range(_STEPS + 1):
            ours, theirs = (venv.step(np.array(actions))[0] if step else venv.reset() for venv in (twin, reference))
            equal = by_key(map_arrays(lambda a, b: np.array_equal(a, b, equal_nan=True), theirs, ours))
            if not all(np.all(part) for part in equal.values()):
                return True
        return False

    if LINUX:
        return run_isolated(lambda: compare(vars(layer)), seconds=10)
    with generators_kept(), suppress(Exception):
        return compare(copy.deepcopy({k: v for k, v in vars(layer).items() if k not in ("venv", "class_attributes")}))
    return None
