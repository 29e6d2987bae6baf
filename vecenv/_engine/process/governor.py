"""Watches what workers cost during a run, and arranges them on the cores accordingly. No result depends on it."""

import enum
import logging
import time

_log = logging.getLogger("vecenv")
# Each verdict rests on this much time.
WINDOW_SECONDS = 0.25
# Cores count as shared if others use more than this share of them.
_SHARED = 0.2
# Workers that were stood down are tried again after this long, and twice as long after each further failure.
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 4.0, 64.0


class Arrangement(enum.Enum):
    #: Pinned to cores of their own, where that applies, and spinning between quick steps.
    APART = enum.auto()
    #: Left to the system, and asleep between steps.
    FREE = enum.auto()
    #: On the caller's core, where they take turns with it. That costs little more than having no workers.
    TOGETHER = enum.auto()


class Governor:
    """Decides from the load, and from the steps that it is told of."""

    def __init__(self) -> None:
        self.arrangement = Arrangement.APART
        #: Whether workers have lately cost more than they saved.
        self.losing = False
        self._took = self._would_take = 0.0
        self._losses, self._retry_at, self._wait = 0, 0.0, _FIRST_RETRY_SECONDS

    def note_step(self, took: float, would_take: float) -> None:
        """Take in the seconds of a step, and those that the caller would have needed alone."""
        self._took += took
        self._would_take += would_take

    def decide(self, share_of_others: float, now: float | None = None) -> Arrangement:
        """Call it once in each window."""
        now = time.monotonic() if now is None else now
        took, would_take, self._took, self._would_take = self._took, self._would_take, 0.0, 0.0
        if self.losing and now >= self._retry_at:
            self.losing = False  # one more loss settles it again
        elif not self.losing and took:
            self._losses = self._losses + 1 if took > would_take else 0
            if self._losses >= 2:
                _log.info(
                    "Steps with workers took %.2f times as long as they would have without.",
                    took / max(would_take, 1e-9),
                )
                self.losing, self._retry_at = True, now + self._wait
            self._wait = (
                min(2 * self._wait, _LAST_RETRY_SECONDS)
                if self.losing
                else self._wait
                if self._losses
                else _FIRST_RETRY_SECONDS
            )
        shared = Arrangement.FREE if share_of_others > _SHARED else Arrangement.APART
        self.arrangement = Arrangement.TOGETHER if self.losing else shared
        return self.arrangement
