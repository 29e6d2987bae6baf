"""`resumable_learn`: whether a run starts, goes on, is finished or is refused; its lock; and SIGTERM."""

import inspect
import math
import os
import signal
import threading
import weakref
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import filelock
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, ConvertCallback
from stable_baselines3.common.noise import VectorizedActionNoise
from stable_baselines3.common.utils import get_latest_run_id

from vecenv._errors import warn
from vecenv._files import as_path
from vecenv._types import PathLike
from vecenv.serialize._checkpoint import folder as files
from vecenv.serialize._checkpoint.callbacks import SaveCheckpoints, clear_old_steps
from vecenv.serialize._checkpoint.layers import IgnoredLayer
from vecenv.serialize._checkpoint.saving import agent_of
from vecenv.serialize._play.loading import LOADED
from vecenv.serialize._resuming.format3 import OldState
from vecenv.serialize._resuming.hyperparameters import check_unchanged, refusal, settings_of, to_save
from vecenv.serialize._resuming.logs import in_saved_folder
from vecenv.serialize._resuming.saver import Progress, SaveAndRestoreCallback, read_progress
from vecenv.serialize._resuming.state import RunState
from vecenv.wrappers._hooks.read_only import callbacks_in

_Model = TypeVar("_Model", bound=BaseAlgorithm)
LOCK = ".lock"
_TERMINATED = 128 + signal.SIGTERM
#: For each model trained here: the folder of its latest run, its salt, and its settings before that run.
_TRAINED: weakref.WeakKeyDictionary[BaseAlgorithm, tuple[Path, bytes, dict[str, list[str]]]] = (
    weakref.WeakKeyDictionary()
)


def resumable_learn(
    model: _Model,
    total_timesteps: int,
    run_dir: PathLike,
    *,
    save_freq: int | None = None,
    ignore: Collection[str] = (),
    ignore_layers: Sequence[IgnoredLayer] = (),
    record_kwargs: Collection[str] = (),
    **learn_kwargs: Any,
) -> _Model:
    """Train as `model.learn(total_timesteps)` does. Run the same script again, and it goes on where it stopped.

    It ends with the weights of a run that was never stopped, or it is refused, and names what was lost. On SIGTERM it
    saves at the end of the rollout, and exits with status 143.

    :param model: as the script has just built it. The saved state is put into this model and its layers.
    :param total_timesteps: of the whole run, with those that a model from `load_model` already has. Raise it to train
        longer.
    :param run_dir: the run's folder, which is an ordinary checkpoint for every loader.
    :param save_freq: timesteps between two saves, which happen between rollouts. The default is once a minute, or
        less often if that would take over 2% of the time.
    :param ignore: names such as "Task.port" or "config.client". Each is neither saved nor compared, and stays as the
        script makes it.
    :param ignore_layers: as for `save_stable_model`, as is `record_kwargs`.
    :param learn_kwargs: for `learn`, such as `callback`. `reset_num_timesteps=False` keeps any model's step count.
    :return: `model`. If the run was finished already, it gets the final state and is returned at once.
    :raises ValueError: if the folder holds a run with other settings or of another task, one that has lost state,
        or a checkpoint that is not such a run.
    :raises FileExistsError: if a save would overwrite a file of your own.
    :raises RuntimeError: if another process is using the folder.
    """
    if not isinstance(model, BaseAlgorithm) or model.get_env() is None:
        raise TypeError(f"resumable_learn(model, ...) needs an SB3 model that has an environment, not {model!r}.")
    if save_freq is not None and save_freq < 1:
        raise ValueError(f"save_freq must be at least 1, not {save_freq}.")
    if isinstance(ignore, str) or not all(isinstance(name, str) for name in ignore):
        raise TypeError(f'ignore is a list of names, such as ["Task.port"], not {ignore!r}.')
    given = learn_kwargs.pop("callback", None)
    if not isinstance(given, BaseCallback):
        given = CallbackList(given) if isinstance(given, list) else ConvertCallback(given) if given else None
    folder, callbacks = as_path(run_dir).absolute(), callbacks_in(given)
    saver = SaveAndRestoreCallback(model, folder, callbacks, save_freq, ignore_layers, record_kwargs)
    earlier_folder, salt, settings = _TRAINED.get(model, (None, b"", {}))
    again = earlier_folder == folder.resolve()
    with saver.stack as stack:
        stack.enter_context(_locked(folder, saver, ignore))
        if saved := read_progress(folder):
            saver.restore_logs(saved)  # first, so that a refusal leaves them whole
        if not again:
            salt = (saved or {}).get("salt") or os.urandom(16)
            settings = settings_of(model, folder, salt)
        files.finish_save(folder)
        for callback in callbacks:
            if isinstance(callback, SaveCheckpoints):
                clear_old_steps(callback)
        first_step, total = _span(model, total_timesteps, learn_kwargs.pop("reset_num_timesteps", None), saved, again)
        if saved:
            _check_same_run(saved, settings, total, folder, ignore)
        saver.facts = {"settings": to_save(settings), "salt": salt, "first_step": first_step, "total_timesteps": total}
        if model.action_noise and model.n_envs > 1 and not isinstance(model.action_noise, VectorizedActionNoise):
            model.action_noise = VectorizedActionNoise(model.action_noise, model.n_envs)  # as learn() would
        saver.state = state = RunState(model, callbacks, folder, tuple(ignore), salt)
        stack.callback(state.stop)
        state.start()
        done = _steps_done(saved) if saved else 0
        finished = saved and saved["finished"] and (total <= max(done, _total_of(saved)) or saved.get("stopped"))
        if saved and "salt" in saved:
            state.check(saved["state"])
        elif saved and "state" in saved:
            saver.old_state = OldState(model, state, saved["state"], saved["afterwards"] if finished else None)
        if saved and finished:
            _TRAINED[model] = folder.resolve(), salt, settings
            saver.restore_finished(saved)
            return model
        agent_of(folder, model, None, ignore_layers, record_kwargs)  # raises now what the first save would raise later
        names = files.MODEL, files.STATISTICS, files.PROGRESS, files.REPLAY_BUFFER
        unused = {
            files.STATISTICS: not model.get_vec_normalize_env(),
            files.REPLAY_BUFFER: "replay_buffer" not in vars(model),
        }
        files.check_writable(folder, [name for name in names if not unused.get(name)])
        if saved:
            saver.pending, model.num_timesteps, model._last_obs = saved, first_step, None
            stack.enter_context(
                in_saved_folder(model, saved.get("tensorboard") or _latest_folder(model, learn_kwargs), done)
            )
        stack.enter_context(_catching_sigterm(saver))
        _TRAINED[model] = folder.resolve(), salt, settings
        model.learn(
            total - first_step, [saver, given] if given else saver, reset_num_timesteps=not first_step, **learn_kwargs
        )
        LOADED.discard(model)
        saver.save_finished()
    return model


