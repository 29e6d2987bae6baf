"""Times an environment's step without touching the environment.

A forked copy of the process does the stepping, cut off from files, sockets, shared memory and other
processes. An environment that needs any of those fails there, and counts as unmeasured.
"""

import ctypes
import faulthandler
import mmap
import os
import pickle
import socket
import statistics
import struct
import sys
import time
from typing import Any, NamedTuple

import gymnasium as gym

from vecenv._engine.launchers import fork_quietly, forked_process

_BUDGET_SECONDS = 0.05
_DEADLINE_SECONDS = 2.0
_RESULT = struct.Struct("ddd")
_OUTSIDE = ("os.", "shutil.", "socket.", "subprocess.", "signal.", "fcntl.", "resource.", "sqlite3.", "tempfile.")
_HARMLESS = ("os.listdir", "os.scandir")


class StepCost(NamedTuple):
    """The typical time of one step, and the share of the time that went on computing rather than waiting."""

    seconds: float
    computing: float
    #: What it takes to pickle one info and load it again.
    info_seconds: float = 0.0


def rehearse(env: gym.Env) -> StepCost | None:
    """Return what a step of `env` costs, or None if that cannot be found out safely."""
    if sys.platform != "linux" or env.render_mode == "human":
        return None
    ours, theirs = socket.socketpair()
    with ours, theirs:
        if (pid := fork_quietly()) == 0:
            try:
                _cut_off(theirs.fileno())
                os.write(theirs.fileno(), _RESULT.pack(*_time_steps(env)))
            finally:
                os._exit(0)
        process = forked_process(pid)
        try:
            theirs.close()
            ours.settimeout(_DEADLINE_SECONDS)
            return StepCost(*_RESULT.unpack(ours.recv(_RESULT.size)))
        except (TimeoutError, struct.error):
            return None
        finally:
            process.kill()
            process.join()


def _cut_off(keep: int) -> None:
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
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))

    def stop_at_the_outside(event: str, _: Any) -> None:
        if event.startswith(_OUTSIDE) and event not in _HARMLESS:
            os._exit(0)

    sys.addaudithook(stop_at_the_outside)


def _time_steps(env: gym.Env) -> StepCost:
    import resource

    env.reset(seed=0)
    times: list[float] = []
    info_times: list[float] = []
    start, computed = time.perf_counter(), time.process_time()
    sleeps = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
    while len(times) < 3 or (len(times) < 200 and time.perf_counter() - start < _BUDGET_SECONDS):
        action = env.action_space.sample()
        before = time.perf_counter()
        _, _, terminated, truncated, info = env.step(action)
        times.append(time.perf_counter() - before)
        before = time.perf_counter()
        if info:
            pickle.loads(pickle.dumps(info))
        info_times.append(time.perf_counter() - before)
        if terminated or truncated:
            env.reset()
    # If it never slept, any time off the core was other programs' doing.
    slept = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw > sleeps
    computing = (time.process_time() - computed) / (time.perf_counter() - start) if slept else 1.0
    return StepCost(statistics.median(times), computing, statistics.median(info_times))
