"""Measures what a worker adds to a step on this machine as it is now, by a rehearsal with a forked process."""

import os
import socket
import statistics
import time
from typing import NamedTuple

from vecenv._engine.children import fork_quietly, forked_process
from vecenv._engine.process.load import Load
from vecenv._engine.process.pinning import current_core

_BUDGET_SECONDS = 0.12
# The caller works alone for this long between steps, as it would on a policy, so that the worker falls asleep.
_PAUSE_SECONDS = 200e-6


class WorkerCost(NamedTuple):
    #: The mean of what a step takes beyond its computing: waking, answering, and waiting for a core.
    seconds: float
    #: How many cores other programs were using meanwhile.
    cores_taken: float


def _compute(seconds: float) -> None:
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


def measure_worker(shard_seconds: float) -> WorkerCost:
    """Linux only. Both sides compute for about `shard_seconds` in each step."""
    work = min(shard_seconds, 2e-3)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        if (pid := fork_quietly()) == 0:
            try:
                ours.close()
                while theirs.recv(1):
                    _compute(work)
                    theirs.send(b".")
            finally:
                os._exit(0)
        process = forked_process(pid)
        try:
            theirs.close()
            os.sched_setaffinity(pid, os.sched_getaffinity(0) - {current_core()} or os.sched_getaffinity(0))
            times: list[float] = []
            load, end = Load([pid]), time.monotonic() + _BUDGET_SECONDS
            while len(times) < 3 or time.monotonic() < end:
                _compute(_PAUSE_SECONDS)
                start = time.perf_counter()
                ours.send(b".")
                _compute(work)
                ours.recv(1)
                times.append(time.perf_counter() - start - work)
            return WorkerCost(statistics.fmean(times[1:]), load.read([pid]))
        finally:
            process.kill()
            process.join()
