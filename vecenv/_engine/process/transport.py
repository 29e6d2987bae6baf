"""The transport to worker processes on this machine: results and actions in shared memory, the rest over a socket."""

import logging
import math
import mmap
import os
import time
from collections.abc import Sequence

import numpy as np
from gymnasium import Space

from vecenv._data.types import Actions, EnvFn
from vecenv._engine.placement import usable_cores
from vecenv._engine.process.channel import wait_for_any
from vecenv._engine.process.launchers import Launcher
from vecenv._engine.process.load import Load
from vecenv._engine.process.mailbox import BYTES_PER_ENV
from vecenv._engine.process.pinning import Pinning
from vecenv._engine.process.serve import MAY_SPIN
from vecenv._engine.process.shared_memory import SharedMemory
from vecenv._engine.process.worker import Pool, ProcessWorker
from vecenv._engine.protocol import Step
from vecenv._engine.step_buffer import StepBuffer, shared_size
from vecenv._engine.wire import SharedStep, encode_command
from vecenv._engine.worker import CLOSE_SECONDS, GRACE_SECONDS, Transport, Worker
from vecenv._errors import name_envs
from vecenv._platform import LINUX

_log = logging.getLogger("vecenv")
_SPIN_SECONDS = 1e-3
#: How often the load is read.
REVIEW_SECONDS = 0.25
# Others may take this much of the cores that the workers need before those count as shared.
_CORES_TO_SPARE = 0.5
# A caller that is away for longer between steps is running a policy, whose threads need the cores.
_BRIEF_ABSENCE_SECONDS = 250e-6


class ProcessTransport(Transport):
    """The worker processes of one `SubprocVecEnv`."""

    def __init__(
        self, env_fns: Sequence[EnvFn], start_method: str, timeout: float | None, runs_script: bool = False
    ) -> None:
        self.workers: list[ProcessWorker] = []
        self._action_room: tuple[mmap.mmap, int] | None = None
        self._actions: np.ndarray | None = None
        self._steps: list[tuple[Step, bytes]] = []
        self._load, self._review_at = Load() if LINUX else None, time.monotonic() + REVIEW_SECONDS
        #: How the workers are pinned and how all wait, while no other program needs the cores.
        self._pinning: Pinning | None = None
        self._spin, self._polite = 0.0, True
        self._cores_are_shared = False
        memory = SharedMemory()
        try:
            launcher = Launcher(start_method, env_fns, memory.descriptors, runs_script)
        except BaseException:
            memory.close()
            raise
        self.state_to_compare = launcher.state
        self._pool = Pool(launcher, memory, CLOSE_SECONDS if timeout is None else timeout)

    def usable_cores(self) -> int:
        return usable_cores()

    def launch(self, indices: range) -> Worker:
        self.workers.append(ProcessWorker(indices, self._pool))
        return self.workers[-1]

    def allocate(self, space: Space, action_space: Space, n_envs: int) -> StepBuffer:
        # Spinning pays only while it keeps no other process from a core.
        self._spin = self._pool.spin = _SPIN_SECONDS if len(self.workers) <= usable_cores() > 1 else 0.0
        if size := shared_size(space, n_envs):
            # The mailboxes follow the results. Last come the actions, which keep their dtype, with room for the widest.
            mail = n_envs * BYTES_PER_ENV if LINUX and self._spin else 0
            try:
                memory = self._pool.memory.allocate(size + mail + n_envs * math.prod(action_space.shape or ()) * 8)
            except OSError as error:
                _log.warning("No room for %d bytes of shared memory (%s); observations will be pickled.", size, error)
            else:
                self._action_room, self._pool.mail = (memory, size + mail), (memory, size) if mail else None
                return StepBuffer(space, n_envs, memory)
        return StepBuffer(space, n_envs)

    def pin(self, n_shards: int) -> None:
        self._pinning = self._pool.pinning = Pinning.for_shards(self.workers, n_shards)
        # With a core to itself the caller holds on to it, or one of torch's spinning threads moves in.
        self._polite = self._pool.polite = not (self._pool.pinning and n_shards > len(self.workers))

    def start_step(self, workers: Sequence[ProcessWorker], actions: Actions) -> None:
        pool, now = self._pool, time.monotonic()
        if now > self._review_at:
            self._review(now)
        if pool.spin:
            pool.flags = pool.flags & ~MAY_SPIN | MAY_SPIN * (now - pool.last_reply < _BRIEF_ABSENCE_SECONDS)
        if now - pool.checked > 0.01:
            pool.check_sigterm()
        if pool.pinning:
            pool.pinning.follow_caller()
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
        for worker, (step, message) in zip(workers, self._steps):
            worker.send_encoded(message)
            worker.command, worker.since = step, now

    def _review(self, now: float) -> None:
        """Stop pinning and spinning while other programs use the cores, and start again when they have finished."""
        pool, self._review_at = self._pool, now + REVIEW_SECONDS
        if not (self._load and (self._pinning or self._spin)):
            return
        cores = os.sched_getaffinity(0)
        taken = self._load.read(worker.process.pid or 0 for worker in self.workers)
        shared = len(cores) - taken < min(len(self.workers) + 1, len(cores)) - _CORES_TO_SPARE
        if shared == self._cores_are_shared:
            return
        self._cores_are_shared, pool.flags = shared, pool.flags & ~MAY_SPIN
        pool.pinning, pool.spin, pool.polite = (
            (None, 0.0, True) if shared else (self._pinning, self._spin, self._polite)
        )
        if self._pinning:
            if shared:
                self._pinning.release(cores)
            else:
                self._pinning.apply_all()

    def _share_actions(self, workers: Sequence[ProcessWorker], actions: Actions) -> np.ndarray | None:
        """Lay out the shared memory for actions like these, if they are plain numbers and fit."""
        if not (self._action_room and type(actions) is np.ndarray and actions.dtype.kind in "biuf"):
            return None
        memory, offset = self._action_room
        if not 0 < actions.nbytes <= len(memory) - offset:
            return None
        self._steps = [
            (Step(w.indices, None), encode_command(SharedStep(w.indices, actions.shape, actions.dtype, offset)))
            for w in workers
        ]
        self._actions = np.ndarray(actions.shape, actions.dtype, memory, offset)
        return self._actions

    def wait(self, workers: Sequence[ProcessWorker], seconds: float) -> None:
        if not any(worker.may_reply_by_mailbox for worker in workers):  # the next look at it shuts such a mailbox
            wait_for_any([worker.channel for worker in workers], seconds)

    def close(self) -> None:
        try:
            start, allowed = time.monotonic(), self._pool.close_seconds
            for worker in self.workers:
                worker.channel.close()
            for worker in self.workers:
                if worker.unanswered:
                    worker.process.join(max(start + 0.25 - time.monotonic(), 0))
                    worker.process.terminate()
            for worker in self.workers:
                seconds = min(GRACE_SECONDS, allowed) if worker.unanswered else allowed
                if worker.finish(start + seconds + 0.25 - time.monotonic()):
                    _log.warning("Killed the process of %s: not closed after %g s.", name_envs(worker.indices), seconds)
        finally:
            self._action_room = self._actions = self._pool.mail = None
            self._pool.launcher.close()
            self._pool.memory.close()
