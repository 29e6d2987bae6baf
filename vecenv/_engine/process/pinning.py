"""Keeps each shard on a core of its own, on Linux.

Between steps torch's threads spin, so the kernel sees no idle core and wakes a worker on the caller's. The
two then run in turn. So every worker is pinned away from the caller, wherever that currently is. If there
is a worker for every core, the last to be woken gets the caller's, as the caller then only waits.

A worker still shares its core with one of torch's threads, and now and then waits a whole tick (4 ms) for it.
Where Linux shares the cores out by session (its autogroups), a session of its own ends that.
"""

import ctypes
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from vecenv._platform import LINUX


def start_own_session() -> None:
    """In a worker that is pinned away from the caller. A run that was made nice stays where it is."""
    if os.nice(0) <= 0:
        with suppress(OSError):
            os.setsid()


@cache
def _core_reader() -> Callable[[], int]:
    return ctypes.CDLL(None).sched_getcpu


def current_core() -> int:
    return _core_reader()()


class Pinning:
    """The cores of `workers`, in their order; the last core is the caller's."""

    def __init__(self, workers: Sequence[Any], cores: list[int]) -> None:
        self._workers, self._cores = workers, cores
        self.apply_all()

    @classmethod
    def for_shards(cls, workers: Sequence[Any], n_shards: int) -> "Pinning | None":
        """Pin only with one shard for each core. Other runs on the machine then load every core alike."""
        if LINUX and n_shards == len(cores := os.sched_getaffinity(0)) > 1:
            return cls(workers, sorted(cores))
        return None

    def follow_caller(self) -> None:
        """If the caller has moved to a worker's core, swap the two."""
        cores, core = self._cores, current_core()
        if core != cores[-1] and core in cores:
            position = cores.index(core)
            cores[position], cores[-1] = cores[-1], core
            for worker in (self._workers[position], *self._workers[len(cores) - 1 :]):
                self.apply(worker)

    def is_apart(self, worker: object) -> bool:
        """Whether the worker's core is never the caller's."""
        return worker in self._workers[: len(self._cores) - 1]

    def apply(self, worker: Any) -> None:
        """Pin one worker's current process."""
        with suppress(OSError):
            os.sched_setaffinity(worker.process.pid, {self._cores[self._workers.index(worker)]})

    def apply_all(self) -> None:
        for worker in self._workers:
            self.apply(worker)

    def release(self, cores: set[int]) -> None:
        """Let the workers run on any of `cores`."""
        for worker in self._workers:
            with suppress(OSError):
                os.sched_setaffinity(worker.process.pid, cores)
