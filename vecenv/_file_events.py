"""Tells listeners of each file that this process is about to read or write, by Python's audit events."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import Enum, auto


class Use(Enum):
    READ = auto()
    #: `open` with "w" or "x", and with "a"; and the target of a rename.
    EMPTY = auto()
    APPEND = auto()
    REPLACE = auto()
    #: Any other way to write, such as "r+", `os.open` or a database.
    CHANGE = auto()
    #: The source of a rename.
    MOVE = auto()


#: It gets an absolute path.
Listener = Callable[[str, Use], None]
_listeners: list[Listener] = []
_thread = threading.local()
_EVENTS = frozenset(["open", "os.rename", "sqlite3.connect"])
_is_hooked = False


def listen(listener: Listener) -> Callable[[], None]:
    """Return what ends that. A forked process has no listeners."""
    global _is_hooked
    if not _is_hooked:  # Python cannot take a hook back
        _is_hooked = True
        sys.addaudithook(_hear)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=_listeners.clear)
    _listeners.append(listener)
    return lambda: _listeners.remove(listener) if listener in _listeners else None


@contextmanager
def unheard() -> Iterator[None]:
    """For vecenv's own work on files, in this thread."""
    before, _thread.is_unheard = getattr(_thread, "is_unheard", False), True
    try:
        yield
    finally:
        _thread.is_unheard = before


def _hear(event: str, arguments: tuple) -> None:
    if event not in _EVENTS or not _listeners or getattr(_thread, "is_unheard", False):
        return
    if event == "open":
        uses = [(arguments[0], _use_of(*arguments[1:]))]
    else:
        uses = [*zip(arguments, (Use.MOVE, Use.REPLACE) if event == "os.rename" else (Use.CHANGE,))]
    with unheard():
        for name, use in uses:
            for listener in _listeners if isinstance(name, str | bytes | os.PathLike) else ():
                with suppress(OSError, ValueError):  # the program's own call says what is wrong with the name
                    listener(os.path.abspath(os.fsdecode(name)), use)


def _use_of(mode: str | None, flags: int) -> Use:
    if not flags & (os.O_WRONLY | os.O_RDWR):
        return Use.READ
    if mode and flags & os.O_CREAT:
        return Use.APPEND if flags & os.O_APPEND else Use.EMPTY
    return Use.CHANGE


def is_within(path: str, folder: str | os.PathLike[str]) -> bool:
    """Both are absolute."""
    return (path + os.sep).startswith(os.path.join(folder, ""))
