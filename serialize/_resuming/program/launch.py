"""One launch of a resumed program: it counts the calls of `learn`, and would rather not save than end the program."""

import os
import weakref
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NoReturn

from stable_baselines3.common.base_class import BaseAlgorithm

from vecenv._choices import PROGRAM
from vecenv._errors import say
from vecenv._files.file_events import without_file_events
from vecenv._state.outputs.counts import Event, count
from vecenv._state.outputs.tracking import Tracker
from vecenv.serialize._checkpoint.folder import RUNNING
from vecenv.serialize._resuming.program.call import ProgramsCall
from vecenv.serialize._resuming.program.launch_state import LaunchState
from vecenv.serialize._resuming.sigterm import TERMINATED

#: Each call keeps its weights.
MAX_CALLS = 1000


class Launch(LaunchState):
    def __init__(self, root: Path, ignore: Collection[str], tracker: Tracker, own_handler: object) -> None:
        """:param own_handler: what vecenv does on SIGTERM between two calls."""
        super().__init__(root, ignore, tracker)
        self._own_handler = own_handler
        self._latest_calls: weakref.WeakKeyDictionary[BaseAlgorithm, int] = weakref.WeakKeyDictionary()
        self._n_calls = 0
        #: What ended an earlier call for good. A script that swallows it gets it again.
        self._ending: BaseException | None = None
        self.was_terminated = False

    def close(self) -> None:
        if self.outputs.ledger.is_catching_up and not self._ending:
            say(
                f"The program ended before call {self.folder.reached} of learn(), which {self.folder.root} has "
                "reached. So the files that it had written during training are left as they were."
            )

    def learn(self, model: BaseAlgorithm, stock: Callable[..., object], arguments: dict[str, object]) -> object:
        """:param arguments: for `stock`, by their names."""
        if self._ending:
            raise self._ending
        if RUNNING:  # `resumable_learn` has called it
            with without_file_events():
                count(self.outputs.ledger, Event.WILL_NOT_REPEAT)
        if RUNNING or model.get_env() is None:  # SB3 says what is wrong
            return stock(**arguments)
        first, earlier = self._n_calls + 1, self._latest_calls.get(model, 0)
        with without_file_events():
            origin = None if earlier else self.folder.origin_of(model)
        self._n_calls = number = max(first, origin or 0)
        if number > MAX_CALLS:
            self.give_up(f"it calls learn() more than {MAX_CALLS:,} times. Use fewer calls, with a callback between")
        has_record = self.folder.find(number)[1] is not None
        if not has_record and (not self.is_saving or number < self.folder.reached):
            return stock(**arguments)
        call = ProgramsCall(self, number, number - 1 if number > first else earlier, model, arguments.get("callback"))
        changed = dict(arguments)
        with call.stack:
            try:
                with without_file_events():
                    call.begin(changed, range(first, number) if origin == number else None)
            except Exception as error:
                if has_record:
                    self._refuse(error)
                self.give_up(str(error))
            else:
                self._latest_calls[model] = number
                return self._train(call, stock, changed)
        return stock(**arguments)

    def _refuse(self, error: Exception) -> NoReturn:
        """A program's own `except` is for the errors of training, and must not take this for one."""
        self._ending = SystemExit(f"vecenv run: error: {error}") if PROGRAM.is_unedited else error
        raise self._ending

    def _train(self, call: ProgramsCall, stock: Callable[..., object], arguments: dict[str, object]) -> object:
        try:
            return call.train(lambda callback: stock(**arguments | {"callback": callback}), self._own_handler)
        finally:
            if call.sigterm.has_arrived:
                self._ending, self.was_terminated = SystemExit(TERMINATED), True

    def note_origin(self, model: BaseAlgorithm) -> None:
        if call := self._latest_calls.get(model):
            with without_file_events():
                self.folder.note_origin(model, call + 1 if call in self.ended_calls else call)

    def save(self, stock: Callable[[object], object], path: object, suffix: str, buffer: object = None) -> object:
        """Let a model or a layer save itself, without replacing a good file while the launch is catching up.

        :param suffix: what `stock` adds to a name that has none.
        :param buffer: the replay buffer, if that is what it saves.
        """
        if not (self.outputs.ledger.is_catching_up and isinstance(path, str | os.PathLike)):
            return stock(path)
        target = os.path.abspath(path) + ("" if Path(path).suffix else suffix)
        is_stale = buffer is not None and self.is_stale.get(buffer)
        if is_stale and os.path.isfile(target):
            return None
        if elsewhere := self.outputs.place_for(target):
            return stock(elsewhere)
        if is_stale:
            self.outputs.wrong.add(target)
            say(f"{target} will not be kept, as only a model's latest call of learn() keeps its replay buffer.")
        return stock(path)
