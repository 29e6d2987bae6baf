"""One call of `learn` that can be resumed. It is new, goes on from a save, or is over."""

import io
import os
import pickle
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ConvertCallback, ProgressBarCallback
from stable_baselines3.common.noise import VectorizedActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from vecenv._algorithms.episode_ends import end_episodes, start_new_episodes
from vecenv._backends.chain import chain
from vecenv._choices import how_to_ignore
from vecenv._engine.restarts import seed_for_life
from vecenv._errors import say, warn
from vecenv._gate.read_only import callbacks_in
from vecenv.serialize._checkpoint import replay_buffers
from vecenv.serialize._checkpoint.agent import write_checkpoint
from vecenv.serialize._checkpoint.callbacks import SaveCheckpoints, clear_old_steps
from vecenv.serialize._checkpoint.folder import BUFFER_INDEX, MODEL, PROGRESS, REPLAY_BUFFER, STATISTICS, check_writable
from vecenv.serialize._checkpoint.layers import IgnoredLayer
from vecenv.serialize._checkpoint.pieces import Pieces
from vecenv.serialize._checkpoint.saving import agent_of
from vecenv.serialize._checkpoint.spaces import SpacesOnly
from vecenv.serialize._resuming import logs
from vecenv.serialize._resuming.earlier import saved_call_of
from vecenv.serialize._resuming.same_call import INITIAL_WEIGHTS, Start, weights_sample
from vecenv.serialize._resuming.saved_call import Progress, SavedCall
from vecenv.serialize._resuming.schedules import ScheduleValues
from vecenv.serialize._resuming.sigterm import Sigterm
from vecenv.serialize._resuming.state import RunState, lost_in
from vecenv.serialize._resuming.vector_envs import venvs_of

_SAVE_SECONDS = 60.0
# By default, saves take at most this share of the time.
_SAVE_SHARE = 0.02
# A smaller replay buffer is written whole, into the file that SB3 opens.
_WHOLE_BUFFER_BYTES = 2**18


def as_callback(given: object) -> BaseCallback | None:
    """What `learn` takes as `callback`."""
    if isinstance(given, BaseCallback):
        return given
    if isinstance(given, list):
        return CallbackList(given)
    return ConvertCallback(given) if callable(given) else None


