"""Turns observations of any fixed-size space into ones that SB3 trains on, and its actions back."""

import dataclasses
import itertools
import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor

from vecenv._nested import Path, batch_at, leaves, name_of, one_by_one, part_at
from vecenv._types import Key, Observations
from vecenv.wrappers._transforms.base import Tensors, Transform

ADVICE = "Wrap the vector environment in vecenv.VecFlattenSpaces."
_CHOICES = spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary


def _checked_leaves(space: spaces.Space, root: str) -> dict[Path, Any]:
    if not (found := leaves(space)):
        raise ValueError(f"The {root} space {space} has no parts, so there is nothing to train on.")
    for path, leaf in found.items():
        if not isinstance(leaf, spaces.Box | _CHOICES):
            raise ValueError(
                f"{name_of(root, path)} is a {type(leaf).__name__}, which has no fixed size. Give it one in a "
                "gym.Wrapper, such as a padded Box, or leave it out."
            )
    return found


def starts_at_zero(space: spaces.Space) -> bool:
    return not any(np.any(getattr(leaf, "start", 0)) for leaf in leaves(space).values())


class _ObservedPart:
    """One part of an observation: its `start` is taken off, and it gets a shape that SB3 takes."""

    def __init__(self, source: Any) -> None:
        self.source = self.space = source
        self.start, self.axes = getattr(source, "start", 0), None
        if isinstance(source, spaces.Discrete) and source.start:
            self.space = spaces.Discrete(source.n)
        elif isinstance(source, spaces.MultiDiscrete) and (source.nvec.ndim != 1 or source.start.any()):
            self.space = spaces.MultiDiscrete(source.nvec.ravel())
        elif isinstance(source, spaces.Box) and not source.shape:
            self.space = spaces.Box(source.low[None], source.high[None], dtype=source.dtype)
        elif isinstance(source, spaces.Box) and len(source.shape) == 4 and _holds_pixels(source):
            self.axes = (0, 1, 2, 3, 4) if np.argmin(source.shape[1:]) == 0 else (0, 1, 4, 2, 3)
            n_frames, n_channels, *plane = (source.shape[axis - 1] for axis in self.axes[1:])
            self.space = spaces.Box(0, 255, (n_frames * n_channels, *plane), np.uint8)

    def convert(self, values: Any) -> np.ndarray:
        """Take a batch."""
        values = np.asarray(values, self.source.dtype).reshape(-1, *self.source.shape)
        if self.space is self.source:
            return values
        if isinstance(self.source, _CHOICES):
            values = values.astype(np.int64) - self.start
        return (values.transpose(self.axes) if self.axes else values).reshape(-1, *self.space.shape)

    def onnx(self, values: Tensor) -> Tensor:
        if self.space is not self.source and isinstance(self.source, _CHOICES):
            values = values.long() - torch.as_tensor(np.int64(self.start))
        return (values.permute(self.axes) if self.axes else values).reshape(-1, *self.space.shape)


def _holds_pixels(box: spaces.Box) -> bool:
    return box.dtype == np.uint8 and bool(np.all(box.low == 0) and np.all(box.high == 255))


class FlatObservations:
    """`space` is what SB3 sees of `source`. It is `source` itself if SB3 takes that."""

    def __init__(self, source: spaces.Space) -> None:
        self.parts: dict[Key, tuple[Path, _ObservedPart]] = {}
        for path, leaf in _checked_leaves(source, "observation").items():
            # A key becomes the name of one of torch's modules.
            key = ("/".join(map(str, path)).replace(".", "_") or "_") if path else None
            while key and (key in self.parts or hasattr(torch.nn.ModuleDict(), key)):
                key += "_"
            self.parts[key] = path, _ObservedPart(leaf)
        if all(path in ((), (key,)) and part.space is part.source for key, (path, part) in self.parts.items()):
            self.space = source
        elif None in self.parts:
            self.space = self.parts[None][1].space
        else:
            self.space = spaces.Dict([(str(key), part.space) for key, (_, part) in self.parts.items()])
        self.untouched = self.space is source

    def batch(self, observations: Observations) -> Observations:
        if self.untouched:
            return observations
        parts = {key: part.convert(batch_at(observations, path)) for key, (path, part) in self.parts.items()}
        return parts.get(None, parts)

    def single(self, observation: Observations) -> Observations:
        if self.untouched:
            return observation
        parts = {key: part.convert(part_at(observation, path))[0] for key, (path, part) in self.parts.items()}
        return parts.get(None, parts)


def _sizes(leaf: Any) -> list[int]:
    """How many options each of a discrete space's choices has."""
    if isinstance(leaf, spaces.MultiBinary):
        return [2] * math.prod(leaf.shape)
    return np.ravel(leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec).tolist()


