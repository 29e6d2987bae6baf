"""An environment's id, arguments and wrappers as plain data, for a checkpoint's manifest."""

import enum
import inspect
import math
import os
import re
import sys
from contextlib import suppress
from typing import Any, TypedDict

import gymnasium as gym
import numpy as np

from vecenv._code.signatures import defaults_of
from vecenv._data.members import members_of
from vecenv._files.secrets import is_secret

#: The attribute in which `make_vec_env` notes a wrapper's class, its arguments and what it was put around.
MADE_BY = "_vecenv_made_by"
#: The attribute in which `make_vec_env` notes the arguments of a factory, and whether that is the class itself.
MADE_WITH = "_vecenv_made_with"
#: The attribute with which `make_vec_env` marks a wrapper that only training has.
TRAINING_ONLY = "_vecenv_training_only"
#: Stands for a value that is not plain data.
NOT_PLAIN = {"$missing": True}

_MONITORS = ("Monitor", "RecordEpisodeStatistics")
_ADDED_BY_MAKE = ("PassiveEnvChecker", "OrderEnforcing", "RenderCollection", "HumanRendering")
_WATCHING = (*_MONITORS, "RecordVideo", "CountFrames", "_FrameMeter", "HookedEnv", "Scored")
_OPTIONAL = ("TimeLimit", "PatchedTimeLimit", "NormalizeReward")
_LIBRARIES = ("gymnasium.", "stable_baselines3.", "vecenv.")
_PLAIN_DEFAULT = re.compile(r"[A-Za-z_ ]*|[-+.\de]*|.{,7}")


class _WrapperFacts(TypedDict, total=False):
    #: Whether a policy is known to play right without it.
    optional: bool
    #: Whether it is Gymnasium's `NormalizeObservation`, or a subclass.
    normalizes: bool
    #: Only in memory: the arguments that have their constructor's default, and are no secret.
    defaults: list[str]


class WrapperEntry(_WrapperFacts):
    #: "module:class".
    name: str
    #: Its arguments. None if they are not known, or are not plain data.
    kwargs: dict[str, Any] | None
    #: Whether a wrapper further out adds it, as `AtariWrapper` adds seven.
    implied: bool


class _Factory(TypedDict, total=False):
    #: Without an id: the factory's arguments, and "module:class" if it can be called again.
    arguments: dict[str, Any]
    entry_point: str
    #: For a C++ engine: its `name`, its `options`, and for a game the arguments of `AtariWrapper`, as `atari`.
    engine: dict[str, Any]
    #: How many of the wrappers lie beneath the monitor whose episodes training logs.
    monitor: int
    #: Only in memory: whether it has a further monitor that writes a file, which building it again would empty.
    own_log: bool
    #: Only in memory: as for a wrapper.
    defaults: list[str]
    #: The plain attributes of the environment and its wrappers; see attributes.py.
    attributes: dict[str, Any]


class Description(_Factory):
    id: str | None
    #: The module that registers the id.
    module: str | None
    kwargs: dict[str, Any] | None
    #: Innermost first, less those that only watch.
    wrappers: list[WrapperEntry]


def class_name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def is_optional(kind: type) -> bool:
    """Whether wrappers of this class are known to change neither observations nor actions."""
    if issubclass(kind, gym.RewardWrapper):
        return kind.step is gym.RewardWrapper.step and kind.reset is gym.Wrapper.reset
    return kind.__module__.startswith((*_LIBRARIES, "rl_zoo3.")) and kind.__name__ in _OPTIONAL


def _is_monitor(kind: type) -> bool:
    return any(base.__name__ in _MONITORS and base.__module__.startswith(_LIBRARIES) for base in kind.__mro__)


def description_of_env(env: gym.Env) -> Description:
    wrappers: list[WrapperEntry] = []
    group_end = None
    limit: dict[str, Any] = {}
    n_outside_monitor = None
    logs = [each for each in members_of(env) if vars(each).get("results_writer") and MADE_BY not in vars(each)]
    while isinstance(env, gym.Wrapper):
        kind, state = type(env), vars(env)
        group_end = None if env is group_end else group_end
        implied, kwargs = group_end is not None, state.get("_saved_kwargs")
        if not implied and state.get(MADE_BY, [None])[0] is kind:
            _, kwargs, group_end = state[MADE_BY]
        else:
            kwargs = _arguments_taken(kind, kwargs)
        if n_outside_monitor is None and _is_monitor(kind) and not implied:
            n_outside_monitor = len(wrappers)
        if kind is gym.wrappers.TimeLimit and _is_bare(env.env):
            limit = kwargs or {}
        elif not (kind.__module__.startswith(_LIBRARIES) and kind.__name__ in _ADDED_BY_MAKE + _WATCHING):
            entry: WrapperEntry = {"name": class_name(kind), "kwargs": plain_arguments(kwargs), "implied": implied}
            entry["optional"] = TRAINING_ONLY in state or is_optional(kind) or _is_monitor(kind)
            entry["defaults"] = _plain_defaults(kind, kwargs)
            if isinstance(env, gym.wrappers.NormalizeObservation):
                entry["normalizes"] = True
            wrappers.insert(0, entry)
        env = env.env
    found: Description = {"id": None, "module": None, "kwargs": plain_arguments(limit), "wrappers": wrappers}
    found["monitor"] = len(wrappers) - (n_outside_monitor or 0)
    if logs:
        found["own_log"] = True
    if isinstance(spec := env.spec, gym.envs.registration.EnvSpec):
        kwargs = {name: value for name, value in {**spec.kwargs, **limit}.items() if name != "render_mode"}
        found["id"], found["module"], found["kwargs"] = spec.id, type(env).__module__, recorded_arguments(kwargs)
    elif MADE_WITH in vars(env):
        found["arguments"], repeatable = vars(env)[MADE_WITH]
        if repeatable:
            found["entry_point"] = class_name(type(env))
    found["defaults"] = _plain_defaults(type(env), found.get("arguments") or found["kwargs"])
    return found


