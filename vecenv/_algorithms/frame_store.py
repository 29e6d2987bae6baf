"""Keeps observations as frames, each once. A frame is found by its bytes, so none can be taken for another."""

import math
from typing import Any

import numpy as np

# Frames are given up a block at a time. A block has at most this many bytes, or else one frame.
_BLOCK_BYTES = 2**20
# How many steps back a frame is looked for.
_RECENT_STEPS = 32
#: How observations are cut: along their first or their last axis, and into how many frames.
Cut = tuple[int, int]


def frames_of(batch: np.ndarray, cut: Cut) -> np.ndarray:
    """Return an array of the shape (rows, frames, the elements of a frame)."""
    axis, n_frames = cut
    if axis == 0:
        return batch.reshape(len(batch), n_frames, -1)
    columns = batch.reshape(len(batch), -1, n_frames, batch.shape[-1] // n_frames)
    return columns.swapaxes(1, 2).reshape(len(batch), n_frames, -1)


def best_cut(batch: np.ndarray) -> Cut:
    """Return the cut with which these observations, and the numbers of their frames, would take the least room."""

    def room(cut: Cut) -> int:
        frames = frames_of(batch, cut).reshape(len(batch) * cut[1], -1)
        return len({frame.tobytes() for frame in frames}) * frames[0].nbytes + 4 * len(frames)

    lengths = {0: batch.shape[1], -1: batch.shape[-1]} if batch.ndim > 2 else {0: batch.shape[1]}
    # A frame of a few bytes would only be found again by chance.
    cuts = [(axis, n) for axis, length in lengths.items() for n in range(2, min(length, 64) + 1) if length % n == 0]
    return min([(0, 1), *(cut for cut in cuts if batch[0].nbytes // cut[1] >= 8)], key=room)


class FrameStore:
    """The frames of observations of one shape. Each is kept for `lifetime` ticks of `clock` after its last use."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, cut: Cut, lifetime: int, n_envs: int) -> None:
        self.shape, self.dtype, self.cut, self.lifetime = shape, dtype, cut, lifetime
        self.clock = 0
        self._frames = np.empty((0, math.prod(shape) // cut[1]), dtype)
        self._frame_bytes = self._frames.shape[1] * dtype.itemsize
        self._block = max(min(_BLOCK_BYTES // self._frame_bytes, lifetime // 16), 1)
        #: For each block, when one of its frames was last used.
        self._last_use = np.empty(0, np.int64)
        self._next = 0
        self._n_recent = _RECENT_STEPS * cut[1] * n_envs
        self._forget()

    def _forget(self) -> None:
        self._recent: dict[bytes, int] = {}
        #: For each environment, the observation that it gave last, and the numbers of its frames.
        self._latest: dict[int, tuple[bytes, list[int]]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_recent": {}, "_latest": {}}

    @property
    def nbytes(self) -> int:
        return self._frames.nbytes

    def put(self, batch: np.ndarray) -> list[list[int]]:
        """Store one observation for each environment, and return the numbers of its frames."""
        size, block, numbered = self._frame_bytes, self._block, []
        for row, frames in enumerate(frames_of(batch, self.cut)):
            data = frames.tobytes()
            before, numbers = self._latest.get(row, (b"", []))
            if data != before:
                # Mostly this is the last observation, moved on by a frame. Then only the newest is looked up.
                numbers = numbers[1:] if before and data.startswith(memoryview(before)[size:]) else []
            for number in numbers:
                self._last_use[number // block] = self.clock
            for start in range(len(numbers) * size, len(data), size):
                numbers.append(self._number_of(data[start : start + size]))
            self._latest[row] = data, numbers
            numbered.append(numbers)
        return numbered

    def _number_of(self, frame: bytes) -> int:
        number = self._recent.get(frame)
        if number is None:
            if self._next % self._block == 0:
                self._next = self._free_block() * self._block
            number, self._next = self._next, self._next + 1
            self._frames[number] = np.frombuffer(frame, self.dtype)
            if len(self._recent) >= self._n_recent:
                del self._recent[next(iter(self._recent))]
            self._recent[frame] = number
        self._last_use[number // self._block] = self.clock
        return number

    def _free_block(self) -> int:
        """Return the block that was used longest ago if nothing points into it any more, and otherwise a new one."""
        n_blocks = len(self._last_use)
        if n_blocks and self._last_use[oldest := int(self._last_use.argmin())] < self.clock - self.lifetime:
            if self._last_use[oldest] >= 0:
                self._recent = {frame: n for frame, n in self._recent.items() if n // self._block != oldest}
                self._latest = {k: v for k, v in self._latest.items() if all(n // self._block != oldest for n in v[1])}
            return oldest
        added = n_blocks // 64 + 1
        if not self._frames.flags.owndata:  # it was unpickled
            self._frames = self._frames.copy()
        # In place: for a large array, the system moves pages and copies nothing.
        self._frames.resize(((n_blocks + added) * self._block, self._frames.shape[1]), refcheck=False)
        self._last_use = np.concatenate([self._last_use, np.full(added, np.iinfo(np.int64).min)])
        return n_blocks

    def get(self, numbers: np.ndarray) -> np.ndarray:
        """Return the observations whose frames have `numbers`, which are on the last axis."""
        frames, (axis, n_frames) = self._frames.take(numbers, 0), self.cut
        if axis:
            frames = frames.reshape(-1, n_frames, math.prod(self.shape[:-1]), self.shape[-1] // n_frames).swapaxes(1, 2)
        return frames.reshape(*numbers.shape[:-1], *self.shape)
