"""What the local and the distributed collector share: versions, the staleness bound, and handing out."""

import logging
import time
from collections import deque
from collections.abc import Iterator
from typing import TypeVar

from vecenv.rollout._fragment import Fragment
from vecenv.rollout._reports import Summary

_log = logging.getLogger("vecenv")
_Self = TypeVar("_Self", bound="FragmentSource")


class FragmentSource:
    """Hands out the fragments that a subclass puts in `_queue`."""

    def __init__(self, fragment_length: int | None, max_staleness: int | None) -> None:
        if fragment_length is not None and fragment_length < 1:
            raise ValueError(f"fragment_length must be at least 1, or None for whole episodes, not {fragment_length}.")
        if max_staleness is not None and max_staleness < 0:
            raise ValueError(f"max_staleness must be at least 0, or None for no bound, not {max_staleness}.")
        self.fragment_length, self.max_staleness = fragment_length, max_staleness
        self.policy_version = 0
        self.summary = Summary()
        self._queue: deque[Fragment] = deque()
        self._closed = False

    def collect(self, n_steps: int | None = None, *, n_episodes: int | None = None) -> Iterator[Fragment]:
        """Yield fragments until they hold `n_steps` steps or `n_episodes` episode ends; with neither, for ever.

        Episodes go on from one call to the next, and nothing that was collected is thrown away between them.
        """
        if n_steps is not None and n_episodes is not None:
            raise ValueError("Give n_steps or n_episodes, not both.")
        self._check_open()
        return self._hand_out(n_steps, n_episodes)

    def close(self) -> None:
        """Stop collecting, and log the summary."""
        if not self._closed:
            self._closed = True
            self._release()
            _log.info("Collected %s.", self.summary)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _hand_out(self, n_steps: int | None, n_episodes: int | None) -> Iterator[Fragment]:
        steps = episodes = 0
        clock = time.perf_counter()
        try:
            while (n_steps is None or steps < n_steps) and (n_episodes is None or episodes < n_episodes):
                self._check_open()
                fragment = self._next_fragment()
                now = time.perf_counter()
                self.summary.seconds, clock = self.summary.seconds + now - clock, now
                if (
                    self.max_staleness is not None
                    and self.policy_version - fragment.policy_version > self.max_staleness
                ):
                    self.summary.dropped_stale += 1
                    continue
                steps += len(fragment)
                episodes += int(fragment.dones.sum())
                self.summary.samples += len(fragment)
                yield fragment
        finally:
            self._pause()

    def _next_version(self, version: int | None) -> int:
        if version is not None and version < self.policy_version:
            raise ValueError(f"Policy versions must not go back: got {version} after {self.policy_version}.")
        return self.policy_version + 1 if version is None else version

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError(f"This {type(self).__name__} was closed. Make a new one.")

    def _next_fragment(self) -> Fragment:
        raise NotImplementedError

    def _pause(self) -> None:
        """Called when a `collect` ends."""

    def _release(self) -> None:
        raise NotImplementedError
