"""`resumable_learn`: a program of one call of `learn`, whose `total_timesteps` counts the whole run."""

import math
import os
import weakref
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from stable_baselines3.common.base_class import BaseAlgorithm

from vecenv._backends.chain import chain
from vecenv._backends.make_vec_env import RECIPE, KeptRecipe
from vecenv._choices import PROGRAM, checked_names
from vecenv._data.types import PathLike
from vecenv._files.reading import as_path
from vecenv._gate.read_only import ignores_steps
from vecenv._state.locking import locked
from vecenv.serialize._checkpoint import folder as files
from vecenv.serialize._checkpoint.layers import IgnoredLayer
from vecenv.serialize._play.loading import LOADED
from vecenv.serialize._resuming.call import Call
from vecenv.serialize._resuming.logs import in_saved_folder
from vecenv.serialize._resuming.same_call import ENV_SEEDS, Start, refusal, start_of
from vecenv.serialize._resuming.saved_call import read_progress

_Model = TypeVar("_Model", bound=BaseAlgorithm)
#: For each model trained here: the folder of its latest run, and how the model was before that run.
_TRAINED: weakref.WeakKeyDictionary[BaseAlgorithm, tuple[Path, Start]] = weakref.WeakKeyDictionary()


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
    call = _OnlyCall(model, as_path(run_dir).absolute(), learn_kwargs.pop("callback", None))
    call.save_freq, call.ignore_layers, call.record_kwargs = save_freq, ignore_layers, record_kwargs
    with call.stack:
        call.run(total_timesteps, [*checked_names(ignore), *PROGRAM.ignore], learn_kwargs)
    return model


@ignores_steps
class _OnlyCall(Call):
    def run(self, total_timesteps: int, ignore: Collection[str], arguments: dict[str, Any]) -> None:
        """:param arguments: the others of `learn`."""
        model, folder, resolved = self._model, self._folder, self._folder.resolve()
        self.stack.enter_context(locked(folder, ignore, self._mend_logs))
        files.RUNNING.add(resolved)
        self.stack.callback(files.RUNNING.discard, resolved)
        self.open(folder, read_progress(folder))
        saved, is_again = self.saved, model in _TRAINED and _TRAINED[model][0] == resolved
        start = _TRAINED[model][1] if is_again else self._start()
        files.finish_save(folder)
        first_step = self._first_step(arguments.pop("reset_num_timesteps", None), is_again)
        total = self._last_step(first_step, math.ceil(total_timesteps))
        self.prepare(start, first_step, total, ignore)
        if not self.is_over:
            self.check_saving()
        _TRAINED[model] = resolved, start
        if saved and self.is_over:
            saved.restore(self.state, with_envs=False)
            model._last_obs = None  # so that a further learn() resets
            return
        if saved:
            model.num_timesteps, model._last_obs = first_step, None
            name, step = saved.tensorboard_folder(arguments), saved.progress["num_timesteps"]
            self.stack.enter_context(in_saved_folder(model, name, step))
        arguments["reset_num_timesteps"] = not first_step
        self.train(lambda callback: model.learn(total - first_step, callback, **arguments))

    def _mend_logs(self) -> None:
        """This script has just emptied the logs of another process, which is running."""
        with suppress(OSError, ValueError):
            self.open(self._folder, read_progress(self._folder))

    def _start(self) -> Start:
        model, salt = self._model, self.saved and self.saved.progress.get("salt")
        start = start_of(model, self._callbacks, self._folder, salt or os.urandom(16))
        if recipe := vars(chain(model.env)[0]).get(RECIPE, KeptRecipe()).recipe:
            start.settings[ENV_SEEDS] = [repr(recipe.seed)]
        is_loaded = model.num_timesteps and model._last_obs is None
        # Without a seed, each launch draws other first weights.
        return start if model.seed is not None or is_loaded else start._replace(weights=None)

    def _first_step(self, reset: bool | None, is_again: bool) -> int:
        model = self._model
        if self.saved:
            return self.saved.progress.get("first_step", 0)
        if is_again and reset is None and model.num_timesteps:
            raise ValueError(
                f"This model was interrupted at step {model.num_timesteps:,}, before its first save. Build it anew to "
                "start again, or pass reset_num_timesteps=False to go on from there."
            )
        return model.num_timesteps if reset is False or (reset is None and model in LOADED) else 0

    def _last_step(self, first: int, total: int) -> int:
        before = self.saved.progress["total_timesteps"] if self.saved else 0
        if 0 < total <= first:
            if first + total == before:  # vecenv 0.1 took it for a number of further steps
                return first + total
            raise ValueError(
                f"The model has {first:,} steps already, and total_timesteps={total:,} counts the whole run. To train "
                f"for that many more, pass {first + total}."
            )
        if self.saved and total < before:
            raise refusal(
                self._folder, [f"total_timesteps was {before:.0f} and is now {total}, and can only be raised"]
            )
        return total

    def _save_finished(self) -> None:
        LOADED.discard(self._model)
        self._at_the_end["afterwards"] = self.state.save({}, with_envs=False)
        super()._save_finished()
