"""The connection to Ray, and the actors of one vector environment or collector."""

import atexit
import logging
import math
import os
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest import mock

from vecenv._lazy import require

#: The default for how long an actor may take to be placed and to start. A cloud needs minutes to add a node.
PLACEMENT_SECONDS = 600.0
_log = logging.getLogger("vecenv")
_CLOSE_SECONDS = 10.0


@contextmanager
def loopback_only() -> Iterator[None]:
    """While this is open, a Ray that is started listens on loopback and contacts nothing else.

    Ray's defaults do three things that no argument turns off. It finds its address by a socket aimed at a
    public DNS server, and listens there. It reports usage. And even with no dashboard and no usage
    statistics, its API server asks the cloud providers' metadata addresses, so that server is not started.
    """
    settings = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    settings["RAY_process_group_cleanup_enabled"] = "true"  # ends the children of an actor that crashed
    with ExitStack() as stack:
        for name, value in settings.items():
            stack.callback(_restore, name, os.environ.get(name))
            os.environ[name] = value
        ray = require("ray", "ray", "Stepping on a cluster")
        try:
            stack.enter_context(mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
            stack.enter_context(mock.patch("ray._private.node.Node.start_api_server", lambda *_, **__: None))
        except (AttributeError, ImportError) as error:
            raise RuntimeError(
                f"vecenv cannot keep Ray {ray.__version__} on loopback, so it does not start it. Call ray.init() "
                "yourself first, or install the tested version: pip install ray==2.61.*"
            ) from error
        yield


def _restore(name: str, value: str | None) -> None:
    if value is None:
        del os.environ[name]
    else:
        os.environ[name] = value


class RaySession:
    """Joins the Ray that this process is connected to, or the one at `address`, or starts a private one."""

    # The sessions that share a connection which vecenv made. The last to close ends it.
    _sharing: "set[RaySession]" = set()  # noqa: RUF012
    # The address with which it was made.
    _joined: str | None = None

    def __init__(
        self,
        address: str | None,
        num_cpus: float,
        num_gpus: float,
        resources: Mapping[str, float] | None,
        placement_timeout: float | None = None,
    ) -> None:
        if placement_timeout is not None and not placement_timeout > 0:
            raise ValueError(f"placement_timeout must be a positive number of seconds, not {placement_timeout!r}.")
        self._placement_timeout = placement_timeout
        self._ray: Any = require("ray", "ray", "Stepping on a cluster")
        self._options = {"num_cpus": num_cpus, "num_gpus": num_gpus, "resources": dict(resources or {})}
        self._needs = {
            name: amount for name, amount in {"CPU": num_cpus, "GPU": num_gpus, **(resources or {})}.items() if amount
        }
        if any(amount < 0 for amount in self._needs.values()):
            raise ValueError(f"An actor's resources cannot be negative: {self._needs}.")
        self._actors: list[Any] = []
        self._classes: dict[type, Any] = {}
        if not self._ray.is_initialized():
            self._sharing.clear()
            if address := address or os.environ.get("RAY_ADDRESS"):
                self._ray.init(address=address)
            else:
                with loopback_only():
                    self._ray.init(address="local", include_dashboard=False, logging_level="warning")
            self._sharing.add(self)
            RaySession._joined = address
        else:
            connected = self._ray.get_runtime_context().gcs_address
            wanted = address or (os.environ.get("RAY_ADDRESS") if self._sharing else None)
            if wanted and not (wanted == RaySession._joined or self._is_same_ray(wanted, connected)):
                raise ValueError(
                    f"This process is connected to the Ray at {connected} already, so it cannot use {wanted!r}. Close "
                    "what uses that Ray, and call ray.shutdown(), or drop the address."
                )
            if self._sharing:
                self._sharing.add(self)
        atexit.register(self.close)  # runs before Ray's own handler, while the actors can still be reached

    def _is_same_ray(self, wanted: str, connected: str) -> bool:
        if wanted == "auto":  # any Ray but a private one of vecenv's
            return not self._sharing or RaySession._joined is not None
        (host, _, port), (actual_host, _, actual_port) = wanted.rpartition(":"), connected.rpartition(":")
        with suppress(OSError):
            return port == actual_port and socket.gethostbyname(host) in (actual_host, "127.0.0.1")
        return False

    @property
    def ray(self) -> Any:
        """Ray, if it is still connected: any call would otherwise start a new one with Ray's defaults."""
        if not self._ray.is_initialized():
            raise RuntimeError("Ray was shut down while these actors were in use. Close them first.")
        return self._ray

    @property
    def can_grow(self) -> bool:
        """False for a Ray that this process started itself: no autoscaler will add a node to that."""
        node = self.ray._private.worker.global_worker.node  # noqa: SLF001 (Ray has no public way to ask)
        return node is None or not node.is_head()

    @property
    def placement_seconds(self) -> float:
        """How long an actor may take to be placed and to start."""
        return self._placement_timeout or (PLACEMENT_SECONDS if self.can_grow else 60.0)

    def room(self) -> float:
        """How many actors the cluster's nodes can hold."""
        nodes = [node["Resources"] for node in self.ray.nodes() if node["Alive"]]
        fits = (
            min((math.floor(node.get(k, 0) / v + 1e-9) for k, v in self._needs.items()), default=math.inf)
            for node in nodes
        )
        return sum(fits)

    def check_room(self, n_actors: int) -> None:
        """Raise if this Ray can never hold that many. A cluster that may yet grow is waited for."""
        if n_actors > (room := self.room()):
            totals = self.ray.cluster_resources()
            short = [
                name for name, amount in self._needs.items() if totals.get(name, 0) < amount * n_actors
            ] or self._needs
            has = ", ".join(f"{totals.get(name, 0):g} {name}" for name in short)
            problem = (
                f"The cluster is short of {', '.join(short)}: it has {has}, and its nodes can hold {room} actors "
                f"that each need {self._needs}, not {n_actors}."
            )
            if not self.can_grow:
                raise ValueError(f"{problem} Add nodes, ask for less, or use fewer actors.")
            _log.warning("%s Waiting up to %g s for more nodes.", problem, self.placement_seconds)

    def describe_unplaced(self) -> tuple[str, str]:
        """Why an actor has not started, to follow its name."""
        free = self.ray.available_resources()
        return (
            f"was not started within placement_timeout={self.placement_seconds:g} s",
            f", as it needs {self._needs}, and the cluster has "
            f"{ {name: free.get(name, 0) for name in self._needs} } free",
        )

    def launch(self, kind: type, *args: object) -> Any:
        """Start an actor, spread over the nodes. It must have a `close` method."""
        if kind not in self._classes:
            self._classes[kind] = self.ray.remote(kind)
        options = {"scheduling_strategy": "SPREAD", **self._options, **self._off_reserved_nodes()}
        self._actors.append(self._classes[kind].options(**options).remote(*args))
        return self._actors[-1]

    def _off_reserved_nodes(self) -> dict[str, Any]:
        """A node with no CPUs, such as a head, is meant to stay free. Ray puts actors that need nothing there too."""
        nodes = [node for node in self.ray.nodes() if node["Alive"]]
        reserved = [node["NodeID"] for node in nodes if not node["Resources"].get("CPU")]
        if self._needs or not reserved:
            return {}
        if len(reserved) < len(nodes):
            return {"label_selector": {"ray.io/node-id": f"!in({','.join(reserved)})"}}
        if not self.can_grow:
            return {}
        _log.warning("No node of the cluster has a CPU. Waiting up to %g s for one.", self.placement_seconds)
        return {"num_cpus": 0.001}  # a demand that the autoscaler sees

    def retire(self, actors: Sequence[Any], seconds: float) -> None:
        """Give actors that long to close their environments, and then end them."""
        self._actors = [actor for actor in self._actors if not any(actor is retired for retired in actors)]
        if actors and self._ray.is_initialized():
            with suppress(Exception):  # a handle from a Ray that has since been restarted
                self._ray.wait([actor.close.remote() for actor in actors], num_returns=len(actors), timeout=seconds)
                for actor in actors:
                    self._ray.kill(actor)

    def close(self, seconds: float = _CLOSE_SECONDS) -> None:
        """End the actors, and Ray itself if vecenv started it and nothing else of vecenv's uses it."""
        atexit.unregister(self.close)
        self.retire(self._actors, seconds)
        if self in self._sharing:
            self._sharing.remove(self)
            if not self._sharing:
                self._ray.shutdown()
