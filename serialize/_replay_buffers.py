"""Carries a saved replay buffer over to a resumed model."""

from typing import Any

import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer

from vecenv._batches import map_arrays

_FIELDS = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")


def has_independent_rows(buffer: Any) -> bool:
    """Whether transitions stand alone. HER, n-step returns and `optimize_memory_usage` read along a column."""
    return type(buffer) in (ReplayBuffer, DictReplayBuffer) and not buffer.optimize_memory_usage


def restore(model: Any, saved: Any) -> None:
    """Give `model` the transitions in `saved`, laid out for its own number of environments."""
    if saved.n_envs == model.n_envs:
        saved.device = model.device
        if isinstance(saved, HerReplayBuffer):
            saved.set_env(model.env)
            saved.truncate_last_trajectory()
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
