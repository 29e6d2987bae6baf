"""The caller's handle on one worker process."""

import mmap
import signal
import socket
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from gymnasium import Space

from vecenv._engine.channel import Channel
from vecenv._engine.launchers import UNKNOWN_EXIT, Process
from vecenv._engine.mailbox import Mailbox
from vecenv._engine.pinning import start_own_session
from vecenv._engine.rows import Rows
from vecenv._engine.serve import GRACE_SECONDS, MAY_SPIN
from vecenv._engine.shard import Reply
from vecenv._engine.wire import decode_reply, encode_command
from vecenv._engine.worker import Worker
from vecenv._errors import WorkerDiedError

if TYPE_CHECKING:
    from vecenv._engine.processes import ProcessTransport

_HINTS = {
    "SIGKILL": "; which often means that the machine ran out of memory",
    "SIGSEGV": "; which means a crash in native code",
    "SIGABRT": "; which means a crash in native code",
}


class ProcessWorker(Worker):
    """One worker process, and its successors."""

    process: Process
    channel: Channel
    _number: int
    _answered: int
    _reply: bytes | None
    _gone: bool
    _checked: float
    _mailbox: Mailbox | None
    #: The shared step that the process was last sent, which is the one that its mailbox repeats.
    _repeatable: bytes | None
    #: Whether the latest command went through the mailbox, and its reply is expected there.
    _by_mailbox: bool

    def __init__(self, indices: range, transport: "ProcessTransport") -> None:
        super().__init__(indices)
        #: For how long a wait spins before it sleeps, and whether it offers the core to others meanwhile.
        self.spin, self.polite = 0.0, True
        #: The shared memory and the offset in it, if there is to be a mailbox.
        self.mailbox_place: tuple[mmap.mmap, int] | None = None
        self._transport = transport
        self._space: Space | None = None
        self._start()

    @property
    def unanswered(self) -> bool:
        """Whether the process may be inside an environment's code."""
        return self._answered != self._number

    def ready(self, seconds: float) -> bool:
        if self._reply is not None or self._gone:
            return True
        mailbox = self._mailbox
        if mailbox and self._by_mailbox:
            if not mailbox.wait_for_reply(seconds, seconds and self.spin, self.polite):
                seconds = 0  # only the socket tells of a death
            elif (reply := mailbox.reply()) is None:
                self._by_mailbox = False
            else:
                self._reply, self._answered = reply, self._number
                return True
        try:
            while message := self.channel.receive(seconds, seconds and self.spin, self.polite):
                self._answered = message[0]
                if message[0] == self._number:
                    self._reply, self._by_mailbox = message[1], False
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
                if mailbox:
                    mailbox.ring()  # in case Ctrl-C came between a message and its ring
        return self._gone

    def take(self) -> Reply:
        data, self._reply = self._reply, None
        if data is None:
            self.process.join(0.5)
            raise WorkerDiedError(_describe_exit(self.process.exitcode))
        self._transport.last_reply = time.monotonic()
        return decode_reply(data, self.targets, self.rows)

    def attach(self, space: Space, rows: Rows) -> None:
        self._space, self.rows = space, rows
        if (pinning := self._transport.pinning) and pinning.is_apart(self):
            self._send("run", self.indices, (start_own_session,))
        place = self.mailbox_place
        mailbox = place and Mailbox(*place, len(self.indices))
        if mailbox:
            mailbox.clear()
        self._send("attach", self.indices, (space, len(rows.ends), self._transport.memory.handle, place and place[1]))
        self._mailbox = mailbox

    def start_shared_step(self, message: bytes, now: float) -> None:
        """Start the step that `message` describes, whose actions are in the shared memory."""
        mailbox = self._mailbox
        if mailbox and message is self._repeatable and not self.unanswered:
            if not self._by_mailbox:
                mailbox.wait_for_reply(0)  # discards that of a step that was superseded
            mailbox.request_step(self._next_number(by_mailbox=True))
        else:
            self._send_encoded(message)
            self._repeatable = message
        self.command, self.targets, self.since = "step", self.indices, now

    def hang_up(self) -> None:
        """Tell the process to close its environments and exit."""
        self.channel.close()
        mailbox, self._mailbox = self._mailbox, None
        if mailbox:
            mailbox.ring()

    def abort(self) -> str:
        stack = ""
        if not self._gone and sys.platform != "win32":
            self.process.send_signal(signal.SIGUSR1)
            stack = self.channel.read_text(0.5)
        self.hang_up()
        self.process.terminate()
        self.finish(1.0)
        return "\n".join(line for line in stack.splitlines() if "_engine" not in line and "<string>" not in line)

    def relaunch(self) -> None:
        self.hang_up()
        self.finish(self._transport.close_seconds)
        self._start()
        if self._transport.pinning:
            self._transport.pinning.apply(self)
        assert self._space is not None and self.rows
        self.attach(self._space, self.rows)

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                self.process = self._transport.launcher.start(theirs)
            except BaseException:
                ours.close()
                raise
        self.channel = Channel(ours)
        self._mailbox = self._repeatable = None
        self._number = self._answered = 0
        self._reply = None
        self._gone = False
        self._checked = 0.0
        self.starting = True
        self._send("load", self.indices, (self._transport.launcher.pickled_env_fns(self.indices),))

    def _send(self, command: str, targets: Sequence[int], args: tuple[Any, ...]) -> None:
        self._send_encoded(encode_command(command, targets, args))

    def _next_number(self, by_mailbox: bool) -> int:
        """Number a new command, which supersedes any that is unanswered."""
        self._number = (self._number + 1) % MAY_SPIN | self._transport.spin_flag
        self._reply, self._by_mailbox = None, by_mailbox
        return self._number

    def _send_encoded(self, data: bytes) -> None:
        try:
            self.channel.send(self._next_number(by_mailbox=False), data)
        except OSError:
            self._gone = True
        if self._mailbox:
            self._mailbox.ring()

    def finish(self, seconds: float) -> bool:
        """Wait for the exit, and then force it. Return whether that was needed."""
        self.process.join(max(seconds, 0))
        forced = self.process.is_alive()
        self.process.kill()
        self.process.join(GRACE_SECONDS)
        return forced


def _describe_exit(code: int | None) -> str:
    if code is None or code == UNKNOWN_EXIT:
        return "was lost"
    if code >= 0:
        return f"exited with code {code}"
    with suppress(ValueError):
        name = signal.Signals(-code).name
        return f"was killed by {name}{_HINTS.get(name, '')}"
    return f"was killed by signal {-code}"