def _span(model: Any, total: float, reset: bool | None, saved: Progress | None, again: bool) -> tuple[int, int]:
    """Return the step at which the run began or begins, and the one at which it ends."""
    if saved:
        first = saved.get("first_step", 0)
    elif again and reset is None and model.num_timesteps:
        raise ValueError(
            f"This model was interrupted at step {model.num_timesteps:,}, before its first save. Build it anew to "
            "start again, or pass reset_num_timesteps=False to go on from there."
        )
    else:
        first = model.num_timesteps if reset is False or (reset is None and model in LOADED) else 0
    if not 0 < total <= first:
        return first, math.ceil(total)
    if saved and first + math.ceil(total) == _total_of(saved):  # vecenv 0.1 took it for a number of further steps
        return first, first + math.ceil(total)
    raise ValueError(
        f"The model has {first:,} steps already, and total_timesteps={total:,} counts the whole run. To train for that "
        f"many more, pass {first + math.ceil(total)}."
    )


def _steps_done(saved: Progress) -> int:
    return saved.get("model", saved)["num_timesteps"]


def _total_of(saved: Progress) -> float:
    return saved["total_timesteps"] if "state" in saved else float(saved["settings"]["total_timesteps"])


def _latest_folder(model: Any, learn_kwargs: dict[str, Any]) -> str | None:
    """Format 2 does not record TensorBoard's folder."""
    name = learn_kwargs.get("tb_log_name") or inspect.signature(model.learn).parameters.get("tb_log_name")
    name = getattr(name, "default", name)
    return (
        f"{name}_{get_latest_run_id(model.tensorboard_log, str(name)) or 1}" if model.tensorboard_log and name else None
    )


def _check_same_run(
    saved: Progress, settings: dict[str, list[str]], total: int, folder: Path, ignore: Collection[str]
) -> None:
    check_unchanged(saved["settings"], settings, folder, ignore)
    if total < _total_of(saved):
        raise refusal(
            folder, [f"total_timesteps was {_total_of(saved):.0f} and is now {total}, and can only be raised"]
        )


@contextmanager
def _locked(folder: Path, saver: SaveAndRestoreCallback, ignore: Collection[str]) -> Iterator[None]:
    """The system drops the lock when its process dies, and forked workers do not inherit it."""
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(folder / LOCK, timeout=0))
        except filelock.Timeout:
            with suppress(OSError, ValueError):  # this script has just emptied the logs of the one that is running
                if saved := read_progress(folder):
                    saver.restore_logs(saved)
            raise RuntimeError(f"Another process is training in {folder}. Stop it, or use another folder.") from None
        except (OSError, NotImplementedError) as error:
            if LOCK not in ignore:
                raise OSError(
                    f"{folder} cannot be locked ({error}), so two processes could spoil each other's saves. Use "
                    f"another file system, or see to that yourself and pass ignore=[{LOCK!r}]."
                ) from error
        files.RUNNING.add(resolved := folder.resolve())
        stack.callback(files.RUNNING.discard, resolved)
        yield


@contextmanager
def _catching_sigterm(saver: SaveAndRestoreCallback) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda *_: setattr(saver, "terminated", True))
    try:
        yield
    except (Exception, SystemExit) as error:
        if not saver.terminated:
            raise
        if not isinstance(error, SystemExit):
            warn(f"After SIGTERM, training failed with {error!r}. The run will go on from its last save.")
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL if previous is None else previous)
    if saver.terminated:
        raise SystemExit(_TERMINATED)
