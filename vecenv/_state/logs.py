"""Open log files, which a script empties each time that it starts."""

import time
from collections.abc import Iterable
from typing import Any, TextIO

#: Each log's content, or None if its file is gone, and each clock's seconds so far.
Logs = dict[str, bytes | float | None]


def monitor_parts(name: str, members: Iterable[Any]) -> dict[str, Any]:
    """Return the files and the owners of the clocks of those `members` that are SB3's `Monitor` or `VecMonitor`."""
    parts = {}
    for number, monitor in enumerate(each for each in members if {"results_writer", "t_start"} <= vars(each).keys()):
        parts[f"{name} clock {number}"] = monitor
        if hasattr(monitor.results_writer, "file_handler"):
            parts[f"{name} file {number}"] = monitor.results_writer.file_handler
    return parts


def read(parts: dict[str, Any]) -> Logs:
    return {name: time.time() - part.t_start if " clock " in name else _read(part) for name, part in parts.items()}


def restore(parts: dict[str, Any], logs: Logs) -> None:
    for name, part in parts.items():
        if isinstance(saved := logs.get(name), float):
            part.t_start = time.time() - saved
        elif saved is not None and not part.closed:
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
