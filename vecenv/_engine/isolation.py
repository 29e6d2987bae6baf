"""Runs a function in a forked copy of this process, so that what it does in memory is thrown away. Linux only.

The copy is cut off from open files, sockets and shared memory, and ends when Python code reaches for a file or
another process. Native code can still delete or rename files, and signal processes.
"""

import ctypes
import faulthandler
import mmap
import os
import pickle
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from vecenv._engine.children import fork_quietly, forked_process

_POLL_SECONDS = 0.05
_OUTSIDE = ("os.", "shutil.", "socket.", "subprocess.", "signal.", "fcntl.", "resource.", "sqlite3.", "tempfile.")
_HARMLESS = ("os.listdir", "os.scandir")
_T = TypeVar("_T")


def run_isolated(function: Callable[[], _T], seconds: int) -> _T | None:
    """Return the small result of `function()`, or None if it raised, needed the outside or took too long.

    :param seconds: how long it may compute, and how long it may sleep. Waiting for a core counts as neither, so a busy
        machine gives the result of an idle one.
    """
    ours, theirs = socket.socketpair()
    with ours, theirs:
        if (pid := fork_quietly()) == 0:
            try:
                _cut_off(theirs.fileno(), seconds)
                os.write(theirs.fileno(), pickle.dumps(function()))
            finally:
                os._exit(0)
        process = forked_process(pid)
        try:
            theirs.close()
            ours.settimeout(_POLL_SECONDS)
            asleep = 0.0
            while asleep < seconds:
                with suppress(TimeoutError):
                    return pickle.loads(ours.recv(4096))
                state = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0]
                asleep += _POLL_SECONDS * (state != b"R")
            return None
        except (EOFError, FileNotFoundError, ProcessLookupError):
            return None
        finally:
            process.kill()
            process.join()


def _cut_off(keep: int, seconds: int) -> None:
    import resource

    faulthandler.disable()
    with open("/proc/self/maps") as maps:
        shared = [line.split()[0].split("-") for line in maps if line.split()[1] == "rw-s"]
    protect = ctypes.CDLL(None).mprotect
    for start, stop in ((int(start, 16), int(stop, 16)) for start, stop in shared):
        protect(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.PROT_READ)
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor not in (keep, null):
            os.dup2(null, descriptor)
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))

    def stop_at_the_outside(event: str, _: object) -> None:
        if event.startswith(_OUTSIDE) and event not in _HARMLESS:
            os._exit(0)

    sys.addaudithook(stop_at_the_outside)
