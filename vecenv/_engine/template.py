"""The template process: holds the heavy imports, forks workers, and is the parent that reaps and signals them."""

import gc
import os
import signal
import socket
import struct
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import NoReturn

from vecenv._engine.caller_state import CallerState
from vecenv._engine.serve import GRACE_SECONDS, ignore_signal, serve
from vecenv._engine.shard import EnvFn

#: A request is (number, pid, signal): pid 0 starts a worker, signal 0 only asks. The answer is (number, pid, status).
MESSAGE = struct.Struct("<qqq")
RUNNING = 1 << 32


def run_template(sock: socket.socket, state: CallerState | None, inherited: Mapping[int, EnvFn] | None) -> NoReturn:
    """Answer requests until the caller hangs up or dies, then end the workers that are left."""
    statuses: dict[int, int] = {}
    try:
        # A signal to the whole group must not take away the one process that can clean up.
        signal.signal(signal.SIGINT, ignore_signal)
        signal.signal(signal.SIGTERM, ignore_signal)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.set_wakeup_fd(-1)
        gc.freeze()  # a collection would touch, and so copy, every page that the workers share
        caller = os.getppid()
        sock.settimeout(0.25)
        while os.getppid() == caller:
            try:
                data, descriptors, _, _ = socket.recv_fds(sock, MESSAGE.size, 1)
            except TimeoutError:
                _reap(statuses)
                continue
            if not data:
                break
            number, pid, signum = MESSAGE.unpack(data)
            if pid == 0:
                with socket.socket(fileno=descriptors[0]) as channel:
                    channel.set_inheritable(False)
                    if (pid := os.fork()) == 0:
                        sock.close()
                        serve(channel, state, inherited)
                statuses[pid] = RUNNING
            elif pid in _reap(statuses, pid) and signum:
                os.kill(pid, signum)
            sock.sendall(MESSAGE.pack(number, pid, statuses[pid]))
    finally:
        with suppress(BaseException):
            for signum in (signal.SIGTERM, signal.SIGKILL):
                for pid in _reap(statuses):
                    os.kill(pid, signum)
                end = time.monotonic() + GRACE_SECONDS
                while _reap(statuses) and time.monotonic() < end:
                    time.sleep(0.01)
        os._exit(0)


def _reap(statuses: dict[int, int], only: int | None = None) -> list[int]:
    """Record the exits, and return the workers that still run. An unreaped pid cannot have been reused."""
    running = []
    for pid in statuses if only is None else [only]:
        if statuses[pid] == RUNNING:
            done, status = os.waitpid(pid, os.WNOHANG)
            if done:
                statuses[pid] = os.waitstatus_to_exitcode(status)
            else:
                running.append(pid)
    return running