def _plain_defaults(kind: type, kwargs: dict[str, Any] | None) -> list[str]:
    defaults, texts = defaults_of(kind), {name: each for name, each in (kwargs or {}).items() if type(each) is str}
    same = [name for name, text in texts.items() if type(defaults.get(name)) is str and defaults[name] == text]
    plain = [name for name in same if _PLAIN_DEFAULT.fullmatch(texts[name]) and not is_secret(name, texts[name])]
    return [name for name in plain if texts[name] not in os.environ.values()]


def _arguments_taken(kind: type[gym.Wrapper], recorded: dict[str, Any] | None) -> dict[str, Any] | None:
    """What Gymnasium has recorded may be the arguments of a base class, which `kind` itself does not take."""
    with suppress(TypeError, ValueError):
        signature = inspect.signature(kind.__init__)
        if [each.kind for each in signature.parameters.values()] == [inspect.Parameter.POSITIONAL_OR_KEYWORD] * 2:
            return {}
        signature.bind(None, None, **(recorded or {}))
        return recorded
    return None


def _is_bare(env: gym.Env) -> bool:
    while isinstance(env, gym.Wrapper) and type(env).__name__ in _ADDED_BY_MAKE:
        env = env.env
    return not isinstance(env, gym.Wrapper)


def plain_arguments(kwargs: dict[str, Any] | None) -> dict[str, Any] | None:
    """Return them in a form that JSON keeps, or None if there is none."""
    try:
        return _to_json(kwargs)
    except (TypeError, RecursionError):
        return None


def as_json(value: object) -> object:
    return (plain_arguments({"": value}) or {"": NOT_PLAIN})[""]


def recorded_arguments(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Each in a form that JSON keeps, or as `NOT_PLAIN`."""
    return {name: as_json(value) for name, value in kwargs.items()}


def _enum_named(name: str) -> Any:
    """The class "module:class", if the running program has it. Nothing is imported."""
    module, _, qualified = name.partition(":")
    found: object = sys.modules.get(module)
    for part in qualified.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, enum.EnumMeta) else None


def _to_json(value: object) -> Any:
    if isinstance(value, enum.Enum) and _enum_named(class_name(type(value))) and value.name in type(value).__members__:
        return {"$enum": class_name(type(value)), "member": value.name}
    value = value.item() if isinstance(value, np.generic) else value
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if type(value) is float and not math.isfinite(value):
        return {"$float": str(value)}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) is list:
        return list(map(_to_json, value))
    if type(value) is tuple:
        return {"$tuple": list(map(_to_json, value))}
    if type(value) is np.ndarray and value.dtype.kind in "biuf" and value.size <= 4096:
        return {"$array": _to_json(value.tolist()), "dtype": value.dtype.name}
    if isinstance(value, dict) and all(type(key) is str and not key.startswith("$") for key in value):
        return {key: _to_json(item) for key, item in value.items()}
    raise TypeError(type(value))


def arguments_from(value: object) -> Any:
    """The inverse of `plain_arguments`."""
    match value:
        case {"$float": text}:
            return float(text)
        case {"$enum": name, "member": member}:
            if member not in getattr(kind := _enum_named(name), "__members__", ()):
                raise ValueError(
                    f"An argument of the environment is {name:.100}.{member:.100}, which is not defined here. Import "
                    "its module first, or supply the argument in env_kwargs."
                )
            return kind[member]
        case {"$tuple": items}:
            return tuple(map(arguments_from, items))
        case {"$array": items, "dtype": dtype}:
            return np.array(arguments_from(items), dtype)
        case dict():
            return {key: arguments_from(item) for key, item in value.items()}
        case list():
            return list(map(arguments_from, value))
    return value
