"""What a run of a sweep does in the program's own process."""

import atexit
import functools
import os
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.logger import Logger

from vecenv._algorithms.methods import BoundMethod, put_before
from vecenv._backends.backend import Backend
from vecenv._backends.chain import chain
from vecenv._choices import PROGRAM
from vecenv._engine.seeding import seed_global_generators
from vecenv._files.file_events import without_file_events
from vecenv._files.secrets import Secrets
from vecenv._gate.read_only import callbacks_in
from vecenv._programs import launching
from vecenv._programs.sweep import records
from vecenv._programs.sweep.arguments import Arguments
from vecenv._programs.sweep.episodes import Episodes
from vecenv._programs.sweep.scoring import score
from vecenv._programs.wrapping import algorithm_classes, before_outermost_call
from vecenv.serialize._checkpoint.environments import description_of
from vecenv.serialize._checkpoint.folder import MANIFEST, RUNNING, remove_folder
from vecenv.serialize._checkpoint.saving import save_stable_model
from vecenv.serialize._resuming.call import as_callback
from vecenv.serialize._resuming.program.folder import key_of


@dataclass
class _Series:
    """One model of the run, with any that was loaded from its latest weights to train on."""

    episodes: Episodes
    record: records.ModelRecord
    #: None once nothing else holds it, unless it is yet to be scored.
    model: Callable[[], BaseAlgorithm | None]
    #: Where an `EvalCallback` saves its best model.
    best: Path | None = None


def _in_words(error: BaseException) -> str:
    return Secrets().hidden_in(f"{type(error).__name__}: {error}".removesuffix(": "))


class Run:
    def __init__(self, assignment: records.Assignment) -> None:
        self._assignment, self._process, self._folder = assignment, os.getpid(), Path(assignment.folder)
        self._arguments = Arguments(assignment)
        self._series: list[_Series] = []
        #: That of the latest call of `learn`, with its model; and whether the folder has that.
        self._latest: tuple[_Series, BaseAlgorithm] | None = None
        self._is_saved = False
        if assignment.seed is not None:
            seed_global_generators(assignment.seed)  # for what the script draws before it builds its model
        atexit.register(self._end)
        put_before(Backend, "close", self._close)
        put_before(Logger, "dump", self._dump)

    def wrap_what_is_new(self) -> None:
        self._arguments.wrap_what_is_new()
        for kind in algorithm_classes():
            before_outermost_call(kind, "learn", self._learn)

    def _series_of(self, model: BaseAlgorithm) -> _Series:
        found = [each for each in self._series if each.model() is model]
        if not found and model.num_timesteps:
            key = key_of(model)
            found = [each for each in self._series if each.record.get("weights") == key]
        if not found:
            folder = records.folder_of_model(self._folder, len(self._series) + 1)
            environment = description_of(model.env)
            episodes = Episodes(self._assignment, folder, environment["id"] if environment else None)
            replaced = self._arguments.of_script(model).items()
            record: records.ModelRecord = {"algorithm": type(model).__name__, "seed": model.seed and int(model.seed)}
            record["replaced"] = {name: Secrets().hidden_in(f"{value!r:.200}") for name, value in replaced}
            found.append(_Series(episodes, record, lambda: None))
            self._series += found
        found[0].model = (lambda: model) if self._assignment.n_episodes else weakref.ref(model)
        return found[0]

    def _learn(self, model: BaseAlgorithm, stock: BoundMethod, arguments: dict[str, object]) -> object:
        if os.getpid() != self._process or not model.env:
            return stock(**arguments)
        if fault := self._arguments.fault_of(model):
            records.write(self._folder / records.STATUS, {"error": fault, "is_bad_setting": True})
            os._exit(2)
        series, given = self._series_of(model), as_callback(arguments.get("callback"))
        self._latest = series, model
        for name in ("error", "score", "unscored"):
            series.record.pop(name, None)  # type: ignore[misc]
        for callback in callbacks_in(given):
            if isinstance(callback, EvalCallback) and callback.best_model_save_path:
                series.best = Path(callback.best_model_save_path, "best_model.zip").absolute()
        try:
            # Ours comes first, since it reads the step before a callback can change it.
            result = stock(**arguments | {"callback": [series.episodes, *([given] if given else [])]})
        except BaseException as error:
            series.record["error"] = _in_words(error)
            raise
        finally:
            series.record["steps"] = int(series.episodes.steps)
        self._arguments.note_attributes(model)  # a callback may change them
        series.record["weights"] = key_of(model)
        self._is_saved = bool(launching.launch and launching.launch.is_saving and not RUNNING)
        return result

    def _dump(self, logger: Logger, stock: BoundMethod, step: int = 0) -> None:
        for series in (*(self._latest or ())[:1], *self._series) if os.getpid() == self._process else ():
            if (model := series.model()) and vars(model).get("_logger") is logger:
                series.episodes.write_metrics(model)
                break
        stock(step)

    def _close(self, backend: Backend, stock: BoundMethod) -> None:
        """A score may need the environments of training."""
        for series in self._series if os.getpid() == self._process else ():
            if (model := series.model()) and chain(model.env)[:1] == [backend]:
                self._score_once(series, model)
        stock()

    def _score_once(self, series: _Series, model: BaseAlgorithm) -> None:
        record, n_episodes = series.record, self._assignment.n_episodes
        if n_episodes and "weights" in record and not record.keys() & {"error", "score", "unscored"}:
            try:
                record |= score(model, series.best, n_episodes, series.episodes.longest)
            except Exception as error:  # which must not reach the program
                record["unscored"] = _in_words(error)

    def _end(self) -> None:
        if os.getpid() != self._process:
            return
        error = vars(sys).get("last_value")
        status: records.Status = {"error": _in_words(error)} if error else {}
        if not self._latest:
            return records.write(self._folder / records.STATUS, status)
        latest, last_model = self._latest
        if "error" in latest.record:
            status.setdefault("error", f"Its last call of learn() ended with {latest.record['error']}")
        for series in self._series if not status else ():
            if (model := series.model()) and "_logger" in vars(model):
                series.episodes.write_metrics(model)
                series.episodes.tell({})
                self._score_once(series, model)
        latest.episodes.tell(status | {"models": [each.record for each in self._series]})
        if not (status or self._is_saved):
            with without_file_events():
                if (self._folder / MANIFEST).exists():
                    remove_folder(self._folder)
                save_stable_model(self._folder, last_model)


@functools.cache
def this_run() -> Run:
    assert PROGRAM.sweep is not None
    return Run(records.Assignment(**PROGRAM.sweep))