class Call(BaseCallback):
    """Call `open`, `prepare` and `train`, within `stack`.

    It is the first of `learn`'s callbacks. It saves at the start of a rollout, and restores at that same point, by
    which `learn` has set all up as it did the first time.
    """

    #: The options of `resumable_learn`.
    save_freq: int | None = None
    ignore_layers: Sequence[IgnoredLayer] = ()
    record_kwargs: Collection[str] = ()
    #: Whether a finished call has its replay buffer in the one file that SB3 opens, however large.
    _ends_with_whole_buffer = True

    def __init__(self, model: Any, folder: Path, callback: object) -> None:
        """:param callback: the one that the script gives to `learn`."""
        super().__init__()
        given = as_callback(callback)
        self._model, self._folder, self._callbacks = model, folder, callbacks_in(given)
        self._followers = [given] if given else []
        self._pieces, self._venvs = Pieces(folder), venvs_of(model, self._callbacks)
        self.stack, self.sigterm = ExitStack(), Sigterm()
        self.saved: SavedCall | None = None
        self.is_over = self._is_set_up = self._in_rollout = False
        self._next_save, self._iterations = time.monotonic() + _SAVE_SECONDS, 0
        self._warned_of: set[str] = set()
        self._at_the_end: Progress = {}

    def open(self, source: Path, progress: Progress | None) -> None:
        """Take up the call's save, if it has one. Its logs come back at once, so that a refusal leaves them whole."""
        if progress:
            self.saved = saved_call_of(source, progress, self._model, self._callbacks)
            self._pieces = self.saved.pieces
            self.saved.restore_logs()

    def prepare(self, start: Start, first_step: int, total_timesteps: float, ignore: Collection[str]) -> None:
        """Note how the script has built everything. Raise unless the call is the saved one."""
        model, saved = self._model, self.saved
        #: What each save records besides the state.
        self._facts: Progress = {
            "settings": start.settings,
            "salt": start.salt,
            "first_step": first_step,
            "total_timesteps": total_timesteps,
            INITIAL_WEIGHTS: saved.progress.get(INITIAL_WEIGHTS) if saved else start.weights,
        }
        self._schedules = ScheduleValues(start.schedules, saved.progress.get("schedules", {}) if saved else {})
        for callback in self._callbacks:
            if isinstance(callback, SaveCheckpoints):
                clear_old_steps(callback)
        if model.action_noise and model.n_envs > 1 and not isinstance(model.action_noise, VectorizedActionNoise):
            model.action_noise = VectorizedActionNoise(model.action_noise, model.n_envs)  # as learn() would
        self.state = RunState(model, self._callbacks, self._folder, tuple(ignore), start.salt)
        self.stack.callback(self.state.stop)
        self.state.start()
        if saved:
            self.is_over = saved.is_over(total_timesteps)
            saved.check(start, self.state, self.is_over)

    def check_saving(self) -> None:
        """Raise now what the first save would raise later."""
        model = self._model
        agent_of(self._folder, model, None, self.ignore_layers, self.record_kwargs)
        needed = {STATISTICS: model.get_vec_normalize_env() is not None, REPLAY_BUFFER: "replay_buffer" in vars(model)}
        check_writable(self._folder, [MODEL, PROGRESS, *(name for name in needed if needed[name])])

    def train(self, learn: Callable[[object], object], own_handler: object = None) -> object:
        """:param learn: takes the callback.
        :param own_handler: what vecenv does on SIGTERM at other times.
        """
        with self.sigterm.deferred(own_handler):
            result = learn([self, *self._followers] if self._followers else self)
            self._save_finished()
        return result

    def _on_training_start(self) -> None:
        self._saved_at = self._model.num_timesteps

    def _on_rollout_start(self) -> None:
        self._in_rollout = True
        if not self._is_set_up:
            self._is_set_up = True
            self.state.end_setup()
            if self.saved and not self.is_over:
                return self._resume(self.saved)
        if self.save_freq:
            is_due = self._model.num_timesteps // self.save_freq > self._saved_at // self.save_freq
        else:
            is_due = time.monotonic() >= self._next_save
        is_due |= self.sigterm.has_arrived
        self._schedules.note(self._model, self._iterations, is_due)
        if is_due:
            self._save(self._capture, finished=False)
            if self.sigterm.has_arrived:
                raise SystemExit

    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        self._iterations, self._in_rollout = self._iterations + 1, False

    def _on_training_end(self) -> None:
        """A longer run would go on from here, before the other callbacks hear of the end."""
        if not self._in_rollout:
            self._schedules.note(self._model, self._iterations, is_saving=True)
        self._at_the_end = self._capture() | {"stopped": self._in_rollout}

    def _save_finished(self) -> None:
        self._save(lambda: self._at_the_end, finished=True)

    def _capture(self) -> Progress:
        model = self._model
        if hasattr(type(model), "_fast"):
            model._fast.copy_results_to_torch()
        state = self.state.save(logs.pending_values(model.logger))
        if lost := [name for name in lost_in(state) if name not in self._warned_of]:
            if self.sigterm.has_arrived:  # the signal may have ended a process that held them
                raise RuntimeError(f"{', '.join(lost)} cannot be saved")
            self._warned_of.update(lost)
            warn(
                f"vecenv cannot save {', '.join(lost)}, so the next start of this run will be refused. If the run does "
                f"not depend on that state, pass {how_to_ignore(lost)}. Otherwise keep it in plain attributes, or give "
                "the environment clone_state() and restore_state(state)."
            )
        return {
            "state": state,
            "schedules": self._schedules.to_save(model, self._facts["salt"]),
            "latest_weights": weights_sample(model),
            "tensorboard": logs.tensorboard_folder(model),
            "videos": logs.unfinished_videos(self._venvs),
            "num_timesteps": model.num_timesteps,
            "iterations": self._iterations,
            "seconds": (time.time_ns() - model.start_time) / 1e9,
        }

    def _save(self, capture: Callable[[], Progress], finished: bool) -> Progress | None:
        """Return what was saved."""
        model, pieces, start = self._model, self._pieces, time.monotonic()
        agent, progress = agent_of(self._folder, model, None, self.ignore_layers, self.record_kwargs), capture()
        pieces.begin_save()
        progress |= {**self._facts, "finished": finished, "logs": logs.save_logs(model, self._venvs, pieces)}
        files: dict[str, Any] = {PROGRESS: pickle.dumps(progress, 5)}
        if (buffer := vars(model).get("replay_buffer")) is not None:
            is_small = replay_buffers.filled_bytes(buffer) < _WHOLE_BUFFER_BYTES
            if is_small or (finished and self._ends_with_whole_buffer):
                files[REPLAY_BUFFER] = partial(replay_buffers.write, buffer)
            else:
                replay_buffers.write(buffer, index := io.BytesIO(), pieces)
                files[BUFFER_INDEX] = index.getvalue()
        write_checkpoint(self._folder, agent, files, pieces.used)
        now = time.monotonic()
        self._saved_at, self._next_save = model.num_timesteps, now + max(_SAVE_SECONDS, (now - start) / _SAVE_SHARE)
        return progress

    def _resume(self, saved: SavedCall) -> None:
        model, progress, start = self._model, saved.progress, self._model.num_timesteps
        is_exact = saved.restore(self.state)
        self._iterations, self._saved_at = progress["iterations"], model.num_timesteps
        self.stack.enter_context(logs.counting_on(model, progress["iterations"], progress["seconds"]))
        in_doubt = saved.restore_logs()  # again, since callbacks and repeated episodes may have written to them
        self._say_start(f"step {model.num_timesteps:,}", {*in_doubt, *progress.get("videos", ())})
        if hasattr(type(model), "_fast"):
            model._fast.reconsider(model._fast.unobserved)
        if progress["finished"] and model.use_sde:  # that save came before the noise of a further rollout was drawn
            getattr(model, "actor", model.policy).reset_noise(model.n_envs)
        for callback in callbacks_in(self.locals.get("callback")):
            if isinstance(callback, ProgressBarCallback):
                callback.pbar.update(model.num_timesteps - start)
        if not (isinstance(model, OnPolicyAlgorithm | OffPolicyAlgorithm) and getattr(model, "_lockstep", True)):
            _start_new_episodes(model, f"{type(model).__name__} cannot go back")
        elif not is_exact:
            _start_new_episodes(model, "The environments could not be brought back")
        if hasattr(type(model), "_fast"):
            model._fast.episodes.mark()

    def _say_start(self, point: str, files_in_doubt: Collection[str]) -> None:
        line = f"The run in {self._folder} goes on from {point}."
        if reasons := self.state.inexact():
            line += f" It may no longer be exact, since {' and '.join(sorted(reasons))}."
        if names := sorted(set(map(os.path.abspath, files_in_doubt))):
            line += f" These files may not end as if it had never stopped: {', '.join(names)}."
        say(line)


def _start_new_episodes(model: Any, cause: str) -> None:
    warn(f"{cause} to step {model.num_timesteps:,}, so the run goes on from there with new episodes.")
    if isinstance(chain(model.env)[0], SpacesOnly):  # the environments are on other machines, and start by themselves
        return end_episodes(getattr(model, "replay_buffer", None))
    with suppress(AttributeError):  # SuperSuit's cannot be seeded
        model.env.seed(seed_for_life(int(np.random.randint(2**31)), model.num_timesteps, 0))
    start_new_episodes(model)
