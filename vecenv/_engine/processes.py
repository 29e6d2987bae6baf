"""The transport to worker processes on this machine: rows and steps in shared memory, the rest over a socket."""

import logging
import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space

from vecenv._engine.channel import wait_for_any
from vecenv._engine.launchers import Launcher
from vecenv._engine.mailbox import mailbox_size
from vecenv._engine.pinning import Pinning
from vecenv._engine.placement import usable_cores
from vecenv._engine.process_worker import ProcessWorker
from vecenv._engine.rows import Rows, shared_size
from vecenv._engine.serve import GRACE_SECONDS, MAY_SPIN
from vecenv._engine.shard import EnvFn
from vecenv._engine.shared_memory import SharedMemory
from vecenv._engine.wire import encode_shared_step
from vecenv._engine.worker import CLOSE_SECONDS, Transport, Worker
from vecenv._errors import name_envs

_log = logging.getLogger("vecenv")
_SPIN_SECONDS = 1e-3
# A caller that is away for longer between steps is running a policy, whose threads need the cores.
_BRIEF_ABSENCE_SECONDS = 250e-6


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
            # The rows come first, then the mailboxes, then the actions.
            # Those keep the dtype that they come in, so leave room for the widest.
            actions_at = size + mailbox_size(n_envs)
            try:
                memory = self.memory.allocate(actions_at + n_envs * math.prod(action_space.shape or ()) * 8)
            except OSError as error:
                _log.warning("No room for %d bytes of shared memory (%s); observations will be pickled.", size, error)
            else:
                self._action_room = memory, actions_at
                for worker in self.workers if actions_at > size else ():
                    worker.mailbox_place = memory, size + mailbox_size(worker.indices.start)
                return Rows(space, n_envs, memory)
        return Rows(space, n_envs)

    def pin(self, n_shards: int) -> None:
        self.pinning = Pinning.for_shards(self.workers, n_shards)
        for worker in self.workers:
            # With a core to itself the caller holds on to it, or one of torch's spinning threads moves in.
            worker.polite = not (self.pinning and n_shards > len(self.workers))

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
            worker.start_shared_step(message, now)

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
                worker.hang_up()
            for worker in self.workers:
                if worker.unanswered:
                    worker.process.join(max(start + 0.25 - time.monotonic(), 0))
                    worker.process.terminate()
            for worker in self.workers:
                seconds = min(GRACE_SECONDS, self.close_seconds) if worker.unanswered else self.close_seconds
                if worker.finish(start + seconds + 0.25 - time.monotonic()):
                    _log.warning("Killed the process of %s: not closed after %g s.", name_envs(worker.indices), seconds)
        finally:
            self._action_room = self._actions = None
            for worker in self.workers:
                worker.mailbox_place = None
            self.launcher.close()
            self.memory.close()
