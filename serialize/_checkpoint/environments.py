"""The environment that a checkpoint was trained on: recording it, comparing with it, and building it again."""

import importlib
from collections import Counter
from contextlib import suppress
from typing import Any

import gymnasium as gym
from stable_baselines3.common import vec_env as sb3

from vecenv._backends.make_vec_env import make_atari_env, make_vec_env
from vecenv._backends.native.single import SingleOfEngine
from vecenv._engine.description import Description, arguments_from, describe
from vecenv._errors import warn
from vecenv.wrappers._layer import chain

_STATEFUL = ("NormalizeObservation", "NormalizeReward")


def description_of(venv: sb3.VecEnv | None) -> Description | None:
    """Describe the first environment, if that is known without asking a worker."""
    backend = chain(venv)[0] if venv else None
    if isinstance(backend, sb3.DummyVecEnv):
        return describe(backend.envs[0])
    return vars(backend).get("_description") if backend else None


def checked(entry: Any) -> Description | None:
    """Return a manifest's `environment`, having touched all that is read of it later."""
    if entry is None:
        return None
    wrappers: Any = [
        {"name": str(each["name"]), "kwargs": each["kwargs"] and dict(each["kwargs"]), "implied": each["implied"]}
        for each in entry["wrappers"]
    ]
    kwargs = entry["kwargs"] and dict(entry["kwargs"])
    found: Description = {"id": entry["id"], "module": entry["module"], "kwargs": kwargs, "wrappers": wrappers}
    if "arguments" in entry:
        found["arguments"] = dict(entry["arguments"])
    if "engine" in entry:
        found["engine"] = {**entry["engine"], "name": str(entry["engine"]["name"])}
    elif entry["id"] and entry["module"] is None and (kwargs or entry["id"] not in gym.registry):
        found["engine"] = {"name": "envpool", "options": {}}  # as earlier releases recorded a pool
    if "entry_point" in entry:
        found["entry_point"] = str(entry["entry_point"])
    return found


def wrapper_names(description: Description) -> list[str]:
    return [wrapper["name"].replace(":", ".").rpartition(".")[2] for wrapper in description["wrappers"]]


def warn_of_unsaved_statistics(description: Description | None) -> None:
    if description and _STATEFUL[0] in wrapper_names(description):
        warn(
            "The statistics of Gymnasium's NormalizeObservation are not in the checkpoint, and the policy will play "
            "badly without them. Use VecNormalize in its place."
        )


def warn_of_wrappers(description: Description | None, path: object) -> None:
    """Name the wrappers of training that may have changed observations or actions, since no export holds them."""
    if not description:
        return
    names = [
        name
        for name, entry in zip(wrapper_names(description), description["wrappers"])
        if not (entry["implied"] or name == "TimeLimit" or find_class(entry["name"], gym.RewardWrapper))
    ]
    if names:
        warn(
            f"{path} does not hold the Gymnasium wrappers of training: {', '.join(names)}. Its input must have passed "
            "through them, and so must its actions."
        )


def differences(trained: Description | None, given: Description | None) -> list[str]:
    """Say how an environment differs from that of training."""
    if not (trained and given):
        return []
    found = []
    if trained["id"] and given["id"] and trained["id"] != given["id"]:
        found.append(f"it is {given['id']}, not {trained['id']}")
    elif trained["kwargs"] and given["kwargs"] is not None and trained["id"] == given["id"]:
        now = given["kwargs"]
        found += [
            f"it has {name}={now.get(name, 'its default')}, not {value}"
            for name, value in trained["kwargs"].items()
            if now.get(name) != value
        ]
    if "engine" in trained or "engine" in given:
        return found  # an engine has its wrappers built in
    before, after = Counter(wrapper_names(trained)), Counter(wrapper_names(given))
    found += [f"it lacks the wrapper {name}" for name in before - after]
    found += [f"it has the further wrapper {name}" for name in after - before]
    for name, old, new in zip(wrapper_names(trained), trained["wrappers"], given["wrappers"]):
        if old["name"] == new["name"] and None not in (old["kwargs"], new["kwargs"]) and old["kwargs"] != new["kwargs"]:
            found.append(f"its {name} has {new['kwargs']}, not {old['kwargs']}")
    return found


def build_env(description: Description | None, path: object, **options: Any) -> gym.Env:
    """Make the environment again. Only a registered id and subclasses of `gym.Env` are called."""

    def refuse(reason: str) -> ValueError:
        return ValueError(
            f"The environment of {path} cannot be built again, as {reason}. Pass it as venv, or on the command line "
            "as --env ID or --env module:function."
        )

    if not (description and (description["id"] or "entry_point" in description)):
        raise refuse("no Gymnasium id is recorded, nor a class with plain arguments")
    if description["kwargs"] is None or description.get("engine", {}).get("options", {}) is None:
        raise refuse("its arguments are not plain data")
    if "engine" in description:
        return SingleOfEngine(_build_engine(description, options))
    if description["id"] not in gym.registry and description["module"] not in (None, "__main__"):
        with suppress(ImportError):
            importlib.import_module(str(description["module"]))
    if not description["id"]:
        if not (env_class := find_class(description["entry_point"], gym.Env)):
            raise refuse(f"its class {description['entry_point']} cannot be imported")
    elif description["id"] not in gym.registry:
        raise refuse(f"{description['id']} is not registered here")
    wrappers = []
    for name, entry in zip(wrapper_names(description), description["wrappers"]):
        if not entry["implied"]:
            kind = find_class(entry["name"], gym.Wrapper)
            if kind is None or entry["kwargs"] is None or name in _STATEFUL:
                raise refuse(f"its wrapper {name} cannot be imported, or has arguments or state that were not saved")
            wrappers.append((kind, arguments_from(entry["kwargs"])))
    if description["id"]:
        env = gym.make(description["id"], **{**arguments_from(description["kwargs"]), **options})
    else:
        env = env_class(**{**arguments_from(description.get("arguments", {})), **options})
    for kind, kwargs in wrappers:
        env = kind(env, **kwargs)
    return env


def _build_engine(description: Description, options: dict[str, Any]) -> Any:
    engine = arguments_from(description["engine"])
    settings = {"env_kwargs": arguments_from(description["kwargs"]) | options, "vec_env_kwargs": engine["options"]}
    settings["vec_env_kwargs"].pop("batch_size", None)
    if engine["name"] not in ("ale", "envpool"):
        raise ValueError(f"The environment ran on the unknown engine {engine['name']!r}. Upgrade vecenv.")
    if "atari" in engine:
        return make_atari_env(
            str(description["id"]), vec_env_cls=engine["name"], wrapper_kwargs=engine["atari"], **settings
        )
    return make_vec_env(str(description["id"]), vec_env_cls="envpool", **settings)


def find_class(name: str, base: type) -> Any:
    """Return the subclass of `base` that "module:class" names, or None."""
    module, _, path = name.partition(":")
    try:
        found = importlib.import_module(module)
        for part in path.split("."):
            found = getattr(found, part)
    except (ImportError, AttributeError, ValueError):
        return None
    return found if isinstance(found, type) and issubclass(found, base) else None
