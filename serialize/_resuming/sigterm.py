"""A run saves before SIGTERM ends it."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from vecenv._errors import warn

TERMINATED = 128 + signal.SIGTERM


class Sigterm:
    has_arrived = False

    @contextmanager
    def deferred(self, own_handler: object) -> Iterator[None]:
        """Within the block, the signal is only noted. Then the program's handler runs, and the process exits.

        :param own_handler: one that is vecenv's, and is not to run.
        """
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        previous = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "has_arrived", True))
        try:
            yield
        except (Exception, SystemExit) as error:
            if not self.has_arrived:
                raise
            if not isinstance(error, SystemExit):
                warn(f"After SIGTERM, training failed with {error!r}. The run will go on from its last save.")
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_DFL if previous is None else previous)
        if self.has_arrived:
            if callable(previous) and previous != own_handler:
                signal.raise_signal(signal.SIGTERM)
            raise SystemExit(TERMINATED)
