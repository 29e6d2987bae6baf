"""The transport to worker processes on this machine: rows in shared memory, the rest over a socket."""

import logging
import math
import signal
import socket
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import Space

from vecenv._engine.channel import Channel, wait_for_any
from vecenv._engine.launchers import UNKNOWN_EXIT, Launcher, Process
from vecenv._engine.pinning import Pinning
from vecenv._engine.placement import usable_cores
from vecenv._engine.rows import Rows, shared_size
from vecenv._engine.serve import GRACE_SECONDS, MAY_SPIN
from vecenv._engine.shard import EnvFn, Reply
from vecenv._engine.shared_memory import SharedMemory
from vecenv._engine.wire import decode_reply, encode_command, encode_shared_step
from vecenv._engine.worker import CLOSE_SECONDS, Transport, Worker
from vecenv._errors import WorkerDiedError, name_envs

_log = logging.getLogger("vecenv")
_SPIN_SECONDS = 1e-3
# A caller that is away for longer between steps is running a policy, whose threads need the cores.
_BRIEF_ABSENCE_SECONDS = 250e-6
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

    def __init__(self, indices: range, transport: "ProcessTransport") -> None:
        super().__init__(indices)
        self.spin = 0.0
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
        try:
            while message := self.channel.receive(seconds, seconds and self.spin):
                self._answered = message[0]
                if message[0] == self._number:
                    self._reply = message[1]
                    return True
                self.since, self.starting = time.monotonic(), False
        except (EOFError, OSError):
            self._gone = True
        else:
            # A process that the environment started may keep the socket open after the worker's death.
            now = time.monotonic()
            if now - max(self.since, self._checked) > 0.25:
                self._checked = now
                self._gone = not self.process.is_alive()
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
        self._send("attach", self.indices, (space, len(rows.ends), self._transport.memory.handle))

    def abort(self) -> str:
        stack = ""
        if not self._gone and sys.platform != "win32":
            self.process.send_signal(signal.SIGUSR1)
            stack = self.channel.read_text(0.5)
        self.channel.close()
        self.process.terminate()
        self._finish(1.0)
        return "\n".join(line for line in stack.splitlines() if "_engine" not in line and "<string>" not in line)

    def relaunch(self) -> None:
        self.channel.close()
        self._finish(self._transport.close_seconds)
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
        self._number = self._answered = 0
        self._reply = None
        self._gone = False
        self._checked = 0.0
        self.starting = True
        self._send("load", self.indices, (self._transport.launcher.pickled_env_fns(self.indices),))

    def _send(self, command: str, targets: Sequence[int], args: tuple[Any, ...]) -> None:
        self.send_encoded(encode_command(command, targets, args))

    def send_encoded(self, data: bytes) -> None:
        """Send a command, which supersedes any that is unanswered."""
        self._number = (self._number + 1) % MAY_SPIN | self._transport.spin_flag
        self._reply = None
        try:
            self.channel.send(self._number, data)
        except OSError:
            self._gone = True

    def _finish(self, seconds: float) -> bool:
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


class ProcessTransport(Transport):
    """The worker processes of one `SubprocVecEnv`."""

    def __init__(self, env_fns: Sequence[EnvFn], start_method: str, timeout: float | None) -> None:
        self.workers: list[ProcessWorker] = []
        self.close_seconds = CLOSE_SECONDS if timeout is None else timeout
        self.spin_flag, self.last_reply, self._cores_suffice = 0, 0.0, False
        self._action_room: tuple[Any, int] | None = None
        self._actions: np.ndarray | None = None
        self._step_messages: list[bytes] = []
        self.pinning: Pinning | None = None
        self.memory = SharedMemory()
        try:
            self.launcher = Launcher(start_method, env_fns, self.memory.descriptors)
        except BaseException:
            self.memory.close()
            raise

    def usable_cores(self) -> int:
        return usable_cores()

    def launch(self, indices: range) -> Worker:
        self.workers.append(ProcessWorker(indices, self))
        return self.workers[-1]

    def allocate(self, space: Space, action_space: Space, n_envs: int) -> Rows:
        # Spinning pays only while it keeps no other process from a core.
        self._cores_suffice = len(self.workers) <= usable_cores() > 1
        for worker in self.workers:
            worker.spin = _SPIN_SECONDS if self._cores_suffice else 0.0
        if size := shared_size(space, n_envs):
            try:
                # Actions keep the dtype that they come in, so leave room for the widest.
                memory = self.memory.allocate(size + n_envs * math.prod(action_space.shape or ()) * 8)
                self._action_room = memory, size
                return Rows(space, n_envs, memory)
            except OSError as error:
                _log.warning("No room for %d bytes of shared memory (%s); observations will be pickled.", size, error)
        return Rows(space, n_envs)

    def pin(self, n_shards: int) -> None:
        self.pinning = Pinning.for_shards(self.workers, n_shards)
        for worker in self.workers:
            # With a core to itself the caller holds on to it, or one of torch's spinning threads moves in.
            worker.channel.polite = not (self.pinning and n_shards > len(self.workers))

    def start_step(self, workers: Sequence[ProcessWorker], actions: Any) -> None:
        now = time.monotonic()
        if self._cores_suffice:
            self.spin_flag = MAY_SPIN if now - self.last_reply < _BRIEF_ABSENCE_SECONDS else 0
        if self.pinning:
            self.pinning.follow_caller()
        shared = self._actions
        if (
            type(actions) is not np.ndarray
            or shared is None
            or (actions.shape, actions.dtype) != (shared.shape, shared.dtype)
        ):
            shared = self._share_actions(workers, actions)
            if shared is None:
                return super().start_step(workers, actions)
        # The hot path: one copy for all the actions, and a ready-made message for each worker.
        shared[...] = actions
        for worker, message in zip(workers, self._step_messages):
            worker.send_encoded(message)
            worker.command, worker.targets, worker.since = "step", worker.indices, now

    def _share_actions(self, workers: Sequence[ProcessWorker], actions: Any) -> np.ndarray | None:
        """Lay out the shared memory for actions like these, if they are plain numbers and fit."""
        if not (self._action_room and type(actions) is np.ndarray and actions.dtype.kind in "biuf"):
            return None
        memory, offset = self._action_room
        if not 0 < actions.nbytes <= len(memory) - offset:
            return None
        self._step_messages = [encode_shared_step(worker.indices, actions, offset) for worker in workers]
        self._actions = np.ndarray(actions.shape, actions.dtype, memory, offset)
        return self._actions

    def wait(self, workers: Sequence[ProcessWorker], seconds: float) -> None:
        wait_for_any([worker.channel for worker in workers], seconds)

    def close(self) -> None:
        try:
            start = time.monotonic()
            for worker in self.workers:
                worker.channel.close()
            for worker in self.workers:
                if worker.unanswered:
                    worker.process.join(max(start + 0.25 - time.monotonic(), 0))
                    worker.process.terminate()
            for worker in self.workers:
                seconds = min(GRACE_SECONDS, self.close_seconds) if worker.unanswered else self.close_seconds
                if worker._finish(start + seconds + 0.25 - time.monotonic()):
                    _log.warning("Killed the process of %s: not closed after %g s.", name_envs(worker.indices), seconds)
        finally:
            self._action_room = self._actions = None
            self.launcher.close()
            self.memory.close()
