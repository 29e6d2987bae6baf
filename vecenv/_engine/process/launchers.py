"""The three start methods. Each turns one end of a socket pair into a running worker process.

`multiprocessing` does not start them: it runs the user's script again in every worker, keeps a fork server and a
resource tracker alive after `close()`, and refuses to work inside a daemon process. See bootstrap.py.
"""

import os
import pickle
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from vecenv._data.types import EnvFn
from vecenv._engine.caller_state import CallerState, pickle_env_fns
from vecenv._engine.children import KILL, SHOW_STACK, UNKNOWN_EXIT, Process, fork_quietly, forked_process
from vecenv._engine.process import windows
from vecenv._engine.process.bootstrap import InheritedHandles
from vecenv._engine.process.serve import serve
from vecenv._engine.process.template import MESSAGE, RUNNING, run_template
from vecenv._engine.worker import GRACE_SECONDS
from vecenv._errors import WorkerDiedError
from vecenv._platform import LINUX, THREAD_VARIABLES

_BOOT = (
    "import sys, signal; signal.signal(signal.SIGINT, lambda *_: None); sys.path[:] = sys.argv[1:]; "
    "from vecenv._engine.process.launchers import boot; boot()"
)
_TEMPLATE_SECONDS = 120.0


def _thread_limits() -> dict[str, str]:
    return {} if any(name in os.environ for name in THREAD_VARIABLES) else dict.fromkeys(THREAD_VARIABLES, "1")


def boot() -> NoReturn:
    """The entry point of a fresh interpreter."""
    try:
        role, source, state = pickle.load(sys.stdin.buffer)
    except (EOFError, pickle.UnpicklingError):
        os._exit(1)  # the caller went away while starting this process
    if sys.platform == "win32":
        sock, control = map(socket.fromshare, source)
        control.set_inheritable(False)
    else:
        sock, control = socket.socket(fileno=source), None
    sock.set_inheritable(False)
    state.prepare()
    if role == "template":
        run_template(sock, state, None)
    serve(sock, state, None, control)


class Launcher:
    """Starts workers by `start_method`. `descriptors` stay open in them."""

    def __init__(
        self, start_method: str, env_fns: Sequence[EnvFn], descriptors: Sequence[int], runs_script: bool
    ) -> None:
        self._start_method = start_method
        self._env_fns = env_fns
        self._descriptors = descriptors
        self._template: _Template | None = None
        self.inherited = InheritedHandles()
        try:
            self.state = None if start_method == "fork" else CallerState(env_fns, self.inherited, runs_script)
        except BaseException:
            self.inherited.close()
            raise
        # On macOS, forking is unsafe once a library has used the system's frameworks.
        if self.state and (start_method == "spawn" or not LINUX):
            self.state.preload = []

    def pickled_env_fns(self, indices: range) -> dict[int, bytes]:
        """What the worker that was started last must be sent to build `indices`."""
        if sys.platform == "win32":  # there a handle is copied for one process, and can be taken only once
            return {index: pickle_env_fns([self._env_fns[index]], set(), self.inherited)[0] for index in indices}
        return {index: self.state.env_fns[index] for index in indices} if self.state else {}

    def start(self, sock: socket.socket) -> Process:
        """Start a worker that serves `sock`."""
        # On Linux even "spawn" has a template, with nothing preloaded, so that a crashed worker's children are ended.
        if self._start_method == "spawn" and not LINUX:
            return self._interpreter("worker", sock)
        if self._template is None or not self._template.process.is_alive():
            self._end_template()
            ours, theirs = socket.socketpair()
            with theirs:
                process = self._interpreter("template", theirs) if self.state else self._fork(ours, theirs)
            self._template = _Template(ours, process)
        return self._template.start(sock)

    def close(self) -> None:
        """End the template, which first ends any worker that is left."""
        self._end_template()
        self.inherited.close()

    def _end_template(self) -> None:
        if self._template:
            self._template.close()
            self._template = None

    def _interpreter(self, role: str, sock: socket.socket) -> Process:
        assert self.state
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        executable, environment = sys.executable, {**os.environ, **_thread_limits()}
        if sys.platform == "win32" and sys.executable != sys._base_executable:
            # A virtual environment's python.exe only starts the real one, which would have another pid.
            executable, environment["__PYVENV_LAUNCHER__"] = sys._base_executable, sys.executable
        child = subprocess.Popen(
            [executable, *flags, "-c", _BOOT, *self.state.path, str(Path(__file__).parents[3])],
            stdin=subprocess.PIPE,
            env=environment,
            pass_fds=()
            if sys.platform == "win32"
            else (sock.fileno(), *self._descriptors, *self.inherited.descriptors),
        )
        assert child.stdin
        source: Any = sock.fileno()
        send_signal: Callable[[int], None] = child.send_signal
        if sys.platform == "win32":
            ours, theirs = socket.socketpair()
            with theirs:
                source = sock.share(child.pid), theirs.share(child.pid)
            self.inherited.child_process, send_signal = int(child._handle), partial(_signal_on_windows, child, ours)
            weakref.finalize(child, ours.close).atexit = False
        with suppress(OSError), child.stdin:  # its death is reported when it is first asked something
            pickle.dump((role, source, self.state), child.stdin)
        return Process(child.pid, child.poll, send_signal)

    def _fork(self, ours: socket.socket, theirs: socket.socket) -> Process:
        if (pid := fork_quietly()) == 0:
            try:
                ours.close()
                self.inherited.drop_callers_end()
                if limits := _thread_limits():
                    os.environ.update(limits)
                    if "torch" in sys.modules:
                        sys.modules["torch"].set_num_threads(1)  # its thread pool did not survive the fork
                run_template(theirs, None, dict(enumerate(self._env_fns)))
            finally:
                os._exit(1)
        return forked_process(pid)


def _signal_on_windows(child: subprocess.Popen[bytes], control: socket.socket, signum: int) -> None:
    if signum == KILL:
        child.kill()
    else:
        with suppress(OSError):
            control.send(windows.SHOW_STACK if signum == SHOW_STACK else windows.TERMINATE)


class _Template:
    """The caller's end of the conversation with a template process."""

    def __init__(self, sock: socket.socket, process: Process) -> None:
        sock.settimeout(_TEMPLATE_SECONDS)
        self.process = process
        self._socket = sock
        self._number = 0
        self._lock = threading.RLock()

    def start(self, sock: socket.socket) -> Process:
        pid, status = self._ask(0, 0, [sock.fileno()])
        if status == UNKNOWN_EXIT:
            raise WorkerDiedError(
                "The process that starts the workers failed; its error, if it had one, is printed above. "
                'If importing a library crashed it, pass start_method="spawn".'
            )

        def poll() -> int | None:
            status = self._ask(pid, 0)[1]
            return None if status == RUNNING else status

        return Process(pid, poll, lambda signum: self._ask(pid, signum))

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        self.process.join(4 * GRACE_SECONDS + 1)
        self.process.kill()
        self.process.join(1)

    def _ask(self, pid: int, signum: int, descriptors: Sequence[int] = ()) -> tuple[int, int]:
        with self._lock, suppress(OSError):
            self._number += 1
            request = MESSAGE.pack(self._number, pid, signum)
            if descriptors:
                socket.send_fds(self._socket, [request], descriptors)
            else:
                self._socket.sendall(request)
            while data := self._socket.recv(MESSAGE.size):
                number, pid, status = MESSAGE.unpack(data)
                if number == self._number:  # others answer requests that Ctrl-C interrupted
                    return pid, status
        return pid, UNKNOWN_EXIT
