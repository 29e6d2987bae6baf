"""What a run holds while it lasts: the lock on its folder, and SIGTERM."""

import signal
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import filelock

from vecenv._errors import warn
from vecenv._program import how_to_ignore
from vecenv.serialize._resuming.saver import SaveAndRestoreCallback

LOCK = ".lock"
TERMINATED = 128 + signal.SIGTERM


@contextmanager
def locked(folder: Path, ignore: Collection[str], if_taken: Callable[[], None] = lambda: None) -> Iterator[None]:
    """The system drops the lock when its process dies, and forked workers do not inherit it."""
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(folder / LOCK, timeout=0))
        except filelock.Timeout:
            if_taken()
            raise RuntimeError(f"Another process is training in {folder}. Stop it, or use another folder.") from None
        except (OSError, NotImplementedError) as error:
            if LOCK not in ignore:
                raise OSError(
                    f"{folder} cannot be locked ({error}), so two processes could spoil each other's saves. Use "
                    f"another file system, or see to that yourself and pass {how_to_ignore([LOCK])}."
                ) from error
        yield


@contextmanager
def catching_sigterm(saver: SaveAndRestoreCallback) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda *_: setattr(saver, "terminated", True))
    try:
        yield
    except (Exception, SystemExit) as error:
        if not saver.terminated:
            raise
        if not isinstance(error, SystemExit):
            warn(f"After SIGTERM, training failed with {error!r}. The run will go on from its last save.")
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL if previous is None else previous)
    if saver.terminated:
        raise SystemExit(TERMINATED)
