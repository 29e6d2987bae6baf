"""`resumable_learn`: whether a run starts, goes on, is finished or is refused; its lock; and SIGTERM."""

import inspect
import math
import signal
import threading
import weakref
from collections.abc import Iterator, Sequence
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
from vecenv.serialize._resuming.logs import in_saved_folder
from vecenv.serialize._resuming.saver import Progress, SaveAndRestoreCallback, read_progress
from vecenv.serialize._resuming.settings import check_unchanged, refusal, settings_of
from vecenv.serialize._resuming.state import RunState
from vecenv.wrappers._hooks.read_only import callbacks_in

_Model = TypeVar("_Model", bound=BaseAlgorithm)
_TERMINATED = 128 + signal.SIGTERM
#: For each model that has been trained here: the folder of its latest run, and its settings before that changed any.
_TRAINED: weakref.WeakKeyDictionary[BaseAlgorithm, tuple[Path, dict[str, list[str]]]] = weakref.WeakKeyDictionary()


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

    It ends with the weights of a run that was never stopped, or a warning names what could not be kept. On SIGTERM it
    saves at the end of the rollout, and exits with status 143.

    :param model: as the script has just built it. The saved state is put into this model and its layers.
    :param total_timesteps: of the whole run, with those that a model from `load_model` already has. Raise it to train
        longer.
    :param run_dir: the run's folder, which is an ordinary checkpoint for every loader.
    :param save_freq: timesteps between two saves, which happen between rollouts. The default is once a minute, or
        less often if that would take over 2% of the time.
    :param ignore_layers: as for `save_stable_model`.
    :param learn_kwargs: for `learn`, such as `callback`. `reset_num_timesteps=False` keeps any model's step count.
    :return: `model`. If the run was finished already, it gets the final state and is returned at once.
    :raises ValueError: if the folder holds a run with other settings, or a checkpoint that is not such a run.
    :raises FileExistsError: if a save would overwrite a file of your own.
    :raises RuntimeError: if another process is using the folder.
    """
    if not isinstance(model, BaseAlgorithm) or model.get_env() is None:
        raise TypeError(f"resumable_learn(model, ...) needs an SB3 model that has an environment, not {model!r}.")
    if save_freq is not None and save_freq < 1:
        raise ValueError(f"save_freq must be at least 1, not {save_freq}.")
    given = learn_kwargs.pop("callback", None)
    if not isinstance(given, BaseCallback):
        given = CallbackList(given) if isinstance(given, list) else ConvertCallback(given) if given else None
    folder, callbacks = as_path(run_dir).absolute(), callbacks_in(given)
    saver = SaveAndRestoreCallback(model, folder, callbacks, save_freq, ignore_layers)
    earlier_folder, settings = _TRAINED.get(model, (None, {}))
    again = earlier_folder == folder.resolve()
    settings = settings if again else settings_of(model, folder)
    with saver.stack as stack:
        stack.enter_context(_locked(folder, saver))
        if saved := read_progress(folder):
            saver.restore_logs(saved)  # first, so that a refusal leaves them whole
        files.finish_save(folder)
        for callback in callbacks:
            if isinstance(callback, SaveCheckpoints):
                clear_old_steps(callback)
        first_step, total = _span(model, total_timesteps, learn_kwargs.pop("reset_num_timesteps", None), saved, again)
        if saved:
            _check_same_run(saved, settings, total, folder)
        saver.facts = {"settings": settings, "first_step": first_step, "total_timesteps": total}
        if model.action_noise and model.n_envs > 1 and not isinstance(model.action_noise, VectorizedActionNoise):
            model.action_noise = VectorizedActionNoise(model.action_noise, model.n_envs)  # as learn() would
        saver.state = RunState(model, callbacks, folder)
        stack.callback(saver.state.stop)
        if saved and "state" in saved:
            saver.state.warn_of_other_environments(saved["state"], folder)
        done = _steps_done(saved) if saved else 0
        if saved and saved["finished"] and (total <= max(done, _total_of(saved)) or saved.get("stopped")):
            _TRAINED[model] = folder.resolve(), settings
            saver.restore_finished(saved)
            return model
        agent_of(folder, model, None, ignore_layers)  # raises now what the first save would raise later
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
        _TRAINED[model] = folder.resolve(), settings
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
    warn(f"The model had {first:,} steps already, so total_timesteps={total:,} counts further ones.")
    return first, first + math.ceil(total)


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


def _check_same_run(saved: Progress, settings: dict[str, list[str]], total: int, folder: Path) -> None:
    check_unchanged(saved["settings"], settings, folder)
    if total < _total_of(saved):
        raise refusal(
            folder, [f"total_timesteps was {_total_of(saved):.0f} and is now {total}, and can only be raised"]
        )


@contextmanager
def _locked(folder: Path, saver: SaveAndRestoreCallback) -> Iterator[None]:
    """The system drops the lock when its process dies, and forked workers do not inherit it."""
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(folder / ".lock", timeout=0))
        except filelock.Timeout:
            with suppress(OSError, ValueError):  # this script has just emptied the logs of the one that is running
                if saved := read_progress(folder):
                    saver.restore_logs(saved)
            raise RuntimeError(f"Another process is training in {folder}. Stop it, or use another folder.") from None
        except (OSError, NotImplementedError) as error:
            warn(f"{folder} cannot be locked ({error}), so see to it that only one process trains there.")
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
