"""Writes a replay buffer, and carries a saved one over to a resumed model."""

import pickle
from typing import Any, BinaryIO

import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer

from vecenv._batches import by_key, map_arrays

_FIELDS = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")


def has_independent_rows(buffer: Any) -> bool:
    """Whether transitions stand alone. HER, n-step returns and `optimize_memory_usage` read along a column."""
    return type(buffer) in (ReplayBuffer, DictReplayBuffer) and not buffer.optimize_memory_usage


def write(buffer: Any, file: BinaryIO) -> None:
    """Pickle the buffer straight from its own memory, less the rows that it has not reached. SB3 opens the result."""
    stock = type(buffer).__module__.startswith("stable_baselines3.") and not buffer.full
    arrays = {id(part) for field in _FIELDS if stock for part in by_key(getattr(buffer, field, None)).values()}

    class Trimming(pickle.Pickler):
        def reducer_override(self, array: Any) -> Any:
            if not (isinstance(array, np.ndarray) and id(array) in arrays):
                return NotImplemented
            used = array[: buffer.pos + 1]  # optimize_memory_usage writes one row ahead
            return np.pad, (used, [(0, len(array) - len(used))] + [(0, 0)] * (array.ndim - 1))

    Trimming(file, 5).dump(buffer)


def end_episodes(buffer: Any) -> None:
    """Mark the episodes under way as cut off, in a buffer that reads along its columns."""
    if isinstance(buffer, HerReplayBuffer):
        buffer.truncate_last_trajectory()
    elif isinstance(buffer, ReplayBuffer) and type(buffer) not in (ReplayBuffer, DictReplayBuffer) and buffer.size():
        last = buffer.pos - 1
        if buffer.handle_timeout_termination:
            buffer.timeouts[last] = np.where(buffer.dones[last], buffer.timeouts[last], 1)
            buffer.dones[last] = 1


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
            f"cannot serve {model.n_envs}. Use {saved.n_envs} environments, or resume without the buffer."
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
