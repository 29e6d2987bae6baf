"""A call of `learn` in a resumed program. Its files follow, and one that is over still goes through SB3's `learn`."""

import sys
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback

from vecenv._backends.chain import chain
from vecenv._choices import PROGRAM
from vecenv._errors import say
from vecenv._files.file_events import without_file_events
from vecenv._gate.read_only import ignores_steps, read_only
from vecenv._state.entries import spelled
from vecenv.serialize._resuming import logs
from vecenv.serialize._resuming.call import Call
from vecenv.serialize._resuming.program.launch_state import LaunchState
from vecenv.serialize._resuming.program.outputs import SavedOutputs
from vecenv.serialize._resuming.same_call import ENV_SEEDS, TORCH_SEED, Start, refusal, start_of
from vecenv.serialize._resuming.saved_call import Progress, SavedCall


@read_only
class _SkipTheLoop(BaseCallback):
    """Comes last. The others hear of the start and of the end of a finished call, as they did the first time."""

    def _on_training_start(self) -> None:
        self.model.num_timesteps = self.model._total_timesteps

    def _on_step(self) -> bool:
        return False


@ignores_steps
class ProgramsCall(Call):
    """:param earlier: the number of the model's previous call, or 0."""

    _ends_with_whole_buffer = False

    def __init__(self, launch: LaunchState, number: int, earlier: int, model: BaseAlgorithm, callback: object) -> None:
        super().__init__(model, launch.folder.root, callback)
        self._launch, self._number, self._earlier = launch, number, earlier
        #: Whether this is the call that earlier launches have reached.
        self._is_last = number == launch.folder.reached

    def begin(self, arguments: dict[str, Any], skipped: range | None) -> None:
        """Raise unless it is the saved call, and can be saved. Change `arguments`, which are for `learn`, to suit.

        :param skipped: if the script has loaded the model from one of its own saves, the calls that it leaves out.
        """
        launch, folder = self._launch, self._launch.folder
        source, progress = folder.find(self._number)
        if progress and "salt" not in progress:
            raise ValueError(f"{folder.root} holds a run in an earlier format. Go on with it by resumable_learn.")
        self.open(source, progress)
        self.prepare(self._start(progress, skipped), *self._span(progress, arguments), launch.ignore)
        self._facts["call"] = self._number
        if not (progress or self._earlier):
            self.check_saving()
        for number in skipped or ():
            self._skip(number)
        if not progress:
            folder.keep_latest(with_buffer=self._earlier != folder.saved_call)
        if record := progress or (folder.begun if self._is_last else None):
            steps = sys.maxsize - 1 if self.is_over else record["num_timesteps"]
            self.stack.enter_context(logs.in_saved_folder(self._model, record["tensorboard"], steps))
        if self.is_over:
            self._followers.append(_SkipTheLoop())
            self.stack.callback(setattr, PROGRAM, "reports", dict(PROGRAM.reports))  # it takes no path to report
        self.state.flush_files(())
        launch.outputs.ledger.add("call", self._number, True)
        self.stack.callback(self._leave_learn)

    def _start(self, saved: Progress | None, skipped: range | None) -> Start:
        model = self._model
        start = start_of(model, self._callbacks, self._folder, saved["salt"] if saved else self._launch.salt)
        if skipped or (skipped is not None and saved and model.num_timesteps != saved["first_step"]):
            start.settings.pop(TORCH_SEED, None)  # it was loaded from a later point, which has seeded all anew
            return start._replace(weights=None) if saved else start
        start.settings[ENV_SEEDS] = [repr(vars(chain(model.env)[0]).get("_seeds"))]
        return start

    def _span(self, saved: Progress | None, arguments: dict[str, Any]) -> tuple[int, float]:
        """Return the step at which the call began or begins, and the one at which it ends.

        A script may have loaded its own latest checkpoint, and may then ask for the steps that are left.
        """
        model, steps = self._model, arguments["total_timesteps"]
        own_first = 0 if arguments.get("reset_num_timesteps", True) else model.num_timesteps
        if not saved:
            return own_first, own_first + steps
        first, earlier = saved["first_step"], saved["total_timesteps"]
        total = earlier if own_first + steps == earlier else first + steps
        if total < earlier or (total > earlier and not self._is_last):
            change = f"call {self._number} of learn() had {earlier - first:.0f} steps and now has {steps:.0f}"
            raise refusal(self._folder, [f"{change}, and only the last call can be made longer"])
        if first != own_first:
            model.num_timesteps = first
            arguments |= {"total_timesteps": total - first, "reset_num_timesteps": False}
        return first, total

    def _strings(self) -> dict[str, str]:
        """Those that may name a folder."""
        entries = [
            (each.path, *item) for each in self.state.keeper.inventory.built.values() for item in each.entries.items()
        ]
        logger = vars(self._model).get("_logger")
        entries += [("model", "tensorboard_log", self._model.tensorboard_log), ("logger", "dir", logger and logger.dir)]
        return {
            path + spelled(entry): str(text)
            for path, entry, text in entries
            if issubclass(type(text), str | Path) and text
        }

    def _skip(self, number: int) -> None:
        folder = self._launch.folder
        source, saved = folder.find(number)
        if saved:
            self._restore_outputs(saved, number == folder.reached, repeats=False)
        if saved and number == self._number - 1 and not self.saved:
            SavedCall(source, saved, self._model, self._callbacks).restore_logs()
            say(f"The script has loaded its model of call {number} of learn(), and goes on with new episodes.")

    def _restore_outputs(self, saved: Progress, is_last: bool, repeats: bool = True) -> None:
        outputs, flush = self._launch.outputs, self.state.flush_files
        files: SavedOutputs = saved.get("outputs") or {"own_logs": {}, "written": [], "places": {}}
        with without_file_events():
            written = outputs.restore(files, saved.get("call", 1), self._strings(), flush)
            if is_last:
                outputs.catch_up(files, written, flush, repeats)

    def _save_outputs(self) -> Progress:
        with without_file_events():
            return {"outputs": self._launch.outputs.save(self._strings(), self.state.flush_files)}

    def _leave_learn(self) -> None:
        with without_file_events():
            self._launch.outputs.ledger.add("call", self._number, False)

    def _say_start(self, point: str, files_in_doubt: Collection[str]) -> None:
        outputs = self._launch.outputs
        super()._say_start(point, [*files_in_doubt, *map(outputs.ledger.path_of, outputs.take_doubts())])

    def _on_training_start(self) -> None:
        super()._on_training_start()
        if self.saved:
            return
        launch, model = self._launch, self._model
        if self._is_last and launch.folder.begun:
            self._restore_outputs(launch.folder.begun, is_last=True)
            self._say_start(f"the start of call {self._number} of learn()", ())
        with launch.unless_it_fails(), without_file_events():
            facts = {"call": self._number, "num_timesteps": model.num_timesteps, **self._save_outputs()}
            launch.folder.note_beginning(facts | {"tensorboard": logs.tensorboard_folder(model)})

    def _resume(self, saved: SavedCall) -> None:
        self._restore_outputs(saved.progress, self._is_last)
        with without_file_events():
            super()._resume(saved)

    def _on_training_end(self) -> None:
        if self.saved and self.is_over:
            self._restore_outputs(self.saved.progress, self._is_last)
            with without_file_events():
                self._restore_end(self.saved)
        elif self._launch.is_saving:
            with self._launch.unless_it_fails():
                super()._on_training_end()
        self._leave_learn()  # the other callbacks hear of the end in every launch

    def _restore_end(self, saved: SavedCall) -> None:
        model, has_buffer = self._model, self._launch.folder.has_buffer(saved.folder)
        self.state.end_setup()
        if not saved.restore(self.state, with_buffer=has_buffer):
            model._last_obs = None  # so that a further learn() resets
        if (buffer := vars(model).get("replay_buffer")) is not None:
            self._launch.is_stale[buffer] = not has_buffer
        in_doubt = saved.restore_logs()
        if hasattr(type(model), "_fast"):
            model._fast.reconsider()
            model._fast.episodes.mark()
        if self._is_last:
            self._say_start(f"the end of call {self._number} of learn()", in_doubt)

    def _capture(self) -> Progress:
        return super()._capture() | self._save_outputs()

    def _save(self, capture: Callable[[], Progress], finished: bool) -> None:
        launch = self._launch
        if launch.is_saving:
            with launch.unless_it_fails(), without_file_events():
                launch.folder.latest_save = saved = super()._save(capture, finished)
                launch.folder.drop_buffer(self._earlier)
                launch.outputs.forget_counts(saved["outputs"])  # type: ignore[index]

    def _save_finished(self) -> None:
        self._launch.ended_calls.add(self._number)
        if not self.is_over:
            super()._save_finished()
