"""Keeps observations as frames, each once. A frame is found by its bytes, so none can be taken for another."""

import math
from array import array
from typing import Any

import numpy as np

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
    """The frames of observations of one shape. Each is kept for as long as a row of the buffer uses it."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, cut: Cut, n_envs: int) -> None:
        self.shape, self.dtype, self.cut = shape, dtype, cut
        self._frames = np.zeros((1, math.prod(shape) // cut[1]), dtype)  # rows that were never written use this one
        self._n_recent = _RECENT_STEPS * cut[1] * n_envs

    def count_uses(self, *tables: np.ndarray) -> None:
        """Begin the books, given every table of this store's frame numbers. A pickle holds none of them."""
        if not len(self._frames):
            self._frames = np.zeros((1, self._frames.shape[1]), self.dtype)
        uses = np.zeros(len(self._frames), np.int64)
        for table in tables:
            written = table[table > 0]
            uses += np.bincount(written, minlength=len(uses))
            uses[0] += table.size - written.size
        self._uses, self._free = array("q", uses.tobytes()), np.flatnonzero(uses == 0)[::-1].tolist()
        #: The numbers of frames by the hash of their bytes: those of the latest steps, and of the steps before.
        self._recent: dict[int, int] = {}
        self._earlier: dict[int, int] = {}
        #: For each environment, the observation that it gave last, and the numbers of its frames.
        self._latest: dict[int, tuple[bytes, list[int]]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("shape", "dtype", "cut", "_frames", "_n_recent")}

    @property
    def nbytes(self) -> int:
        return self._frames.nbytes + self._uses.itemsize * len(self._uses)

    def put(self, batch: np.ndarray, replaced: np.ndarray) -> list[list[int]]:
        """Store one observation for each environment, in the place of the frames `replaced`. Return their numbers."""
        size, uses, numbered = self._frames[0].nbytes, self._uses, []
        for row, frames in enumerate(frames_of(batch, self.cut)):
            data = frames.tobytes()
            before, numbers = self._latest.get(row, (b"", []))
            if data != before:
                # Mostly this is the last observation, moved on by a frame. Then only the newest is looked up.
                numbers = numbers[1:] if before and data.startswith(memoryview(before)[size:]) else []
            for number in numbers:
                uses[number] += 1
            for start in range(len(numbers) * size, len(data), size):
                numbers.append(self._use(data[start : start + size]))
            self._latest[row] = data, numbers
            numbered.append(numbers)
        for number in replaced.ravel().tolist():
            uses[number] -= 1
            if not uses[number]:
                self._free.append(number)
        return numbered

    def _use(self, frame: bytes) -> int:
        number = self._recent.get(key := hash(frame), self._earlier.get(key))
        if number is None or not self._uses[number] or self._frames[number].tobytes() != frame:
            if not self._free:
                self._grow()
            number = self._free.pop()
            self._frames[number] = np.frombuffer(frame, self.dtype)
        if len(self._recent) >= self._n_recent:
            self._recent, self._earlier = {}, self._recent
        self._recent[key] = number
        self._uses[number] += 1
        return number

    def _grow(self) -> None:
        length = len(self._frames)
        added = length // 64 + 4
        if not self._frames.flags.owndata:  # it was unpickled
            self._frames = self._frames.copy()
        # In place: for a large array, the system moves pages and copies nothing.
        self._frames.resize((length + added, self._frames.shape[1]), refcheck=False)
        self._uses.frombytes(bytes(added * self._uses.itemsize))
        self._free += range(length + added - 1, length - 1, -1)

    def get(self, numbers: np.ndarray) -> np.ndarray:
        """Return the observations whose frames have `numbers`, which are on the last axis."""
        frames, (axis, n_frames) = self._frames.take(numbers, 0), self.cut
        if axis:
            frames = frames.reshape(-1, n_frames, math.prod(self.shape[:-1]), self.shape[-1] // n_frames).swapaxes(1, 2)
        return frames.reshape(*numbers.shape[:-1], *self.shape)
