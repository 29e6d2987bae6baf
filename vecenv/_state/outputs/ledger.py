"""What all processes of a run know of the program's files. Each adds to one log of events, and reads the others'."""

import os
from contextlib import suppress
from pathlib import Path

from vecenv._files.file_events import is_within
from vecenv._files.rows import append_row_if_possible, rows_in

#: A file's size and the time of its last change. None if there is no such file.
Stamp = list[int] | None
_IN_THE_RUN = "<run>/"


class Ledger:
    """A file's name counts from the folder in which the program started, or the run's, so either can be moved."""

    def __init__(self, run: Path) -> None:
        self.folder, self._position, self._project = run / "calls" / "outputs", 0, ""
        self._run = run
        #: The latest call of `learn`, and whether it is under way.
        self.call, self.is_learning = 0, False
        #: It counts the saves.
        self.epoch = 0
        #: For each file, the calls inside which it was written or deleted.
        self.writers: dict[str, set[int]] = {}
        #: The files that are appended to, and those that are changed in place, each as it was at first.
        self.appended: dict[str, Stamp] = {}
        self.changed: dict[str, Stamp] = {}
        self._on_launch("", False)

    def path_of(self, name: str) -> str:
        if name.startswith(_IN_THE_RUN):
            return os.path.join(self._run, name.removeprefix(_IN_THE_RUN))
        return os.path.join(self._project, name)

    def name_of(self, path: str) -> str:
        if is_within(path, self._project):
            return os.path.relpath(path, self._project)
        return _IN_THE_RUN + os.path.relpath(path, self._run) if is_within(path, self._run) else path

    def stamp_of(self, name: str) -> Stamp:
        if not os.path.isfile(path := self.path_of(name)):
            return None
        return [(status := os.stat(path)).st_size, status.st_mtime_ns]

    def add(self, event: str, *facts: object) -> None:
        append_row_if_possible(self.folder / "ledger.jsonl", event, *facts)
        self.update()

    def update(self) -> None:
        with suppress(OSError), open(self.folder / "ledger.jsonl", "rb", buffering=0) as file:
            file.seek(self._position)
            self._position += len(content := file.read())
            for event, *facts in rows_in(content):
                getattr(self, f"_on_{event}")(*facts)

    def _on_launch(self, project: str, is_catching_up: bool) -> None:
        self._project, self.is_catching_up = project, is_catching_up
        self._on_call(0, False)
        #: What earlier launches have appended to or changed.
        self.known = {*self.appended, *self.changed}
        #: While catching up: the files that are not as this launch found them, and whether the program made them so.
        self.displaced: dict[str, bool] = {}
        #: How this launch has left those, if it has closed them; and those that another process has changed since.
        self.left: dict[str, Stamp] = {}
        self.foreign: set[str] = set()
        #: The files that may not end as in a run that was never stopped.
        self.in_doubt: set[str] = set()

    def _on_adopted(self) -> None:
        self.known.update(self.appended)

    def _on_call(self, number: int, is_learning: bool) -> None:
        self.call, self.is_learning = number, is_learning
        #: What this call has written, and whether each was there before.
        self.written: dict[str, bool] = {}

    def _on_save(self) -> None:
        self.epoch += 1

    def _on_caught_up(self) -> None:
        self.is_catching_up, self.displaced, self.left = False, {}, {}

    def _on_wrote(self, name: str, call: int, existed: bool) -> None:
        self.writers.setdefault(name, set()).add(call)
        self.written[name] = existed

    def _on_appended(self, name: str, stamp: Stamp) -> None:
        self.appended[name] = stamp

    def _on_changed(self, name: str, stamp: Stamp) -> None:
        self.changed[name] = stamp

    def _on_displaced(self, name: str, by_the_program: bool) -> None:
        self.displaced[name] = by_the_program
        self.left.pop(name, None)

    def _on_left(self, name: str, stamp: Stamp) -> None:
        self.left[name] = stamp

    def _on_foreign(self, name: str) -> None:
        self.foreign.add(name)

    def _on_put_back(self, name: str) -> None:
        self.displaced.pop(name, None)
        self.left.pop(name, None)

    def _on_doubt(self, name: str) -> None:
        self.in_doubt.add(name)
