"""The run itself: its lock, its saves, and SIGTERM."""

import io
import pickle
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle
import filelock
import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ConvertCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.save_util import load_from_zip_file, recursive_getattr

from vecenv._engine import journal
from vecenv._engine.restarts import seed_for_life
from vecenv._errors import warn
from vecenv._files import BadFileError, as_path
from vecenv._types import PathLike
from vecenv.serialize._checkpoint import replay_buffers
from vecenv.serialize._checkpoint.agent import read_checkpoint
from vecenv.serialize._checkpoint.folder import MANIFEST, PROGRESS, REPLAY_BUFFER
from vecenv.serialize._checkpoint.layers import IgnoredLayer
from vecenv.serialize._checkpoint.saving import agent_of, write_agent
from vecenv.serialize._checkpoint.spaces import SpacesOnly
from vecenv.serialize._resuming import progress as state
from vecenv.serialize._resuming.settings import check_unchanged, settings_of
from vecenv.wrappers._hooks.read_only import read_only
from vecenv.wrappers._layer import chain
from vecenv.wrappers._vec_normalize import original_obs

_Model = TypeVar("_Model", bound=BaseAlgorithm)
_SAVE_SECONDS = 60.0
# By default, saves take at most this share of the time. With a buffer of a gigabyte they come less often.
_SAVE_SHARE = 0.02
_TERMINATED = 128 + signal.SIGTERM


def resumable_learn(
    model: _Model,
    total_timesteps: int,
    run_dir: PathLike,
    *,
    save_freq: int | None = None,
    ignore_layers: Sequence[IgnoredLayer] = (),
    **learn_kwargs: Any,
) -> _Model:
    """Train as `model.learn(total_timesteps)` does. Run the same script again, and it goes on where it stopped.

    It ends with the weights of a run that was never stopped, if the environments can be brought back. If they
    cannot, it warns and starts new episodes. On SIGTERM it saves at the end of the rollout, and exits with status 143.

    :param model: as the script has just built it. The saved state is put into this model and its layers.
    :param total_timesteps: of the whole run.
    :param run_dir: the run's folder, which is an ordinary checkpoint for every loader.
    :param save_freq: timesteps between two saves, which happen between rollouts. The default is once a minute, or
        less often if that would take over 2% of the time.
    :param ignore_layers: as for `save_stable_model`.
    :param learn_kwargs: for `learn`, such as `callback` or `progress_bar`.
    :return: `model`. If the run was finished already, it gets the final state and is returned at once.
    :raises ValueError: if the folder holds a run with other settings, or a checkpoint that is not such a run.
    :raises RuntimeError: if another process is using the folder.
    """
    if not isinstance(model, BaseAlgorithm) or model.get_env() is None:
        raise TypeError(f"resumable_learn(model, ...) needs an SB3 model that has an environment, not {model!r}.")
    if "reset_num_timesteps" in learn_kwargs:
        raise TypeError("resumable_learn decides reset_num_timesteps itself. Drop it.")
    if save_freq is not None and save_freq < 1:
        raise ValueError(f"save_freq must be at least 1, not {save_freq}.")
    given = learn_kwargs.pop("callback", None)
    if not isinstance(given, BaseCallback):
        given = CallbackList(given) if isinstance(given, list) else ConvertCallback(given) if given else None
    folder = as_path(run_dir)
    saver = SaveAndRestoreCallback(
        model, folder, settings_of(model, total_timesteps), state.callbacks_in(given), ignore_layers
    )
    saver.save_freq = save_freq
    with ExitStack() as stack:
        stack.enter_context(_locked(folder))
        if (saved := saver.load()) and saved["finished"]:
            state.restore_state(model, saved)
            vars(model)["_last_obs"] = None  # so that a further learn() resets
            return model
        saver.check_saveable()
        for venv in (model.env, *state.evaluation_envs(model, saver.callbacks)):
            state.each_env(venv, journal.start)
            stack.callback(_stop_journals, venv)
        stack.enter_context(saver.catching_sigterm())
        done = model.num_timesteps if saved else 0
        callbacks = [saver, given] if given else saver
        model.learn(total_timesteps - done, callbacks, reset_num_timesteps=not saved, **learn_kwargs)
        saver.save(finished=True)
    return model


