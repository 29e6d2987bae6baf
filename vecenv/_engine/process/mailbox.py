"""Passes a message through shared memory, without a system call, to a process that is spinning for it.

The receiver opens its mailbox while it spins, and shuts it before it sleeps on the socket. A sender that finds it
shut uses the socket. A semaphore holds the one token that says "open", so either the sender or the receiver gets it,
and no message is left where nobody looks. Semaphores also order the memory, which Arm does not do by itself.

The caller uses the mailbox only when all its earlier messages are answered, and a worker only for the reply to such a
message. So nothing in a mailbox is ever younger than what waits in the socket.
"""

import ctypes
import mmap
import os
import struct
import time
from collections.abc import Callable

from vecenv._platform import LINUX

if LINUX:
    _libc = ctypes.PyDLL(None)
    _post, _fails_to_take = _libc.sem_post, _libc.sem_trywait

#: The room that a worker's two mailboxes get for each of its environments.
BYTES_PER_ENV = 4096
_REQUEST_BYTES = 1024
# Where a mailbox has its two semaphores, its message's number and length, and the message.
_OPEN, _FULL, _HEADER, _PAYLOAD = 0, 32, 64, 72
_NUMBER_AND_LENGTH = struct.Struct("II")


class Mailbox:
    """Either side's view of one, which holds one message."""

    def __init__(self, memory: memoryview) -> None:
        self._open, self._full = (ctypes.byref(ctypes.c_char.from_buffer(memory, place)) for place in (_OPEN, _FULL))
        self._memory, self._payload = memory, memory[_PAYLOAD:]
        #: For the receiver: whether a message may come this way, so that it must not sleep on the socket for long.
        self.is_open = False

    def clear(self) -> None:
        """Set it up, before the other process sees it."""
        for semaphore in (self._open, self._full):
            _libc.sem_init(semaphore, 1, 0)

    def put(self, number: int, payload: bytes) -> bool:
        """Return False, having sent nothing, if the mailbox is shut or too small."""
        if len(payload) > len(self._payload) or _fails_to_take(self._open):
            return False
        _NUMBER_AND_LENGTH.pack_into(self._memory, _HEADER, number, len(payload))
        self._payload[: len(payload)] = payload
        _post(self._full)
        return True

    def open(self) -> None:
        if not self.is_open:
            self.is_open = True
            _post(self._open)

    def wait(self, poll_socket: Callable[[float], object], spin: float, polite: bool) -> tuple[int, bytes] | None:
        """Return the message, or shut the mailbox after `spin` seconds or once the socket is readable.

        It stays open if the sender is still writing a millisecond later.
        """
        end = time.perf_counter() + spin
        while _fails_to_take(self._full):
            if poll_socket(0):
                if not _fails_to_take(self._full):
                    break
                self.shut()
                return None
            if time.perf_counter() >= end:
                if _fails_to_take(self._open):
                    poll_socket(1)
                else:
                    self.is_open = False
                return None
            if polite:
                os.sched_yield()
        self.is_open = False
        number, length = _NUMBER_AND_LENGTH.unpack_from(self._memory, _HEADER)
        return number, self._payload[:length].tobytes()

    def shut(self) -> None:
        """For a receiver that knows that nothing is being put in."""
        _fails_to_take(self._open)
        self.is_open = False


def mailboxes(memory: mmap.mmap, place: slice) -> tuple[Mailbox, Mailbox]:
    """Return a worker's mailbox for requests, and that for its replies."""
    room = memoryview(memory)[place]
    return Mailbox(room[:_REQUEST_BYTES]), Mailbox(room[_REQUEST_BYTES:])
