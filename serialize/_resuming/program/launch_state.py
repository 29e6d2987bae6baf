"""What all calls of one launch share."""

import os
import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from vecenv._errors import say
from vecenv._files.file_events import without_file_events
from vecenv._state.outputs.tracking import Tracker
from vecenv.serialize._resuming.earlier.ledger import fill_ledger
from vecenv.serialize._resuming.program.folder import ProgramFolder
from vecenv.serialize._resuming.program.outputs import Outputs


class LaunchState:
    def __init__(self, root: Path, ignore: Collection[str], tracker: Tracker) -> None:
        self.folder, self.ignore, self.is_saving = ProgramFolder(root), ignore, True
        self.folder.repeat_first_draws()
        self.outputs = Outputs(tracker)
        if not tracker.ledger.epoch and self.folder.reached:
            saves = [self.folder.find(number)[1] for number in range(1, self.folder.reached + 1)]
            fill_ledger(tracker.ledger, [*saves, self.folder.begun])
        self.salt: bytes = (self.folder.latest_save or {}).get("salt") or os.urandom(16)
        self.ended_calls: set[int] = set()
        #: Whether a replay buffer is otherwise than it was at this point of the program.
        self.is_stale: weakref.WeakKeyDictionary[object, bool] = weakref.WeakKeyDictionary()

    def give_up(self, reason: str) -> None:
        if self.is_saving:
            self.is_saving = False
            with without_file_events(), suppress(OSError):
                self.outputs.versions.put_all_back()
            say(f"This run cannot be saved from here on: {reason.rstrip('.')}. It trains on, but a kill loses that.")

    @contextmanager
    def unless_it_fails(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.give_up(str(error) or repr(error))
