"""Frame stacking in plain NumPy, for any subset of rows."""

import dataclasses
import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from vecenv import _stock as sb3
from vecenv._data.batches import by_key
from vecenv._data.types import EnvSelection, Key, Observations
from vecenv.wrappers._transforms.base import State, Tensors, Terminals, Transform


def sb3_parts(layer: sb3.VecFrameStack) -> dict[Key, sb3.StackedObservations]:
    """SB3's stacker of each key."""
    return getattr(layer.stacked_obs, "sub_stacked_observations", {None: layer.stacked_obs})


def space_parts(space: Space) -> dict[Key, Any]:
    """`by_key` for a space."""
    return by_key(getattr(space, "spaces", space))


def as_boxes(space: Space) -> Any:
    """SB3 stacks only Boxes, so a discrete part is shown to it as a Box of whole numbers."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, as_boxes(part)) for key, part in space.spaces.items()])
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return spaces.Box(0, 1, space.shape or (1,), space.dtype)
    return space


def stacked_space(space: Space, stacked: Any, n_stack: int) -> Space:
    """Given the space that SB3 makes of `as_boxes(space)`, return the one in which discrete parts stay discrete."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, stacked_space(space[key], part, n_stack)) for key, part in stacked.spaces.items()])
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return spaces.MultiDiscrete(np.tile(space.n if isinstance(space, spaces.Discrete) else space.nvec, n_stack))
    if isinstance(space, spaces.MultiBinary):
        return spaces.MultiBinary(stacked.shape if len(stacked.shape) > 1 else stacked.shape[0])
    return stacked


@dataclasses.dataclass
class FrameStack(Transform):
    """Joins `n_stack` frames, `n_offset` steps apart, along the channel axis.

    A stack is that of `n_offset` steps ago, less its oldest frame and plus the new one. So the state is a ring of
    the last `n_offset` stacks for each key and, if that is more than one, the age of each row's episode.
    """

    kind = "frame_stack"
    n_stack: int
    n_offset: int
    #: "first" or "last", or one of those for each key.
    channels_order: Any

    @classmethod
    def of(cls, layer: sb3.VecEnv) -> "FrameStack | None":
        if not isinstance(layer, sb3.VecFrameStack):
            return None
        # For a vector the two orders are the same thing.
        orders = {
            key: "first" if part.channels_first and part.stacked_obs.ndim > 2 else "last"
            for key, part in sb3_parts(layer).items()
        }
        return cls(layer.stacked_obs.n_stack, vars(layer).get("n_offset", 1), orders.get(None, orders))

    def __str__(self) -> str:
        stride = f", n_offset={self.n_offset}" if self.n_offset != 1 else ""
        return f"VecFrameStack({self.n_stack}, {self.channels_order!r}{stride})"

    def output_space(self, space: spaces.Space) -> Space:
        stacker = sb3.StackedObservations(0, self.n_stack, as_boxes(space), self.channels_order)
        return stacked_space(space, stacker.stacked_observation_space, self.n_stack)

    def initial_state(self, space: Space, n_rows: int) -> State:
        parts = space_parts(self.output_space(space))
        rings = [
            np.zeros((self.n_offset, n_rows, *parts[key].shape), parts[key].dtype)
            for key in by_key(self.channels_order)
        ]
        return [*rings, np.zeros((1, n_rows), np.int64)] if self.n_offset > 1 else rings

    def step(
        self,
        observations: Observations,
        state: State,
        starts: Sequence[int],
        terminals: Terminals,
        rows: EnvSelection = ...,
        padding: float = 0.0,
    ) -> Observations:
        source: Any = (0, rows)
        target, young = source, None
        if self.n_offset > 1:
            ages = state[-1][0]
            rows = np.arange(len(ages))[rows]
            ages[rows] += 1
            source, young = (ages[rows] % self.n_offset, rows), ages[rows] < self.n_offset
            ages[rows[list(starts)]] = 0
            target = ages[rows] % self.n_offset, rows
        stacks = {}
        for (key, order), ring in zip(by_key(self.channels_order).items(), state):
            layout, earlier = _layout(ring.shape[2:], ring.dtype, self.n_stack, order), ring[source]
            if young is not None:
                earlier[young] = padding
            stacks[key] = stack = layout.push(earlier, observations if key is None else observations[key])
            layout.restart(stack, starts, terminals, key, padding)
            ring[target] = stack
        return stacks.get(None, stacks)

    def start_episodes(self, ring: np.ndarray, stacks: np.ndarray, starts: Sequence[int], terminals: Terminals) -> None:
        """Finish a step for which the kernel has made `stacks`, and has left `ring` as it was."""
        _layout(ring.shape[2:], ring.dtype, self.n_stack, self.channels_order).restart(
            stacks, starts, terminals, None, 0
        )
        ring[0] = stacks

    def spread(self, values: np.ndarray, key: Key) -> np.ndarray:
        return np.concatenate([values] * self.n_stack, self._axis(key))

    def onnx_histories(self, space: Space) -> dict[Key, np.ndarray]:
        depth = (self.n_stack - 1) * self.n_offset + 1
        frames = {key: np.zeros(part.shape, part.dtype) for key, part in space_parts(as_boxes(space)).items()}
        return {key: np.stack([frame.repeat(depth, self._axis(key))] * 2) for key, frame in frames.items()}

    def onnx(self, parts: Tensors, histories: Tensors, starts: Tensor | None) -> Tensors:
        # Here a history is every frame from the stack's oldest to its newest, joined along the channel axis.
        assert starts is not None
        stacks = {}
        for key, history in histories.items():
            axis = 1 if self._axis(key) == 0 else history.ndim - 1
            newest = parts[key] if parts[key].ndim > 1 else parts[key][:, None]
            width = int(newest.shape[axis])
            older = history.narrow(axis, width, (self.n_stack - 1) * self.n_offset * width)
            # onnxruntime selects among few dtypes, so the others go through one of those.
            carrier = older if older.dtype in (torch.uint8, torch.int32, torch.int64, torch.float32) else older.double()
            older = torch.where(starts.reshape(-1, *[1] * (history.ndim - 1)), carrier.new_zeros(()), carrier)
            histories[key] = history = torch.cat([older.to(history.dtype), newest.to(history.dtype)], axis)
            frames = [history.narrow(axis, i * self.n_offset * width, width) for i in range(self.n_stack)]
            stacks[key] = history if self.n_offset == 1 else torch.cat(frames, axis)
        return stacks

    def _axis(self, key: Key) -> int:
        return 0 if by_key(self.channels_order)[key] == "first" else -1