def _stop_journals(venv: Any) -> None:
    with suppress(Exception):  # the error that ended the run says more
        state.each_env(venv, journal.stop)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The system drops the lock when its process dies, and forked workers do not inherit it."""
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(folder / ".lock", timeout=0))
        except filelock.Timeout:
            raise RuntimeError(f"Another process is training in {folder}. Stop it, or use another folder.") from None
        except (OSError, NotImplementedError) as error:
            warn(f"{folder} cannot be locked ({error}), so see to it that only one process trains there.")
        yield


@read_only
class SaveAndRestoreCallback(BaseCallback):
    """Saves at the start of a rollout, and restores at that same point, after `learn` has set everything up."""

    save_freq: int | None = None

    def __init__(
        self,
        model: Any,
        folder: Path,
        settings: dict[str, str],
        callbacks: list[BaseCallback],
        ignored: Sequence[IgnoredLayer],
    ) -> None:
        super().__init__()
        self.callbacks = callbacks
        self._model, self._folder, self._settings, self._ignored = model, folder, settings, ignored
        self._pending: state.Progress | None = None
        self._saved_at, self._next_save = 0, time.monotonic() + _SAVE_SECONDS
        self._terminated = False

    def load(self) -> state.Progress | None:
        """Give the model the saved weights, step count and replay buffer, if there is a run. Return the rest."""
        model, folder = self._model, self._folder
        if not (folder / MANIFEST).exists():
            return None
        agent = read_checkpoint(folder, [PROGRESS, REPLAY_BUFFER])
        if agent.progress is None:
            raise ValueError(
                f"{folder} holds a checkpoint that resumable_learn did not write, and would overwrite. Use another "
                "folder; load_model trains on from this one."
            )
        try:
            self._pending = saved = pickle.loads(agent.progress)
        except Exception as error:
            raise BadFileError(
                f"{folder / PROGRESS} cannot be unpickled here ({error!r}). Install the versions in {MANIFEST}, or "
                "train on from it with load_model."
            ) from error
        check_unchanged(saved["settings"], self._settings, folder)
        _, weights, variables = load_from_zip_file(io.BytesIO(agent.archive.content), False, device=model.device)
        model.set_parameters(weights, device=model.device)
        for name, tensor in (variables or {}).items():
            if tensor is not None:
                recursive_getattr(model, name).data.copy_(tensor.data)
        if agent.replay_buffer is not None:
            replay_buffers.restore(model, agent.replay_buffer)
        model.num_timesteps = self._saved_at = saved["model"]["num_timesteps"]
        model._last_obs = None
        return saved

    def check_saveable(self) -> None:
        """Raise now what the first save would raise later."""
        agent_of(self._folder, self._model, None, self._ignored)

    def save(self, finished: bool = False) -> None:
        model, start = self._model, time.monotonic()
        agent = agent_of(self._folder, model, None, self._ignored)
        progress = state.capture_progress(model, self.callbacks)
        agent.progress = cloudpickle.dumps({**progress, "settings": self._settings, "finished": finished}, 5)
        write_agent(self._folder, agent, model, getattr(model, "replay_buffer", None) is not None)
        now = time.monotonic()
        self._saved_at, self._next_save = model.num_timesteps, now + max(_SAVE_SECONDS, (now - start) / _SAVE_SHARE)

    @contextmanager
    def catching_sigterm(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        previous = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_terminated", True))
        try:
            yield
        except Exception as error:
            if not self._terminated:
                raise
            warn(f"After SIGTERM, training failed with {error!r}. The run will go on from its last save.")
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_DFL if previous is None else previous)
        if self._terminated:
            raise SystemExit(_TERMINATED)

    def _on_rollout_start(self) -> None:
        if self._pending:
            self._resume(self._pending)
            self._pending = None
            return
        if self.save_freq:
            due = self._model.num_timesteps // self.save_freq > self._saved_at // self.save_freq
        else:
            due = time.monotonic() >= self._next_save
        if due or self._terminated:
            self.save()
        if self._terminated:
            raise SystemExit(_TERMINATED)

    def _on_step(self) -> bool:
        return True

    def _resume(self, saved: state.Progress) -> None:
        model = self._model
        in_lockstep = isinstance(model, OnPolicyAlgorithm | OffPolicyAlgorithm) and getattr(model, "_lockstep", True)
        exact = in_lockstep and state.restore_episodes(model, self.callbacks, saved)
        state.restore_state(model, saved)
        state.restore_training(model, self.callbacks, saved)
        if exact:
            return
        cause = (
            "The environments could not be brought back" if in_lockstep else f"{type(model).__name__} cannot go back"
        )
        warn(f"{cause} to step {model.num_timesteps:,}, so the run goes on from there with new episodes.")
        replay_buffers.end_episodes(getattr(model, "replay_buffer", None))
        if isinstance(chain(model.env)[0], SpacesOnly):
            return  # the environments are on other machines, and start by themselves
        model.env.seed(seed_for_life(int(np.random.randint(2**31)), model.num_timesteps, 0))
        model._last_obs, model._last_episode_starts = model.env.reset(), np.ones(model.n_envs, np.bool_)
        if (normalizer := model.get_vec_normalize_env()) and isinstance(model, OffPolicyAlgorithm):
            model._last_original_obs = original_obs(normalizer, model.env)
