"""Numbered messages over a socket pair.

The socket is signal and message in one. Unlike a semaphore it exists on every platform, tells of the other
side's death, and can be waited on together with others; its system calls order the shared memory.
"""

import os
import select
import socket
import struct
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

_HEADER = struct.Struct("<HIQ")  # a mark, the message's number, its length
_HEADER_SIZE = _HEADER.size
_MARK = 0x7665
_CHUNK = 1 << 16
_yield_core = getattr(os, "sched_yield", lambda: None)


def _poller(sockets: Sequence[socket.socket]) -> Callable[[float | None], list[tuple[int, int]]]:
    """Return a function from milliseconds to the readable descriptors, as `poll` gives them."""
    if not hasattr(select, "poll"):
        return lambda ms: [(s.fileno(), 1) for s in select.select(sockets, [], [], ms and ms / 1000)[0]]
    poll = select.poll()
    for sock in sockets:
        poll.register(sock, select.POLLIN)
    return poll.poll


class Channel:
    """One end. Every method raises `EOFError` or `OSError` once the other end is gone."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        if sock.family in (socket.AF_INET, socket.AF_INET6):  # on Windows, a pair is TCP on loopback
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = sock
        self.poll = _poller([sock])
        self._inbox = bytearray()
        self._outbox = memoryview(b"")

    @property
    def sending(self) -> bool:
        """Whether part of a message has yet to go out."""
        return bool(self._outbox)

    @property
    def has_unread(self) -> bool:
        """Whether something has left the socket that `receive` has yet to return."""
        return bool(self._inbox)

    def send(self, number: int, payload: bytes) -> None:
        """Send without blocking. What does not fit goes out during `receive`."""
        message = _HEADER.pack(_MARK, number, len(payload)) + payload
        if self._outbox:
            self._outbox = memoryview(bytes(self._outbox) + message)
            return
        try:
            sent = self.socket.send(message)
        except BlockingIOError:
            sent = 0
        if sent < len(message):
            self._outbox = memoryview(message)[sent:]

    def send_all(self, number: int, payload: bytes) -> None:
        """Send, and wait until all of it has gone out."""
        self.send(number, payload)
        while self._outbox:
            self._flush(None)

    def receive(self, seconds: float | None, spin: float = 0.0, polite: bool = True) -> tuple[int, bytes] | None:
        """Return the next message, or None after `seconds` of silence.

        :param spin: poll for this long before sleeping, since waking a sleeping core costs tens of µs.
        :param polite: offer the core to others meanwhile, one of which may be the process that is waited for.
        """
        poll = self.poll
        while True:
            if self._inbox and (message := self._unqueue()):
                return message
            if self._outbox:
                if not self._flush(seconds):
                    return None
                continue
            if spin:
                end = time.perf_counter() + spin
                while not (readable := poll(0)) and time.perf_counter() < end:
                    if polite:
                        _yield_core()
            if not (spin and readable) and not poll(seconds and seconds * 1000):
                return None
            data = self._read()
            if not self._inbox and len(data) >= _HEADER_SIZE:
                mark, number, length = _HEADER.unpack_from(data)
                if length == len(data) - _HEADER_SIZE and mark == _MARK:
                    return number, data[_HEADER_SIZE:]
            self._inbox += data

    def read_text(self, seconds: float) -> str:
        """Return whatever raw text arrives within `seconds`, up to its first pause."""
        data = b""
        with suppress(EOFError, OSError):
            while self.poll(50 if data else seconds * 1000):
                data += self._read()
        return data.decode(errors="replace")

    def close(self) -> None:
        """Hang up, even if a forked process holds a copy of this end."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()

    def _read(self) -> bytes:
        if data := self.socket.recv(_CHUNK):
            return data
        raise EOFError

    def _unqueue(self) -> tuple[int, bytes] | None:
        if len(self._inbox) < _HEADER_SIZE:
            return None
        mark, number, length = _HEADER.unpack_from(self._inbox)
        if mark != _MARK:
            raise EOFError("an interrupt tore a message")
        end = _HEADER_SIZE + length
        if len(self._inbox) < end:
            return None
        payload = bytes(self._inbox[_HEADER_SIZE:end])
        del self._inbox[:end]
        return number, payload

    def _flush(self, seconds: float | None) -> bool:
        """Send more of the outbox. Read meanwhile, or two long messages could block each other."""
        end = None if seconds is None else time.monotonic() + seconds
        while True:
            with suppress(BlockingIOError):
                self._outbox = self._outbox[self.socket.send(self._outbox) :]
                return True
            if self.poll(0):
                self._inbox += self._read()
            elif end is not None and time.monotonic() >= end:
                return False
            else:
                time.sleep(1e-4)


def wait_for_any(channels: Sequence[Channel], seconds: float) -> None:
    """Sleep until one of `channels` may have a message, or for `seconds`."""
    if any(channel.sending for channel in channels):
        seconds = min(seconds, 1e-3)
    _poller([channel.socket for channel in channels])(seconds * 1000)
