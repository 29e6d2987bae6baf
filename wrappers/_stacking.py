"""Frame stacking in plain NumPy, for any subset of rows. Training, inference and collection all use it."""

import math
from typing import Any

import numpy as np


class Stacker:
    """Stacks the frames of one array. It keeps no state: a history goes in, and a new one comes out.

    A history holds the last `(n_stack - 1) * n_offset + 1` frames of each row, joined along the
    channel axis, oldest first.
    """

    def __init__(self, shape: tuple[int, ...], dtype: Any, n_stack: int, channels_first: bool, n_offset: int) -> None:
        self.shape, self.dtype = shape, np.dtype(dtype)
        self.n_stack, self.n_offset = n_stack, n_offset
        self.axis = 0 if channels_first else len(shape) - 1
        self.depth = (n_stack - 1) * n_offset + 1
        self.stacked_shape, self.history_shape = self._shape(n_stack), self._shape(self.depth)
        # Seen as (rows * outer, depth, inner), both channel orders are the same thing.
        self._inner = math.prod(shape[self.axis :])
        width = shape[self.axis]
        self._newest = (*[slice(None)] * (self.axis + 1), slice(-width, None))
        self._older = (*[slice(None)] * self.axis, slice(None, -width))
        # NumPy copies many short runs, such as RGB pixels, slowly. So have it see each run as one item.
        self._run = np.dtype((np.void, self._inner * self.dtype.itemsize)) if self.axis and self._inner > 1 else None

    def _shape(self, n_frames: int) -> tuple[int, ...]:
        return tuple(length * n_frames if axis == self.axis else length for axis, length in enumerate(self.shape))

    def blank(self, n_rows: int, padding: float = 0.0) -> np.ndarray:
        """Return the history of rows whose episodes have not begun."""
        return np.full((n_rows, *self.history_shape), padding, self.dtype)

    def push(self, history: np.ndarray, frames: np.ndarray) -> np.ndarray:
        """Return a fresh history with `frames` added and the oldest dropped."""
        new = np.empty(history.shape, self.dtype)
        # Shifting the flat buffer is one memcpy. What spills over between pixels is overwritten next.
        flat = new.ravel()
        flat[: -self._inner] = history.ravel()[self._inner :]
        if self._run is None:
            new[self._newest] = frames
        else:
            flat.view(self._run)[self.depth - 1 :: self.depth] = (
                np.ascontiguousarray(frames, self.dtype).ravel().view(self._run)
            )
        return new

    def forget(self, history: np.ndarray, row: int, padding: float = 0.0) -> None:
        """In place, blank all but the newest frame of a row whose episode has just begun."""
        history[row][self._older] = padding

    def stacked(self, history: np.ndarray) -> np.ndarray:
        """Return what the policy sees. With no stride that is `history` itself."""
        if self.n_offset == 1:
            return history
        strided = history.reshape(-1, self.depth, self._inner)[:, :: self.n_offset]
        return np.ascontiguousarray(strided).reshape(len(history), *self.stacked_shape)

    def with_newest(self, history: np.ndarray, row: int, frame: Any) -> np.ndarray:
        """Return one row's stack with `frame` as its newest, in a dtype that holds both, as SB3 does."""
        older = (history[row] if self.n_offset == 1 else self.stacked(history[row : row + 1])[0])[self._older]
        return np.concatenate((older, np.asarray(frame).reshape(self.shape)), self.axis)

    def tile(self, frame: np.ndarray) -> np.ndarray:
        """Return a stack of copies of one frame, such as its mean."""
        return np.concatenate([frame] * self.n_stack, axis=self.axis)


class FrameHistory:
    """The histories of a vector environment, whose observations are arrays or dicts of arrays.

    :param stackers: by key, with the key None for a plain array.
    :param padding: stands for the frames from before an episode's start.
    """

    def __init__(self, stackers: dict[Any, Stacker], n_rows: int, padding: float = 0.0) -> None:
        self.stackers = stackers
        self.histories = {key: stacker.blank(n_rows, padding) for key, stacker in stackers.items()}
        self._padding = padding

    def reset(self, observations: Any) -> Any:
        """Begin an episode in every row, and return the stacks."""
        for history in self.histories.values():
            history[...] = self._padding
        return self.update(observations, [], {})

    def update(self, observations: Any, starts: list[int], terminals: dict[int, Any], rows: Any = ...) -> Any:
        """Add one step's observations of `rows`, and return their stacks in fresh arrays.

        :param starts: positions in `observations` that begin an episode.
        :param terminals: by position, the last observations of the episodes before. Each is replaced by its stack.
        """
        stacks = {}
        for key, stacker in self.stackers.items():
            kept = self.histories[key]
            history = stacker.push(
                kept if rows is ... else kept[rows], observations if key is None else observations[key]
            )
            for position in starts:
                if position in terminals:
                    if key is None:
                        terminals[position] = stacker.with_newest(history, position, terminals[position])
                    else:
                        terminals[position][key] = stacker.with_newest(history, position, terminals[position][key])
                stacker.forget(history, position, self._padding)
            kept[rows] = history
            stacks[key] = stacker.stacked(history)
        return stacks.get(None, stacks)
