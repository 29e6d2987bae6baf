"""What a script chose, in words that two runs of it can compare."""

import inspect
from enum import Enum
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.noise import ActionNoise, VectorizedActionNoise

from vecenv.serialize._checkpoint.algorithms import name_of
from vecenv.serialize._checkpoint.environments import description_of, wrapper_names
from vecenv.serialize._checkpoint.spaces import space_to_json
from vecenv.wrappers._layer import chain
from vecenv.wrappers._transforms.normalize import Normalize
from vecenv.wrappers._transforms.stack import FrameStack

#: Arguments that change no result, or that the run itself changes.
IRRELEVANT = ("self", "env", "policy", "device", "verbose", "tensorboard_log")
_SCHEDULES = ("learning_rate", "clip_range", "clip_range_vf", "delta_std")


def arguments_of(instance: object) -> set[str]:
    """The names of the parameters of its constructors."""
    constructors = (vars(kind).get("__init__") for kind in type(instance).__mro__)
    return {name for each in constructors if inspect.isfunction(each) for name in inspect.signature(each).parameters}


def settings_of(model: BaseAlgorithm, total_timesteps: int) -> dict[str, str]:
    members = chain(model.get_env())
    values = {name: vars(model)[name] for name in sorted(arguments_of(model) & vars(model).keys() - {*IRRELEVANT})}
    for name in _SCHEDULES:
        if name in values and callable(schedule := values[name]):
            values[name] = [float(schedule(remaining)) for remaining in (1.0, 0.75, 0.5, 0.25, 0.01)]
    # The class is named by its stock base: vecenv's PPO goes on with the run of SB3's.
    own = not type(model).__module__.startswith(("stable_baselines3.", "vecenv._algorithms."))
    values |= {
        "algorithm": type(model).__name__.lower() if own else name_of(type(model)),
        "policy": type(model.policy),
        "weights": [tuple(tensor.shape) for tensor in model.policy.state_dict().values()],
        "total_timesteps": total_timesteps,
        "n_envs": model.n_envs,
        "observation_space": space_to_json(members[0].observation_space),
        "action_space": space_to_json(model.action_space),
        "layers": [type(layer).__name__ for layer in members[1:]],
    }
    for position, layer in enumerate(members[1:], 1):
        if transform := Normalize.of(layer) or FrameStack.of(layer):
            values |= {f"{name} of layer {position}": value for name, value in transform.entry().items()}
    if environment := description_of(members[0]):
        values |= {"environment": environment["id"], "env_kwargs": environment["kwargs"]}
        values["wrappers"] = [*zip(wrapper_names(environment), (each["kwargs"] for each in environment["wrappers"]))]
    return {name: _words(value) for name, value in values.items()}


def _words(value: Any) -> str:
    if isinstance(value, np.ndarray | np.generic):
        return str(value.tolist())
    if value is None or isinstance(value, bool | int | float | str | Enum):
        return repr(value)
    if isinstance(value, dict):
        return "{" + ", ".join(sorted(f"{key}: {_words(item)}" for key, item in value.items())) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_words, value)) + "]"
    if isinstance(value, VectorizedActionNoise):
        return _words(value.base_noise)
    if isinstance(value, ActionNoise):
        return type(value).__name__ + _words({k: v for k, v in vars(value).items() if k != "noise_prev"})
    return getattr(value, "__name__", type(value).__name__)


def check_unchanged(before: dict[str, str], now: dict[str, str], folder: object) -> None:
    # What only one side has comes from another version of a library, or another backend.
    changed = [f"{k} was {before[k]:.200} and is now {v:.200}" for k, v in now.items() if before.get(k, v) != v]
    if changed:
        raise ValueError(
            f"{folder} holds a run of another script: {'; '.join(changed)}. Change that back, or use another folder. "
            "To train on from this run with other settings, use load_model."
        )
