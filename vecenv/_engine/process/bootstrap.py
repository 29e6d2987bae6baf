"""Makes a worker a `multiprocessing` process, by running that module's own bootstrap in it.

CPython has no public way to do so without running the user's script again, hence the private names.
"""

import atexit
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing import reduction, resource_tracker, util
from typing import Any

from vecenv._engine.worker import GRACE_SECONDS


class _Inherited:
    """A descriptor that has the same number in the worker. Each object that is rebuilt there gets a copy."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def detach(self) -> int:
        return os.dup(self._descriptor)


class InheritedHandles:
    """What workers inherit. Queues, locks and shared values pickle themselves for it as for a starting process."""

    DupFd = _Inherited

    def __init__(self) -> None:
        self.descriptors: list[int] = []
        #: On Windows, the handle of the process that is being pickled for.
        self.child_process: int | None = None
        self.tracker: int | None = None
        self.sentinel = self._alive = -1
        if sys.platform != "win32":
            self.sentinel, self._alive = os.pipe()  # reads as closed once the caller is gone
            self.descriptors.append(self.sentinel)
            # With a tracker of its own, a worker's exit would unlink the caller's `SharedMemory`.
            if (tracker := vars(resource_tracker._resource_tracker).get("_fd")) is not None:
                self.tracker = self.duplicate_for_child(tracker)

    def duplicate_for_child(self, handle: int) -> int:
        if sys.platform == "win32":
            return reduction.duplicate(handle, self.child_process) if self.child_process else handle
        self.descriptors.append(os.dup(handle))
        return self.descriptors[-1]

    def drop_callers_end(self) -> None:
        """In a fork of the caller, which must not seem to keep it alive."""
        os.close(self._alive)

    def close(self) -> None:
        while self.descriptors:
            os.close(self.descriptors.pop())
        if self._alive >= 0:
            os.close(self._alive)
            self._alive = -1


class ProcessIdentity:
    """A worker's place among the caller's children. A replacement keeps it, and so any port derived from it."""

    def __init__(self, inherited: InheritedHandles) -> None:
        fields: dict[str, Any] = vars(multiprocessing.Process())  # takes the next number, and is never started
        self._fields = {name: fields[name] for name in ("_identity", "_name", "_parent_pid", "_parent_name")}
        self._sentinel, self._tracker = inherited.sentinel, inherited.tracker

    def run(self, serve: Callable[[], int]) -> int:
        """In the worker: call `serve` between the after-fork hooks and the finalizers. Return its status."""
        statuses = []

        def target() -> None:
            statuses.append(serve())
            threading._shutdown()  # type: ignore[attr-defined]
            _wait_for_children()

        # Not a daemon, so that a simulator may have children.
        process: Any = multiprocessing.Process(target=target, daemon=False)
        vars(process).update(self._fields)
        if self._tracker is not None:
            vars(resource_tracker._resource_tracker)["_fd"] = self._tracker
        sentinel = self._sentinel
        if sys.platform == "win32":
            import _winapi

            sentinel = _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, self._fields["_parent_pid"])
        atexit._clear()  # a forked worker owns none of the caller's handlers
        atexit.register(util._exit_function)  # type: ignore[attr-defined]
        failed = process._bootstrap(sentinel)
        atexit._run_exitfuncs()
        return failed or statuses[0]


def _wait_for_children() -> None:
    """Give the children a moment to finish. `multiprocessing` then ends those that are marked as daemons."""
    deadline = time.monotonic() + GRACE_SECONDS
    for child in multiprocessing.active_children():
        if not child.daemon:
            child.join(max(deadline - time.monotonic(), 0))
            child._config["daemon"] = True  # type: ignore[attr-defined]
