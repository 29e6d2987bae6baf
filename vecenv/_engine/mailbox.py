"""A way round the socket for the commonest message: "take the same kind of step again", and its reply.

It is three POSIX semaphores and a slot in the shared memory. They have no names, so there is nothing to clean
up, and they need no system call while both sides are awake. They also order the memory, which Arm does not.
A worker that has a mailbox sleeps on its bell, so the caller rings that for messages on the socket too.
"""

import ctypes
import mmap
import os
import sys
import time

#: Whether this platform has unnamed semaphores, and can wait on one by a clock that is never set back.
AVAILABLE = sys.platform == "linux" and hasattr(ctypes.CDLL(None), "sem_clockwait")
if AVAILABLE:
    _libc = ctypes.CDLL(None)
    _post, _try, _wait, _wait_until = _libc.sem_post, _libc.sem_trywait, _libc.sem_wait, _libc.sem_clockwait

# What the caller writes and what the worker writes lie in different cache lines.
_BELL, _STEP, _DONE, _NUMBER, _LENGTH, _SLOT = 0, 32, 128, 64, 160, 192
_SLOT_BYTES_PER_ENV = 4096
_TOO_LONG = -1


def mailbox_size(n_envs: int) -> int:
    """The bytes for the mailbox of a worker with that many environments."""
    return _SLOT_BYTES_PER_ENV * n_envs if AVAILABLE else 0


class Mailbox:
    """Either side's view of the mailbox at `offset`."""

    def __init__(self, memory: mmap.mmap, offset: int, n_envs: int) -> None:
        view = memoryview(memory)[offset : offset + mailbox_size(n_envs)]
        self._bell, self._step, self._done = (
            ctypes.byref(ctypes.c_char.from_buffer(view, place)) for place in (_BELL, _STEP, _DONE)
        )
        self._number, self._length = (view[place : place + 8].cast("q") for place in (_NUMBER, _LENGTH))
        self._slot = view[_SLOT:]
        self._deadline = (ctypes.c_long * 2)()

    # The caller's side.

    def clear(self) -> None:
        """Set it up for a process that has not yet seen it."""
        for semaphore in (self._bell, self._step, self._done):
            _libc.sem_init(semaphore, 1, 0)

    def ring(self) -> None:
        """Have the worker look for work. Ringing once too often does no harm."""
        _post(self._bell)

    def request_step(self, number: int) -> None:
        """Ask for a step. The worker must have answered everything earlier."""
        self._number[0] = number
        _post(self._step)
        _post(self._bell)

    def wait_for_reply(self, seconds: float, spin: float = 0.0, polite: bool = True) -> bool:
        """Wait up to `seconds`, and return whether the step is done. That is true once for each step."""
        if not _try(self._done) or (spin and _spin(self._done, spin, polite)):
            return True
        if not seconds:
            return False
        self._deadline[0], self._deadline[1] = divmod(time.monotonic_ns() + int(seconds * 1e9), 10**9)
        return not _wait_until(self._done, time.CLOCK_MONOTONIC, self._deadline)

    def reply(self) -> bytes | None:
        """The finished step's reply, or None if it is too long and comes over the socket."""
        length = self._length[0]
        return None if length == _TOO_LONG else self._slot[:length].tobytes()

    # The worker's side.

    def wait_for_ring(self, spin: float) -> None:
        """Sleep until the bell rings or a signal arrives."""
        if not (spin and _spin(self._bell, spin, True)):
            _wait(self._bell)

    def take_step(self) -> int | None:
        """Return the number of the step that was asked for, if one was."""
        return None if _try(self._step) else self._number[0]

    def answer(self, reply: bytes) -> bool:
        """Report the step as done, and return whether its reply fitted."""
        if fits := len(reply) <= len(self._slot):
            self._slot[: len(reply)] = reply
        self._length[0] = len(reply) if fits else _TOO_LONG
        _post(self._done)
        return fits


def _spin(semaphore: object, seconds: float, polite: bool) -> bool:
    end = time.perf_counter() + seconds
    while _try(semaphore):
        if time.perf_counter() > end:
            return False
        if polite:
            os.sched_yield()
    return True
