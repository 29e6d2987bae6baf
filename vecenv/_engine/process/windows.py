"""What stands in for signals and process trees on Windows: a second socket, and a job object."""

import ctypes
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress

from vecenv._engine.worker import GRACE_SECONDS

#: What the caller can send down a worker's control socket.
SHOW_STACK, TERMINATE = b"s", b"t"
_EXTENDED_LIMITS, _KILL_ON_JOB_CLOSE, _BREAKAWAY_OK = 9, 0x2000, 0x800


def obey(control: socket.socket, channel: socket.socket) -> None:
    """In a worker: answer the caller from a thread, and close if it dies. SIGTERM's handler runs as on POSIX."""
    ordered = threading.Event()

    def listen() -> None:
        with suppress(OSError):
            while control.recv(1) == SHOW_STACK:
                frame = sys._current_frames()[threading.main_thread().ident or 0]  # noqa: SLF001
                lines = traceback.format_stack(frame)[::-1]
                channel.sendall("".join(["Stack (most recent call first):\n", *lines]).encode())
        ordered.set()
        signal.raise_signal(signal.SIGINT)  # the only signal that ends a `time.sleep` here
        time.sleep(GRACE_SECONDS)
        os._exit(1)

    def on_interrupt(*_: object) -> None:
        if ordered.is_set():  # a real Ctrl-C is the caller's to handle
            signal.raise_signal(signal.SIGTERM)

    signal.signal(signal.SIGINT, on_interrupt)
    threading.Thread(target=listen, daemon=True).start()


def bind_children() -> Callable[[], None]:
    """Have Windows end all that this process starts, if it dies. Return the function that undoes this."""
    if sys.platform != "win32":
        return lambda: None
    kernel = ctypes.WinDLL("kernel32")
    kernel.CreateJobObjectW.restype = ctypes.c_void_p
    job = ctypes.c_void_p(kernel.CreateJobObjectW(None, None))

    def set_flags(flags: int) -> None:
        limits = (ctypes.c_uint32 * 36)()  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION, on 64 bits
        limits[4] = flags
        kernel.SetInformationJobObject(job, _EXTENDED_LIMITS, limits, ctypes.sizeof(limits))

    set_flags(_KILL_ON_JOB_CLOSE | _BREAKAWAY_OK)
    kernel.AssignProcessToJobObject(job, ctypes.c_void_p(-1))  # -1 is the current process
    return lambda: set_flags(0)
