"""What a save records of the program's files, and what a launch that is catching up does with that."""

import os
import shutil
import uuid
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import TypedDict

from vecenv._files.file_events import Use, listen
from vecenv._state.outputs.counts import cut_own_appends, take_counts
from vecenv._state.outputs.ledger import Stamp
from vecenv._state.outputs.tracking import Tracker
from vecenv._state.outputs.versions import FOUND

#: `flush_files`, for all processes of the run.
Flush = Callable[[Collection[str]], dict[str, str]]


class SavedOutputs(TypedDict, total=False):
    """Plain data, as a run's folder holds it; see docs/formats.md. Earlier releases lack all from `deleted` on."""

    #: The sizes of the files that are open, and are not appended to.
    own_logs: dict[str, int]
    #: What the call has written so far, and the program's strings with which those paths begin, by their places.
    written: list[str]
    places: dict[str, str]
    deleted: list[str]
    #: Of the files that are appended to or changed in place.
    stamps: dict[str, Stamp]
    epoch: int


class Outputs:
    def __init__(self, tracker: Tracker) -> None:
        self._tracker, self.ledger, self.versions = tracker, tracker.ledger, tracker.versions
        #: What a model has saved in the place of a file that is there, and what it saved without its replay buffer.
        self._set_aside: dict[str, Path] = {}
        self.wrong: set[str] = set()
        listen(self._notice)

    def place_for(self, path: str) -> Path | None:
        """Where a model is to save instead, while it is catching up, if it would replace a file."""
        if not os.path.isfile(path) or self.ledger.name_of(path) in self.ledger.displaced:
            return None
        (self.ledger.folder / FOUND).mkdir(exist_ok=True)
        return self._set_aside.setdefault(path, self.ledger.folder / FOUND / f"{uuid.uuid4().hex}.saved")

    def _notice(self, path: str, use: Use) -> None:
        saved = self._set_aside.pop(path, None)
        if saved and use in (Use.READ, Use.MOVE) and saved.exists():  # the program must find what it has saved
            self._tracker.notice(self.ledger.name_of(path), Use.EMPTY)
            shutil.copyfile(saved, path)

    def save(self, strings: Mapping[str, str], flush: Flush) -> SavedOutputs:
        """:param strings: those of the program, by their places."""
        ledger, modes = self.ledger, flush(())
        ledger.add("save")
        stamps = {name: ledger.stamp_of(name) for name in (*ledger.written, *modes)}
        written = sorted(name for name in ledger.written if stamps[name])
        starts = {place: ledger.name_of(os.path.abspath(each)) for place, each in strings.items() if "\0" not in each}
        return {
            "own_logs": {name: stamp[0] for name, mode in modes.items() if "a" not in mode and (stamp := stamps[name])},
            "written": written,
            "places": {place: start for place, start in starts.items() if any(x.startswith(start) for x in written)},
            "deleted": [name for name, existed in ledger.written.items() if existed and not stamps[name]],
            "stamps": {name: ledger.stamp_of(name) for name in (*ledger.appended, *ledger.changed)},
            "epoch": ledger.epoch,
        }

    def forget_counts(self, saved: SavedOutputs) -> None:
        """Once that save is on the disk."""
        for path in self.ledger.folder.glob("*.counts"):
            if int(path.stem) < saved["epoch"]:
                path.unlink()

    def restore(self, saved: SavedOutputs, call: int, strings: Mapping[str, str], flush: Flush) -> list[str]:
        """Give the program the files that it had written inside this call of `learn`. Return their names."""
        ledger, versions, modes = self.ledger, self.versions, flush(())
        ledger.update()
        sizes = self._sizes_of_open_files(saved)
        names = {name: name for name in map(ledger.name_of, saved["written"])}
        names |= self._renamed(saved, names, strings)
        for old, name in names.items():
            source = self._source_of(old, call)
            if name != old and not source:
                source = Path(ledger.path_of(old))
            if source and source.exists():
                # A compressor or an encoder could not go on from another's bytes.
                is_in_use = "b" in modes.get(name, "") or (name in ledger.changed and bool(ledger.stamp_of(name)))
                versions.put_back(name, source, sizes.get(old), in_place=not is_in_use)
            elif source:
                ledger.add("doubt", old)
        for name in saved.get("deleted", ()):
            if ledger.displaced.get(name) and ledger.stamp_of(name):
                os.remove(ledger.path_of(name))
                ledger.add("left", name, None)
        flush(names.values())
        return list(names.values())

    def _sizes_of_open_files(self, saved: SavedOutputs) -> dict[str, int]:
        return {self.ledger.name_of(path): size for path, size in saved["own_logs"].items()}

    def _source_of(self, name: str, call: int) -> Path | None:
        """None if the file is right as it is."""
        ledger, versions = self.ledger, self.versions
        is_as_found = name not in ledger.displaced and ledger.stamp_of(name)
        is_latest = max(ledger.writers.get(name, [0])) <= call
        if versions.path_of(name, call).exists() and not (is_as_found and is_latest):
            return versions.path_of(name, call)
        return None if is_as_found else versions.path_of(name, FOUND)

    def _renamed(self, saved: SavedOutputs, names: Collection[str], strings: Mapping[str, str]) -> dict[str, str]:
        """The new name of each file whose folder this launch names otherwise, as after the time."""
        renamed: dict[str, str] = {}
        for place, start in sorted(saved["places"].items(), key=lambda each: len(each[1])):  # so the longest counts
            if place in strings:
                old, new = self.ledger.name_of(start), self.ledger.name_of(os.path.abspath(strings[place]))
                renamed |= {name: new + name.removeprefix(old) for name in names if name.startswith(old)}
        return renamed

    def catch_up(self, saved: SavedOutputs, written: Collection[str], flush: Flush, repeats: bool = True) -> None:
        """:param written: what the call under way has written so far.
        :param repeats: whether the program will do again what it did after that save.
        """
        ledger, versions, modes = self.ledger, self.versions, flush(())
        ledger.update()
        sizes = self._sizes_of_open_files(saved)
        ours = [name for name, by_the_program in ledger.displaced.items() if not by_the_program]
        for name in ours:
            if (found := versions.path_of(name, FOUND)).exists():
                versions.put_back(name, found, sizes.get(name))
        rows = take_counts(ledger, range(saved.get("epoch", 0), ledger.epoch + 1))
        if repeats:
            self._doubt_what_differs(saved, ledger.known - cut_own_appends(ledger, rows))
        for name in (name for name in ledger.known if "b" in modes.get(name, "")):
            ledger.add("doubt", name)
        for path in self.wrong:
            Path(path).unlink(missing_ok=True)
        flush(ours)
        versions.end_catching_up()
        self._set_aside.clear()
        for name in written:
            self._tracker.note_written(name)

    def _doubt_what_differs(self, saved: SavedOutputs, names: Collection[str]) -> None:
        ledger = self.ledger
        then = ledger.appended | ledger.changed | saved.get("stamps", {})
        for name in names:
            was, now = then[name] or [0, 0], ledger.stamp_of(name) or [0, 0]
            if was[0] != now[0] or (name in ledger.changed and now[0] and was != now):
                ledger.add("doubt", name)

    def take_doubts(self) -> set[str]:
        """The files that may not end as in a run that was never stopped."""
        self.ledger.update()
        names, self.ledger.in_doubt = self.ledger.in_doubt, set()
        return names
