"""Writes a replay buffer, and carries a saved one over to a resumed model."""

import pickle
from typing import Any, BinaryIO

import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer

from vecenv._algorithms.episode_ends import has_independent_rows
from vecenv._batches import by_key, map_arrays
from vecenv._renamed import Unpickler
from vecenv.serialize._checkpoint.pieces import Pieces

_FIELDS = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")
_HER_FIELDS = ("infos", "ep_start", "ep_length")
# A piece is about 1/200 of its array, within these bounds.
_PIECE_BYTES = 2**16, 2**23


class _Writer(pickle.Pickler):
    """Pickles a buffer straight from its own memory, less the rows that it has not reached."""

    def __init__(self, buffer: Any, file: BinaryIO, pieces: Pieces | None) -> None:
        super().__init__(file, 5)
        self._buffer, self._pieces = buffer, pieces
        self._parts: dict[int, np.ndarray] = {}
        fields = (*_FIELDS, *_HER_FIELDS) if isinstance(buffer, ReplayBuffer) else ()
        self._by_row = {id(part) for field in fields for part in by_key(vars(buffer).get(field)).values()}

    def reducer_override(self, array: Any) -> Any:
        buffer = self._buffer
        if type(array) is not np.ndarray or id(array) in self._parts:
            return NotImplemented
        if id(array) in self._by_row and len(array) == buffer.buffer_size:
            used = len(array) if buffer.full else buffer.pos + 1  # optimize_memory_usage writes one row ahead
        elif array.nbytes > _PIECE_BYTES[0] and array.dtype.kind in "biuf":
            used = len(array)
        else:
            return NotImplemented
        if array.dtype.hasobject:  # HER's infos, which are all empty unless it copies them
            rows = [(row, array[row]) for row in range(used if buffer.copy_info_dict else 0)]
            return np.full, (array.shape, {}, object), None, None, iter(rows)
        size = int(np.clip(2 ** (array.nbytes // 256).bit_length(), *_PIECE_BYTES))  # the same while an array grows
        step = max(size // max(array[0].nbytes, 1), 1)
        places = [slice(start, min(start + step, used)) for start in range(0, used, step)]
        parts = [np.ascontiguousarray(array[place]) for place in places]
        self._parts.update({id(part): part for part in parts})
        return np.zeros, (array.shape, array.dtype), None, None, zip(places, parts)

    def persistent_id(self, part: Any) -> Any:
        if not (self._pieces and id(part) in self._parts and part.nbytes >= _PIECE_BYTES[0] // 2):
            return None
        return self._pieces.put(part.data.cast("B")), part.dtype.str, part.shape


class _Piece:
    """Is read when it is assigned to its place in an array, so that only one is in memory at a time."""

    def __init__(self, pieces: Pieces, name: str, dtype: str, shape: tuple[int, ...]) -> None:
        self._read = lambda: np.frombuffer(pieces.get(name), dtype).reshape(shape)

    def __array__(self, dtype: object = None, copy: object = None) -> np.ndarray:
        return self._read()


def write(buffer: Any, file: BinaryIO, pieces: Pieces | None = None) -> None:
    """Without `pieces`, SB3 opens the result. With them, the file holds only the names of the large parts."""
    _Writer(buffer, file, pieces).dump(buffer)


def filled_bytes(buffer: Any) -> float:
    """About what saving it takes. Infinite for a buffer whose observations are not in SB3's arrays."""
    parts = by_key(vars(buffer).get("observations")).values()
    return 2 * sum(part[: buffer.size()].nbytes if isinstance(part, np.ndarray) else np.inf for part in parts)


def read(file: BinaryIO, pieces: Pieces | None) -> Any:
    """The rows that the buffer has not reached take no memory."""

    class Reader(Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            found = super().find_class(module, name)
            return _pad_lazily if found is np.pad else found

        def persistent_load(self, piece: tuple[str, str, tuple[int, ...]]) -> _Piece:
            assert pieces
            return _Piece(pieces, *piece)

    return Reader(file).load()


def _pad_lazily(used: np.ndarray, widths: list[tuple[int, int]]) -> np.ndarray:
    """Format 2 calls `np.pad`, which writes every zero."""
    whole = np.zeros((len(used) + widths[0][1], *used.shape[1:]), used.dtype)
    whole[: len(used)] = used
    return whole


def restore(model: Any, saved: Any) -> None:
    """Give `model` the transitions in `saved`, laid out for its own number of environments."""
    if saved.n_envs == model.n_envs:
        saved.device = model.device
        if isinstance(saved, HerReplayBuffer):
            saved.set_env(model.env)
        model.replay_buffer = saved
        return
    if not has_independent_rows(saved):
        raise ValueError(
            f"The saved {type(saved).__name__} keeps the episodes of {saved.n_envs} environments in order, so it "
            f"cannot serve {model.n_envs}. Use {saved.n_envs} environments, or pass replay_buffer=False."
        )
    buffer = model.replay_buffer
    oldest_first = (np.arange(saved.size()) + (saved.pos if saved.full else 0)) % saved.buffer_size
    n_rows = min(saved.size() * saved.n_envs // buffer.n_envs, buffer.buffer_size)

    def refill(new: np.ndarray, old: np.ndarray) -> None:
        transitions = old[oldest_first].reshape(-1, *old.shape[2:])
        new[:n_rows] = transitions[len(transitions) - n_rows * buffer.n_envs :].reshape(n_rows, *new.shape[1:])

    for field in _FIELDS:
        map_arrays(refill, getattr(buffer, field), getattr(saved, field))
    buffer.pos, buffer.full = n_rows % buffer.buffer_size, n_rows == buffer.buffer_size
