"""Off-policy training when layers that change the shape lie outside the normalizer.

SB3's off-policy algorithms store the normalizer's raw observations and normalize them when they sample.
That assumes that the normalizer is the last layer. This view gives them raw observations in the shape
that the policy sees, and normalizes those frame by frame.

Padding must come out as zero under any statistics, so the buffer has to tell it from a real zero. It is
stored as -0.0, and real frames have their -0.0 turned into 0.0.
"""

import sys
from types import FrameType
from typing import Any

import numpy as np
from stable_baselines3.common import vec_env as sb3
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from vecenv._batches import copy_of, map_arrays, put
from vecenv.wrappers._layer import chain
from vecenv.wrappers._normalizing import standardize
from vecenv.wrappers._stacking import FrameHistory
from vecenv.wrappers._vec_frame_stack import rounding_dtype, stackers_of


def calling_algorithm(normalizer: sb3.VecNormalize) -> OffPolicyAlgorithm | None:
    """Return the off-policy algorithm that is calling a method of `normalizer`, if it is one.

    SB3 offers no other way to learn that, and every other caller must keep getting what SB3 gives it.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame and (caller := frame.f_locals.get("self")) is normalizer:
        frame = frame.f_back
    return caller if isinstance(caller, OffPolicyAlgorithm) else None


def outer_layers(normalizer: sb3.VecNormalize, venv: sb3.VecEnv | None) -> list[Any]:
    """Return the layers of `venv` that change the shape of what `normalizer` returns, innermost first."""
    members = chain(venv)
    outside = members[members.index(normalizer) + 1 :] if normalizer in members else []
    return [layer for layer in outside if isinstance(layer, sb3.VecFrameStack | sb3.VecTransposeImage)]


def _without_negative_zero(array: Any) -> np.ndarray:
    return array + 0.0 if np.asarray(array).dtype.kind == "f" else np.array(array)


class ReplayView:
    """The raw observations of `normalizer`, passed through `layers`."""

    def __init__(self, normalizer: sb3.VecNormalize, layers: list[Any]) -> None:
        self.layers = layers
        self._stages = [
            FrameHistory(stackers_of(layer), normalizer.num_envs, -0.0)
            if isinstance(layer, sb3.VecFrameStack)
            else layer
            for layer in layers
        ]
        self._stacks = [stage.stackers for stage in self._stages if isinstance(stage, FrameHistory)]
        if any(rounding_dtype(normalizer, stackers) for stackers in self._stacks):
            raise ValueError(
                "An off-policy algorithm cannot train on a stack of normalized observations whose space has an "
                "integer dtype. Use VecNormalize(VecFrameStack(venv, n)), or give the space a float dtype."
            )
        self.reset(normalizer.old_obs)

    def reset(self, observations: Any) -> None:
        """Follow a reset."""
        observations = map_arrays(_without_negative_zero, observations)
        for stage in self._stages:
            if isinstance(stage, FrameHistory):
                observations = stage.reset(observations)
            else:
                observations = stage.transpose_observations(observations)
        #: Every environment's latest observation.
        self.latest = copy_of(observations)
        #: The last observations of the episodes that the latest step ended, in order.
        self.terminals: list[Any] = []

    def update(self, observations: Any, dones: np.ndarray, infos: Any, rows: Any) -> None:
        """Follow a step."""
        observations = map_arrays(_without_negative_zero, observations)
        starts = dones.nonzero()[0].tolist()
        terminals = {
            position: map_arrays(_without_negative_zero, _as_arrays(infos[position]["terminal_observation"]))
            for position in starts
            if "terminal_observation" in infos[position]
        }
        for stage in self._stages:
            if isinstance(stage, FrameHistory):
                observations = stage.update(observations, starts, terminals, rows)
            else:
                observations = stage.transpose_observations(observations)
                terminals = {position: stage.transpose_observations(last) for position, last in terminals.items()}
        put(self.latest, rows, observations)
        self.terminals = list(terminals.values())

    def is_stacked(self, array: Any, statistics: Any, key: Any) -> bool:
        """Whether `array` has the outer shape, and not the normalizer's own."""
        shape = self._stacks[-1][key].stacked_shape if self._stacks else statistics.mean.shape
        return shape != statistics.mean.shape and np.shape(array)[-len(shape) :] == shape

    def normalize(self, array: np.ndarray, statistics: Any, key: Any, epsilon: float, clip: float) -> np.ndarray:
        """Return what the policy would be given for these raw stacks."""
        normalized = standardize(array, *self._tiled(statistics, key), epsilon, clip)
        normalized[(array == 0) & np.signbit(array)] = 0
        return normalized

    def unnormalize(self, array: np.ndarray, statistics: Any, key: Any, epsilon: float) -> np.ndarray:
        """The inverse of `normalize`, clipping aside. Exact zeros are taken for padding."""
        mean, var = self._tiled(statistics, key)
        return np.where(array == 0, -0.0, array * np.sqrt(var + epsilon) + mean)

    def _tiled(self, statistics: Any, key: Any) -> tuple[np.ndarray, np.ndarray]:
        mean, var = statistics.mean, statistics.var
        for stackers in self._stacks:
            mean, var = stackers[key].tile(mean), stackers[key].tile(var)
        return mean, var


def _as_arrays(observation: Any) -> Any:
    return (
        {key: np.asarray(part) for key, part in observation.items()}
        if isinstance(observation, dict)
        else np.asarray(observation)
    )