def _takes_actions(space: spaces.Space) -> bool:
    """Whether SB3 does."""
    if isinstance(space, spaces.MultiBinary):
        return isinstance(space.n, int)
    if isinstance(space, spaces.Box):
        return bool(space.shape)
    return (
        isinstance(space, _CHOICES)
        and len(space.shape or ()) == isinstance(space, spaces.MultiDiscrete)
        and starts_at_zero(space)
    )


class FlatActions:
    """`space` is what SB3 chooses from, for an environment that takes `source`."""

    def __init__(self, source: spaces.Space) -> None:
        self.source, self._leaves = source, _checked_leaves(source, "action")
        self._mixed = not all(isinstance(leaf, _CHOICES) for leaf in self._leaves.values())
        self.untouched = _takes_actions(source)
        self.space: spaces.Space
        if self.untouched:
            self.space = source
        elif self._mixed:
            low, high = np.concatenate([self._bounds(path, leaf) for path, leaf in self._leaves.items()], 1)
            self.space = spaces.Box(low.astype(np.float32), high.astype(np.float32))
        elif isinstance(source, spaces.Discrete):
            self.space = spaces.Discrete(source.n)
        else:
            self.space = spaces.MultiDiscrete([size for leaf in self._leaves.values() for size in _sizes(leaf)])

    @staticmethod
    def _bounds(path: Path, leaf: Any) -> np.ndarray:
        if not isinstance(leaf, spaces.Box):
            return np.repeat([[-1.0], [1.0]], sum(_sizes(leaf)), 1)
        if not leaf.is_bounded():
            raise ValueError(f"{name_of('action', path)} has no bounds, which SB3 needs. Give its Box finite ones.")
        low, high = leaf.low.ravel().astype(float), leaf.high.ravel().astype(float)
        return np.stack([low, np.where(high > low, high, low + 1)])  # SB3 divides by the width

    def parts(self, actions: Any) -> dict[Path, Any]:
        """Return a batch for each of the environment's parts. `actions` is an array or a tensor."""
        library: Any = torch if isinstance(actions, Tensor) else np
        actions, found, start = actions.reshape(-1, math.prod(self.space.shape or ())), {}, 0
        for path, leaf in self._leaves.items():
            if isinstance(leaf, spaces.Box):
                values = actions[:, start : (start := start + math.prod(leaf.shape))].reshape(-1, *leaf.shape)
                values = _cast(values if leaf.dtype.kind == "f" else values.round(), np.float64)
                low, high = (library.asarray(bound.astype(np.float64)) for bound in (leaf.low, leaf.high))
                found[path] = _cast(library.minimum(library.maximum(values, low), high), leaf.dtype)
                continue
            if self._mixed:  # the largest of a choice's outputs wins
                edges = list(itertools.accumulate(_sizes(leaf), initial=start))
                values, start = (
                    library.stack([actions[:, a:b].argmax(1) for a, b in itertools.pairwise(edges)], 1),
                    edges[-1],
                )
            else:
                values = _cast(actions[:, start : (start := start + len(_sizes(leaf)))], np.int64)
            offset = library.asarray(np.array(getattr(leaf, "start", 0), np.int64))
            found[path] = _cast(values.reshape(-1, *leaf.shape) + offset, leaf.dtype)
        return found

    def for_envs(self, actions: Any) -> Any:
        """Return one of the environment's own actions for each row."""
        return actions if self.untouched else one_by_one(self.source, self.parts(np.asarray(actions)))


def _cast(values: Any, dtype: Any) -> Any:
    return values.to(getattr(torch, np.dtype(dtype).name)) if isinstance(values, Tensor) else values.astype(dtype)


@dataclasses.dataclass
class Flatten(Transform):
    """It has no settings: all follows from the spaces beneath it."""

    kind = "flatten_spaces"

    def __post_init__(self) -> None:
        self.observations: FlatObservations
        self.actions: FlatActions

    @classmethod
    def of(cls, layer: VecEnv) -> "Flatten | None":
        return vars(layer).get("_flatten")

    def __str__(self) -> str:
        return "VecFlattenSpaces"

    def output_space(self, space: spaces.Space) -> spaces.Space:
        return FlatObservations(space).space

    def step(
        self, observations: Observations, state: Any, starts: Any, terminals: Any, *_: Any, **__: Any
    ) -> Observations:
        terminals.update({row: self.observations.single(last) for row, last in terminals.items()})
        return self.observations.batch(observations)

    def onnx(self, parts: Tensors, histories: Tensors, starts: Tensor | None) -> Tensors:
        whole = parts.get(None, parts)
        return {key: part.onnx(part_at(whole, path)) for key, (path, part) in self.observations.parts.items()}


def helps_with(observation_space: spaces.Space, action_space: spaces.Space | None = None) -> bool:
    """Whether the layer takes these spaces, and would change one."""
    try:
        return not (
            FlatObservations(observation_space).untouched
            and (action_space is None or FlatActions(action_space).untouched)
        )
    except ValueError:
        return False
