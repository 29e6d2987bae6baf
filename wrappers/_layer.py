"""What vecenv's layers share, and first-ready stepping through a chain that mixes them with SB3's."""

import time
from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecMonitor, VecTransposeImage

from vecenv._backend import Backend, RecvReturn

_Self = TypeVar("_Self", bound="Layer")


def chain(venv: VecEnv | None) -> list[Any]:
    """Return the backend and the layers around it, innermost first."""
    members = []
    while venv is not None:
        members.append(venv)
        venv = venv.venv if isinstance(venv, VecEnvWrapper) else None
    return members[::-1]


class Layer(VecEnvWrapper):
    """A layer whose one `_transform` serves both `step()` and `recv()`."""

    @property
    def reset_infos(self) -> list[dict[str, Any]]:
        """The info of each environment's latest reset."""
        return [] if self.venv is None else self.unwrapped.reset_infos

    @reset_infos.setter
    def reset_infos(self, _: Any) -> None:
        """SB3's constructor gives each layer a list of its own, which nothing ever fills."""

    def step_wait(self) -> tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        """Finish the step, and transform its results."""
        return self._transform(*self.venv.step_wait(), ...)

    def send(self, actions: Any, env_ids: Iterable[int] | None = None) -> None:
        """Start a step in some environments; see the backend's `send`."""
        send(self.venv, actions, env_ids)

    def recv(self, min_ready: int = 1, *, timeout: float | None = None) -> RecvReturn:
        """Return the steps that are ready, transformed; see the backend's `recv`."""
        observations, rewards, dones, infos, env_ids = recv(self.venv, min_ready, timeout)
        observations, rewards, dones, infos = self._transform(observations, rewards, dones, infos, env_ids)
        return observations, rewards, dones, infos, env_ids

    def _transform(self, observations: Any, rewards: np.ndarray, dones: np.ndarray, infos: Any, rows: Any) -> Any:
        """Return a step's four results as this layer changes them. `rows` is an index array, or `...` for all."""
        raise NotImplementedError

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def send(venv: VecEnv, actions: Any, env_ids: Iterable[int] | None) -> None:
    """`venv.send`, for any chain that `recv` can pass through."""
    while type(venv) in (VecTransposeImage, VecMonitor):
        venv = venv.venv  # type: ignore[attr-defined]
    _first_ready(venv).send(actions, env_ids)


def recv(venv: VecEnv, min_ready: int, timeout: float | None) -> RecvReturn:
    """`venv.recv`, also for the two layers that SB3 and its users add unasked."""
    if type(venv) is VecTransposeImage:
        observations, rewards, dones, infos, env_ids = recv(venv.venv, min_ready, timeout)
        for info in infos:
            if "terminal_observation" in info:
                info["terminal_observation"] = venv.transpose_observations(info["terminal_observation"])
        return venv.transpose_observations(observations), rewards, dones, infos, env_ids
    if type(venv) is VecMonitor:
        result = recv(venv.venv, min_ready, timeout)
        _monitor(venv, *result[1:])
        return result
    return _first_ready(venv).recv(min_ready, timeout=timeout)


def _first_ready(venv: VecEnv) -> Any:
    # Look at the class: an instance would find the method further in, and so skip its own transform.
    if isinstance(venv, Backend | Layer) or hasattr(type(venv), "recv"):
        return venv
    raise TypeError(
        f"{type(venv).__module__}.{type(venv).__name__} cannot step some environments alone. "
        "Use vecenv's backends and layers, or give that class send() and recv()."
    )


def _monitor(monitor: VecMonitor, rewards: np.ndarray, dones: np.ndarray, infos: Any, env_ids: np.ndarray) -> None:
    returns, lengths = monitor.episode_returns, monitor.episode_lengths
    returns[env_ids] += rewards
    lengths[env_ids] += 1
    for position in dones.nonzero()[0]:
        index, info = env_ids[position], infos[position]
        info["episode"] = {"r": returns[index], "l": lengths[index], "t": round(time.time() - monitor.t_start, 6)}
        info["episode"].update({key: info[key] for key in monitor.info_keywords if key in info})
        returns[index] = lengths[index] = 0
        monitor.episode_count += 1
        if monitor.results_writer:
            monitor.results_writer.write_row(info["episode"])
