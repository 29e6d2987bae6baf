"""Open log files, which a script empties each time that it starts."""

import csv
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TextIO

#: Each log's content, or None if its file is gone, and each clock's seconds so far. For a file that is appended to,
#: which other runs may share, it is the size of the run's own copy of its rows.
Logs = dict[str, bytes | float | int | None]


class SharedLog:
    """A Monitor's file that is appended to. The run keeps a copy of each row, by which it knows those of lost steps."""

    def __init__(self, results_writer: Any, copy: Path) -> None:
        self._results_writer, self._file, self._copy = results_writer, results_writer.file_handler, copy

    def follow(self) -> None:
        self._copy.parent.mkdir(exist_ok=True)
        self._results_writer.logger.writer = csv.writer(self)

    def write(self, row: str) -> None:
        with self._copy.open("ab") as copy:
            copy.write(row.encode(self._file.encoding))
        self._file.write(row)

    def size(self) -> int:
        return self._copy.stat().st_size if self._copy.exists() else 0

    def drop_rows_after(self, size: int) -> None:
        if self.size() > size and not self._file.closed and (content := _read(self._file)) is not None:
            for row in self._copy.read_bytes()[size:].splitlines(keepends=True):
                before, found, after = (b"\n" + content).rpartition(b"\n" + row)
                content = (before + b"\n" + after)[1:] if found else content
            _replace(self._file, content)
            os.truncate(self._copy, size)


def monitor_parts(name: str, members: Iterable[Any], copies: Path | None = None) -> dict[str, Any]:
    """Return the files and the owners of the clocks of those `members` that are SB3's `Monitor` or `VecMonitor`.

    :param copies: how the names of the copies of their shared logs begin.
    """
    parts = {}
    for number, monitor in enumerate(each for each in members if {"results_writer", "t_start"} <= vars(each).keys()):
        parts[f"{name} clock {number}"] = monitor
        if hasattr(monitor.results_writer, "file_handler"):
            parts[f"{name} file {number}"] = file = monitor.results_writer.file_handler
            if copies and "a" in file.mode:
                parts[f"{name} file {number}"] = SharedLog(monitor.results_writer, Path(f"{copies}.{number}.csv"))
    return parts


def follow(parts: dict[str, Any]) -> None:
    for part in parts.values():
        if isinstance(part, SharedLog):
            part.follow()


def read(parts: dict[str, Any]) -> Logs:
    return {
        name: time.time() - part.t_start
        if " clock " in name
        else part.size()
        if type(part) is SharedLog
        else _read(part)
        for name, part in parts.items()
    }


def restore(parts: dict[str, Any], logs: Logs, goes_on: bool = True) -> None:
    """:param goes_on: False only mends the files that the script has emptied."""
    for name, part in parts.items():
        if isinstance(saved := logs.get(name), float):
            part.t_start = time.time() - saved
        elif isinstance(part, SharedLog):
            if goes_on and isinstance(saved, int):
                part.drop_rows_after(saved)
        elif isinstance(saved, bytes) and not part.closed and "a" not in part.mode:
            _replace(part, saved)


def _read(file: TextIO) -> bytes | None:
    if not file.closed:
        file.flush()
    try:
        with open(file.name, "rb") as copy:
            content = copy.read()
    except FileNotFoundError:
        return None
    if b"\0" in content and not file.closed:  # a second start of the script cut the file short beneath this writer
        _replace(file, content := content.replace(b"\0", b""))
    return content


def _replace(file: TextIO, content: bytes) -> None:
    file.seek(0)
    file.truncate()
    file.buffer.write(content)
    file.flush()
