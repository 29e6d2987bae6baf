"""Counts the bytes that the run appends after a save, so that the next launch can cut off just those."""

import os
from enum import Enum
from pathlib import Path

from vecenv._files.rows import append_row_if_possible, read_rows
from vecenv._state.outputs.ledger import Ledger


class Event(str, Enum):
    APPENDED = "appended"
    #: The file was begun anew or deleted, and the repeated steps will do that again.
    EMPTIED = "emptied"
    MOVED = "moved"
    #: The program has resumed a run by other means, so it will not repeat all that it has appended.
    WILL_NOT_REPEAT = "will not repeat"


def count(ledger: Ledger, event: Event, name: str = "", start: int | None = None, size: int = 0) -> None:
    """:param start: where the bytes begin. None if the file is about to be created."""
    append_row_if_possible(ledger.folder / f"{ledger.epoch}.counts", event, name, start, size)


def take_counts(ledger: Ledger, epochs: range) -> list[list]:
    """Return the rows of these epochs, which are then forgotten."""
    rows = []
    for path in sorted(ledger.folder.glob("*.counts"), key=lambda each: int(each.stem)):
        if int(path.stem) in epochs:
            rows += read_rows(path)
            path.unlink()
    return rows


def cut_own_appends(ledger: Ledger, rows: list[list]) -> set[str]:
    """Return the files that need no cut, as the program will begin them anew."""
    starts: dict[str, int | None] = {}
    sizes: dict[str, int] = {}
    emptied = {name for name, by_the_program in ledger.displaced.items() if by_the_program}
    for event, name, start, size in rows:
        if event == Event.WILL_NOT_REPEAT:
            return set()
        if event == Event.APPENDED:
            starts.setdefault(name, start)
            sizes[name] = sizes.get(name, 0) + size
            continue
        if event == Event.MOVED and name not in emptied:
            ledger.add("doubt", name)
        emptied.add(name)
    for name, start in starts.items():
        stamp = ledger.stamp_of(name)
        if name not in emptied and stamp and stamp[0] == (start or 0) + sizes[name]:
            _cut(ledger.path_of(name), start, ledger.folder / f"cut from {Path(name).name}"[:200])
    return emptied


def _cut(path: str, start: int | None, copy: Path) -> None:
    with open(path, "r+b") as file:
        file.seek(start or 0)
        if tail := file.read():
            copy.write_bytes(tail)  # in case the program does not append them again
        file.truncate(start or 0)
    if start is None:
        os.remove(path)
