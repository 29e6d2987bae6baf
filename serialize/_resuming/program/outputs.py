"""The files that a resumed program writes itself, which are to end as if it had never been killed.

A launch is *behind* until it reaches the point that earlier ones have saved. What it writes meanwhile was written
before, and some of it later still. So the files as it found them are the good ones.
"""

import gc
import io
import json
import os
import shutil
import uuid
import weakref
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, TypedDict

from vecenv._file_events import Use, is_within, listen, unheard
from vecenv._files import is_open_for_writing, remove, replace_file


class SavedOutputs(TypedDict):
    """Plain data, as a run's folder holds it; see docs/formats.md."""

    #: The sizes of the logs, which are the files that are open or appended to: those that the program began anew, and
    #: those that it only appends to, as others may too.
    own_logs: dict[str, int]
    shared_logs: dict[str, int]
    #: What the call has written so far, and the program's texts with which those names begin, by their places.
    written: list[str]
    places: dict[str, str]


class Outputs:
    """:param store: a folder for the copies of good files. It lies within `run_folder`."""

    def __init__(self, run_folder: Path, store: Path, is_behind: bool) -> None:
        self._skipped = [run_folder / name for name in ("calls", "pieces", "rows")]
        self._hidden = os.path.join(os.path.expanduser("~"), ".")
        self._project = Path.cwd() if os.getcwd().startswith(self._hidden) else run_folder
        self._store, self.is_behind = store, is_behind
        store.mkdir(exist_ok=True)
        index = json.loads(path.read_bytes()) if (path := store / "index.json").exists() else {}
        #: The copy of each good file that a launch has written over, and each shared log's size when it was first seen.
        self._copies: dict[str, str] = index.get("copies", {})
        self._first_sizes: dict[str, int] = index.get("first_sizes", {})
        #: How this launch first wrote each file, and those that it has appended to.
        self._first_use: dict[str, Use] = {}
        self._appended: set[str] = set()
        self.written: set[str] = set()
        #: What a model that is behind has saved in the place of a good file, and what it saved without its buffer.
        self._withheld: dict[str, Path] = {}
        self.wrong: set[str] = set()
        #: For each shared log: a position, and the lines that this launch will repeat after it.
        self._repeats: dict[str, tuple[int, Counter[bytes]]] = {}
        self._handles: weakref.WeakSet[IO] = weakref.WeakSet()
        self._newly_opened: set[str] = set()
        self._stop_listening = listen(self._notice)

    def _notice(self, path: str, use: Use) -> None:
        if withheld := self._withheld.pop(path, None):
            self._notice(path, Use.REPLACE)
            if use not in (Use.EMPTY, Use.REPLACE):  # the program must find what it has saved
                shutil.copyfile(withheld, path)
        if use is Use.MOVE:
            self.written.discard(path)
        if use in (Use.READ, Use.CHANGE, Use.MOVE) or not self._is_output(path):
            return
        self.written.add(path)
        self._appended |= {path} if use is Use.APPEND else set()
        self._newly_opened |= {path} if use is not Use.REPLACE else set()
        if path in self._first_use:
            return
        self._first_use[path] = use
        if use is Use.APPEND:
            self._first_sizes.setdefault(path, _size_of(path))
            if self.is_behind and os.path.isfile(path):
                self._repeats[path] = _size_of(path), Counter(Path(path).read_bytes().splitlines(keepends=True))
        elif self.is_behind and os.path.isfile(path) and path not in self._copies:
            shutil.copy(path, self._store / (name := uuid.uuid4().hex))
            self._copies[path] = name
        else:
            return
        self._write_index()

    def _is_output(self, path: str) -> bool:
        """The hidden files in the home folder are libraries' caches, settings and credentials."""
        is_hidden = path.startswith(self._hidden) and not is_within(path, self._project)
        return not (is_hidden or any(is_within(path, each) for each in self._skipped))

    def _write_index(self) -> None:
        index = {"copies": self._copies, "first_sizes": self._first_sizes}
        replace_file(self._store / "index.json", json.dumps(index).encode())

    def place_for(self, path: str) -> Path | None:
        """Where a model is to save instead, if it would replace a good file."""
        if self.is_behind and path not in self._first_use and os.path.isfile(path):
            return self._withheld.setdefault(path, self._store / f"{uuid.uuid4().hex}.withheld")
        return None

    def _open_files(self) -> dict[str, list[IO]]:
        """Those that the program has opened for writing, each flushed."""
        opened, self._newly_opened = self._newly_opened, set()
        if opened and _may_be_open(opened):  # the search takes a tenth of a second
            kinds = {io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom}
            self._handles.update(each for each in gc.get_objects() if type(each) in kinds)
        found: dict[str, list[IO]] = {}
        for handle in list(self._handles):
            with suppress(AttributeError, TypeError, ValueError):  # it has no name, or is closed
                if (path := os.path.abspath(handle.name)) in self._first_use and handle.writable():
                    handle.flush()
                    found.setdefault(path, []).append(handle)
        return found

    def save(self, texts: Mapping[str, str]) -> SavedOutputs:
        """:param texts: those of the program, by their places."""
        logs = self._open_files().keys() | self._appended
        self._drop_repeats()
        shared = {path for path in logs if self._first_use[path] is Use.APPEND} | self._first_sizes.keys()
        written = sorted(filter(os.path.isfile, self.written | logs))
        starts = {place: os.path.abspath(text) for place, text in texts.items() if text and "\0" not in text}
        return {
            "own_logs": {path: _size_of(path) for path in logs - shared},
            "shared_logs": {path: _size_of(path) for path in shared},
            "written": written,
            "places": {place: start for place, start in starts.items() if any(x.startswith(start) for x in written)},
        }

    def restore(self, saved: SavedOutputs, texts: Mapping[str, str], left: Collection[str], is_last: bool) -> None:
        """Give the program the files that it had at a save.

        :param left: the files that are seen to in another way.
        :param is_last: whether the launch has thereby caught up.
        """
        with unheard():
            handles = self._open_files()
            sources = {path: self._store / name for path, name in self._copies.items() if is_last}
            sources |= {path: self._store / self._copies[path] for path in self._copies.keys() & saved["own_logs"]}
            sizes = dict(saved["own_logs"])
            for old, new in _renamed(saved, texts).items():
                sources[new] = Path(old)
                sizes |= {new: sizes[old]} if old in sizes else {}
                self.written.add(new)
            for path, source in sources.items():
                if path not in left and source.is_file():
                    _fill(path, source, sizes.get(path), handles.get(path, []))
            if is_last:
                self.written |= set(saved["written"]) - _renamed(saved, texts).keys()
                self._catch_up({**self._first_sizes, **saved["shared_logs"]}, left)

    def _catch_up(self, shared_sizes: dict[str, int], left: Collection[str]) -> None:
        self._repeats = {path: each for path, each in self._repeats.items() if path not in left}
        self._drop_repeats()
        self._repeats = {}
        for path, size in shared_sizes.items():  # the steps that the kill has lost will append these lines again
            if path not in left and _size_of(path) > size:
                self._repeats[path] = _size_of(path), Counter(Path(path).read_bytes()[size:].splitlines(keepends=True))
        for path in self.wrong - self._copies.keys():
            remove(Path(path))
        self.is_behind, self._copies, self._withheld, self.wrong = False, {}, {}, set()
        self._write_index()
        for copy in self._store.iterdir():
            remove(copy) if copy.name != "index.json" else None

    def _drop_repeats(self) -> None:
        """Other programs may share the log, so only a line that it already has is ever taken out."""
        for path, (start, expected) in self._repeats.items():
            if expected.total() and _size_of(path) > start:
                with unheard(), open(path, "r+b") as file:
                    kept, file_end = [], file.seek(0, os.SEEK_END)
                    file.seek(start)
                    for line in file.readlines():
                        expected.subtract([line]) if expected[line] else kept.append(line)
                    if start + sum(map(len, kept)) < file_end:
                        file.seek(start)
                        file.writelines(kept)
                        file.truncate()
                self._repeats[path] = start + sum(map(len, kept)), expected

    def close(self) -> None:
        """A launch that ends while it is behind leaves the files as it found them."""
        self._stop_listening()
        if self.is_behind:
            self.restore({"own_logs": {}, "shared_logs": {}, "written": [], "places": {}}, {}, (), is_last=True)
        else:
            self._open_files()
            self._drop_repeats()


def _may_be_open(paths: Collection[str]) -> bool:
    return os.name == "nt" or any(map(is_open_for_writing, paths))


def _size_of(path: str) -> int:
    return os.path.getsize(path) if os.path.isfile(path) else 0


def _renamed(saved: SavedOutputs, texts: Mapping[str, str]) -> dict[str, str]:
    """The new name of each file whose folder this launch names otherwise, as after the time."""
    starts = sorted(saved["places"].items(), key=lambda each: len(each[1]))  # so the longest counts
    return {
        path: new + path.removeprefix(old)
        for place, old in starts
        if place in texts and (new := os.path.abspath(texts[place])) != old
        for path in saved["written"]
        if path.startswith(old)
    }


def _fill(path: str, source: Path, size: int | None, handles: list[IO]) -> None:
    """In place, since the program may have it open."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    shutil.copyfile(source, path)
    if size is not None and size < _size_of(path):
        os.truncate(path, size)
    for handle in handles:
        handle.seek(0, os.SEEK_END)
