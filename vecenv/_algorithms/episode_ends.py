"""Episodes that end other than by a step of training: at a resume, or since someone else has used the environments."""

from typing import Any

import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv

from vecenv._algorithms.frame_buffer import FrameStackReplayBuffer
from vecenv._backends.backend import Backend, scheduler_of
from vecenv.wrappers._hooks.read_only import callbacks_in, only_steps
from vecenv.wrappers._layer import chain

_OWN_ENVIRONMENT = "Give it an environment of its own, such as make_eval_env(model)."


def has_independent_rows(buffer: Any) -> bool:
    """Whether transitions stand alone. HER, n-step returns and `optimize_memory_usage` read along a column."""
    plain = type(buffer) in (ReplayBuffer, DictReplayBuffer) or (
        type(buffer) is FrameStackReplayBuffer and buffer.n_steps == 1
    )
    return plain and not buffer.optimize_memory_usage


def end_episodes(buffer: Any) -> None:
    """Mark the episodes under way as cut off, in a buffer that reads along its columns."""
    if isinstance(buffer, HerReplayBuffer):
        buffer.truncate_last_trajectory()
    elif isinstance(buffer, ReplayBuffer) and not has_independent_rows(buffer) and buffer.size():
        last = buffer.pos - 1
        if buffer.handle_timeout_termination:
            buffer.timeouts[last] = np.where(buffer.dones[last], buffer.timeouts[last], 1)
            buffer.dones[last] = 1


def check_evaluation_is_apart(callback: BaseCallback, venv: VecEnv) -> None:
    for each in callbacks_in(callback):
        if isinstance(other := vars(each).get("eval_env"), VecEnv) and chain(other)[0] is chain(venv)[0]:
            raise ValueError(
                f"{type(each).__name__} cannot evaluate on the training environment, as training would go on in "
                f"another episode than the one that it last saw. {_OWN_ENVIRONMENT}"
            )


class StepCount:
    """Notices steps of a model's environments that were not the model's, from now on."""

    def __init__(self, model: Any) -> None:
        self._model, self._env, backend = model, model.env, chain(model.env)[0]
        # A layer of the user's may take several steps for one.
        counted = isinstance(backend, Backend) and not backend.closed and only_steps(model.env)
        self._scheduler = scheduler_of(backend, "learn") if counted else None
        self._at_first = self._surplus()

    def _surplus(self) -> int:
        return self._scheduler.n_steps * self._env.num_envs - self._model.num_timesteps if self._scheduler else 0

    def has_foreign_steps(self) -> bool:
        return self._model.env is self._env and self._surplus() > self._at_first

    def check(self) -> None:
        if self.has_foreign_steps():
            raise RuntimeError(
                "A callback has stepped the training environment, as evaluate_policy does, so the rollout went on in "
                f"another episode with no boundary. {_OWN_ENVIRONMENT}"
            )
        self._at_first = self._surplus()  # a resume moves the model's count
