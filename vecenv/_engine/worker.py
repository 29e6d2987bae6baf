"""What the scheduler needs from a transport, and the transport that is no transport at all."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from gymnasium import Space

from vecenv._engine.rows import Rows
from vecenv._engine.shard import EnvFn, Reply, Shard

#: How long environments have for `close()` when there is no `timeout`.
CLOSE_SECONDS = 10.0


def time_allowed(timeout: float, command: str, targets: Sequence[int]) -> float:
    """`timeout` is for one command, but building takes as long as there are environments to build."""
    return timeout * (len(targets) if command in ("build", "revive") else 1)


class Worker(ABC):
    """The caller's handle on one shard. A new command supersedes one that is still unanswered."""

    def __init__(self, indices: range) -> None:
        self.indices = indices
        #: The command in flight, and the environments that it is for.
        self.command: str | None = None
        self.targets: Sequence[int] = ()
        #: When the worker could begin on it, and whether the worker is still starting up.
        self.since = 0.0
        self.starting = False
        self.rows: Rows | None = None

    def submit(self, command: str, targets: Sequence[int], *args: Any) -> None:
        """Start the shard's method `command`, without waiting."""
        self._send(command, targets, args)
        self.command, self.targets, self.since = command, targets, time.monotonic()

    @abstractmethod
    def _send(self, command: str, targets: Sequence[int], args: tuple[Any, ...]) -> None: ...

    @abstractmethod
    def ready(self, seconds: float) -> bool:
        """Wait up to `seconds`, and return whether `take` would return or raise at once."""

    @abstractmethod
    def take(self) -> Reply:
        """Return the reply, or raise `WorkerDiedError`."""

    @abstractmethod
    def attach(self, space: Space, rows: Rows) -> None:
        """Have results arrive in `rows` from now on."""

    def abort(self) -> str:
        """End a worker that is stuck or dead, and return its stack if that can be had."""
        return ""

    def relaunch(self) -> None:  # noqa: B027
        """Replace the process by an empty one, first letting the old one close if it is alive."""


class Transport(ABC):
    """Starts and ends the workers of one vector environment."""

    @abstractmethod
    def usable_cores(self) -> int:
        """How many workers can compute at once."""

    def check_room(self, n_workers: int) -> None:  # noqa: B027
        """Raise if that many workers cannot run at once."""

    @abstractmethod
    def launch(self, indices: range) -> Worker:
        """Start a worker that can build the environments `indices`."""

    def pin(self, n_shards: int) -> None:  # noqa: B027
        """Give each worker a core of its own, if there is one shard for each core."""

    def start_step(self, workers: Sequence[Any], actions: Any) -> None:
        """Give each of its `workers`, which are all that it has, its share of `actions`."""
        for worker in workers:
            worker.submit("step", worker.indices, actions[worker.indices.start : worker.indices.stop])

    def allocate(self, space: Space, action_space: Space, n_envs: int) -> Rows:
        """Return the caller's rows, once every worker has been launched."""
        return Rows(space, n_envs)

    @abstractmethod
    def wait(self, workers: Sequence[Any], seconds: float) -> None:
        """Sleep until one of its `workers` may be ready, or for `seconds`."""

    @abstractmethod
    def close(self) -> None:
        """Close every environment and end every worker, in bounded time."""


class InlineWorker(Worker):
    """A shard in the caller. It runs a command when asked for the reply, after the others have theirs."""

    def __init__(self, indices: range, env_fns: Sequence[EnvFn]) -> None:
        super().__init__(indices)
        self.shard = Shard(indices.start, dict(enumerate(env_fns)), remote=False)
        self._args: tuple[Any, ...] = ()

    def _send(self, command: str, targets: Sequence[int], args: tuple[Any, ...]) -> None:
        self._args = args

    def ready(self, seconds: float) -> bool:
        return True

    def take(self) -> Reply:
        return getattr(self.shard, self.command or "")(self.targets, *self._args)

    def attach(self, space: Space, rows: Rows) -> None:
        self.shard.rows = rows
