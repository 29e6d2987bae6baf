"""Watches one Ray actor: whether it was placed, has answered or is lost."""

import time
from typing import Any

from vecenv._engine.ray.session import RaySession
from vecenv._engine.worker import WorkerLost


class SupervisedActor:
    """One actor and its replacements. It has one request open at a time."""

    session: RaySession
    #: Ray's handles of the actor, and of the answer to its latest request.
    actor: Any
    request: object
    #: The answer, or a `WorkerLost`; None while there is neither.
    outcome: Any
    #: Whether it has yet to answer its first request, and since when it could work on the latest.
    starting: bool
    since: float

    def start(self, kind: type, *args: object) -> None:
        """Launch the actor. The answer to the first request shows that it was placed."""
        self.actor = self.session.launch(kind, *args)
        self._first, self._launched, self.starting = None, time.monotonic(), True

    def ask(self, method: str, *args: object) -> None:
        self.session.ray  # noqa: B018 (raises if Ray was shut down)
        self.request, self.outcome, self.since = getattr(self.actor, method).remote(*args), None, time.monotonic()
        self._first = self._first or self.request

    def poll(self, seconds: float) -> bool:
        """Wait up to `seconds` for `outcome`, and return whether it is there."""
        ray = self.session.ray
        if self.outcome is None and self.starting:
            self.starting = not ray.wait([self._first], timeout=seconds)[0]
            self.since = time.monotonic()  # waiting for a node does not count against a timeout
            if self.starting and self.since - self._launched > self.session.placement_seconds:
                self.outcome = WorkerLost(*self.session.describe_unplaced())
        if self.outcome is None and not self.starting:
            try:
                self.outcome = ray.get(self.request, timeout=seconds)
            except ray.exceptions.GetTimeoutError:
                pass
            except ray.exceptions.RayError as error:
                cause = " ".join(line.strip() for line in str(error).splitlines() if not line.startswith("\t"))
                self.outcome = WorkerLost("was lost", f", as Ray reports: {cause.rstrip('.')}")
        return self.outcome is not None

    def retire(self, seconds: float, n_actors: int) -> None:
        """End the actor, and check that Ray still has room for `n_actors`, its replacement included."""
        self.session.retire([self.actor], seconds)
        self.session.check_room(n_actors)
