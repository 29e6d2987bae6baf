"""The processes that a crashed worker's environments had started, such as their simulators. Linux only.

The template adopts them, so they are its own children to end. Elsewhere these functions do nothing.
"""

import ctypes
import os
import signal
import sys
from collections.abc import Container
from contextlib import suppress
from pathlib import Path

from vecenv._platform import LINUX

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
# Linux ignores RLIMIT_LOCKS, and every descendant inherits it through fork and exec. So it can say whose they are.
_MARK_LIMIT, _MARK_BASE = 10, 2**30


def adopt_orphans() -> None:
    """In the template: become the parent of any descendant that loses its own."""
    if sys.platform == "linux" and LINUX:
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def signal_at_parents_death(number: int) -> None:
    if sys.platform == "linux" and LINUX:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(number))


def mark_worker() -> None:
    """In a new worker: mark all that it will start, and have it close if the template dies."""
    if sys.platform == "linux" and LINUX:
        import resource

        signal_at_parents_death(signal.SIGUSR2)
        with suppress(OSError, ValueError):
            resource.setrlimit(_MARK_LIMIT, (_MARK_BASE + os.getpid(), resource.getrlimit(_MARK_LIMIT)[1]))


def orphans_of(workers: Container[int]) -> list[int]:
    """In the template: its children that descend from one of `workers`, which have ended."""
    found = []
    if sys.platform == "linux" and LINUX:
        import resource

        with suppress(OSError):
            for pid in map(int, Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()):
                with suppress(OSError):
                    if resource.prlimit(pid, _MARK_LIMIT)[0] - _MARK_BASE in workers:
                        found.append(pid)
    return found
