"""Builds the environment of training again, with its monitor where training had it."""

import dataclasses
import inspect
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, SupportsFloat

import gymnasium as gym
from gymnasium.envs.registration import load_env_creator
from stable_baselines3.common.monitor import Monitor

from vecenv._backends.make_vec_env import make_atari_env, make_vec_env
from vecenv._code.modules import is_own, package_of
from vecenv._code.signatures import defaults_of
from vecenv._data.members import members_of
from vecenv._engine.attributes import attributes_of, set_mujoco_field
from vecenv._engine.calls import set_attr
from vecenv._engine.compatibility import is_known_task, is_self_contained_wrapper
from vecenv._engine.description import NOT_PLAIN, Description, arguments_from
from vecenv._engine.recipe import Recipe
from vecenv._engine.snapshots import snapshot
from vecenv.serialize._checkpoint.environments import find_class, import_if_allowed, wrapper_names
from vecenv.serialize._checkpoint.withholding import completed, is_withheld, matches

_LIBRARIES = ("gymnasium", "stable_baselines3", "vecenv", "shimmy")


class Scored(gym.Wrapper):
    """Sees to it that every episode of the monitor beneath it is reported, in `info["episode"]`.

    A wrapper outside the monitor may end an episode. If its reset then goes on with the same game, as after a lost
    life, there is nothing to report yet. If it starts another, as after a time limit, the monitor would never report.
    """

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env if any(isinstance(each, Monitor) for each in members_of(env)) else Monitor(env))
        self._monitor: Monitor = next(each for each in members_of(self.env) if isinstance(each, Monitor))
        self._next_start: tuple[Any, dict[str, Any]] | None = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        start, self._next_start = self._next_start, None
        if start and seed is None and not options:
            return start
        arguments: dict[str, Any] = {"seed": seed, **({"options": options} if options else {})}
        return self.env.reset(**arguments)

    def step(self, action: object) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if (terminated or truncated) and "episode" not in info:
            observation, info, rewards = snapshot(observation), snapshot(info), self._monitor.rewards
            self._next_start = self.env.reset()
            if self._monitor.rewards is not rewards:
                seconds = round(time.time() - self._monitor.t_start, 6)
                info["episode"] = {"r": round(sum(rewards), 6), "l": len(rewards), "t": seconds}
        return observation, reward, terminated, truncated, info


def env_from_recipe(recipe: Recipe, trained: Description | None, env_kwargs: Mapping[str, Any]) -> gym.Env:
    """Its monitor writes no file, and may be reset at any time."""
    return _as_trained(partial(_from_recipe, recipe), trained, env_kwargs)


def _from_recipe(recipe: Recipe, env_kwargs: Mapping[str, Any]) -> gym.Env:
    changes = {"env_kwargs": {**recipe.env_kwargs, **env_kwargs}, "monitor_kwargs": {}, "monitor_dir": None}
    return Scored(dataclasses.replace(recipe, **changes)())  # type: ignore[arg-type]


def _as_trained(
    build: Callable[[Mapping[str, Any]], gym.Env], trained: Description | None, env_kwargs: Mapping[str, Any]
) -> gym.Env:
    """Build the environment, and set the attributes that the script of training had set.

    :param env_kwargs: a key such as ".gravity" is for that attribute.
    """
    arguments = {name: value for name, value in env_kwargs.items() if not name.startswith(".")}
    given = {name[1:]: value for name, value in env_kwargs.items() if name.startswith(".")}
    recorded = trained.get("attributes", {}) if trained else {}
    recorded = {k: v for k, v in recorded.items() if k not in {*given, *arguments}}
    first = attributes_of(env := build(arguments))
    if trained and any(not matches(value, first.get(name)) for name, value in recorded.items()):
        # Another instance shows what follows from the arguments that were changed, and what each makes for itself.
        saved = {**(trained["kwargs"] or {}), **trained.get("arguments", {})}
        unsaved = [name for name, value in saved.items() if is_withheld(value) or value == NOT_PLAIN]
        needed = {k: v for k, v in arguments.items() if "." in k or k == "render_mode" or k in unsaved}
        env.close()
        second = attributes_of(env := build(needed))
        if is_changed := needed.keys() != arguments.keys():
            env.close()
            env = build(arguments)
        for name, value in recorded.items():
            if not matches(value, second.get(name)) and (is_changed or first.get(name) == second.get(name)):
                if is_withheld(value) or value == NOT_PLAIN:
                    env.close()
                    raise ValueError(
                        f"Training had set the attribute {name:.100} of its environment, which is not recorded, as it "
                        f"is a text or no plain data. Supply it: env_kwargs={{{'.' + name!r:.100}: ...}}, or "
                        "--env-kwargs."
                    )
                given[name] = arguments_from(value)
    for name, value in given.items():
        (set_mujoco_field if "." in name else _set_plain_attribute)(env, name, value)
    return env


