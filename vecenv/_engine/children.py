"""The handle on a child process, and how one is forked."""

import os
import signal
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

#: How vecenv itself tells a worker to close.
CLOSE_NOW = getattr(signal, "SIGUSR2", signal.SIGTERM)
# Windows has neither of these. There they are only names for what the launcher does in their place.
KILL, SHOW_STACK = getattr(signal, "SIGKILL", -1), getattr(signal, "SIGUSR1", -2)
#: The exit code of a worker whose template died, taking the real one with it.
UNKNOWN_EXIT = 256


class Process:
    """A worker process, with the methods of `multiprocessing.Process` that scripts use on SB3's."""

    def __init__(self, pid: int, poll: Callable[[], int | None], send_signal: Callable[[int], Any]) -> None:
        self.pid = pid
        self._poll, self._send_signal = poll, send_signal
        self._exitcode: int | None = None

    @property
    def exitcode(self) -> int | None:
        if self._exitcode is None:
            self._exitcode = self._poll()
        return self._exitcode

    def is_alive(self) -> bool:
        return self.exitcode is None

    def send_signal(self, signum: int) -> None:
        if self.is_alive():
            self._send_signal(signum)

    def terminate(self) -> None:
        self.send_signal(CLOSE_NOW)

    def kill(self) -> None:
        self.send_signal(KILL)

    def show_stack(self) -> None:
        """Have the worker write its stack to its channel, as raw text."""
        self.send_signal(SHOW_STACK)

    def join(self, timeout: float | None = None) -> None:
        start = time.monotonic()
        while self.is_alive() and (timeout is None or time.monotonic() - start < timeout):
            time.sleep(min(0.05, 5e-4 + (time.monotonic() - start) / 10))


def flush_output() -> None:
    """Flush before a fork, which would repeat buffered text, and before `os._exit`, which would drop it."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()


def fork_quietly() -> int:
    """Fork, without repeating buffered output or Python's warning about the threads of torch."""
    flush_output()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()


def forked_process(pid: int) -> Process:
    """The handle on a child of `fork_quietly`."""

    def poll() -> int | None:
        try:
            done, status = os.waitpid(pid, os.WNOHANG)
        except ChildProcessError:
            return UNKNOWN_EXIT
        return os.waitstatus_to_exitcode(status) if done else None

    return Process(pid, poll, lambda signum: os.kill(pid, signum))
