"""One launch of a resumed program: it counts the calls of `learn`, and would rather not save than end the program."""

import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NoReturn

from stable_baselines3.common.base_class import BaseAlgorithm

from vecenv._errors import say
from vecenv._file_events import unheard
from vecenv._program import PROGRAM
from vecenv.serialize._checkpoint.folder import RUNNING
from vecenv.serialize._resuming.exclusive import TERMINATED, catching_sigterm, locked
from vecenv.serialize._resuming.program.call import Call
from vecenv.serialize._resuming.program.folder import CALLS
from vecenv.serialize._resuming.program.shared import Shared
from vecenv.serialize._resuming.saver import as_callback

#: Each call keeps its weights.
MAX_CALLS = 1000


class Launch(Shared):
    """:raises RuntimeError: if another process is using the folder."""

    def __init__(self, root: Path, ignore: Collection[str]) -> None:
        self._process = os.getpid()
        with ExitStack() as stack, _naming_flags():
            stack.enter_context(locked(root / CALLS, ignore))
            super().__init__(root, ignore)
            stack.callback(self.outputs.close)
            if threading.current_thread() is threading.main_thread() and not signal.getsignal(signal.SIGTERM):
                stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, self._terminate))
            self._stack = stack.pop_all()
        self._latest_calls: weakref.WeakKeyDictionary[BaseAlgorithm, int] = weakref.WeakKeyDictionary()
        self._n_calls = 0
        #: What ended an earlier call for good. A script that swallows it gets it again.
        self._ending: BaseException | None = None

    def close(self) -> None:
        if os.getpid() == self._process:
            if self.outputs.is_behind and not self._ending:
                say(
                    f"The program ended before call {self.folder.reached} of learn(), which {self.folder.root} has "
                    "reached. So the files that it had written are left as they were."
                )
            self._stack.close()

    def _terminate(self, *_: object) -> NoReturn:
        """Between two calls, all is saved already."""
        if os.getpid() != self._process:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)
        try:
            self.outputs.close()
            sys.stdout.flush()
        finally:
            os._exit(TERMINATED)

    def learn(self, model: BaseAlgorithm, stock: Callable[..., object], arguments: dict[str, object]) -> object:
        """:param arguments: for `stock`, by their names."""
        if self._ending:
            raise self._ending
        if RUNNING or model.get_env() is None:  # `resumable_learn` has called it, or SB3 says what is wrong
            return stock(**arguments)
        self._n_calls = number = self._n_calls + 1
        if number > MAX_CALLS:
            self.give_up(f"it calls learn() more than {MAX_CALLS:,} times. Use fewer calls, with a callback between")
        has_record = self.folder.find(number)[1] is not None
        if not has_record and (not self.is_saving or number < self.folder.reached):
            return stock(**arguments)
        earlier, self._latest_calls[model] = self._latest_calls.get(model, 0), number
        call, changed = Call(self, number, earlier, model, as_callback(arguments.get("callback"))), dict(arguments)
        with call.stack, _naming_flags():
            try:
                with unheard():
                    call.prepare(changed)
            except Exception as error:
                if has_record:
                    self._refuse(error)
                self.give_up(str(error))
            else:
                return self._train(call, stock, changed)
        return stock(**arguments)

    def _refuse(self, error: Exception) -> NoReturn:
        """A program's own `except` is for the errors of training, and must not take this for one."""
        self._ending = SystemExit(f"vecenv run: error: {error}") if PROGRAM.is_unedited else error
        raise self._ending

    def _train(self, call: Call, stock: Callable[..., object], arguments: dict[str, object]) -> object:
        try:
            with catching_sigterm(call):
                result = stock(**arguments)
                call.save_finished()
        except SystemExit as ending:
            self._ending = ending if call.terminated else None
            raise
        return result

    def save(self, stock: Callable[[object], object], path: object, suffix: str, buffer: object = None) -> object:
        """Let a model or a layer save itself, without replacing a good file while the launch is behind.

        :param suffix: what `stock` adds to a name that has none.
        :param buffer: the replay buffer, if that is what it saves.
        """
        if not (self.outputs.is_behind and isinstance(path, str | os.PathLike)):
            return stock(path)
        target = os.path.abspath(path) + suffix * (not Path(path).suffix)
        if elsewhere := self.outputs.place_for(target):
            return stock(elsewhere)
        if buffer is not None and buffer in self.stale_buffers:
            self.outputs.wrong.add(target)
            say(f"{target} will not be kept, as only a model's latest call of learn() keeps its replay buffer.")
        return stock(path)


@contextmanager
def _naming_flags() -> Iterator[None]:
    PROGRAM.names_flags = PROGRAM.is_unedited
    try:
        yield
    finally:
        PROGRAM.names_flags = False
