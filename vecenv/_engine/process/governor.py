"""Notices when workers have cost more than they saved for a while."""

# Each comparison rests on this much stepping.
WINDOW_SECONDS = 0.1
# Each lost window counts one, each other takes two off, and at this count the workers are given up.
_PATIENCE = 8


class Governor:
    def __init__(self) -> None:
        self._took = self._would_take = 0.0
        self._losses = 0

    def is_losing(self, took: float, would_take: float) -> bool:
        """Take in the seconds of a step, and those that the caller would have needed alone."""
        self._took += took
        self._would_take += would_take
        if self._took >= WINDOW_SECONDS:
            self._losses = self._losses + 1 if self._took > self._would_take else max(self._losses - 2, 0)
            self._took = self._would_take = 0.0
        return self._losses >= _PATIENCE
