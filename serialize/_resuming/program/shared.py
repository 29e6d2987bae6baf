"""What all calls of one launch share."""

import os
import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from stable_baselines3.common.buffers import BaseBuffer

from vecenv._errors import say
from vecenv.serialize._resuming.program.folder import ProgramFolder
from vecenv.serialize._resuming.program.outputs import Outputs


class Shared:
    def __init__(self, root: Path, ignore: Collection[str]) -> None:
        self.folder, self.ignore, self.is_saving = ProgramFolder(root), ignore, True
        self.folder.repeat_first_draws()
        self.outputs = Outputs(root, self.folder.calls / "outputs", is_behind=self.folder.reached > 0)
        self.salt: bytes = (self.folder.latest_save or {}).get("salt") or os.urandom(16)
        #: The replay buffers that are not as they were at this point of the program.
        self.stale_buffers: weakref.WeakSet[BaseBuffer] = weakref.WeakSet()

    def give_up(self, reason: str) -> None:
        if self.is_saving:
            self.is_saving = False
            say(f"This run cannot be saved from here on: {reason.rstrip('.')}. It trains on, but a kill loses that.")

    @contextmanager
    def unless_it_fails(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.give_up(str(error) or repr(error))
