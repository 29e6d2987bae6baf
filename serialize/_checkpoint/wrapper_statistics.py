"""The statistics of Gymnasium's `NormalizeObservation`, of which each environment has its own."""

import gymnasium as gym
import numpy as np
from gymnasium.wrappers.utils import RunningMeanStd as WrapperStatistics
from stable_baselines3.common.running_mean_std import RunningMeanStd

from vecenv import _stock as sb3
from vecenv._backends.backend import Backend, wrapper_normalizers
from vecenv._backends.chain import chain
from vecenv._backends.native.engines import wrappers_of
from vecenv._backends.native.vec_env import NativeVecEnv
from vecenv._engine.calls import FrozenStatistics
from vecenv._engine.description import Description, WrapperEntry, class_name
from vecenv.serialize._checkpoint.environments import description_of, find_class, is_needed
from vecenv.serialize._checkpoint.spaces import SpacesOnly
from vecenv.wrappers._statistics.files import DEFAULTS
from vecenv.wrappers._transforms.normalize import Normalize

_STOCK = class_name(gym.wrappers.NormalizeObservation)
_INSTEAD = "Use VecNormalize in its place."


def normalizing(description: Description | None) -> list[WrapperEntry]:
    wrappers = description["wrappers"] if description else []
    return [entry for entry in wrappers if entry.get("normalizes") or entry["name"] == _STOCK]


def has_normalizing_wrapper(venv: sb3.VecEnv) -> bool:
    backend = chain(venv)[0]
    if (description := description_of(backend)) is not None:
        return bool(normalizing(description))
    if isinstance(backend, SpacesOnly) or vars(backend).get("closed") or vars(backend).get("waiting"):
        return False
    if isinstance(backend, NativeVecEnv):
        return backend.has_attr("update_running_mean") and backend.has_attr("obs_rms")
    return isinstance(backend, sb3.SubprocVecEnv) and backend.env_is_wrapped(gym.wrappers.NormalizeObservation)[0]


def as_normalizer(statistics: RunningMeanStd, epsilon: float, source: object) -> Normalize:
    """The `VecNormalize` that does what the wrapper does."""
    settings = {"norm_reward": False, "clip_obs": np.inf, "epsilon": epsilon}
    return Normalize({**DEFAULTS, **settings, "obs_rms": statistics, "ret_rms": RunningMeanStd()}, source)


def merged_statistics(venv: sb3.VecEnv) -> Normalize | None:
    """Return those of all environments as one, or None if they have no such wrapper. Raise if they cannot be had."""
    backend = chain(venv)[0]
    of_vector = wrappers_of(backend.envs) if isinstance(backend, NativeVecEnv) else []
    if any(isinstance(wrapper, gym.wrappers.vector.NormalizeObservation) for wrapper in of_vector):
        raise ValueError(f"A checkpoint cannot hold the statistics of a vector NormalizeObservation. {_INSTEAD}")
    if not has_normalizing_wrapper(backend):
        return None
    if isinstance(backend, Backend):
        found = wrapper_normalizers(backend)
    else:
        found = None if isinstance(backend, SpacesOnly) else list(zip(*map(backend.get_attr, ("obs_rms", "epsilon"))))
    if not found or len(normalizing(description_of(backend))) > 1:
        raise ValueError(f"The statistics of NormalizeObservation cannot be reached, or there are several. {_INSTEAD}")
    merged = RunningMeanStd(0, found[0][0].mean.shape)
    for each, _ in found:
        merged.update_from_moments(np.asarray(each.mean, float), np.asarray(each.var, float), each.count)
    return as_normalizer(merged, float(found[0][1]), "NormalizeObservation")


def put_into(venv: sb3.VecEnv, normalizer: Normalize, frozen: bool) -> None:
    """Give each environment's wrapper the statistics."""
    merged = normalizer.state["obs_rms"]
    for index in range(venv.num_envs):
        own = (FrozenStatistics if frozen else WrapperStatistics)()
        own.mean, own.var, own.count = merged.mean.copy(), merged.var.copy(), merged.count / venv.num_envs
        venv.env_method("set_wrapper_attr", "obs_rms", own, indices=[index])


def without_the_wrapper(description: Description | None) -> Description | None:
    """Return the environment whose observations a layer could normalize in the wrapper's place, if there is one."""
    if not (description and [entry["name"] for entry in normalizing(description)] == [_STOCK]):
        return None
    wrappers = description["wrappers"]
    position = wrappers.index(normalizing(description)[0])
    if any(is_needed(entry) and not find_class(entry["name"], gym.ActionWrapper) for entry in wrappers[position + 1 :]):
        return None
    monitor = description.get("monitor", 0)
    return {
        **description,
        "wrappers": wrappers[:position] + wrappers[position + 1 :],
        "monitor": monitor - (monitor > position),
    }