def _set_plain_attribute(env: gym.Env, name: str, value: object) -> None:
    if name.startswith("__") or (env.has_wrapper_attr(name) and inspect.ismethod(env.get_wrapper_attr(name))):
        raise ValueError(f"{name:.100} is a method of the environment, which cannot be set.")
    set_attr(env if env.has_wrapper_attr(name) else env.unwrapped, name, value)


def _refusal(path: object, reason: str) -> ValueError:
    return ValueError(
        f"The environment of {path} cannot be built again, as {reason}. Pass it as venv, or on the command line as "
        "--env ID or --env module:function."
    )


def _not_there(path: object, reason: str) -> ValueError:
    return ValueError(
        f"{_refusal(path, reason)} Or import its module first. If you trust the file, trust_code=True or --trust-code "
        "imports it."
    )


def _checked(description: Description | None, path: object) -> Description:
    if not (description and (description["id"] or "entry_point" in description)):
        raise _refusal(path, "no Gymnasium id is recorded, nor a class")
    if description["kwargs"] is None or description.get("engine", {}).get("options", {}) is None:
        raise _refusal(path, "its arguments are not plain data")
    return description


def build_env(saved: Description | None, path: object, env_kwargs: Mapping[str, Any], trust_code: bool) -> gym.Env:
    """Only what the running program has registered or defined is called, unless the user trusts the file.

    :param env_kwargs: a key such as "Wrapper.name" is for that wrapper.
    """
    return _as_trained(partial(_build, _checked(saved, path), path, trust_code), saved, env_kwargs)


def _build(description: Description, path: object, trust_code: bool, env_kwargs: Mapping[str, Any]) -> gym.Env:
    own_kwargs = {name: value for name, value in env_kwargs.items() if "." not in name}
    if env_id := description["id"]:
        if env_id not in gym.registry:
            import_if_allowed(str(description["module"] or "ale_py"), trust_code)
        if env_id not in gym.registry:
            raise _not_there(path, f"{env_id:.100} of {description['module']!s:.100} is not registered here")
        if env_id.startswith("GymV2") and not trust_code:  # shimmy's, which import what an argument names
            raise _not_there(path, f"{env_id} imports other code")
        creator: Any = (spec := gym.spec(env_id)).entry_point
        defaults = defaults_of(load_env_creator(creator) if isinstance(creator, str) else creator) | spec.kwargs
        make = partial(gym.make, env_id, **completed(description["kwargs"] or {}, own_kwargs, defaults))
    else:
        kind = find_class(description["entry_point"], gym.Env, trust_code)
        if not (kind and (trust_code or is_known_task(kind) or is_own(kind.__module__))):
            raise _not_there(path, f"its class {description['entry_point']:.100} is not defined here")
        make = partial(kind, **completed(description.get("arguments", {}), own_kwargs, defaults_of(kind)))
    wrappers: list[Callable[[gym.Env], gym.Env] | None] = []
    for name, entry in zip(wrapper_names(description), description["wrappers"]):
        if entry["implied"]:
            wrappers.append(None)
            continue
        if entry["kwargs"] is None:
            raise _refusal(path, f"its wrapper {name} has arguments that were not saved")
        kind = find_class(entry["name"], gym.Wrapper, trust_code)
        # Some of the libraries' other wrappers write to a folder that an argument names.
        if not (
            kind and (trust_code or is_self_contained_wrapper(kind) or package_of(kind.__module__) not in _LIBRARIES)
        ):
            raise _not_there(path, f"its wrapper {entry['name']:.100} is not defined here")
        supplied = {key.partition(".")[2]: value for key, value in env_kwargs.items() if key.startswith(f"{name}.")}
        wrappers.append(partial(kind, **completed(entry["kwargs"], supplied, defaults_of(kind), f"{name}.")))
    # Earlier formats do not say where the monitor was. `make_vec_env` puts it beneath the wrappers.
    wrappers.insert(description.get("monitor", 0), Monitor)
    env = make()
    for wrapper in filter(None, wrappers):
        env = wrapper(env)
    return Scored(env)


def build_engine(saved: Description, path: object, n_envs: int, env_kwargs: Mapping[str, Any]) -> Any:
    description = _checked(saved, path)
    engine = arguments_from(description["engine"])
    settings = {
        "env_kwargs": {**arguments_from(description["kwargs"]), **env_kwargs},
        "vec_env_kwargs": engine["options"],
    }
    settings["vec_env_kwargs"].pop("batch_size", None)
    if engine["name"] not in ("ale", "envpool"):
        raise ValueError(f"The environment ran on the unknown engine {engine['name']!r}. Upgrade vecenv.")
    if "atari" in engine:
        settings["wrapper_kwargs"] = engine["atari"]
        return make_atari_env(str(description["id"]), n_envs, vec_env_cls=engine["name"], **settings)
    return make_vec_env(str(description["id"]), n_envs, vec_env_cls="envpool", **settings)
