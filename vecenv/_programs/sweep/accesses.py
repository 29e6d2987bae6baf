"""Which of the project's files each run reads, and what it writes outside its own folder."""

import functools
import hashlib
import importlib.util
import os
import sqlite3
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from vecenv._files.file_events import Use, announce, is_within, listen, without_file_events
from vecenv._files.rows import append_row, read_rows
from vecenv._programs.sweep.project import WORK
from vecenv._programs.sweep.records import ACCESSES, Assignment

_READ, _WRITE = "read", "write"
# A larger file is known by its size and its time.
_MAX_HASHED_BYTES = 2**26
_CACHE_VARIABLES = "XDG_CACHE_HOME LOCALAPPDATA MPLCONFIGDIR NUMBA_CACHE_DIR VECENV_CACHE_DIR TORCH_HOME HF_HOME"


def _digest_of(path: str) -> str | None:
    if not os.path.isfile(path):
        return None
    return _digest(path, (status := os.stat(path)).st_size, status.st_mtime_ns)


@functools.cache
def _digest(path: str, size: int, time: int) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest() if size <= _MAX_HASHED_BYTES else f"{size} at {time}"


class Recorder:
    """Serves one process of a run, and its forks."""

    def __init__(self, run: Assignment) -> None:
        self._run, self._work, self._seen = run, os.path.join(run.folder, WORK), set[tuple[str, bool]]()
        self._log = Path(run.folder, ACCESSES)
        caches = [os.environ.get(name) for name in _CACHE_VARIABLES.split()]
        caches += ["~/.cache", "~/.matplotlib", "~/.config/matplotlib", "~/Library/Caches", "/dev", "/proc"]
        self._caches = [os.path.realpath(os.path.expanduser(each)) for each in caches if each]
        self._caches = [each for each in self._caches if not is_within(run.project, each)]
        self._libraries = [os.path.realpath(each) for each in (sys.prefix, sys.base_prefix)]
        self._libraries = [each for each in self._libraries if not is_within(run.project, each)]

    def start(self) -> None:
        listen(self._notice)
        connect = sqlite3.connect

        @functools.wraps(connect)
        def connect_to_read_only(database: Any, *args: Any, **kwargs: Any) -> sqlite3.Connection:
            if not (os.path.isfile(database) and self._is_the_projects(os.path.realpath(database))):
                return connect(database, *args, **kwargs)
            announce(database, Use.READ)
            with without_file_events():
                (connection := connect(database, *args, **kwargs)).execute("PRAGMA query_only = ON")
            return connection

        sqlite3.connect = sqlite3.dbapi2.connect = connect_to_read_only  # type: ignore[assignment]

    def _is_the_projects(self, real: str) -> bool:
        run = self._run
        is_within_it = any(is_within(real, each) for each in (run.project, *run.linked))
        return is_within_it and not any(is_within(real, each) for each in (run.folder, *run.shared, *self._caches))

    def _notice(self, path: str, use: Use) -> None:
        reads, run = use is Use.READ, self._run
        if (path, reads) in self._seen or any(is_within(path, each) for each in self._libraries):
            return
        if "__pycache__" in path or (sys.pycache_prefix and is_within(path, os.path.abspath(sys.pycache_prefix))):
            if not reads:
                return
            path = importlib.util.source_from_cache(path)  # which Python then need not open
        real = os.path.realpath(path)
        if use in (Use.DELETE, Use.MOVE, Use.REPLACE):  # these do not follow a link
            real = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
        if reads:
            self._note_reading(path, real)
        elif not any(is_within(real, each) for each in (run.folder, *self._caches)):
            if self._is_the_projects(real):
                raise RuntimeError(
                    f"A run of a sweep may not write or delete {path}, which is the project's own. Name it from the "
                    "current folder, so that each run writes its own copy, or pass its folder to --share."
                )
            append_row(self._log, _WRITE, real, None)
        self._seen.add((path, reads))

    def _note_reading(self, path: str, real: str) -> None:
        run = self._run
        if is_within(path, self._work):
            name = os.path.relpath(path, self._work)
        elif is_within(real, run.project) and not is_within(real, os.path.dirname(os.path.dirname(run.folder))):
            name = os.path.relpath(real, run.project)
        else:
            return
        original = os.path.join(run.project, name)
        is_as_copied = os.path.isfile(original) and abs(os.path.getmtime(original) - os.path.getmtime(real)) < 2
        if is_as_copied and (real, False) not in self._seen and (digest := _digest_of(original)) == _digest_of(real):
            append_row(self._log, _READ, name, digest)


def _rows_of(run: Path, kind: str) -> set[tuple[str, str | None]]:
    """The names of the files, each with its digest."""
    return {(name, digest) for use, name, digest in read_rows(run / ACCESSES) if use == kind}


def check_unchanged(project: Path, runs: Sequence[Path]) -> None:
    """Raise if a file that one of the runs has read is no longer the same."""
    rows = {row for run in runs for row in _rows_of(run, _READ)}
    written = {name for run in runs for name, _ in _rows_of(run, _WRITE)}
    changed = {name for name, digest in rows if _digest_of(str(project / name)) != digest}
    if names := sorted(name for name in changed if os.path.realpath(project / name) not in written):
        raise ValueError(
            f"{', '.join(names[:5])} changed after a run of this sweep had read it, so its runs would not be of one "
            "program. Change that back, or use another --out."
        )


def shared_writes(runs: Iterable[Path]) -> dict[str, list[Path]]:
    """The files that several runs have written. One that is gone was temporary."""
    writers = defaultdict(list)
    for run in runs:
        for name in dict(_rows_of(run, _WRITE)):
            writers[name].append(run)
    return {name: found for name, found in writers.items() if len(found) > 1 and os.path.isfile(name)}