class _Layout:
    """Where the frames lie in stacks of one shape."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, n_stack: int, order: str) -> None:
        self.axis = axis = 0 if order == "first" else len(shape) - 1
        width = shape[axis] // n_stack
        self.frame_shape = (*shape[:axis], width, *shape[axis + 1 :])
        self.older = (*[slice(None)] * axis, slice(None, -width))
        self._newest = (*[slice(None)] * (axis + 1), slice(-width, None))
        # Seen as (rows * outer, n_stack, inner), both channel orders are the same thing.
        self._n_stack, self._inner = n_stack, math.prod(self.frame_shape[axis:])
        # NumPy copies many short runs, such as RGB pixels, slowly. So have it see each run as one item.
        self._run = np.dtype((np.void, self._inner * dtype.itemsize)) if axis and self._inner > 1 else None

    def restart(
        self, stacks: np.ndarray, starts: Sequence[int], terminals: Terminals, key: Key, padding: float
    ) -> None:
        """Move the older frames of the stacks at `starts` to their terminal observations."""
        for position in starts:
            older = stacks[position][self.older]
            if position in terminals:
                holder, name = (terminals, position) if key is None else (terminals[position], key)
                # In a dtype that holds both, as SB3 does.
                holder[name] = np.concatenate((older, np.asarray(holder[name]).reshape(self.frame_shape)), self.axis)
            older[...] = padding

    def push(self, stacks: np.ndarray, frames: np.ndarray) -> np.ndarray:
        """Return fresh stacks with `frames` added and the oldest dropped."""
        new = np.empty(stacks.shape, stacks.dtype)
        # Shifting the flat buffer is one memcpy. What spills over between pixels is overwritten next.
        flat = new.ravel()
        flat[: -self._inner] = stacks.ravel()[self._inner :]
        if self._run is None:
            new[self._newest] = frames if np.ndim(frames) > 1 else np.reshape(frames, (-1, 1))
        else:
            runs = np.ascontiguousarray(frames, new.dtype).ravel().view(self._run)
            flat.view(self._run)[self._n_stack - 1 :: self._n_stack] = runs
        return new


_layout = cache(_Layout)
