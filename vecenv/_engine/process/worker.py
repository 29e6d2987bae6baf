"""The caller's handle on one worker process."""

import mmap
import pickle
import signal
import socket
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import takewhile

from gymnasium import Space

from vecenv._engine.children import UNKNOWN_EXIT, Process
from vecenv._engine.process.bootstrap import ProcessIdentity
from vecenv._engine.process.channel import Channel
from vecenv._engine.process.launchers import Launcher
from vecenv._engine.process.mailbox import BYTES_PER_ENV, Mailbox, mailboxes
from vecenv._engine.process.pinning import Pinning, start_own_session
from vecenv._engine.process.serve import MAY_SPIN, OUTLIVE_SIGTERM
from vecenv._engine.process.shared_memory import SharedMemory, attach
from vecenv._engine.protocol import Command, Reply
from vecenv._engine.step_buffer import StepBuffer
from vecenv._engine.wire import Attach, Load, decode_reply, encode_command
from vecenv._engine.worker import ENGINE_FOLDER, GRACE_SECONDS, Worker, WorkerLost

_HINTS = {
    "SIGKILL": ", which often means that the machine ran out of memory",
    "SIGSEGV": ", which means a crash in native code",
    "SIGABRT": ", which means a crash in native code",
}


@dataclass
class Pool:
    """What the worker processes of one vector environment have in common."""

    launcher: Launcher
    memory: SharedMemory
    close_seconds: float
    pinning: Pinning | None = None
    #: The memory that has the workers' mailboxes, and where they begin.
    mail: tuple[mmap.mmap, int] | None = None
    #: For how long a wait spins before it sleeps, and whether it offers the core to others meanwhile.
    spin: float = 0.0
    polite: bool = True
    #: `MAY_SPIN` and `OUTLIVE_SIGTERM`, which go with every message.
    flags: int = 0
    checked: float = 0.0
    last_reply: float = 0.0

    def check_sigterm(self) -> None:
        """See whether the caller has a handler for it."""
        handled = callable(signal.getsignal(signal.SIGTERM))
        self.flags, self.checked = self.flags & ~OUTLIVE_SIGTERM | OUTLIVE_SIGTERM * handled, time.monotonic()


class ProcessWorker(Worker):
    """One worker process, and its successors."""

    process: Process
    channel: Channel
    _space: Space
    _reply: bytes | None

    def __init__(self, indices: range, pool: Pool) -> None:
        super().__init__(indices)
        self._pool, self._identity = pool, ProcessIdentity(pool.launcher.inherited)
        self._start()

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                self.process = self._pool.launcher.start(theirs)
            except BaseException:
                ours.close()
                raise
        self.channel = Channel(ours)
        self._requests: Mailbox | None = None
        self._replies: Mailbox | None = None
        self._number = self._answered = 0
        self._gone, self._checked, self.starting = False, 0.0, True
        self.send_encoded(pickle.dumps(self._identity))  # has no reply
        launcher = self._pool.launcher
        settings, set_up = (launcher.state.settings, launcher.state.set_up) if launcher.state else (b"", tuple)
        self._send(Load(self.indices, launcher.pickled_env_fns(self.indices), settings, set_up))

    @property
    def unanswered(self) -> bool:
        """Whether the process may be inside an environment's code."""
        return self._answered != self._number

    @property
    def may_reply_by_mailbox(self) -> bool:
        return bool(self._replies and self._replies.is_open)

    def ready(self, seconds: float) -> bool:
        if self._reply is not None or self._gone:
            return True
        try:
            while message := self._receive(seconds):
                self._answered = message[0]
                if message[0] == self._number:
                    self._reply = message[1]
                    return True
                self.since, self.starting = time.monotonic(), False
        except (EOFError, OSError):
            self._gone = True
        else:
            now = time.monotonic()
            if now - max(self.since, self._checked) > 0.25:
                self._checked = now
                # A process that the environment started may keep the socket open after the worker's death.
                self._gone = not self.process.is_alive()
        return self._gone

    def _receive(self, seconds: float) -> tuple[int, bytes] | None:
        spin, polite, replies = seconds and self._pool.spin, self._pool.polite, self._replies
        if replies and replies.is_open:
            if (message := replies.wait(self.channel.poll, spin, polite)) or replies.is_open:
                return message
            spin = 0.0
        return self.channel.receive(seconds, spin, polite)

    def take(self, command: Command) -> Reply:
        data, self._reply = self._reply, None
        if data is None:
            self.process.join(0.5)
            raise _loss(self.process.exitcode)
        self._pool.last_reply = time.monotonic()
        return decode_reply(data, command, self.buffer)

    def attach(self, space: Space, buffer: StepBuffer) -> None:
        self._space, self.buffer = space, buffer
        handle, pinning = self._pool.memory.handle, self._pool.pinning
        prepare = start_own_session if pinning and pinning.is_apart(self) else None
        place = None
        if self._pool.mail:
            memory, start = self._pool.mail
            place = slice(start + self.indices.start * BYTES_PER_ENV, start + self.indices.stop * BYTES_PER_ENV)
            self._requests, self._replies = mailboxes(memory, place)
            self._requests.clear()
            self._replies.clear()
        self._send(Attach(self.indices, space, len(buffer.ends), handle and partial(attach, handle), prepare, place))

    def abort(self) -> str:
        stack = ""
        if not self._gone:
            self.process.show_stack()
            stack = self.channel.read_text(0.5)
        self.channel.close()
        self.process.terminate()
        self.finish(1.0)
        return "\n".join(takewhile(lambda line: not line.startswith(f'  File "{ENGINE_FOLDER}'), stack.splitlines()))

    def relaunch(self) -> None:
        self.channel.close()
        self.finish(self._pool.close_seconds)
        self._start()
        if self._pool.pinning:
            self._pool.pinning.apply(self)
        if self.buffer:
            self.attach(self._space, self.buffer)

    def _send(self, command: Command) -> None:
        self._pool.check_sigterm()
        self.send_encoded(encode_command(command))

    def send_encoded(self, data: bytes) -> None:
        """Number a command and send it. It supersedes any that is unanswered."""
        may_be_spinning = not self.unanswered and self._number & MAY_SPIN
        self._number, self._reply = (self._number + 1) % OUTLIVE_SIGTERM | self._pool.flags, None
        if may_be_spinning and self._requests and self._replies:
            self._replies.open()
            if self._requests.put(self._number, data):
                return
            self._replies.shut()
        try:
            self.channel.send(self._number, data)
        except OSError:
            self._gone = True

    def finish(self, seconds: float) -> bool:
        """Wait for the exit, and then force it. Return whether that was needed."""
        self.process.join(max(seconds, 0))
        forced = self.process.is_alive()
        self.process.kill()
        self.process.join(GRACE_SECONDS)
        self._requests = self._replies = None
        return forced


def _loss(code: int | None) -> WorkerLost:
    if code is None or code == UNKNOWN_EXIT:
        return WorkerLost("was lost")
    if code >= 0xC0000000:  # an NTSTATUS, on Windows
        return WorkerLost(f"ended with status {code:#X}", _HINTS["SIGSEGV"])
    if code >= 0:
        return WorkerLost(f"exited with code {code}")
    with suppress(ValueError):
        name = signal.Signals(-code).name
        return WorkerLost(f"was killed by {name}", _HINTS.get(name, ""))
    return WorkerLost(f"was killed by signal {-code}")
